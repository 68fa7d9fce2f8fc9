"""Merge kernels that run over the same elements.

Assumes freshly lowered steps. A kernel moves only earlier, and never past a step that writes what it reads or past a
barrier. In a merged kernel, a load of what the kernel itself stores is replaced by the stored value.
"""

from __future__ import annotations

from dataclasses import replace

from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.kernel_ir import Block, Buffer, Kernel, Step, safe_tail
from pliant.scalar.expression import load, replace_operands

# Beyond this many nodes or stores, a loop runs out of registers and prefetch streams.
_LARGEST_KERNEL = 400
_MOST_STORES = 16
# Kernels that only read the same memory gain less from merging than a producer and its consumer do.
_MOST_SIBLING_STORES = 8
# How many steps back to look for a kernel that reads the same memory.
_SIBLING_DISTANCE = 12
# What follows a row's reduction runs on one lane, so only cheap things should.
_AFTER_REDUCTION_COST = 6


def fuse(block: Block, final_values: set[Buffer]) -> None:
    """Merge the kernels of one block. Those that write `final_values` stay behind everything that can fail."""
    first_safe = safe_tail(block.steps)
    steps: list[Step] = []
    writers: dict[Buffer, int] = {}
    barrier = tail = -1
    for position, step in enumerate(block.steps):
        place = None
        if isinstance(step, Kernel) and _is_plain(step):
            floor = tail if position >= first_safe and not final_values.isdisjoint(step.writes) else barrier
            place = _merge_into(steps, step, max([floor, *(writers.get(buffer, -1) for buffer in step.reads)]))
        if place is None:
            place = len(steps)
            steps.append(step)
            barrier = place if step.is_barrier else barrier
            tail = place if step.can_fail else tail
        for buffer in step.writes:
            writers[buffer] = max(place, writers.get(buffer, -1))
    block.steps = steps


def _is_plain(step: Step) -> bool:
    return isinstance(step, Kernel) and not step.is_update and step.source is None


def _merge_into(steps: list[Step], kernel: Kernel, earliest: int) -> int | None:
    """Merge `kernel` with one of `steps` from `earliest` on, and return which."""
    candidates = [earliest, *range(len(steps) - 1, max(earliest, len(steps) - 1 - _SIBLING_DISTANCE), -1)]
    for place in candidates:
        host = steps[place] if place >= 0 else None
        merged = _merged(host, kernel) if isinstance(host, Kernel) and _is_worthwhile(host, kernel) else None
        if merged is not None:
            steps[place] = merged
            return place
    return None


def _is_worthwhile(first: Kernel, second: Kernel) -> bool:
    if not _is_plain(first) or first.variables != second.variables or second.has_inner_loop:
        return False
    store_count = len(first.stores) + len(second.stores)
    if len(first.scalars) + len(second.scalars) > _LARGEST_KERNEL or store_count > _MOST_STORES:
        return False
    consumes = not set(first.writes).isdisjoint(second.reads)
    if first.has_inner_loop:
        return consumes and arithmetic_cost(second.scalars) <= _AFTER_REDUCTION_COST
    variables = set(first.variables)
    shared = (scalar for scalar in set(first.loads).intersection(second.loads) if variables <= scalar.symbols)
    return consumes or (bool(variables) and any(shared) and store_count <= _MOST_SIBLING_STORES)


def _merged(first: Kernel, second: Kernel) -> Kernel | None:
    """One kernel for two over the same variables, unless the second reads other elements than the first has stored."""
    stored = {load(store.buffer, store.address, store.value.dtype): store.value for store in first.stores}
    stores = tuple(store._replace(value=replace_operands(store.value, stored)) for store in second.stores)
    merged = replace(first, stores=first.stores + stores)
    return merged if set(first.writes).isdisjoint(merged.reads) else None
