"""The Python state that the closures of a region can reach.

A region's code runs while it is traced, whether or not the program would run it, and maybe several times. So each
variable, attribute and item that it changes must become a result of the region, and have its old value back meanwhile.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from pliant.capture.bytecode import nested_code
from pliant.capture.snapshot import WHOLE, Holder, Leads, ListHolder, Slot, Snapshot, Variables
from pliant.capture.structures import is_same
from pliant.capture.user_code import is_users_function, is_users_module
from pliant.core.state import setting, state
from pliant.core.watching import Watched, Watcher
from pliant.graph.region_tracer import CaptureError


class _ReadsBeforeWrites:
    """A watcher for a region. An attribute that one assigns may keep its old value, so the trace depends on that."""

    def __init__(self, watcher: Watcher) -> None:
        self.created = watcher.created
        self.reading = watcher.reading
        self._writing = watcher.writing

    def writing(self, owner: Watched, name: str) -> None:
        self.reading(owner, name)
        self._writing(owner, name)


class RegionState(Snapshot):
    """Everything mutable of the user's that can be reached from `roots`, and from the globals that they name."""

    def __init__(self, *roots: Any, is_complete: bool = True) -> None:
        super().__init__(is_complete)
        self._globals: set[tuple[int, str]] = set()
        self.include(*((root, "") for root in roots))

    def changes(self) -> dict[Slot, Any]:
        """The new value of each slot that has one. What has been appended to a list is not among them."""
        return {Slot(holder, key): value for holder in self.holders for key, value in _capturable(holder).items()}

    def lists(self) -> list[ListHolder]:
        """Every list."""
        return [holder for holder in self.holders if isinstance(holder, ListHolder)]

    def appended(self) -> dict[ListHolder, list[Any]]:
        """The new items of each list that has grown."""
        return {holder: items for holder in self.lists() if (items := holder.target[len(holder.before) :])}

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Undo what the block changes."""
        try:
            with setting(watcher=state.watcher and _ReadsBeforeWrites(state.watcher)):
                yield
        finally:
            for holder in self.holders:
                for key in holder.changes():
                    holder.undo(key)

    def refuse_iterators(self) -> None:
        """Raise if an iterator is within reach, since taking an item from it could not be undone."""
        if self.iterators:
            raise CaptureError(
                f"the iterator {self.iterators[0]} cannot be used in a captured branch or loop; use a list"
            )

    def _visit_function(self, function: types.FunctionType) -> Leads:
        yield from super()._visit_function(function)
        if function.__globals__.get("__package__") == f"{__package__}.rewriting":
            # The closures of that package are how a loop reaches the user's.
            yield from zip(function.__closure__ or (), function.__code__.co_freevars)
        if not is_users_function(function):
            return
        names = {name for code in nested_code(function.__code__) for name in code.co_names}
        modules = [function.__globals__.get(name) for name in names]
        namespaces = [vars(each) for each in modules if isinstance(each, types.ModuleType) and is_users_module(each)]
        for namespace in (function.__globals__, *namespaces):
            keys = sorted(name for name in names if (id(namespace), name) not in self._globals)
            self._globals.update((id(namespace), name) for name in keys)
            yield from self._hold(Variables(namespace, keys))


def _capturable(holder: Holder) -> dict[Any, Any]:
    changes = holder.changes()
    if WHOLE not in changes:
        return changes
    if not isinstance(holder, ListHolder):
        kind = type(holder.target).__name__
        raise CaptureError(f"the {kind} {holder.name} changes, which cannot be captured; use a tensor or a list")
    items = changes[WHOLE]
    if len(items) < len(holder.before):
        raise CaptureError(f"items are removed from the list {holder.name}; a captured branch or loop can only append")
    return {position: items[position] for position, old in holder.before.items() if not is_same(items[position], old)}
