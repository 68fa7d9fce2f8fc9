"""Take apart and rebuild the containers in which arguments and results are nested."""

from __future__ import annotations

import collections
import dataclasses
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from pliant.core.watching import Watched


class Layout(NamedTuple):
    """A container without its items. A sequence's keys are its positions."""

    kind: type
    keys: tuple[Any, ...]
    default_factory: Any = None

    def label(self, key: Any) -> str:
        """How Python code reaches one item."""
        return f"[{key!r}]" if issubclass(self.kind, tuple | list | dict) else f".{key}"

    def build(self, items: Sequence[Any]) -> Any:
        """A container of this layout. Constructors do not run again: they may check or convert the items."""
        kind = self.kind
        if issubclass(kind, tuple):
            is_struct_sequence = hasattr(kind, "n_sequence_fields")
            return kind(items) if is_struct_sequence else tuple.__new__(kind, items)
        container = kind.__new__(kind)
        if isinstance(container, collections.defaultdict):
            container.default_factory = self.default_factory
        self.fill(container, items)
        return container

    def fill(self, container: Any, items: Sequence[Any]) -> None:
        """Replace the contents of a mutable container."""
        if isinstance(container, list):
            container[:] = items
        elif isinstance(container, dict):
            container.clear()
            for key, item in zip(self.keys, items):
                container[key] = item
        else:
            getattr(container, "__dict__", {}).clear()
            for key, item in zip(self.keys, items):
                object.__setattr__(container, key, item)


def is_container(value: Any) -> bool:
    """Whether `value` is a tuple, list, dict, dataclass or namespace."""
    kind = type(value)
    if issubclass(kind, tuple | list | dict | types.SimpleNamespace):
        return True
    return dataclasses.is_dataclass(kind) and not issubclass(kind, Watched)


def take_apart(container: Any) -> tuple[Layout, list[Any]]:
    """The layout and the items of a container, or the attributes of any other object."""
    kind = type(container)
    if isinstance(container, tuple | list):
        return Layout(kind, tuple(range(len(container)))), list(container)
    if isinstance(container, dict):
        factory = container.default_factory if isinstance(container, collections.defaultdict) else None
        return Layout(kind, tuple(container), factory), list(container.values())
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    names = [name for name in dict.fromkeys((*fields, *getattr(container, "__dict__", ()))) if hasattr(container, name)]
    return Layout(kind, tuple(names)), [getattr(container, name) for name in names]


def items_if_laid_out(container: Any, layout: Layout) -> list[Any] | None:
    """The items of `container` if it has `layout`."""
    if type(container) is not layout.kind:
        return None
    found, items = take_apart(container)
    return items if found == layout else None
