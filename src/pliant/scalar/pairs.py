"""Complex values as pairs of real scalars, and the operations that serve both kinds of element."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pliant.scalar.expression import BOOL, Scalar, constant, make, operation

Element: TypeAlias = "Scalar | Pair"


def is_zero(scalar: Scalar) -> bool:
    """Whether `scalar` is the literal zero, as the imaginary part of a promoted real value is."""
    return scalar.op == "constant" and scalar.payload == 0


def _product(left: Scalar, right: Scalar) -> Scalar:
    # A part that is zero by construction contributes nothing, so real times complex costs two products.
    if is_zero(left) or is_zero(right):
        return constant(0, left.dtype)
    return left * right


def _sum(left: Scalar, right: Scalar) -> Scalar:
    return right if is_zero(left) else left if is_zero(right) else left + right


def _difference(left: Scalar, right: Scalar) -> Scalar:
    return left if is_zero(right) else left - right


@dataclass(frozen=True)
class Pair:
    """A complex element."""

    real: Scalar
    imag: Scalar

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> Pair:
        return Pair(-self.real, -self.imag)

    def __mul__(self, other: Pair) -> Pair:
        return Pair(
            _difference(_product(self.real, other.real), _product(self.imag, other.imag)),
            _sum(_product(self.real, other.imag), _product(self.imag, other.real)),
        )

    def __truediv__(self, other: Pair) -> Pair:
        if is_zero(other.imag):
            return Pair(self.real / other.real, self.imag / other.real)
        # Smith's method: dividing through by the larger part keeps the squares from overflowing.
        wide = abs(other.real) >= abs(other.imag)
        larger, smaller = select(wide, other.real, other.imag), select(wide, other.imag, other.real)
        first, second = select(wide, self.real, self.imag), select(wide, self.imag, self.real)
        ratio = select(larger.equals(0), constant(0, larger.dtype), smaller / larger)
        denominator = larger + smaller * ratio
        crossed = (second - first * ratio) / denominator
        return Pair((first + second * ratio) / denominator, select(wide, crossed, -crossed))

    def __abs__(self) -> Scalar:
        return operation("hypot", self.real, self.imag)

    def equals(self, other: Pair) -> Scalar:
        """Whether both parts are equal."""
        return self.real.equals(other.real) & self.imag.equals(other.imag)

    def differs(self, other: Pair) -> Scalar:
        """Whether either part differs."""
        return ~self.equals(other)


def parts_of(element: Element) -> tuple[Scalar, ...]:
    """The one or two scalars of an element."""
    return (element.real, element.imag) if isinstance(element, Pair) else (element,)


def from_parts(*parts: Scalar) -> Any:
    """The element that has these one or two scalars."""
    return Pair(*parts) if len(parts) == 2 else parts[0]


def part_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of the scalars that make up an element of `dtype`."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def literal(value: complex, dtype: np.dtype) -> Any:
    """A constant element of any dtype."""
    if dtype.kind == "c":
        return Pair(constant(value.real, part_dtype(dtype)), constant(value.imag, part_dtype(dtype)))
    return constant(value, dtype)


def select(condition: Scalar, if_true: Any, if_false: Any) -> Any:
    """One of two elements. Both are evaluated, so both must be safe to read."""
    if isinstance(if_true, Pair):
        return Pair(select(condition, if_true.real, if_false.real), select(condition, if_true.imag, if_false.imag))
    return make("select", if_true.dtype, (condition, if_true, if_false))


def cast(element: Element, dtype: np.dtype) -> Any:
    """`element` converted to `dtype`. A complex value loses its imaginary part, except on the way to bool."""
    if dtype.kind == "c":
        imaginary = element.imag if isinstance(element, Pair) else constant(0, part_dtype(dtype))
        return Pair(cast(parts_of(element)[0], part_dtype(dtype)), cast(imaginary, part_dtype(dtype)))
    if isinstance(element, Pair):
        return cast(element.real, dtype) | cast(element.imag, dtype) if dtype == BOOL else cast(element.real, dtype)
    return element if element.dtype == dtype else make("cast", dtype, (element,))
