"""Kernel IR to PTX, launched through NVIDIA's driver. The public names are PyTorch's switches for GPUs."""

from pliant.backends.cuda.switches import (
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    is_built,
    matmul,
    sdp_kernel,
)

__all__ = ["enable_flash_sdp", "enable_math_sdp", "enable_mem_efficient_sdp", "is_built", "matmul", "sdp_kernel"]
