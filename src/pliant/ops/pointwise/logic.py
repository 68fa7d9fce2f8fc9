"""Comparisons, bitwise operations and selection."""

from __future__ import annotations

import math
from typing import overload

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, FLOATING, computation_dtype
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_mask, expect_same_dtype, expect_tensor
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import (
    Operand,
    as_tensor_of,
    common_dtype,
    elementwise,
    expect_broadcast,
    inexact,
    keeps_zeros,
    promote,
    refuse_kinds,
)
from pliant.ops.scalars import assigned_value, limits_of, require_fit, scalar_tensor_of
from pliant.primitives import elementwise as primitive
from pliant.primitives.elementwise import convert
from pliant.sizes import require

__all__ = [
    "allclose",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "clamp",
    "clamp_max",
    "clamp_min",
    "eq",
    "equal",
    "ge",
    "gt",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "le",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lt",
    "masked_fill",
    "nan_to_num",
    "ne",
    "signbit",
    "where",
]

_INEXACT = (FLOATING, COMPLEX)


def _compare(op: str, comparison: Primitive, left: Operand, right: Operand, *refuse: int) -> Tensor:
    dtype = common_dtype(op, left, right)
    refuse_kinds(op, dtype, *refuse)
    # A number is rounded to the common dtype first, so that a float16 tensor made from 0.1 equals 0.1.
    left, right, wide = as_tensor_of(left, dtype), as_tensor_of(right, dtype), computation_dtype(dtype)
    if wide is not dtype:
        left, right = convert(left, wide), convert(right, wide)
    expect_broadcast(op, left, right)
    return comparison(left, right)


@has_in_place_form
def eq(input: Operand, other: Operand) -> Tensor:
    """`input == other`."""
    return _compare("eq", primitive.equal, input, other)


@has_in_place_form
def ne(input: Operand, other: Operand) -> Tensor:
    """`input != other`."""
    return _compare("ne", primitive.not_equal, input, other)


@has_in_place_form
def lt(input: Operand, other: Operand) -> Tensor:
    """`input < other`."""
    return _compare("lt", primitive.less, input, other, COMPLEX)


@has_in_place_form
def le(input: Operand, other: Operand) -> Tensor:
    """`input <= other`."""
    return _compare("le", primitive.less_equal, input, other, COMPLEX)


@has_in_place_form
def gt(input: Operand, other: Operand) -> Tensor:
    """`input > other`."""
    return _compare("gt", primitive.less, other, input, COMPLEX)


@has_in_place_form
def ge(input: Operand, other: Operand) -> Tensor:
    """`input >= other`."""
    return _compare("ge", primitive.less_equal, other, input, COMPLEX)


@has_in_place_form
def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """`input & other`."""
    return elementwise("bitwise_and", primitive.bitwise_and, input, other, refuse=_INEXACT)


@has_in_place_form
def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """`input | other`."""
    return elementwise("bitwise_or", primitive.bitwise_or, input, other, refuse=_INEXACT)


@has_in_place_form
def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """`input ^ other`."""
    return elementwise("bitwise_xor", primitive.bitwise_xor, input, other, refuse=_INEXACT)


@has_in_place_form
def bitwise_not(input: Tensor) -> Tensor:
    """`~input`."""
    return elementwise("bitwise_not", primitive.bitwise_not, input, refuse=_INEXACT)


@has_in_place_form
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`."""
    return elementwise("bitwise_left_shift", primitive.shift_left, input, other, refuse=(BOOLEAN, *_INEXACT))


@has_in_place_form
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`."""
    return elementwise("bitwise_right_shift", primitive.shift_right, input, other, refuse=(BOOLEAN, *_INEXACT))


def _truth(op: str, input: Tensor) -> Tensor:
    return convert(expect_tensor(op, input), dtypes.bool)


@has_in_place_form
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both elements are nonzero."""
    return elementwise("logical_and", primitive.bitwise_and, _truth("logical_and", input), _truth("logical_and", other))


@has_in_place_form
def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either element is nonzero."""
    return elementwise("logical_or", primitive.bitwise_or, _truth("logical_or", input), _truth("logical_or", other))


@has_in_place_form
def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether exactly one of two elements is nonzero."""
    return elementwise("logical_xor", primitive.bitwise_xor, _truth("logical_xor", input), _truth("logical_xor", other))


@has_in_place_form
def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    return primitive.bitwise_not(_truth("logical_not", input))


def isnan(input: Tensor) -> Tensor:
    """Whether each element, or either part of a complex one, is NaN."""
    return ne(expect_tensor("isnan", input), input)


def isinf(input: Tensor) -> Tensor:
    """Whether each element, or either part of a complex one, is infinite."""
    if expect_tensor("isinf", input).dtype.is_complex:
        return isinf(input.real) | isinf(input.imag)
    return eq(abs(input), math.inf) if input.dtype.is_inexact else isnan(input)


