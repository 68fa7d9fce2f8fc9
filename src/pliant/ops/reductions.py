"""Sums, means and extremes over dimensions."""

from __future__ import annotations

from typing import Any

from pliant.core import dtypes
from pliant.core.dtypes import COMPLEX, DType, computation_dtype
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.ops.arguments import Dims, axes_of, dtype_of, expect_tensor
from pliant.ops.promotion import refuse_kinds
from pliant.primitives.elementwise import convert
from pliant.primitives.reductions import reduce_max, reduce_min, reduce_sum
from pliant.primitives.views import reshape
from pliant.sizes import require

__all__ = ["all", "amax", "amin", "any", "mean", "sum"]


def widened(input: Tensor, dtype: DType) -> Tensor:
    """`input` rounded to `dtype`, in the dtype that a reduction of that computes in."""
    return convert(convert(input, dtype), computation_dtype(dtype))


def drop_axes(reduced: Tensor, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    """The result of a reduction primitive, without its reduced axes unless `keepdim`."""
    if keepdim or not axes:
        return reduced
    return reshape(reduced, shape=tuple(size for axis, size in enumerate(reduced.shape) if axis not in axes))


def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum over `dim`, or over everything. Integers and booleans sum as int64."""
    axes = axes_of("sum", dim, expect_tensor("sum", input).ndim)
    dtype = dtype_of("sum", dtype, input.dtype if input.dtype.is_inexact else dtypes.int64)
    return convert(drop_axes(reduce_sum(widened(input, dtype), axes=axes), axes, keepdim), dtype)


def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean over `dim`, or over everything. The mean of no elements is NaN."""
    axes = axes_of("mean", dim, expect_tensor("mean", input).ndim)
    dtype = dtype_of("mean", dtype, input.dtype)
    if not dtype.is_inexact:
        raise RuntimeError(f"mean: the dtype must be floating-point or complex, not {dtype}; pass dtype=, or convert")
    return convert(drop_axes(reduce_sum(widened(input, dtype), axes=axes) / input._count(axes), axes, keepdim), dtype)


def _extremum(op: str, reduction: Primitive, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    axes = axes_of(op, dim, expect_tensor(op, input).ndim)
    refuse_kinds(op, input.dtype, COMPLEX)
    for axis in axes:
        template = op + ": dimension {} of shape {} is empty, and an extreme needs at least one element"
        require(input.shape[axis] > 0, template, axis, tuple(input.shape), error=IndexError)
    return convert(drop_axes(reduction(widened(input, input.dtype), axes=axes), axes, keepdim), input.dtype)


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest element over `dim`, or over everything."""
    return _extremum("amax", reduce_max, input, dim, keepdim)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest element over `dim`, or over everything."""
    return _extremum("amin", reduce_min, input, dim, keepdim)


def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element over `dim`, or at all, is nonzero."""
    return sum(input, dim, keepdim, dtype=dtypes.bool)


def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element over `dim`, or at all, is nonzero."""
    return ~any(input == 0, dim, keepdim)
