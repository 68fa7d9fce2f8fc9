"""Windows of `M` points. They are symmetric, for filters, or with `sym=False` periodic, for spectra."""

from __future__ import annotations

import math
from collections.abc import Iterable

from pliant.core.tensor import Tensor
from pliant.ops.keywords import accept_other_keywords
from pliant.ops.making import windows
from pliant.ops.making.windows import window
from pliant.ops.types import DeviceLike, DTypeLike
from pliant.sizes import require

__all__ = [
    "bartlett",
    "blackman",
    "cosine",
    "exponential",
    "gaussian",
    "general_cosine",
    "general_hamming",
    "hamming",
    "hann",
    "kaiser",
    "nuttall",
]


def bartlett(
    M: int, *, sym: bool = True, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A triangle."""
    return window("bartlett", windows.TRIANGLE, M, not sym, dtype, device, requires_grad)


def blackman(
    M: int, *, sym: bool = True, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A sum of three cosines, with low side lobes."""
    return window("blackman", windows.BLACKMAN, M, not sym, dtype, device, requires_grad)


def cosine(
    M: int, *, sym: bool = True, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Half a period of a sine."""
    return window(
        "cosine", lambda x, span: ((x + 0.5) * math.pi / (span + 1)).sin(), M, not sym, dtype, device, requires_grad
    )


def exponential(
    M: int,
    *,
    center: float | None = None,
    tau: float = 1.0,
    sym: bool = True,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A peak that falls by a factor of e every `tau` points."""
    require(tau > 0, "exponential: tau must be positive, not {}", tau, error=ValueError)
    if sym and center is not None:
        raise ValueError("exponential: a symmetric window has its center in the middle; pass sym=False")

    def profile(x: Tensor, span: int) -> Tensor:
        return (-abs(x - (span / 2 if center is None else center)) / tau).exp()

    return window("exponential", profile, M, not sym, dtype, device, requires_grad)


def gaussian(
    M: int,
    *,
    std: float = 1.0,
    sym: bool = True,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A bell whose standard deviation is `std` points."""
    require(std > 0, "gaussian: std must be positive, not {}", std, error=ValueError)

    def profile(x: Tensor, span: int) -> Tensor:
        return (((x - span / 2) / std).square() / -2).exp()

    return window("gaussian", profile, M, not sym, dtype, device, requires_grad)


def general_cosine(
    M: int,
    *,
    a: Iterable[float],
    sym: bool = True,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A sum of cosines of 0, 1, 2 and more periods, with the weights `a` and alternating signs."""
    if not (weights := tuple(a)):
        raise ValueError("general_cosine: 'a' must hold at least one weight")
    return window("general_cosine", windows.cosines(*weights), M, not sym, dtype, device, requires_grad)


def general_hamming(
    M: int,
    *,
    alpha: float = 0.54,
    sym: bool = True,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The raised cosine `alpha - (1 - alpha) * cos`."""
    return window("general_hamming", windows.cosines(alpha, 1 - alpha), M, not sym, dtype, device, requires_grad)


def hamming(
    M: int, *, sym: bool = True, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """The raised cosine whose first side lobe is least."""
    return window("hamming", windows.cosines(0.54, 0.46), M, not sym, dtype, device, requires_grad)


def hann(
    M: int, *, sym: bool = True, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A raised cosine that falls to zero."""
    return window("hann", windows.HANN, M, not sym, dtype, device, requires_grad)


def kaiser(
    M: int,
    *,
    beta: float = 12.0,
    sym: bool = True,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Kaiser's window, whose side lobes fall as `beta` grows."""
    require(beta >= 0, "kaiser: beta must not be negative, but is {}", beta, error=ValueError)
    return window("kaiser", windows.kaiser(beta), M, not sym, dtype, device, requires_grad)


def nuttall(
    M: int, *, sym: bool = True, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Nuttall's sum of four cosines, with the lowest side lobes."""
    return window(
        "nuttall", windows.cosines(0.3635819, 0.4891775, 0.1365995, 0.0106411), M, not sym, dtype, device, requires_grad
    )


accept_other_keywords(globals())
