"""Patterns: where the entries of a sparse tensor lie. They never change, and their makers have checked them."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.core.types import Shape
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing
from pliant.jagged.tensor import JaggedTensor
from pliant.ops.reducing.sorting import places_in, sorted_positions
from pliant.ops.selecting.indexing import true_positions
from pliant.primitives.creation import full, iota, number
from pliant.primitives.elementwise import floor_divide, remainder
from pliant.primitives.indexing import gather
from pliant.primitives.segments import segment_ids
from pliant.primitives.views import concatenate
from pliant.sizes import require_equal, sym_max

Item = TypeVar("Item")


class Layout(enum.Enum):
    """The values of `layout` for a sparse tensor."""

    sparse_coo = enum.auto()
    sparse_csr = enum.auto()
    sparse_csc = enum.auto()

    def __repr__(self) -> str:
        return f"pliant.{self.name}"

    __str__ = __repr__


def raveled(coordinates: Sequence[Tensor], sizes: Shape, count: int) -> Tensor:
    """The row-major position of each of `count` entries."""
    if not coordinates:
        return full(shape=(count,), value=0, dtype=dtypes.int64)
    positions = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:]):
        positions = positions * size + coordinate
    return positions


def unraveled(positions: Tensor, sizes: Shape) -> list[Tensor]:
    """The inverse of `raveled`."""
    coordinates = []
    for size in sizes[:0:-1]:
        divisor = number(sym_max(size, 1), dtypes.int64)
        coordinates.append(remainder(positions, divisor))
        positions = floor_divide(positions, divisor)
    return [positions, *reversed(coordinates)] if sizes else []


def in_rows(values: Tensor, offsets: Tensor) -> Tensor:
    """`values` as a jagged tensor, without checking the offsets again."""
    level = Level(Level(None, total=offsets.shape[0] - 1), offsets=offsets, total=values.shape[0])
    return JaggedTensor(values, Packing(level, (0, 1)))


def offsets_of_sorted(rows: Tensor, row_count: int) -> Tensor:
    """The offsets of the rows, from the ascending row number of each entry."""
    return places_in(rows, iota(length=row_count + 1), right=False)


class Runs(NamedTuple):
    """Entries grouped by equal keys, in ascending order."""

    order: Tensor
    offsets: Tensor  # into `order`
    keys: Tensor  # one for each group


def runs_of(keys: Tensor) -> Runs:
    """Group a vector of integers."""
    count = keys.shape[0]
    order, places = sorted_positions("coalesce", keys, 0), iota(length=count)
    ordered = gather(keys, order)
    starts = true_positions((places == 0) | (ordered != gather(ordered, (places - 1).clamp(min=0))))
    offsets = concatenate(starts, full(shape=(1,), value=count, dtype=dtypes.int64), axis=0)
    return Runs(order, offsets, gather(ordered, starts))


class Pattern:
    """The places of `count` entries along the sparse axes, which have these `sizes`.

    Entries that share a place add up. In a coalesced pattern none do, and they are in the order of its layout.
    """

    layout: Layout
    # What the accessors give. Inside, indices are int64.
    index_dtype: DType = dtypes.int64

    def __init__(self, sizes: Shape, count: int, is_coalesced: bool) -> None:
        self.sizes, self.count, self.is_coalesced = tuple(sizes), count, is_coalesced
        # A tensor without elements, whose shape carries the sizes into and out of compiled code.
        self.extent = full(shape=(0, *sizes), value=False, dtype=dtypes.bool)
        self._coalescing: tuple[Runs, Pattern] | None = None

    def coordinates(self) -> Sequence[Tensor]:
        """For each sparse axis, where along it each entry is."""
        raise NotImplementedError

    def parts(self) -> list[Tensor]:
        """The tensors from which `from_parts` makes this pattern again."""
        raise NotImplementedError

    def positions(self) -> Tensor:
        """The row-major position of each entry."""
        return raveled(self.coordinates(), self.sizes, self.count)

    def keys(self) -> Tensor:
        """`positions` in the order of this layout's axes, so that they ascend in a coalesced pattern."""
        return self.positions()

    def with_keys(self, keys: Tensor) -> Pattern:
        """The coalesced pattern of this layout and these sizes that has some ascending, distinct `keys`."""
        raise NotImplementedError

    def coalescing(self) -> tuple[Runs, Pattern]:
        """Which entries share each place, and the pattern of those places."""
        # A trace merges equal calls by itself, and its values must not outlive it.
        is_eager = state.interpreter is None
        if is_eager and self._coalescing is not None:
            return self._coalescing
        runs = runs_of(self.keys())
        result = runs, self.with_keys(runs.keys)
        if is_eager:
            self._coalescing = result
        return result


