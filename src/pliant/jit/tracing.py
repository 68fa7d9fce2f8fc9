"""`trace`: record a function once, and refuse calls that the recording does not fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pliant.capture.boundary.source import Miss
from pliant.capture.compiled import public_form
from pliant.capture.control.branches import Capturing
from pliant.capture.program import Trace
from pliant.jit.examples import Example, ExampleKeeper

__all__ = ["trace"]


def refuse_decisions_on_data(recording: Trace, name: str) -> None:
    """Raise if Python looked at a tensor's elements during `recording`."""
    for decision in recording.machine.decisions:
        if decision.is_from_data:
            raise RuntimeError(
                f"jit.trace: {name} {'branches on' if decision.is_branch else 'makes a Python number of'} a "
                f"tensor's data at {decision.location}, and a trace would keep only the example's case; use "
                "jit.script, which captures control flow"
            )


class TracedFunction(ExampleKeeper):
    """A function that is recorded again only for another grad mode, layout or aliasing."""

    _capturing = Capturing.NONE

    def __init__(self, function: Callable[..., Any], example: Example | None = None) -> None:
        super().__init__(function)
        if example is not None:
            self._prepare(*example)

    def _inspect(self, trace: Trace) -> None:
        refuse_decisions_on_data(trace, self._name)

    def _expect_new_program(self, misses: list[Miss]) -> None:
        for miss in misses:
            if not miss.is_circumstance:
                raise RuntimeError(
                    f"jit.trace: this call does not fit the trace of {self._name}: {miss}; trace it again with such "
                    "arguments, or use jit.script or compile"
                )


def trace(
    func: Any,
    example_inputs: Any = None,
    *,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
    check_trace: bool = True,
    strict: bool = True,
) -> Any:
    """Record a function or a module on an example, with symbolic sizes. Nothing is computed or changed.

    A call that breaks something that the recording assumed raises, and names the line that assumed it. Every call is
    checked in that way and any container may be returned, so `check_trace` and `strict` make no difference.
    """
    if example_inputs is None and example_kwarg_inputs is None:
        raise TypeError("jit.trace: example_inputs is missing; pass a tuple of arguments, or one tensor")
    return public_form(TracedFunction(func, Example.of(example_inputs, example_kwarg_inputs)))
