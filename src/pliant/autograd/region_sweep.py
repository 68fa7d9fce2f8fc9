"""Send gradients back through a region's graph, and work out what a loop must save for that.

The sweep calls each primitive's own derivative, as the tape does. Unlike the tape it can start from values that a
loop has saved, and it computes only those others that a derivative reads.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from pliant.autograd.engine import add_gradients, fit_gradient
from pliant.autograd.presence import Condition, Conditions, pull_back_possible, taken_apart
from pliant.core import dtypes
from pliant.core.primitive import RESULT, Primitive
from pliant.core.state import setting
from pliant.core.tape import Gradient, TensorType
from pliant.core.tensor import Tensor
from pliant.core.types import GpuTensorType, Params
from pliant.graph.interpreter import Replay
from pliant.graph.ir import Graph, Node, Value, map_sizes
from pliant.graph.regions import Cond, Loop
from pliant.primitives.creation import full, zeros_like
from pliant.primitives.elementwise import Cast, Elementwise, overwrite
from pliant.primitives.identities import in_place_of
from pliant.primitives.views import affine, refine, reshape, take_slice
from pliant.sizes import prove
from pliant.sizes.expression import Symbol, symbols_of

# Primitives that send a gradient to their first input alone.
_FIRST_ONLY = (overwrite, in_place_of)


def active_values(graph: Graph, wanted: Sequence[bool], carry_count: int = 0) -> set[Value]:
    """The values that depend differentiably on the wanted inputs, in a loop also through earlier steps."""
    active = set(itertools.compress(graph.inputs, wanted))
    while True:
        for node in graph.nodes:
            if node.grad_enabled and not active.isdisjoint(node.inputs):
                flags = active_results(node.primitive, [value in active for value in node.inputs], node.params)
                active.update(value for value, flag in zip(node.outputs, flags) if flag and value.dtype.is_inexact)
        carried = {start for start, end in zip(graph.inputs[:carry_count], graph.outputs) if end in active}
        if carried <= active:
            return active
        active |= carried


def active_results(primitive: Primitive, wanted: Sequence[bool], params: Params) -> Iterable[bool]:
    """For each result of a call, whether it may depend differentiably on the wanted inputs."""
    if isinstance(primitive, Loop):
        body, count = params["body"], params["carry_count"]
        active = active_values(body, wanted, count)
        return [value in active for value in (*body.inputs[:count], *body.outputs[count:])]
    if isinstance(primitive, Cond):
        first, second = params["if_true"], params["if_false"]
        active = active_values(first, wanted[1:]) | active_values(second, wanted[1:])
        return [not active.isdisjoint(pair) for pair in zip(first.outputs, second.outputs)]
    return itertools.repeat(wanted[0] if primitive is overwrite else primitive.is_differentiable)


def reached_values(graph: Graph, active: set[Value], seeded: Sequence[bool], carry_count: int = 0) -> set[Value]:
    """The active values to which the seeded outputs send a gradient, in a loop also from later steps."""
    reached = active.intersection(itertools.compress(graph.outputs, seeded))
    while True:
        for node in reversed(graph.nodes):
            if not reached.isdisjoint(node.outputs):
                reached.update(active.intersection(_receivers(node, active, reached)))
        carried = active & {end for start, end in zip(graph.inputs[:carry_count], graph.outputs) if start in reached}
        if carried <= reached:
            return reached
        reached |= carried


def reached_operands(params: Params, wanted: Sequence[bool], seeded: Sequence[bool]) -> list[int]:
    """The positions of a branch's wanted operands to which either arm may send a gradient from the seeded results."""
    found: set[int] = set()
    for arm in (params["if_true"], params["if_false"]):
        reached = reached_values(arm, active_values(arm, wanted), seeded)
        found.update(position for position, value in enumerate(arm.inputs) if value in reached)
    return sorted(found)


def _receivers(node: Node, active: set[Value], reached: set[Value]) -> Sequence[Value]:
    if isinstance(node.primitive, Cond):
        operands, seeded = node.inputs[1:], [value in reached for value in node.outputs]
        return [operands[k] for k in reached_operands(node.params, [value in active for value in operands], seeded)]
    return node.inputs[:1] if node.primitive in _FIRST_ONLY else node.inputs


