"""Allocate each buffer just before its first write, and free it just after its last use.

Sizes are often known only midway through a program, so blocks come from the backend's pool instead of from offsets
fixed in advance. Guarantees that nothing is allocated once an input has been overwritten without an undo log.
"""

from __future__ import annotations

from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Acquire, Block, Buffer, Call, Launch, Release, Step, Undo, safe_tail


def plan_memory(block: Block, results: set[Buffer]) -> None:
    """Insert the `Acquire` and `Release` steps of a block. `results` outlive it."""
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    kept = {buffer.home for buffer in results} | block.carried
    # These get their memory from another buffer, or from a region that fills them.
    handed_in = set()
    for position, step in enumerate(block.steps):
        for buffer in (*step.reads, *step.writes):
            if buffer.home in block.owned:
                computes = isinstance(step, Launch | Call | Contraction)
                if buffer.home not in first_use and not computes and buffer in step.writes:
                    handed_in.add(buffer.home)
                first_use.setdefault(buffer.home, position)
                last_use[buffer.home] = position
        if isinstance(step, Undo):
            kept.update(buffer.home for buffer in step.reads)
    for buffer in kept & block.owned:
        first_use.setdefault(buffer, len(block.steps))

    commit = _first_commit(block.steps)
    acquired: dict[int, list[Buffer]] = {}
    released: dict[int, list[Buffer]] = {}
    for buffer, position in first_use.items():
        if buffer not in handed_in and buffer not in block.carried:
            acquired.setdefault(min(position, commit), []).append(buffer)
        if buffer not in kept:
            released.setdefault(last_use[buffer], []).append(buffer)
    steps: list[Step] = []
    for position in range(len(block.steps) + 1):
        steps += [Acquire(acquired[position])] if position in acquired else []
        steps += block.steps[position : position + 1]
        steps += [Release(released[position])] if position in released else []
    block.steps = steps


def _first_commit(steps: list[Step]) -> int:
    """The position of the first write to an input that comes after the last step that can fail."""
    for position in range(safe_tail(steps), len(steps)):
        if any(buffer.home.is_borrowed for buffer in steps[position].writes):
            return position
    return len(steps)
