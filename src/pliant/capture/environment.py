"""Guard the Python values that a trace read: globals, closure variables, defaults, and what they lead to.

The search starts from the variables that the user's code names, and takes the constant steps that follow each name.
Where a value is then used in some other way, all that could be read from it is guarded: every entry of a dict or a
list, and those attributes of an object that any of the code names. Modules and optimizers report their own reads.
"""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import gc
import inspect
import io
import operator
import os
import sys
import types
import weakref
from collections.abc import Collection, Iterator, Mapping, MappingView, Sequence
from typing import Any, NamedTuple

import numpy as np

from pliant.capture.boundary.source import Miss, Source
from pliant.capture.bytecode import Path, Step, Use, reads_of
from pliant.capture.executed import Executed
from pliant.capture.object_state import ObjectState, SlotKey, tables_of
from pliant.capture.snapshot import CACHED_FUNCTION, WHOLE, cached_results, fetch
from pliant.capture.structures import MISSING, are_identical, is_same, slot_names
from pliant.capture.user_code import is_plain_object, is_users_class, is_users_function, is_users_module
from pliant.capture.values import CallTracer, brief, is_traced, tags_of
from pliant.core.location import Location
from pliant.core.number import SymFloat
from pliant.core.tensor import Tensor
from pliant.core.watching import Watched
from pliant.sizes import SymBool, SymInt

_ATOMS = (type(None), int, float, complex, str, bytes, np.generic, SymInt, SymBool, SymFloat)
_TALLIES = (int, float, str, list, dict, set, collections.deque)
_SIZED = (tuple, list, dict, set, collections.OrderedDict, collections.defaultdict, collections.Counter)
_CONTAINERS = (list, dict, set, collections.deque, bytearray, array.array, types.MappingProxyType, MappingView)
# Where the collections of the standard library that users subclass keep their entries.
_ENTRY_ATTRIBUTES = ("data", "maps", "_sections", "_defaults")
# A longer container is compared in a loop instead of entry by entry.
_LONGEST_WRITTEN_OUT = 64


class _Place(NamedTuple):
    """Where a value is kept, and the expression that fetches it on each call."""

    container: Any
    key: Any
    expression: str
    value: Any


def _have_same_entries(container: Any, known: Sequence[Any]) -> bool:
    entries = _entries(container)
    return are_identical(entries, known) or is_same(tuple(entries), tuple(known))


def _entries(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)


def _is_blank(value: Any) -> bool:
    """Whether `value` is of the kind to which code resets an attribute."""
    return value is None or type(value) in (bool, str) or (type(value) in (int, float) and value == 0)


