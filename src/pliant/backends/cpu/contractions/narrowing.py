"""Compute a chain's integers in 32 bits wherever they fit, which halves the vectors of masks, distances and buckets."""

from __future__ import annotations

import numpy as np

from pliant.compiler.ranges import ONE, ZERO, Ranges
from pliant.scalar import as_index, cast, constant, from_size, operation
from pliant.scalar.expression import COMPARISONS, INT64, Computed, Scalar, load, make
from pliant.sizes.expression import Symbol, map_atoms, split_on, stride_of

INT32 = np.dtype(np.int32)
_LIMIT = 2**30
_EXACT = frozenset({"add", "subtract", "multiply", "negate", "absolute", "minimum", "maximum"})
_EXACT |= {"floor_divide", "remainder", "select"}


class Narrowing:
    """Rewrites the formulas that vary along `column`. `short` are the chain's variables."""

    def __init__(self, column: Symbol, short: list[Symbol]) -> None:
        self._column = column
        self._ranges = Ranges(lambda _: None, short)
        self._known: dict[Scalar, Scalar] = {}

    def __call__(self, scalar: Scalar) -> Scalar:
        """A formula that has the same value."""
        if self._column not in scalar.symbols or scalar.variable is not None:
            return scalar
        if scalar not in self._known:
            self._known[scalar] = self._rewritten(scalar)
        return self._known[scalar]

    def _fits(self, scalar: Scalar) -> bool:
        known = self._ranges.of(scalar) if scalar.dtype == INT64 else None
        return known is not None and known.magnitude < _LIMIT

    def _rewritten(self, scalar: Scalar) -> Scalar:
        op, operands = scalar.op, scalar.operands
        if op == "select" and (condition := self._ranges.of(operands[0])) in (ZERO, ONE):
            return self(operands[1 if condition == ONE else 2])
        if self._fits(scalar) and (narrow := self._computed_narrow(scalar)) is not None:
            return cast(narrow, INT64)
        if op == "load":
            address = map_atoms(scalar.address, lambda x: as_index(self(x.scalar)) if isinstance(x, Computed) else x)
            return load(scalar.buffer, address, scalar.dtype)
        if op == "cast" and self._fits(operands[0]):
            return cast(self._narrow(operands[0]), scalar.dtype)
        if op in COMPARISONS and all(self._fits(x) for x in operands if self._column in x.symbols):
            # What is the same for a whole row is clamped once, which cannot change how it compares.
            return operation(op, *(self._narrow(x if self._fits(x) else _clamped(x)) for x in operands))
        return make(op, scalar.dtype, tuple(map(self, operands)), scalar.payload)

    def _narrow(self, scalar: Scalar) -> Scalar:
        wide = self(scalar)
        return wide.operands[0] if wide.op == "cast" and wide.operands[0].dtype == INT32 else cast(wide, INT32)

    def _computed_narrow(self, scalar: Scalar) -> Scalar | None:
        op, operands = scalar.op, scalar.operands
        if op == "size" and isinstance(stride := stride_of(scalar.payload, self._column), int):
            # Any part that does not fit wraps around, and the sum wraps back.
            _, rest = split_on(scalar.payload, self._column)
            return cast(from_size(self._column), INT32) * constant(stride, INT32) + cast(from_size(rest), INT32)
        if op == "cast":
            # The range of an integer is known only if what it was converted from is in range.
            return cast(self(operands[0]), INT32)
        if op in _EXACT and all(self._fits(x) for x in operands if x.dtype == INT64):
            return make(op, INT32, tuple(self._narrow(x) if x.dtype == INT64 else self(x) for x in operands))
        return None


def _clamped(scalar: Scalar) -> Scalar:
    return operation("maximum", operation("minimum", scalar, _LIMIT), -_LIMIT)
