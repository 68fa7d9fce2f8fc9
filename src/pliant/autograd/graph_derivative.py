"""Compiled graphs as nodes of the tape, differentiable to any order.

The derivative of a graph is that graph replayed under the tape while recording. What the tape saved becomes extra
outputs of the forward program, with history like any other output. The backward program is again a graph, so
differentiating it takes nothing new.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pliant.autograd.custom_gradient import guard_derivatives
from pliant.autograd.engine import Edge, run_backward
from pliant.autograd.presence import perhaps, taken_apart
from pliant.autograd.row_gradient import RowGradient
from pliant.backends.cpu.executable import Executable
from pliant.core import dtypes
from pliant.core.dispatch import current
from pliant.core.number import read_number
from pliant.core.state import setting, state
from pliant.core.tape import Leaf, Node, PrimitiveNode, Saved, already_released, reachable
from pliant.core.tensor import Tensor, escaped, from_array, from_data
from pliant.graph import ir
from pliant.graph.interpreter import replay
from pliant.graph.ir import Graph, Value, live_nodes, shapes_of
from pliant.graph.size_nodes import GuardMiss
from pliant.graph.tracer import Tracer
from pliant.primitives.creation import number
from pliant.primitives.elementwise import cast, copy, overwrite
from pliant.primitives.views import refine
from pliant.sizes import SymInt
from pliant.sizes.expression import Symbol, oldest_first, symbols_of

Pattern = tuple[bool, ...]


def _contiguous_array(tensor: Tensor) -> np.ndarray:
    """The elements of an eager tensor, as a program takes them."""
    array = tensor._data
    if type(array) is not np.ndarray:
        escaped(tensor)
    return array if array.flags.c_contiguous else np.ascontiguousarray(array)


class DifferentiableGraph:
    """A graph as a function of tensors. It runs compiled, or is inlined if a trace is under way."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._executable: Executable | None = None
        self._derivatives: dict[Pattern, GraphDerivative] = {}

    def __call__(self, inputs: Sequence[Tensor], sizes: Sequence[Any] = ()) -> list[Tensor]:
        if state.interpreter is not None:
            return replay(self.graph, inputs, sizes)
        arrays = list(map(_contiguous_array, inputs))
        wanted = tuple(current(tensor)._node is not None for tensor in inputs) if state.grad_enabled else ()
        if any(wanted):
            if wanted not in self._derivatives:
                self._derivatives[wanted] = GraphDerivative(self.graph, wanted)
            return self._derivatives[wanted](inputs, arrays, sizes)
        if self._executable is None:
            self._executable = Executable(self.graph)
        return list(map(from_array, self._executable(arrays, sizes)))


class _HistoryTracer(Tracer):
    """A tracer that can tell, for a value that has been used, the tensor that holds its history."""

    def __init__(self) -> None:
        super().__init__()
        self.histories: dict[Value, Tensor] = {}

    def adopt(self, tensor: Tensor) -> Tensor:
        tensor = super().adopt(tensor)
        if tensor._node is not None:
            self.histories.setdefault(tensor._data, tensor)
        return tensor

    def branch(self) -> _HistoryTracer:
        """A tracer that goes on from here, and leaves this one as it is."""
        other = object.__new__(_HistoryTracer)
        vars(other).update(_copied(vars(self)))
        return other


