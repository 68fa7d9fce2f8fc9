"""Modules that hold other modules or parameters, as a list or a dict does."""

from __future__ import annotations

import itertools
import operator
from collections import OrderedDict
from collections.abc import Collection, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from pliant.core.tensor import Tensor
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter

Entries = Mapping[str, object] | Iterable[tuple[str, object]]


class _Container(Module):
    """Keeps its entries as its submodules, in order."""

    def _entry_names(self) -> Collection[str]:
        return self._modules

    def _entry_named(self, name: str) -> Any:
        return self._modules[name]

    def _entries(self) -> Mapping[str, Any]:
        return self._modules

    def _store(self, name: str, value: Any) -> None:
        self.add_module(name, value)

    def __len__(self) -> int:
        return len(self._entry_names())


class _ParameterContainer(_Container):
    """Keeps its entries as attributes, since they may be any objects. A tensor becomes a parameter."""

    _names: tuple[str, ...] = ()

    def _entry_names(self) -> Collection[str]:
        return self._names

    def _entry_named(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return getattr(self, name)

    def _entries(self) -> Mapping[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def _store(self, name: str, value: object) -> None:
        if name not in self._names and hasattr(self, name):
            raise KeyError(f"{type(self).__name__}: attribute {name!r} already exists; choose another key")
        if isinstance(value, Tensor) and not isinstance(value, Parameter):
            value = Parameter(value)
        setattr(self, name, value)
        if name not in self._names:
            self._names += (name,)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._names = tuple(other for other in self._names if other != name)

    def extra_repr(self) -> str:
        described = {
            name: f"Parameter of {value.dtype}, shape {tuple(value.shape)}" if isinstance(value, Tensor) else value
            for name, value in self._entries().items()
        }
        return "\n".join(f"({name}): {text}" for name, text in described.items())


class _List(_Container):
    """The operations that all lists have. Entries are named by position."""

    def _of(self, entries: Mapping[str, Any]) -> Any:
        """A container of the same kind. It is not of a user's subclass, whose constructor is unknown."""
        raise NotImplementedError

    def _name_at(self, index: int) -> str:
        names = list(self._entry_names())
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(names)} entries")
        return names[index]

    def _append_entries(self, values: Iterable[object]) -> Self:
        if isinstance(values, Tensor):
            raise TypeError(f"{type(self).__name__}: expected an iterable of entries, not one tensor; put it in a list")
        # A slice of a `Sequential` keeps its names, so the one that comes next may be taken.
        names = (name for name in map(str, itertools.count(len(self))) if name not in self._entry_names())
        for value in list(values):
            self._store(next(names), value)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries().values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._of({name: self._entry_named(name) for name in list(self._entry_names())[index]})
        return self._entry_named(self._name_at(index))

    def __setitem__(self, index: int, value: object) -> None:
        self._store(self._name_at(index), value)

    def __iadd__(self, other: Iterable[object]) -> Self:
        return self._append_entries(other)


class _ModuleSequence(_List):
    """A list of modules, which are renamed when they move."""

    def _replace_all(self, modules: Iterable[Module]) -> None:
        for name in list(self._entry_names()):
            delattr(self, name)
        self._append_entries(modules)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._replace_all(modules)

    def __add__(self, other: Iterable[Module]) -> Any:
        return self._of({})._append_entries((*self, *other))

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        return self._append_entries((module,))

    def insert(self, index: int, module: Module) -> Self:
        """Add a module before position `index`."""
        modules = list(self)
        modules.insert(index, module)
        # Appending refuses what is not a module before anything has been removed.
        self._append_entries((module,))._replace_all(modules)
        return self

    def pop(self, key: int | slice) -> Any:
        """Remove what stands at `key`, and return it."""
        removed = self[key]
        del self[key]
        return removed


class _Dict(_Container):
    """The operations that both dicts have."""

    def _store_entries(self, entries: Entries) -> None:
        for key, value in dict(entries).items():
            self[key] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry_names())

    def __contains__(self, key: str) -> bool:
        return key in self._entry_names()

    def __getitem__(self, key: str) -> Any:
        return self._entry_named(key)

    def __setitem__(self, key: str, value: object) -> None:
        self._store(key, value)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> KeysView[str]:
        """The keys, in the order in which they were added."""
        return self._entries().keys()

    def values(self) -> ValuesView[Any]:
        """The entries."""
        return self._entries().values()

    def items(self) -> ItemsView[str, Any]:
        """Pairs of a key and its entry."""
        return self._entries().items()

    def pop(self, key: str) -> Any:
        """Remove the entry of `key`, and return it."""
        value = self[key]
        delattr(self, key)
        return value

    def clear(self) -> None:
        """Remove every entry."""
        for key in list(self):
            del self[key]


class Sequential(_ModuleSequence):
    """Calls its modules in turn, each on the result of the one before. One dict of them gives them names."""

    def __init__(self, *args: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(args) == 1 and isinstance(args[0], Mapping):
            for name, module in args[0].items():
                self.add_module(name, module)
        else:
            self._append_entries(args)

    def _of(self, entries: Mapping[str, Any]) -> Sequential:
        return Sequential(entries)

    def __mul__(self, count: int) -> Sequential:
        return Sequential(*list(self) * count)

    __rmul__ = __mul__

    def extend(self, sequential: Iterable[Module]) -> Self:
        """Add modules at the end."""
        return self._append_entries(sequential)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_ModuleSequence):
    """A list of submodules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self._append_entries(() if modules is None else modules)

    def _of(self, entries: Mapping[str, Any]) -> ModuleList:
        return ModuleList(entries.values())

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end."""
        return self._append_entries(modules)


class ModuleDict(_Dict):
    """A dict of submodules."""

    def __init__(self, modules: Entries | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)

    def update(self, modules: Entries) -> None:
        """Add or replace modules, from a mapping or from pairs."""
        self._store_entries(modules)


class ParameterList(_ParameterContainer, _List):
    """A list of parameters."""

    def __init__(self, values: Iterable[object] | None = None) -> None:
        super().__init__()
        self._append_entries(() if values is None else values)

    def _of(self, entries: Mapping[str, Any]) -> ParameterList:
        return ParameterList(entries.values())

    def append(self, value: object) -> Self:
        """Add an entry at the end."""
        return self._append_entries((value,))

    def extend(self, values: Iterable[object]) -> Self:
        """Add entries at the end."""
        return self._append_entries(values)


class ParameterDict(_ParameterContainer, _Dict):
    """A dict of parameters."""

    def __init__(self, parameters: Entries | None = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def get(self, key: str, default: object = None) -> Any:
        """The entry of `key`, or `default`."""
        return self._entry_named(key) if key in self else default

    def setdefault(self, key: str, default: object = None) -> Any:
        """The entry of `key`, which is first set to `default` if there is none."""
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, parameters: Entries) -> None:
        """Add or replace entries, from a mapping or from pairs. Those of a plain dict are added in sorted order."""
        # PyTorch sorts them, and an optimizer's saved state relies on the order of parameters.
        if isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict):
            parameters = sorted(parameters.items())
        self._store_entries(parameters)
