"""`pliant.cpu`: the questions that programs ask of every device, and the older spelling of `autocast` for this one."""

from __future__ import annotations

import functools
from types import SimpleNamespace

from pliant.compat.accelerator import synchronize
from pliant.compat.amp import GradScaler, autocast
from pliant.core.dtypes import DType

__all__ = ["amp", "current_device", "device_count", "is_available", "synchronize"]


def _autocast(enabled: bool = True, dtype: DType | None = None, cache_enabled: bool = True) -> autocast:
    return autocast("cpu", dtype, enabled)


amp = SimpleNamespace(autocast=_autocast, GradScaler=functools.partial(GradScaler, "cpu"))


def is_available() -> bool:
    """True."""
    return True


def device_count() -> int:
    """One, however many cores there are."""
    return 1


def current_device() -> str:
    """The name of the CPU."""
    return "cpu"
