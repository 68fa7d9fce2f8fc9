"""The two devices: the CPU, and "meta", whose tensors have a shape and a dtype but no elements."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.core.types import Blank


def is_meta(tensor: Tensor) -> bool:
    """Whether `tensor` is on the meta device."""
    return type(getattr(tensor._unwrap(), "_data", None)) is Blank
