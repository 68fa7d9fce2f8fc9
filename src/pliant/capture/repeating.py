"""For an op that has to call the user's function again later, as `checkpoint` does in the backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pliant.capture.log.records import Loss, Watch
from pliant.core.state import state

if TYPE_CHECKING:
    from pliant.capture.log.heap import Heap


def _heap() -> Heap | None:
    return None if state.follower is None else state.follower.__self__.heap  # type: ignore[attr-defined]


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    """Learn whether the block changes Python state or a tensor from outside. If not, its ops are all there is to it."""
    heap, watch = _heap(), Watch()
    if heap is None:
        yield watch
        return
    inputs = heap.paths.tracer.tensors
    before = {tensor: tensor._storage.writes for tensor in inputs}
    heap.watches.append(watch)
    try:
        yield watch
    finally:
        heap.watches.pop()
    watch.has_changes |= not watch.has_restored() or any(
        tensor._storage.writes != before.get(tensor, 0) for tensor in inputs
    )


def expect_by_the_end(is_done: Callable[[], bool], reason: str) -> None:
    """Leave the call to Python unless `is_done` holds when its trace ends."""
    if (heap := _heap()) is not None:
        heap.promises.append((is_done, Loss(None, reason, location=state.location)))
