"""Graph to graph: drop what matters only to autograd, and rewrite patterns that would waste memory traffic.

Assumes a well-formed graph. Guarantees that no node is dead or repeated, that every equality between the inputs'
sizes has been applied, and that regions use the symbols of the graph around them instead of `size_inputs`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pliant.core.primitive import Primitive
from pliant.graph.ir import Graph, Node, Value, live_nodes, map_sizes, parameter_key, shapes_of, symbols_in
from pliant.graph.regions import Cond, Loop
from pliant.graph.size_nodes import check, item
from pliant.primitives import elementwise, views
from pliant.primitives.creation import full
from pliant.primitives.indexing import scatter
from pliant.primitives.products import matmul
from pliant.primitives.transfer import transfer
from pliant.sizes.arithmetic import substitute
from pliant.sizes.expression import Extent, Symbol, symbols_of
from pliant.sizes.scope import Scope

Rule = Callable[["_Rewriter", Node], Value | None]

# Keeps the search for a concatenation from being quadratic in a long run of writes.
_LONGEST_CHAIN = 32


def simplify(graph: Graph) -> tuple[Graph, list[Node]]:
    """The simplified graph, and the checks of the inputs' sizes that must pass before it runs."""
    known = {*graph.size_inputs, *symbols_in(shapes_of(graph.inputs))}
    leading = [node for node in graph.nodes if node.primitive is check and symbols_of(node.params["margin"]) <= known]
    scope = Scope()
    for node in leading:
        scope.assume(node.params["margin"])
    # Only equalities are applied. Simplifying by the other facts would put minima and maxima into shapes unevenly.
    symbols = [atom for atom in scope.replacements if isinstance(atom, Symbol)]  # Simplifying adds replacements.
    values = {symbol: scope.simplify(symbol) for symbol in symbols}
    hoisted = set(leading)
    rest = replace(graph, nodes=[node for node in graph.nodes if node not in hoisted])
    return _Rewriter(values).rewrite(rest), leading


