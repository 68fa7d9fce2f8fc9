"""The functions that the CPU takes from the C library, which a GPU does not have.

The others come from `llvm/vector_math.py`. These work in float64, and round once at the end for float32. Their
polynomials are Taylor series. A *pair* is a float64 and a much smaller one, whose sum is a more exact number.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction

from pliant.backends.llvm import vector_math
from pliant.backends.llvm.builder import F64, I32, I64, POINTER, Operand, Type, Value
from pliant.backends.llvm.polynomials import evaluate

_Pair = tuple[Value, Value]

_I128 = Type("i128")
# The first part is short enough that its product with any exponent is exact.
_LN2 = (0.6931471803691238, 1.9082149292705877e-10)
_LOG2_E = (1.4426950408889634, 2.0355273740931033e-17)
_LOG10_E = (0.4342944819032518, 1.098319650216765e-17)
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)
_LARGEST_FAST_ANGLE = 2.0**30
# The 64-bit words of 2 / pi that the largest angle needs, after one of zeros for the smallest.
_WORDS = 21
# The step of the trapezoid rule for `erfc`, whose error is about exp(-(pi / step) ** 2).
_STEP = 0.5


def apply_function(name: str, *operands: Value) -> Value:
    """Emit the C library's function `name` on float32 or float64 operands."""
    function = operands[0].function
    return function.cast(_FUNCTIONS[name](*(function.cast(operand, F64) for operand in operands)), operands[0].type)


def _fma(left: Value, right: Operand, addend: Operand) -> Value:
    return left.function.intrinsic("fma", *left.function.unify(left, right, addend))


def _select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return condition.function.select(condition, if_true, if_false)


def _instruction(name: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].function.intrinsic(name, *operands)


_sqrt, _round, _trunc, _copy_sign = map(_instruction, ("sqrt", "roundeven", "trunc", "copysign"))
_exp, _expm1, _log, _log1p = (
    functools.partial(vector_math.apply_function, name) for name in ("exp", "expm1", "log", "log1p")
)


def _exact_sum(larger: Value, smaller: Value) -> _Pair:
    total = larger + smaller
    return total, smaller - (total - larger)


def _times(pair: _Pair, high: Operand, low: Operand) -> _Pair:
    product = pair[0] * high
    return product, _fma(pair[0], low, _fma(pair[1], high, _fma(pair[0], high, -product)))


# Logarithms and powers


def _log_pair(x: Value) -> _Pair:
    """The logarithm of a finite x > 0, right to about 65 bits."""
    fraction, exponent = vector_math.split(x)
    # log(1 + f) = 2 atanh(s) for s = f / (2 + f).
    divisor = _exact_sum(x.function.constant(F64, 2), fraction)
    high = fraction / divisor[0]
    ratio = high, _fma(-high, divisor[1], _fma(-high, divisor[0], fraction)) / divisor[0]
    square = _times(ratio, *ratio)
    third = x.function.constant(F64, 1 / 3)
    series = _exact_sum(third, square[0] * evaluate([1 / k for k in range(5, 29, 2)], square[0]))
    cubic = _times(_times(square, *ratio), series[0], series[1] + float(Fraction(1, 3) - Fraction(1 / 3)))
    half, lost = _exact_sum(high, cubic[0])
    total, rest = _exact_sum(exponent * _LN2[0], half * 2)
    return _exact_sum(total, _fma(exponent, _LN2[1], _fma(lost + ratio[1] + cubic[1], 2, rest)))


def _scaled_log(factor: tuple[float, float], x: Value) -> Value:
    high, low = _times(_log_pair(x), *factor)
    return _select((x > 0) & (x < math.inf), high + low, _log(x))


