"""The terms in which a primitive says what it takes. `core.primitive` lists the parts of a contract.

Ops establish these facts before they call a primitive, so nothing tests them on the way of a call. A graph from a file
is held against them, and the tests make their operands from them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, FLOATING, INTEGER, DType
from pliant.core.types import TensorType
from pliant.sizes.arithmetic import maximum, minimum
from pliant.sizes.expression import Expression, Extent
from pliant.sizes.scope import equality_margin

# Each is a bool, or a margin: a size that must not be negative. Each may rely on those before it.
Conditions = Iterator[Extent]
# Whether a parameter may have a value.
ParameterType = Callable[[object], bool]

ALL_KINDS = (BOOLEAN, INTEGER, FLOATING, COMPLEX)
NUMERIC_KINDS = (INTEGER, FLOATING, COMPLEX)
REAL_KINDS = (BOOLEAN, INTEGER, FLOATING)
INEXACT_KINDS = (FLOATING, COMPLEX)
REAL_NUMERIC_KINDS = (INTEGER, FLOATING)
INTEGER_KIND = (INTEGER,)
BIT_KINDS = (BOOLEAN, INTEGER)
FLOATING_KIND = (FLOATING,)
COMPLEX_KIND = (COMPLEX,)

FIXED_DTYPES = {"i": dtypes.int64, "b": dtypes.bool}


class Signature:
    """The dtypes of a primitive's operands, and the types of its parameters.

    `operands` has a letter for each: `i` is int64, `b` is bool, `a` is any dtype, and every `T` has one dtype, of one
    of the `kinds`. A last `*` lets the letter before it stand for any number of operands.
    """

    def __init__(self, operands: str, kinds: tuple[int, ...] = ALL_KINDS, /, **params: ParameterType) -> None:
        self.operands = operands
        self.kinds = kinds
        self.params = params

    def letters(self, count: int) -> str | None:
        """The letter of each of `count` operands, or `None` if there cannot be that many."""
        if not self.operands.endswith("*"):
            return self.operands if count == len(self.operands) else None
        fixed, repeated = self.operands[:-2], self.operands[-2]
        return fixed.ljust(count, repeated) if count >= len(fixed) else None

    def accepts(self, types: Sequence[TensorType]) -> bool:
        """Whether the operands have the right number and dtypes."""
        if (letters := self.letters(len(types))) is None:
            return False
        paired = list(zip(letters, (each.dtype for each in types)))
        shared = {dtype for letter, dtype in paired if letter == "T"}
        fixed = all(dtype is FIXED_DTYPES[letter] for letter, dtype in paired if letter in FIXED_DTYPES)
        return fixed and len(shared) <= 1 and all(dtype.kind in self.kinds for dtype in shared)


# Types of parameters.


def instance_of(*kinds: type) -> ParameterType:
    """Any value of one of these classes."""
    return lambda param: isinstance(param, kinds)


def tuple_of(item: ParameterType) -> ParameterType:
    """A tuple of any length."""
    return lambda param: isinstance(param, tuple) and all(map(item, param))


def optional(other: ParameterType) -> ParameterType:
    """`None`, or a value of the `other` type."""
    return lambda param: param is None or other(param)


class OneOf:
    """One of a few strings or numbers."""

    def __init__(self, *choices: str | float) -> None:
        self.choices = choices

    def __call__(self, param: object) -> bool:
        return isinstance(param, str | int | float) and param in self.choices


def _is_size(param: object) -> bool:
    return isinstance(param, Expression) or (isinstance(param, int) and -(2**63) <= param < 2**63)


def _is_count(param: object) -> bool:
    return isinstance(param, int) and 0 <= param < 2**31


FLAG, TEXT, DTYPE, ARRAY = instance_of(bool), instance_of(str), instance_of(DType), instance_of(np.ndarray)
NUMBER = instance_of(int, float, complex, Expression)
# A size may be symbolic, or negative. A count, such as the number of an axis, is neither.
SIZE, COUNT = _is_size, _is_count
SIZES, COUNTS = tuple_of(SIZE), tuple_of(COUNT)


# Conditions on shapes.


def same_sizes(first: Sequence[Extent], second: Sequence[Extent]) -> Conditions:
    """Two shapes are equal."""
    yield len(first) == len(second)
    for left, right in zip(first, second):
        yield equality_margin(left, right)


def spreads_to(shape: Sequence[Extent], whole: Sequence[Extent]) -> Conditions:
    """`shape` is `whole`, but for leading axes that it lacks and sizes that are the literal 1."""
    yield len(shape) <= len(whole)
    for size, target in zip(reversed(shape), reversed(whole)):
        if size != 1:
            yield equality_margin(size, target)


def are_axes(axes: Sequence[int], x: TensorType) -> bool:
    """Whether `axes` are distinct axes of `x`."""
    return len(set(axes)) == len(axes) and all(axis < len(x.shape) for axis in axes)


def have_ranks(types: Sequence[TensorType], *ranks: int) -> bool:
    """Whether the tensors have these numbers of axes."""
    return tuple(len(each.shape) for each in types) == ranks


def stays_inside(size: Extent, origin: Extent, steps: Sequence[Extent], counts: Sequence[Extent]) -> Conditions:
    """Every `origin + sum(index * step)` lies in `range(size)`, unless some count is zero."""
    reaches = [(maximum(count, 1) - 1) * step for step, count in zip(steps, counts)]
    lowest = origin + sum(minimum(reach, 0) for reach in reaches)
    highest = origin + sum(maximum(reach, 0) for reach in reaches)
    for margin in (lowest, size - 1 - highest):
        for count in counts:
            margin = maximum(margin, -count)
        yield margin
