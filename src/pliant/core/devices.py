"""The two devices: the CPU, and "meta", whose tensors have a shape and a dtype but no elements."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from pliant.core.tensor import Tensor
from pliant.core.types import Blank

if TYPE_CHECKING:
    from pliant.ops.placement import Device

# What `device=` takes.
DeviceLike: TypeAlias = "Device | str | int | None"


def is_meta(tensor: Tensor) -> bool:
    """Whether `tensor` is on the meta device."""
    return type(getattr(tensor._unwrap(), "_data", None)) is Blank
