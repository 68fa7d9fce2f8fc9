"""From lengths to offsets. The results have the dtype of the lengths, and "asynchronous" is only part of the names."""

from __future__ import annotations

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.jagged.arguments import expect_tensor, integers
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full
from pliant.primitives.elementwise import convert
from pliant.primitives.views import concatenate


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
