"""Products of matrices and vectors."""

from op_table import COMPLEX, HALF, INTEGER, REAL, Op

ALL = REAL + COMPLEX + INTEGER
# The first dtype alone is compiled, so these cost one compile and cover the harder case.
COMPLEX_FIRST = COMPLEX + REAL + INTEGER


def product(name, *shapes, dtypes=COMPLEX_FIRST, **options):
    """A record whose operands have these shapes, in which "n" is the size that varies."""

    def inputs(make, n):
        return tuple(make(*(n if size == "n" else size for size in shape)) for shape in shapes)

    return Op(name, inputs, dtypes=dtypes, **options)


def einsum(equation, *shapes, **options):
    return product("einsum", *shapes, call=lambda T, *xs: T.einsum(equation, *xs), variant=equation, **options)


OPS = [
    Op("addr", lambda make, n: (make(3), make(n), make(3)), {"beta": True, "alpha": True}, dtypes=("bool",)),
    product("matmul", ("n", 3), (3, 4), dtypes=ALL + HALF),
    product("matmul", ("n",), (2, "n", 3), variant="vector"),
    product("matmul", (2, 1, 3, "n"), (4, "n", 2), variant="broadcast", dtypes=ALL),
    product("matmul", ("n", 3), (3, 4), variant="integer", dtypes=(*INTEGER, "int32", "int8")),
    product("mm", (3, "n"), ("n", 2)),
    product("bmm", ("n", 2, 3), ("n", 3, 4)),
    product("mv", ("n", 3), (3,)),
    product("dot", ("n",), ("n",)),
    product("vdot", ("n",), ("n",)),
    product("inner", (2, "n"), (3, 2, "n")),
    product("outer", ("n",), (3,)),
    product("addmm", (4,), ("n", 3), (3, 4), kwargs={"beta": 2, "alpha": -3}, dtypes=ALL + HALF),
    product("addmm", ("n", 4), ("n", 3), (3, 4), kwargs={"beta": 0}, variant="beta0", dtypes=REAL),
    product("addmv", ("n",), ("n", 3), (3,), kwargs={"alpha": 2}),
    product("addr", ("n", 3), ("n",), (3,), kwargs={"beta": 3}),
    product("baddbmm", (2, 4), ("n", 2, 3), ("n", 3, 4), kwargs={"beta": 2}),
    product("addbmm", (2, 4), ("n", 2, 3), ("n", 3, 4), kwargs={"alpha": 2}),
    product("tensordot", (2, "n", 3), (3, 4, "n"), kwargs={"dims": ([1, 2], [2, 0])}),
    product("kron", ("n", 2), (2, 2, 3)),
    product("cross", ("n", 3), ("n", 3), kwargs={"dim": 1}),
    product("cdist", (2, "n", 3), (4, 3), dtypes=REAL),
    product("cdist", ("n", 3), (4, 3), kwargs={"p": 1.5}, dtypes=REAL),
    product("cdist", ("n", 3), (4, 3), kwargs={"compute_mode": "use_mm_for_euclid_dist"}, dtypes=REAL),
    einsum("bij,bjk->bki", ("n", 2, 3), ("n", 3, 4)),
    einsum("...ii,...j", (2, "n", "n"), (3,)),
    einsum("ij,jk,kl->", ("n", 2), (2, 3), (3, "n")),
    einsum("bhqd,bhkd->bhqk", (2, 2, "n", 3), (2, 1, "n", 3), dtypes=REAL),
    product("einsum", ("n", 2), (2, 3), call=lambda T, a, b: T.einsum(a, [..., 1], b, [1, 0], [0, ...])),
]
