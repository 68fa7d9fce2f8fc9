"""A graph as kernels for the GPU, ready to be called on arrays of either device."""

from __future__ import annotations

import contextlib
import signal
import textwrap
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pliant.backends.cpu.executable import Executable as CpuExecutable
from pliant.backends.cuda import gpu as gpus
from pliant.backends.cuda.partition import partition
from pliant.backends.cuda.schedule import GpuSchedule
from pliant.backends.cuda.steps import Run, Runner, Stopped
from pliant.backends.failures import raise_for
from pliant.compiler.kernel_ir import Buffer, Repeat
from pliant.compiler.pipeline import compile_graph
from pliant.compiler.printing import format_program
from pliant.core import journal
from pliant.core.arrays import Array, DeviceArray, assign, on_host
from pliant.core.state import setting
from pliant.graph.interpreter import interpret
from pliant.graph.ir import Graph, Value
from pliant.graph.size_nodes import GuardMiss
from pliant.sizes.expression import Symbol


class Executable:
    """The GPU's `backends.executables.Executable`.

    The host's part of the graph runs first. Then the inputs that are on the host go to the GPU in one copy.
    """

    def __init__(self, graph: Graph, updates: Mapping[int, int] | None = None) -> None:
        self.graph = graph
        self.updates = dict(updates or {})
        host, self._found, self._device = partition(graph)
        self._host = None if host is None else CpuExecutable(host)
        # The positions, among all outputs, of those that the GPU computes.
        own = [k for k, value in enumerate(graph.outputs) if host is None or value not in host.outputs]
        written = {place: self.updates[k] for place, k in enumerate(own) if k in self.updates}
        self.program = compile_graph(self._device, written, GpuSchedule())
        self._returned = [k for k in own if k not in self.updates]
        self._from_host = [k for k in range(len(graph.outputs)) if k not in own]
        self._runner = Runner(self.program)
        steps = self.program.body.steps
        self._used = {*self.program.updates, *(buffer.home for step in steps for buffer in step.reads)}
        self._is_interruptible = not self.updates or any(isinstance(step, Repeat) for step in steps)
        self._has_collectives = any(call.node.primitive.is_collective for call in self._runner.host_calls)
        self._constants: dict[gpus.Gpu, list[DeviceArray]] = {}

    def __call__(self, arrays: Sequence[Array], sizes: Sequence[int] = ()) -> list[Array]:
        with journal.attempts() if self._has_collectives else contextlib.nullcontext():
            try:
                with contextlib.nullcontext() if self._is_interruptible else _interrupts_deferred():
                    return self._call(arrays, sizes)
            except Stopped as stop:
                check = stop.check
            if self._has_collectives:
                journal.rewind()
            raise_for(check, self.graph, arrays, sizes)

    def _call(self, arrays: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
        program, run = self.program, Run(gpus.holding(arrays))
        self._bind_sizes(run, arrays, sizes)
        known: dict[Value, Array] = dict(zip(self.graph.inputs, arrays))
        computed = self._run_host(run, known, arrays, sizes)
        known = computed | known
        given = {x: known[value] for x, value in zip(program.inputs, self._device.inputs) if x in self._used}
        placed = self._bind_memory(run, given)
        self._runner(run)

        outputs: dict[int, Array] = {}
        for position, buffer, shape in zip(self._returned, program.outputs, program.output_shapes):
            block = run.allocations[buffer.home]
            array = DeviceArray(run.gpu, block, block.address, tuple(map(run.size, shape)), buffer.dtype.numpy)
            outputs[position] = array if self.graph.outputs[position].on_gpu else on_host(array)
        for buffer in program.updates:
            if placed[buffer] is not given[buffer]:
                assign(given[buffer], placed[buffer])
        for position in self._from_host:
            value = computed[self.graph.outputs[position]]
            if position in self.updates:
                assign(arrays[self.updates[position]], value)
            else:
                # One value may be several outputs, each with memory of its own.
                outputs[position] = value.copy() if any(value is other for other in outputs.values()) else value
        return [outputs[position] for position in sorted(outputs)]

    def _bind_sizes(self, run: Run, arrays: Sequence[Array], sizes: Sequence[int]) -> None:
        values = run.values
        values.update(zip(self.graph.size_inputs, sizes, strict=True))
        for value, shape, array in zip(self.graph.inputs, self.program.input_shapes, arrays):
            fits = array.dtype == value.dtype.numpy and len(array.shape) == len(shape) and array.flags.c_contiguous
            for size, actual in zip(shape, array.shape):
                if isinstance(size, Symbol):
                    values[size] = actual
                else:
                    fits &= size == actual
            if not fits:
                raise GuardMiss(f"an input is {array.dtype}{array.shape}, not {value.dtype.name}{value.shape}")
        if not all(arrays[position].flags.writeable for position in self.updates.values()):
            raise RuntimeError("a compiled function writes to a tensor that shares a read-only array; clone() it first")

    def _run_host(
        self, run: Run, known: Mapping[Value, Array], arrays: Sequence[Array], sizes: Sequence[int]
    ) -> dict[Value, Array]:
        """The outputs of the host's part. The symbols that it defines get their values."""
        if self._host is None:
            return {}
        graph = self._host.graph
        try:
            results = self._host([on_host(known[x]) for x in graph.inputs], list(map(run.size, graph.size_inputs)))
        except GuardMiss:
            raise
        except Exception:
            # Something that comes earlier in the whole graph may fail as well.
            with setting(interpreter=None):
                interpret(self.graph, arrays, sizes)
            raise
        run.assign(dict(zip(reversed(self._found), map(int, reversed(results)))))
        return dict(zip(graph.outputs, results))

    def _bind_memory(self, run: Run, given: Mapping[Buffer, Array]) -> dict[Buffer, DeviceArray]:
        """Give the inputs and the constants their addresses."""
        gpu, constants = run.gpu, self.program.constants
        if gpu not in self._constants:
            self._constants[gpu] = gpu.upload_together(list(constants.values()))
        placed = {buffer: array for buffer, array in given.items() if isinstance(array, DeviceArray)}
        staged = {buffer: array for buffer, array in given.items() if isinstance(array, np.ndarray)}
        placed.update(zip(staged, gpu.upload_together(list(staged.values()))))
        placed.update(zip(constants, self._constants[gpu]))
        for buffer, array in placed.items():
            run.allocations[buffer], run.values[buffer] = array.base, array.address
        return placed

    def describe(self) -> str:
        """The kernels and the memory plan, as text. A host call is a round trip."""
        parts = {} if self._host is None else {"on the host": self._host.describe()}
        parts["on the GPU"] = format_program(self.program)
        if trips := [f"{call.node.primitive.name}  # {call.node.location}" for call in self._runner.host_calls]:
            parts["round trips to the host"] = "\n".join(trips)
        return "\n".join(f"{title}:\n{textwrap.indent(text, '  ')}" for title, text in parts.items())


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Let Ctrl-C wait for the end of a block, so that it cannot leave some inputs written and others not."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrived: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            signal.raise_signal(signal.SIGINT)
