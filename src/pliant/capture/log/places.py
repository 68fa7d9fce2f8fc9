"""The places of an object that hold a value. Each can be read and written now, and as generated code."""

from __future__ import annotations

import collections
import contextvars
import gc
import types
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

from pliant.capture.boundary.source import Source
from pliant.capture.structures import MISSING

DICTS = (dict, collections.OrderedDict)
MAPPINGS = (*DICTS, types.MappingProxyType)
SEQUENCES = (list, tuple, collections.deque)
_BASES: tuple[type[Any], ...] = (collections.OrderedDict, dict, list, collections.deque, set, types.MappingProxyType)


def base_of(container: object) -> type[Any] | None:
    """The built-in container whose methods work on `container` whatever its own class overrides."""
    kind = type(container)
    return kind if kind in _BASES else next((base for base in _BASES if issubclass(kind, base)), None)


def namespace_of(kind: type) -> dict[str, object]:
    """The dict behind `vars(kind)`, which is quicker to read. It must not be written."""
    entries: dict[str, object] = gc.get_referents(vars(kind))[0]
    return entries


class Item(NamedTuple):
    """An entry of a dict, an item of a list or a deque, or a member of a set, which has the value `True`."""

    # As the trace has it, and as the example has it.
    key: Hashable
    real_key: Hashable
    # How generated code gets the key, or `None` if the call has made it, so that nothing outside can have it.
    expression: str | None = None
    is_run_time: bool = False

    def read(self, container: Any) -> object:
        base: Any = base_of(container)
        if base is set:
            return set.__contains__(container, self.real_key) or MISSING
        if base not in (list, collections.deque):
            return base.get(container, self.real_key, MISSING)
        try:
            return base.__getitem__(container, self.real_key)
        except IndexError:
            return MISSING

    def write(self, container: Any, value: object) -> None:
        base: Any = base_of(container)
        if base is set:
            (set.discard if value is MISSING else set.add)(container, self.key)
        elif value is MISSING:
            base.__delitem__(container, self.key)
        else:
            base.__setitem__(container, self.key, value)

    def fetch(self, source: Source, container: object, name: str) -> str:
        """An expression for the value, which raises if there is none."""
        base: Any = base_of(container)
        if base is set:
            return f"{source.call(set.__contains__, name, str(self.expression))} or {{}}[0]"
        if type(container) is base:
            return f"{name}[{self.expression}]"
        if type(container) is collections.defaultdict:
            return f"({name} if {self.expression} in {name} else {{}})[{self.expression}]"
        if issubclass(base, dict):
            return source.call(_present_entry, name, str(self.expression))
        return source.call(base.__getitem__, name, str(self.expression))

    def absence(self, source: Source, container: object, name: str) -> str:
        """A condition that holds if there is no value."""
        base: Any = base_of(container)
        if base in (list, collections.deque):
            length = source.call(base.__len__, name)
            return f"not -{length} <= {self.expression} < {length}"
        if type(container) is base:
            return f"{self.expression} not in {name}"
        return f"not {source.call(base.__contains__, name, str(self.expression))}"

    def label(self, owner: str) -> str:
        if type(self.real_key) is str and (not owner or owner.endswith(".")):
            return owner + self.real_key
        return f"{owner}[{self.real_key!r}]" if type(self.real_key) in (int, str) else f"{owner}[...]"


def _present_entry(container: dict[object, object], key: object) -> object:
    # Indexing would call `__missing__`.
    if (value := dict.get(container, key, MISSING)) is MISSING:
        raise KeyError(key)
    return value


class Field(NamedTuple):
    """An attribute that a built-in descriptor keeps: a slot, the contents of a cell, a member of a C structure."""

    descriptor: types.MemberDescriptorType | types.GetSetDescriptorType

    def read(self, owner: object) -> object:
        try:
            return self.descriptor.__get__(owner)
        except (AttributeError, ValueError):
            return MISSING

    def write(self, owner: object, value: object) -> None:
        if value is not MISSING:
            self.descriptor.__set__(owner, value)
        elif self.read(owner) is not MISSING:
            self.descriptor.__delete__(owner)

    def fetch(self, source: Source, owner: object, name: str) -> str:
        if type(owner) in (types.CellType, types.FunctionType):
            return f"{name}.{self.descriptor.__name__}"
        return source.call(self.descriptor.__get__, name)

    def absence(self, source: Source, owner: object, name: str) -> str:
        return f"{source.call(self.read, name)} is {source.constant(MISSING)}"

    def label(self, owner: str) -> str:
        return owner if self == CONTENTS else f"{owner}.{self.descriptor.__name__}"


class Member(NamedTuple):
    """An entry of a class's own namespace."""

    name: str

    def read(self, kind: type) -> object:
        return vars(kind).get(self.name, MISSING)

    def write(self, kind: type, value: object) -> None:
        if value is MISSING:
            type.__delattr__(kind, self.name)
        else:
            type.__setattr__(kind, self.name, value)

    def fetch(self, source: Source, kind: type, name: str) -> str:
        return f"{source.constant(namespace_of(kind))}[{source.literal(self.name)}]"

    def absence(self, source: Source, kind: type, name: str) -> str:
        return f"{source.literal(self.name)} not in {source.constant(namespace_of(kind))}"

    def label(self, owner: str) -> str:
        return f"{owner}.{self.name}"


class ContextValue(NamedTuple):
    """The value of a context variable, or its own default."""

    def read(self, variable: contextvars.ContextVar[object]) -> object:
        try:
            return variable.get()
        except LookupError:
            return MISSING

    def write(self, variable: contextvars.ContextVar[object], value: object) -> None:
        variable.set(value)

    def fetch(self, source: Source, variable: object, name: str) -> str:
        return f"{name}.get()"

    def absence(self, source: Source, variable: object, name: str) -> str:
        return f"{source.call(self.read, name)} is {source.constant(MISSING)}"

    def label(self, owner: str) -> str:
        return owner


Place: TypeAlias = Item | Field | Member | ContextValue

CONTENTS = Field(vars(types.CellType)["cell_contents"])
