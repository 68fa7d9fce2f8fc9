"""The data of a program: the starting contents of its frame, and the tables that describe its steps.

Every call of a program gets a *frame*: an array of 8-byte slots that hold its pointers and sizes. A step's arguments
are a *table* of slot numbers, so the code for a step is one call. Addresses appear only in this data, never in the
code, which can therefore be cached on disk.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

# The first words of the data: the address of the program's code and its number, then where each of these tables starts.
BODY, NUMBER, FRAME, INPUTS, SIZE_INPUTS, OUTPUTS, OWNED, UNDO_LOG = range(8)
_HEADER_WORDS = 8
# The first slots of a frame.
HOST, THREAD_STATE, NEXT_POLL = range(3)
_RESERVED_SLOTS = 3
# What a program's code returns. A positive status is the number of the check that failed.
SUCCESS, OUT_OF_MEMORY, PYTHON_ERROR, INPUT_MISMATCH, SIZE_OVERFLOW = 0, -1, -2, -3, -4


@dataclass(frozen=True)
class Address:
    """The address of one of the program's functions, which is known once the code is loaded."""

    name: str


Word = int | Address


class Tables:
    """Collects slots and tables."""

    def __init__(self) -> None:
        self._frame: list[int] = [0] * _RESERVED_SLOTS
        self._slots: dict[Hashable, int] = {}
        self._words: list[Word] = [0] * _HEADER_WORDS

    def new_slots(self, count: int = 1, value: int = 0) -> int:
        """The first of `count` new slots, which start each call holding `value`."""
        self._frame += [value] * count
        return len(self._frame) - count

    def slot(self, key: Hashable, value: int = 0) -> int:
        """The one slot for a buffer or symbol."""
        if key not in self._slots:
            self._slots[key] = self.new_slots(1, value)
        return self._slots[key]

    def constant(self, value: int) -> int:
        """A slot that holds `value`."""
        return self.slot(value, value)

    def add(self, words: Iterable[Word]) -> int:
        """Append a table, and return where it starts."""
        words = list(words)
        self._words += words
        return len(self._words) - len(words)

    def add_list(self, records: Iterable[Iterable[Word]]) -> int:
        """Append a table that is a count and then that many records."""
        listed = [list(record) for record in records]
        return self.add([len(listed), *(word for record in listed for word in record)])

    def set_header(self, field: int, word: Word) -> None:
        """Fill in one of the first words."""
        self._words[field] = word

    def function_names(self) -> list[str]:
        """The functions that the tables refer to."""
        return list(dict.fromkeys(word.name for word in self._words if isinstance(word, Address)))

    def finish(self, addresses: Mapping[str, int]) -> np.ndarray:
        """The data, given the address of each function."""
        self.set_header(FRAME, self.add([len(self._frame), *self._frame]))
        return np.array([addresses[word.name] if isinstance(word, Address) else word for word in self._words], np.int64)
