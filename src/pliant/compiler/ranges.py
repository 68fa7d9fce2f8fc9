"""The least and the greatest value that a scalar expression can have.

A range is sound and may be loose. That of a float may end at an infinity, and is `None` if the value can be NaN.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from pliant.compiler.contraction import LONGEST
from pliant.scalar.expression import COMPARISONS, INT64, Computed, Scalar
from pliant.sizes.expression import Atom, Binary, Extent, Maximum, Minimum, Quotient, Symbol, terms_of

# More than the rounding of any one operation, relative to its result.
_SLACK = 2.0**-16
_SMALLEST_NORMAL = 2.0**-126


class Range(NamedTuple):
    """Inclusive bounds. A bool is 0 or 1."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        """The greatest absolute value."""
        return max(-self.low, self.high)

    def has(self, value: float) -> bool:
        """Whether `value` lies inside."""
        return self.low <= value <= self.high


ZERO, ONE = Range(0, 0), Range(1, 1)
_ANY_INDEX = Range(-(2**63), 2**63 - 1)


def any_value(dtype: np.dtype) -> Range | None:
    """The range of a value of which only the dtype is known."""
    if dtype.kind in "iu":
        return Range(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Range(0, 1) if dtype.kind == "b" else None


class Ranges:
    """Finds ranges, and remembers them. `given` may know a node's. The `short` symbols are those of a chain."""

    def __init__(self, given: Callable[[Scalar], Range | None], short: Collection[Symbol] = ()) -> None:
        self._given = given
        self._short = short
        self._known: dict[Scalar, Range | None] = {}

    def of(self, scalar: Scalar) -> Range | None:
        """The range of a scalar expression."""
        if scalar not in self._known:
            self._known[scalar] = self._given(scalar) or _fitted(self._exact(scalar), scalar.dtype)
        return self._known[scalar]

    def of_size(self, size: Extent) -> Range:
        """The range of an integer expression."""
        total = ZERO
        for monomial, factor in terms_of(size):
            term = functools.reduce(_product, map(self._of_atom, monomial), Range(factor, factor))
            total = _corners(operator.add, total, term)
        return _fitted(total, INT64) or _ANY_INDEX

    def _of_atom(self, atom: Atom) -> Range:
        if isinstance(atom, Computed):
            return self.of(atom.scalar) or _ANY_INDEX
        if isinstance(atom, Symbol):
            return self._of_symbol(atom)
        assert isinstance(atom, Binary)
        left, right = self.of_size(atom.left), self.of_size(atom.right)
        if isinstance(atom, Minimum | Maximum):
            return _corners(min if isinstance(atom, Minimum) else max, left, right)
        rule = _quotient if isinstance(atom, Quotient) else _remainder
        return rule(left, right) or _ANY_INDEX

    def _of_symbol(self, symbol: Symbol) -> Range:
        low = _ANY_INDEX.low if symbol.lower is None else self.of_size(symbol.lower).low
        high = _ANY_INDEX.high if symbol.upper is None else self.of_size(symbol.upper).high
        # The variable of a loop that never runs can have any range.
        return Range(low, max(low, min(high, LONGEST) if symbol in self._short else high))

    def _exact(self, scalar: Scalar) -> Range | None:
        """The range that a node would have in exact arithmetic."""
        op, kind = scalar.op, scalar.dtype.kind
        if op == "constant":
            return None if math.isnan(scalar.payload) else Range(scalar.payload, scalar.payload)
        if op == "size":
            return self.of_size(scalar.payload)
        if op == "select":
            condition, arms = self.of(scalar.operands[0]), scalar.operands[1:]
            taken = [self.of(arm) for arm, never in zip(arms, (ZERO, ONE)) if condition != never]
            return None if None in taken else _hull(*(end for each in taken for end in each or ()))
        operands = [found for operand in scalar.operands if (found := self.of(operand)) is not None]
        if not operands or len(operands) < len(scalar.operands):
            return None
        if op == "reduce":
            # Over no terms it is the identity.
            return _hull(*operands[0], scalar.combiner in ("minimum", "multiply")) if kind == "b" else None
        if op in COMPARISONS:
            return _compared(op, *operands)
        if op == "cast":
            return _converted(operands[0], kind)
        rule = (_ON_BOOLEANS if kind == "b" else _RULES).get(op)
        if op in ("exp", "exp_weight", "sigmoid") and operands[0].high < (-750 if scalar.dtype.itemsize == 8 else -110):
            return ZERO
        return rule(*operands) if rule else None


def _hull(*values: float) -> Range:
    return Range(min(values), max(values))


