"""Tangents from the tape, and the variables of a transform that may be nested in others.

There are no rules for forward mode. A node's `backward` is linear in the gradients that it is given, so pulling back
through `backward` itself multiplies by the Jacobian. Compiled code drops the first pass, whose values nothing reads.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Collection, Iterable, Sequence

from pliant.autograd.engine import CompoundNode, fit_gradient, run_backward
from pliant.autograd.forward_mode import ForwardMode, UnseenWrite
from pliant.autograd.function import FunctionNode
from pliant.autograd.grad_mode import recording
from pliant.autograd.mutation import write
from pliant.autograd.presence import Gradient, taken_apart
from pliant.autograd.row_gradient import RowGradient
from pliant.core.dispatch import current
from pliant.core.state import setting, state
from pliant.core.tape import Edge, Gradients, TapeNode, history_of
from pliant.core.tensor import Tensor
from pliant.primitives.creation import zeros_like
from pliant.primitives.elementwise import copy
from pliant.primitives.views import detach, whole_view


class Variable(TapeNode):
    """Where a transform starts the history of a tensor that has none. Once closed, it is no reason to keep one."""

    __slots__ = ("is_open",)

    def __init__(self, tensor: Tensor, is_open: bool) -> None:
        super().__init__((), (tensor,))
        self.is_open = is_open


def edge_of(tensor: Tensor) -> Edge | None:
    """Where the history of a tensor's elements starts."""
    return history_of(current(tensor._unwrap()))


def same(tensor: Tensor) -> Tensor:
    """A view of all the stored elements of `tensor`, which lets gradients through when a graph is differentiated."""
    return tensor._rewrap(whole_view(tensor._unwrap()))


def variable(tensor: Tensor, is_open: bool = True) -> Tensor:
    """`tensor` with a node of its own, at which a transform can collect just the uses that it is about.

    Gradients go on from there to `tensor`, if it has a history and autograd is on.
    """
    dense = whole_view(tensor._unwrap() if state.grad_enabled else detach(tensor._unwrap()))
    if dense._node is None:
        if dense._view is not None:
            dense._view.is_tracked = False
        Variable(dense, is_open).attach([dense])
    elif dense._view is not None:
        dense._view.is_variable = is_open
    return tensor._rewrap(dense)


def close(variables: Iterable[Tensor]) -> None:
    """Let some results of `variable` be ordinary views from now on."""
    for tensor in variables:
        if (view := tensor._unwrap()._view) is not None:
            view.is_variable = False


def _sources(node: TapeNode, mode: ForwardMode | None) -> list[TapeNode]:
    return [edge[0] for edge in (node.edges if mode is None else mode.edges_of(node)) if edge]


def behind(
    edges: Iterable[Edge | None], floor: int, mode: ForwardMode | None, ends: Collection[TapeNode] = ()
) -> list[TapeNode]:
    """`tape.reachable` along the edges that a forward `mode` sees, up to and without the `ends`."""
    seen = {edge[0] for edge in edges if edge and edge[0] not in ends}
    pending = list(seen)
    while pending:
        node = pending.pop()
        found = {source for source in _sources(node, mode) if source not in seen and source not in ends}
        if node.order >= floor:
            seen |= found
            pending += found
    return sorted(seen, key=operator.attrgetter("order"))


def are_followed(tensors: Sequence[Tensor], floor: int, mode: ForwardMode | None) -> list[bool]:
    """Whether anything may yet differentiate each tensor. It may if that comes from a node older than `floor`."""
    edges = list(map(edge_of, tensors))
    followed: set[TapeNode] = set()
    for node in behind(edges, floor, mode):
        is_outside = node.is_open if isinstance(node, Variable) else node.order < floor or not node.edges
        if is_outside or not followed.isdisjoint(_sources(node, mode)):
            followed.add(node)
    return [edge is not None and edge[0] in followed for edge in edges]


def without_history(tensor: Tensor) -> Tensor:
    """`tensor` as it would be if nothing that it came from had required a gradient."""
    if edge_of(tensor) is None:
        return tensor
    if state.interpreter is None or not state.grad_enabled:
        return detach(tensor)
    dense = whole_view(tensor._unwrap())
    dense._node, dense._output_index = None, 0
    if dense._view is not None:
        dense._view.is_tracked = False
    return tensor._rewrap(dense)


