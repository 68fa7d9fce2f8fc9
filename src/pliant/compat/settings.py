"""Process-wide settings of PyTorch that programs change at the start. Most ask for what Pliant does anyway."""

from __future__ import annotations

from typing import Any

from pliant.core.dtypes import set_default_dtype
from pliant.ops.arguments import expect_cpu
from pliant.ops.creation import zeros
from pliant.ops.placement import CPU, Device


def set_float32_matmul_precision(precision: str) -> None:
    """Allow less precise matrix products. Pliant's keep full precision whatever is allowed."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: expected 'highest', 'high' or 'medium', not {precision!r}")


def get_float32_matmul_precision() -> str:
    """The precision in use, which is always "highest"."""
    return "highest"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Demand repeatable results, which Pliant always gives."""


def set_default_device(device: Any) -> None:
    """Choose the device of new tensors. It must be the CPU."""
    expect_cpu("set_default_device", device)


def get_default_device() -> Device:
    """The CPU."""
    return CPU


def set_default_tensor_type(t: Any) -> None:
    """`set_default_dtype`, given a type such as `DoubleTensor` or its name."""
    set_default_dtype(zeros(()).type(t).dtype)
