"""The small-matrix steps that both attention routines are made of.

Everything is first copied into scratch, so only `pack` and `unpack` meet the caller's strides and tails. There a
matrix is cut into panels of `PANEL` columns, which makes every stride in a product a constant, whatever the head size.
Scores are held transposed, one key a row and one panel of queries across. Each query then owns a lane, and softmax
needs no sums across lanes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pliant.backends.cpu.builder import I1, I32, I64, POINTER, VOID, Function, Module, Operand, Type, Value
from pliant.backends.cpu.builder.idioms import blocks, round_up, transposed
from pliant.backends.cpu.routines.attention.lookahead import Lookahead, fetching
from pliant.backends.cpu.target import Target

PANEL = 32
# Products make this many rows at a time, so scratch matrices have room for a multiple of it.
ROW_GROUP = 4
_UNROLL = 2

Shape = tuple[Value, Value]


@dataclass(frozen=True)
class Matrix:
    """Elements at regular strides, which count elements."""

    element: Type
    data: Value
    row_stride: Value | int
    column_stride: Value | int = 1

    def at(self, row: Value | int, column: Value | int = 0) -> Value:
        """Return a pointer to one element."""
        function = self.data.function
        line = function.offset(self.data, row * self.row_stride, self.element)
        return function.offset(line, column * self.column_stride, self.element)

    def part(self, row: Value | int, column: Value | int = 0) -> Matrix:
        """Return the matrix that starts at this element."""
        return Matrix(self.element, self.at(row, column), self.row_stride, self.column_stride)


@dataclass(frozen=True)
class Packed:
    """A matrix in scratch: all the rows of its first `PANEL` columns, then all the rows of the next, and so on."""

    element: Type
    data: Value
    panel_rows: Value

    def panel(self, column: Value | int = 0) -> Matrix:
        """Return the columns from this one to the end of its panel."""
        start = (column & -PANEL) * self.panel_rows + (column & (PANEL - 1))
        return Matrix(self.element, self.data.function.offset(self.data, start, self.element), PANEL)

    def part(self, row: Value | int, column: Value | int = 0) -> Packed:
        """Return the matrix that starts at this element, in a column that starts a panel."""
        return Packed(self.element, self.panel(column).at(row), self.panel_rows)

    @property
    def flat(self) -> Matrix:
        """A matrix of one row, as a column."""
        return Matrix(self.element, self.data, 1)


class Tiles:
    """Emits the steps in a task's function, as calls to functions that it defines once."""

    def __init__(self, module: Module, function: Function, element: Type, target: Target) -> None:
        self.module = module
        self.function = function
        self.element = element
        self.lanes = target.lanes(element)
        self.vector = element.vector(self.lanes)
        self.lookahead = Lookahead(function)
        # Queries lie across the scores but down the products that follow, so their count suits both.
        self.query_group = max(self.lanes, ROW_GROUP)
        # Two vectors of sums a row, two of the right operand and one broadcast must fit in registers.
        self._heights = (8, 4) if target.vector_registers >= 32 else (6, 4, 2)
        self._write_multiply("multiply", PANEL, 1)
        self._write_multiply("multiply_transposed", 1, PANEL)
        self._write_clear()
        self._write_pack()
        self._write_unpack()
        self._write_transpose()

    def multiply(
        self, result: Packed, left: Packed, right: Packed, shape: Shape, depth: Value, accumulate: Value | bool = False
    ) -> None:
        """Store `left @ right` in `result`, or add it. `shape` is rounded up to row groups and vectors."""
        # A product of no depth still has zeros to store.
        with self.function.loop(0, self.function.maximum(depth, 1), PANEL) as start:
            steps, adding = self.function.minimum(depth - start, PANEL), (start > 0) | accumulate
            self._multiply_panel("multiply", result, left.part(0, start), right.part(start), shape, steps, adding)

    def multiply_transposed(
        self, result: Packed, left: Packed, right: Packed, shape: Shape, depth: Value, accumulate: Value
    ) -> None:
        """As `multiply`, with the transpose of `left`, which is one panel wide."""
        self._multiply_panel("multiply_transposed", result, left, right, shape, depth, accumulate)

    def _multiply_panel(
        self, name: str, result: Packed, left: Packed, right: Packed, shape: Shape, depth: Value, accumulate: Value
    ) -> None:
        with blocks(0, round_up(shape[1], self.lanes), PANEL) as (start, columns):
            pointers = (result.panel(start).data, left.data, right.panel(start).data, self.lookahead.top.slot)
            self.function.call(name, VOID, *pointers, round_up(shape[0], ROW_GROUP), columns, depth, accumulate)

    def clear(self, packed: Packed, shape: Shape) -> None:
        """Fill with zeros, to whole vectors."""
        packed.data.function.call("clear", VOID, packed.data, packed.panel_rows, *shape)

    def pack(self, packed: Packed, source: Matrix, shape: Shape, row_multiple: int, factor: Operand = 1) -> None:
        """Copy `source * factor`, and pad it with zeros to whole vectors and a multiple of `row_multiple` rows."""
        matrices = (packed.data, packed.panel_rows, source.data, source.row_stride, source.column_stride)
        padded_rows = round_up(shape[0], row_multiple)
        self.function.call("pack", VOID, *matrices, *shape, padded_rows, self.function.coerce(factor, self.element))

    def unpack(
        self, result: Matrix, packed: Packed, shape: Shape, factors: Matrix, accumulate: Value | bool = False
    ) -> None:
        """Store each row of `packed` times its one of `factors` in the dense rows of `result`, or add it."""
        matrices = (result.data, result.row_stride, packed.data, packed.panel_rows, factors.data, factors.row_stride)
        self.function.call("unpack", VOID, *matrices, *shape, self.function.coerce(accumulate, I1))

    def transpose(self, result: Packed, packed: Packed, shape: Shape) -> None:
        """Turn up to `PANEL` rows, packed to a multiple of `query_group`, into one panel of columns."""
        rows = round_up(shape[0], self.query_group)
        self.function.call("transpose", VOID, result.data, packed.data, packed.panel_rows, rows, shape[1])

    def hide_keys(self, scores: Matrix, keys: Value, lead: Value) -> None:
        """Put minus infinity where one vector of queries may not look: query i sees keys up to `i + lead`.

        The rows that pad `keys` to a `ROW_GROUP` are hidden too.
        """
        function = self.function
        first_limit = function.minimum(lead, keys - 1)
        limits = function.iota(I32.vector(self.lanes)) + function.cast(first_limit, I32)
        limits = function.minimum(limits, function.cast(keys - 1, I32))
        with function.loop(function.maximum(first_limit + 1, 0), round_up(keys, ROW_GROUP)) as key:
            place = scores.at(key)
            visible = limits >= function.cast(key, I32)
            function.store(function.select(visible, function.load(self.vector, place), -math.inf), place)

    def _write_multiply(self, name: str, *left_strides: int) -> None:
        function = self.module.function(name, VOID, [*[POINTER] * 4, *[I64] * 3, I1])
        result_data, left_data, right_data, lookahead, rows, columns, depth, accumulate = function.arguments
        result, right = Matrix(self.element, result_data, PANEL), Matrix(self.element, right_data, PANEL)
        left = Matrix(self.element, left_data, *left_strides)
        for width, column in _largest_pieces(columns, (2 * self.lanes, self.lanes)):
            for height, row in _largest_pieces(rows, self._heights):
                sums = self._product_tile(left.part(row), right.part(0, column), (height, width), depth, lookahead)
                corner = result.part(row, column)
                places = [corner.at(down, across) for down in range(height) for across in range(0, width, self.lanes)]
                # Adding each block's sum at the end, not starting from the total, keeps long sums accurate.
                with function.when(accumulate):
                    for place, total in zip(places, sums):
                        function.store(total + function.load(self.vector, place), place)
                with function.otherwise():
                    for place, total in zip(places, sums):
                        function.store(total, place)

    def _product_tile(
        self, left: Matrix, right: Matrix, shape: tuple[int, int], depth: Value, lookahead: Value
    ) -> list[Value]:
        """Return the vectors, row by row, of a product that is small enough to stay in registers."""
        height, width = shape
        function, columns = depth.function, range(0, width, self.lanes)
        sums = [[function.variable(function.constant(self.vector, 0)) for _ in columns] for _ in range(height)]
        with fetching(lookahead, depth // _UNROLL) as fetch_row:
            for steps, start in _largest_pieces(depth, (_UNROLL, 1)):
                if steps == _UNROLL:
                    fetch_row()
                left_part, right_part = left.part(0, start), right.part(start)
                totals = [[total.get() for total in row] for row in sums]
                for step in range(steps):
                    vectors = [function.load(self.vector, right_part.at(step, column)) for column in columns]
                    for down, row in enumerate(totals):
                        factor = function.splat(function.load(self.element, left_part.at(down, step)), self.lanes)
                        row[:] = [function.fused_multiply_add(factor, *pair) for pair in zip(vectors, row)]
                for variable, total in zip(itertools.chain(*sums), itertools.chain(*totals)):
                    variable.set(total)
        return [variable.get() for variable in itertools.chain(*sums)]

    def _write_clear(self) -> None:
        function = self.module.function("clear", VOID, [POINTER, I64, I64, I64])
        packed, (rows, columns) = Packed(self.element, *function.arguments[:2]), function.arguments[2:]
        with function.loop(0, columns, PANEL) as column:
            panel = packed.panel(column)
            with function.loop(0, rows) as row:
                function.store(function.constant(self.element.vector(PANEL), 0), panel.at(row))

    def _write_pack(self) -> None:
        function = self.module.function("pack", VOID, [POINTER, I64, POINTER, *[I64] * 5, self.element])
        packed, source = Packed(self.element, *function.arguments[:2]), Matrix(self.element, *function.arguments[2:5])
        rows, columns, padded_rows, factor = function.arguments[5:]
        with function.when(function.arguments[4] == 1):
            for vector, column, mask in self._strips(columns):
                panel, strip = packed.panel(column), Matrix(self.element, source.at(0, column), source.row_stride)
                factors = function.splat(factor, vector.lanes)
                with function.loop(0, rows) as row:
                    function.store(function.load(vector, strip.at(row), mask) * factors, panel.at(row))
        with function.otherwise():
            self.clear(packed, (rows, columns))
            with function.loop(0, rows) as row, function.loop(0, columns) as column:
                scaled = function.load(self.element, source.at(row, column)) * factor
                function.store(scaled, packed.panel(column).at(row))
        self.clear(packed.part(rows), (padded_rows - rows, columns))

    def _write_unpack(self) -> None:
        function = self.module.function("unpack", VOID, [*[POINTER, I64] * 3, I64, I64, I1])
        result, factors = (Matrix(self.element, *function.arguments[start : start + 2]) for start in (0, 4))
        packed = Packed(self.element, *function.arguments[2:4])
        rows, columns, accumulate = function.arguments[6:]
        for vector, column, mask in self._strips(columns):
            panel, strip = packed.panel(column), result.part(0, column)
            with function.loop(0, rows) as row:
                scaled = function.load(vector, panel.at(row)) * function.load(self.element, factors.at(row))
                total = function.variable(scaled)
                with function.when(accumulate):
                    total.set(scaled + function.load(vector, strip.at(row), mask))
                function.store(total.get(), strip.at(row), mask)

    def _strips(self, columns: Value) -> Iterator[tuple[Type, Value, Value | None]]:
        """Cover columns by panels, vectors and a masked tail. The caller's body is emitted once for each kind."""
        function = columns.function
        for width, column in _largest_pieces(columns, (PANEL, self.lanes)):
            yield self.element.vector(width), column, None
        whole = columns & -self.lanes
        with function.when(whole < columns):
            yield self.vector, whole, function.lane_mask(columns - whole, self.lanes)

    def _write_transpose(self) -> None:
        function = self.module.function("transpose", VOID, [POINTER, POINTER, I64, I64, I64])
        result, packed = (
            Matrix(self.element, function.arguments[0], PANEL),
            Packed(self.element, *function.arguments[1:3]),
        )
        rows, columns = function.arguments[3:]
        with function.loop(0, columns, self.lanes) as column, function.loop(0, rows, self.lanes) as row:
            source, destination = packed.panel(column).part(row), result.part(column, row)
            square = [function.load(self.vector, source.at(index)) for index in range(self.lanes)]
            for index, vector in enumerate(transposed(square)):
                function.store(vector, destination.at(index))


def _largest_pieces(total: Value, sizes: Sequence[int]) -> Iterator[tuple[int, Value]]:
    """Cover a range with the largest pieces that fit. The caller's body is emitted once for each size."""
    function = total.function
    done = function.variable(0)
    for size in sizes:
        with function.loop(done.get(), total - (size - 1), size) as start:
            yield size, start
            done.set(start + size)
