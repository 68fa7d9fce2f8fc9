"""Running sums, products and extremes along one dimension, which may be jagged."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER, DType
from pliant.core.tensor import Tensor
from pliant.jagged.packing import Packing
from pliant.jagged.tensor import JaggedTensor, is_packed, pack, wrap
from pliant.ops.arguments import axis_of, expect_tensor
from pliant.ops.extremes import positions_along
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import refuse_kinds
from pliant.ops.reductions import total_dtype, widened
from pliant.ops.sorting import ValuesAndIndices
from pliant.primitives import scans as primitive
from pliant.primitives.elementwise import convert, make_complex, where, zero_where
from pliant.primitives.indexing import gather
from pliant.primitives.scans import as_lines, shifted
from pliant.primitives.views import detach, expand, reshape

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "logcumsumexp"]


class _Lines:
    """A tensor in the shape, and in one of the dtypes, that scans take.

    The rows of a jagged dimension lie end to end in one line, and the scans here begin anew where each one `starts`.
    """

    def __init__(self, op: str, input: Tensor, dim: int, dtype: DType) -> None:
        axis = axis_of(op, dim, input.ndim)
        x = widened(input, dtype) if dtype.is_inexact else convert(convert(input, dtype), dtypes.int64)
        self._packing: Packing | None = None
        self._row_positions: Tensor | None = None
        if isinstance(x, JaggedTensor):
            x, axis = self._packed(op, x, axis)
        self._shape = tuple(x.shape)
        self.elements = as_lines(x, axis)
        self.starts: Tensor | None = None
        if self._row_positions is not None:
            self.starts = expand(self._row_positions == 0, shape=tuple(self.elements.shape))

    def _packed(self, op: str, x: JaggedTensor, axis: int) -> tuple[Tensor, int]:
        """The dense values of `x`, and their axis that runs along `axis`."""
        if not is_packed(x, axis):
            self._packing = x._packing
            return x.values(), 1 + x._packing.dense_axes(x.ndim).index(axis)
        self._packing = x._packing.ending_with(op, [axis])
        level = self._packing.level
        self._row_positions = level.positions(level.depth).unsqueeze(1)
        return pack(x, self._packing, x.ndim), 0

    @property
    def positions(self) -> Tensor:
        """Each element's position along the dimension."""
        return positions_along(self.elements, 1) if self._row_positions is None else self._row_positions

    def restored(self, lines: Tensor, dtype: DType) -> Tensor:
        """A result in the input's shape."""
        result = convert(reshape(lines, shape=self._shape), dtype)
        return result if self._packing is None else wrap(result, self._packing)

    def recurrence(self, factors: Tensor, terms: Tensor) -> Tensor:
        """`result[i] = factors[i] * result[i - 1] + terms[i]`."""
        factors = factors if self.starts is None else zero_where(self.starts, factors)
        return primitive.recurrence(factors, terms, reverse=False)

    def running_maximum(self, x: Tensor) -> Tensor:
        """The largest element so far."""
        if self.starts is None:
            return primitive.running_maximum(x, reverse=False)
        return primitive.restarting_maximum(convert(~self.starts, x.dtype), x, reverse=False)


@has_in_place_form
def cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The running sum along `dim`. Integers and booleans sum as int64."""
    dtype = total_dtype("cumsum", expect_tensor("cumsum", input), dtype)
    lines = _Lines("cumsum", input, dim, dtype)
    x = lines.elements
    totals = primitive.running_sum(x, reverse=False) if lines.starts is None else lines.recurrence(x.new_ones(()), x)
    return lines.restored(totals, dtype)


@has_in_place_form
def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The running product along `dim`. Integers and booleans multiply as int64."""
    dtype = total_dtype("cumprod", expect_tensor("cumprod", input), dtype)
    lines = _Lines("cumprod", input, dim, dtype)
    x = lines.elements
    if lines.starts is None:
        return lines.restored(primitive.running_product(x, reverse=False), dtype)
    return lines.restored(lines.recurrence(x, zero_where(~lines.starts, x)), dtype)


def _running_extreme(op: str, input: Tensor, dim: int, is_largest: bool) -> ValuesAndIndices:
    refuse_kinds(op, expect_tensor(op, input).dtype, COMPLEX)
    lines = _Lines(op, input, dim, input.dtype)
    keys = detach(lines.elements)
    if not is_largest:
        # Unlike negation, inversion reverses the order of all integers, the lowest included.
        keys = -keys if keys.dtype.is_inexact else ~keys
    outer, along, inner = (positions_along(keys, axis) for axis in range(3))
    leads = (keys == lines.running_maximum(keys)) | (keys != keys)
    leaders = primitive.running_maximum(zero_where(~leads, along), reverse=False)
    values = gather(lines.elements, outer, leaders, inner)
    indices = leaders - (along - lines.positions)
    return ValuesAndIndices(lines.restored(values, input.dtype), lines.restored(indices, dtypes.int64))


def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The running maximum along `dim`, and the position at which it last occurred."""
    return _running_extreme("cummax", input, dim, is_largest=True)


def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The running minimum along `dim`, and the position at which it last occurred."""
    return _running_extreme("cummin", input, dim, is_largest=False)


def _whole_turns(lines: _Lines, logarithms: Tensor) -> Tensor:
    """What moves each principal logarithm to the branch of the larger of its term and the total before it."""
    terms = detach(lines.elements)
    restarts = (terms.real >= shifted(logarithms.real, 0)) | (lines.positions == 0)
    nearest = where(restarts, terms.imag, shifted(logarithms.imag, 0))
    jumps = ((nearest - logarithms.imag) / math.tau).round()
    angles = math.tau * lines.recurrence(convert(~restarts, jumps.dtype), jumps)
    return make_complex(angles.new_zeros(()), angles)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input), dim))`, without overflow or underflow."""
    refuse_kinds("logcumsumexp", expect_tensor("logcumsumexp", input).dtype, BOOLEAN, INTEGER)
    lines = _Lines("logcumsumexp", input, dim, input.dtype)
    x = lines.elements
    # Each total is held relative to the largest term so far. That scale cancels, so it is detached.
    limit = float(np.finfo(x.dtype.numpy).max)
    peaks = lines.running_maximum(detach(x).real).clamp(-limit, limit)
    rescaling = convert((shifted(peaks, -limit) - peaks).exp(), x.dtype)
    result = lines.recurrence(rescaling, (x - peaks).exp()).log() + peaks
    if input.dtype.is_complex:
        result = result + _whole_turns(lines, detach(result))
    return lines.restored(result, input.dtype)
