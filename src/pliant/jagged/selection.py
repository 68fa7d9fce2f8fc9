"""Choosing the entries of one level, each with whatever is nested in it. The rule for `concatenate` does that too."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing, joint_packing, with_batch
from pliant.jagged.parts import part_of
from pliant.jagged.size import JaggedSize, is_one, level_of_size, per_row, size_of_level
from pliant.jagged.tensor import JaggedTensor, pack_fully, packing_of, sources_of, wrap
from pliant.primitives import views
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert, where
from pliant.primitives.indexing import gather, true_positions
from pliant.primitives.segments import segment_reduce, starts_of


def _chosen(old: Level, parent: Level, rows: Tensor) -> Level:
    """A level under `parent` that has these rows of `old`."""
    return Level(parent, lengths=lambda: gather(old.lengths(), rows))


def _entries_within(old: Level, new: Level, rows: Tensor) -> Tensor:
    """For each entry of `new`, whose rows are these `rows` of `old`, the entry of `old` that it is."""
    return new.inherit(gather(old.offsets(), rows), new.depth - 1) + new.positions(new.depth)


def _nested_entries(packing: Packing, depth: int, level: Level, entries: Tensor) -> tuple[Tensor, Packing]:
    """Replace the level at `depth` by `level`, whose entries are the old `entries`, each with all that it holds.

    Gives the position in the old values of each new one, and the new packing.
    """
    # For each old level that has been replaced: the new one, and the old entry behind each of its own.
    new = {depth: (level, entries)}
    for old in packing.level.chain[depth + 1 :]:
        anchor = old.origin.depth - 1
        level = (_chosen(old.origin, *new[anchor]) if anchor >= depth else old).under(level)
        entries = _entries_within(old, level, entries)
        new[old.depth] = level, entries
    return entries, Packing(level, packing.axes)


def select_rows(x: JaggedTensor, rows: Tensor, read: Callable[..., Tensor] = gather) -> Tensor:
    """The rows of the batch that an int64 vector names. They are in range. `read` is `gather` or `part_of`."""
    entries, packing = _nested_entries(x._packing, 0, Level(None, total=rows.shape[0], is_batch=True), rows)
    return JaggedTensor(read(x._values, entries), packing)


def _only_row(x: JaggedTensor, row: int) -> Tensor:
    """A view of one row, whose outermost jagged axis is then the batch, or dense. The old batch axis goes."""
    packing, values = x._packing, x._values
    batch = packing.axes[0]
    start, count, level = row, 1, None
    lifted = []
    for old in packing.level.chain[1:]:
        offsets = views.take_slice(old.offsets(), axis=0, start=start, length=count + 1, step=1)
        start = read_number(offsets[0], 0, old.total())
        total = read_number(offsets[-1] - offsets[0], 0, old.total() - start)
        if level is None:
            level = Level(None, total=total, is_batch=any(inner.origin.depth > 1 for inner in packing.level.chain))
        elif old.origin.depth == 1:
            width = read_number(old.origin.lengths()[row], 0)
            level, total = Level(level, width=width), count * width
            lifted.append(old.depth)
        else:
            level = Level(level, offsets=offsets - offsets[0], total=total)
        count = total
    assert level is not None
    if lifted and lifted[-1] != packing.level.depth:
        raise unsupported("select", "a row of this tensor would have a dense dimension that holds a jagged one")
    values = views.take_slice(values, axis=0, start=start, length=count, step=1)
    return wrap(values, Packing(level, packing.axes[1:]).moved(lambda axis: axis - (axis > batch)))


def select_entry(x: Tensor, axis: int, index: int) -> Tensor:
    """One entry along a packed axis, without that axis. `index` is in range and counts from the front."""
    assert isinstance(x, JaggedTensor)
    packing = x._packing
    depth = packing.axes.index(axis)
    if depth == 0:
        return _only_row(x, index)
    old = packing.level.chain[depth]
    entries = starts_of(old.offsets()) + per_row(index, old.parent)
    entries, (level, axes) = _nested_entries(packing, depth, old.parent, entries)
    remaining = Packing(level, axes[:depth] + axes[depth + 1 :])
    return wrap(part_of(x._values, entries), remaining.moved(lambda other: other - (other > axis)))


def slice_rows(x: JaggedTensor, axis: int, start: int, length: int, step: int) -> Tensor:
    """A slice along a packed axis."""
    if axis == x._packing.axes[0]:
        return select_rows(x, iota(length=length) * step + start, part_of)
    if is_one(length):
        return select_entry(x, axis, start).unsqueeze(axis)
    # A level whose rows are all alike cannot hold a jagged one, so it goes innermost.
    packing = x._packing if isinstance(length, JaggedSize) else x._packing.ending_with("slice", [axis])
    sources, depth = sources_of(x._packing, packing), packing.axes.index(axis)
    old = packing.level.chain[depth]
    level = level_of_size(length, old.parent)
    entries = level.inherit(old.offsets(), depth - 1) + per_row(start, level) + level.positions(depth) * step
    entries, packing = _nested_entries(packing, depth, level, entries)
    return wrap(part_of(x._values, entries if sources is None else gather(sources, entries)), packing)


def select_where(x: JaggedTensor, axis: int, mask: Tensor) -> Tensor:
    """The entries along a jagged axis for which `mask` is true. Its last axis is that one, and it has no dense ones."""
    packing = x._packing
    depth = packing.axes.index(axis)
    old = packing.level.chain[depth]
    flags = pack_fully(mask, packing.outer(depth + 1), axis + 1).reshape(old.total())
    count = read_number(flags.sum(), 0, old.total())
    level = Level(
        old.parent, lengths=lambda: segment_reduce(convert(flags, dtypes.int64), old.offsets(), "add"), total=count
    )
    entries, packing = _nested_entries(packing, depth, level, true_positions(flags, count=count))
    return JaggedTensor(gather(x._values, entries), packing)


def _stacked(chains: Sequence[Sequence[Level]], first: int, outer: Level | None) -> Level:
    """The levels from depth `first` on, with those of each chain after those of the one before."""
    level = Level(None, total=sum(chain[first].total() for chain in chains), is_batch=True)
    for levels in zip(*(chain[first + 1 :] for chain in chains)):
        anchor = levels[0].origin.depth - 1
        is_lifted = outer is None and all(each.origin.depth == anchor + 1 for each in levels)
        parts = [each.origin if is_lifted else each for each in levels]
        lengths = functools.partial(_joined_lengths, parts)
        parent = level.chain[anchor] if is_lifted else level
        level = Level(parent, lengths=lengths, total=sum(part.total() for part in parts)).under(level)
    return level


def _joined_lengths(levels: Sequence[Level]) -> Tensor:
    return views.concatenate(*(level.lengths() for level in levels), axis=0)


@rule("concatenate")
def _concatenate(primitive: Primitive, *inputs: Tensor, axis: int) -> Tensor:
    rank = inputs[0].ndim
    packings = [packing_of(x, rank) for x in inputs if isinstance(x, JaggedTensor)]
    if all(axis not in packing.axes for packing in packings):
        model = with_batch(joint_packing(packings), inputs, rank, apart_from=[axis])
        parts = (pack_fully(x, model, rank) for x in inputs)
        return wrap(primitive(*parts, axis=1 + model.dense_axes(rank).index(axis)), model)
    model = max((packing for packing in packings if axis in packing.axes), key=lambda packing: len(packing.axes))
    model = with_batch(joint_packing([model, *(packing.outer(1) for packing in packings)]), inputs, rank)
    depth = model.axes.index(axis)
    inner_axes = model.axes[depth + 1 :]
    if depth and inner_axes and all(level.origin.depth <= depth for level in model.level.chain[depth + 1 :]):
        model, depth, inner_axes = model.ending_with("cat", [axis]), model.level.depth, ()
    packings = []
    for x in inputs:
        if depth:
            packing = model.outer(depth).extended(axis, x.shape[axis])
        else:
            own = x._packing.level.chain[0] if isinstance(x, JaggedTensor) else Level(None, total=x.shape[axis])
            packing = Packing(own, (axis,))
        for inner in inner_axes:
            packing = packing.extended(inner, x.shape[inner])
        packings.append(packing)
    values = primitive(*(pack_fully(x, packing, rank) for x, packing in zip(inputs, packings)), axis=0)
    chains = [packing.level.chain for packing in packings]
    if depth == 0:
        return JaggedTensor(values, Packing(_stacked(chains, 0, None), model.axes))
    return _interleaved(values, chains, model, depth)


def _interleaved(values: Tensor, chains: Sequence[Sequence[Level]], model: Packing, depth: int) -> Tensor:
    """Values that hold one input after another, rearranged so that each row holds its part of every input."""
    parts, parent = [chain[depth] for chain in chains], model.level.chain[depth - 1]
    bases = list(itertools.accumulate((part.total() for part in parts), initial=0))
    if all(part.width is not None or part.origin is not part for part in parts):
        # No length depends on the parent's entry, as in scores, and that must hold for the result too.
        level = level_of_size(sum(map(size_of_level, parts)), parent)
    else:
        level = Level(
            parent, lengths=lambda: functools.reduce(operator.add, (part.lengths() for part in parts)), total=bases[-1]
        )
    remaining = entries = level.positions(depth)
    for base, part in zip(bases, parts):
        entries = where(remaining >= 0, level.inherit(part.offsets(), depth - 1) + remaining + base, entries)
        remaining = remaining - level.inherit(part.lengths(), depth - 1)
    for old in _stacked(chains, depth, parent).chain[1:]:
        level = _chosen(old, level, entries)
        entries = _entries_within(old, level, entries)
    return JaggedTensor(gather(values, entries), Packing(level, model.axes))
