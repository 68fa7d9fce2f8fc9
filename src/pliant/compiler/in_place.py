"""Let a buffer take the memory of one whose contents are dead, and write the program's updates into its inputs.

Assumes fused steps, before launches are formed. Guarantees that an input changes only after the last step that can
fail, or after its old elements have been put in an undo log.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Block, Buffer, Kernel, Program, Step, Store, Undo, safe_tail
from pliant.compiler.lowering.formulas import Writer
from pliant.core import dtypes
from pliant.scalar.expression import from_size, load
from pliant.sizes.arithmetic import flatten_index


def _last_reads(steps: Iterable[Step]) -> dict[Buffer, int]:
    return {buffer: position for position, step in enumerate(steps) for buffer in step.reads}


def _is_overwritable(kernel: Kernel, old: Buffer, new: Buffer) -> bool:
    """Whether `kernel` reads each element of `old` only in the iteration that writes the same element of `new`."""
    if old.dtype.itemsize != new.dtype.itemsize or old.dtype.is_complex != new.dtype.is_complex:
        return False
    addresses = {store.address for store in kernel.stores if store.buffer is new}
    return old.length == new.length and all(read.address in addresses for read in kernel.loads if read.buffer is old)


def _reusable_by(step: Step) -> tuple[Kernel, list[Buffer]] | None:
    """The kernel of a step that may write over what it reads, and the buffers that it may take."""
    if isinstance(step, Kernel) and not step.is_update:
        return step, list(step.reads)
    if isinstance(step, Contraction) and step.epilogue is not None:
        # Other threads are still reading the operands.
        return step.epilogue, [buffer for buffer in step.epilogue.reads if buffer not in step.operands]
    return None


def reuse_dead_buffers(block: Block, results: set[Buffer]) -> None:
    """Skip copies of dead buffers, and let elementwise kernels overwrite their dead operands."""
    last_read = _last_reads(block.steps)
    writer_counts = Counter(buffer for step in block.steps for buffer in step.writes)
    skipped = set()
    for position, step in enumerate(block.steps):
        if (reusable := _reusable_by(step)) is None:
            continue
        kernel, operands = reusable
        dead = [old for old in operands if last_read[old] == position and old.home in block.owned]
        dead = [old for old in dead if old not in results]
        if kernel.source in dead and _is_fresh(kernel.stores[0].buffer, block):
            kernel.stores[0].buffer.shares = kernel.source
            skipped.add(step)
            continue
        for new in kernel.writes:
            old = next((old for old in dead if _is_overwritable(kernel, old, new)), None)
            if old is not None and _is_fresh(new, block) and writer_counts[new] == 1:
                new.shares = old
                dead.remove(old)
    block.steps = [step for step in block.steps if step not in skipped]


def _is_fresh(buffer: Buffer, block: Block) -> bool:
    return buffer.shares is None and buffer in block.owned


class _Uses:
    """Where in a list of steps each buffer is written and last read."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self.tail = safe_tail(steps)
        self.last_read = _last_reads(steps)
        self.writers: dict[Buffer, list[int]] = {}
        self.copied_from: dict[Buffer, Buffer] = {}
        for position, step in enumerate(steps):
            for buffer in step.writes:
                self.writers.setdefault(buffer, []).append(position)
            if isinstance(step, Kernel) and step.source is not None:
                self.copied_from[step.stores[0].buffer] = step.source

    def chain_of_copies(self, final: Buffer, results: set[Buffer]) -> list[Buffer]:
        """The buffers that lead to `final`. Each starts as a copy of the one before it, which is dead by then."""
        chain = [final]
        while (source := self.copied_from.get(chain[0])) and self.last_read[source] == self.writers[chain[0]][0]:
            if chain[0] is not final and chain[0] in results:
                break
            chain.insert(0, source)
        return chain

    def can_overwrite(self, target: Buffer, final: Buffer) -> bool:
        """Whether one kernel writes `final`, after all that can fail and all else that reads `target`."""
        positions = self.writers.get(final, [])
        if len(positions) != 1 or positions[0] < max(self.tail, self.last_read.get(target, 0)):
            return False
        step = self.steps[positions[0]]
        return isinstance(step, Kernel) and _is_overwritable(step, target, final)


def commit_updates(program: Program) -> None:
    """Compute each update in its input's own memory where that is safe, and otherwise copy it there at the end."""
    block, results = program.body, program.results
    uses = _Uses(block.steps)
    writer = Writer(Block(owned=block.owned), prefix="log")
    replacements: dict[int, list[Step]] = {}
    late = []
    for target, final in program.updates.items():
        origin, *copies = uses.chain_of_copies(final, results)
        if origin is target:
            for buffer in copies:
                buffer.shares = target
                copy, *updates = uses.writers[buffer]
                replacements[copy] = []
                for position in updates:
                    if position < uses.tail:
                        replacements[position] = _logged(writer, block.steps[position], target)
        elif uses.can_overwrite(target, final):
            final.shares = target
        else:
            late.append((target, final))
    writer.block.steps = [new for place, step in enumerate(block.steps) for new in replacements.get(place, [step])]
    for target, final in late:
        writer.copy(writer.read(final), target)
    block.steps = writer.block.steps


def _logged(writer: Writer, update: Step, target: Buffer) -> list[Step]:
    """An update of an input, after steps that save the elements it is about to overwrite."""
    assert isinstance(update, Kernel)
    shape = (*update.extents, len(update.stores))
    addresses, values = writer.buffer(shape, dtypes.int64), writer.buffer(shape, target.dtype.to_real())
    saves: list[Store] = []
    for part, store in enumerate(update.stores):
        entry = flatten_index((*update.variables, part), shape)
        saves.append(Store(addresses, entry, from_size(store.address)))
        saves.append(Store(values, entry, load(store.buffer, store.address, store.value.dtype)))
    return [Kernel(update.variables, tuple(saves), update.location), Undo(target, addresses, values), update]