def released(tensors: Sequence[Tensor], floor: int, mode: ForwardMode | None) -> list[Tensor]:
    """The results of a transform, each with a history only if it has one outside it, or in a forward `mode`."""
    # Under `no_grad` in forward mode, this view is where gradients stop.
    tensors = list(map(same, tensors)) if state.tangents_only else tensors
    keeps = are_followed(tensors, floor, mode) if state.grad_enabled else [False] * len(tensors)
    return [tensor if keep else without_history(tensor) for tensor, keep in zip(tensors, keeps)]


def dense_gradient(gradient: Gradient) -> Tensor:
    """The tensor of a gradient, with zeros wherever it does not exist."""
    tensor = taken_apart(gradient)[0]
    return tensor.dense() if isinstance(tensor, RowGradient) else tensor


class Tangents:
    """The tangents of the outputs of nodes, starting from some that are given. Each is computed when first needed."""

    def __init__(self, mode: ForwardMode) -> None:
        self.mode = mode
        # No node that is older than all variables has a tangent.
        self.floor = sys.maxsize
        self.known: dict[Edge | None, Tensor] = {}
        self.visited: set[TapeNode] = set()

    def give(self, edge: Edge, tangent: Tensor) -> None:
        """Set the tangent of a variable, which has its dense shape and its dtype."""
        self.known[edge], self.floor = tangent, min(self.floor, edge[0].order)
        self.visited.add(edge[0])

    def of(self, edges: Sequence[Edge | None]) -> Gradients:
        """The tangent at each edge, or `None` if nothing given leads there."""
        for node in behind(edges, self.floor, self.mode, self.visited):
            sources = self.mode.edges_of(node)
            tangents = list(map(self.known.get, sources))
            if isinstance(node, UnseenWrite):
                if (tangent := _overwritten(*tangents)) is not None:
                    self.known[node, 0] = tangent
            elif any(tangent is not None for tangent in tangents):
                modes = {} if sources is node.edges else recording(False)
                with setting(**modes, location=node.origin or state.location, autocast=None):
                    results = _pushed_forward(node, sources, tangents)
                self.known.update(((node, k), result) for k, result in enumerate(results) if result is not None)
            self.visited.add(node)
        return list(map(self.known.get, edges))


def _overwritten(new: Tensor | None, old: Tensor | None) -> Tensor | None:
    """The tangent of a tensor that `no_grad` has written. Like the tensor, it keeps its history for gradients."""
    if old is None:
        return new
    tangent = copy(old)
    with setting(**recording(False)):
        write(tangent, zeros_like(old) if new is None else new)
    return tangent


def _pulled_back(node: TapeNode, probes: Gradients, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
    if not (isinstance(node, CompoundNode) and node.runs_python):
        return node.backward(probes, wanted)
    # Only a walk can run such a node. It gives one total for each edge, however often that is an input.
    targets = list({edge: None for edge, is_wanted in zip(node.edges, wanted) if edge and is_wanted})
    seeds = [((node, position), probe) for position, probe in enumerate(probes) if probe is not None]
    totals: dict[Edge | None, Gradient | None] = dict(
        zip(targets, run_backward(seeds, targets, False, True, node.order))
    )
    return [totals.pop(edge, None) for edge in node.edges]


def _pushed_forward(node: TapeNode, sources: Sequence[Edge | None], tangents: Gradients) -> Gradients:
    """The tangents of a node's outputs, from those of its inputs."""
    if isinstance(node, FunctionNode) and node.call.jvp is not None:
        return node.push_forward(tangents)
    with setting(grad_enabled=True, tangents_only=False):
        probes = [variable(zeros_like(x), is_open=False) if x.dtype.is_inexact else None for x in node.outputs]
        targets = [edge for probe in probes if probe is not None and (edge := edge_of(probe))]
        seeds = []
        gradients = _pulled_back(node, probes, [tangent is not None for tangent in tangents])
        for source, gradient, tangent in zip(sources, gradients, tangents):
            if source is None or gradient is None or tangent is None:
                continue
            if edge := edge_of(fit_gradient(dense_gradient(gradient), source[0].outputs[source[1]])):
                seeds.append((edge, tangent))
            elif isinstance(node, FunctionNode):
                raise NotImplementedError(
                    f"{node.name()} does not compute its gradients with Pliant's ops, so forward mode cannot use it; "
                    "define the static method jvp"
                )
    found = iter(run_backward(seeds, targets, False, True, targets[0][0].order) if seeds else ())
    results = [None if probe is None else next(found, None) for probe in probes]
    return [None if result is None else dense_gradient(result) for result in results]
