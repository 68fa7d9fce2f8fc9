"""Walk a graph, give each value its formula, and decide which values are stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.kernel_ir import Assign, Call, Check, Program
from pliant.compiler.lowering.attention import lower_attention, lower_attention_gradients
from pliant.compiler.lowering.demand import Demand, is_contraction
from pliant.compiler.lowering.formulas import Formula, Reader, Writer, is_in_memory, whole
from pliant.compiler.lowering.products import is_compact, kept_narrow, lower_block_matmul, lower_matmul
from pliant.compiler.lowering.reductions import lower_reduction
from pliant.compiler.lowering.regions import lower_cond, lower_loop
from pliant.compiler.lowering.updates import is_update_by_kernel, lower_concatenate, lower_update
from pliant.compiler.schedule import Schedule
from pliant.core.primitive import Primitive
from pliant.graph.ir import Graph, Node, Value
from pliant.graph.regions import Cond, Loop
from pliant.graph.size_nodes import check, item
from pliant.primitives import views
from pliant.primitives.attention import attention_backward, attention_forward
from pliant.primitives.block_products import block_matmul
from pliant.primitives.checks import ensure_all
from pliant.primitives.creation import literal
from pliant.primitives.indexing import gather, true_positions
from pliant.primitives.products import matmul
from pliant.primitives.reductions import Reduction, reduce_min
from pliant.primitives.segments import Spread, segment_ids
from pliant.scalar import as_index
from pliant.scalar import literal as literal_element
from pliant.scalar.expression import walk
from pliant.scalar.pairs import parts_of
from pliant.sizes.prover import is_nonnegative

# A value with several readers is recomputed by each if that costs at most this, and no extra memory traffic.
_RECOMPUTE_COST = 26
# Bounds the size of one formula, and so the time to compile it.
_LARGEST_FORMULA = 160
_CONTRACTIONS: dict[Primitive, Callable[..., list[Formula]]] = {
    matmul: lower_matmul,
    block_matmul: lower_block_matmul,
    attention_forward: lower_attention,
    attention_backward: lower_attention_gradients,
}


def lower(graph: Graph, updates: Mapping[int, int], schedule: Schedule, program: Program) -> None:
    """Append the steps of `graph` to `program`, and fill in its buffers."""
    writer = Writer(program.body)
    program.inputs = [writer.buffer(value.shape, value.dtype, is_borrowed=True) for value in graph.inputs]
    lowering = Lowering(writer, program, schedule, graph)
    buffers = writer.own_buffers(lowering.run([writer.read(buffer) for buffer in program.inputs]))
    program.outputs = [buffer for position, buffer in enumerate(buffers) if position not in updates]
    program.output_shapes = [value.shape for position, value in enumerate(graph.outputs) if position not in updates]
    program.updates = {program.inputs[target]: buffers[position] for position, target in updates.items()}


class Lowering:
    """The lowering of one graph or region into the writer's current block."""

    def __init__(self, writer: Writer, program: Program, schedule: Schedule, graph: Graph) -> None:
        self.writer = writer
        self.program = program
        self.schedule = schedule
        self.graph = graph
        self.demand = Demand(graph, self._needs_memory)
        self.formulas: dict[Value, Formula] = {}

    def _region(self, graph: Graph, inputs: Sequence[Formula]) -> list[Formula]:
        return Lowering(self.writer, self.program, self.schedule, graph).run(inputs)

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

    def _needs_memory(self, node: Node) -> bool:
        """Whether a node reads its operands from buffers instead of through their formulas."""
        primitive = node.primitive
        if is_update_by_kernel(node) or primitive in (item, ensure_all, views.concatenate):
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
            return lower_cond(writer, self._region, node, operands)
        if isinstance(primitive, Loop):
            return lower_loop(writer, self._region, node, operands)
        if primitive is literal:
            return [self._literal(node)]
        if primitive is views.concatenate:
            return [lower_concatenate(writer, node, operands)]
        if is_update_by_kernel(node):
            return [lower_update(writer, node, operands, self.formulas.values())]
        if not self._needs_memory(node):
            if isinstance(primitive, Reduction):
                return [lower_reduction(writer, self.schedule, primitive, operands[0], node.params["axes"])]
            return self._elements(node, operands)
        if is_contraction(node):
            return _CONTRACTIONS[primitive](writer, self.schedule, node, *operands)
        buffers = [writer.buffer(value.shape, value.dtype) for value in node.outputs]
        buffers[0].ascends = primitive in (segment_ids, true_positions)
        writer.add(
            Call(node, tuple(map(writer.view, operands)), tuple(map(whole, buffers)), self.schedule.has_routine(node))
        )
        return [writer.read(buffer) for buffer in buffers]

    def _elements(self, node: Node, operands: Sequence[Formula]) -> list[Formula]:
        # Overlapping windows and products read each element many times, though their indices use every variable.
        rereads = node.primitive in (views.affine, matmul)
        formulas = []
        for position, value in enumerate(node.outputs):
            index = self.writer.index(value.shape)
            readers = [Reader(self.writer, operand, index, rereads) for operand in operands]
            if _may_repeat_rows(node):
                readers[0] = Reader(self.writer, operands[0], index, rereads=True)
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
        is_for_matrix_units = self.schedule.has_matrix_units and value in self.demand.multiplied
        if is_for_matrix_units and value not in self.demand.outputs and (narrow := kept_narrow(self.writer, formula)):
            return narrow
        must_store = value in self.demand.outputs or value in self.demand.in_memory
        if value in self.demand.multiplied and not must_store and is_compact(formula):
            return formula
        must_store = must_store or value in self.demand.multiplied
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

    def _ensure(self, node: Node, holds: Formula) -> None:
        everywhere = lower_reduction(self.writer, self.schedule, reduce_min, holds, tuple(range(len(holds.shape))))
        if holds.variables:
            self.writer.settle(everywhere)
        self.writer.add(Check(everywhere.as_margin(), node, is_guard=False))


def _may_repeat_rows(node: Node) -> bool:
    """Whether a gather may take more rows than there are, as that of a graph's nodes for its edges does.

    A table of a fixed size is left out: it is mostly a vocabulary, of which few rows are taken.
    """
    if isinstance(node.primitive, Spread):
        return True
    if node.primitive is not gather or len(node.inputs) != 2:
        return False
    table, indices = (value.shape for value in node.inputs)
    if len(table) < 2 or len(indices) != 1 or isinstance(table[0], int) or isinstance(indices[0], int):
        return False
    return not is_nonnegative(table[0] - indices[0])
