"""Check that a graph is well formed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pliant.core import dtypes
from pliant.core.primitive import TensorType
from pliant.graph.ir import Graph, Node, Value, shapes_of, symbols_in
from pliant.graph.regions import Cond, Loop, seen_from_outside
from pliant.graph.size_nodes import check
from pliant.sizes.expression import Symbol
from pliant.sizes.scope import Scope


class MalformedGraph(ValueError):
    """A graph breaks a rule of the IR."""


def verify(graph: Graph) -> None:
    """Raise unless every value and symbol is defined once, before its use, and every node has its primitive's type."""
    defined: set[Value | Symbol] = {*graph.inputs, *graph.size_inputs}
    defined.update(size for value in graph.inputs for size in value.shape if isinstance(size, Symbol))
    _expect_defined(defined, symbols_in(shapes_of(graph.inputs)), "an input's shape")
    scope = Scope()
    for position, node in enumerate(graph.nodes):
        where = f"node {position} ({node.primitive.name})"
        _expect_defined(defined, node.inputs, where)
        if not defined.isdisjoint((*node.outputs, *node.defines)):
            raise MalformedGraph(f"{where} defines something a second time")
        defined.update(node.outputs, node.defines)
        _expect_defined(defined, node.symbols(), where)
        verify_regions(node, where)
        _verify_sizes(node, scope, where)
        if node.primitive is check:
            scope.assume(node.params["margin"])
        for region in node.regions():
            verify(region)
    _expect_defined(defined, graph.outputs, "the return")


def _expect_defined(defined: set[Value | Symbol], used: Iterable[Value | Symbol], where: str) -> None:
    for name in used:
        if name not in defined:
            raise MalformedGraph(f"{where} uses {name} before it is defined")


def kinds_of(values: Sequence[Value | TensorType]) -> list[tuple[dtypes.DType, int]]:
    """The dtype and rank of each value."""
    return [(value.dtype, len(value.shape)) for value in values]


def verify_regions(node: Node, where: str) -> None:
    """Check that the regions of a branch or a loop fit the node, and each other."""
    if not isinstance(node.primitive, Cond | Loop):
        return

    def expect(holds: bool, what: str) -> None:
        if not holds:
            raise MalformedGraph(f"{where} does not have {what}")

    params, is_loop = node.params, isinstance(node.primitive, Loop)
    regions = node.regions()
    expect(len(regions) == (1 if is_loop else 2), "the right number of regions")
    if not is_loop or params["is_conditional"]:
        expect(kinds_of(node.inputs[:1]) == [(dtypes.bool, 0)], "a 0-d bool as its first input")
    for region in regions:
        expect(kinds_of(region.inputs) == kinds_of(node.inputs if is_loop else node.inputs[1:]), "its region's inputs")
        expect(len(region.size_inputs) == is_loop + len(params["sizes"]), "its region's sizes")
    if not is_loop:
        expect(kinds_of(regions[0].outputs) == kinds_of(regions[1].outputs), "arms with outputs of the same types")
        return
    body, count = regions[0], params["carry_count"]
    expect(params["is_conditional"] <= count <= len(body.inputs), "as many inputs as carries")
    expect(params["is_conditional"] or params["limit"] is not None, "a limit or a condition")
    expect(kinds_of(body.inputs[:count]) == kinds_of(body.outputs[:count]), "carries that keep their types")
    outer = dict(zip(body.size_inputs[1:], params["sizes"]))
    for start, end in zip(body.inputs[:count], body.outputs):
        for before, after in zip(start.shape, end.shape):
            varies = isinstance(before, Symbol) and before not in body.size_inputs
            is_fixed = before == after and seen_from_outside(before, outer) is not None
            expect(varies or is_fixed, "a symbol for each carried size that varies")
    for value in body.outputs[count:]:
        is_fixed = all(seen_from_outside(size, outer) is not None for size in value.shape[1:])
        expect(bool(value.shape) and is_fixed, "emitted values that vary only along a first axis")


def verified_types(node: Node, where: str) -> Sequence[TensorType]:
    """The types that the primitive infers, once the node's results are seen to have their dtypes and ranks."""
    types = node.primitive.result_types((value.type for value in node.inputs), node.params)
    if kinds_of(node.outputs) != kinds_of(types):
        raise MalformedGraph(f"{where} has results {[value.type for value in node.outputs]}, not {list(types)}")
    return types


def _verify_sizes(node: Node, scope: Scope, where: str) -> None:
    for value, (shape, _) in zip(node.outputs, verified_types(node, where)):
        for size, expected in zip(value.shape, shape):
            if expected is not None and isinstance(difference := scope.simplify(size - expected), int) and difference:
                raise MalformedGraph(f"{where} has a result of shape {value.shape}, not {shape}")
