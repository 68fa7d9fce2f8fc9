"""Padding layers. `padding` is one amount for all sides, or (before, after) for each dimension from the last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn.modules.layer import Layer, per_dimension


class _Pad(Layer):
    _rank: ClassVar[int]
    _mode: ClassVar[str]
    value: float | None = None

    def __init_subclass__(cls, **header: Any) -> None:
        super().__init_subclass__()
        for name, setting in header.items():
            setattr(cls, f"_{name}", setting)

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__(padding=per_dimension(padding, 2 * self._rank))

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)


class _ConstantPad(_Pad, mode="constant"):
    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, value={self.value}"


class ConstantPad1d(_ConstantPad, rank=1):
    """Pads sequences with `value`."""


class ConstantPad2d(_ConstantPad, rank=2):
    """Pads images with `value`."""


class ConstantPad3d(_ConstantPad, rank=3):
    """Pads volumes with `value`."""


class ZeroPad1d(_Pad, mode="constant", rank=1):
    """Pads sequences with zeros."""


class ZeroPad2d(_Pad, mode="constant", rank=2):
    """Pads images with zeros."""


class ZeroPad3d(_Pad, mode="constant", rank=3):
    """Pads volumes with zeros."""


class ReflectionPad1d(_Pad, mode="reflect", rank=1):
    """Pads sequences with their mirror image."""


class ReflectionPad2d(_Pad, mode="reflect", rank=2):
    """Pads images with their mirror image."""


class ReflectionPad3d(_Pad, mode="reflect", rank=3):
    """Pads volumes with their mirror image."""


class ReplicationPad1d(_Pad, mode="replicate", rank=1):
    """Pads sequences by repeating their edges."""


class ReplicationPad2d(_Pad, mode="replicate", rank=2):
    """Pads images by repeating their edges."""


class ReplicationPad3d(_Pad, mode="replicate", rank=3):
    """Pads volumes by repeating their edges."""


class CircularPad1d(_Pad, mode="circular", rank=1):
    """Pads sequences by wrapping around."""


class CircularPad2d(_Pad, mode="circular", rank=2):
    """Pads images by wrapping around."""


class CircularPad3d(_Pad, mode="circular", rank=3):
    """Pads volumes by wrapping around."""
