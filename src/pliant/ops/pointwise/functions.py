"""Elementwise roots, logarithms, trigonometry, special functions, activations and rounding."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, weighted
from pliant.ops.arguments import expect_tensor
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import Operand, as_tensor_of, elementwise, expect_broadcast, promote, refuse_kinds
from pliant.primitives import activations, transcendental
from pliant.primitives import elementwise as primitive

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "deg2rad",
    "digamma",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "frac",
    "hypot",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logaddexp2",
    "logit",
    "rad2deg",
    "reciprocal",
    "relu",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "xlogy",
]


def _function(function: Primitive, summary: str, *refuse: int) -> Callable[[Tensor], Tensor]:
    """The op for a primitive that takes integers and booleans as floats."""

    def op(input: Tensor) -> Tensor:
        name = function.name
        return elementwise(name, function, expect_tensor(name, input), to_inexact=True, refuse=refuse)

    op.__name__ = op.__qualname__ = function.name
    op.__doc__ = summary
    return has_in_place_form(op)


sqrt = _function(transcendental.sqrt, "The square root.")
exp = _function(transcendental.exp, "e to the power of each element.")
exp2 = _function(transcendental.exp2, "2 to the power of each element.")
expm1 = _function(transcendental.expm1, "`exp(input) - 1`, accurate near zero.")
log = _function(transcendental.log, "The natural logarithm.")
log2 = _function(transcendental.log2, "The logarithm to base 2.")
log10 = _function(transcendental.log10, "The logarithm to base 10.")
log1p = _function(transcendental.log1p, "`log(1 + input)`, accurate near zero.")
sigmoid = compiled_when_large(_function(transcendental.sigmoid, "`1 / (1 + exp(-input))`."))
sin = _function(transcendental.sin, "The sine.")
cos = _function(transcendental.cos, "The cosine.")
tan = _function(transcendental.tan, "The tangent.")
asin = _function(transcendental.asin, "The inverse sine.")
acos = _function(transcendental.acos, "The inverse cosine.")
atan = _function(transcendental.atan, "The inverse tangent.")
sinh = _function(transcendental.sinh, "The hyperbolic sine.")
cosh = _function(transcendental.cosh, "The hyperbolic cosine.")
tanh = _function(transcendental.tanh, "The hyperbolic tangent.")
asinh = _function(transcendental.asinh, "The inverse hyperbolic sine.")
acosh = _function(transcendental.acosh, "The inverse hyperbolic cosine.")
atanh = _function(transcendental.atanh, "The inverse hyperbolic tangent.")
erf = compiled_when_large(_function(transcendental.erf, "The error function.", COMPLEX))
erfc = _function(transcendental.erfc, "`1 - erf(input)`, accurate for large inputs.", COMPLEX)
erfinv = _function(transcendental.erfinv, "The inverse of the error function.", COMPLEX)
lgamma = _function(transcendental.lgamma, "The logarithm of the absolute value of the gamma function.", COMPLEX)


@has_in_place_form
@compiled_when_large(work=weighted(4))
def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`."""
    return elementwise("relu", activations.relu, expect_tensor("relu", input), refuse=(BOOLEAN, COMPLEX))


@has_in_place_form
def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
    return 1 / expect_tensor("reciprocal", input)


@has_in_place_form
def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
    (x,), dtype = promote("rsqrt", expect_tensor("rsqrt", input), to_inexact=True)
    return primitive.convert(1 / transcendental.sqrt(x), dtype)


