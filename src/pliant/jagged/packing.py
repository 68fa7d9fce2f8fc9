"""Which axes of a jagged tensor share the first axis of its values, and how several tensors agree on that.

The values of a tensor of shape `(B, H, j, D)` have shape `(total, H, D)`: first the packed axis, which runs through
the batch and the jagged axes, and then the dense axes in their order. So permuting axes never moves an element.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import unsupported
from pliant.jagged.levels import Level, unify
from pliant.jagged.size import JaggedSize, is_one, level_of_size, seem_equal
from pliant.sizes import is_batch, require_equal


class Packing(NamedTuple):
    """The innermost level, and for each level from the root to it, the axis that shows it.

    An outer level may be hidden, with the axis `None`. `arange(j)` has shape `(j,)`, but still differs by row.
    """

    level: Level
    axes: tuple[Any, ...]

    def dense_axes(self, rank: int) -> list[int]:
        """The axes that the values keep as their own."""
        return [axis for axis in range(rank) if axis not in self.axes]

    def values_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the values of a tensor of `shape`."""
        return (self.level.total(), *(shape[axis] for axis in self.dense_axes(len(shape))))

    def moved(self, new_axis: Callable[[int], int | None]) -> Packing:
        """The same levels, with each shown axis `a` at `new_axis(a)`."""
        return Packing(self.level, tuple(None if axis is None else new_axis(axis) for axis in self.axes))

    def showing(self, depth: int, axis: int | None) -> Packing:
        """With the level at `depth` shown at `axis`, or hidden."""
        return Packing(self.level, (*self.axes[:depth], axis, *self.axes[depth + 1 :]))

    def outer(self, count: int) -> Packing:
        """The first `count` levels."""
        return Packing(self.level.chain[count - 1], self.axes[:count])

    def extended(self, axis: int | None, size: int | JaggedSize) -> Packing:
        """With one more level inside. A dense `size` gives a level whose rows are all alike."""
        packing = self
        if isinstance(size, JaggedSize):
            for hidden in size.level.outer[len(self.axes) :]:
                packing = Packing(hidden.under(packing.level), (*packing.axes, None))
        return Packing(level_of_size(size, packing.level), (*packing.axes, axis))

    def without(self, op: str, axes: Collection[int]) -> Packing:
        """The levels that remain without those at `axes`. They must not be nested in one that goes."""
        count = next((depth for depth, axis in enumerate(self.axes) if axis in axes), len(self.axes))
        remaining = [pair for pair in list(zip(self.axes, self.level.chain))[count:] if pair[0] not in axes]
        if count == 0 or any(level.origin.depth > count for _, level in remaining):
            reason = f"the lengths of a jagged dimension vary along dimension {self.axes[count]}, so it cannot be"
            raise unsupported(op, reason + " worked along on its own")
        packing = self.outer(count)
        for axis, level in remaining:
            packing = Packing(level.under(packing.level), (*packing.axes, axis))
        return packing

    def ending_with(self, op: str, axes: Sequence[int]) -> Packing:
        """The same axes, with the jagged ones in `axes` innermost and in that order."""
        if self.axes[len(self.axes) - len(axes) :] == tuple(axes):
            return self
        packing = self.without(op, axes)
        for axis in axes:
            level = self.level.chain[self.axes.index(axis)]
            if packing.axes[: level.origin.depth] != self.axes[: level.origin.depth]:
                raise unsupported(op, "a nested jagged dimension cannot be taken out of the one that holds it")
            packing = Packing(level.under(packing.level), (*packing.axes, axis))
        return packing


def joint_packing(packings: Iterable[Packing]) -> Packing:
    """A packing that has the levels of all these, whose axes are those of one result. `pack` checks that they agree."""
    # Of equals, the one whose levels are in the order of their axes leads, so `j <= i` is packed as `i >= j` is.
    result, *others = sorted(packings, key=lambda each: (-len(each.axes), [axis or 0 for axis in each.axes[1:]]))
    for packing in others:
        for depth, (axis, level) in enumerate(zip(packing.axes, packing.level.chain)):
            if axis is None or axis in result.axes:
                continue
            if result.axes[depth] is None:
                result = result.showing(depth, axis)
            elif depth:
                result = Packing(level.under(result.level), (*result.axes, axis))
    return result


def with_batch(
    packing: Packing,
    operands: Sequence[Tensor],
    rank: int,
    shape: Sequence[int | JaggedSize] = (),
    apart_from: Collection[int] = (),
) -> Packing:
    """`packing`, with a hidden batch shown at the axis that came from one in the dense `operands` or in `shape`.

    They broadcast to `rank` dimensions. If no axis did, or several, it stays hidden: each row then gets all of every
    operand, and takes its own part of an axis once that meets the batch of a jagged tensor.
    """
    root = packing.level.chain[0]
    if packing.axes[0] is not None or not root.is_batch:
        return packing
    marked = [
        (known.axis + rank - x.ndim, x.shape[known.axis]) for x in operands for known in x._batch if known.is_alone
    ]
    marked += [(axis, size) for axis, size in enumerate(shape) if is_batch(size)]
    marked = [(axis, size) for axis, size in marked if axis not in packing.axes and axis not in apart_from]
    sizes = {axis: size for axis, size in marked if not is_one(size)}
    if len(sizes) == 1:
        ((axis, size),) = sizes.items()
        template = "a jagged size has a value for each of {} rows, but meets a batch of {}"
        require_equal(root.total(), size, template, root.total(), size)
        return packing.showing(0, axis)
    if sizes or not marked or not seem_equal(root.total(), 1):
        return packing
    # A batch of one row is at any of its axes along which it is not broadcast.
    shapes = [shape, *(x.shape for x in operands)]
    narrow = (a for a, _ in marked if all(len(own) < rank - a or is_one(own[a - rank]) for own in shapes))
    return packing.showing(0, min(narrow, default=None))


def packing_for(
    shape: Sequence[int | JaggedSize], known: Packing | None = None, operands: Sequence[Tensor] = ()
) -> Packing:
    """A packing for a shape with jagged sizes, from the levels that are `known` and the `operands` that fill it."""
    jagged: list[tuple[int, JaggedSize]] = [
        (axis, size) for axis, size in enumerate(shape) if isinstance(size, JaggedSize)
    ]
    jagged.sort(key=lambda pair: pair[1].level.depth)
    known = known or Packing(jagged[0][1].level.outer[0], (None,))
    packing = with_batch(known, operands, len(shape), shape, apart_from=[axis for axis, _ in jagged])
    for axis, size in jagged:
        if axis in packing.axes:
            continue
        depth = size.level.depth
        if depth < len(packing.axes) and packing.axes[depth] is None:
            unify(size.level, packing.level.chain[depth])
            packing = packing.showing(depth, axis)
        else:
            packing = packing.extended(axis, size)
    return packing
