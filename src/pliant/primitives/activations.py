"""The two activations whose derivatives are much cheaper than those of their compositions."""

from __future__ import annotations

import numpy as np

from pliant.core.contract import FLOATING_KIND, REAL_NUMERIC_KINDS, Signature
from pliant.primitives.elementwise import Elementwise, zero_where
from pliant.primitives.transcendental import sigmoid
from pliant.scalar import Scalar, operation


def _log_sigmoid_element(x: Scalar) -> Scalar:
    return operation("minimum", x, 0) - operation("log1p", operation("exp", -abs(x)))


# The derivative reads the result, which the next layer keeps anyway, so no mask is stored.
relu = Elementwise(
    "relu",
    Signature("T", REAL_NUMERIC_KINDS),
    lambda x: np.maximum(x, 0),
    lambda grad, result: zero_where(result <= 0, grad),
    element=lambda x: operation("maximum", x, 0),
)
log_sigmoid = Elementwise(
    "log_sigmoid",
    Signature("T", FLOATING_KIND),
    lambda x: np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x))),
    lambda grad, x: grad * sigmoid(-x),
    element=_log_sigmoid_element,
)
