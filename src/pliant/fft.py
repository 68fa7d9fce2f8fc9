"""Discrete Fourier transforms of any length.

`n` and `s` trim the input or pad it with zeros. `norm` says which direction divides by the number of points:
"backward" (the default), "forward", or "ortho" for the square root in both.
"""

from __future__ import annotations

from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.dtypes import computation_dtype
from pliant.core.tensor import Tensor
from pliant.ops.arguments import (
    Dims,
    axis_of,
    dtype_of,
    expect_cpu,
    expect_inexact,
    expect_tensor,
    listed,
    shape_of,
    size_of,
)
from pliant.ops.keywords import accept_other_keywords
from pliant.ops.promotion import inexact
from pliant.ops.shaping.shapes import resized
from pliant.ops.types import DeviceLike, DTypeLike
from pliant.primitives import fourier
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import conjugate, convert, copy
from pliant.sizes import require, sym_ite

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "hfft2",
    "hfftn",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "ihfft2",
    "ihfftn",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_Lengths = Sequence[int] | None
_FORWARD_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def _power(op: str, norm: str | None, inverse: bool) -> float:
    if norm not in _FORWARD_POWERS:
        raise RuntimeError(f"{op}: norm must be 'backward', 'forward' or 'ortho', not {norm!r}")
    return 1 - _FORWARD_POWERS[norm] if inverse else _FORWARD_POWERS[norm]


def _axes(op: str, input: Tensor, dim: Dims, count: int | None = None) -> tuple[int, ...]:
    """The axes in the order given. Without `dim` they are the last `count`, or all."""
    rank = expect_tensor(op, input).ndim
    if dim is None:
        dim = list(range(-(rank if count is None else count), 0))
    dims = listed(dim)
    if dims and not rank:
        raise IndexError(f"{op}: a 0-d tensor has no dimension to transform")
    axes = tuple(axis_of(op, one, rank) for one in dims)
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"{op}: a dimension appears more than once in {dims}")
    if count is not None and count != len(axes):
        raise RuntimeError(f"{op}: got {count} lengths for the dimensions {dims}; give one for each")
    return axes


