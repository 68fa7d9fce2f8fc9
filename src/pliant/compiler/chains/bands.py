"""Prove which columns of a row a chain may skip: those where comparisons in its mask make every term vanish.

A masked weight is 0 only while nothing is NaN or infinite, and a row that is masked throughout is NaN after a softmax.
So the proof assumes that the numbers involved are of moderate size, and the band says that it holds only if they are.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pliant.compiler.contraction import LONGEST, TRUE, Band, Contraction
from pliant.compiler.indices import as_polynomial
from pliant.compiler.kernel_ir import Buffer, Step, Store, extent_of, loads_in
from pliant.compiler.lowering.formulas import Writer
from pliant.compiler.lowering.reductions import lower_reduction
from pliant.compiler.ranges import ONE, ZERO, Range, Ranges
from pliant.compiler.schedule import Schedule
from pliant.core import dtypes
from pliant.primitives.reductions import reduce_max
from pliant.scalar import Scalar, cast, from_size
from pliant.scalar.expression import COMPARISONS, INT64, Computed, load, walk
from pliant.sizes.arithmetic import floor_divide, maximum, minimum
from pliant.sizes.expression import Extent, Symbol, atoms_of, split_on, symbols_of, terms_of

# What "moderate" may mean. The smaller one serves masks that fill with a number such as -10,000.
_LIMITS = (2.0**20, 2.0**12)
# How many cases that hide nothing alone are tried in pairs.
_MOST_PAIRED = 12


class _Case(NamedTuple):
    """A comparison has a value. Where it has the other, the column is at least each low and below each high."""

    comparison: Scalar
    value: bool
    lows: list[Extent]
    highs: list[Extent]


class BandFinder:
    """Gives the chains of one domain their bands, in the order in which they run."""

    def __init__(self, writer: Writer, schedule: Schedule) -> None:
        self._writer, self._schedule = writer, schedule
        self._magnitudes: dict[Buffer, Scalar] = {}

    def banded(self, step: Contraction) -> list[Step]:
        """`step` with a band if it has one, after the kernels that measure its operands."""
        assert step.chain is not None
        low: Extent = 0
        high, conditions = extent_of(step.column), dict.fromkeys([TRUE])
        measured: dict[Buffer, float] = {}
        for cases, proof in _proofs(step):
            # A column that counts lies outside at least one of the cases.
            if all(case.lows for case in cases):
                low = maximum(low, functools.reduce(minimum, (functools.reduce(maximum, x.lows) for x in cases)))
            if all(case.highs for case in cases):
                high = minimum(high, functools.reduce(maximum, (functools.reduce(minimum, x.highs) for x in cases)))
            conditions.update(dict.fromkeys(proof.conditions))
            conditions.update(dict.fromkeys(x for case in cases for x in _against_overflow(case.comparison, step)))
            measured.update({buffer: min(proof.limit, measured.get(buffer, proof.limit)) for buffer in proof.buffers})
        if (low, high) == (0, extent_of(step.column)):
            return [step]
        self._writer.location, self._writer.block.steps = step.location, []
        limited = [self._magnitude(buffer) <= limit for buffer, limit in measured.items()]
        band = Band(low, high, functools.reduce(operator.and_, [*conditions, *limited]))
        return [*self._writer.block.steps, replace(step, chain=step.chain._replace(band=band))]

    def _magnitude(self, buffer: Buffer) -> Scalar:
        """The largest absolute value in a buffer, or NaN."""
        if buffer in self._magnitudes:
            return self._magnitudes[buffer]
        own = buffer.dtype.to_real()
        wide = dtypes.computation_dtype(own)
        every = self._writer.formula(
            (buffer.length,), wide, lambda at: abs(cast(load(buffer, at[0], own.numpy), wide.numpy))
        )
        largest = lower_reduction(self._writer, self._schedule, reduce_max, every, (0,))
        self._writer.settle(largest)
        return self._magnitudes.setdefault(buffer, largest[(0,)])


def _proofs(step: Contraction) -> Iterator[tuple[Sequence[_Case], _Proof]]:
    """The cases in which a chain's terms vanish: alone, or two together, as behind the prefix of a causal mask."""

    def proof_for(*cases: _Case) -> _Proof | None:
        is_useful = all(case.lows for case in cases) or all(case.highs for case in cases)
        attempts = (_Proof(step, cases, limit) for limit in _LIMITS if is_useful)
        return next((proof for proof in attempts if proof.succeeds()), None)

    unproved = []
    for comparison, value in itertools.product(_comparisons(step), (False, True)):
        margins = list(_margins(comparison, not value, step))
        lows = [-floor_divide(rest, slope) for slope, rest in margins if slope > 0]
        highs = [floor_divide(rest, -slope) + 1 for slope, rest in margins if slope < 0]
        if proof := proof_for(case := _Case(comparison, value, lows, highs)):
            yield (case,), proof
        elif margins:
            unproved.append(case)
    for first, second in itertools.combinations(unproved[:_MOST_PAIRED], 2):
        if first.comparison is not second.comparison and (proof := proof_for(first, second)):
            yield (first, second), proof


def _comparisons(step: Contraction) -> list[Scalar]:
    assert step.chain is not None
    nodes = walk(*(store.value for store in step.chain.stores), *(second.left for second in step.chain.products))
    return [x for x in nodes if x.op in COMPARISONS and x.operands[0].dtype == INT64 and step.column in x.symbols]


