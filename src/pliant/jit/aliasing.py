"""What a saved program shares memory with: where that depends on its arguments' strides, and which results are views.

A graph holds values, and no layout. Yet `x.contiguous().add_(1)` writes to `x` for some strides and not for others.
So the arguments' strides are symbols while a program is saved, and the guards on them stay in the file.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from pliant.autograd.region_aliases import identities, link, note_identity
from pliant.capture.boundary.inputs import ProgramTracer
from pliant.capture.boundary.results import shared_memories
from pliant.core import dtypes
from pliant.core.dispatch import apply, current
from pliant.core.layout import confirm_uncopied, contiguous_strides, is_contiguous, strides_of
from pliant.core.number import read_array, read_number
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor, from_array
from pliant.graph.interpreter import Replay
from pliant.graph.ir import Graph, Node, Value, map_sizes
from pliant.graph.tracer import Tracer
from pliant.graph.verify import MalformedGraph
from pliant.primitives.creation import number
from pliant.primitives.elementwise import copy, overwrite
from pliant.primitives.transfer import placed
from pliant.primitives.views import refine, reshape
from pliant.sizes.expression import Symbol
from pliant.sizes.symbolic import unwrap

# A place among a graph's inputs followed by its outputs.
Place = int


def example_for(tensor: Tensor) -> Tensor:
    """A copy that shares no memory, and whose strides a trace takes as symbols with the values that `tensor` has."""
    array = read_array(tensor)
    example = placed(from_array(np.array(array, order="C")), tensor.is_cuda)
    # A leaf that requires grad could not be written to.
    example = example.requires_grad_().clone() if tensor.requires_grad else example
    example._storage.strides = contiguous_strides(array.shape) if is_contiguous(tensor) else strides_of(tensor)
    return example


def take_strides(tracer: ProgramTracer, graph: Graph) -> dict[Symbol, tuple[int, int]]:
    """Put the strides that `graph` uses last among its size inputs, drop the others, and give their inputs and axes."""
    places = {
        symbol: (graph.inputs.index(known.value), axis)
        for known in tracer.tensors.values()
        for axis, symbol in enumerate(map(unwrap, known.memory._storage.strides or ()))
        if isinstance(symbol, Symbol)
    }
    used = set().union(*(node.symbols() for node in graph.nodes))
    strides = {symbol: place for symbol, place in places.items() if symbol in used}
    graph.size_inputs = [symbol for symbol in graph.size_inputs if symbol not in places] + list(strides)
    return strides


class Sharing:
    """How the `outputs` of a trace, numbered, share memory. It adds the outputs that it takes to say so."""

    def __init__(self, tracer: ProgramTracer, outputs: dict[Tensor, int]) -> None:
        self._outputs, self._input_count = outputs, len(tracer.graph.inputs)
        self._inputs = {known.memory: tracer.graph.inputs.index(known.value) for known in tracer.tensors.values()}
        self._shared = shared_memories(outputs, self._inputs)
        # An output, and the place of its base.
        self.views: list[tuple[int, Place]] = []
        # An output, the place of the tensor that a branch or a loop may have passed through as it, and a bool output.
        self.identities: list[tuple[int, Place, int]] = []
        self._described: set[Tensor] = set()
        if any(known.stand_in._node is not known.memory._node for known in tracer.tensors.values()):
            raise TypeError("it assigns `.data` of an input, and then changes its history; use a new tensor")
        for output in list(outputs):
            self._describe(output)

    def _position(self, tensor: Tensor) -> int:
        return self._outputs.setdefault(tensor, len(self._outputs))

    def _place(self, tensor: Tensor) -> Place:
        if tensor in self._inputs:
            return self._inputs[tensor]
        self._describe(tensor)
        return self._input_count + self._position(tensor)

    def _describe(self, tensor: Tensor) -> None:
        if tensor in self._described or tensor._storage not in self._shared:
            return
        self._described.add(tensor)
        confirm_uncopied(tensor)
        base = tensor
        while (view := base._view) is not None:
            if not view.is_tracked and base._node is not None:
                raise TypeError("it returns a view of a tensor whose history is not that of its memory; clone() it")
            # A view that has been written holds a value of its own, until it is made again from its base.
            view.writes, base = -1, view.parent
        if base is not tensor or tensor in self._inputs:
            place = self._place(base)
            self.views.append((self._position(current(tensor)), place))
            return
        for other, condition in identities(tensor):
            if other._storage in self._shared:
                place, flag = self._place(current(other)), number(condition(), dtypes.bool)
                self.identities.append((self._position(tensor), place, self._position(flag)))


def view_steps(graph: Graph, position: int, base: Value) -> list[Node]:
    """The view nodes that lead from `base` to an output of `graph`."""
    producers = {value: node for node in graph.nodes for value in node.outputs}
    while (node := producers.get(base)) is not None and node.primitive is refine:
        base = node.inputs[0]
    steps, value = [], graph.outputs[position]
    while value is not base:
        if (node := producers.get(value)) is None or not (node.primitive.is_view or node.primitive is overwrite):
            raise MalformedGraph("a result is not the view that it is said to be")
        steps += [node] if node.primitive is not overwrite else []
        value = node.inputs[-1]
    return steps[::-1]


def results_of(
    run: Replay,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    views: Mapping[int, tuple[Place, Sequence[Node]]],
    passed: Sequence[tuple[int, Place, int]],
) -> list[Tensor]:
    """The `outputs` of a replay, sharing memory as a `Sharing` has said and in no other way."""
    taken = {tensor._storage for tensor in inputs}
    results = list(outputs)
    for position, output in enumerate(outputs):
        if position not in views:
            results[position] = copy(output) if output._storage in taken or _may_repeat(output) else _unrefined(output)
            taken.add(output._storage)
    pending = dict(views)

    def at(place: Place) -> Tensor:
        position = place - len(inputs)
        if position in pending:
            base, steps = pending.pop(position)
            results[position] = _view(run, at(base), steps, outputs[position])
        return inputs[place] if position < 0 else results[position]

    for position, place, flag in passed:
        is_same, tracer = read_number(outputs[flag]), state.interpreter
        if isinstance(tracer, Tracer) and not tracer.keeps_tape:
            holds = functools.partial(operator.or_, is_same, False)
            link(tracer, results[position], at(place), holds)
            note_identity(results[position], at(place), holds)
        elif is_same:
            results[position] = at(place)
    return [at(len(inputs) + position) for position in range(len(outputs))]


def _may_repeat(tensor: Tensor) -> bool:
    """Whether several elements of a view may be one in memory, as after a write of a broadcast value."""
    while (view := tensor._view) is not None and view.primitive.is_invertible:
        tensor = view.parent
    return view is not None


def _unrefined(tensor: Tensor) -> Tensor:
    """The tensor that the program's other results were computed from, whose sizes may be spelled otherwise."""
    while (view := tensor._view) is not None and view.primitive is refine and view.is_tracked:
        tensor = view.parent
    return tensor


def _view(run: Replay, base: Tensor, steps: Sequence[Node], replayed: Tensor) -> Tensor:
    # If the replay has made this very view, its gradient includes what the program's other results send to it.
    if replayed._storage is base._storage and is_contiguous(base):
        return replayed
    for step in steps:
        params = {name: map_sizes(param, run.size) for name, param in step.params.items()}
        with setting(grad_enabled=state.grad_enabled and step.grad_enabled):
            base = (
                base.reshape(params["shape"]) if step.primitive is reshape else apply(step.primitive, (base,), params)
            )
    return base
