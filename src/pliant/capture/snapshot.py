"""Remember mutable Python state, to see what some code changes in it and to undo that.

Traced code runs at other times than the program does, and maybe more than once. So whatever it changes has to be put
back, and to become something that the program does. `object_state` arranges that for a whole trace, and
`region_state` for an arm or a loop body.
"""

from __future__ import annotations

import array
import contextvars
import functools
import gc
import pickle
import random
import sys
import threading
import types
import weakref
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from pliant.capture.structures import MISSING, are_identical, is_same, slot_names
from pliant.capture.user_code import is_plain_object, is_users_class, is_users_function
from pliant.core.tensor import Tensor
from pliant.core.watching import Watched

# The key that stands for all the contents of a container.
WHOLE: Any = object()

# The commonest types of values that lead nowhere.
ATOMS = frozenset({bool, int, float, str, type(None)})

# Arrays are compared by their bytes, and larger ones than this are taken to be data that is only read.
_ARRAY_BYTES_LIMIT = 1 << 20

# The items of a longer container are taken to be such data too. The lengths of nested containers multiply.
_MOST_ITEMS = 2000

# The type of a function under `functools.cache` or `functools.lru_cache`.
CACHED_FUNCTION: Any = type(functools.cache(abs))

# Values that a search goes on to, each with an expression for it.
Leads = Iterator[tuple[Any, str]]


def fetch(container: Any, key: Any) -> Any:
    """An entry of a dict or a list, the value in a cell, or an attribute of anything else. It may be `MISSING`."""
    try:
        if isinstance(container, dict):
            return dict.get(container, key, MISSING)
        if isinstance(container, types.CellType):
            return container.cell_contents
        return container[key] if isinstance(container, list) else getattr(container, key, MISSING)
    except (IndexError, ValueError):
        return MISSING


def store(container: Any, key: Any, value: Any) -> None:
    """Make `fetch(container, key)` give `value`. With `WHOLE`, make the items of `value` the container's."""
    if key is WHOLE:
        _refill(container, value)
    elif isinstance(container, dict) and value is MISSING:
        container.pop(key, None)
    elif isinstance(container, dict | list):
        container[key] = value
    else:
        name = "cell_contents" if isinstance(container, types.CellType) else key
        # The user's own `__setattr__` has had its say while tracing, and that of a frozen class would refuse.
        assign: Any = setattr if isinstance(container, (type, threading.local)) else object.__setattr__
        if value is not MISSING:
            assign(container, name, value)
        elif fetch(container, key) is not MISSING:
            delattr(container, name)


