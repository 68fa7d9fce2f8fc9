"""Turn the tape on and off for the running thread."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, ParamSpec, TypeVar, cast

from pliant.core.state import setting, state

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def is_grad_enabled() -> bool:
    """Whether ops on tensors that require a gradient are being recorded."""
    return state.grad_enabled and not state.tangents_only


def recording(enabled: bool) -> dict[str, bool]:
    """The modes that turn autograd on or off. Turning it off does not stop tangents, as it does not in PyTorch."""
    tangents_only = not enabled and state.forward is not None and state.grad_enabled
    return {"grad_enabled": bool(enabled or tangents_only), "tangents_only": tangents_only}


class _GradMode:
    """A context manager that is also a decorator, of functions and of generators."""

    _enabled: bool

    def __new__(cls, function: object = None, **kwargs: object) -> Any:
        # `@no_grad` works without parentheses.
        return cls()(function) if callable(function) else super().__new__(cls)

    def __init__(self) -> None:
        self._previous: list[tuple[bool, bool]] = []

    def __enter__(self) -> None:
        self._previous.append((state.grad_enabled, state.tangents_only))
        vars(state).update(recording(self._enabled))

    def __exit__(self, *exception: object) -> None:
        state.grad_enabled, state.tangents_only = self._previous.pop()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        enabled = self._enabled

        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with setting(**recording(enabled)):
                return function(*args, **kwargs)

        def generate(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Generator[object, object, object]:
            generator: Any = function(*args, **kwargs)
            resume, sent = generator.send, None
            while True:
                try:
                    with setting(**recording(enabled)):
                        produced = resume(sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = generator.send, (yield produced)
                except BaseException as error:
                    resume, sent = generator.throw, error

        wrapper = generate if inspect.isgeneratorfunction(function) else call
        return functools.wraps(function)(cast("Callable[_Arguments, _Result]", wrapper))


class no_grad(_GradMode):
    """Do not record ops for differentiation."""

    _enabled = False


class enable_grad(_GradMode):
    """Record ops for differentiation, even inside `no_grad`."""

    _enabled = True


class inference_mode(_GradMode):
    """The same as `no_grad` if `mode` is true, and as `enable_grad` if it is not."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__()
        self._enabled = not mode


class set_grad_enabled(_GradMode):
    """Turn recording on or off: at once when called, and until the end of the block when used as a context."""

    def __init__(self, mode: bool) -> None:
        super().__init__()
        self._enabled = bool(mode)
        super().__enter__()

    def __enter__(self) -> None:
        if self._previous:
            vars(state).update(recording(self._enabled))  # the mode to go back to is the one from before the call
        else:
            super().__enter__()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        self.__exit__()
        return super().__call__(function)
