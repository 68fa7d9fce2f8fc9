"""Compiled graphs as nodes of the tape, differentiable to any order.

The derivative of a trace is the engine's walk over that trace's own tape, recorded. What the tape saved becomes extra
outputs of the forward program, with history like any other output. A backward program is again a graph, so
differentiating it takes nothing new.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pliant.autograd.call_node import GraphBackward, Pattern, Watched
from pliant.autograd.custom_gradient import guard_derivatives
from pliant.autograd.engine import pull_back_along
from pliant.autograd.history_conditions import condition_of
from pliant.autograd.presence import taken_apart
from pliant.autograd.row_gradient import RowGradient
from pliant.autograd.saved_values import Entry, SavedValues
from pliant.autograd.traced_tape import (
    ForcedStops,
    HistoryTracer,
    Links,
    Step,
    Stretch,
    TracedTape,
)
from pliant.backends.executables import Executable, executable_for
from pliant.core import arrays as core_arrays
from pliant.core import dtypes
from pliant.core.arrays import Array, is_array, is_in_host_memory
from pliant.core.devices import is_on_gpu
from pliant.core.dispatch import current
from pliant.core.state import setting, state
from pliant.core.tape import (
    Edge,
    Leaf,
    PinnedSaved,
    PrimitiveNode,
    Saved,
    TensorType,
    history_of,
)
from pliant.core.tensor import Size, Tensor, escaped, from_array
from pliant.core.types import GpuTensorType
from pliant.graph import ir
from pliant.graph.interpreter import replay
from pliant.graph.ir import Graph, Value, live_nodes, map_sizes, shapes_of
from pliant.graph.tracer import Tracer
from pliant.primitives.creation import number
from pliant.primitives.elementwise import copy
from pliant.sizes import SymBool, SymInt
from pliant.sizes.arithmetic import substitute
from pliant.sizes.expression import Expression, Symbol, oldest_first, symbols_of
from pliant.sizes.symbolic import margin_of, unwrap, wrap

# The type of an output that has no history. Nothing reads it, and a training step has hundreds of them.
_NO_GRADIENT = TensorType((), dtypes.bool)


def _contiguous_array(tensor: Tensor) -> Array:
    """The elements of an eager tensor, as a program takes them."""
    array = tensor._data
    if not is_array(array):
        escaped(tensor)
    return array if array.flags.c_contiguous else array.copy()


class DifferentiableGraph:
    """A graph as a function of tensors. It runs compiled, or is inlined if a trace is under way."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._executable: Executable | None = None
        self._derivatives: dict[Pattern, GraphDerivative] = {}

    def __call__(self, inputs: Sequence[Tensor], sizes: Sequence[int] = ()) -> list[Tensor]:
        if state.interpreter is not None:
            return replay(self.graph, inputs, sizes)
        arrays = list(map(_contiguous_array, inputs))
        if core_arrays.gpu_in_use and any(is_on_gpu(x) > value.on_gpu for x, value in zip(inputs, self.graph.inputs)):
            # The graph was recorded for the CPU. As from a program, each result has memory of its own.
            return list(map(copy, replay(self.graph, inputs, sizes)))
        wanted = tuple(current(tensor)._node is not None for tensor in inputs) if state.grad_enabled else ()
        if any(wanted):
            if wanted not in self._derivatives:
                self._derivatives[wanted] = GraphDerivative(self.graph, wanted)
            return self._derivatives[wanted](inputs, arrays, sizes)
        if self._executable is None:
            self._executable = executable_for(self.graph)
        return list(map(from_array, self._executable(arrays, sizes)))


class _Backward(NamedTuple):
    """A backward program: from the saved values `reads` and then the gradients, to those of the ends in `reached`."""

    function: DifferentiableGraph
    reads: list[Value]
    reached: list[int]
    # Those of `reached` whose gradient is a `RowGradient`, and so takes several results.
    sparse: set[int]
    # Those whose gradient exists only on some runs, and is followed by a bool that says so.
    doubtful: set[int]
    # The nodes that it always runs, as `SavedValues.bits`. Then those for each bool that follows the gradients.
    spends: int
    may_spend: list[int]


