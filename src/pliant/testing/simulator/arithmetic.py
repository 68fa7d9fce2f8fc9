"""The rules of integer, bit and floating-point arithmetic, and of comparisons.

An `.approx` instruction gives the accurate result, and a NaN keeps whatever bits NumPy gives it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from pliant.testing.simulator.decoding import (
    F32,
    F64,
    PRED,
    U32,
    U64,
    Mnemonic,
    Operation,
    Scope,
    instruction,
    operation,
)
from pliant.testing.simulator.syntax import TYPES, UNSIGNED
from pliant.testing.simulator.threads import CARRY, Group, Step

Function = Callable[..., np.ndarray]
INTEGERS = ("s16", "s32", "s64", "u16", "u32", "u64")
BITS = ("b16", "b32", "b64")
FLOATS = ("f16", "bf16", "f32", "f64")
_PAIRS = ("f16x2", "bf16x2")


def _uniform(function: Function, dtype: np.dtype, count: int) -> Operation:
    return Operation(function, dtype, (dtype,) * count)


# Floats


def flushed(value: np.ndarray) -> np.ndarray:
    """`value` with subnormal numbers made zeros of the same sign."""
    return np.where(np.abs(value) < (2.0**-14 if value.dtype == np.float16 else 2.0**-126), value * 0, value)


def _on_floats(mnemonic: Mnemonic, name: str, function: Function, count: int) -> Operation:
    """The operation for any float type or pair of them. 16-bit floats are computed wide and rounded once."""
    dtype = TYPES[name.removesuffix("x2")]
    if dtype.itemsize == 2:
        wide = function
        function = lambda *values: wide(*(value.astype(F64) for value in values)).astype(dtype)  # noqa: E731
    if dtype is not F64 and mnemonic.take("ftz"):
        exact = function
        function = lambda *values: flushed(exact(*map(flushed, values))).astype(dtype)  # noqa: E731
    if name not in _PAIRS:
        return _uniform(function, dtype, count)

    def on_pairs(*values: np.ndarray) -> np.ndarray:
        return function(*(value[:, None].view(dtype) for value in values)).view(U32)[:, 0]

    return _uniform(on_pairs, U32, count)


def _halves(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    high = (value.view(U64) + (1 << 26) & ~np.uint64((1 << 27) - 1)).view(F64)
    return high, value - high


def _exact_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _rounded_to_odd(value: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """`value + rest` with its last bit set if it is inexact, so that a later rounding sees no tie that is not there."""
    return np.where((np.abs(rest) > 0) & (value.view(U64) & 1 == 0), np.nextafter(value, rest * np.inf), value)


def _fused_by_fractions(a: float, b: float, c: float) -> float:
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c` of float64, rounded once."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    total, total_error = _exact_sum(product, c)
    error, rest = _exact_sum(total_error, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low)
    error = _rounded_to_odd(error, rest)
    is_finite = np.isfinite(error)
    result = np.where(is_finite & (error != 0), total + error, total)
    is_extreme = ~is_finite | (np.abs(product) < 2.0**-960)
    if np.count_nonzero(is_extreme):
        a, b, c = np.broadcast_arrays(a, b, c)
        for index in np.nonzero(is_extreme & np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0))[0]:
            result[index] = _fused_by_fractions(a[index], b[index], c[index])
    return result


def _fused_float32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Rounded once, unless the result is subnormal. The product is exact in float64."""
    product, addend = a.astype(F64) * b.astype(F64), c.astype(F64)
    total = product + addend
    if np.count_nonzero(total.view(U64) << 35 == 1 << 63):
        # Some sum lies halfway between two results, perhaps only because it was rounded.
        total = _rounded_to_odd(*_exact_sum(product, addend))
    return total.astype(F32)