class Environment:
    """Writes to `source` the guards for what one trace read, on the values that are there now."""

    def __init__(self, source: Source, tracer: CallTracer, objects: ObjectState, executed: Executed) -> None:
        self.watched: dict[str, Location | None] = {}
        # The variables and entries on which the trace may depend. The key is `WHOLE` where it may on any.
        self.slots_read: set[SlotKey] = set()
        self.iterators: list[str] = []
        self._source = source
        self._tracer = tracer
        self._objects = objects
        self._executed = executed
        self._written = {(id(write.container), write.key) for write in objects.writes}
        self._written_containers = {identity for identity, _ in self._written}
        self._ran = {id(code): code for code, _ in executed.code.values()}
        self._seen: dict[int, Any] = {}
        self._pending: list[tuple[Any, str, Location | None]] = []
        self._functions_found: set[int] = set()
        # Each attribute name that the code mentions, and what it does with that attribute.
        self._attributes: dict[str, Use] = {}
        self._stores: set[str] = set()
        self._reflections: set[str] = set()
        # Whether the code may have asked for an attribute that is not there.
        self._probes = False
        for code in self._ran.values():
            reads = reads_of(code, code.co_filename)
            self._stores.update(reads.stores)
            self._reflections.update(reads.reflections)
            self._probes |= not {"AttributeError", "getattr", "hasattr"}.isdisjoint(code.co_names)
            for name, use in (*reads.attributes, *((string, Use.ANY) for string in reads.strings)):
                self._attributes[name] = use if self._attributes.get(name, use) is use else Use.ANY

    def guard(self, function: Any) -> None:
        """Guard all that the call of `function` read."""
        self._pending += [(function, "self", None), *((*each, None) for each in self._tracer.static_arguments)]
        self._pending += [(each, "", None) for each in self._executed.rewritten]
        for (_, name), (owner, location) in self._objects.reads.items():
            self._reported_attribute(owner, name, location)
        for name in self._executed.environment_variables:
            self._guard(self._entry(os.environ, name), f"os.environ[{name!r}]", None)
        for known in self._tracer.tensors.values():
            if not known.is_captured:
                self._tags(known.original, known.name, known.label, None)
                if self._probes:
                    self._guard_absent(self._attributes.keys() - vars(known.original), known.name, known.label, None)
        for code, variables in self._executed.code.values():
            self._globals(code, variables)
        self._drain()
        # A closure that was reached in some way that the search does not know can still be found from its code.
        nested = {id(inner) for code in self._ran.values() for inner in code.co_consts}
        lost = [
            code
            for identity, code in self._ran.items()
            if identity not in self._functions_found | nested and set(code.co_freevars) - {"__class__"}
        ]
        if lost:
            self._pending += [
                (each, "", None) for each in gc.get_referrers(*lost) if isinstance(each, types.FunctionType)
            ]
            self._drain()

    def _globals(self, code: types.CodeType, variables: dict[str, Any]) -> None:
        reads = reads_of(code, code.co_filename)
        self._pending += [(sys.modules.get(name), name, None) for name in reads.imports]
        paths = [path for path in reads.paths if path.is_global]
        if "globals" in reads.reflections:
            location = Location(code.co_filename, code.co_firstlineno)
            paths += [Path(True, name, (), Use.ANY, location) for name in reads.strings]
        for path in paths:
            if path.name in variables:
                self._follow(variables, path)

    def _drain(self) -> None:
        while self._pending:
            value, label, location = self._pending.pop()
            if id(value) not in self._seen and not issubclass(type(value), _ATOMS):
                self._seen[id(value)] = value
                self._whole(value, label, location)

    # Single values.

    def _entry(self, container: Any, key: Any) -> _Place:
        source = self._source
        if container is os.environ:
            expression = f"{source.constant(container)}.get({key!r}, {source.constant(MISSING)})"
            return _Place(container, key, expression, container.get(key, MISSING))
        return _Place(container, key, source.fetch(container, key), fetch(container, key))

    def _guard(self, place: _Place, label: str, location: Location | None) -> bool:
        """Guard the value in a place. Return False if there is no need, since the program takes it at run time."""
        container, key, expression, value = place
        self.slots_read.add((id(container), key))
        if (id(container), key) in self._objects.admitted:
            return False
        reason = f"{label} now exists" if value is MISSING else f"{label} is no longer {brief(value)}"
        self._source.guard_same(expression, value, Miss(reason, location, (container, key)))
        if type(value) in (bool, int, float, str):
            self.watched.setdefault(f"{label} = {brief(value)}", location)
        if is_traced(value):
            # No call would update it, so each is traced.
            first_call = self._source.constant(iter([True]))
            miss = Miss(f"{label} is assigned while tracing, in a way that no call can repeat", location)
            self._source.guard(f"next({first_call}, False)", miss)
        return True

    def _use(self, place: _Place, label: str, location: Location | None, use: Use = Use.ANY) -> None:
        """Guard the value in a place, and whatever such a use can read from it."""
        if (use is Use.UPDATE and self._is_tally(place)) or not self._guard(place, label, location):
            return
        value = place.value
        is_sized = type(value) in _SIZED or (type(value) is np.ndarray and value.ndim > 0)
        if use is Use.LENGTH and is_sized and id(value) not in self._written_containers:
            self.slots_read.add((id(value), WHOLE))
            miss = Miss(f"the length of {label} is no longer {len(value)}", location)
            self._source.guard(f"len({self._source.constant(value)}) == {len(value)}", miss)
        else:
            self._pending.append((value, label, location))

    def _is_tally(self, place: _Place) -> bool:
        """Whether the program does not depend on a value that the code only updates."""
        is_repeated = (id(place.container), place.key) in self._written or id(place.value) in self._written_containers
        return issubclass(type(place.value), _TALLIES) and not is_repeated

    def _follow(self, container: Any, path: Path) -> None:
        label, place = path.name, self._entry(container, path.name)
        is_tensor = isinstance(place.value, Tensor) and not is_traced(place.value)
        if is_tensor and (id(container), label) not in self._objects.admitted:
            self.slots_read.add((id(container), label))
            if (id(container), label) not in self._tracer.variables:
                miss = Miss(f"{label} is no longer the same tensor", path.location, variable=(container, label))
                self._source.guard_same(place.expression, place.value, miss)
                self._pending.append((place.value, label, path.location))
            return
        for step in path.steps:
            owner = place.value
            if not self._guard(place, label, path.location):
                return
            if isinstance(owner, types.ModuleType) and not is_users_module(owner) and step.key != "environ":
                return
            if (found := self._step(owner, step)) is None:
                self._pending.append((owner, label, path.location))
                return
            place = found
            label += f".{step.key}" if step.is_attribute else f"[{step.key!r}]"
        self._use(place, label, path.location, path.use)

    def _step(self, owner: Any, step: Step) -> _Place | None:
        """Where a step leads, if it runs no code of the user's."""
        key = step.key
        if step.is_attribute:
            return None if isinstance(owner, Watched | Tensor) else self._plain_attribute(owner, key)
        if type(owner) in (dict, collections.OrderedDict, collections.defaultdict) or owner is os.environ:
            return self._entry(owner, key)
        if type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner):
            name, missing = self._source.constant(owner), self._source.constant(MISSING)
            if id(owner) in self._written_containers or (id(owner), key % len(owner)) in self._objects.admitted:
                return None  # what the program writes holds only for a list of this length
            expression = f"({name}[{key}] if len({name}) > {max(key, -key - 1)} else {missing})"
            return _Place(owner, key % len(owner), expression, owner[key])
        return None

    def _plain_attribute(self, owner: Any, name: str) -> _Place | None:
        found = inspect.getattr_static(owner, name, MISSING)
        own = {} if isinstance(owner, type) else getattr(owner, "__dict__", {})
        is_local = name in own and found is MISSING  # a thread-local object has a `__dict__` that inspection misses
        found = own[name] if is_local else found
        is_computed = hasattr(type(found), "__get__") and not isinstance(found, types.MemberDescriptorType)
        if found is MISSING or (is_computed and (name not in own or hasattr(type(found), "__set__"))):
            return None
        expression = f"getattr({self._source.constant(owner)}, {name!r}, {self._source.constant(MISSING)})"
        is_slot = isinstance(found, types.MemberDescriptorType)
        if name in own and not is_local:
            container = own
        elif is_local or is_slot or isinstance(owner, type):
            container = owner
        else:
            # Even if the class's value is taken at run time, the object may get one of its own.
            container = type(owner)
            if hasattr(owner, "__dict__") and (id(container), name) in self._objects.admitted:
                self._guard(self._entry(own, name), f"an object's own {name}", None)
        return _Place(container, name, expression, getattr(owner, name, MISSING))

    def _reported_attribute(self, owner: Watched, name: str, location: Location) -> None:
        kind, tables = type(owner), list(tables_of(owner))
        label = f"{kind.__name__}.{name}"
        holders = [table for table in tables if name in table]
        is_inherited = not holders and hasattr(kind, name)
        if is_inherited:
            self._class_attribute(kind, name, label, location)
            if name.startswith("_") and callable(getattr(kind, name)):
                return
        elif not holders and self._probes and is_users_class(kind):
            self._guard(self._entry(kind, name), label, location)
        for table in holders[:1] or (tables[:1] if is_inherited else tables):
            self._use(self._entry(table, name), label, location)

    def _class_attribute(self, kind: type, name: str, label: str, location: Location | None) -> None:
        found = inspect.getattr_static(kind, name, MISSING)
        is_stable = not hasattr(type(found), "__get__") or isinstance(
            found, types.FunctionType | staticmethod | classmethod | property
        )
        is_users = is_users_class(kind)
        if is_stable and found is not MISSING and (is_users or not (name.startswith("_") or type(found) is property)):
            expression = f"getattr({self._source.constant(kind)}, {name!r}, None)"
            self._use(_Place(kind, name, expression, getattr(kind, name)), label, location)
        if isinstance(found, property):
            self._pending.append((found.fget, label, location))

    # All that can be read from a value.

    def _whole(self, value: Any, label: str, location: Location | None) -> None:
        if isinstance(value, Tensor):
            self._tensor(value, label, location)
        elif isinstance(value, np.ndarray):
            self.slots_read.add((id(value), WHOLE))
            miss = Miss(f"the elements of {label} have changed; pass a tensor in place of an array", location)
            self._source.guard_elements(value, miss)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._pending += [(value.__self__, label, location), (getattr(value, "__func__", None), label, location)]
        elif isinstance(value, functools.partial):
            self._pending += [(part, label, location) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, types.ModuleType):
            if is_users_module(value):
                self._object(value, label, location)
        elif isinstance(value, type):
            self._class(value, location)
        elif isinstance(value, contextvars.ContextVar):
            expression = f"{self._source.constant(value)}.get({self._source.constant(MISSING)})"
            self._use(_Place(value, None, expression, value.get(MISSING)), label, location)
        elif isinstance(value, weakref.ref):
            self._pending.append((value(), label, location))
        elif isinstance(value, CACHED_FUNCTION) and value.cache_info().currsize <= _LONGEST_WRITTEN_OUT:
            # It may hand out an object that holds settings.
            self._pending += [(each, f"{label}()", location) for each in cached_results(value) if is_plain_object(each)]
            self._object(value, label, location)
        elif isinstance(value, operator.attrgetter):
            self._name_attributes(".".join(value.__reduce__()[1]).split("."), label, location)
        elif isinstance(value, Watched):
            self._unreported_attributes(value, location)
        else:
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                self.iterators.append(label)
            if isinstance(value, tuple | frozenset):
                self._pending += [(item, f"{label}[{index}]", location) for index, item in enumerate(value)]
            elif isinstance(value, _CONTAINERS):
                self._container(value, label, location)
            self._object(value, label, location)

    def _name_attributes(self, names: list[str], label: str, location: Location | None) -> None:
        """Watch attributes that the code reads without naming them, also on the objects that have been searched."""
        if any(self._attributes.get(name) is not Use.ANY for name in names):
            self._attributes.update(dict.fromkeys(names, Use.ANY))
            self._pending += [(value, f"an operand of {label}", location) for value in self._seen.values()]
            self._seen = {}

    def _unreported_attributes(self, owner: Watched, location: Location | None) -> None:
        """What is read through a module's `__dict__` is not reported."""
        if self._reflections & {"__dict__", "vars"} and is_users_class(type(owner)):
            attributes = next(tables_of(owner))
            for name in filter(str.isidentifier, self._attributes):
                self._use(self._entry(attributes, name), f"{type(owner).__name__}.{name}", location)

    def _tensor(self, tensor: Tensor, label: str, location: Location | None) -> None:
        if tensor._is_wrapper or is_traced(tensor):
            return
        name = self._source.constant(tensor)
        if any(tensor is fetched for fetched in self._tracer.variables.values()):
            known = self._tracer.tensors[self._tracer.captures[id(tensor)].stand_in]
            miss = Miss(f"{known.label} is no longer the same tensor as {label}", location)
            self._source.guard_same(known.name, tensor, miss)
        # Reading a tensor's shape does not make it an input.
        if id(tensor) not in self._tracer.captures:
            dtype = self._source.constant(tensor.dtype)
            miss = Miss(f"{label} has another shape or dtype", location)
            self._source.guard(f"{name}._data.shape == {tensor._data.shape} and {name}.dtype is {dtype}", miss)
        self._tags(tensor, name, label, location)

    def _tags(self, tensor: Tensor, name: str, label: str, location: Location | None) -> None:
        """Guard the attributes that the user has set on a tensor, which generated code knows as `name`."""
        source, tags = self._source, tags_of(tensor)
        for key in tags.keys() & self._attributes.keys():
            expression = f"getattr({name}, {key!r}, {source.constant(MISSING)})"
            self._use(_Place(vars(tensor), key, expression, tags[key]), f"{label}.{key}", location)

    def _guard_absent(self, names: Collection[str], owner: str, label: str, location: Location | None) -> None:
        if names:
            condition = f"{self._source.constant(frozenset(names))}.isdisjoint({owner}.__dict__)"
            self._source.guard(condition, Miss(f"{label} has a new attribute", location))

    def _container(self, container: Any, label: str, location: Location | None) -> None:
        source, name = self._source, self._source.constant(container)
        self.slots_read.add((id(container), WHOLE))
        is_mapping = isinstance(container, Mapping)
        keys = list(container) if is_mapping else list(range(len(container)))
        items = list(container.values() if is_mapping else container)
        miss = Miss(f"the entries of {label} have changed", location)
        if len(keys) > _LONGEST_WRITTEN_OUT and not any((id(container), key) in self._objects.admitted for key in keys):
            source.guard(source.call(_have_same_entries, name, source.constant(_entries(container))), miss)
            self._pending += [(item, f"an entry of {label}", location) for item in items]
            return
        source.guard(f"len({name}) == {len(keys)}" if keys else f"not {name}", miss)
        if is_mapping:
            for fetched, key in zip(source.unpack(name, len(keys)), keys):
                source.guard_same(fetched, key, miss)
        names = source.unpack(f"{name}.values()" if is_mapping else name, len(keys))
        for fetched, key, item in zip(names, keys, items):
            shown = repr(key) if isinstance(key, str | int) else "..."
            self._use(_Place(container, key, fetched, item), f"{label}[{shown}]", location)

    def _object(self, owner: Any, label: str, location: Location | None) -> None:
        kind, own = type(owner), getattr(owner, "__dict__", {})
        is_users = is_users_class(kind)
        is_plain = is_plain_object(owner) or isinstance(owner, types.ModuleType)
        stored = [*own, *(slot_names(kind) if is_users else ())]
        inherited = [name for base in kind.__mro__ if is_users and is_users_class(base) for name in vars(base)]
        is_open = is_plain and bool(self._reflections - {"globals"})
        for name in dict.fromkeys([*stored, *inherited]):
            use = self._attributes.get(name)
            is_read_by_library = _is_read_by_library(owner, name)
            is_read = use is not None or is_read_by_library
            may_be_read = is_open and name in stored and not name.startswith("__")
            place = self._plain_attribute(owner, name) if is_read or may_be_read or name in self._stores else None
            if place is None:
                continue
            if is_read or (may_be_read and not isinstance(place.value, types.ModuleType)):
                if use is None or (use is Use.LENGTH and (may_be_read or is_read_by_library)):
                    use = Use.ANY
                self._use(place, f"{label}.{name}", location, use)
            elif _is_blank(place.value) and (id(place.container), name) not in self._written:
                # An assignment of the value that was there already cannot be seen, so it is not repeated.
                self._guard(place, f"{label}.{name}", location)
        if is_plain and hasattr(owner, "__dict__"):
            # An attribute may appear later, in front of a method or where the code has looked in vain.
            names = self._attributes.keys() if self._probes else self._attributes.keys() & inherited
            self._guard_absent(names - own.keys(), self._source.constant(owner), label, location)
            if self._reflections & {"__dict__", "vars"}:
                condition = f"len({self._source.constant(owner)}.__dict__) == {len(own)}"
                self._source.guard(condition, Miss(f"{label} has a new attribute", location))
        self._pending.append((kind, label, location))

    def _class(self, kind: type, location: Location | None) -> None:
        for base in filter(is_users_class, kind.__mro__):
            for name, member in list(vars(base).items()):
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                has_run = id(getattr(function, "__code__", None)) in self._ran
                if has_run or (self._attributes.get(name) in (Use.LENGTH, Use.ANY) and not name.startswith("__")):
                    # One that a subclass overrides is reached through `super()`.
                    owner = base if has_run and inspect.getattr_static(kind, name) is not member else kind
                    self._class_attribute(owner, name, f"{owner.__name__}.{name}", location)
        if self._probes and is_users_class(kind):
            absent = [name for name in self._attributes if not name.startswith("__") and name not in vars(kind)]
            self._guard_absent(absent, self._source.constant(kind), kind.__name__, location)

    def _function(self, function: types.FunctionType) -> None:
        source, code = self._source, function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if not is_users_function(function):
            # A decorator's wrapper leads to the user's function.
            self._pending += [(x, name, None) for name, cell in cells.items() if callable(x := fetch(cell, name))]
        if id(code) not in self._ran:
            return
        self._functions_found.add(id(code))
        name, location = source.constant(function), Location(code.co_filename, code.co_firstlineno)
        for field in ("__code__", "__defaults__", "__kwdefaults__"):
            if value := getattr(function, field):
                self._use(_Place(function, field, f"{name}.{field}", value), f"{function.__name__}.{field}", location)
        if vars(function):
            self._object(function, function.__name__, location)
        for path in self._closure_paths(code):
            self._follow(cells[path.name], path)
        if "__class__" in cells:
            self._pending.append((fetch(cells["__class__"], "__class__"), "", location))

    def _closure_paths(self, code: types.CodeType) -> Iterator[Path]:
        """The paths from the closure variables of `code`, also in the functions inside it that ran."""
        yield from (path for path in reads_of(code, code.co_filename).paths if not path.is_global)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType) and id(inner) in self._ran:
                yield from (path for path in self._closure_paths(inner) if path.name in code.co_freevars)


def _is_read_by_library(owner: Any, name: str) -> bool:
    """Whether code that is not the user's, and so is not searched for names, is likely to read an attribute."""
    if name == "__wrapped__" or (name in _ENTRY_ATTRIBUTES and isinstance(owner, Collection)):
        return True
    # A `ChainMap` keeps its entries in its attributes, and a distribution its parameters.
    is_kept = isinstance(owner, Mapping | Sequence) or isinstance(getattr(owner, "__dict__", {}).get(name), Tensor)
    return is_kept and not is_plain_object(owner)
