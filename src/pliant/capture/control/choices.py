"""Use a value that is one of two, as a branch on data decided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pliant.capture.control.branches import Capturing, either, refuse
from pliant.capture.control.joining import form_of
from pliant.capture.control.leaves import summary
from pliant.capture.log.values import Choice, Unloaded, as_resolved
from pliant.capture.structures import MISSING
from pliant.core.state import state
from pliant.graph.errors import CaptureError
from pliant.sizes import SymBool

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine


def may_be_missing(choice: Choice) -> bool:
    """Whether a variable or another place that holds `choice` is empty on some path."""
    if type(choice.if_true) is Unloaded:
        choice.if_true = choice.if_true.load()
    if type(choice.if_false) is Unloaded:
        choice.if_false = choice.if_false.load()
    alternatives = choice.if_true, choice.if_false
    return any([value is MISSING or (type(value) is Choice and may_be_missing(value)) for value in alternatives])  # noqa: C419


def distribute(machine: Machine, choice: Choice, action: Callable[[object], object]) -> Any:
    """Do something with whichever value it is."""
    condition = machine.truth(choice.condition)
    return either(machine, condition, lambda: action(choice.if_true), lambda: action(choice.if_false))


def chosen(machine: Machine, choice: Choice) -> object:
    """One value for a choice: a result of the graph if the two are alike, or else the example's, under a guard."""
    condition = machine.truth(choice.condition)
    if type(condition) is not SymBool:
        return choice.if_true if condition else choice.if_false
    tracer, value = machine.forced.get(choice, (None, None))
    if tracer is state.interpreter:
        return value
    if form_of(choice) is not None:
        value = distribute(machine, choice, machine.use)
        if type(value) is not Choice:
            machine.forced[choice] = state.interpreter, value
            return value
    left, right = as_resolved(choice.if_true), as_resolved(choice.if_false)
    has_number = form_of(left) in (bool, int, float) or form_of(right) in (bool, int, float)
    if machine.capturing is Capturing.STRICT and not has_number and machine.is_from_data(condition):
        difference = f"a value is {summary(left)} in one arm and {summary(right)} in the other"
        refuse("branch before the line", CaptureError(f"{difference}; give it one structure, dtype and rank"))
    return choice.if_true if machine.decide(condition) else choice.if_false


def among(items: Sequence[object], index: Any, start: int = 0) -> object:
    """`items[index - start]` for a symbolic index that is in range."""
    if len(items) == 1:
        return items[0]
    middle = len(items) // 2
    halves = among(items[:middle], index, start), among(items[middle:], index, start + middle)
    condition = index < start + middle
    return Choice(condition, *halves) if type(condition) is SymBool else halves[not condition]
