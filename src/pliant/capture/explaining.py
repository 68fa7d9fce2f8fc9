"""Tell the user what was compiled and why."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from types import TracebackType

from pliant.capture.boundary.source import Miss
from pliant.capture.bytecode import is_raise
from pliant.capture.program import Program
from pliant.capture.user_code import is_users_file
from pliant.core.location import is_internal
from pliant.graph.ir import Graph
from pliant.graph.size_nodes import check
from pliant.sizes.scope import describe


class Explanation(str):
    """A report, as text that also shows as such at the prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def explanation(name: str, program: Program, compile_count: int, causes: Sequence[Miss]) -> Explanation:
    """The report on one program of a function that has been compiled `compile_count` times."""
    watched = [text if where is None else f"{text}, at {where}" for text, where in program.static_values.items()]
    first = compile_count - len(causes) + 1
    sections = {
        "Graph": [str(program.graph)],
        "Static sizes and branches": list(dict.fromkeys(_size_checks(program.graph, are_guards=True))),
        "Required of sizes": list(dict.fromkeys(_size_checks(program.graph, are_guards=False))),
        "Static Python values": watched,
        "Kernels and memory": [program.executable.describe()] if program.executable else [],
        "Recompiles": [f"compile {number}: {cause}" for number, cause in enumerate(causes, first)],
    }
    parts = [f"{name}: {compile_count} {'compile' if compile_count == 1 else 'compiles'}"]
    parts += [f"{title}\n" + textwrap.indent("\n".join(lines) or "none", "  ") for title, lines in sections.items()]
    return Explanation("\n\n".join(parts))


def _size_checks(graph: Graph, are_guards: bool) -> Iterator[str]:
    for node in graph.nodes:
        if node.primitive is check and (node.params["error"] is None) == are_guards:
            yield f"{describe(node.params['margin'])}, at {node.location}"
        for region in node.regions():
            yield from _size_checks(region, are_guards)


def users_traceback(error: Exception) -> TracebackType | None:
    """The user's frames of an error's traceback. It is kept whole if the fault may be the framework's."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    last = entries[-1]
    is_deliberate = is_raise(last.tb_frame.f_code, last.tb_lasti) and not isinstance(error, AssertionError)
    if not is_deliberate and not is_users_file(last.tb_frame.f_code.co_filename):
        return error.__traceback__
    filtered = None
    for entry in reversed(entries):
        if not is_internal(entry.tb_frame.f_code.co_filename):
            filtered = TracebackType(filtered, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return filtered or error.__traceback__
