"""The arguments of a mapped function as mapped tensors, and its results as batches.

Only dense tensors enter and leave the graph of a row. A row that is itself jagged does so as its values and lengths.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.func.rows import eager_row, mapped
from pliant.jagged.construction import from_lengths
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing
from pliant.jagged.size import JaggedSize
from pliant.jagged.tensor import JaggedTensor
from pliant.primitives.creation import full
from pliant.sizes import require_equal

# The values of a tensor, and then the lengths at each of its jagged levels.
Parts = list[Tensor]


def _levels(x: Tensor) -> tuple[Level, ...]:
    """The levels of a tensor whose jagged dimensions follow its batch, each nested in the one before."""
    is_nested = isinstance(x, JaggedTensor) and x._packing.axes == tuple(range(len(x._packing.axes)))
    if not (isinstance(x, JaggedTensor) and is_nested):
        raise NotImplementedError(
            "vmap: a row can be a dense tensor, or a jagged one whose batch and jagged dimensions come first; permute "
            "a jagged one, and pass a sparse one as its indices and values"
        )
    return x._packing.level.chain


def parts_of(row: Tensor) -> Parts:
    """The dense tensors that make up one row of a result."""
    return [row._unwrap(), *(level.lengths() for level in _levels(row)[1:])] if row._is_wrapper else [row]


def joined_parts(batches: Parts) -> Tensor:
    """The inverse of `parts_of`, for batches of the parts."""
    values, *lengths = batches
    if not lengths:
        return values
    rows = lengths[0]
    counts = rows.lengths() if rows._is_wrapper else full(shape=rows.shape[:1], value=rows.shape[1], dtype=dtypes.int64)
    return from_lengths(values.flatten(0, 1), [counts, *(vector.flatten(0, 1) for vector in lengths)])


class Batch:
    """Some tensors, each with the axis along which it has its rows."""

    def __init__(self, tensors: Sequence[tuple[Tensor, int]]) -> None:
        self.tensors = tensors
        sizes = tuple(x.shape[axis] for x, axis in tensors)
        if any(isinstance(size, JaggedSize) for size in sizes):
            raise ValueError("vmap: cannot map along a jagged dimension; nest one vmap in another, or use values()")
        template = "vmap: all tensors must have the same size in the mapped dimension, but have {}"
        for size in sizes:
            require_equal(size, sizes[0], template, sizes, error=ValueError)
        # Adding zero forgets that the size may be that of a jagged batch, which would mark the tensors made from it.
        self.count = sizes[0] + 0
        self.root = Level(None, total=self.count)
        self._levels: dict[Level, Level] = {}
        taken_apart = [self._taken_apart(x, axis) for x, axis in tensors]
        self.parts = [part for parts, _ in taken_apart for part in parts]
        self._builders = [(len(parts), build) for parts, build in taken_apart]

    def _taken_apart(self, x: Tensor, axis: int) -> tuple[list[JaggedTensor], Callable[..., Tensor]]:
        """The mapped parts of `x`, and what makes one of its rows from theirs."""
        if not x._is_wrapper:
            return [mapped(x.movedim(axis, 0) if axis else x, self.root)], lambda row: row
        if not isinstance(x, JaggedTensor):
            raise NotImplementedError("vmap: cannot map over a sparse tensor; map over its values, and make it inside")
        level, axes = x._packing
        remaining = x._packing.moved(lambda other: other - (other > axis))
        if axis != axes[0]:
            values = x._values.movedim(1 + x._packing.dense_axes(x.ndim).index(axis), 0)
            return [mapped(values, self.root)], lambda row: JaggedTensor(row, remaining)
        if all(inner.origin.depth == 1 for inner in level.chain[1:]):
            packing = Packing(self.root, (None,))
            for inner, shown_at in zip(level.chain[1:], remaining.axes[1:]):
                packing = packing.extended(shown_at, self._size(inner.origin))
            return [JaggedTensor(x._values, packing)], lambda row: row
        _, *levels = _levels(x)
        vectors = [(x._values, levels[-1]), *((inner.lengths(), outer) for outer, inner in itertools.pairwise(levels))]
        parts = [JaggedTensor(vector, Packing(self._size(owner).level, (None, 0))) for vector, owner in vectors]
        return parts, lambda values, *lengths: from_lengths(values, list(lengths))

    def _size(self, level: Level) -> JaggedSize:
        """How many entries of `level` each row has."""
        if level not in self._levels:
            self._levels[level] = Level(self.root, offsets=level.spans(0), total=level.total())
        return JaggedSize(self._levels[level])

    def arguments(self, rows: Sequence[Tensor]) -> list[Tensor]:
        """A row of each tensor, from a row of each of `parts`."""
        remaining = iter(rows)
        return [build(*itertools.islice(remaining, count)) for count, build in self._builders]

    def row(self, index: int) -> list[Tensor]:
        """One row of each of `parts`, in eager code."""
        return [eager_row(part, index) for part in self.parts]

    def chunk(self, start: int, length: int) -> Batch:
        """At most `length` rows from `start` on, in eager code."""
        return Batch([(x.narrow(axis, start, min(length, self.count - start)), axis) for x, axis in self.tensors])
