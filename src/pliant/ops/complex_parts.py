"""Put complex tensors together and take them apart."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.primitives import elementwise, views

__all__ = ["conj", "imag", "real"]


def real(input: Tensor) -> Tensor:
    """A view of the real parts. A real tensor gives itself."""
    return views.as_real(input).select(-1, 0) if input.dtype.is_complex else input


def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
    if not input.dtype.is_complex:
        raise RuntimeError(f"imag: a tensor of dtype {input.dtype} has no imaginary part; use zeros_like() instead")
    return views.as_real(input).select(-1, 1)


def conj(input: Tensor) -> Tensor:
    """The complex conjugate. A real tensor gives itself."""
    return elementwise.conjugate(input)
