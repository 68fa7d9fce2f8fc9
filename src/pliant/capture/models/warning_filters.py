"""`warnings.catch_warnings`. Nothing warns until the effects are repeated, so each of those gets the filters."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from pliant.capture.log.places import CONTENTS
from pliant.capture.log.values import Unsupported
from pliant.capture.models.registry import MODELS, models

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine


class _Block:
    """The filters that hold at some point of a block, outermost first. It is never changed."""

    def __init__(self, outer: _Block | None, filters: tuple[Callable[[], None], ...]) -> None:
        self.outer, self.filters = outer, filters

    def call(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Call `function` under the filters."""
        with warnings.catch_warnings():
            for add in self.filters:
                add()
            return function(*args, **kwargs)


def _innermost(machine: Machine) -> _Block | None:
    block: _Block | None = machine.use(machine.load(machine.warning_block, CONTENTS))
    return block


def applied_to(machine: Machine, function: Callable[..., object]) -> Callable[..., object]:
    """`function`, under the filters that hold at this point of the trace."""
    return function if (block := _innermost(machine)) is None else functools.partial(block.call, function)


@models(warnings.catch_warnings)
def _catch(machine: Machine, **options: object) -> object:
    options = {name: machine.key(value) for name, value in options.items()}
    if options.pop("record", False) or options.pop("module", None):
        raise Unsupported("it records warnings")
    manager = machine.heap.made(warnings.catch_warnings(**options))  # type: ignore[call-overload]
    manager.first_filter = options
    return manager


@models(warnings.catch_warnings.__enter__)
def _enter(machine: Machine, manager: object) -> None:
    if not machine.heap.is_local(manager := machine.use(manager)):
        raise Unsupported("it enters a `catch_warnings` that it has not made")
    outer, first_filter = _innermost(machine), vars(manager)["first_filter"]
    machine.heap.store(machine.warning_block, CONTENTS, _Block(outer, outer.filters if outer else ()))
    if first_filter.get("action") is not None:
        _add_filter(warnings.simplefilter, machine, **first_filter)


@models(warnings.catch_warnings.__exit__)
def _leave(machine: Machine, manager: object, *exception: object) -> None:
    if (block := _innermost(machine)) is None:
        raise Unsupported("it leaves a `catch_warnings` that it has not entered")
    machine.heap.store(machine.warning_block, CONTENTS, block.outer)


def _add_filter(add: Callable[..., None], machine: Machine, /, *args: object, **kwargs: object) -> None:
    args, kwargs = tuple(map(machine.key, args)), {name: machine.key(value) for name, value in kwargs.items()}
    if (block := _innermost(machine)) is None or "error" in (*args[:1], kwargs.get("action")):
        raise Unsupported("it turns warnings into errors, or filters them outside `catch_warnings`")
    added: Callable[[], None] = functools.partial(add, *args, **kwargs)
    filters = (*block.filters, added)
    machine.heap.store(machine.warning_block, CONTENTS, _Block(block.outer, filters))


for _add in (warnings.simplefilter, warnings.filterwarnings):
    MODELS[_add] = functools.partial(_add_filter, _add)
