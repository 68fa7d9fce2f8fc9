"""Rules for the primitives that move, choose, join or add up entries, and conversion between layouts.

They work on coordinates, so their results are COO. Only a transpose or a sum keeps a compressed layout.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.core.types import Shape
from pliant.jagged.levels import Level
from pliant.ops.reducing.sorting import places_in
from pliant.ops.selecting.indexing import true_positions
from pliant.ops.shaping.shapes import placed, resolved
from pliant.ops.sparse.patterns import (
    Compressed,
    Coordinates,
    Layout,
    compressed,
    raveled,
    unraveled,
)
from pliant.ops.sparse.tensor import SparseTensor, coalesced, densified, rule, unsupported
from pliant.primitives import views
from pliant.primitives.creation import iota
from pliant.primitives.indexing import gather
from pliant.primitives.reductions import reduce_sum
from pliant.primitives.views import reordered, replaced
from pliant.sizes import prove


def from_coordinates(
    entries: Tensor, coordinates: Sequence[Tensor], sizes: Shape, is_coalesced: bool = False
) -> SparseTensor:
    """A COO tensor from coordinates that are known to be in range."""
    return SparseTensor(entries, Coordinates(coordinates, sizes, entries.shape[0], is_coalesced))


def in_layout(x: SparseTensor, layout: Layout) -> SparseTensor:
    """`x` itself if it has `layout`, else a coalesced tensor that does."""
    if x.layout is layout:
        return x
    if layout is Layout.sparse_coo:
        pattern, is_ordered = x._pattern, x._pattern.is_coalesced and x.layout is Layout.sparse_csr
        return coalesced(from_coordinates(x._entries.clone(), pattern.coordinates(), pattern.sizes, is_ordered))
    rank = len(x._pattern.sizes)
    if rank < 2:
        raise RuntimeError(f"to_{layout.name}: expected at least 2 sparse dimensions, but the tensor has {rank}")
    ordered = coalesced(_as_coordinates(x.transpose(rank - 2, rank - 1) if layout is Layout.sparse_csc else x))
    pattern = compressed(ordered._pattern.positions(), x._pattern.sizes, layout, x._pattern.index_dtype)
    return SparseTensor(ordered._entries.clone(), pattern)


def _as_coordinates(x: Tensor) -> SparseTensor:
    """`x` as COO, with its entries in the order that they have."""
    assert isinstance(x, SparseTensor)
    pattern, is_ordered = x._pattern, x._pattern.is_coalesced and x.layout is not Layout.sparse_csc
    return x if x.is_sparse else from_coordinates(x._entries, pattern.coordinates(), pattern.sizes, is_ordered)


def with_sparse_axes(x: SparseTensor, count: int) -> SparseTensor:
    """`x` with at least `count` sparse axes. Each element along a dense axis that joins them becomes an entry."""
    pattern, shape = x._pattern, tuple(x.shape)
    own = len(pattern.sizes)
    if count <= own:
        return x
    total = pattern.count * math.prod(shape[own:count])
    old, *added = unraveled(iota(length=total), (pattern.count, *shape[own:count]))
    coordinates = [*(gather(coordinate, old) for coordinate in pattern.coordinates()), *added]
    is_ordered = pattern.is_coalesced and x.layout is not Layout.sparse_csc
    return from_coordinates(x._entries.reshape(total, *shape[count:]), coordinates, shape[:count], is_ordered)


def kept_where(x: SparseTensor, flags: Tensor) -> SparseTensor:
    """The entries of `x` whose flag is true."""
    kept, x = true_positions(flags), _as_coordinates(x)
    coordinates = [gather(coordinate, kept) for coordinate in x._pattern.coordinates()]
    return from_coordinates(gather(x._entries, kept), coordinates, x._pattern.sizes, x._pattern.is_coalesced)


@rule(views.permute)
def _permute(primitive: Primitive, x: SparseTensor, *, axes: tuple[int, ...]) -> Tensor:
    own = len(x._pattern.sizes)
    count = max((place + 1 for place, axis in enumerate(axes) if axis < own), default=0)
    # Dense axes that land among the sparse ones become sparse, and for that they first go next to them.
    dense = [axis for axis in axes if axis >= own]
    x = x._rewrap(reordered(x._entries, [0, *(axis - own + 1 for axis in dense)]))
    order = [axis if axis < own else own + dense.index(axis) for axis in axes[:count]]
    x = with_sparse_axes(x, count)
    pattern = x._pattern
    if order == sorted(order):
        return x
    if isinstance(pattern, Compressed) and order == [*range(count - 2), count - 1, count - 2]:
        return SparseTensor(x._entries, pattern.transposed())
    coordinates = pattern.coordinates()
    return from_coordinates(x._entries, [coordinates[a] for a in order], tuple(pattern.sizes[a] for a in order))


def _common_start(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading sizes are certain to be equal."""
    pairs = list(zip(first, second))
    return next((place for place, (one, two) in enumerate(pairs) if not prove(one == two)), len(pairs))


@rule(views.reshape)
def _reshape(primitive: Primitive, x: SparseTensor, *, shape: Shape) -> Tensor:
    old, own = tuple(x.shape), len(x._pattern.sizes)
    shape = resolved("reshape", old, shape)
    if _common_start(old, shape) >= own:
        return x._rewrap(x._entries.reshape(x._pattern.count, *shape[own:]))
    dense = _common_start(old[own:][::-1], shape[::-1])
    x, sizes = _as_coordinates(with_sparse_axes(x, len(old) - dense)), shape[: len(shape) - dense]
    result = from_coordinates(x._entries, unraveled(x._pattern.positions(), sizes), sizes, x._pattern.is_coalesced)
    # What is left of `x[i, j]` has no sparse axis, and is dense.
    return result if sizes else densified(result)