def _prepared(
    op: str, input: Tensor, s: Sequence[int | None] | None, dim: Dims, is_half: bool = False
) -> tuple[Tensor, tuple[int, ...], list[int]]:
    """The input at the right size, the axes, and the signal's lengths. `is_half` marks a one-sided spectrum."""
    s = None if s is None else listed(s)
    axes = _axes(op, input, dim, None if s is None else len(s))
    signal = convert(input, computation_dtype(inexact(input.dtype)))
    lengths = []
    for axis, given in zip(axes, [None] * len(axes) if s is None else s):
        size, is_halved = input.shape[axis], is_half and axis == axes[-1]
        length = 2 * (size - 1) if is_halved else size
        if given is not None:
            length = sym_ite(size_of(given) == -1, length, size_of(given))
        require(
            length > 0, op + ": invalid number of data points ({}) in dimension {}; it must be 1 or more", length, axis
        )
        signal = resized(signal, axis, length // 2 + 1 if is_halved else length)
        lengths.append(length)
    return signal, axes, lengths


def _complex(
    op: str, input: Tensor, s: Sequence[int | None] | None, dim: Dims, norm: str | None, inverse: bool
) -> Tensor:
    signal, axes, _ = _prepared(op, input, s, dim)
    signal, power = convert(signal, signal.dtype.to_complex()), _power(op, norm, inverse)
    return fourier.fft(signal, axes=axes, power=power, inverse=inverse) if axes else copy(signal)


def _from_real(
    op: str, input: Tensor, s: Sequence[int | None] | None, dim: Dims, norm: str | None, inverse: bool = False
) -> Tensor:
    signal, axes, _ = _prepared(op, input, s, dim)
    if signal.dtype.is_complex:
        raise RuntimeError(f"{op}: expected a real tensor, not one of dtype {input.dtype}; fft() takes complex ones")
    require(len(axes) > 0, op + ": must transform at least one dimension")
    spectrum = fourier.rfft(signal, axes=axes, power=_power(op, norm, inverse))
    return conjugate(spectrum) if inverse else spectrum


def _to_real(
    op: str, input: Tensor, s: Sequence[int | None] | None, dim: Dims, norm: str | None, inverse: bool = True
) -> Tensor:
    spectrum, axes, lengths = _prepared(op, input, s, dim, is_half=True)
    require(len(axes) > 0, op + ": must transform at least one dimension")
    spectrum = convert(spectrum if inverse else conjugate(spectrum), spectrum.dtype.to_complex())
    return fourier.irfft(spectrum, axes=axes, power=_power(op, norm, inverse), length=lengths[-1])


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The Fourier transform along one dimension."""
    return _complex("fft", input, [n], dim, norm, inverse=False)


def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `fft`."""
    return _complex("ifft", input, [n], dim, norm, inverse=True)


def fft2(input: Tensor, s: _Lengths = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """The Fourier transform along two dimensions."""
    return _complex("fft2", input, s, dim, norm, inverse=False)


def ifft2(input: Tensor, s: _Lengths = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `fft2`."""
    return _complex("ifft2", input, s, dim, norm, inverse=True)


def fftn(input: Tensor, s: _Lengths = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """The Fourier transform along `dim`, or along the last `len(s)` dimensions, or along all."""
    return _complex("fftn", input, s, dim, norm, inverse=False)


def ifftn(input: Tensor, s: _Lengths = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """The inverse of `fftn`."""
    return _complex("ifftn", input, s, dim, norm, inverse=True)


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The non-negative frequencies of a real signal."""
    return _from_real("rfft", input, [n], dim, norm)


def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`. The signal's length `n` is even unless it is given."""
    return _to_real("irfft", input, [n], dim, norm)


def rfft2(input: Tensor, s: _Lengths = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """`fft2` of a real signal, without the negative frequencies of the last dimension."""
    return _from_real("rfft2", input, s, dim, norm)


def irfft2(input: Tensor, s: _Lengths = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `rfft2`."""
    return _to_real("irfft2", input, s, dim, norm)


def rfftn(input: Tensor, s: _Lengths = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """`fftn` of a real signal, without the negative frequencies of the last dimension."""
    return _from_real("rfftn", input, s, dim, norm)


def irfftn(input: Tensor, s: _Lengths = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`."""
    return _to_real("irfftn", input, s, dim, norm)


def hfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The real spectrum of a Hermitian signal, from the first half of that signal."""
    return _to_real("hfft", input, [n], dim, norm, inverse=False)


def ihfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `hfft`."""
    return _from_real("ihfft", input, [n], dim, norm, inverse=True)


def hfft2(input: Tensor, s: _Lengths = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """`hfft` along two dimensions, of which the last is the halved one."""
    return _to_real("hfft2", input, s, dim, norm, inverse=False)


def ihfft2(input: Tensor, s: _Lengths = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `hfft2`."""
    return _from_real("ihfft2", input, s, dim, norm, inverse=True)


def hfftn(input: Tensor, s: _Lengths = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """`hfft` along several dimensions, of which the last is the halved one."""
    return _to_real("hfftn", input, s, dim, norm, inverse=False)


def ihfftn(input: Tensor, s: _Lengths = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """The inverse of `hfftn`."""
    return _from_real("ihfftn", input, s, dim, norm, inverse=True)


def fftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Move the zero frequency to the middle, along `dim` or along all dimensions."""
    axes = _axes("fftshift", input, dim)
    return input.roll([input.shape[axis] // 2 for axis in axes], axes) if axes else copy(input)


def ifftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """The inverse of `fftshift`."""
    axes = _axes("ifftshift", input, dim)
    return input.roll([(input.shape[axis] + 1) // 2 for axis in axes], axes) if axes else copy(input)


def _frequencies(
    op: str, cycles: Tensor, duration: float, dtype: DTypeLike, device: DeviceLike, requires_grad: bool
) -> Tensor:
    expect_cpu(op, device)
    dtype = expect_inexact(op, dtype_of(op, dtype, dtypes.get_default_dtype()))
    return convert(convert(cycles, dtypes.float64) / duration, dtype).requires_grad_(requires_grad)


def fftfreq(
    n: int, d: float = 1.0, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """The frequency of each element of `fft`, for `n` samples that are `d` apart."""
    cycles = iota(length=shape_of("fftfreq", [n])[0])
    return _frequencies("fftfreq", cycles.where(2 * cycles < n, cycles - n), n * d, dtype, device, requires_grad)


def rfftfreq(
    n: int, d: float = 1.0, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """The frequency of each element of `rfft`, for `n` samples that are `d` apart."""
    cycles = iota(length=shape_of("rfftfreq", [n])[0] // 2 + 1)
    return _frequencies("rfftfreq", cycles, n * d, dtype, device, requires_grad)


accept_other_keywords(globals())
