"""Reading the words that a routine is called with.

Each operand and then each result has its data pointer, its sizes and its strides. Operands have any strides, and
results are contiguous. The parameters follow, with a word for each item of a tuple.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pliant.backends.llvm.builder import I64, POINTER, Type, Value


@dataclass(frozen=True)
class Array:
    """An operand or a result. Its strides count elements."""

    element: Type
    data: Value
    sizes: Sequence[Value]
    strides: Sequence[Value]

    def at(self, *index: Value | int) -> Value:
        """Return a pointer to an element. Coordinates that are left out at the end are zero."""
        position = sum(coordinate * stride for coordinate, stride in zip(index, self.strides))
        return self.data.function.offset(self.data, position, self.element)

    def load(self, *index: Value | int) -> Value:
        """Read an element."""
        return self.data.function.load(self.element, self.at(*index))


class Arguments:
    """Reads a routine's arguments from first to last."""

    def __init__(self, words: Value) -> None:
        self._words = words
        self._count = 0

    def word(self, type: Type = I64) -> Value:
        """Read an integer or a pointer."""
        function = self._words.function
        self._count += 1
        return function.load(type, function.offset(self._words, self._count - 1, I64))

    def integers(self, count: int) -> list[Value]:
        """Read `count` integers."""
        return [self.word() for _ in range(count)]

    def array(self, element: Type, rank: int) -> Array:
        """Read an operand or a result."""
        return Array(element, self.word(POINTER), self.integers(rank), self.integers(rank))
