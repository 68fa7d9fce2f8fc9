"""Tell quickly whether memory that a program writes is also seen through another of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from pliant.core.arrays import Array, owner_of

_Item = TypeVar("_Item")


def overlap(left: Array, right: Array) -> bool:
    """Whether two arrays share memory. If that is too hard to tell, they are taken to."""
    if not np.may_share_memory(left, right):
        return False
    try:
        return np.shares_memory(left, right, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _meets(array: Array, others: Sequence[Array], owners: set[int | None]) -> bool:
    owner = owner_of(array)
    if owner is not None and owner not in owners and None not in owners:
        return False
    return any(overlap(array, other) for other in others)


def is_writable(array: Array) -> bool:
    """Whether each element of `array` can be given a value of its own."""
    flags = array.flags
    if not flags.writeable or flags.c_contiguous:
        return flags.writeable
    extent = array.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(array.strides, array.shape) if size > 1):
        if stride < extent:
            return False
        extent += stride * (size - 1)
    return True


class Footprint:
    """The memory of some arrays, of which those marked `written` must overlap no other."""

    def __init__(self, arrays: Sequence[Array], written: Sequence[bool]) -> None:
        self._arrays = list(arrays)
        self._written = [array for array, is_written in zip(arrays, written) if is_written]
        self._owners = {owner_of(array) for array in self._arrays}
        self._written_owners = {owner_of(array) for array in self._written}

    def add(self, array: Array) -> None:
        """Include one more array in what `touches` looks at."""
        self._arrays.append(array)
        self._owners.add(owner_of(array))

    def touches(self, array: Array) -> bool:
        """Whether `array` overlaps any of these."""
        return _meets(array, self._arrays, self._owners)

    def admits(self, arrays: Sequence[Array], written: Sequence[bool]) -> bool:
        """Whether more arrays can join these."""
        for position, array in enumerate(arrays):
            if written[position]:
                if self.touches(array):
                    return False
            elif self._written and _meets(array, self._written, self._written_owners):
                return False
        return len(arrays) < 2 or True not in written or _are_apart(arrays, written)


def _are_apart(arrays: Sequence[Array], written: Sequence[bool]) -> bool:
    earlier: Neighbours[int] = Neighbours()
    for position, array in enumerate(arrays):
        for other in earlier.near(array):
            if (written[position] or written[other]) and overlap(array, arrays[other]):
                return False
        earlier.add(array, position)
    return True


class Neighbours(Generic[_Item]):
    """Items that each have an array, indexed so that finding overlaps does not compare every pair."""

    def __init__(self) -> None:
        self._by_owner: dict[int | None, list[_Item]] = {}
        self._items: list[_Item] = []

    def add(self, array: Array, item: _Item) -> None:
        """Include an item, which must keep its array alive."""
        self._by_owner.setdefault(owner_of(array), []).append(item)
        self._items.append(item)

    def near(self, array: Array) -> list[_Item]:
        """The items whose arrays may overlap `array`."""
        owner = owner_of(array)
        return [*self._items] if owner is None else [*self._by_owner.get(owner, ()), *self._by_owner.get(None, ())]
