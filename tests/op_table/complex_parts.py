"""Putting complex tensors together and taking them apart."""

from op_table import COMPLEX, INTEGER, REAL, Op


def one(make, n):
    return (make(n, 2),)


def two(make, n):
    return make(n, 3, low=0.1), make(3)


OPS = [
    Op("real", one, dtypes=COMPLEX + REAL),
    Op("imag", one, dtypes=(*COMPLEX, "complex64")),
    Op("conj", one, dtypes=COMPLEX + REAL + INTEGER),
    Op("conj_physical", one, dtypes=COMPLEX + REAL),
    Op("resolve_conj", one, call=lambda T, z: z.conj().resolve_conj().resolve_neg(), dtypes=COMPLEX),
    Op("isreal", one, call=lambda T, z: (T.isreal(z), T.isreal(z - z), z.real.isreal()), dtypes=COMPLEX),
    Op("angle", one, dtypes=REAL + COMPLEX + INTEGER + ("complex64",)),
    Op("complex", two),
    Op("polar", two),
    Op("view_as_real", one, dtypes=COMPLEX),
    Op("view_as_complex", one, sizes=(5, 1, 19)),
]
