"""Products of matrices and vectors. Every one that sums goes through `matmul`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.dtypes import DType, computation_dtype, promote_types
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large
from pliant.ops.arguments import axis_of, expect_tensor
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import Operand, broadcast_into, broadcast_shape, kind_of_number, refuse_kinds
from pliant.primitives import products as primitive
from pliant.primitives.elementwise import conjugate, convert, make_complex, split_complex
from pliant.sizes import prove, require, require_equal, shown

__all__ = [
    "addbmm",
    "addmm",
    "addmv",
    "addr",
    "baddbmm",
    "bmm",
    "cdist",
    "cross",
    "dot",
    "inner",
    "kron",
    "matmul",
    "mm",
    "mv",
    "outer",
    "tensordot",
    "vdot",
]

_DISTANCE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")
# With more points than this on either side, Euclidean distances are cheaper through a matrix product.
_FEW_POINTS = 25


def _product_dtype(op: str, left: DType, right: DType) -> DType:
    if left is not right and left.is_complex == right.is_complex:
        raise RuntimeError(f"{op}: the operands have dtypes {left} and {right}; convert one with .to()")
    dtype = promote_types(left, right)
    refuse_kinds(op, dtype, dtypes.BOOLEAN)
    return dtype


@compiled_when_large
def _multiply_matrices(op: str, left: Tensor, right: Tensor) -> Tensor:
    """The product of two stacks of matrices of one precision. Real with complex takes two real products."""
    if left.dtype.is_complex and not right.dtype.is_complex:
        return make_complex(*(_multiply_matrices(op, part, right) for part in split_complex(left)))
    if right.dtype.is_complex and not left.dtype.is_complex:
        return make_complex(*(_multiply_matrices(op, left, part) for part in split_complex(right)))
    if right.ndim > 2:
        batch = broadcast_shape(op, left.shape[:-2], right.shape[:-2])
        left, right = (broadcast_into(op, x, (*batch, *x.shape[-2:])) for x in (left, right))
    return primitive.matmul(left, right)


def _wide_product(op: str, input: Tensor, other: Tensor) -> tuple[Tensor, DType]:
    """`input @ other` before it is rounded, and the dtype to round it to."""
    shapes = tuple(input.shape), tuple(other.shape)
    if not input.ndim or not other.ndim:
        raise RuntimeError("{}: both operands need a dimension, but have shapes {} and {}".format(op, *shown(shapes)))
    dtype = _product_dtype(op, input.dtype, other.dtype)
    wide = computation_dtype(dtype)
    left = convert(input, wide if input.dtype.kind == wide.kind else wide.to_real())
    right = convert(other, wide if other.dtype.kind == wide.kind else wide.to_real())
    left = left.unsqueeze(0) if input.ndim == 1 else left
    right = right.unsqueeze(1) if other.ndim == 1 else right
    template = op + ": shapes {} and {} cannot be multiplied; the columns of the first must match the second's rows"
    require_equal(left.shape[-1], right.shape[-2], template, *shapes)
    result = _multiply_matrices(op, left, right)
    result = result.squeeze(-2) if input.ndim == 1 else result
    return result.squeeze(-1) if other.ndim == 1 else result, dtype


def product(op: str, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, with errors that name `op`."""
    return convert(*_wide_product(op, left, right))