def _exp_pair(high: Value, low: Value) -> Value:
    """The exponential of a pair whose size is at most 800."""
    function, whole = high.function, _round(high * _LOG2_E[0])
    reduced, small = _fma(whole, -_LN2[0], high), _fma(whole, -_LN2[1], low)
    reduced, small = _exact_sum(reduced, small)
    curve = reduced * reduced * evaluate([1 / math.factorial(k) for k in range(2, 15)], reduced)
    line, lost = _exact_sum(function.constant(F64, 1), reduced)
    # Two factors reach the subnormals and infinity.
    exponent = function.cast(whole, I64)
    first, second = (function.bitcast((part + 1023) << 52, F64) for part in (exponent >> 1, exponent - (exponent >> 1)))
    return (line + (curve + _fma(small, line, lost))) * first * second


def _pow(x: Value, y: Value) -> Value:
    size = abs(x)
    high, low = _times(_log_pair(size), y, 0)
    is_plain = (size > 0) & (size < math.inf) & (abs(high) < 800)
    result = _select(is_plain, _exp_pair(high, low), _select((size > 1) == (y > 0), math.inf, 0.0))
    result = _select((x != x) | (y != y), math.nan, result)
    result = _select((y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf)), 1, result)
    is_whole = _trunc(y) == y
    result = _select(is_whole & (_trunc(y * 0.5) != y * 0.5), _copy_sign(result, x), result)
    return _select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)


# Angles


