"""Tell the user what was compiled and why."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from pliant.capture.boundary.source import Miss
from pliant.capture.program import CapturedProgram
from pliant.graph.ir import Graph
from pliant.graph.size_nodes import check
from pliant.sizes.scope import describe


class Explanation(str):
    """A report, as text that also shows as such at the prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def explanation(
    name: str,
    program: CapturedProgram | None,
    compile_count: int,
    causes: Sequence[Miss],
    gaps: Sequence[Miss],
    callees: Mapping[str, CapturedProgram],
) -> Explanation:
    """The report on a function: one of its programs, what runs as Python, and the programs which that calls."""
    sections = {} if program is None or program.refusal is not None else _sections(program)
    first = compile_count - len(causes) + 1
    sections["Recompiles"] = [f"compile {number}: {cause}" for number, cause in enumerate(causes, first)]
    if gaps:
        sections["Runs as Python"] = list(dict.fromkeys(f"because {gap}" for gap in gaps))
    sections |= {f"Compiled on its own: {callee}": [str(each.graph)] for callee, each in callees.items()}
    parts = [f"{name}: {compile_count} {'compile' if compile_count == 1 else 'compiles'}"]
    parts += [f"{title}\n" + textwrap.indent("\n".join(lines) or "none", "  ") for title, lines in sections.items()]
    return Explanation("\n\n".join(parts))


def _sections(program: CapturedProgram) -> dict[str, list[str]]:
    values = program.static_values.items()
    return {
        "Graph": [str(program.graph)],
        "Static sizes and branches": list(dict.fromkeys(_size_checks(program.graph, are_guards=True))),
        "Required of sizes": list(dict.fromkeys(_size_checks(program.graph, are_guards=False))),
        "Static Python values": [text if where is None else f"{text}, at {where}" for text, where in values],
        "Kernels and memory": [program.executable.describe()] if program.executable else [],
    }


def _size_checks(graph: Graph, are_guards: bool) -> Iterator[str]:
    for node in graph.nodes:
        if node.primitive is check and (node.params["error"] is None) == are_guards:
            yield f"{describe(node.params['margin'])}, at {node.location}"
        for region in node.regions():
            yield from _size_checks(region, are_guards)
