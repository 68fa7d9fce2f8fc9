"""Work that waits for the end of a backward pass, when every `.grad` is final."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from pliant.core.state import Interpreter, followed, state


class _Passes(threading.local):
    def __init__(self) -> None:
        # By interpreter, since a trace that starts during an eager pass has passes of its own.
        self.waiting: dict[Interpreter | None, dict[Callable[[], None], None]] = {}


_passes = _Passes()


@contextlib.contextmanager
def backward_pass() -> Iterator[None]:
    """A pass that fills in `.grad`. One inside another, as a `Function` may start, is part of the outer one."""
    interpreter = state.interpreter
    if interpreter in _passes.waiting:
        yield
        return
    callbacks = _passes.waiting[interpreter] = {}
    try:
        yield
    finally:
        del _passes.waiting[interpreter]
    for callback in callbacks:
        followed(callback)()


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call `callback` when the running pass has succeeded, and only once however often it is given."""
    _passes.waiting[state.interpreter][callback] = None