def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    if expect_tensor("isfinite", input).dtype.is_complex:
        return isfinite(input.real) & isfinite(input.imag)
    return lt(abs(input), math.inf) if input.dtype.is_inexact else eq(input, input)


def isposinf(input: Tensor) -> Tensor:
    """Whether each element is positive infinity."""
    return _compare("isposinf", primitive.equal, expect_tensor("isposinf", input), math.inf, COMPLEX)


def isneginf(input: Tensor) -> Tensor:
    """Whether each element is negative infinity."""
    return _compare("isneginf", primitive.equal, expect_tensor("isneginf", input), -math.inf, COMPLEX)


@keeps_zeros
def signbit(input: Tensor) -> Tensor:
    """Whether each element's sign is negative, as that of -0.0 is."""
    return elementwise("signbit", primitive.copysign, 1.0, expect_tensor("signbit", input), refuse=(COMPLEX,)) < 0


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `abs(input - other) <= atol + rtol * abs(other)`. An infinity is close only to itself."""
    expect_same_dtype("isclose", expect_tensor("isclose", input), other, "other")
    require((rtol >= 0) & (atol >= 0), "isclose: rtol and atol must not be negative, but are {} and {}", rtol, atol)
    is_same = _compare("isclose", primitive.equal, input, other)
    if equal_nan:
        is_same = is_same | (isnan(input) & isnan(other))
    actual, expected = (convert(operand.detach(), inexact(input.dtype)) for operand in (input, other))
    error = abs(actual - expected)
    if not input.dtype.is_inexact:
        # Integers that differ may round to the same float, but are at least 1 apart.
        error = error.clamp(min=1)
    return is_same | (isfinite(error) & (error <= atol + abs(rtol * expected)))


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere, as a Python bool."""
    return isclose(input, other, rtol, atol, equal_nan).all().item()


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements, as a Python bool."""
    if expect_tensor("equal", input).shape != expect_tensor("equal", other, "other").shape:
        return False
    return eq(input, other).all().item()


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Tensor | tuple[Tensor, ...]:
    """`input` where `condition` holds and `other` elsewhere. Given only a condition, its nonzero positions."""
    expect_tensor("where", condition, "condition")
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if input is None or other is None:
        raise TypeError("where: pass both 'input' and 'other', or neither")
    dtype = common_dtype("where", input, other)
    input, other = assigned_value("where", input, dtype), assigned_value("where", other, dtype)
    if condition.dtype is dtypes.uint8:
        # Masks were bytes before there were bool tensors, and PyTorch still takes them here.
        condition = ne(condition, 0)
    expect_broadcast("where", expect_mask("where", condition, "condition"), input, other)
    return primitive.where(condition, input, other)


@has_in_place_form
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`input` with `value`, a number or a 0-d tensor, wherever `mask` is true."""
    filler = scalar_tensor_of("masked_fill", value, expect_tensor("masked_fill", input).dtype)
    expect_broadcast("masked_fill", expect_mask("masked_fill", mask), filler, input)
    return primitive.where(mask, filler, input)


@has_in_place_form
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`input` limited to the range from `min` to `max`, either of which may be left out. NaN stays NaN."""
    limits = [limit for limit in (min, max) if limit is not None]
    if not limits:
        raise RuntimeError("clamp: at least one of 'min' or 'max' must not be None")
    tensors, dtype = promote("clamp", expect_tensor("clamp", input), *limits)
    refuse_kinds("clamp", dtype, COMPLEX)
    if not dtype.is_inexact:
        for limit in limits:
            require_fit("clamp", limit, dtype)
    expect_broadcast("clamp", *tensors)
    result, *bounds = tensors
    if min is not None:
        result = primitive.at_least(result, bounds[0])
    if max is not None:
        result = primitive.at_most(result, bounds[-1])
    return convert(result, dtype)


@has_in_place_form
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`input`, raised to `min` where it is lower."""
    return clamp(input, min=min)


@has_in_place_form
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`input`, lowered to `max` where it is higher."""
    return clamp(input, max=max)


@has_in_place_form
def nan_to_num(input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    """`input` with NaN and the infinities replaced: by default with zero and the dtype's finite extremes."""
    dtype = expect_tensor("nan_to_num", input).dtype
    if dtype.is_complex:
        return primitive.make_complex(*(nan_to_num(part, nan, posinf, neginf) for part in (input.real, input.imag)))
    if not dtype.is_inexact:
        return primitive.copy(input)
    lowest, highest = limits_of(dtype)
    result = where(isnan(input), 0.0 if nan is None else nan, input)
    result = where(isposinf(input), highest if posinf is None else posinf, result)
    return where(isneginf(input), lowest if neginf is None else neginf, result)
