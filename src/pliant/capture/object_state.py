"""Follow what a trace reads from modules and optimizers and what it changes in them.

The trace works on the real objects. Afterwards each of their dicts and lists is compared with a copy made when the
object was first touched. The differences are undone, and become the program's state writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pliant.capture.inputs import ProgramTracer
from pliant.capture.source import MISSING
from pliant.core.location import Location, user_location
from pliant.core.state import setting
from pliant.core.tensor import Tensor
from pliant.core.watching import Watched

# Entries of dicts that are fetched on each call, as arguments are, instead of being guarded: by (id(dict), key).
RunTimeSlots = dict[tuple[int, Any], dict[Any, Any]]


class Write(NamedTuple):
    """`container[key] = value`. A `value` of `MISSING` deletes the key, and a list is always written whole."""

    container: Any
    key: Any
    value: Any


@dataclass
class _Snapshot:
    container: Any
    original: Any
    # The contents with which the trace started: the original, with stand-ins in the run-time slots.
    initial: Any
    # The object and attribute under which the container lies. `None` for the object's own `__dict__`.
    attribute: tuple[int, str] | None


def _attributes(owner: Watched) -> dict[str, Any]:
    return object.__getattribute__(owner, "__dict__")


def tables_of(owner: Watched) -> Iterator[dict[Any, Any]]:
    """The dicts in which an attribute may be kept: the object's own, and private ones such as a module's buffers."""
    attributes = _attributes(owner)
    yield attributes
    yield from (table for name, table in attributes.items() if name.startswith("_") and isinstance(table, dict))


def can_vary(value: Any) -> bool:
    """Whether `value` is made of numbers and tensors, which a program can take at run time."""
    if type(value) in (tuple, list):
        return any(map(can_vary, value))
    return type(value) in (int, float) or isinstance(value, Tensor)


def _is_float(value: Any) -> bool:
    return any(map(_is_float, value)) if type(value) is tuple else issubclass(type(value), float)


class ObjectState:
    """The watcher of one trace."""

    def __init__(self, tracer: ProgramTracer, run_time_slots: RunTimeSlots) -> None:
        self.reads: dict[tuple[int, str], tuple[Watched, Location]] = {}
        self.admitted: set[tuple[int, Any]] = set()
        # Containers and objects that were there before the trace, by identity.
        self.existing: dict[int, Any] = {}
        self._tracer = tracer
        self._run_time_slots = run_time_slots
        self._created: dict[int, Watched] = {}
        self._written: dict[tuple[int, str], Watched] = {}
        self._snapshots: dict[int, _Snapshot] = {}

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

    def writing(self, owner: Watched, name: str) -> None:
        """Note an assignment. It is a state write even if the value happens to be the old one."""
        if id(owner) not in self._created:
            self._touch(owner)
            self._written[id(_attributes(owner)), name] = owner

    def _touch(self, owner: Watched) -> None:
        if id(owner) not in self.existing:
            self.existing[id(owner)] = owner
            with setting(watcher=None), self._tracer.recording():
                self._copy(_attributes(owner), type(owner), None)

    def _copy(self, container: Any, kind: type[Watched], attribute: tuple[int, str] | None) -> None:
        if isinstance(container, tuple):
            for item in container:
                self._copy(item, kind, attribute)
        if not isinstance(container, dict | list) or id(container) in self._snapshots:
            return
        self.existing[id(container)] = container
        original = dict(container) if isinstance(container, dict) else list(container)
        snapshot = self._snapshots[id(container)] = _Snapshot(container, original, original.copy(), attribute)
        if isinstance(original, list):
            self._copy(tuple(original), kind, attribute)
            return
        has_run_time_floats = attribute is not None and attribute[1] in kind._run_time_attributes
        for key, item in original.items():
            if (id(container), key) in self._run_time_slots or (has_run_time_floats and _is_float(item)):
                source = self._tracer.source
                fetch = f"{source.constant(container)}.get({source.constant(key)})"
                container[key] = snapshot.initial[key] = self._tracer.admit(item, fetch, f"{kind.__name__}'s {key}")
                self.admitted.add((id(container), key))
            else:
                self._copy(item, kind, attribute or (id(container), key))

    def roll_back(self) -> list[Write]:
        """Undo the trace's changes, and return them."""
        assigned: dict[int, list[str]] = {}
        for (_, name), owner in self._written.items():
            for table in tables_of(owner):
                if name in table:
                    assigned.setdefault(id(table), []).append(name)
        writes = []
        for snapshot in self._snapshots.values():
            container, initial = snapshot.container, snapshot.initial
            if isinstance(container, list):
                if len(container) != len(initial) or any(new is not old for new, old in zip(container, initial)):
                    writes.append(Write(container, slice(None), list(container)))
                    container[:] = snapshot.original
                continue
            changed = [
                key for key in {**initial, **container} if container.get(key, MISSING) is not initial.get(key, MISSING)
            ]
            keys = dict.fromkeys([*changed, *assigned.get(id(container), ())])
            writes += [Write(container, key, container.get(key, MISSING)) for key in keys]
            # Key by key, since another thread may be reading the object.
            for key in container.keys() - snapshot.original.keys():
                del container[key]
            for key, item in snapshot.original.items():
                if container.get(key, MISSING) is not item:
                    container[key] = item
        return writes

    def evolving_slots(self, writes: list[Write]) -> RunTimeSlots:
        """The numbers and tensors that the trace both read and replaced. A guard on one would fail on every call."""
        slots: RunTimeSlots = {}
        read_names = {name for _, name in self.reads}
        for container, key, value in writes:
            if isinstance(container, dict) and (id(container), key) not in self.admitted:
                old, attribute = container.get(key), self._snapshots[id(container)].attribute
                is_read = (attribute or (id(container), key)) in self.reads or (attribute and key in read_names)
                if is_read and can_vary(old) and value is not old:
                    slots[id(container), key] = container
        return slots
