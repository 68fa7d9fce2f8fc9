"""Running sums, products and extremes along one dimension."""

from __future__ import annotations

import math

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER
from pliant.core.tensor import Tensor
from pliant.ops.arguments import axis_of, expect_tensor
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import refuse_kinds
from pliant.ops.reducing.reductions import total_dtype, widened
from pliant.ops.reducing.sorting import ValuesAndIndices
from pliant.ops.shaping.shapes import positions_along
from pliant.ops.types import DTypeLike
from pliant.primitives.elementwise import convert, make_complex, where, zero_where
from pliant.primitives.indexing import gather
from pliant.primitives.scans import as_lines, recurrence, running_maximum, running_product, running_sum, shifted
from pliant.primitives.views import detach, reshape

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "logcumsumexp"]


def _lines(op: str, input: Tensor, dim: int, dtype: dtypes.DType) -> Tensor:
    """`input` rounded to `dtype`, in the shape and in one of the dtypes that scans have native code for."""
    x = widened(input, dtype)
    return as_lines(x if dtype.is_inexact else convert(x, dtypes.int64), axis_of(op, dim, input.ndim))


def _restored(lines: Tensor, input: Tensor, dtype: dtypes.DType) -> Tensor:
    return convert(reshape(lines, shape=tuple(input.shape)), dtype)


@has_in_place_form
def cumsum(input: Tensor, dim: int, *, dtype: DTypeLike = None) -> Tensor:
    """The running sum along `dim`. Integers and booleans sum as int64."""
    dtype = total_dtype("cumsum", expect_tensor("cumsum", input), dtype)
    return _restored(running_sum(_lines("cumsum", input, dim, dtype), reverse=False), input, dtype)


@has_in_place_form
def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike = None) -> Tensor:
    """The running product along `dim`. Integers and booleans multiply as int64."""
    dtype = total_dtype("cumprod", expect_tensor("cumprod", input), dtype)
    return _restored(running_product(_lines("cumprod", input, dim, dtype), reverse=False), input, dtype)


def _running_extreme(op: str, input: Tensor, dim: int, is_largest: bool) -> ValuesAndIndices:
    refuse_kinds(op, expect_tensor(op, input).dtype, COMPLEX)
    lines = _lines(op, input, dim, input.dtype)
    keys = detach(lines)
    if not is_largest:
        # Unlike negation, inversion reverses the order of all integers, the lowest included.
        keys = -keys if keys.dtype.is_inexact else ~keys
    leads = (keys == running_maximum(keys, reverse=False)) | (keys != keys)
    indices = running_maximum(zero_where(~leads, positions_along(lines, 1)), reverse=False)
    values = gather(lines, positions_along(lines, 0), indices, positions_along(lines, 2))
    return ValuesAndIndices(_restored(values, input, input.dtype), _restored(indices, input, dtypes.int64))


def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The running maximum along `dim`, and the position at which it last occurred."""
    return _running_extreme("cummax", input, dim, is_largest=True)


def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The running minimum along `dim`, and the position at which it last occurred."""
    return _running_extreme("cummin", input, dim, is_largest=False)


def _whole_turns(terms: Tensor, logarithms: Tensor) -> Tensor:
    """What moves each principal logarithm to the branch of the larger of its term and the total before it."""
    restarts = terms.real >= shifted(logarithms.real, -math.inf)
    nearest = where(restarts, terms.imag, shifted(logarithms.imag, 0))
    jumps = ((nearest - logarithms.imag) / math.tau).round()
    angles = math.tau * recurrence(convert(~restarts, jumps.dtype), jumps, reverse=False)
    return make_complex(angles.new_zeros(()), angles)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input), dim))`, without overflow or underflow."""
    refuse_kinds("logcumsumexp", expect_tensor("logcumsumexp", input).dtype, BOOLEAN, INTEGER)
    lines = _lines("logcumsumexp", input, dim, input.dtype)
    # Each total is held relative to the largest term so far. That scale cancels, so it is detached.
    limit = float(np.finfo(lines.dtype.numpy).max)
    peaks = running_maximum(detach(lines).real, reverse=False).clamp(-limit, limit)
    rescaling = convert((shifted(peaks, -limit) - peaks).exp(), lines.dtype)
    result = recurrence(rescaling, (lines - peaks).exp(), reverse=False).log() + peaks
    if input.dtype.is_complex:
        result = result + _whole_turns(detach(lines), detach(result))
    return _restored(result, input, input.dtype)