class _Rewriter:
    """Builds the new graph node by node, offering each node to the rule for its primitive."""

    def __init__(self, sizes: Mapping[Symbol, Extent]) -> None:
        self.sizes = dict(sizes)
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self.use_counts: Counter[Value] = Counter()
        self._items: dict[Value, Symbol] = {}
        self._known: dict[Any, Node] = {}

    def rewrite(self, graph: Graph) -> Graph:
        uses = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs])
        renamed = {value: self._resized(value) for value in graph.inputs}
        inputs = list(renamed.values())
        for node in graph.nodes:
            if node.primitive is item and renamed[node.inputs[0]] in self._items:
                self.sizes[node.defines[0]] = self._items[renamed[node.inputs[0]]]
                continue
            defines = tuple(map(self._fresh, node.defines))
            if node.primitive is item:
                self._items[renamed[node.inputs[0]]] = defines[0]
            params = {name: map_sizes(param, self._size) for name, param in node.params.items()}
            operands = tuple(renamed[value] for value in node.inputs)
            results = tuple(map(self._resized, node.outputs))
            rebuilt = Node(node.primitive, operands, params, results, defines, location=node.location)
            for old, new in zip(node.outputs, self._add(self._with_open_regions(rebuilt))):
                renamed[old] = new
                self.use_counts[new] += uses[old]
        outputs = [renamed[value] for value in graph.outputs]
        return Graph(inputs, graph.size_inputs, live_nodes(self.nodes, outputs), outputs)

    def _size(self, size: Extent) -> Extent:
        return substitute(size, self.sizes)

    def _resized(self, value: Value) -> Value:
        return Value(tuple(map(self._size, value.shape)), value.dtype, value.location)

    def _fresh(self, symbol: Symbol) -> Symbol:
        """A new symbol for one that is defined here: a region may be used twice, and its bounds have been renamed."""
        lower, upper = map_sizes((symbol.lower, symbol.upper), self._size)
        self.sizes[symbol] = fresh = Symbol(symbol.name, lower, upper, symbol.from_data)
        return fresh

    def _with_open_regions(self, node: Node) -> Node:
        if isinstance(node.primitive, Cond):
            arms = {name: _opened(node.params[name], node, node.inputs[1:], 0) for name in ("if_true", "if_false")}
            return replace(node, params={**node.params, **arms})
        if isinstance(node.primitive, Loop):
            body = _opened(node.params["body"], node, node.inputs, node.params["carry_count"])
            return replace(node, params={**node.params, "body": body})
        return node

    def _add(self, node: Node) -> Sequence[Value]:
        if node.primitive.only_for_gradients:
            return node.inputs[: len(node.outputs)]
        if node.primitive in _RULES and (simpler := _RULES[node.primitive](self, node)) is not None:
            return (simpler,)
        key = (node.primitive, node.inputs, tuple(map(parameter_key, node.params.items())), node.defines)
        if key not in self._known or node.primitive.is_collective:
            self._known[key] = node
            self.nodes.append(node)
            self.producers.update(dict.fromkeys(node.outputs, node))
        return self._known[key].outputs

    def emit(self, like: Node, primitive: Primitive, *inputs: Value, **params: Any) -> Value:
        """The result of a new node that takes over from `like`."""
        shape, dtype = primitive.infer(*(value.type for value in inputs), **params)
        result = Value(tuple(shape), dtype, like.location)
        return self._add(Node(primitive, inputs, params, (result,), location=like.location))[0]

    def made_by(self, value: Value, *primitives: Primitive) -> Node | None:
        """The node that computes `value`, if it calls one of `primitives`."""
        node = self.producers.get(value)
        return node if node is not None and node.primitive in primitives else None

    def is_zeros(self, value: Value) -> bool:
        """Whether `value` is known to be all zeros."""
        while view := self.made_by(value, views.expand, views.reshape):
            (value,) = view.inputs
        node = self.made_by(value, full)
        return node is not None and node.params["value"] == 0


def _opened(region: Graph, node: Node, operands: Sequence[Value], carry_count: int) -> Graph:
    """A region in terms of the symbols around it. All that remains of its `size_inputs` is a loop's step."""
    own_count = len(region.size_inputs) - len(node.params["sizes"])
    rewriter = _Rewriter(dict(zip(region.size_inputs[own_count:], node.params["sizes"])))
    for position, (value, operand) in enumerate(zip(region.inputs, operands)):
        for size, actual in zip(value.shape, operand.shape):
            if isinstance(size, Symbol) and size not in rewriter.sizes:
                rewriter.sizes[size] = Symbol(size.name) if position < carry_count else actual
    limit = node.params.get("limit")
    steps = [Symbol(step.name, 0, None if limit is None else limit - 1) for step in region.size_inputs[:own_count]]
    rewriter.sizes.update(zip(region.size_inputs, steps))
    return rewriter.rewrite(replace(region, size_inputs=steps))


def _unless_identity(rewriter: _Rewriter, node: Node) -> Value | None:
    return node.inputs[0] if node.inputs[0].type == node.outputs[0].type else None


def _reshape(rewriter: _Rewriter, node: Node) -> Value | None:
    if inner := rewriter.made_by(node.inputs[0], views.reshape):
        return rewriter.emit(node, views.reshape, *inner.inputs, **node.params)
    return _unless_identity(rewriter, node)


def _permute(rewriter: _Rewriter, node: Node) -> Value | None:
    (source,), axes = node.inputs, node.params["axes"]
    if axes == tuple(range(len(axes))):
        return source
    if inner := rewriter.made_by(source, views.permute):
        composed = tuple(inner.params["axes"][axis] for axis in axes)
        return rewriter.emit(node, views.permute, *inner.inputs, axes=composed)
    # A weight's gradient is a transposed product. Exchanging the operands gives it in the weight's own layout.
    product = rewriter.made_by(source, matmul)
    if product and axes == (1, 0) and rewriter.use_counts[source] == 1:
        right, left = (rewriter.emit(node, views.permute, operand, axes=axes) for operand in product.inputs)
        return rewriter.emit(product, matmul, left, right)
    return None


