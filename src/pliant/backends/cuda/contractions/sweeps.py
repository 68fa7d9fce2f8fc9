"""The kernel of a chain. A block owns some rows or some columns, and sweeps the other axis 32 at a time.

Each warp has 16 of the block's lines. For a tile of pairs it multiplies the first products into shared memory, runs
the pairs' formulas with two lanes to a line, and multiplies the weights that those give into sums that it keeps in
registers. Since the formulas are in a loop of their own, the code grows little with them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pliant.backends.cuda.contractions.multipliers import Method, Sums, method_for
from pliant.backends.cuda.contractions.tables import Tables
from pliant.backends.cuda.contractions.tasks import each_task
from pliant.backends.cuda.contractions.tiles import CHUNK_BYTES, Layout, Operand, Tile, each_element, vector_of
from pliant.backends.cuda.device_function import WARP
from pliant.backends.cuda.expressions import ThreadEmitter
from pliant.backends.llvm import scalar_ops
from pliant.backends.llvm.builder import I1, I32, I64, Value, Variable
from pliant.compiler.contraction import TRUE, Band, Contraction, Product
from pliant.compiler.kernel_ir import Store, extent_of, loads_in
from pliant.scalar.expression import Scalar, computed_in, from_size, walk
from pliant.sizes.arithmetic import ceiling_divide
from pliant.sizes.expression import Symbol

ROWS_PER_WARP = 16
# One lane for each, so that what depends only on the swept variable is computed once, and then shuffled.
_SWEPT = WARP
# A formula with more nodes than this is not unrolled.
_LARGEST_UNROLLED = 64


class Sweep(NamedTuple):
    """What one pass over a block's pairs gives."""

    totals: tuple[Store, ...] = ()
    products: tuple[Product, ...] = ()
    sums: tuple[Store, ...] = ()

    @property
    def roots(self) -> list[Scalar]:
        """What is computed for each pair."""
        addresses = (scalar for store in self.sums for scalar in computed_in(store.address))
        return [*(x.value for x in (*self.totals, *self.sums)), *addresses, *(x.left for x in self.products)]


class _Sides(NamedTuple):
    """A product for a block: `own` has the block's lines, and `other` is filled again for each tile of pairs."""

    method: Method
    own: Operand
    other: Operand


def _parts_of(roots: Sequence[Scalar], variable: Symbol, other: Symbol) -> list[Scalar]:
    """The largest parts of some formulas that depend on `variable`, but not on `other`."""
    pending, seen = list(roots), dict.fromkeys(roots)
    while pending:
        scalar = pending.pop()
        if other in scalar.symbols and scalar.variable is None:
            pending += (child for child in scalar.children if child not in seen)
            seen.update(dict.fromkeys(scalar.children))
    return [scalar for scalar in seen if variable in scalar.symbols and other not in scalar.symbols]


