"""Scalar expressions, in which a primitive says what one element of its result is."""

from pliant.scalar.expression import (
    Scalar,
    as_index,
    bitcast,
    constant,
    from_size,
    operation,
    reduce_over,
    search,
)
from pliant.scalar.pairs import Element, Pair, cast, literal, select
from pliant.scalar.rounding import converted

__all__ = [
    "Element",
    "Pair",
    "Scalar",
    "as_index",
    "bitcast",
    "cast",
    "constant",
    "converted",
    "from_size",
    "literal",
    "operation",
    "reduce_over",
    "search",
    "select",
]
