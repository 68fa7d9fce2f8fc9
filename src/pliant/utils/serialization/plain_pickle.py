"""Read a pickle as plain data.

Python's own unpickler is not used even with a restricted `find_class`: a few damaged bytes make it allocate gigabytes,
set attributes of whatever it can name, or overflow the C stack. Here `pickletools` splits the bytes into instructions,
and only those that build containers are followed. Every name becomes a `Placeholder`, and so does every call, unless
the caller's `Vocabulary` has a function of its own for that name.
"""

from __future__ import annotations

import argparse
import collections
import pickletools
import types
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from pliant.core.tensor import Tensor
from pliant.utils.serialization.limits import DEEPEST_LOADED, OBJECT_BYTES, Allowance, too_deep
from pliant.utils.serialization.placeholder import Placeholder
from pliant.utils.serialization.source import Source

_LITERALS = frozenset(
    ("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE")
    + ("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
    + ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8")
)
_EMPTY: dict[str, Callable[[], object]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": set,
}
_LARGEST_KEY = 256
_MOST_INNER_DEQUES = 10_000
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


class Vocabulary(NamedTuple):
    """What dotted names mean. A function that returns `NotImplemented` leaves a placeholder."""

    constants: Mapping[str, object]
    # These take the arguments of a call.
    makers: Mapping[str, Callable[..., object]]
    # These take the placeholder of a call and the state that is then set, for objects that need both.
    finishers: Mapping[str, Callable[[Placeholder, Any], object]]
    allowance: Allowance
    # Of the strings that Python 2 wrote, which may as well be bytes.
    encoding: str


def expect(value: object, kind: Any) -> Any:
    """`value`, after checking that it is a `kind`."""
    if not isinstance(value, kind):
        raise ValueError(f"a {type(value).__name__} is out of place")
    return value


def checked_key(key: Any) -> Hashable:
    """`key`, after checking that hashing it takes neither deep recursion nor long."""
    parts = [key]
    for part in parts:
        parts += part if isinstance(part, tuple | frozenset) else ()
        if len(parts) > _LARGEST_KEY or (isinstance(part, int) and part.bit_length() > 64 * _LARGEST_KEY):
            raise ValueError(f"a key has more than {_LARGEST_KEY} parts")
    return key


def read_pickle(
    file: IO[bytes] | Source, vocabulary: Vocabulary, persistent: Callable[[Any], object] | None = None
) -> Any:
    """The next pickle in `file`. `persistent` gives the value of each id that stands for an object outside it."""
    machine = _Machine(vocabulary, persistent)
    with warnings.catch_warnings():
        # Damaged text can look like an escape sequence, which `pickletools` would warn about.
        warnings.simplefilter("ignore", DeprecationWarning)
        for instruction, argument, _ in pickletools.genops(file):  # type: ignore[arg-type]
            vocabulary.allowance.spend(OBJECT_BYTES)
            machine.follow(instruction.name, argument)
    (result,) = machine.stack
    return result


def placeholders_in(value: object) -> list[Placeholder]:
    """The placeholders in a loaded value, outermost first. It raises if the value is nested too deeply."""
    level, seen, found = [value], set(), []
    for _ in range(DEEPEST_LOADED + 1):
        inner: list[object] = []
        for item in level:
            if (parts := _parts_of(item)) and id(item) not in seen:
                seen.add(id(item))
                inner += parts
                found += [item] if isinstance(item, Placeholder) else []
        if not (level := inner):
            return found
    raise too_deep()


def _parts_of(value: object) -> Iterable[object]:
    match value:
        case tuple() | list() | set() | frozenset() | collections.deque():
            return value
        case dict():
            return (part for pair in value.items() for part in pair)
        case argparse.Namespace() | types.SimpleNamespace():
            return vars(value).values()
        case Placeholder():
            return value.arguments, value.saved_state, value.entries, value.elements
        case np.ndarray() if value.dtype.hasobject:
            return (part for part in value.flat)
    return ()


def _cost_of_copying(value: object) -> int:
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    return len(value) * OBJECT_BYTES if isinstance(value, list | tuple | dict) else 0


class _Machine:
    """The stack machine that a pickle is a program for."""

    def __init__(self, vocabulary: Vocabulary, persistent: Callable[[Any], object] | None) -> None:
        self.vocabulary = vocabulary
        self.persistent = persistent
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, object] = {}
        # Where the memo has each placeholder, by id, for when that is finished.
        self.places: dict[int, int] = {}
        self.inner_deques = 0

    def follow(self, instruction: str, argument: Any) -> None:
        match instruction:
            case _ if instruction in _LITERALS:
                self.stack.append(argument)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.outer_stacks.append(self.stack)
                self.stack = []
            case "POP" | "POP_MARK":
                self._take(1 if instruction == "POP" else None)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                place = len(self.memo) if argument is None else argument
                self.memo[place] = top = self.stack[-1]
                if isinstance(top, Placeholder):
                    self.places[id(top)] = place
            case "APPEND" | "APPENDS" | "ADDITEMS":
                self._add(self._take(1 if instruction == "APPEND" else None))
            case "SETITEM" | "SETITEMS":
                items, top = self._take(2 if instruction == "SETITEM" else None), self.stack[-1]
                entries = top.entries if isinstance(top, Placeholder) else expect(top, dict)
                for key, value in zip(items[::2], items[1::2], strict=True):
                    entries[checked_key(key)] = value
            case "BUILD":
                value = self._with_state(*self._take(2))
                self.stack.append(value)
            case _:
                value = self._value(instruction, argument)
                self.stack.append(value)

    def _value(self, instruction: str, argument: Any) -> object:
        match instruction:
            case _ if instruction in _EMPTY:
                return _EMPTY[instruction]()
            case "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "SHORT_BINSTRING" | "BINSTRING":
                return argument.encode("latin-1").decode(self.vocabulary.encoding, "surrogateescape")
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(None if instruction == "TUPLE" else int(instruction[-1])))
            case "FROZENSET":
                return frozenset(map(checked_key, self._take(None)))
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(self._take(2) if argument is None else argument.split(" ", 1))
                self.vocabulary.allowance.spend(len(name))
                return self.vocabulary.constants.get(name) or Placeholder(name)
            case "REDUCE" | "NEWOBJ":
                return self._call(*self._take(2))
            case "NEWOBJ_EX":
                kind, *arguments = self._take(3)
                return Placeholder(expect(kind, Placeholder).class_name, tuple(arguments))
            case "BINPERSID" if self.persistent:
                return self.persistent(*self._take(1))
        raise ValueError(f"the instruction {instruction} does not describe plain data")

    def _call(self, callee: object, arguments: tuple[Any, ...]) -> object:
        name, arguments = expect(callee, Placeholder).class_name, expect(arguments, tuple)
        result: object = NotImplemented
        if name in self.vocabulary.makers:
            self._spend_on(arguments)
            result = self.vocabulary.makers[name](*arguments)
        return Placeholder(name, arguments) if result is NotImplemented else result

    def _spend_on(self, values: object) -> None:
        """Count a copy of `values` and of its parts, since a pickle can pass one large value to any number of calls."""
        self.vocabulary.allowance.spend(_cost_of_copying(values))
        self.vocabulary.allowance.spend(sum(map(_cost_of_copying, values)) if isinstance(values, tuple) else 0)

    def _add(self, items: list[Any]) -> None:
        match self.stack[-1]:
            case Placeholder() as placeholder:
                placeholder.elements += items
            case set() as members:
                members.update(map(checked_key, items))
            case collections.deque() as queue:
                # Of all these containers, Python frees only a deque by unguarded recursion.
                self.inner_deques += sum(isinstance(item, collections.deque) for item in items)
                if self.inner_deques > _MOST_INNER_DEQUES:
                    raise too_deep()
                queue.extend(items)
            case other:
                expect(other, list).extend(items)

    def _with_state(self, value: object, state: object) -> object:
        if isinstance(value, Placeholder):
            value.saved_state = state
            if value.class_name in self.vocabulary.finishers:
                self._spend_on(state)
                finished = self.vocabulary.finishers[value.class_name](value, state)
                if finished is not NotImplemented:
                    self.memo[self.places.pop(id(value), -1)] = finished
                    return finished
        elif isinstance(value, _NAMESPACES):
            self._spend_on(state)
            vars(value).update({expect(name, str): item for name, item in expect(state, dict).items()})
        elif isinstance(value, collections.OrderedDict):
            # Of a state dict's attributes, only the versions of its modules mean anything here.
            if isinstance(state, dict) and isinstance(state.get("_metadata"), dict):
                vars(value)["_metadata"] = state["_metadata"]
        else:
            # The attributes of a tensor are dropped.
            expect(value, Tensor)
        return value

    def _take(self, count: int | None) -> list[Any]:
        """Remove the last `count` values, or with `None` those since the last mark."""
        if count is None:
            items, self.stack = self.stack, self.outer_stacks.pop()
            return items
        return [self.stack.pop() for _ in range(count)][::-1]
