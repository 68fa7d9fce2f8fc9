"""Where and how a tensor is stored, for code that asks. It is on the CPU, a GPU or the meta device."""

from __future__ import annotations

import enum
import threading
from dataclasses import dataclass

from pliant.core import devices
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.ops.placing import device_type, moved
from pliant.ops.types import DeviceLike

__all__ = ["channels_last", "contiguous_format", "device", "preserve_format", "strided"]


class _Outer(threading.local):
    """The default devices around this thread's open `with` blocks."""

    devices: tuple[str, ...] = ()


_outer = _Outer()


@dataclass(frozen=True, init=False)
class Device:
    """The name of a device, such as "cpu". Any can be named, but only "cpu", "cuda" and "meta" can be used.

    In a `with` block it is the device of new tensors.
    """

    type: str
    index: int | None

    def __init__(self, type: object, index: int | None = None) -> None:
        name, _, number = (f"cuda:{type}" if isinstance(type, int) else str(type)).partition(":")
        if not name.isalpha() or (number and (index is not None or not number.isdecimal())):
            raise RuntimeError(f"device: {type!r} is not the name of a device; pass 'cpu'")
        object.__setattr__(self, "type", name)
        object.__setattr__(self, "index", int(number) if number else index)

    def __enter__(self) -> Device:
        chosen = device_type("device", self)
        _outer.devices += (state.default_device,)
        state.default_device = chosen
        return self

    def __exit__(self, *exception: object) -> None:
        state.default_device, _outer.devices = _outer.devices[-1], _outer.devices[:-1]

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}{'' if self.index is None else f', index={self.index}'})"


class Arrangement(enum.Enum):
    """The values of `layout=` and `memory_format=`. The formats are hints, which Pliant ignores."""

    strided = enum.auto()
    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()

    def __repr__(self) -> str:
        return f"pliant.{self.name}"

    __str__ = __repr__


device = Device
strided, contiguous_format, preserve_format, channels_last = Arrangement
CPU, GPU, META = Device("cpu"), Device("cuda", 0), Device("meta")
DEVICES = {each.type: each for each in (CPU, GPU, META)}

layout = property(lambda self: strided, doc="How the elements are stored.")
is_cpu = property(lambda self: devices.device_of(self) == "cpu", doc="Whether the elements are in the CPU's memory.")
is_meta = property(devices.is_meta, doc="Whether this tensor has only a shape and a dtype.")
is_sparse = property(lambda self: False, doc="Whether this is a sparse tensor in the COO layout.")
is_nested = property(lambda self: False, doc="Whether a dimension is jagged.")
is_cuda = property(devices.is_on_gpu, doc="Whether the elements are in a GPU's memory.")


def cpu(self: Tensor) -> Tensor:
    """This tensor if it is on the CPU, and else a copy there."""
    return moved("cpu", self, CPU)


def cuda(self: Tensor, device: DeviceLike = None, non_blocking: bool = False) -> Tensor:
    """This tensor if it is on the GPU, and else a copy there."""
    if device is not None and Device(device).type != "cuda":
        raise RuntimeError(f"cuda: {device!r} is not a GPU; use to() for other devices")
    return moved("cuda", self, "cuda" if device is None else device)


def pin_memory(self: Tensor, device: DeviceLike = None) -> Tensor:
    """This tensor. Pinning is a speed hint for copies to a GPU."""
    return self


def get_device(self: Tensor) -> int:
    """The number of the GPU that holds the elements, which is -1 for the CPU."""
    return 0 if self.is_cuda else -1