def _copied(value: Any) -> Any:
    """`value` in containers of its own. The nodes, values and sizes in them never change."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is Graph:
        return dataclasses.replace(value, inputs=list(value.inputs), nodes=list(value.nodes))
    return value.copy() if type(value) in (list, set) else value


def _origin(node: Node, position: int) -> Edge:
    """The edge at which a tensor began. Respelling its sizes, or writing to it unseen, leaves it the same tensor."""
    while type(node) is PrimitiveNode and node.primitive in (refine, overwrite) and node.edges[0] is not None:
        node, position = node.edges[0]
    return node, position


class _Backward(NamedTuple):
    """A backward program: from the saved tensors at `reads` and then the gradients, to those of `reached`."""

    function: DifferentiableGraph
    reads: list[int]
    reached: list[int]
    # Those of `reached` whose gradient is a `RowGradient`, and so takes several results.
    sparse: set[int]
    # Those whose gradient exists only on some runs, and is followed by a bool that says so.
    doubtful: set[int]


class GraphDerivative:
    """The forward program of `graph` when the `wanted` inputs require a gradient, and its backward programs.

    `updates` is as for `Executable`. If `differentiable` is given, the other outputs get no history.
    """

    # What printing and errors call the nodes of the tape, before "Backward".
    name = "Compiled"

    def __init__(
        self,
        graph: Graph,
        wanted: Sequence[bool],
        updates: Mapping[int, int] | None = None,
        differentiable: Sequence[bool] | None = None,
    ) -> None:
        self.updates = dict(updates or {})
        self._output_count = len(graph.outputs)
        self._backwards: dict[tuple[Pattern, Pattern, bool, Any], _Backward] = {}
        self._followers: dict[int, list[int]] = {}
        self._tracer = tracer = _HistoryTracer()
        with tracer.recording(), setting(grad_enabled=True):
            self._inputs = [tracer.add_input(value.shape, value.dtype) for value in graph.inputs]
            tracer.graph.size_inputs += graph.size_inputs
            for tensor, is_wanted in zip(self._inputs, wanted, strict=True):
                tensor._node = Leaf(tensor) if is_wanted else None
            outputs = replay(graph, self._inputs, [SymInt(symbol) for symbol in graph.size_inputs])
            if differentiable is None:
                differentiable = [output._node is not None for output in outputs]
            self._outputs = [
                tracer.adopt(output) if flag else output._alias() for output, flag in zip(outputs, differentiable)
            ]
            tape = reachable(output._node for output in self._outputs if output._node is not None)
            guard_derivatives(tracer, tape)
            self._saved = self._choose_saved(tape)
            self._has_history = [*differentiable, *(x._node is not None for x in self._outputs[len(outputs) :])]
            self._size_places = self._place_sizes()
        self.graph = tracer.finish(self._outputs)
        self.executable = Executable(self.graph, self.updates)

    # A *place* is a position in the forward program's inputs followed by its outputs.

    def _choose_saved(self, tape: Sequence[Node]) -> dict[Value, int]:
        """The place of each value that backward programs may read. Those that have none become outputs."""
        tracer, count = self._tracer, len(self._inputs)
        places = {x._data: count + i for i, x in enumerate(self._outputs) if i not in self.updates}
        # An output without history cannot pass on the gradient that a second derivative sends to it.
        places = {
            value: place
            for value, place in places.items()
            if value not in tracer.histories or self._outputs[place - count]._node is not None
        }
        places.update({x._data: i for i, x in enumerate(self._inputs) if i not in self.updates.values()})
        visible = {x._data for x in (*self._inputs, *self._outputs)}
        # A saved result that no later node uses, such as attention's logsumexp, has not shown its history yet.
        for node in tape:
            for result in node.results if isinstance(node, PrimitiveNode) else ():
                if type(result) is Saved:
                    tracer.adopt(result.unpack(node))
        pending = [tensor._data for node in tape for tensor in node.saved_tensors() or ()]
        saved: dict[Value, int] = {}
        while pending:
            value = pending.pop()
            producer = tracer.producers[value]
            if value in saved:
                continue
            if producer is not None and self._is_cheap(producer, visible):
                pending += producer.inputs
            elif value in places:
                saved[value] = places[value]
            else:
                tensor = tracer.histories[value] if value in tracer.histories else from_data(value)
                saved[value] = count + len(self._outputs)
                self._outputs.append(copy(tensor) if producer is None else tensor)
        return saved

    def _is_cheap(self, node: ir.Node, visible: set[Value]) -> bool:
        """Whether computing the node's result again costs less than keeping it."""
        if node.primitive.is_view or not node.inputs:
            return not node.defines
        if node.primitive is not cast or node.inputs[0].dtype.itemsize > node.outputs[0].dtype.itemsize:
            return False
        # A cast is also a copy, and the caller is free to write to the tensor that was copied.
        source = node.inputs[0]
        while source not in visible and (producer := self._tracer.producers[source]) and producer.primitive.is_view:
            source = producer.inputs[0]
        return source not in visible

    def _place_sizes(self) -> dict[Symbol, tuple[int | None, int | None]]:
        """Where a call shows each symbol: (place, axis), (None, position among the sizes) or (place, None) as data."""
        tracer = self._tracer
        found: dict[Symbol, tuple[int | None, int | None]] = {
            symbol: (None, position) for position, symbol in enumerate(tracer.graph.size_inputs)
        }
        for place, tensor in enumerate((*self._inputs, *self._outputs)):
            for axis, size in enumerate(tensor._data.shape):
                if isinstance(size, Symbol):
                    found.setdefault(size, (place, axis))
        values = [output._data for output in self._outputs]
        used = symbols_needed(live_nodes(tracer.graph.nodes, values, keep_effects=False), values)
        simplified = [symbol for size in used for symbol in symbols_of(tracer.simplify(size))]
        for symbol in _with_bounds([*used, *simplified]):
            if symbol not in found:
                found[symbol] = (len(self._inputs) + len(self._outputs), None)
                self._outputs.append(number(SymInt(symbol), dtypes.int64))
                self._has_history.append(False)
        return found

    def __call__(self, inputs: Sequence[Tensor], arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Tensor]:
        """Every output of the graph, with its history. One that is an update shows the array that it overwrote."""
        results = self.executable(arrays, sizes)
        for position in sorted(self.updates):
            results.insert(position, arrays[self.updates[position]])
        outputs = list(map(from_array, results))
        tensors = [*inputs, *outputs]
        node = GraphBackward(inputs, outputs)
        node.derivative = self
        node.saved = {}
        for saved in self._saved.values():
            position = saved - len(inputs)
            has_history = position >= 0 and self._has_history[position]
            node.saved[saved] = Saved(tensors[saved], position if has_history else None)
        node.sizes = {}
        for symbol, (place, axis) in self._size_places.items():
            if place is None:
                node.sizes[symbol] = sizes[axis or 0]
            else:
                array = tensors[place]._data
                node.sizes[symbol] = int(array) if axis is None else array.shape[axis]
        for position, output in enumerate(outputs):
            if self._has_history[position]:
                output._node = node
                output._output_index = position
        return outputs[: self._output_count]

    def followers(self, position: int) -> list[int]:
        """The positions of the other outputs that were computed from the one at `position`, or may be its copies."""
        if position not in self._followers:
            edges = {k: (x._node, x._output_index) for k, x in enumerate(self._outputs) if x._node is not None}
            own = _origin(*edges.pop(position)) if position in edges else None
            behind: set[Node] = set()
            for node in reachable(node for node, _ in edges.values()):
                if any(edge is not None and (edge == own or edge[0] in behind) for edge in node.edges):
                    behind.add(node)
            self._followers[position] = [k for k, edge in edges.items() if edge == own or edge[0] in behind]
        return self._followers[position]

    def backward_program(self, seeded: Pattern, wanted: Pattern) -> _Backward:
        """The program that sends gradients from the `seeded` outputs to the `wanted` inputs."""
        key = (seeded, wanted, state.grad_enabled, state.node_observer)
        if key not in self._backwards:
            # Each has a tracer of its own, or it would rely on the checks that only another of them makes.
            tracer = self._tracer.branch()
            with tracer.recording():
                self._backwards[key] = self._trace_backward(tracer, seeded, wanted)
        return self._backwards[key]

    def _trace_backward(self, tracer: Tracer, seeded: Pattern, wanted: Pattern) -> _Backward:
        outputs = [output for output, is_seeded in zip(self._outputs, seeded) if is_seeded]
        seeds = [tracer.add_input(tuple(map(tracer.simplify, x._data.shape)), x.dtype) for x in outputs]
        positions = [i for i, is_wanted in enumerate(wanted) if is_wanted and self._inputs[i]._node is not None]
        gradients = run_backward(
            [((x._node, x._output_index), seed) for x, seed in zip(outputs, seeds) if x._node is not None],
            [(node, 0) for position in positions if (node := self._inputs[position]._node) is not None],
            accumulate=False,
            retain_graph=True,
            is_raw=True,
        )
        found = {position: gradient for position, gradient in zip(positions, gradients) if gradient is not None}
        parts: list[Tensor] = []
        sparse, doubtful = set(), set()
        for position, gradient in found.items():
            gradient, exists = taken_apart(gradient)
            if isinstance(gradient, RowGradient):
                sparse.add(position)
            parts += gradient._flatten()[0] if position in sparse else [gradient]
            if exists is not True:
                doubtful.add(position)
                parts.append(number(exists, dtypes.bool))
        results = [tracer.value_of(current(part)) for part in parts]
        nodes, reads = self._cut(tracer.graph.nodes, results)
        inputs = [*reads, *(seed._data for seed in seeds)]
        known = {size for value in inputs for size in value.shape} | {s for node in nodes for s in node.defines}
        sizes = [symbol for symbol in symbols_needed(nodes, inputs) if symbol not in known]
        graph = Graph(inputs, sizes, nodes, results)
        places = [self._saved[value] for value in reads]
        return _Backward(DifferentiableGraph(graph), places, list(found), sparse, doubtful)

    def _cut(self, recorded: list[ir.Node], results: list[Value]) -> tuple[list[ir.Node], list[Value]]:
        """The nodes that compute `results` from saved values and gradients, and the saved values that they read."""
        needed: set[Any] = {*results, *ir.symbols_in(shapes_of(results))}
        given = {*self._saved, *self._size_places}
        checks = set(filter(ir.has_effect, recorded[len(self._tracer.graph.nodes) :]))
        nodes = []
        for node in reversed(recorded):
            if node in checks or any(name in needed and name not in given for name in (*node.outputs, *node.defines)):
                nodes.append(node)
                needed.update(node.inputs, node.symbols())
        computed = {value for node in nodes for value in node.outputs}
        return nodes[::-1], [value for value in self._saved if value in needed and value not in computed]


