"""Windows for spectral analysis. They are periodic by default, where those of `pliant.signal.windows` are symmetric."""

from __future__ import annotations

import math
from collections.abc import Callable

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import dtype_of, expect_cpu, expect_inexact, shape_of
from pliant.ops.promotion import as_tensor_of
from pliant.ops.types import DeviceLike, DTypeLike
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert
from pliant.primitives.special import scaled_bessel_i

__all__ = ["bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"]

# A window's values at some positions, given how far it is from the first position to where the window ends.
Profile = Callable[[Tensor, int], Tensor]


def window(
    op: str, profile: Profile, length: int, periodic: bool, dtype: DTypeLike, device: DeviceLike, requires_grad: bool
) -> Tensor:
    """Sample a `profile`. A periodic window leaves out its end."""
    expect_cpu(op, device)
    dtype = expect_inexact(op, dtype_of(op, dtype, dtypes.get_default_dtype()))
    (length,) = shape_of(op, [length])
    positions = convert(iota(length=length), dtypes.float64)
    span = length - 1 + (length != 1) * periodic
    return convert(profile(positions, span), dtype).requires_grad_(requires_grad)


def _stretched(shape: Callable[[Tensor], Tensor]) -> Profile:
    """The profile of a function on [0, 1]. A window of a single point is 1."""
    return lambda x, span: shape(x / span).masked_fill(full(shape=(), value=span, dtype=dtypes.int64) == 0, 1)


def cosines(*weights: float) -> Profile:
    """A sum of cosines of 0, 1, 2 and more periods, with alternating signs."""

    def shape(t: Tensor) -> Tensor:
        terms = ((-1) ** order * weight * (math.tau * order * t).cos() for order, weight in enumerate(weights))
        return sum(terms, t * 0)

    return _stretched(shape)


def kaiser(beta: float) -> Profile:
    """Kaiser's ratio of Bessel functions, in their scaled form, which no `beta` overflows."""

    def shape(t: Tensor) -> Tensor:
        peak, order = abs(as_tensor_of(beta, t.dtype)), t.new_zeros(())
        x = peak * 2 * (t * (1 - t)).sqrt()
        return scaled_bessel_i(order, x) / scaled_bessel_i(order, peak) * (x - peak).exp()

    return _stretched(shape)


HANN, BLACKMAN = cosines(0.5, 0.5), cosines(0.42, 0.5, 0.08)
TRIANGLE = _stretched(lambda t: 1 - (2 * t - 1).abs())


def hann_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A raised cosine that falls to zero."""
    return window("hann_window", HANN, window_length, periodic, dtype, device, requires_grad)


def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The raised cosine `alpha - beta * cos`."""
    return window("hamming_window", cosines(alpha, beta), window_length, periodic, dtype, device, requires_grad)


def blackman_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A sum of three cosines, with low side lobes."""
    return window("blackman_window", BLACKMAN, window_length, periodic, dtype, device, requires_grad)


def bartlett_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A triangle."""
    return window("bartlett_window", TRIANGLE, window_length, periodic, dtype, device, requires_grad)


def kaiser_window(
    window_length: int,
    periodic: bool = True,
    beta: float = 12.0,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Kaiser's window, whose side lobes fall as `beta` grows."""
    return window("kaiser_window", kaiser(beta), window_length, periodic, dtype, device, requires_grad)
