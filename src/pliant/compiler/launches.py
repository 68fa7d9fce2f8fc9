"""Which neighbouring kernels can share a launch, in which a worker takes some rows through all of them at once.

This is what makes a normalisation or a softmax one pass over memory. Assumes normalised loops and final sharing of
buffers. Guarantees that stages of a launch depend on each other only within a row.
"""

from __future__ import annotations

from collections.abc import Iterator

from pliant.compiler.kernel_ir import Buffer, Kernel, Launch, Stage, loop_variable
from pliant.sizes.arithmetic import exact_quotient, substitute
from pliant.sizes.expression import Extent
from pliant.sizes.prover import is_nonnegative


def _rescaled(launch: Launch, rows: Extent) -> list[Stage] | None:
    factor = exact_quotient(launch.rows, rows)
    return None if factor is None else [Stage(stage.kernel, stage.scale * factor) for stage in launch.stages]


def joined(first: Launch, second: Launch) -> Launch | None:
    """One launch for two that follow each other, if they share rows."""
    if first.rows == 1 and second.rows == 1:
        return Launch(1, first.stages + second.stages)
    written = [{buffer.home for buffer in launch.writes} for launch in (first, second)]
    used = [{buffer.home for buffer in (*launch.reads, *launch.writes)} for launch in (first, second)]
    if 1 in (first.rows, second.rows) or used[0].isdisjoint(used[1]):
        return None
    for rows in (first.rows, second.rows):
        earlier, later = _rescaled(first, rows), _rescaled(second, rows)
        if earlier is not None and later is not None:
            # Coarser rows keep together what finer ones did, so only the buffers between the two need proof.
            shared = (written[0] & used[1]) | (written[1] & used[0])
            if all(_stays_in_row(stage, rows, shared) for stage in earlier + later):
                return Launch(rows, earlier + later)
    return None


def _accesses(kernel: Kernel) -> Iterator[tuple[Buffer, Extent]]:
    yield from ((load.buffer, load.address) for load in kernel.loads)
    yield from ((store.buffer, store.address) for store in kernel.stores)


def _stays_in_row(stage: Stage, rows: Extent, buffers: set[Buffer]) -> bool:
    """Whether row `r` of a stage touches only the `r`-th of the equal parts of each of `buffers`."""
    row = loop_variable("row", rows)
    offset = loop_variable("i", stage.scale) if stage.scale != 1 else 0
    first = {stage.kernel.variables[0]: row * stage.scale + offset}
    for buffer, address in _accesses(stage.kernel):
        if buffer.home in buffers:
            width = exact_quotient(buffer.length, rows)
            if width is None:
                return False
            within = substitute(address, first) - row * width
            if not (is_nonnegative(within) and is_nonnegative(width - 1 - within)):
                return False
    return True
