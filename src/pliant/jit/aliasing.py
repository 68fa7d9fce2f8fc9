"""What a saved program shares memory with: where that depends on its arguments' strides, and which results are views.

A graph holds values, and no layout. Yet `x.contiguous().add_(1)` writes to `x` for some strides and not for others.
So the arguments' strides are symbols while a program is saved, and the guards on them stay in the file.
"""

from __future__ import annotations

import collections
import functools
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pliant.autograd.grad_mode import is_grad_enabled, recording
from pliant.autograd.region_aliases import (
    Choice,
    choices,
    hidden_sharing,
    is_taken_as_contiguous,
    link,
    note_choice,
    sources,
)
from pliant.autograd.watching import is_partial_view, why_withheld, withhold
from pliant.capture.boundary.inputs import ProgramTracer
from pliant.capture.boundary.results import shared_memories, view_again
from pliant.core import dtypes
from pliant.core.arrays import is_array
from pliant.core.dispatch import apply, current
from pliant.core.layout import confirm_uncopied, contiguous_strides, is_contiguous, strides_of
from pliant.core.number import read_array, read_number
from pliant.core.primitive import Primitive, ViewPrimitive
from pliant.core.state import builds_program, setting, state
from pliant.core.storage import Storage, View, WriteObserver
from pliant.core.tape import history_of
from pliant.core.tensor import Tensor, from_array
from pliant.core.types import Params
from pliant.graph.interpreter import Replay
from pliant.graph.ir import Graph, Node, Value, map_sizes
from pliant.graph.region_tracer import Region
from pliant.graph.size_nodes import check
from pliant.graph.tracer import Tracer
from pliant.graph.verify import MalformedGraph
from pliant.primitives.creation import number
from pliant.primitives.elementwise import copy, overwrite
from pliant.primitives.transfer import placed
from pliant.primitives.views import refine
from pliant.sizes import require, sym_not
from pliant.sizes.expression import Symbol
from pliant.sizes.symbolic import unwrap, wrap

# A place among a graph's inputs followed by its outputs.
Place = int

_COPIED = (
    "A loaded program has returned it as a copy of memory that the saved function shares, since a loop or a nested "
    "branch chose it; clone() it first, or in the function that is saved"
)


class Chosen(NamedTuple):
    """Where the bool output `flag` is true, the output at `position` is the tensor at `place`, or a view of it."""

    position: int
    place: Place
    flag: int
    # The outputs that are the size inputs of a graph of `steps` from the tensor to the view.
    sizes: Sequence[int] = ()
    steps: Graph | None = None
    is_versioned: bool = True


