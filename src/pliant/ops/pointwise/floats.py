"""Ops on the representation of floating-point numbers: exponents, neighbours and steps."""

from __future__ import annotations

from typing import NamedTuple

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_same_dtype, expect_tensor
from pliant.ops.in_place import has_in_place_form
from pliant.ops.pointwise.arithmetic import pow
from pliant.ops.promotion import Operand, as_tensor_of, common_dtype, inexact, refuse_kinds
from pliant.ops.shaping.rearranging import broadcast_tensors
from pliant.primitives.elementwise import bitcast, convert, overwrite, zero_where

__all__ = ["float_power", "frexp", "heaviside", "ldexp", "nextafter"]

# The layout of a double.
_FRACTION_BITS = 52
_BIAS = 1023
_SIGNED_INTEGERS = {1: dtypes.int8, 2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


class MantissaAndExponent(NamedTuple):
    """A number as `mantissa * 2 ** exponent`."""

    mantissa: Tensor
    exponent: Tensor


def _shifted(x: Tensor, exponent: Tensor) -> Tensor:
    """A double times `2 ** exponent`. It takes three factors, since the whole power may be out of range."""
    exponent = convert(exponent, dtypes.int64).clamp(-3 * (_BIAS - 1), 3 * (_BIAS - 1))
    for part in range(3):
        x = x * bitcast(((exponent + part) // 3 + _BIAS) << _FRACTION_BITS, dtype=dtypes.float64)
    return x


@has_in_place_form
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`."""
    if expect_tensor("ldexp", other, "other").dtype.is_inexact:
        return expect_tensor("ldexp", input) * pow(2.0, other)
    dtype = inexact(expect_tensor("ldexp", input).dtype)
    return convert(_shifted(convert(input, dtypes.promote_types(dtype, dtypes.float64)), other), dtype)


def frexp(input: Tensor) -> MantissaAndExponent:
    """A mantissa whose magnitude is at least 0.5 and below 1, and the int32 exponent of 2 that goes with it."""
    refuse_kinds("frexp", expect_tensor("frexp", input).dtype, BOOLEAN, INTEGER, COMPLEX)
    x = convert(input, dtypes.float64)
    size = abs(x.detach())
    # A subnormal number shows its exponent only once it has been made normal.
    lift = (size < 1) * 64
    field = bitcast(_shifted(size, lift), dtype=dtypes.int64) >> _FRACTION_BITS
    exponent = zero_where((size == 0) | ~size.isfinite(), field - (_BIAS - 1) - lift)
    return MantissaAndExponent(convert(_shifted(x, -exponent), input.dtype), convert(exponent, dtypes.int32))


@has_in_place_form
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The number of the dtype that lies next to `input`, in the direction of `other`."""
    dtype = common_dtype("nextafter", expect_tensor("nextafter", input), expect_tensor("nextafter", other, "other"))
    refuse_kinds("nextafter", dtype, BOOLEAN, INTEGER, COMPLEX)
    x, target = broadcast_tensors(convert(input, dtype), convert(other.detach(), dtype))
    # The bits of floats of one sign count up with their magnitude. Zero takes the sign of where it is going.
    start = x.detach().where(x != 0, x.detach().copysign(target))
    bits = bitcast(start, dtype=_SIGNED_INTEGERS[dtype.itemsize])
    is_outward = (start < target) != start.signbit()
    moved = bitcast((bits + 1).where(is_outward, bits - 1), dtype=dtype)
    return overwrite(x, moved.where(x == x, x.detach())).where((x != target) & (target == target), target)


@has_in_place_form
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 below zero, 1 above it, and `values` at zero."""
    expect_same_dtype("heaviside", expect_tensor("heaviside", input), values, "values")
    refuse_kinds("heaviside", input.dtype, COMPLEX)
    return values.where(input == 0, convert(input > 0, input.dtype))


def float_power(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent` in double precision."""
    dtype = dtypes.complex128 if common_dtype("float_power", input, exponent).is_complex else dtypes.float64
    return pow(as_tensor_of(input, dtype), convert(exponent, dtype) if isinstance(exponent, Tensor) else exponent)


def float_power_(self: Tensor, exponent: Operand) -> Tensor:
    """The in-place form of `float_power`, for a tensor of double precision."""
    if self.dtype.to_real() is not dtypes.float64:
        raise RuntimeError(f"float_power_: the result has double precision, which {self.dtype} lacks; use pow_()")
    return self.pow_(exponent)
