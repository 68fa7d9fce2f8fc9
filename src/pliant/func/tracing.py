"""Trace a function on one row, whose jagged sizes are symbols. Ops see plain dense tensors, and need not know."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from pliant.core.state import state
from pliant.core.storage import Storage
from pliant.core.tensor import Tensor
from pliant.func.rows import eager_row
from pliant.graph.ir import Graph, Value
from pliant.graph.region_tracer import Boundary, Region
from pliant.graph.tracer import Capture, Tracer
from pliant.jagged.levels import Level
from pliant.jagged.size import JaggedSize
from pliant.jagged.tensor import JaggedTensor
from pliant.primitives.elementwise import add
from pliant.primitives.random import random_bits
from pliant.sizes.expression import Size, Symbol
from pliant.sizes.symbolic import unwrap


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

    def add_row(self, x: JaggedTensor) -> Tensor:
        """A tensor that stands for any row of the mapped `x`."""
        row = self.add_input([self._size(size) for size in x.shape], x.dtype, self._first_row(x))
        self.sources[row._data] = x
        self.storages.add(row._storage)
        if x._values._node is not None:
            row._node = Boundary((), (row,))
        return row

    def _size(self, size: int) -> Size:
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