class TraceDerivative:
    """The forward program of a finished trace whose results have a history, and its backward programs.

    The program gives `outputs`, whose histories are `exits`. Any further `exits` are those of results that the caller
    makes itself. `updates` maps an output's position to the input that it overwrites.
    """

    # What printing and errors call the nodes of the tape, before "Backward".
    name = "Compiled"

    def __init__(
        self,
        tracer: HistoryTracer,
        entries: Sequence[Entry],
        outputs: Sequence[Tensor],
        exits: Sequence[Edge | None],
        updates: Mapping[int, Value],
    ) -> None:
        self._tracer = tracer.continued()
        self._output_count = len(outputs)
        self.tape = TracedTape([entry.edge for entry in entries if entry.edge is not None], exits)
        self.runs_python = bool(self.tape.hooked or self.tape.python_nodes)
        self._wholes: dict[tuple[Pattern, Pattern], tuple[Stretch, list[int]]] = {}
        self._steps: dict[object, list[Step] | None] = {}
        self._leading: dict[object, frozenset[int]] = {}
        self._programs: dict[object, _Backward] = {}
        self._operands: dict[PrimitiveNode, Graph] = {}
        with self._tracer.recording(), setting(grad_enabled=True):
            guard_derivatives(self._tracer, self.tape.nodes)
            self.saved = SavedValues(self._tracer, tracer.histories, self.tape, entries, outputs, exits, updates)
            results = [*outputs, *self.saved.extra_outputs]
            entries = self._needed(entries, results)
            self._size_places = self._place_sizes(entries, results)
        own_exits = [*exits[: len(outputs)], *self.saved.extra_exits]
        self._differentiable = [position for position, edge in enumerate(own_exits) if edge is not None]
        self.exits = [*own_exits, *[None] * (len(results) - len(own_exits)), *exits[len(outputs) :]]
        self.entrances = [entry.edge for entry in entries]
        self.graph = self._tracer.finish(results)
        self.graph.inputs = [entry.value for entry in entries]
        positions = {value: position for position, value in enumerate(self.graph.inputs)}
        self._saved_inputs = [(x, positions[x], is_pinned) for x, is_pinned in self.saved.inputs.items()]
        self._saved_outputs = [(x, k, None if self.exits[k] is None else k) for x, k in self.saved.outputs.items()]
        self.updates = {position: positions[updates[position]] for position in sorted(updates)}
        self.executable = executable_for(self.graph, self.updates)

    def _needed(self, entries: Sequence[Entry], results: Sequence[Tensor]) -> list[Entry]:
        """The inputs that the forward program takes."""
        graph = self._tracer.finish(results)
        used = {*graph.outputs, *self.saved.inputs, *(value for node in graph.nodes for value in node.inputs)}
        reached = {edge for node in self.tape.nodes for edge in node.edges if edge is not None}
        return [entry for entry in entries if entry.is_needed or entry.value in used or entry.edge in reached]

    def _place_sizes(
        self, entries: Sequence[Entry], results: list[Tensor]
    ) -> dict[Symbol, tuple[int | None, int | None]]:
        """Where a call shows each symbol: (place, axis), (None, position among the sizes) or (place, None) as data.

        A place is a position in the inputs followed by the outputs. A symbol that has none is added to `results`.
        """
        tracer = self._tracer
        found: dict[Symbol, tuple[int | None, int | None]] = {
            symbol: (None, position) for position, symbol in enumerate(tracer.graph.size_inputs)
        }
        values = [result._data for result in results]
        for place, value in enumerate((*(entry.value for entry in entries), *values)):
            for axis, size in enumerate(value.shape):
                if isinstance(size, Symbol):
                    found.setdefault(size, (place, axis))
        used = symbols_needed(live_nodes(tracer.graph.nodes, values, keep_effects=False), values)
        # A node of the tape may stand for a value that nothing needs, such as a view that the caller makes.
        for node in self.tape.nodes:
            used += oldest_first(ir.symbols_in(map_sizes(node.sizes(), unwrap, SymInt | SymBool)))
            used += oldest_first(
                ir.symbols_in(tuple(margin_of(condition_of((node, k))) for k in range(len(node.outputs))))
            )
        simplified = [symbol for size in set(used) for symbol in symbols_of(tracer.simplify(size))]
        for symbol in _with_bounds([*used, *simplified]):
            if symbol not in found:
                found[symbol] = (len(entries) + len(results), None)
                results.append(number(SymInt(symbol), dtypes.int64))
        return found

    def run(
        self, inputs: Sequence[Tensor], arrays: Sequence[Array], sizes: Sequence[int]
    ) -> tuple[GraphBackward, list[Tensor]]:
        """The call's node, and the outputs with their history. An update shows the array that it overwrote."""
        results = self.executable(arrays, sizes)
        for position, target in self.updates.items():
            results.insert(position, arrays[target])
        outputs = list(map(from_array, results))
        node = GraphBackward(inputs, ())
        node.outputs = [_NO_GRADIENT] * len(outputs)
        node.derivative, node.ran, node.spent, node.objects, node.courses, node.tapes = self, 0, 0, {}, {}, {}
        node.saved = saved = {}
        for value, position, is_pinned in self._saved_inputs:
            saved[value] = PinnedSaved(inputs[position]) if is_pinned else Saved(inputs[position])
        for value, position, output_index in self._saved_outputs:
            saved[value] = Saved(outputs[position], output_index)
        node.symbols = {}
        shown = [*arrays, *results]
        for symbol, (place, axis) in self._size_places.items():
            if place is None:
                node.symbols[symbol] = sizes[axis or 0]
            else:
                node.symbols[symbol] = int(shown[place]) if axis is None else shown[place].shape[axis]
        for position in self._differentiable:
            output = outputs[position]
            output._node, output._output_index = node, position
            kind = TensorType if is_in_host_memory(output._data) else GpuTensorType
            node.outputs[position] = kind(Size(output._data.shape), output.dtype)
        return node, outputs[: self._output_count]

    def _goals(self, wanted: Pattern) -> dict[int, Edge]:
        return {k: edge for k, edge in enumerate(self.entrances) if edge is not None and wanted[k]}

    def _exits_at(self, positions: Iterable[int]) -> list[Edge]:
        return [edge for position in positions if (edge := self.exits[position]) is not None]

    def whole(self, seeded: Pattern, wanted: Pattern) -> tuple[Stretch, list[int]]:
        """The way from the `seeded` outputs to the `wanted` inputs, and the position of the input at each end."""
        if (seeded, wanted) not in self._wholes:
            goals, seeds = self._goals(wanted), self._exits_at(itertools.compress(itertools.count(), seeded))
            self._wholes[seeded, wanted] = self.tape.whole(seeds, list(goals.values())), list(goals)
        return self._wholes[seeded, wanted]

    def steps(
        self,
        seeded: Pattern,
        wanted: Pattern,
        observed: Watched,
        targets: Watched | None,
        links: Links,
        forced: ForcedStops,
    ) -> list[Step] | None:
        """`TracedTape.steps`, by position."""
        key = seeded, wanted, observed, targets, links, forced
        if key not in self._steps:
            seeds = self._exits_at(itertools.compress(itertools.count(), seeded))
            watched: dict[Edge, tuple[int, ...]] = {}
            for position, edge in sorted(observed, key=operator.itemgetter(0)):
                watched[edge] = (*watched.get(edge, ()), position)
            # Two outputs may have one history, and then what reaches either is only part of its gradient.
            given = collections.Counter(seeds)
            is_split = any(given[edge] > seeded[k] for edge, positions in watched.items() for k in positions)
            is_moved = any(edge != self.exits[position] for position, edge in observed)
            ends = [*watched, *self.tape.hooked] if targets is None else [edge for _, edge in targets]
            ways = self.tape.routes({*self._goals(wanted).values(), *ends}, links)
            # Only stops keep the order in which eager code runs the hooks of several tensors.
            needs_stop = is_split or is_moved or len(watched) > 1
            # The whole way would also go where `links` say that this call did not.
            self._steps[key] = self.tape.steps(seeds, ways, watched, forced, needs_stop or bool(links))
        return self._steps[key]

    def leading(self, wanted: Pattern, targets: Watched, links: Links) -> frozenset[int]:
        """The outputs from which a gradient reaches a `wanted` input or an output among `targets`."""
        key = wanted, targets, links
        if key not in self._leading:
            leading = self.tape.routes({*self._goals(wanted).values(), *(edge for _, edge in targets)}, links).leading
            self._leading[key] = frozenset(position for position, edge in enumerate(self.exits) if edge in leading)
        return self._leading[key]

    def size(self, size: int, symbols: Mapping[Symbol, int]) -> int:
        """What a size of the trace is in a call."""
        return wrap(substitute(self._tracer.simplify(unwrap(size)), symbols))

    def program(self, stretch: Stretch, seeded: Pattern, spent: int) -> _Backward:
        """The program that takes gradients from the `seeded` starts of `stretch` to its ends."""
        key = (stretch, seeded, spent, state.grad_enabled, state.node_observer)
        if key not in self._programs:
            # Each has a tracer of its own, or it would rely on the checks that only another of them makes.
            tracer = self._tracer.continued(self._size_places.keys())
            with tracer.recording():
                self._programs[key] = self._trace(
                    tracer, stretch, list(itertools.compress(stretch.starts, seeded)), spent
                )
        return self._programs[key]

    def _trace(self, tracer: Tracer, stretch: Stretch, starts: Sequence[Edge], spent: int) -> _Backward:
        types = [node.outputs[position] for node, position in starts]
        seeds = [tracer.add_input(tuple(map(unwrap, x.shape)), x.dtype, on_gpu=is_on_gpu(x)) for x in types]
        gradients, visited = pull_back_along(
            stretch.routes,
            list(zip(starts, seeds)),
            stretch.ends,
            self.entrances,
            lambda edge: bool(self.saved.spent_by([edge]) & spent),
            condition_of,
        )
        found = {position: gradient for position, gradient in enumerate(gradients) if gradient is not None}
        parts: list[Tensor] = []
        sparse, doubtful = set(), set()
        for position, possible in found.items():
            gradient, exists = taken_apart(possible)
            if isinstance(gradient, RowGradient):
                sparse.add(position)
            parts += gradient._flatten()[0] if position in sparse else [gradient]
            if exists is not True:
                doubtful.add(position)
                parts.append(number(exists, dtypes.bool))
        by_condition: dict[Expression | int, list[Edge]] = {0: []}
        for edge, exists in visited.items():
            if self.saved.spent_by([edge]):
                by_condition.setdefault(margin_of(exists), []).append(edge)
        spends, *may_spend = map(self.saved.spent_by, by_condition.values())
        parts += [number(visited[edges[0]], dtypes.bool) for margin, edges in by_condition.items() if margin != 0]
        results = [tracer.value_of(current(part)) for part in parts]
        nodes, reads = self._cut(tracer.graph.nodes, results, self.saved.used_by(self.saved.spent_by(visited)))
        function = DifferentiableGraph(_closed(nodes, [*reads, *(seed._data for seed in seeds)], results))
        return _Backward(function, reads, list(found), sparse, doubtful, spends, may_spend)

    def operands(self, region: PrimitiveNode) -> Graph:
        """The graph that makes the inputs of a branch or a loop from saved values."""
        if region not in self._operands:
            tracer = self._tracer.continued(self._size_places.keys())
            with tracer.recording(), setting(grad_enabled=True):
                results = [tracer.value_of(current(saved.unpack(region))) for saved in _saved_inputs(region)]
            nodes, reads = self._cut(tracer.graph.nodes, results, self.saved.used_by(self.saved.bits([region])))
            self._operands[region] = _closed(nodes, reads, results)
        return self._operands[region]

    def _cut(
        self, recorded: list[ir.Node], results: list[Value], saved: Sequence[Value]
    ) -> tuple[list[ir.Node], list[Value]]:
        """The nodes that compute `results` from `saved` values and gradients, and the saved values that they read."""
        needed: set[Value | Symbol] = {*results, *ir.symbols_in(shapes_of(results))}
        given = {*saved, *self._size_places}
        checks = set(filter(ir.has_effect, recorded[len(self._tracer.graph.nodes) :]))
        nodes = []
        for node in reversed(recorded):
            if node in checks or any(name in needed and name not in given for name in (*node.outputs, *node.defines)):
                nodes.append(node)
                needed.update(node.inputs, node.symbols())
        computed = {value for node in nodes for value in node.outputs}
        return nodes[::-1], [value for value in saved if value in needed and value not in computed]


