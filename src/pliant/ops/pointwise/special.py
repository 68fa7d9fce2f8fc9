"""The special functions that are also functions of the package and methods. `pliant.special` has the others."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from pliant.core.dtypes import BOOLEAN, COMPLEX, FLOATING, DType
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.in_place import has_in_place_form, store
from pliant.ops.pointwise.functions import lgamma
from pliant.ops.promotion import elementwise, promote, refuse_kinds
from pliant.primitives import special, transcendental
from pliant.primitives.elementwise import convert, copy

__all__ = ["gcd", "i0", "igamma", "igammac", "lcm", "mvlgamma", "polygamma", "sinc"]

# The Taylor series of `sin(t) / t` in `t * t`, which is exact to rounding for `abs(t) < 0.5`.
_SINC_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(8))


def real_operand(op: str, input: Tensor) -> tuple[Tensor, DType]:
    """`input` in the floating-point dtype to compute in, and the dtype that the result should have."""
    (x,), dtype = promote(op, expect_tensor(op, input), to_inexact=True)
    refuse_kinds(op, dtype, COMPLEX)
    return x, dtype


def real_function(name: str, summary: str, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The op for a function of float32 or float64 elements."""

    def op(input: Tensor) -> Tensor:
        x, dtype = real_operand(name, input)
        return convert(function(x), dtype)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = summary
    return op


def of_order(family: Callable[[Tensor, Tensor], Tensor], order: int) -> Callable[[Tensor], Tensor]:
    """One member of a family of Bessel functions."""
    return lambda x: family(x.new_full((), order), x)


def series(x: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    """The polynomial with these coefficients, from the constant one up."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def sine_ratio(angle: Tensor) -> Tensor:
    """`sin(angle) / angle`. Near zero it is a series, since there the derivatives of the quotient cancel."""
    is_small = abs(angle) < 0.5
    small, large = angle.where(is_small, 0), angle.masked_fill(is_small, 1)
    return series(small * small, _SINC_SERIES).where(is_small, large.sin() / large)


i0 = has_in_place_form(
    real_function("i0", "The modified Bessel function of the first kind and order 0.", of_order(special.bessel_i, 0))
)


@has_in_place_form
def sinc(input: Tensor) -> Tensor:
    """`sin(pi * input) / (pi * input)`, which is 1 at zero."""
    (x,), dtype = promote("sinc", expect_tensor("sinc", input), to_inexact=True)
    return convert(sine_ratio(x * math.pi), dtype)


def polygamma(n: int, input: Tensor) -> Tensor:
    """Derivative number `n` of `digamma`."""
    (x, dtype), n = real_operand("polygamma", input), operator.index(n)
    if n < 0:
        raise RuntimeError(f"polygamma: n must not be negative, but is {n}; gammaln() is the integral of digamma()")
    return convert(transcendental.polygamma(x, order=n), dtype)


def polygamma_(self: Tensor, n: int) -> Tensor:
    """The in-place form of `polygamma`."""
    return store("polygamma_", self, polygamma(n, copy(self)))


@has_in_place_form
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`. The elements should exceed `(p - 1) / 2`."""
    (x, dtype), p = real_operand("multigammaln", input), operator.index(p)
    if p < 1:
        raise RuntimeError(f"multigammaln: the dimension p must be at least 1, not {p}")
    total = lgamma(x) + p * (p - 1) / 4 * math.log(math.pi)
    return convert(sum((lgamma(x - k / 2) for k in range(1, p)), total), dtype)


@has_in_place_form
def igamma(input: Tensor, other: Tensor) -> Tensor:
    """The regularized lower incomplete gamma function of shape `input`, at `other`."""
    return elementwise("igamma", special.lower_gamma, input, other, to_inexact=True, refuse=(COMPLEX,))


@has_in_place_form
def igammac(input: Tensor, other: Tensor) -> Tensor:
    """`1 - igamma(input, other)`, accurate in the upper tail."""
    return elementwise("igammac", special.upper_gamma, input, other, to_inexact=True, refuse=(COMPLEX,))


@has_in_place_form
def gcd(input: Tensor, other: Tensor) -> Tensor:
    """The greatest common divisor. That of two zeros is zero."""
    return elementwise("gcd", special.greatest_divisor, input, other, refuse=(BOOLEAN, FLOATING, COMPLEX))


@has_in_place_form
def lcm(input: Tensor, other: Tensor) -> Tensor:
    """The least common multiple."""
    divisor = elementwise("lcm", special.greatest_divisor, input, other, refuse=(BOOLEAN, FLOATING, COMPLEX))
    return abs(input // divisor.masked_fill(divisor == 0, 1) * other)
