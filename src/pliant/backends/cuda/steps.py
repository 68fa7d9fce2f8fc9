"""Carry out a program: the host does the size arithmetic and the control flow, and queues kernels without waiting.

It waits only where data decides a size or a branch. A check of data does not make it wait. That check's kernel writes
its number to the *status*, after which every kernel returns at once, and the host finds out at its next read. The
status is the first word of the *mailbox*, in which such values come back, so that it costs no read of its own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from pliant.backends.cuda.contractions import plan_contraction
from pliant.backends.cuda.frame import Frame, Plan
from pliant.backends.cuda.gpu import Gpu
from pliant.backends.cuda.kernels import plan_kernel, plan_rows, plan_side_by_side
from pliant.backends.cuda.routines import plan_routine
from pliant.backends.cuda.scatters import plan_scatter
from pliant.backends.cuda.schedule import SideBySide
from pliant.compiler import kernel_ir as ir
from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Buffer, Kernel, Store, loop_variable
from pliant.core import dtypes
from pliant.core.arrays import DeviceArray
from pliant.core.dispatch import evaluate
from pliant.graph.ir import map_sizes
from pliant.scalar.expression import INT64, Computed, as_index, computed_in, constant, from_size, load
from pliant.scalar.pairs import select
from pliant.sizes.expression import Extent


class Stopped(Exception):
    """The program has stopped at `check`. If that ran on the GPU it has a `number`, which is larger for later ones."""

    def __init__(self, check: ir.Check, number: int | None = None) -> None:
        self.check, self.number = check, number


class Run(Frame):
    """A frame, with what is needed to take the call back."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu.context)
        self.gpu = gpu
        # What restores each early write to an input, after how many of the GPU's checks that write stands.
        self.undo_log: list[tuple[int, Plan]] = []

    def array(self, view: ir.Strided) -> DeviceArray:
        """A view of a buffer as it stands now."""
        dtype, home = view.dtype.numpy, view.buffer.home
        address = self.values[home] + self.size(view.offset) * dtype.itemsize
        strides = tuple(self.size(stride) * dtype.itemsize for stride in view.strides)
        return DeviceArray(self.gpu, self.allocations[home], address, tuple(map(self.size, view.shape)), dtype, strides)


_Step = Callable[[Run], None]


