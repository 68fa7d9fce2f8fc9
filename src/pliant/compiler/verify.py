"""Check that a program of the kernel IR is well formed. The tests do so after every pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from pliant.compiler import kernel_ir as ir
from pliant.compiler.contraction import Contraction
from pliant.compiler.kernel_ir import Buffer, loads_in
from pliant.scalar.expression import Scalar, load
from pliant.sizes.expression import Extent, Symbol, symbols_of


class MalformedProgram(AssertionError):
    """A pass has broken a rule of the kernel IR."""


def verify(after: str, program: ir.Program) -> None:
    """Raise unless `program`, as the pass called `after` left it, keeps the rules of the IR.

    Symbols have values and buffers have contents before they are used, loads and stores have their buffers' dtypes,
    and only the inputs that the program updates are written. Once memory is planned, a buffer is used only while it
    has some.
    """
    sizes = [*program.size_inputs, *(size for shape in program.input_shapes for size in shape)]
    symbols = {size for size in sizes if isinstance(size, Symbol)}
    state = _State(set(program.updates), after == "memory", symbols, {*program.inputs, *program.constants})
    try:
        state.run(program.body)
        state.expect_readable(program.outputs)
        state.expect_defined(size for shape in program.output_shapes for size in shape)
    except MalformedProgram as error:
        raise MalformedProgram(f"after the pass {after}, {error}") from None


def _expect(holds: bool, fault: str, *subjects: object) -> None:
    if not holds:
        raise MalformedProgram(fault.format(*subjects))


@dataclass
class _State:
    """What exists at one point of a program. Buffers stand for their homes."""

    updated: set[Buffer]
    is_planned: bool
    symbols: set[Symbol]
    filled: set[Buffer]
    allocated: set[Buffer] = field(default_factory=set)

    def run(self, block: ir.Block) -> None:
        for step in block.steps:
            match step:
                case ir.Kernel():
                    _expect(not self.is_planned, "the kernel from {} is in no launch", step.location)
                    self._kernel(step)
                case ir.Launch():
                    self.expect_defined([step.rows, *(stage.scale for stage in step.stages)])
                    for stage in step.stages:
                        is_covered = stage.kernel.extents[0] == step.rows * stage.scale
                        _expect(is_covered, "a launch has other rows than its kernel from {}", stage.kernel.location)
                        self._kernel(stage.kernel)
                case ir.Call():
                    self._call(step)
                case Contraction():
                    self._contraction(step)
                case ir.Branch() | ir.Repeat():
                    self._region(step)
                case _:
                    self._simple(step)

    def expect_defined(self, sizes: Iterable[Extent], variables: Iterable[Symbol] = ()) -> None:
        self._expect_known(set().union(*map(symbols_of, sizes)).difference(variables))

    def expect_readable(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            _expect(buffer.home in self.filled or buffer.length == 0, "{} is read before it is written", buffer)
            self._expect_memory(buffer)

    def _expect_known(self, symbols: set[Symbol]) -> None:
        _expect(symbols <= self.symbols, "{} is used before it has a value", symbols - self.symbols)

    def _expect_memory(self, buffer: Buffer) -> None:
        has_memory = not self.is_planned or buffer.home.is_borrowed or buffer.home in self.allocated
        _expect(has_memory or buffer.length == 0, "{} is used while it has no memory", buffer)

    def _write(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            _expect(not buffer.home.is_borrowed or buffer.home in self.updated, "the input {} is written", buffer)
            self._expect_memory(buffer)
            self.filled.add(buffer.home)

    def _elements(self, loads: Iterable[Scalar], stores: Iterable[ir.Store], variables: Iterable[Symbol]) -> None:
        accesses = [(read.buffer, read.dtype) for read in loads]
        for store in stores:
            accesses.append((store.buffer, store.value.dtype))
            self._expect_known(set(store.value.symbols | symbols_of(store.address)).difference(variables))
        for buffer, dtype in accesses:
            _expect(buffer.dtype.to_real().numpy == dtype, "{} holds {}, not {}", buffer, buffer.dtype, dtype)

    def _kernel(self, kernel: ir.Kernel) -> None:
        where, variables = kernel.location, set(kernel.variables)
        _expect(len(variables) == len(kernel.variables), "the kernel from {} has a loop twice", where)
        _expect(bool(kernel.stores), "the kernel from {} stores nothing", where)
        if not kernel.is_update:
            is_plain = all(store.combiner == "replace" for store in kernel.stores)
            is_plain = is_plain and set(kernel.reads).isdisjoint(kernel.writes)
            _expect(is_plain, "the kernel from {} reads what it writes, but is no update", where)
        self.expect_defined(kernel.extents)
        self._elements(kernel.loads, kernel.stores, variables)
        self.expect_readable(kernel.reads)
        self._write(kernel.writes)

    def _call(self, call: ir.Call) -> None:
        for view in (*call.operands, *call.results):
            self.expect_defined((view.offset, *view.shape, *view.strides))
        self.expect_readable(view.buffer for view in call.operands)
        self._write(view.buffer for view in call.results)

    def _contraction(self, step: Contraction) -> None:
        where, chain = step.location, step.chain
        self._expect_known(step.symbols)
        self._elements(step.loads, chain.stores if chain else (), step.variables)
        self.expect_readable(step.operands)
        for product in step.products:
            are_apart = step.column not in product.left.symbols and step.row not in product.right.symbols
            _expect(are_apart, "an operand of the product from {} depends on both row and column", where)
        if chain is not None:
            ready = {product.element for product in step.products}
            last = [*(product.left for product in chain.products), *(store.value for store in chain.sums)]
            for stage in (*chain.stages, ()):
                loads = loads_in(*([total.value for total in stage] or last))
                is_ready = all(read in ready or read.buffer in step.operands for read in loads)
                _expect(is_ready, "the chain from {} reads a value of another pair, or of a later stage", where)
                ready.update(load(total.buffer, total.address, total.value.dtype) for total in stage)
        self._write(step.results)
        if step.epilogue is not None:
            self._kernel(step.epilogue)

    def _region(self, step: ir.Branch | ir.Repeat) -> None:
        self.expect_defined([step.margin])
        ends = []
        for block in step.blocks:
            known = set(self.symbols), set(self.filled), set(self.allocated)
            ends.append(_State(self.updated, self.is_planned, *known))
            ends[-1].run(block)
            leaked = ends[-1].allocated - self.allocated - {buffer.home for buffer in step.results}
            _expect(not (leaked and self.is_planned), "a region does not release {}", leaked)
        if isinstance(step, ir.Branch):
            first, second = ends
            self.symbols, self.filled = first.symbols & second.symbols, first.filled & second.filled
            self.allocated = first.allocated & second.allocated
        self.expect_readable(step.results)

    def _simple(self, step: ir.Step) -> None:
        self.expect_readable(step.reads)
        match step:
            case ir.Assign(values):
                self.expect_defined(values.values())
                self.symbols.update(values)
            case ir.Check(margin):
                self.expect_defined([margin])
            case ir.Move(targets, sources):
                self.allocated.difference_update(buffer.home for buffer in sources)
                self.allocated.update(buffer.home for buffer in targets)
            case ir.Acquire(buffers):
                for buffer in buffers:
                    _expect(buffer not in self.allocated, "{} is acquired twice", buffer)
                    self.expect_defined(buffer.shape)
                    self.allocated.add(buffer)
            case ir.Release(buffers):
                self.allocated.difference_update(buffers)
        self._write(step.writes)
