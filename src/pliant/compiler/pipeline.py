"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from pliant.compiler.chains import form_chains
from pliant.compiler.dead_stores import drop_dead_stores
from pliant.compiler.epilogues import attach_epilogues
from pliant.compiler.fusion import fuse
from pliant.compiler.in_place import commit_updates, reuse_dead_buffers
from pliant.compiler.kernel_ir import Check, Kernel, Program, all_blocks
from pliant.compiler.loops import normalize_loops
from pliant.compiler.lowering import lower
from pliant.compiler.memory import plan_memory
from pliant.compiler.proved_checks import drop_proved_checks
from pliant.compiler.schedule import Schedule
from pliant.compiler.simplify import simplify
from pliant.graph.ir import Graph, Node
from pliant.graph.size_nodes import check, check_parameters
from pliant.sizes.expression import Extent, Symbol
from pliant.sizes.scope import equality_margin

# Each is called after every pass, with its name and the program. The tests add `verify`.
observers: list[Callable[[str, Program], None]] = []


def compile_graph(graph: Graph, updates: Mapping[int, int], schedule: Schedule) -> Program:
    """The program for `graph`. `updates` maps an output's position to that of the input which it overwrites."""
    program = Program(size_inputs=graph.size_inputs)
    for name in _run_passes(graph, updates, schedule, program):
        for observe in observers:
            observe(name, program)
    return program


def _run_passes(graph: Graph, updates: Mapping[int, int], schedule: Schedule, program: Program) -> Iterator[str]:
    """Build `program`, and yield the name of each pass once it has run."""
    simplified, leading_checks = simplify(graph)
    _bind_input_sizes(program, graph)
    program.body.steps += [Check(node.params["margin"], node, is_guard=True) for node in leading_checks]
    lower(simplified, updates, schedule, program)
    yield "lowering"
    blocks, final_values = list(all_blocks(program.body)), set(program.updates.values())
    for block in blocks:
        drop_proved_checks(block)
    drop_dead_stores(program.body, program.results)
    yield "proved_checks"
    for block in blocks:
        form_chains(block, program.results, schedule)
    drop_dead_stores(program.body, program.results)
    yield "chains"
    for block in blocks:
        fuse(block, final_values)
    drop_dead_stores(program.body, program.results)
    yield "fusion"
    for block in blocks:
        attach_epilogues(block, final_values, schedule)
    yield "epilogues"
    commit_updates(program)
    for block in blocks:
        # A loop gives its carries new values, so their old ones may be overwritten even if they are results.
        reuse_dead_buffers(block, program.results - block.carried)
    yield "in_place"
    for block in blocks:
        block.steps = [normalize_loops(step) if isinstance(step, Kernel) else step for step in block.steps]
    yield "loops"
    for block in blocks:
        schedule.form_launches(block)
    yield "launches"
    for block in blocks:
        plan_memory(block, set(program.outputs))
    yield "memory"


def _bind_input_sizes(program: Program, graph: Graph) -> None:
    """Read each size of each input into a symbol of its own, and guard those that the graph has tied together."""
    bound: set[Extent] = set(graph.size_inputs)
    for value in graph.inputs:
        shape: list[Extent] = []
        for size in value.shape:
            if isinstance(size, int) or (isinstance(size, Symbol) and size not in bound):
                shape.append(size)
                bound.add(size)
                continue
            shape.append(Symbol("size"))
            margin = equality_margin(shape[-1], size)
            params = {**check_parameters(margin, None), "template": f"expected an input of shape {value.shape}"}
            node = Node(check, (), params, (), location=value.location)
            program.body.steps.append(Check(margin, node, is_guard=True))
        program.input_shapes.append(tuple(shape))