class Coordinates(Pattern):
    """COO: a vector of coordinates for each axis."""

    layout = Layout.sparse_coo

    def __init__(self, coordinates: Sequence[Tensor], sizes: Shape, count: int, is_coalesced: bool = False) -> None:
        super().__init__(sizes, count, is_coalesced)
        self._coordinates = tuple(coordinates)

    def coordinates(self) -> Sequence[Tensor]:
        return self._coordinates

    def parts(self) -> list[Tensor]:
        return [self.extent, *self._coordinates]

    def with_keys(self, keys: Tensor) -> Pattern:
        return Coordinates(unraveled(keys, self.sizes), self.sizes, keys.shape[0], True)


class Compressed(Pattern):
    """CSR: the columns of each row, as `offsets` and `indices`. CSC is the same for the transpose.

    The rows of a batch of matrices follow one another.
    """

    def __init__(
        self, offsets: Tensor, indices: Tensor, sizes: Shape, layout: Layout, is_coalesced: bool, index_dtype: DType
    ) -> None:
        super().__init__(sizes, indices.shape[0], is_coalesced)
        self.offsets, self.indices, self.layout, self.index_dtype = offsets, indices, layout, index_dtype

    @property
    def stored_sizes(self) -> Shape:
        """The sizes with the compressed axis second to last."""
        return in_stored_order(self.sizes, self.layout)

    def rows(self) -> Tensor:
        """For each entry, its row among those of all matrices."""
        return segment_ids(self.offsets, total=self.count)

    def coordinates(self) -> Sequence[Tensor]:
        return in_stored_order((*unraveled(self.rows(), self.stored_sizes[:-1]), self.indices), self.layout)

    def parts(self) -> list[Tensor]:
        return [self.extent, self.offsets, self.indices]

    def keys(self) -> Tensor:
        return self.rows() * self.stored_sizes[-1] + self.indices

    def with_keys(self, keys: Tensor) -> Pattern:
        return compressed(keys, self.sizes, self.layout, self.index_dtype)

    def transposed(self) -> Compressed:
        """The same entries with the last two axes exchanged, which turns CSR into CSC and back."""
        layout = Layout.sparse_csc if self.layout is Layout.sparse_csr else Layout.sparse_csr
        sizes = in_stored_order(self.sizes, Layout.sparse_csc)
        return Compressed(self.offsets, self.indices, sizes, layout, self.is_coalesced, self.index_dtype)


def in_stored_order(items: Sequence[Item], layout: Layout) -> tuple[Item, ...]:
    """One item for each sparse axis, with the last two exchanged for CSC. It is its own inverse."""
    return (*items[:-2], items[-1], items[-2]) if layout is Layout.sparse_csc else tuple(items)


def compressed(keys: Tensor, sizes: Shape, layout: Layout, index_dtype: DType = dtypes.int64) -> Compressed:
    """The coalesced pattern that has some ascending, distinct `keys`."""
    *outer, width = in_stored_order(sizes, layout)
    rows, indices = unraveled(keys, (math.prod(outer), width))
    return Compressed(offsets_of_sorted(rows, math.prod(outer)), indices, sizes, layout, True, index_dtype)


def from_parts(parts: Sequence[Tensor], count: int, layout: Layout, is_coalesced: bool, index_dtype: DType) -> Pattern:
    """The inverse of `Pattern.parts`. Compiled code gives each size its own symbol, and learns here which are equal."""
    extent, *vectors = parts
    sizes, misfit = tuple(extent.shape[1:]), "the parts of a sparse tensor do not fit together"
    for vector in vectors[layout is not Layout.sparse_coo :]:
        require_equal(vector.shape[0], count, misfit)
    if layout is Layout.sparse_coo:
        return Coordinates(vectors, sizes, count, is_coalesced)
    require_equal(vectors[0].shape[0], math.prod(in_stored_order(sizes, layout)[:-1]) + 1, misfit)
    return Compressed(vectors[0], vectors[1], sizes, layout, is_coalesced, index_dtype)
