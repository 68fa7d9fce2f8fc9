"""Follow what a trace reads from modules and optimizers, and what it changes in any Python state.

The trace works on the real objects. A module is remembered when it is first touched, and anything else when code that
names it starts to run. Afterwards the differences are undone, and become the program's state writes.
"""

from __future__ import annotations

import collections
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from pliant.capture.bytecode import reads_of
from pliant.capture.snapshot import (
    ATOMS,
    CACHED_FUNCTION,
    WHOLE,
    Attributes,
    Holder,
    Leads,
    ListHolder,
    RandomState,
    Slot,
    Snapshot,
    Variables,
    cached_results,
    store,
)
from pliant.capture.structures import MISSING
from pliant.capture.user_code import is_users_module
from pliant.capture.values import CallTracer, holds_traced
from pliant.core.location import Location, user_location
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.core.watching import Watched

# A container's identity, and a key in it.
SlotKey = tuple[int, Any]
# The slots that are fetched on each call, as arguments are, instead of being guarded, with their containers.
RunTimeSlots = dict[SlotKey, Any]

# What lets code assign a variable or an attribute that it does not name.
_REFLECTIVE_WRITERS = frozenset({"__dict__", "__setattr__", "delattr", "globals", "setattr", "vars"})
# Stands for `numpy.random`, which is loaded only if the user's code mentions it.
_NUMPY_RANDOM = object()


class Write(NamedTuple):
    """`store(container, key, value)`."""

    container: Any
    key: Any
    value: Any
    name: str


def _attributes(owner: Watched) -> dict[str, Any]:
    return object.__getattribute__(owner, "__dict__")


def tables_of(owner: Watched) -> Iterator[dict[Any, Any]]:
    """The dicts in which an attribute may be kept: the object's own, and private ones such as a module's buffers."""
    attributes = _attributes(owner)
    yield attributes
    yield from (table for name, table in attributes.items() if name.startswith("_") and isinstance(table, dict))


def _can_vary(value: Any) -> bool:
    """Whether `value` is made of numbers and tensors, which a program can take at run time."""
    if type(value) in (tuple, list):
        return any(map(_can_vary, value))
    return type(value) in (int, float) or isinstance(value, Tensor | np.signedinteger | np.floating)


def _is_float(value: Any) -> bool:
    return any(map(_is_float, value)) if type(value) is tuple else issubclass(type(value), float)