def values_read(node: Node, active: Collection[Value]) -> Iterator[Value]:
    """What the derivative of a node reads, if it is active."""
    if any(value in active for value in node.outputs):
        for position, value in enumerate(node.inputs):
            for read in node.primitive.saves(position, len(node.inputs), node.params) if value in active else ():
                yield from node.outputs if read == RESULT else (node.inputs[read],)


def _values_read(graph: Graph, active: Collection[Value]) -> Iterator[Value]:
    return (value for node in graph.nodes for value in values_read(node, active))


_results_read: weakref.WeakKeyDictionary[Graph, list[int]] = weakref.WeakKeyDictionary()


def results_read(arm: Graph) -> list[int]:
    """The positions of the results that an arm computes, and on which anything that a derivative reads depends."""
    if arm not in _results_read:
        active = active_values(arm, [value.dtype.is_inexact for value in arm.inputs])
        needed = set(_values_read(arm, active))
        for node in reversed(arm.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
        read = (needed & active).difference(arm.inputs)
        _results_read[arm] = [arm.outputs.index(value) for value in dict.fromkeys(arm.outputs) if value in read]
    return _results_read[arm]


def conform(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor` under `shape`, which is certain to be its own although the sizes may be spelled differently."""
    is_same = all(prove(size == other) for size, other in zip(tensor.shape, shape, strict=True))
    return tensor if is_same else refine(tensor, shape=tuple(shape))


class Sweep(Replay):
    """One pass back through a graph. Its caller fills in the sizes and values that are known, then seeds it."""

    def __init__(self, graph: Graph, reached: set[Value]) -> None:
        super().__init__()
        self.graph = graph
        self.reached = reached
        self.grads: dict[Value, Tensor] = {}
        self.conditions: Conditions[Value] = Conditions()

    def type_of(self, value: Value) -> TensorType:
        """The shape and dtype that `value` has in this pass."""
        return (GpuTensorType if value.on_gpu else TensorType)(map_sizes(value.shape, self.size), value.dtype)

    def know(self, value: Value, tensor: Tensor) -> None:
        """Use `tensor` for `value` instead of computing it."""
        self.values[value] = conform(tensor, self.type_of(value).shape)

    def restore(self, given: Mapping[Value, Tensor] | None = None) -> None:
        """Compute the sizes that are still unknown, and the values that derivatives will read.

        The values that are `given` are not computed, though their sizes may have to be.
        """
        given = given or {}
        needed: set[Value] = {*_values_read(self.graph, self.reached)}
        nodes = set()
        for node in reversed(self.graph.nodes):
            lacks_value = any(x in needed and x not in self.values and x not in given for x in node.outputs)
            if lacks_value or any(symbol not in self.sizes for symbol in node.defines):
                nodes.add(node)
                needed.update(node.inputs)
        for node in self.graph.nodes:
            if node in nodes:
                self.step(node)
            for value in filter(given.__contains__, node.outputs):
                self.know(value, given[value])

    def send(self, value: Value, gradient: Gradient | None) -> None:
        """Add to the gradient of `value`."""
        if gradient is not None and value in self.reached:
            gradient, exists = taken_apart(gradient)
            self.conditions.arrived(value, exists, value not in self.grads)
            target = self.type_of(value)
            gradient = conform(fit_gradient(gradient, target), target.shape)
            self.grads[value] = add_gradients(self.grads[value], gradient) if value in self.grads else gradient

    def gradient_of(self, value: Value) -> Tensor:
        """What has been sent to `value`, which is zeros if nothing has."""
        return self.grads[value] if value in self.grads else zeros_like(self.type_of(value))

    def has_gradient(self, value: Value) -> Condition:
        """The condition on which anything has been sent to `value`."""
        return self.conditions.get(value, True) if value in self.grads else False

    def pull_back(self) -> None:
        """Take the gradients that have been sent so far back to the inputs."""
        for node in reversed(self.graph.nodes):
            conditions = list(map(self.has_gradient, node.outputs))
            if all(exists is False for exists in conditions):
                continue
            grads = [self.grads.pop(value, None) for value in node.outputs]
            results, inputs = (
                [self.values[value] if value in self.values else self.type_of(value) for value in values]
                for values in (node.outputs, node.inputs)
            )
            params = {name: map_sizes(param, self.size) for name, param in node.params.items()}
            wanted = [value in self.reached for value in node.inputs]
            derive = functools.partial(node.primitive.backward, wanted=wanted, results=results, inputs=inputs, **params)
            with setting(location=node.location):
                for value, gradient in zip(node.inputs, pull_back_possible(node.primitive, derive, grads, conditions)):
                    self.send(value, gradient)


def _values_to_save(body: Graph, carry_count: int, active: set[Value]) -> list[Value]:
    """What a step must save: what derivatives read, unless it is cheap to make again."""
    producers = {value: node for node in body.nodes for value in node.outputs}
    cheap = set(body.inputs[carry_count:])
    for node in body.nodes:
        is_simple = node.primitive.is_view or not node.inputs or isinstance(node.primitive, Elementwise | Cast)
        if is_simple and cheap.issuperset(node.inputs):
            cheap.update(node.outputs)

    def source(value: Value) -> Value:
        # A slice is saved as it is, since what it is taken from may be much larger.
        node = producers.get(value)
        shows_whole = node is not None and node.primitive.is_view and node.primitive not in (take_slice, affine)
        return source(node.inputs[0]) if node is not None and shows_whole else value

    found: dict[Value, None] = {}
    seen, pending = set(cheap), list(_values_read(body, active))[::-1]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if (maker := producers.get(origin := source(value))) is not None and maker.is_recomputed:
                pending += maker.inputs
            else:
                found[origin] = None
    return list(found)


def with_saved(
    body: Graph, carry_count: int, is_conditional: bool, active: set[Value]
) -> tuple[Graph, dict[Value | Symbol, int]]:
    """A loop body that emits all that its derivative needs, and the position of each such thing among its outputs.

    A value is emitted as one row, or flat if its shape varies. Each symbol that the body defines is emitted as one
    integer. So is the step of a conditional loop, which tells how many there were. `body` itself is returned if it
    emits all that already.
    """
    outer = set(body.size_inputs[1:])
    symbols = body.size_inputs[:1] if is_conditional else []
    symbols += [s for value in body.inputs for s in value.shape if isinstance(s, Symbol) and s not in outer]
    symbols += [symbol for node in body.nodes for symbol in node.defines]
    calls: dict[Value | Symbol, tuple[Primitive, tuple[Value, ...], Params]] = {
        symbol: (full, (), {"shape": (1,), "value": symbol, "dtype": dtypes.int64}) for symbol in symbols
    }
    for value in _values_to_save(body, carry_count, active):
        is_invariant = all(symbols_of(size) <= outer for size in value.shape)
        calls[value] = reshape, (value,), {"shape": (1, *value.shape) if is_invariant else (math.prod(value.shape),)}

    producers = {value: node for node in body.nodes for value in node.outputs}
    emitters = {
        position: (node.primitive, node.inputs, node.params)
        for position, node in enumerate(map(producers.get, body.outputs))
        if position >= carry_count and node is not None and node.grad_enabled and node.primitive in (full, reshape)
    }
    extended = Graph(body.inputs, body.size_inputs, list(body.nodes), list(body.outputs))
    positions = {}
    for key, call in calls.items():
        emitting = (position for position, other in emitters.items() if other == call)
        positions[key] = next(emitting, len(extended.outputs))
        if positions[key] == len(extended.outputs):
            primitive, inputs, params = call
            extended.outputs.append(Value(*primitive.infer(*(value.type for value in inputs), **params)))
            extended.nodes.append(Node(primitive, inputs, params, (extended.outputs[-1],)))
    return body if len(extended.outputs) == len(body.outputs) else extended, positions
