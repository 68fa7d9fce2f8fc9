"""Tell the user's code from that of libraries, and note which of it runs during a trace."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator
from typing import Any

from pliant.capture.rewriting.functions import rewritten
from pliant.capture.rewriting.source import nested_code
from pliant.capture.rewriting.syntax import RUNTIME
from pliant.core.location import is_internal
from pliant.core.state import state

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = tuple(f"site-packages{os.sep}{name}{os.sep}" for name in ("numpy", "scipy", "ml_dtypes", "llvmlite"))


@functools.cache
def is_users_file(file: str) -> bool:
    """Whether code from `file` is the user's, rather than Pliant's or that of Python and the libraries under it."""
    is_standard = file.startswith("<frozen") or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file)
    return not (is_standard or is_internal(file) or any(library in file for library in _LIBRARIES))


def is_users_module(module: Any) -> bool:
    """Whether a Python module is the user's."""
    name = getattr(module, "__name__", "")
    file = vars(module).get("__file__") if module is not None else None
    return is_users_file(file) if file else name.partition(".")[0] not in sys.stdlib_module_names


def is_users_class(kind: type) -> bool:
    """Whether a class was defined by the user."""
    return is_users_module(sys.modules.get(kind.__module__))


def _stack(frame: types.FrameType) -> list[types.FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)][::-1]


class Executed:
    """The user's code that ran. Where a rewritten version ran, this holds the original."""

    def __init__(self) -> None:
        # Each code object with the globals that it ran under, by the identities of both.
        self.code: dict[tuple[int, int], tuple[types.CodeType, dict[str, Any]]] = {}
        self.rewritten: set[types.FunctionType] = set()
        self.environment_variables: set[str] = set()
        self._generated: set[int] = set()
        self._depth = 0

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Note the functions that this thread calls."""

        # This runs at every call inside Pliant too, so it looks up as little as it can.
        rewriting, reading_environment = rewritten.__code__, os.getenv.__code__

        def on_call(frame: types.FrameType, event: Any, argument: Any) -> Any:
            code = frame.f_code
            if is_users_file(code.co_filename):
                self._note(frame)
            elif code is rewriting:
                self._note_rewritten(frame.f_locals["function"])
            elif code is reading_environment and not self._is_importing(frame):
                self.environment_variables.add(frame.f_locals["key"])
            if previous is None:
                return None
            # A debugger or a coverage tool keeps working, although some install themselves again when called.
            follower = previous(frame, event, argument)
            if sys.gettrace() is not None:
                sys.settrace(on_call)
            return follower

        self._depth = len(_stack(sys._getframe(2)))
        previous = sys.gettrace()
        # The collector runs callbacks and finalizers that have nothing to do with the function.
        was_collecting = gc.isenabled()
        gc.disable()
        sys.settrace(on_call)
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()
            if sys.gettrace() is on_call:
                sys.settrace(previous)

    def _note(self, frame: types.FrameType) -> None:
        code = frame.f_code
        key = (id(code), id(frame.f_globals))
        if key in self.code or id(code) in self._generated:
            return
        if RUNTIME in code.co_freevars:
            self._generated.update(map(id, nested_code(code)))
        # Neither the evaluation of the example nor an import is part of the function.
        elif state.interpreter is not None and not self._is_importing(frame):
            self.code[key] = (code, frame.f_globals)

    def _is_importing(self, frame: types.FrameType) -> bool:
        return any(each.f_code.co_filename.startswith("<frozen importlib") for each in _stack(frame)[self._depth :])

    def _note_rewritten(self, function: Any) -> None:
        is_users = type(function) is types.FunctionType and is_users_file(function.__code__.co_filename)
        if is_users and RUNTIME not in function.__code__.co_freevars and id(function.__code__) not in self._generated:
            self.rewritten.add(function)
            for code in nested_code(function.__code__):
                self.code[id(code), id(function.__globals__)] = (code, function.__globals__)
