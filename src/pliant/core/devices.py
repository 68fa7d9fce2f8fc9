"""The two devices: the CPU, and "meta", whose tensors have a shape and a dtype but no elements."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from pliant.core.dtypes import DType

if TYPE_CHECKING:
    from pliant.core.tensor import Tensor
    from pliant.ops.placement import Device

# What `device=` takes.
DeviceLike: TypeAlias = "Device | str | int | None"


class Blank:
    """The data of a meta tensor. A primitive that is given one infers its results, which are blank too."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype


def is_meta(tensor: Tensor) -> bool:
    """Whether `tensor` is on the meta device."""
    return type(getattr(tensor._unwrap(), "_data", None)) is Blank
