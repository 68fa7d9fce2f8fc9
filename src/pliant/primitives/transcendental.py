"""Roots, powers and the functions of analysis, on float32, float64 and, for most, complex values."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable

import numpy as np

from pliant.core.contract import COUNT, FLOATING_KIND, INEXACT_KINDS, Signature
from pliant.core.primitive import Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.primitives import complex_functions
from pliant.primitives.elementwise import Elementwise, conjugate, zero_where


def _special(name: str) -> Callable[..., np.ndarray]:
    # SciPy takes long to import, and most programs never need it.
    return lambda *arrays: getattr(importlib.import_module("scipy.special"), name)(*arrays)


def _analytic(name: str, evaluate: Callable[..., np.ndarray], derivative: Callable[..., Tensor]) -> Elementwise:
    """A function of one real or complex value."""
    return Elementwise(
        name, Signature("T", INEXACT_KINDS), evaluate, derivative, on_pairs=getattr(complex_functions, name)
    )


def _sigmoid(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return 1 / (1 + np.exp(-x))
    # Unlike a real one, a complex division by infinity gives NaN.
    small = np.exp(np.where(x.real < 0, x, -x))
    return np.where(x.real < 0, small, 1) / (1 + small)


def _expm1(x: np.ndarray) -> np.ndarray:
    # NumPy's complex `expm1` overflows sooner than its `exp`.
    return np.where(x.real > 1, np.exp(x) - 1, np.expm1(x)) if x.dtype.kind == "c" else np.expm1(x)


def _log1p(x: np.ndarray) -> np.ndarray:
    result = np.asarray(np.log1p(x))
    if x.dtype.kind == "c":
        # NumPy adds 1 to a complex value first, which loses a small real part.
        near_zero = np.log1p(x.real * (x.real + 2) + x.imag * x.imag) / 2
        np.copyto(result.real, near_zero, where=abs(x) < 0.5)
    return result


def _lgamma(x: np.ndarray) -> np.ndarray:
    # SciPy gives minus infinity there, but the C library that compiled code calls gives plus infinity.
    return np.where(x == -np.inf, np.inf, _special("gammaln")(x))


def _power_by_base(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return grad * conjugate(zero_where(y == 0, y * power(x, y - 1)))


def _power_by_exponent(grad: Tensor, x: Tensor, y: Tensor, result: Tensor) -> Tensor:
    is_flat = (x == 0) & ((y.imag == 0) & (y.real >= 0) if y.dtype.is_complex else y >= 0)
    return grad * conjugate(zero_where(is_flat, result * log(x)))


sqrt = _analytic("sqrt", np.sqrt, lambda grad, result: grad / conjugate(2 * result))
power = Elementwise(
    "pow",
    Signature("TT", INEXACT_KINDS),
    np.power,
    _power_by_base,
    _power_by_exponent,
    on_pairs=complex_functions.power,
)
hypot = Elementwise(
    "hypot",
    Signature("TT", FLOATING_KIND),
    np.hypot,
    lambda grad, x, result: grad * (x / result),
    lambda grad, y, result: grad * (y / result),
)

exp = _analytic("exp", np.exp, lambda grad, result: grad * conjugate(result))
exp2 = _analytic("exp2", np.exp2, lambda grad, result: grad * conjugate(result) * math.log(2))
expm1 = _analytic("expm1", _expm1, lambda grad, result: grad * conjugate(result + 1))
log = _analytic("log", np.log, lambda grad, x: grad / conjugate(x))
log2 = _analytic("log2", np.log2, lambda grad, x: grad / conjugate(x * math.log(2)))
log10 = _analytic("log10", np.log10, lambda grad, x: grad / conjugate(x * math.log(10)))
log1p = _analytic("log1p", _log1p, lambda grad, x: grad / conjugate(x + 1))
sigmoid = _analytic("sigmoid", _sigmoid, lambda grad, result: grad * conjugate(result * (1 - result)))

sin = _analytic("sin", np.sin, lambda grad, x: grad * conjugate(cos(x)))
cos: Elementwise = _analytic("cos", np.cos, lambda grad, x: -grad * conjugate(sin(x)))
tan = _analytic("tan", np.tan, lambda grad, result: grad * conjugate(1 + result * result))
asin = _analytic("asin", np.arcsin, lambda grad, x: grad / conjugate(sqrt(1 - x * x)))
acos = _analytic("acos", np.arccos, lambda grad, x: -grad / conjugate(sqrt(1 - x * x)))
atan = _analytic("atan", np.arctan, lambda grad, x: grad / conjugate(1 + x * x))


def _over_squared_length(numerator: Tensor, x: Tensor, y: Tensor) -> Tensor:
    squared = x * x + y * y
    return zero_where(squared == 0, numerator / squared)


atan2 = Elementwise(
    "atan2",
    Signature("TT", FLOATING_KIND),
    np.arctan2,
    lambda grad, x, y: grad * _over_squared_length(y, x, y),
    lambda grad, x, y: -grad * _over_squared_length(x, x, y),
)

sinh = _analytic("sinh", np.sinh, lambda grad, x: grad * conjugate(cosh(x)))
cosh: Elementwise = _analytic("cosh", np.cosh, lambda grad, x: grad * conjugate(sinh(x)))
tanh = _analytic("tanh", np.tanh, lambda grad, result: grad * conjugate(1 - result * result))
asinh = _analytic("asinh", np.arcsinh, lambda grad, x: grad / conjugate(sqrt(x * x + 1)))
acosh = _analytic("acosh", np.arccosh, lambda grad, x: grad / conjugate(sqrt(x + 1) * sqrt(x - 1)))
atanh = _analytic("atanh", np.arctanh, lambda grad, x: grad / conjugate(1 - x * x))

erf = Elementwise(
    "erf",
    Signature("T", FLOATING_KIND),
    _special("erf"),
    lambda grad, x: grad * (2 / math.sqrt(math.pi) * exp(-(x * x))),
)
erfc = Elementwise(
    "erfc",
    Signature("T", FLOATING_KIND),
    _special("erfc"),
    lambda grad, x: grad * (-2 / math.sqrt(math.pi) * exp(-(x * x))),
)
lgamma = Elementwise("lgamma", Signature("T", FLOATING_KIND), _lgamma, lambda grad, x: grad * polygamma(x, order=0))
erfinv = Elementwise(
    "erfinv",
    Signature("T", FLOATING_KIND),
    _special("erfinv"),
    lambda grad, result: grad * (math.sqrt(math.pi) / 2 * exp(result * result)),
    fuses=False,
)


class Polygamma(Primitive):
    """Derivative number `order + 1` of `lgamma`."""

    signature = Signature("T", FLOATING_KIND, order=COUNT)
    jagged_rule = "on_values"

    def infer(self, x: TensorType, *, order: int) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray, *, order: int) -> np.ndarray:
        return np.asarray(_special("polygamma")(order, x.astype(np.float64))).astype(x.dtype)

    def reads(self, position: int, count: int) -> tuple[int, ...]:
        return (0,)

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: Tensor, *, order: int) -> Tensor:
        return grad * polygamma(x, order=order + 1)


polygamma: Polygamma = Polygamma("polygamma")
