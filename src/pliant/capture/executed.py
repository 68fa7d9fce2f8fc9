"""Note which of the user's code runs during a trace."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from pliant.capture.bytecode import may_look_into_lists, nested_code
from pliant.capture.rewriting.functions import rewritten
from pliant.capture.rewriting.lists import are_any_runs, leads_to_run
from pliant.capture.rewriting.syntax import RUNTIME
from pliant.capture.user_code import is_users_code, is_users_file, is_users_function
from pliant.core.state import setting, state


def _stack(frame: types.FrameType) -> list[types.FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)][::-1]


class Executed:
    """The user's code that ran. Where a rewritten version ran, this holds the original.

    `on_entry` is told of each code object, with its globals, before it first runs.
    """

    def __init__(self, on_entry: Callable[[types.CodeType, dict[str, Any]], None]) -> None:
        self._on_entry = on_entry
        # Each code object with the globals that it ran under, by the identities of both.
        self.code: dict[tuple[int, int], tuple[types.CodeType, dict[str, Any]]] = {}
        self.rewritten: set[types.FunctionType] = set()
        self.environment_variables: set[str] = set()
        self.constructed: dict[int, Any] = {}  # the plain objects whose `__init__` ran, by identity
        # Code that was not rewritten, and could reach a list whose length only rewritten code knows.
        self.misled: types.CodeType | None = None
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
                if is_users_code(code, frame.f_globals):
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
        if code.co_name == "__init__" and code.co_argcount:
            made = frame.f_locals[code.co_varnames[0]]
            if type(made).__new__ is object.__new__ and not hasattr(type(made), "__del__"):
                self.constructed[id(made)] = made
        if are_any_runs() and RUNTIME not in code.co_freevars and may_look_into_lists(code):
            named = [frame.f_globals.get(name) for name in code.co_names]
            with setting(watcher=None):
                if leads_to_run([*frame.f_locals.values(), *named], code.co_names):
                    self.misled = code
        if (id(code), id(frame.f_globals)) in self.code or id(code) in self._generated:
            return
        if RUNTIME in code.co_freevars:
            self._generated.update(map(id, nested_code(code)))
        # Neither the evaluation of the example nor an import is part of the function.
        elif state.interpreter is not None and not self._is_importing(frame):
            self._add(code, frame.f_globals)

    def _add(self, code: types.CodeType, variables: dict[str, Any]) -> None:
        if (id(code), id(variables)) not in self.code:
            self.code[id(code), id(variables)] = (code, variables)
            self._on_entry(code, variables)

    def _is_importing(self, frame: types.FrameType) -> bool:
        return any(each.f_code.co_filename.startswith("<frozen importlib") for each in _stack(frame)[self._depth :])

    def _note_rewritten(self, function: Any) -> None:
        code = function.__code__ if is_users_function(function) else None
        if code is not None and RUNTIME not in code.co_freevars and id(code) not in self._generated:
            self.rewritten.add(function)
            for inner in nested_code(code):
                self._add(inner, function.__globals__)
