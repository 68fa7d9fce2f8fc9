"""Graphs as text."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np

from pliant.graph.ir import Graph, Node, Value
from pliant.graph.size_nodes import check
from pliant.sizes.expression import Symbol
from pliant.sizes.scope import describe


def format_graph(graph: Graph) -> str:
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
                lines.append(textwrap.indent(f"{name} = {format_graph(param)}", "    "))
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


def _format_param(param: Any) -> str:
    if isinstance(param, np.ndarray):
        return str(param.tolist()) if param.size <= 8 else "..."
    return param.__name__ if isinstance(param, type) else str(param)
