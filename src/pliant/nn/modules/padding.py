"""Padding layers. `padding` is one amount for all sides, or (before, after) for each dimension from the last."""

from __future__ import annotations

from collections.abc import Callable

from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn.functional.spatial import Ints, per_dimension
from pliant.nn.modules.layer import UnaryLayer


def _padder(mode: str) -> Callable[..., Tensor]:
    return lambda input, padding, value=None: F.pad(input, padding, mode, value)


class _Pad(UnaryLayer):
    def __init__(self, padding: Ints) -> None:
        super().__init__(padding=per_dimension(padding, 2 * self._rank))


class _ConstantPad(UnaryLayer, function=_padder("constant")):
    def __init__(self, padding: Ints, value: float) -> None:
        super().__init__(padding=per_dimension(padding, 2 * self._rank), value=value)


class _ZeroPad(_ConstantPad):
    def __init__(self, padding: Ints) -> None:
        super().__init__(padding, 0.0)


class ConstantPad1d(_ConstantPad, rank=1):
    """Pads sequences with `value`."""


class ConstantPad2d(_ConstantPad, rank=2):
    """Pads images with `value`."""


class ConstantPad3d(_ConstantPad, rank=3):
    """Pads volumes with `value`."""


class ZeroPad1d(_ZeroPad, ConstantPad1d):
    """Pads sequences with zeros."""


class ZeroPad2d(_ZeroPad, ConstantPad2d):
    """Pads images with zeros."""


class ZeroPad3d(_ZeroPad, ConstantPad3d):
    """Pads volumes with zeros."""


class ReflectionPad1d(_Pad, function=_padder("reflect"), rank=1):
    """Pads sequences with their mirror image."""


class ReflectionPad2d(_Pad, function=_padder("reflect"), rank=2):
    """Pads images with their mirror image."""


class ReflectionPad3d(_Pad, function=_padder("reflect"), rank=3):
    """Pads volumes with their mirror image."""


class ReplicationPad1d(_Pad, function=_padder("replicate"), rank=1):
    """Pads sequences by repeating their edges."""


class ReplicationPad2d(_Pad, function=_padder("replicate"), rank=2):
    """Pads images by repeating their edges."""


class ReplicationPad3d(_Pad, function=_padder("replicate"), rank=3):
    """Pads volumes by repeating their edges."""


class CircularPad1d(_Pad, function=_padder("circular"), rank=1):
    """Pads sequences by wrapping around."""


class CircularPad2d(_Pad, function=_padder("circular"), rank=2):
    """Pads images by wrapping around."""


class CircularPad3d(_Pad, function=_padder("circular"), rank=3):
    """Pads volumes by wrapping around."""
