"""Rules for `permute` and `reshape`.

A reshape that only regroups dense axes is a view of the values. One that merges a jagged axis with its neighbours, or
splits one, goes by the row-major order of the elements, and copies unless that is already the order of the values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pliant.core.dispatch import current
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing, packing_for
from pliant.jagged.parts import sealed
from pliant.jagged.size import JaggedSize, is_one, seem_equal, size_of_level
from pliant.jagged.tensor import JaggedTensor, pack, wrap
from pliant.primitives import views
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full
from pliant.primitives.indexing import scatter
from pliant.primitives.segments import lengths_of
from pliant.primitives.views import reordered, replaced
from pliant.sizes import is_batch, prove, require, require_equal, shown, sym_max, symbolic
from pliant.sizes.arithmetic import exact_quotient
from pliant.sizes.symbolic import unwrap

Shape = tuple[int, ...]
_MISFIT = "reshape: shape {} is invalid for input of shape {}"


@rule("permute")
def _permute(primitive: Primitive, x: JaggedTensor, *, axes: tuple[int, ...]) -> Tensor:
    old_dense = x._packing.dense_axes(x.ndim)
    order = [0, *(1 + old_dense.index(axis) for axis in axes if axis in old_dense)]
    return JaggedTensor(reordered(x._values, order), x._packing.moved(axes.index))


def merge(x: Tensor, start: int, end: int) -> Tensor:
    """`x` with the axes from `start` to `end` as one, in row-major order. One of them is jagged, or the batch."""
    assert isinstance(x, JaggedTensor)
    own, shape, merged = x._packing, x.shape, range(start, end + 1)
    if own.axes[0] in merged and own.axes[0] != start:
        raise unsupported("reshape", "the batch of a jagged tensor cannot be merged with a dimension before it")
    outer = [(axis, level) for axis, level in zip(own.axes, own.level.chain) if axis is None or axis < start]
    takes_batch = own.axes[0] == start
    if takes_batch == bool(outer) or any(axis != own.axes[depth] for depth, (axis, _) in enumerate(outer)):
        raise unsupported("reshape", f"the dimensions of shape {shown(shape)} are not in the order of their nesting")
    packing = own.outer(max(len(outer), 1))
    for axis in merged[takes_batch:]:
        packing = packing.extended(axis, shape[axis])
    innermost = packing.level
    later = [axis for axis in own.axes[1:] if axis is not None and axis > end]
    for axis in later:
        packing = packing.extended(axis, shape[axis])
    if takes_batch:
        level = Level(None, total=innermost.total(), is_batch=bool(later))
    else:
        parent = outer[-1][1]
        level = Level(parent, offsets=innermost.spans(parent.depth), total=innermost.total())
    for inner in packing.level.chain[innermost.depth + 1 :]:
        if inner.origin.depth <= len(outer):
            level = inner.under(level)
        elif inner.origin.depth <= innermost.depth + 1:
            # Rows that depend on nothing after the merged axis hang directly under it.
            anchor = level.chain[len(outer)]
            level = inner.origin.under(innermost).regrouped(anchor).under(level)
        else:
            level = inner.regrouped(level)
    axes = (*(axis for axis, _ in outer), start, *(axis - (end - start) for axis in later))
    values = pack(x, packing, x.ndim)
    is_view = values._storage is current(x._values)._storage
    return wrap(values if is_view else sealed(values), Packing(level, axes))


def _jagged_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, JaggedSize)]


def _levels(shape: Sequence[int | JaggedSize]) -> list[Level]:
    return [size.level for size in shape if isinstance(size, JaggedSize)]


def _dense(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if not isinstance(size, JaggedSize)]


def _dense_count(shape: Sequence[int]) -> int:
    return math.prod(_dense(shape))


def _are_proved_equal(left: int, right: int) -> bool:
    return prove(left == right)


def _batch_axis(old: Shape, new: Shape, axis: int) -> int | None:
    """The axis of `new` that is axis `axis` of `old`, in two shapes that have equally many jagged axes."""
    segment = sum(other < axis for other in _jagged_axes(old))
    old_start = [-1, *_jagged_axes(old)][segment] + 1
    start, stop = [-1, *_jagged_axes(new), len(new)][segment : segment + 2]
    before = math.prod(old[old_start:axis])
    for are_equal in (_are_proved_equal, seem_equal):
        for candidate in sorted(range(start + 1, stop), key=lambda a: (not is_batch(new[a]), a != axis)):
            if are_equal(new[candidate], old[axis]) and are_equal(math.prod(new[start + 1 : candidate]), before):
                return candidate
    return None


def _regrouped(x: JaggedTensor, new: Shape) -> Tensor | None:
    """The reshape, if it keeps every packed axis and so changes only the dense axes between them."""
    old, packing = tuple(x.shape), x._packing
    if len(_jagged_axes(old)) != len(_jagged_axes(new)):
        return None
    moves: dict[int, Any] = dict(zip(_jagged_axes(old), _jagged_axes(new)))
    sizes = [(old[old_axis], new[new_axis]) for old_axis, new_axis in moves.items()]
    if packing.axes[0] is not None:
        moves[packing.axes[0]] = _batch_axis(old, new, packing.axes[0])
        if moves[packing.axes[0]] is None:
            return None
    old_start = new_start = 0
    for old_axis, new_axis in [*sorted(moves.items()), (len(old), len(new))]:
        if not seem_equal(math.prod(old[old_start:old_axis]), math.prod(new[new_start:new_axis])):
            return None
        old_start, new_start = old_axis + 1, new_axis + 1
    for own, size in sizes:
        if not own.level.stands_for(size.level):
            require_equal(own, size, _MISFIT, new, old)
        elif own.level is not size.level and moves.get(packing.axes[0]) and is_one(size.level.outer[0].total()):
            # `(1 * H, j, D)` is going back to `(1, H, j, D)`.
            return None
    packing = packing.moved(moves.__getitem__)
    dense = (new[axis] for axis in packing.dense_axes(len(new)))
    return JaggedTensor(x._values.reshape(x._values.shape[0], *dense), packing)


def _flat(x: Tensor) -> Tensor:
    """The elements of a tensor whose batch comes first, as a dense vector in row-major order."""
    dense = merge(x, 0, _jagged_axes(x.shape)[-1]) if x._is_wrapper and _jagged_axes(x.shape) else x._unwrap()
    return dense.reshape(dense.shape.numel())


def _row_counts(x: JaggedTensor) -> Tensor:
    return lengths_of(x._packing.level.spans(0)) * math.prod(x._values.shape[1:])


def _quotient(size: int, divisor: int) -> int:
    """`size // divisor`, by cancelling if possible, since the divisor may be 0."""
    exact = None if prove(divisor == 0) else exact_quotient(unwrap(size), unwrap(divisor))
    return size // sym_max(divisor, 1) if exact is None else symbolic.wrap(exact)


def _splits_batch(old: Shape, new: Shape) -> bool:
    """Whether `(B * j, j2)` is going back to `(B, j, j2)`. Its rows are then others, even if there are as many."""
    before, after = _levels(old), _levels(new)
    # A level lies at least as deep as its place among the jagged sizes says.
    deeper = ((own, level) for own in before for k, level in enumerate(after, 1) if own.depth < max(level.depth, k))
    return any(own is not level and own.stands_for(level) for own, level in deeper)


def _rearranged(x: Tensor, new: Shape) -> Tensor:
    """Any reshape between shapes whose batch comes first, by way of the elements in row-major order."""
    old, jagged = tuple(x.shape), _jagged_axes(new)
    if isinstance(x, JaggedTensor) and x._packing.axes[0] is None and None not in x._packing.axes[1:] and jagged:
        level, axes = x._packing.moved(lambda axis: axis + 1)
        result = _rearranged(JaggedTensor(x._values, Packing(level, (0, *axes[1:]))), (level.chain[0].total(), *new))
        assert isinstance(result, JaggedTensor)
        return JaggedTensor(result._values, result._packing.moved(lambda axis: axis - 1 if axis else None))
    if isinstance(x, JaggedTensor) and x._packing.axes[0] != 0:
        raise unsupported("reshape", f"shape {shown(new)} would mix the rows of shape {shown(old)}")
    if not jagged or jagged == [0]:
        return _flat(x).reshape(replaced(new, 0, -1) if jagged else new)
    root = _levels(new)[0].outer[0]
    if jagged[0] == 0:
        raise unsupported("reshape", f"shape {shown(new)} has no batch")
    if not seem_equal(new[0], root.total()):
        # `(B * H, j, D)`: each row is repeated, so the result has a batch and a jagged size of its own.
        return merge(views.reshape(x, shape=(root.total(), _quotient(new[0], root.total()), *new[1:])), 0, 1)
    packing = packing_for(new, Packing(root, (0,)))
    shape = packing.values_shape(new)
    model = JaggedTensor(views.positions_of(shape), packing)
    if isinstance(x, JaggedTensor) and prove(old[0] == root.total()) and not _splits_batch(old, new):
        counts = _row_counts(x), _row_counts(model)
        template = "reshape: row {} has {} elements, but would have {} under shape {}"
        ensure(counts[0] == counts[1], template, root.entries(), *counts, values=(new,))
    flat = _flat(x)
    require_equal(flat.shape[0], math.prod(shape), _MISFIT, new, old)
    if packing.axes == tuple(range(len(packing.axes))):
        return JaggedTensor(flat.reshape(shape), packing)
    zeros = full(shape=tuple(flat.shape), value=0, dtype=x.dtype)
    return JaggedTensor(sealed(scatter(zeros, flat, _flat(model), combiner="replace").reshape(shape)), packing)


def _inferred(x: Tensor, new: Shape, axis: int) -> Tensor:
    """A reshape in which the dense size at `axis` is whatever fits."""
    old = tuple(x.shape)
    remaining, given = _dense(old), []
    for size in _dense(new[:axis] + new[axis + 1 :]):
        # Sizes on both sides cancel, so that an empty batch has an answer too.
        match = next((position for position, own in enumerate(remaining) if prove(own == size)), None)
        given.append(size) if match is None else remaining.pop(match)
    require(math.prod(given) != 0, _MISFIT + "; the -1 could be any size", new, old)
    return x.reshape(replaced(new, axis, math.prod(remaining) // math.prod(given)))


def _merged(x: JaggedTensor, new: Shape, axis: int) -> Tensor:
    """A reshape in which the size at `axis` takes in the jagged axes that `new` does not name."""
    old, jagged = tuple(x.shape), _jagged_axes(x.shape)
    leading, trailing = new[:axis], new[axis + 1 :]
    absorbed = jagged[len(_jagged_axes(leading)) : len(jagged) - len(_jagged_axes(trailing))]
    if not absorbed:
        raise RuntimeError(_MISFIT.format(shown(new), shown(old)))
    first, last, batch = absorbed[0], absorbed[-1], x._packing.axes[0]
    # The axes before the merged one stay, in whatever grouping the new shape gives them.
    lowest = max((other + 1 for other in jagged if other < first), default=0)
    candidates = range(lowest, first + 1) if not leading else range(first, lowest - 1, -1)
    count = _dense_count(leading)
    starts = (a for same in (_are_proved_equal, seem_equal) for a in candidates if same(_dense_count(old[:a]), count))
    start = next(starts, None)
    if start is None or (batch is not None and start < batch < last):
        raise unsupported("reshape", f"shape {shown(new)} would mix the rows of shape {shown(old)}")
    result = x if start == last else merge(x, start, last)
    if not isinstance(result.shape[start], JaggedSize):
        return _inferred(result, new, axis)
    after = _dense_count(result.shape[start + 1 :])
    if seem_equal(after, _dense_count(trailing)):
        return views.reshape(result, shape=replaced(new, axis, result.shape[start]))
    if not _jagged_axes(trailing):
        size = result.shape[start] * after // _dense_count(trailing)
        return _rearranged(result, replaced(new, axis, size))
    extra = after // _dense_count(trailing)
    result = merge(views.reshape(result, shape=(*result.shape[: start + 1], extra, *trailing)), start, start + 1)
    return views.reshape(result, shape=replaced(new, axis, result.shape[start]))


def _in_one_batch(shape: Shape) -> Shape:
    """A shape may name `j` both from before its batch was merged with other axes and from after. Take the first."""
    levels = _levels(shape)

    def earliest(size: int) -> int:
        earlier = (x for own in _levels((size,)) for x in levels if x is not own and own.stands_for(x))
        return next(map(size_of_level, earlier), size)

    return tuple(map(earliest, shape)) if len({level.outer[0] for level in levels}) > 1 else shape


def _with_batch_apart(shape: Shape) -> Shape:
    """`(B, H, j)` may name the `j` of `(B * H, j)`. It means the one from before the two were merged."""
    if len(shape) < 3 or _jagged_axes(shape[:2]):
        return shape

    def earlier(size: int) -> int:
        if not isinstance(size, JaggedSize) or (before := size.level._predecessor) is None:
            return size
        rows, merged = before.outer[0].total(), size.level.outer[0].total()
        is_split = prove(shape[0] == rows) and prove(shape[0] * shape[1] == merged) and not is_one(shape[1])
        return size_of_level(before) if is_split and before.depth == size.level.depth == 1 else size

    return tuple(map(earlier, shape))


@rule("reshape")
def _reshape(primitive: Primitive, x: Tensor, *, shape: Shape) -> Tensor:
    """One size in `shape` may be -1, or a product such as `B * j`."""
    old, shape = tuple(x.shape), _with_batch_apart(_in_one_batch(shape))
    unknown = next((axis for axis, size in enumerate(shape) if type(size) is int and size == -1), None)
    if not isinstance(x, JaggedTensor):
        if unknown is not None:
            rows = packing_for(replaced(shape, unknown, 1)).level.total()
            known = rows * _dense_count(replaced(shape, unknown, 1)[1:])
            require(known != 0, _MISFIT + "; the -1 could be any size", shape, old)
            shape = replaced(shape, unknown, math.prod(old) // known)
        return _rearranged(x, shape)
    own_levels = _levels(old)
    for axis in _jagged_axes(shape) if unknown is None else ():
        size = shape[axis]
        assert isinstance(size, JaggedSize)
        is_product = size.factors and (size.level not in own_levels or (axis == 0 and x._packing.axes[0] == 0))
        factored = (*shape[:axis], *size.factors, *shape[axis + 1 :])
        is_complete = is_product and len(_jagged_axes(factored)) == len(own_levels)
        if is_complete and seem_equal(_dense_count(old), _dense_count(factored)):
            return _merged(x, shape, axis)
    if unknown is not None:
        keeps_jagged = len(_jagged_axes(shape)) == len(own_levels)
        return _inferred(x, shape, unknown) if keeps_jagged else _merged(x, shape, unknown)
    result = _regrouped(x, shape)
    if result is None and x._packing.axes[0] and is_one(old[x._packing.axes[0]]):
        # A batch of one row can stand anywhere, or nowhere.
        hidden = x._packing.moved(lambda axis: None if axis == x._packing.axes[0] else axis)
        result = _regrouped(JaggedTensor(x._values.unsqueeze(1), hidden), shape)
    return _rearranged(x, shape) if result is None else result
