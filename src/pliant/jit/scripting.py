"""`script`: compile a function together with its Python control flow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pliant.capture.compiled import public_form
from pliant.capture.program import Program
from pliant.capture.rewriting import rewrite
from pliant.capture.rewriting.failures import strictly
from pliant.jit.examples import ExampleKeeper
from pliant.nn.modules.module import Module

__all__ = ["script"]


class ScriptedFunction(ExampleKeeper):
    """A function whose source is always rewritten."""

    def _inlined(self) -> Callable[..., Any]:
        return rewrite(self.__wrapped__)

    def _capture(self, args: Any, kwargs: Any) -> Program:
        with strictly():
            recording = self._trace(args, kwargs, rewrites=True)
        return recording.compile()


def script(obj: Any) -> Any:
    """Compile a function or a module so that its branches and loops on tensors and sizes run inside the program.

    Also a decorator. The functions and submodules that it calls are rewritten too. It compiles on the first call.
    A class is returned as it is, since scripted code can use any class.
    """
    if isinstance(obj, type):
        if issubclass(obj, Module):
            raise RuntimeError(f"jit.script: {obj.__name__} is a class of modules; script an instance of it")
        return obj
    return public_form(ScriptedFunction(obj))
