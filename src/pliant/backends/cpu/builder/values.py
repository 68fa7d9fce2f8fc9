"""The values of a function that is being written, on which Python's operators emit instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pliant.backends.cpu.builder.types import I1, Type

if TYPE_CHECKING:
    from pliant.backends.cpu.builder.function import Function


def _binary(opcode: str) -> Callable[[Value, Operand], Value]:
    return lambda value, other: value.function.binary(opcode, value, other)


def _reflected(opcode: str) -> Callable[[Value, Operand], Value]:
    return lambda value, other: value.function.binary(opcode, other, value)


def _comparison(operator: str) -> Callable[[Value, Operand], Value]:
    return lambda value, other: value.function.compare(operator, value, other)


class Value:
    """A value in a function. Operators emit instructions at the function's current position.

    `//` and `%` round toward zero, as the machine does, and `>>` keeps the sign. `number` is the
    Python value of every lane when the value is a constant, and otherwise None.
    """

    __slots__ = ("function", "number", "text", "type")

    def __init__(self, type: Type, text: str, function: Function, number: float | None = None):
        self.type = type
        self.text = text
        self.function = function
        self.number = number

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time: use Function.when or Function.select")

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("fdiv"), _reflected("fdiv")
    __floordiv__, __rfloordiv__ = _binary("sdiv"), _reflected("sdiv")
    __mod__, __rmod__ = _binary("srem"), _reflected("srem")
    __and__, __rand__ = _binary("and"), _reflected("and")
    __or__, __ror__ = _binary("or"), _reflected("or")
    __xor__, __rxor__ = _binary("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _binary("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _binary("ashr"), _reflected("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Value:
        return self.function.compare("==", self, other)

    def __ne__(self, other: Operand) -> Value:
        return self.function.compare("!=", self, other)

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.type.is_float:
            return self.function.intrinsic("fabs", self)
        return self.function.intrinsic("abs", self, self.function.constant(I1, 0))


Operand = Value | int | float


@dataclass(frozen=True, eq=False)
class Variable:
    """A mutable value: a stack slot, which LLVM keeps in a register when it can."""

    type: Type
    slot: Value

    def get(self) -> Value:
        """Return the current value."""
        return self.slot.function.load(self.type, self.slot)

    def set(self, value: Operand) -> None:
        """Replace the value."""
        self.slot.function.store(self.slot.function.coerce(value, self.type), self.slot)
