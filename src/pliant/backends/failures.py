"""Turn a check that has failed in generated code into the exception that eager code would raise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from pliant.compiler.kernel_ir import Check
from pliant.core.arrays import Array
from pliant.core.state import setting
from pliant.graph.interpreter import interpret
from pliant.graph.ir import Graph
from pliant.graph.size_nodes import GuardMiss
from pliant.sizes.scope import describe


def raise_for(check: Check, graph: Graph, arrays: Sequence[Array], sizes: Sequence[int]) -> NoReturn:
    """Raise for a call of the program for `graph` that has stopped at `check`, and has changed nothing."""
    params = check.node.params
    if check.is_guard:
        is_requirement = params.get("error") is not None
        raise GuardMiss(
            f"expected {describe(check.margin)}" if is_requirement else params["template"], check.node.location
        )
    # Generated code knows only which check failed. Nothing has changed, so the interpreter meets the same fault, and
    # raises with the values in its message.
    with setting(interpreter=None):
        interpret(graph, arrays, sizes)
    raise params["error"](f"{params['template'].replace('{}', '?')} (at {check.node.location})")
