"""Matrix products of differing sizes, on the register tiles of matmul.

The arguments are the memory of A, B and C, the length of C, how many products and heads there are, the columns of C
and of the epilogue if there is one, and two callbacks. `void describe(ptr closure, i64 product, ptr record)` gives the
start and the head, row and column strides of each of the three blocks, and then the rows, the depth and the columns.
The epilogue is as in `batched.py`, but is given whole rows.

Work is shared out by cost, not by product: the products are cut into groups of rows and laid end to end on a line, and
each task takes the groups that begin in its stretch of that line. No sum is ever split, so the result does not depend
on the tasks.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pliant.backends.cpu.routines.matmul.packing import close_together, write_pack
from pliant.backends.cpu.routines.matmul.tiles import (
    ROW_GROUP,
    TILE_ROWS,
    Tiling,
    dot_tile,
    outer_tile,
    write_dot_tiles,
    write_outer_tiles,
)
from pliant.backends.cpu.routines.tasks import DONE, begin_part, begin_routine, borrowed, run_parts
from pliant.backends.cpu.target import CACHE_LINE_BYTES, Target
from pliant.backends.llvm.builder import I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.llvm.builder.idioms import bisect, blocks, divide_up, evenly, load_words, round_up

# Costs are in multiplications.
_TASK_COST = 1 << 21
_ELEMENT_COST = 16
_PRODUCT_COST = 2048
# Enough rows to repay packing B.
_GROUP_ROWS = 4 * ROW_GROUP
# A block of B this large stays in the second-level cache.
_DEPTH_BLOCK = 256
_COLUMN_BLOCK = 256
_RECORD_WORDS, _RESULT_START = 15, 8


@dataclass(frozen=True)
class _Block:
    """One matrix for each head: the first element, and the strides."""

    element: Type
    data: Value
    head: Value
    row: Value
    column: Value

    def at(self, head: Value | int, row: Value | int, column: Value | int) -> _Block:
        """The part of the block from this element on."""
        position = self.head * head + self.row * row + self.column * column
        return replace(self, data=self.data.function.offset(self.data, position, self.element))


class _Problem:
    """The arguments of a call."""

    def __init__(self, words: Value, element: Type) -> None:
        self.function, self._element = words.function, element
        loaded = load_words(words, [*[POINTER] * 3, *[I64] * 5, *[POINTER] * 4])
        *self._flats, self.total, self.count, self.heads, self._width, self._epilogue_columns = loaded[:8]
        self._describe, self._closure, self._epilogue, self._epilogue_closure = loaded[8:]
        self.result = self._flats[2]

    def finish(self, start: Value, stop: Value) -> None:
        """Run the epilogue, if there is one, on a range of the result."""
        with self.function.when((self._epilogue != 0) & (start < stop)):
            rows = start // self._width, stop // self._width
            self.function.call(self._epilogue, VOID, self._epilogue_closure, *rows, 0, self._epilogue_columns)

    def _record(self, index: Value) -> list[Value]:
        record = self.function.stack(I64, _RECORD_WORDS)
        self.function.call(self._describe, VOID, self._closure, index, record)
        return load_words(record, [I64] * _RECORD_WORDS)

    def matrices(self, index: Value) -> Iterator[_Block]:
        """The blocks of product `index` in A, B and C."""
        words = iter(self._record(index))
        for flat in self._flats:
            start, *strides = itertools.islice(words, 4)
            yield _Block(self._element, self.function.offset(flat, start, self._element), *strides)

    def sizes(self, index: Value) -> list[Value]:
        """The rows, depth and columns of product `index`."""
        return self._record(index)[-3:]

    def territory(self, index: Value) -> tuple[Value, Value]:
        """The range of the result that product `index` must fill. Together these ranges are all of it."""
        function = self.function
        own, following = (self._record(x)[_RESULT_START] for x in (index, function.minimum(index + 1, self.count - 1)))
        return function.select(index == 0, 0, own), function.select(index + 1 == self.count, self.total, following)

    def grouping(self, index: Value) -> tuple[Value, Value, Value]:
        """Whether a product leaves gaps to be zeroed, the rows in each of its groups, and the cost of a group."""
        function, (rows, depth, columns) = self.function, self.sizes(index)
        start, stop = self.territory(index)
        has_gaps = (self.heads * rows * columns != stop - start) | (depth == 0)
        # One task zeroes the territory, and so no other may write there.
        group = function.select(
            has_gaps, function.maximum(rows, 1), round_up(evenly(function.maximum(rows, 1), _GROUP_ROWS), TILE_ROWS)
        )
        height = function.minimum(group, rows)
        cost = self.heads * (height * depth * columns + (height * (depth + columns) + depth * columns) * _ELEMENT_COST)
        return has_gaps, group, cost + function.select(has_gaps, stop - start, 0) + _PRODUCT_COST


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module = Module()
    tiling = Tiling(element, target)
    write_outer_tiles(module, tiling)
    write_dot_tiles(module, tiling)
    write_pack(module, tiling)
    _write_rows(module, tiling)
    _write_task(module, element)
    _write_routine(module, element)
    return module


def _write_routine(module: Module, element: Type) -> None:
    function, words = begin_routine(module)
    problem = _Problem(words, element)
    with function.when((problem.count == 0) | (problem.total == 0)):
        function.zero_bytes(problem.result, problem.total * element.bytes)
        problem.finish(function.constant(I64, 0), problem.total)
        function.return_(DONE)
    with borrowed(problem.count * I64.bytes) as beginnings:
        length = function.variable(0)
        with function.loop(0, problem.count) as index:
            function.store(length.get(), function.offset(beginnings, index, I64))
            _, group, cost = problem.grouping(index)
            length.set(length.get() + function.maximum(divide_up(problem.sizes(index)[0], group), 1) * cost)
        run_parts([(length.get(), _TASK_COST)], words, beginnings)
    function.return_(DONE)


def _write_task(module: Module, element: Type) -> None:
    part = begin_part(module, 1, pointer_count=2)
    function, (words, beginnings), (stretch, _) = part.function, part.pointers, part.ranges[0]
    problem = _Problem(words, element)

    def beginning(index: Value) -> Value:
        return function.load(I64, function.offset(beginnings, index, I64))

    first_later = bisect(1, problem.count, lambda index: beginning(index) > stretch)
    with function.loop(first_later - 1, problem.count) as index:
        ahead = stretch - beginning(index)
        with function.when(ahead + _TASK_COST <= 0):
            function.return_()
        has_gaps, group, cost = problem.grouping(index)
        rows, depth, columns = problem.sizes(index)
        first = divide_up(function.maximum(ahead, 0), cost) * group
        last = function.minimum(divide_up(ahead + _TASK_COST, cost) * group, rows)
        start, stop = problem.territory(index)
        with function.when(has_gaps & (first == 0)):
            function.zero_bytes(function.offset(problem.result, start, element), (stop - start) * element.bytes)
        with function.when((first < last) & (depth * columns > 0)):
            function.call("rows", VOID, words, part.scratch, index, first, last - first)
        end = function.select(has_gaps, function.select(first == 0, stop, start), start + last * columns)
        problem.finish(start + first * columns, end)


def _write_rows(module: Module, tiling: Tiling) -> None:
    """Compute some rows of one product, in every head."""
    function, element = module.function("rows", VOID, [POINTER, POINTER, I64, I64, I64]), tiling.element
    words, scratch, index, first, rows = function.arguments
    problem = _Problem(words, element)
    a, b, c = problem.matrices(index)
    a, c = a.at(0, first, 0), c.at(0, first, 0)
    _, depth, columns = problem.sizes(index)
    with function.when((rows <= tiling.dot_rows) & (a.column == 1) & (b.row == 1) & (c.column == 1)):
        with function.loop(0, problem.heads) as head:
            left, right, out = (matrix.at(head, 0, 0).data for matrix in (a, b, c))
            function.call(dot_tile(function, rows), VOID, left, a.row, right, b.column, depth, columns, out, c.row, 0)
        function.return_()
    with (
        blocks(0, columns, _COLUMN_BLOCK) as (column, width),
        blocks(0, depth, _DEPTH_BLOCK) as (step, steps),
        function.loop(0, problem.heads) as head,
    ):
        corners = a.at(head, 0, step), b.at(head, step, column), c.at(head, 0, column)
        _sweep(function, tiling, scratch, *corners, (rows, steps, width), accumulate=step)


@contextlib.contextmanager
def _tiles(
    tiling: Tiling, scratch: Value, a: _Block, sizes: tuple[Value, Value, Value]
) -> Iterator[tuple[Value, Value, _Block]]:
    """Enter each row of tiles, and give its first row, its height and where to read its part of A."""
    rows, depth, columns = sizes
    with blocks(0, rows, ROW_GROUP) as (first, count):
        data, step = close_together(tiling, scratch, a.at(0, first, 0).data, (a.row, a.column), count, depth, columns)
        with blocks(0, count, TILE_ROWS) as (row, height):
            yield first + row, height, replace(a, data=data, column=step).at(0, row, 0)


def _sweep(
    function: Function,
    tiling: Tiling,
    scratch: Value,
    a: _Block,
    b: _Block,
    c: _Block,
    sizes: tuple[Value, Value, Value],
    accumulate: Value,
) -> None:
    """Run outer tiles over one block of B, which is packed unless its rows are whole vectors that lie close."""
    element, lanes, (rows, depth, columns) = tiling.element, tiling.lanes, sizes
    is_close = (b.row <= 2 * tiling.panel_width) | (rows <= 2 * TILE_ROWS)
    in_place = (b.column == 1) & (columns & (lanes - 1) == 0) & is_close
    with function.when(~in_place):
        function.call("pack", VOID, scratch, b.data, b.row, b.column, depth, columns)
    b_step = function.select(in_place, b.row, tiling.panel_width)
    staging = function.stack(element, TILE_ROWS * tiling.panel_width)
    # The larger of B and C is most often a weight or its gradient, which is not in cache and lies in one run. So while
    # the tiles work, they share out the prefetching of what comes next: a block of B, or a row of tiles of C.
    is_deep, tile_rows = depth > rows, divide_up(rows, TILE_ROWS)
    share = divide_up(tiling.panel_width * function.select(is_deep, depth, TILE_ROWS * tile_rows), tile_rows * depth)
    share = function.minimum(share, CACHE_LINE_BYTES // element.bytes)
    following = function.variable(function.offset(b.data, depth * columns, element))
    with (
        _tiles(tiling, scratch, a, sizes) as (row, height, left),
        blocks(0, columns, tiling.panel_width) as (column, width),
    ):
        vectors = divide_up(width, lanes)
        tile, last_lanes = outer_tile(function, tiling, height, vectors), width - (vectors - 1) * lanes
        packed = function.offset(scratch, column * depth, element)
        panel = function.select(in_place, b.at(0, 0, column).data, packed)
        reading = (left.data, left.row, left.column, panel, b_step, depth)
        next_rows = c.at(0, row + TILE_ROWS, column * TILE_ROWS).data
        prefetching = (function.select(is_deep, following.get(), next_rows), share)
        following.set(function.offset(following.get(), share * depth, element))
        out = c.at(0, row, column)
        with function.when(c.column == 1):
            function.call(tile, VOID, *reading, *prefetching, out.data, c.row, last_lanes, accumulate)
        with function.otherwise():
            function.call(tile, VOID, *reading, *prefetching, staging, tiling.panel_width, last_lanes, 0)
            with function.loop(0, height) as down, function.loop(0, width) as across:
                place = out.at(0, down, across).data
                value = function.load(element, function.offset(staging, down * tiling.panel_width + across, element))
                with function.when(accumulate == 0):
                    function.store(value, place)
                with function.otherwise():
                    function.store(value + function.load(element, place), place)
