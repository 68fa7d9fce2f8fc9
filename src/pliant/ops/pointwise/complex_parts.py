"""Put complex tensors together and take them apart."""

from __future__ import annotations

import math

from pliant.core import dtypes, layout
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import expect_broadcast, inexact, keeps_zeros
from pliant.primitives import elementwise, views
from pliant.primitives.creation import number
from pliant.sizes import prove, require, require_equal

__all__ = [
    "angle",
    "complex",
    "conj",
    "conj_physical",
    "imag",
    "is_conj",
    "isreal",
    "polar",
    "real",
    "resolve_conj",
    "resolve_neg",
    "view_as_complex",
    "view_as_real",
]

_PART_DTYPES = (dtypes.float32, dtypes.float64)


def real(input: Tensor) -> Tensor:
    """A view of the real parts. A real tensor gives itself."""
    return views.as_real(input).select(-1, 0) if expect_tensor("real", input).dtype.is_complex else input


def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
    if not expect_tensor("imag", input).dtype.is_complex:
        raise RuntimeError(f"imag: a tensor of dtype {input.dtype} has no imaginary part; use zeros_like() instead")
    return views.as_real(input).select(-1, 1)


def conj(input: Tensor) -> Tensor:
    """The complex conjugate, in new memory. A real tensor gives itself."""
    return elementwise.conjugate(expect_tensor("conj", input))


@has_in_place_form
def conj_physical(input: Tensor) -> Tensor:
    """The same as `conj`, which is never lazy in Pliant."""
    return conj(input)


def is_conj(input: Tensor) -> bool:
    """Whether a conjugation is pending, which it never is."""
    expect_tensor("is_conj", input)
    return False


def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself, since no conjugation is ever pending."""
    return expect_tensor("resolve_conj", input)


def resolve_neg(input: Tensor) -> Tensor:
    """The tensor itself, since no negation is ever pending."""
    return expect_tensor("resolve_neg", input)


def isreal(input: Tensor) -> Tensor:
    """Whether each element's imaginary part is zero."""
    if expect_tensor("isreal", input).dtype.is_complex:
        return imag(input) == 0
    return input.new_ones(input.shape, dtype=dtypes.bool)


def _expect_parts(op: str, first: Tensor, second: Tensor) -> None:
    if expect_tensor(op, first).dtype is not expect_tensor(op, second).dtype or first.dtype not in _PART_DTYPES:
        raise RuntimeError(
            f"{op}: both tensors must be float32 or both float64, not {first.dtype} and {second.dtype}; use .to()"
        )


def complex(real: Tensor, imag: Tensor) -> Tensor:
    """The complex tensor with these real and imaginary parts."""
    _expect_parts("complex", real, imag)
    expect_broadcast("complex", real, imag)
    return elementwise.make_complex(real, imag)


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """The complex tensor with these magnitudes and angles."""
    _expect_parts("polar", abs, angle)
    expect_broadcast("polar", abs, angle)
    return elementwise.make_complex(abs * angle.cos(), abs * angle.sin())


@keeps_zeros
def angle(input: Tensor) -> Tensor:
    """The angle of each element from the positive real axis, in radians. At zero its gradient is zero."""
    x = elementwise.convert(input, inexact(expect_tensor("angle", input).dtype))
    if not x.dtype.is_complex:
        return x.where(x != x, number(math.pi, x.dtype).where(x < 0, 0))
    across, up = elementwise.split_complex(x)
    is_zero = x == 0
    # A point on the same side of both axes has the angle of a signed zero, and a finite derivative.
    stand_in = number(1, across.dtype).copysign(across.detach())
    return up.detach().where(is_zero, up).atan2(stand_in.where(is_zero, across))


def view_as_real(input: Tensor) -> Tensor:
    """A view with a new last dimension of size 2, for the real and imaginary parts."""
    if not expect_tensor("view_as_real", input).dtype.is_complex:
        raise RuntimeError(f"view_as_real: expected a complex tensor, not one of dtype {input.dtype}")
    return views.as_real(input)


def view_as_complex(input: Tensor) -> Tensor:
    """A view in which the last dimension, of two adjacent elements, has become real and imaginary parts."""
    if expect_tensor("view_as_complex", input).dtype not in _PART_DTYPES:
        raise RuntimeError(f"view_as_complex: expected a float32 or float64 tensor, not one of dtype {input.dtype}")
    template = "view_as_complex: the last dimension must have size 2, but the shape is {}"
    require(input.ndim > 0, template, tuple(input.shape))
    require_equal(input.shape[-1], 2, template, tuple(input.shape))
    dense = input._unwrap()
    stride = layout.strides_of(dense, layout.Assumptions())[-1]
    if prove(stride != 1) and prove(dense.shape.numel() > 0):
        raise RuntimeError(f"view_as_complex: the last dimension must have stride 1, not {stride}; use contiguous()")
    return views.as_complex(input)
