"""Forward mode, and the variables of a transform that may be nested in others.

There are no rules for forward mode. A node's `backward` is linear in the gradients that it is given, so pulling back
through `backward` itself multiplies by the Jacobian. Compiled code drops the first pass, whose values nothing reads.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from pliant.autograd.engine import Edge, fit_gradient, run_backward
from pliant.autograd.function import FunctionNode
from pliant.autograd.presence import taken_apart
from pliant.autograd.row_gradient import RowGradient
from pliant.core.dispatch import current
from pliant.core.state import setting, state
from pliant.core.tape import Leaf, Node, reachable
from pliant.core.tensor import Tensor
from pliant.primitives.creation import zeros_like
from pliant.primitives.views import detach, reshape


class Variable(Leaf):
    """A leaf that a transform made. Once it is closed, what depends on such leaves alone needs no history."""

    __slots__ = ("is_open",)

    def __init__(self, tensor: Tensor, is_open: bool) -> None:
        super().__init__(tensor)
        self.retained, self.is_open = None, is_open


def edge_of(tensor: Tensor) -> Edge | None:
    """Where the history of a tensor's elements starts."""
    dense = current(tensor._unwrap())
    return None if dense._node is None else (dense._node, dense._output_index)


def _same(dense: Tensor) -> Tensor:
    """A view of all of `dense`. Unlike `detach`, it lets gradients through when a graph is differentiated later."""
    return reshape(dense, shape=tuple(dense.shape))


def variable(tensor: Tensor, is_open: bool = True) -> Tensor:
    """`tensor` with a node of its own, at which a transform can collect just the uses that it is about.

    Gradients go on from there to `tensor`, if it has a history and autograd is on.
    """
    dense = _same(tensor._unwrap())
    if dense._node is None:
        if dense._view is not None:
            dense._view.is_tracked = False
        dense._node = Variable(dense, is_open)
    return tensor._rewrap(dense)


def close(edges: Iterable[Edge | None]) -> None:
    """Note that the transform whose variables these are has run its function."""
    for edge in edges:
        if edge is not None and isinstance(edge[0], Variable):
            edge[0].is_open = False


def are_followed(tensors: Sequence[Tensor], floor: int) -> list[bool]:
    """Whether anything may yet ask for a gradient through each tensor. It may through all nodes older than `floor`."""
    edges = list(map(edge_of, tensors))
    followed: set[Node] = set()
    for node in reachable((edge[0] for edge in edges if edge), floor):
        sources = [edge[0] for edge in node.edges if edge]
        is_outside = node.is_open if isinstance(node, Variable) else node.order < floor or not sources
        if is_outside or not followed.isdisjoint(sources):
            followed.add(node)
    return [edge is not None and edge[0] in followed for edge in edges]


def without_history(tensor: Tensor) -> Tensor:
    """`tensor` as it would be if nothing that it came from had required a gradient."""
    if edge_of(tensor) is None:
        return tensor
    if state.interpreter is None or not state.grad_enabled:
        return detach(tensor)
    dense = _same(tensor._unwrap())
    dense._node, dense._output_index = None, 0
    return tensor._rewrap(dense)


def released(tensors: Sequence[Tensor], floor: int) -> list[Tensor]:
    """The results of a transform, each with a history only if it has one outside the transform."""
    keeps = are_followed(tensors, floor) if state.grad_enabled else [False] * len(tensors)
    return [tensor if keep else without_history(tensor) for tensor, keep in zip(tensors, keeps)]


class Tangents:
    """The tangents of the outputs of nodes, starting from some that are given. Each is computed when first needed."""

    def __init__(self) -> None:
        # No node that is older than all variables has a tangent.
        self.floor = sys.maxsize
        self.known: dict[Edge, Tensor] = {}
        self._visited: set[Node] = set()

    def give(self, edge: Edge, tangent: Tensor) -> None:
        """Set the tangent of a variable, which has its dense shape and its dtype."""
        self.known[edge], self.floor = tangent, min(self.floor, edge[0].order)
        self._visited.add(edge[0])

    def of(self, edges: Sequence[Edge | None]) -> list[Tensor | None]:
        """The tangent at each edge, or `None` if nothing given leads there."""
        for node in reachable((edge[0] for edge in edges if edge and edge[0] not in self._visited), self.floor):
            if node not in self._visited and node.order >= self.floor:
                tangents = [edge and self.known.get(edge) for edge in node.edges]
                if any(tangent is not None for tangent in tangents):
                    with setting(location=node.origin or state.location):
                        results = _pushed_forward(node, tangents)
                    self.known.update(((node, k), result) for k, result in enumerate(results) if result is not None)
                self._visited.add(node)
        return [edge and self.known.get(edge) for edge in edges]


def _pushed_forward(node: Node, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """The tangents of a node's outputs, from those of its inputs."""
    with setting(grad_enabled=True):
        probes = [variable(zeros_like(x), is_open=False) if x.dtype.is_inexact else None for x in node.outputs]
        targets = [edge for probe in probes if probe is not None and (edge := edge_of(probe))]
        gradients = node.backward(probes, [tangent is not None for tangent in tangents])
        seeds = []
        for source, gradient, tangent in zip(node.edges, gradients, tangents):
            if source is None or gradient is None or tangent is None:
                continue
            gradient = taken_apart(gradient)[0]
            gradient = gradient.dense() if isinstance(gradient, RowGradient) else gradient
            if edge := edge_of(fit_gradient(gradient, source[0].outputs[source[1]])):
                seeds.append((edge, tangent))
            elif isinstance(node, FunctionNode):
                raise NotImplementedError(
                    f"{node.name()} does not compute its gradients with Pliant's ops, so forward mode cannot use it; "
                    "define the static method jvp"
                )
    results = iter(run_backward(seeds, targets, False, True, targets[0][0].order) if seeds else ())
    return [None if probe is None else next(results, None) for probe in probes]