def matmul(input: Tensor, other: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and for batch dimensions.

    A transpose flag exchanges its operand's last two dimensions, without a copy and without conjugating. A real
    operand may meet a complex one. Products of 16-bit floats are accumulated in float32.
    """
    left, right = expect_tensor("matmul", input), expect_tensor("matmul", other, "other")
    left = primitive.swap_last(left) if transpose_x and left.ndim > 1 else left
    right = primitive.swap_last(right) if transpose_y and right.ndim > 1 else right
    return product("matmul", left, right)


def _expect_ranks(op: str, left: Tensor, right: Tensor, ranks: tuple[int, int]) -> None:
    if (expect_tensor(op, left).ndim, expect_tensor(op, right, "other").ndim) != ranks:
        raise RuntimeError(
            f"{op}: expected a {ranks[0]}-D and a {ranks[1]}-D tensor, but got shapes {shown(left.shape)} and "
            f"{shown(right.shape)}; matmul() takes any"
        )
    if ranks == (3, 3):
        template = op + ": shapes {} and {} have different batch sizes; matmul() broadcasts"
        require_equal(left.shape[0], right.shape[0], template, tuple(left.shape), tuple(right.shape))


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    _expect_ranks("mm", input, mat2, (2, 2))
    return product("mm", input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long stacks of matrices."""
    _expect_ranks("bmm", input, mat2, (3, 3))
    return product("bmm", input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _expect_ranks("mv", input, vec, (2, 1))
    return product("mv", input, vec)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The dot product of two vectors, without conjugation."""
    _expect_ranks("dot", input, tensor, (1, 1))
    return product("dot", input, tensor)


def vdot(input: Tensor, other: Tensor) -> Tensor:
    """The dot product of two vectors, of which the first is conjugated."""
    _expect_ranks("vdot", input, other, (1, 1))
    return product("vdot", conjugate(input), other)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of an element of one vector and an element of another."""
    _expect_ranks("outer", input, vec2, (1, 1))
    return input.unsqueeze(1) * vec2


def inner(input: Tensor, other: Tensor) -> Tensor:
    """The sum of products over the last dimension of both tensors. A 0-d tensor just scales the other."""
    if not expect_tensor("inner", input).ndim or not expect_tensor("inner", other, "other").ndim:
        return input * other
    return _contract("inner", input, other, [input.ndim - 1], [other.ndim - 1])


def _scaled_sum(op: str, input: Tensor, wide: Tensor, dtype: DType, beta: Operand, alpha: Operand) -> Tensor:
    """`beta * input + alpha * wide`, rounded once. With `beta` zero, NaN in `input` does not spread."""
    dtype = _product_dtype(op, expect_tensor(op, input).dtype, dtype)
    factors: list[Operand] = []
    for name, factor in (("beta", beta), ("alpha", alpha)):
        kind = factor.dtype.kind if isinstance(factor, Tensor) else kind_of_number(factor)
        if kind is None or (kind == dtypes.COMPLEX and not dtype.is_complex):
            raise RuntimeError(f"{op}: {name} must be a number that {dtype} can hold, not {factor!r}")
        factors.append(math.trunc(factor) if kind > dtype.kind else factor)  # type: ignore[arg-type]
    beta, alpha = factors
    addend = broadcast_into(op, convert(input, computation_dtype(dtype)), wide.shape)
    if not prove(beta == 1):
        if not prove(beta != 0):
            addend = addend.where(input.new_full((), beta != 0, dtype=dtypes.bool), 0)
        addend = addend * beta
    return convert(addend + (wide if prove(alpha == 1) else wide * alpha), dtype)


@has_in_place_form
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`."""
    _expect_ranks("addmm", mat1, mat2, (2, 2))
    return _scaled_sum("addmm", input, *_wide_product("addmm", mat1, mat2), beta, alpha)


@has_in_place_form
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * (mat @ vec)`."""
    _expect_ranks("addmv", mat, vec, (2, 1))
    return _scaled_sum("addmv", input, *_wide_product("addmv", mat, vec), beta, alpha)


@has_in_place_form
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    _expect_ranks("addr", vec1, vec2, (1, 1))
    if expect_tensor("addr", input).dtype is vec1.dtype is vec2.dtype is dtypes.bool:
        products = outer(vec1, vec2) & (alpha != 0)
        return (broadcast_into("addr", input, products.shape) & (beta != 0)) | products
    return _scaled_sum("addr", input, *_wide_product("addr", vec1.unsqueeze(1), vec2.unsqueeze(0)), beta, alpha)


@has_in_place_form
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    _expect_ranks("baddbmm", batch1, batch2, (3, 3))
    return _scaled_sum("baddbmm", input, *_wide_product("baddbmm", batch1, batch2), beta, alpha)


@has_in_place_form
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    _expect_ranks("addbmm", batch1, batch2, (3, 3))
    products, dtype = _wide_product("addbmm", batch1, batch2)
    return _scaled_sum("addbmm", input, products.sum(0, dtype=products.dtype), dtype, beta, alpha)


def _contract(op: str, left: Tensor, right: Tensor, left_axes: Sequence[int], right_axes: Sequence[int]) -> Tensor:
    """The sum of products over pairs of axes. The other axes of `left` come first, then those of `right`."""
    template = op + ": dimension {} of shape {} and dimension {} of shape {} are contracted, so they must be equal"
    for first, second in zip(left_axes, right_axes):
        values = first, tuple(left.shape), second, tuple(right.shape)
        require_equal(left.shape[first], right.shape[second], template, *values)
    rows = [axis for axis in range(left.ndim) if axis not in left_axes]
    columns = [axis for axis in range(right.ndim) if axis not in right_axes]
    row_shape, column_shape = [left.shape[axis] for axis in rows], [right.shape[axis] for axis in columns]
    depth = math.prod(left.shape[axis] for axis in left_axes)
    left = left.permute([*rows, *left_axes]).reshape([*row_shape, depth])
    right = right.permute([*right_axes, *columns]).reshape(depth, math.prod(column_shape))
    return product(op, left, right).reshape([*row_shape, *column_shape])


def tensordot(a: Tensor, b: Tensor, dims: int | Tensor | Sequence[Sequence[int]] = 2) -> Tensor:
    """The sum of products over the last `dims` dimensions of `a` and the first of `b`, or over two lists of them."""
    a, b = expect_tensor("tensordot", a, "a"), expect_tensor("tensordot", b, "b")
    if isinstance(dims, Tensor):
        dims = dims.item() if dims.numel() == 1 else dims.tolist()
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot: cannot contract {dims} dimensions of a {a.ndim}-D and a {b.ndim}-D tensor")
        dims = range(-dims, 0), range(dims)
    left_axes, right_axes = ([axis_of("tensordot", dim, x.ndim) for dim in listed] for x, listed in zip((a, b), dims))
    if not len(left_axes) == len(right_axes) == len(set(left_axes)) == len(set(right_axes)):
        raise RuntimeError(f"tensordot: dims must be two equally long lists of distinct dimensions, not {dims}")
    a_shape, b_shape = list(a.shape), list(b.shape)
    for first, second in zip(left_axes, right_axes):
        a_shape[first] = b_shape[second] = broadcast_shape("tensordot", [a_shape[first]], [b_shape[second]])[0]
    a, b = broadcast_into("tensordot", a, a_shape), broadcast_into("tensordot", b, b_shape)
    return _contract("tensordot", a, b, left_axes, right_axes)


def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a copy of `other` for each element of `input`, scaled by it."""
    rank = max(expect_tensor("kron", input).ndim, expect_tensor("kron", other, "other").ndim)
    blocks, block = ((1,) * (rank - x.ndim) + tuple(x.shape) for x in (input, other))
    left = input.reshape([size for count in blocks for size in (count, 1)])
    right = other.reshape([size for length in block for size in (1, length)])
    return (left * right).reshape([count * length for count, length in zip(blocks, block)])


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product of 3-vectors along `dim`, by default the first dimension of size 3."""
    shapes = tuple(expect_tensor("cross", input).shape), tuple(expect_tensor("cross", other, "other").shape)
    dtype = _product_dtype("cross", input.dtype, other.dtype)
    if dim is None:
        dim = next((axis for axis, size in enumerate(input.shape) if size == 3), -1)
    template = "cross: shapes {} and {} must have the same number of dimensions, and size 3 in dimension {}"
    require(input.ndim == other.ndim > 0, template, *shapes, dim)
    axis = axis_of("cross", dim, input.ndim)
    for shape in shapes:
        require_equal(shape[axis], 3, template, *shapes, dim)
    left, right = (convert(x, computation_dtype(dtype)) for x in (input, other))
    return convert(left.roll(-1, axis) * right.roll(1, axis) - left.roll(1, axis) * right.roll(-1, axis), dtype)


def _euclidean_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    # The terms cancel for nearby points, so they are computed in float64.
    left, right = convert(x1, dtypes.float64), convert(x2, dtypes.float64)
    squares = (left * left).sum(-1).unsqueeze(-1) + (right * right).sum(-1).unsqueeze(-2)
    squares = squares - 2 * product("cdist", left, primitive.swap_last(right))
    coincide = squares <= 0
    return convert(squares.masked_fill(coincide, 1).sqrt().masked_fill(coincide, 0), x1.dtype)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _DISTANCE_MODES[0]) -> Tensor:
    """The `p`-norm distance between each row of `x1` and each row of `x2`."""
    if compute_mode not in _DISTANCE_MODES:
        raise ValueError(f"cdist: compute_mode must be one of {_DISTANCE_MODES}, not {compute_mode!r}")
    shapes = tuple(expect_tensor("cdist", x1, "x1").shape), tuple(expect_tensor("cdist", x2, "x2").shape)
    template = "cdist: shapes {} and {} must each have at least 2 dimensions, and the same last size"
    require(x1.ndim >= 2 and x2.ndim >= 2, template, *shapes)
    require_equal(x1.shape[-1], x2.shape[-1], template, *shapes)
    if not _product_dtype("cdist", x1.dtype, x2.dtype).is_floating_point:
        raise RuntimeError(f"cdist: expected floating-point tensors, not {x1.dtype} and {x2.dtype}")
    require(p >= 0, "cdist: p must not be negative, but is {}", p)
    is_large = prove(x1.shape[-2] > _FEW_POINTS) or prove(x2.shape[-2] > _FEW_POINTS)
    is_worthwhile = compute_mode == _DISTANCE_MODES[0] and is_large and x1.dtype is not dtypes.float64
    if (is_worthwhile or compute_mode == _DISTANCE_MODES[1]) and p == 2:
        return _euclidean_by_product(x1, x2)
    left, right = (convert(x, computation_dtype(x.dtype)) for x in (x1, x2))
    return convert((left.unsqueeze(-2) - right.unsqueeze(-3)).norm(p, -1), x1.dtype)
