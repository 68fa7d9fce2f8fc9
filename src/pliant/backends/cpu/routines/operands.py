"""Reading the words that a routine is called with."""

from __future__ import annotations

from dataclasses import dataclass

from pliant.backends.cpu.builder import I64, POINTER, Function, Value


@dataclass(frozen=True)
class Strided:
    """An operand or a result. Its strides are in elements."""

    data: Value
    sizes: list[Value]
    strides: list[Value]


class Words:
    """A cursor over a routine's arguments."""

    def __init__(self, function: Function, arguments: Value) -> None:
        self._function = function
        self._next = arguments

    def _advance(self) -> Value:
        place, self._next = self._next, self._function.offset(self._next, 1, I64)
        return place

    def pointer(self) -> Value:
        """Read a pointer."""
        return self._function.load(POINTER, self._advance())

    def integers(self, count: int) -> list[Value]:
        """Read `count` integers."""
        return [self._function.load(I64, self._advance()) for _ in range(count)]

    def tensor(self, rank: int) -> Strided:
        """Read an operand or a result."""
        return Strided(self.pointer(), self.integers(rank), self.integers(rank))
