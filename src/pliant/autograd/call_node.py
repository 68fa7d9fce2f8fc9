"""One call of a compiled graph as a node of the tape, and the nodes into which it unfolds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pliant.autograd.engine import CompoundNode, Gate, Unfolded, UserNode
from pliant.autograd.presence import Gradient, perhaps
from pliant.autograd.python_gradient import replace_derivatives
from pliant.autograd.row_gradient import RowGradient
from pliant.autograd.traced_tape import (
    ForcedStops,
    Link,
    Links,
    Observation,
    PythonStep,
    Stretch,
    UnrolledStep,
    UserCode,
    hooks_at,
    is_region,
)
from pliant.autograd.unrolling import Unrolled
from pliant.core.devices import type_of
from pliant.core.number import read_number
from pliant.core.state import setting, state
from pliant.core.tape import (
    Edge,
    Gradients,
    PrimitiveNode,
    Saved,
    TapeNode,
    TensorType,
    already_released,
)
from pliant.core.tensor import Size, Tensor
from pliant.core.types import Params
from pliant.graph.interpreter import replay
from pliant.graph.ir import Value, map_sizes
from pliant.graph.size_nodes import GuardMiss
from pliant.sizes import SymInt
from pliant.sizes.expression import Symbol
from pliant.sizes.scope import using_scope

if TYPE_CHECKING:
    from pliant.autograd.graph_derivative import TraceDerivative

Pattern = tuple[bool, ...]
# Some outputs of a call, each with the history that eager code gives it on the traced tape.
Watched = frozenset[tuple[int, Edge]]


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

    __slots__ = ("_done", "courses", "derivative", "objects", "ran", "saved", "spent", "symbols", "tapes")

    gives_own_memory = True

    derivative: TraceDerivative
    saved: dict[Value, Saved]
    symbols: dict[Symbol, int]
    # As in `_Pass`, for all passes that have not retained the graph.
    ran: int
    spent: int
    objects: Mapping[UserCode, Sequence[object]]
    courses: Mapping[PrimitiveNode, _Course]
    # The regions that a pass with `create_graph` has unrolled. What they have saved follows the other outputs.
    tapes: Mapping[PrimitiveNode, Unrolled]

    def name(self) -> str:
        return self.derivative.name + "Backward"

    @property
    def runs_python(self) -> bool:
        return self.derivative.runs_python or bool(self.tapes)

    def adopt(self, tensor: Tensor) -> None:
        """Become the history of the next of the results that the caller makes itself."""
        tensor._set_history(self, len(self.outputs))
        self.outputs.append(type_of(tensor))

    @property
    def has_hooks(self) -> bool:
        return bool(self.hooks or self.derivative.tape.hooked)

    def leading(self, wanted: Sequence[bool], targets: Collection[int], is_exact: bool) -> Collection[int]:
        watched = self._watched(targets)
        leading = self.derivative.leading(tuple(wanted), watched, self._links(watched, is_exact))
        return leading.union(*(tape.handed_over for tape in self.tapes.values())) if self.tapes else leading

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
        grads = grads[: len(self.derivative.exits)]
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
        for inner, steps in saved.loops:
            if self.size(steps) <= 0:
                nodes &= ~inner
        self.spent |= nodes
        # A node that stays open counts as not having run. The pass that closes the way to it has yet to run it again.
        kept, self.ran = saved.kept_after(self.ran | done.ran, self.spent)
        self.saved = {value: self.saved[value] for value in kept if value in self.saved}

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
        derivative = self.derivative
        seeded = tuple(grad is not None for grad in grads[: len(derivative.exits)])
        entered = {region for region, tape in self.tapes.items() if any(grads[k] is not None for k in tape.handed_over)}
        watched = self._watched(observed)
        aims = None if targets is None else frozenset(each for each in watched if each[0] in targets)
        # A second derivative must run the user's `backward` once, on its whole gradient, so it needs one tape for that.
        python = derivative.tape.python_nodes if state.grad_enabled else ()
        forced = ForcedStops(frozenset(entered), frozenset(x for x in python if is_region(x) and self._has_saved(x)))
        steps = derivative.steps(seeded, tuple(wanted), watched, aims, self._links(watched, is_exact), forced)
        if steps is None:
            return None
        # Where the gradient for each edge of the traced tape has to be sent.
        receivers = {
            inner: outer for inner, outer, flag in zip(derivative.entrances, self.edges, wanted) if inner and flag
        }
        nodes: list[TapeNode] = []
        further: dict[int, Edge | None] = {}
        for step in reversed(steps):
            if isinstance(step, UnrolledStep):
                ends = [
                    receivers.get(edge) if edge and flag else None for edge, flag in zip(step.node.edges, step.wanted)
                ]
                unrolled = self._unrolled(step.node)
                if state.grad_enabled and step.node not in self.tapes:
                    unrolled.hand_over(self)
                    self.tapes = {**self.tapes, step.node: unrolled}
                parts, exits, found = unrolled.parts(ends, self, step.watched)
                further.update(found)
                receivers.update(((step.node, position), edge) for position, edge in enumerate(exits) if edge)
                nodes += parts
            else:
                node, starts = self._node_for(step, receivers)
                receivers.update((start, (node, position)) for position, start in enumerate(starts))
                nodes.append(node)
        exits = [None if edge is None else receivers.get(edge) for edge in derivative.exits]
        return Unfolded(nodes, [*exits, *map(further.get, range(len(exits), len(grads)))])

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
        if region in self.tapes:
            return self.tapes[region]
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
