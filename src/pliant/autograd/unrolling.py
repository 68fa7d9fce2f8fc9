"""Run a branch or a loop of a finished call again, op by op, so that it has the tape that eager code would have.

The derivative of a region is one node, which cannot show what one of its results sends to another. That matters only
when a caller watches such a result, and then this tape takes the node's place.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence

from pliant.autograd.engine import Gate, UserNode
from pliant.autograd.replaying import EagerTapeReplay
from pliant.core.primitive import Primitive
from pliant.core.state import setting
from pliant.core.tape import Edge, Gradient, Gradients, PrimitiveNode, Relay, Saved, TapeNode, history_of, reachable
from pliant.core.tensor import Tensor
from pliant.core.types import Params, TensorType
from pliant.graph.ir import Node
from pliant.graph.regions import Cond
from pliant.primitives.views import concatenate
from pliant.sizes.scope import using_scope


class Unrolling(EagerTapeReplay):
    """A replay in which Python decides each branch and loop that may get a gradient."""

    def call(self, node: Node, inputs: list[Tensor], params: dict[str, object]) -> Sequence[Tensor]:
        if node.regions() and node.grad_enabled and node.primitive.is_compound:
            return _unrolled(node.primitive, inputs, params)
        return super().call(node, inputs, params)


def _unrolled(primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
    if isinstance(primitive, Cond):
        return Unrolling().run(params["if_true" if inputs[0] else "if_false"], inputs[1:], params["sizes"])
    count, limit = params["carry_count"], params["limit"]
    carries = inputs[:count]
    steps: list[list[Tensor]] = []
    while len(steps) != limit and (not params["is_conditional"] or carries[0]):
        steps.append(Unrolling().run(params["body"], [*carries, *inputs[count:]], (len(steps), *params["sizes"])))
        carries = steps[-1][:count]
    if not steps:
        return [*carries, *primitive(*(x._alias() for x in inputs), **params)[count:]]
    return [*carries, *(concatenate(*emitted, axis=0) for emitted in list(zip(*steps))[count:])]


class _Part(UserNode):
    """A node of the unrolled tape, with the edges that one walk gives it. The node keeps its own for later ones."""

    __slots__ = ("_node",)

    def __init__(self, node: TapeNode, edges: list[Edge | None]) -> None:
        super().__init__((), ())
        self._node, self.edges, self.outputs = node, edges, node.outputs

    def name(self) -> str:
        return self._node.name()

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
        return self._node.backward(grads, wanted)


class _SavedOutput(Saved):
    """An output of another node than the one that has saved it. That one keeps this tape, so it is held weakly."""

    __slots__ = ("_owner",)

    def __init__(self, tensor: Tensor, position: int, owner: TapeNode) -> None:
        super().__init__(tensor, position)
        self._owner = weakref.ref(owner)

    def unpack(self, node: TapeNode) -> Tensor:
        return super().unpack(self._owner() or node)


class Unrolled:
    """The tape of one call of a region, from those `inputs` that `have_history`."""

    def __init__(
        self, primitive: Primitive, inputs: Sequence[Tensor], have_history: Sequence[bool], params: Params
    ) -> None:
        self._entrances: dict[Edge, int] = {}
        self.handed_over: dict[int, Edge] = {}
        operands = [tensor._alias() for tensor in inputs]
        self._floor = TapeNode((), ()).order
        for position, (tensor, operand) in enumerate(zip(inputs, operands)):
            if have_history[position]:
                # Each input gets a history of its own, through which a second derivative passes.
                operand._node = Relay((tensor,), (operand,))
                self._entrances[operand._node, 0] = position
        with setting(grad_enabled=True, interpreter=None, autocast=None, forward=None), using_scope(None):
            self._exits = list(map(history_of, _unrolled(primitive, operands, params)))

    def _nodes_behind(self, edges: Iterable[Edge | None]) -> list[TapeNode]:
        """The nodes of this tape to which some edges lead, oldest first."""
        found = reachable((edge[0] for edge in edges if edge is not None), self._floor)
        return [node for node in found if node.order >= self._floor]

    def passed(self) -> dict[int, int]:
        """For each result that has the history of an input, the position of that."""
        return {k: self._entrances[edge] for k, edge in enumerate(self._exits) if edge and edge in self._entrances}

    def reached(self) -> list[tuple[frozenset[int], frozenset[int]]]:
        """For each result, the inputs and the results to which it sends a gradient."""
        found = []
        for start in self._exits:
            edges = {start, *(edge for node in self._nodes_behind([start]) for edge in node.edges)} - {None}
            inputs = frozenset(position for edge, position in self._entrances.items() if edge in edges)
            found.append((inputs, frozenset(k for k, edge in enumerate(self._exits) if edge in edges)))
        return found

    def parts(
        self, receivers: Sequence[Edge | None], owner: TapeNode, watched: Mapping[int, Sequence[int]]
    ) -> tuple[list[TapeNode], list[Edge | None], dict[int, Edge | None]]:
        """Nodes, oldest first, that send each input's gradient to its receiver; the edge for each result; and that
        for each output of `owner` that is `handed_over`.

        `watched` gives, for some results, the outputs of `owner` that they are.
        """
        gates: dict[Edge | None, list[int]] = {}
        for position, outputs in watched.items():
            gates.setdefault(self._exits[position], []).extend(outputs)
        standing_for: dict[Edge | None, Edge | None] = {edge: receivers[k] for edge, k in self._entrances.items()}
        parts: list[TapeNode] = []
        for node in self._nodes_behind(self._exits):
            if any(edges := list(map(standing_for.get, node.edges))):
                parts.append(_Part(node, edges))
                standing_for.update(((node, k), (parts[-1], k)) for k in range(len(node.outputs)))
            for k in reversed(range(len(node.outputs))):
                if (node, k) in gates:
                    parts.append(gate := Gate(owner, gates[node, k]))
                    gate.edges, gate.outputs = [standing_for.get((node, k))], [node.outputs[k]]
                    standing_for[node, k] = gate, 0
        further = {position: standing_for.get(edge) for position, edge in self.handed_over.items()}
        return parts, list(map(standing_for.get, self._exits)), further

    def hand_over(self, owner: TapeNode) -> None:
        """Make what this tape has saved further outputs of `owner`.

        A second derivative then comes back through `owner`, and meets the other gradients of those tensors there.
        """
        positions: dict[Edge, int] = {}

        def handed_over(kept: Saved | TensorType, node: TapeNode) -> Saved | TensorType:
            edge = history_of(tensor := kept.unpack(node)) if isinstance(kept, Saved) else None
            if edge is None or edge in self._entrances:
                return kept
            if edge not in positions:
                positions[edge] = len(owner.outputs)
                owner.outputs.append(edge[0].outputs[edge[1]])
            return _SavedOutput(tensor, positions[edge], owner)

        for node in self._nodes_behind(self._exits):
            if isinstance(node, PrimitiveNode) and node.inputs is not None:
                node.inputs = [handed_over(kept, node) for kept in node.inputs]
                node.results = [handed_over(kept, node) for kept in node.results]
        self.handed_over = {position: edge for edge, position in positions.items()}
