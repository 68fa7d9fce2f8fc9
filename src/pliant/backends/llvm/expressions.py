"""Emit scalar and integer expressions. How memory is read and how a reduction is shared out is up to each backend."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pliant.backends.llvm import scalar_ops
from pliant.backends.llvm.builder import I64, Function, Value
from pliant.backends.llvm.builder.idioms import bisect
from pliant.backends.llvm.scalar_ops import register_type
from pliant.compiler.kernel_ir import Buffer
from pliant.scalar.expression import Computed, Scalar
from pliant.sizes.expression import Binary, Expression, Extent, Maximum, Minimum, Quotient, Symbol, map_atoms
from pliant.sizes.prover import is_nonnegative


class Range(NamedTuple):
    """The values that the variable of an inner loop takes."""

    variable: Symbol
    start: Extent
    stop: Extent

    @property
    def length(self) -> Extent:
        """How many there are, unless that is negative."""
        return self.stop - self.start


def range_of(loop: Scalar) -> Range:
    """The range of a `reduce` or a `search`."""
    assert loop.variable is not None
    return Range(loop.variable, *loop.bounds)


class ExpressionEmitter:
    """Writes expressions into a function, each at most once in the loops where it is valid."""

    def __init__(
        self, function: Function, pointer_of: Callable[[Buffer], Value], size_of: Callable[[Symbol], Value]
    ) -> None:
        self.function = function
        self.pointer_of = pointer_of
        self.size_of = size_of
        self._known: ChainMap[Scalar | Expression, Value] = ChainMap()

    @contextlib.contextmanager
    def scope(self, variable: Symbol | None = None, value: Value | None = None) -> Iterator[None]:
        """Forget at the end what was emitted inside, where `variable` has `value`."""
        self._known = self._known.new_child({} if variable is None or value is None else {variable: value})
        yield
        self._known = self._known.parents

    def hoist(self, roots: Iterable[Scalar], inner: Iterable[Symbol]) -> None:
        """Emit here the parts of `roots` that none of the `inner` loop variables affects."""
        pending = [(root, frozenset(inner)) for root in roots][::-1]
        seen = set()
        while pending:
            scalar, blocked = pending.pop()
            if scalar not in seen:
                seen.add(scalar)
                if scalar.symbols.isdisjoint(blocked):
                    self.scalar(scalar)
                elif scalar.variable is None:
                    # What an inner loop reads may not exist if it runs no iterations, so that loop hoists for itself.
                    pending += [(child, blocked) for child in reversed(scalar.children)]

    def size(self, size: Extent) -> Value:
        """The value of an integer expression."""
        if isinstance(size, int):
            return self.function.constant(I64, size)
        if size not in self._known:
            self._known[size] = self._new_size(size)
        return self._known[size]

    def _new_size(self, size: Expression) -> Value:
        function = self.function
        if isinstance(size, Symbol):
            return self.size_of(size)
        if isinstance(size, Computed):
            return self.scalar(size.scalar)
        if not isinstance(size, Binary):
            return map_atoms(size, self.size)
        left, right = self.size(size.left), self.size(size.right)
        if isinstance(size, Minimum | Maximum):
            return (function.minimum if isinstance(size, Minimum) else function.maximum)(left, right)
        is_signed = not (is_nonnegative(size.left) and is_nonnegative(size.right))
        return scalar_ops.divide_integers(
            "floor_divide" if isinstance(size, Quotient) else "remainder", left, right, is_signed
        )

    def scalar(self, scalar: Scalar) -> Value:
        """The value of a scalar expression."""
        if scalar not in self._known:
            self._known[scalar] = self._new_scalar(scalar)
        return self._known[scalar]

    def _new_scalar(self, scalar: Scalar) -> Value:
        op, dtype = scalar.op, scalar.dtype
        if op == "constant":
            return scalar_ops.constant(self.function, scalar.payload, dtype)
        if op == "size":
            return self.size(scalar.payload)
        if op == "load":
            return self._load(scalar.buffer, scalar.address, dtype)
        if op == "reduce":
            return self._reduce(scalar)
        if op == "search":
            return self._search(scalar)
        operands = [self.scalar(operand) for operand in scalar.operands]
        if op == "select":
            return self.function.select(*operands)
        if op == "bitcast":
            return self.function.bitcast(operands[0], register_type(dtype))
        if op == "cast":
            return scalar_ops.convert(operands[0], scalar.operands[0].dtype, dtype)
        return scalar_ops.operate(op, scalar.operands[0].dtype, *operands)

    def _load(self, buffer: Buffer, address: Extent, dtype: np.dtype) -> Value:
        raise NotImplementedError

    def _reduce(self, scalar: Scalar) -> Value:
        raise NotImplementedError

    def _search(self, scalar: Scalar) -> Value:
        variable, start, stop = range_of(scalar)

        def holds(index: Value) -> Value:
            with self.scope(variable, index):
                return self.scalar(scalar.operands[0])

        return bisect(self.size(start), self.size(stop), holds)
