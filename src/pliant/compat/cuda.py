"""`pliant.cuda`: it says that there is no GPU, and raises for whatever would need one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NoReturn

from pliant.compat import cuda_amp as amp
from pliant.compat.accelerator import device_count, empty_cache, is_available, manual_seed, synchronize
from pliant.core.tensor import Tensor
from pliant.ops.types import DeviceLike

__all__ = [
    "Event",
    "FloatTensor",
    "LongTensor",
    "OutOfMemoryError",
    "Stream",
    "amp",
    "current_device",
    "device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state_all",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device",
    "set_rng_state_all",
    "synchronize",
]

# The import system looks for `pliant.cuda.amp` only in something that has a path.
__path__: list[str] = []


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """False, since there is no GPU."""
    return False


def memory_allocated(device: DeviceLike = None) -> int:
    """Zero bytes."""
    return 0


def get_rng_state_all() -> list[Tensor]:
    """The states of the GPUs' generators, of which there are none."""
    return []


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    """Ignore the states of the GPUs' generators, as a checkpoint may hold them."""


class OutOfMemoryError(RuntimeError):
    """What PyTorch raises for a full GPU. Pliant never does."""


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
Event, Stream, device = _needing_gpu("Event"), _needing_gpu("Stream"), _needing_gpu("device")
memory_reserved = max_memory_reserved = memory_allocated
is_initialized, reset_peak_memory_stats = is_available, synchronize