def _saved_inputs(region: PrimitiveNode) -> list[Saved]:
    return [saved for saved in region.inputs or () if isinstance(saved, Saved)]


def _closed(nodes: list[ir.Node], inputs: list[Value], outputs: list[Value]) -> Graph:
    """A graph that takes as integers the sizes which neither its inputs nor its nodes show."""
    known = {size for value in inputs for size in value.shape} | {symbol for node in nodes for symbol in node.defines}
    return Graph(inputs, [symbol for symbol in symbols_needed(nodes, inputs) if symbol not in known], nodes, outputs)


class GraphDerivative(TraceDerivative):
    """The derivative of a graph when its `wanted` inputs require a gradient. Replaying the graph gives it a tape.

    `updates` is as for `Executable`. If `differentiable` is given, the other outputs get no history.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Sequence[bool],
        updates: Mapping[int, int] | None = None,
        differentiable: Sequence[bool] | None = None,
    ) -> None:
        tracer = HistoryTracer()
        with tracer.recording(), setting(grad_enabled=True):
            inputs = [tracer.add_input(value.shape, value.dtype, on_gpu=value.on_gpu) for value in graph.inputs]
            tracer.graph.size_inputs += graph.size_inputs
            for tensor, is_wanted in zip(inputs, wanted, strict=True):
                tensor._node = Leaf(tensor) if is_wanted else None
            outputs = replay(graph, inputs, [SymInt(symbol) for symbol in graph.size_inputs])
        flags = itertools.repeat(True) if differentiable is None else differentiable
        exits = [history_of(output) if flag else None for output, flag in zip(outputs, flags)]
        entries = [Entry(tensor._data, tensor, history_of(tensor), True) for tensor in inputs]
        targets = {position: inputs[target]._data for position, target in (updates or {}).items()}
        super().__init__(tracer, entries, outputs, exits, targets)

    def __call__(self, inputs: Sequence[Tensor], arrays: Sequence[Array], sizes: Sequence[int]) -> list[Tensor]:
        """Every output of the graph, with its history."""
        return self.run(inputs, arrays, sizes)[1]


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
