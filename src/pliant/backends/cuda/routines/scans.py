"""Running totals along the middle axis of `[outer, length, inner]` tensors, and where a mask is true.

A warp scans a line 32 elements at a time. Where lines lie side by side, a thread takes each. If that leaves the GPU
idle, lines are cut into parts: one launch totals each part, one scans those totals, and one scans each part from the
total before it. Floats are accumulated in double precision, as on the CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pliant.backends.cuda.device_function import WARP
from pliant.backends.cuda.expressions import ThreadEmitter
from pliant.backends.cuda.frame import DeviceKernel, Frame, Plan
from pliant.backends.cuda.kernels import arguments_of, bound
from pliant.backends.cuda.routines.elements import Elements
from pliant.backends.llvm import scalar_ops
from pliant.backends.llvm.builder import I32, Value
from pliant.compiler.forms import listing_of
from pliant.compiler.kernel_ir import Buffer, Call, Kernel, Store, extent_of, loop_variable
from pliant.core import dtypes
from pliant.scalar import Scalar, as_index, cast, from_size
from pliant.scalar.expression import BOOL, INT64, constant, load
from pliant.sizes.arithmetic import ceiling_divide, flatten_index
from pliant.sizes.expression import Extent, Symbol, product

_COMBINERS = {"running_sum": "add", "running_product": "multiply", "running_maximum": "maximum"}
_FEWEST_SIDE_BY_SIDE, _SHORTEST_FOR_A_WARP = 16, 8
# A line is cut if it would take more steps than this, unless there are threads enough as it is.
_MOST_STEPS, _ENOUGH_THREADS = 32, 1 << 16
# Stands for a running total in the formulas that store one.
_TOTALS = Buffer("totals", (2,), dtypes.int64)
_TRUE = constant(True, BOOL)

State = Sequence[Value]


def _total(position: int, dtype: np.dtype) -> Scalar:
    return load(_TOTALS, position, dtype)


@dataclass(frozen=True)
class _Scan:
    """At each `index`, combine `terms` with all before them on their line, and do `stores` if `condition` holds."""

    combiner: str
    index: tuple[Symbol, Symbol, Symbol]
    terms: tuple[Scalar, ...]
    stores: tuple[Store, ...]
    condition: Scalar = _TRUE

    def combine(self, earlier: State, later: State) -> list[Value]:
        """The state of two neighbouring stretches together."""
        if self.combiner != "recurrence":
            return [scalar_ops.operate(self.combiner, self.terms[0].dtype, earlier[0], later[0])]
        factor, function = later[0], later[0].function

        def absorbed(value: Value) -> Value:
            # A factor of zero restarts, and a zero beats a run of factors that has overflowed.
            is_zero = (factor == 0) | ((abs(factor) == np.inf) & (value == 0)) if value.type.is_float else factor == 0
            return function.select(is_zero, 0, factor * value)

        return [absorbed(earlier[0]), absorbed(earlier[1]) + later[1]]


class _Pass:
    """A kernel in which a team of lanes takes a part of a line. It may start from `carried`, and may fill `totals`."""

    def __init__(
        self, scan: _Scan, team: int, part: Extent, carried: Sequence[Buffer] = (), totals: Sequence[Buffer] = ()
    ) -> None:
        self._scan, self._team, self._part, self._carried, self._totals = scan, team, part, carried, totals
        outer, length, inner = map(extent_of, scan.index)
        self._teams = outer, ceiling_divide(length, part) if carried or totals else 1, inner
        roots = (Store(_TOTALS, part, scalar) for scalar in (*scan.terms, scan.condition))
        used = arguments_of(Kernel(scan.index, (*scan.stores, *roots)))
        arguments = [each for each in (*used, *carried, *totals) if each is not _TOTALS]
        parts = arguments, scan.index, scan.terms, scan.stores, scan.condition, part, carried, totals
        self._code = DeviceKernel(f"scan {scan.combiner} {team}\n{listing_of(parts)}", arguments, self._write)

    def __call__(self, frame: Frame) -> None:
        self._code.launch_threads(frame, frame.size(product(self._teams)) * self._team)

    def _write(self, emitter: ThreadEmitter) -> None:
        function, scan, team = emitter.function, self._scan, self._team
        number, member = function.binary("udiv", function.thread_in_grid(), team), function.special("tid.x") & team - 1
        with function.when(number >= emitter.size(product(self._teams))):
            function.return_()
        outer, part, inner = emitter.coordinates(number, self._teams)
        start = part * emitter.size(self._part)
        stop = function.minimum(start + emitter.size(self._part), emitter.size(extent_of(scan.index[1])))
        types = [scalar_ops.memory_type(term.dtype) for term in scan.terms]
        carry = [function.variable(function.constant(type, 0)) for type in types]
        inner_count = emitter.size(self._teams[2])
        with function.when(part > 0):
            for each, buffer in zip(carry, self._carried):
                place = function.offset(emitter.pointer_of(buffer), number - inner_count, each.type)
                each.set(function.load(each.type, place))
        with function.loop(start, stop, team) as first:
            with bound(emitter, scan.index, (outer, function.minimum(first + member, stop - 1), inner)):
                state = list(map(emitter.scalar, scan.terms))
                for distance in (1 << bit for bit in range(team.bit_length() - 1)):
                    state = self._after(
                        [function.exchange("up", x, distance) for x in state], state, member >= distance
                    )
                state = self._after([each.get() for each in carry], state, first > (0 if self._carried else start))
                for position, (term, value) in enumerate(zip(scan.terms, state)):
                    emitter.know(_total(position, term.dtype), value)
                if not self._totals:
                    with function.when((first + member < stop) & emitter.scalar(scan.condition)):
                        emitter.store_all(scan.stores)
            last = function.cast(function.minimum(stop - first, team) - 1, I32)
            for each, value in zip(carry, state):
                each.set(value if team == 1 else function.exchange("idx", value, last))
        with function.when(member == 0):
            for each, buffer in zip(carry, self._totals):
                function.store(each.get(), function.offset(emitter.pointer_of(buffer), number, each.type))

    def _after(self, earlier: State, later: State, exists: Value) -> list[Value]:
        return [exists.function.select(exists, *both) for both in zip(self._scan.combine(earlier, later), later)]


def _plan_in_parts(scan: _Scan, team: int, part: Symbol) -> Plan:
    outer, length, inner = map(extent_of, scan.index)
    shape = outer, ceiling_divide(length, part), inner
    index = _index(shape)
    kinds = [dtypes.float64 if term.dtype.kind == "f" else dtypes.int64 for term in scan.terms]
    totals, carried = ([Buffer(name, shape, kind) for kind in kinds] for name in ("totals", "carried"))
    position = flatten_index(index, shape)
    terms = tuple(load(buffer, position, buffer.dtype.numpy) for buffer in totals)
    stores = tuple(Store(buffer, position, _total(k, buffer.dtype.numpy)) for k, buffer in enumerate(carried))
    middle = _Pass(_Scan(scan.combiner, index, terms, stores), WARP, shape[1])
    passes = _Pass(scan, team, part, totals=totals), middle, _Pass(scan, team, part, carried=carried)

    def run(frame: Frame) -> None:
        with frame.scratch(*totals, *carried):
            for each in passes:
                each(frame)

    return run


def _plan(scan: _Scan, in_order: bool = False) -> Plan:
    extents, part = list(map(extent_of, scan.index)), Symbol("part", 1)

    @functools.cache
    def variant(team: int, is_cut: bool) -> Plan:
        return _plan_in_parts(scan, team, part) if is_cut else _Pass(scan, team, extents[1])

    def run(frame: Frame) -> None:
        outer, length, inner = map(frame.size, extents)
        if outer * length * inner:
            team = 1 if in_order or inner >= _FEWEST_SIDE_BY_SIDE or length < _SHORTEST_FOR_A_WARP else WARP
            parts = 1 if in_order else min(_ENOUGH_THREADS // (outer * inner * team), length // (_MOST_STEPS * team))
            if parts > 1:
                frame.assign({part: -(-length // (parts * team)) * team})
            variant(team, parts > 1)(frame)

    return run


def _index(shape: Sequence[Extent]) -> tuple[Symbol, Symbol, Symbol]:
    return loop_variable("o", shape[0]), loop_variable("p", shape[1]), loop_variable("i", shape[2])


def plan_scan(call: Call) -> Plan:
    """A running sum, product or maximum, or a recurrence."""
    (result,), name = call.results, call.node.primitive.name
    index, dtype = _index(result.shape), result.dtype.numpy
    place = index[0], result.shape[1] - 1 - index[1] if call.node.params["reverse"] else index[1], index[2]
    wide = dtypes.float64.numpy if result.dtype.is_floating_point else INT64
    terms = tuple(cast(Elements(operand)[place], wide) for operand in call.operands)
    store = Store(result.buffer, flatten_index(place, result.shape), cast(_total(len(terms) - 1, wide), dtype))
    # A part of a product may overflow where the product from the start does not.
    in_order = name == "running_product" and result.dtype.is_floating_point
    return _plan(_Scan(_COMBINERS.get(name, name), index, terms, (store,)), in_order)


def plan_true_positions(call: Call) -> Plan:
    """Each true element learns its place in the result from the running count."""
    (mask,), (result,) = call.operands, call.results
    index, count = _index((1, mask.shape[0], 1)), _total(0, INT64)
    is_true, store = Elements(mask)[index[1:2]], Store(result.buffer, as_index(count) - 1, from_size(index[1]))
    fits = count <= from_size(result.shape[0])
    return _plan(_Scan("add", index, (cast(is_true, INT64),), (store,), is_true & fits))