def _fitted(exact: Range | None, dtype: np.dtype) -> Range | None:
    """`exact` as `dtype` holds it: integers wrap, and floats round and overflow."""
    whole = any_value(dtype)
    if whole is not None:
        return exact if exact is not None and whole.has(exact.low) and whole.has(exact.high) else whole
    if exact is None or dtype.itemsize < 4:
        return None
    largest = float(np.finfo(dtype).max)
    low, high = (end * (1 + math.copysign(_SLACK, end * way)) for end, way in zip(exact, (-1, 1)))
    # What is too small to be normal has no relative accuracy.
    low = min(low, largest) if abs(low) >= _SMALLEST_NORMAL or low == 0 else 0 if low > 0 else -_SMALLEST_NORMAL
    high = max(high, -largest) if abs(high) >= _SMALLEST_NORMAL or high == 0 else 0 if high < 0 else _SMALLEST_NORMAL
    if math.isinf(exact.low) and exact.low == exact.high:
        return exact
    return Range(-math.inf if low < -largest else low, math.inf if high > largest else high)


def _corners(function: Callable[[float, float], float], left: Range, right: Range) -> Range:
    """For a function whose extremes lie where both operands have theirs."""
    return _hull(*itertools.starmap(function, itertools.product(left, right)))


def _product(left: Range, right: Range) -> Range:
    return _corners(operator.mul, left, right)


def _add(left: Range, right: Range) -> Range | None:
    cancels = math.inf in (min(left.high, -right.low), min(-left.low, right.high))
    return None if cancels else Range(left.low + right.low, left.high + right.high)


def _negate(x: Range) -> Range:
    return Range(-x.high, -x.low)


def _multiply(left: Range, right: Range) -> Range | None:
    is_undefined = any(a.has(0) and b.magnitude == math.inf for a, b in ((left, right), (right, left)))
    return None if is_undefined else _product(left, right)


def _divide(left: Range, right: Range) -> Range | None:
    is_undefined = right.has(0) or left.magnitude == right.magnitude == math.inf
    return None if is_undefined else _corners(operator.truediv, left, right)


def _quotient(left: Range, right: Range) -> Range | None:
    return None if right.has(0) else _corners(operator.floordiv, left, right)


def _remainder(left: Range, right: Range) -> Range | None:
    return Range(0, right.high - 1) if right.low > 0 else None


def _rising(function: Callable[[float], float], least: float = -math.inf) -> Callable[[Range], Range | None]:
    """The rule for a function that never falls, and is defined from `least` on."""

    def rule(x: Range) -> Range | None:
        with np.errstate(all="ignore"):
            return Range(*(float(function(float(end))) for end in x)) if x.low >= least else None

    return rule


def _bounded(low: float, high: float) -> Callable[[Range], Range | None]:
    return lambda x: Range(low, high)


def _periodic(x: Range) -> Range | None:
    return Range(-1, 1) if x.magnitude < math.inf else None


def _compared(op: str, left: Range, right: Range) -> Range:
    if op == "less":
        return Range(left.high < right.low, left.low < right.high)
    if op == "less_equal":
        return Range(left.high <= right.low, left.low <= right.high)
    are_apart = left.high < right.low or right.high < left.low
    equal = Range(left.low == left.high == right.low == right.high, not are_apart)
    return equal if op == "equal" else Range(1 - equal.high, 1 - equal.low)


def _converted(x: Range, kind: str) -> Range | None:
    if kind == "b":
        return Range(not x.has(0), x != ZERO)
    if kind in "iu":
        return Range(*map(math.trunc, x)) if x.magnitude < math.inf else None
    return x


_RULES: dict[str, Callable[..., Range | None]] = {
    "add": _add,
    "subtract": lambda left, right: _add(left, _negate(right)),
    "multiply": _multiply,
    "divide": _divide,
    "floor_divide": _quotient,
    "remainder": _remainder,
    "negate": _negate,
    "absolute": lambda x: Range(max(x.low, -x.high, 0), x.magnitude),
    "minimum": functools.partial(_corners, min),
    "maximum": functools.partial(_corners, max),
    "floor": _rising(np.floor),
    "ceil": _rising(np.ceil),
    "trunc": _rising(np.trunc),
    "round": _rising(np.rint),
    "sqrt": _rising(np.sqrt, 0),
    "log": _rising(np.log, 0),
    "log2": _rising(np.log2, 0),
    "log1p": _rising(np.log1p, -1),
    "exp": _rising(np.exp),
    "sigmoid": _bounded(0, 1),
    "tanh": _bounded(-1, 1),
    "erf": _bounded(-1, 1),
    "sin": _periodic,
    "cos": _periodic,
}
_ON_BOOLEANS: dict[str, Callable[..., Range | None]] = {
    "and": functools.partial(_corners, min),
    "or": functools.partial(_corners, max),
    "xor": functools.partial(_corners, operator.ne),
}