@rule(views.expand)
def _expand(primitive: Primitive, x: SparseTensor, *, shape: Shape) -> Tensor:
    extra, pattern = len(shape) - x.ndim, x._pattern
    sizes = shape[: extra + len(pattern.sizes)]
    grown = [a for a, size in enumerate(sizes) if a < extra or not prove(pattern.sizes[a - extra] == size)]
    entries = primitive(x._entries, shape=(pattern.count, *shape[len(sizes) :]))
    if not grown:
        return x._rewrap(entries)
    counts = (*(sizes[axis] for axis in grown), pattern.count)
    *added, old = unraveled(iota(length=math.prod(counts)), counts)
    coordinates = dict(enumerate((gather(coordinate, old) for coordinate in pattern.coordinates()), extra))
    coordinates.update(zip(grown, added))
    return from_coordinates(gather(entries, old), [coordinates[axis] for axis in range(len(sizes))], sizes)


@rule(views.take_slice)
def _slice(primitive: Primitive, x: SparseTensor, *, axis: int, start: int, length: int, step: int) -> Tensor:
    own = len(x._pattern.sizes)
    if axis >= own:
        return x._rewrap(primitive(x._entries, axis=axis - own + 1, start=start, length=length, step=step))
    distances = x._pattern.coordinates()[axis] - start
    part = kept_where(x, (distances >= 0) & (distances < length * step) & (distances % step == 0))
    pattern = part._pattern
    coordinates = replaced(tuple(pattern.coordinates()), axis, (pattern.coordinates()[axis] - start) // step)
    return from_coordinates(part._entries, coordinates, replaced(pattern.sizes, axis, length), pattern.is_coalesced)


def chosen_rows(x: SparseTensor, rows: Tensor, depth: int = 1) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The entries of some rows, which are positions along the first `depth` axes.

    Gives for each entry which of `rows` it belongs to, its value, and its coordinates along the other axes.
    """
    x = coalesced(_as_coordinates(x))
    pattern = x._pattern
    # Searching takes no memory for each row of `x`, which may have billions.
    owners = raveled(pattern.coordinates()[:depth], pattern.sizes[:depth], pattern.count)
    starts, stops = (places_in(owners, rows, right) for right in (False, True))
    chosen = Level(Level(None, total=rows.shape[0]), lengths=lambda: stops - starts)
    sources = chosen.inherit(starts, 0) + chosen.positions(1)
    others = [gather(coordinate, sources) for coordinate in pattern.coordinates()[depth:]]
    return chosen.ancestors(0), gather(x._entries, sources), others


@rule(gather)
def _gather(primitive: Primitive, x: Tensor, *indices: Tensor) -> Tensor:
    if not isinstance(x, SparseTensor) or len(indices) > 1 or indices[0]._is_wrapper or indices[0].ndim != 1:
        raise unsupported("index", "a sparse tensor can be indexed by one dense vector only, and cannot be an index")
    x = with_sparse_axes(x, 1)
    rows, entries, others = chosen_rows(x, indices[0])
    return from_coordinates(entries, [rows, *others], (indices[0].shape[0], *x._pattern.sizes[1:]), True)


def joined(parts: Sequence[SparseTensor], sizes: Shape) -> SparseTensor:
    """The sum of tensors with these sparse `sizes`, which has the entries of one after those of another."""
    columns = zip(*(part._pattern.coordinates() for part in parts))
    entries = views.concatenate(*(part._entries for part in parts), axis=0)
    return from_coordinates(entries, [views.concatenate(*column, axis=0) for column in columns], sizes)


@rule(views.concatenate)
def _concatenate(primitive: Primitive, *inputs: Tensor, axis: int) -> Tensor:
    tensors = [x for x in inputs if isinstance(x, SparseTensor)]
    if len(tensors) < len(inputs):
        raise RuntimeError("cat: sparse and dense tensors cannot be joined; call to_sparse() or to_dense() on some")
    own = max(len(x._pattern.sizes) for x in tensors)
    length = sum(x.shape[axis] for x in tensors)
    sizes, parts, start = replaced(tuple(inputs[0].shape), axis, length)[:own], [], 0
    for x in tensors:
        x = with_sparse_axes(x, own)
        entries, coordinates = x._entries, tuple(x._pattern.coordinates())
        if axis < own:
            coordinates = replaced(coordinates, axis, coordinates[axis] + start)
        else:
            entries = placed(entries, axis - own + 1, start, length)
        parts.append(from_coordinates(entries, coordinates, sizes))
        start = start + x.shape[axis]
    return joined(parts, sizes)


@rule(reduce_sum)
def _sum(primitive: Primitive, x: SparseTensor, *, axes: tuple[int, ...]) -> Tensor:
    pattern = x._pattern
    own = len(pattern.sizes)
    dense, sparse = tuple(a - own + 1 for a in axes if a >= own), [a for a in axes if a < own]
    if len(sparse) == own:
        total = primitive(x._entries, axes=(0, *dense))
        return views.reshape(total, shape=(*(1,) * own, *total.shape[1:]))
    entries = primitive(x._entries, axes=dense)
    if not sparse:
        return x._rewrap(entries)
    zeros = entries.new_zeros(pattern.count, dtype=dtypes.int64)
    coordinates = [zeros if a in sparse else coordinate for a, coordinate in enumerate(pattern.coordinates())]
    sizes = tuple(1 if a in sparse else size for a, size in enumerate(pattern.sizes))
    return in_layout(coalesced(from_coordinates(entries, coordinates, sizes)), x.layout)
