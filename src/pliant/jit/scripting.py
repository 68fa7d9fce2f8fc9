"""`script`: compile a function together with its Python control flow."""

from __future__ import annotations

from typing import Any

from pliant.capture.compiled import public_form
from pliant.capture.control.branches import Capturing
from pliant.jit.examples import ExampleKeeper
from pliant.nn.modules.module import Module

__all__ = ["script"]


class ScriptedFunction(ExampleKeeper):
    """A function whose control flow on data must be captured."""

    _capturing = Capturing.STRICT


def script(obj: Any) -> Any:
    """Compile a function or a module so that its branches and loops on tensors and sizes run inside the program.

    Also a decorator. The functions and submodules that it calls are captured too. It compiles on the first call.
    A class is returned as it is, since scripted code can use any class.
    """
    if isinstance(obj, type):
        if issubclass(obj, Module):
            raise RuntimeError(f"jit.script: {obj.__name__} is a class of modules; script an instance of it")
        return obj
    return public_form(ScriptedFunction(obj))
