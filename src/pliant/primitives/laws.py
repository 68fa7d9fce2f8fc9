"""Draws that need rejection sampling, by NumPy. Each is a pure function of its int64 keys and its parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from pliant.core.contract import FLOATING_KIND, Signature
from pliant.core.tensor import Tensor
from pliant.primitives.elementwise import Elementwise

# NumPy's counts are int64.
LARGEST_COUNT = 9e18

Limits = Sequence[tuple[float, float]]


def _law(name: str, limits: Limits, draw: Callable[..., object], *rules: Callable[..., Tensor] | None) -> Elementwise:
    """A draw is NaN where a parameter is outside its limits."""

    def evaluate(keys: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
        keys, *wide = np.broadcast_arrays(keys, *(array.astype(np.float64) for array in parameters))
        is_valid = np.logical_and.reduce([(low <= x) & (x <= high) for x, (low, high) in zip(wide, limits)])
        source = np.random.Generator(np.random.PCG64(keys.flat[:1].view(np.uint64)))
        draws = np.asarray(draw(source, *(np.where(is_valid, x, 0) + 0.0 for x in wide)))
        return np.where(is_valid, draws, np.nan).astype(parameters[0].dtype)

    return Elementwise(f"draw_{name}", Signature("i" + "T" * len(limits), FLOATING_KIND), evaluate, *rules, fuses=False)


def _gamma_slope(shape: np.ndarray, draw: np.ndarray) -> np.ndarray:
    """How a draw moves with `shape` while its quantile stays: minus the slope of the CDF there, over the density."""
    from scipy import special  # it takes long to import

    a, x = np.broadcast_arrays(shape.astype(np.float64), draw.astype(np.float64))
    step, is_upper = 1e-5 * np.minimum(a, np.sqrt(a)), x > a
    fall = np.empty(a.shape)
    # The nearer tail has all its digits.
    for tail, sign, where in ((special.gammaincc, 1, is_upper), (special.gammainc, -1, ~is_upper)):
        fall[where] = sign * (tail((a + step)[where], x[where]) - tail((a - step)[where], x[where]))
    slope = fall / (2 * step) * np.exp(x + special.gammaln(a) - (a - 1) * np.log(x))
    return np.where(x > 0, slope, 0).astype(draw.dtype)


def _no_second_order(grad: Tensor) -> NoReturn:
    raise NotImplementedError("a draw from a gamma distribution has a first derivative only; detach its concentration")


gamma_slope = Elementwise(
    "gamma_slope", Signature("TT", FLOATING_KIND), _gamma_slope, _no_second_order, _no_second_order, fuses=False
)
_COUNT, _SIZE, _ANY = (0, LARGEST_COUNT), (0, np.inf), (-np.inf, np.inf)
draw_gamma = _law(
    "gamma",
    [_SIZE],
    lambda source, a: source.standard_gamma(a),
    None,
    lambda grad, y, result: grad * gamma_slope(y, result),
)
draw_poisson = _law("poisson", [_COUNT], lambda source, rate: source.poisson(rate))
draw_binomial = _law("binomial", [_COUNT, (0, 1)], lambda source, n, p: source.binomial(np.int64(n), p))
draw_von_mises = _law("von_mises", [_ANY, _SIZE], lambda source, loc, spread: source.vonmises(loc, spread))
