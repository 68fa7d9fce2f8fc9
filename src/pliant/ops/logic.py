"""Comparisons, bitwise operations and selection."""

from __future__ import annotations

from typing import Any

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, FLOATING, computation_dtype
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import Operand, align, as_tensor_of, common_dtype, elementwise, promote, refuse_kinds
from pliant.primitives import elementwise as primitive
from pliant.primitives.elementwise import convert

__all__ = [
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "clamp",
    "eq",
    "ge",
    "gt",
    "le",
    "lt",
    "masked_fill",
    "ne",
    "where",
]

_INEXACT = (FLOATING, COMPLEX)


def _compare(op: str, comparison: Primitive, left: Operand, right: Operand, *refuse: int) -> Tensor:
    dtype = common_dtype(op, left, right)
    refuse_kinds(op, dtype, *refuse)
    # A number is rounded to the common dtype first, so that a float16 tensor made from 0.1 equals 0.1.
    operands = (convert(as_tensor_of(operand, dtype), computation_dtype(dtype)) for operand in (left, right))
    return comparison(*align(op, *operands))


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


def _expect_mask(op: str, mask: Any, name: str) -> Tensor:
    if expect_tensor(op, mask, name).dtype is not dtypes.bool:
        raise RuntimeError(f"{op}: '{name}' must be a bool tensor, not {mask.dtype}; compare it with 0 first")
    return mask


def where(condition: Tensor, input: Operand = None, other: Operand = None) -> Any:
    """`input` where `condition` holds and `other` elsewhere. Given only a condition, its nonzero positions."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    dtype = common_dtype("where", input, other)
    operands = (as_tensor_of(operand, dtype) for operand in (input, other))
    return primitive.where(*align("where", _expect_mask("where", condition, "condition"), *operands))


@has_in_place_form
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`input` with `value`, a number or a 0-d tensor, wherever `mask` is true."""
    common_dtype("masked_fill", value)
    filler = as_tensor_of(value, input.dtype)
    if filler.ndim:
        raise RuntimeError(f"masked_fill: the value must be 0-d, not of shape {tuple(filler.shape)}; use where()")
    return primitive.where(*align("masked_fill", _expect_mask("masked_fill", mask, "mask"), filler, input))


@has_in_place_form
def clamp(input: Tensor, min: Operand = None, max: Operand = None) -> Tensor:
    """`input` limited to the range from `min` to `max`, either of which may be left out. NaN stays NaN."""
    limits = [limit for limit in (min, max) if limit is not None]
    if not limits:
        raise RuntimeError("clamp: at least one of 'min' or 'max' must not be None")
    tensors, dtype = promote("clamp", input, *limits)
    refuse_kinds("clamp", dtype, COMPLEX)
    result, *bounds = align("clamp", *tensors)
    if min is not None:
        result = primitive.where((result < bounds[0]) | (bounds[0] != bounds[0]), bounds[0], result)
    if max is not None:
        result = primitive.where((result > bounds[-1]) | (bounds[-1] != bounds[-1]), bounds[-1], result)
    return convert(result, dtype)
