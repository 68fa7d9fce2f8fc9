"""The types of LLVM IR, and how it spells them and their constants."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass

_BITS = {f"i{bits}": bits for bits in (1, 8, 16, 32, 64, 128)} | {"half": 16, "float": 32, "double": 64, "ptr": 64}
_FLOAT_FORMATS = {"half": "e", "float": "f", "double": "d"}


@dataclass(frozen=True, slots=True)
class Type:
    """An LLVM scalar type, or a vector of them when there is more than one lane."""

    name: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.name if self.lanes == 1 else f"<{self.lanes} x {self.name}>"

    def vector(self, lanes: int) -> Type:
        """Return the type with this element and `lanes` lanes. One lane is the scalar."""
        return Type(self.name, lanes)

    @property
    def element(self) -> Type:
        """The type of one lane."""
        return Type(self.name)

    @property
    def bits(self) -> int:
        """The bits in one lane."""
        return _BITS[self.name]

    @property
    def bytes(self) -> int:
        """The bytes that one lane takes in memory."""
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        """Whether the lanes are floating-point numbers."""
        return self.name in _FLOAT_FORMATS

    @property
    def is_integer(self) -> bool:
        """Whether the lanes are integers or truth values."""
        return self.name[0] == "i"

    @property
    def as_integer(self) -> Type:
        """The integer type with the same bits and lanes."""
        return Type(f"i{self.bits}", self.lanes)

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        scalar = "p0" if self.name == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def wrapped(self, number: int) -> int:
        """Return the value of this integer type that has the low bits of `number`."""
        if self.bits == 1:
            return number & 1
        half = 1 << (self.bits - 1)
        return (number + half) % (2 * half) - half

    def literal(self, number: float) -> str:
        """Return the text of one lane that holds `number`."""
        if self.name == "ptr":
            return f"inttoptr (i64 {number} to ptr)" if number else "null"
        if self.name == "i1":
            return "true" if number else "false"
        if not self.is_float:
            return str(number)
        # LLVM spells every float as the bits of the double that equals it.
        layout = "<" + _FLOAT_FORMATS[self.name]
        try:
            (rounded,) = struct.unpack(layout, struct.pack(layout, float(number)))
        except OverflowError:
            rounded = math.inf if number > 0 else -math.inf
        return "0x" + struct.pack(">d", rounded).hex().upper()


I1, I8, I16, I32, I64 = Type("i1"), Type("i8"), Type("i16"), Type("i32"), Type("i64")
F16, F32, F64 = Type("half"), Type("float"), Type("double")
POINTER, VOID = Type("ptr"), Type("void")


def listed(items: Iterable[object]) -> str:
    """Return the text of a list of types or values."""
    return ", ".join(map(str, items))
