"""Exceptions while a region is traced: the user's own, which become checks, and those that end a capture."""

from __future__ import annotations

import contextlib
import dis
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from pliant.capture.rewriting.lists import ListIsRead
from pliant.core.location import is_internal, user_location
from pliant.core.state import state
from pliant.graph.region_tracer import CaptureError, Region
from pliant.sizes import SymInt, require, shown
from pliant.sizes.symbolic import DataDependentError

_DEPTH_LIMIT = 16


class _Handlers(threading.local):
    count = 0  # the `try` statements of rewritten code that the running thread is inside


_handlers = _Handlers()


@contextlib.contextmanager
def catching() -> Iterator[None]:
    """The body of a `try` statement."""
    _handlers.count += 1
    try:
        yield
    finally:
        _handlers.count -= 1


def caught() -> None:
    """The start of an `except` clause. What tracing raises would not have been raised in eager mode, so it goes on."""
    if isinstance(error := sys.exception(), DataDependentError | ListIsRead):
        raise error


class _Message(str):
    """A message that knows the symbolic sizes in it, so that a check can show their values."""

    template: str
    values: list[Any]


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _has_sizes(part: Any) -> bool:
    if isinstance(part, tuple):
        return all(isinstance(size, int) for size in part) and any(map(_has_sizes, part))
    return type(part) is SymInt


def message(*parts: Any) -> str:
    """An f-string in a `raise` or an `assert`."""
    if not any(map(_has_sizes, parts)):
        return "".join(map(format, parts))
    template = "".join("{}" if _has_sizes(part) else _escaped(format(part)) for part in parts)
    values = [tuple(part) if isinstance(part, tuple) else part for part in parts if _has_sizes(part)]
    result = _Message(template.format(*shown(values)))
    result.template, result.values = template, values
    return result


def can_be_checked(error: Exception) -> bool:
    """Whether a check can raise `error` in its place: the user raised it, with just a message, and nothing handles it."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or _handlers.count or is_internal(last.tb_frame.f_code.co_filename):
        return False
    is_explicit = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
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
        template, values = (text.template, text.values) if isinstance(text, _Message) else (_escaped(text), [])
        require(holds, template, *values, error=type(self.error))


class _TooDeep(CaptureError):
    """Regions nest without end, as those of a recursive function do. Only the outermost can fall back."""


def refuse_deep_nesting() -> None:
    """Raise if one more region would be too many."""
    depth, tracer = 0, state.interpreter
    while isinstance(tracer, Region):
        depth, tracer = depth + 1, tracer.parent
    if depth >= _DEPTH_LIMIT:
        raise _TooDeep(f"branches and loops nest {depth} deep; write a recursion as a loop")


class _Located(CaptureError):
    """An error that names its line already."""


def located(error: BaseException, construct: str) -> BaseException:
    """`error`, with the line of the branch or loop whose capture it ended, unless it is a fault of the user's code."""
    if isinstance(error, _Located | _TooDeep) or not isinstance(error, DataDependentError):
        return error
    return _Located(f"cannot capture the {construct} at {user_location()}: {error}").with_traceback(error.__traceback__)


def follow_example(condition: Any, error: BaseException, construct: str) -> bool:
    """Decide `condition` as the example does, under a guard, after a capture has failed. Without one, raise `error`."""
    if isinstance(error, _TooDeep) and isinstance(state.interpreter, Region):
        raise error
    with contextlib.suppress(DataDependentError):
        return bool(condition)
    raise located(error, construct)
