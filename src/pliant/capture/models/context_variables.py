"""Context variables, each of which is one place."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING, Any

from pliant.capture.log.effects import Effect
from pliant.capture.log.places import ContextValue
from pliant.capture.log.values import (
    Outcome,
    Unsupported,
)
from pliant.capture.models.registry import models_methods
from pliant.capture.structures import MISSING

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine


@models_methods((contextvars.ContextVar,), "get")
def _get_context(machine: Machine, variable: contextvars.ContextVar[object], *default: object) -> object:
    record: Any = machine.heap.record(variable)
    if default and ContextValue() not in record.overlay:
        # A default of the call's comes before the variable's own.
        origin, missing, example = record.origin, machine.heap.source.constant(MISSING), variable.get(MISSING)
        value = machine.paths.child(origin, "get", example, f"{origin.name}.get({missing})", origin.label)
        machine.paths.guard(value, f"({value.name} is {missing}) is {example is MISSING}", "has been set or reset")
        return default[0] if example is MISSING else value
    if (value := machine.load(variable, ContextValue())) is MISSING:
        return default[0] if default else machine.throw(LookupError(variable))
    return value


@models_methods((contextvars.ContextVar,), "set")
def _set_context(machine: Machine, variable: object, value: object) -> Outcome:
    record: Any = machine.heap.record(variable)
    token = Outcome("ContextVar.set")
    record.derived[token] = record.overlay.get(ContextValue(), MISSING)
    machine.heap.overlay(record, ContextValue(), value)
    machine.heap.log(Effect(contextvars.ContextVar.set, (variable, value), (), token))
    return token


@models_methods((contextvars.ContextVar,), "reset")
def _reset_context(machine: Machine, variable: object, token: object) -> None:
    record: Any = machine.heap.record(variable)
    if type(token) is not Outcome or token not in record.derived:
        raise Unsupported("it resets a context variable that it has not set")
    machine.heap.overlay(record, ContextValue(), record.derived[token])
    if record.derived[token] is MISSING:
        record.overlay.clear()
    machine.heap.log(Effect(contextvars.ContextVar.reset, (variable, token)))
