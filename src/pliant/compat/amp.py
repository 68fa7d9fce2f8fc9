"""Automatic mixed precision: `autocast`, and `GradScaler` for the small gradients of float16."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self, TypeVar

from pliant._aliases import aliased_submodule
from pliant.compat.grad_scaler import GradScaler, exists, is_usable
from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.location import warn
from pliant.core.state import state
from pliant.ops.autocast import cast_eligible

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]

Result = TypeVar("Result")

# The import system looks for `amp.autocast_mode` only in something that has a path.
__path__: list[str] = []


def __getattr__(name: str) -> ModuleType:
    return aliased_submodule("pliant.amp", name)


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` has an effect on that device."""
    return exists(device_type)


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether autocast is on for that device. As in PyTorch, the default is not the CPU."""
    return state.autocast is not None and exists(device_type)


def is_autocast_cpu_enabled() -> bool:
    """`is_autocast_enabled("cpu")`."""
    return state.autocast is not None


def get_autocast_dtype(device_type: str) -> DType:
    """The dtype in which products run under autocast on that device."""
    usual = dtypes.bfloat16 if device_type == "cpu" else dtypes.float16
    return state.autocast if state.autocast is not None and exists(device_type) else usual


class autocast(contextlib.ContextDecorator):
    """A context or decorator in which products and convolutions run in bfloat16 or float16, and losses in float32.

    Parameters and their gradients keep their dtype. It holds for the tensors of every device. For a device that is
    not available it warns, and changes nothing.
    """

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"autocast: device_type must be a string such as 'cpu', not {device_type!r}")
        self.device, self.fast_dtype = device_type, dtype or get_autocast_dtype(device_type)
        self._enabled = is_usable("autocast", device_type, enabled)
        if self._enabled and self.fast_dtype not in (dtypes.bfloat16, dtypes.float16):
            warn(f"autocast is disabled, because its dtype must be bfloat16 or float16, not {dtype}")
            self._enabled = False
        self._outer: tuple[DType | None, ...] = ()

    def _recreate_cm(self) -> Self:
        # A decorated function may run on several threads at once.
        return copy.copy(self)

    def __enter__(self) -> Self:
        self._outer += (state.autocast,)
        if exists(self.device):
            state.autocast = self.fast_dtype if self._enabled else None
        return self

    def __exit__(self, *exception: object) -> None:
        state.autocast, self._outer = self._outer[-1], self._outer[:-1]


def custom_fwd(
    fwd: Callable[..., Result] | None = None, *, device_type: str, cast_inputs: DType | None = None
) -> Callable[..., Any]:
    """A decorator for the `forward` of an `autograd.Function`, which `custom_bwd` needs.

    With `cast_inputs`, a call under autocast converts the floating-point inputs to that, and runs without autocast.
    """
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(context: Any, *args: object, **kwargs: object) -> Result:
        context._autocast_dtype = state.autocast
        if cast_inputs is not None and is_autocast_enabled(device_type):
            context._autocast_dtype = None
            args, kwargs = cast_eligible((args, kwargs), cast_inputs)
        with autocast("cpu", context._autocast_dtype, context._autocast_dtype is not None):
            return fwd(context, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Result] | None = None, *, device_type: str) -> Callable[..., Any]:
    """A decorator that runs the `backward` of an `autograd.Function` under the autocast of its `forward`."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(context: Any, *grads: object) -> Result:
        with autocast("cpu", context._autocast_dtype, context._autocast_dtype is not None):
            return bwd(context, *grads)

    return backward


def get_autocast_cpu_dtype() -> DType:
    """`get_autocast_dtype("cpu")`."""
    return get_autocast_dtype("cpu")


def get_autocast_gpu_dtype() -> DType:
    """`get_autocast_dtype("cuda")`."""
    return get_autocast_dtype("cuda")
