"""Pieces, blocks, copies of views, and the representation of numbers."""

import numpy as np

from op_table import BOOLEAN, COMPLEX, HALF, INTEGER, REAL, Op
from op_table.pointwise import each, one, two, with_specials

NOT_EMPTY = (5, 1, 19)


def box(make, n):
    return (make(n, 4, 6),)


def pieces(T, x):
    return x.hsplit(2), x.vsplit([1]), x.dsplit(3), x.split_with_sizes([1, 3], 1), T.split_with_sizes_copy(x, [2, 2], 1)


def copies(T, x):
    return (
        *(T.alias_copy(x), T.diagonal_copy(x, 1, 1, 2), T.expand_copy(x, (2, -1, -1, -1)), x.narrow_copy(1, 1, 2)),
        *(T.permute_copy(x, (2, 0, 1)), T.select_copy(x, 1, -1), T.slice_copy(x, 2, 1, 6, 2), T.split_copy(x, 3, 1)),
        *(T.squeeze_copy(x[:, :1], 1), T.t_copy(x[:, 0]), T.transpose_copy(x, 0, 2), T.unbind_copy(x, 1)),
        *(T.unfold_copy(x, 2, 3, 2), T.unsqueeze_copy(x, 1), T.view_copy(x, (-1, 8, 3))),
        *(T.view_as_real_copy(T.view_as_complex_copy(x.unflatten(2, (3, 2)))), T.fill(x, 2)),
    )


def scatters(T, x):
    return (
        x.select_scatter(x[:, 0].sin(), 1, 2),
        x.slice_scatter(x[..., :3].sin(), 2, 1, None, 2),
        x.diagonal_scatter(x[..., 0].sin(), 1, 1, 2),
    )


def extreme_floats(make, n):
    limits = np.finfo(make.dtype)
    specials = [0, -0.0, np.inf, -np.inf, limits.smallest_subnormal, -limits.tiny, limits.max]
    return (np.concatenate([make(n), np.array(specials, make.dtype)]),)


def neighbours(T, x):
    return T.detach_copy(x), x.nextafter(x.flip(0)), x.nextafter(x), x.nextafter(-x.abs() - 1), *x.frexp()


def strided(T, x):
    x = x.sin()
    return x.as_strided((x.shape[0], 2, 3), (24, 1, 1)), T.as_strided_copy(x, (2, 2), (5, 0), 3)


def written_through_strides(T, x):
    # PyTorch's own `as_strided_scatter` gives the input a wrong gradient.
    result = x.sin()
    result.as_strided((6,), (3,)).copy_(x[0, 0])
    return result


OPS = [
    Op("as_strided", box, call=strided, sizes=NOT_EMPTY),
    Op(
        "as_strided_scatter",
        box,
        call=lambda T, x: x.sin().as_strided_scatter(x[0, 0], (6,), (3,)),
        reference=written_through_strides,
        sizes=NOT_EMPTY,
    ),
    Op("view", box, call=lambda T, x: [x.view(to) for to in (T.int8, T.int32, T.int64)], order=0, sizes=NOT_EMPTY),
    Op("hsplit", box, call=pieces, dtypes=REAL + BOOLEAN),
    Op("alias_copy", box, call=copies, order=1),
    Op("select_scatter", box, call=scatters, dtypes=("float64", "float32")),
    Op("rot90", box, call=lambda T, x: [x.rot90(k, (2, 0)) for k in range(4)], dtypes=REAL + INTEGER),
    Op("block_diag", two, call=lambda T, x, y: (T.block_diag(x, y, y[0]), x.diagflat(-1), x.sum_to_size(3))),
    Op("cartesian_prod", lambda make, n: (make(n), make(3)), dtypes=REAL + INTEGER),
    Op(
        "combinations", lambda make, n: (make(n),), call=lambda T, x: (T.combinations(x, 3), T.combinations(x, 2, True))
    ),
    Op("put", lambda make, n: (make(4, 3), make.index(12, n), make(n), True), dtypes=REAL + COMPLEX),
    Op("unravel_index", lambda make, n: (make.index(24, n), (2, 3, 4)), dtypes=INTEGER),
    Op("nonzero_static", one, {"size": 7, "fill_value": -2}, dtypes=INTEGER + BOOLEAN),
    each("gcd lcm heaviside", two, domain=(-12, 12), dtypes=("int64", "int16")),
    Op("heaviside", with_specials, call=lambda T, x: x.heaviside(x.cos()), order=0),
    Op("float_power", two, domain=(0.5, 2), dtypes=REAL + COMPLEX + INTEGER),
    Op("ldexp", two),
    Op("ldexp", lambda make, n: (make(n, 3), make(3, low=0, high=20, dtype="int32"))),
    Op("frexp", one, order=1),
    Op("nextafter", extreme_floats, call=neighbours, order=0, dtypes=REAL + HALF),
    Op("hash_tensor", one, call=lambda T, x: x.hash_tensor(1).to(T.int64), order=0, dtypes=REAL + INTEGER),
    Op("scalar_tensor", lambda make, n: (n,), call=lambda T, n: (T.scalar_tensor(n), T.asarray([n, 2]))),
]
