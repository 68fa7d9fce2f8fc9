"""Guard the Python values that a trace read: globals, closure variables, defaults, and what they lead to.

The search starts from the variables that the user's code names, and takes the constant steps that follow each name.
Where a value is then used in some other way, all that could be read from it is guarded: every entry of a dict or a
list, and those attributes of an object that any of the code names. Modules and optimizers report their own reads.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import inspect
import io
import operator
import os
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pliant.capture.bytecode import Path, Step, reads_of
from pliant.capture.executed import Executed
from pliant.capture.inputs import ProgramTracer, brief, read_variable
from pliant.capture.object_state import ObjectState, tables_of
from pliant.capture.source import MISSING, Miss, is_same
from pliant.capture.user_code import is_users_class, is_users_file, is_users_module
from pliant.core.location import Location, user_location
from pliant.core.number import SymFloat
from pliant.core.tensor import Tensor
from pliant.core.watching import Watched
from pliant.sizes import SymBool, SymInt

_ATOMS = (type(None), int, float, complex, str, bytes, np.generic, np.ndarray, SymInt, SymBool, SymFloat)
_TALLIES = (int, float, str, list, dict, set, collections.deque)
# Where the collections of the standard library that users subclass keep their entries.
_ENTRY_ATTRIBUTES = ("data", "maps", "_sections", "_defaults")
# A longer container is compared in a loop instead of entry by entry.
_LONGEST_WRITTEN_OUT = 64


def _have_same_entries(container: Any, known: Sequence[Any]) -> bool:
    entries = _entries(container)
    return len(entries) == len(known) and all(map(is_same, entries, known))


def _entries(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)


def _has_escaped(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value._unwrap()._data) is not np.ndarray
    return isinstance(value, SymInt | SymBool | SymFloat)


def _warn_of_state(label: str, remedy: str, location: Location | None) -> None:
    location = location or user_location()
    message = f"{label} advances only while the function is being traced, so later calls see one value; {remedy}"
    warnings.warn_explicit(message, UserWarning, location.file, location.line)


class Environment:
    """Writes the guards for what one trace read. The trace's changes to modules must have been rolled back."""

    def __init__(self, tracer: ProgramTracer, objects: ObjectState, executed: Executed) -> None:
        self._tracer = tracer
        self._source = tracer.source
        self._objects = objects
        self._executed = executed
        self._ran = {id(code): code for code, _ in executed.code.values()}
        self._seen: dict[int, Any] = {}
        self._pending: list[tuple[Any, str, Location | None]] = []
        self._functions_found: set[int] = set()
        # Each attribute name that the code mentions, and whether it only ever updates that attribute.
        self._attributes: dict[str, bool] = {}
        self._updated_attributes: set[str] = set()
        # For each number that has been reached, by its expression: whether the code updates it, reads it, or both.
        self._uses: dict[str, set[bool]] = collections.defaultdict(set)
        self.watched: dict[str, Location | None] = {}
        self._is_reflective = False
        for code in self._ran.values():
            reads = reads_of(code, code.co_filename)
            self._is_reflective |= bool(reads.reflections)
            self._updated_attributes.update(name for name, is_only_updated in reads.attributes if is_only_updated)
            for name, is_only_updated in (*reads.attributes, *((string, False) for string in reads.strings)):
                self._attributes[name] = is_only_updated and self._attributes.get(name, True)
        self._probes = any(not {"getattr", "hasattr"}.isdisjoint(code.co_names) for code in self._ran.values())

    def guard(self, function: Any) -> None:
        """Guard all that the call of `function` read."""
        self._pending += [(function, "the function", None), *((*each, None) for each in self._tracer.static_arguments)]
        self._pending += [(each, "", None) for each in self._executed.rewritten]
        for (_, name), (owner, location) in self._objects.reads.items():
            self._reported_attribute(owner, name, location)
        for name in self._executed.environment_variables:
            self._guard(self._entry(os.environ, name), os.environ.get(name, MISSING), f"os.environ[{name!r}]", None)
        for code, variables in self._executed.code.values():
            reads = reads_of(code, code.co_filename)
            self._pending += [(sys.modules.get(name), name, None) for name in reads.imports]
            for path in reads.paths:
                if path.is_global and path.name in variables:
                    self._follow(variables, path)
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

    def _drain(self) -> None:
        while self._pending:
            value, label, location = self._pending.pop()
            if id(value) not in self._seen and not issubclass(type(value), _ATOMS):
                self._seen[id(value)] = value
                self._whole(value, label, location)

    def _entry(self, mapping: Any, key: Any) -> str:
        source = self._source
        return f"{source.constant(mapping)}.get({source.constant(key)}, {source.constant(MISSING)})"

    def _guard(self, expression: str, value: Any, label: str, location: Location | None, slot: Any = None) -> None:
        reason = f"{label} now exists" if value is MISSING else f"{label} is no longer {brief(value)}"
        self._source.guard_same(expression, value, Miss(reason, location, slot))
        if type(value) in (bool, int, float, str):
            self.watched.setdefault(f"{label} = {brief(value)}", location)

    def _use(self, expression: str, value: Any, label: str, location: Location | None, slot: Any = None) -> None:
        """Guard `value` and whatever can be read from it."""
        self._guard(expression, value, label, location, slot)
        self._pending.append((value, label, location))

    def _follow(self, container: Any, path: Path) -> None:
        source, label, value = self._source, path.name, read_variable(container, path.name)
        if isinstance(container, dict):
            expression = self._entry(container, label)
        else:
            expression = source.call(read_variable, source.constant(container), repr(label))
        if isinstance(value, Tensor) and not _has_escaped(value):
            if (id(container), label) not in self._tracer.variables:
                miss = Miss(f"{label} is no longer the same tensor", path.location, variable=(container, label))
                source.guard_same(expression, value, miss)
                self._pending.append((value, label, path.location))
            return
        for step in path.steps:
            self._guard(expression, value, label, path.location)
            self._refuse_reuse(value, label, path.location)
            if isinstance(value, types.ModuleType) and not is_users_module(value) and step.key != "environ":
                return
            found = self._step(value, step)
            if found is None:
                self._pending.append((value, label, path.location))
                return
            expression, value = found
            label += f".{step.key}" if step.is_attribute else f"[{step.key!r}]"
        self._note_use(expression, value, {path.is_only_updated}, label, path.location)
        if not (path.is_only_updated and issubclass(type(value), _TALLIES)):
            self._use(expression, value, label, path.location)
            self._refuse_reuse(value, label, path.location)

    def _note_use(self, expression: str, value: Any, uses: set[bool], label: str, location: Location | None) -> None:
        """Warn of a counter that the code both updates and reads."""
        if type(value) in (int, float) and not uses <= self._uses[expression]:
            self._uses[expression] |= uses
            if len(self._uses[expression]) > 1:
                _warn_of_state(label, "keep it in an attribute of a module, or pass it as an argument", location)

    def _refuse_reuse(self, value: Any, label: str, location: Location | None) -> None:
        """A traced value in a place that the code reads is state that no call would update, so trace each call."""
        if _has_escaped(value):
            first_call = self._source.constant(iter([True]))
            miss = Miss(f"{label} is assigned while tracing, and is not an attribute of a module", location)
            self._source.guard(f"next({first_call}, False)", miss)

    def _step(self, owner: Any, step: Step) -> tuple[str, Any] | None:
        """The expression and the value for a step that runs no code of the user's."""
        source, key = self._source, step.key
        if step.is_attribute:
            return None if isinstance(owner, Watched | Tensor) else self._plain_attribute(owner, key)
        if type(owner) in (dict, collections.OrderedDict, collections.defaultdict) or owner is os.environ:
            return self._entry(owner, key), owner.get(key, MISSING)
        if type(owner) in (list, tuple) and type(key) is int and -len(owner) <= key < len(owner):
            name = source.constant(owner)
            return f"({name}[{key}] if len({name}) > {max(key, -key - 1)} else {source.constant(MISSING)})", owner[key]
        return None

    def _plain_attribute(self, owner: Any, name: str) -> tuple[str, Any] | None:
        found = inspect.getattr_static(owner, name, MISSING)
        is_own = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
        if is_own and found is MISSING:
            found = owner.__dict__[name]  # a thread-local object has a `__dict__` that inspection does not see
        is_computed = hasattr(type(found), "__get__") and not isinstance(found, types.MemberDescriptorType)
        if found is MISSING or (is_computed and (not is_own or hasattr(type(found), "__set__"))):
            return None
        source = self._source
        return f"getattr({source.constant(owner)}, {name!r}, {source.constant(MISSING)})", getattr(owner, name, MISSING)

    def _reported_attribute(self, owner: Watched, name: str, location: Location) -> None:
        kind, tables = type(owner), list(tables_of(owner))
        label = f"{kind.__name__}.{name}"
        holders = [table for table in tables if name in table]
        is_inherited = not holders and hasattr(kind, name)
        if is_inherited:
            self._class_attribute(kind, name, label, location)
            if name.startswith("_") and callable(getattr(kind, name)):
                return
        for table in holders[:1] or (tables[:1] if is_inherited else tables):
            if (id(table), name) not in self._objects.admitted:
                self._use(self._entry(table, name), table.get(name, MISSING), label, location, (table, name))

    def _class_attribute(self, kind: type, name: str, label: str, location: Location | None) -> None:
        found = inspect.getattr_static(kind, name, MISSING)
        is_stable = not hasattr(type(found), "__get__") or isinstance(
            found, types.FunctionType | staticmethod | classmethod
        )
        if is_stable and found is not MISSING and (is_users_class(kind) or not name.startswith("_")):
            fetch = f"getattr({self._source.constant(kind)}, {name!r}, None)"
            self._use(fetch, getattr(kind, name), label, location)
        elif isinstance(found, property):
            self._pending.append((found.fget, label, location))

    def _whole(self, value: Any, label: str, location: Location | None) -> None:
        if isinstance(value, Tensor):
            self._tensor(value, label, location)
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
            fetch = f"{self._source.constant(value)}.get({self._source.constant(MISSING)})"
            self._use(fetch, value.get(MISSING), label, location)
        elif isinstance(value, weakref.ref):
            self._pending.append((value(), label, location))
        elif isinstance(value, operator.attrgetter):
            self._name_attributes(".".join(value.__reduce__()[1]).split("."), label, location)
        elif not isinstance(value, Watched):
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                _warn_of_state(label, "take its items outside, and pass them as arguments", location)
            if isinstance(value, tuple | frozenset):
                self._pending += [(item, f"{label}[{index}]", location) for index, item in enumerate(value)]
            elif isinstance(value, list | dict | set | collections.deque | types.MappingProxyType):
                self._container(value, label, location)
            self._object(value, label, location)

    def _name_attributes(self, names: list[str], label: str, location: Location | None) -> None:
        """Watch attributes that the code reads without naming them, also on the objects that have been searched."""
        if any(self._attributes.get(name) is not False for name in names):
            self._attributes.update(dict.fromkeys(names, False))
            self._pending += [(value, f"an operand of {label}", location) for value in self._seen.values()]
            self._seen = {}

    def _tensor(self, tensor: Tensor, label: str, location: Location | None) -> None:
        if any(tensor is fetched for fetched in self._tracer.variables.values()):
            known = self._tracer.tensors[self._tracer.captures[id(tensor)].stand_in]
            miss = Miss(f"{known.label} is no longer the same tensor as {label}", location)
            self._source.guard_same(known.name, tensor, miss)
        # Reading a tensor's shape does not make it an input.
        if not tensor._is_wrapper and id(tensor) not in self._tracer.captures and type(tensor._data) is np.ndarray:
            name, dtype = self._source.constant(tensor), self._source.constant(tensor.dtype)
            miss = Miss(f"{label} has another shape or dtype", location)
            self._source.guard(f"{name}._data.shape == {tensor._data.shape} and {name}.dtype is {dtype}", miss)
        if tensor.__dict__ and not tensor._is_wrapper:
            self._object(tensor, label, location)

    def _container(self, container: Any, label: str, location: Location | None) -> None:
        source, name = self._source, self._source.constant(container)
        is_mapping = isinstance(container, Mapping)
        keys = list(container) if is_mapping else list(range(len(container)))
        items = list(container.values() if is_mapping else container)
        is_admitted = [(id(container), key) in self._objects.admitted for key in keys]
        miss = Miss(f"the entries of {label} have changed", location)
        if len(keys) > _LONGEST_WRITTEN_OUT and not any(is_admitted):
            source.guard(source.call(_have_same_entries, name, source.constant(_entries(container))), miss)
            self._pending += [(item, f"an entry of {label}", location) for item in items]
            return
        source.guard(f"len({name}) == {len(keys)}" if keys else f"not {name}", miss)
        if is_mapping:
            for fetched, key in zip(source.unpack(name, len(keys)), keys):
                source.guard_same(fetched, key, miss)
        names = source.unpack(f"{name}.values()" if is_mapping else name, len(keys))
        for fetched, key, item, is_skipped in zip(names, keys, items, is_admitted):
            if not is_skipped:
                shown = repr(key) if isinstance(key, str | int) else "..."
                self._use(fetched, item, f"{label}[{shown}]", location, (container, key))

    def _object(self, owner: Any, label: str, location: Location | None) -> None:
        kind = type(owner)
        own = getattr(owner, "__dict__", {})
        slots = [name for base in kind.__mro__ for name, slot in vars(base).items() if inspect.ismemberdescriptor(slot)]
        is_users = is_users_class(kind)
        is_plain = is_users or kind.__name__.endswith("Namespace") or isinstance(owner, threading.local)
        # A library's collection, such as a `ChainMap` or a `ConfigParser`, keeps its entries in its attributes.
        is_collection = not is_users and isinstance(owner, Mapping | Sequence)
        inherited = [name for base in kind.__mro__ if is_users and is_users_class(base) for name in vars(base)]
        for name in dict.fromkeys([*own, *(slots if is_users else ()), *inherited]):
            is_wrapped = (
                is_collection or name == "__wrapped__" or (name in _ENTRY_ATTRIBUTES and isinstance(owner, Collection))
            )
            is_open = self._is_reflective and is_plain and (name in own or name in slots) and name != "__dict__"
            found = self._plain_attribute(owner, name) if name in self._attributes or is_wrapped or is_open else None
            if found and not (self._attributes.get(name) and isinstance(found[1], _TALLIES)):
                self._note_use(*found, {False, name in self._updated_attributes}, f"{label}.{name}", location)
                self._use(*found, f"{label}.{name}", location)
                self._refuse_reuse(found[1], f"{label}.{name}", location)
        if is_plain and self._probes and hasattr(owner, "__dict__"):
            # A name that the code has tried in vain may appear later.
            absent = self._source.constant(frozenset(name for name in self._attributes if name not in own))
            condition = f"{absent}.isdisjoint({self._source.constant(owner)}.__dict__)"
            self._source.guard(condition, Miss(f"{label} has a new attribute", location))
        self._pending.append((kind, label, location))

    def _class(self, kind: type, location: Location | None) -> None:
        for base in filter(is_users_class, kind.__mro__):
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                has_run = id(getattr(function, "__code__", None)) in self._ran
                if has_run or (self._attributes.get(name) is False and not name.startswith("__")):
                    self._class_attribute(kind, name, f"{kind.__name__}.{name}", location)

    def _function(self, function: types.FunctionType) -> None:
        source, code = self._source, function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if not is_users_file(code.co_filename):
            # A decorator's wrapper leads to the user's function.
            self._pending += [
                (x, name, None) for name, cell in cells.items() if callable(x := read_variable(cell, name))
            ]
        if id(code) not in self._ran:
            return
        self._functions_found.add(id(code))
        name, location = source.constant(function), Location(code.co_filename, code.co_firstlineno)
        self._guard(f"{name}.__code__", code, f"the code of {function.__name__}", location)
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(function, field):
                self._use(f"{name}.{field}", getattr(function, field), f"{function.__name__}.{field}", location)
        self._pending.append((function.__dict__ or None, f"the attributes of {function.__name__}", location))
        for path in self._closure_paths(code):
            if path.name != "__class__":
                self._follow(cells[path.name], path)

    def _closure_paths(self, code: types.CodeType) -> Iterator[Path]:
        """The paths from the closure variables of `code`, also in the functions inside it that ran."""
        yield from (path for path in reads_of(code, code.co_filename).paths if not path.is_global)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType) and id(inner) in self._ran:
                yield from (path for path in self._closure_paths(inner) if path.name in code.co_freevars)
