"""Which device the result of a factory is on, and moves between the CPU and the meta device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pliant.core.devices import is_meta
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor, escaped
from pliant.ops.arguments import expect_cpu
from pliant.ops.types import DeviceLike
from pliant.primitives.elementwise import copy


def device_type(op: str, device: DeviceLike) -> str:
    """The name of the CPU or of the meta device. Any other raises."""
    if str(device).partition(":")[0] == "meta":
        return "meta"
    expect_cpu(op, device)
    return "cpu"


def moved(op: str, tensor: Tensor, device: DeviceLike) -> Tensor:
    """`tensor` on `device`, or for `None` where it is."""
    if device is None or (device_type(op, device) == "meta") == is_meta(tensor):
        return tensor
    if is_meta(tensor):
        escaped(tensor, NotImplementedError)
    with setting(infers_only=True):
        return copy(tensor)


def placing(function: Callable[..., object], takes_device: bool) -> Callable[..., object]:
    """For an op that makes or draws elements. On the meta device it runs as ever, but its primitives only infer.

    The device is the one that is named, else that of a first argument which is a tensor, else the default.
    """

    @functools.wraps(function)
    def op(*args: object, **kwargs: Any) -> object:
        device = kwargs.get("device") if takes_device else None
        if device is None:
            like = args[0] if args else None
            device = ("meta" if is_meta(like) else None) if isinstance(like, Tensor) else state.default_device
        if device is None or (device == "cpu" and not (args and isinstance(args[0], Tensor))):
            return function(*args, **kwargs)
        if takes_device:
            kwargs.pop("device", None)
        with setting(infers_only=state.infers_only or device_type(function.__name__, device) == "meta"):
            result = function(*args, **kwargs)
        return moved(function.__name__, result, device) if isinstance(result, Tensor) else result

    return op
