"""`pliant.backends.cuda`: switches for GPUs. They can be set and read, and have no effect."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

from pliant.compat.accelerator import is_built

__all__ = ["enable_flash_sdp", "enable_math_sdp", "enable_mem_efficient_sdp", "is_built", "matmul", "sdp_kernel"]

matmul = SimpleNamespace(allow_tf32=False, fp32_precision="none")


def enable_flash_sdp(enabled: bool) -> None:
    """A speed hint about the attention kernel of a GPU."""


enable_math_sdp = enable_mem_efficient_sdp = enable_flash_sdp


@contextlib.contextmanager
def sdp_kernel(*switches: object, **named_switches: object) -> Iterator[None]:
    """Speed hints for a GPU, for the duration of a block."""
    yield
