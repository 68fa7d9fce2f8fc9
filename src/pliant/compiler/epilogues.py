"""Run elementwise kernels inside the matrix product that feeds them, on each block while it is in cache.

Assumes fused steps. Guarantees that an epilogue loops over (row, column) and reads the product only there.
"""

from __future__ import annotations

from dataclasses import replace

from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Block, Buffer, Kernel, Step, extent_of, loop_variable
from pliant.compiler.loops import reindexed
from pliant.compiler.schedule import Schedule
from pliant.sizes.arithmetic import unflatten_index
from pliant.sizes.expression import product


def attach_epilogues(block: Block, final_values: set[Buffer], schedule: Schedule) -> None:
    """Move kernels into the products that they follow. Those that write `final_values` stay behind."""
    steps: list[Step] = []
    writers: dict[Buffer, int] = {}
    barrier = -1
    for step in block.steps:
        place = max((writers.get(buffer, -1) for buffer in step.reads), default=-1)
        if (
            isinstance(step, Kernel)
            and place > barrier
            and (both := _attached(steps[place], step, final_values, schedule))
        ):
            steps[place] = both
        else:
            place = len(steps)
            steps.append(step)
            barrier = place if step.is_barrier else barrier
        for buffer in step.writes:
            writers[buffer] = max(place, writers.get(buffer, -1))
    block.steps = steps


def _attached(host: Step, kernel: Kernel, final_values: set[Buffer], schedule: Schedule) -> Contraction | None:
    if not isinstance(host, Contraction) or host.is_ragged or host.chain is not None or host.epilogue is not None:
        return None
    if kernel.is_update or kernel.source or kernel.has_inner_loop or not final_values.isdisjoint(kernel.writes):
        return None
    (result,) = host.results
    rows, columns = product(map(extent_of, (*host.groups, host.row))), extent_of(host.column)
    if not kernel.variables or kernel.extents[-1] != columns or product(kernel.extents[:-1]) != rows:
        return None
    if not schedule.takes_epilogue(columns):
        return None
    row, column = loop_variable("row", rows), loop_variable("column", columns)
    coordinates = (*unflatten_index(row, kernel.extents[:-1]), column)
    epilogue = reindexed(kernel, (row, column), dict(zip(kernel.variables, coordinates)))
    position = row * columns + column if rows != 1 else column
    if any(load.buffer is result and load.address != position for load in epilogue.loads):
        return None
    return replace(host, epilogue=epilogue)
