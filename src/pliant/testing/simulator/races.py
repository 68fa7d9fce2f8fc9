"""Find pairs of accesses that nothing orders, whichever of the two the simulator happened to run first.

Each access has a stamp. From the top bit down, its fields are: 1, the block, how many barriers the block has passed,
the warp, how many barriers the warp has passed since, and the lane. Fields that say who and when alternate, and two
accesses are unordered exactly if the highest field in which they differ says who.
"""

from __future__ import annotations

from typing import Literal

import numpy as np

Use = Literal["read", "write", "atomic update"]

_WARP_TIME_SHIFT, _WARP_SHIFT, _BLOCK_TIME_SHIFT, _BLOCK_SHIFT, _PRESENT_SHIFT = 5, 18, 23, 41, 63
MOST_BLOCKS = 1 << (_PRESENT_SHIFT - _BLOCK_SHIFT)
_WARP_TIME = (1 << _WARP_SHIFT) - (1 << _WARP_TIME_SHIFT)
_BLOCK_TIME = (1 << _BLOCK_SHIFT) - (1 << _BLOCK_TIME_SHIFT)
_WHEN = np.uint64(1 << _PRESENT_SHIFT | _BLOCK_TIME | _WARP_TIME)
_WHO = ~_WHEN
_MOST_PENDING = 1 << 22


def first_stamps(blocks: np.ndarray, threads: np.ndarray) -> np.ndarray:
    """The stamps of threads at their start, given their blocks and their indices in those."""
    who = blocks << _BLOCK_SHIFT | (threads >> 5) << _WARP_SHIFT | threads & 31
    return who.view(np.uint64) | np.uint64(1 << _PRESENT_SHIFT)


def after_barrier(stamps: np.ndarray, is_of_block: bool) -> np.ndarray | None:
    """The stamps after a barrier of the block or of the warp, or None if the count of those has run out."""
    field, shift = (_BLOCK_TIME, _BLOCK_TIME_SHIFT) if is_of_block else (_WARP_TIME, _WARP_TIME_SHIFT)
    later = (stamps & ~np.uint64(_WARP_TIME) if is_of_block else stamps) + (1 << shift)
    return later if np.count_nonzero(later & field) == len(later) else None


def owner_of(stamp: int) -> str:
    """Who made an access."""
    thread = (stamp >> _WARP_SHIFT & 31) * 32 + (stamp & 31)
    return f"thread {thread} of block {stamp >> _BLOCK_SHIFT & (MOST_BLOCKS - 1)}"


class History:
    """The accesses of one use to one region. Two per cell are enough: the latest of the first and of the last thread.

    Most histories are never asked anything, so accesses wait in a list until one is.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._pending: list[tuple[np.ndarray, int, np.ndarray]] = []
        self._pending_count = 0
        self._cell = 0
        self._last = self._first = np.empty(0, np.uint64)

    def add(self, indices: np.ndarray, width: int, stamps: np.ndarray) -> None:
        """Record accesses of `width` bytes, at `indices` in units of that."""
        self._pending.append((indices, width, stamps))
        self._pending_count += len(stamps)
        if self._pending_count > _MOST_PENDING:
            self._settle()

    def rivals(self, indices: np.ndarray, width: int, stamps: np.ndarray) -> np.ndarray | None:
        """For each access, the stamp of a recorded one that is not ordered with it, or 0. None if all are 0."""
        self._settle()
        cells = self._cells(indices, width)
        found = None
        for recorded in (self._last.take(cells), self._first.take(cells) ^ _WHO):
            difference = recorded ^ stamps
            unordered = (difference & _WHO) > (difference & _WHEN)
            if np.count_nonzero(unordered):
                rivals = (recorded * unordered).max(axis=0)
                found = rivals if found is None else np.maximum(found, rivals)
        return found

    def _settle(self) -> None:
        for indices, width, stamps in self._pending:
            cells = self._cells(indices, width)
            if len(indices) != len(stamps):
                cells = np.broadcast_to(cells, (len(cells), len(stamps)))
            flipped = stamps ^ _WHO
            for row in cells:
                np.maximum.at(self._last, row, stamps)
                np.maximum.at(self._first, row, flipped)
        self._pending, self._pending_count = [], 0

    def _cells(self, indices: np.ndarray, width: int) -> np.ndarray:
        """The cells of each access, in a column. A cell is as wide as the narrowest access so far."""
        if self._cell == 0:
            self._cell = width
            self._last, self._first = np.zeros((2, -(-self._size // width)), np.uint64)
        elif width < self._cell:
            self._last, self._first = (np.repeat(kept, self._cell // width) for kept in (self._last, self._first))
            self._cell = width
        count = width // self._cell
        return indices[None] if count == 1 else indices * count + np.arange(count)[:, None]
