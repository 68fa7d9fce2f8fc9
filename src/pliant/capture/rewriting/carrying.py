"""Capture a loop whose state is in Python variables, by finding out what it has to carry.

The body is traced with nothing carried. Whatever it changes is carried in the next trace, and so on until a trace
changes nothing new. A list that grows is one of the loop's stacks, unless the body reads it: then it is carried too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pliant.autograd.regions import record_loop
from pliant.capture.region_state import RegionState
from pliant.capture.region_values import (
    NOTHING,
    ChangesType,
    from_tensor,
    kind_of,
    leaves_of,
    opened,
    placeholder,
    to_tensor,
    wider,
    with_leaves,
)
from pliant.capture.rewriting.branches import forget, is_among
from pliant.capture.rewriting.lists import EarlierItems, ListIsRead, Run, pack
from pliant.capture.snapshot import ListHolder, Slot
from pliant.capture.structures import MISSING, is_same
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.graph.region_tracer import CaptureError, Region


class _TraceAgain(Exception):
    """The last trace of the body showed something new."""


class _Variable:
    """A slot that the loop changes: its value before the loop, and which leaves of that are carried."""

    def __init__(self, slot: Slot, first: Any) -> None:
        self.slot = slot
        self.first = first
        self.leaves = leaves_of(first, first, slot.name)
        self.moving: set[int] = set()

    def tensors(self, leaves: Sequence[Any]) -> list[Tensor]:
        """What is carried of a value with these leaves."""
        pairs = ((leaves[position], self.leaves[position]) for position in sorted(self.moving))
        return [to_tensor(first if leaf is NOTHING else leaf, first) for leaf, first in pairs]

    def load(self, tensors: Iterator[Tensor]) -> None:
        """Give the slot the value whose carried leaves are the next of `tensors`."""
        leaves = (from_tensor(next(tensors), x) if k in self.moving else x for k, x in enumerate(self.leaves))
        self.slot.put(with_leaves(self.first, leaves) if self.moving else self.first)

    def learn(self, leaves: Sequence[Any], region: Region) -> bool:
        """Take in the leaves that a step left in the slot. Return whether they were news."""
        has_learned = False
        for position, (first, leaf) in enumerate(zip(list(self.leaves), leaves)):
            if leaf is NOTHING or is_same(first, leaf):
                continue
            like = wider(first, leaf)
            if like is None:
                raise ChangesType(self.slot.name, first, leaf)
            if kind_of(like) is not kind_of(first):
                # Whether it is carried or written in place shows only once it has the wider type.
                with region.parent.recording():
                    self.leaves[position] = from_tensor(to_tensor(first, like), like)
                self.first = with_leaves(self.first, iter(self.leaves))
                self.moving.discard(position)
                has_learned = True
            elif position not in self.moving:
                self.moving.add(position)
                has_learned = True
        return has_learned


def _containers(value: Any) -> Iterator[Any]:
    if (apart := opened(value)) is not None:
        yield value
        for part in apart[1]:
            yield from _containers(part)


class LoopCapture:
    """The rest of a loop: `body(step)` and then `test()`, if `goes` and for at most `limit` steps."""

    def __init__(
        self, body: Callable[[Any], None], test: Callable[[], Any], dead: Callable[[], Any], goes: Any, limit: Any
    ) -> None:
        self.body = body
        self.test = test
        self.dead = dead.__closure__ or ()
        self.goes = goes
        self.limit = limit
        self.is_conditional = limit is None or goes is not True
        self.snapshot = RegionState(body, test)
        self.variables: dict[Slot, _Variable] = {}
        # For each list that grows, an empty run of the form of its new items.
        self.stacked: dict[ListHolder, Run] = {}
        self.carried: dict[ListHolder, Run] = {}

    def record(self) -> None:
        """Record the loop, and leave its results in the variables. If that fails, nothing has changed."""
        self.snapshot.refuse_iterators()
        while True:
            carries = [to_tensor(self.goes, True)] if self.is_conditional else []
            carries += [x for variable in self.variables.values() for x in variable.tensors(variable.leaves)]
            carries += [x for run in self.carried.values() for x in run.tensors]
            try:
                finals, stacks = record_loop(self._step, carries, self.limit, self.is_conditional)
                break
            except _TraceAgain:
                continue
        self._load(finals)
        remaining = iter(stacks)
        for holder, run in self.stacked.items():
            holder.target.append(run.holding([next(remaining) for _ in run.tensors]))
        forget(self.dead)

    def _load(self, carries: Sequence[Tensor]) -> None:
        remaining = iter(carries[self.is_conditional :])
        for variable in self.variables.values():
            variable.load(remaining)
        for holder, run in self.carried.items():
            holder.target.append(run.holding([next(remaining) for _ in run.tensors]))

    def _step(self, step: Any, carries: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        markers = {EarlierItems(): holder for holder in self.stacked}
        try:
            with self.snapshot.trial():
                self._load(carries)
                for marker, holder in markers.items():
                    holder.target.append(marker)
                self.body(step)
                return self._results(self.test())
        except ListIsRead as read:
            if read.marker not in markers:
                raise
            self.carried[markers[read.marker]] = self.stacked.pop(markers[read.marker])
            raise _TraceAgain from None

    def _results(self, goes: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The next carries and what the step emits, from the state in which it left the variables."""
        region = state.interpreter
        assert isinstance(region, Region)
        has_learned = goes is not True and not self.is_conditional
        self.is_conditional |= has_learned
        ends = [to_tensor(goes, True)] if self.is_conditional else []

        changes = {slot: value for slot, value in self.snapshot.changes().items() if not is_among(slot, self.dead)}
        for slot, value in changes.items():
            if slot not in self.variables and value is not NOTHING:
                if slot.before is MISSING or value is MISSING:
                    raise ChangesType(slot.name, slot.before, value)
                with region.parent.recording():
                    first = self._placeholder(value, region) if slot.before is NOTHING else slot.before
                self.variables[slot] = _Variable(slot, first)
                has_learned = True
        for slot, variable in self.variables.items():
            value = changes.get(slot, slot.before)
            if value is not variable.first or variable.moving:
                leaves = leaves_of(value, variable.first, slot.name)
                has_learned |= variable.learn(leaves, region)
                ends += [] if has_learned else variable.tensors(leaves)

        # A container that is carried is a copy, which changes to the original would not reach.
        rebuilt = {id(part) for v in self.variables.values() if v.moving for part in _containers(v.first)}
        appended = self.snapshot.appended()
        for holder in (*appended, *(slot.holder for slot in changes)):
            if id(holder.target) in rebuilt:
                raise CaptureError(f"`{holder.name}` is both changed in place and replaced; do only one of the two")

        runs = {}
        for holder, items in appended.items():
            items = items[holder in self.stacked :]
            if items:
                runs[holder] = pack(items, f"`{holder.name}`", region.is_outer)
                has_learned |= self._learn_list(holder, runs[holder], region)
        if has_learned:
            raise _TraceAgain
        ends += [x for holder in self.carried for x in runs[holder].tensors]
        return ends, [x for holder, empty in self.stacked.items() for x in runs.get(holder, empty).tensors]

    def _learn_list(self, holder: ListHolder, run: Run, region: Region) -> bool:
        forms = self.carried if holder in self.carried else self.stacked
        known = forms.get(holder)
        if known is not None and (known.kind, known.axis) == (run.kind, run.axis):
            return False
        if known is not None and (known.kind is not run.kind or known.axis is not None):
            raise ChangesType(f"what is appended to `{holder.name}`", known.tensors[0], run.tensors[0])
        with region.parent.recording():
            forms[holder] = run.emptied()
        return True

    def _placeholder(self, value: Any, region: Region) -> Any:
        """Something like `value` to start a variable with, where nothing reads it before a step has set it."""
        if id(value) in self.snapshot.reached:
            return value
        if (apart := opened(value)) is not None:
            return apart[0].build([self._placeholder(part, region) for part in apart[1]])
        if isinstance(value, Run):
            raise CaptureError(
                "a list of unknown length is returned from inside a loop; break, and return it afterwards"
            )
        if isinstance(value, Tensor):
            return value._rewrap(placeholder(value._unwrap(), region))
        return value if (kind := kind_of(value)) is None else kind()