def _margins(comparison: Scalar, value: bool, step: Contraction) -> Iterator[tuple[int, Extent]]:
    """Inequalities `slope * column + rest >= 0` that follow if the comparison has this value."""
    left, right = comparison.operands
    if comparison.op in ("less", "less_equal"):
        is_strict = (comparison.op == "less") == value
        orders = [(left, right, is_strict) if value else (right, left, is_strict)]
    else:
        orders = [(left, right, False), (right, left, False)] if (comparison.op == "equal") == value else []
    for lower, upper, is_strict in orders:
        margin = as_polynomial(upper) - as_polynomial(lower) - int(is_strict)
        for linear in _linear_forms(margin, step.column):
            slope, rest = split_on(linear, step.column)
            is_small = all(abs(factor) < LONGEST and len(atoms) <= 1 for atoms, factor in terms_of(linear))
            is_of_row = step.groups[-1] not in symbols_of(rest) and step.column not in symbols_of(rest)
            if isinstance(slope, int) and slope and is_small and is_of_row and _is_known_early(rest, step):
                yield slope, rest


def _is_known_early(size: Extent, step: Contraction) -> bool:
    return all(read.buffer in step.operands for read in loads_in(from_size(size)))


def _linear_forms(margin: Extent, column: Symbol) -> list[Extent]:
    """Margins that follow from `margin >= 0`, without its absolute value or its quotient of the column."""
    for atom in atoms_of(margin):
        if isinstance(atom, Computed) and column in atom.symbols:
            (factor, rest), op, operands = split_on(margin, atom), atom.scalar.op, atom.scalar.operands
            if op == "absolute" and factor == -1:
                return [rest - as_polynomial(operands[0]), rest + as_polynomial(operands[0])]
            if op == "floor_divide" and factor in (1, -1) and operands[1].op == "constant" and operands[1].payload > 0:
                dividend, divisor = as_polynomial(operands[0]), operands[1].payload
                return [dividend + divisor * rest if factor == 1 else divisor * (rest + 1) - 1 - dividend]
    return [margin]


def _against_overflow(comparison: Scalar, step: Contraction) -> Iterator[Scalar]:
    """Conditions under which the integers in a comparison are as exact as the margins take them to be."""
    pending = [as_polynomial(operand) for operand in comparison.operands]
    while pending:
        size = pending.pop()
        rest = size
        for atom in atoms_of(size):
            if isinstance(atom, Computed) and step.column in atom.symbols:
                pending += map(as_polynomial, atom.scalar.operands)
            if step.column in atom.symbols:
                rest = split_on(rest, atom)[1]
        # A part that is the same along the row may have wrapped in its own arithmetic, as it has in the margin.
        if not isinstance(rest, int):
            yield (from_size(rest) < LONGEST) & (from_size(rest) > -LONGEST)


def _is_by_row(quotient: Scalar, inner: set[Symbol]) -> bool:
    """Whether something that varies along a row is divided by something that is not known, but does not vary."""
    dividend, divisor = quotient.operands
    return not dividend.symbols.isdisjoint(inner) and divisor.symbols.isdisjoint(inner) and divisor.op != "constant"


class _Proof:
    """Whether a chain's terms vanish where all of `cases` hold, if the numbers in them are within `limit`."""

    def __init__(self, step: Contraction, cases: Sequence[_Case], limit: float) -> None:
        self.limit = limit
        self.conditions: list[Scalar] = []
        self.buffers: list[Buffer] = []
        self._step, self._assumed = step, {case.comparison: ONE if case.value else ZERO for case in cases}
        self._inner = set(step.variables) - {*step.groups, step.row}
        self._products = {first.element: first for first in step.products}
        self._ranges = Ranges(self._given, step.variables)

    def succeeds(self) -> bool:
        assert self._step.chain is not None
        chain = self._step.chain
        terms = (self._ranges.of(second.left * second.right) for second in chain.products)
        return all(term == ZERO for term in terms) and all(map(self._vanishes, chain.stores))

    def _vanishes(self, store: Store) -> bool:
        known = self._ranges.of(store.value)
        if known is None or store.combiner == "multiply":
            return False
        if store.combiner == "add" or store.value.dtype.kind == "b":
            return known == (ONE if store.combiner == "minimum" else ZERO)
        nearest = -known.high if store.combiner == "maximum" else known.low
        if store.value.dtype.kind != "f" or nearest <= self.limit:
            return False
        if nearest < float("inf"):
            self._given(load(store.buffer, store.address, store.value.dtype))
        return True

    def _given(self, node: Scalar) -> Range | None:
        if node in self._assumed:
            return self._assumed[node]
        if node.dtype.kind in "iub" or node.op == "constant":
            return None
        if node in self._products:
            first, depth = self._products[node], extent_of(self._products[node].depth)
            # The factor of two is for rounding. A bound that overflows has no range, as the sum may be NaN.
            bound = abs(first.left * first.right) * (2 * (depth if isinstance(depth, int) else LONGEST))
            known = self._ranges.of(bound)
            return Range(-known.high, known.high) if known and known.high < float("inf") else None
        if node.op == "divide" and _is_by_row(node, self._inner):
            # A divisor of moderate size could be zero, so it is its reciprocal that has to be moderate.
            return self._ranges.of(node.operands[0] * (2 / node.operands[1]))
        if node.symbols.isdisjoint(self._inner):
            wide = node if node.dtype.itemsize >= 4 else cast(node, dtypes.float32.numpy)
            self.conditions.append(abs(wide) <= self.limit)
        elif node.op == "load":
            self.buffers.append(node.buffer)
        else:
            return None
        return Range(-self.limit, self.limit)
