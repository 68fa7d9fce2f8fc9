"""Make a graph from a file safe to run, by holding each node to the signature of its primitive."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from pliant.graph.ir import Graph, Node
from pliant.graph.saved.element_checks import element_checks
from pliant.graph.saved.signatures import SIGNATURES
from pliant.graph.size_nodes import check, check_parameters, item
from pliant.graph.verify import MalformedGraph, verified_types, verify, verify_regions
from pliant.sizes.expression import Size
from pliant.sizes.scope import Failure, Scope, equality_margin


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
                params = check_parameters(margin, Failure(RuntimeError, template))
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
    verify_regions(node, where)
    yield from signature.rule(*types, **node.params)
    results = verified_types(node, where)
    sizes = [pair for value, result in zip(node.outputs, results) for pair in zip(value.shape, result.shape)]
    revealed = tuple(declared for declared, expected in sizes if expected is None)
    defines_them = len(node.defines) == 1 if node.primitive is item else node.defines == revealed
    if not defines_them:
        raise MalformedGraph(f"{where} does not define the sizes that it reveals")
    for declared, expected in sizes:
        if expected is not None:
            yield equality_margin(declared, expected)
            yield declared
