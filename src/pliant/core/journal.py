"""What makes each exchange with other processes happen exactly once, though Pliant may run a call's code again.

One call of a compiled function may try several programs, run part of a trace for a hint, and run a graph once more
for an error's message. Each process does so at its own times. All these attempts stand for one run of the user's
code, so they make the same exchanges in the same order: the first to reach one carries it out, and the later ones
read its result here.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# Set once this process has others to exchange with. Until then a call pays for no journal.
is_needed = False


class _Journal(threading.local):
    # What was exchanged, and the result or the error. `None` outside `attempts`.
    entries: list[tuple[str, Any]] | None = None
    # Where the innermost `attempts` began, and how far the running attempt has come.
    start = position = 0


_journal = _Journal()


@contextlib.contextmanager
def attempts() -> Iterator[None]:
    """A block that may start over, with `rewind`, any number of times."""
    outer_entries, outer_start = _journal.entries, _journal.start
    entries = _journal.entries = [] if outer_entries is None else outer_entries
    _journal.start = _journal.position = 0 if outer_entries is None else _journal.position
    try:
        yield
        if outer_entries is None and _journal.position < len(entries):
            raise _diverged(entries[_journal.position][0], "nothing")
    finally:
        _journal.entries, _journal.start = outer_entries, outer_start


@contextlib.contextmanager
def closed() -> Iterator[None]:
    """A block that traces without being part of any call."""
    outer = _journal.entries, _journal.start, _journal.position
    _journal.entries = None
    try:
        yield
    finally:
        _journal.entries, _journal.start, _journal.position = outer


def rewind() -> None:
    """Begin another attempt."""
    _journal.position = _journal.start


def is_open() -> bool:
    """Whether an exchange that is made now will be remembered for later attempts."""
    return _journal.entries is not None


def once(description: str, exchange: Callable[[], _Result]) -> _Result:
    """The result of `exchange`, which runs only if no earlier attempt has come this far."""
    entries = _journal.entries
    if entries is None:
        return exchange()
    if _journal.position == len(entries):
        try:
            entries.append((description, exchange()))
        except Exception as error:
            entries.append((description, error))
    recorded, result = entries[_journal.position]
    if recorded != description:
        raise _diverged(recorded, description)
    _journal.position += 1
    if isinstance(result, Exception):
        raise result
    return result


def _diverged(first: str, second: str) -> RuntimeError:
    return RuntimeError(
        f"one call of a compiled function ran {first}, and {second} in its place when it was traced again; let only "
        "arguments and watched values decide which collectives it calls"
    )
