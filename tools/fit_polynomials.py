"""Print the coefficient table of `pliant.backends.llvm.polynomials`.

Each polynomial minimises the largest relative error of the function that it is part of, on the interval that range
reduction leaves. Coefficients are rounded to their float type one at a time, lowest first, and the others are fitted
again, so that later coefficients absorb the rounding of earlier ones. Needs mpmath.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath
import numpy as np
from mpmath import mpf
from scipy.optimize import linprog

mpmath.mp.dps = 50
POINTS = 400
Function = Callable[[mpf], mpf]


@dataclass(frozen=True)
class Fit:
    """Approximate `exact(x)` by `known(x)` plus a multiple of each of `powers` of x, for x from `low` to `high`."""

    exact: Function
    known: Function
    powers: range
    low: float
    high: float
    rounding: type = np.float32
    # The error in `exact` that makes a relative error of 1 in the final result, where that is not `exact` itself.
    unit: Function | None = None


def minimax(basis: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """Return the c that minimises max |basis @ c - residual|, in multiple precision."""
    orthogonal, triangular = np.linalg.qr(basis.astype(float))
    ones = np.ones((len(basis), 1))
    constraints = np.block([[orthogonal, -ones], [-orthogonal, -ones]])
    cost = [0] * basis.shape[1] + [1]
    solution = np.array([mpf(0)] * basis.shape[1])
    # The solver is good to about seven digits, so each round fits what the last one left.
    for _ in range(4):
        error = (residual - basis @ solution).astype(float)
        size = np.abs(error).max()
        step = linprog(cost, constraints, np.concatenate([error, -error]) / size, bounds=(None, None)).x[:-1]
        solution = solution + np.linalg.solve(triangular, step * size)
    return solution


def solve(fit: Fit) -> tuple[list[str], float]:
    """Return the rounded coefficients as text, and the largest relative error that they leave."""
    nodes = (1 - np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)) / 2
    points = [mpf(fit.low + (fit.high - fit.low) * node) for node in nodes]
    units = np.array([(fit.unit or fit.exact)(x) for x in points])
    basis = np.array([[x**power for power in fit.powers] for x in points]) / units[:, None]
    residual = np.array([fit.exact(x) - fit.known(x) for x in points]) / units
    coefficients = []
    for index in range(len(fit.powers)):
        coefficient = fit.rounding(float(minimax(basis[:, index:], residual)[0]))
        residual = residual - basis[:, index] * mpf(float(coefficient))
        coefficients.append(str(coefficient))
    return coefficients, float(np.abs(residual).max())


def _identity(x: mpf) -> mpf:
    return x


def _erf_exponent(x: mpf) -> mpf:
    return -mpmath.log(mpmath.erfc(x))


FITS = {
    "EXPM1_32": Fit(mpmath.expm1, _identity, range(2, 7), -0.3467, 0.3467),
    "EXPM1_64": Fit(mpmath.expm1, _identity, range(2, 13), -0.3467, 0.3467, np.float64),
    "EXP2_32": Fit(lambda x: 2**x, lambda x: 1, range(1, 6), -0.5, 0.5),
    "EXP2_64": Fit(lambda x: 2**x, lambda x: 1, range(1, 12), -0.5, 0.5, np.float64),
    "LOG1P_32": Fit(mpmath.log1p, _identity, range(2, 10), -0.2929, 0.4143),
    "ATANH_64": Fit(lambda x: 2 * mpmath.atanh(x), lambda x: 2 * x, range(3, 17, 2), 0, 0.1716, np.float64),
    "POW_LOG2": Fit(lambda x: mpmath.log(1 + x, 2), lambda x: 0, range(1, 13), -0.2929, 0.4143, np.float64),
    "POW_EXP2": Fit(lambda x: 2**x, lambda x: 1, range(1, 7), -0.5, 0.5, np.float64),
    "SIN_32": Fit(mpmath.sin, _identity, range(3, 9, 2), 0, 0.83),
    "COS_32": Fit(mpmath.cos, lambda x: 1, range(2, 10, 2), 0, 0.83),
    "ATAN_32": Fit(mpmath.atan, _identity, range(3, 19, 2), 0, 1),
    "ERF_32": Fit(_erf_exponent, _identity, range(1, 10), 0, 4, unit=lambda x: mpmath.erf(x) / mpmath.erfc(x)),
}

if __name__ == "__main__":
    for name, fit in FITS.items():
        coefficients, error = solve(fit)
        print(f"# Powers {', '.join(map(str, fit.powers))} on [{fit.low}, {fit.high}]; relative error {error:.1e}.")
        print(f"{name} = ({', '.join(coefficients)})")
