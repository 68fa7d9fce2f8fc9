"""Remember the Python state that some closures can reach, to see what they change and to undo it.

A region's code runs while it is traced, whether or not the program would run it, and maybe several times. So each
variable, attribute and item that it changes must become a result of the region, and have its old value back meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pliant.capture.bytecode import nested_code
from pliant.capture.region_values import is_same
from pliant.capture.user_code import is_users_class, is_users_function, is_users_module
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.core.watching import Watched, Watcher
from pliant.graph.region_tracer import CaptureError

# Arrays are compared by their bytes, and larger ones than this are taken to be data that is only read.
_ARRAY_BYTES_LIMIT = 1 << 20


class _Unbound:
    def __repr__(self) -> str:
        return "unset"


UNBOUND: Any = _Unbound()


class Holder:
    """Something mutable, seen as values under keys."""

    def __init__(self, target: Any, name: str) -> None:
        self.target = target
        self.name = name
        self.before = self.contents()

    def contents(self) -> dict[Any, Any]:
        """What it holds now."""
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        """Store a value, or delete one if it is `UNBOUND`."""
        raise NotImplementedError

    def name_of(self, key: Any) -> str:
        """An expression for the value under `key`."""
        return f"{self.name}[{key!r}]"

    def changes(self) -> dict[Any, Any]:
        """The values that differ from those at the start."""
        now = self.contents()
        pairs = ((key, now.get(key, UNBOUND)) for key in {**self.before, **now})
        return {key: value for key, value in pairs if not is_same(self.before.get(key, UNBOUND), value)}

    def restore(self) -> None:
        """Undo every change."""
        for key in self.changes():
            self.put(key, self.before.get(key, UNBOUND))


class _Cell(Holder):
    def contents(self) -> dict[Any, Any]:
        with contextlib.suppress(ValueError):
            return {None: self.target.cell_contents}
        return {}

    def put(self, key: Any, value: Any) -> None:
        if value is UNBOUND:
            del self.target.cell_contents
        else:
            self.target.cell_contents = value

    def name_of(self, key: Any) -> str:
        return self.name


class _Dictionary(Holder):
    def contents(self) -> dict[Any, Any]:
        return dict(dict.items(self.target))

    def put(self, key: Any, value: Any) -> None:
        if value is UNBOUND:
            self.target.pop(key, None)
        else:
            self.target[key] = value


class _Namespace(_Dictionary):
    """The attributes of an object, or the globals of a module. Of those, only the `keys` that code mentions."""

    def __init__(self, target: dict[str, Any], name: str, keys: Iterable[str] | None = None) -> None:
        self.keys = keys
        super().__init__(target, name)

    def contents(self) -> dict[Any, Any]:
        keys = self.target if self.keys is None else self.keys
        return {key: self.target[key] for key in keys if key in self.target}

    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.name else key


class _Attributes(Holder):
    """The attributes of a class, or those that an object keeps in slots."""

    def contents(self) -> dict[Any, Any]:
        if isinstance(self.target, type):
            return dict(vars(self.target))
        members = (item for kind in type(self.target).__mro__ for item in vars(kind).items())
        slots = (name for name, member in members if isinstance(member, types.MemberDescriptorType))
        return {name: getattr(self.target, name) for name in slots if hasattr(self.target, name)}

    def put(self, key: Any, value: Any) -> None:
        if value is UNBOUND:
            delattr(self.target, key)
        else:
            setattr(self.target, key, value)

    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}"


class ListHolder(Holder):
    """A list. Its keys are the positions that it had at the start."""

    def __init__(self, target: list[Any], name: str) -> None:
        self.length = len(target)
        super().__init__(target, name)

    def contents(self) -> dict[Any, Any]:
        return dict(enumerate(self.target[: self.length]))

    def put(self, key: Any, value: Any) -> None:
        self.target[key] = value

    def changes(self) -> dict[Any, Any]:
        if len(self.target) < self.length:
            raise CaptureError(
                f"items are removed from the list {self.name}; a captured branch or loop can only append"
            )
        return super().changes()

    def restore(self) -> None:
        self.target[:] = self.before.values()


class _Whole(Holder):
    """A set, a queue or an array: a change to one can be undone, but not captured."""

    def contents(self) -> dict[Any, Any]:
        return {None: self.target.tobytes()} if isinstance(self.target, np.ndarray) else dict(enumerate(self.target))

    def changes(self) -> dict[Any, Any]:
        if super().changes():
            kind = type(self.target).__name__
            raise CaptureError(f"the {kind} {self.name} changes, which cannot be captured; use a tensor or a list")
        return {}

    def restore(self) -> None:
        if super().changes() and isinstance(self.target, np.ndarray):
            self.target[...] = np.frombuffer(self.before[None], self.target.dtype).reshape(self.target.shape)
        elif super().changes():
            self.target.clear()
            (self.target.update if isinstance(self.target, set) else self.target.extend)(self.before.values())


class Slot(NamedTuple):
    """One variable, attribute or item."""

    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        """How an error refers to it."""
        name = self.holder.name_of(self.key)
        return "the value returned" if name == "<result>" else f"`{name}`"

    @property
    def before(self) -> Any:
        """Its value at the start."""
        return self.holder.before.get(self.key, UNBOUND)

    def put(self, value: Any) -> None:
        """Give it a value."""
        self.holder.put(self.key, value)


class _ReadsBeforeWrites:
    """A watcher for a region. An attribute that one assigns may keep its old value, so the trace depends on that."""

    def __init__(self, watcher: Watcher) -> None:
        self.created = watcher.created
        self.reading = watcher.reading
        self._writing = watcher.writing

    def writing(self, owner: Watched, name: str) -> None:
        self.reading(owner, name)
        self._writing(owner, name)


class Snapshot:
    """Everything mutable of the user's that can be reached from `roots`."""

    def __init__(self, *roots: Any) -> None:
        self.holders: list[Holder] = []
        self.iterators: list[str] = []
        self.tensors: list[Tensor] = []
        self._seen: dict[Any, Any] = {}
        pending: deque[tuple[Any, str]] = deque((root, "") for root in roots)
        while pending:
            value, name = pending.popleft()
            if isinstance(value, Tensor):
                self.tensors.append(value)
            elif id(value) not in self._seen and not isinstance(value, int | float | str):
                self._seen[id(value)] = value
                pending.extend(self._visit(value, name))

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    def changes(self) -> dict[Slot, Any]:
        """The new value of each slot that has one."""
        return {Slot(holder, key): value for holder in self.holders for key, value in holder.changes().items()}

    def lists(self) -> list[ListHolder]:
        """Every list."""
        return [holder for holder in self.holders if isinstance(holder, ListHolder)]

    def appended(self) -> dict[ListHolder, list[Any]]:
        """The new items of each list that has grown."""
        return {holder: holder.target[holder.length :] for holder in self.lists() if len(holder.target) > holder.length}

    def restore(self) -> None:
        """Undo every change."""
        for holder in self.holders:
            holder.restore()

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Undo what the block changes."""
        try:
            with setting(watcher=state.watcher and _ReadsBeforeWrites(state.watcher)):
                yield
        finally:
            self.restore()

    def refuse_iterators(self) -> None:
        """Raise if an iterator is within reach, since taking an item from it could not be undone."""
        if self.iterators:
            raise CaptureError(
                f"the iterator {self.iterators[0]} cannot be used in a captured branch or loop; use a list"
            )

    def _hold(self, holder: Holder) -> Iterator[tuple[Any, str]]:
        self.holders.append(holder)
        return ((value, holder.name_of(key)) for key, value in holder.before.items())

    def _visit(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        """Remember the state of `value`, and yield what it leads to."""
        if isinstance(value, types.FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            yield from ((value.__self__, name), (getattr(value, "__func__", None), name))
        elif isinstance(value, functools.partial):
            yield (value.func, value.args, value.keywords), name
        elif isinstance(value, staticmethod | classmethod | property):
            yield getattr(value, "__func__", None) or getattr(value, "fget", None), name
        elif isinstance(value, tuple):
            yield from ((item, f"{name}[{position}]") for position, item in enumerate(value))
        elif isinstance(value, Iterator):
            self.iterators.append(name)
        elif (kind := _holder_for(value)) is not None:
            yield from self._hold(kind(value, name))
        elif isinstance(value, type):
            if is_users_class(value):
                yield from self._hold(_Attributes(value, value.__name__))
                yield value.__mro__, name
        elif _has_user_attributes(value):
            yield from self._hold(_Attributes(value, name)) if hasattr(type(value), "__slots__") else ()
            yield from self._hold(_Namespace(vars(value), name)) if hasattr(value, "__dict__") else ()
            yield type(value), name

    def _visit_function(self, function: types.FunctionType) -> Iterator[tuple[Any, str]]:
        # The closures of this package are how a loop reaches the user's.
        if is_users_function(function) or function.__globals__.get("__package__") == __package__:
            yield from zip(function.__closure__ or (), function.__code__.co_freevars)
        if not is_users_function(function):
            yield getattr(function, "__wrapped__", None), function.__name__
            return
        yield (function.__defaults__, function.__kwdefaults__), f"a default of {function.__name__}"
        names = {name for code in nested_code(function.__code__) for name in code.co_names}
        modules = [function.__globals__.get(name) for name in names]
        namespaces = [vars(m) for m in modules if isinstance(m, types.ModuleType) and is_users_module(m)]
        for namespace in (function.__globals__, *namespaces):
            keys = sorted(name for name in names if (id(namespace), name) not in self._seen)
            self._seen.update({(id(namespace), name): namespace for name in keys})
            yield from self._hold(_Namespace(namespace, "", keys))


def _holder_for(value: Any) -> Callable[[Any, str], Holder] | None:
    if isinstance(value, np.ndarray):
        return _Whole if value.nbytes <= _ARRAY_BYTES_LIMIT and not value.dtype.hasobject else None
    kinds = ((types.CellType, _Cell), (dict, _Dictionary), (list, ListHolder), (set | deque | bytearray, _Whole))
    return next((holder for kind, holder in kinds if isinstance(value, kind)), None)


def _has_user_attributes(value: Any) -> bool:
    """Whether `value` is an instance of a user's class, or one of the library classes that hold users' values."""
    return isinstance(value, Watched | types.SimpleNamespace) or is_users_class(type(value))
