"""Which results of a branch or a loop are, on some runs, a value that it was given, or one that it went on to use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pliant.autograd.history_conditions import any_of
from pliant.autograd.presence import Condition
from pliant.autograd.region_sweep import reached_values
from pliant.core.number import read_number
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor, from_data
from pliant.core.types import Params
from pliant.graph.errors import NeedsGuards
from pliant.graph.ir import Graph, Node, Value, map_sizes
from pliant.graph.regions import Cond
from pliant.primitives.elementwise import overwrite
from pliant.primitives.identities import in_place_of
from pliant.primitives.views import refine
from pliant.sizes import SymInt, sym_not
from pliant.sizes.symbolic import wrap

Producers = Mapping[Value, Node | None]
# By primitive, the input with which its result has something in common.
Likeness = Mapping[Primitive, int]

SAME_HISTORY: Likeness = {refine: 0, overwrite: 0}
SAME_ELEMENTS: Likeness = {refine: 0, overwrite: 1, in_place_of: 0}


def origin_of(value: Value, producers: Producers, likeness: Likeness) -> Value:
    """The oldest value that has the history of `value`, or its elements."""
    while (node := producers.get(value)) is not None and node.primitive in likeness:
        value = node.inputs[likeness[node.primitive]]
    return value


def _producers_in(graph: Graph) -> Producers:
    return {value: node for node in graph.nodes for value in node.outputs}


class Way(NamedTuple):
    """One way through a region: the graph that gives its results, or `None` for a loop of no steps."""

    graph: Graph | None
    # The position among the node's inputs of the graph's first.
    offset: int
    is_taken: Callable[[], Condition]


def takes_a_step(limit: int | SymInt | None, goes: Tensor | None) -> Condition:
    """Whether a loop runs at all. `goes` is its condition before the first step, if it has one."""
    return (limit is None or limit > 0) & (goes is None or read_number(goes))


def ways_through(primitive: Primitive, params: Params, first: Value | None) -> tuple[Way, Way]:
    """The two ways through a branch or a loop whose first input is `first`."""

    def goes() -> Condition:
        if isinstance(primitive, Cond):
            return read_number(from_data(first))
        return takes_a_step(params["limit"], from_data(first) if params["is_conditional"] else None)

    if isinstance(primitive, Cond):
        return Way(params["if_true"], 1, goes), Way(params["if_false"], 1, lambda: sym_not(goes()))
    return Way(params["body"], 0, goes), Way(None, 0, lambda: sym_not(goes()))


def _ways_of(node: Node) -> tuple[Way, Way]:
    params = {**node.params, "limit": map_sizes(node.params.get("limit"), wrap)}
    return ways_through(node.primitive, params, next(iter(node.inputs), None))


def _is_stack(params: Params, position: int) -> bool:
    return position >= params.get("carry_count", position + 1)


def _passed(way: Way, position: int, likeness: Likeness) -> dict[int, bool]:
    """The inputs of a node that a result may be on one way through it, and whether it certainly is."""
    if way.graph is None:
        return {position: True}
    producers = _producers_in(way.graph)
    positions = {value: k for k, value in enumerate(way.graph.inputs, way.offset)}
    end = origin_of(way.graph.outputs[position], producers, likeness)
    found, pending = {}, [end]
    while pending:
        value = origin_of(pending.pop(), producers, likeness)
        if (node := producers.get(value)) is None:
            found[positions[value]] = value is end
        elif node.regions() and not _is_stack(node.params, inner := node.outputs.index(value)):
            pending += {node.inputs[k] for each in _ways_of(node) for k in _passed(each, inner, likeness)}
    return found


def unchanged_if(value: Value, start: Value, producers: Producers, likeness: Likeness) -> Condition:
    """A condition on which the writes that have made `value` of `start` did not happen.

    It is exact for the history. Elements are taken to have changed where only a nested region could tell.
    """
    value = origin_of(value, producers, likeness)
    node = producers.get(value)
    if node is None or not node.regions() or _is_stack(node.params, position := node.outputs.index(value)):
        return value is start
    conditions, before = [], {}
    for way in _ways_of(node):
        for k, is_certain in _passed(way, position, likeness).items():
            if k not in before:
                before[k] = unchanged_if(node.inputs[k], start, producers, likeness)
            if before[k] is not False and is_certain:
                conditions.append(way.is_taken() & before[k])
            elif before[k] is not False and likeness is SAME_HISTORY:
                raise NeedsGuards("nested branches or loops decide whether an input is given a new history")
    return any_of(conditions)


def _is_used_further(graph: Graph, position: int) -> bool:
    """Whether another output of `graph` may send a gradient to the tensor that is the one at `position`."""
    producers = _producers_in(graph)
    active = {value for value, node in producers.items() if node and node.grad_enabled and value.dtype.is_inexact}
    reached = reached_values(graph, active, [k != position for k in range(len(graph.outputs))])
    end = origin_of(graph.outputs[position], producers, SAME_HISTORY)
    # What a nested region gives may be anything that it was given or has made.
    return end in reached or ((node := producers.get(end)) is not None and bool(node.regions()))


def has_other_names(ways: tuple[Way, Way], params: Params, position: int) -> Condition:
    """The condition on which a result may, in eager code, also get gradients that do not pass the node's output."""
    if _is_stack(params, position):
        return False
    return any_of(
        way.is_taken()
        for way in ways
        if _passed(way, position, SAME_HISTORY) or (way.graph is not None and _is_used_further(way.graph, position))
    )
