"""Check that a graph is well formed."""

from __future__ import annotations

from typing import Any

from pliant.graph.ir import Graph, Node, sizes_in
from pliant.graph.size_nodes import check
from pliant.sizes.expression import Symbol
from pliant.sizes.scope import Scope


class MalformedGraph(ValueError):
    """A graph breaks a rule of the IR."""


def verify(graph: Graph) -> None:
    """Raise unless every value and symbol is defined once, before its use, and every node has its primitive's type."""
    defined: set[Any] = {*graph.inputs, *graph.size_inputs}
    defined.update(size for value in graph.inputs for size in value.shape if isinstance(size, Symbol))
    _expect_defined(defined, _symbols(sizes_in(tuple(value.shape for value in graph.inputs))), "an input's shape")
    scope = Scope()
    for position, node in enumerate(graph.nodes):
        where = f"node {position} ({node.primitive.name})"
        _expect_defined(defined, node.inputs, where)
        if not defined.isdisjoint((*node.outputs, *node.defines)):
            raise MalformedGraph(f"{where} defines something a second time")
        defined.update(node.outputs, node.defines)
        _expect_defined(defined, _symbols(node.sizes()), where)
        _verify_types(node, scope, where)
        if node.primitive is check:
            scope.assume(node.params["margin"])
        for region in node.regions():
            verify(region)
    _expect_defined(defined, graph.outputs, "the return")


def _symbols(sizes: Any) -> list[Symbol]:
    return [symbol for size in sizes for symbol in size.symbols]


def _expect_defined(defined: set[Any], used: Any, where: str) -> None:
    for name in used:
        if name not in defined:
            raise MalformedGraph(f"{where} uses {name} before it is defined")


def _verify_types(node: Node, scope: Scope, where: str) -> None:
    types = node.primitive.infer(*(value.type for value in node.inputs), **node.params)
    types = types if node.primitive.has_many_results else (types,)
    found = [(value.dtype, len(value.shape)) for value in node.outputs]
    if found != [(dtype, len(shape)) for shape, dtype in types]:
        raise MalformedGraph(f"{where} has results {[value.type for value in node.outputs]}, not {list(types)}")
    for value, (shape, _) in zip(node.outputs, types):
        for size, expected in zip(value.shape, shape):
            if expected is not None and isinstance(difference := scope.simplify(size - expected), int) and difference:
                raise MalformedGraph(f"{where} has a result of shape {value.shape}, not {shape}")
