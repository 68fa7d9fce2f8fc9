"""A graph as machine code, ready to be called on NumPy arrays."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np

from pliant.backends.cpu import boundary, jit, tables
from pliant.backends.cpu.entry import ProgramWriter
from pliant.backends.cpu.host_calls import run_host_call
from pliant.backends.cpu.routines import routine_address
from pliant.backends.cpu.schedule import ELEMENTS, CpuSchedule
from pliant.backends.cpu.target import Target, host_target
from pliant.backends.failures import raise_for
from pliant.compiler.pipeline import compile_graph
from pliant.compiler.printing import format_program
from pliant.core import dtypes, journal
from pliant.graph.ir import Graph
from pliant.graph.size_nodes import GuardMiss


def _routine_address(target: Target, name: str, dtype: dtypes.DType) -> int:
    return routine_address(name, ELEMENTS[dtype], target)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Compiling makes many objects that all stay alive, and Python would search them for garbage again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Executable:
    """The CPU's `backends.executables.Executable`."""

    @without_collections()
    def __init__(self, graph: Graph, updates: Mapping[int, int] | None = None, target: Target | None = None) -> None:
        self.graph = graph
        self.updates = dict(updates or {})
        self.program = compile_graph(graph, self.updates, CpuSchedule())
        target = target or host_target()
        writer = ProgramWriter(self.program, target, functools.partial(_routine_address, target))
        names = writer.tables.function_names()
        self._library = jit.load(writer.describe(), writer.finish, names, boundary.runtime_symbols(), target)
        self._data = writer.tables.finish({name: self._library.address(name) for name in names})
        self._checks = writer.checks
        self._labels = writer.labels  # The timeline holds them only weakly.
        self._has_collectives = any(call.node.primitive.is_collective for call in writer.host_calls)
        self._host = functools.partial(run_host_call, writer.host_calls)
        self._run = boundary.runner(self._data)

    def __call__(self, arrays: Sequence[np.ndarray], sizes: Sequence[int] = ()) -> list[np.ndarray]:
        if self._has_collectives:
            with journal.attempts():
                outputs = self._run(self._host, list(arrays), tuple(sizes))
                if type(outputs) is list:
                    return outputs
                journal.rewind()
                self._fail(outputs, arrays, sizes)
        # A list of our own keeps the arrays alive while the program runs without the GIL.
        outputs = self._run(self._host, list(arrays), tuple(sizes))
        return outputs if type(outputs) is list else self._fail(outputs, arrays, sizes)

    def _fail(self, status: int, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> NoReturn:
        if status == tables.OUT_OF_MEMORY:
            shapes = ", ".join(str(array.shape) for array in arrays[:8])
            raise MemoryError(
                f"a compiled program cannot allocate a tensor for inputs of shapes {shapes}; use smaller sizes"
            )
        if status == tables.SIZE_OVERFLOW:
            given = ", ".join([*(f"shape {array.shape}" for array in arrays[:8]), *map(str, sizes[:8])])
            raise OverflowError(f"a size in a compiled program does not fit 64 bits for {given}; use smaller sizes")
        if status == tables.INPUT_MISMATCH:
            raise self._input_mismatch(arrays)
        raise_for(self._checks[status - 1], self.graph, arrays, sizes)

    def _input_mismatch(self, arrays: Sequence[np.ndarray]) -> Exception:
        for position, (value, array) in enumerate(zip(self.graph.inputs, arrays)):
            if position in self.updates.values() and not array.flags.writeable:
                return RuntimeError(
                    "a compiled function writes to a tensor that shares a read-only array; clone() it first"
                )
            static = [(size, actual) for size, actual in zip(value.shape, array.shape) if isinstance(size, int)]
            if array.dtype != value.dtype.numpy or array.ndim != len(value.shape) or any(a != b for a, b in static):
                return GuardMiss(f"an input is {array.dtype}{array.shape}, not {value.dtype.name}{value.shape}")
        return GuardMiss("an input is not a contiguous array")

    def describe(self) -> str:
        """The kernels and the memory plan, as text."""
        return format_program(self.program)
