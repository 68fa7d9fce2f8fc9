"""`flex_attention`, and PyTorch's choice among attention kernels, which is a speed hint that Pliant does not need."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from pliant.nn.attention import flex_attention as flex_attention

__all__ = ["SDPBackend", "flex_attention", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    """The kernels that PyTorch has for `scaled_dot_product_attention`."""

    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


@contextlib.contextmanager
def sdpa_kernel(backends: SDPBackend | list[SDPBackend], set_priority: bool = False) -> Iterator[None]:
    """A block in which PyTorch would use only `backends`. Attention gives the same results inside and outside it."""
    if not isinstance(backends, SDPBackend | list):
        raise AssertionError(f"sdpa_kernel: expected an SDPBackend or a list of them, not {backends!r}")
    yield
