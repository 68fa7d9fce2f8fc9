"""Checks of offsets, lengths and other arguments. They hold in compiled code too, before any position is used."""

from __future__ import annotations

from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.primitives.checks import ensure
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import cast, convert
from pliant.primitives.segments import segment_offsets, starts_of, stops_of
from pliant.sizes import require, require_shape, shown


def expect_tensor(op: str, name: str, tensor: object, *ranks: int) -> None:
    """Require a dense tensor, of one of `ranks` if any are given, and else of any rank but 0."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} must be a Tensor, not {type(tensor).__name__}")
    if tensor._is_wrapper:
        raise TypeError(f"{op}: {name} must be a dense tensor; pass the values() and offsets() of a jagged one")
    if tensor.ndim not in ranks if ranks else tensor.ndim == 0:
        wanted = " or ".join(map(str, ranks)) or "1 or more"
        raise RuntimeError(f"{op}: {name} must have {wanted} dimensions, but has shape {shown(tensor.shape)}")


def expect_shape(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    """Require a dense tensor of `shape`."""
    expect_tensor(op, name, tensor, len(shape))
    template = f"{op}: {name} must have shape {{1}} to fit the other arguments, but has shape {{0}}"
    require_shape(tensor.shape, shape, template)


def as_size(op: str, name: str, size: int | Tensor) -> int:
    """A size that is given as an int or as a 0-d tensor, such as `lengths.max()`."""
    size = read_number(size) if isinstance(size, Tensor) and size.ndim == 0 else size
    if not isinstance(size, int) and not hasattr(size, "__index__"):
        raise TypeError(f"{op}: {name} must be an int, not {type(size).__name__}")
    size = size if isinstance(size, int) else size.__index__()
    require(size >= 0, f"{op}: {name} must not be negative, but is {{}}", size, error=ValueError)
    return size


def widened(op: str, *operands: Tensor) -> list[Tensor]:
    """Operands of one dtype, converted to the dtype that arithmetic on them is done in."""
    dtype = operands[0].dtype
    if dtype is dtypes.bool or any(operand.dtype is not dtype for operand in operands):
        found = " and ".join(str(operand.dtype) for operand in operands)
        raise RuntimeError(f"{op}: the operands must be numbers of one dtype, not {found}; convert them with to()")
    return [convert(operand, dtypes.computation_dtype(dtype)) for operand in operands]


def integers(op: str, name: str, tensor: Tensor, *ranks: int) -> Tensor:
    """An int64 copy of a tensor of integers, which is a vector unless `ranks` are given."""
    expect_tensor(op, name, tensor, *(ranks or (1,)))
    if tensor.dtype.kind != dtypes.INTEGER:
        raise TypeError(f"{op}: {name} must hold integers, not {tensor.dtype}; convert them with long()")
    return cast(tensor, dtype=dtypes.int64)


def ensure_ordered(op: str, offsets: Tensor) -> None:
    """Check that there is at least one offset, and that none is less than the one before."""
    require(offsets.shape[0] > 0, op + ": the offsets are empty, but a batch of no rows has [0]", error=ValueError)
    starts, stops = starts_of(offsets), stops_of(offsets)
    template = op + ": the offsets must never decrease, but row {} starts at {} and ends at {}"
    ensure(starts <= stops, template, iota(length=starts.shape[0]), starts, stops, error=ValueError)


def checked_offsets(op: str, offsets: Tensor, total: int | None = None) -> Tensor:
    """Offsets as int64. They may leave out entries at either end of the `total` that they index."""
    offsets = integers(op, "the offsets", offsets)
    ensure_ordered(op, offsets)
    first, last = offsets[0], offsets[-1]
    ensure(first >= 0, op + ": the offsets must not be negative, but start at {}", first, error=ValueError)
    if total is not None:
        template = op + ": the offsets run to {}, but there are only {} entries"
        ensure(last <= total, template, last, values=(total,), error=ValueError)
    return offsets


def offsets_of(op: str, lengths: Tensor, total: int | None = None) -> Tensor:
    """The offsets of rows that have these int64 lengths, and together at most `total` entries."""
    offsets = segment_offsets(lengths)
    # A sum that overflows turns negative.
    is_valid = (lengths >= 0) & (stops_of(offsets) >= 0)
    ensure(is_valid, op + ": row {} cannot have length {}", iota(length=lengths.shape[0]), lengths, error=ValueError)
    if total is not None:
        template = op + ": the lengths add up to {}, but there are only {} entries"
        ensure(offsets[-1] <= total, template, offsets[-1], values=(total,), error=ValueError)
    return offsets


def checked_indices(op: str, name: str, indices: Tensor, count: int) -> Tensor:
    """A vector of row numbers below `count`, as int64."""
    indices = integers(op, name, indices)
    template = op + ": index {} is out of bounds for {} rows"
    ensure((indices >= 0) & (indices < count), template, indices, values=(count,), error=IndexError)
    return indices
