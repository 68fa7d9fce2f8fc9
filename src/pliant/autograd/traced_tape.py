"""The tape that a trace has left, and the ways back through it.

A compiled call is one node to the code outside, but it is differentiated along its own tape, and so has the gradients
of the uncompiled call. Mostly the whole way back is one program. It is cut into *stretches* where Python has to see a
gradient: at a hook, at the `backward` of a `Function`, and at a result whose gradient is asked for while part of it
comes from another result. Between those *stops* the stretches are as few as their order allows.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeGuard

from pliant.autograd.history_conditions import condition_of
from pliant.autograd.hooks import GradientHook
from pliant.autograd.python_gradient import PythonDerivative, derivatives_in
from pliant.core.primitive import Primitive
from pliant.core.state import state
from pliant.core.storage import WriteObserver
from pliant.core.tape import Edge, Leaf, PrimitiveNode, TapeNode, history_of, reachable
from pliant.core.tensor import Tensor
from pliant.core.types import Params
from pliant.graph.errors import NeedsGuards
from pliant.graph.ir import Value
from pliant.graph.tracer import Tracer

# The user's Python on a tape. Each call of a program has `objects` of its own for it.
UserCode = GradientHook | PythonDerivative


@dataclass
class _ViewedWithoutGrad(WriteObserver):
    """A view that is made under `no_grad` gets the history of later writes only if its base has none at the time."""

    edge: Edge

    def before_write(self) -> None:
        if state.grad_enabled and not condition_of(self.edge):
            raise NeedsGuards("a branch or a loop decides whether a view that was made under no_grad has a history")


class HistoryTracer(Tracer):
    """A tracer that can tell the histories of each value that an op has used."""

    def __init__(self) -> None:
        super().__init__()
        self.histories: dict[Value, list[Edge]] = {}

    def run(self, primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> tuple[Value, ...]:
        for tensor in inputs:
            if tensor._node is not None:
                self.histories.setdefault(tensor._data, []).append((tensor._node, tensor._output_index))
        if primitive.is_view and self.children and not state.grad_enabled and (edge := history_of(inputs[0])):
            inputs[0]._storage.add_observer(_ViewedWithoutGrad(edge))
        return super().run(primitive, inputs, params)


def hooks_at(node: TapeNode, position: int) -> list[GradientHook]:
    """The hooks that the user has registered on one output of a node."""
    hooks = node.hooks.get(position, {}).values() if node.hooks else ()
    return [hook for hook in hooks if isinstance(hook, GradientHook)]


def is_region(node: TapeNode) -> TypeGuard[PrimitiveNode]:
    """Whether `node` is a branch or a loop."""
    return isinstance(node, PrimitiveNode) and node.primitive.is_compound


def is_freed(edge: Edge) -> bool:
    """Whether a backward pass inside the trace has used up the node of `edge`."""
    node = edge[0]
    return node.kept() is None or (is_region(node) and node.has_run)


def _derivatives_of(node: TapeNode) -> list[PythonDerivative]:
    return list(derivatives_in(node.params)) if type(node) is PrimitiveNode else []


@dataclass(eq=False)
class Stretch:
    """Nodes whose derivatives are one program, from the gradients at `starts` to those at `ends`."""

    # Youngest first, with the edges of each that are wanted.
    routes: dict[TapeNode, list[bool]] = field(default_factory=dict)
    starts: list[Edge] = field(default_factory=list)
    ends: list[Edge] = field(default_factory=list)


class Observation(NamedTuple):
    """A stop at which the whole gradient of `edge` goes to its hooks, and then to these results of the call."""

    edge: Edge
    positions: tuple[int, ...]


class PythonStep(NamedTuple):
    """A stop at which a node's derivative runs uncompiled, since it calls the user's code."""

    node: PrimitiveNode
    wanted: list[bool]


class UnrolledStep(NamedTuple):
    """A stop at which a branch or a loop runs op by op. Some of its results may be those `watched` of the call."""

    node: PrimitiveNode
    wanted: list[bool]
    watched: dict[int, tuple[int, ...]]


Step = Stretch | Observation | PythonStep | UnrolledStep


class ForcedStops(NamedTuple):
    """Regions that run op by op whether or not their results are watched."""

    # Gradients start inside these.
    entered: frozenset[TapeNode]
    # And these are unrolled if a gradient reaches them.
    if_reached: frozenset[TapeNode]


class Link(NamedTuple):
    """In one call, the output of a region at `position` leads to these of its `inputs` and other `outputs`."""

    node: TapeNode
    position: int
    inputs: frozenset[int]
    outputs: frozenset[int]


Links = frozenset[Link]


class Routes(NamedTuple):
    """The nodes from which a goal can be reached, oldest first, with the edges of each; and all edges on the way."""

    wanted: dict[TapeNode, list[bool]]
    leading: set[Edge]


class TracedTape:
    """The nodes between a program's `entrances`, the histories of its inputs, and the histories of its results."""

    def __init__(self, entrances: Collection[Edge], exits: Iterable[Edge | None]) -> None:
        outside = {node for node, _ in entrances}
        behind = reachable(edge[0] for edge in exits if edge is not None)
        self.nodes = [node for node in behind if node not in outside and not isinstance(node, Leaf)]
        self.hooked = {(node, k) for node in self.nodes for k in node.hooks or () if hooks_at(node, k)}
        self.regions = list(filter(is_region, self.nodes))
        self.python_nodes = {node for node in self.nodes if _derivatives_of(node)}

    def user_code(self) -> list[UserCode]:
        """Every hook and every `backward` of a `Function`."""
        found: list[UserCode] = []
        for node in self.nodes:
            found += _derivatives_of(node) if node in self.python_nodes else ()
            found += (hook for position in node.hooks or () for hook in hooks_at(node, position))
        return found

    def open_nodes(self, exits: Iterable[Edge | None], is_closed: Callable[[Edge], bool]) -> set[TapeNode]:
        """The nodes, leaves too, to which a gradient can be sent from `exits` without passing a closed edge."""
        edges = {edge for edge in exits if edge is not None and not is_closed(edge)}
        found = {node for node, _ in edges}
        for node in reversed(self.nodes):
            if node in found:
                found.update(edge[0] for edge in node.edges if edge is not None and not is_closed(edge))
        return found

    def routes(self, goals: Collection[Edge], links: Links = frozenset()) -> Routes:
        """The ways to `goals`. Each output of a node leads to each of its inputs, except as `links` say."""
        linked: dict[TapeNode, list[Link]] = collections.defaultdict(list)
        for link in links:
            linked[link.node].append(link)
        routes = Routes({}, set(goals))
        for node in self.nodes:
            wanted = [edge in routes.leading for edge in node.edges]
            if True in wanted:
                routes.wanted[node] = wanted
            if True in wanted and node not in linked:
                routes.leading.update((node, k) for k in range(len(node.outputs)))
            for link in linked.get(node, ()):
                if any(wanted[k] for k in link.inputs) or any((node, k) in goals for k in link.outputs):
                    routes.leading.add((node, link.position))
        return routes

    def whole(self, seeds: Sequence[Edge], goals: Sequence[Edge]) -> Stretch:
        """The way from `seeds` to `goals`, without a stop."""
        return Stretch(dict(reversed(self.routes(set(goals)).wanted.items())), list(seeds), list(goals))

    def steps(
        self,
        seeds: Sequence[Edge],
        ways: Routes,
        observed: Mapping[Edge, tuple[int, ...]],
        forced: ForcedStops,
        needs_stop: bool,
    ) -> list[Step] | None:
        """The `ways` from `seeds` in the order in which it is taken, or `None` if it needs no stop.

        Each step has a rank: even for stops, odd for stretches. It is the lowest that follows all senders' ranks, and
        stops also keep the order in which eager code would reach them.
        """
        routes = ways.wanted
        seeds = [*seeds, *((node, k) for node in forced.entered for k in range(len(node.outputs)))]
        # By edge, the ranks of what sends to it. The seeds come before everything.
        senders: dict[Edge, set[int]] = {edge: {0} for edge in seeds if edge in ways.leading}
        stops: dict[int, list[Step]] = collections.defaultdict(list)
        stretches: dict[int, Stretch] = collections.defaultdict(Stretch)
        stop_rank = 0
        for node in reversed(self.nodes):
            outputs = [(node, k) for k in range(len(node.outputs)) if (node, k) in senders]
            watched = {k: observed[node, k] for k in range(len(node.outputs)) if (node, k) in observed}
            is_forced = node in forced.entered or (node in forced.if_reached and node in routes)
            is_unrolled = (bool(watched) or is_forced) and is_region(node) and node.inputs is not None
            for edge in outputs:
                positions = () if is_unrolled else watched.get(edge[1], ())
                if edge in self.hooked or positions:
                    needs_stop |= edge in self.hooked or senders[edge] != {0}
                    stop_rank = max(stop_rank, _next_even(max(senders[edge])))
                    stops[stop_rank].append(Observation(edge, positions))
                    senders[edge] = {stop_rank}
            if not outputs or not (node in routes or is_unrolled):
                continue
            wanted = routes.get(node, [False] * len(node.edges))
            rank = max(max(senders[edge]) for edge in outputs)
            if isinstance(node, PrimitiveNode) and (is_unrolled or node in self.python_nodes):
                rank = stop_rank = max(stop_rank, _next_even(rank))
                stops[rank].append(UnrolledStep(node, wanted, watched) if is_unrolled else PythonStep(node, wanted))
                needs_stop = True
            else:
                rank |= 1
                stretches[rank].routes[node] = wanted
                stretches[rank].starts += [edge for edge in outputs if senders[edge] != {rank}]
            for sent, is_wanted in zip(node.edges, wanted):
                if sent is not None and is_wanted:
                    senders.setdefault(sent, set()).add(rank)
        for rank, stretch in stretches.items():
            sent_to = (edge for node in stretch.routes for edge in node.edges if edge in senders)
            stretch.ends = [edge for edge in dict.fromkeys(sent_to) if edge and edge[0] not in stretch.routes]
            stops[rank].append(stretch)
        return [step for rank in sorted(stops) for step in stops[rank]] if needs_stop else None


def _next_even(rank: int) -> int:
    return rank + rank % 2
