"""The values of Python's own library and of NumPy that checkpoints hold, made from what a pickle says about them.

Arguments are checked first. NumPy's own functions for unpickling trust theirs with its memory, so they are not used.
"""

from __future__ import annotations

import argparse
import collections
import datetime
import math
import pathlib
import re
import struct
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from pliant.utils.serialization.limits import Allowance
from pliant.utils.serialization.placeholder import Placeholder
from pliant.utils.serialization.plain_pickle import Vocabulary, checked_key, expect

_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, collections.OrderedDict)}
_HIGHEST_RANK = 64


def counts(values: Any) -> tuple[int, ...]:
    """`values`, after checking that they can be the sizes or the strides of an array."""
    match values:
        case [*sizes] if len(sizes) <= _HIGHEST_RANK and all(type(x) is int and 0 <= x < 2**63 for x in sizes):
            return tuple(sizes)
    raise ValueError("a size, stride or offset is not a whole number of 63 bits")


def _keys(items: object = ()) -> Iterable[Hashable]:
    return map(checked_key, expect(items, list | tuple))


def _pairs(items: object = ()) -> Iterable[tuple[Hashable, object]]:
    return ((checked_key(key), value) for key, value in expect(items, list | tuple))


def _default_dict(factory: object = None) -> dict[Hashable, object]:
    name = factory.class_name.rpartition(".")[2] if isinstance(factory, Placeholder) else ""
    return collections.defaultdict(_FACTORIES.get(name))


def _deque(items: object = (), longest: int | None = None) -> object:
    # Python 2 passed the items here.
    return NotImplemented if expect(items, list | tuple) else collections.deque(maxlen=longest)


def _of(kind: Callable[..., object], parts: Any) -> Callable[..., object]:
    """`kind`, for arguments that are all instances of `parts`."""
    return lambda *arguments: kind(*arguments) if all(isinstance(x, parts) for x in arguments) else NotImplemented


def _datetime(packed: object, zone: object = None) -> object:
    if not isinstance(packed, bytes) or not isinstance(zone, datetime.timezone | None):
        return NotImplemented
    year, month, day, hour, minute, second, fraction = struct.unpack(">H5B3s", packed)
    # The month's top bit tells the two readings of a time apart when clocks go back.
    return datetime.datetime(
        year, month & 127, day, hour, minute, second, int.from_bytes(fraction), zone, fold=month >> 7
    )


_BUILTINS: dict[str, Callable[..., object]] = {
    "set": lambda *items: set(_keys(*items)),
    "frozenset": lambda *items: frozenset(_keys(*items)),
    "complex": _of(complex, float),
    "bytes": _of(bytes, bytes),
    "bytearray": _of(bytearray, bytes),
    "slice": _of(slice, int | None),
    "range": _of(range, int),
    "xrange": _of(range, int),
}
_PATHS = {
    "PosixPath": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "WindowsPath": pathlib.PureWindowsPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
_STANDARD: dict[str, Callable[..., object]] = {
    "argparse.Namespace": lambda: argparse.Namespace(),
    "types.SimpleNamespace": lambda: types.SimpleNamespace(),
    "collections.OrderedDict": lambda *items: collections.OrderedDict(_pairs(*items)),
    "collections.Counter": lambda counted: collections.Counter(dict(_pairs([*expect(counted, dict).items()]))),
    "collections.defaultdict": _default_dict,
    "collections.deque": _deque,
    "datetime.datetime": _datetime,
    "datetime.date": _of(lambda packed: datetime.date(*struct.unpack(">HBB", packed)), bytes),
    "datetime.timedelta": _of(datetime.timedelta, int),
    "datetime.timezone": _of(datetime.timezone, datetime.timedelta | str),
    # Protocol 2 writes bytes as a call that encodes a string.
    "_codecs.encode": lambda text, _: expect(text, str).encode("latin-1"),
    **{f"{home}.{name}": maker for home in ("builtins", "__builtin__") for name, maker in _BUILTINS.items()},
    **{f"{home}.{name}": _of(kind, str) for home in ("pathlib", "pathlib._local") for name, kind in _PATHS.items()},
}


def _dtype(call: Placeholder, state: object) -> object:
    match call.arguments, state:
        case (str(code), *_), (int(), "<" | ">" | "|" | "=" as order, None, None, None, int(size), *_):
            if re.fullmatch(r"[biufc]\d\d?", code):
                return np.dtype(order + code)
            if re.fullmatch(r"O\d?", code):
                return np.dtype(object)
            if re.fullmatch(r"[SU]\d*", code) and size >= 0:
                return np.dtype(f"{order}{code[0]}{size // 4 if code[0] == 'U' else size}")
    return NotImplemented


def _array(contents: object, dtype: object, shape: object, order: object, encoding: str) -> Any:
    if not isinstance(dtype, np.dtype) or order not in ("C", "F"):
        return NotImplemented
    sizes = counts(shape)
    if dtype.hasobject:
        return _objects(expect(contents, list), sizes)
    if isinstance(contents, str):
        contents = contents.encode(encoding, "surrogateescape")
    buffer = bytearray(expect(contents, bytes | bytearray))
    if len(buffer) != math.prod(sizes) * dtype.itemsize:
        raise ValueError(f"an array of {dtype} and shape {sizes} has {len(buffer)} bytes")
    array = np.ndarray(sizes, dtype, buffer, order="F" if order == "F" else "C")
    return array if dtype.isnative else array.astype(dtype.newbyteorder())


def _objects(items: list[object], shape: tuple[int, ...]) -> object:
    # NumPy frees arrays of arrays by unguarded recursion.
    if any(isinstance(x, collections.deque) or (isinstance(x, np.ndarray) and x.dtype.hasobject) for x in items):
        return NotImplemented
    return np.fromiter(items, object, len(items)).reshape(shape)


def plain_vocabulary(allowance: Allowance, encoding: str) -> Vocabulary:
    """What a pickle may name, apart from PyTorch."""

    def scalar(dtype: object, contents: object) -> object:
        array = _array(contents, dtype, (), "C", encoding)
        return array if array is NotImplemented else array[()]

    def finished_array(call: Placeholder, state: object) -> object:
        match state:
            case (1, shape, dtype, bool() | int() as is_transposed, contents):
                return _array(contents, dtype, shape, "F" if is_transposed else "C", encoding)
        return NotImplemented

    def from_buffer(contents: object, dtype: object, shape: object, order: object, axes: object = None) -> object:
        if axes is None:
            return _array(contents, dtype, shape, expect(order, str), encoding)
        array = _array(contents, dtype, shape, "C", encoding)
        return array if array is NotImplemented else array.transpose(counts(axes))

    makers, finishers = dict(_STANDARD), {"numpy.dtype": _dtype}
    for home in ("numpy.core", "numpy._core"):
        makers |= {f"{home}.multiarray.scalar": scalar, f"{home}.numeric._frombuffer": from_buffer}
        finishers[f"{home}.multiarray._reconstruct"] = finished_array
    return Vocabulary({}, makers, finishers, allowance, encoding)
