"""Run elementwise kernels inside the matrix product that feeds them, on each block while it is in cache.

Assumes fused steps. Guarantees that an epilogue loops over (row, column) and reads the product only there.
"""

from __future__ import annotations

from pliant.compiler.kernel_ir import Block, Buffer, Call, Kernel, Step, loop_variable
from pliant.compiler.loops import reindexed
from pliant.primitives.products import matmul
from pliant.sizes.arithmetic import unflatten_index
from pliant.sizes.expression import product

# An epilogue is vectorised along the columns, so there should be a vector's worth of them.
_FEWEST_COLUMNS = 8


def attach_epilogues(block: Block, final_values: set[Buffer]) -> None:
    """Move kernels into the products that they follow. Those that write `final_values` stay behind."""
    steps: list[Step] = []
    writers: dict[Buffer, int] = {}
    barrier = -1
    for step in block.steps:
        place = max((writers.get(buffer, -1) for buffer in step.reads), default=-1)
        if not (isinstance(step, Kernel) and place > barrier and _attach(steps[place], step, final_values)):
            place = len(steps)
            steps.append(step)
            barrier = place if step.is_barrier else barrier
        for buffer in step.writes:
            writers[buffer] = max(place, writers.get(buffer, -1))
    block.steps = steps


def _attach(call: Step, kernel: Kernel, final_values: set[Buffer]) -> bool:
    if not isinstance(call, Call) or call.node.primitive is not matmul or call.epilogue is not None:
        return False
    if kernel.is_update or kernel.source or kernel.has_inner_loop or not final_values.isdisjoint(kernel.writes):
        return False
    (result,) = call.results
    rows, columns = product(result.shape[:-1]), result.shape[-1]
    if not kernel.variables or kernel.extents[-1] != columns or product(kernel.extents[:-1]) != rows:
        return False
    if isinstance(columns, int) and columns < _FEWEST_COLUMNS:
        return False
    row, column = loop_variable("row", rows), loop_variable("column", columns)
    coordinates = (*unflatten_index(row, kernel.extents[:-1]), column)
    epilogue = reindexed(kernel, (row, column), dict(zip(kernel.variables, coordinates)))
    position = row * columns + column if rows != 1 else column
    if any(load.buffer is result.buffer and load.address != position for load in epilogue.loads):
        return False
    call.epilogue = epilogue
    return True
