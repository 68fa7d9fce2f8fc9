"""Run elementwise kernels inside the matrix product that feeds them, on each block while it is in cache.

Assumes fused steps. Guarantees that an epilogue loops over (row, column), and reads the product only there, or only in
that row if the product is ragged.
"""

from __future__ import annotations

from dataclasses import replace

from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Block, Buffer, Kernel, Step, extent_of, loop_variable
from pliant.compiler.loops import reindexed
from pliant.compiler.schedule import Schedule
from pliant.sizes.arithmetic import exact_quotient, unflatten_index
from pliant.sizes.expression import Extent, product, symbols_of
from pliant.sizes.prover import is_nonnegative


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
    if not isinstance(host, Contraction) or host.chain is not None or host.epilogue is not None:
        return None
    if kernel.is_update or kernel.source or kernel.has_inner_loop or not final_values.isdisjoint(kernel.writes):
        return None
    rows, width = _rows_of(host), extent_of(host.column)
    if not kernel.variables or product(kernel.extents[:-1]) != rows or not schedule.takes_epilogue(host):
        return None
    # A gate, which multiplies one half of a row by the other, has fewer columns than its product.
    columns = kernel.extents[-1]
    if columns != width and not (host.is_ragged and isinstance(exact_quotient(width, columns), int)):
        return None
    row, column = loop_variable("row", rows), loop_variable("column", columns)
    coordinates = (*unflatten_index(row, kernel.extents[:-1]), column)
    epilogue = reindexed(kernel, (row, column), dict(zip(kernel.variables, coordinates)))
    start = row * width if rows != 1 else 0
    for place in (load.address - start for load in epilogue.loads if load.buffer in host.results):
        if place != column and not (host.is_ragged and is_nonnegative(place) and is_nonnegative(width - 1 - place)):
            return None
    return replace(host, epilogue=epilogue)


def _rows_of(host: Contraction) -> Extent | None:
    """How many rows the result has, if they are equally long and lie one after another."""
    if not host.is_ragged:
        return product(map(extent_of, (*host.groups, host.row)))
    (only,), (group, head), width = host.products, host.groups, extent_of(host.column)
    start = only.address - host.row * width - host.column
    if extent_of(head) != 1 or group in symbols_of(width) or not symbols_of(start).isdisjoint((host.row, host.column)):
        return None
    return None if width == 0 or exact_quotient(start, width) is None else exact_quotient(only.buffer.length, width)
