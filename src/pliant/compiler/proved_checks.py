"""Drop the checks of elements that cannot fail, such as that of an index which has just been clamped.

Assumes freshly lowered steps, in which a buffer that one plain kernel fills holds only what that kernel stores.
"""

from __future__ import annotations

from collections import Counter

from pliant.compiler.kernel_ir import Block, Buffer, Check, Kernel
from pliant.compiler.ranges import Range, Ranges

# How many kernels back from a check to look for what limits its values.
_REACH = 6


def drop_proved_checks(block: Block) -> None:
    """Remove each check whose margin is never negative, whatever the program's inputs hold."""
    writer_counts = Counter(buffer for step in block.steps for buffer in step.writes)
    reach: dict[Buffer, int] = {}
    for step in reversed(block.steps):
        if isinstance(step, Check | Kernel):
            left = _REACH if isinstance(step, Check) else max(reach.get(buffer, 0) for buffer in step.writes) - 1
            reach.update({buffer: max(left, reach.get(buffer, 0)) for buffer in step.reads if left > 0})
    contents: dict[Buffer, Range | None] = {}
    ranges = Ranges(lambda scalar: contents.get(scalar.buffer) if scalar.op == "load" else None)
    kept = []
    for step in block.steps:
        if isinstance(step, Kernel) and not step.is_update and len(step.stores) == 1:
            (store,) = step.stores
            if store.buffer in reach and writer_counts[store.buffer] == 1:
                contents[store.buffer] = ranges.of(store.value)
        if not (isinstance(step, Check) and step.reads and ranges.of_size(step.margin).low >= 0):
            kept.append(step)
    block.steps = kept
