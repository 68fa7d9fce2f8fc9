"""Integer formulas as polynomials, in which an offset that is added and taken away again cancels."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from pliant.scalar.expression import INT64, Scalar, as_index
from pliant.sizes.expression import Extent, terms_of

_MOST_TERMS = 16
_ARITHMETIC: dict[str, Callable[..., Extent]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
}


def is_polynomial(scalar: Scalar) -> bool:
    """Whether `as_polynomial` looks inside this node."""
    return scalar.dtype == INT64 and scalar.op in _ARITHMETIC


def as_polynomial(scalar: Scalar) -> Extent:
    """An int64 formula as a size. Both wrap around at 64 bits, so they are equal even then."""
    if not is_polynomial(scalar):
        return as_index(scalar)
    operands = [as_polynomial(operand) for operand in scalar.operands]
    # Multiplying out a power of a sum would take exponential time.
    is_large = scalar.op == "multiply" and math.prod(len(terms_of(operand)) for operand in operands) > _MOST_TERMS
    return as_index(scalar) if is_large else _ARITHMETIC[scalar.op](*operands)