def symbols_needed(nodes: Sequence[ir.Node], values: Sequence[Value]) -> list[Symbol]:
    """The symbols that some nodes and values mention, and those that their bounds do, oldest first."""
    return _with_bounds(ir.symbols_in(shapes_of(values)).union(*(node.symbols() for node in nodes)))


def _with_bounds(symbols: Iterable[Symbol]) -> list[Symbol]:
    """`symbols` and those that their bounds mention, oldest first."""
    found = set(symbols)
    pending = list(found)
    while pending:
        symbol = pending.pop()
        mentioned = ir.symbols_in((symbol.lower, symbol.upper))
        pending += mentioned - found
        found |= mentioned
    return oldest_first(found)


class GraphBackward(Node):
    """One call of a compiled graph."""

    __slots__ = ("derivative", "saved", "sizes")

    derivative: GraphDerivative
    saved: dict[int, Saved] | None
    sizes: dict[Symbol, int]

    def name(self) -> str:
        return self.derivative.name + "Backward"

    def expect_whole_gradient(self, position: int, grads: Sequence[Tensor | None]) -> None:
        if any(grads[other] is not None for other in self.derivative.followers(position)):
            raise RuntimeError(
                "the gradient of a compiled function's result is asked for (by retain_grad, a hook or autograd.grad), "
                "but part of it comes from another result of the same call; take the gradient inside the function, or "
                "compile the parts before and after that tensor separately"
            )

    def backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        if self.saved is None:
            raise already_released(self)
        program = self.derivative.backward_program(tuple(grad is not None for grad in grads), tuple(wanted))
        gradients: list[Tensor | None] = [None] * len(wanted)
        if program.reached:
            inputs = [self.saved[place].unpack(self) for place in program.reads]
            inputs += [grad for grad in grads if grad is not None]
            sizes = [self.sizes[symbol] for symbol in program.function.graph.size_inputs]
            try:
                results = iter(program.function(inputs, sizes))
            except GuardMiss as miss:
                raise RuntimeError(
                    f"{self.name()}: the sizes of this call do not fit a derivative as it was traced: {miss}; check "
                    "the shapes that it returns, or call backward() inside the compiled function"
                ) from None
            for position in program.reached:
                gradient = RowGradient.unflatten(results) if position in program.sparse else next(results)
                gradients[position] = perhaps(gradient, position not in program.doubtful or read_number(next(results)))
        return gradients

    def saved_tensors(self) -> list[Tensor] | None:
        return None if self.saved is None else [saved.tensor for saved in self.saved.values()]

    def release(self) -> None:
        if self.saved:
            self.saved = None
