"""`pliant.cpu`: the questions that programs ask of every device."""

from __future__ import annotations

from pliant.compat import cpu_amp as amp
from pliant.compat.accelerator import synchronize

__all__ = ["amp", "current_device", "device_count", "is_available", "synchronize"]

# The import system looks for `pliant.cpu.amp` only in something that has a path.
__path__: list[str] = []


def is_available() -> bool:
    """True."""
    return True


def device_count() -> int:
    """One, however many cores there are."""
    return 1


def current_device() -> str:
    """The name of the CPU."""
    return "cpu"
