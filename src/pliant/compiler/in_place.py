"""Let a buffer take the memory of one whose contents are dead, and write the program's updates into its inputs.

Assumes fused steps, before launches are formed. Guarantees that an input changes only after the last step that can
fail, or after its old elements have been put in an undo log.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from pliant.compiler.formulas import Writer
from pliant.compiler.fusion import results_of, safe_tail
from pliant.compiler.kernel_ir import Block, Buffer, Call, Kernel, Program, Step, Store, Undo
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
    return old.length == new.length and all(x.payload[1] in addresses for x in kernel.loads if x.payload[0] is old)


def _reusable_by(step: Step) -> tuple[Kernel | None, list[Buffer]]:
    """The kernel of a step that may write over what it reads, and the buffers that it may take."""
    if isinstance(step, Kernel):
        return (None, []) if step.is_update else (step, list(step.reads))
    if isinstance(step, Call) and step.epilogue is not None:
        # Other threads are still reading the operands.
        operands = {operand.buffer for operand in step.operands}
        return step.epilogue, [buffer for buffer in step.epilogue.reads if buffer not in operands]
    return None, []


def reuse_dead_buffers(block: Block, results: set[Buffer]) -> None:
    """Skip copies of dead buffers, and let elementwise kernels overwrite their dead operands."""
    last_read = _last_reads(block.steps)
    writer_counts = Counter(buffer for step in block.steps for buffer in step.writes)
    kept = []
    for position, step in enumerate(block.steps):
        kernel, candidates = _reusable_by(step)
        dead = [b for b in candidates if last_read[b] == position and b.home in block.owned and b not in results]
        if kernel is not None and kernel.source in dead and _is_fresh(kernel.stores[0].buffer, block):
            kernel.stores[0].buffer.shares = kernel.source
            continue
        for new in kernel.writes if kernel is not None else ():
            old = next((b for b in dead if kernel is not None and _is_overwritable(kernel, b, new)), None)
            if old is not None and _is_fresh(new, block) and writer_counts[new] == 1:
                new.shares = old
                dead.remove(old)
        kept.append(step)
    block.steps = kept


def _is_fresh(buffer: Buffer, block: Block) -> bool:
    return buffer.shares is None and buffer in block.owned


def commit_updates(program: Program) -> None:
    """Compute each update in its input's own memory where that is safe, and otherwise copy it there at the end."""
    block = program.body
    last_read = _last_reads(block.steps)
    tail = safe_tail(block.steps)
    writers: dict[Buffer, list[int]] = {}
    copied_from: dict[Buffer, Buffer] = {}
    for position, step in enumerate(block.steps):
        for buffer in step.writes:
            writers.setdefault(buffer, []).append(position)
        if isinstance(step, Kernel) and step.source is not None:
            copied_from[step.stores[0].buffer] = step.source
    writer = Writer(Block(owned=block.owned), prefix="log")
    replacements: dict[int, list[Step]] = {}
    late = []
    for target, final in program.updates.items():
        # Each buffer of the chain starts as a copy of the one before it, which is dead by then.
        chain = [final]
        while chain[0] in copied_from and last_read[copied_from[chain[0]]] == writers[chain[0]][0]:
            if chain[0] is not final and chain[0] in results_of(program):
                break
            chain.insert(0, copied_from[chain[0]])
        if chain[0] is target:
            for buffer in chain[1:]:
                buffer.shares = target
                copy, *updates = writers[buffer]
                replacements[copy] = []
                for position in updates:
                    if position < tail:
                        replacements[position] = _logged(writer, block.steps[position], target)
            continue
        (position, *others) = writers.get(final, [-1])
        step = block.steps[position]
        is_last_reader = position >= max(tail, last_read.get(target, 0)) and not others
        if is_last_reader and isinstance(step, Kernel) and _is_overwritable(step, target, final):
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
