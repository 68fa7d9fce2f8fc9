"""Tell from the stack whether it is the user's own code that needs the value of a symbolic number."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from pliant.capture.user_code import is_users_file
from pliant.core.location import is_internal

_CONVERSIONS = frozenset(
    {"__array_ufunc__", "__bool__", "__complex__", "__float__", "__format__", "__index__", "__int__"}
    | {"__iter__", "__len__", "__str__"}
)
# The functions that lie between a request for text and the question whether to show a value.
_FORMATTERS = frozenset({"__format__", "__str__", "formats_values", "is_users_text", "shows_value"})
# Calls that show text to a person, so that no result depends on it.
_DISPLAYS = frozenset({"critical", "debug", "error", "exception", "info", "log", "print", "warn", "warning"})


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def conversion_by_user() -> tuple[bool, bool] | None:
    """`None` unless the user's code has entered the framework to make Python values, as by `__index__`.

    Otherwise whether it wants a bool, and whether it is in a call.
    """
    names = []
    for frame in _frames():
        # Rewritten code reaches such a method through helpers of its own.
        if not is_internal(frame.f_code.co_filename) or _module_of(frame).startswith(f"{__package__}.rewriting"):
            break
        names.append(frame.f_code.co_name)
    # Like iteration, `unbind` makes as many Python objects as a size says.
    if names[-1] not in _CONVERSIONS and "unbind" not in names:
        return None
    code = frame.f_code
    is_in_call = not is_internal(code.co_filename) and "CALL" in dis.opname[code.co_code[frame.f_lasti]]
    return names[-1] == "__bool__", is_in_call


def is_users_text(in_region: bool = False) -> bool:
    """Whether the user's code is making text of a number, other than to print or log it.

    What a region raises becomes a check for all calls, so there a message must not show one call's value either.
    """
    frame = next(
        frame
        for frame in _frames()
        if not is_internal(frame.f_code.co_filename)
        or not (frame.f_code.co_name in _FORMATTERS or _module_of(frame) == f"{__package__}.rewriting.calls")
    )
    if not is_users_file(frame.f_code.co_filename):
        return False
    users = _users_of(frame.f_code, frame.f_lasti)
    return users.isdisjoint(_DISPLAYS) and not (in_region and "raise" in users)


@functools.lru_cache(maxsize=256)
def _users_of(code: CodeType, offset: int) -> frozenset[str]:
    """The names of the functions in whose calls the instruction at `offset` stands, and `raise` if it is in one."""
    instructions = [each for each in dis.get_instructions(code) if each.positions and None not in each.positions]
    start, end = _span(next(itertools.islice(code.co_positions(), offset // 2, None)))
    around = [each for each in instructions if _span(each.positions)[0] <= start and end <= _span(each.positions)[1]]
    # A function's name is the last of those that begin where its call does, as `info` is in `self.logger.info(...)`.
    named = [each for each in instructions if each.opcode in dis.hasname and _span(each.positions)[1] <= end]
    names = {_span(each.positions)[0]: each.argval for each in named}
    called = {names.get(_span(each.positions)[0], "") for each in around if each.opname.startswith("CALL")}
    return frozenset(called | {"raise" for each in around if each.opname == "RAISE_VARARGS"})


def _span(positions: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    line, last_line, column, last_column = (position or 0 for position in positions)
    return (line, column), (last_line, last_column)
