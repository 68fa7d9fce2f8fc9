"""Trace a function on one row, whose jagged sizes are symbols. Ops see plain dense tensors, and need not know."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from pliant.core.dispatch import current
from pliant.core.state import state
from pliant.core.storage import Storage
from pliant.core.tape import Leaf, TapeNode, reachable
from pliant.core.tensor import Tensor
from pliant.func.rows import eager_row
from pliant.graph.interpreter import replay
from pliant.graph.ir import Graph, Value, live_nodes
from pliant.graph.region_tracer import Boundary, CaptureError, Region
from pliant.graph.tracer import Capture, Tracer
from pliant.jagged.levels import Level
from pliant.jagged.size import JaggedSize
from pliant.jagged.tensor import JaggedTensor
from pliant.primitives.elementwise import add, copy
from pliant.primitives.random import random_bits
from pliant.sizes.expression import Extent, Symbol
from pliant.sizes.symbolic import unwrap


class Output(NamedTuple):
    """What is kept of a traced tensor. The tensor itself would keep alive everything on its tape."""

    value: Value
    has_history: bool
    is_view_of_input: bool


class RowTracer(Tracer):
    """The tracer of a row in eager code. The first row is its example, so Python can branch on data, under guards."""

    def __init__(self, *parent: Tracer) -> None:
        super().__init__(*parent)
        # A derivative that stays Python would not be one for all rows.
        self.keeps_python = False
        # What each input of the graph stands for, and each symbol in their shapes.
        self.sources: dict[Value, Tensor] = {}
        self.levels: dict[Level, Symbol] = {}
        # The memories of the tensors that stand for those inputs.
        self.storages: set[Storage] = set()
        self._row_histories: set[TapeNode] = set()
        self._created: list[weakref.ref[Tensor]] = []

    def add_row(self, x: JaggedTensor) -> Tensor:
        """A tensor that stands for any row of the mapped `x`."""
        row = self.add_input([self._size(size) for size in x.shape], x.dtype, self._first_row(x), x.is_cuda)
        self.sources[row._data] = x
        self.storages.add(row._storage)
        if x._values._node is not None:
            row._node = Boundary((), (row,))
            self._row_histories.add(row._node)
        return row

    def _size(self, size: int) -> Extent:
        if not isinstance(size, JaggedSize):
            return unwrap(size)
        if size.level not in self.levels:
            self.levels[size.level] = self.new_symbol("u")
        return self.levels[size.level]

    def _first_row(self, x: JaggedTensor) -> np.ndarray | None:
        if self.parent is not None or not x._packing.level.chain[0].total():
            return None
        return eager_row(x, 0)._data

    def adopt(self, tensor: Tensor) -> Tensor:
        known = len(self.captures)
        stand_in = super().adopt(tensor)
        if len(self.captures) > known:
            # The tape goes on behind a captured tensor, so that each row can take a gradient through it.
            original = next(reversed(self.captures.values())).original
            stand_in._node, stand_in._output_index, stand_in._grad = original._node, original._output_index, None
            self.sources[stand_in._data] = original
            self.storages.add(stand_in._storage)
        return stand_in

    def gradient_of(self, tensor: Tensor) -> Tensor | None:
        if self.parent is not None or tensor._grad is not None:
            return super().gradient_of(tensor)
        return next((capture.original._grad for capture in self.captures.values() if capture.stand_in is tensor), None)

    def created(self, tensor: Tensor) -> None:
        super().created(tensor)
        self._created.append(weakref.ref(tensor))

    def output_of(self, tensor: Tensor) -> Output:
        """A tensor of this trace as it is now."""
        with self.recording():
            tensor = current(tensor)
            return Output(self.value_of(tensor), tensor._node is not None, tensor._storage in self.storages)

    def trace(self, function: Callable[[], list[Tensor]]) -> list[Output]:
        """Record a function."""
        floor = Boundary((), ()).order
        try:
            with self.recording():
                return self._outputs_of(function(), floor)
        finally:
            if self.parent is None:
                self._settle()

    def _outputs_of(self, tensors: Sequence[Tensor], floor: int) -> list[Output]:
        nodes = reachable((x._node for x in tensors if x._node is not None), floor)
        own = (node for node in nodes if node.order > floor or node in self._row_histories)
        if any(node.hooks and any(node.hooks.values()) for node in own):
            raise CaptureError("vmap: the function registers a hook, which has to run for each row; use a Function")
        return list(map(self.output_of, tensors))

    def graph_of(self, outputs: Sequence[Output], keep_effects: bool = True) -> Graph:
        """The graph that computes `outputs`."""
        values = [output.value for output in outputs]
        return Graph(list(self.graph.inputs), [], live_nodes(self.graph.nodes, values, keep_effects), values)

    def separated(self, results: Sequence[Tensor], outputs: Sequence[Output]) -> list[Tensor]:
        """The results of a replay, each in memory of its own unless it is a view of an input.

        The trace has merged equal calls, and turned a copy into a tensor into the value that was copied.
        """
        taken, separate = {x._unwrap()._storage for x in self.sources.values()}, []
        for result, output in zip(results, outputs):
            storage = result._unwrap()._storage
            is_copied = bool(storage.on_write) or (storage in taken and not output.is_view_of_input)
            separate.append(copy(result) if is_copied else result)
            taken.add(storage)
        return separate

    def _varying(self) -> set[Value | Symbol]:
        """What may differ from row to row."""
        varying: set[Value | Symbol] = {*self.levels.values(), *(v for v, x in self.sources.items() if x._is_wrapper)}
        for node in self.graph.nodes:
            if not varying.isdisjoint((*node.inputs, *node.symbols())):
                varying.update(node.outputs, node.defines)
        return varying

    def _settle(self) -> None:
        """Give elements to what the function has stored somewhere, such as a cached table, unless it differs by row."""
        varying = self._varying()
        stand_ins = {id(capture.stand_in) for capture in self.captures.values()}
        alive = [x for reference in self._created if (x := reference()) is not None and id(x) not in stand_ins]
        kept = {x: self.output_of(x) for x in alive if x._data in self.producers and x._data not in varying}
        # A view may only now have caught up with a write.
        varying = self._varying() if kept else varying
        kept = {x: output for x, output in kept.items() if output.value not in varying}
        if not kept:
            return
        graph = self.graph_of(list(kept.values()), keep_effects=False)
        graph.inputs = [value for value in graph.inputs if value not in varying]
        results = replay(graph, [self.sources[value] for value in graph.inputs])
        for tensor, result in zip(kept, self.separated(results, list(kept.values()))):
            tensor._data, tensor._storage, tensor._view = result._data, result._storage, result._view
            if not isinstance(tensor._node, Leaf):
                tensor._node, tensor._output_index = result._node, result._output_index

    def written_captures(self) -> list[Capture]:
        """The tensors from outside that the function has written to."""
        if any(capture.stand_in._grad is not None for capture in self.captures.values()):
            raise RuntimeError("vmap: backward() cannot fill in `.grad` for each row; use func.grad or autograd.grad")
        return [capture for capture in self.captures.values() if capture.stand_in._storage.writes]


class _RowRegion(RowTracer, Region):
    """The tracer of a row inside another trace."""


def row_tracer() -> RowTracer:
    """A tracer for one row, inside the trace that is under way if there is one."""
    return _RowRegion(state.interpreter) if isinstance(state.interpreter, Tracer) else RowTracer()


def random_states(graph: Graph, outputs: Collection[Value] = ()) -> set[Value]:
    """The values of `graph` that are a generator's state: those that lead to a draw, or to `outputs`, which are."""
    states = set(outputs)
    for node in reversed(graph.nodes):
        if node.primitive is random_bits:
            states.update(node.inputs)
        elif node.primitive is add and node.outputs[0] in states:
            states.add(node.inputs[0])
        for region in () if node.primitive.only_for_gradients else node.regions():
            inner = random_states(region, _paired(region.outputs, node.outputs, states))
            states.update(_paired(node.inputs[::-1], region.inputs[::-1], inner))
    return states


def _paired(values: Sequence[Value], partners: Sequence[Value], chosen: Collection[Value]) -> list[Value]:
    return [value for value, partner in zip(values, partners) if partner in chosen]
