"""Let a region compute whether its results have a history, where its inputs and its first condition do not settle that.

It may depend on a branch further inside, or on how many steps a loop takes. The region then takes a bool beside each
operand that may have a history, and gives one beside each such result.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from pliant.autograd.presence import Condition
from pliant.autograd.region_sweep import active_results, active_values
from pliant.core import dtypes
from pliant.core.primitive import Primitive
from pliant.core.types import Params
from pliant.graph.ir import Graph, Node, Value
from pliant.graph.regions import Cond, Loop
from pliant.primitives.creation import full
from pliant.primitives.elementwise import bitwise_or
from pliant.sizes.symbolic import margin_of

T = TypeVar("T")


def needs_flags(params: Params, given: Sequence[Condition]) -> bool:
    """Whether a result's history can differ between runs of one arm, or between runs of one step and more.

    `given` are the conditions on which the inputs of the region's graphs have a history.
    """
    margins, count = list(map(margin_of, given)), params.get("carry_count", 0)
    always = [condition is True for condition in given]
    for margin in {margin for margin, condition in zip(margins, given) if condition is not False}:
        wanted = [each == margin or is_always for each, is_always in zip(margins, always)]
        for graph in (param for param in params.values() if isinstance(param, Graph)):
            possible = active_values(graph, wanted, count)
            if [output in possible for output in graph.outputs] != _certain_outputs(graph, wanted, count):
                return True
    return False


def _certain_outputs(graph: Graph, wanted: Sequence[bool], carry_count: int = 0) -> list[bool]:
    """Which outputs depend differentiably on the wanted inputs on every run, and after every step of a loop."""
    certain = set(itertools.compress(graph.inputs, wanted))
    for node in graph.nodes:
        if node.grad_enabled and not certain.isdisjoint(node.inputs):
            flags = _certain_results(node, [value in certain for value in node.inputs])
            certain.update(value for value, flag in zip(node.outputs, flags) if flag and value.dtype.is_inexact)
    found = [output in certain for output in graph.outputs]
    lasting = [before and after for before, after in zip(wanted[:carry_count], found)]
    if lasting == list(wanted[:carry_count]):
        return found
    return _certain_outputs(graph, [*lasting, *wanted[carry_count:]], carry_count)


def _certain_results(node: Node, wanted: Sequence[bool]) -> Iterable[bool]:
    if isinstance(node.primitive, Cond):
        return map(all, zip(*(_certain_outputs(arm, wanted[1:]) for arm in node.regions())))
    if isinstance(node.primitive, Loop):
        count = node.params["carry_count"]
        return map(all, zip(wanted[:count], _certain_outputs(node.params["body"], wanted, count)))
    return active_results(node.primitive, wanted, node.params)


class Flagged(NamedTuple):
    """The parameters of a region that has flags, and where those stand."""

    params: Params
    # The positions of the operands and of the results that have a flag.
    operands: list[int]
    results: list[int]
    # Where the results' flags are inserted. In a loop they are the last carries.
    at: int

    def all_operands(self, operands: Sequence[T], flag_of: Callable[[int | None], T]) -> list[T]:
        """The operands with their flags. That of `None` is false, for a stack before any step."""
        if "carry_count" not in self.params:
            return [*operands, *map(flag_of, self.operands)]
        starts = (flag_of(position if position < self.at else None) for position in self.results)
        return [*operands[: self.at], *starts, *operands[self.at :], *map(flag_of, self.operands)]

    def apart(self, results: Sequence[T]) -> tuple[list[T], dict[int, T]]:
        """The results that the region had before, and the flags by their positions."""
        end = self.at + len(self.results)
        return [*results[: self.at], *results[end:]], dict(zip(self.results, results[self.at : end]))


def with_flags(primitive: Primitive, params: Params, wanted: Sequence[bool]) -> Flagged:
    """A branch or a loop with flags, of whose operands only those `wanted` may have a history."""
    results = [position for position, is_active in enumerate(active_results(primitive, wanted, params)) if is_active]
    if isinstance(primitive, Cond):
        operands = [position for position, flag in enumerate(wanted) if flag]
        arms = {name: _flagged_arm(params[name], operands, results) for name in ("if_true", "if_false")}
        return Flagged({**params, **arms}, operands, results, len(params["if_true"].outputs))
    body, count = params["body"], params["carry_count"]
    operands = [position for position, flag in enumerate(wanted) if flag and position >= count]
    carried, captured = ({position: _new_flag() for position in positions} for positions in (results, operands))
    given = {k: flag for k, flag in carried.items() if k < count} | captured
    writer = _FlagWriter(body, {body.inputs[position]: flag for position, flag in given.items()})
    # A stack has a history if what any step added has one.
    ends = [writer.flag(body.outputs[k], *([flag] if k >= count else [])) for k, flag in carried.items()]
    inputs = [*body.inputs[:count], *carried.values(), *body.inputs[count:], *captured.values()]
    body = Graph(inputs, body.size_inputs, writer.nodes, [*body.outputs[:count], *ends, *body.outputs[count:]])
    return Flagged({**params, "body": body, "carry_count": count + len(results)}, operands, results, count)


def _flagged_arm(arm: Graph, operands: Sequence[int], results: Sequence[int]) -> Graph:
    # A branch's first operand is its condition, which the arms do not take.
    flags = {arm.inputs[position - 1]: _new_flag() for position in operands}
    writer = _FlagWriter(arm, flags)
    ends = [writer.flag(arm.outputs[position]) for position in results]
    return Graph([*arm.inputs, *flags.values()], arm.size_inputs, writer.nodes, [*arm.outputs, *ends])


def _new_flag() -> Value:
    return Value((), dtypes.bool)


class _FlagWriter:
    """The nodes of a graph, with flags in its regions. A value has a history if any of its `_sources` is true."""

    def __init__(self, graph: Graph, flags: Mapping[Value, Value]) -> None:
        self.nodes: list[Node] = []
        self._sources: dict[Value, tuple[Value, ...]] = {value: (flag,) for value, flag in flags.items()}
        for node in graph.nodes:
            wanted = [node.grad_enabled and value in self._sources for value in node.inputs]
            if any(wanted) and isinstance(node.primitive, Cond | Loop):
                self._add_region(node, wanted)
                continue
            self.nodes.append(node)
            for position in itertools.compress(range(len(wanted)), wanted):
                reached = active_results(node.primitive, [k == position for k in range(len(wanted))], node.params)
                for output in itertools.compress(node.outputs, reached):
                    if output.dtype.is_inexact:
                        both = *self._sources.get(output, ()), *self._sources[node.inputs[position]]
                        self._sources[output] = tuple(dict.fromkeys(both))

    def _add_region(self, node: Node, wanted: Sequence[bool]) -> None:
        flagged = with_flags(node.primitive, node.params, wanted)
        inputs = flagged.all_operands(node.inputs, lambda k: self.flag(None if k is None else node.inputs[k]))
        flags = [_new_flag() for _ in flagged.results]
        outputs = *node.outputs[: flagged.at], *flags, *node.outputs[flagged.at :]
        self.nodes.append(replace(node, inputs=tuple(inputs), params=flagged.params, outputs=outputs))
        self._sources.update((node.outputs[position], (flag,)) for position, flag in zip(flagged.results, flags))

    def flag(self, value: Value | None, *others: Value) -> Value:
        """A bool that says whether `value` has a history, or any of `others` is true."""
        sources = [*(() if value is None else self._sources.get(value, ())), *others]
        if not sources:
            return self._add(full, shape=(), value=False, dtype=dtypes.bool)
        return functools.reduce(functools.partial(self._add, bitwise_or), sources)

    def _add(self, primitive: Primitive, *inputs: Value, **params: object) -> Value:
        self.nodes.append(Node(primitive, inputs, params, (_new_flag(),)))
        return self.nodes[-1].outputs[0]
