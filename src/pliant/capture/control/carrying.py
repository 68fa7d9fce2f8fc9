"""Capture a loop whose state is in Python's variables and objects, by finding out what it has to carry.

A step is traced with nothing carried. Whatever it changes is carried in the next trace, and so on until a trace changes
nothing new. A list that grows is one of the loop's stacks, unless a step reads it: then it is carried too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pliant.autograd.grad_mode import enable_grad
from pliant.autograd.regions import record_loop
from pliant.capture.control.branches import inside_region
from pliant.capture.control.exporting import Export, Later, refuse_attributes
from pliant.capture.control.joining import aligned, changes_too_much, form_of
from pliant.capture.control.leaves import from_tensor, is_inside, kind_of, leaf_form, placeholder, summary, to_tensor
from pliant.capture.control.runs import EarlierItems, ListIsRead, Run, has_run, pack
from pliant.capture.log.effects import Conditional, Entry, Repeated, Store
from pliant.capture.log.forms import take_apart
from pliant.capture.log.records import Change, Layer, Loss, Trial
from pliant.capture.log.values import NOTHING, Choice, Condition, Deferred, Outcome, Pending, as_resolved
from pliant.capture.structures import MISSING, is_same
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.graph.errors import CaptureError
from pliant.graph.region_tracer import Region

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

# The positions of the parts that lead from a variable to a tensor or a number in it.
Route = tuple[int, ...]
# Runs a step on a list of variables, and gives whether the loop goes on.
Body = Callable[[Any, list[object]], Condition]


class ChangesType(CaptureError):
    """A step leaves in a variable something that cannot take the place of what it found there."""

    def __init__(self, name: str, before: object, after: object) -> None:
        was = "unset" if before is MISSING else summary(before)
        super().__init__(
            f"{name} is {was} before a step of the loop and {summary(after)} after it; "
            "a loop can carry tensors and numbers, each with one dtype and rank, so start it as it will go on"
        )


class _TraceAgain(BaseException):
    """The last trace of the step showed something new."""


@dataclass(eq=False)
class _Variable:
    """Something that the loop changes: its value before the loop, and which parts of that are carried."""

    name: str
    first: Any
    put: Callable[[object], None]
    moving: set[Route] = field(default_factory=set)

    def moves_under(self, route: Route) -> bool:
        return any(each[: len(route)] == route for each in self.moving)


class LoopCapture:
    """The rest of a loop: steps of `body` while `goes` and each step say so, and at most `limit` of them."""

    def __init__(self, machine: Machine, body: Body, variables: list[object], names: Sequence[str]) -> None:
        self.machine, self.heap, self.body = machine, machine.heap, body
        self.site = machine.frames[-1].site
        self.values, self.names = variables, names
        self.firsts = list(variables)
        self.is_conditional = False
        self.variables: dict[Hashable, _Variable] = {}
        # The places of outside objects among those, which get their last value after the loop.
        self.places: dict[Hashable, tuple[object, Any]] = {}
        # For each list that grows, the list and an empty run of the form of its new items.
        self.stacked: dict[int, tuple[list[object], Run]] = {}
        self.carried: dict[int, tuple[list[object], Run]] = {}
        self.lost: dict[int, Loss] = {}
        self._has_learned = False
        self._stacks: list[Tensor] = []
        self._effects: Callable[[], None] = lambda: None
        self._copied: list[object] = []

    def record(self, goes: Condition, limit: Any) -> Condition:
        """Record the loop and leave its results in place, or raise with nothing changed. Give the last `goes`."""
        self.is_conditional = limit is None or goes is not True
        while True:
            with enable_grad():
                carries = [to_tensor(goes, True)] if self.is_conditional else []
                carries += [x for each in self.variables.values() for x in self._carries(each, each.first, ())]
            carries += [x for _, run in self.carried.values() for x in run.tensors]
            try:
                finals, self._stacks = record_loop(self._step, carries, limit, self.is_conditional)
                break
            except _TraceAgain:
                continue
            finally:
                self.values[:] = self.firsts
        self._copied.clear()
        self._load(finals)
        remaining = iter(self._stacks)
        for target, run in self.stacked.values():
            self.heap.touch(target)
            target.append(run.holding([next(remaining) for _ in run.tensors]))
        self._effects()
        for owner, place in self.places.values():
            self.heap.store(owner, place, self.heap.records[id(owner)].overlay[place])
        self.heap.lost.update(self.lost)
        loss = Loss(None, "a container is changed that may be the one from before a loop", self.site)
        self.heap.sealed.update({id(each): loss._replace(target=each) for each in self._copied})
        return from_tensor(finals[0], True) if self.is_conditional else True

    # Values and their carried parts

    def _carries(self, variable: _Variable, value: Any, route: Route) -> Iterator[Tensor]:
        if route in variable.moving:
            yield to_tensor(value, value)
        elif variable.moves_under(route):
            for position, part in enumerate(take_apart(value)[1]):  # type: ignore[index]
                yield from self._carries(variable, part, (*route, position))

    def _filled(self, variable: _Variable, value: Any, route: Route, tensors: Iterator[Tensor]) -> object:
        if route in variable.moving:
            return from_tensor(next(tensors), value)
        if not variable.moves_under(route):
            return value
        form, parts = take_apart(value)  # type: ignore[misc]
        copy = form.build([self._filled(variable, part, (*route, k), tensors) for k, part in enumerate(parts)])
        if form.is_mutable:
            self._copied.append(value)
            self.heap.made(copy)
        return copy

    def _load(self, carries: Sequence[Tensor]) -> None:
        remaining = iter(carries[self.is_conditional :])
        for variable in self.variables.values():
            variable.put(self._filled(variable, variable.first, (), remaining))
        for target, run in self.carried.values():
            self.heap.touch(target)
            target.append(run.holding([next(remaining) for _ in run.tensors]))

    def _unified(self, variable: _Variable, first: Any, end: Any, route: Route, ends: list[Tensor]) -> object:
        """Take in what a step left where `first` was, add its carried parts to `ends`, and give a better `first`."""
        first, end = as_resolved(first), as_resolved(end)
        if end is NOTHING or is_same(first, end):
            ends += self._carries(variable, first, route)
            return first
        region: Any = state.interpreter
        with region.parent.recording():
            if (start := self._start(first, end, region)) is not first:
                self._has_learned = True
                variable.moving = {each for each in variable.moving if each[: len(route)] != route}
                return start
        end = self.machine.use(end) if type(end) is Pending or (type(end) is Choice and form_of(end)) else end
        if leaf_form(first) is not None and leaf_form(first) == leaf_form(end):
            refuse_attributes(end)
            self._has_learned |= route not in variable.moving
            variable.moving.add(route)
            ends.append(to_tensor(end, first))
            return first
        before, after = self.heap.parts(first), self.heap.parts(aligned(end, first) if type(first) is Choice else end)
        is_whole = type(first) is Deferred or isinstance(first, set | frozenset)
        if (
            before is None
            or after is None
            or is_whole
            or not before[0].is_like(after[0])
            or has_run(before[1] + after[1])
        ):
            if is_same(first, end):
                return first
            raise ChangesType(variable.name, first, end)
        pairs = enumerate(zip(before[1], after[1]))
        parts = [self._unified(variable, a, b, (*route, position), ends) for position, (a, b) in pairs]
        return first if all(a is b for a, b in zip(parts, before[1])) else self.heap.made(before[0].build(parts))

    def _start(self, first: Any, end: Any, region: Region) -> object:
        """What to start with in place of `first`, so that it has the form of `end`. Mostly it is `first` itself."""
        if first is NOTHING:
            return self._placeholder(end, region)
        if type(first) is Pending or (type(first) is Choice and form_of(first)):
            return self.machine.use(first)
        if type(first) is Choice:
            return first
        if type(end) is Choice and (start := aligned(first, end)) is not None:
            wanted = end.if_false if start.condition else end.if_true
            other = self._placeholder(wanted, region)
            return Choice(True, first, other) if start.condition else Choice(False, other, first)
        if kind_of(first) in (bool, int, float) and form_of(end) not in (None, type(None), form_of(first)):
            # A sum that starts as 0 is still 0 after no steps.
            return Choice(False, self._placeholder(end, region), first)
        return first

    def _placeholder(self, value: Any, region: Region) -> object:
        """Something like `value` to start a variable with, where nothing reads it before a step has set it."""
        value = as_resolved(value)
        if is_inside(value, region):
            return (
                value._rewrap(placeholder(value._unwrap(), region)) if kind_of(value) is Tensor else value.__class__()
            )
        if isinstance(value, Run):
            raise CaptureError("a list of unknown length that a step makes is used after the loop; stack it inside")
        if (apart := self.heap.parts(value)) is None or (apart[0].is_mutable and id(value) not in self._trial.made):
            return value
        return self.heap.made(apart[0].build([self._placeholder(part, region) for part in apart[1]]))

    # One trace of a step

    def _step(self, step: Any, carries: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        markers = {EarlierItems(): identity for identity in self.stacked}
        self.values[:] = self.firsts
        self._copied.clear()
        try:
            with inside_region(self.machine) as self._trial:
                self.heap.lost.update(self.lost)
                self._load(carries)
                for marker, identity in markers.items():
                    self.heap.touch(self.stacked[identity][0])
                    self.stacked[identity][0].append(marker)
                goes = self.body(step, self.values)
        except ListIsRead as read:
            if read.marker not in markers:
                raise
            self.carried[markers[read.marker]] = self.stacked.pop(markers[read.marker])
            raise _TraceAgain from None
        with enable_grad():
            return self._results(self._trial, goes)

    def _results(self, trial: Trial, goes: Condition) -> tuple[list[Tensor], list[Tensor]]:
        """The next carries and what the step emits, from the state in which it left everything."""
        self._has_learned = goes is not True and not self.is_conditional
        self.is_conditional |= self._has_learned
        ends = [to_tensor(goes, True)] if self.is_conditional else []
        found: dict[Hashable, object] = {}
        for index, (first, end) in enumerate(zip(self.firsts, self.values)):
            self._note(found, index, self.names[index], first, end, functools.partial(self.values.__setitem__, index))
        runs: dict[int, Run] = {}
        for identity, before in trial.before.items():
            if not self._compare(found, runs, before, trial.after[identity]):
                record = self.heap.overlays.get(identity)
                lost = self.heap.iterators.get(identity, record.origin.example if record else before.target)
                trial.lost[id(lost)] = Loss(lost, changes_too_much(lost), self.site)
        news = trial.lost.keys() - self.lost.keys() - self.heap.lost.keys() - trial.made.keys()
        self.lost.update({identity: trial.lost[identity] for identity in news})
        for key, variable in self.variables.items():
            variable.first = self._unified(variable, variable.first, found.get(key, NOTHING), (), ends)
        if any(id(each) in trial.after for each in self._copied):
            raise CaptureError("a container is both changed in place and replaced; do only one of the two")
        if self._has_learned or news:
            raise _TraceAgain
        ends += [x for identity in self.carried for x in runs[identity].tensors]
        emitted = [x for identity, (_, empty) in self.stacked.items() for x in runs.get(identity, empty).tensors]
        self._emit_effects(trial, emitted)
        return ends, emitted

    def _note(
        self, found: dict[Hashable, object], key: Hashable, name: str, first: object, end: object, put: Any
    ) -> None:
        found[key] = end
        if key not in self.variables and end is not NOTHING and not is_same(as_resolved(first), as_resolved(end)):
            self.variables[key] = _Variable(name, first, put)
            self._has_learned = True

    def _compare(self, found: dict[Hashable, object], runs: dict[int, Run], before: Change, after: Change) -> bool:
        """Take in how a step changed one object. Return whether a loop can follow that."""
        heap, target, identity = self.heap, before.target, id(before.target)
        if identity in heap.iterators:
            return False
        if (record := heap.overlays.get(identity)) is not None:
            old, new = before.as_overlay(), after.as_overlay()
            if any(not is_same(old.get(layer), new.get(layer)) for layer in Layer):
                return False
            owner = record.origin.example
            for place, end in new.items():
                if not isinstance(place, Layer) and (place not in old or old[place] is not end):
                    first = self.machine.present(old[place] if place in old else heap.first_value(record, place))
                    put = functools.partial(heap.overlay, record, place)
                    self._note(found, (identity, place), place.label(record.origin.label), first, end, put)
                    if (identity, place) in self.variables:
                        self.places[id(owner), place] = owner, place
            return True
        is_longer = type(target) is list and len(after.parts) > len(before.parts)
        if not is_longer and (not before.form.is_like(after.form) or isinstance(target, set)):
            if all(map(is_same, before.parts, after.parts)) and before.form.is_like(after.form):
                return True
            raise ChangesType(f"a {type(target).__name__} that the loop changes", target, after.parts)
        for position, (first, end) in enumerate(zip(before.parts, after.parts)):
            name = f"`{before.form.keys[position]}`" if position < len(before.form.keys) else "a variable"
            self._note(found, (identity, position), name, first, end, functools.partial(self._put, target, position))
        if items := after.parts[len(before.parts) + (identity in self.stacked) :] if is_longer else None:
            region: Any = state.interpreter
            try:
                runs[identity] = pack(items, "a list", region.is_outer)
            except CaptureError:
                return False
            self._learn_list(target, runs[identity], region)
        return True

    def _put(self, target: object, position: int, value: object) -> None:
        form, parts = take_apart(target)  # type: ignore[misc]
        self.heap.touch(target)
        form.fill(target, [*parts[:position], value, *parts[position + 1 :]])

    def _learn_list(self, target: list[object], run: Run, region: Region) -> None:
        forms = self.carried if id(target) in self.carried else self.stacked
        known = forms[id(target)][1] if id(target) in forms else None
        if known is not None and (known.kind, known.axis) == (run.kind, run.axis):
            return
        if known is not None and (known.kind is not run.kind or known.axis is not None):
            raise ChangesType("what is appended to a list", known.tensors[0], run.tensors[0])
        with region.parent.recording():
            forms[id(target)] = target, run.emptied()
        self._has_learned = True

    # Effects

    def _emit_effects(self, trial: Trial, emitted: list[Tensor]) -> None:
        """Let each step emit what its effects need, so that the call can repeat them afterwards."""
        self._effects = lambda: None
        if not (effects := self._without_carried(trial.effects)):
            return
        region: Any = state.interpreter
        step = Outcome("the position in a loop")

        def emit(value: object) -> Later:
            run, start = pack([value], "the arguments of an effect", region.is_outer), len(emitted)
            emitted.extend(run.tensors)
            return lambda: run.holding(self._stacks[start : start + len(run.tensors)])

        def leaf(value: object) -> Later:
            run = emit(value)
            return lambda: Deferred(Run.item, (run(), step))

        export = Export(self.heap, trial, region, self.site, leaf)
        later, counter = export.plan(effects), emit(True)

        def log() -> None:
            for refill in export.refills:
                refill()
            self.heap.keep(Trial(made=trial.made))
            self.heap.trials[-1].effects.append(Repeated(counter().count, step, later()))

        self._effects = log

    def _without_carried(self, effects: Sequence[Entry]) -> tuple[Entry, ...]:
        kept: list[Entry] = []
        for effect in effects:
            if type(effect) is Conditional:
                arms = self._without_carried(effect.if_true), self._without_carried(effect.if_false)
                kept += [Conditional(effect.condition, *arms)] if any(arms) else []
            elif type(effect) is not Store or (id(effect.owner), effect.place) not in self.places:
                kept.append(effect)
        return tuple(kept)
