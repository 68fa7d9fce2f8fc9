"""Find the line of the user's code on whose behalf Pliant is running."""

import contextlib
import functools
import os
import sys
import warnings
from types import FrameType
from typing import NamedTuple

from pliant.core.state import followed, state

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = _PACKAGE + "demo"


class Location(NamedTuple):
    """A line of source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


NOWHERE = Location("<unknown>", 0)


@functools.cache
def is_internal(file: str) -> bool:
    """Whether `file` is part of the framework. The demo is a user's program that happens to ship with it."""
    return (file.startswith(_PACKAGE) and not file.startswith(_DEMO)) or file == contextlib.__file__


def _user_frame() -> tuple[FrameType | None, int]:
    """The innermost frame that is not the framework's, and its `stacklevel` as seen from this function's caller."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and is_internal(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return frame, level


def user_location() -> Location:
    """The innermost line on the stack that is not the framework's."""
    frame, _ = _user_frame()
    return NOWHERE if frame is None else Location(frame.f_code.co_filename, frame.f_lineno)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the user's line, however many of the framework's calls lie in between."""
    if state.warning_observer is not None:
        state.warning_observer()
    followed(warnings.warn)(message, category, stacklevel=1 if state.follower else _user_frame()[1])
