"""Which axes of a jagged tensor share the first axis of its values, and how several tensors agree on that.

The values of a tensor of shape `(B, H, j, D)` have shape `(total, H, D)`: first the packed axis, which runs through
the batch and the jagged axes, and then the dense axes in their order. So permuting axes never moves an element.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from pliant.jagged.dispatch import unsupported
from pliant.jagged.levels import Level, unify
from pliant.jagged.size import JaggedSize, level_of_size
from pliant.sizes import prove


class Packing(NamedTuple):
    """The innermost level, and for each level from the root to it, the axis that shows it.

    An outer level may be hidden, with the axis `None`. `arange(j)` has shape `(j,)`, but still differs by row.
    """

    level: Level
    axes: tuple[Any, ...]

    def dense_axes(self, rank: int) -> list[int]:
        """The axes that the values keep as their own."""
        return [axis for axis in range(rank) if axis not in self.axes]

    def values_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The shape of the values of a tensor of `shape`."""
        return (self.level.total(), *(shape[axis] for axis in self.dense_axes(len(shape))))

    def moved(self, new_axis: Any) -> Packing:
        """The same levels, with each shown axis `a` at `new_axis(a)`."""
        return Packing(self.level, tuple(None if axis is None else new_axis(axis) for axis in self.axes))

    def showing(self, depth: int, axis: int | None) -> Packing:
        """With the level at `depth` shown at `axis`, or hidden."""
        return Packing(self.level, (*self.axes[:depth], axis, *self.axes[depth + 1 :]))

    def outer(self, count: int) -> Packing:
        """The first `count` levels."""
        return Packing(self.level.chain[count - 1], self.axes[:count])

    def extended(self, axis: int | None, size: Any) -> Packing:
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
    result, *others = sorted(packings, key=lambda packing: -len(packing.axes))
    for packing in others:
        for depth, (axis, level) in enumerate(zip(packing.axes, packing.level.chain)):
            if axis is None or axis in result.axes:
                continue
            if result.axes[depth] is None:
                result = result.showing(depth, axis)
            elif depth:
                result = Packing(level.under(result.level), (*result.axes, axis))
    return result


def packing_for(shape: Sequence[Any], known: Packing | None = None) -> Packing:
    """A packing for a shape with jagged sizes, from the levels that are `known`.

    Without those, the batch is shown only if its size stands where it does in `(B, ...)` or in `(j, B, features)`.
    """
    jagged = [(axis, size) for axis, size in enumerate(shape) if isinstance(size, JaggedSize)]
    jagged.sort(key=lambda pair: pair[1].level.depth)
    if known is None:
        root = jagged[0][1].level.outer[0]
        batch = int(isinstance(shape[0], JaggedSize) and len(shape) > 2)
        is_shown = not isinstance(shape[batch], JaggedSize) and prove(shape[batch] == root.total())
        known = Packing(root, (batch if is_shown else None,))
    packing = known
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
