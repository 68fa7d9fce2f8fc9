"""Rough costs of scalar expressions, in simple vector instructions. They steer fusion and threading only."""

from __future__ import annotations

from collections.abc import Iterable

from pliant.compiler.kernel_ir import Kernel
from pliant.scalar.expression import Scalar, computed_in, walk
from pliant.sizes.expression import Extent, product

_FREE = frozenset({"constant", "size", "load", "bitcast"})
_SIMPLE = frozenset(
    {"add", "subtract", "multiply", "negate", "absolute", "minimum", "maximum", "select", "cast", "copysign", "reduce"}
    | {"and", "or", "xor", "shift_left", "shift_right", "equal", "not_equal", "less", "less_equal"}
    | {"floor", "ceil", "trunc", "round"}
)
_DIVISION = frozenset({"divide", "sqrt", "floor_divide", "remainder"})
_DIVISION_COST = 5
_FUNCTION_COST = 20
_MEMORY_COST = 8
# Stands in for the length of a loop whose bounds are read from memory.
_TYPICAL_SEGMENT = 32


def arithmetic_cost(nodes: Iterable[Scalar]) -> int:
    """The cost of computing each of `nodes` once, apart from memory traffic."""
    ops = (node.op for node in nodes if node.op not in _FREE)
    return sum(1 if op in _SIMPLE else _DIVISION_COST if op in _DIVISION else _FUNCTION_COST for op in ops)


def _work(nodes: list[Scalar]) -> int:
    return arithmetic_cost(nodes) + _MEMORY_COST * sum(node.op == "load" for node in nodes)


def _inner_iterations(scalar: Scalar) -> Extent:
    """How often the innermost term of a reduction is evaluated."""
    if scalar.op != "reduce":
        return 1
    start, stop = scalar.bounds
    length = stop - start
    if any(computed_in(length)) or not isinstance(start, int):
        length = _TYPICAL_SEGMENT
    return length * _inner_iterations(scalar.operands[0])


def work_per_row(kernel: Kernel) -> Extent:
    """The cost of one iteration of a kernel's first loop."""
    work: Extent = _work(kernel.scalars) + _MEMORY_COST * len(kernel.stores)
    for scalar in kernel.scalars:
        if scalar.op == "reduce":
            iterations = _inner_iterations(scalar)
            if isinstance(iterations, int) or iterations.symbols.isdisjoint(_loop_variables(kernel)):
                work = work + iterations * _work(walk(scalar))
    return work * product(kernel.extents[1:])


def _loop_variables(kernel: Kernel) -> list[object]:
    return [*kernel.variables, *(scalar.variable for scalar in kernel.scalars)]
