"""The names of `pliant.compiler`. Most steer PyTorch's compiler around limits that Pliant's does not have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from pliant.capture.compiled import compile as compile
from pliant.capture.compiled import disable as disable
from pliant.core.state import state

Function = TypeVar("Function")

_SPEED_STANCES = ("default", "force_eager", "eager_on_recompile", "eager_then_compile", "aot_eager_then_compile")


def is_compiling() -> bool:
    """Whether the calling code is being compiled, rather than run as it stands."""
    return state.interpreter is not None


is_dynamo_compiling = is_compiling


def is_exporting() -> bool:
    """False, since Pliant has no `export`."""
    return False


def reset() -> None:
    """Keep the compiled programs. Each checks its assumptions on every call, so none can be out of date."""


def allow_in_graph(fn: Function) -> Function:
    """`fn` itself, which compiled code may call as it is."""
    return fn


def assume_constant_result(fn: Function) -> Function:
    """`fn` itself. Compiled code checks what the result depends on, and assumes nothing."""
    return fn


def nested_compile_region(fn: Function | None = None, **hints: object) -> Function | Callable[[Function], Function]:
    """`fn` itself. Its calls are compiled with their caller."""
    return allow_in_graph if fn is None else fn


def substitute_in_graph(original_fn: Callable[..., object], **hints: bool) -> Callable[[Function], Function]:
    """A decorator that changes nothing. Compiled code calls `original_fn` itself."""
    return allow_in_graph


def list_backends(exclude_tags: Sequence[str] = ("debug", "experimental")) -> list[str]:
    """The one backend. `compile` takes any other name to mean it too."""
    return ["pliant"]


def cudagraph_mark_step_begin() -> None:
    """A speed hint for GPUs."""


class set_stance(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """A speed hint about when to compile, as a call, a context or a decorator. Results never depend on it."""

    def __init__(self, stance: str = "default", **hints: object) -> None:
        super().__init__()
        if stance not in _SPEED_STANCES:
            raise NotImplementedError(
                f"set_stance: expected one of {_SPEED_STANCES}, not {stance!r}; to catch a recompile, read the "
                "compile_count of the function"
            )