class Runner:
    """The steps of a program, as functions of a `Run`."""

    def __init__(self, program: ir.Program) -> None:
        self._checks: list[ir.Check] = []
        self._mailbox = Buffer("mailbox", (1,), dtypes.int64)
        self._words = 0
        self._released_after: dict[Contraction, list[Buffer]] = {}
        self.host_calls: list[ir.Call] = []
        self._body = self._block(program.body)

    def __call__(self, run: Run) -> None:
        """Run the program. If it raises, the inputs are as they were."""
        if self._words:
            run.hold(self._mailbox, run.context.pool.allocate(8 * self._words))
            run.driver.fill(run.values[self._mailbox], 0, 8 * self._words)
        try:
            try:
                self._body(run)
            finally:
                # A check that has failed on the GPU came before whatever the host has met since.
                self._poll(run)
        except BaseException as error:
            number = error.number if isinstance(error, Stopped) else None
            for checks_before, restore in reversed(run.undo_log):
                if number is None or checks_before < number:
                    restore(run)
            raise

    def _read_words(self, run: Run, count: int) -> list[int]:
        words = np.empty(1 + count, np.int64)
        run.driver.download(words, run.values[self._mailbox])
        run.status, (number, *values) = 0, words.tolist()
        if number:
            raise Stopped(self._checks[number - 1], number) from None
        return values

    def _poll(self, run: Run) -> None:
        if run.status:
            self._read_words(run, 0)

    def _reading(self, sizes: Sequence[Extent]) -> Callable[[Run], list[int]]:
        """What gives the values of sizes, all in one read if any is in the GPU's memory."""
        scalars = list(dict.fromkeys(scalar for size in sizes for scalar in computed_in(size)))
        if not scalars:
            return lambda run: list(map(run.size, sizes))
        atoms = [atom for atom in map(as_index, scalars) if isinstance(atom, Computed)]
        self._words = max(self._words, 1 + len(scalars))
        post = _plan_once([Store(self._mailbox, word, scalar) for word, scalar in enumerate(scalars, 1)])

        def read(run: Run) -> list[int]:
            post(run)
            run.assign(dict(zip(atoms, self._read_words(run, len(atoms)))))
            return list(map(run.size, sizes))

        return read

    def _block(self, block: ir.Block) -> _Step:
        for step, following in itertools.pairwise(block.steps):
            if isinstance(step, Contraction) and isinstance(following, ir.Release):
                self._released_after[step] = following.buffers
        steps = [self._PLANNERS[type(step)](self, step) for step in block.steps]

        def run_all(run: Run) -> None:
            for step in steps:
                step(run)

        return run_all

    def _acquire(self, step: ir.Acquire) -> _Step:
        return functools.partial(_for_each, Frame.acquire, step.buffers)

    def _release(self, step: ir.Release) -> _Step:
        return functools.partial(_for_each, Frame.release, step.buffers)

    def _launch(self, step: ir.Launch) -> _Step:
        kernels = [stage.kernel for stage in step.stages]
        if len(kernels) > 1:
            return plan_side_by_side(kernels) if isinstance(step, SideBySide) else plan_rows(step)
        return plan_scatter(kernels[0]) if kernels[0].ordered else plan_kernel(kernels[0])

    def _contraction(self, step: Contraction) -> _Step:
        return plan_contraction(step, self._released_after.get(step, ()))

    def _call(self, step: ir.Call) -> _Step:
        if step.is_native:
            return plan_routine(step)
        self.host_calls.append(step)

        def round_trip(run: Run) -> None:
            self._poll(run)
            operands = [run.gpu.download(run.array(view)) for view in step.operands]
            params = {name: map_sizes(param, run.size) for name, param in step.node.params.items()}
            for view, result in zip(step.results, evaluate(step.node.primitive, operands, params), strict=True):
                target = run.array(view)
                target[...] = result.astype(target.dtype, casting="same_kind", copy=False).reshape(target.shape)

        return round_trip

    def _assign(self, step: ir.Assign) -> _Step:
        read = self._reading(list(step.values.values()))
        return lambda run: run.assign(dict(zip(step.values, read(run))))

    def _check(self, step: ir.Check) -> _Step:
        if not any(computed_in(step.margin)):

            def on_host(run: Run) -> None:
                if run.size(step.margin) < 0:
                    raise Stopped(step)

            return on_host
        self._checks.append(step)
        self._words = max(self._words, 1)
        outcome = select(from_size(step.margin) < 0, constant(len(self._checks), INT64), constant(0, INT64))
        post = _plan_once([Store(self._mailbox, 0, outcome)])

        def on_gpu(run: Run) -> None:
            post(run)
            run.status = run.values[self._mailbox]

        return on_gpu

    def _move(self, step: ir.Move) -> _Step:
        def move(run: Run) -> None:
            # A stack that starts empty has never had memory.
            taken = [run.allocations.pop(x.home, run.context.pool.allocate(0)) for x in step.sources]
            for target, allocation in zip(step.targets, taken):
                run.hold(target, allocation)

        return move

    def _append(self, step: ir.Append) -> _Step:
        width = step.stack.dtype.to_real().itemsize

        def append(run: Run) -> None:
            used, added = run.size(step.used) * width, run.size(step.source.length) * width
            stack = run.allocations[step.stack.home]
            if used + added > stack.size:
                run.hold(step.stack, run.context.pool.allocate(max(2 * stack.size, used + added)))
                run.driver.copy(run.values[step.stack.home], stack.address, used)
            run.driver.copy(run.values[step.stack.home] + used, run.values[step.source.home], added)

        return append

    def _undo(self, step: ir.Undo) -> _Step:
        entry = loop_variable("i", step.addresses.length)
        old = load(step.values, entry, step.values.dtype.numpy)
        store = Store(step.target, as_index(load(step.addresses, entry, INT64)), old)
        record = len(self._checks), plan_kernel(Kernel((entry,), (store,)))
        return lambda run: run.undo_log.append(record)

    def _branch(self, step: ir.Branch) -> _Step:
        read, (first, second) = self._reading([step.margin]), map(self._block, step.arms)
        return lambda run: first(run) if read(run)[0] >= 0 else second(run)

    def _repeat(self, step: ir.Repeat) -> _Step:
        read, body = self._reading([step.margin]), self._block(step.body)

        def repeat(run: Run) -> None:
            while read(run)[0] >= 0:
                body(run)

        return repeat

    _PLANNERS: ClassVar[dict[type[ir.Step], Callable[..., _Step]]] = {
        ir.Acquire: _acquire,
        ir.Append: _append,
        ir.Assign: _assign,
        ir.Branch: _branch,
        ir.Call: _call,
        ir.Check: _check,
        Contraction: _contraction,
        ir.Launch: _launch,
        ir.Move: _move,
        ir.Release: _release,
        ir.Repeat: _repeat,
        SideBySide: _launch,
        ir.Undo: _undo,
    }


def _for_each(action: Callable[[Frame, Buffer], None], buffers: Sequence[Buffer], run: Run) -> None:
    for buffer in buffers:
        action(run, buffer)


def _plan_once(stores: Sequence[Store]) -> Plan:
    return plan_kernel(Kernel((loop_variable("i", 1),), tuple(stores)))
