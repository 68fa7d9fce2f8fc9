"""Rules for `permute` and `reshape`. A reshape may regroup dense axes, or merge a jagged axis with its neighbours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing, packing_for
from pliant.jagged.size import JaggedSize, is_one, recordable
from pliant.jagged.tensor import JaggedTensor, pack, reordered, wrap
from pliant.primitives import views
from pliant.primitives.views import replaced
from pliant.sizes import example, prove, require, require_equal, shown

Shape = tuple[Any, ...]
_MISFIT = "reshape: shape {} is invalid for a jagged input of shape {}"


@rule(views.permute)
def _permute(primitive: Primitive, x: JaggedTensor, *, axes: tuple[int, ...]) -> Tensor:
    old_dense = x._packing.dense_axes(x.ndim)
    order = [0, *(1 + old_dense.index(axis) for axis in axes if axis in old_dense)]
    return JaggedTensor(reordered(x._values, order), x._packing.moved(axes.index))


def merge(x: Tensor, start: int, end: int) -> Tensor:
    """`x` with the axes from `start` to `end` as one, in row-major order. One of them is jagged."""
    assert isinstance(x, JaggedTensor)
    own, shape, merged = x._packing, x.shape, range(start, end + 1)
    if own.axes[0] in merged and own.axes[0] != start:
        raise unsupported("reshape", "the batch of a jagged tensor cannot be merged with a dimension before it")
    outer = [(axis, level) for axis, level in zip(own.axes, own.level.chain) if axis is None or axis < start]
    takes_batch = own.axes[0] == start
    if (takes_batch and outer) or any(axis != own.axes[depth] for depth, (axis, _) in enumerate(outer)):
        raise unsupported("reshape", f"dimensions {start} to {end} hold a jagged dimension that comes before them")
    packing = own.outer(max(len(outer), 1))
    for axis in merged[takes_batch:]:
        packing = packing.extended(axis, shape[axis])
    innermost = packing.level
    later = [axis for axis in own.axes[1:] if axis is not None and axis > end]
    for axis in later:
        packing = packing.extended(axis, shape[axis])
    values = pack(x, packing, x.ndim)
    if takes_batch:
        level = Level(None, total=innermost.total())
    else:
        parent = outer[-1][1]
        level = Level(parent, offsets=innermost.spans(parent.depth), total=innermost.total())
    for inner in packing.level.chain[innermost.depth + 1 :]:
        is_independent = inner.origin.depth <= len(outer)
        level = inner.under(level) if is_independent else Level(level, offsets=inner.offsets(), total=inner.total())
    axes = (*(axis for axis, _ in outer), start, *(axis - (end - start) for axis in later))
    return wrap(values if values is x._values else sealed(values), Packing(level, axes))


def sealed(values: Tensor) -> Tensor:
    """Mark a copy that stands in for a view, so that a write to it raises instead of being lost."""
    if hasattr(values._data, "flags"):
        values._data.flags.writeable = False
    values._storage.on_write += (_refuse_write,)
    return values


def _refuse_write() -> None:
    raise RuntimeError(
        "this part of a jagged tensor is a copy, so a write would not reach the whole; assign with x[key] = value, "
        "or clone() the part first"
    )


def _jagged_axes(shape: Sequence[Any]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, JaggedSize)]


def _dense_count(shape: Sequence[Any]) -> Any:
    return math.prod(size for size in shape if not isinstance(size, JaggedSize))


def _seem_equal(left: Any, right: Any) -> bool:
    """Whether two dense sizes are equal, or are so in the example. The caller then requires it."""
    return prove(left == right) or (example(left) is not None and example(left) == example(right))


def _batch_axis(old: Shape, new: Shape, axis: int) -> int | None:
    """The axis of `new` that is axis `axis` of `old`, in two shapes that have equally many jagged axes."""
    segment = sum(other < axis for other in _jagged_axes(old))
    old_start = [-1, *_jagged_axes(old)][segment] + 1
    start, stop = [-1, *_jagged_axes(new), len(new)][segment : segment + 2]
    before = math.prod(old[old_start:axis])
    for are_equal in (lambda left, right: prove(left == right), _seem_equal):
        candidates = [
            candidate
            for candidate in range(start + 1, stop)
            if are_equal(new[candidate], old[axis]) and are_equal(math.prod(new[start + 1 : candidate]), before)
        ]
        if candidates:
            return axis if axis in candidates else candidates[0]
    return None


def _regrouped(x: JaggedTensor, new: Shape) -> Tensor:
    """A reshape that keeps every packed axis."""
    old, packing = tuple(x.shape), x._packing
    names = recordable((new, old))
    moves: dict[int, Any] = dict(zip(_jagged_axes(old), _jagged_axes(new)))
    if packing.axes[0] is not None:
        moves[packing.axes[0]] = _batch_axis(old, new, packing.axes[0])
        if moves[packing.axes[0]] is None and not is_one(old[packing.axes[0]]):
            raise unsupported("reshape", "shape {} does not keep the batch of {} as a dimension".format(*shown(names)))
    old_start = new_start = 0
    for old_axis, new_axis in [*sorted(pair for pair in moves.items() if pair[1] is not None), (len(old), len(new))]:
        counts = math.prod(old[old_start:old_axis]), math.prod(new[new_start:new_axis])
        require_equal(*counts, _MISFIT, *names)
        if old_axis < len(old):
            require_equal(old[old_axis], new[new_axis], _MISFIT, *names)
        old_start, new_start = old_axis + 1, new_axis + 1
    packing = packing.moved(moves.__getitem__)
    sizes = (x._values.shape[0], *(new[axis] for axis in packing.dense_axes(len(new))))
    return JaggedTensor(x._values.reshape(sizes), packing)


def _inferred(x: Tensor, new: Shape, axis: int) -> Tensor:
    """A reshape in which the dense size at `axis` is whatever fits."""
    old = tuple(x.shape)
    remaining, given = [n for n in old if not isinstance(n, JaggedSize)], []
    for size in new[:axis] + new[axis + 1 :]:
        if not isinstance(size, JaggedSize):
            # Sizes on both sides cancel, so that an empty batch has an answer too.
            match = next((position for position, own in enumerate(remaining) if prove(own == size)), None)
            given.append(size) if match is None else remaining.pop(match)
    require(math.prod(given) != 0, _MISFIT + "; the -1 could be any size", *recordable((new, old)))
    new = replaced(new, axis, math.prod(remaining) // math.prod(given))
    return _regrouped(x, new) if isinstance(x, JaggedTensor) else x.reshape(new)


def _merged(x: JaggedTensor, new: Shape, axis: int) -> Tensor:
    """A reshape in which the size at `axis` takes in the jagged axes that `new` does not name."""
    old, jagged = tuple(x.shape), _jagged_axes(x.shape)
    leading, trailing = new[:axis], new[axis + 1 :]
    absorbed = jagged[len(_jagged_axes(leading)) : len(jagged) - len(_jagged_axes(trailing))]
    names = recordable((new, old))
    if not absorbed:
        raise RuntimeError(_MISFIT.format(*shown(names)))
    first, last = absorbed[0], absorbed[-1]
    batch = x._packing.axes[0]
    keeps_batch = batch is None or batch > last or any(_seem_equal(size, old[batch]) for size in _dense(leading))
    # The axes before the merged one stay, in whatever grouping the new shape gives them.
    lowest = max((a + 1 for a in jagged if a < first), default=0)
    starts = [a for a in range(lowest, first + 1) if _seem_equal(_dense_count(old[:a]), _dense_count(leading))]
    if not starts:
        raise unsupported("reshape", "shape {} would move elements between the rows of {}".format(*shown(names)))
    start = starts[-1] if keeps_batch else starts[0]
    result = x if start == last else merge(x, start, last)
    after = tuple(result.shape[start + 1 :])
    if not result._is_wrapper:
        return _inferred(result, new, axis)
    if not _seem_equal(_dense_count(after), _dense_count(trailing)):
        extra = _dense_count(after) // _dense_count(trailing)
        result = merge(views.reshape(result, shape=(*result.shape[: start + 1], extra, *trailing)), start, start + 1)
    return views.reshape(result, shape=replaced(new, axis, result.shape[start]))


def _dense(shape: Sequence[Any]) -> list[Any]:
    return [size for size in shape if not isinstance(size, JaggedSize)]


def _unflattened(x: Tensor, new: Shape) -> Tensor:
    """Dense elements under a jagged shape: the way back from `flatten(0, 1)`."""
    last = _jagged_axes(new)[-1]
    packing = packing_for(new)
    if packing.axes != tuple(range(last + 1)):
        raise unsupported("reshape", f"a dense tensor can take a shape (B, j, ...), but not {shown(new)}")
    return JaggedTensor(x.reshape(packing.level.total(), *new[last + 1 :]), packing)


@rule(views.reshape)
def _reshape(primitive: Primitive, x: Tensor, *, shape: Shape) -> Tensor:
    """One size in `shape` may be -1, or a product such as `B * j`."""
    if not isinstance(x, JaggedTensor):
        return _unflattened(x, shape)
    old = tuple(x.shape)
    for axis, size in enumerate(shape):
        if isinstance(size, JaggedSize) and size.factors and all(size.level is not a.level for a in _sizes(old)):
            counts = _dense_count(old), _dense_count((*shape, *size.factors))
            require_equal(*counts, _MISFIT, *recordable((shape, old)))
            return _merged(x, shape, axis)
    unknown = next((axis for axis, size in enumerate(shape) if type(size) is int and size == -1), None)
    if len(_jagged_axes(shape)) == len(_jagged_axes(old)):
        return _regrouped(x, shape) if unknown is None else _inferred(x, shape, unknown)
    if unknown is not None:
        return _merged(x, shape, unknown)
    if _jagged_axes(shape) or x._packing.axes[0] != 0:
        raise RuntimeError(_MISFIT.format(shown(shape), shown(old)))
    return merge(x, 0, _jagged_axes(old)[-1]).reshape(shape)


def _sizes(shape: Sequence[Any]) -> list[JaggedSize]:
    return [size for size in shape if isinstance(size, JaggedSize)]
