"""Emit a program's entry point, `i64 body(ptr frame, ptr data)`: size arithmetic, checks, control flow and calls.

The steps themselves are carried out by the functions of `runtime.py`, from the tables that are laid out here.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import ClassVar

from pliant.backends.cpu import runtime, tables
from pliant.backends.cpu.contractions.calls import call_for
from pliant.backends.cpu.expressions import Emitter
from pliant.backends.cpu.host_calls import host_symbols
from pliant.backends.cpu.kernels import Callback, KernelWriter
from pliant.backends.cpu.routines import ROUTINES
from pliant.backends.cpu.schedule import work_per_row
from pliant.backends.cpu.tables import Address, Tables, Word
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.timeline import Labels, StepLabel
from pliant.backends.llvm.builder import F64, I64, POINTER, Module, Value
from pliant.compiler import kernel_ir as ir
from pliant.compiler.contraction import Contraction
from pliant.compiler.forms import form_of
from pliant.compiler.kernel_ir import Buffer
from pliant.compiler.printing import summary
from pliant.core.dtypes import DType
from pliant.sizes.expression import Atom, Expression, Extent, Symbol, map_atoms, oldest_first


def _integers(param: Extent | tuple[Extent, ...]) -> list[Extent]:
    """The words of a parameter that is an int, a bool, a size, or a tuple of those."""
    return [word for item in param for word in _integers(item)] if isinstance(param, tuple) else [param + 0]


def _scalar_bytes(buffer: Buffer) -> int:
    return buffer.dtype.to_real().itemsize


class _CheckedEmitter(Emitter):
    """Size arithmetic that notices when it leaves 64 bits, where Python's would go on."""

    fits: Value | None = None

    def _new_size(self, size: Expression) -> Value:
        value, function = super()._new_size(size), self.function
        if not isinstance(size, Atom):
            # A result that has wrapped is off by a multiple of 2**64, which no rounding can hide.
            estimate = map_atoms(size, lambda atom: function.cast(self.size(atom), F64))
            fits = abs(estimate - function.cast(value, F64)) < 2.0**63
            self.fits = fits if self.fits is None else self.fits & fits
        return value


