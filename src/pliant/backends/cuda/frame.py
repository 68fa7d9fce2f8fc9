"""One call of a program, and the kernels that it launches.

Each step that computes has a `Plan`: a function of the call's `Frame`, which sees the actual sizes, takes what scratch
memory it needs, and launches kernels. A kernel is compiled when it is first launched, so a plan may hold variants.
"""

from __future__ import annotations

import contextlib
import operator
import struct
from collections.abc import Callable, Iterator, Sequence

from pliant.backends.cuda.context import Context
from pliant.backends.cuda.device_function import DeviceFunction
from pliant.backends.cuda.driver import Dimensions
from pliant.backends.cuda.expressions import ThreadEmitter
from pliant.backends.llvm.builder import I64, POINTER
from pliant.compiler.kernel_ir import Buffer
from pliant.core.arrays import Block
from pliant.sizes.expression import Atom, Binary, Expression, Extent, Maximum, Minimum, Quotient, Remainder, Symbol

THREADS = 256

_OPERATIONS: dict[type[Binary], Callable[[int, int], int]] = {
    Quotient: lambda left, right: left // right if right else 0,
    Remainder: lambda left, right: operator.mod(left, right) if right else left,
    Minimum: min,
    Maximum: max,
}


class Frame:
    """The values of a call's symbols and the addresses of its buffers."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.driver = context.driver
        # Buffers stand for their homes.
        self.values: dict[Buffer | Atom, int] = {}
        self.allocations: dict[Buffer, Block] = {}
        # The address of the word that names the first check to fail on the GPU, or 0 while no check is pending.
        self.status = 0
        self._sizes: dict[Expression, int] = {}

    def assign(self, values: dict[Atom, int]) -> None:
        """Give symbols new values."""
        self.values.update(values.items())
        self._sizes.clear()

    def size(self, size: Extent) -> int:
        """The value of an expression that the host knows."""
        if isinstance(size, int):
            return size
        value = self._sizes.get(size)
        if value is None:
            value = self._sizes[size] = self._evaluate(size)
        return value

    def _evaluate(self, size: Expression) -> int:
        if isinstance(size, Binary):
            value = _OPERATIONS[type(size)](self.size(size.left), self.size(size.right))
        elif isinstance(size, Atom):
            value = self.values[size]
        else:
            value = 0
            for monomial, term in size.terms:
                for atom in monomial:
                    term *= self.size(atom)
                value += term
        if not -(2**63) <= value < 2**63:
            raise OverflowError(f"a size in a compiled program does not fit 64 bits: {value}; use smaller sizes")
        return value

    def acquire(self, buffer: Buffer) -> None:
        """Give a buffer memory."""
        size = buffer.dtype.itemsize
        for extent in buffer.shape:
            size *= max(self.size(extent), 0)
        self.hold(buffer, self.context.pool.allocate(size))

    def hold(self, buffer: Buffer, allocation: Block) -> None:
        """Give a buffer this memory, in place of any that it had."""
        self.allocations[buffer.home], self.values[buffer.home] = allocation, allocation.address

    def release(self, buffer: Buffer) -> None:
        """Take a buffer's memory away."""
        self.allocations.pop(buffer.home, None)

    @contextlib.contextmanager
    def scratch(self, *buffers: Buffer) -> Iterator[None]:
        """Give memory, for a while, to buffers that a plan has made for itself."""
        try:
            for buffer in buffers:
                self.acquire(buffer)
            yield
        finally:
            for buffer in buffers:
                self.release(buffer)


Plan = Callable[[Frame], None]


class DeviceKernel:
    """A kernel that `write` emits, and that is passed `arguments`.

    `form` must name all that its code depends on, since kernels of one form share their code, also on disk. Its
    first word is the name that profilers show. Every kernel returns at once if a check has failed before it, so it may
    rely on what the checks say, as on the CPU.
    """

    def __init__(
        self,
        form: str,
        arguments: Sequence[Buffer | Symbol],
        write: Callable[[ThreadEmitter], None],
        threads: int = THREADS,
        shared_bytes: int = 0,
    ) -> None:
        self._name = f"pliant_{form.split(maxsplit=1)[0]}"
        self._form = f"{threads} threads, {shared_bytes} shared bytes\n{form}"
        self._arguments = list(arguments)
        self._keys = [each.home if isinstance(each, Buffer) else each for each in arguments]
        self._pack = struct.Struct(f"{len(arguments) + 1}q").pack
        self._write = write
        self._threads = threads
        self._shared_bytes = shared_bytes

    def text(self) -> str:
        """The kernel as a module of LLVM IR."""
        types = (POINTER if isinstance(each, Buffer) else I64 for each in self._arguments)
        function = DeviceFunction(self._name, [POINTER, *types], self._threads)
        status, *parameters = function.arguments
        with function.when(status != 0), function.when(function.load(I64, status) != 0):
            function.return_()
        values = dict(zip(self._arguments, parameters))
        self._write(ThreadEmitter(function, values.__getitem__, values.__getitem__))
        return function.module_text()

    def launch(self, frame: Frame, grid: Dimensions, threads: int | None = None) -> None:
        """Start `grid` blocks, unless that is none. They have `threads` threads, if that is to be fewer than usual."""
        if min(grid) > 0:
            function = frame.context.function(self._name, self._form, self.text, self._shared_bytes)
            arguments = self._pack(frame.status, *map(frame.values.__getitem__, self._keys))
            frame.driver.launch(function, grid, (threads or self._threads, 1, 1), arguments, self._shared_bytes)

    def launch_threads(self, frame: Frame, count: int) -> None:
        """Start at least `count` threads along x, in whole warps. One thread, as for a check, stays alone."""
        threads = 1 if count == 1 else min(-(-max(count, 1) // 32) * 32, self._threads)
        self.launch(frame, (-(-count // threads), 1, 1), threads)
