"""The hook through which modules and optimizers tell a trace what it read from them and wrote to them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar, Protocol, Self

from pliant.core.state import setting, state


class Watcher(Protocol):
    """Whoever wants to know how watched objects are used."""

    def created(self, owner: Watched) -> None:
        """`owner` is new, so nothing outside can depend on it."""

    def reading(self, owner: Watched, name: str) -> None:
        """An attribute is about to be read."""

    def writing(self, owner: Watched, name: str) -> None:
        """An attribute is about to be assigned or deleted."""


class Watched:
    """An object whose attributes are part of a compiled program's state.

    What a trace reads from it is guarded, through dicts, lists and tuples. What a trace changes there is undone when
    the trace ends, and done again by each call of the program.
    """

    # Attributes under which every float is a run-time value, so that changing one needs no new program.
    _run_time_attributes: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        owner = super().__new__(cls)
        if state.watcher is not None:
            state.watcher.created(owner)
        return owner

    def __setattr__(self, name: str, value: Any) -> None:
        report_write(self, name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        report_write(self, name)
        super().__delattr__(name)


def report_write(owner: Watched, name: str) -> None:
    """Call this before assigning or deleting an attribute other than through `Watched`'s own methods."""
    if state.watcher is not None:
        state.watcher.writing(owner, name)


def _reported_read(owner: Watched, name: str) -> Any:
    if state.watcher is not None:
        state.watcher.reading(owner, name)
    return object.__getattribute__(owner, name)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Report this thread's use of watched objects to `watcher`. The caller keeps other threads from doing the same."""
    # Reads are intercepted only for the duration, so that eager code pays nothing.
    is_outermost = "__getattribute__" not in vars(Watched)
    Watched.__getattribute__ = _reported_read  # type: ignore[method-assign,assignment]
    try:
        with setting(watcher=watcher):
            yield
    finally:
        if is_outermost:
            del Watched.__getattribute__
