"""What the built-in modules share: settings that are kept as attributes, printed, and passed to a function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pliant
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn import init
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter
from pliant.ops.types import DeviceLike
from pliant.primitives.sized import is_jagged


class Layer(Module):
    """A module that keeps each keyword it is built with as an attribute, and prints them."""

    _setting_names: tuple[str, ...] = ()

    def __init__(self, **settings: object) -> None:
        super().__init__()
        self._setting_names = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names}

    def extra_repr(self) -> str:
        printable = (name for name in self._setting_names if name in vars(self))
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in printable)


class FunctionLayer(Layer):
    """A layer that calls one function with its inputs, and with its settings as keywords.

    A subclass names the function in its header: `class ReLU(FunctionLayer, function=F.relu)`. One that expands its
    settings to each spatial dimension also says how many there are, with `rank=`.
    """

    _function: ClassVar[Callable[..., Any]]
    _rank: ClassVar[int]

    def __init_subclass__(
        cls, function: Callable[..., Any] | None = None, rank: int | None = None, **kwargs: object
    ) -> None:
        super().__init_subclass__(**kwargs)
        if function is not None:
            cls._function = staticmethod(function)
        if rank is not None:
            cls._rank = rank

    def _call_function(self, *inputs: object, **keywords: object) -> Any:
        return type(self)._function(*inputs, **keywords, **self._settings())


class UnaryLayer(FunctionLayer):
    """A `FunctionLayer` of one input."""

    def forward(self, input: Tensor) -> Any:
        # This repeats `_call_function`, to save the commonest layers a call.
        return type(self)._function(input, **self._settings())


def new_parameter(
    shape: Sequence[int], device: DeviceLike, dtype: DType | None, wanted: bool = True
) -> Parameter | None:
    """A parameter of zeros, or `None` if it is not `wanted`."""
    return Parameter(pliant.zeros(tuple(shape), device=device, dtype=dtype)) if wanted else None


def reset_uniformly(fan_in: int, *parameters: Parameter | None) -> None:
    """The default for weights and biases: uniform within `1 / sqrt(fan_in)` of zero."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    for parameter in parameters:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)


def check_batch_first(layer: Module, sequences: Tensor, batch_first: bool) -> None:
    """Refuse a jagged batch that `layer` would read as steps in time."""
    if not batch_first and sequences.ndim == 3 and is_jagged(sequences.shape[1]):
        raise RuntimeError(
            f"{type(layer).__name__}: the jagged input of shape {tuple(sequences.shape)} has its batch first; build "
            "the layer with batch_first=True"
        )
