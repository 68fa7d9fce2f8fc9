"""PyTorch's dtypes, devices, layouts and classes, and Pliant's that stand for them in a trace."""

from __future__ import annotations

import torch

import pliant
from pliant.core.tensor import Size
from pliant.interop.pytorch.sharing import CLASSES, DTYPES
from pliant.ops.placement import Device

_NAMES = """
    Size dtype device finfo iinfo strided contiguous_format preserve_format channels_last
    BoolTensor ByteTensor CharTensor ShortTensor IntTensor LongTensor HalfTensor BFloat16Tensor FloatTensor DoubleTensor
"""
_PAIRS = [*DTYPES.items(), *CLASSES.items(), *((getattr(torch, x), getattr(pliant, x)) for x in _NAMES.split())]
# By identity, since the values that are looked up may have an equality of their own.
_COUNTERPARTS = {id(theirs): ours for theirs, ours in _PAIRS}
_ORIGINALS = {id(ours): theirs for theirs, ours in _PAIRS}


def counterpart(value: object) -> object:
    """Pliant's constant for one of PyTorch's. Any other value is its own."""
    if type(value) is torch.device:
        return Device(str(value))
    if type(value) is frozenset and any(counterpart(member) is not member for member in value):
        return frozenset(map(counterpart, value))
    return _COUNTERPARTS.get(id(value), value)


def original(value: object) -> object:
    """The inverse of `counterpart`."""
    if type(value) is Size and all(type(size) is int for size in value):
        return torch.Size(value)
    return torch.device(str(value)) if type(value) is Device else _ORIGINALS.get(id(value), value)
