"""Pair up what the two arms of a branch left, and make the branch yield whatever differs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pliant.autograd.grad_mode import enable_grad
from pliant.autograd.regions import Branches
from pliant.capture.control.exporting import Export, Later, now, refuse_attributes
from pliant.capture.control.leaves import from_tensor, is_inside, kind_of, leaf_form, placeholder, to_tensor
from pliant.capture.control.runs import Run, has_run, pack
from pliant.capture.log.effects import Conditional
from pliant.capture.log.forms import Form
from pliant.capture.log.heap import Heap
from pliant.capture.log.records import Change, Layer, Loss, Record, Trial
from pliant.capture.log.values import NOTHING, Choice, Deferred, Pending, Site, Unloaded, as_resolved
from pliant.capture.structures import MISSING, is_same
from pliant.core.tensor import Tensor
from pliant.graph.errors import CaptureError
from pliant.sizes import SymBool, sym_ite, sym_not
from pliant.sizes.symbolic import unwrap, wrap

_LONGEST_EXPRESSION = 80


def form_of(value: object) -> Hashable:
    """`leaf_form`, also of what a value from outside or a choice would be if it were used. `None` has a form too."""
    value = as_resolved(value)
    if type(value) is Choice:
        return form if (form := form_of(value.if_true)) == form_of(value.if_false) else None
    value = value.example if type(value) is Pending else value
    return "None" if value is None else leaf_form(value)


def aligned(value: object, like: Choice) -> Choice | None:
    """`value` as a choice between the same two forms as `like`, if it has one of them or is such a choice."""
    forms = form_of(like.if_true), form_of(like.if_false)
    if None in forms or forms[0] == forms[1]:
        return None
    if (form := form_of(value)) in forms:
        return Choice(True, value, NOTHING) if form == forms[0] else Choice(False, NOTHING, value)
    if type(value) is Choice:
        own = form_of(value.if_true), form_of(value.if_false)
        flipped = Choice(sym_not(value.condition), value.if_false, value.if_true)
        return value if own == forms else flipped if own == forms[::-1] else None
    return None


class Join:
    """The results of one branch, planned by `values` and `state`, and recorded by `finish`."""

    def __init__(self, heap: Heap, branches: Branches, trials: Sequence[Trial], site: Site) -> None:
        self.heap, self.branches, self.trials, self.site = heap, branches, trials, site
        self.condition: Any = branches.condition
        self.outputs: tuple[list[Tensor], list[Tensor]] = [], []
        # Whether an int differs between the arms.
        self.has_sizes = False
        self._results: list[Tensor] = []
        self._updates: list[Callable[[], None]] = []
        self._pairs: dict[tuple[int, int], tuple[object, object, Later]] = {}
        self._merged: set[int] = set()
        self._is_effect = True
        self._exports = [
            Export(heap, trial, region, site, functools.partial(self._alone, arm))
            for arm, (trial, region) in enumerate(zip(trials, branches.regions))
        ]
        # First, so that an object which an effect has is not merged with another.
        self._effects = [export.plan(tuple(trial.effects)) for export, trial in zip(self._exports, trials)]
        self._is_effect = False

    def finish(self) -> None:
        """Record the branch, and give the objects that its arms changed their joined state."""
        self._results = self.branches.finish(*self.outputs)
        for trial in self.trials:
            self.heap.keep(trial)
        for update in (*self._exports[0].refills, *self._exports[1].refills, *self._updates):
            update()
        if any(effects := [later() for later in self._effects]):
            self.heap.trials[-1].effects.append(Conditional(self.condition, *effects))

    # Tensors and numbers

    def _output(self, if_true: Tensor, if_false: Tensor) -> Later:
        position = len(self.outputs[0])
        self.outputs[0].append(if_true)
        self.outputs[1].append(if_false)
        return lambda: self._results[position]

    @enable_grad()
    def _alone(self, arm: int, value: Any) -> Later:
        own, other = self.branches.regions[arm], self.branches.regions[1 - arm]
        with own.recording():
            tensor = to_tensor(value, value)
        with other.recording():
            tensors = tensor, placeholder(tensor, own, self._is_effect)
        result = self._output(*(tensors[::-1] if arm else tensors))
        return lambda: from_tensor(result(), value)

    @enable_grad()
    def _leaves(self, left: Any, right: Any) -> Later:
        condition, regions = self.condition, self.branches.regions
        self.has_sizes |= kind_of(left) is int
        if (
            kind_of(left) in (bool, int)
            and not any(map(is_inside, (left, right), regions))
            and _are_short(condition, left, right)
        ):
            # A choice between sizes stays a size, of which more can be proved than of a result.
            if kind_of(left) is int:
                return lambda: sym_ite(condition, wrap(unwrap(left)), wrap(unwrap(right)))
            return lambda: _either(condition, left, right)
        tensors = []
        for region, value in zip(regions, (left, right)):
            refuse_attributes(value)
            with region.recording():
                tensors.append(to_tensor(value, value))
        result = self._output(*tensors)
        return lambda: from_tensor(result(), left)

    # Any values

    def values(self, left: object, right: object) -> Later:
        """Join what the first arm has with what the second has."""
        if left is right:
            return now(left)
        key = id(left), id(right)
        if key not in self._pairs:
            self._pairs[key] = left, right, now(left)
            self._pairs[key] = left, right, functools.cache(self._values(as_resolved(left), as_resolved(right)))
        return self._pairs[key][2]

    def _values(self, left: Any, right: Any) -> Later:
        if is_same(left, right):
            return now(left)
        if left is NOTHING or right is NOTHING:
            return self._export(1, right) if left is NOTHING else self._export(0, left)
        if (form := leaf_form(left)) is not None and form == leaf_form(right):
            return self._leaves(left, right)
        if type(left) is Choice and (other := aligned(right, left)) is not None:
            return self._objects(left, other) or self._choice(left, right)
        if type(right) is Choice and (other := aligned(left, right)) is not None:
            return self._objects(other, right) or self._choice(left, right)
        is_whole = type(left) in (Choice, Deferred) or isinstance(left, set | frozenset)
        return (None if is_whole else self._objects(left, right)) or self._choice(left, right)

    def _export(self, arm: int, value: object) -> Later:
        later = self._exports[arm].plan(value)
        if not self._merged.isdisjoint(self._exports[arm].planned):
            raise CaptureError("an object that an arm makes is used under two names that the other arm sets apart")
        return later

    def _choice(self, left: object, right: object) -> Later:
        if_true, if_false = self._export(0, left), self._export(1, right)
        return lambda: Choice(self.condition, if_true(), if_false())

    def _objects(self, left: Any, right: Any) -> Later | None:
        """Join two objects part by part, if they are alike and the result may stand for both."""
        first, second = self.heap.parts(left), self.heap.parts(right)
        if first is None or second is None or first[0].kind is not second[0].kind:
            return None
        form = first[0]
        if not form.is_mutable:
            is_callable = callable(left) and not is_same(first[1][0], second[1][0])
            laters = None if is_callable or not form.is_like(second[0]) else list(map(self.values, first[1], second[1]))
            return (lambda: form.build([later() for later in laters])) if laters else None
        are_made = [id(value) in trial.made for value, trial in zip((left, right), self.trials)]
        is_shared = any(id(value) in export.planned for value, export in zip((left, right), self._exports))
        is_changed = any(id(value) in trial.after for value in (left, right) for trial in self.trials)
        if is_shared or is_changed or (not all(are_made) and form.kind not in (list, dict)):
            return None
        if not self._merged.isdisjoint((id(left), id(right))):
            raise CaptureError("an object that an arm makes is used under two names that the other arm sets apart")
        target = left if are_made[0] else form.shell()
        self._pairs[id(left), id(right)] = left, right, now(target)
        if (update := self._contents(target, Change(left, *first), Change(right, *second))) is None:
            return None
        self._merged.update(id(value) for value, is_made in zip((left, right), are_made) if is_made)
        self._updates.append(update)
        if not all(are_made):
            loss = Loss(target, "a container is changed that may be another one, depending on a branch", self.site)
            self._updates.append(lambda: self.heap.sealed.update(dict.fromkeys(map(id, (target, left, right)), loss)))
        return now(target)

    def _contents(self, target: object, left: Change, right: Change) -> Callable[[], None] | None:
        """What gives `target` the join of two states, or `None` if they are too unlike."""
        if left.form.is_like(right.form) and not has_run(left.parts) and not has_run(right.parts):
            if isinstance(target, set) and not all(map(is_same, left.parts, right.parts)):
                return None
            laters = list(map(self.values, left.parts, right.parts))
            return lambda: left.form.fill(target, [later() for later in laters])
        if left.form.kind is not list:
            return None
        pairs = enumerate(zip(left.parts, right.parts))
        shared = next((k for k, (a, b) in pairs if a is not b), min(len(left.parts), len(right.parts)))
        try:
            tail = self._runs(left.parts[shared:], right.parts[shared:])
        except CaptureError:
            return None
        return lambda: Form(list, shared + len(tail())).fill(target, [*left.parts[:shared], *tail()])

    def _runs(self, *tails: list[object]) -> Later:
        runs: dict[int, Run] = {}
        for arm, region in enumerate(self.branches.regions):
            with region.recording():
                if tails[arm]:
                    runs[arm] = pack(tails[arm], "a list", region.is_outer)
        if (like := next(iter(runs.values()), None)) is None:
            return now([])
        for arm, region in enumerate(self.branches.regions):
            with region.recording():
                runs[arm] = runs.get(arm) or like.emptied()
        if len({(run.kind, run.axis, leaf_form(run.tensors[0])) for run in runs.values()}) > 1:
            raise CaptureError("a list gets items of different types or shapes in the two arms of a branch")
        results = list(map(self._output, runs[0].tensors, runs[1].tensors))
        return functools.cache(lambda: [like.holding([result() for result in results])])

    # What the arms changed

    def state(self, advanced: dict[int, object] | None = None) -> None:
        """Plan the state of each object that an arm changed.

        With `advanced`, iterators are left as the first arm left them, and are collected there.
        """
        heap, (first, second) = self.heap, self.trials
        for identity, before in (first.before | second.before).items():
            target, left, right = before.target, first.after.get(identity, before), second.after.get(identity, before)
            if identity in heap.overlays:
                update = self._overlay(heap.overlays[identity], left, right)
            elif identity not in heap.iterators:
                update = self._contents(target, left, right)
            elif advanced is not None:
                advanced[id(heap.iterators[identity])] = heap.iterators[identity]
                update = self._first_arms(left)
            else:
                update = None
            if update is not None:
                self._updates += [functools.partial(heap.touch, target), update]
            else:
                lost = heap.overlays[identity].origin.example if identity in heap.overlays else target
                lost = heap.iterators.get(identity, lost)
                first.lost[id(lost)] = Loss(lost, changes_too_much(lost), self.site)

    def _first_arms(self, change: Change) -> Callable[[], None]:
        laters = [self._export(0, part) for part in change.parts]
        return lambda: change.form.fill(change.target, [later() for later in laters])

    def _overlay(self, record: Record, *changes: Change) -> Callable[[], None] | None:
        left, right = (change.as_overlay() for change in changes)
        if any(not is_same(left.get(layer), right.get(layer)) for layer in Layer):
            return None

        def value(overlay: dict[Any, object], place: Any) -> object:
            if place in overlay or overlay.get(Layer.CLEARED):
                return overlay.get(place, MISSING)
            return record.loaded.get(place, Unloaded(functools.partial(self.heap.first_value, record, place)))

        laters = {place: self.values(value(left, place), value(right, place)) for place in left | right}
        for place in record.loaded.keys() & laters.keys():
            if type(before := record.loaded[place]) is Pending:
                self.heap.paths.note_replaced(before)
        return lambda: record.overlay.update({place: later() for place, later in laters.items()})


def changes_too_much(target: object) -> str:
    """The reason why a region leaves an object in a state that is not known."""
    if not isinstance(target, list | dict | set | collections.deque):
        return "an iterator is advanced inside, and used again; loop over a slice instead"
    return (
        f"a {type(target).__name__} changes inside, and is read again; only tensors and numbers of one kind can be "
        "appended to a list that the function made, and a dict must keep its keys"
    )


def _are_short(*numbers: Any) -> bool:
    """Whether a choice among these makes an expression that is worth its size, which grows with each branch."""
    sizes = (number.margin if type(number) is SymBool else unwrap(number) for number in numbers)
    return sum(len(str(size)) for size in sizes) <= _LONGEST_EXPRESSION


def _either(condition: Any, if_true: Any, if_false: Any) -> Any:
    if if_true is True or if_false is True:
        return (condition | if_false) if if_true is True else (sym_not(condition) | if_true)
    return (condition & if_true) | (sym_not(condition) & if_false)
