"""Reductions over runs of entries, which are the rows of a jagged tensor."""

from __future__ import annotations

import math

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER, computation_dtype
from pliant.core.tensor import Tensor
from pliant.jagged import from_offsets
from pliant.ops.arguments import existing_axis_of, expect_tensor
from pliant.ops.promotion import refuse_kinds
from pliant.ops.shaping.joining import cat
from pliant.ops.shaping.shapes import part, placed
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, copy
from pliant.sizes import require, require_shape, shown

__all__ = ["segment_reduce"]

_REDUCTIONS = ("sum", "mean", "prod", "max", "min")


def _bounds(data: Tensor, axis: int, lengths: Tensor | None, offsets: Tensor | None, unsafe: bool) -> Tensor:
    """The checked offsets, with a line of them for each index before `axis`."""
    op, given, size = "segment_reduce", lengths if offsets is None else offsets, data.shape[axis]
    if given is None:
        raise RuntimeError(f"{op}: pass either 'lengths' or 'offsets'")
    if expect_tensor(op, given, "lengths").dtype not in (dtypes.int32, dtypes.int64) or given.ndim != axis + 1:
        raise RuntimeError(
            f"{op}: for axis {axis}, lengths or offsets must be int32 or int64 with {axis + 1} dimensions, not "
            f"{given.dtype} of shape {shown(given.shape)}"
        )
    require_shape(given.shape[:-1], data.shape[:axis], op + ": the segments' leading sizes {} must be the data's {}")
    bounds = convert(given, dtypes.int64)
    if offsets is None:
        ensure(
            (bounds >= 0) & (bounds <= size), op + ": the length {} does not fit in {} entries", bounds, values=(size,)
        )
        bounds = placed(bounds.cumsum(axis), axis, 1, bounds.shape[axis] + 1)
        if not unsafe:
            totals = bounds.select(axis, -1)
            ensure(totals == size, op + ": the lengths sum to {}, but there are {} entries", totals, values=(size,))
    require(bounds.shape[axis] > 0, op + ": there must be at least one offset")
    ensure((bounds >= 0) & (bounds <= size), op + ": the offset {} is not within {} entries", bounds, values=(size,))
    ensure(bounds.diff() >= 0, op + ": the offsets must not decrease")
    return bounds


def _reduced(rows: Tensor, reduce: str, initial: float | None) -> Tensor:
    if reduce == "max":
        return rows.amax(1, initial=-math.inf if initial is None else initial)
    if reduce == "min":
        return rows.amin(1, initial=math.inf if initial is None else initial)
    if reduce == "prod":
        return rows.prod(1) if initial is None else rows.prod(1) * initial
    totals = rows.sum(1) if initial is None else rows.sum(1) + initial
    if reduce == "sum":
        return totals
    counts = rows.lengths().unsqueeze(1)
    return totals / (counts if initial is None else counts.clamp(min=1))


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """The "sum", "mean", "prod", "max" or "min" of each run of entries along `axis`, starting from `initial`.

    `lengths` or `offsets` cut the runs. With `unsafe`, the lengths may leave entries over.
    """
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"segment_reduce: reduce must be one of {_REDUCTIONS}, not {reduce!r}")
    if indices is not None:
        raise RuntimeError("segment_reduce: 'indices' is not supported; pass lengths or offsets, or use index_reduce()")
    axis = existing_axis_of("segment_reduce", data, axis)
    refuse_kinds("segment_reduce", data.dtype, BOOLEAN, INTEGER, COMPLEX)
    bounds = _bounds(data, axis, lengths, offsets, unsafe)
    outer, size, inner = tuple(data.shape[:axis]), data.shape[axis], tuple(data.shape[axis + 1 :])
    lines, cuts, width = math.prod(outer), bounds.shape[axis], math.prod(inner)
    # All lines make one jagged tensor, with a further row at both ends of each for the entries that no run covers.
    starts = placed(bounds.reshape(lines, cuts), 1, 1, cuts + 1) + (iota(length=lines) * size).unsqueeze(1)
    joined = cat([starts.flatten(), full(shape=(1,), value=lines * size, dtype=dtypes.int64)])
    values = convert(data, computation_dtype(data.dtype)).reshape(lines * size, width)
    results = _reduced(from_offsets(values, joined), reduce, initial).reshape(lines, cuts + 1, width)
    return copy(convert(part(results, 1, 1, cuts - 1), data.dtype)).reshape(*outer, cuts - 1, *inner)
