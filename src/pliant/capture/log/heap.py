"""The objects that a trace has met, and what it has done to them.

An object is *local* if the call made it, and then whatever the code does to it just happens. Any other is *outside*,
and is never touched: a load from it is recorded, and a store goes to an overlay and to the list of effects.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from pliant.capture.boundary.source import Miss, as_tuple
from pliant.capture.log.effects import Effect, Store
from pliant.capture.log.forms import Form, dict_field, take_apart
from pliant.capture.log.paths import Paths
from pliant.capture.log.places import Field, Item, Member, Place, namespace_of
from pliant.capture.log.records import Change, Layer, Loss, Record, Trial, Watch
from pliant.capture.log.resolving import PINNED, resolved
from pliant.capture.log.values import (
    SYMBOLS,
    Outcome,
    Pending,
    Retrace,
    Unloaded,
    Unsupported,
    Variation,
    as_resolved,
    is_atom,
)
from pliant.capture.origins import Origin, is_built_in, origin_of
from pliant.capture.structures import MISSING, is_same
from pliant.core.state import state
from pliant.core.tensor import Tensor

# No code that the trace calls can hand back one of these from outside, so one that has no record is local.
_CONTAINERS = frozenset(
    {tuple, list, dict, set, frozenset, slice, bytearray, np.ndarray, types.CellType, types.MethodType}
    | {collections.OrderedDict, collections.defaultdict, collections.deque}
)


class Heap:
    """The access log of one trace."""

    def __init__(self, paths: Paths) -> None:
        self.paths = paths
        self.source = paths.source
        self.records: dict[int, Record] = {}
        self.trials = [Trial()]
        self.watches: list[Watch] = []
        # The objects that code outside the interpreter has made, and whose methods are called as they are.
        self.natives: dict[int, object] = {id(state): state}
        self.lost: dict[int, Loss] = {}
        # The local objects that must not change any more.
        self.sealed: dict[int, Loss] = {}
        # The outside objects that a deferred call may change. Under `None`, it may change all.
        self.unsettled: dict[int | None, Loss] = {}
        # The tuples and methods that stand for ones from outside.
        self.copies: dict[int, tuple[object, Pending]] = {}
        # What was converted for an op, by the identity of what it became.
        self.originals: dict[int, tuple[object, object]] = {}
        self.overlays: dict[int, Record] = {}
        # The iterator behind each object that holds part of its state. Two states of one cannot be joined.
        self.iterators: dict[int, object] = {}
        self.has_class_writes = False
        # What must still hold when the trace ends, for the effects that were deferred.
        self.promises: list[tuple[Callable[[], bool], Loss]] = []
        # The arrays from outside that Python reads before the native code, and those that it writes after.
        self.arrays_read: list[Pending] = []
        self.arrays_written: list[Pending] = []
        # The stand-in for each tensor from outside, and how each stand-in was reached.
        self.tensors: dict[int, tuple[Tensor, Pending]] = {}
        self.tensor_origins: dict[int, Pending] = {}
        # The names that were looked for in vain in a module or a class.
        self.absent: dict[Record, list[str]] = {}
        self._has_ordered_writes = False
        self._local: dict[int, object] = {}
        self._dicts: dict[Pending, object] = {}
        self._literals: dict[Hashable, str] = {}

    # Which objects are which

    def made(self, value: Any) -> Any:
        """Note that the call has just made `value`."""
        if type(value) not in _CONTAINERS:
            self._local[id(value)] = value
        if len(self.trials) > 1 or self.watches:
            parts = {id(value): value}
            if not isinstance(value, type) and (place := dict_field(type(value))) is not None:
                attributes = place.read(value)
                parts[id(attributes)] = attributes
            for made in [scope.made for scope in self.watches] + [trial.made for trial in self.trials[1:][-1:]]:
                made.update(parts)
        return value

    def is_local(self, value: object) -> bool:
        """Whether the call made `value`, which is neither a constant nor a tensor."""
        identity, kind = id(value), type(value)
        if identity in self.records:
            return False
        if kind in _CONTAINERS or identity in self._local or identity in self.natives:
            return True
        is_own = kind.__module__.startswith("pliant.capture.")
        return is_own or issubclass(kind, (tuple, BaseException)) or self.is_native(value)

    def is_native(self, value: object) -> bool:
        """Whether `value` is local, and was made by an op or a pure function."""
        if id(value) in self.natives:
            return True
        kind = type(value)
        is_unknown = id(value) not in self.records and id(value) not in self._local and kind not in _CONTAINERS
        return is_unknown and not issubclass(kind, (type, Tensor, tuple)) and origin_of(kind) is Origin.NATIVE

    def parts(self, value: object) -> tuple[Form, list[object]] | None:
        """The form and the parts of a local object that has any."""
        kind = type(value)
        if kind in (Pending, Outcome, Unloaded) or is_traced(value) or is_atom(value) or id(value) in self.iterators:
            return None
        is_open = self.is_local(value) and id(value) not in self.natives and not isinstance(value, type)
        return take_apart(value) if is_open else None

    def record(self, value: object) -> Record | None:
        """The record of an object, or `None` if it is local. One that no path has led to is the same on each call."""
        if (record := self.records.get(id(value))) is None and not self.is_local(value):
            record = self.outside(value, getattr(value, "__name__", "") if isinstance(value, PINNED) else "an object")
        return record

    def outside(self, value: object, label: str) -> Record:
        """The record of an object that is the same on every call."""
        record = self.records.get(id(value))
        if record is None or not self.source.is_constant(record.origin.name):
            return self.enter(self.paths.fixed(value, label))
        return record

    def enter(self, pending: Pending) -> Record:
        """The record of the object that a path leads to. If another path led there too, each call checks that."""
        record = self.records.get(id(pending.example))
        if record is None:
            record = self.records[id(pending.example)] = Record(pending)
            self.overlays[id(record.overlay)] = record
            self.paths.guard_type(pending)
        elif record.origin.name != pending.name:
            change = f"is no longer the same object as {record.origin.label.rstrip('.')}"
            self.paths.guard(pending, f"{pending.name} is {record.origin.name}", change)
        return record

    def stand_in(self, tensor: Tensor) -> Tensor:
        """An op may give back the original of a tensor from outside."""
        capture = self.paths.tracer.captures.get(id(tensor))
        return tensor if capture is None else capture.stand_in

    def origin(self, value: object) -> Pending | None:
        """How an object or a tensor that the trace has was reached, if it is from outside."""
        if (record := self.records.get(id(value))) is not None:
            return record.origin
        if isinstance(value, Tensor) and id(value) not in self.tensor_origins and value in self.paths.tracer.tensors:
            known = self.paths.tracer.tensors[value]
            self.tensor_origins[id(value)] = Pending(
                known.original, known.name, (None, known.label), known.label, value=value
            )
        return self.tensor_origins.get(id(value))

    def resolve(self, pending: Pending) -> object:
        """What the trace has in place of a value from outside. Each call checks that it is right to."""
        if pending.value is MISSING:
            pending.value = resolved(self, pending)
        return pending.value

    def attributes(self, owner: object) -> dict[str, object] | None:
        """The `__dict__` of an object, if it has one."""
        origin = self.origin(owner) if isinstance(owner, Tensor) or self.record(owner) else None
        place = dict_field(type(owner))
        if origin is None:
            return vars(state) if owner is state else place and place.read(owner)  # type: ignore[return-value]
        if isinstance(owner, types.ModuleType):
            return self.outside(vars(owner), f"{owner.__name__}.").origin.example  # type: ignore[return-value]
        example: object
        origin = origin.foreign or origin
        if origin not in self._dicts:
            # `threading.local` gives each thread its dict in `__getattribute__`, and has no descriptor.
            is_plain = is_built_in(next(base for base in type(owner).__mro__ if "__getattribute__" in vars(base)))
            if is_plain and (place is not None or isinstance(owner, threading.local)):
                example, expression = origin.example.__dict__, f"{origin.name}.__dict__"
            elif place is not None:
                example, expression = place.read(origin.example), place.fetch(self.source, owner, origin.name)
            else:
                return None
            start = len(self.source.lines)
            found = self.paths.child(origin, "__dict__", example, expression, f"{origin.label}.")
            if is_plain and place is not None and not isinstance(owner, Tensor | threading.local):
                self.paths.lookups.attribute(start, origin, "__dict__", found)
            if type(example) is dict and id(example) not in self.records:
                record = self.records[id(example)] = Record(found)
                self.overlays[id(record.overlay)] = record
            else:
                self.enter(found)
            self._dicts[origin] = example
        return self._dicts[origin]  # type: ignore[return-value]

    # Loads and stores

    def item(self, key: Any) -> Item:
        """The place under a key whose value is known."""
        if type(key) is str or is_atom(key):
            # Equal keys, such as 1 and 1.0, must give equal places.
            real_key = self.paths.original(key)
            return Item(key, real_key, self._literals.setdefault(key, self.source.literal(real_key)))
        if (real_key := self.paths.original(key)) is not key:
            return Item(key, real_key, self.source.constant(real_key))
        if (origin := self.origin(key)) is not None:
            if id(key) in self.records:
                self.records[id(key)].is_key = True
            origin = origin.foreign or origin
            return Item(key, origin.example, origin.name)
        if isinstance(key, tuple | frozenset):
            parts = [self.item(part) for part in key]
            if all(part.expression for part in parts):
                base = tuple if isinstance(key, tuple) else frozenset
                expression = f"{base.__name__}({as_tuple(part.expression for part in parts)})"
                return Item(key, base(part.real_key for part in parts), expression)
        is_fixed = isinstance(key, PINNED) and not self.is_local(key)
        return Item(key, key, self.source.constant(key) if is_fixed else None)

    def load(self, owner: object, place: Place) -> object:
        """The value in a place, or `MISSING`."""
        if (record := self.record(owner)) is None:
            return (place._replace(real_key=place.key) if type(place) is Item else place).read(owner)  # type: ignore[arg-type]
        if record.overlay:
            place = self._same_place(record, place)
        if place in record.overlay:
            value = record.overlay[place]
        else:
            value = MISSING if record.overlay.get(Layer.CLEARED) else self.first_value(record, place)
        if self.lost or self.unsettled:
            self.check_settled(record, place, value)
        return value

    def first_value(self, record: Record, place: Place) -> object:
        """What a place of an outside object holds before the call."""
        if place not in record.loaded:
            record.loaded[place] = self._fetch(record, place)
        return record.loaded[place]

    def _fetch(self, record: Record, place: Any) -> object:
        origin, owner = record.origin, record.origin.example
        if type(place) is Item and place.expression is None:
            return MISSING
        example, label, start = place.read(owner), place.label(origin.label), len(self.source.lines)
        if example is MISSING:
            is_name = type(place) is Member or (
                type(owner) is dict and type(place.key) is str and not place.is_run_time
            )
            if is_name and self.source.is_constant(origin.name):
                self.absent.setdefault(record, []).append(place[0])
            else:
                miss = Miss(f"{label} has been set", state.location)
                self.source.guard(place.absence(self.source, owner, origin.name), miss)
                self._note_lookup(start, origin, place, None)
            return MISSING
        is_run_time = type(place) is Item and place.is_run_time
        step = None if is_run_time else place if type(place) is not Item else self._step(place.key)
        pending = self.paths.child(origin, step, example, place.fetch(self.source, owner, origin.name), label)
        self._note_lookup(start, origin, place, pending)
        if is_run_time:
            pending.variation, record.is_read_whole = Variation.ALL, True
        elif step == "param_groups" and pending.variation is Variation.NONE:
            # Schedulers change these between steps, which should cost no compile.
            pending.variation = Variation.FLOATS
        return pending

    def _note_lookup(self, start: int, origin: Pending, place: Place, found: Pending | None) -> None:
        lookups, owner = self.paths.lookups, origin.example
        if found is not None and found.foreign is not None:
            return
        if isinstance(place, Member) and isinstance(owner, type):
            entries = namespace_of(owner)
            lookups.entry(start, self.source.constant(entries), entries, self.item(place.name), found)
        elif isinstance(place, Item) and not place.is_run_time:
            lookups.entry(start, origin.name, owner, place, found)
        elif isinstance(place, Field) and found is not None and type(owner) in (types.CellType, types.FunctionType):
            lookups.attribute(start, origin, place.descriptor.__name__, found)

    def forget_absence(self, namespace: dict[str, object], name: str) -> None:
        """Do not rely on a name being absent from a module."""
        record = self.records[id(namespace)]
        self.absent[record] = [each for each in self.absent.get(record, ()) if each != name]

    def is_always_present(self, owner: object, place: Place) -> bool:
        """Whether a place of an outside object has a value before the call, and throughout."""
        record = self.records[id(owner)]
        return record.loaded.get(place, MISSING) is not MISSING and record.written.isdisjoint(Layer)

    def is_assigned(self, origin: Pending) -> bool:
        """Whether the trace has assigned any attribute of an object."""
        origin = origin.foreign or origin
        return origin in self._dicts and bool(self.records[id(self._dicts[origin])].overlay)

    def _step(self, key: object) -> Hashable:
        """A key as part of a path, which must mean the same in the next trace."""
        if isinstance(key, tuple):
            return tuple(map(self._step, key))
        origin = None if is_atom(key) else self.origin(key)
        return key if origin is None else origin.path

    def _same_place(self, record: Record, place: Place) -> Place:
        """The written place that `place` is. Where keys are run-time values, each call checks which are equal."""
        if (
            type(place) is not Item
            or place in record.overlay
            or not (place.is_run_time or Layer.MOVED in record.written)
        ):
            return place
        for other in record.overlay:
            if (
                type(other) is Item
                and (place.is_run_time or other.is_run_time)
                and place.expression
                and other.expression
            ):
                is_equal = bool(place.real_key == other.real_key)
                condition = f"({place.expression} == {other.expression}) is {is_equal}"
                self.paths.guard(record.origin, condition, "is indexed with other keys")
                if is_equal:
                    return other
        return place

    def store(self, owner: object, place: Place, value: object) -> None:
        """Put `value` in a place, or with `MISSING` empty it."""
        if (record := self.record(owner)) is None:
            self.touch(owner)
            place.write(owner, value)  # type: ignore[arg-type]
            return
        if (
            type(place) is Field
            and type(place.descriptor) is types.GetSetDescriptorType
            and type(owner) is not types.CellType
        ):
            raise Unsupported(f"it assigns {place.label(record.origin.label)}, which is kept by C code")
        before = record.overlay.get(place, record.loaded.get(place, MISSING))
        is_restorable = before is not MISSING and value is not MISSING and Layer.MOVED not in record.written
        earlier = [watch.has_changes for watch in self.watches]
        self.log(Store(owner, place, getattr(place, "key", None), value))
        self.overlay(record, place, value)
        for watch, had_changes in zip(self.watches, earlier) if is_restorable else ():
            watch.has_changes = had_changes
            watch.replaced.setdefault((record, place), before)

    def overlay(self, record: Record, place: Place | Layer, value: object) -> None:
        """Let later loads see a change to an outside object."""
        self.touch(record.overlay)
        if not isinstance(place, Layer):
            place = self._same_place(record, place)
            before = record.loaded.get(place)
            if type(before) is Pending and not is_same(as_resolved(value), before.value):
                self.paths.note_replaced(before)
            if value is MISSING:
                record.overlay[Layer.MOVED] = record.overlay.get(Layer.MOVED, frozenset()) | {place}
            if value is not MISSING and record.overlay.get(place) is MISSING:
                del record.overlay[place]
        if value is MISSING or isinstance(place, Layer) or getattr(place, "is_run_time", False):
            record.written.add(Layer.MOVED)
        if place in (Layer.CLEARED, Layer.TAIL) or getattr(place, "is_run_time", False):
            self.paths.note_replaced(record.origin)
        self.has_class_writes |= type(place) is Member
        self._has_ordered_writes |= isinstance(record.origin.example, collections.OrderedDict)
        record.overlay[place] = value
        record.written.add(place)

    def log(self, effect: Effect | Store) -> None:
        """Let each call of the program do something, after what has been logged so far."""
        self.trials[-1].effects.append(effect)
        for watch in self.watches:
            watch.has_changes = True

    def rely_on_empty(self, pending: Pending) -> bool:
        """Guard in one step that a table of hooks is still empty, if it is. Each module has several."""
        table = pending.example
        if type(table) is not collections.OrderedDict or table or id(table) in self.records:
            return False
        # On a later call it may be one of the tables that have been changed.
        if self._has_ordered_writes or self.unsettled:
            return False
        self.paths.guard(pending, f"not {pending.name}", "is no longer empty")
        return True

    def read_whole(self, record: Record) -> None:
        """Note that the code depends on which items a container has."""
        record.is_read_whole = True
        self.check_settled(record, None, None)

    # What is no longer known

    def check_settled(self, record: Record, place: Place | None, value: object) -> None:
        """End the trace if a load may give something other than `value`."""
        identity = id(record.origin.example)
        if identity in self.lost:
            self.give_up(self.lost[identity])
        if loss := self.unsettled.get(identity) or self.unsettled.get(None):
            # Calls that are deferred change data, and do not replace functions or hide methods.
            example = value.example if type(value) is Pending else value
            is_code = callable(example) or isinstance(example, PINNED)
            is_namespace = type(place) is Member or record.origin.label[-1:] in ("", ".")
            if not (is_code or (example is MISSING and is_namespace)):
                label = record.origin.label if place is None else place.label(record.origin.label)
                self.give_up(loss._replace(reason=f"{loss.reason}, and then reads {label}"))

    def give_up(self, loss: Loss) -> NoReturn:
        """End the trace."""
        if loss.site is None:
            raise Unsupported(loss.reason, loss.location)
        self.paths.lessons.refused[loss.site] = loss.reason
        raise Retrace

    # Trials

    def touch(self, target: object) -> None:
        """Call this before changing a local object."""
        identity, trial = id(target), self.trials[-1]
        if identity in self.sealed:
            self.give_up(self.sealed[identity])
        for watch in self.watches if target is not vars(state) else ():
            watch.has_changes |= identity not in watch.made
        if (
            len(self.trials) > 1
            and identity not in trial.before
            and identity not in trial.made
            and target is not vars(state)
        ):
            if (apart := take_apart(target)) is None:
                raise Unsupported(f"it changes a {type(target).__name__} in a branch or a loop that is captured")
            trial.before[identity] = Change(target, *apart)

    @contextlib.contextmanager
    def trial(self) -> Iterator[Trial]:
        """Undo what the block does to objects that it has not made, and keep its effects apart."""
        trial, lost = Trial(), dict(self.lost)
        self.trials.append(trial)
        try:
            yield trial
        finally:
            self.trials.pop()
            trial.lost, self.lost = self.lost, lost
            for identity, (target, form, parts) in trial.before.items():
                trial.after[identity] = Change(target, *take_apart(target))  # type: ignore[misc]
                form.fill(target, parts)

    def keep(self, trial: Trial) -> None:
        """Take over the objects that a trial has made and lost."""
        self.trials[-1].made.update(trial.made if len(self.trials) > 1 else ())
        self.lost.update(trial.lost)

    def check_promises(self) -> None:
        """End the trace if it has done something after a deferred call that the call would see."""
        for is_kept, loss in self.promises:
            if not is_kept():
                self.give_up(loss)


def is_traced(value: object) -> bool:
    """Whether `value` is a tensor or a symbolic number."""
    return isinstance(value, (Tensor, *SYMBOLS))