class SweepKernel:
    """The sizes of a kernel's tiles. `width` is the most depth, and the most features, that one holds."""

    def __init__(
        self, step: Contraction, own: Symbol, sweeps: list[Sweep], tables: Tables, warps: int, width: int, tf32: bool
    ) -> None:
        self.step, self.sweeps, self.tables, self.width = step, sweeps, tables, width
        self.own, self.swept = own, step.column if own is step.row else step.row
        self.threads, self.height = WARP * warps, ROWS_PER_WARP * warps
        self.tiles = ceiling_divide(extent_of(own), self.height)
        self.sides: dict[Product, _Sides] = {}
        for first in step.products:
            method = method_for(first.left, first.right, step.variables, tf32, splits=False)
            left, right = Operand(method.left, step.row, first.depth), Operand(method.right, step.column, first.depth)
            self.sides[first] = _Sides(method, *((left, right) if own is step.row else (right, left)))
        for second in (second for sweep in sweeps for second in sweep.products):
            assert second.feature is not None
            method = method_for(second.left, second.right, step.variables, tf32, splits=True)
            weights, values = Operand(method.left, own, self.swept), Operand(method.right, second.feature, self.swept)
            self.sides[second] = _Sides(method, weights, values)
        self.result = Layout(self.sides[step.products[0]].method.total, self.height, width, True)
        self.shared_bytes = max(self.result.bytes, *(self.places(sweep)[1] for sweep in sweeps))

    def firsts(self, sweep: Sweep) -> list[Product]:
        """The first products that a sweep reads."""
        reads = loads_in(*sweep.roots)
        return [first for first in self.step.products if first.element in reads]

    def places(self, sweep: Sweep) -> tuple[dict[object, tuple[Layout, int]], int]:
        """The layout and the offset of each of a sweep's tiles, and their bytes. All `other` operands share a place."""
        kept: dict[object, Layout] = {}
        passing: dict[object, Layout] = {}
        for first in self.firsts(sweep):
            method, own, other = self.sides[first]
            kept[own], passing[other] = own.layout(self.height, self.width), other.layout(_SWEPT, self.width)
            kept[first] = Layout(method.total, self.height, _SWEPT, True)
        for second in sweep.products:
            _, own, other = self.sides[second]
            kept[own] = Layout(scalar_ops.memory_type(own.value.dtype), self.height, _SWEPT, True)
            passing[other] = other.layout(self.width, _SWEPT)
        *starts, end = itertools.accumulate((layout.bytes for layout in kept.values()), initial=0)
        places = {key: (layout, start) for (key, layout), start in zip(kept.items(), starts)}
        places |= {key: (layout, end) for key, layout in passing.items()}
        return places, end + max((layout.bytes for layout in passing.values()), default=0)

    def write(self, emitter: ThreadEmitter) -> None:
        """Emit the kernel."""
        emitter.function.prefer_registers()
        memory = emitter.function.shared()
        with each_task(emitter, self.step, self.tiles) as number:
            _Task(self, emitter, memory, number * self.height).write()


