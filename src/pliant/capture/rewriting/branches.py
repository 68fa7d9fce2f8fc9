"""`if`, conditional expressions, `and` and `or` in rewritten code.

A symbolic condition is captured if it can be. An arm that only raises becomes a run-time check. If the arms cannot be
joined, the branch follows the example under a guard.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pliant.autograd.regions import Branches
from pliant.capture import region_values
from pliant.capture.region_state import RegionState
from pliant.capture.region_values import NOTHING, Join, Joined
from pliant.capture.rewriting import lists
from pliant.capture.rewriting.failures import ArmRaises, can_be_checked, capturing, follow_example
from pliant.capture.rewriting.iterables import Steps
from pliant.capture.rewriting.lists import Run, has_run, pack
from pliant.capture.snapshot import ListHolder, Slot
from pliant.capture.structures import MISSING
from pliant.graph.region_tracer import CaptureError
from pliant.sizes import SymBool, sym_not

Arm = Callable[[], Any]


def truth(value: Any) -> Any:
    """`bool(value)`, as a plain or a symbolic bool."""
    if has_run(value):
        return any(not isinstance(item, Run) for item in value) or lists.length(value) > 0
    if isinstance(value, Steps) and not isinstance(value, Iterator):
        return value.count > 0
    return region_values.truth(value)


def branch(condition: Any, if_true: Arm, if_false: Arm, dead: Callable[[], Any]) -> None:
    """An `if` statement. `dead` is a closure over the variables that it assigns and nothing reads afterwards."""
    choose(condition, if_true, if_false, dead.__closure__ or ())


def both(first: Any, second: Arm) -> Any:
    """`first and second()`."""
    return choose(truth(first), second, lambda: False if isinstance(first, SymBool) else first)


def either(first: Any, second: Arm) -> Any:
    """`first or second()`."""
    return choose(truth(first), lambda: True if isinstance(first, SymBool) else first, second)


def choose(condition: Any, if_true: Arm, if_false: Arm, dead: Sequence[types.CellType] = ()) -> Any:
    """`if_true() if condition else if_false()`."""
    if isinstance(condition, SymBool):
        try:
            with capturing():
                return _capture(condition, if_true, if_false, dead)
        except (ArmRaises, Exception) as error:
            failure = error
        if isinstance(failure, ArmRaises):
            failure.check(sym_not(condition) if failure.is_first else condition)
            condition = not failure.is_first
        else:
            condition = follow_example(condition, failure, "branch")
    return if_true() if condition else if_false()


def is_among(slot: Slot, cells: Sequence[types.CellType]) -> bool:
    """Whether `slot` is one of these variables."""
    return any(slot.holder.target is cell for cell in cells)


def forget(cells: Sequence[types.CellType]) -> None:
    """Mark variables as never read again."""
    for cell in cells:
        cell.cell_contents = NOTHING


class _Outcome(NamedTuple):
    value: Any
    changes: dict[Slot, Any]
    appended: dict[ListHolder, list[Any]]


def _capture(condition: SymBool, if_true: Arm, if_false: Arm, dead: Sequence[types.CellType]) -> Any:
    snapshot = RegionState(if_true, if_false)
    snapshot.refuse_iterators()

    def run(arm: Arm) -> _Outcome:
        try:
            with snapshot.trial():
                return _Outcome(arm(), snapshot.changes(), snapshot.appended())
        except Exception as error:
            if can_be_checked(error):
                raise ArmRaises(error, arm is if_true) from None
            raise

    branches = Branches(condition, lambda: run(if_true), lambda: run(if_false))
    first, second = branches.outcomes
    changed = [slot for slot in {**first.changes, **second.changes} if not is_among(slot, dead)]
    grown = list({**first.appended, **second.appended})
    join = _ListJoin(branches, [holder.target for holder in (*grown, *(slot.holder for slot in changed))])
    value = join.values(first.value, second.value, "the value")
    slots = {}
    for slot in changed:
        pair = [outcome.changes.get(slot, slot.before) for outcome in (first, second)]
        pair = [NOTHING, NOTHING] if all(x is NOTHING or x is MISSING for x in pair) else pair
        slots[slot] = join.values(pair[0], pair[1], slot.name)
    tails = {h: join.items(first.appended.get(h, []), second.appended.get(h, []), f"`{h.name}`") for h in grown}
    results = join.finish()
    for slot, joined in slots.items():
        slot.put(joined(results))
    for holder, joined in tails.items():
        holder.target.extend(joined(results))
    forget(dead)
    return value(results)


class _ListJoin(Join):
    """A join that also takes lists of different or unknown lengths."""

    def __init__(self, branches: Branches, changed_containers: list[Any]) -> None:
        super().__init__(branches)
        self._changed = {id(container) for container in changed_containers}

    def values(self, left: Any, right: Any, name: str) -> Joined:
        if left is right:
            return lambda results: left
        for value, other in ((left, right), (right, left)):
            # Such a container no longer holds what it did at the end of its arm.
            if id(value) in self._changed and other is NOTHING:
                return lambda results, value=value: value  # type: ignore[misc]
            if id(value) in self._changed:
                raise CaptureError(f"{name} is a container that the branch changes, but in only one arm; copy it")
        if type(left) is list and type(right) is list:
            return self.items(left, right, name)
        if isinstance(left, Run) or isinstance(right, Run):
            runs = self._runs(*([] if x is NOTHING else [x] for x in (left, right)), name=name)
            return lambda results: runs(results)[0]
        return super().values(left, right, name)

    def items(self, left: list[Any], right: list[Any], name: str) -> Joined:
        """Join two lists. From where they differ in length, the result is a run."""
        if len(left) == len(right) and not has_run(left) and not has_run(right):
            return super().values(left, right, name)
        shared = next(
            (k for k, pair in enumerate(zip(left, right)) if pair[0] is not pair[1]), min(len(left), len(right))
        )
        if shared == len(left) == len(right):
            return lambda results: list(left)
        runs = self._runs(left[shared:], right[shared:], name=name)
        return lambda results: left[:shared] + runs(results)

    def _runs(self, *tails: list[Any], name: str) -> Joined:
        regions = self.branches.regions
        runs: dict[int, Run] = {}
        for arm in (0, 1):
            with regions[arm].recording():
                if tails[arm]:
                    runs[arm] = pack(tails[arm], name, regions[arm].is_outer)
        like = next(iter(runs.values()))
        for arm in (0, 1):
            with regions[arm].recording():
                runs[arm] = runs.get(arm) or like.emptied()
        forms = [(run.kind, run.axis, run.tensors[0].dtype, run.tensors[0].ndim) for run in runs.values()]
        if forms[0] != forms[1]:
            raise CaptureError(f"{name} gets items of different types or shapes in the two arms of a branch")
        positions = [self.tensors(*pair) for pair in zip(runs[0].tensors, runs[1].tensors)]
        return lambda results: [like.holding([results[position] for position in positions])]
