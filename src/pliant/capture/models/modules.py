"""Imports. Loading a module is the one effect that a trace has at once, since it happens only the first time."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from pliant.capture.models.registry import models
from pliant.graph.errors import CaptureError

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine


def imported(
    machine: Machine, name: str, variables: dict[str, Any], wanted: tuple[str, ...] | None, level: int
) -> object:
    """What an `import` statement gives."""
    whole = importlib.util.resolve_name("." * level + name, variables.get("__package__")) if level else name
    if whole not in sys.modules and len(machine.heap.trials) > 1:
        raise CaptureError(f"it imports {whole}, which has not been loaded yet")
    module = machine.bridge.aside(__import__, name, variables, None, wanted, level)
    machine.heap.outside(sys.modules, "sys.modules")
    loaded = machine.load(sys.modules, machine.heap.item(whole if wanted else whole.partition(".")[0]))
    return loaded if getattr(loaded, "example", None) is module else machine.paths.fixed(module, whole)


@models(importlib.import_module)
def _import_module(machine: Machine, name: object, package: object = None) -> object:
    whole = importlib.util.resolve_name(machine.key(name), machine.key(package))
    return imported(machine, whole, {}, ("__name__",), 0)
