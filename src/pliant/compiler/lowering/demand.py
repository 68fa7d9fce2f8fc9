"""How each value of a graph is used, which decides whether it is stored or recomputed where it is read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from pliant.core import dtypes
from pliant.graph.ir import Graph, Node, Value
from pliant.primitives.attention import attention_backward, attention_forward
from pliant.primitives.block_products import block_matmul
from pliant.primitives.elementwise import conj
from pliant.primitives.products import matmul

# The primitives that become contractions, and which of their operands must be in memory.
_STORED = {matmul: (0,), block_matmul: (0, 1), attention_forward: (), attention_backward: ()}


def is_contraction(node: Node) -> bool:
    """Whether a node is lowered to contractions."""
    if node.primitive not in _STORED:
        return False
    dtype = node.inputs[0].dtype
    return dtype in (dtypes.float32, dtypes.float64) or (node.primitive is matmul and dtype.is_complex)


class Demand:
    """The uses of each value, seen through views: a view of a value is not a use, but a use of that view is."""

    def __init__(self, graph: Graph, needs_memory: Callable[[Node], bool]) -> None:
        self.readers: dict[Value, int] = defaultdict(int)
        self.in_memory: set[Value] = set()
        # The operands that a contraction reads again and again, but can take as formulas.
        self.multiplied: set[Value] = set()
        self.outputs = set(graph.outputs)
        self.last_use = {value: position for position, node in enumerate(graph.nodes) for value in node.inputs}
        for value in graph.outputs:
            self.readers[value] += 1
            self.last_use[value] = len(graph.nodes)
        for node in reversed(graph.nodes):
            is_transparent = node.primitive.is_view or node.primitive is conj
            for value in dict.fromkeys(node.inputs):
                self.readers[value] += self.readers[node.outputs[0]] if is_transparent else 1
            if is_transparent:
                for marked in (self.in_memory, self.multiplied):
                    if node.outputs[0] in marked:
                        marked.remove(node.outputs[0])
                        marked.update(node.inputs)
            elif is_contraction(node):
                self.in_memory.update(node.inputs[position] for position in _STORED[node.primitive])
                self.multiplied.update(value for value in node.inputs if value.dtype.is_inexact)
            elif needs_memory(node):
                self.in_memory.update(node.inputs)
