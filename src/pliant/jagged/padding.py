"""Between values and padded tensors. Nothing but an explicit call leads here."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.jagged.arguments import as_size
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing
from pliant.primitives.creation import full, iota, number
from pliant.primitives.indexing import gather
from pliant.primitives.relocation import NOWHERE, relocate
from pliant.primitives.segments import segment_ids
from pliant.primitives.views import concatenate, reordered, reshape, sorting_order

# The padded length of each jagged dimension, or one for all. `None` stands for that of the longest row.
Lengths = int | Tensor | Sequence[int | Tensor | None] | None


def between(first: int, vector: Tensor, last: int) -> Tensor:
    """An int64 vector with one more number at each end."""
    ends = [full(shape=(1,), value=value, dtype=dtypes.int64) for value in (first, last)]
    return concatenate(ends[0], vector, ends[1], axis=0)


class Layout:
    """The map between `total` values and the places of a dense tensor that is `widths` long at each level.

    The offsets, one vector for each level, have been checked. An entry has no place if it lies beyond a width, or in
    no row.
    """

    def __init__(self, batch: int, offsets: Sequence[Tensor], widths: Sequence[int], total: int) -> None:
        self.shape = (batch, *widths)
        self._offsets, self._total = offsets, total

    @functools.cached_property
    def entries(self) -> Tensor:
        """For each place, the entry that it holds, or `NOWHERE`."""
        entries = iota(length=self.shape[0])
        for offsets, width in zip(self._offsets, self.shape[1:]):
            rows = reshape(entries, shape=(entries.shape[0], 1))
            # The row `NOWHERE` starts and stops at the first offset, so it is empty.
            inner = gather(offsets, rows.clamp(min=0)) + iota(length=width)
            inner = inner.where(inner < gather(offsets, rows + 1), NOWHERE)
            entries = reshape(inner, shape=(math.prod(inner.shape),))
        return entries

    @functools.cached_property
    def places(self) -> Tensor:
        """For each entry, its place, or `NOWHERE`."""
        places = iota(length=self.shape[0])
        counts = [*(offsets.shape[0] - 1 for offsets in self._offsets[1:]), self._total]
        for offsets, width, count in zip(self._offsets, self.shape[1:], counts):
            covering = between(0, offsets, count)
            segments = segment_ids(covering, total=count)
            parents = gather(between(NOWHERE, places, NOWHERE), segments)
            positions = iota(length=count) - gather(covering, segments)
            places = (parents * width + positions).where((parents >= 0) & (positions < width), NOWHERE)
        return places

    def flattened(self, dense: Tensor) -> Tensor:
        """A padded tensor as a matrix with a row for each place."""
        return reshape(dense, shape=(self.entries.shape[0], math.prod(dense.shape[len(self.shape) :])))

    def pad(self, values: Tensor, padding: complex = 0, fuses: bool = False) -> Tensor:
        """The padded form of `values`, `flattened`. `fuses` says that arithmetic on it follows."""
        matrix = reshape(values, shape=(values.shape[0], math.prod(values.shape[1:])))
        return relocate(matrix, number(0, values.dtype).fill_(padding), self.entries, self.places, fuses=fuses)

    def unpad(self, dense: Tensor, fuses: bool = False) -> Tensor:
        """The values that a padded tensor holds. An entry that has no place is 0."""
        matrix = relocate(self.flattened(dense), number(0, dense.dtype), self.places, self.entries, fuses=fuses)
        return reshape(matrix, shape=(matrix.shape[0], *dense.shape[len(self.shape) :]))


def _longest(level: Level) -> int:
    lengths = level.origin.lengths()
    return read_number(concatenate(lengths, full(shape=(1,), value=0, dtype=lengths.dtype), axis=0).amax(), 0)


def to_padded(values: Tensor, packing: Packing, rank: int, padding: complex, length: Lengths) -> Tensor:
    """See `JaggedTensor.to_padded`. A hidden batch becomes the first dimension."""
    root, *levels = packing.level.chain
    axes = [-1 if axis is None else axis for axis in packing.axes]
    given = list(length) if isinstance(length, Sequence) else [length] * len(levels)
    if len(given) != len(levels):
        raise ValueError(f"to_padded: got {len(given)} lengths for {len(levels)} jagged dimensions")
    # Lengths are given in the order of the dimensions, which need not be that of the levels.
    by_depth = dict(zip(sorting_order(axes[1:]), given))
    widths = [
        _longest(level) if (width := by_depth[depth]) is None else as_size("to_padded", "the length", width)
        for depth, level in enumerate(levels)
    ]
    layout = Layout(root.total(), [level.offsets() for level in levels], widths, values.shape[0])
    # A gather, unlike `Layout.pad`, needs no `places`, which halves the cost in eager code. `NOWHERE` reads the filler.
    filler = full(shape=(1, *values.shape[1:]), value=0, dtype=values.dtype).fill_(padding)
    padded = gather(concatenate(filler, values, axis=0), reshape(layout.entries - NOWHERE, shape=layout.shape))
    return reordered(padded, sorting_order([*axes, *packing.dense_axes(rank)])).contiguous()
