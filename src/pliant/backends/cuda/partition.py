"""Split off the part of a graph that the host can compute by itself, ahead of the GPU.

That part is made of tensors on the CPU, such as jagged offsets, an optimizer's step counts and Python's floats. Sizes
and checks that follow from them then need no read from the GPU, and arithmetic that is the same for every thread, such
as Adam's powers, is done once. What the GPU needs of larger tensors it computes again, which is cheaper than a copy.
"""

from __future__ import annotations

from typing import NamedTuple

from pliant.core import dtypes
from pliant.graph.ir import Graph, Node, Value, has_effect, live_nodes, shapes_of, symbols_in
from pliant.graph.size_nodes import check
from pliant.primitives.creation import full
from pliant.sizes.expression import Symbol, oldest_first


class Partition(NamedTuple):
    """Two graphs that run one after the other, on the values and symbols of the whole.

    The outputs of `host` end with the values of `found`, the symbols that it defines.
    """

    host: Graph | None
    found: list[Symbol]
    device: Graph


def partition(graph: Graph) -> Partition:
    """The two parts. Each output of `graph` is an output of one of them."""
    given = {*graph.size_inputs, *symbols_in(shapes_of(graph.inputs))}
    possible, known, derived = _possible_on_host(graph, given)
    decisive = {node for node in possible if node.primitive is not check and (node.defines or has_effect(node))}
    remaining = [node for node in graph.nodes if node not in decisive]
    returned = [value for value in graph.outputs if value in known]
    outputs = [value for value in graph.outputs if value not in known]
    numbers = {value for value in derived if not value.shape}
    nodes = live_nodes([node for node in remaining if not (node.outputs and numbers.issuperset(node.outputs))], outputs)
    computed = {value for node in nodes for value in node.outputs}.union(graph.inputs)
    handed = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in computed))
    if not (decisive or returned or handed):
        return Partition(None, [], graph)

    found = [symbol for node in possible for symbol in node.defines]
    reports = [_report(symbol) for symbol in found]
    results = [*dict.fromkeys([*returned, *handed]), *(node.outputs[0] for node in reports)]
    own = live_nodes([*possible, *reports], results)
    used = {*results, *(value for node in own for value in node.inputs)}
    inputs = [value for value in graph.inputs if value in used]
    needed = symbols_in(shapes_of(inputs)).union(*(node.symbols() for node in own)) & given
    device = Graph([*graph.inputs, *handed], [*graph.size_inputs, *found], nodes, outputs)
    return Partition(Graph(inputs, oldest_first(needed), own, results), found, device)


def _report(symbol: Symbol) -> Node:
    result = Value((), dtypes.int64)
    return Node(full, (), {"shape": (), "value": symbol, "dtype": result.dtype}, (result,))


def _possible_on_host(graph: Graph, given: set[Symbol]) -> tuple[list[Node], set[Value], set[Value]]:
    """The nodes that need nothing from the GPU, all values that the host can have, and those that are no constants."""
    known = {value for value in graph.inputs if not value.on_gpu}
    derived, symbols, nodes = set(known), set(given), []
    # A check that the host cannot make may be what keeps a later node within bounds.
    is_past_check = False
    for node in graph.nodes:
        mentioned = node.symbols()
        is_local = not (node.regions() or node.primitive.is_collective or any(x.on_gpu for x in node.outputs))
        is_plain = not mentioned and not any(shapes_of(node.inputs))
        if is_local and known.issuperset(node.inputs) and mentioned <= symbols and (is_plain or not is_past_check):
            nodes.append(node)
            known.update(node.outputs)
            symbols.update(node.defines)
            if not derived.isdisjoint(node.inputs):
                derived.update(node.outputs)
        elif node.primitive is check:
            is_past_check = True
    return nodes, known, derived
