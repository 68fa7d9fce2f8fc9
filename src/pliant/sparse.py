"""Ops for sparse tensors that differ from the dense op of the same name, or have none. See docs/sparse.md."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.ops.arguments import Dims, axis_of, dtype_of, expect_inexact, expect_same_dtype, expect_tensor
from pliant.ops.matrices.products import addmm
from pliant.ops.promotion import broadcast_into
from pliant.ops.sparse.construction import sparse_coo_tensor
from pliant.ops.sparse.patterns import Compressed, Layout, in_rows, raveled, runs_of
from pliant.ops.sparse.products import dot_products, weighted_rows
from pliant.ops.sparse.rearranging import from_coordinates, in_layout, kept_where
from pliant.ops.sparse.tensor import SparseTensor, coalesced, widened
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert, zero_where
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.products import as_rows, swap_last
from pliant.primitives.segments import lengths_of, segment_reduce
from pliant.sizes import require, require_shape

__all__ = [
    "DoubleTensor",
    "FloatTensor",
    "LongTensor",
    "addmm",
    "check_sparse_tensor_invariants",
    "log_softmax",
    "mm",
    "sampled_addmm",
    "softmax",
    "spdiags",
    "sum",
]

_COMBINERS = {"sum": "add", "mean": "add", "amax": "maximum", "max": "maximum", "amin": "minimum", "min": "minimum"}


def _expect_sparse(op: str, value: Tensor) -> SparseTensor:
    expect_tensor(op, value)
    if not isinstance(value, SparseTensor):
        raise RuntimeError(f"{op}: expected a sparse tensor; call to_sparse() on it, or use the dense op")
    return value


def mm(mat1: Tensor, mat2: Tensor, reduce: str | None = None) -> Tensor:
    """The product of two matrices. `reduce` is how the terms of a row combine: "sum", "mean", "amax" or "amin"."""
    if reduce is None:
        return expect_tensor("sparse.mm", mat1, "mat1").mm(mat2)
    op = "sparse.mm"
    if reduce not in _COMBINERS:
        raise RuntimeError(f"{op}: reduce must be 'sum', 'mean', 'amax' or 'amin', not {reduce!r}")
    left, right = in_layout(_expect_sparse(op, mat1), Layout.sparse_csr), expect_same_dtype(op, mat1, mat2, "mat2")
    template = op + ": reduce needs a sparse matrix and a dense one that fit, but got shapes {} and {}"
    shapes = tuple(left.shape), tuple(right.shape)
    require(left.ndim == right.ndim == 2 and not right._is_wrapper, template, *shapes)
    require(left.shape[1] == right.shape[0], template, *shapes)
    pattern = left._pattern
    assert isinstance(pattern, Compressed)
    terms = weighted_rows(widened(left._entries), pattern.indices, widened(right))
    result, counts = (
        segment_reduce(terms, pattern.offsets, _COMBINERS[reduce]),
        lengths_of(pattern.offsets).unsqueeze(1),
    )
    return convert(result / counts.clamp(min=1) if reduce == "mean" else zero_where(counts == 0, result), left.dtype)


def sampled_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: complex = 1.0, alpha: complex = 1.0) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`, computed only where the sparse `input` has entries."""
    op = "sparse.sampled_addmm"
    _expect_sparse(op, input)
    left, right = expect_same_dtype(op, input, mat1, "mat1"), expect_same_dtype(op, input, mat2, "mat2")
    template = op + ": shapes {} and {} cannot be multiplied"
    require(left.ndim == right.ndim >= 2, template, tuple(left.shape), tuple(right.shape))
    require_shape((*left.shape[:-2], left.shape[-1]), right.shape[:-1], template)
    shape = (*left.shape[:-1], right.shape[-1])
    require_shape(input.shape[-2:], shape[-2:], op + ": the input's matrices have shape {}, but the products have {}")
    result = in_layout(_expect_sparse(op, broadcast_into(op, input, shape)), input.layout)
    *batch, rows, columns = result._pattern.coordinates()
    rows, columns = (
        raveled([*batch, own], (*shape[:-2], size), own.shape[0]) for own, size in zip((rows, columns), shape[-2:])
    )
    products = dot_products(as_rows(widened(left)), rows, as_rows(widened(swap_last(right)).contiguous()), columns)
    return result._rewrap(convert(widened(result._entries) * beta + products * alpha, input.dtype))