def _extreme(is_minimum: bool, keeps_nan: bool) -> Function:
    def extreme(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        choose = [[np.fmax, np.fmin], [np.maximum, np.minimum]][keeps_nan][is_minimum]
        # -0 counts as less than +0.
        return np.where(a == b, np.where(np.signbit(a) == is_minimum, a, b), choose(a, b))

    return extreme


@operation("fma")
def _fma(mnemonic: Mnemonic) -> Operation:
    mnemonic.need("rn")
    name = mnemonic.need(*FLOATS, *_PAIRS)
    return _on_floats(mnemonic, name, _fused_float32 if name == "f32" else _fused, 3)


_FUNCTIONS: dict[str, Function] = {
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@operation(*_FUNCTIONS)
def _function(mnemonic: Mnemonic) -> Operation:
    mnemonic.need("approx", *(["rn"] if mnemonic.opcode in ("sqrt", "rcp") else []))
    return _on_floats(mnemonic, mnemonic.need(*FLOATS, *_PAIRS), _FUNCTIONS[mnemonic.opcode], 1)


@operation("copysign")
def _copysign(mnemonic: Mnemonic) -> Operation:
    return _uniform(lambda sign, magnitude: np.copysign(magnitude, sign), TYPES[mnemonic.need("f32", "f64")], 2)


@operation("testp")
def _testp(mnemonic: Mnemonic) -> Operation:
    tests: dict[str, Function] = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
    return Operation(tests[mnemonic.need(*tests)], PRED, (TYPES[mnemonic.need("f32", "f64")],))


# Floats and integers alike


@operation("add", "sub")
def _add(mnemonic: Mnemonic) -> Operation:
    function = np.add if mnemonic.opcode == "add" else np.subtract
    if name := mnemonic.take(*INTEGERS):
        return _uniform(function, TYPES[name], 2)
    mnemonic.take("rn")
    return _on_floats(mnemonic, mnemonic.need(*FLOATS, *_PAIRS), function, 2)


@operation("neg", "abs")
def _sign(mnemonic: Mnemonic) -> Operation:
    function = np.negative if mnemonic.opcode == "neg" else np.absolute
    if name := mnemonic.take("s16", "s32", "s64"):
        return _uniform(function, TYPES[name], 1)
    return _on_floats(mnemonic, mnemonic.need(*FLOATS, *_PAIRS), function, 1)


@operation("min", "max")
def _minimum(mnemonic: Mnemonic) -> Operation:
    is_minimum = mnemonic.opcode == "min"
    if name := mnemonic.take(*INTEGERS):
        return _uniform(np.minimum if is_minimum else np.maximum, TYPES[name], 2)
    function = _extreme(is_minimum, bool(mnemonic.take("NaN")))
    return _on_floats(mnemonic, mnemonic.need(*FLOATS, *_PAIRS), function, 2)


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    dtype = a.dtype
    if dtype.itemsize < 8:
        return (a.astype(f"{dtype.kind}8") * b >> 8 * dtype.itemsize).astype(dtype)
    x, y, low = a.view(U64), b.view(U64), 0xFFFF_FFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + ((middle & low) + (x & low) * (y >> 32) >> 32)
    return high if dtype.kind == "u" else high.view(dtype) - (a >> 63 & b) - (b >> 63 & a)


@operation("mul", "mad")
def _multiply(mnemonic: Mnemonic) -> Operation:
    name = mnemonic.take(*INTEGERS)
    if not name:
        if mnemonic.opcode == "mad":
            return _fma(mnemonic)
        mnemonic.take("rn")
        return _on_floats(mnemonic, mnemonic.need(*FLOATS, *_PAIRS), np.multiply, 2)
    dtype = result = TYPES[name]
    part = mnemonic.need("lo", "hi", *(["wide"] if dtype.itemsize < 8 else []))
    product: Function = np.multiply if part == "lo" else _high_product
    if part == "wide":
        result = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
        product = lambda a, b: a.astype(result) * b  # noqa: E731
    if mnemonic.opcode == "mul":
        return Operation(product, result, (dtype, dtype))
    return Operation(lambda a, b, c: product(a, b) + c, result, (dtype, dtype, result))


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    quotient = a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b
    # The result for 0 is unspecified, so it must not be the 0 that NumPy gives and that a kernel may hope for.
    return np.where(b == 0, ~(b * 0), quotient) if np.count_nonzero(b) < len(b) else quotient


@operation("div")
def _divide(mnemonic: Mnemonic) -> Operation:
    if name := mnemonic.take(*INTEGERS):
        return _uniform(_quotient, TYPES[name], 2)
    mnemonic.need("rn", "full", "approx")
    return _on_floats(mnemonic, mnemonic.need("f32", "f64"), np.divide, 2)


@operation("rem")
def _remainder(mnemonic: Mnemonic) -> Operation:
    return _uniform(lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)), TYPES[mnemonic.need(*INTEGERS)], 2)


@instruction("add.cc", "sub.cc", "addc", "subc")
def _with_carry(mnemonic: Mnemonic, operands: list[str], scope: Scope) -> Step:
    dtype = UNSIGNED[TYPES[mnemonic.need("s32", "u32", "s64", "u64")].itemsize]
    first, second = (scope.reader(operand, dtype) for operand in operands[1:])
    carried = scope.reader(CARRY if mnemonic.opcode.endswith("c") else "0", PRED)
    write, write_carry = scope.writer(operands[0], dtype), scope.writer(CARRY if mnemonic.take("cc") else "_", PRED)
    adds = mnemonic.opcode.startswith("add")

    def step(group: Group) -> None:
        a, b, carry = first(group), second(group), carried(group)
        result = a + b + carry if adds else a - b - carry
        write(group, result)
        write_carry(group, (result < a if adds else result > a) | ((result == a) & carry))

    return step


# Comparisons and choices

