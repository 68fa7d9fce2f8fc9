"""Compiled graphs as nodes of the tape, differentiable to any order.

The derivative of a trace is the engine's walk over that trace's own tape, recorded. What the tape saved becomes extra
outputs of the forward program, with history like any other output. A backward program is again a graph, so
differentiating it takes nothing new.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from pliant.autograd.custom_gradient import guard_derivatives
from pliant.autograd.engine import CompoundNode, Gate, Unfolded, UserNode, pull_back_along
from pliant.autograd.history_conditions import condition_of
from pliant.autograd.presence import Gradient, perhaps, taken_apart
from pliant.autograd.python_gradient import replace_derivatives
from pliant.autograd.row_gradient import RowGradient
from pliant.autograd.saved_values import Entry, SavedValues
from pliant.autograd.traced_tape import (
    HistoryTracer,
    Link,
    Links,
    Observation,
    PythonStep,
    Step,
    Stretch,
    TracedTape,
    UnrolledStep,
    UserCode,
    hooks_at,
    is_region,
)
from pliant.autograd.unrolling import Unrolled
from pliant.backends.executables import Executable, executable_for
from pliant.core import arrays as core_arrays
from pliant.core import dtypes
from pliant.core.arrays import Array, is_array, is_in_host_memory
from pliant.core.devices import is_on_gpu, type_of
from pliant.core.dispatch import current
from pliant.core.number import read_number
from pliant.core.state import setting, state
from pliant.core.tape import (
    Edge,
    Gradients,
    Leaf,
    PinnedSaved,
    PrimitiveNode,
    Saved,
    TapeNode,
    TensorType,
    already_released,
    history_of,
)
from pliant.core.tensor import Size, Tensor, escaped, from_array
from pliant.core.types import GpuTensorType, Params
from pliant.graph import ir
from pliant.graph.interpreter import replay
from pliant.graph.ir import Graph, Value, live_nodes, map_sizes, shapes_of
from pliant.graph.size_nodes import GuardMiss
from pliant.graph.tracer import Tracer
from pliant.primitives.creation import number
from pliant.primitives.elementwise import copy
from pliant.sizes import SymBool, SymInt
from pliant.sizes.arithmetic import substitute
from pliant.sizes.expression import Expression, Symbol, oldest_first, symbols_of
from pliant.sizes.scope import using_scope
from pliant.sizes.symbolic import margin_of, unwrap, wrap

Pattern = tuple[bool, ...]
# Some outputs of a call, each with the history that eager code gives it on the traced tape.
Watched = frozenset[tuple[int, Edge]]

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
        node.derivative, node.ran, node.spent, node.objects, node.courses = self, 0, 0, {}, {}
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
        self, seeded: Pattern, wanted: Pattern, observed: Watched, targets: Watched | None, links: Links
    ) -> list[Step] | None:
        """`TracedTape.steps`, by position."""
        key = seeded, wanted, observed, targets, links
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
            self._steps[key] = self.tape.steps(seeds, ways, watched, needs_stop or bool(links))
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


class _Pass(NamedTuple):
    """The nodes of a traced tape that a backward pass has gone through, and those of them that got a gradient."""

    ran: int
    spent: int


class _Course(NamedTuple):
    """How a region went in one call: which of its results were which inputs, and what each led to."""

    passed: dict[int, int]
    links: list[Link]


class GraphBackward(CompoundNode):
    """One call of a compiled graph."""

    __slots__ = ("_done", "courses", "derivative", "objects", "ran", "saved", "spent", "symbols")

    gives_own_memory = True

    derivative: TraceDerivative
    saved: dict[Value, Saved]
    symbols: dict[Symbol, int]
    # As in `_Pass`, for all passes that have not retained the graph.
    ran: int
    spent: int
    objects: Mapping[UserCode, Sequence[object]]
    courses: Mapping[PrimitiveNode, _Course]

    def name(self) -> str:
        return self.derivative.name + "Backward"

    @property
    def runs_python(self) -> bool:
        return self.derivative.runs_python

    def adopt(self, tensor: Tensor) -> None:
        """Become the history of the next of the results that the caller makes itself."""
        tensor._set_history(self, len(self.outputs))
        self.outputs.append(type_of(tensor))

    @property
    def has_hooks(self) -> bool:
        return bool(self.hooks or self.derivative.tape.hooked)

    def leading(self, wanted: Sequence[bool], targets: Collection[int], is_exact: bool) -> Collection[int]:
        watched = self._watched(targets)
        return self.derivative.leading(tuple(wanted), watched, self._links(watched, is_exact))

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
        stretch, positions = self.derivative.whole(tuple([grad is not None for grad in grads]), tuple(wanted))
        given = [grad for grad in grads if grad is not None]
        found, self._done = self.run(stretch, (True,) * len(given), given)
        gradients: list[Gradient | None] = [None] * len(wanted)
        for end, gradient in found.items():
            gradients[positions[end]] = gradient
        return gradients

    def run(self, stretch: Stretch, seeded: Pattern, grads: list[Tensor]) -> tuple[dict[int, Gradient | None], _Pass]:
        """The gradients at the ends of `stretch` that it reaches, and the nodes that it has run."""
        program = self.derivative.program(stretch, seeded, 0)
        ran = functools.reduce(operator.or_, program.may_spend, program.spends)
        if spent := self.spent & ran & ~self.derivative.saved.repeatable:
            program = self.derivative.program(stretch, seeded, spent)
        if self.ran:
            self.expect_unspent(0, program.reads)
        gradients: dict[int, Gradient | None] = {}
        spends = program.spends
        if program.reached or program.may_spend or spent:
            inputs = [self.saved[value].unpack(self) for value in program.reads]
            sizes = [self.symbols[symbol] for symbol in program.function.graph.size_inputs]
            try:
                results = iter(program.function(inputs + grads, sizes))
            except GuardMiss as miss:
                raise RuntimeError(
                    f"{self.name()}: the sizes of this call do not fit a derivative as it was traced: {miss}; check "
                    "the shapes that it returns, or call backward() inside the compiled function"
                ) from None
            for end in program.reached:
                gradient = RowGradient.unflatten(results) if end in program.sparse else next(results)
                gradients[end] = perhaps(gradient, end not in program.doubtful or read_number(next(results)))
            # In a trace that cannot be known, and nothing is freed that may be needed again.
            flags = (read_number(result) for result in results)
            for bits, flag in zip(program.may_spend, flags):
                spends |= bits if flag is True else 0
        return gradients, _Pass(ran, spends)

    def kept(self) -> list[Saved] | None:
        return None if self.spent and not self.saved else list(self.saved.values())

    def release(self) -> None:
        self.spend(self._done)

    def spend(self, done: _Pass) -> None:
        """Free what only these nodes, and those that were spent before, have saved."""
        saved, nodes = self.derivative.saved, done.spent
        self.ran |= done.ran
        for inner, steps in saved.loops:
            if self.size(steps) == 0:
                nodes &= ~inner
        self.spent |= nodes
        self.saved = {
            value: self.saved[value] for value in saved.kept_after(self.ran, self.spent) if value in self.saved
        }

    def expect_unspent(self, nodes: int, values: Iterable[Value]) -> None:
        """Raise unless some nodes, which read `values`, can run."""
        if self.spent & nodes & ~self.derivative.saved.repeatable or not all(value in self.saved for value in values):
            raise already_released(self)

    # The call as several nodes.

    def unfold(
        self,
        grads: Gradients,
        wanted: Sequence[bool],
        observed: Collection[int],
        targets: Collection[int] | None,
        is_exact: bool,
    ) -> Unfolded | None:
        derivative, seeded = self.derivative, tuple(grad is not None for grad in grads)
        watched = self._watched(observed)
        aims = None if targets is None else frozenset(each for each in watched if each[0] in targets)
        steps = derivative.steps(seeded, tuple(wanted), watched, aims, self._links(watched, is_exact))
        if steps is None:
            return None
        # Where the gradient for each edge of the traced tape has to be sent.
        receivers = {
            inner: outer for inner, outer, flag in zip(derivative.entrances, self.edges, wanted) if inner and flag
        }
        nodes: list[TapeNode] = []
        for step in reversed(steps):
            if isinstance(step, UnrolledStep):
                ends = [
                    receivers.get(edge) if edge and flag else None for edge, flag in zip(step.node.edges, step.wanted)
                ]
                parts, exits = self._unrolled(step.node).parts(ends, self, step.watched)
                receivers.update(((step.node, position), edge) for position, edge in enumerate(exits) if edge)
                nodes += parts
            else:
                node, starts = self._node_for(step, receivers)
                receivers.update((start, (node, position)) for position, start in enumerate(starts))
                nodes.append(node)
        return Unfolded(nodes, [None if edge is None else receivers.get(edge) for edge in derivative.exits])

    def _watched(self, positions: Iterable[int]) -> Watched:
        """The histories of some outputs. What a region has passed through in this call keeps the one that it had."""
        found = []
        for position in positions:
            edge = self.derivative.exits[position]
            while edge is not None and is_region(region := edge[0]) and self._has_saved(region):
                passed = self._course_of(region).passed
                if edge[1] not in passed or region.edges[passed[edge[1]]] in self.derivative.entrances:
                    break
                edge = region.edges[passed[edge[1]]]
            if edge is not None:
                found.append((position, edge))
        return frozenset(found)

    def _links(self, watched: Watched, is_exact: bool) -> Links:
        """What led to what in this call: in every region, or only in those whose results are `watched`."""
        regions = self.derivative.tape.regions if is_exact else [node for _, (node, _) in watched if is_region(node)]
        return frozenset(
            link for region in regions if self._has_saved(region) for link in self._course_of(region).links
        )

    def _has_saved(self, region: PrimitiveNode) -> bool:
        return region.inputs is not None and all(x in self.saved for x in self.derivative.operands(region).inputs)

    def _course_of(self, region: PrimitiveNode) -> _Course:
        if region not in self.courses:
            unrolled = self._unrolled(region)
            links = [Link(region, position, *reached) for position, reached in enumerate(unrolled.reached())]
            self.courses = {**self.courses, region: _Course(unrolled.passed(), links)}
        return self.courses[region]

    def _unrolled(self, region: PrimitiveNode) -> Unrolled:
        graph = self.derivative.operands(region)
        self.expect_unspent(0, graph.inputs)
        with setting(interpreter=None, grad_enabled=True), using_scope(None):
            reads = [self.saved[value].unpack(self) for value in graph.inputs]
            inputs = replay(graph, reads, [self.symbols[symbol] for symbol in graph.size_inputs])
        return Unrolled(region.primitive, inputs, [edge is not None for edge in region.edges], self.params_of(region))

    def params_of(self, traced: PrimitiveNode) -> Params:
        """What the parameters of a traced node were in this call."""
        params = {name: map_sizes(param, self.size, SymInt) for name, param in traced.params.items()}
        return replace_derivatives(params, lambda derivative: derivative.with_objects(self.objects[derivative]))

    def _node_for(
        self, step: Observation | PythonStep | Stretch, receivers: Mapping[Edge, Edge | None]
    ) -> tuple[TapeNode, list[Edge]]:
        """A node for `step`, and the edges of the traced tape that its outputs stand for."""
        node: TapeNode
        sent_to: Sequence[Edge | None]
        if isinstance(step, Observation):
            node, starts, sent_to = Gate(self, step.positions), [step.edge], [step.edge]
            hooks = [hook.with_objects(self.objects[hook]) for hook in hooks_at(*step.edge)]
            node.hooks = {0: dict(enumerate(hooks))}
        elif isinstance(step, PythonStep):
            node, starts = _PythonBackward(self, step.node), [(step.node, k) for k in range(len(step.node.outputs))]
            sent_to = [edge if is_wanted else None for edge, is_wanted in zip(step.node.edges, step.wanted)]
        else:
            node, starts, sent_to = _StretchBackward(self, step), step.starts, step.ends
        node.edges = [None if edge is None else receivers.get(edge) for edge in sent_to]
        node.outputs = [self.type_of(inner.outputs[position]) for inner, position in starts]
        return node, starts

    def size(self, size: int) -> int:
        """What a size of the trace was in this call."""
        return self.derivative.size(size, self.symbols)

    def type_of(self, traced: TensorType) -> TensorType:
        """What a type of the trace was in this call."""
        return type(traced)(Size(map(self.size, traced.shape)), traced.dtype)


class _StretchBackward(TapeNode):
    """The compiled way between two stops of a call."""

    __slots__ = ("_call", "_done", "_stretch")

    def __init__(self, call: GraphBackward, stretch: Stretch) -> None:
        super().__init__((), ())
        self._call, self._stretch, self._done = call, stretch, _Pass(0, 0)

    def name(self) -> str:
        return self._call.name()

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
        seeded, given = tuple(grad is not None for grad in grads), [grad for grad in grads if grad is not None]
        found, self._done = self._call.run(self._stretch, seeded, given)
        return [found.get(end) for end in range(len(wanted))]

    def release(self) -> None:
        self._call.spend(self._done)


class _PythonBackward(UserNode):
    """A node of the traced tape whose derivative runs uncompiled, on what one call has saved."""

    __slots__ = ("_call", "_spent", "_traced")

    def __init__(self, call: GraphBackward, traced: PrimitiveNode) -> None:
        super().__init__((), ())
        self._call, self._traced, self.origin = call, traced, traced.origin

    def name(self) -> str:
        return self._traced.name()

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
        call, traced = self._call, self._traced
        if traced.inputs is None:
            raise already_released(self)
        self._spent = call.derivative.saved.spent_by((traced, k) for k, grad in enumerate(grads) if grad is not None)
        call.expect_unspent(self._spent, (saved.tensor._data for saved in traced.kept() or ()))

        def actual(kept: Saved | TensorType) -> Tensor | TensorType:
            return call.saved[kept.tensor._data].unpack(call) if isinstance(kept, Saved) else call.type_of(kept)

        results, inputs = list(map(actual, traced.results)), list(map(actual, traced.inputs))
        return traced.primitive.backward(grads, wanted, results, inputs, **call.params_of(traced))

    def release(self) -> None:
        self._call.spend(_Pass(self._spent, self._spent))