def _slice(rewriter: _Rewriter, node: Node) -> Value | None:
    return _unless_identity(rewriter, node) if node.params["start"] == 0 and node.params["step"] == 1 else None


def _add(rewriter: _Rewriter, node: Node) -> Value | None:
    """Add a gradient that is mostly zeros by updating only its other elements."""
    if any(operand.type != node.outputs[0].type for operand in node.inputs):
        return None
    for total, sparse in (node.inputs, node.inputs[::-1]):
        update = rewriter.made_by(sparse, views.update_slice, scatter)
        if update is None or not rewriter.is_zeros(update.inputs[0]) or rewriter.use_counts[sparse] > 1:
            continue
        # Where a scatter replaces, only the last of several elements for one place arrives.
        if update.params["combiner"] == "add" or update.primitive is views.update_slice:
            params = {**update.params, "combiner": "add"}
            return rewriter.emit(update, update.primitive, total, *update.inputs[1:], **params)
    return None


def _update_slice(rewriter: _Rewriter, node: Node) -> Value | None:
    """Updates that tile an axis of zeros, as the gradient of a split does, are a concatenation."""
    axis, pieces, link = node.params["axis"], {}, node
    if node.params["combiner"] == "replace" and node.inputs[1].type == node.outputs[0].type:
        return node.inputs[1]
    while link.params["axis"] == axis and link.params["step"] == 1 and link.params["start"] not in pieces:
        pieces[link.params["start"]] = link.inputs[1]
        if rewriter.is_zeros(link.inputs[0]):
            ordered: list[Value] = []
            end: Extent = 0
            while end in pieces:
                ordered.append(pieces.pop(end))
                end = end + ordered[-1].shape[axis]
            is_tiled = not pieces and end == node.outputs[0].shape[axis]
            return rewriter.emit(node, views.concatenate, *ordered, axis=axis) if is_tiled else None
        earlier = rewriter.made_by(link.inputs[0], views.update_slice)
        if earlier is None or len(pieces) > _LONGEST_CHAIN:
            break
        link = earlier
    return None


def _matmul(rewriter: _Rewriter, node: Node) -> Value | None:
    """With a weight of one row, as in the gradient of a layer that has one output, there is nothing to add up."""
    left, right = node.inputs
    is_outer = len(right.shape) == 2 and left.shape[-1] == 1 == right.shape[0] and left.dtype.is_floating_point
    return rewriter.emit(node, elementwise.multiply, left, right) if is_outer else None


def _concatenate(rewriter: _Rewriter, node: Node) -> Value | None:
    """Pieces of pieces, as in the gradient of a split of a split, go straight to their places."""
    pieces: list[Value] = []
    for piece in node.inputs:
        inner = rewriter.made_by(piece, views.concatenate)
        # The bound keeps a sequence that grows by one piece in each step of an unrolled loop from being quadratic.
        is_merged = inner and inner.params == node.params and len(inner.inputs) <= _LONGEST_CHAIN
        pieces += inner.inputs if inner and is_merged and rewriter.use_counts[piece] == 1 else (piece,)
    return rewriter.emit(node, views.concatenate, *pieces, **node.params) if len(pieces) > len(node.inputs) else None


_RULES: dict[Primitive, Rule] = {
    elementwise.add: _add,
    elementwise.cast: _unless_identity,
    elementwise.overwrite: lambda rewriter, node: node.inputs[1],
    matmul: _matmul,
    transfer: _unless_identity,
    views.concatenate: _concatenate,
    views.detach: _unless_identity,
    views.expand: _unless_identity,
    views.permute: _permute,
    views.refine: _unless_identity,
    views.reshape: _reshape,
    views.take_slice: _slice,
    views.update_slice: _update_slice,
}
