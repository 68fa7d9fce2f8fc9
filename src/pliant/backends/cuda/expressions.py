"""Emit scalar expressions for one thread, and reductions for one thread or for a team of lanes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pliant.backends.cuda.device_function import WARP, DeviceFunction
from pliant.backends.llvm import scalar_ops
from pliant.backends.llvm.builder import I1, I32, Value
from pliant.backends.llvm.expressions import ExpressionEmitter, Range, range_of
from pliant.backends.llvm.scalar_ops import memory_type
from pliant.backends.llvm.vector_math import exp_weight
from pliant.compiler.kernel_ir import Buffer, Store, loop_variable
from pliant.scalar.expression import Scalar, substitute_in
from pliant.sizes.arithmetic import maximum, unflatten_index
from pliant.sizes.expression import Extent, product, symbols_of
from pliant.sizes.prover import is_nonnegative

# A thread that may add more float32 terms than this adds them in float64, so that the error does not grow.
_LONGEST_RUN = 64
_FLOAT64 = np.dtype(np.float64)


class Team(NamedTuple):
    """`size` neighbouring lanes of a warp, a power of two, that work on one element. This one is number `member`."""

    size: int
    member: Value


class Nest(NamedTuple):
    """Reductions of one kind, directly inside each other, around `term`."""

    ranges: list[Range]
    term: Scalar

    @staticmethod
    def of(reduction: Scalar) -> Nest:
        """The nest that starts at a `reduce`."""
        ranges, term = [range_of(reduction)], reduction.operands[0]
        while term.op == "reduce" and term.combiner == reduction.combiner:
            ranges.append(range_of(term))
            term = term.operands[0]
        return Nest(ranges, term)

    def flattened(self) -> Nest:
        """The same terms in one loop, if no bounds depend on an outer one. A short last axis then wastes no lanes."""
        variables = {each.variable for each in self.ranges}
        bounds = (bound for each in self.ranges for bound in (each.start, each.stop))
        if len(self.ranges) == 1 or not all(variables.isdisjoint(symbols_of(bound)) for bound in bounds):
            return self
        lengths = [maximum(each.length, 0) for each in self.ranges]
        flat = loop_variable("r", product(lengths))
        values = {each.variable: each.start + at for each, at in zip(self.ranges, unflatten_index(flat, lengths))}
        return Nest([Range(flat, 0, product(lengths))], *substitute_in([self.term], values))


class ThreadEmitter(ExpressionEmitter):
    """Writes what one thread computes."""

    function: DeviceFunction

    def pointer(self, buffer: Buffer, address: Extent, dtype: np.dtype) -> Value:
        """Where the scalar at `address` lies."""
        return self.function.offset(self.pointer_of(buffer), self.size(address), memory_type(dtype))

    def _new_scalar(self, scalar: Scalar) -> Value:
        if scalar.op != "exp_weight":
            return super()._new_scalar(scalar)
        exponent = self.scalar(scalar.operands[0])
        if scalar.dtype == _FLOAT64:
            return exp_weight(exponent)
        return self.function.call("llvm.nvvm.ex2.approx.ftz.f", exponent.type, exponent * math.log2(math.e))

    def _load(self, buffer: Buffer, address: Extent, dtype: np.dtype) -> Value:
        value = self.function.load(memory_type(dtype), self.pointer(buffer, address, dtype))
        return value != 0 if dtype.kind == "b" else value

    def store(self, buffer: Buffer, address: Extent, dtype: np.dtype, value: Value) -> None:
        """Store a value of `dtype`."""
        self.put(value, self.pointer(buffer, address, dtype), dtype)

    def put(self, value: Value, pointer: Value, dtype: np.dtype) -> None:
        """Store a value of `dtype` through a `pointer`."""
        self.function.store(self.function.cast(value, memory_type(dtype)) if value.type == I1 else value, pointer)

    def store_all(self, stores: Iterable[Store]) -> None:
        """Compute every value and address, and only then store: a kernel may be writing over what it reads."""
        pending = []
        for buffer, address, scalar, combiner in stores:
            value, dtype = self.scalar(scalar), scalar.dtype
            if combiner != "replace":
                value = scalar_ops.operate(combiner, dtype, self._load(buffer, address, dtype), value)
            pending.append((value, self.pointer(buffer, address, dtype), dtype))
        for each in pending:
            self.put(*each)

    def know(self, scalar: Scalar, value: Value) -> None:
        """Let `value` stand for `scalar` until the current scope ends."""
        self._known[scalar] = value

    def coordinates(self, position: Value, extents: Sequence[Extent]) -> list[Value]:
        """The index that stands at a row-major `position`, which is in range."""
        index = []
        for extent in map(self.size, reversed(extents[1:])):
            whole = self.function.binary("udiv", position, extent)
            index.append(position - whole * extent)
            position = whole
        return [position, *reversed(index)] if extents else []

    def _reduce(self, scalar: Scalar) -> Value:
        return self._combined(scalar, Nest.of(scalar), None)

    def reduce_together(self, reduction: Scalar, team: Team) -> None:
        """Emit a reduction whose terms the team shares out. All its members must get here, and all get the result."""
        self.know(reduction, self._combined(reduction, Nest.of(reduction).flattened(), team))

    def _combined(self, reduction: Scalar, nest: Nest, team: Team | None) -> Value:
        function, combiner, dtype = self.function, reduction.combiner, reduction.dtype
        size, member = team or (1, 0)
        is_short = is_nonnegative(_LONGEST_RUN * size - product(each.length for each in nest.ranges))
        wide = _FLOAT64 if combiner == "add" and dtype == np.float32 and not is_short else dtype
        total = function.variable(scalar_ops.identity(function, combiner, wide))

        def run(depth: int) -> None:
            if depth == len(nest.ranges):
                term = scalar_ops.convert(self.scalar(nest.term), dtype, wide)
                total.set(scalar_ops.operate(combiner, wide, total.get(), term))
                return
            variable, start, stop = nest.ranges[depth]
            is_last = depth == len(nest.ranges) - 1
            first, last = self.size(start) + (member if is_last else 0), self.size(stop)
            with function.when(first < last), self.scope():
                if is_last:
                    self.hoist([nest.term], [variable])
                with function.loop(first, last, size if is_last else 1) as index, self.scope(variable, index):
                    run(depth + 1)

        run(0)
        result = total.get()
        if team is not None:
            members = self.members(team)
            for bit in reversed(range(size.bit_length() - 1)):
                result = scalar_ops.operate(
                    combiner, wide, result, function.exchange("bfly", result, 1 << bit, members)
                )
        return scalar_ops.convert(result, wide, dtype)

    def members(self, team: Team) -> Value | int:
        """The mask of a team's lanes. Other teams of the warp may be elsewhere, or have finished."""
        if team.size == WARP:
            return -1
        return ((1 << team.size) - 1) << (self.function.special("laneid", I32) & -team.size)
