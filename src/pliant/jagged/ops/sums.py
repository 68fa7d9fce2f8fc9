"""Between lengths, offsets and positions. A result has its input's dtype. "Asynchronous" is only part of the names."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.jagged.arguments import as_size, checked_offsets, expect_tensor, integers, offsets_of, widened
from pliant.jagged.padding import between
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert
from pliant.primitives.segments import segment_reduce, spread, starts_of
from pliant.primitives.views import concatenate
from pliant.sizes import require


def _narrowed(op: str, sums: Tensor, lengths: Tensor) -> Tensor:
    result = convert(sums, lengths.dtype)
    if lengths.dtype is not dtypes.int64:
        template = op + ": the sum {} does not fit in {}; convert the lengths with long()"
        ensure(result == sums, template, sums, values=(lengths.dtype,), error=OverflowError)
    return result


def asynchronous_complete_cumsum(t_in: Tensor) -> Tensor:
    """0 and then the running sums, of a vector or of each row of a matrix: `[3, 0, 2]` gives `[0, 3, 3, 5]`."""
    op = "asynchronous_complete_cumsum"
    lengths = integers(op, "the lengths", t_in, 1, 2)
    zero = full(shape=(*lengths.shape[:-1], 1), value=0, dtype=dtypes.int64)
    return _narrowed(op, concatenate(zero, lengths.cumsum(-1), axis=lengths.ndim - 1), t_in)


def _running_sums(op: str, t_in: Tensor) -> Tensor:
    expect_tensor(op, "the lengths", t_in)
    return integers(op, "the lengths", t_in.flatten()).cumsum(0).reshape(t_in.shape)


def asynchronous_inclusive_cumsum(t_in: Tensor) -> Tensor:
    """The running sums of all elements in order: `[3, 0, 2]` gives `[3, 3, 5]`."""
    op = "asynchronous_inclusive_cumsum"
    return _narrowed(op, _running_sums(op, t_in), t_in)


def asynchronous_exclusive_cumsum(t_in: Tensor) -> Tensor:
    """For each element, the sum of those before it: `[3, 0, 2]` gives `[0, 3, 3]`."""
    op = "asynchronous_exclusive_cumsum"
    return _narrowed(op, _running_sums(op, t_in) - t_in, t_in)


def offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    """Each entry's position in its row, from where the rows start: `[0, 3, 3]` and 5 give `[0, 1, 2, 0, 1]`."""
    op = "offsets_range"
    total = as_size(op, "range_size", range_size)
    end = full(shape=(1,), value=total, dtype=dtypes.int64)
    complete = checked_offsets(op, concatenate(integers(op, "the offsets", offsets), end, axis=0))
    ensure(complete[0] == 0, op + ": the offsets must start at 0, not at {}", complete[0], error=ValueError)
    return convert(iota(length=total) - spread(starts_of(complete), complete, total), offsets.dtype)


def lengths_range(t_in: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Each entry's position in its row: `[3, 0, 2]` gives `[0, 1, 2, 0, 1]`. `shape` holds as many elements."""
    op = "lengths_range"
    offsets = offsets_of(op, integers(op, "the lengths", t_in))
    total = read_number(offsets[-1], 0)
    if shape is not None:
        require(math.prod(shape) == total, op + ": the rows hold {} entries, unlike shape {}", total, tuple(shape))
    return convert(iota(length=total) - spread(starts_of(offsets), offsets, total), t_in.dtype)


def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    """The sum of each run of `values`. The offsets `csr_seg` count in steps of `batch_size`."""
    op = "segment_sum_csr"
    expect_tensor(op, "the values", values, 1)
    steps = integers(op, "csr_seg", csr_seg) * as_size(op, "batch_size", batch_size)
    covering = between(0, checked_offsets(op, steps, values.shape[0]), values.shape[0])
    return convert(segment_reduce(widened(op, values)[0], covering, "add")[1:-1], values.dtype).clone()
