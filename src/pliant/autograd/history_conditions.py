"""Whether a traced tensor would have a history in eager code.

The result of a branch has one on the tape if either arm gives it one. In eager code that depends on the arm that is
taken, so a program tells its caller. Where a region's own condition does not settle it, `history_flags` does.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence

from pliant.autograd.presence import Condition
from pliant.autograd.region_sweep import active_values
from pliant.core.tape import Edge, TapeNode
from pliant.graph.ir import Graph
from pliant.sizes import sym_not
from pliant.sizes.symbolic import margin_of

# For the nodes that have been asked about or told of: the condition of each output, or under `None` that of all.
_known: weakref.WeakKeyDictionary[TapeNode, dict[int | None, Condition]] = weakref.WeakKeyDictionary()


def any_of(conditions: Iterable[Condition]) -> Condition:
    """Whether one of `conditions` holds."""
    return functools.reduce(operator.or_, conditions, False)


def either(holds: Callable[[], Condition], if_true: Condition, if_false: Condition) -> Condition:
    """One of two conditions, as a third says."""
    if margin_of(if_true) == margin_of(if_false):
        return if_true
    choice = holds()
    return (choice & if_true) | (sym_not(choice) & if_false)


def conditions_after(graph: Graph, given: Sequence[Condition], carry_count: int = 0) -> list[Condition]:
    """The conditions on which the outputs of a graph or a loop's body have a history, from those of its inputs."""
    margins = list(map(margin_of, given))
    distinct = {margin: condition for margin, condition in zip(margins, given) if condition is not False}
    active = [active_values(graph, [each == margin for each in margins], carry_count) for margin in distinct]
    return [any_of(x for x, values in zip(distinct.values(), active) if output in values) for output in graph.outputs]


def note_condition(edge: Edge | None, condition: Condition) -> None:
    """Say on what condition eager code has a history where the tape has `edge`."""
    if edge is not None:
        _known.setdefault(edge[0], {None: True})[edge[1]] = condition


def _noted(edge: Edge | None) -> Condition:
    return edge is not None and _known[edge[0]].get(edge[1], _known[edge[0]][None])


def condition_of(edge: Edge | None) -> Condition:
    """The condition on which eager code has a history where the tape has `edge`."""
    pending = [] if edge is None else [edge[0]]
    while pending:
        node = pending.pop()
        if node not in _known:
            edges = [each for each in node.origins() if each is not None]
            if unknown := [source for source, _ in edges if source not in _known]:
                pending += (node, *unknown)
            else:
                _known[node] = {None: not edges or any_of(map(_noted, edges))}
    return _noted(edge)
