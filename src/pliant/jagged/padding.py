"""From a jagged tensor to a padded one. Nothing but an explicit call leads here."""

from __future__ import annotations

from typing import Any

from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.jagged.levels import Level
from pliant.primitives.creation import full, iota
from pliant.primitives.indexing import gather
from pliant.primitives.views import concatenate, permute, reshape
from pliant.sizes import require


def _longest(level: Level) -> Any:
    lengths = level.origin.lengths()
    return read_number(concatenate(lengths, full(shape=(1,), value=0, dtype=lengths.dtype), axis=0).amax(), 0)


def to_padded(x: Any, padding: Any, length: Any) -> Tensor:
    """See `JaggedTensor.to_padded`. A hidden batch becomes the first dimension."""
    root, *levels = x._packing.level.chain
    axes, values = x._packing.axes, x._values
    given = list(length) if isinstance(length, tuple | list) else [length] * len(levels)
    if len(given) != len(levels):
        raise ValueError(f"to_padded: got {len(given)} lengths for {len(levels)} jagged dimensions")
    # Lengths are given in the order of the dimensions, which need not be that of the levels.
    by_axis = dict(zip(sorted(axes[1:], key=lambda axis: -1 if axis is None else axis), given))
    entries = root.entries()
    for axis, level in zip(axes[1:], levels):
        width = _longest(level) if by_axis[axis] is None else by_axis[axis]
        require(width >= 0, "to_padded: the length must not be negative, but is {}", width)
        # The entry after the last stands for padding at every level. Its row is empty.
        offsets = concatenate(level.offsets(), level.offsets()[-1:], axis=0)
        rows = reshape(entries, shape=(*entries.shape, 1))
        inner = gather(offsets, rows) + iota(length=width)
        entries = inner.where(inner < gather(offsets, rows + 1), level.total())
    filler = full(shape=(1, *values.shape[1:]), value=0, dtype=values.dtype).fill_(padding)
    padded = gather(concatenate(values, filler, axis=0), entries)
    order = [-1 if axis is None else axis for axis in (*axes, *x._packing.dense_axes(x.ndim))]
    if order == sorted(order):
        return padded
    return permute(padded, axes=tuple(sorted(range(len(order)), key=order.__getitem__))).contiguous()
