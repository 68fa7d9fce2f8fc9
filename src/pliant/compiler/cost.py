"""Rough costs of scalar expressions, in simple vector instructions. They steer fusion and schedules only."""

from __future__ import annotations

from collections.abc import Iterable

from pliant.scalar.expression import Scalar

_FREE = frozenset({"constant", "size", "load", "bitcast"})
_SIMPLE = frozenset(
    {"add", "subtract", "multiply", "negate", "absolute", "minimum", "maximum", "select", "cast", "copysign", "reduce"}
    | {"and", "or", "xor", "shift_left", "shift_right", "equal", "not_equal", "less", "less_equal"}
    | {"floor", "ceil", "trunc", "round"}
)
_DIVISION = frozenset({"divide", "sqrt", "floor_divide", "remainder"})
_DIVISION_COST = 5
_FUNCTION_COST = 20


def arithmetic_cost(nodes: Iterable[Scalar]) -> int:
    """The cost of computing each of `nodes` once, apart from memory traffic."""
    ops = (node.op for node in nodes if node.op not in _FREE)
    return sum(1 if op in _SIMPLE else _DIVISION_COST if op in _DIVISION else _FUNCTION_COST for op in ops)
