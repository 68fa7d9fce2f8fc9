"""Which entry of a jagged tensor's values belongs at which place of its padded form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.jagged.construction import MAX_LEVELS
from pliant.jagged.ops.arguments import as_size, checked_offsets, expect_shape, expect_tensor
from pliant.primitives.creation import full, iota, number
from pliant.primitives.indexing import gather
from pliant.primitives.relocation import NOWHERE, relocate
from pliant.primitives.segments import segment_ids
from pliant.primitives.views import concatenate, reshape


def between(first: Any, vector: Tensor, last: Any) -> Tensor:
    """An int64 vector with one more number at each end."""
    ends = [full(shape=(1,), value=value, dtype=dtypes.int64) for value in (first, last)]
    return concatenate(ends[0], vector, ends[1], axis=0)


def level_count(op: str, offsets: Any) -> int:
    """The number of levels in a list of offsets."""
    if not isinstance(offsets, list | tuple):
        raise TypeError(f"{op}: expected a list of offsets, one for each level, not a {type(offsets).__name__}")
    if not 1 <= len(offsets) <= MAX_LEVELS:
        raise RuntimeError(f"{op}: expected 1 to {MAX_LEVELS} levels of offsets, but got {len(offsets)}")
    return len(offsets)


class Layout:
    """The map between `total` values and the places of a dense tensor that is `widths` long at each level.

    An entry has no place if it lies beyond a width, or in no row. Without a `total`, the values end with the last row.
    """

    def __init__(self, op: str, offsets: Sequence[Tensor], widths: Sequence[Any], total: Any) -> None:
        if level_count(op, offsets) != len(widths):
            raise RuntimeError(f"{op}: got {len(widths)} maximum lengths for {len(offsets)} levels; give one for each")
        levels = [checked_offsets(op, offsets[-1], total)]
        for vector in reversed(offsets[:-1]):
            levels.insert(0, checked_offsets(op, vector, levels[0].shape[0] - 1))
        total = read_number(levels[-1][-1], 0) if total is None else total
        batch, *counts = [*(vector.shape[0] - 1 for vector in levels), total]
        self.shape = (batch, *(as_size(op, "a maximum length", width) for width in widths))
        # For each place its entry, and for each entry its place.
        self.entries = self.places = iota(length=batch)
        for vector, width, count in zip(levels, self.shape[1:], counts):
            self._descend(vector, width, count)

    def _descend(self, offsets: Tensor, width: Any, count: Any) -> None:
        rows = reshape(self.entries, shape=(self.entries.shape[0], 1))
        # The row `NOWHERE` starts and stops at the first offset, so it is empty.
        entries = gather(offsets, rows.clamp(min=0)) + iota(length=width)
        entries = entries.where(entries < gather(offsets, rows + 1), NOWHERE)
        self.entries = reshape(entries, shape=(math.prod(entries.shape),))
        covering = between(0, offsets, count)
        segments = segment_ids(covering, total=count)
        parents = gather(between(NOWHERE, self.places, NOWHERE), segments)
        positions = iota(length=count) - gather(covering, segments)
        self.places = (parents * width + positions).where((parents >= 0) & (positions < width), NOWHERE)

    @staticmethod
    def joining(op: str, values: Tensor, offsets: Sequence[Tensor], dense: Tensor) -> Layout:
        """The layout in which `values` pad to the shape of `dense`."""
        levels = level_count(op, offsets)
        expect_tensor(op, "the values", values)
        expect_tensor(op, "the dense operand", dense, levels + values.ndim)
        layout = Layout(op, offsets, dense.shape[1 : levels + 1], values.shape[0])
        expect_shape(op, "the dense operand", dense, (*layout.shape, *values.shape[1:]))
        return layout

    def flattened(self, dense: Tensor) -> Tensor:
        """A padded tensor as a matrix with a row for each place."""
        return reshape(dense, shape=(self.entries.shape[0], math.prod(dense.shape[len(self.shape) :])))

    def pad(self, values: Tensor, padding: Any = 0, fuses: bool = False) -> Tensor:
        """The padded form of `values`, `flattened`. `fuses` says that arithmetic on it follows."""
        matrix = reshape(values, shape=(values.shape[0], math.prod(values.shape[1:])))
        return relocate(matrix, number(0, values.dtype).fill_(padding), self.entries, self.places, fuses=fuses)

    def unpad(self, dense: Tensor, fuses: bool = False) -> Tensor:
        """The values that a padded tensor holds. An entry that has no place is 0."""
        matrix = relocate(self.flattened(dense), number(0, dense.dtype), self.places, self.entries, fuses=fuses)
        return reshape(matrix, shape=(matrix.shape[0], *dense.shape[len(self.shape) :]))
