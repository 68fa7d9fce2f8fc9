"""Ask early for the rows that a kernel reads or adds to at random, as an embedding or a sparse product does.

The processor cannot guess where an index leads. A kernel can, since it only has to read the index of a later iteration.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pliant.backends.cpu.expressions import Emitter
from pliant.backends.llvm.builder import Value
from pliant.backends.llvm.expressions import Range, range_of
from pliant.backends.llvm.scalar_ops import memory_type
from pliant.compiler.kernel_ir import Buffer, Kernel, extent_of, loads_in
from pliant.scalar.expression import computed_in
from pliant.sizes.expression import Extent, Symbol, stride_of, symbols_of

_LINE_BYTES = 64
# After this much of a row, the processor's own prefetcher has caught up.
_MOST_BYTES = 256
# A table of this size stays in the cache.
_CACHED_BYTES = 1 << 19
# How many iterations ahead rows are asked for, if each has one and if each has a segment of them.
_ROWS_AHEAD, _SEGMENTS_AHEAD = 12, 1
_MOST_OF_A_SEGMENT = 32


class RandomRows(NamedTuple):
    """An access that runs `along` one row in each iteration of a loop, or along one for each value `over` a range."""

    buffer: Buffer
    address: Extent
    dtype: np.dtype
    along: Range
    over: Range | None


def random_rows(kernel: Kernel, depth: int) -> list[RandomRows]:
    """The rows that an index chooses anew in each iteration of the kernel's loop at `depth`."""
    variable = kernel.variables[depth]
    inner = {each: Range(each, 0, extent_of(each)) for each in kernel.variables[depth + 1 :]}
    reduced = {scalar.variable: range_of(scalar) for scalar in kernel.scalars if scalar.op == "reduce"}
    bound = {*inner, *(scalar.variable for scalar in kernel.scalars)}
    accesses = [(load.buffer, load.address, load.dtype) for load in kernel.loads]
    accesses += [(store.buffer, store.address, store.value.dtype) for store in kernel.stores]
    found = []
    for buffer, address, dtype in dict.fromkeys(accesses):
        indices = list(computed_in(address))
        is_small = isinstance(buffer.length, int) and buffer.length * dtype.itemsize <= _CACHED_BYTES
        if is_small or all(load.buffer.ascends for load in loads_in(*indices)):
            continue
        in_indices = set[Symbol]().union(*(index.symbols for index in indices))
        over = [reduced.get(each) for each in in_indices & bound]
        along = [inner.get(each) or reduced.get(each) for each in (symbols_of(address) & bound) - in_indices]
        if len(along) != 1 or along[0] is None or len(over) > 1 or None in over:
            continue
        ends = set[Symbol]().union(*(symbols_of(end) for each in (*along, *over) if each for end in each[1:]))
        if bound.isdisjoint(ends) and variable in in_indices | ends and stride_of(address, along[0].variable) == 1:
            found.append(RandomRows(buffer, address, dtype, along[0], next(iter(over), None)))
    return found


def prefetch(emitter: Emitter, rows: Sequence[RandomRows], variable: Symbol, index: Value, stop: Value) -> None:
    """Ask for the `rows` of an iteration after `index`, but before `stop`, so that its indices exist."""
    function = emitter.function
    for row in rows:
        later = function.minimum(index + (_ROWS_AHEAD if row.over is None else _SEGMENTS_AHEAD), stop - 1)
        with emitter.scope(variable, later), _each_row(emitter, row):
            first = function.offset(emitter.pointer_of(row.buffer), emitter.size(row.address), memory_type(row.dtype))
            length = row.along.length
            size = min(length * row.dtype.itemsize, _MOST_BYTES) if isinstance(length, int) else _MOST_BYTES
            last = None if isinstance(length, int) else emitter.size(length) * row.dtype.itemsize - 1
            for distance in range(0, size, _LINE_BYTES):
                function.prefetch(
                    function.offset(first, distance if last is None else function.minimum(last, distance))
                )


@contextlib.contextmanager
def _each_row(emitter: Emitter, row: RandomRows) -> Iterator[None]:
    function, start = emitter.function, emitter.size(row.along.start)
    with function.when(start < emitter.size(row.along.stop)), emitter.scope(row.along.variable, start):
        if row.over is None:
            yield
            return
        first = emitter.size(row.over.start)
        stop = function.minimum(emitter.size(row.over.stop), first + _MOST_OF_A_SEGMENT)
        with function.loop(first, stop) as entry, emitter.scope(row.over.variable, entry):
            yield
