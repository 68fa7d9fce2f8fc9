"""Questions about accelerators of any make. Pliant uses none."""

from __future__ import annotations

from pliant.ops.types import DeviceLike

__all__ = ["current_accelerator", "device_count", "empty_cache", "is_available", "manual_seed", "synchronize"]


def is_available() -> bool:
    """False: Pliant runs on the CPU only."""
    return False


def is_built() -> bool:
    """False: Pliant has no code for accelerators."""
    return False


def device_count() -> int:
    """Zero."""
    return 0


def current_accelerator(check_available: bool = False) -> None:
    """`None`, which says that there is none."""


def synchronize(device: DeviceLike = None) -> None:
    """Return at once, since no accelerator has work to finish."""


def empty_cache() -> None:
    """Return at once, since no accelerator holds memory."""


def manual_seed(seed: int) -> None:
    """Seed every accelerator, of which there are none. `pliant.manual_seed` seeds the CPU."""
