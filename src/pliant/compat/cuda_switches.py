"""`pliant.backends.cuda`: switches for GPUs. They can be set and read, and have no effect."""

from types import SimpleNamespace

from pliant.compat.accelerator import is_built

__all__ = ["enable_flash_sdp", "enable_math_sdp", "enable_mem_efficient_sdp", "is_built", "matmul"]

matmul = SimpleNamespace(allow_tf32=False, fp32_precision="none")


def enable_flash_sdp(enabled: bool) -> None:
    """A speed hint about the attention kernel of a GPU."""


enable_math_sdp = enable_mem_efficient_sdp = enable_flash_sdp
