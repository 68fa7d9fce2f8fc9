"""Compare Python values, and take apart and rebuild the containers in which they are nested."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
import types
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from pliant.capture.origins import is_model
from pliant.ops.placement import Device
from pliant.sizes import SymInt

# Types whose instances stand for a value, so that an equal one is as good as the same one.
_VALUE_TYPES = (
    int,
    str,
    bytes,
    range,
    frozenset,
    np.dtype,
    os.PathLike,
    Device,
    Fraction,
    re.Pattern,
    types.MethodType,
    types.BuiltinMethodType,
)
_FLOAT_TYPES = (float, complex, np.generic)


class _Missing:
    def __repr__(self) -> str:
        return "unset"


# The value of a variable, an attribute or an entry that is not there.
MISSING: Any = _Missing()


def is_value(value: Any) -> bool:
    """Whether some other object could be the same as `value`."""
    return type(value) is not bool and issubclass(type(value), (tuple, slice, *_VALUE_TYPES, *_FLOAT_TYPES))


def is_same(value: Any, known: Any) -> bool:
    """Whether two values are certain to be interchangeable, so that a trace that saw one is right for the other."""
    kind = type(known)
    if value is known or type(value) is not kind:
        return value is known
    if kind is SymInt:
        return value.expression is known.expression
    if issubclass(kind, tuple):
        return len(value) == len(known) and all(map(is_same, value, known))
    if kind is slice:
        return is_same((value.start, value.stop, value.step), (known.start, known.stop, known.step))
    if issubclass(kind, _FLOAT_TYPES):
        # As text, NaN equals itself and the two zeros differ.
        return repr(value) == repr(known)
    return issubclass(kind, _VALUE_TYPES) and value == known


def slot_names(kind: type) -> list[str]:
    """The attributes for which a class and its bases declare slots, unless a property hides them."""
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return [name for name, each in members if type(each) is types.MemberDescriptorType and getattr(kind, name) is each]


class Layout(NamedTuple):
    """A container without its items, which are its entries and then its attributes."""

    kind: type
    # A sequence's keys are its positions. Those of anything but a tuple, list or dict are its attributes.
    keys: tuple[Any, ...]
    default_factory: Any = None
    # What an instance of a subclass of tuple, list or dict has besides its entries. `None` if they are the same.
    attributes: tuple[str, ...] | None = ()

    def label(self, key: object) -> str:
        """How Python code reaches the item under one of `keys`."""
        return f"[{key!r}]" if issubclass(self.kind, tuple | list | dict) else f".{key}"

    def build(self, items: Sequence[Any]) -> Any:
        """A container of this layout. Constructors do not run again: they may check or convert the items."""
        kind = self.kind
        if hasattr(kind, "n_sequence_fields"):
            return kind(items)
        container = tuple.__new__(kind, items[: len(self.keys)]) if issubclass(kind, tuple) else kind.__new__(kind)
        if isinstance(container, collections.defaultdict):
            container.default_factory = self.default_factory
        if self.attributes is None:
            object.__setattr__(container, "__dict__", container)
        self.fill(container, items)
        return container

    def fill(self, container: Any, items: Sequence[Any]) -> None:
        """Replace whatever can be changed of the contents of a container."""
        if self.attributes:
            vars(container).update(zip(self.attributes, items[len(self.keys) :]))
        if isinstance(container, list):
            container[:] = items[: len(self.keys)]
        elif isinstance(container, dict):
            container.clear()
            for key, item in zip(self.keys, items):
                container[key] = item
        elif not isinstance(container, tuple):
            getattr(container, "__dict__", {}).clear()
            for key, item in zip(self.keys, items):
                object.__setattr__(container, key, item)


def is_container(value: Any) -> bool:
    """Whether `value` is a tuple, list, dict, dataclass or namespace."""
    kind = type(value)
    if issubclass(kind, tuple | list | dict | types.SimpleNamespace):
        return True
    return dataclasses.is_dataclass(kind) and not is_model(kind)


def take_apart(container: Any) -> tuple[Layout, list[Any]]:
    """The layout and the items of a container, or the attributes of any other object."""
    kind = type(container)
    if isinstance(container, tuple | list | dict):
        keys = tuple(container if isinstance(container, dict) else range(len(container)))
        items = list(container.values() if isinstance(container, dict) else container)
        factory = container.default_factory if isinstance(container, collections.defaultdict) else None
        attributes = vars(container) if kind.__dictoffset__ else {}
        if attributes is container:
            return Layout(kind, keys, factory, None), items
        return Layout(kind, keys, factory, tuple(attributes)), [*items, *attributes.values()]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else slot_names(kind)
    names = [name for name in dict.fromkeys((*fields, *getattr(container, "__dict__", ()))) if hasattr(container, name)]
    return Layout(kind, tuple(names)), [getattr(container, name) for name in names]


def leaves(value: Any) -> list[Any]:
    """Everything inside nested containers, in order."""
    return [leaf for item in take_apart(value)[1] for leaf in leaves(item)] if is_container(value) else [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested containers, with `function` applied to everything else in them."""
    if not is_container(value):
        return function(value)
    layout, items = take_apart(value)
    return layout.build([map_leaves(function, item) for item in items])
