"""The small-matrix steps that both attention routines are made of.

Everything is first copied into scratch, as rows padded with zeros to whole vectors, so only `pack` and `unpack` meet
the caller's strides and tails. Scores are held transposed, one key a row and `TILE_QUERIES` queries across. Each
query then owns a lane, and softmax needs no sums across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pliant.backends.cpu.builder import I1, I32, I64, POINTER, VOID, Function, Module, Operand, Type, Value
from pliant.backends.cpu.target import Target

TILE_QUERIES = 32
# Products make this many rows at a time, so scratch matrices have room for a multiple of it.
ROW_GROUP = 4


def round_up(count: Value, multiple: int) -> Value:
    """Round up to a multiple of a power of two."""
    return (count + (multiple - 1)) & -multiple


@dataclass(frozen=True)
class Matrix:
    """Where the elements of a matrix lie. Strides count elements."""

    element: Type
    data: Value
    row_stride: Value | int
    column_stride: Value | int = 1

    def at(self, row: Value | int, column: Value | int = 0) -> Value:
        """Return a pointer to one element."""
        return self.data.function.offset(self.data, row * self.row_stride + column * self.column_stride, self.element)

    def below(self, row: Value) -> Matrix:
        """Return the matrix that starts at `row`."""
        return Matrix(self.element, self.at(row), self.row_stride, self.column_stride)

    @property
    def transposed(self) -> Matrix:
        """The same memory, with rows and columns swapped."""
        return Matrix(self.element, self.data, self.column_stride, self.row_stride)


class Tiles:
    """Defines the steps in a module, once each, and emits calls to them."""

    def __init__(self, module: Module, element: Type, target: Target) -> None:
        self.module = module
        self.element = element
        self.lanes = target.lanes(element)
        self.vector = element.vector(self.lanes)
        # Queries lie across the scores but down the products that follow, so their count suits both.
        self.query_group = max(self.lanes, ROW_GROUP)
        # Two vectors of sums a row, two of the right operand and one broadcast must fit in registers.
        self._heights = (8, 4) if target.vector_registers >= 32 else (6, 4, 2)
        self._write_multiply()
        self._write_pack()
        self._write_unpack()
        self._write_transpose()

    def multiply(
        self,
        result: Matrix,
        left: Matrix,
        right: Matrix,
        shape: tuple[Value, Value, Value],
        accumulate: Value | bool = False,
    ) -> None:
        """Store `left @ right` in `result`, or add it. `shape` is rows, depth and columns.

        Rows are rounded up to `ROW_GROUP` and columns to vectors. Only `left` may have a column stride.
        """
        function = result.data.function
        rows, depth, columns = shape
        function.call(
            "multiply",
            VOID,
            *(result.data, result.row_stride),
            *(left.data, left.row_stride, left.column_stride),
            *(right.data, right.row_stride),
            *(round_up(rows, ROW_GROUP), depth, round_up(columns, self.lanes)),
            function.coerce(accumulate, I1),
        )

    def pack(
        self, packed: Matrix, source: Matrix, shape: tuple[Value, Value], row_multiple: int, factor: Operand = 1
    ) -> None:
        """Copy `source * factor` into scratch, and fill with zeros up to a multiple of `row_multiple` rows."""
        function = packed.data.function
        function.call(
            "pack",
            VOID,
            *(packed.data, packed.row_stride),
            *(source.data, source.row_stride, source.column_stride),
            *(*shape, round_up(shape[0], row_multiple)),
            function.coerce(factor, self.element),
        )

    def unpack(
        self,
        result: Matrix,
        packed: Matrix,
        shape: tuple[Value, Value],
        factors: Matrix,
        accumulate: Value | bool = False,
    ) -> None:
        """Store each row of `packed` times its one of `factors` in `result`, or add it. The two may be the same."""
        function = packed.data.function
        function.call(
            "unpack",
            VOID,
            *(result.data, result.row_stride),
            *(packed.data, packed.row_stride),
            *shape,
            *(factors.data, factors.row_stride),
            function.coerce(accumulate, I1),
        )

    def transpose(self, result: Matrix, packed: Matrix, rows: Value) -> None:
        """Turn up to `TILE_QUERIES` rows, packed to a multiple of `query_group`, into columns."""
        arguments = (result.data, packed.data, packed.row_stride, round_up(rows, self.query_group))
        result.data.function.call("transpose", VOID, *arguments)

    def hide_keys(self, scores: Matrix, column: Value, keys: Value, lead: Value) -> None:
        """Put minus infinity where one vector of queries may not look: query i sees keys up to `i + lead`.

        The rows that pad `keys` to a `ROW_GROUP` are hidden too.
        """
        function = column.function
        first_limit = function.minimum(column + lead, keys - 1)
        limits = function.iota(I32.vector(self.lanes)) + function.cast(first_limit, I32)
        limits = function.minimum(limits, function.cast(keys - 1, I32))
        with function.loop(function.maximum(first_limit + 1, 0), round_up(keys, ROW_GROUP)) as key:
            place = scores.at(key, column)
            visible = limits >= function.cast(key, I32)
            function.store(function.select(visible, function.load(self.vector, place), -math.inf), place)

    def clear(self, packed: Matrix, rows: Value) -> None:
        """Fill rows of scratch with zeros."""
        rows.function.zero_bytes(packed.data, rows * packed.row_stride * self.element.bytes)

    def _write_multiply(self) -> None:
        function = self.module.function("multiply", VOID, [POINTER, I64, POINTER, I64, I64, POINTER, *[I64] * 4, I1])
        arguments = function.arguments
        result, left, right = (Matrix(self.element, *part) for part in (arguments[:2], arguments[2:5], arguments[5:7]))
        rows, depth, columns, accumulate = arguments[7:]
        for width, column in _pieces(columns, (2 * self.lanes, self.lanes)):
            for height, row in _pieces(rows, self._heights):
                places = [(down, across) for down in range(height) for across in range(0, width, self.lanes)]
                sums = self._product_tile(left.below(row), right.at(0, column), right.row_stride, depth, places)
                corner = Matrix(self.element, result.at(row, column), result.row_stride)
                pointers = [function.offset(corner.at(down), across, self.element) for down, across in places]
                # Adding each block's sum at the end, not starting from the total, keeps long sums accurate.
                with function.when(accumulate):
                    for pointer, total in zip(pointers, sums):
                        function.store(total + function.load(self.vector, pointer), pointer)
                with function.otherwise():
                    for pointer, total in zip(pointers, sums):
                        function.store(total, pointer)

    def _product_tile(
        self, left: Matrix, right: Value, right_stride: Value | int, depth: Value, places: Sequence[tuple[int, int]]
    ) -> list[Value]:
        """Emit the loop that keeps one vector of sums in a register for each of `places`."""
        function = depth.function
        sums = [function.variable(function.constant(self.vector, 0)) for _ in places]
        rows = {down: left.at(down) for down in sorted({down for down, _ in places})}
        with function.loop(0, depth) as step:
            line, position = function.offset(right, step * right_stride, self.element), step * left.column_stride
            rights = {
                across: function.load(self.vector, function.offset(line, across, self.element))
                for across in sorted({across for _, across in places})
            }
            for down, row in rows.items():
                factor = function.load(self.element, function.offset(row, position, self.element))
                factor = function.splat(factor, self.lanes)
                for across, vector in rights.items():
                    total = sums[places.index((down, across))]
                    total.set(function.fused_multiply_add(factor, vector, total.get()))
        return [total.get() for total in sums]

    def _write_pack(self) -> None:
        function = self.module.function("pack", VOID, [POINTER, I64, POINTER, *[I64] * 5, self.element])
        packed, source = Matrix(self.element, *function.arguments[:2]), Matrix(self.element, *function.arguments[2:5])
        rows, columns, padded_rows, factor = function.arguments[5:]
        with function.when(function.arguments[4] == 1):
            dense = Matrix(self.element, source.data, source.row_stride)
            factors = function.splat(factor, self.lanes)
            for row, column, mask in self._vectors(rows, columns):
                loaded = function.load(self.vector, dense.at(row, column), mask)
                function.store(loaded * factors, packed.at(row, column))
        with function.otherwise():
            self.clear(packed, rows)
            with function.loop(0, rows) as row, function.loop(0, columns) as column:
                function.store(function.load(self.element, source.at(row, column)) * factor, packed.at(row, column))
        self.clear(packed.below(rows), padded_rows - rows)

    def _write_unpack(self) -> None:
        function = self.module.function("unpack", VOID, [POINTER, I64, POINTER, I64, I64, I64, POINTER, I64, I1])
        arguments = function.arguments
        result, packed, factors = (Matrix(self.element, *arguments[start : start + 2]) for start in (0, 2, 6))
        for row, column, mask in self._vectors(arguments[4], arguments[5]):
            scaled = function.load(self.vector, packed.at(row, column)) * function.load(self.element, factors.at(row))
            place, total = result.at(row, column), function.variable(scaled)
            with function.when(arguments[8]):
                total.set(scaled + function.load(self.vector, place, mask))
            function.store(total.get(), place, mask)

    def _vectors(self, rows: Value, columns: Value) -> Iterator[tuple[Value, Value, Value | None]]:
        """Loop over a matrix by vectors. The caller's body is emitted twice: plain, and masked for the tail."""
        function = rows.function
        whole = columns & -self.lanes
        mask = function.lane_mask(columns - whole, self.lanes)
        with function.loop(0, rows) as row:
            with function.loop(0, whole, self.lanes) as column:
                yield row, column, None
            with function.when(whole < columns):
                yield row, whole, mask

    def _write_transpose(self) -> None:
        function = self.module.function("transpose", VOID, [POINTER, POINTER, I64, I64])
        result_data, packed_data, width, rows = function.arguments
        result, packed = Matrix(self.element, result_data, TILE_QUERIES), Matrix(self.element, packed_data, width)
        with function.loop(0, rows, self.lanes) as row, function.loop(0, width, self.lanes) as column:
            source = Matrix(self.element, packed.at(row, column), width)
            destination = Matrix(self.element, result.at(column, row), TILE_QUERIES)
            square = [function.load(self.vector, source.at(index)) for index in range(self.lanes)]
            for index, vector in enumerate(_transposed(function, square)):
                function.store(vector, destination.at(index))


def _transposed(function: Function, square: list[Value]) -> list[Value]:
    """Transpose a square of vectors by swapping ever smaller blocks across its diagonal."""
    lanes = len(square)
    size = lanes // 2
    while size:
        low = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
        high = [index + size for index in low]
        square = [
            function.shuffle(square[row & ~size], square[row | size], high if row & size else low)
            for row in range(lanes)
        ]
        size //= 2
    return square


def _pieces(total: Value, sizes: Sequence[int]) -> Iterator[tuple[int, Value]]:
    """Cover a range with the largest pieces that fit. The caller's body is emitted once for each size."""
    function = total.function
    done = function.variable(0)
    for size in sizes:
        with function.loop(done.get(), total - (size - 1), size) as start:
            yield size, start
            done.set(start + size)


@contextmanager
def blocks(total: Value, size: int) -> Iterator[tuple[Value, Value]]:
    """Loop over a range in blocks of `size`, giving the start and the length of each."""
    with total.function.loop(0, total, size) as start:
        yield start, total.function.minimum(total - start, size)
