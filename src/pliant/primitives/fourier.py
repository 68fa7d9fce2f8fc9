"""Discrete Fourier transforms. They run on SciPy, also from compiled code, so every length is fast.

Each transforms distinct `axes`, none of them empty, and divides by the number of points raised to `power`, which is
0, 0.5 or 1. A transform's adjoint is the opposite one with the same power.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from pliant.core.contract import COMPLEX_KIND, COUNTS, FLAG, FLOATING_KIND, SIZE, Conditions, OneOf, Signature, are_axes
from pliant.core.primitive import Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.core.types import Axes
from pliant.primitives.creation import full, iota
from pliant.primitives.segments import OverSegments
from pliant.primitives.views import replaced, reshape, update_slice
from pliant.sizes.arithmetic import floor_divide
from pliant.sizes.expression import Extent
from pliant.sizes.scope import equality_margin

_POWER = OneOf(0, 0.5, 1)


def _run(name: str, x: np.ndarray, axes: Axes, power: float, lengths: list[int] | None = None) -> np.ndarray:
    import scipy.fft

    undivided, divided = ("forward", "backward") if name.startswith("i") else ("backward", "forward")
    return getattr(scipy.fft, name)(x, lengths, axes, {0: undivided, 0.5: "ortho", 1: divided}[power])


class _Transform(Primitive):
    def requires(self, x: TensorType, *, axes: Axes, **_: object) -> Conditions:
        yield len(axes) > 0 and are_axes(axes, x)
        yield from (x.shape[axis] - 1 for axis in axes)


class ComplexTransform(_Transform):
    """From complex to complex. The exponent is positive if `inverse`."""

    signature = Signature("T", COMPLEX_KIND, axes=COUNTS, power=_POWER, inverse=FLAG)
    jagged_rule = "fft"

    def infer(self, x: TensorType, **params: object) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray, *, axes: Axes, power: float, inverse: bool) -> np.ndarray:
        return _run("ifftn" if inverse else "fftn", x, axes, power)

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, inverse: bool, **params: object
    ) -> Tensor:
        return fft(grad, inverse=not inverse, **params)


class RealTransform(_Transform):
    """From a real signal to the non-negative frequencies along the last of `axes`."""

    signature = Signature("T", FLOATING_KIND, axes=COUNTS, power=_POWER)
    jagged_rule = "rfft"

    def infer(self, x: TensorType, *, axes: Axes, power: float) -> TensorType:
        return TensorType(replaced(x.shape, axes[-1], floor_divide(x.shape[axes[-1]], 2) + 1), x.dtype.to_complex())

    def evaluate(self, x: np.ndarray, *, axes: Axes, power: float) -> np.ndarray:
        return _run("rfftn", x, axes, power)

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, axes: Axes, power: float
    ) -> Tensor:
        zeros = full(shape=tuple(x.shape), value=0, dtype=grad.dtype)
        spectrum = update_slice(zeros, grad, axis=axes[-1], start=0, step=1, combiner="replace")
        return fft(spectrum, axes=axes, power=power, inverse=True)


class InverseRealTransform(_Transform):
    """From `length // 2 + 1` frequencies along the last of `axes` to a real signal of `length` points."""

    signature = Signature("T", COMPLEX_KIND, axes=COUNTS, power=_POWER, length=SIZE)
    jagged_rule = "irfft"

    def requires(self, x: TensorType, *, axes: Axes, power: float, length: Extent) -> Conditions:
        yield from super().requires(x, axes=axes)
        yield length - 1
        yield equality_margin(x.shape[axes[-1]], floor_divide(length, 2) + 1)

    def infer(self, x: TensorType, *, axes: Axes, power: float, length: Extent) -> TensorType:
        return TensorType(replaced(x.shape, axes[-1], length), x.dtype.to_real())

    def evaluate(self, x: np.ndarray, *, axes: Axes, power: float, length: int) -> np.ndarray:
        return _run("irfftn", x, axes, power, [*(x.shape[axis] for axis in axes[:-1]), length])

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, axes: Axes, power: float, length: int
    ) -> Tensor:
        count = x.shape[axes[-1]]
        frequency = reshape(iota(length=count), shape=(count,) + (1,) * (len(x.shape) - 1 - axes[-1]))
        # A frequency strictly between zero and half the sampling rate also stands for its mirror image.
        is_mirrored = (frequency > 0) & (2 * frequency < length)
        return rfft(grad, axes=axes, power=power) * (1 + is_mirrored)


class SegmentTransform(OverSegments):
    """`ComplexTransform` of each segment along the first axis. See `segments` for what `offsets` are."""

    signature = Signature("Ti", COMPLEX_KIND, power=_POWER, inverse=FLAG)

    def infer(self, x: TensorType, offsets: TensorType, **params: object) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray, offsets: np.ndarray, *, power: float, inverse: bool) -> np.ndarray:
        result, lengths = np.empty(x.shape, x.dtype), np.diff(offsets)
        # Segments of one length make one batch.
        for length in np.unique(lengths[lengths > 0]):
            entries = offsets[:-1][lengths == length, None] + np.arange(length)
            result[entries] = fft.evaluate(x[entries], axes=(1,), power=power, inverse=inverse)
        return result

    def reads(self, position: int, count: int) -> Collection[int]:
        return (1,)

    def derivative(
        self,
        position: int,
        grad: Tensor,
        result: TensorType,
        x: TensorType,
        offsets: Tensor,
        *,
        power: float,
        inverse: bool,
    ) -> Tensor:
        return segment_fft(grad, offsets, power=power, inverse=not inverse)


fft = ComplexTransform("fft")
segment_fft = SegmentTransform("segment_fft")
rfft = RealTransform("rfft")
irfft = InverseRealTransform("irfft")
