"""Linear systems, determinants, factorizations and matrix norms."""

import math

import numpy as np

from op_table import COMPLEX, REAL, Op

SIZES = (3, 0, 1, 6)
NOT_EMPTY = (3, 1, 6)


def linalg(name, inputs, sizes=SIZES, **options):
    return Op(name, inputs, dtypes=COMPLEX + REAL, sizes=sizes, **options)


def regular(make, n):
    return (make(2, n, n, low=-0.5, high=0.5) + 2 * np.eye(n, dtype=make.dtype),)


def system(make, n):
    return *regular(make, n), make(2, n, 4)


def oblong(make, n):
    """Matrices that are wide, square or tall, as `n` grows."""
    return (make(2, n, 4),)


def positive(T, a):
    return a @ a.mH


def eigenspaces(T, a):
    # Each vector's phase is arbitrary, but its products with itself are not.
    values, vectors = T.linalg.eigh(a + a.mH, "U")
    return values, vectors[..., :1] @ vectors[..., :1].mH, vectors.abs()


def singular_spaces(T, a):
    left, values, right = T.linalg.svd(a, full_matrices=False)
    return values, left @ right, left.abs(), right.abs(), T.linalg.svd(a).U.shape


def norms(*orders):
    return lambda T, a: [T.linalg.matrix_norm(a, order, (2, 1), keepdim=True) for order in orders]


OPS = [
    linalg("linalg.solve", system),
    linalg("linalg.solve", lambda make, n: (*regular(make, n), make(n)), variant="vector"),
    linalg("linalg.solve", lambda make, n: (*regular(make, n), make(1, 4, n)), kwargs={"left": False}),
    linalg("linalg.solve_triangular", system, kwargs={"upper": True}),
    linalg("linalg.solve_triangular", system, kwargs={"upper": False, "unitriangular": True}),
    linalg("cholesky_solve", system, call=lambda T, a, b: T.cholesky_solve(b, a.tril())),
    linalg("linalg.inv", regular, call=lambda T, a: (T.linalg.inv(a), a.inverse())),
    linalg("linalg.det", regular),
    linalg("linalg.slogdet", regular),
    linalg("logdet", regular),
    linalg("linalg.matrix_power", regular, call=lambda T, a: [T.linalg.matrix_power(a, n) for n in (0, 3, -2)]),
    linalg("linalg.cholesky", regular, call=lambda T, a: T.linalg.cholesky(positive(T, a))),
    linalg("linalg.cholesky", regular, call=lambda T, a: T.linalg.cholesky(positive(T, a), upper=True)),
    linalg("linalg.qr", oblong, sizes=(3, 0, 1, 4, 6)),
    linalg("linalg.eigh", regular, call=eigenspaces),
    linalg("linalg.eigvalsh", regular, call=lambda T, a: T.linalg.eigvalsh(positive(T, a))),
    linalg("linalg.svd", oblong, call=singular_spaces, sizes=(3, 0, 1, 4, 6)),
    linalg("linalg.svdvals", oblong),
    linalg("linalg.pinv", oblong, sizes=(3, 1, 4, 6)),
    linalg("linalg.matrix_norm", oblong, call=norms("fro", 1, -1, math.inf, -math.inf), sizes=NOT_EMPTY),
    linalg("linalg.matrix_norm", oblong, call=norms("nuc", 2, -2), sizes=NOT_EMPTY),
    linalg("linalg.vector_norm", oblong, call=lambda T, a: T.linalg.vector_norm(a, 3, (1, 2)), sizes=NOT_EMPTY),
    linalg("linalg.norm", oblong, call=lambda T, a: (T.linalg.norm(a), T.linalg.norm(a, 3, 1)), sizes=NOT_EMPTY),
    linalg("linalg.vecdot", lambda make, n: (make(n, 3), make(3))),
    linalg("linalg.cross", lambda make, n: (make(n, 3), make(1, 3))),
]
