"""What `checkpoint` means in a trace: the tape forgets what a part of the graph computed, and records that part again.

    %5 = tanh(%4)          the forward pass, after which %5 is free
    %8 = again(%3)         the backward pass, where the derivative of tanh asks for %5
    %9 = matmul(%8, %1)
    %10 = tanh(%9)

Without `again` the compiler would see that both are one value, and keep it.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Container, Sequence

from pliant.autograd.python_gradient import derivatives_in
from pliant.autograd.traced_tape import HistoryTracer
from pliant.core.state import state
from pliant.core.tape import PrimitiveNode, Saved, TapeNode, TensorType, reachable
from pliant.core.tensor import Tensor, from_data
from pliant.graph import ir
from pliant.graph.tracer import Tracer
from pliant.primitives.identities import again


class Forgotten:
    """Nodes of a graph whose results are computed again when a derivative needs them."""

    def __init__(self, nodes: Sequence[ir.Node]) -> None:
        self._producers = {value: node for node in nodes for value in node.outputs}
        self._order = {node: position for position, node in enumerate(nodes)}
        # For each backward pass that has been traced, the second copy of each value.
        self._copies: weakref.WeakKeyDictionary[Tracer, dict[ir.Value, ir.Value]] = weakref.WeakKeyDictionary()

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._producers

    def _behind(self, values: Sequence[ir.Value], known: Container[ir.Value]) -> list[ir.Node]:
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in known and (node := self._producers.get(value)) is not None and node not in found:
                found.add(node)
                pending += node.inputs
        return sorted(found, key=self._order.__getitem__)

    def sources(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """What has to be kept so that `values` can be computed again."""
        inputs = (value for node in self._behind(values, ()) for value in node.inputs)
        return [value for value in dict.fromkeys(inputs) if value not in self]

    def recompute(self, tracer: Tracer, value: ir.Value) -> ir.Value:
        """A second copy of `value`, recorded in `tracer`."""
        copies = self._copies.setdefault(tracer, {})
        for node in self._behind([value], copies):
            inputs = [copies.get(operand, operand) for operand in node.inputs]
            if not any(operand in self for operand in node.inputs):
                inputs[0] = tracer.append(again, (inputs[0],), {}, [inputs[0].type], True).outputs[0]
            outputs = tuple(map(dataclasses.replace, node.outputs))
            tracer.graph.nodes.append(dataclasses.replace(node, inputs=tuple(inputs), outputs=outputs))
            tracer.producers.update(dict.fromkeys(outputs, tracer.graph.nodes[-1]))
            copies.update(zip(node.outputs, outputs))
        return copies[value]


class Recomputed(Saved):
    """A saved tensor of which only the way to compute it is kept."""

    __slots__ = ("part",)

    def __init__(self, saved: Saved, part: Forgotten) -> None:
        self.tensor, self.output_index, self.version = saved.tensor, saved.output_index, saved.version
        self.snapshot = saved.snapshot
        self.part = part

    def unpack(self, node: TapeNode) -> Tensor:
        assert self.snapshot is not None and isinstance(state.interpreter, Tracer)
        tensor = from_data(self.part.recompute(state.interpreter, self.snapshot.value))
        if tensor.dtype.is_inexact and (edge := self.history(node)) is not None:
            tensor._node, tensor._output_index = edge
        return tensor


def _repeatable(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Those of `nodes` that are worth computing again, and do nothing but compute."""
    chosen: list[ir.Node] = []
    values: set[ir.Value] = set()
    for node in nodes:
        is_free = not node.inputs or (node.primitive.is_view and node.inputs[0] not in values)
        is_pure = not (node.defines or ir.has_effect(node) or node.primitive.is_collective)
        if is_pure and not is_free and not any(derivatives_in(node.params)):
            chosen.append(node)
            values.update(node.outputs)
    return chosen


def mark() -> tuple[int, int]:
    """How far the graph and the tape have come."""
    assert isinstance(state.interpreter, Tracer)
    return len(state.interpreter.graph.nodes), TapeNode((), ()).order


def forget_since(place: tuple[int, int], results: Sequence[Tensor]) -> None:
    """Let no derivative keep the values that have led to `results` since `mark` gave `place`."""
    tracer, (start, floor) = state.interpreter, place
    assert isinstance(tracer, Tracer)
    nodes = _repeatable(tracer.graph.nodes[start:])
    for node in nodes:
        node.is_recomputed = True
    if not isinstance(tracer, HistoryTracer):
        return  # a region's derivative comes from its graph
    part = Forgotten(nodes)

    def forgotten(saved: Saved | TensorType) -> Saved | TensorType:
        is_inside = isinstance(saved, Saved) and saved.snapshot is not None and saved.snapshot.value in part
        return Recomputed(saved, part) if isinstance(saved, Saved) and is_inside else saved

    for made in reachable((result._node for result in results if result._node is not None), floor):
        is_own = made.order >= floor and isinstance(made, PrimitiveNode) and not any(derivatives_in(made.params))
        if is_own and isinstance(made, PrimitiveNode) and made.inputs is not None:
            made.inputs, made.results = list(map(forgotten, made.inputs)), list(map(forgotten, made.results))
