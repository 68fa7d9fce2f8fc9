"""`pliant.cuda`: questions about the GPU. Without one, whatever would need it raises."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from pliant.backends.cuda.driver import OutOfMemoryError
from pliant.compat import cuda_amp as amp
from pliant.core import arrays
from pliant.core.devices import current_gpu, has_gpu
from pliant.core.tensor import Tensor
from pliant.ops.making.generators import default_generator
from pliant.ops.placing import device_type
from pliant.ops.types import DeviceLike

if TYPE_CHECKING:
    from pliant.backends.cuda.context import Context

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


def is_available() -> bool:
    """Whether "cuda" can be used: inside `testing.simulated_gpu()`, or with `PLIANT_CUDA=1` and a fitting GPU."""
    return has_gpu()


def is_initialized() -> bool:
    """Whether the GPU has been asked for, and can be used."""
    return arrays.gpu_in_use and is_available()


def device_count() -> int:
    """One if a GPU is available. Pliant uses no more."""
    return int(is_available())


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether a GPU is available, since every one that Pliant runs on has bfloat16."""
    return is_available()


def _context(op: str, device: DeviceLike = None) -> Context:
    if device_type(f"cuda.{op}", "cuda" if device is None else device) != "cuda":
        raise ValueError(f"cuda.{op}: expected a GPU, not {device!r}; pass 'cuda'")
    return current_gpu().context  # type: ignore[attr-defined]


def current_device() -> int:
    """Zero, the number of the one GPU."""
    _context("current_device")
    return 0


def set_device(device: DeviceLike) -> None:
    """Check that `device` is the one GPU."""
    _context("set_device", device)


def device(device: DeviceLike) -> contextlib.AbstractContextManager[None]:
    """`set_device` for a block."""
    _context("device", device)
    return contextlib.nullcontext()


class _Properties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int


def get_device_properties(device: DeviceLike = None) -> _Properties:
    """The GPU's `name`, `major` and `minor` capability, `total_memory` and `multi_processor_count`."""
    own = _context("get_device_properties", device).driver.properties
    return _Properties(own.name, *own.capability, own.total_bytes, own.multiprocessors)


def get_device_name(device: DeviceLike = None) -> str:
    """The GPU's name."""
    return _context("get_device_name", device).driver.properties.name


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    """The GPU's compute capability."""
    return _context("get_device_capability", device).driver.properties.capability


def synchronize(device: DeviceLike = None) -> None:
    """Wait until the GPU has finished all work."""
    if is_initialized():
        _context("synchronize", device).driver.synchronize()


def empty_cache() -> None:
    """Give the driver the memory that no tensor uses."""
    if is_initialized():
        _context("empty_cache").pool.empty()


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes that tensors hold on the GPU."""
    return _context("memory_allocated", device).pool.allocated if is_initialized() else 0


def max_memory_allocated(device: DeviceLike = None) -> int:
    """The peak of `memory_allocated`."""
    return _context("max_memory_allocated", device).pool.most_allocated if is_initialized() else 0


def memory_reserved(device: DeviceLike = None) -> int:
    """The bytes that Pliant has taken from the driver."""
    return _context("memory_reserved", device).pool.reserved if is_initialized() else 0


def max_memory_reserved(device: DeviceLike = None) -> int:
    """The peak of `memory_reserved`."""
    return _context("max_memory_reserved", device).pool.most_reserved if is_initialized() else 0


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Let both peaks start again from now."""
    if is_initialized():
        pool = _context("reset_peak_memory_stats", device).pool
        pool.most_allocated, pool.most_reserved = pool.allocated, pool.reserved


def manual_seed(seed: int) -> None:
    """If a GPU is available, seed the default generator, which serves every device."""
    if is_available():
        default_generator.manual_seed(seed)


def get_rng_state_all() -> list[Tensor]:
    """The states of the GPUs' own generators, of which there are none."""
    return []


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    """Ignore the states of the GPUs' generators, as a checkpoint may hold them."""


def _missing(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        """Raises, since Pliant does not have it."""
        _context(name)
        raise NotImplementedError(f"cuda.{name}: Pliant does not have this; {remedy}")

    return refuse


manual_seed_all = manual_seed
FloatTensor, LongTensor = (_missing(name, "use tensor(data, device='cuda')") for name in ("FloatTensor", "LongTensor"))
Event, Stream = (_missing(name, "all work runs on one stream, so use synchronize()") for name in ("Event", "Stream"))
