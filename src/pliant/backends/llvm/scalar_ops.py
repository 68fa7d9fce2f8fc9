"""The instructions for each op of a scalar expression, on values of any number of lanes.

A narrow float is held as its bits and widened for arithmetic. A bool is one bit in registers and one byte in memory.
"""

from __future__ import annotations

import math

import numpy as np

from pliant.backends.llvm import narrow_floats
from pliant.backends.llvm.builder import F32, F64, I1, I8, I32, I64, Function, Type, Value
from pliant.backends.llvm.vector_math import apply_function
from pliant.scalar.rounding import converted, is_narrow_float

_FLOAT_TYPES = {"float32": F32, "float64": F64}
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_INSTRUCTIONS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "fdiv",
    "and": "and",
    "or": "or",
    "xor": "xor",
}
_INTRINSICS = {
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "round": "roundeven",
    "copysign": "copysign",
}
_ON_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_FLOAT32 = np.dtype(np.float32)


def register_type(dtype: np.dtype) -> Type:
    """The type of one lane of a value."""
    return I1 if dtype.kind == "b" else _FLOAT_TYPES.get(dtype.name) or Type(f"i{8 * dtype.itemsize}")


def memory_type(dtype: np.dtype) -> Type:
    """The type of one scalar in a buffer."""
    return I8 if dtype.kind == "b" else register_type(dtype)


def constant(function: Function, number: float, dtype: np.dtype) -> Value:
    """A constant of `dtype`."""
    if is_narrow_float(dtype):
        number = converted(np.asarray(number), dtype).view(f"i{dtype.itemsize}").item()
    return function.constant(register_type(dtype), number)


def identity(function: Function, combiner: str, dtype: np.dtype) -> Value:
    """The value that leaves any other unchanged under `combiner`."""
    if combiner in ("add", "multiply"):
        return constant(function, combiner == "multiply", dtype)
    lowest: float
    highest: float
    if dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        lowest, highest = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    return constant(function, highest if combiner == "minimum" else lowest, dtype)


def convert(value: Value, source: np.dtype, target: np.dtype) -> Value:
    """`value` converted from one dtype to another."""
    function = value.function
    if is_narrow_float(source):
        return convert(narrow_floats.widen(value, source), _FLOAT32, target)
    if is_narrow_float(target):
        return narrow_floats.narrow(convert(value, source, _FLOAT32), target)
    if source.kind == "f" and target.kind == "u" and target.itemsize >= 4:
        # A negative number wraps, as it does in NumPy.
        signed, unsigned = function.cast(value, I64), function.cast(value, I64, signed=False)
        return function.cast(function.select(value < 0, signed, unsigned), register_type(target))
    if source.kind == "f" and target.kind in "iu" and target.itemsize < 4:
        # Through a wider integer, so that a value out of range wraps as it does in NumPy.
        return function.cast(function.cast(value, I32), register_type(target))
    return function.cast(value, register_type(target), signed=(target if source.kind == "f" else source).kind != "u")


def operate(op: str, dtype: np.dtype, *operands: Value) -> Value:
    """Apply an op to operands of `dtype`."""
    function = operands[0].function
    if is_narrow_float(dtype):
        result = operate(op, _FLOAT32, *(convert(operand, dtype, _FLOAT32) for operand in operands))
        return result if op in _COMPARISONS else convert(result, _FLOAT32, dtype)
    if dtype.kind == "b":
        op = _ON_BOOLEANS.get(op, op)
    operands = tuple(function.unify(*operands))
    first, last, is_signed = operands[0], operands[-1], dtype.kind != "u"
    if op in _INSTRUCTIONS:
        return function.binary(_INSTRUCTIONS[op], first, last)
    if op in _COMPARISONS:
        return function.compare(_COMPARISONS[op], first, last, is_signed)
    if op in ("minimum", "maximum"):
        wins = function.compare("<" if op == "minimum" else ">", first, last, is_signed)
        return function.select(wins | (first != first) if dtype.kind == "f" else wins, first, last)
    if op == "negate":
        return -first
    if op == "absolute":
        return abs(first) if dtype.kind in "if" else first
    if dtype.kind == "f":
        return function.intrinsic(_INTRINSICS[op], *operands) if op in _INTRINSICS else apply_function(op, *operands)
    if op in ("shift_left", "shift_right"):
        return _shift(op, first, last, is_signed)
    return divide_integers(op, first, last, is_signed)


def _shift(op: str, value: Value, count: Value, is_signed: bool) -> Value:
    function, width = value.function, value.type.bits
    in_range = function.compare("<", count, width, signed=False)
    safe_count = function.select(in_range, count, width - 1)
    if op == "shift_right" and is_signed:
        return value >> safe_count
    return function.select(in_range, function.binary("shl" if op == "shift_left" else "lshr", value, safe_count), 0)


def divide_integers(op: str, dividend: Value, divisor: Value, is_signed: bool) -> Value:
    """`floor_divide`, `remainder` or `fmod`. Dividing by 0 gives a quotient of 0 instead of trapping."""
    function = dividend.function
    dividend, divisor = function.unify(dividend, divisor)
    # The most negative integer traps when divided by -1, as every integer does when divided by 0.
    is_special = (divisor == 0) | (divisor == -1) if is_signed else divisor == 0
    safe = function.select(is_special, 1, divisor)
    quotient = function.binary("sdiv" if is_signed else "udiv", dividend, safe)
    quotient = function.select(is_special, dividend * divisor, quotient)
    rest = dividend - quotient * divisor
    if op == "fmod" or not is_signed:
        return quotient if op == "floor_divide" else rest
    rounded_up = (rest != 0) & ((rest ^ divisor) < 0) & ~is_special
    if op == "floor_divide":
        return quotient - function.cast(rounded_up, quotient.type)
    return function.select(rounded_up, rest + divisor, rest)
