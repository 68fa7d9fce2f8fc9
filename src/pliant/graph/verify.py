"""Check that a graph is well formed, and hold one that no tracer made to the signatures of its primitives."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from pliant.core import dtypes
from pliant.graph.element_checks import element_checks
from pliant.graph.ir import Graph, Node, Value, sizes_in
from pliant.graph.regions import Cond, Loop, seen_from_outside
from pliant.graph.signatures import SIGNATURES
from pliant.graph.size_nodes import check, item
from pliant.sizes.arithmetic import minimum
from pliant.sizes.expression import Size, Symbol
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
        if isinstance(node.primitive, Cond | Loop):
            _verify_regions(node, where)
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


def _kinds(values: Sequence[Value]) -> list[tuple[dtypes.DType, int]]:
    return [(value.dtype, len(value.shape)) for value in values]


def _verify_regions(node: Node, where: str) -> None:
    """Check that the regions of a branch or a loop fit the node, and each other."""

    def expect(holds: bool, what: str) -> None:
        if not holds:
            raise MalformedGraph(f"{where} does not have {what}")

    params, is_loop = node.params, isinstance(node.primitive, Loop)
    regions = node.regions()
    expect(len(regions) == (1 if is_loop else 2), "the right number of regions")
    if not is_loop or params["is_conditional"]:
        expect(_kinds(node.inputs[:1]) == [(dtypes.bool, 0)], "a 0-d bool as its first input")
    for region in regions:
        expect(_kinds(region.inputs) == _kinds(node.inputs if is_loop else node.inputs[1:]), "its region's inputs")
        expect(len(region.size_inputs) == is_loop + len(params["sizes"]), "its region's sizes")
    if not is_loop:
        expect(_kinds(regions[0].outputs) == _kinds(regions[1].outputs), "arms with outputs of the same types")
        return
    body, count = regions[0], params["carry_count"]
    expect(params["is_conditional"] <= count <= len(body.inputs), "as many inputs as carries")
    expect(params["is_conditional"] or params["limit"] is not None, "a limit or a condition")
    expect(_kinds(body.inputs[:count]) == _kinds(body.outputs[:count]), "carries that keep their types")
    outer = dict(zip(body.size_inputs[1:], params["sizes"]))
    for start, end in zip(body.inputs[:count], body.outputs):
        for before, after in zip(start.shape, end.shape):
            varies = isinstance(before, Symbol) and before not in body.size_inputs
            is_fixed = before == after and seen_from_outside(before, outer) is not None
            expect(varies or is_fixed, "a symbol for each carried size that varies")
    for value in body.outputs[count:]:
        is_fixed = all(seen_from_outside(size, outer) is not None for size in value.shape[1:])
        expect(bool(value.shape) and is_fixed, "emitted values that vary only along a first axis")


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


def secured(graph: Graph) -> Graph:
    """`graph`, verified against its primitives' signatures, and with checks of its own for all that they rely on.

    A fact about sizes is checked at run time unless it is proved. One about elements always is.
    """
    checked = _with_checks(graph, Scope())
    verify(checked)
    return checked


def _with_checks(graph: Graph, scope: Scope) -> Graph:
    nodes = []
    for position, node in enumerate(graph.nodes):
        where = f"node {position} ({node.primitive.name})"
        template = f"the loaded program is inconsistent: the operands of {where} do not fit together"
        for margin in _conditions(node, where):
            if margin is False:
                types = ", ".join(f"{value.dtype.name}{list(value.shape)}" for value in node.inputs)
                raise MalformedGraph(f"{where} does not take these parameters and operands: {types:.200}")
            # A condition that is never true may stand in an arm that is never taken, so it too waits for the run.
            if not scope.decide(margin):
                params = {"margin": margin, "error": RuntimeError, "template": template, "values": ()}
                nodes.append(Node(check, (), params, (), location=node.location))
                scope.assume(margin)
        if node.primitive is check:
            scope.assume(node.params["margin"])
        nodes += element_checks(node, template)
        regions = {name: _with_checks(param, Scope()) for name, param in node.params.items() if type(param) is Graph}
        nodes.append(dataclasses.replace(node, params={**node.params, **regions}))
    return dataclasses.replace(graph, nodes=nodes)


def _conditions(node: Node, where: str) -> Iterator[Size]:
    """What must hold just before `node` runs."""
    signature, types = SIGNATURES[node.primitive.name], [value.type for value in node.inputs]
    if node.params.keys() != signature.params.keys():
        raise MalformedGraph(f"{where} has the parameters {sorted(node.params)!r:.200}, not {sorted(signature.params)}")
    for name, is_valid in signature.params.items():
        if not is_valid(node.params[name]):
            raise MalformedGraph(f"{where} cannot have {name}={node.params[name]!r:.80}")
    yield signature.accepts(types)
    if isinstance(node.primitive, Cond | Loop):
        _verify_regions(node, where)
    yield from signature.rule(*types, **node.params)
    results = node.primitive.infer(*types, **node.params)
    results = results if node.primitive.has_many_results else (results,)
    if [(value.dtype, len(value.shape)) for value in node.outputs] != [(x.dtype, len(x.shape)) for x in results]:
        raise MalformedGraph(f"{where} has results {[value.type for value in node.outputs]}, not {list(results)}")
    sizes = [pair for value, result in zip(node.outputs, results) for pair in zip(value.shape, result.shape)]
    revealed = tuple(declared for declared, expected in sizes if expected is None)
    if len(node.defines) != 1 if node.primitive is item else node.defines != revealed:
        raise MalformedGraph(f"{where} does not define the sizes that it reveals")
    for declared, expected in sizes:
        if expected is not None:
            yield minimum(declared - expected, expected - declared)
            yield declared
