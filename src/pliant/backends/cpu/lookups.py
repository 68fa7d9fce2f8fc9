"""Ask whether many dict entries and attributes are still the same objects, in a third of the time that Python takes."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np

from pliant.backends.cpu import jit
from pliant.backends.llvm.builder import I64, POINTER, VOID, Module
from pliant.backends.llvm.builder.idioms import load_words
from pliant.backends.llvm.library import once

# An object, a key or the name of an attribute, and what the object must have under that.
Row = tuple[object, object, object]
ABSENT = object()


def _build() -> Module:
    module = Module()
    function = module.function("pliant_unchanged", I64, [POINTER], exported=True)
    entry_count, count = load_words(function.arguments[0], [I64, I64])
    with function.loop(0, count) as position:
        row = function.offset(function.arguments[0], 2 + 3 * position, I64)
        owner, name, expected = load_words(row, [POINTER, POINTER, I64])
        found = function.variable(0)
        with function.when(position < entry_count):
            found.set(function.cast(function.call("PyDict_GetItemWithError", POINTER, owner, name), I64))
        with function.otherwise():
            attribute = function.call("PyObject_GenericGetAttr", POINTER, owner, name)
            found.set(function.cast(attribute, I64))
            function.call("Py_DecRef", VOID, attribute)
        with function.when(found.get() != expected):
            function.call("PyErr_Clear", VOID)
            function.return_(0)
    function.return_(1)
    return module


@once
def _native() -> Callable[[ctypes.c_void_p], int]:
    library = jit.load("lookups", _build, ["pliant_unchanged"])
    library.keep_for_ever()
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(library.address("pliant_unchanged"))


class Table:
    """Entries of plain dicts, which may be expected to be `ABSENT`, and attributes. It keeps all of them alive."""

    def __init__(self, entries: Sequence[Row], attributes: Sequence[Row]) -> None:
        # A dict finds an interned string without comparing its characters.
        rows = (*entries, *attributes)
        self._rows = [(owner, sys.intern(key) if type(key) is str else key, value) for owner, key, value in rows]
        addresses = (0 if part is ABSENT else id(part) for row in self._rows for part in row)
        self._words = np.array([len(entries), len(self._rows), *addresses], np.uint64)
        self.is_unchanged = functools.partial(_native(), ctypes.c_void_p(self._words.ctypes.data))
