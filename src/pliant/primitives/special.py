"""Bessel functions, orthogonal polynomials and the other special functions that run on SciPy, also from compiled code.

An order or a degree is an operand that holds whole numbers. Each family is closed under differentiation, so derivatives
of every order are right, and none divides by the argument.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from pliant.core.contract import FLOATING_KIND, Signature
from pliant.core.dtypes import INTEGER
from pliant.primitives.elementwise import Elementwise, sign
from pliant.primitives.transcendental import exp

if TYPE_CHECKING:
    from pliant.core.tensor import Tensor

_Evaluation = Callable[..., np.ndarray]

# A polynomial takes a step for each degree.
HIGHEST_DEGREE = 2**20


def _scipy(name: str) -> _Evaluation:
    # SciPy takes long to import, and most programs never need it.
    return lambda *arrays: getattr(importlib.import_module("scipy.special"), name)(*arrays)


def _hosted(name: str, evaluate: _Evaluation, *derivatives: Callable[..., Tensor] | None) -> Elementwise:
    def in_double(*arrays: np.ndarray) -> np.ndarray:
        return np.asarray(evaluate(*(x.astype(np.float64, copy=False) for x in arrays)), arrays[0].dtype)

    return Elementwise(name, Signature("T" * len(derivatives), FLOATING_KIND), in_double, *derivatives, fuses=False)


def _unknown_derivative(op: str, argument: str) -> Callable[[Tensor], NoReturn]:
    def refuse(grad: Tensor) -> NoReturn:
        raise NotImplementedError(f"{op}: the derivative for {argument} is not implemented; detach() that argument")

    return refuse


def _by_order(general: str, *lowest: str) -> _Evaluation:
    """A Bessel function. SciPy's routines for orders 0 and 1 are the faster ones, and reach further."""

    def evaluate(order: np.ndarray, x: np.ndarray) -> np.ndarray:
        is_low = not order.ndim and order in (0, 1)
        return _scipy(lowest[int(order)])(x) if is_low else _scipy(general)(order, x)

    return evaluate


def _neighbours(function: Elementwise, order: Tensor, x: Tensor, weight: int) -> Tensor:
    return (function(order - 1, x) + weight * function(order + 1, x)) / 2


# The operands are the order and the argument.
bessel_j: Elementwise = _hosted(
    "bessel_j", _by_order("jv", "j0", "j1"), None, lambda grad, x, y: grad * _neighbours(bessel_j, x, y, -1)
)
bessel_y: Elementwise = _hosted(
    "bessel_y", _by_order("yv", "y0", "y1"), None, lambda grad, x, y: grad * _neighbours(bessel_y, x, y, -1)
)
bessel_i: Elementwise = _hosted(
    "bessel_i", _by_order("iv", "i0", "i1"), None, lambda grad, x, y: grad * _neighbours(bessel_i, x, y, 1)
)
bessel_k: Elementwise = _hosted(
    "bessel_k", _by_order("kv", "k0", "k1"), None, lambda grad, x, y: -grad * _neighbours(bessel_k, x, y, 1)
)
scaled_bessel_i: Elementwise = _hosted(
    "scaled_bessel_i",
    _by_order("ive", "i0e", "i1e"),
    None,
    lambda grad, x, y, result: grad * (_neighbours(scaled_bessel_i, x, y, 1) - sign(y) * result),
)
scaled_bessel_k: Elementwise = _hosted(
    "scaled_bessel_k",
    _by_order("kve", "k0e", "k1e"),
    None,
    lambda grad, x, y, result: grad * (result - _neighbours(scaled_bessel_k, x, y, 1)),
)

airy: Elementwise = _hosted("airy", lambda x: _scipy("airy")(x)[0], lambda grad, x: grad * airy_slope(x))
airy_slope: Elementwise = _hosted("airy_slope", lambda x: _scipy("airy")(x)[1], lambda grad, x: grad * x * airy(x))
erfcx = _hosted("erfcx", _scipy("erfcx"), lambda grad, x, result: grad * (2 * x * result - 2 / math.sqrt(math.pi)))
ndtri = _hosted("ndtri", _scipy("ndtri"), lambda grad, result: grad * math.sqrt(math.tau) * exp(result * result / 2))
zeta: Elementwise = _hosted(
    "zeta", _scipy("zeta"), _unknown_derivative("zeta", "the exponent"), lambda grad, x, y: -grad * x * zeta(x + 1, y)
)


def _gamma_density(shape: Tensor, x: Tensor) -> Tensor:
    return exp((shape - 1).xlogy(x) - x - shape.lgamma())


lower_gamma = _hosted(
    "lower_gamma",
    _scipy("gammainc"),
    _unknown_derivative("igamma", "'input'"),
    lambda grad, x, y: grad * _gamma_density(x, y),
)
upper_gamma = _hosted(
    "upper_gamma",
    _scipy("gammaincc"),
    _unknown_derivative("igammac", "'input'"),
    lambda grad, x, y: -grad * _gamma_density(x, y),
)


def _of_degree(name: str) -> _Evaluation:
    """A polynomial, which is zero for a negative degree. Given integer degrees, SciPy runs the stable recurrence."""

    def evaluate(degree: np.ndarray, *others: np.ndarray) -> np.ndarray:
        whole = np.nan_to_num(degree).clip(0, HIGHEST_DEGREE).astype("long")
        return np.where(degree >= 0, _scipy(name)(whole, *others), 0)

    return evaluate


# The operands are the degree, the family's parameter if it has one, and the argument.
gegenbauer: Elementwise = _hosted(
    "gegenbauer",
    _of_degree("eval_gegenbauer"),
    None,
    None,
    lambda grad, x, y, z: grad * 2 * y * gegenbauer(x - 1, y + 1, z),
)
laguerre: Elementwise = _hosted(
    "laguerre", _of_degree("eval_genlaguerre"), None, None, lambda grad, x, y, z: -grad * laguerre(x - 1, y + 1, z)
)
chebyshev_u = _hosted(
    "chebyshev_u",
    _of_degree("eval_chebyu"),
    None,
    lambda grad, x, y: grad * 2 * gegenbauer(x - 1, y.new_full((), 2), y),
)
chebyshev_t = _hosted(
    "chebyshev_t", _of_degree("eval_chebyt"), None, lambda grad, x, y: grad * x * chebyshev_u(x - 1, y)
)
hermite_h: Elementwise = _hosted(
    "hermite_h", _of_degree("eval_hermite"), None, lambda grad, x, y: grad * 2 * x * hermite_h(x - 1, y)
)
hermite_he: Elementwise = _hosted(
    "hermite_he", _of_degree("eval_hermitenorm"), None, lambda grad, x, y: grad * x * hermite_he(x - 1, y)
)

greatest_divisor = Elementwise("gcd", Signature("TT", (INTEGER,)), np.gcd, fuses=False)
