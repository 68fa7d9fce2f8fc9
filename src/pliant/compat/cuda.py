"""`pliant.cuda`: it says that there is no GPU, and raises for whatever would need one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from pliant.compat import cuda_amp as amp
from pliant.compat.accelerator import device_count, empty_cache, is_available, synchronize
from pliant.core.devices import DeviceLike

__all__ = [
    "FloatTensor",
    "LongTensor",
    "amp",
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "memory_allocated",
    "set_device",
    "synchronize",
]

# The import system looks for `pliant.cuda.amp` only in something that has a path.
__path__: list[str] = []


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """False, since there is no GPU."""
    return False


def manual_seed(seed: int) -> None:
    """Seed every GPU, of which there are none. `pliant.manual_seed` seeds the CPU."""


def memory_allocated(device: DeviceLike = None) -> int:
    """Zero bytes."""
    return 0


def _needing_gpu(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        """Raises, since there is no GPU."""
        raise RuntimeError(f"cuda.{name}: Pliant runs on the CPU only; test cuda.is_available() first")

    return refuse


manual_seed_all, max_memory_allocated = manual_seed, memory_allocated
current_device, set_device = _needing_gpu("current_device"), _needing_gpu("set_device")
get_device_name, get_device_properties = _needing_gpu("get_device_name"), _needing_gpu("get_device_properties")
get_device_capability = _needing_gpu("get_device_capability")
FloatTensor, LongTensor = _needing_gpu("FloatTensor"), _needing_gpu("LongTensor")
