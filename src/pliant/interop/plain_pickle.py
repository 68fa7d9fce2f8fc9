"""Read a pickle as plain data.

Python's own unpickler is not used even with a restricted `find_class`: a few damaged bytes make it allocate gigabytes,
set attributes of whatever it can name, or overflow the C stack. Here `pickletools` splits the bytes into instructions,
and only those that build containers are followed. The only functions called are the ones that the caller lists.
"""

from __future__ import annotations

import collections
import pickletools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, NamedTuple

_LITERALS = frozenset(
    ("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE")
    + ("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINSTRING", "BINSTRING")
    + ("SHORT_BINBYTES", "BINBYTES", "BINBYTES8")
)
_MAKERS: dict[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": set,
}
_LARGEST_KEY = 256


class Refused(Exception):
    """The pickle names something outside the list. The message is that name."""


class Maker(NamedTuple):
    """A listed name that the pickle may call."""

    function: Callable[..., Any]


def _key(key: Any) -> Any:
    """`key`, after checking that hashing it takes neither deep recursion nor exponential time."""
    parts = [key]
    for part in parts:
        parts += part if isinstance(part, tuple | frozenset) else ()
        if len(parts) > _LARGEST_KEY:
            raise ValueError(f"a key has more than {_LARGEST_KEY} parts")
    return key


def _expect(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"a {type(value).__name__} is out of place")
    return value


def _keys(items: Any = ()) -> Iterable[Any]:
    return map(_key, _expect(items, list | tuple))


def _pairs(items: Any = ()) -> Iterable[tuple[Any, Any]]:
    return ((_key(key), value) for key, value in _expect(items, list | tuple))


_BUILTINS = {
    "set": Maker(lambda *items: set(_keys(*items))),
    "frozenset": Maker(lambda *items: frozenset(_keys(*items))),
    "complex": Maker(lambda real, imaginary: complex(_expect(real, float), _expect(imaginary, float))),
    "bytes": Maker(lambda: b""),
}
_STANDARD_NAMES = {
    "collections.OrderedDict": Maker(lambda *items: collections.OrderedDict(_pairs(*items))),
    "collections.Counter": Maker(lambda counts: collections.Counter(_expect(counts, dict))),
    # Protocol 2 writes bytes as a call that encodes a string.
    "_codecs.encode": Maker(lambda text, _: _expect(text, str).encode("latin-1")),
    **{f"{module}.{name}": maker for module in ("builtins", "__builtin__") for name, maker in _BUILTINS.items()},
}


def read_pickle(file: IO[bytes], names: Mapping[str, Any], persistent: Callable[[Any], Any] = _keys) -> Any:
    """The next pickle in `file`. `names` gives the value of each dotted name, and `persistent` that of each id."""
    machine = _Machine({**_STANDARD_NAMES, **names}, persistent)
    with warnings.catch_warnings():
        # Damaged text can look like an escape sequence, which `pickletools` would warn about.
        warnings.simplefilter("ignore", DeprecationWarning)
        for instruction, argument, _ in pickletools.genops(file):
            machine.follow(instruction.name, argument)
    (result,) = machine.stack
    return result


class _Machine:
    """The stack machine that a pickle is a program for."""

    def __init__(self, names: Mapping[str, Any], persistent: Callable[[Any], Any]) -> None:
        self.names = names
        self.persistent = persistent
        self.stack: list[Any] = []
        self.outer_stacks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def follow(self, instruction: str, argument: Any) -> None:
        match instruction:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.outer_stacks.append(self.stack)
                self.stack = []
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "APPEND" | "APPENDS":
                items = self._take(1 if instruction == "APPEND" else None)
                _expect(self.stack[-1], list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if instruction == "SETITEM" else None)
                for key, value in zip(items[::2], items[1::2], strict=True):
                    _expect(self.stack[-1], dict)[_key(key)] = value
            case "ADDITEMS":
                items = self._take(None)
                _expect(self.stack[-1], set).update(_keys(items))
            case "BUILD":
                # A state dict carries the versions of PyTorch's layers as an attribute, which means nothing here.
                self._take(1)
                _expect(self.stack[-1], collections.OrderedDict)
            case _:
                value = self._value(instruction, argument)
                self.stack.append(value)

    def _value(self, instruction: str, argument: Any) -> Any:
        if instruction in _LITERALS:
            return argument
        if instruction in _MAKERS:
            return _MAKERS[instruction]()
        match instruction:
            case "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(None if instruction == "TUPLE" else int(instruction[-1])))
            case "FROZENSET":
                return frozenset(_keys(self._take(None)))
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(self._take(2) if argument is None else argument.split(" ", 1))
                if name not in self.names:
                    raise Refused(name)
                return self.names[name]
            case "REDUCE":
                maker, arguments = self._take(2)
                return _expect(maker, Maker).function(*_expect(arguments, tuple))
            case "BINPERSID":
                return self.persistent(*self._take(1))
        raise ValueError(f"the instruction {instruction} does not describe plain data")

    def _take(self, count: int | None) -> list[Any]:
        """Remove the last `count` values, or with `None` those since the last mark."""
        if count is None:
            items, self.stack = self.stack, self.outer_stacks.pop()
            return items
        return [self.stack.pop() for _ in range(count)][::-1]