@has_in_place_form
def digamma(input: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    (x,), dtype = promote("digamma", expect_tensor("digamma", input), to_inexact=True)
    refuse_kinds("digamma", dtype, COMPLEX)
    return primitive.convert(transcendental.polygamma(x, order=0), dtype)


@has_in_place_form
def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    return elementwise("deg2rad", primitive.multiply, input, math.pi / 180, refuse=(COMPLEX,))


@has_in_place_form
def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    return elementwise("rad2deg", primitive.multiply, input, 180 / math.pi, refuse=(COMPLEX,))


@has_in_place_form
def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle of the point whose x is `other` and whose y is `input`."""
    return elementwise("atan2", transcendental.atan2, input, other, to_inexact=True, refuse=(COMPLEX,))


@has_in_place_form
def hypot(input: Tensor, other: Tensor) -> Tensor:
    """`sqrt(input ** 2 + other ** 2)`, without overflow."""
    return elementwise("hypot", transcendental.hypot, input, other, refuse=(BOOLEAN, INTEGER, COMPLEX))


def _log_of_sum(op: str, input: Tensor, other: Tensor, log_of_base: float) -> Tensor:
    tensors, dtype = promote(op, input, other)
    refuse_kinds(op, dtype, BOOLEAN, INTEGER)
    expect_broadcast(op, *tensors)
    left, right = tensors
    # Selecting, unlike `maximum` and `abs`, keeps every derivative right where the two are equal.
    is_ascending = left.real < right.real
    larger, smaller = primitive.where(is_ascending, right, left), primitive.where(is_ascending, left, right)
    are_infinite = (left.real == right.real) & (abs(left.real) == math.inf)
    gap = primitive.zero_where(are_infinite, smaller - larger)
    return primitive.convert(larger + log1p(exp(gap * log_of_base)) / log_of_base, dtype)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    return _log_of_sum("logaddexp", input, other, 1)


def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """`log2(2 ** input + 2 ** other)`, without overflow."""
    return _log_of_sum("logaddexp2", input, other, math.log(2))


@has_in_place_form
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """`log(input / (1 - input))`. With `eps`, the input is first kept that far from 0 and 1."""
    (x,), dtype = promote("logit", expect_tensor("logit", input), to_inexact=True)
    refuse_kinds("logit", dtype, COMPLEX)
    if eps is not None:
        low = as_tensor_of(eps, x.dtype)
        low = primitive.where(low < 0, as_tensor_of(-math.inf, x.dtype), low)
        x = primitive.where(x < low, low, primitive.at_most(x, 1 - low))
    return primitive.convert(log(x / (1 - x)), dtype)


def weighted_logarithm(
    op: str, weight: Operand, other: Operand, logarithm: Callable[[Tensor], Tensor], pole: int
) -> Tensor:
    """`weight * logarithm(other)`, where a weight of zero wins over all but NaN. `logarithm` is infinite at `pole`."""
    tensors, dtype = promote(op, weight, other, to_inexact=True)
    refuse_kinds(op, dtype, COMPLEX)
    expect_broadcast(op, *tensors)
    x, y = tensors
    is_indeterminate = (x == 0) & ((y <= pole) | (y == math.inf))
    product = x * logarithm(primitive.where(is_indeterminate, as_tensor_of(pole + 1, y.dtype), y))
    # Adding zero turns a negative zero positive.
    return primitive.convert(product + 0.0, dtype)


@has_in_place_form
def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, but zero where `input` is zero and `other` is not NaN."""
    return weighted_logarithm("xlogy", input, other, log, pole=0)


def _rounded(op: str, rounding: Primitive, input: Tensor) -> Tensor:
    if expect_tensor(op, input).dtype.kind == INTEGER:
        return primitive.copy(input)
    return elementwise(op, rounding, input, refuse=(BOOLEAN, COMPLEX))


@has_in_place_form
def floor(input: Tensor) -> Tensor:
    """Round down."""
    return _rounded("floor", primitive.floor, input)


@has_in_place_form
def ceil(input: Tensor) -> Tensor:
    """Round up."""
    return _rounded("ceil", primitive.ceil, input)


@has_in_place_form
def trunc(input: Tensor) -> Tensor:
    """Round towards zero."""
    return _rounded("trunc", primitive.trunc, input)


@has_in_place_form
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round to the nearest value with that many decimals. A tie goes to the even one."""
    decimals = operator.index(decimals)
    if not decimals:
        return _rounded("round", primitive.round_to_even, input)
    (x,), dtype = promote("round", expect_tensor("round", input))
    refuse_kinds("round", dtype, BOOLEAN, INTEGER, COMPLEX)
    scale = float(f"1e{abs(decimals)}")
    return primitive.convert(round(x * scale) / scale if decimals > 0 else round(x / scale) * scale, dtype)


@has_in_place_form
def frac(input: Tensor) -> Tensor:
    """The fractional part, with the sign of `input`."""
    refuse_kinds("frac", expect_tensor("frac", input).dtype, BOOLEAN, INTEGER, COMPLEX)
    return input - trunc(input)
