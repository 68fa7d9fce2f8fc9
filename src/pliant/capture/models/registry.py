"""The functions that the interpreter does not call or follow, but replaces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

_Model = TypeVar("_Model", bound=Callable[..., object])

# Each takes the machine, and then the call's arguments, which may be lazy.
MODELS: dict[object, Callable[..., object]] = {}
# For calls of the instances of a class. Each takes the machine, the instance and the call's arguments.
INSTANCE_MODELS: dict[type, Callable[..., object]] = {}


def models(*functions: object) -> Callable[[_Model], _Model]:
    """Mark what stands for each of `functions`."""

    def register(model: _Model) -> _Model:
        MODELS.update(dict.fromkeys(functions, model))
        return model

    return register


def models_instances(*kinds: type) -> Callable[[_Model], _Model]:
    """Mark what stands for calling an instance of one of `kinds`."""

    def register(model: _Model) -> _Model:
        INSTANCE_MODELS.update(dict.fromkeys(kinds, model))
        return model

    return register


def models_methods(kinds: Sequence[type], *names: str) -> Callable[[_Model], _Model]:
    """Mark the model of some methods. It gets the receiver itself, and not a lazy value."""

    def register(model: _Model) -> _Model:
        def on_receiver(machine: Machine, receiver: object, /, *args: object, **kwargs: object) -> object:
            return model(machine, machine.use(receiver), *args, **kwargs)

        MODELS.update({vars(kind)[name]: on_receiver for kind in kinds for name in names if name in vars(kind)})
        return model

    return register
