"""Sums, products, means and truth over dimensions."""

from __future__ import annotations

from pliant.core import dtypes
from pliant.core.dtypes import DType, computation_dtype
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, elements
from pliant.ops.arguments import Dims, axes_of, dtype_of, expect_inexact, expect_tensor
from pliant.ops.types import DTypeLike
from pliant.primitives.elementwise import convert, copy, zero_where
from pliant.primitives.reductions import reduce_max, reduce_min, reduce_product, reduce_sum
from pliant.primitives.views import reshape

__all__ = ["all", "any", "count_nonzero", "mean", "nanmean", "nansum", "prod", "sum"]

_REDUCTIONS = {"sum": reduce_sum, "max": reduce_max, "min": reduce_min}


def widened(input: Tensor, dtype: DType) -> Tensor:
    """`input` rounded to `dtype`, in the dtype that a reduction of that computes in."""
    return convert(convert(input, dtype), computation_dtype(dtype))


def temporary_work(*args: object, **kwargs: object) -> int:
    """The size of a call that NumPy does quickly, and that is compiled only to spare temporaries of megabytes."""
    return elements((*args, *kwargs.values())) // 32


def _widening_work(reduction: str, input: Tensor, dtype: DType, axes: tuple[int, ...]) -> int:
    return 0 if computation_dtype(dtype) is input.dtype else temporary_work(input)


@compiled_when_large(work=_widening_work)
def reduced_widely(reduction: str, input: Tensor, dtype: DType, axes: tuple[int, ...]) -> Tensor:
    """The "sum", "product", "max" or "min" of the widened input. A program widens each element as it reads it."""
    if reduction != "product":
        return _REDUCTIONS[reduction](widened(input, dtype), axes=axes)
    product = widened(input, dtype) if axes else copy(widened(input, dtype))
    for axis in reversed(axes):
        product = reduce_product(product, axes=(axis,))
    return product


def drop_axes(reduced: Tensor, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    """The result of a reduction primitive, without its reduced axes unless `keepdim`."""
    if keepdim or not axes:
        return reduced
    return reshape(reduced, shape=tuple([size for axis, size in enumerate(reduced.shape) if axis not in axes]))


def total_dtype(op: str, input: Tensor, dtype: DTypeLike) -> DType:
    """The dtype of a sum or a product: the one asked for, else the input's, but int64 for integers and booleans."""
    return dtype_of(op, dtype, input.dtype if input.dtype.is_inexact else dtypes.int64)


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None) -> Tensor:
    """The sum over `dim`, or over everything. Integers and booleans sum as int64."""
    axes = axes_of("sum", dim, expect_tensor("sum", input).ndim)
    dtype = total_dtype("sum", input, dtype)
    return convert(drop_axes(reduced_widely("sum", input, dtype, axes), axes, keepdim), dtype)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None) -> Tensor:
    """The mean over `dim`, or over everything. The mean of no elements is NaN."""
    axes = axes_of("mean", dim, expect_tensor("mean", input).ndim)
    dtype = expect_inexact("mean", dtype_of("mean", dtype, input.dtype))
    return convert(drop_axes(reduced_widely("sum", input, dtype, axes) / input._count(axes), axes, keepdim), dtype)


def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None) -> Tensor:
    """The product over `dim`, or over everything. Integers and booleans multiply as int64."""
    axes = axes_of("prod", dim, expect_tensor("prod", input).ndim)
    dtype = total_dtype("prod", input, dtype)
    return convert(drop_axes(reduced_widely("product", input, dtype, axes), axes, keepdim), dtype)


@compiled_when_large(work=temporary_work)
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None) -> Tensor:
    """The sum of the elements that are not NaN."""
    return sum(zero_where(expect_tensor("nansum", input) != input, input), dim, keepdim, dtype=dtype)


@compiled_when_large(work=temporary_work)
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    expect_inexact("nanmean", expect_tensor("nanmean", input).dtype)
    dtype = expect_inexact("nanmean", dtype_of("nanmean", dtype, input.dtype))
    return convert(nansum(widened(input, dtype), dim, keepdim) / sum(input == input, dim, keepdim), dtype)


@compiled_when_large(work=temporary_work)
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements over `dim`, or in all, are nonzero."""
    return sum(convert(expect_tensor("count_nonzero", input), dtypes.bool), dim)


def _any(op: str, truths: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    # Unlike other reductions, these two take an empty sequence to mean no dimensions.
    axes = () if isinstance(dim, tuple | list) and not dim else axes_of(op, dim, truths.ndim)
    return drop_axes(reduce_sum(truths, axes=axes), axes, keepdim)


def _as_truth(result: Tensor, input: Tensor) -> Tensor:
    return convert(result, dtypes.uint8) if input.dtype is dtypes.uint8 else result


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element over `dim`, or at all, is nonzero."""
    return _as_truth(_any("any", convert(expect_tensor("any", input), dtypes.bool), dim, keepdim), input)


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element over `dim`, or at all, is nonzero."""
    return _as_truth(~_any("all", ~convert(expect_tensor("all", input), dtypes.bool), dim, keepdim), input)
