"""`while`, `for` and list comprehensions in rewritten code.

A loop runs as Python for as long as it is certain to go on. From there it is captured. If a step changes the type
of a variable, as the first one does to `cache = None`, that step runs under a guard and the capture is tried again.
A loop that cannot be captured is unrolled under guards if sizes decide its length, and is an error if data does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pliant.autograd.regions import CarryMismatch
from pliant.capture.region_values import ChangesType
from pliant.capture.rewriting import lists
from pliant.capture.rewriting.branches import branch, truth
from pliant.capture.rewriting.carrying import LoopCapture
from pliant.capture.rewriting.failures import capturing, follow_example, located
from pliant.capture.rewriting.iterables import (
    CollectionIterator,
    StepIterator,
    Steps,
    as_steps,
    lose_place,
    may_read_ahead,
)
from pliant.capture.rewriting.lists import has_run
from pliant.graph.region_tracer import CaptureError
from pliant.sizes import SymBool, is_symbolic, prove, sym_not
from pliant.sizes.prover import depends_on_data
from pliant.sizes.symbolic import DataDependentError

# How many steps may run under guards before the variables have settled on their types.
_ATTEMPT_LIMIT = 3
# How many steps over a Python collection become branches of their own after a symbolic `break`.
_UNROLL_LIMIT = 1000

_GROWS = "a captured branch or loop appends to a list that is being looped over; write a `while` with an index"

Thunk = Callable[[], Any]


class _Attempts:
    """The tries at capturing the rest of one loop."""

    def __init__(self) -> None:
        self.left = _ATTEMPT_LIMIT
        self.error: Exception = RuntimeError()

    def succeed(self, *arguments: Any) -> bool:
        """Try a `LoopCapture` of `arguments`, if there is any hope left."""
        if self.left:
            try:
                with capturing():
                    LoopCapture(*arguments).record()
            except Exception as error:
                self.error = error
                self.left = self.left - 1 if isinstance(error, ChangesType | CarryMismatch) else 0
            else:
                return True
        return False


def while_loop(test: Thunk, body: Thunk, dead: Thunk) -> None:
    """A `while` statement. `dead` is a closure over the variables that no step leaves for another, or for later."""
    attempts = _Attempts()
    while True:
        goes = test()
        if isinstance(goes, SymBool):
            if attempts.succeed(lambda step: body(), test, dead, goes, None):
                return
            if not attempts.left and depends_on_data(goes.margin) and isinstance(attempts.error, DataDependentError):
                raise located(attempts.error, "loop")
            goes = follow_example(goes, attempts.error, "loop")
        if not goes:
            return
        body()


def for_loop(iterable: Any, body: Callable[[Any], None], is_stopped: Thunk, dead: Thunk) -> None:
    """A `for` statement. `is_stopped` reads the flag that `break` sets."""
    length = lists.length(iterable) if has_run(iterable) else None
    steps = as_steps(iterable)
    if steps is None:
        _unroll(iterable, body, is_stopped, dead)
    elif (taken := _run_steps(steps, body, is_stopped, dead)) is None:
        lose_place(steps)
    elif isinstance(steps, StepIterator):
        steps.skip(taken)
    if length is not None and not prove(lists.length(iterable) == length):
        raise CaptureError(_GROWS)


def _unroll(items: Any, body: Callable[[Any], None], is_stopped: Thunk, dead: Thunk) -> None:
    goes, has_read_ahead = sym_not(truth(is_stopped())), False
    for position, item in enumerate(items):
        has_read_ahead |= is_symbolic(goes)
        branch(goes, functools.partial(body, item), lambda: None, dead)
        if _is_over_run(items):
            raise CaptureError(_GROWS)
        goes = sym_not(truth(is_stopped()))
        if is_symbolic(goes) and (position >= _UNROLL_LIMIT or not may_read_ahead(items)):
            goes = bool(goes)
        if goes is False:
            break
    if has_read_ahead:
        lose_place(items)


def _is_over_run(items: Any) -> bool:
    return any(map(_is_over_run, items.sources)) if isinstance(items, CollectionIterator) else has_run(items)


def _run_steps(steps: Steps, body: Callable[[Any], None], is_stopped: Thunk, dead: Thunk) -> Any:
    """Run the loop, and return the number of items that it took, or `None` if it may have stopped anywhere."""
    attempts = _Attempts()

    def test() -> Any:
        return sym_not(truth(is_stopped()))

    done = 0
    rest = Steps(steps.count, lambda position: steps.item(done + position))
    while True:
        rest.count = None if steps.count is None else steps.count - done
        goes, has_item = test(), rest.count is None or truth(rest.count > 0)
        if goes is False or has_item is False:
            return done
        if is_symbolic(goes) or is_symbolic(has_item):
            if attempts.succeed(lambda step: body(rest.item(step)), test, dead, goes, rest.count):
                return steps.length if test() is True else None
            if not attempts.left and steps.count is None:
                raise located(attempts.error, "loop")
            if not follow_example(goes & has_item if attempts.left else has_item, attempts.error, "loop"):
                return done
            if not attempts.left:
                _unroll(rest, body, is_stopped, dead)
                return steps.length if test() is True else None
        body(rest.item(0))
        done += 1


def comprehend(iterable: Any, items_for: Callable[[Any], list[Any]]) -> list[Any]:
    """A list comprehension. `items_for` gives what one item adds to the list."""
    result: list[Any] = []
    for_loop(iterable, lambda item: result.extend(items_for(item)), lambda: False, lambda: None)
    return result
