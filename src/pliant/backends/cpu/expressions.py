"""Emit scalar and integer expressions, one lane or a vector of lanes at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from pliant.backends.cpu.target import Target
from pliant.backends.llvm import scalar_ops
from pliant.backends.llvm.builder import F64, I1, I64, Function, Value
from pliant.backends.llvm.builder.idioms import fold_lanes
from pliant.backends.llvm.expressions import ExpressionEmitter, range_of
from pliant.backends.llvm.scalar_ops import memory_type
from pliant.compiler.kernel_ir import Buffer, Store
from pliant.scalar.expression import Scalar, computed_in, walk
from pliant.sizes.expression import (
    Expression,
    Extent,
    Symbol,
    product,
    stride_of,
    symbols_of,
)
from pliant.sizes.prover import is_nonnegative

# Two vectors of partial results hide most of an addition's latency.
_ACCUMULATORS = 2
_LONGEST_RUN = 64


@dataclass
class Lanes:
    """The iterations of one loop that run side by side: `count` of them from `first`, less those past `remaining`."""

    variable: Symbol
    first: Value
    count: int
    remaining: Value | None
    mask: Value | None


def natural_lanes(scalars: Iterable[Scalar], target: Target) -> int:
    """How many lanes fill a register with the floats of these expressions, or with 32-bit values."""
    widths = {scalar.dtype.itemsize for scalar in scalars if scalar.dtype.kind == "f" and scalar.symbols}
    return target.vector_bytes // (8 if widths == {8} else 4)


def fitted_lanes(lanes: int, extent: Extent) -> int:
    """No more lanes than a loop of known length can use."""
    return min(lanes, 1 << max(extent - 1, 0).bit_length()) if isinstance(extent, int) else lanes


def unit_strides(scalars: Iterable[Scalar], variable: Symbol) -> int:
    """How many loads walk through memory element by element as `variable` counts, less those that jump."""
    strides = (stride_of(scalar.address, variable) for scalar in scalars if scalar.op == "load")
    return sum(0 if stride == 0 else 1 if stride in (1, 2) else -1 for stride in strides)


def can_vectorize(scalars: Iterable[Scalar], variable: Symbol) -> bool:
    """Whether every inner loop takes the same steps for each value of `variable`."""
    for scalar in scalars:
        if scalar.op == "search" and variable in scalar.symbols:
            return False
        if scalar.op == "reduce" and any(variable in symbols_of(bound) for bound in scalar.bounds):
            return False
    return True


class Emitter(ExpressionEmitter):
    """Writes expressions a vector at a time. A value that does not depend on the vectorised variable stays a scalar."""

    def __init__(
        self,
        function: Function,
        target: Target,
        pointer_of: Callable[[Buffer], Value],
        size_of: Callable[[Symbol], Value],
    ) -> None:
        super().__init__(function, pointer_of, size_of)
        self.target = target
        self.lanes: Lanes | None = None

    @contextlib.contextmanager
    def across(self, variable: Symbol, first: Value, count: int, remaining: Value | None) -> Iterator[Value | None]:
        """Emit for `count` values of `variable` at once, less those past `remaining`. Gives their mask."""
        mask = None if remaining is None else self.function.lane_mask(remaining, count)
        self.lanes = Lanes(variable, first, count, remaining, mask)
        with self.scope():
            yield mask
        self.lanes = None

    def loop(self, variable: Symbol, start: Value, stop: Value, count: int, body: Callable[[], None]) -> None:
        """Run `body` over a range, `count` iterations at a time."""
        function = self.function
        if count == 1:
            with function.loop(start, stop) as index, self.scope(variable, index):
                body()
            return

        def vector_body(first: Value, is_partial: bool) -> None:
            with self.across(variable, first, count, stop - first if is_partial else None):
                body()

        length = (stop - start).number
        is_even = length is not None and length % count == 0
        if is_even or self.target.cheap_masks or (length is not None and length < count):
            with function.loop(start, stop, count) as first:
                vector_body(first, not is_even)
            return
        whole_stop = stop - ((stop - start) & (count - 1))
        with function.loop(start, whole_stop, count) as first:
            vector_body(first, False)
        with function.when(whole_stop < stop):
            vector_body(whole_stop, True)

    def _new_size(self, size: Expression) -> Value:
        if self.lanes is not None and size is self.lanes.variable:
            return self.function.iota(I64.vector(self.lanes.count)) + self.lanes.first
        return super()._new_size(size)

    def vector(self, scalar: Scalar) -> Value:
        """The value of a scalar expression in each of the current lanes, even if it is the same in all."""
        assert self.lanes is not None
        return self.function.splat(self.scalar(scalar), self.lanes.count)

    # Memory

    def _stride(self, address: Extent) -> Extent | None:
        return 0 if self.lanes is None else stride_of(address, self.lanes.variable)

    def _first_pointer(self, buffer: Buffer, address: Extent, stride: int, dtype: np.dtype) -> Value:
        """Where the first lane reads or writes, for an address that grows evenly."""
        if self.lanes is None or stride == 0:
            position = self.size(address)
        else:
            position = self.size(address - stride * self.lanes.variable) + self.lanes.first * stride
        return self.function.offset(self.pointer_of(buffer), position, memory_type(dtype))

    def pointer_to(self, load: Scalar) -> Value:
        """Where a load reads, outside any lanes."""
        return self._first_pointer(load.buffer, load.address, 0, load.dtype)

    def _pair_mask(self, lanes: Lanes, less: int) -> Value:
        """The mask of twice as many scalars as there are live lanes, less the last `less`."""
        live = (
            self.size(lanes.count) if lanes.remaining is None else self.function.minimum(lanes.remaining, lanes.count)
        )
        return self.function.lane_mask(live * 2 - less, 2 * lanes.count)

    def _load(self, buffer: Buffer, address: Extent, dtype: np.dtype) -> Value:
        function, lanes, element, stride = self.function, self.lanes, memory_type(dtype), self._stride(address)
        if lanes is None or stride == 0:
            value = function.load(element, self._first_pointer(buffer, address, 0, dtype))
        elif stride == 1:
            value = function.load(
                element.vector(lanes.count), self._first_pointer(buffer, address, 1, dtype), lanes.mask
            )
        elif stride == 2:
            # One part of complex values: a wide load and a shuffle beat a gather.
            pointer = self._first_pointer(buffer, address, 2, dtype)
            both = function.load(element.vector(2 * lanes.count), pointer, self._pair_mask(lanes, 1))
            value = function.shuffle(both, None, range(0, 2 * lanes.count, 2))
        else:
            value = function.gather(element, self._pointers(buffer, address, dtype), lanes.mask)
        return value != 0 if dtype.kind == "b" else value

    def _pointers(self, buffer: Buffer, address: Extent, dtype: np.dtype) -> Value:
        assert self.lanes is not None
        positions = self.function.splat(self.size(address), self.lanes.count)
        return self.function.offset(self.pointer_of(buffer), positions, memory_type(dtype))

    def store_all(self, stores: Iterable[Store]) -> None:
        """Compute every value, and only then store them: a kernel may be writing over what it reads."""
        values = {}
        for store in stores:
            value, dtype = self.scalar(store.value), store.value.dtype
            if store.combiner != "replace":
                value = scalar_ops.operate(store.combiner, dtype, self._load(store.buffer, store.address, dtype), value)
            for index in computed_in(store.address):
                self.scalar(index)
            value = self.function.cast(value, memory_type(dtype)) if value.type.element == I1 else value
            values[store.buffer, store.address] = value, dtype
        while values:
            (buffer, address), (value, dtype) = next(iter(values.items()))
            del values[buffer, address]
            is_pair = self._stride(address) == 2 and (buffer, address + 1) in values
            self.store(buffer, address, dtype, value, values.pop((buffer, address + 1))[0] if is_pair else None)

    def store(
        self, buffer: Buffer, address: Extent, dtype: np.dtype, value: Value, neighbour: Value | None = None
    ) -> None:
        """Store a value of the buffer's type, and with it a `neighbour` at the next address."""
        function, lanes = self.function, self.lanes
        if lanes is None:
            function.store(value, self._first_pointer(buffer, address, 0, dtype))
            return
        value = function.splat(value, lanes.count)
        if neighbour is not None:
            order = [lane + half for lane in range(lanes.count) for half in (0, lanes.count)]
            both = function.shuffle(value, function.splat(neighbour, lanes.count), order)
            mask = None if lanes.mask is None else self._pair_mask(lanes, 0)
            function.store(both, self._first_pointer(buffer, address, 2, dtype), mask)
        elif self._stride(address) == 1:
            function.store(value, self._first_pointer(buffer, address, 1, dtype), lanes.mask)
        else:
            function.scatter(value, self._pointers(buffer, address, dtype), lanes.mask)

    # Inner loops

    def _reduce(self, scalar: Scalar) -> Value:
        """Nested reductions of one kind share an accumulator, which has a lane for each lane of the innermost loop."""
        function, combiner, dtype = self.function, scalar.combiner, scalar.dtype
        nest, term = [range_of(scalar)], scalar.operands[0]
        while term.op == "reduce" and term.combiner == combiner:
            nest.append(range_of(term))
            term = term.operands[0]
        nodes, innermost = walk(term), nest[-1]
        own_lanes = 1
        if self.lanes is None and can_vectorize(nodes, innermost.variable):
            own_lanes = fitted_lanes(_ACCUMULATORS * natural_lanes(nodes, self.target), innermost.length)
        is_varying = self.lanes is not None and self.lanes.variable in scalar.symbols
        width = self.lanes.count if self.lanes is not None and is_varying else own_lanes
        identity = function.splat(scalar_ops.identity(function, combiner, dtype), width)
        total = function.variable(identity)
        # A long float32 sum is added up in short runs, whose totals meet in float64, so that its error does not grow.
        run_length = _LONGEST_RUN * own_lanes
        is_short = is_nonnegative(run_length - product(loop.length for loop in nest))
        is_in_runs = combiner == "add" and dtype == np.float32 and not is_short
        wide_total = function.variable(function.constant(F64.vector(width), 0)) if is_in_runs else None

        def accumulate() -> None:
            combined = scalar_ops.operate(combiner, dtype, total.get(), self.scalar(term))
            mask = self.lanes.mask if self.lanes is not None and own_lanes > 1 else None
            total.set(combined if mask is None else function.select(mask, combined, total.get()))

        def run(depth: int) -> None:
            variable, start, stop = nest[depth]
            first, last = self.size(start), self.size(stop)
            if depth < len(nest) - 1:
                with self.scope():
                    self.loop(variable, first, last, 1, lambda: run(depth + 1))
                return
            with function.when(first < last), self.scope():
                self.hoist([term], [variable])
                if wide_total is None:
                    self.loop(variable, first, last, own_lanes, accumulate)
                    return
                with function.loop(first, last, run_length) as begin:
                    self.loop(variable, begin, function.minimum(begin + run_length, last), own_lanes, accumulate)
                    wide_total.set(wide_total.get() + function.cast(total.get(), F64))
                    total.set(identity)

        run(0)
        result, result_dtype = (total.get(), dtype) if wide_total is None else (wide_total.get(), np.dtype(np.float64))
        if own_lanes > 1:
            result = fold_lanes(result, functools.partial(scalar_ops.operate, combiner, result_dtype))
        return scalar_ops.convert(result, result_dtype, dtype)