def cached_results(function: Any) -> list[Any]:
    """What a cached function has remembered, among a few other objects. Only the garbage collector can tell."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    entries = [entry for part in parts if type(part) is dict for entry in part.values()]
    return [each for each in (*parts, *entries) if not isinstance(each, type | types.FunctionType)]


def _refill(container: Any, items: Collection[Any]) -> None:
    if isinstance(container, np.ndarray):
        container[...] = np.frombuffer(b"".join(items), container.dtype).reshape(container.shape)
    elif isinstance(container, dict):
        container.clear()
        for key, value in items:
            container[key] = value
    elif isinstance(container, set | deque):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
    else:
        del container[:]
        container.extend(items)


class Holder:
    """A dict, and its entries at the start. Subclasses see other mutable things as values under keys."""

    has_names = False  # whether the keys are variables or attributes

    def __init__(self, target: Any, name: str) -> None:
        self.target = target
        self.name = name
        self.before = self.contents()

    def contents(self) -> dict[Any, Any]:
        """What it holds now."""
        # An `OrderedDict` keeps its order apart from that of the dict under it.
        return dict((OrderedDict if isinstance(self.target, OrderedDict) else dict).items(self.target))

    def name_of(self, key: Any) -> str:
        """An expression for the value under `key`."""
        return self.name if key is WHOLE else f"{self.name}[{repr(key) if isinstance(key, str | int) else '...'}]"

    def changes(self) -> dict[Any, Any]:
        """The values that differ from those at the start. A dict whose keys have moved has changed as a whole."""
        before, now = self.before, self.contents()
        if are_identical(now.values(), before.values()) and list(now) == list(before):
            return {}
        if not self.has_names and list(now) != [key for key in {**before, **now} if key in now]:
            return {WHOLE: tuple(now.items())}
        pairs = ((key, now.get(key, MISSING)) for key in {**before, **now})
        return {key: value for key, value in pairs if not is_same(value, before.get(key, MISSING))}

    def undo(self, key: Any) -> None:
        """Undo one of the changes. Other keys are left alone, since another thread may be reading them."""
        target, before = self.target, self.before
        if key is WHOLE:
            store(target, key, before.items() if isinstance(target, dict) else before.values())
            return
        was_removed = isinstance(target, dict) and key in before and key not in target
        store(target, key, before.get(key, MISSING))
        if was_removed and not self.has_names and before.keys() <= target.keys():
            # The last of the removed entries is back, but not yet in its place.
            for each in before:
                target[each] = target.pop(each)


class Variables(Holder):
    """A cell or a dict of globals. With `keys`, only the variables of those names."""

    has_names = True

    def __init__(self, target: Any, keys: Collection[str] | None = None) -> None:
        self.keys = keys
        super().__init__(target, "")

    def contents(self) -> dict[Any, Any]:
        if self.keys is None:
            return super().contents()
        return {key: value for key in self.keys if (value := fetch(self.target, key)) is not MISSING}

    def name_of(self, key: Any) -> str:
        return key


class Attributes(Holder):
    """An object's `__dict__`, or an object that keeps its attributes in some other way."""

    has_names = True

    def contents(self) -> dict[Any, Any]:
        target = self.target
        if isinstance(target, dict):
            return super().contents()
        if isinstance(target, type | threading.local):
            return dict(vars(target))
        return {name: getattr(target, name) for name in slot_names(type(target)) if hasattr(target, name)}

    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}"


class ListHolder(Holder):
    """A list. One that has another length has changed as a whole."""

    def contents(self) -> dict[Any, Any]:
        return dict(enumerate(self.target))

    def changes(self) -> dict[Any, Any]:
        return super().changes() if len(self.target) == len(self.before) else {WHOLE: tuple(self.target)}


class _Whole(Holder):
    """A set, a queue or an array, which changes only as a whole."""

    def contents(self) -> dict[Any, Any]:
        return {0: self.target.tobytes()} if isinstance(self.target, np.ndarray) else dict(enumerate(self.target))

    def changes(self) -> dict[Any, Any]:
        return {WHOLE: tuple(self.contents().values())} if super().changes() else {}


class RandomState(_Whole):
    """One of Python's generators of random numbers, or one of NumPy's."""

    def contents(self) -> dict[Any, Any]:
        target = self.target
        if isinstance(target, random.Random):
            return {0: pickle.dumps(target.getstate())}
        return {0: pickle.dumps(target.get_state(legacy=False) if hasattr(target, "get_state") else target.state)}

    def undo(self, key: Any) -> None:
        target, before = self.target, pickle.loads(self.before[0])
        if isinstance(target, random.Random):
            target.setstate(before)
        elif hasattr(target, "set_state"):
            target.set_state(before)
        else:
            target.state = before


class Slot(NamedTuple):
    """One variable, attribute or item."""

    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        """How a message refers to it."""
        name = self.holder.name_of(self.key)
        return "the value returned" if name == "<result>" else f"`{name}`"

    @property
    def before(self) -> Any:
        """Its value at the start."""
        return self.holder.before.get(self.key, MISSING)

    def put(self, value: Any) -> None:
        """Give it a value."""
        store(self.holder.target, self.key, value)