@functools.cache
def _words_of_two_over_pi() -> list[int]:
    """By Machin's formula, in integers."""
    one = 1 << (64 * _WORDS + 64)

    def arctangent(inverse: int) -> int:
        return sum((-1) ** k * (one // inverse ** (2 * k + 1) // (2 * k + 1)) for k in range(16 * _WORDS))

    bits = (one << (64 * _WORDS - 63)) // (16 * arctangent(5) - 4 * arctangent(239))
    return [I64.wrapped(bits >> (64 * place)) for place in reversed(range(_WORDS))]


def _reduce_huge(size: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: multiply by just those bits of 2 / pi that decide the quadrant and the rest."""
    function, bits = size.function, size.function.bitcast(size, I64)
    words = ", ".join(f"i64 {word}" for word in _words_of_two_over_pi())
    function.declarations["two_over_pi"] = f"@two_over_pi = private addrspace(1) constant [{_WORDS} x i64] [{words}]"
    table = function.emit(POINTER, "addrspacecast ptr addrspace(1) @two_over_pi to ptr")
    # The angle is an integer times 2 ** (field - 1075). Earlier bits than these add only whole turns.
    start = (bits >> 52) - 1075 + 62
    loaded = [function.load(I64, function.offset(table, (start >> 6) + step, I64)) for step in range(4)]
    window = [function.intrinsic("fshl", *loaded[step : step + 2], start & 63) for step in range(3)]
    mantissa, first, second, third = (
        function.cast(word, _I128, signed=False) for word in (bits & (2**52 - 1) | 2**52, *window)
    )
    turns = (mantissa * first << 64) + mantissa * second + function.binary("lshr", mantissa * third, 64)
    # The top two bits count right angles. The others, taken as signed, are what is left beyond the nearest.
    rest = turns << 2
    high = function.cast(function.cast(rest >> 64, I64), F64)
    low = function.cast(function.cast(rest, I64), F64, signed=False)
    return _fma(low, 2.0**-64, high) * (_HALF_PI[0] * 2.0**-64), function.cast((turns + 2**125) >> 126, I32)


def _sine_and_cosine(rest: Value) -> _Pair:
    square = rest * rest
    odd, even = ([(-1) ** (k // 2) / math.factorial(k) for k in range(first, 19, 2)] for first in (3, 0))
    return _fma(rest * square, evaluate(odd, square), rest), evaluate(even, square)


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """Write |x| as r + n pi / 2. Return sin(r), cos(r) and an integer with the low bits of n."""
    function, size = x.function, abs(x)
    whole = _round(size * (2 / math.pi))
    rest = function.variable(functools.reduce(lambda total, part: _fma(whole, -part, total), _HALF_PI, size))
    turns = function.variable(function.cast(whole, I32))
    with function.when((size > _LARGEST_FAST_ANGLE) & (size < math.inf)):
        for variable, value in zip((rest, turns), _reduce_huge(size)):
            variable.set(value)
    return *_sine_and_cosine(rest.get()), turns.get()


def _turned_sine(x: Value, extra_turns: int) -> Value:
    sine, cosine, turns = _quarter_turns(x)
    chosen = _select((turns + extra_turns) & 1 == 0, sine, cosine)
    return _select((turns + extra_turns) & 2 == 0, chosen, -chosen)


def _odd(value: Value, x: Value) -> Value:
    """An odd function at x, from its `value` at |x|."""
    return _select(x.function.bitcast(x, I64) < 0, -value, value)


def _tan(x: Value) -> Value:
    sine, cosine, turns = _quarter_turns(x)
    is_even = turns & 1 == 0
    return _odd(_select(is_even, sine, -cosine) / _select(is_even, cosine, sine), x)


def _atan2(y: Value, x: Value) -> Value:
    function, height, width = x.function, abs(y), abs(x)
    is_steep = height > width
    ratio = _select(is_steep, width, height) / _select(is_steep, height, width)
    # Equal sides include 0 / 0 and infinity / infinity.
    ratio = _select(height == width, function.cast(height != 0, F64), ratio)
    is_far = ratio > math.tan(math.pi / 8)
    ratio = _select(is_far, (ratio - 1) / (ratio + 1), ratio)
    square = ratio * ratio
    angle = _fma(ratio * square, evaluate([(-1) ** k / (2 * k + 1) for k in range(1, 21)], square), ratio)
    # The answer is that angle added to, or taken from, a multiple of half a right angle.
    is_behind = function.bitcast(x, I64) < 0
    sign = _select(is_steep ^ is_behind, -1.0, 1.0)
    right_angles = _fma(sign, _select(is_far, 0.5, 0.0), _select(is_steep, 1.0, _select(is_behind, 2.0, 0.0)))
    return _copy_sign(_fma(right_angles, _HALF_PI[0], _fma(right_angles, _HALF_PI[1], sign * angle)), y)


def _other_side(x: Value) -> Value:
    return _sqrt((1 - x) * (1 + x))


# Hyperbolic functions. Beyond some size each is a plain exponential or logarithm, which does not overflow too soon.


def _half_exp(size: Value) -> Value:
    root = _exp(size * 0.5)
    return root * 0.5 * root


def _sinh(x: Value) -> Value:
    growth = _expm1(abs(x))
    return _copy_sign(_select(abs(x) > 700, _half_exp(abs(x)), (growth + growth / (growth + 1)) * 0.5), x)


def _cosh(x: Value) -> Value:
    power = _exp(abs(x))
    return _select(abs(x) > 700, _half_exp(abs(x)), (power + 1 / power) * 0.5)


def _log_of_sum(size: Value, excess: Value) -> Value:
    """log(1 + excess), where that is the logarithm of twice a large `size`."""
    is_large = size > 2.0**28
    return _log1p(_select(is_large, size - 1, excess)) + _select(is_large, math.log(2), 0.0)


def _asinh(x: Value) -> Value:
    return _copy_sign(_log_of_sum(abs(x), abs(x) + x * x / (1 + _sqrt(_fma(x, x, 1)))), x)


def _acosh(x: Value) -> Value:
    return _select(x < 1, math.nan, _log_of_sum(x, (x - 1) + _sqrt((x - 1) * (x + 1))))


def _atanh(x: Value) -> Value:
    return _copy_sign(_log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)


# The error function


def _erf_below_one(x: Value) -> Value:
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(19)]
    return x * evaluate(terms, x * x)


def _erfc_above_half(size: Value) -> Value:
    """The trapezoid rule on its integral over the real line, with the residue at the pole (Chiarella and Reichel)."""
    size = size.function.minimum(30, size)
    square = size * size
    total = 0.5 / square
    for node in (k * _STEP for k in range(13, 0, -1)):
        total = total + math.exp(-node * node) / (square + node * node)
    scale = size * total * (2 * _STEP / math.pi)
    result = _fma(scale, _fma(-size, size, square), scale) * _exp(-square)
    return result - _select(size < math.pi / _STEP, 2 / _expm1(size * (2 * math.pi / _STEP)), 0)


def _erf(x: Value) -> Value:
    return _select(abs(x) < 1, _erf_below_one(x), _copy_sign(1 - _erfc_above_half(abs(x)), x))


def _erfc(x: Value) -> Value:
    tail = _erfc_above_half(abs(x))
    return _select(abs(x) < 0.5, 1 - _erf_below_one(x), _select(x < 0, 2 - tail, tail))


# The rest


def _lgamma_of_size(size: Value) -> Value:
    from scipy.special import bernoulli, zetac

    # Below 10, step to within a half of 2, where the series converges fast and the zeros at 1 and 2 are exact.
    whole, factors = _round(size), size.function.constant(F64, 1)
    offset = size - whole
    for step in range(2, 10):
        factors = _select(whole > step, factors * (offset + step), factors)
    terms = [1 - 0.5772156649015329, *((-1) ** k * float(zetac(k)) / k for k in range(2, 29))]
    steps = _log(_select(whole == 0, size * (size + 1), _select(whole == 1, size, factors)))
    near = _fma(offset, evaluate(terms, offset), _select(whole < 2, -steps, steps))
    terms = [float(number) / (k * (k - 1)) for k, number in enumerate(bernoulli(16)) if k and k % 2 == 0]
    stirling = evaluate(terms, 1 / (size * size)) / size + (math.log(2 * math.pi) - 1) / 2
    return _select(size < 10, near, _fma(size - 0.5, _log(size) - 1, stirling))


def _lgamma(x: Value) -> Value:
    size = abs(x)
    result, angle = _lgamma_of_size(size), abs(size - _round(size))
    is_far = angle > 0.25
    sine, cosine = _sine_and_cosine(_select(is_far, 0.5 - angle, angle) * math.pi)
    reflected = -_log(size * _select(is_far, cosine, sine) / math.pi) - result
    is_pole = (size == math.inf) | ((x < 0) & (angle == 0))
    # Next to zero the two sides agree, and the product above would underflow.
    return _select(is_pole, math.inf, _select(x < -(2.0**-70), reflected, result))


def _fmod(x: Value, y: Value) -> Value:
    """Long division by digits of 40 bits. Every step is exact."""
    function, divisor = x.function, abs(y)
    is_defined = (abs(x) < math.inf) & (divisor > 0)
    rest = function.variable(_select(is_defined, abs(x), math.nan))
    with function.forever() as digits:
        digits.break_if(~(rest.get() >= divisor))
        unit = function.variable(divisor)
        with function.forever() as scaling:
            scaling.break_if(unit.get() * 2.0**40 > rest.get())
            unit.set(unit.get() * 2.0**40)
        left = _fma(-_trunc(rest.get() / unit.get()), unit.get(), rest.get())
        rest.set(_select(left < 0, left + unit.get(), left))
    return _copy_sign(rest.get(), x)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "acos": lambda x: _atan2(_other_side(x), x),
    "acosh": _acosh,
    "asin": lambda x: _atan2(x, _other_side(x)),
    "asinh": _asinh,
    "atan": lambda x: _atan2(x, x.function.constant(F64, 1)),
    "atan2": _atan2,
    "atanh": _atanh,
    "cos": lambda x: _turned_sine(x, 1),
    "cosh": _cosh,
    "erf": _erf,
    "erfc": _erfc,
    "fmod": _fmod,
    "lgamma": _lgamma,
    "log10": functools.partial(_scaled_log, _LOG10_E),
    "log2": functools.partial(_scaled_log, _LOG2_E),
    "pow": _pow,
    "sin": lambda x: _odd(_turned_sine(x, 0), x),
    "sinh": _sinh,
    "tan": _tan,
}
