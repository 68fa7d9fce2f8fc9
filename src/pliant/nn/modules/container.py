"""Modules that hold other modules or parameters, as a list or a dict does."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from pliant.core.tensor import Tensor
from pliant.nn.modules.module import Module
from pliant.nn.parameter import Parameter


class _Container(Module):
    """Keeps its entries as its submodules, in order."""

    def _entries(self) -> Mapping[str, Any]:
        return self._modules

    def _store(self, name: str, value: Any) -> None:
        self.add_module(name, value)

    def __len__(self) -> int:
        return len(self._entries())


class _ParameterContainer(_Container):
    """Keeps its entries as attributes, since they may be any objects. A tensor becomes a parameter."""

    _names: tuple[str, ...] = ()

    def _entries(self) -> Mapping[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def _store(self, name: str, value: Any) -> None:
        if name not in self._names and hasattr(self, name):
            raise KeyError(f"{type(self).__name__}: attribute {name!r} already exists; choose another key")
        is_plain_tensor = isinstance(value, Tensor) and not isinstance(value, Parameter)
        setattr(self, name, Parameter(value) if is_plain_tensor else value)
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
    """List operations. Entries are named by position, and renamed when they move."""

    def _of(self, entries: Mapping[str, Any]) -> Any:
        """A container of the same kind. It is not of a user's subclass, whose constructor is unknown."""
        return (ParameterList if isinstance(self, ParameterList) else ModuleList)(entries.values())

    def _name_at(self, index: int) -> str:
        names = list(self._entries())
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"{type(self).__name__}: index {index} is out of range for {len(names)} entries")
        return names[index]

    def _replace_all(self, values: Iterable[Any]) -> None:
        for name in list(self._entries()):
            delattr(self, name)
        self.extend(values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries().values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._of(dict(list(self._entries().items())[index]))
        return self._entries()[self._name_at(index)]

    def __setitem__(self, index: int, value: Any) -> None:
        self._store(self._name_at(index), value)

    def __delitem__(self, index: int | slice) -> None:
        values = list(self)
        del values[index]
        self._replace_all(values)

    def __add__(self, other: Iterable[Any]) -> Any:
        return self._of({}).extend(self).extend(other)

    def __iadd__(self, other: Iterable[Any]) -> Self:
        return self.extend(other)

    def append(self, value: Any) -> Self:
        """Add an entry at the end."""
        self._store(str(len(self)), value)
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        """Add entries at the end."""
        if isinstance(values, Tensor):
            raise TypeError(f"{type(self).__name__}: expected an iterable of entries, not one tensor; put it in a list")
        for value in list(values):
            self.append(value)
        return self

    def insert(self, index: int, value: Any) -> Self:
        """Add an entry before position `index`."""
        values = list(self.append(value))
        values.insert(index, values.pop())
        self._replace_all(values)
        return self

    def pop(self, key: int | slice) -> Any:
        """Remove what stands at `key`, and return it."""
        value = self[key]
        del self[key]
        return value


class _Dict(_Container):
    """Dict operations."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __contains__(self, key: str) -> bool:
        return key in self._entries()

    def __getitem__(self, key: str) -> Any:
        return self._entries()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._store(key, value)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> Any:
        """The keys, in the order in which they were added."""
        return self._entries().keys()

    def values(self) -> Any:
        """The entries."""
        return self._entries().values()

    def items(self) -> Any:
        """Pairs of a key and its entry."""
        return self._entries().items()

    def get(self, key: str, default: Any = None) -> Any:
        """The entry of `key`, or `default`."""
        return self._entries().get(key, default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """The entry of `key`, which is first set to `default` if there is none."""
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: str) -> Any:
        """Remove the entry of `key`, and return it."""
        value = self[key]
        delattr(self, key)
        return value

    def clear(self) -> None:
        """Remove every entry."""
        for key in list(self):
            del self[key]

    def update(self, entries: Any) -> None:
        """Add or replace entries, from a mapping or from pairs."""
        for key, value in dict(entries).items():
            self[key] = value


class Sequential(_List):
    """Calls its modules in turn, each on the result of the one before. One dict of them gives them names."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _of(self, entries: Mapping[str, Any]) -> Sequential:
        return Sequential(entries)

    def __mul__(self, count: int) -> Sequential:
        return Sequential(*list(self) * count)

    __rmul__ = __mul__

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List):
    """A list of submodules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)


class ModuleDict(_Dict):
    """A dict of submodules."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterList(_ParameterContainer, _List):
    """A list of parameters."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class ParameterDict(_ParameterContainer, _Dict):
    """A dict of parameters."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        # PyTorch sorts a plain dict, and an optimizer's saved state relies on the order of parameters.
        self.update(sorted(parameters.items()) if type(parameters) is dict else parameters or ())
