"""The control flow of one function: its loops, where the arms of a branch meet, and which variables are live."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pliant.capture.interpreter.decoding import JUMPS, Handler, decode

# The position after a `return`, and after a step of the loop that is being captured.
END = -1

_READS = frozenset({"load_local", "take_local", "delete_local", "make_cell"})
_CELL_USES = frozenset({"load_cell", "store_cell", "delete_cell", "load_class_cell"})


class Cycle(NamedTuple):
    """A loop. A step runs from `header` until it is there again, or has left what is `inside`."""

    header: int
    inside: frozenset[int]

    def ends_step(self, position: int) -> bool:
        """Whether a step that gets there is over."""
        return position == self.header or position not in self.inside


def _reached(starts: Iterable[int], onward: Callable[[int], Iterable[int]]) -> set[int]:
    reached, pending = set(), list(starts)
    while pending:
        if (position := pending.pop()) not in reached:
            reached.add(position)
            pending += onward(position)
    return reached


class Flow:
    """The instructions of a code object. The rest is worked out when a symbolic branch first asks for it."""

    def __init__(self, code: types.CodeType) -> None:
        self.instructions = decode(code)
        cells = (name for name in code.co_cellvars if name not in code.co_varnames)
        self.names = (*code.co_varnames, *cells, *code.co_freevars)
        # `super()` reads the first argument and a cell, without an instruction that says so.
        self._always_live = (1 | 1 << self.names.index("__class__")) if "__class__" in code.co_freevars else 0
        self._meetings: dict[tuple[tuple[int, ...], Cycle | None], int] = {}

    @functools.cached_property
    def successors(self) -> list[tuple[int, ...]]:
        """Where each instruction may lead, unless it raises."""

        def after(position: int, operation: str, argument: int) -> tuple[int, ...]:
            if operation in JUMPS:
                return (argument,) if operation == "jump" else (position + 1, argument)
            return (END,) if operation == "leave" else () if operation in ("throw", "refuse") else (position + 1,)

        return [after(position, *instruction[:2]) for position, instruction in enumerate(self.instructions)]

    @functools.cached_property
    def live(self) -> list[int]:
        """For each position, a bit for each variable that may be read before it is next assigned."""
        always = self._always_live
        live = [always] * len(self.instructions) + [0]
        has_changed = True
        while has_changed:
            has_changed = False
            for position in reversed(range(len(self.instructions))):
                operation, argument, _, handler = self.instructions[position]
                bits = functools.reduce(int.__or__, (live[each] for each in self.successors[position]), always)
                if operation == "store_local":
                    bits &= ~(1 << argument)
                elif (operation in _READS and argument >= 0) or operation in _CELL_USES:
                    bits |= 1 << argument
                bits |= live[handler.target] if handler else 0
                has_changed |= bits != live[position]
                live[position] = bits
        return live

    @functools.cached_property
    def _predecessors(self) -> dict[int, list[int]]:
        predecessors: dict[int, list[int]] = {}
        for position, targets in enumerate(self.successors):
            for target in targets:
                predecessors.setdefault(target, []).append(position)
        return predecessors

    @functools.cached_property
    def raising(self) -> set[int]:
        """The positions from which every path leads to a `raise`."""
        raising: set[int] = set()
        pending = [position for position, targets in enumerate(self.successors) if not targets]
        while pending:
            if raising.issuperset(self.successors[position := pending.pop()]) and position not in raising:
                raising.add(position)
                pending += self._predecessors.get(position, ())
        return raising

    @functools.cached_property
    def _cycles(self) -> list[Cycle]:
        cycles, predecessors = [], self._predecessors
        for header, sources in self._back_edges().items():
            body = _reached(sources, lambda each, header=header: () if each == header else predecessors.get(each, ()))  # type: ignore[misc]
            # Code that can only raise counts as inside, so that it becomes a check there and not an exit.
            cycles.append(Cycle(header, frozenset(body | self.raising)))
        return sorted(cycles, key=lambda cycle: len(cycle.inside))

    def _back_edges(self) -> dict[int, list[int]]:
        edges: dict[int, list[int]] = {}
        visited, active = {END}, set()
        for root in (0, *(each.handler.target for each in self.instructions if each.handler)):
            path = [] if root in visited else [(root, iter(self.successors[root]))]
            while path:
                position, targets = path[-1]
                visited.add(position)
                active.add(position)
                if (target := next(targets, None)) is None:
                    active.remove(path.pop()[0])
                elif target in active:
                    edges.setdefault(target, []).append(position)
                elif target not in visited:
                    path.append((target, iter(self.successors[target])))
        return edges

    def cycles_around(self, position: int) -> list[Cycle]:
        """The loops that hold a position, from the innermost."""
        return [
            cycle
            for cycle in self._cycles
            if position in cycle.inside and (position == cycle.header or self.leads_to(position, cycle.header, cycle))
        ]

    def cycle_at(self, header: int) -> Cycle | None:
        """The loop that starts there, if one does."""
        return next((cycle for cycle in self._cycles if cycle.header == header), None)

    def cycle_entered_from(self, position: int) -> Cycle | None:
        """The `while` loop, with its first test, if `position` is in that. Before 3.14, the test is there twice."""
        for onward in range(position + 1, len(self.instructions)):
            operation = self.instructions[onward].operation
            if (cycle := self.cycle_at(onward)) is not None:
                is_test = self.instructions[onward - 1].operation in ("jump_if_true", "jump_if_false")
                is_entered = is_test and position not in cycle.inside and operation != "next_item"
                return Cycle(onward, cycle.inside | {*range(position + 1, onward)}) if is_entered else None
            if operation in ("pop", "leave", "jump") or operation.startswith("store"):
                break
        return None

    def _within_step(self, starts: Iterable[int], cycle: Cycle) -> set[int]:
        return _reached(starts, lambda each: () if cycle.ends_step(each) else self.successors[each])

    def leads_to(self, start: int, target: int, cycle: Cycle) -> bool:
        """Whether one step can get from `start` to `target`."""
        return target in self._within_step([start], cycle)

    def may_exit(self, starts: Sequence[int], cycle: Cycle) -> bool:
        """Whether a step that is at one of `starts` may be the last."""
        return not self._within_step(starts, cycle) <= cycle.inside

    def rotated(self, cycle: Cycle, position: int) -> Cycle:
        """The same loop with steps that start at `position`, if every step passes there."""
        other = Cycle(position, cycle.inside)
        is_passed = position == cycle.header or cycle.header not in self._within_step(
            self.successors[cycle.header], other
        )
        return other if is_passed and self.handlers(position) == self.handlers(cycle.header) else cycle

    def handlers(self, position: int) -> list[Handler]:
        """The handlers around a position, from the innermost."""
        handlers: list[Handler] = []
        while (handler := self.instructions[position].handler) is not None and handler not in handlers:
            handlers.append(handler)
            position = handler.target
        return handlers

    def meeting(self, starts: tuple[int, ...], cycle: Cycle | None) -> int:
        """The first position that all paths from `starts` pass, unless they raise. `cycle` ends them all."""
        if (starts, cycle) not in self._meetings:
            self._meetings[starts, cycle] = self._meeting(starts, cycle)
        return self._meetings[starts, cycle]

    def _meeting(self, starts: tuple[int, ...], cycle: Cycle | None) -> int:
        def cut(positions: Iterable[int]) -> list[int]:
            return [END if cycle and cycle.ends_step(position) else position for position in positions]

        # The answer lies on every path to the end. Walk along one, until no other path leads further along it.
        sources: dict[int, int | None] = dict.fromkeys(cut(starts))
        for position in (pending := list(sources)):
            for target in () if position == END else cut(self.successors[position]):
                if target not in sources:
                    sources[target] = position
                    pending.append(target)
        path = [END]
        while (source := sources.get(path[-1])) is not None:
            path.append(source)
        distances = {position: distance for distance, position in enumerate(path)}
        nearest, seen, frontier = len(path), set(), cut(starts)
        for position in reversed(path):
            while frontier:
                if (found := frontier.pop()) in distances:
                    nearest = min(nearest, distances[found])
                elif found not in seen:
                    seen.add(found)
                    frontier += cut(self.successors[found])
            if position == END or nearest == distances[position]:
                return position
            frontier = cut(self.successors[position])
        return END


_flows: dict[int, Flow] = {}


def flow_of(code: types.CodeType) -> Flow:
    """The flow of a code object. Equal ones may have other lines or constants, so they are told apart by identity."""
    if (flow := _flows.get(id(code))) is None:
        flow = _flows[id(code)] = Flow(code)
        weakref.finalize(code, _flows.pop, id(code), None)
    return flow
