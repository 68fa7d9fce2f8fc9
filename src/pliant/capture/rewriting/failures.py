"""Exceptions while a region is traced: the user's own, which become checks, and those that end a capture."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from pliant.capture.bytecode import is_raise
from pliant.capture.rewriting.lists import ListIsRead
from pliant.capture.values import CallTracer
from pliant.core.location import is_internal, user_location
from pliant.core.state import state
from pliant.graph.region_tracer import CaptureError
from pliant.sizes import SymInt, as_template, require, shown
from pliant.sizes.symbolic import DataDependentError

# How often a captured branch or loop may be inside itself, as that of a helper that takes a function can be.
_RECURSION_LIMIT = 2


class _Surroundings(threading.local):
    """What the running thread is inside, in rewritten code."""

    handlers = 0  # `try` statements
    captures: tuple[types.FrameType, ...] = ()  # the frames of the branches and loops that are being captured
    is_strict = False


_inside = _Surroundings()


@contextlib.contextmanager
def strictly() -> Iterator[None]:
    """Make a branch on tensor data that cannot be captured an error, instead of a guard."""
    previous, _inside.is_strict = _inside.is_strict, True
    try:
        yield
    finally:
        _inside.is_strict = previous


@contextlib.contextmanager
def catching() -> Iterator[None]:
    """The body of a `try` statement."""
    _inside.handlers += 1
    try:
        yield
    finally:
        _inside.handlers -= 1


def caught() -> None:
    """The start of an `except` clause. What tracing raises would not have been raised in eager mode, so it goes on."""
    if isinstance(error := sys.exception(), DataDependentError | ListIsRead):
        raise error


class _Message(str):
    """A message that knows the symbolic sizes in it, so that a check can show their values."""

    template: str
    values: list[Any]


def _has_sizes(part: Any) -> bool:
    if isinstance(part, tuple):
        return all(isinstance(size, int) for size in part) and any(map(_has_sizes, part))
    return type(part) is SymInt


def message(*parts: Any) -> str:
    """An f-string in a `raise` or an `assert`."""
    if not any(map(_has_sizes, parts)):
        return "".join(map(format, parts))
    template = "".join("{}" if _has_sizes(part) else as_template(format(part)) for part in parts)
    values = [tuple(part) if isinstance(part, tuple) else part for part in parts if _has_sizes(part)]
    result = _Message(template.format(*shown(values)))
    result.template, result.values = template, values
    return result


def can_be_checked(error: Exception) -> bool:
    """Whether a check can stand for `error`: the user raised it, with just a message, and nothing handles it."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or _inside.handlers or is_internal(last.tb_frame.f_code.co_filename):
        return False
    is_explicit = is_raise(last.tb_frame.f_code, last.tb_lasti)
    is_plain = isinstance(type(error).__init__, types.WrapperDescriptorType) and not vars(error)
    return is_explicit and is_plain and len(error.args) <= 1 and all(isinstance(text, str) for text in error.args)


class ArmRaises(BaseException):
    """One arm of a branch is certain to raise `error`."""

    def __init__(self, error: Exception, is_first: bool) -> None:
        self.error = error
        self.is_first = is_first

    def check(self, holds: Any) -> None:
        """Raise the error, now or when the program runs, unless `holds`."""
        text = self.error.args[0] if self.error.args else ""
        template, values = (text.template, text.values) if isinstance(text, _Message) else (as_template(text), [])
        require(holds, template, *values, error=type(self.error))


class _Recursion(CaptureError):
    """Regions nest without end, as those of a recursive function do. Only the outermost can fall back."""


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """The capture of the user's branch or loop that is running."""
    frame = sys._getframe()
    while is_internal(frame.f_code.co_filename) and frame.f_back is not None:
        frame = frame.f_back
    outer = _inside.captures
    if len({other for other in outer if other.f_code is frame.f_code} - {frame}) >= _RECURSION_LIMIT:
        raise _Recursion(f"the recursion at {user_location()} ends on a symbolic condition; write it as a loop")
    _inside.captures = (*outer, frame)
    try:
        yield
    finally:
        _inside.captures = outer


class ControlFlowError(CaptureError):
    """A branch or a loop cannot be captured. The message names its line."""


def located(error: BaseException, construct: str) -> BaseException:
    """`error`, with the line of the branch or loop whose capture it ended, unless it is a fault of the user's code."""
    if isinstance(error, ControlFlowError | _Recursion) or not isinstance(error, DataDependentError):
        return error
    return ControlFlowError(f"cannot capture the {construct} at {user_location()}: {error}").with_traceback(
        error.__traceback__
    )


def follow_example(condition: Any, error: BaseException, construct: str) -> bool:
    """Decide `condition` as the example does, under a guard, after a capture has failed. Without one, raise `error`."""
    if isinstance(error, _Recursion) and _inside.captures:
        raise error
    if construct == "branch" and _inside.is_strict and _is_from_data(condition):
        if isinstance(error, ControlFlowError | _Recursion):
            raise error
        cause = error if isinstance(error, DataDependentError) else f"an arm raises {error!r}"
        remedy = CaptureError(f"{cause}. Or use pliant.compile, which makes a program for each arm that is taken")
        raise located(remedy, construct) from error
    with contextlib.suppress(DataDependentError):
        return bool(condition)
    raise located(error, construct)


def _is_from_data(condition: Any) -> bool:
    tracer = state.interpreter
    return isinstance(tracer, CallTracer) and tracer.is_from_data(condition.margin)
