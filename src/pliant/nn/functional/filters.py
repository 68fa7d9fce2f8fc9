"""The weights with which interpolation mixes the samples around a position. Each such sample is a *tap*."""

from __future__ import annotations

import math

from pliant.core.tensor import Tensor
from pliant.ops.making.creation import arange
from pliant.ops.pointwise.logic import where
from pliant.primitives.elementwise import zero_where


def triangle(distance: Tensor) -> Tensor:
    """The filter of linear interpolation, which reaches 1 sample to each side."""
    return (1 - distance).relu()


def _cubic(distance: Tensor, is_inner: Tensor, slope: float) -> Tensor:
    inner = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return where(is_inner, inner, slope * (((distance - 5) * distance + 8) * distance - 4))


def catmull_rom(distance: Tensor) -> Tensor:
    """The cubic filter that antialiasing uses, which reaches 2 samples to each side."""
    return zero_where(distance >= 2, _cubic(distance, distance < 1, -0.5))


def lanczos(distance: Tensor) -> Tensor:
    """The windowed sinc that reaches 3 samples to each side."""
    angle = math.pi * distance
    return where(distance == 0, 1, zero_where(distance >= 3, 3 * angle.sin() * (angle / 3).sin() / (angle * angle)))


def neighbours(positions: Tensor, is_cubic: bool) -> tuple[Tensor, Tensor]:
    """The 2 or 4 whole positions around each of `positions`, and their weights, along a new first dimension.

    The weights are polynomials in the fraction, so that at a whole position they have the derivative from the right.
    """
    below = positions.detach().floor()
    offsets = arange(-1, 3, dtype=below.dtype) if is_cubic else arange(2, dtype=below.dtype)
    offsets = offsets.reshape(-1, *(1,) * positions.ndim)
    fraction = positions - below
    distance = where(offsets > 0, offsets - fraction, fraction - offsets)
    return below + offsets, _cubic(distance, (offsets == 0) | (offsets == 1), -0.75) if is_cubic else 1 - distance
