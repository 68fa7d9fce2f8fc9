"""Graphs of primitives in single-assignment form, with symbolic sizes in their types.

A graph is closed: it sees only its `inputs` and `size_inputs`. A symbol gets its value in one of three ways: it is
one of `size_inputs`, it stands alone as a size of one of `inputs`, or a node `defines` it. A node may own regions,
which are graphs among its parameters.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Any

import numpy as np

from pliant.core.dtypes import DType
from pliant.core.location import NOWHERE, Location
from pliant.core.number import SymFloat
from pliant.core.primitive import Primitive, TensorType
from pliant.core.types import Params
from pliant.graph.size_nodes import check
from pliant.sizes.expression import Expression, Extent, Symbol
from pliant.sizes.scope import describe

_PLAIN = frozenset({int, bool, str, DType, Symbol, Expression, NoneType})


@dataclass(eq=False, slots=True)
class Value:
    """A tensor that a graph takes or computes. Values never change and have no layout."""

    shape: tuple[Extent, ...]
    dtype: DType
    location: Location = NOWHERE
    # Where the tensor would be in eager code. A program that has any such value runs on the GPU.
    on_gpu: bool = False

    @property
    def type(self) -> TensorType:
        """The shape and dtype."""
        return TensorType(self.shape, self.dtype)


@dataclass(eq=False, slots=True)
class Node:
    """One call of a primitive."""

    primitive: Primitive
    inputs: tuple[Value, ...]
    params: Params
    outputs: tuple[Value, ...]
    # New symbols: the value that `item` reads, or sizes of the outputs that are known only once the node has run.
    defines: tuple[Symbol, ...] = ()
    # Whether autograd was on, which decides whether gradients flow through the node when the graph is replayed.
    grad_enabled: bool = True
    location: Location = NOWHERE
    # Whether it stands inside a `checkpoint`, so that a derivative computes its results again instead of keeping them.
    is_recomputed: bool = False

    def sizes(self) -> Iterator[Expression]:
        """Every size expression in the node's parameters and result types."""
        yield from sizes_in(tuple(self.params.values()))
        yield from sizes_in(shapes_of(self.outputs))

    def symbols(self) -> set[Symbol]:
        """The symbols that those expressions mention."""
        return symbols_in((*self.params.values(), *[value.shape for value in self.outputs]))

    def regions(self) -> list[Graph]:
        """The graphs that the node owns."""
        return [param for param in self.params.values() if isinstance(param, Graph)]


@dataclass(eq=False)
class Graph:
    """A pure function from tensors and integers to tensors. Its nodes are in an order in which they can run."""

    inputs: list[Value] = field(default_factory=list)
    size_inputs: list[Symbol] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def __str__(self) -> str:
        return _format_graph(self)


def sizes_in(param: object) -> Iterator[Expression]:
    """The size expressions in a parameter."""
    if isinstance(param, Expression):
        yield param
    elif isinstance(param, tuple):
        for item in param:
            yield from sizes_in(item)


def map_sizes(param: object, function: Callable[[Any], Any], kinds: type | UnionType = Expression) -> Any:
    """A parameter with `function` applied to each size in it, or to each instance of other `kinds`."""
    if isinstance(param, tuple):
        return tuple([map_sizes(item, function, kinds) for item in param])
    return function(param) if isinstance(param, kinds) else param


def symbols_in(param: object) -> set[Symbol]:
    """The symbols that a parameter mentions."""
    symbols: set[Symbol] = set()
    pending = [param]
    for item in pending:
        if isinstance(item, tuple):
            pending += item
        elif isinstance(item, Expression):
            symbols |= item.symbols
    return symbols


def shapes_of(values: Iterable[Value]) -> tuple[tuple[Extent, ...], ...]:
    """The shapes of `values`, in a form that `sizes_in` searches."""
    return tuple(value.shape for value in values)


def parameter_key(param: object) -> object:
    """A parameter in a hashable form that is equal only for the same meaning."""
    if type(param) in _PLAIN:
        return param
    if isinstance(param, (tuple, list)):
        return tuple(map(parameter_key, param))
    if isinstance(param, np.ndarray):
        return param.dtype, param.shape, param.tobytes()
    if type(param) is SymFloat:
        # Only the message of a check holds one. It may belong to an earlier trace, so it must not be read.
        return SymFloat
    return repr(param) if isinstance(param, (float, complex)) else param


def live_nodes(nodes: list[Node], outputs: list[Value], keep_effects: bool = True) -> list[Node]:
    """Those of `nodes` that the outputs need, through values or through symbols, and those that have an effect."""
    needed: set[Value | Symbol] = {*outputs, *symbols_in(shapes_of(outputs))}
    live = []
    for node in reversed(nodes):
        if (keep_effects and has_effect(node)) or not needed.isdisjoint((*node.outputs, *node.defines)):
            live.append(node)
            needed.update(node.inputs, node.symbols())
    return live[::-1]


def has_effect(node: Node) -> bool:
    """Whether `node` must run even if nothing uses its results: it may raise, or other processes wait for it."""
    if node.primitive.is_collective or node.primitive.can_fail(**node.params):
        return True
    regions = [] if node.primitive.only_for_gradients else node.regions()
    return any(has_effect(inner) for region in regions for inner in region.nodes)


# Graphs as text.


def _format_graph(graph: Graph) -> str:
    """One line for each node, with regions indented under the node that owns them."""
    names: dict[Value, str] = {}

    def declare(value: Value) -> str:
        names[value] = f"%{len(names)}"
        return f"{names[value]}: {value.dtype.name}[{', '.join(map(str, value.shape))}]"

    lines = [f"graph({', '.join([*map(declare, graph.inputs), *map(str, graph.size_inputs)])}):"]
    for node in graph.nodes:
        call = _format_call(node, [names[value] for value in node.inputs])
        results = [*map(declare, node.outputs)] or [_with_bound(symbol) for symbol in node.defines]
        lines.append(f"  {', '.join(results)} = {call}" if results else f"  {call}")
        for name, param in node.params.items():
            if isinstance(param, Graph):
                lines.append(textwrap.indent(f"{name} = {param}", "    "))
    lines.append(f"  return {', '.join(names[value] for value in graph.outputs)}".rstrip())
    return "\n".join(lines)


def _with_bound(symbol: Symbol) -> str:
    return str(symbol) if symbol.upper is None else f"{symbol}<={symbol.upper}"


def _format_call(node: Node, inputs: list[str]) -> str:
    if node.primitive is check:
        return f"{'guard' if node.params['error'] is None else 'require'}({describe(node.params['margin'])})"
    # The result's type shows `shape` and `dtype` already, and an error's text is too long for a listing.
    hidden = ("shape", "dtype", "template", "values")
    params = [
        f"{name}={_format_param(param)}"
        for name, param in node.params.items()
        if name not in hidden and not isinstance(param, Graph)
    ]
    return f"{node.primitive.name}({', '.join(inputs + params)})"


def _format_param(param: object) -> str:
    if isinstance(param, np.ndarray):
        return str(param.tolist()) if param.size <= 8 else "..."
    return param.__name__ if isinstance(param, type) else str(param)
