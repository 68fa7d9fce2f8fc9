"""Elementwise arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.core.types import Number
from pliant.ops.arguments import expect_same_dtype, expect_tensor
from pliant.ops.in_place import has_in_place_form, reads_input_once
from pliant.ops.promotion import (
    Operand,
    as_tensor_of,
    common_dtype,
    elementwise,
    expect_broadcast,
    keeps_zeros,
    promote,
    refuse_kinds,
)
from pliant.ops.scalars import require_fit, scalar_tensor_of
from pliant.primitives import elementwise as primitive
from pliant.primitives import transcendental
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full, number
from pliant.primitives.elementwise import convert
from pliant.sizes import require

__all__ = [
    "abs",
    "add",
    "addcdiv",
    "addcmul",
    "copysign",
    "div",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "lerp",
    "maximum",
    "minimum",
    "mul",
    "neg",
    "positive",
    "pow",
    "remainder",
    "rsub",
    "sgn",
    "sign",
    "square",
    "sub",
    "true_divide",
]


def _add_scaled(op: str, combine: Primitive, input: Operand, other: Operand, alpha: Number) -> Tensor:
    (left, right), dtype = promote(op, input, other)
    if common_dtype(op, alpha).kind > max(dtype.kind, dtypes.INTEGER):
        raise RuntimeError(f"{op}: alpha={alpha} is of a higher kind than the operands' {dtype}; convert them first")
    scaled = mul(right, scalar_tensor_of(op, alpha, right.dtype))
    expect_broadcast(op, left, scaled)
    return convert(combine(left, scaled), dtype)


@has_in_place_form
@reads_input_once
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`."""
    if type(alpha) is int and alpha == 1:
        return elementwise("add", primitive.add, input, other)
    return _add_scaled("add", primitive.add, input, other, alpha)


def _is_boolean(operand: Operand) -> bool:
    return operand.dtype is dtypes.bool if isinstance(operand, Tensor) else isinstance(operand, bool)