_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
# Each of these holds exactly if that ordered comparison does not.
_UNORDERED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_OF_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@operation("setp")
def _compare(mnemonic: Mnemonic) -> Operation:
    name = mnemonic.need(*INTEGERS, *BITS, *FLOATS)
    dtype = TYPES[name]
    others = _UNORDERED if name in FLOATS else _OF_UNSIGNED if dtype.kind == "u" else {}
    relation = mnemonic.need(*_ORDERED, *others)
    ordered = np.not_equal if relation == "ne" and name not in FLOATS else _ORDERED[others.get(relation, relation)]
    test: Function = (lambda a, b: ~ordered(a, b)) if relation in _UNORDERED else ordered
    if logic := mnemonic.take(*_LOGIC):
        return Operation(lambda a, b, c: _LOGIC[logic](test(a, b), c), PRED, (dtype, dtype, PRED))
    return Operation(test, PRED, (dtype, dtype))


def _choose(a: np.ndarray, b: np.ndarray, condition: np.ndarray) -> np.ndarray:
    return np.where(condition, a, b) if len(condition) > 1 else a if condition[0] else b


@operation("selp")
def _select(mnemonic: Mnemonic) -> Operation:
    dtype = TYPES[mnemonic.need(*INTEGERS, *BITS, "f32", "f64")]
    return Operation(_choose, dtype, (dtype, dtype, PRED))


# Bits


@operation(*_LOGIC, "not")
def _logic(mnemonic: Mnemonic) -> Operation:
    dtype = TYPES[mnemonic.need("pred", *BITS)]
    return _uniform(np.invert, dtype, 1) if mnemonic.opcode == "not" else _uniform(_LOGIC[mnemonic.opcode], dtype, 2)


@operation("shl", "shr")
def _shift(mnemonic: Mnemonic) -> Operation:
    """NumPy, like PTX, shifts everything out when the count is the width or more."""
    dtype = TYPES[mnemonic.need(*BITS, *INTEGERS)]
    shift = np.left_shift if mnemonic.opcode == "shl" else np.right_shift
    if dtype is U32:
        return _uniform(shift, dtype, 2)
    return Operation(lambda value, count: shift(value, np.minimum(count, 64).astype(dtype)), dtype, (dtype, U32))


@operation("shf")
def _funnel_shift(mnemonic: Mnemonic) -> Operation:
    is_left, wraps = mnemonic.need("l", "r") == "l", mnemonic.need("wrap", "clamp") == "wrap"

    def shift(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        both, count = high.astype(U64) << 32 | low, count & 31 if wraps else np.minimum(count, 32)
        return (both << count >> 32 if is_left else both >> count).astype(U32)

    return _uniform(shift, TYPES[mnemonic.need("b32")], 3)


def _ones(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (dtype.type(1) << count.astype(dtype)) - 1


@operation("bfe")
def _extract_field(mnemonic: Mnemonic) -> Operation:
    dtype = TYPES[mnemonic.need("u32", "s32", "u64", "s64")]

    def extract(value: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        # Shifting a signed value fills in the sign, which is what a field that passes the top gets.
        shifted, length = value >> (start & 255).astype(dtype), length & 255
        spare = (8 * dtype.itemsize - np.minimum(length, 8 * dtype.itemsize)).astype(dtype)
        return shifted << spare >> spare

    return Operation(extract, dtype, (dtype, U32, U32))


@operation("bfi")
def _insert_field(mnemonic: Mnemonic) -> Operation:
    dtype = TYPES[mnemonic.need("b32", "b64")]

    def insert(field: np.ndarray, value: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        mask = _ones(length & 255, dtype) << (start & 255)
        return value & ~mask | field << (start & 255) & mask

    return Operation(insert, dtype, (dtype, dtype, U32, U32))


@operation("prmt")
def _permute_bytes(mnemonic: Mnemonic) -> Operation:
    def permute(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
        both, result = high.astype(U64) << 32 | low, np.zeros(1, U64)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = both >> 8 * (selector & 7) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
        return result.astype(U32)

    return _uniform(permute, TYPES[mnemonic.need("b32")], 3)


@operation("lop3")
def _truth_table(mnemonic: Mnemonic) -> Operation:
    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
        result = np.zeros(1, U32)
        for row in range(8):
            if table[0] >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return _uniform(look_up, TYPES[mnemonic.need("b32")], 4)


def _leading_zeros(value: np.ndarray) -> np.ndarray:
    for count in (1, 2, 4, 8, 16, 32):
        value = value | value >> count
    return np.bitwise_count(~value)


@operation("popc", "clz")
def _count_bits(mnemonic: Mnemonic) -> Operation:
    count: Function = np.bitwise_count if mnemonic.opcode == "popc" else _leading_zeros
    return Operation(lambda value: count(value).astype(U32), U32, (TYPES[mnemonic.need("b32", "b64")],))


@operation("brev")
def _reverse_bits(mnemonic: Mnemonic) -> Operation:
    def reverse(value: np.ndarray) -> np.ndarray:
        return np.packbits(np.unpackbits(value.byteswap().view(np.uint8)), bitorder="little").view(value.dtype)

    return _uniform(reverse, TYPES[mnemonic.need("b32", "b64")], 1)
