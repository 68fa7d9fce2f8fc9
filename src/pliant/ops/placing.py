"""Which device the result of a factory is on, and moves between devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pliant.core.devices import current_gpu, device_of
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor, escaped
from pliant.ops.types import DeviceLike
from pliant.primitives.elementwise import copy
from pliant.primitives.transfer import placed


def device_type(op: str, device: DeviceLike) -> str:
    """The kind of a device that can be used: "cpu", "cuda" or "meta". Any other raises. A number names a GPU."""
    name, _, number = (f"cuda:{device}" if type(device) is int else str(device or "cpu")).partition(":")
    if name not in ("cpu", "cuda", "meta"):
        raise RuntimeError(
            f"{op}: cannot use device {device!r}, since Pliant runs on the CPU only, or on an NVIDIA GPU; pass 'cpu'"
        )
    if name == "cuda":
        try:
            current_gpu()
        except RuntimeError as error:
            raise RuntimeError(f"{op}: cannot use device {device!r}: {error}") from None
        if number not in ("", "0"):
            raise RuntimeError(f"{op}: Pliant uses one GPU, so there is no {device!r}; set CUDA_VISIBLE_DEVICES")
    return name


def moved(op: str, tensor: Tensor, device: DeviceLike) -> Tensor:
    """`tensor` on `device`, or for `None` where it is."""
    if device is None or (device == "cuda" and device_of(tensor) == "cuda"):
        return tensor
    source, target = device_of(tensor), device_type(op, device)
    if source == target:
        return tensor
    if source == "meta":
        escaped(tensor, NotImplementedError)
    if target != "meta":
        return placed(tensor, target == "cuda")
    with setting(device="meta"):
        return copy(tensor)


def placing(function: Callable[..., object], takes_device: bool) -> Callable[..., object]:
    """For an op that makes or draws elements. It runs as ever, but its primitives run on the device.

    The device is the one that is named, else that of a first argument which is a tensor, else the default.
    """
    name = function.__name__

    @functools.wraps(function)
    def op(*args: object, **kwargs: Any) -> object:
        device = kwargs.get("device") if takes_device else None
        like = args[0] if args and isinstance(args[0], Tensor) else None
        if device is None:
            device = state.default_device if like is None else device_of(like)
            if device == "cpu":
                return function(*args, **kwargs)
        if takes_device:
            kwargs.pop("device", None)
        device = "meta" if state.device == "meta" else device_type(name, device)
        # A result that is moved afterwards must still be a leaf.
        is_moved = device == "cuda" or (like is not None and device_of(like) == "cuda")
        requires_grad = is_moved and kwargs.get("requires_grad") and kwargs.pop("requires_grad")
        with setting(device=None if device == "cpu" else device):
            result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or (result is like and not takes_device):
            return result
        return moved(name, result, device).requires_grad_() if requires_grad else moved(name, result, device)

    return op
