"""Sequences whose length may be symbolic, and the iterators over them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pliant.capture.control.runs import Run
from pliant.capture.log.heap import Heap


@dataclass(eq=False)
class Steps:
    """`item(0)`, `item(1)` and so on. `count` is asked anew for each, since a list may grow, and `None` is for ever."""

    count: Callable[[], Any]
    item: Callable[[Any], object]
    # Whether `item` takes a symbolic position, so that a loop over these can be captured.
    is_indexable: bool = True
    # Whether these are the items of a list, to which the loop might add.
    is_list: bool = False
    # If the code has these in place of a `range` or a tuple: its class, and what makes it, at the price of a guard.
    kind: type = tuple
    settle: Callable[[], object] | None = None
    # What holds the items, if that is one run.
    run: Run | None = None


class Cursor:
    """An iterator over steps."""

    def __init__(self, heap: Heap, steps: Steps) -> None:
        self.steps = steps
        self.position: Any = 0
        self.has_ended = False
        heap.iterators[id(heap.made(self))] = heap.iterators[id(vars(self))] = self