class Hidden(NamedTuple):
    """Where the bool output `flag` is true, the output at `position` may be a copy of a part of the one at `place`."""

    position: int
    place: Place
    flag: int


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
        self.chosen: list[Chosen] = []
        self.hidden: list[Hidden] = []
        self._tracer = tracer
        self._described: set[Tensor] = set()
        if any(known.stand_in._node is not known.memory._node for known in tracer.tensors.values()):
            raise TypeError("it assigns `.data` of an input, and then changes its history; use a new tensor")
        results = list(outputs)
        # The outputs whose history, in a graph, may lack some of their uses.
        self.withheld = [
            position
            for position, edge in enumerate(map(history_of, results))
            if why_withheld(edge) or is_partial_view(edge) is not False
        ]
        for output in results:
            self._describe(output)
        for result, memories, condition in hidden_sharing(results, self._inputs):
            if is_taken_as_contiguous(result):
                self.chosen = [each for each in self.chosen if each.position != self._position(result)]
            flag = self._position(number(condition, dtypes.bool))
            for other in (*self._inputs, *results):
                if other._storage is not result._storage and not memories.isdisjoint(sources(other)):
                    self.hidden.append(Hidden(self._position(result), self._place(other), flag))

    def _position(self, tensor: Tensor) -> int:
        return self._outputs.setdefault(tensor, len(self._outputs))

    def _place(self, tensor: Tensor) -> Place:
        if tensor in self._inputs:
            return self._inputs[tensor]
        self._describe(tensor)
        return self._input_count + self._position(tensor)

    def _describe(self, tensor: Tensor) -> None:
        if tensor in self._described:
            return
        self._described.add(tensor)
        if tensor._storage not in self._shared:
            if tensor._view is None:
                self._describe_choices(tensor)
            return
        confirm_uncopied(tensor)
        base = tensor
        path: list[View] = []
        while (view := base._view) is not None:
            if not view.is_tracked and base._node is not None:
                raise TypeError("it returns a view of a tensor whose history is not that of its memory; clone() it")
            # A detached view that has been written holds a value of its own, until it is made again from its base.
            path.append(view)
            for each in () if view.is_tracked else path:
                each.writes = -1
            base = view.parent
        if base is not tensor or tensor in self._inputs:
            place = self._place(base)
            self.views.append((self._position(current(tensor)), place))
        else:
            self._describe_choices(tensor)

    def _describe_choices(self, tensor: Tensor) -> None:
        for choice in choices(tensor._storage):
            if choice.brings_gradient_to(tensor) or choice.other._storage in self._shared:
                place, flag = self._place(current(choice.other)), number(choice.condition(), dtypes.bool)
                chosen = Chosen(self._position(tensor), place, self._position(flag))
                self.chosen.append(self._with_steps(chosen, choice) if choice.steps else chosen)

    def _with_steps(self, chosen: Chosen, choice: Choice) -> Chosen:
        region = Region(self._tracer)
        with region.recording():
            start = end = region.adopt(choice.other)
            for step in choice.steps:
                with setting(grad_enabled=step.is_tracked):
                    end = apply(step.primitive, (end,), step.params)
        graph = region.close([start._data], [end._data])
        sizes = [self._position(number(wrap(symbol), dtypes.int64)) for symbol in graph.size_inputs]
        return chosen._replace(sizes=sizes, steps=graph, is_versioned=all(step.is_versioned for step in choice.steps))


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
    operands: Sequence[Tensor],
    views: Mapping[int, tuple[Place, Sequence[Node]]],
    chosen: Sequence[Chosen],
    hidden: Sequence[Hidden],
) -> list[Tensor]:
    """The `outputs` of a replay, sharing memory as a `Sharing` has said and in no other way.

    The graph ran on `operands`, which are the `inputs` but for those that it writes.
    """
    taken = {tensor._storage for tensor in (*inputs, *operands)}
    given = {history_of(tensor) for tensor in (*inputs, *operands)}

    def standing_for(output: Tensor, result: Tensor) -> Tensor:
        """The other results were computed from the replayed one, so its gradient includes what they send."""
        if result._node is not None and (edge := history_of(output)) is not None and edge not in given:
            result._node, result._output_index = edge
        return result

    results = list(outputs)
    for position, output in enumerate(outputs):
        if position not in views:
            is_copied = output._storage in taken or _may_repeat(output)
            # What a region has passed on keeps its history, under `no_grad` too.
            with setting(grad_enabled=True, tangents_only=False):
                results[position] = standing_for(output, copy(output)) if is_copied else output
            taken.add(output._storage)
    pending, undecided = dict(views), collections.defaultdict[int, list[Chosen]](list)
    for each in chosen:
        undecided[each.position].append(each)
    tracer = state.interpreter if isinstance(state.interpreter, Tracer) and builds_program() else None

    def at(place: Place) -> Tensor:
        position = place - len(inputs)
        if position in pending:
            base, steps = pending.pop(position)
            results[position] = standing_for(outputs[position], _view(run, at(base), steps, outputs[position]))
        for each in undecided.pop(position, ()):
            choose(each)
        return inputs[place] if position < 0 else results[position]

    def choose(each: Chosen) -> None:
        is_chosen, other = read_number(outputs[each.flag]), at(each.place)
        steps = _steps_of(each, is_chosen, other, outputs)
        if tracer is not None:
            holds = functools.partial(operator.or_, is_chosen, False)
            link(tracer, results[each.position], other, holds)
            note_choice(results[each.position], other, holds, steps)
        elif is_chosen:
            for step in steps:
                other = _step(other, step.primitive, step.params, step.is_tracked, step.is_versioned)
            results[each.position] = standing_for(outputs[each.position], other) if steps else other

    # What a choice leads to mostly comes before it, which keeps a long chain from recursing.
    for each in chosen:
        at(len(inputs) + each.position)
    found = [at(len(inputs) + position) for position in range(len(outputs))]
    for position, place, flag in hidden:
        is_shared = read_number(outputs[flag])
        if tracer is not None:
            link(tracer, found[position], at(place), functools.partial(operator.or_, is_shared, False))
        elif is_shared and found[position]._storage is not at(place)._storage:
            _Copied(found[position]._storage, at(place)._storage)
            if history_of(outputs[position]) in given:
                # The argument that it stands for has other uses, whose gradients do not pass the copy.
                withhold(found[position], f"the gradient of this tensor cannot be taken, hooked or retained. {_COPIED}")
    return found


