"""Write the callbacks of a chained contraction, which `routines/matmul/chained.py` calls.

A task is a span of one group's rows. It evaluates the operands that run along the columns into its workspace, once.
Then for each panel of rows it multiplies into strips, makes the passes of `strips.py`, and multiplies again.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pliant.backends.cpu.contractions.strips import Pass, StripPlan
from pliant.backends.cpu.expressions import Emitter, unit_strides
from pliant.backends.cpu.kernels import Callback
from pliant.backends.cpu.routines.matmul.chained import FINISHED, OUTSIDE_BAND, Job
from pliant.backends.cpu.routines.matmul.tiles import TILE_ROWS
from pliant.backends.cpu.subnormals import without_subnormals
from pliant.backends.cpu.target import CACHE_LINE_BYTES
from pliant.backends.llvm import scalar_ops
from pliant.backends.llvm.builder import I32, I64, POINTER, VOID, Value
from pliant.backends.llvm.builder.idioms import blocks, fold_lanes, round_up
from pliant.backends.llvm.vector_math import exp_weight
from pliant.compiler.contraction import LONGEST, TRUE, Contraction, Product
from pliant.compiler.kernel_ir import Buffer, Store, extent_of
from pliant.scalar.expression import Scalar, from_size, walk
from pliant.sizes.arithmetic import unflatten_index
from pliant.sizes.expression import Extent, Symbol, product, symbols_of

# The rows of a task: enough that evaluating the columns' operands costs little beside using them.
_SPAN = 288
_SPAN_OF_ALL_HEADS = 96
# The rows of a panel. A low one wastes less at the edge of a band, and keeps long strips in cache.
_LOW_PANEL, _HIGH_PANEL = 4 * TILE_ROWS, 8 * TILE_ROWS
_LONG_STRIP = 1024
# Neighbouring pairs often add to the same element of a table, and would wait for each other in a single copy.
_TABLE_COPIES = 4


class _Matrix(NamedTuple):
    """Rows in the workspace, each a whole number of vectors. The stride counts elements."""

    data: Value
    stride: Value


class _Range(NamedTuple):
    """Some values of a variable."""

    variable: Symbol
    start: Value
    length: Value


class ChainWriter:
    """What the routine is given for one chain."""

    def __init__(self, step: Contraction) -> None:
        assert step.chain is not None
        self.step, self.chain, self.plan = step, step.chain, StripPlan(step)
        lengths = (_TABLE_COPIES * store.buffer.length for store in self.chain.sums)
        self.table_starts = list(itertools.accumulate(lengths, initial=0))

    def sizes(self) -> list[Extent]:
        """The groups, the tasks that each span has, the rows in a span, whether spans take turns, and the tables."""
        *outer, heads = map(extent_of, self.step.groups)
        take_turns = any(second.depth is self.step.row for second in self.chain.products)
        division = (1, _SPAN_OF_ALL_HEADS) if self.plan.shares_heads else (heads, _SPAN)
        return [product(outer), *division, int(take_turns), self.table_starts[-1]]

    def callbacks(self) -> list[Callback | None]:
        """`count_rows`, `task` and `add_tables`."""
        return [
            Callback("count_rows", I64, [I64], self._write_count_rows),
            Callback("task", I64, [POINTER], lambda emitter: _Task(self, emitter).write()),
            Callback("add_tables", VOID, [POINTER], self._write_add_tables) if self.chain.sums else None,
        ]

    @contextlib.contextmanager
    def in_group(self, emitter: Emitter, number: Value) -> Iterator[None]:
        """Give all groups but the last their values."""
        outer, position = self.step.groups[:-1], Symbol("group")
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(emitter.scope(position, number))
            for variable, value in zip(outer, unflatten_index(position, [*map(extent_of, outer)])):
                scopes.enter_context(emitter.scope(variable, emitter.size(value)))
            yield

    def _write_count_rows(self, emitter: Emitter) -> None:
        with self.in_group(emitter, emitter.function.arguments[1]):
            emitter.function.return_(emitter.size(extent_of(self.step.row)))

    def _write_add_tables(self, emitter: Emitter) -> None:
        """Set each sum to the total of the copies of its table."""
        function = emitter.function
        _, tables = function.arguments
        for store, start in zip(self.chain.sums, self.table_starts):
            element, length = scalar_ops.memory_type(store.value.dtype), emitter.size(store.buffer.length)
            vector = element.vector(emitter.target.lanes(element))
            with function.loop(0, length, vector.lanes) as first:
                mask = function.lane_mask(length - first, vector.lanes)
                total = function.variable(function.constant(vector, 0))
                with function.loop(0, _TABLE_COPIES) as copy:
                    position = emitter.size(start) + copy * length + first
                    total.set(total.get() + function.load(vector, function.offset(tables, position, element), mask))
                function.store(total.get(), function.offset(emitter.pointer_of(store.buffer), first, element), mask)


class _StripEmitter(Emitter):
    """Also reads the strips of the current row. Those are padded, so they need no masks."""

    def __init__(self, outer: Emitter) -> None:
        super().__init__(outer.function, outer.target, outer.pointer_of, outer.size_of)
        self.strips: dict[Buffer, Value] = {}

    def strip_at(self, strip: Buffer, dtype: np.dtype) -> Value:
        """Where the current lanes lie in a strip."""
        assert self.lanes is not None
        return self.function.offset(self.strips[strip], self.lanes.first, scalar_ops.memory_type(dtype))

    def _new_scalar(self, scalar: Scalar) -> Value:
        function, lanes = self.function, self.lanes
        if scalar.op == "exp_weight":
            return exp_weight(self.scalar(scalar.operands[0]))
        if lanes is not None and scalar.op == "load" and scalar.buffer in self.strips:
            vector = scalar_ops.memory_type(scalar.dtype).vector(lanes.count)
            return function.load(vector, self.strip_at(scalar.buffer, scalar.dtype))
        if lanes is not None and scalar.dtype == np.int32 and scalar.operands == (from_size(lanes.variable),):
            return function.iota(I32.vector(lanes.count)) + function.cast(lanes.first, I32)
        return super()._new_scalar(scalar)


class _Task:
    """The function that runs one span."""

    def __init__(self, writer: ChainWriter, emitter: Emitter) -> None:
        self.writer, self.step, self.chain, self.plan = writer, writer.step, writer.chain, writer.plan
        self.emitter, self.function = _StripEmitter(emitter), emitter.function
        self.element = scalar_ops.memory_type(self.step.products[0].left.dtype)
        self.lanes = emitter.target.lanes(self.element)
        self.vector = self.element.vector(self.lanes)
        # A pass takes a cache line at a time. Where that is several vectors, their instructions overlap.
        self.line = CACHE_LINE_BYTES // self.element.bytes
        self.job = Job.load(self.function.arguments[1])
        self.row, self.column, self.head = self.step.row, self.step.column, self.step.groups[-1]
        self.by_row = [second for second in self.chain.products if second.depth is self.column]
        self.by_column = [second for second in self.chain.products if second.depth is self.row]
        self._used = self.function.constant(I64, 0)

    def write(self) -> None:
        function, emitter, job = self.function, self.emitter, self.job
        with self.writer.in_group(emitter, job.group):
            sizes = [emitter.size(extent_of(own)) for own in self.step.variables if own not in self.step.groups]
            with function.when(functools.reduce(function.maximum, sizes) >= LONGEST):
                function.return_(2**62)
            rows = _Range(self.row, job.first_row, job.row_count)
            columns = self._columns_of(rows)
            is_low = (columns.length > _LONG_STRIP) | (self.chain.band is not None)
            height = function.select(is_low, _LOW_PANEL, _HIGH_PANEL)
            self._lay_out(columns, height)
            with function.when(self._used * self.element.bytes > job.capacity):
                function.return_(self._used * self.element.bytes)
            function.zero_bytes(job.tables, emitter.size(self.writer.table_starts[-1]) * self.element.bytes)
            with self._heads() as held:
                self._fill_columns(columns, held)
            with blocks(rows.start, rows.start + rows.length, height) as panel:
                self._panel(_Range(self.row, *panel), columns)
            if self.by_column:
                function.call(job.wait, VOID, job.turn, job.span)
                with self._heads() as held:
                    for second in self.by_column:
                        self._store_columns(second, held(second), columns)
        function.return_(FINISHED)

    # The workspace

    def _whole(self, variable: Symbol | None) -> _Range:
        assert variable is not None
        return _Range(variable, self.function.constant(I64, 0), self.emitter.size(extent_of(variable)))

    def _stride(self, count: Value, is_long: bool = False) -> Value:
        # Long rows take an odd number of cache lines, so that they spread over the cache's sets.
        return round_up(count, self.line) | self.line if is_long else round_up(count, self.lanes)

    def _reserve(self, rows: Value | int, stride: Value) -> _Matrix:
        data = self.function.offset(self.job.workspace, self._used, self.element)
        self._used = self._used + round_up(stride * rows, CACHE_LINE_BYTES)
        return _Matrix(data, stride)

    def _lay_out(self, columns: _Range, height: Value) -> None:
        """Place the matrices. Those of the columns come first, since a task may hold them for several heads."""
        long_stride = self._stride(columns.length, is_long=True)

        def features(variable: Symbol | None) -> Value:
            return self._stride(self._whole(variable).length)

        self.held: dict[object, _Matrix] = {}
        for second in self.by_row:
            if (second.right, second.feature) not in self.held:
                self.held[second.right, second.feature] = self._reserve(columns.length, features(second.feature))
        for first in self.step.products:
            self.held[first] = self._reserve(self._whole(first.depth).length, long_stride)
        for second in self.by_column:
            self.held[second] = self._reserve(columns.length, features(second.feature))
        self._head_size = self._used
        self._used = self._used * (self.emitter.size(extent_of(self.head)) if self.plan.shares_heads else 1)
        operands: list[tuple[Scalar, Symbol | None]] = [(first.left, first.depth) for first in self.step.products]
        operands += [(second.right, second.feature) for second in self.by_column]
        self.panels = {key: self._reserve(height, features(key[1])) for key in dict.fromkeys(operands)}
        others = (own for own in self.step.variables if own not in (*self.step.groups, self.row, self.column))
        self.staging = self._reserve(height, functools.reduce(self.function.maximum, map(features, others))).data
        self.strips = [self._reserve(height, long_stride).data for _ in range(max(self.plan.places.values()) + 1)]

    @contextlib.contextmanager
    def _heads(self) -> Iterator[Callable[[object], _Matrix]]:
        """Enter each head of the task, and give a way to find its matrices."""
        if not self.plan.shares_heads:
            with self.emitter.scope(self.head, self.job.head):
                yield self.held.__getitem__
            return
        with self.function.loop(0, self._whole(self.head).length) as head, self.emitter.scope(self.head, head):
            shift = head * self._head_size
            yield lambda key: _Matrix(self._at(self.held[key], 0, shift), self.held[key].stride)

    def _at(self, matrix: _Matrix, row: Value | int, column: Value | int = 0) -> Value:
        return self.function.offset(matrix.data, matrix.stride * row + column, self.element)

    def _columns_of(self, rows: _Range) -> _Range:
        """The columns that these rows need."""
        function, emitter, whole = self.function, self.emitter, self._whole(self.column)
        if self.chain.band is None:
            return whole
        low, high = function.variable(whole.length), function.variable(0)
        with self._each(rows):
            low.set(function.minimum(low.get(), emitter.size(self.chain.band.low)))
            high.set(function.maximum(high.get(), emitter.size(self.chain.band.high)))
        is_banded = self.job.is_banded != 0
        stop = function.select(is_banded, function.minimum(high.get(), whole.length), whole.length)
        start = function.select(is_banded, function.minimum(function.maximum(low.get(), 0), stop), 0) & -self.lanes
        return _Range(self.column, start, stop - start)

    @contextlib.contextmanager
    def _each(self, values: _Range) -> Iterator[Value]:
        with self.function.loop(0, values.length) as done, self.emitter.scope(values.variable, values.start + done):
            yield done

    def _over(self, values: _Range, lanes: int, body: Callable[[Value, Value | None], None]) -> None:
        """Emit `body(done, mask)` for each whole vector of a range, and for what is left."""
        function, (variable, start, count) = self.function, values
        across, whole = functools.partial(self.emitter.across, variable), count & -lanes
        with function.loop(0, whole, lanes) as done, across(start + done, lanes, None):
            body(done, None)
        if count.number is None or count.number % lanes:
            with function.when(whole < count), across(start + whole, lanes, count - whole) as mask:
                body(whole, mask)

    # Operands and results

    def _fill(self, matrix: _Matrix, value: Scalar, down: _Range, across: _Range) -> None:
        with self.function.when(across.length > 0), self._each(down) as line:
            self.emitter.hoist([value], [across.variable])
            self._over(
                across,
                self.lanes,
                lambda done, _: self.function.store(self.emitter.vector(value), self._at(matrix, line, done)),
            )

    def _fill_columns(self, columns: _Range, held: Callable[[object], _Matrix]) -> None:
        function = self.function
        for value, feature in dict.fromkeys((second.right, second.feature) for second in self.by_row):
            self._fill(held((value, feature)), value, columns, self._whole(feature))
        for first in self.step.products:
            target, depth, nodes = held(first), self._whole(first.depth), walk(first.right)
            if (first.right, first.depth) in self.held:
                function.call(
                    self.job.transpose, VOID, *target, *held((first.right, first.depth)), columns.length, depth.length
                )
            elif unit_strides(nodes, self.column) > unit_strides(nodes, first.depth):
                self._fill(target, first.right, depth, columns)
            else:
                staging = _Matrix(self.staging, self._stride(depth.length))
                with blocks(0, columns.length, self.lanes) as (done, count):
                    self._fill(staging, first.right, _Range(self.column, columns.start + done, count), depth)
                    part = self._at(target, 0, done), target.stride
                    function.call(self.job.transpose, VOID, *part, *staging, count, depth.length)
        for second in self.by_column:
            sums = held(second)
            function.zero_bytes(sums.data, sums.stride * columns.length * self.element.bytes)

    def _store(self, second: Product, source: _Matrix | None, down: _Range, adds: bool = False) -> None:
        """Write rows of a second product's result, or zeros."""
        emitter, dtype, features = self.emitter, second.left.dtype, self._whole(second.feature)

        def write(done: Value, mask: Value | None) -> None:
            value = self.function.constant(self.vector, 0)
            if source is not None:
                value = self.function.load(self.vector, self._at(source, line, done))
                value = value if second.factor is None else value * emitter.scalar(second.factor)
            emitter.store(
                second.buffer, second.address, dtype, value + emitter.scalar(second.element) if adds else value
            )

        with self._each(down) as line:
            if source is not None and second.factor is not None:
                emitter.scalar(second.factor)
            self._over(features, self.lanes, write)

    def _store_columns(self, second: Product, sums: _Matrix, columns: _Range) -> None:
        """A group's first span writes every column, and the others add to theirs."""
        function, whole, stop = self.function, self._whole(self.column), columns.start + columns.length
        with function.when(self.job.span == 0):
            self._store(second, sums, columns)
            with function.loop(0, 2) as side:
                start, end = (
                    function.select(side == 0, 0, stop),
                    function.select(side == 0, columns.start, whole.length),
                )
                self._store(second, None, _Range(self.column, start, end - start))
        with function.otherwise():
            self._store(second, sums, columns, adds=True)

    # One panel of rows

    def _panel(self, rows: _Range, held_columns: _Range) -> None:
        function, plan, columns = self.function, self.plan, self._columns_of(rows)
        # Only a panel that needs no columns can lie outside those of its span.
        skipped = function.select(columns.length > 0, columns.start - held_columns.start, 0)
        stride = self._stride(columns.length, is_long=True)
        strips = {strip: _Matrix(self.strips[place], stride) for strip, place in plan.places.items()}
        self._pass(plan.before, rows, columns, strips)
        with self._heads() as held:
            for (value, across), matrix in self.panels.items():
                self._fill(matrix, value, rows, self._whole(across))
            for first in self.step.products:
                left, keys = self.panels[first.left, first.depth], held(first)
                right = _Matrix(self._at(keys, 0, skipped), keys.stride)
                sizes = rows.length, self._whole(first.depth).length, round_up(columns.length, self.lanes)
                function.call(self.job.multiply, VOID, *strips[first.buffer], *left, *right, *sizes)
            for each in plan.passes:
                self._pass(each, rows, columns, strips)
            self._check_band(rows)
            for second, strip in zip(self.chain.products, plan.weights):
                weights, width = strips[strip], self._stride(self._whole(second.feature).length)
                if second.depth is self.column:
                    values = _Matrix(self._at(held((second.right, second.feature)), skipped), width)
                    result = _Matrix(self.staging, width)
                    with self._arithmetic_of(second):
                        sizes = rows.length, columns.length, width
                        function.call(self.job.multiply, VOID, *result, *weights, *values, *sizes)
                    self._store(second, result, rows)
                else:
                    sums = _Matrix(self._at(held(second), skipped), width)
                    operands = *sums, *weights, *self.panels[second.right, second.feature]
                    with self._arithmetic_of(second):
                        function.call(self.job.add_transposed, VOID, *operands, columns.length, rows.length, width)
        self._pass(plan.after, rows, columns, strips)

    def _arithmetic_of(self, second: Product) -> contextlib.AbstractContextManager[None]:
        """A softmax's weights pass through the subnormal range as they fade, and may be taken as zero there."""
        if any(node.op == "exp_weight" for node in walk(second.left)):
            return without_subnormals(self.function, self.emitter.target)
        return contextlib.nullcontext()

    def _check_band(self, rows: _Range) -> None:
        function, band = self.function, self.chain.band
        if band is not None and band.holds is not TRUE:
            with (
                function.when(self.job.is_banded != 0),
                self._each(rows),
                function.when(~self.emitter.scalar(band.holds)),
            ):
                function.return_(OUTSIDE_BAND)

    def _pass(self, each: Pass, rows: _Range, columns: _Range, strips: dict[Buffer, _Matrix]) -> None:
        if not each.roots:
            return
        function, emitter = self.function, self.emitter
        scattered = [store for store in each.sums if self.column in symbols_of(store.address)]
        with self._each(rows) as line:
            emitter.strips = {strip: self._at(matrix, line, -columns.start) for strip, matrix in strips.items()}
            totals = [
                _Total(emitter, store, self.line) for store in (*each.totals, *each.sums) if store not in scattered
            ]

            def body(done: Value, mask: Value | None) -> None:
                kept = {strip: emitter.vector(value) for strip, value in each.kept.items()}
                for total in totals:
                    total.add(mask)
                for store in scattered:
                    self._scatter(store, mask)
                for strip, value in kept.items():
                    # Volatile, or else LLVM makes a choice between the old value and another into a slow masked store.
                    place = emitter.strip_at(strip, each.kept[strip].dtype)
                    function.emit(VOID, f"store volatile {value}, {place}, align {self.element.bytes}")

            with function.when(columns.length > 0), emitter.scope():
                emitter.hoist(each.roots, [self.column])
                self._over(columns, self.line, body)
            for total in totals:
                store = total.store
                if store in each.totals:
                    result = function.cast(total.result(), scalar_ops.memory_type(store.value.dtype))
                    emitter.store(store.buffer, store.address, store.value.dtype, result)
                else:
                    self._add_to_table(store, emitter.size(store.address), total.result(), line & (_TABLE_COPIES - 1))

    def _add_to_table(self, store: Store, address: Value, value: Value, copy: Value | int) -> None:
        start = self.writer.table_starts[[each.buffer for each in self.chain.sums].index(store.buffer)]
        position = self.emitter.size(start) + self.emitter.size(store.buffer.length) * copy + address
        place = self.function.offset(self.job.tables, position, self.element)
        self.function.store(self.function.load(self.element, place) + value, place)

    def _scatter(self, store: Store, mask: Value | None) -> None:
        function = self.function
        both = [self.emitter.vector(from_size(store.address)), self.emitter.vector(store.value)]
        # Through memory, since loads are cheaper than the instructions that take a lane out of a vector.
        slots = [function.variable(x if mask is None else function.select(mask, x, 0)).slot for x in both]
        with function.loop(0, self.line, _TABLE_COPIES) as first:
            for copy in range(_TABLE_COPIES):
                address, value = (
                    function.load(x.type.element, function.offset(slot, first + copy, x.type.element))
                    for x, slot in zip(both, slots)
                )
                self._add_to_table(store, address, value, copy)


class _Total:
    """The value of a store, combined over the columns of one row."""

    def __init__(self, emitter: Emitter, store: Store, lanes: int) -> None:
        self.store, self._emitter = store, emitter
        function = emitter.function
        self._combine = functools.partial(scalar_ops.operate, store.combiner, store.value.dtype)
        self._identity = function.splat(scalar_ops.identity(function, store.combiner, store.value.dtype), lanes)
        self._total = function.variable(self._identity)
        # An extreme that looked for NaN would make each step wait three times as long, so NaN is noted beside it.
        self._is_extreme = store.value.dtype.kind == "f" and store.combiner in ("minimum", "maximum")
        self._undefined = function.variable(self._identity)

    def add(self, mask: Value | None) -> None:
        function, value = self._emitter.function, self._emitter.vector(self.store.value)
        value = value if mask is None else function.select(mask, value, self._identity)
        if self._is_extreme:
            self._total.set(getattr(function, self.store.combiner)(value, self._total.get()))
            self._undefined.set(function.select(value != value, value, self._undefined.get()))
        else:
            self._total.set(self._combine(self._total.get(), value))

    def result(self) -> Value:
        total = self._total.get()
        return fold_lanes(self._combine(self._undefined.get(), total) if self._is_extreme else total, self._combine)