def sum(input: Tensor, dim: Dims = None, dtype: DType | None = None) -> Tensor:
    """The sum over `dim`, or over everything. It is dense if no sparse dimension is left."""
    return _expect_sparse("sparse.sum", input).sum(dim, dtype=dtype)


def _along(op: str, function: Callable[[Tensor, int], Tensor], input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    """`function` of the entries that each line along `dim` stores."""
    x = coalesced(_expect_sparse(op, input))
    axis, pattern = axis_of(op, dim, x.ndim), x._pattern
    entries = convert(x._entries, expect_inexact(op, dtype_of(op, dtype, x.dtype)))
    if axis >= len(pattern.sizes):
        return x._rewrap(function(entries, axis - len(pattern.sizes) + 1))
    if isinstance(pattern, Compressed) and axis == len(pattern.sizes) - 1 - (x.layout is Layout.sparse_csc):
        return x._rewrap(function(in_rows(entries, pattern.offsets), 1).values())
    others = [other for other in range(len(pattern.sizes)) if other != axis]
    coordinates, sizes = pattern.coordinates(), tuple(pattern.sizes[other] for other in others)
    lines = runs_of(raveled([coordinates[other] for other in others], sizes, pattern.count))
    results = function(in_rows(gather(entries, lines.order), lines.offsets), 1).values()
    return x._rewrap(scatter(results.new_zeros(results.shape), results, lines.order, combiner="replace"))


def softmax(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The softmax of the stored entries along `dim`. The others count as minus infinity."""
    return _along("sparse.softmax", Tensor.softmax, input, dim, dtype)


def log_softmax(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, at the stored entries."""
    return _along("sparse.log_softmax", Tensor.log_softmax, input, dim, dtype)


def spdiags(diagonals: Tensor, offsets: Tensor, shape: Sequence[int], layout: Layout | None = None) -> Tensor:
    """A matrix that has `diagonals[k, c]` in column `c` of the diagonal `offsets[k]` above the main one."""
    op = "sparse.spdiags"
    diagonals, offsets = expect_tensor(op, diagonals, "diagonals"), expect_tensor(op, offsets, "offsets").reshape(-1, 1)
    diagonals = diagonals.unsqueeze(0) if diagonals.ndim == 1 else diagonals
    template = op + ": diagonals of shape {} and {} offsets do not make a matrix of shape {}"
    is_fit = diagonals.ndim == len(shape) == 2 and diagonals.shape[0] == offsets.shape[0]
    require(is_fit, template, tuple(diagonals.shape), offsets.shape[0], tuple(shape))
    columns = iota(length=diagonals.shape[1]).expand(diagonals.shape)
    rows, columns = (columns - offsets).flatten(), columns.flatten()
    unclipped = from_coordinates(diagonals.flatten(), (rows, columns), tuple(shape))
    clipped = kept_where(unclipped, (rows >= 0) & (rows < shape[0]) & (columns < shape[1]))
    return in_layout(clipped, layout or Layout.sparse_coo)


class _TensorType(type):
    """An older constructor, which takes indices, values and perhaps a size, or sizes alone."""

    dtype: DType

    def __call__(cls, *arguments: Sequence[int]) -> Tensor:
        is_sized = all(isinstance(argument, int) for argument in arguments)
        return sparse_coo_tensor(*((arguments or (0,),) if is_sized else arguments), dtype=cls.dtype)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_sparse and value.dtype is cls.dtype


class FloatTensor(metaclass=_TensorType):
    """`sparse_coo_tensor` for float32."""

    dtype = dtypes.float32


class DoubleTensor(metaclass=_TensorType):
    """`sparse_coo_tensor` for float64."""

    dtype = dtypes.float64


class LongTensor(metaclass=_TensorType):
    """`sparse_coo_tensor` for int64."""

    dtype = dtypes.int64


class check_sparse_tensor_invariants(contextlib.ContextDecorator, contextlib.nullcontext):
    """PyTorch's switch for checking indices. Pliant always checks them, so it changes nothing."""

    def __init__(self, enable: bool = True) -> None:
        super().__init__()

    @staticmethod
    def is_enabled() -> bool:
        """True."""
        return True

    @staticmethod
    def enable() -> None:
        """Nothing to do."""

    disable = enable
