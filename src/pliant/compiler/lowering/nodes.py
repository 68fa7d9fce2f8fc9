"""Graph to kernel IR. Each value becomes a formula, and is stored only where recomputing it would cost more.

Assumes a simplified graph. Guarantees that each kernel runs over the shape of one value, and that a buffer is written
only by the consecutive steps that define it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pliant.compiler import regions
from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.demand import Demand
from pliant.compiler.formulas import Formula, Writer, is_in_memory, stores_to, whole
from pliant.compiler.kernel_ir import Assign, Buffer, Call, Check, Kernel, Program, loads_in
from pliant.compiler.products import lower_matmul
from pliant.core.primitive import UpdatePrimitive
from pliant.graph.ir import Graph, Node, Value
from pliant.graph.regions import Cond, Loop
from pliant.graph.size_nodes import check, item
from pliant.primitives import views
from pliant.primitives.checks import ensure_all
from pliant.primitives.creation import literal
from pliant.primitives.products import matmul
from pliant.primitives.reductions import Reduction, reduce_min
from pliant.scalar import as_index, cast, from_size, select
from pliant.scalar import literal as literal_element
from pliant.scalar.expression import INT64, walk
from pliant.scalar.pairs import parts_of
from pliant.sizes.arithmetic import ceiling_divide, flatten_index, minimum
from pliant.sizes.expression import Size, Symbol, product, stride_of, symbols_of
from pliant.sizes.prover import is_nonnegative

# Whether the backend has a routine for a node.
HasRoutine = Callable[[Node], bool]

# A value with several readers is recomputed by each if that costs at most this, and no extra memory traffic.
_RECOMPUTE_COST = 26
# The same for a value of which each element is read many times, as under a broadcast.
_REREAD_COST = 3
# Bounds the size of one formula, and so the time to compile it.
_LARGEST_FORMULA = 160
# Axes up to this long are selected from, instead of being written piece by piece. They are mostly complex parts.
_SHORT_AXIS = 2
# A reduction over the leading axis first sums blocks of about this many elements, in parallel.
_BLOCK_ELEMENTS = 8192
_BLOCK_ROWS = 64


def lower(graph: Graph, updates: Mapping[int, int], has_routine: HasRoutine, program: Program) -> None:
    """Append the steps of `graph` to `program`, and fill in its buffers."""
    writer = Writer(program.body)
    program.inputs = [writer.buffer(value.shape, value.dtype, is_borrowed=True) for value in graph.inputs]
    lowering = Lowering(writer, program, has_routine, graph)
    buffers = lowering.own_buffers(lowering.run([writer.read(buffer) for buffer in program.inputs]))
    program.outputs = [buffer for position, buffer in enumerate(buffers) if position not in updates]
    program.output_shapes = [value.shape for position, value in enumerate(graph.outputs) if position not in updates]
    program.updates = {program.inputs[target]: buffers[position] for position, target in updates.items()}


class _Operand:
    """A formula as a primitive reads it. One that is read repeatedly is stored first, unless it is trivial."""

    def __init__(self, writer: Writer, formula: Formula, reader_variables: Sequence[Size], rereads: bool) -> None:
        self.shape = formula.shape
        self.dtype = formula.dtype
        self._writer = writer
        self._formula = formula
        self._reader_variables = {variable for variable in reader_variables if isinstance(variable, Symbol)}
        self._rereads = rereads

    def __getitem__(self, index: Sequence[Size]) -> Any:
        formula = self._formula
        # A kernel computes a 0-d value once, before its loops.
        if formula.variables and not all(map(is_in_memory, formula.parts)):
            is_reread = self._rereads or not self._reader_variables <= set().union(*map(symbols_of, index))
            if is_reread and arithmetic_cost(walk(*formula.parts)) > _REREAD_COST:
                self._writer.settle(formula)
        return formula[index]


class Lowering:
    """The lowering of one graph or region into the writer's current block."""

    def __init__(self, writer: Writer, program: Program, has_routine: HasRoutine, graph: Graph) -> None:
        self.writer = writer
        self.program = program
        self.has_routine = has_routine
        self.graph = graph
        self.demand = Demand(graph, self._needs_memory)
        self.formulas: dict[Value, Formula] = {}

    def for_region(self, graph: Graph) -> Lowering:
        """The lowering of a region of this graph."""
        return Lowering(self.writer, self.program, self.has_routine, graph)

    def run(self, inputs: Sequence[Formula]) -> list[Formula]:
        """Lower every node, and return the outputs."""
        self.formulas.update(zip(self.graph.inputs, inputs))
        for position, node in enumerate(self.graph.nodes):
            self.writer.location = node.location
            results = self._lower(node, [self.formulas[value] for value in node.inputs])
            for value, formula in zip(node.outputs, results, strict=True):
                self.formulas[value] = self._placed(node, value, formula)
            for value in node.inputs:
                if self.demand.last_use[value] == position:
                    self.formulas.pop(value, None)
        return [self.formulas[value] for value in self.graph.outputs]

    def own_buffers(self, formulas: Sequence[Formula]) -> list[Buffer]:
        """A different buffer of the current block for each tensor, which may be given away."""
        buffers: list[Buffer] = []
        for formula in formulas:
            buffer = formula.whole_buffer()
            if buffer is None or buffer not in self.writer.block.owned or buffer in buffers:
                buffer = self.writer.copy(formula)
            buffers.append(buffer)
        return buffers

    def _needs_memory(self, node: Node) -> bool:
        """Whether a node reads its operands from buffers instead of through their formulas."""
        primitive = node.primitive
        if isinstance(primitive, UpdatePrimitive) or primitive in (item, ensure_all, views.concatenate):
            return False
        return not primitive.has_element(*(value.type for value in node.inputs), **node.params)

    def _lower(self, node: Node, operands: list[Formula]) -> Sequence[Formula]:
        primitive, writer = node.primitive, self.writer
        if primitive is item:
            writer.add(Assign({node.defines[0]: as_index(operands[0].parts[0])}))
            return ()
        if primitive is check:
            if not is_nonnegative(node.params["margin"]):
                writer.add(Check(node.params["margin"], node, is_guard=node.params["error"] is None))
            return ()
        if primitive is ensure_all:
            self._ensure(node, operands[0])
            return ()
        if isinstance(primitive, Cond):
            return regions.lower_cond(self, node, operands)
        if isinstance(primitive, Loop):
            return regions.lower_loop(self, node, operands)
        if primitive is literal:
            return [self._literal(node)]
        if primitive is views.concatenate:
            return [self._concatenate(node, operands)]
        if isinstance(primitive, UpdatePrimitive):
            return [self._update(node, primitive, operands)]
        if not self._needs_memory(node):
            if isinstance(primitive, Reduction):
                return [self._reduce(primitive, operands[0], node.params["axes"])]
            return self._elements(node, operands)
        if primitive is matmul:
            return [lower_matmul(writer, node, *operands)]
        buffers = [writer.buffer(value.shape, value.dtype) for value in node.outputs]
        writer.add(Call(node, tuple(map(writer.view, operands)), tuple(map(whole, buffers)), self.has_routine(node)))
        return [writer.read(buffer) for buffer in buffers]

    def _elements(self, node: Node, operands: Sequence[Formula]) -> list[Formula]:
        rereads = node.primitive is views.affine or node.primitive is matmul
        formulas = []
        for position, value in enumerate(node.outputs):
            index = self.writer.index(value.shape)
            readers = (_Operand(self.writer, operand, index, rereads) for operand in operands)
            element = node.primitive.element(index, *readers, **node.params)
            parts = parts_of(element[position] if node.primitive.has_many_results else element)
            formulas.append(Formula(value.shape, value.dtype, index, parts))
        return formulas

    def _placed(self, node: Node, value: Value, formula: Formula) -> Formula:
        """Store a new value if its uses call for that."""
        if all(map(is_in_memory, formula.parts)):
            return formula
        nodes = walk(*formula.parts)
        if value in self.demand.outputs and value.dtype.is_complex:
            return self.writer.read(self.writer.copy(formula))
        must_store = value in self.demand.outputs or value in self.demand.in_memory
        if must_store or len(nodes) > _LARGEST_FORMULA or any(scalar.variable is not None for scalar in nodes):
            self.writer.settle(formula)
        elif self.demand.readers[value] > 1 and not node.primitive.is_view:
            variables = set(formula.variables)
            streams = sum(scalar.op == "load" and variables <= scalar.symbols for scalar in nodes) if variables else 0
            if streams > len(formula.parts) or arithmetic_cost(nodes) > _RECOMPUTE_COST:
                self.writer.settle(formula)
        return formula

    def _literal(self, node: Node) -> Formula:
        (value,), array = node.outputs, node.params["array"]
        if array.size == 1:
            return self.writer.formula(value.shape, value.dtype, lambda _: literal_element(array.item(), array.dtype))
        buffer = self.writer.buffer(value.shape, value.dtype, is_borrowed=True)
        self.program.constants[buffer] = array
        return self.writer.read(buffer)

    def _reduce(self, primitive: Reduction, operand: Formula, axes: tuple[int, ...]) -> Formula:
        """Reduce in two stages if the leading axis is reduced and may be long: there is no other loop to share out."""
        writer, shape = self.writer, operand.shape
        axes = tuple(axis for axis in axes if shape[axis] != 1)
        if axes and all(size == 1 for size in shape[: axes[0]]):
            length, inner = shape[axes[0]], product(shape[axes[0] + 1 :])
            rows = (
                max(_BLOCK_ELEMENTS // max(inner, 1), _BLOCK_ROWS if len(axes) == 1 else 1)
                if isinstance(inner, int)
                else 0
            )
            rows = rows or (_BLOCK_ROWS if len(axes) == 1 else _BLOCK_ROWS // 8)
            if not isinstance(length, int) or length > 2 * rows:

                def block_total(index: tuple[Size, ...]) -> Any:
                    start = index[axes[0]] * rows
                    return primitive.combine_range(index, source, axes, start, minimum(start + rows, length))

                source = operand
                blocks = primitive.infer(operand, axes=axes).shape  # type: ignore[arg-type]
                blocks = views.replaced(blocks, axes[0], ceiling_divide(length, rows))
                operand = writer.formula(blocks, operand.dtype, block_total)
                writer.settle(operand)
                axes = axes[:1]
        result = primitive.infer(operand, axes=axes)  # type: ignore[arg-type]
        return writer.formula(*result, lambda index: primitive.element(index, operand, axes=axes))

    def _ensure(self, node: Node, holds: Formula) -> None:
        everywhere = self._reduce(reduce_min, holds, tuple(range(len(holds.shape))))
        if holds.variables:
            self.writer.settle(everywhere)
        self.writer.add(Check(as_index(cast(everywhere.parts[0], INT64)) - 1, node, is_guard=False))

    def _concatenate(self, node: Node, operands: Sequence[Formula]) -> Formula:
        (value,), axis, writer = node.outputs, node.params["axis"], self.writer
        operands = [operand for operand in operands if operand.shape[axis] != 0]
        if 0 < len(operands) <= _SHORT_AXIS and all(operand.shape[axis] == 1 for operand in operands):

            def element(index: tuple[Size, ...]) -> Any:
                first, last = (operand[views.replaced(index, axis, 0)] for operand in (operands[0], operands[-1]))
                return select(from_size(index[axis]).equals(0), first, last)

            if axis == len(value.shape) - 1:
                return writer.formula(value.shape, value.dtype, element)
        buffer = writer.buffer(value.shape, value.dtype)
        start: Size = 0
        for operand in operands:
            position = flatten_index(views.replaced(operand.index, axis, start + operand.index[axis]), value.shape)
            writer.add(Kernel(operand.variables, stores_to(buffer, position, operand.parts), node.location))
            start = start + operand.shape[axis]
        return writer.read(buffer)

    def _update(self, node: Node, primitive: UpdatePrimitive, operands: Sequence[Formula]) -> Formula:
        base, update = operands[:2]
        writer = self.writer
        if (selected := self._update_by_selection(node, base, update)) is not None:
            return selected
        if (source := base.whole_buffer()) is not None:
            self._detach_readers(source)
        readers = [_Operand(writer, operand, update.index, rereads=False) for operand in operands]
        destination = primitive.destination(update.index, *readers, **node.params)
        buffer = writer.copy(base)
        # Iterations of a variable reach different places if some coordinate follows that variable alone.
        variables = set(update.variables)
        distinct = {
            variable
            for coordinate in destination
            for variable in variables
            if symbols_of(coordinate) & variables == {variable} and _is_positive(stride_of(coordinate, variable), node)
        }
        stores = stores_to(buffer, flatten_index(destination, base.shape), update.parts, node.params["combiner"])
        if base.dtype.is_complex and node.params["combiner"] not in ("replace", "add"):
            raise NotImplementedError(
                f"{primitive.name}: complex values cannot be combined by {node.params['combiner']}"
            )
        writer.add(Kernel(update.variables, stores, node.location, True, frozenset(variables - distinct)))
        return writer.read(buffer, base.shape)

    def _update_by_selection(self, node: Node, base: Formula, update: Formula) -> Formula | None:
        """Writing the real or the imaginary parts is a selection, which fuses."""
        if node.primitive is not views.update_slice or node.params["axis"] != len(base.shape) - 1:
            return None
        if base.shape[-1] != _SHORT_AXIS or update.shape[-1] != 1 or base.whole_buffer() is not None:
            return None

        def element(index: tuple[Size, ...]) -> Any:
            old, new = base[index], update[(*index[:-1], 0)]
            new = new if node.params["combiner"] == "replace" else old + new
            return select(from_size(index[-1] - node.params["start"]).equals(0), new, old)

        return self.writer.formula(base.shape, base.dtype, element)

    def _detach_readers(self, source: Buffer) -> None:
        """Store the small values that are computed from `source` and still needed, so that it can be overwritten."""
        for formula in self.formulas.values():
            is_smaller = product(formula.shape) * len(formula.parts) != source.length
            if is_smaller and any(load.payload[0] is source for load in loads_in(*formula.parts)):
                self.writer.settle(formula, everything=True)


def _is_positive(stride: Size | None, node: Node) -> bool:
    return stride is not None and (node.primitive is views.update_slice or (isinstance(stride, int) and stride != 0))