@has_in_place_form
@reads_input_once
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`."""
    if _is_boolean(input) or _is_boolean(other):
        raise RuntimeError("sub: subtraction of bool tensors is not supported; use ^ or ~, or convert them first")
    if type(alpha) is int and alpha == 1:
        return elementwise("sub", primitive.subtract, input, other)
    return _add_scaled("sub", primitive.subtract, input, other, alpha)


def rsub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@has_in_place_form
@reads_input_once
def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`."""
    return elementwise("mul", primitive.multiply, input, other)


@has_in_place_form
def neg(input: Tensor) -> Tensor:
    """`-input`."""
    return elementwise("neg", primitive.negate, input, refuse=(BOOLEAN,))


def positive(input: Tensor) -> Tensor:
    """`+input`, which is `input` itself."""
    refuse_kinds("positive", expect_tensor("positive", input).dtype, BOOLEAN)
    return input


@has_in_place_form
def abs(input: Tensor) -> Tensor:
    """The absolute value, or the magnitude of a complex value."""
    if isinstance(input, Tensor) and input.dtype.is_complex:
        return primitive.magnitude(input)
    return elementwise("abs", primitive.absolute, input, refuse=(BOOLEAN,))


def _division_operands(op: str, input: Operand, other: Operand) -> tuple[Tensor, Tensor, dtypes.DType]:
    tensors, dtype = promote(op, input, other)
    refuse_kinds(op, dtype, BOOLEAN, COMPLEX)
    expect_broadcast(op, *tensors)
    dividend, divisor = tensors
    # A number wraps around to the dtype, so 256 is zero as a byte.
    if not dtype.is_inexact and (type(other) is not int or other % 256**dtype.itemsize == 0):
        ensure(divisor != 0, op + ": ZeroDivisionError: an integer divisor is zero; divide floats, or clamp it")
    return dividend, divisor, dtype


def _differs_in_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@has_in_place_form
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, or with `rounding_mode` of "floor" or "trunc" that quotient rounded."""
    if rounding_mode is None:
        return elementwise("div", primitive.divide, input, other, to_inexact=True)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise RuntimeError(f"div: rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    dividend, divisor, dtype = _division_operands("div", input, other)
    if dtype.is_inexact:
        return convert(primitive.trunc(dividend / divisor), dtype)
    was_rounded_down = _differs_in_sign(primitive.remainder(dividend, divisor), dividend)
    return primitive.floor_divide(dividend, divisor) + was_rounded_down


@has_in_place_form
@reads_input_once
def true_divide(input: Operand, other: Operand) -> Tensor:
    """`input / other`."""
    return div(input, other)


@has_in_place_form
def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`, as Python computes it."""
    dividend, divisor, dtype = _division_operands("floor_divide", input, other)
    if not dtype.is_inexact:
        return primitive.floor_divide(dividend, divisor)
    # `floor(a / b)` is wrong when the division rounds up to a whole number, so start from the exact remainder.
    rest = primitive.fmod(dividend, divisor)
    whole = primitive.round_to_even((dividend - rest) / divisor) - convert(_differs_in_sign(rest, divisor), rest.dtype)
    quotient = primitive.floor(dividend / divisor)
    return convert(primitive.where(divisor == 0, quotient, primitive.copysign(whole, quotient)), dtype)


@has_in_place_form
def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`, with the sign of `other`."""
    dividend, divisor, dtype = _division_operands("remainder", input, other)
    if not dtype.is_inexact:
        return primitive.remainder(dividend, divisor)
    rest = primitive.fmod(dividend, divisor)
    return convert(primitive.where(_differs_in_sign(rest, divisor), rest + divisor, rest), dtype)


@has_in_place_form
def fmod(input: Operand, other: Operand) -> Tensor:
    """The remainder of a division that rounds towards zero, with the sign of `input`."""
    dividend, divisor, dtype = _division_operands("fmod", input, other)
    if dtype.is_inexact:
        return convert(primitive.fmod(dividend, divisor), dtype)
    rest = primitive.remainder(dividend, divisor)
    return primitive.where((rest != 0) & ((dividend < 0) != (divisor < 0)), rest - divisor, rest)


def _whole_power(base: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return base
    half = _whole_power(base * base, exponent // 2)
    return half * base if exponent % 2 else half


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    # Only the low bits of the exponent matter: the powers of an odd base repeat, and those of an even one vanish.
    result = full(shape=(), value=1, dtype=base.dtype)
    square = base
    for bit in range(8 * base.dtype.itemsize - base.dtype.is_signed):
        result = primitive.where(((exponent >> bit) & 1) != 0, result * square, result)
        square = square * square
    return primitive.zero_where((exponent < 0) & (abs(base) != 1), result)


@has_in_place_form
def pow(input: Operand, exponent: Any) -> Tensor:
    """`input ** exponent`."""
    (base, power), dtype = promote("pow", input, exponent)
    is_literal = type(exponent) in (int, float, bool)
    if not (dtype.is_inexact or isinstance(exponent, Tensor)):
        require(exponent >= 0, "pow: integers to the negative integer power {} are not allowed; use floats", exponent)
        require_fit("pow", exponent, dtype)
    if is_literal and exponent == 1:
        result = primitive.copy(base)
    elif is_literal and (exponent in (2, 3) or (exponent > 0 and not dtype.is_inexact)):
        result = _whole_power(base, int(exponent))
    elif is_literal and exponent in (0.5, -0.5, -1, -2):
        result = transcendental.sqrt(base) if exponent % 1 else _whole_power(base, -int(exponent))
        result = result if exponent > 0 else primitive.divide(number(1, base.dtype), result)
    elif dtype.is_inexact:
        expect_broadcast("pow", base, power)
        result = transcendental.power(base, power)
    elif dtype is dtypes.bool:
        result = base | ~power
    else:
        expect_broadcast("pow", base, power)
        result = _integer_power(base, power)
    return convert(result, dtype)


def maximum(input: Operand, other: Operand) -> Tensor:
    """The larger of two elements, or NaN if either is NaN."""
    return elementwise("maximum", primitive.maximum, input, other, refuse=(COMPLEX,))


def minimum(input: Operand, other: Operand) -> Tensor:
    """The smaller of two elements, or NaN if either is NaN."""
    return elementwise("minimum", primitive.minimum, input, other, refuse=(COMPLEX,))


def fmax(input: Tensor, other: Tensor) -> Tensor:
    """The larger of two elements, or the one that is not NaN."""
    return expect_tensor("fmax", input).where((input >= other) | (other != other), other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    """The smaller of two elements, or the one that is not NaN."""
    return expect_tensor("fmin", input).where((input <= other) | (other != other), other)


@has_in_place_form
def square(input: Tensor) -> Tensor:
    """`input ** 2`."""
    return pow(expect_tensor("square", input), 2)


@has_in_place_form
def sign(input: Tensor) -> Tensor:
    """1 for a positive element, -1 for a negative one, and 0 for zero and NaN."""
    if expect_tensor("sign", input).dtype is dtypes.bool:
        return primitive.copy(input)
    return elementwise("sign", primitive.sign, input, refuse=(COMPLEX,))


@has_in_place_form
@keeps_zeros
def sgn(input: Tensor) -> Tensor:
    """`input / abs(input)`, and 0 for zero. Unlike `sign`, it takes complex values."""
    if expect_tensor("sgn", input).dtype.is_complex:
        return primitive.direction(input, primitive.magnitude(input))
    return sign(input)


@has_in_place_form
def copysign(input: Tensor, other: Operand) -> Tensor:
    """The magnitude of `input` with the sign of `other`."""
    return elementwise("copysign", primitive.copysign, input, other, to_inexact=True, refuse=(COMPLEX,))


def _add_combined(
    op: str,
    combine: Callable[[Tensor, Tensor], Tensor],
    input: Tensor,
    tensor1: Tensor,
    tensor2: Tensor,
    value: Operand,
) -> Tensor:
    tensors, dtype = promote(op, input, tensor1, tensor2)
    refuse_kinds(op, dtype, BOOLEAN)
    expect_broadcast(op, *tensors)
    base, first, second = tensors
    if type(value) is not int or value != 1:
        first = first * scalar_tensor_of(op, value, first.dtype)
    return convert(base + combine(first, second), dtype)


@has_in_place_form
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return _add_combined("addcmul", mul, input, tensor1, tensor2, value)


@has_in_place_form
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    if not common_dtype("addcdiv", tensor1, tensor2).is_inexact:
        raise RuntimeError("addcdiv: integer division is not supported; convert tensor1 or tensor2 to floats")
    return _add_combined("addcdiv", div, input, tensor1, tensor2, value)


@has_in_place_form
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, exact at weights of 0 and 1."""
    dtype = expect_tensor("lerp", input).dtype
    refuse_kinds("lerp", dtype, BOOLEAN, dtypes.INTEGER)
    expect_same_dtype("lerp", input, end, "end")
    if common_dtype("lerp", input, weight).kind != dtype.kind:
        raise RuntimeError(f"lerp: the input is {dtype} but 'weight' is complex; convert the input with to()")
    wide = dtypes.computation_dtype(dtype)
    start, stop, share = (as_tensor_of(operand, wide) for operand in (input, end, weight))
    expect_broadcast("lerp", start, stop, share)
    # Stepping from the nearer end is what makes both ends exact.
    is_near_start = abs(share) < 0.5
    step = primitive.where(is_near_start, share, share - 1) * (stop - start)
    return convert(primitive.where(is_near_start, start, stop) + step, dtype)
