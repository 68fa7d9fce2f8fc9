"""Process-wide settings of PyTorch that programs change at the start. Most ask for what Pliant does anyway."""

from __future__ import annotations

from pliant.backends.cuda import switches
from pliant.core.dtypes import set_default_dtype
from pliant.core.state import state
from pliant.ops.making.creation import zeros
from pliant.ops.placement import DEVICES, Device
from pliant.ops.placing import device_type
from pliant.ops.types import DeviceLike


def set_float32_matmul_precision(precision: str) -> None:
    """Let a GPU use TF32 for float32 products, unless `precision` is "highest". The CPU keeps full precision."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: expected 'highest', 'high' or 'medium', not {precision!r}")
    switches.matmul.allow_tf32, switches.matmul.fp32_precision = precision != "highest", "none"


def get_float32_matmul_precision() -> str:
    """The precision in use: "high" if a GPU may use TF32, or else "highest"."""
    return "high" if switches.allows_tf32() else "highest"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Demand repeatable results, which Pliant always gives."""


def set_default_device(device: DeviceLike) -> None:
    """Choose the device of this thread's new tensors: "cpu", "cuda" or "meta"."""
    state.default_device = device_type("set_default_device", device)


def get_default_device() -> Device:
    """The device of this thread's new tensors."""
    return DEVICES[state.default_device]


def set_default_tensor_type(t: type | str) -> None:
    """`set_default_dtype`, given a type such as `DoubleTensor` or its name."""
    set_default_dtype(zeros(()).type(t).dtype)


def are_deterministic_algorithms_enabled() -> bool:
    """True."""
    return True


def set_num_interop_threads(count: int) -> None:
    """A speed hint about running several ops at once. Pliant runs one at a time."""


def get_num_interop_threads() -> int:
    """One."""
    return 1


def set_flush_denormal(mode: bool) -> bool:
    """False, which says that tiny numbers cannot be flushed to zero."""
    return False
