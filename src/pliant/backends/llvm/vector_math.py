"""Elementary functions of float32 and float64 values with any number of lanes.

The functions that inner loops need are straight-line code: reduce the argument to a short interval,
evaluate a polynomial, and undo the reduction. The others call the C library lane by lane. All follow
C's rules for NaN, infinities, signed zeros and subnormals, and a lane's result depends on that
lane alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from pliant.backends.llvm import polynomials
from pliant.backends.llvm.builder import F32, F64, I1, I32, Function, Operand, Value
from pliant.backends.llvm.polynomials import evaluate

# The largest error measured, rounded up, in units in the last place, for float32 and float64 on a processor with
# fused multiply-add. None marks a call to the C library, which has that library's accuracy.
ULP_BOUNDS: dict[str, tuple[float | None, float | None]] = {
    "acos": (None, None),
    "acosh": (None, None),
    "asin": (None, None),
    "asinh": (None, None),
    "atan": (1.5, None),
    "atan2": (2.0, None),
    "atanh": (None, None),
    "cos": (1.6, None),
    "cosh": (None, None),
    "erf": (2.0, None),
    "erfc": (None, None),
    "exp": (1.0, 1.0),
    "exp2": (1.0, 1.0),
    "expm1": (1.6, 2.0),
    "fmod": (None, None),
    "hypot": (1.3, 1.3),
    "lgamma": (None, None),
    "log": (1.3, 1.0),
    "log10": (0.51, None),
    "log1p": (1.8, 1.6),
    "log2": (0.51, None),
    "pow": (0.7, None),
    "sigmoid": (2.5, 2.5),
    "sin": (1.6, None),
    "sinh": (None, None),
    "tan": (4.0, None),
    "tanh": (2.6, 2.6),
}
FUNCTIONS = frozenset(ULP_BOUNDS)
_BINARY = frozenset({"atan2", "fmod", "hypot", "pow"})

_LN2 = math.log(2)
_LOG2_E = 1 / _LN2
# Three float32 numbers whose sum is pi / 2 to 72 bits.
_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
# Beyond this, an angle reduced in float32 may leave the interval of the polynomials.
_LARGEST_FAST_ANGLE = 2.0**20


@dataclass(frozen=True)
class _Format:
    """The layout of a float type, and the constants that depend on its precision."""

    fraction_bits: int
    bias: int
    # The first part is short enough that its product with any exponent is exact.
    ln2: tuple[float, float]
    expm1: tuple[float, ...]
    exp2: tuple[float, ...]


_FORMATS = {
    F32.name: _Format(23, 127, (0.693145751953125, 1.4286068203094173e-06), polynomials.EXPM1_32, polynomials.EXP2_32),
    F64.name: _Format(
        52, 1023, (0.6931471803691238, 1.9082149292705877e-10), polynomials.EXPM1_64, polynomials.EXP2_64
    ),
}


def apply_function(name: str, *operands: Value) -> Value:
    """Emit one of `FUNCTIONS` on float32 or float64 operands of one type."""
    if name not in FUNCTIONS:
        raise ValueError(f"no vector function is named {name!r}: choose from {sorted(FUNCTIONS)}")
    arity = 2 if name in _BINARY else 1
    if len(operands) != arity or operands[0].type.name not in _FORMATS:
        given = ", ".join(str(operand.type) for operand in operands)
        raise TypeError(f"{name} takes {arity} float32 or float64 operands, got ({given})")
    values = operands[0].function.unify(*operands)
    if name in _ANY_PRECISION:
        return _ANY_PRECISION[name](*values)
    if name in _SINGLE_PRECISION and values[0].type.element == F32:
        return _SINGLE_PRECISION[name](*values)
    return _call_library(name, *values)


def exp_weight(x: Value) -> Value:
    """Emit a cheaper `exp` for softmax weights, where x is at most about 0 or is NaN.

    The error is 2.5 units in the last place plus less than the rounding of x itself causes.
    Results below the smallest normal number may become 0.
    """
    form = _format(x)
    x = x.function.maximum(-form.bias * _LN2, x)
    whole, exponent = _round_product(x, _LOG2_E, form.bias)
    return evaluate((1, *form.exp2), _fma(x, _LOG2_E, -whole)) * _power_of_two(exponent, x)


def _call_library(name: str, *operands: Value) -> Value:
    """Call the C library on each lane, through one looping function per module, name and type."""
    caller, type = operands[0].function, operands[0].type
    if caller.math_library is not None:
        return caller.math_library(name, *operands)
    symbol = f"{name}f" if type.element == F32 else name
    if type.lanes == 1:
        return caller.call(symbol, type, *operands)
    looping = f"lanes.{name}.{type.suffix}"
    if looping not in caller.helpers:
        function = caller.helpers[looping] = Function(looping, type, [type] * len(operands))
        slots = [function.variable(argument).slot for argument in function.arguments]
        with function.loop(0, type.lanes) as lane:
            places = [function.offset(slot, lane, type.element) for slot in slots]
            scalars = [function.load(type.element, place) for place in places]
            function.store(function.call(symbol, type.element, *scalars), places[0])
        function.return_(function.load(type, slots[0]))
    return caller.call(looping, type, *operands)


# Bits and pieces


def _format(x: Value) -> _Format:
    return _FORMATS[x.type.name]


def _fma(left: Value, right: Operand, addend: Operand) -> Value:
    return left.function.fused_multiply_add(left, right, addend)


def _bits(x: Value) -> Value:
    return x.function.bitcast(x, x.type.as_integer)


def _copy_sign(magnitude: Value, sign: Value) -> Value:
    return magnitude.function.intrinsic("copysign", magnitude, sign)


def _flip_sign(x: Value, flags: Value) -> Value:
    """Negate the lanes where the top bit of the integer `flags` is set."""
    return x.function.bitcast(_bits(x) ^ (flags & (1 << (x.type.bits - 1))), x.type)


def _clamp(x: Value, low: float, high: float) -> Value:
    """Clamp, keeping NaN."""
    return x.function.maximum(low, x.function.minimum(high, x))


def _round_product(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """Round `x * factor`. Return it, and an integer whose low bits hold it plus `offset`."""
    # Numbers of this size are one apart, so the addition itself rounds.
    shift = 1.5 * 2.0 ** _format(x).fraction_bits + offset
    shifted = _fma(x, factor, shift)
    return shifted - shift, _bits(shifted)


def _power_of_two(exponent: Value, like: Value) -> Value:
    """Return the float whose exponent field is the low bits of `exponent`. A field of 0 gives 0."""
    return like.function.bitcast(exponent << _format(like).fraction_bits, like.type)


# Exponentials


def _remove_ln2(x: Value, multiple: Value) -> Value:
    high, low = _format(x).ln2
    return _fma(multiple, -low, _fma(multiple, -high, x))


def _expm1_near_zero(x: Value) -> Value:
    return _fma(x * x, evaluate(_format(x).expm1, x), x)


def _scaled_exp(reduced: Value, exponent: Value) -> Value:
    """Return exp(reduced) times a power of two, whose `exponent` carries the bias twice.

    Two factors reach the subnormals and infinity with one rounding. The least exponent makes both
    0, which spares very negative arguments the processor's slow handling of underflow.
    """
    near_one = evaluate((1, 1, *_format(reduced).expm1), reduced)
    half = reduced.function.binary("lshr", exponent, 1)
    return near_one * _power_of_two(half, reduced) * _power_of_two(exponent - half, reduced)


def _exp(x: Value) -> Value:
    bias = _format(x).bias
    x = _clamp(x, -2 * bias * _LN2, (bias + 2) * _LN2)
    whole, exponent = _round_product(x, _LOG2_E, 2 * bias)
    return _scaled_exp(_remove_ln2(x, whole), exponent)


def _exp2(x: Value) -> Value:
    bias = _format(x).bias
    x = _clamp(x, -2 * bias, bias + 2)
    whole, exponent = _round_product(x, 1.0, 2 * bias)
    return _scaled_exp((x - whole) * _LN2, exponent)


def _moderate_expm1(x: Value, halvings: int = 0) -> Value:
    """Return expm1(x) / 2**halvings, for x whose exponential is a normal number after halving."""
    whole, exponent = _round_product(x, _LOG2_E, _format(x).bias - halvings)
    power = _power_of_two(exponent, x)
    return _fma(power, _expm1_near_zero(_remove_ln2(x, whole)), power - 0.5**halvings)


def _expm1(x: Value) -> Value:
    form = _format(x)
    # The power of two may overflow when the result does not, so compute a quarter of the result.
    quarter = _moderate_expm1(_clamp(x, -form.fraction_bits, (form.bias + 2) * _LN2), halvings=2)
    return x.function.select(abs(x) < 2.0 ** -(form.fraction_bits + 2), x, quarter * 4)


def _tanh(x: Value) -> Value:
    magnitude = x.function.minimum(_format(x).fraction_bits / 2, abs(x))
    growth = _moderate_expm1(magnitude + magnitude)
    return _copy_sign(growth / (growth + 2), x)


def _sigmoid(x: Value) -> Value:
    decay = _exp(-abs(x))
    return x.function.select(x < 0, decay, 1) / (decay + 1)


def _erf(x: Value) -> Value:
    # -log(1 - erf(x)) is nearly a parabola, so one polynomial serves up to where erf rounds to 1.
    magnitude = x.function.minimum(4, abs(x))
    exponent = _fma(-magnitude, evaluate(polynomials.ERF_32, magnitude), -magnitude)
    return _copy_sign(_moderate_expm1(exponent), x)


# Logarithms


def _split_normal(x: Value) -> tuple[Value, Value]:
    """Return (m, k) with x = m * 2**k and m within a factor sqrt(2) of 1, for a normal x > 0."""
    function, places = x.function, _format(x).fraction_bits
    exponent = (_bits(x) - _bits(function.constant(x.type, math.sqrt(0.5)))) >> places
    return function.bitcast(_bits(x) - (exponent << places), x.type), exponent


def _log_exponent(x: Value, exponent: Value) -> Value:
    """Return `exponent` for a finite x > 0, and otherwise the logarithm of x, which absorbs sums."""
    select = x.function.select
    outside = select(x == 0, x.function.constant(x.type, -math.inf), math.nan)
    return select(x > 0, select(x == math.inf, math.inf, exponent), outside)


def split(x: Value) -> tuple[Value, Value]:
    """Return finite f and a float k such that log2(x) = log2(1 + f) + k, for any x."""
    function, form = x.function, _format(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    mantissa, exponent = _split_normal(function.select(subnormal, x * 2.0**form.fraction_bits, x))
    exponent = function.select(subnormal, exponent - form.fraction_bits, exponent)
    return mantissa - 1, _log_exponent(x, _as_float(exponent, x))


def _as_float(exponent: Value, like: Value) -> Value:
    # AVX2 cannot convert 64-bit integers.
    return like.function.cast(like.function.cast(exponent, I32), like.type)


def _join_log(fraction: Value, exponent: Value) -> Value:
    """Return log(1 + fraction) + exponent * log(2)."""
    high, low = _format(fraction).ln2
    if fraction.type.element == F32:
        rest = _fma(fraction * fraction, evaluate(polynomials.LOG1P_32, fraction), exponent * low)
    else:
        # log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - f s.
        ratio = fraction / (fraction + 2)
        square = ratio * ratio
        series = _fma(square, evaluate(polynomials.ATANH_64, square), -fraction)
        rest = _fma(ratio, series, exponent * low)
    return _fma(exponent, high, fraction + rest)


def _log(x: Value) -> Value:
    return _join_log(*split(x))


def _log1p(x: Value) -> Value:
    function = x.function
    total = x + 1
    mantissa, exponent = _split_normal(total)
    # What rounding took from the sum goes back in, at the scale of the mantissa.
    lost = function.select(x < 2.0 ** _format(x).fraction_bits, x - (total - 1), 0)
    inverse = _power_of_two(function.maximum(_format(x).bias - exponent, 0), x)
    fraction = function.select(total > 0, _fma(lost, inverse, mantissa - 1), 0)
    return _copy_sign(_join_log(fraction, _log_exponent(total, _as_float(exponent, x))), x)


def _wide_log2(x: Value) -> Value:
    """Return the logarithm of a float32 as a float64 that is right to 33 bits."""
    fraction, exponent = (x.function.cast(part, F64) for part in split(x))
    return _fma(fraction, evaluate(polynomials.POW_LOG2, fraction), exponent)


def _log2(x: Value) -> Value:
    return x.function.cast(_wide_log2(x), F32)


def _log10(x: Value) -> Value:
    return x.function.cast(_wide_log2(x) * math.log10(2), F32)


def _pow(x: Value, y: Value) -> Value:
    function, select = x.function, x.function.select
    # An error in the logarithm grows with y, so the work is done in float64.
    logarithm = _clamp(_wide_log2(abs(x)) * function.cast(y, F64), -200, 200)
    whole, exponent = _round_product(logarithm, 1.0, _format(logarithm).bias)
    near_one = evaluate((1, *polynomials.POW_EXP2), logarithm - whole)
    result = function.cast(near_one * _power_of_two(exponent, near_one), F32)
    # These are the cases where the product above is zero times infinity or NaN.
    result = select((y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf)), 1, result)
    integer = function.intrinsic("trunc", y) == y
    odd = integer & (function.intrinsic("trunc", y * 0.5) != y * 0.5)
    result = select(odd, _copy_sign(result, x), result)
    return select((x < 0) & (x > -math.inf) & ~integer, math.nan, result)


# Angles and lengths


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """Write |x| as r + n pi / 2. Return sin(r), cos(r) and an integer with the low bits of n."""
    rest = abs(x)
    whole, turns = _round_product(rest, 2 / math.pi)
    for part in _HALF_PI:
        # The cancellation needs the exact product, even where the processor has to emulate it.
        rest = x.function.intrinsic("fma", whole, x.function.constant(x.type, -part), rest)
    square = rest * rest
    sine = _fma(rest * square, evaluate(polynomials.SIN_32, square), rest)
    return sine, evaluate((1, *polynomials.COS_32), square), turns


def _redo_huge_angles(name: str, x: Value, fast: Value) -> Value:
    """Replace the lanes of `fast` whose angle is too large for `_quarter_turns`."""
    function = x.function
    huge = abs(x) > _LARGEST_FAST_ANGLE
    any_huge = huge if x.type.lanes == 1 else function.intrinsic("vector.reduce.or", huge, result=I1)
    result = function.variable(fast)
    with function.when(any_huge):
        result.set(function.select(huge, _call_library(name, x), fast))
    return result.get()


def _sin(x: Value) -> Value:
    sine, cosine, turns = _quarter_turns(x)
    chosen = x.function.select((turns & 1) == 0, sine, cosine)
    return _redo_huge_angles("sin", x, _flip_sign(chosen, (turns << 30) ^ _bits(x)))


def _cos(x: Value) -> Value:
    sine, cosine, turns = _quarter_turns(x)
    chosen = x.function.select((turns & 1) == 0, cosine, sine)
    return _redo_huge_angles("cos", x, _flip_sign(chosen, (turns + 1) << 30))


def _tan(x: Value) -> Value:
    sine, cosine, turns = _quarter_turns(x)
    even = (turns & 1) == 0
    ratio = x.function.select(even, sine, cosine) / x.function.select(even, cosine, sine)
    return _redo_huge_angles("tan", x, _flip_sign(ratio, (turns << 31) ^ _bits(x)))


def _atan2(y: Value, x: Value) -> Value:
    select = x.function.select
    height, width = abs(y), abs(x)
    steep = height > width
    ratio = select(steep, width, height) / select(steep, height, width)
    # Equal sides include 0 / 0 and infinity / infinity.
    ratio = select(height == width, x.function.cast(height != 0, x.type), ratio)
    square = ratio * ratio
    angle = _fma(ratio * square, evaluate(polynomials.ATAN_32, square), ratio)
    # The answer is the angle added to, or taken from, 0, 1 or 2 right angles.
    behind = _bits(x) < 0
    right_angles = select(steep, 1, x.function.cast(behind, x.type) * 2)
    angle = _fma(right_angles, _HALF_PI[1], select(steep ^ behind, -angle, angle))
    return _copy_sign(_fma(right_angles, _HALF_PI[0], angle), y)


def _atan(x: Value) -> Value:
    return _atan2(x, x.function.constant(x.type, 1))


def _hypot(x: Value, y: Value) -> Value:
    function, form = x.function, _format(x)
    x, y = abs(x), abs(y)
    # Scaling the longer side to about 1 keeps the squares from overflowing or vanishing.
    exponent = function.maximum(_bits(x), _bits(y)) >> form.fraction_bits
    exponent = function.maximum(function.minimum(exponent, 2 * form.bias - 1), 1)
    inverse = _power_of_two(2 * form.bias - exponent, x)
    across, up = x * inverse, y * inverse
    length = function.intrinsic("sqrt", _fma(across, across, up * up)) * _power_of_two(exponent, x)
    return function.select((x == math.inf) | (y == math.inf), math.inf, length)


_ANY_PRECISION: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "hypot": _hypot,
    "log": _log,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
}
_SINGLE_PRECISION: dict[str, Callable[..., Value]] = {
    "atan": _atan,
    "atan2": _atan2,
    "cos": _cos,
    "erf": _erf,
    "log10": _log10,
    "log2": _log2,
    "pow": _pow,
    "sin": _sin,
    "tan": _tan,
}