class ProgramWriter:
    """Turns a program into a module and its tables. `routine_of` gives the address of a routine for a dtype."""

    def __init__(self, program: ir.Program, target: Target, routine_of: Callable[[str, DType], int]) -> None:
        self._module = Module()
        self.tables = Tables()
        self.checks: list[ir.Check] = []
        self.host_calls: list[ir.Call] = []
        self.labels = Labels()
        self.tables.set_header(tables.NUMBER, self.labels.number)
        self._target = target
        self._routine_of = routine_of
        self._kernels = KernelWriter(target)
        self._function = self._module.function("body", I64, [POINTER, POINTER], exported=True)
        # The slots that already hold the value of an expression, at this point of the code.
        self._size_slots: ChainMap[Expression, int] = ChainMap()
        self._queued: list[list[int]] = []
        self._owned: dict[int, None] = {}
        self._undo_log: list[list[int]] = []
        self._status = self._function.variable(tables.SUCCESS)
        self._exit = self._function.label()
        for buffer, array in program.constants.items():
            self.tables.slot(buffer, array.ctypes.data)
        self._block(program.body)
        self._describe_interface(program)
        self._function.place(self._exit)
        self._function.return_(self._status.get())

    def describe(self) -> str:
        """All that the program's code depends on, apart from the target."""
        return f"{self._function.text()}\n{self._kernels.describe()}"

    def finish(self) -> Module:
        """The program's code. Ask for it at most once."""
        self._kernels.write(self._module)
        return self._module

    def _describe_interface(self, program: ir.Program) -> None:
        inputs = []
        for buffer, shape in zip(program.inputs, program.input_shapes):
            dtype = buffer.dtype.numpy
            sizes = (word for size in shape for word in (isinstance(size, int), self._size(size)))
            inputs.append(
                [self._slot(buffer), ord(dtype.kind), dtype.itemsize, buffer in program.updates, len(shape), *sizes]
            )
        outputs = [
            [self._slot(buffer), id(buffer.dtype.numpy), len(shape), *map(self._size, shape)]
            for buffer, shape in zip(program.outputs, program.output_shapes)
        ]
        for field, records in (
            (tables.INPUTS, inputs),
            (tables.SIZE_INPUTS, [[self._size(symbol)] for symbol in program.size_inputs]),
            (tables.OUTPUTS, outputs),
            (tables.OWNED, [[slot] for slot in self._owned]),
            (tables.UNDO_LOG, self._undo_log[::-1]),
        ):
            self.tables.set_header(field, self.tables.add_list(records))
        self.tables.set_header(tables.BODY, Address("body"))

    # Slots

    def _slot(self, buffer: Buffer) -> int:
        slot = self.tables.slot(buffer.home)
        if not buffer.home.is_borrowed:
            self._owned[slot] = None
        return slot

    def _at(self, slot: int) -> Value:
        return self._function.offset(self._function.arguments[0], slot, I64)

    def _evaluate(self, size: Extent) -> Value:
        """The value of an expression now. Nothing is remembered, because buffers and symbols change."""
        self._flush()
        emitter = _CheckedEmitter(
            self._function,
            self._target,
            lambda buffer: self._function.load(POINTER, self._at(self._slot(buffer))),
            lambda symbol: self._function.load(I64, self._at(self.tables.slot(symbol))),
        )
        value = emitter.size(size)
        if emitter.fits is not None:
            self._stop_unless(emitter.fits, tables.SIZE_OVERFLOW)
        return value

    def _size(self, size: Extent) -> int:
        """A slot that holds the value of `size`."""
        if isinstance(size, int):
            return self.tables.constant(size)
        if isinstance(size, Symbol):
            return self.tables.slot(size)
        if size not in self._size_slots:
            self._size_slots[size] = self.tables.new_slots()
            self._function.store(self._evaluate(size), self._at(self._size_slots[size]))
        return self._size_slots[size]

    # Steps

    def _run(self, kind: int, table: int) -> None:
        """Have the runtime carry out a step, before any code that is emitted later."""
        self._queued.append([kind, table])

    def _flush(self) -> None:
        if self._queued:
            status = self._function.call(
                "pliant_steps", I64, *self._function.arguments, self.tables.add_list(self._queued)
            )
            self._queued = []
            self._stop_unless(status == tables.SUCCESS, status)

    def _stop_unless(self, condition: Value, status: Value | int) -> None:
        with self._function.when(~condition):
            self._status.set(status)
            self._function.jump(self._exit)

    def _block(self, block: ir.Block) -> None:
        for step in block.steps:
            self._WRITERS[type(step)](self, step)
        self._flush()

    def _inner_block(self, block: ir.Block) -> None:
        self._size_slots = self._size_slots.new_child()
        self._block(block)
        self._size_slots = self._size_slots.parents

    def _acquire(self, step: ir.Acquire) -> None:
        records = [[self._slot(b), b.dtype.itemsize, len(b.shape), *map(self._size, b.shape)] for b in step.buffers]
        self._run(runtime.ACQUIRE, self.tables.add_list(records))

    def _release(self, step: ir.Release) -> None:
        self._run(runtime.RELEASE, self.tables.add_list([self._slot(buffer)] for buffer in step.buffers))

    def _kernel(self, kernel: ir.Kernel, range_count: int) -> list[Word]:
        """A kernel's function, and the table of its arguments."""
        return self._closure(*self._kernels.add(kernel, range_count))

    def _closure(self, name: str, arguments: Sequence[Buffer | Symbol]) -> list[Word]:
        slots = [self._slot(x) if isinstance(x, Buffer) else self._size(x) for x in arguments]
        return [Address(name), self.tables.add(slots)]

    def _launch(self, step: ir.Launch) -> None:
        work = sum(scale * work_per_row(kernel) for kernel, scale in step.stages)
        stages = [word for kernel, scale in step.stages for word in (*self._kernel(kernel, 1), self._size(scale))]
        table = self.tables.add([self._size(step.rows), self._size(work), len(step.stages), *stages])
        self.labels[table] = StepLabel(summary(step), step.stages[0].kernel.location)
        self._run(runtime.LAUNCH, table)

    def _call(self, step: ir.Call) -> None:
        views, name = (*step.operands, *step.results), step.node.primitive.name
        if step.is_native:
            params = _integers(tuple(step.node.params[param] for param in ROUTINES[name].parameters))
            table = self._call_table(self._routine_of(name, step.operands[0].dtype), [*views, *params], [])
        else:
            table = self._call_table(0, [len(self.host_calls), *views, *host_symbols(step)], [])
            self.host_calls.append(step)
        self.labels[table] = StepLabel(summary(step), step.node.location)
        self._run(runtime.CALL, table)

    def _contraction(self, step: Contraction) -> None:
        call, callbacks = call_for(step), []
        arguments: list[Buffer | Symbol] = [*step.results, *step.operands, *oldest_first(step.symbols)]
        form = form_of(step, arguments) if any(isinstance(each, Callback) for each in call.callbacks) else ""
        for each in call.callbacks:
            if isinstance(each, Callback):
                callbacks.append(self._closure(self._kernels.add_callback(each, form, arguments), arguments))
            else:
                callbacks.append([0, 0] if each is None else self._kernel(each, 2))
        routine = self._routine_of(call.routine, step.products[0].buffer.dtype)
        table = self._call_table(routine, call.arguments, callbacks)
        self.labels[table] = StepLabel(summary(step), step.location)
        self._run(runtime.CALL, table)

    def _call_table(
        self, routine: int, arguments: Sequence[ir.Strided | Buffer | Extent], callbacks: Sequence[list[Word]]
    ) -> int:
        # Each word of the arguments is the sum of two slots, so that a pointer can have an offset.
        zero, words = self.tables.constant(0), []
        for each in arguments:
            if isinstance(each, ir.Strided):
                words.append((self._slot(each.buffer), self._size(each.offset * each.dtype.itemsize)))
                words += [(self._size(size), zero) for size in (*each.shape, *each.strides)]
            else:
                words.append((self._slot(each) if isinstance(each, Buffer) else self._size(each), zero))
        functions = [word for callback in callbacks for word in callback] + [0, 0] * (
            runtime.CALLBACKS - len(callbacks)
        )
        header = [routine, *functions, self.tables.new_slots(len(words) + 2 * runtime.CALLBACKS), len(words)]
        return self.tables.add([*header, *(slot for word in words for slot in word)])

    def _assign(self, step: ir.Assign) -> None:
        for symbol, value in [(symbol, self._evaluate(size)) for symbol, size in step.values.items()]:
            self._function.store(value, self._at(self.tables.slot(symbol)))
        for known in self._size_slots.maps:
            for stale in [size for size in known if not size.symbols.isdisjoint(step.values)]:
                del known[stale]

    def _check(self, step: ir.Check) -> None:
        self.checks.append(step)
        self._stop_unless(self._evaluate(step.margin) >= 0, len(self.checks))

    def _move(self, step: ir.Move) -> None:
        function = self._function
        self._flush()
        pointers = [function.load(POINTER, self._at(self._slot(source))) for source in step.sources]
        for source in step.sources:
            function.store(function.constant(POINTER, 0), self._at(self._slot(source)))
        self._release(ir.Release(list(step.targets)))
        self._flush()
        for target, pointer in zip(step.targets, pointers):
            function.store(pointer, self._at(self._slot(target)))

    def _append(self, step: ir.Append) -> None:
        sizes = (self._size(length * _scalar_bytes(step.stack)) for length in (step.used, step.source.length))
        self._run(runtime.APPEND, self.tables.add([self._slot(step.stack), self._slot(step.source), *sizes]))

    def _undo(self, step: ir.Undo) -> None:
        # The count stays zero, and so the entry does nothing, until the program gets here.
        count = self.tables.new_slots()
        self._function.store(self._evaluate(step.addresses.length), self._at(count))
        slots = map(self._slot, (step.target, step.addresses, step.values))
        self._undo_log.append([count, *slots, _scalar_bytes(step.target)])

    def _branch(self, step: ir.Branch) -> None:
        with self._function.when(self._evaluate(step.margin) >= 0):
            self._inner_block(step.arms[0])
        with self._function.otherwise():
            self._inner_block(step.arms[1])

    def _repeat(self, step: ir.Repeat) -> None:
        self._flush()
        with self._function.forever() as loop:
            loop.break_if(self._evaluate(step.margin) < 0)
            self._inner_block(step.body)
            self._run(runtime.POLL, 0)
            self._flush()

    _WRITERS: ClassVar[dict[type[ir.Step], Callable[..., None]]] = {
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
        ir.Undo: _undo,
    }