class ObjectState(Snapshot):
    """The watcher of one trace."""

    def __init__(self, tracer: CallTracer, run_time_slots: RunTimeSlots) -> None:
        super().__init__(is_complete=False)
        self.reads: dict[tuple[int, str], tuple[Watched, Location]] = {}
        # The slots that hold stand-ins during the trace, each with its container and its own value.
        self.admitted: dict[SlotKey, tuple[Any, Any]] = {}
        # For each dict and list under a module, the module's `__dict__` and the attribute. `None` for that `__dict__`.
        self.module_containers: dict[int, SlotKey | None] = {}
        # What `roll_back` finds. Each call repeats the writes, and none repeats the side effects.
        self.writes: list[Write] = []
        self.side_effects: list[str] = []
        self.generators_used: list[str] = []
        # The numbers and tensors that the trace both read and replaced. A guard on one would fail on every call.
        self.evolving: RunTimeSlots = {}
        self._tracer = tracer
        self._run_time_slots = run_time_slots
        self._created: dict[int, Watched] = {}
        self._touched: dict[int, Watched] = {}
        self._written: dict[tuple[int, str], Watched] = {}
        self._holders: dict[int, Holder] = {}  # by the identity of the target
        self._caches: list[tuple[Any, int]] = []  # each cached function, and how often it had run before
        # The variables and attributes that the code mentions, those that it loads, and those that it assigns.
        self._names: set[str] = {"__wrapped__"}
        self._loaded: set[str] = set()
        self._stored: set[str] = set()
        self._is_reflective = False
        # What lies under names that no code has mentioned yet. Most of it is never searched.
        self._waiting: dict[str, list[tuple[Any, str]]] = collections.defaultdict(list)

    # What modules and optimizers report.

    def created(self, owner: Watched) -> None:
        """Ignore an object that the trace made."""
        self._created[id(owner)] = owner

    def reading(self, owner: Watched, name: str) -> None:
        """Note a read, unless it sees what the trace itself has assigned."""
        key = (id(_attributes(owner)), name)
        if id(owner) not in self._created and key not in self.reads and key not in self._written:
            self._touch(owner)
            if name not in ("__dict__", "__class__"):
                self.reads[key] = (owner, user_location())
                self._mention([name])

    def writing(self, owner: Watched, name: str) -> None:
        """Note an assignment. It is a state write even if the value happens to be the old one."""
        if id(owner) not in self._created:
            self._touch(owner)
            self._written[id(_attributes(owner)), name] = owner

    def _touch(self, owner: Watched) -> None:
        if id(owner) not in self._touched:
            self.reached[id(owner)] = self._touched[id(owner)] = owner
            kind = type(owner)
            with setting(watcher=None):
                self.include(*self._hold_for_module(_attributes(owner), kind, None), (kind, kind.__name__))

    def _hold_for_module(self, value: Any, kind: type[Watched], attribute: SlotKey | None) -> Leads:
        """Hold every dict and list that lies under a module, since the framework's own code may change any."""
        if isinstance(value, tuple):
            for item in value:
                yield from self._hold_for_module(item, kind, attribute)
            return
        name = kind.__name__ if attribute is None else f"{kind.__name__}.{attribute[1]}"
        if not isinstance(value, dict | list):
            if attribute is not None and not isinstance(value, Tensor | Watched):
                yield from self._once_mentioned(attribute[1], value, name)
            return
        if id(value) in self.module_containers:
            return
        self.module_containers[id(value)] = attribute
        if id(value) not in self._holders:
            kind_of_holder = ListHolder if isinstance(value, list) else Holder if attribute else Attributes
            self._register(kind_of_holder(value, name))
        holder = self._holders[id(value)]
        has_run_time_floats = isinstance(value, dict) and attribute and attribute[1] in kind._run_time_attributes
        for key, item in list(holder.before.items()):
            if (id(value), key) in self._run_time_slots or (has_run_time_floats and _is_float(item)):
                self._admit(holder, key, f"{kind.__name__}'s {key}" if isinstance(value, dict) else holder.name_of(key))
            elif type(item) not in ATOMS:
                yield from self._hold_for_module(item, kind, attribute or (id(value), key))

    def _register(self, holder: Holder) -> None:
        self.holders.append(holder)
        self._holders[id(holder.target)] = holder
        self.reached[id(holder.target)] = holder.target

    def _admit(self, holder: Holder, key: Any, label: str) -> None:
        container, source = holder.target, self._tracer.source
        if (id(container), key) not in self.admitted:
            value = holder.before[key]
            self.admitted[id(container), key] = container, value
            with self._tracer.recording():
                holder.before[key] = self._tracer.admit(value, source.fetch(container, key), label)
            store(container, key, holder.before[key])

    # What the user's code can reach.

    def entering(self, code: types.CodeType, variables: dict[str, Any]) -> None:
        """Remember what `code` can change, before it runs with `variables` for its globals."""
        reads = reads_of(code, code.co_filename)
        self._loaded.update(reads.strings, (name for name, _ in reads.attributes))
        self._stored.update(reads.stores)
        self._is_reflective |= not _REFLECTIVE_WRITERS.isdisjoint(code.co_names)
        with setting(watcher=None):
            self.include(*self._visit_globals(variables), *((sys.modules.get(name), name) for name in reads.imports))
        self._mention([code.co_name, *code.co_names, *reads.strings])

    def _mention(self, names: Collection[str]) -> None:
        self._names.update(names)
        if leads := [lead for name in names for lead in self._waiting.pop(name, ())]:
            with setting(watcher=None):
                self.include(*leads)

    def _once_mentioned(self, key: str, value: Any, name: str) -> Leads:
        if key in self._names:
            yield value, name
        else:
            self._waiting[key].append((value, name))

    def _visit_globals(self, variables: dict[str, Any]) -> Leads:
        if id(variables) not in self._holders:
            yield from self._hold(Variables(variables))

    def _visit(self, value: Any, name: str) -> Leads:
        if isinstance(value, CACHED_FUNCTION):
            self._caches.append((value, value.cache_info().misses))
        if value is random:
            yield random.random, "random"
        elif value is np:
            yield from self._once_mentioned("random", _NUMPY_RANDOM, name)
        elif value is _NUMPY_RANDOM or value is sys.modules.get("numpy.random", MISSING):
            yield np.random.mtrand._rand, "numpy.random"
        elif isinstance(value, types.ModuleType) and is_users_module(value):
            yield from self._visit_globals(vars(value))
        elif not isinstance(value, Watched):
            yield from super()._visit(value, name)

    def _hold(self, holder: Holder) -> Leads:
        self._register(holder)
        target = holder.target
        is_named = holder.has_names and not isinstance(target, types.CellType)
        if not (holder.has_names or self._searches(target, holder.before.values())):
            return
        for key, value in list(holder.before.items()):
            # A region that is open would take a stand-in that arrives now for something that it assigned.
            if (id(target), key) in self._run_time_slots and state.interpreter is self._tracer:
                self._admit(holder, key, holder.name_of(key))
            elif is_named:
                yield from self._once_mentioned(key, value, holder.name_of(key))
            else:
                yield value, holder.name_of(key)

    # What has changed.

    def roll_back(self, slots_read: Callable[[], Collection[SlotKey]]) -> None:
        """Undo the trace's changes to state. `slots_read` is called only if there are some outside modules."""
        changes = {Slot(holder, key): value for holder in self.holders for key, value in holder.changes().items()}
        for (_, name), owner in self._written.items():
            for table in tables_of(owner):
                if name in table and id(table) in self._holders:
                    changes[Slot(self._holders[id(table)], name)] = table[name]
        changes = {slot: value for slot, value in changes.items() if self._may_have_written(slot)}
        doubtful = [slot for slot in changes if not self._is_always_state(slot)]
        read = slots_read() if doubtful else ()
        containers_read = {identity for identity, _ in read}
        for slot in doubtful:
            identity = id(slot.holder.target)
            is_read = (identity, slot.key) in read or (identity, WHOLE) in read
            if not (is_read or (slot.key is WHOLE and identity in containers_read)):
                self.side_effects.append(slot.name)
                del changes[slot]
        for slot, value in changes.items():
            slot.holder.undo(slot.key)
            if isinstance(slot.holder, RandomState):
                self.generators_used.append(slot.name)
            else:
                self.writes.append(Write(slot.holder.target, slot.key, value, slot.name))
                if self._evolves(slot, value):
                    self.evolving[id(slot.holder.target), slot.key] = slot.holder.target
        for (_, key), (container, value) in self.admitted.items():
            store(container, key, value)
        self._settle_caches()

    def _settle_caches(self) -> None:
        """Empty the caches that the trace has left its own values in. What the others hold is not the trace's."""
        for function, misses in self._caches:
            results = cached_results(function)
            if function.cache_info().misses != misses and holds_traced(results, set(self.reached)):
                function.cache_clear()
            else:
                self.reached.update((id(each), each) for each in results)

    def _may_have_written(self, slot: Slot) -> bool:
        """False for a variable or an attribute that an import, a library or another thread must have changed."""
        if id(slot.holder.target) in self.module_containers or not slot.holder.has_names:
            return True
        # A descriptor, such as a cached property, may assign the attribute that is loaded.
        is_cached = isinstance(slot.holder, Attributes) and slot.before is MISSING and slot.key in self._loaded
        return slot.key in self._stored or is_cached or (self._is_reflective and not slot.key.startswith("__"))

    def _is_always_state(self, slot: Slot) -> bool:
        """Whether each call repeats a change to `slot`, even if the code never reads it."""
        identity = id(slot.holder.target)
        is_tracked = identity in self.module_containers or (identity, slot.key) in self.admitted
        return is_tracked or isinstance(slot.holder, Attributes | RandomState)

    def _evolves(self, slot: Slot, value: Any) -> bool:
        identity, key = id(slot.holder.target), slot.key
        if (identity, key) in self.admitted or value is slot.before or not _can_vary(slot.before):
            return False
        if identity not in self.module_containers:
            return not isinstance(slot.holder, Attributes) or key in self._loaded or self._is_reflective
        attribute = self.module_containers[identity]
        if (attribute or (identity, key)) in self.reads:
            return True
        return attribute is not None and any(name == key for _, name in self.reads)