def _steps_of(chosen: Chosen, is_chosen: bool, base: Tensor, outputs: Sequence[Tensor]) -> list[View]:
    if chosen.steps is None:
        return []
    run, steps = Replay(), []
    run.sizes.update(zip(chosen.steps.size_inputs, (unwrap(read_number(outputs[k])) for k in chosen.sizes)))
    fits = [run.size(declared) == size for declared, size in zip(chosen.steps.inputs[0].shape, base.shape)]
    for node in chosen.steps.nodes:
        params = {name: map_sizes(param, run.size) for name, param in node.params.items()}
        if node.primitive is check:
            fits.append(params["margin"] >= 0)
        elif isinstance(node.primitive, ViewPrimitive):
            is_tracked = state.grad_enabled and node.grad_enabled and node.primitive.is_differentiable
            steps.append(View(base, node.primitive, params, is_tracked))
            steps[-1].is_versioned = chosen.is_versioned
    for holds in fits:
        require(sym_not(is_chosen) | holds, "the loaded program is inconsistent: a view does not fit its base")
    return steps


class _Copied(WriteObserver):
    """On the memory of a result, and on that which the saved function would have had it in. Both must stay equal."""

    def __init__(self, copy: Storage, original: Storage) -> None:
        self._is_outdated = False
        copy.add_observer(self)
        original.add_observer(observer := _Outdating(self))
        weakref.finalize(copy, original.remove_observer, observer)

    def before_write(self) -> None:
        raise RuntimeError(f"this tensor cannot be written in place. {_COPIED}")

    def before_read(self) -> None:
        if self._is_outdated:
            raise RuntimeError(f"this tensor would have changed with another that has been written since. {_COPIED}")

    def before_loan(self) -> bool:
        return False

    def outdate(self) -> None:
        """Refuse to be read from now on."""
        self._is_outdated = True


class _Outdating(WriteObserver):
    def __init__(self, copied: _Copied) -> None:
        self._copied = copied

    def after_write(self) -> None:
        self._copied.outdate()


def _may_repeat(tensor: Tensor) -> bool:
    """Whether several elements of a view may be one in memory, as after a write of a broadcast value."""
    if is_array(tensor._data):
        return not is_contiguous(tensor)
    while (view := tensor._view) is not None and view.primitive.is_invertible:
        tensor = view.parent
    return view is not None


def _view(run: Replay, base: Tensor, steps: Sequence[Node], replayed: Tensor) -> Tensor:
    # If the replay has made this very view, its gradient includes what the program's other results send to it.
    if replayed._storage is base._storage and is_contiguous(base):
        return replayed
    for step in steps:
        params = {name: map_sizes(param, run.size) for name, param in step.params.items()}
        base = _step(base, step.primitive, params, step.grad_enabled, is_versioned=True)
    return base


def _step(base: Tensor, primitive: Primitive, params: Params, is_tracked: bool, is_versioned: bool) -> Tensor:
    """A view that the saved function made. One that it made under `no_grad` still passes tangents on."""
    with setting(**recording(is_grad_enabled() and is_tracked)):
        return view_again(base, primitive, params, state.grad_enabled, is_versioned)
