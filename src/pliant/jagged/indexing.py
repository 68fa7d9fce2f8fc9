"""Rules for slices, and for reading and writing at positions that are held in tensors.

An index into a jagged axis reaches these rules unchecked, since only here is it known which row it belongs to.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.elementwise import broadcast_packing
from pliant.jagged.levels import unify
from pliant.jagged.packing import Packing, joint_packing, with_batch
from pliant.jagged.parts import part_of
from pliant.jagged.selection import select_rows, slice_rows
from pliant.jagged.size import JaggedSize
from pliant.jagged.tensor import JaggedTensor, is_packed, pack, pack_fully, wrap
from pliant.primitives import views
from pliant.primitives.checks import ensure
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import where
from pliant.primitives.indexing import Scatter, gather, scatter
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import with_rank


@rule("ensure")
def _ensure(primitive: Primitive, *inputs: Tensor, **params: object) -> object:
    rank = max(x.ndim for x in inputs)
    packing = broadcast_packing(inputs, rank)
    return primitive(*(pack(x, packing, rank) for x in inputs), **params)


def _located(x: JaggedTensor, coordinates: Sequence[Tensor | None], entries: Tensor | None, first: int) -> Tensor:
    """The entries of `x` at these coordinates along its levels from `first` on, within `entries` of the one before."""
    for level, coordinate in list(zip(x._packing.level.chain, coordinates))[first:]:
        assert coordinate is not None
        if entries is None:
            entries = coordinate
            continue
        length = gather(level.lengths(), entries)
        template = "index {} is out of bounds for row {}, which has length {}"
        ensure((coordinate >= -length) & (coordinate < length), template, coordinate, entries, length, error=IndexError)
        entries = gather(level.offsets(), entries) + where(coordinate < 0, coordinate + length, coordinate)
    assert entries is not None
    return entries


def _as_rows(x: Tensor, indexing: Packing, count: int) -> Tensor:
    """Dense `x`, packed by its batch if that is none of the `count` axes that indices without a batch choose along."""
    rows = with_batch(indexing.outer(1), [x], x.ndim, apart_from=range(count))
    if indexing.axes[0] is not None or rows.axes[0] is None:
        return x
    return JaggedTensor(x.movedim(rows.axes[0], 0), rows)


def _result_packing(x: Tensor, indices: Sequence[Tensor], rank: int) -> Packing | None:
    """The levels of the result: those of the indices, and those of `x` that they leave."""
    count, packings = len(indices), []
    if any(index._is_wrapper for index in indices):
        packings.append(broadcast_packing(indices, rank))
    if isinstance(x, JaggedTensor) and any(axis is None or axis >= count for axis in x._packing.axes):
        packings.append(x._packing.without("index", range(count)).moved(lambda axis: axis - count + rank))
    return joint_packing(packings) if packings else None


@rule("gather")
def gather_with(read: Callable[..., Tensor], x: Tensor, *indices: Tensor) -> Tensor:
    """The rule for `gather`. `read` takes from the values: it is that primitive, or `part_of` for a view."""
    count, rank = len(indices), max(index.ndim for index in indices)
    if isinstance(x, JaggedTensor) and x._packing.axes[0] == 0 and count == 1 and not indices[0]._is_wrapper:
        if rank > 1:
            raise unsupported("index", "the rows of a jagged tensor can be chosen only by a vector")
        return select_rows(x, indices[0], read) if rank else x[indices[0].item()]
    if x._batch:
        x = _as_rows(x, broadcast_packing(indices, rank), count)
    packing = _result_packing(x, indices, rank)
    if packing is not None:
        # The indices see only their own axes, so to them the other levels are hidden.
        seen = packing.moved(lambda axis: axis if axis < rank else None)
        indices = tuple(pack(index, seen, rank) for index in indices)
    if not isinstance(x, JaggedTensor):
        assert packing is not None
        return wrap(read(x, *indices), packing)
    own, index_rank = x._packing, max(index.ndim for index in indices)
    coordinates = [indices[axis] if axis is not None and axis < count else None for axis in own.axes]
    entries, kept = None, 0
    if packing is not None:
        moved = [None if axis is None else axis - count + rank for axis in own.axes]
        # Outer levels that the result has at the same depth stay as they are. The index may have put one before them.
        while kept < len(moved) and coordinates[kept] is None and moved[kept] in (None, packing.axes[kept]):
            kept += 1
        if kept:
            unify(own.level.chain[kept - 1], packing.level.chain[kept - 1])
            entries = with_rank(packing.level.ancestors(kept - 1), index_rank)
        for depth in range(kept, len(moved)):
            if coordinates[depth] is None:
                positions = packing.level.positions(packing.axes.index(moved[depth]))
                coordinates[depth] = with_rank(positions, index_rank)
    dense_indices = [indices[axis] for axis in own.dense_axes(count)]
    values = read(x._values, _located(x, coordinates, entries, kept), *dense_indices)
    return values if packing is None else wrap(values, packing)


@rule("slice")
def _slice(primitive: Primitive, x: Tensor, *, axis: int, start: int, length: int, step: int) -> Tensor:
    if isinstance(x, JaggedTensor) and axis in x._packing.axes:
        return slice_rows(x, axis, start, length, step)
    if isinstance(start, JaggedSize) or isinstance(length, JaggedSize):
        # `table[:j]`: each row takes its own part of a dense axis.
        read = functools.partial(part_of, may_overlap=True)
        return gather_with(read, x.movedim(axis, 0), iota(length=length) * step + start).movedim(0, axis)
    assert isinstance(x, JaggedTensor)
    own_axis = 1 + x._packing.dense_axes(x.ndim).index(axis)
    return x._rewrap(primitive(x._values, axis=own_axis, start=start, length=length, step=step))


def positions_like(x: Tensor) -> Tensor:
    """A tensor shaped like `x` that holds where each element lies in `x._unwrap()`, in row-major order."""
    return x._rewrap(views.positions_of(tuple(x._unwrap().shape)))


def _lacks_batch(x: Tensor) -> bool:
    """Whether `x` differs from row to row although no axis shows the batch, as `arange(j)` does."""
    return isinstance(x, JaggedTensor) and x._packing.axes[0] is None


def scatter_through(
    x: Tensor, update: Tensor, positions: Tensor, combiner: str, primitive: Scatter = scatter
) -> Tensor:
    """A copy of `x` with `update` combined in at `positions`, which are some of `positions_like(x)`."""
    # Positions in a dense tensor do not know the rows. The update says which of their axes is the batch.
    if update._is_wrapper and (not positions._is_wrapper or (_lacks_batch(positions) and not x._is_wrapper)):
        positions = update._rewrap(update._align(positions))
    return x._rewrap(
        views.scatter_through(x._unwrap(), positions._align(update), positions._unwrap(), combiner, primitive)
    )


def _for_each_row(base: Tensor, *operands: Tensor) -> Tensor:
    """`base`, with a copy for each row if it is dense and no operand says where in it the batch lies."""
    jagged = [x for x in operands if isinstance(x, JaggedTensor)]
    if base._is_wrapper or not all(map(_lacks_batch, jagged)):
        return base
    root = jagged[0]._packing.level.chain[0]
    return JaggedTensor(views.expand(base, shape=(root.total(), *base.shape)), Packing(root, (None,)))


@rule("scatter")
def _scatter(primitive: Scatter, base: Tensor, update: Tensor, *indices: Tensor, combiner: str) -> Tensor:
    base = _for_each_row(base, update, *indices)
    return scatter_through(base, update, gather(positions_like(base), *indices), combiner, primitive)


@rule("update_slice")
def _update_slice(primitive: Primitive, base: Tensor, update: Tensor, *, combiner: str, **where: int) -> Tensor:
    base, axis = _for_each_row(base, update), where["axis"]
    is_alike = len({x._packing.axes for x in (base, update) if isinstance(x, JaggedTensor)}) == 1
    is_dense_axis = not (is_packed(base, axis) or any(map(is_jagged, where.values())))
    if isinstance(base, JaggedTensor) and is_alike and is_dense_axis:
        where["axis"] = 1 + base._packing.dense_axes(base.ndim).index(axis)
        values = pack_fully(update, base._packing, base.ndim)
        return base._rewrap(primitive(base._values, values, combiner=combiner, **where))
    positions = views.take_slice(positions_like(base), length=update.shape[axis], **where)
    return scatter_through(base, update, positions, combiner)