class Snapshot:
    """Everything mutable of the user's that can be reached from some values, other than through globals.

    Unless it `is_complete`, it leaves out what lies inside the items of large containers.
    """

    def __init__(self, is_complete: bool) -> None:
        self.holders: list[Holder] = []
        self.iterators: list[str] = []
        self.tensors: list[Tensor] = []
        self.reached: dict[int, Any] = {}  # by identity
        self._is_complete = is_complete
        # For each item of a container, by identity, the product of the lengths of the containers around it.
        self._crowds: dict[int, int] = {}

    def include(self, *roots: tuple[Any, str]) -> None:
        """Remember the state of some values, each with an expression for it, and of what they lead to."""
        pending = deque(roots)
        while pending:
            value, name = pending.popleft()
            if isinstance(value, Tensor):
                self.tensors.append(value)
            elif id(value) not in self.reached and type(value) not in ATOMS:
                self.reached[id(value)] = value
                pending.extend(self._visit(value, name))

    def _hold(self, holder: Holder) -> Leads:
        self.holders.append(holder)
        if holder.has_names or self._searches(holder.target, holder.before.values()):
            yield from ((item, holder.name_of(key)) for key, item in holder.before.items() if type(item) not in ATOMS)

    def _searches(self, container: Any, items: Collection[Any]) -> bool:
        """Whether the search goes on to the items of a container."""
        if self._is_complete:
            return True
        crowd = self._crowds.get(id(container), 1) * len(items)
        if crowd <= _MOST_ITEMS:
            self._crowds.update(dict.fromkeys(map(id, items), crowd))
        return crowd <= _MOST_ITEMS

    def _visit(self, value: Any, name: str) -> Leads:
        """Remember the state of `value`, and yield what it leads to."""
        if isinstance(value, types.FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            yield from ((value.__self__, name), (getattr(value, "__func__", None), name))
        elif isinstance(value, functools.partial):
            yield (value.func, value.args, value.keywords), name
        elif isinstance(value, staticmethod | classmethod | property):
            yield getattr(value, "__func__", None) or getattr(value, "fget", None), name
        elif isinstance(value, weakref.ref):
            yield value(), name
        elif isinstance(value, contextvars.ContextVar):
            yield value.get(None), name
        elif isinstance(value, tuple):
            if self._searches(value, value):
                yield from ((item, f"{name}[{position}]") for position, item in enumerate(value))
        elif isinstance(value, Iterator):
            self.iterators.append(name)
        elif isinstance(value, types.CellType):
            yield from self._hold(Variables(value, [name]))
        elif isinstance(value, type):
            if is_users_class(value):
                yield from self._hold(Attributes(value, value.__name__))
                yield value.__mro__, name
        elif not isinstance(value, types.ModuleType):
            yield from self._visit_object(value, name)

    def _visit_object(self, value: Any, name: str) -> Leads:
        if isinstance(value, ChainMap | UserDict | UserList):
            # Their own code, which is not searched for names, keeps the entries there.
            yield vars(value).get("maps" if isinstance(value, ChainMap) else "data"), name
        if (holder := _holder_of_contents(value, name)) is not None:
            yield from self._hold(holder)
        elif isinstance(value, Watched) or is_plain_object(value):
            is_local = isinstance(value, threading.local)
            if is_local or slot_names(type(value)):
                yield from self._hold(Attributes(value, name))
            if not is_local and hasattr(value, "__dict__"):
                yield from self._visit_attributes(value, name)
            yield type(value), name
        else:
            # A decorator's result, such as a compiled function.
            yield getattr(value, "__dict__", {}).get("__wrapped__"), name

    def _visit_attributes(self, owner: Any, name: str) -> Leads:
        attributes = vars(owner)
        if id(attributes) not in self.reached:
            self.reached[id(attributes)] = attributes
            yield from self._hold(Attributes(attributes, name))

    def _visit_function(self, function: types.FunctionType) -> Leads:
        if not is_users_function(function):
            yield getattr(function, "__wrapped__", None), function.__name__
            return
        yield from zip(function.__closure__ or (), function.__code__.co_freevars)
        yield (function.__defaults__, function.__kwdefaults__), f"a default of {function.__name__}"
        yield from self._visit_attributes(function, function.__name__)


def _holder_of_contents(value: Any, name: str) -> Holder | None:
    if isinstance(value, np.ndarray):
        return _Whole(value, name) if value.nbytes <= _ARRAY_BYTES_LIMIT and not value.dtype.hasobject else None
    if isinstance(value, dict | list):
        return (Holder if isinstance(value, dict) else ListHolder)(value, name)
    if isinstance(value, set | deque | bytearray | array.array):
        return _Whole(value, name)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return RandomState(value, name)
    # NumPy loads its generators on first use, and there can be none before that.
    if "numpy.random" in sys.modules and isinstance(value, np.random.Generator | np.random.RandomState):
        return RandomState(getattr(value, "bit_generator", value), name)
    return None
