"""Complex functions of analysis as expressions in real and imaginary parts, so that they fuse.

None overflows on the way to a result that fits, and the sign of a zero chooses the side of a branch cut. The inverse
functions follow Kahan, "Branch cuts for complex elementary functions" (1987).
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pliant.scalar import Pair, Scalar, constant, operation, select
from pliant.scalar.pairs import is_zero

# Beyond this, `exp(-2 * x)` is lost against 1 in any precision, while `exp(x)` is still far from overflowing.
_LARGE_EXPONENT = 40.0


def _choose(condition: Scalar, if_true: float, if_false: Scalar) -> Scalar:
    return select(condition, constant(if_true, if_false.dtype), if_false)


def _real(value: float, like: Pair) -> Pair:
    return Pair(constant(value, like.real.dtype), constant(0, like.real.dtype))


def _plus(z: Pair, value: float) -> Pair:
    return Pair(z.real + value, z.imag)


def _scaled(z: Pair, factor: float) -> Pair:
    return Pair(z.real * factor, z.imag * factor)


def _times(wave: Scalar, growth: Scalar, more_growth: Scalar) -> Scalar:
    """A sine or cosine times a growth that is split in two, since it may overflow where the product does not."""
    return select(wave.equals(0), wave, wave * growth * more_growth)


def _rotated(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """`-i * function(i * z)`, which turns an odd hyperbolic function into the circular one, and back."""

    def rotated(z: Pair) -> Pair:
        result = function(Pair(-z.imag, z.real))
        return Pair(result.imag, -result.real)

    return rotated


def exp(z: Pair) -> Pair:
    """The exponential."""
    if is_zero(z.imag):
        return Pair(operation("exp", z.real), z.imag)
    waves = operation("cos", z.imag), operation("sin", z.imag)
    if is_zero(z.real):
        return Pair(*waves)
    is_large = z.real > _LARGE_EXPONENT
    growth = operation("exp", select(is_large, z.real * 0.5, z.real))
    return Pair(*(_times(wave, growth, _choose(~is_large, 1, growth)) for wave in waves))


def exp2(z: Pair) -> Pair:
    """2 to the power of `z`."""
    return exp(_scaled(z, math.log(2)))


def expm1(z: Pair) -> Pair:
    """`exp(z) - 1`."""
    whole, half_sine = exp(z), operation("sin", z.imag * 0.5)
    near_zero = operation("expm1", z.real) * operation("cos", z.imag) - 2 * half_sine * half_sine
    return Pair(select(abs(z.real) < 1, near_zero, whole.real - 1), whole.imag)


def log(z: Pair) -> Pair:
    """The principal logarithm."""
    larger, smaller = (operation(extreme, abs(z.real), abs(z.imag)) for extreme in ("maximum", "minimum"))
    is_near_one = (larger > 0.5) & (larger < 2)
    ratio = _choose(larger.equals(smaller), 1, smaller / larger)
    excess = select(is_near_one, (larger - 1) * (larger + 1) + smaller * smaller, ratio * ratio)
    log_length = operation("log", _choose(is_near_one, 1, larger)) + 0.5 * operation("log1p", excess)
    return Pair(log_length, operation("atan2", z.imag, z.real))


def log2(z: Pair) -> Pair:
    """The principal logarithm to base 2."""
    return _scaled(log(z), 1 / math.log(2))


def log10(z: Pair) -> Pair:
    """The principal logarithm to base 10."""
    return _scaled(log(z), 1 / math.log(10))


def log1p(z: Pair) -> Pair:
    """`log(1 + z)`."""
    whole = log(_plus(z, 1))
    near_zero = 0.5 * operation("log1p", z.real * (z.real + 2) + z.imag * z.imag)
    return Pair(select(abs(z.real) + abs(z.imag) < 0.5, near_zero, whole.real), whole.imag)


def sqrt(z: Pair) -> Pair:
    """The principal square root."""
    across, up = abs(z.real), abs(z.imag)
    # Scaling by a square keeps the sum below from overflowing, and from losing bits among the subnormal numbers.
    is_tiny = across + up < float(np.finfo(across.dtype).tiny)
    scale = _choose(is_tiny, 2.0**32, _choose(across + up > 1, 0.5, constant(1, across.dtype)))
    x, y = across * (scale * scale), up * (scale * scale)
    larger = _choose(up.equals(math.inf), math.inf, operation("sqrt", (x + operation("hypot", x, y)) * 0.5) / scale)
    smaller = select(up.equals(0) | up.equals(math.inf), up, up / (2 * larger))
    is_left = z.real < 0
    return Pair(select(is_left, smaller, larger), operation("copysign", select(is_left, larger, smaller), z.imag))


def power(base: Pair, exponent: Pair) -> Pair:
    """The principal value of `base ** exponent`."""
    zero = _real(0, base)
    result = select(base.equals(zero) & (exponent.real > 0), zero, exp(exponent * log(base)))
    return select(exponent.equals(zero), _real(1, base), result)


def sigmoid(z: Pair) -> Pair:
    """`1 / (1 + exp(-z))`."""
    is_left = z.real < 0
    small = exp(select(is_left, z, -z))
    return select(is_left, small, _real(1, z)) / _plus(small, 1)


def _hyperbolic(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """`sinh(abs(x))` and `cosh(x)`, each divided by the third result so that neither overflows."""
    is_large = abs(x) > _LARGE_EXPONENT
    excess = operation("expm1", select(is_large, abs(x) * 0.5, abs(x)))
    growth = excess + 1
    odd, even = select(is_large, growth, excess + excess / growth), select(is_large, growth, growth + 1 / growth)
    return odd * 0.5, even * 0.5, _choose(~is_large, 1, growth)


def sinh(z: Pair) -> Pair:
    """The hyperbolic sine."""
    odd, even, scale = _hyperbolic(z.real)
    cosine = operation("cos", z.imag) * operation("copysign", 1, z.real)
    return Pair(_times(cosine, odd, scale), _times(operation("sin", z.imag), even, scale))


def cosh(z: Pair) -> Pair:
    """The hyperbolic cosine."""
    odd, even, scale = _hyperbolic(z.real)
    sine = operation("sin", z.imag) * operation("copysign", 1, z.real)
    return Pair(_times(operation("cos", z.imag), even, scale), _times(sine, odd, scale))


def tanh(z: Pair) -> Pair:
    """The hyperbolic tangent, in terms of `exp(-2 * abs(x))`, which cannot overflow."""
    decay, excess = (operation(name, -2 * abs(z.real)) for name in ("exp", "expm1"))
    weighted_cosine = 4 * decay * operation("cos", z.imag)
    denominator = excess * excess + weighted_cosine * operation("cos", z.imag)
    real = operation("copysign", excess * (excess + 2), z.real)
    return Pair(real / denominator, weighted_cosine * operation("sin", z.imag) / denominator)


def cos(z: Pair) -> Pair:
    """The cosine."""
    return cosh(Pair(-z.imag, z.real))


def _asinh_of_dot(left: Pair, right: Pair) -> Scalar:
    """The inverse hyperbolic sine of a dot product, which may itself overflow."""
    dot = left.real * right.real + left.imag * right.imag
    quarter = left.real * 0.25 * right.real + left.imag * 0.25 * right.imag
    far = operation("copysign", operation("log", abs(quarter)) + math.log(8), quarter)
    return select(abs(dot) < math.inf, operation("asinh", dot), far)


def asin(z: Pair) -> Pair:
    """The principal inverse sine."""
    below, above = sqrt(_plus(-z, 1)), sqrt(_plus(z, 1))
    real = operation("atan2", z.real * 0.25, (_scaled(below, 0.25) * above).real)
    return Pair(real, _asinh_of_dot(below, Pair(above.imag, -above.real)))


def acos(z: Pair) -> Pair:
    """The principal inverse cosine."""
    below, above = sqrt(_plus(-z, 1)), sqrt(_plus(z, 1))
    return Pair(2 * operation("atan2", below.real, above.real), _asinh_of_dot(above, Pair(below.imag, -below.real)))


def acosh(z: Pair) -> Pair:
    """The principal inverse hyperbolic cosine."""
    below, above = sqrt(_plus(z, -1)), sqrt(_plus(z, 1))
    return Pair(_asinh_of_dot(below, above), 2 * operation("atan2", below.imag, above.real))


def atanh(z: Pair) -> Pair:
    """The principal inverse hyperbolic tangent."""
    return _scaled(log1p(z) - log1p(-z), 0.5)


sin = _rotated(sinh)
tan = _rotated(tanh)
asinh = _rotated(asin)
atan = _rotated(atanh)
