"""Run a graph node by node: on NumPy arrays, or replayed as primitive calls under whatever is current.

The first is the oracle for compiled code and the source of hints while tracing. The second inlines a graph into
another trace, and puts it on the tape so that it can be differentiated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pliant.core.arrays import Array, on_host
from pliant.core.dispatch import evaluate
from pliant.core.number import read_number
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.graph.ir import Graph, Node, Value, map_sizes
from pliant.graph.size_nodes import GuardMiss, check, item
from pliant.sizes import SymInt, require
from pliant.sizes.arithmetic import substitute
from pliant.sizes.expression import Extent, Symbol
from pliant.sizes.scope import current_scope
from pliant.sizes.symbolic import unwrap, wrap


class Evaluation:
    """The arrays and sizes that a run has computed so far."""

    def __init__(self) -> None:
        self.values: dict[Value, Any] = {}
        self.sizes: dict[Symbol, Extent] = {}

    def size(self, size: Extent) -> Extent:
        """The value of a size expression."""
        return substitute(size, self.sizes)

    def bind(self, values: Sequence[Value], actuals: Sequence[Any]) -> None:
        """Give `values` their tensors, and each symbol that first appears in their shapes its size."""
        for value, actual in zip(values, actuals, strict=True):
            self.values[value] = actual
            for declared, size in zip(value.shape, actual.shape, strict=True):
                if isinstance(declared, Symbol) and declared not in self.sizes:
                    self.sizes[declared] = unwrap(size)

    def run(self, graph: Graph, inputs: Sequence[Any], sizes: Sequence[int | SymInt]) -> list[Any]:
        """The outputs of `graph`."""
        self.sizes.update(zip(graph.size_inputs, map(unwrap, sizes), strict=True))
        self.bind(graph.inputs, inputs)
        for value, actual in zip(graph.inputs, inputs):
            self.match(map_sizes(value.shape, self.size), tuple(actual.shape))
        last_use = {value: node for node in graph.nodes for value in node.inputs}
        outputs = set(graph.outputs)
        for node in graph.nodes:
            self.step(node)
            for value in node.inputs:
                if last_use[value] is node and value not in outputs:
                    self.values.pop(value, None)
        return [self.values[value] for value in graph.outputs]

    def match(self, declared: tuple[Extent, ...], actual: tuple[Extent, ...]) -> None:
        """Miss unless an input has the shape that the graph declares."""
        if declared != actual:
            raise GuardMiss(f"an input has shape {actual}, not {declared}")

    def step(self, node: Node) -> None:
        """Run one node."""
        inputs = [self.values[value] for value in node.inputs]
        if node.primitive is item:
            self.sizes[node.defines[0]] = self.read(inputs[0], node.defines[0])
        else:
            params = {name: map_sizes(param, self.size) for name, param in node.params.items()}
            try:
                self.bind(node.outputs, self.call(node, inputs, params))
            except Exception as error:
                vars(error).setdefault("location", node.location)
                raise

    def read(self, value: np.ndarray, symbol: Symbol) -> Extent:
        """The size that `item` defines."""
        return int(value)

    def call(self, node: Node, inputs: list[Any], params: dict[str, Any]) -> Sequence[np.ndarray]:
        """The results of any other node."""
        if node.primitive is check and params["error"] is None and params["margin"] < 0:
            raise GuardMiss(params["template"], node.location)
        return evaluate(node.primitive, list(map(on_host, inputs)), params)


class Replay(Evaluation):
    """A run on tensors, through `apply`."""

    def size(self, size: Extent) -> int:
        return wrap(super().size(size))

    def match(self, declared: tuple[Extent, ...], actual: tuple[Extent, ...]) -> None:
        for expected, size in zip(declared, actual):
            require(expected == size, "an input has shape {}, not {}", actual, declared)

    def read(self, value: Tensor, symbol: Symbol) -> Extent:
        return unwrap(read_number(value, *map_sizes((symbol.lower, symbol.upper), self.size)))

    def call(self, node: Node, inputs: list[Tensor], params: dict[str, Any]) -> Sequence[Tensor]:
        if node.primitive is check:
            holds = params["margin"] >= 0
            if params["error"] is not None:
                require(holds, params["template"], *params["values"], error=params["error"])
            elif holds is False:
                raise GuardMiss(params["template"], node.location)
            elif holds is not True:
                with setting(location=node.location):
                    current_scope().check(holds.margin, None)
            return ()
        with setting(grad_enabled=state.grad_enabled and node.grad_enabled, location=node.location):
            return node.primitive.replay(inputs, params)


def interpret(graph: Graph, inputs: Sequence[Array], sizes: Sequence[int] = ()) -> list[np.ndarray]:
    """The outputs of `graph` on NumPy arrays. They may share memory with the inputs and with each other."""
    return Evaluation().run(graph, inputs, sizes)


def replay(graph: Graph, inputs: Sequence[Tensor], sizes: Sequence[int | SymInt] = ()) -> list[Tensor]:
    """The outputs of `graph` on tensors, as if the code that it records were called again."""
    return Replay().run(graph, inputs, sizes)