class _Task:
    """The code for one block's lines, from `start` on."""

    def __init__(self, kernel: SweepKernel, emitter: ThreadEmitter, memory: Value, start: Value) -> None:
        assert kernel.step.chain is not None
        self.kernel, self.emitter, self.function, self.memory = kernel, emitter, emitter.function, memory
        self.start, self.band = start, kernel.step.chain.band
        self.own_count, self.swept_count = (emitter.size(extent_of(x)) for x in (kernel.own, kernel.swept))
        thread = self.function.special("tid.x", I32)
        self.lane, self.first_line = thread & (WARP - 1), thread // WARP * ROWS_PER_WARP
        self.line, self.half = self.first_line + (self.lane & (ROWS_PER_WARP - 1)), self.lane // ROWS_PER_WARP
        self.is_inside = start + self.function.cast(self.line, I64) < self.own_count

    @contextlib.contextmanager
    def _at(self, variable: Symbol, start: Value, offset: Value) -> Iterator[None]:
        """Bind the own or the swept variable. Threads beyond the edge repeat the last value, which is safe to read."""
        count = self.own_count if variable is self.kernel.own else self.swept_count
        with self.emitter.scope(variable, self.function.minimum(start + self.function.cast(offset, I64), count - 1)):
            yield

    def write(self) -> None:
        function, sweeps, band = self.function, self.kernel.sweeps, self.band
        low, high = function.variable(0), function.variable(self.swept_count)
        if band is not None and self.kernel.own is self.kernel.step.row:
            # A multiple of 8 keeps chunks aligned.
            low.set(function.maximum(self._over_rows(from_size(band.low), "minimum"), 0) & -8)
            high.set(function.minimum(self._over_rows(from_size(band.high), "maximum"), self.swept_count))
            if band.holds is not TRUE:
                with function.forever() as attempts, self.emitter.scope():
                    for sweep in (sweep for sweep in sweeps if sweep.totals):
                        self._sweep(sweep, low.get(), high.get())
                    is_whole = (low.get() == 0) & (high.get() == self.swept_count)
                    attempts.break_if(is_whole | self._over_rows(band.holds, "minimum"))
                    low.set(0)
                    high.set(self.swept_count)
                    function.barrier()
                sweeps = [sweep for sweep in sweeps if not sweep.totals]
        for sweep in sweeps:
            self._sweep(sweep, low.get(), high.get())

    def _over_lanes(self, value: Value, scalar: Scalar, combiner: str, distances: Sequence[int]) -> Value:
        for distance in distances:
            value = scalar_ops.operate(combiner, scalar.dtype, value, self.function.exchange("bfly", value, distance))
        return value

    def _over_rows(self, scalar: Scalar, combiner: str) -> Value:
        """A formula's extreme over the block's rows. Each warp works it out for itself."""
        values = []
        for done in range(0, self.kernel.height, WARP):
            with self._at(self.kernel.own, self.start, (self.lane + done) & (self.kernel.height - 1)):
                values.append(self.emitter.scalar(scalar))
        value = functools.reduce(functools.partial(scalar_ops.operate, combiner, scalar.dtype), values)
        return self._over_lanes(value, scalar, combiner, (1, 2, 4, 8, 16))

    def _meets_band(self, band: Band, first_row: Value) -> Value:
        """Whether any of a tile's rows needs the block's columns."""
        emitter = self.emitter
        with self._at(self.kernel.swept, first_row, self.lane):
            overlaps = (emitter.size(band.low) < self.start + self.kernel.height) & (
                emitter.size(band.high) > self.start
            )
            needs = overlaps | ~emitter.scalar(band.holds)
        return self.function.call("llvm.nvvm.vote.any.sync", I1, self.function.constant(I32, -1), needs)

    def _sweep(self, sweep: Sweep, low: Value, high: Value) -> None:
        function, emitter, kernel = self.function, self.emitter, self.kernel
        tiles = {key: Tile(x, function.offset(self.memory, at)) for key, (x, at) in kernel.places(sweep)[0].items()}
        counts = [emitter.size(extent_of(kernel.sides[second].other.line)) for second in sweep.products]
        features = functools.reduce(function.maximum, counts, function.constant(I64, 1))
        with function.loop(0, features, kernel.width) as feature, emitter.scope():
            sums = [Sums(function, kernel.result.element, ROWS_PER_WARP, kernel.width) for _ in sweep.products]
            totals = [function.variable(scalar_ops.identity(function, x.combiner, x.value.dtype)) for x in sweep.totals]
            with function.when(low < high), emitter.scope():
                operands = (
                    x.value for each in (*kernel.firsts(sweep), *sweep.products) for x in kernel.sides[each][1:]
                )
                emitter.hoist([*sweep.roots, *operands], set(kernel.step.variables) - set(kernel.step.groups))
                with self._at(kernel.own, self.start, self.line):
                    fixed = {part: emitter.scalar(part) for part in _parts_of(sweep.roots, kernel.own, kernel.swept)}
                is_first = function.variable(function.constant(I1, 1))
                with self._each_tile(low, high) as swept:
                    for first in kernel.firsts(sweep):
                        self._multiply_first(first, tiles, swept, is_first.get())
                    is_first.set(0)
                    function.warp_barrier()
                    self._pairs(sweep, tiles, swept, fixed, totals, feature == 0)
                    function.warp_barrier()
                    for second, each in zip(sweep.products, sums):
                        method, weights, values = kernel.sides[second]
                        function.barrier()
                        values.fill(emitter, tiles[values], (feature, swept), kernel.threads)
                        function.barrier()
                        left = tiles[weights].from_element(self.first_line)
                        method.multiplier.accumulate(each, left, tiles[values], _SWEPT)
            self._store_totals(sweep, totals)
            for second, each in zip(sweep.products, sums):
                self._store_product(second, each, feature)
            function.barrier()

    @contextlib.contextmanager
    def _each_tile(self, low: Value, high: Value) -> Iterator[Value]:
        with self.function.loop(low, high, _SWEPT) as swept, self.emitter.scope(), contextlib.ExitStack() as inside:
            if self.band is not None and self.kernel.swept is self.kernel.step.row:
                inside.enter_context(self.function.when(self._meets_band(self.band, swept)))
            yield swept

    def _multiply_first(self, first: Product, tiles: dict[object, Tile], swept: Value, is_first: Value) -> None:
        """The block's own operand stays in its tile from the first time on, if it fits."""
        function, emitter, kernel = self.function, self.emitter, self.kernel
        (method, own, other), depth = kernel.sides[first], emitter.size(extent_of(first.depth))
        sums = Sums(function, method.total, ROWS_PER_WARP, _SWEPT)
        with function.loop(0, depth, kernel.width) as done, emitter.scope():
            function.barrier()
            with function.when(is_first | (depth > kernel.width)):
                own.fill(emitter, tiles[own], (self.start, done), kernel.threads)
            other.fill(emitter, tiles[other], (swept, done), kernel.threads)
            function.barrier()
            count = function.cast(function.minimum(depth - done, kernel.width), I32)
            method.multiplier.accumulate(sums, tiles[own].from_element(self.first_line), tiles[other], count)
        sums.store(tiles[first].from_element(self.first_line))

    def _scaled(self, value: Value, *scales: Scalar | None) -> Value:
        for scale in scales:
            value = value if scale is None else value * self.emitter.scalar(scale)
        return value

    def _pairs(
        self,
        sweep: Sweep,
        tiles: dict[object, Tile],
        swept: Value,
        fixed: dict[Scalar, Value],
        totals: list[Variable],
        adds_to_tables: Value,
    ) -> None:
        """Run the formulas on the warp's pairs of one tile."""
        function, emitter, kernel = self.function, self.emitter, self.kernel
        with self._at(kernel.swept, swept, self.lane):
            offered = {x: emitter.scalar(x) for x in _parts_of(sweep.roots, kernel.swept, kernel.own) if loads_in(x)}
        is_small = len(walk(*sweep.roots)) <= _LARGEST_UNROLLED and not sweep.sums
        count = CHUNK_BYTES // kernel.result.element.bytes if is_small else 1
        # Totals of a tile's own keep the rounding error of a long sum small.
        parts = [function.variable(scalar_ops.identity(function, x.combiner, x.value.dtype)) for x in sweep.totals]
        remaining = function.cast(function.minimum(self.swept_count - swept, _SWEPT), I32)
        with (
            self._at(kernel.own, self.start, self.line),
            function.loop(function.constant(I32, 0), _SWEPT, 2 * count) as done,
            emitter.scope(),
        ):
            for part, value in fixed.items():
                emitter.know(part, value)
            place = done + self.half * count
            products = {first: tiles[first].load(self.line, place, count) for first in kernel.firsts(sweep)}
            weights: dict[Operand, list[Value]] = {kernel.sides[second].own: [] for second in sweep.products}
            for step in range(count):
                is_real = place + step < remaining
                with self._at(kernel.swept, swept, place + step):
                    for first, vector in products.items():
                        scales = kernel.sides[first].method.scales
                        emitter.know(first.element, self._scaled(function.extract(vector, step), *scales))
                    for part, value in offered.items():
                        emitter.know(part, function.exchange("idx", value, place + step))
                    for (_, _, term, combiner), total in zip(sweep.totals, parts):
                        combined = scalar_ops.operate(combiner, term.dtype, total.get(), emitter.scalar(term))
                        total.set(function.select(is_real, combined, total.get()))
                    for weight, values in weights.items():
                        values.append(function.select(is_real, emitter.scalar(weight.value), 0))
                    for store in sweep.sums:
                        kernel.tables.add(emitter, store, is_real & self.is_inside & adds_to_tables)
            for weight, values in weights.items():
                tiles[weight].store(vector_of(values), self.line, place)
        for store, total, own in zip(sweep.totals, totals, parts):
            total.set(scalar_ops.operate(store.combiner, store.value.dtype, total.get(), own.get()))

    def _store_totals(self, sweep: Sweep, totals: list[Variable]) -> None:
        for (buffer, address, term, combiner), total in zip(sweep.totals, totals):
            value = self._over_lanes(total.get(), term, combiner, [ROWS_PER_WARP])
            with (
                self.function.when(self.is_inside & (self.half == 0)),
                self._at(self.kernel.own, self.start, self.line),
            ):
                self.emitter.store(buffer, address, term.dtype, value)

    def _store_product(self, second: Product, sums: Sums, feature: Value) -> None:
        kernel, result = self.kernel, Tile(self.kernel.result, self.memory)
        method, _, values = kernel.sides[second]
        self.function.barrier()
        sums.store(result.from_element(self.first_line))
        self.function.barrier()
        with each_element(self.emitter, result, (kernel.own, values.line), (self.start, feature), kernel.threads) as x:
            value = self._scaled(x, *method.scales, second.factor)
            self.emitter.store(second.buffer, second.address, second.left.dtype, value)
