"""PyTorch's switches for GPUs."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

matmul = SimpleNamespace(allow_tf32=False, fp32_precision="none")


def allows_tf32() -> bool:
    """Whether float32 products may round their operands to 11 bits, by either of PyTorch's switches."""
    return bool(matmul.allow_tf32 if matmul.fp32_precision == "none" else matmul.fp32_precision == "tf32")


def is_built() -> bool:
    """False, since programs choose their device by this too. Ask `cuda.is_available()`."""
    return False


def enable_flash_sdp(enabled: bool) -> None:
    """A speed hint about the attention kernel of a GPU."""


enable_math_sdp = enable_mem_efficient_sdp = enable_flash_sdp


@contextlib.contextmanager
def sdp_kernel(*switches: object, **named_switches: object) -> Iterator[None]:
    """Speed hints for a GPU, for the duration of a block."""
    yield
