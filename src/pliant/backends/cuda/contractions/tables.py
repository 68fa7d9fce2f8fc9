"""A chain's sums: small tables to which every pair adds, such as the gradient of a bias for relative positions.

Atomic additions would come in no fixed order. So each warp has a copy of its own, and a last kernel adds those up.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from pliant.backends.cuda.contractions.tasks import resident_blocks
from pliant.backends.cuda.device_function import WARP
from pliant.backends.cuda.expressions import ThreadEmitter
from pliant.backends.cuda.frame import Frame
from pliant.backends.cuda.kernels import plan_kernel
from pliant.backends.llvm.builder import I1, I32, Value
from pliant.compiler.kernel_ir import Buffer, Kernel, Store, loop_variable
from pliant.core.location import Location
from pliant.scalar.expression import load, reduce_over
from pliant.sizes.expression import Symbol

# The elements of the tables, times the blocks that have copies of them.
_MOST_ELEMENTS = 1 << 22


class Tables:
    """The copies of some sums."""

    def __init__(self, sums: Sequence[Store], location: Location) -> None:
        self._count = count = Symbol("copies", 0)
        self._copies = {x.buffer: Buffer("copies", (x.buffer.length, count), x.buffer.dtype) for x in sums}
        self.arguments: list[Buffer | Symbol] = [*self._copies.values(), count] if sums else []
        self._totals = []
        for table, copies in self._copies.items():
            index, copy = loop_variable("i", table.length), loop_variable("r", count)
            total = reduce_over("add", copy, load(copies, index * count + copy, table.dtype.numpy))
            self._totals.append(plan_kernel(Kernel((index,), (Store(table, index, total),), location)))

    def most_blocks(self, frame: Frame, wanted: int) -> int:
        """How many of the blocks that are wanted may have copies."""
        if not self._copies:
            return wanted
        length = sum(frame.size(table.length) for table in self._copies)
        return min(wanted, resident_blocks(frame), 1 + _MOST_ELEMENTS // (length + 1))

    @contextlib.contextmanager
    def summed(self, frame: Frame, warps: int) -> Iterator[None]:
        """Provide copies for the launch in the body, and then fill the tables."""
        if self._copies:
            frame.assign({self._count: warps})
        with frame.scratch(*self._copies.values()):
            for copies in self._copies.values():
                frame.driver.fill(frame.values[copies], 0, frame.size(copies.length) * copies.dtype.itemsize)
            yield
            for plan in self._totals:
                plan(frame)

    def add(self, emitter: ThreadEmitter, store: Store, is_real: Value) -> None:
        """Add each lane's value, if it `is_real`. Lanes with one address first add theirs up, in a fixed order."""
        function, value = emitter.function, emitter.scalar(store.value)
        address = function.select(is_real, emitter.size(store.address), -1)
        lane, everyone = function.special("laneid", I32), function.constant(I32, -1)
        peers = function.call("llvm.nvvm.match.any.sync.i64", I32, everyone, address)
        # Each lane points to its next peer, or past the warp. Each round doubles how many values it holds.
        following = function.intrinsic("cttz", peers & (-2 << lane), function.constant(I1, 0))
        for _ in range(WARP.bit_length() - 1):
            exists = following < WARP
            value = function.select(exists, value + function.exchange("idx", value, following), value)
            following = function.select(exists, function.exchange("idx", following, following), following)
        with function.when(is_real & (peers & ~(-1 << lane) == 0)):
            position = address * emitter.size(self._count) + function.binary("udiv", function.thread_in_grid(), WARP)
            pointer = function.offset(emitter.pointer_of(self._copies[store.buffer]), position, value.type)
            function.store(function.load(value.type, pointer) + value, pointer)
        function.warp_barrier()
