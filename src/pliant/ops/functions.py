"""Elementwise functions of one tensor."""

from __future__ import annotations

from collections.abc import Callable

from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import elementwise, promote
from pliant.primitives import elementwise as primitive
from pliant.primitives import transcendental

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "reciprocal",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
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
sigmoid = _function(transcendental.sigmoid, "`1 / (1 + exp(-input))`.")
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
erf = _function(transcendental.erf, "The error function.", COMPLEX)
erfc = _function(transcendental.erfc, "`1 - erf(input)`, accurate for large inputs.", COMPLEX)
lgamma = _function(transcendental.lgamma, "The logarithm of the absolute value of the gamma function.", COMPLEX)


@has_in_place_form
def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
    return 1 / expect_tensor("reciprocal", input)


@has_in_place_form
def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
    (x,), dtype = promote("rsqrt", input, to_inexact=True)
    return primitive.convert(1 / transcendental.sqrt(x), dtype)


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
