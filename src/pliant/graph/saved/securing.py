"""Make a graph from a file safe to run, by holding each node to the contract of its primitive."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from pliant.core.contract import Conditions
from pliant.core.state import setting
from pliant.core.tensor import Tensor, from_data
from pliant.graph.ir import Graph, Node, map_sizes
from pliant.graph.size_nodes import check, check_parameters, item
from pliant.graph.tracer import Tracer
from pliant.graph.verify import MalformedGraph, verified_types, verify, verify_regions
from pliant.primitives.checks import ensure
from pliant.sizes.expression import Extent
from pliant.sizes.scope import Failure, equality_margin
from pliant.sizes.symbolic import wrap


def secured(graph: Graph) -> Graph:
    """`graph`, verified against its primitives' contracts, and with checks of its own for all that they rely on.

    A fact about sizes is checked at run time unless it is proved. One about elements always is.
    """
    checked = _with_checks(graph)
    verify(checked)
    return checked


class _Checker(Tracer):
    """Records checks between the nodes of a graph. It has no example, so none of those nodes runs."""

    def hint(self, size: Extent) -> int | None:
        return size if isinstance(size, int) else None

    def add(self, node: Node, where: str) -> None:
        """Append `node`, after checks of what it requires."""
        template = f"the loaded program is inconsistent: the operands of {where} do not fit together"
        for margin in conditions(node, where):
            if margin is False:
                types = ", ".join(f"{value.dtype.name}{list(value.shape)}" for value in node.inputs)
                raise MalformedGraph(f"{where} does not take these parameters and operands: {types:.200}")
            # A condition that is never true may stand in an arm that is never taken, so it too waits for the run.
            if not self.decide(margin):
                params = check_parameters(margin, Failure(RuntimeError, template))
                self.graph.nodes.append(Node(check, (), params, (), location=node.location))
                self.assume(margin)
        if node.primitive is check:
            self.assume(node.params["margin"])
        self.producers.update(dict.fromkeys(node.inputs))
        with self.recording(), setting(location=node.location, grad_enabled=True):
            for holds in _conditions_on_elements(node):
                ensure(holds, template)
        regions = {name: _with_checks(param) for name, param in node.params.items() if type(param) is Graph}
        self.graph.nodes.append(dataclasses.replace(node, params={**node.params, **regions}))


def _with_checks(graph: Graph) -> Graph:
    checker = _Checker()
    for position, node in enumerate(graph.nodes):
        checker.add(node, f"node {position} ({node.primitive.name})")
    return dataclasses.replace(graph, nodes=checker.graph.nodes)


def conditions(node: Node, where: str) -> Conditions:
    """What must hold of sizes just before `node` runs."""
    signature, types = node.primitive.signature, [value.type for value in node.inputs]
    assert signature is not None
    if node.params.keys() != signature.params.keys():
        raise MalformedGraph(f"{where} has the parameters {sorted(node.params)!r:.200}, not {sorted(signature.params)}")
    for name, is_valid in signature.params.items():
        if not is_valid(node.params[name]):
            raise MalformedGraph(f"{where} cannot have {name}={node.params[name]!r:.80}")
    yield signature.accepts(types)
    verify_regions(node, where)
    yield from node.primitive.requires(*types, **node.params)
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


def _conditions_on_elements(node: Node) -> Iterator[Tensor]:
    operands = [from_data(value) for value in node.inputs]
    params = {name: map_sizes(param, wrap) for name, param in node.params.items()}
    yield from node.primitive.requires_of_elements(*operands, **params)
    if node.primitive is item:
        (symbol,) = node.defines
        if symbol.lower is not None:
            yield operands[0] >= wrap(symbol.lower)
        if symbol.upper is not None:
            yield operands[0] <= wrap(symbol.upper)
