"""How each value of a graph is used, which decides whether it is stored or recomputed where it is read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from pliant.graph.ir import Graph, Node, Value
from pliant.primitives.elementwise import conj


class Demand:
    """The uses of each value, seen through views: a view of a value is not a use, but a use of that view is."""

    def __init__(self, graph: Graph, needs_memory: Callable[[Node], bool]) -> None:
        self.readers: dict[Value, int] = defaultdict(int)
        self.in_memory: set[Value] = set()
        self.outputs = set(graph.outputs)
        self.last_use = {value: position for position, node in enumerate(graph.nodes) for value in node.inputs}
        for value in graph.outputs:
            self.readers[value] += 1
            self.last_use[value] = len(graph.nodes)
        for node in reversed(graph.nodes):
            is_transparent = node.primitive.is_view or node.primitive is conj
            for value in dict.fromkeys(node.inputs):
                self.readers[value] += self.readers[node.outputs[0]] if is_transparent else 1
                if node.outputs[0] in self.in_memory if is_transparent else needs_memory(node):
                    self.in_memory.add(value)
            if is_transparent:
                self.in_memory.discard(node.outputs[0])
