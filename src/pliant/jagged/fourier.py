"""Rules for Fourier transforms. Along a jagged axis, those of real signals go by way of the complex one."""

from __future__ import annotations

from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.tensor import JaggedTensor, is_packed, pack
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import cast, conj, copy, minimum, where
from pliant.primitives.fourier import Axes, fft, irfft, rfft, segment_fft
from pliant.primitives.views import take_slice, with_rank


def _along_dense(primitive: Primitive, x: JaggedTensor, axes: Axes, **params: object) -> Tensor:
    dense = x._packing.dense_axes(x.ndim)
    return x._rewrap(primitive(x._values, axes=tuple(1 + dense.index(axis) for axis in axes), **params))


@rule("fft")
def _complex(primitive: Primitive, x: JaggedTensor, *, axes: Axes, **params: object) -> Tensor:
    if x._packing.axes[0] in axes:
        raise unsupported("fft", "a transform cannot run across the rows of a jagged tensor")
    dense = tuple(axis for axis in axes if not is_packed(x, axis))
    for axis in (axis for axis in axes if axis not in dense):
        packing = x._packing.ending_with("fft", [axis])
        x = JaggedTensor(segment_fft(pack(x, packing, x.ndim), packing.level.offsets(), **params), packing)
    return _along_dense(fft, x, dense, **params) if dense else x


@rule("rfft")
def _from_real(primitive: Primitive, x: JaggedTensor, *, axes: Axes, power: float) -> Tensor:
    if not any(is_packed(x, axis) for axis in axes):
        return _along_dense(rfft, x, axes, power=power)
    spectrum = fft(cast(x, dtype=x.dtype.to_complex()), axes=axes, power=power, inverse=False)
    return copy(take_slice(spectrum, axis=axes[-1], start=0, length=x.shape[axes[-1]] // 2 + 1, step=1))


@rule("irfft")
def _to_real(primitive: Primitive, x: JaggedTensor, *, axes: Axes, power: float, length: int) -> Tensor:
    if not any(is_packed(x, axis) for axis in axes):
        return _along_dense(irfft, x, axes, power=power, length=length)
    *others, last = axes
    half = fft(x, axes=tuple(others), power=power, inverse=True)
    # Each negative frequency is the conjugate of the positive one.
    frequencies = iota(length=length)
    mirrors = length - frequencies
    spectrum = half.index_select(last, minimum(frequencies, mirrors))
    spectrum = where(with_rank(frequencies > mirrors, x.ndim - last), conj(spectrum), spectrum)
    return cast(fft(spectrum, axes=(last,), power=power, inverse=True), dtype=x.dtype.to_real())
