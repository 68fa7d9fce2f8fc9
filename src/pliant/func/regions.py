"""Branches and loops in which all rows take the same way. They stay one node, whose regions run on all rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pliant.autograd.regions import Branches, record_loop
from pliant.core.number import read_number
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.core.types import Params
from pliant.func.rows import for_each_row, mapped
from pliant.graph.ir import Graph
from pliant.jagged.levels import Level
from pliant.primitives.elementwise import copy
from pliant.primitives.views import concatenate

# Runs a region on some mapped and shared tensors, and its sizes.
Run = Callable[[Graph, Sequence[Tensor], Sequence[int]], list[Tensor]]


def _batches(results: Sequence[Tensor], root: Level) -> list[Tensor]:
    return [for_each_row(result, root)._values for result in results]


def shared_branch(run: Run, root: Level, inputs: Sequence[Tensor], params: Params) -> list[Tensor]:
    """The results of `cond`, which have no jagged axis, for a predicate that is not mapped."""
    predicate, *operands = inputs

    def arm(name: str) -> list[Tensor]:
        return _batches(run(params[name], operands, params["sizes"]), root)

    if state.interpreter is None:
        return [mapped(copy(batch), root) for batch in arm("if_true" if read_number(predicate) else "if_false")]
    branches = Branches(predicate, lambda: arm("if_true"), lambda: arm("if_false"))
    return [mapped(batch, root) for batch in branches.finish(*branches.outcomes)]


def shared_loop(run: Run, root: Level, inputs: Sequence[Tensor], params: Params) -> list[Tensor]:
    """The results of a `loop` that takes a number of steps which is not mapped, on tensors without a jagged axis."""
    count, limit = params["carry_count"], params["limit"]

    def step(number: int, carries: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        operands = [*(mapped(carry, root) for carry in carries), *inputs[count:]]
        results = _batches(run(params["body"], operands, (number, *params["sizes"])), root)
        return results[:count], [emitted.transpose(0, 1) for emitted in results[count:]]

    carries = _batches(inputs[:count], root)
    if state.interpreter is None:
        collected = []
        for number in range(limit):
            carries, emitted = step(number, carries)
            collected.append(emitted)
        carries, stacks = list(map(copy, carries)), [concatenate(*column, axis=0) for column in zip(*collected)]
    else:
        carries, stacks = record_loop(step, carries, limit)
    return [mapped(batch, root) for batch in (*carries, *(stack.transpose(0, 1) for stack in stacks))]
