"""Take apart the objects that a call makes, and put them together again, without running any of their code."""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from pliant.capture.log.places import CONTENTS, Field, base_of
from pliant.capture.log.values import Choice, Deferred, View
from pliant.capture.origins import is_built_in

_Class = TypeVar("_Class", bound=type)
_Result = TypeVar("_Result")

_MEMBERS = (types.MemberDescriptorType, types.GetSetDescriptorType)
# The classes written in C whose whole state is in their items, these fields and their `__dict__`.
_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((object, tuple, list, dict, set, frozenset, collections.deque, collections.OrderedDict), ()),
    **dict.fromkeys((types.SimpleNamespace, slice, types.MethodType, functools.partial), ()),
    collections.defaultdict: ("default_factory",),
    types.CellType: (CONTENTS.descriptor.__name__,),
}
_CONSTRUCTOR_FIELDS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
}


def _cached_by_class(function: Callable[[type], _Result]) -> Callable[[type], _Result]:
    return functools.lru_cache(maxsize=1024)(function)


def made_of_its_fields(kind: _Class) -> _Class:
    """Let a dataclass whose instances never change be taken apart into the arguments of its constructor."""
    _CONSTRUCTOR_FIELDS[kind] = tuple(field.name for field in dataclasses.fields(kind))
    return kind


made_of_its_fields(Choice)
made_of_its_fields(Deferred)
made_of_its_fields(View)


def built_in_base(kind: type) -> type[Any]:
    """The nearest class written in C that `kind` extends."""
    return next(base for base in kind.__mro__ if is_built_in(base))


@_cached_by_class
def _fields_of(kind: type) -> tuple[Field, ...] | None:
    base = built_in_base(kind)
    if issubclass(base, BaseException):
        own = [vars(BaseException)["args"]]
    elif base in _FIELDS or hasattr(base, "n_sequence_fields"):
        own = [vars(base)[name] for name in _FIELDS.get(base, ())]
    else:
        return None
    slots = (member for each in kind.__mro__ if "__slots__" in vars(each) for member in vars(each).values())
    return tuple(map(Field, [*own, *(member for member in slots if type(member) is types.MemberDescriptorType)]))


@_cached_by_class
def dict_field(kind: type) -> Field | None:
    """Where instances keep their attributes."""
    found = (vars(base).get("__dict__") for base in kind.__mro__)
    return next((Field(each) for each in found if isinstance(each, _MEMBERS)), None)


class Form(NamedTuple):
    """An object without its parts, which are its items, then its fields, then the dict of its attributes."""

    kind: type[Any]
    length: int = 0
    # Those of a dict. The members of a set are its items.
    keys: tuple[object, ...] = ()
    maxlen: int | None = None

    @property
    def is_mutable(self) -> bool:
        """Whether `shell` and `fill` make one. If not, only `build` does."""
        return not issubclass(self.kind, (tuple, frozenset, *_CONSTRUCTOR_FIELDS))

    def is_like(self, other: Form) -> bool:
        """Whether the parts of two objects correspond. A key may be a tensor, which `==` would compare."""
        pairs = zip(self.keys, other.keys)
        are_alike = all(a is b or (type(a) is type(b) and type(a) in (int, str, tuple) and a == b) for a, b in pairs)
        return self._replace(keys=()) == other._replace(keys=()) and are_alike

    def shell(self) -> Any:
        """An empty object."""
        base = built_in_base(self.kind)
        shell = base.__new__(self.kind)  # type: ignore[call-overload]
        if base is collections.deque:
            collections.deque.__init__(shell, (), self.maxlen)
        return shell

    def fill(self, target: Any, parts: Sequence[Any]) -> None:
        """Replace whatever can be changed of `target`."""
        base: Any = base_of(target)
        if base is not None:
            base.clear(target)
            if issubclass(base, dict):
                for key, part in zip(self.keys, parts):
                    base.__setitem__(target, key, part)
            else:
                (set.update if base is set else base.extend)(target, parts[: self.length])
        for place, part in zip(_fields_of(self.kind) or (), parts[self.length :]):
            place.write(target, part)
        if (own := _own_dict(self.kind)) is not None and own.read(target) is not parts[-1]:
            if isinstance(target, types.SimpleNamespace):
                vars(target).update(parts[-1])
            else:
                own.write(target, parts[-1])

    def build(self, parts: Sequence[Any]) -> Any:
        """A new object."""
        kind = self.kind
        if kind is functools.partial:
            return kind(parts[0], *parts[1], **parts[2])
        if kind in _CONSTRUCTOR_FIELDS:
            return kind(*parts)
        if hasattr(kind, "n_sequence_fields"):
            return kind(parts)
        made = self.shell() if self.is_mutable else built_in_base(kind).__new__(kind, parts[: self.length])
        self.fill(made, parts)
        return made


def has_shell(kind: type) -> bool:
    """Whether an empty instance can be made, and all of its state is in its parts."""
    return Form(kind).is_mutable and _fields_of(kind) is not None


def _own_dict(kind: type) -> Field | None:
    return None if kind in _CONSTRUCTOR_FIELDS else dict_field(kind)


def take_apart(value: Any) -> tuple[Form, list[object]] | None:
    """The form and the parts of an object, or `None` if some of its state is hidden in C."""
    kind = type(value)
    if kind is tuple or kind is list:
        return Form(kind, len(value)), list(value)
    if kind in _CONSTRUCTOR_FIELDS:
        return Form(kind), [getattr(value, name) for name in _CONSTRUCTOR_FIELDS[kind]]
    if (fields := _fields_of(kind)) is None or issubclass(kind, functools.partial):
        return None
    base = built_in_base(kind)
    keys: tuple[object, ...] = ()
    if issubclass(base, dict):
        keys = tuple(base.__iter__(value))
        parts = [dict.__getitem__(value, key) for key in keys]
    else:
        parts = list(base.__iter__(value)) if hasattr(base, "__iter__") else []
    form = Form(kind, len(parts), keys, value.maxlen if base is collections.deque else None)
    parts += [place.read(value) for place in fields]
    if (place := _own_dict(kind)) is not None:
        parts.append(place.read(value))
    return form, parts
