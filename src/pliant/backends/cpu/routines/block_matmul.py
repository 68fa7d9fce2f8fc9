"""Matrix products of differing sizes, on the register tiles of matmul.

The arguments are the vectors of the primitive `block_matmul`, its result, and the number of heads. Work is shared out
by cost, not by product: the products are cut into groups of rows and laid end to end on a line, and each task takes
the groups that begin in its stretch of that line. No sum is ever split, so the result does not depend on the tasks.
"""

from __future__ import annotations

from dataclasses import dataclass

from pliant.backends.cpu.builder import F32, F64, I32, I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.cpu.routines.matmul_packing import write_pack
from pliant.backends.cpu.routines.matmul_plan import divide_up
from pliant.backends.cpu.routines.matmul_tiles import (
    ROW_GROUP,
    TILE_ROWS,
    Tiling,
    dot_tile,
    outer_tile,
    write_dot_tiles,
    write_outer_tiles,
)
from pliant.backends.cpu.routines.operands import Strided, Words
from pliant.backends.cpu.target import Target

ELEMENTS = [F32, F64]

_DESCRIPTION_VECTORS = 15
# Costs are in multiplications.
_TASK_COST = 1 << 21
_ELEMENT_COST = 16
_PRODUCT_COST = 2048
# A block of B this large stays in the second-level cache.
_DEPTH_BLOCK = 256
_COLUMN_BLOCK = 256


@dataclass(frozen=True)
class _Matrix:
    """One block: its first element and its strides."""

    data: Value
    head: Value
    row: Value
    column: Value

    def at(self, element: Type, head: Value | int, row: Value | int, column: Value | int) -> _Matrix:
        """The part of the block from this element on."""
        data = self.data.function.offset(self.data, self.head * head + self.row * row + self.column * column, element)
        return _Matrix(data, self.head, self.row, self.column)


class _Problem:
    """The arguments of a call."""

    def __init__(self, function: Function, element: Type, arguments: Value) -> None:
        words = Words(function, arguments)
        self.function, self.element = function, element
        self.flats = [words.tensor(1), words.tensor(1)]
        self.description = [words.tensor(1) for _ in range(_DESCRIPTION_VECTORS)]
        self.flats.append(words.tensor(1))
        (self.heads,) = words.integers(1)
        (self.count,), (self.total,) = self.description[0].sizes, self.flats[2].sizes

    def _entry(self, vector: Strided, index: Value) -> Value:
        return self.function.load(I64, self.function.offset(vector.data, index * vector.strides[0], I64))

    def matrix(self, role: int, index: Value) -> _Matrix:
        """The block of product `index` in A, B or C."""
        flat = self.flats[role]
        start, *strides = (self._entry(v, index) * flat.strides[0] for v in self.description[4 * role : 4 * role + 4])
        return _Matrix(self.function.offset(flat.data, start, self.element), *strides)

    def sizes(self, index: Value) -> list[Value]:
        """The rows, depth and columns of product `index`."""
        return [self._entry(vector, index) for vector in self.description[12:]]

    def territory(self, index: Value) -> tuple[Value, Value]:
        """The range of the result that product `index` must fill. Together these ranges are all of it."""
        function, starts = self.function, self.description[8]
        following = self._entry(starts, function.minimum(index + 1, self.count - 1))
        start = function.select(index == 0, 0, self._entry(starts, index))
        return start, function.select(index + 1 == self.count, self.total, following)

    def grouping(self, index: Value) -> tuple[Value, Value, Value]:
        """Whether a product leaves gaps to be zeroed, the rows in each of its groups, and the cost of a group."""
        function, (rows, depth, columns) = self.function, self.sizes(index)
        start, stop = self.territory(index)
        has_gaps = (self.heads * rows * columns != stop - start) | (depth == 0)
        # One task zeroes the territory, and so no other may write there.
        group = function.select(has_gaps, function.maximum(rows, 1), ROW_GROUP)
        height = function.minimum(group, rows)
        cost = self.heads * (height * depth * columns + (height * (depth + columns) + depth * columns) * _ELEMENT_COST)
        return has_gaps, group, cost + function.select(has_gaps, stop - start, 0) + _PRODUCT_COST


def build(element: Type, target: Target) -> Module:
    """Write the routine for float32 or float64."""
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
    """Tasks get a table of the arguments, and then where on the line each product begins and the last one ends."""
    function = module.function("routine", I32, [POINTER], exported=True)
    problem = _Problem(function, element, function.arguments[0])
    with function.when((problem.count == 0) | (problem.total == 0)):
        function.zero_bytes(problem.flats[2].data, problem.total * element.bytes)
        function.return_(0)
    table = function.call("pliant_acquire", POINTER, (problem.count + 2) * 8)
    with function.when(table == 0):
        function.return_(1)
    function.store(function.arguments[0], table)
    length = function.variable(0)
    with function.loop(0, problem.count) as index:
        function.store(length.get(), function.offset(table, index + 1, I64))
        _, group, cost = problem.grouping(index)
        length.set(length.get() + function.maximum(divide_up(problem.sizes(index)[0], group), 1) * cost)
    function.store(length.get(), function.offset(table, problem.count + 1, I64))
    function.call("pliant_parallel", VOID, function.symbol("task"), table, divide_up(length.get(), _TASK_COST))
    function.call("pliant_release", VOID, table)
    function.return_(0)


def _write_task(module: Module, element: Type) -> None:
    function = module.function("task", VOID, [POINTER, I64, POINTER])
    table, task, scratch = function.arguments
    arguments = function.load(POINTER, table)
    problem = _Problem(function, element, arguments)
    stretch = task * _TASK_COST

    def beginning(index: Value) -> Value:
        return function.load(I64, function.offset(table, index + 1, I64))

    low, high = function.variable(0), function.variable(problem.count)
    with function.forever() as search:
        search.break_if(high.get() - low.get() <= 1)
        middle = (low.get() + high.get()) >> 1
        is_later = beginning(middle) > stretch
        low.set(function.select(is_later, low.get(), middle))
        high.set(function.select(is_later, middle, high.get()))
    with function.loop(low.get(), problem.count) as index:
        ahead = stretch - beginning(index)
        with function.when(ahead + _TASK_COST <= 0):
            function.return_()
        has_gaps, group, cost = problem.grouping(index)
        rows, depth, columns = problem.sizes(index)
        first = divide_up(function.maximum(ahead, 0), cost) * group
        last = function.minimum(divide_up(ahead + _TASK_COST, cost) * group, rows)
        with function.when(has_gaps & (first == 0)):
            start, stop = problem.territory(index)
            function.zero_bytes(function.offset(problem.flats[2].data, start, element), (stop - start) * element.bytes)
        with function.when((first < last) & (depth * columns > 0)):
            function.call("rows", VOID, arguments, scratch, index, first, last - first)


def _write_rows(module: Module, tiling: Tiling) -> None:
    """Compute some rows of one product, in every head."""
    function, element = module.function("rows", VOID, [POINTER, POINTER, I64, I64, I64]), tiling.element
    arguments, scratch, index, first, rows = function.arguments
    problem = _Problem(function, element, arguments)
    a, b, c = (problem.matrix(role, index) for role in range(3))
    a, c = a.at(element, 0, first, 0), c.at(element, 0, first, 0)
    _, depth, columns = problem.sizes(index)
    with function.when((rows <= tiling.dot_rows) & (a.column == 1) & (b.row == 1) & (c.column == 1)):
        with function.loop(0, problem.heads) as head:
            left, right, out = (matrix.at(element, head, 0, 0).data for matrix in (a, b, c))
            function.call(dot_tile(function, rows), VOID, left, a.row, right, b.column, depth, columns, out, c.row, 0)
        function.return_()
    with (
        function.loop(0, columns, _COLUMN_BLOCK) as column,
        function.loop(0, depth, _DEPTH_BLOCK) as step,
        function.loop(0, problem.heads) as head,
    ):
        blocks = a.at(element, head, 0, step), b.at(element, head, step, column), c.at(element, head, 0, column)
        sizes = rows, function.minimum(_DEPTH_BLOCK, depth - step), function.minimum(_COLUMN_BLOCK, columns - column)
        _sweep(function, tiling, scratch, *blocks, sizes, accumulate=step)


def _sweep(
    function: Function,
    tiling: Tiling,
    scratch: Value,
    a: _Matrix,
    b: _Matrix,
    c: _Matrix,
    sizes: tuple[Value, Value, Value],
    accumulate: Value,
) -> None:
    """Run outer tiles over one block of B, which is packed unless its rows are whole vectors that lie close."""
    element, lanes, (rows, depth, columns) = tiling.element, tiling.lanes, sizes
    is_close = (b.row <= _COLUMN_BLOCK) | (rows <= TILE_ROWS)
    in_place = (b.column == 1) & (columns & (lanes - 1) == 0) & is_close
    with function.when(~in_place):
        function.call("pack", VOID, scratch, b.data, b.row, b.column, depth, columns)
    b_step = function.select(in_place, b.row, tiling.panel_width)
    staging = function.stack(element, TILE_ROWS * tiling.panel_width)
    with function.loop(0, rows, TILE_ROWS) as row, function.loop(0, columns, tiling.panel_width) as column:
        height, width = function.minimum(TILE_ROWS, rows - row), function.minimum(tiling.panel_width, columns - column)
        vectors = divide_up(width, lanes)
        tile, last_lanes = outer_tile(function, tiling, height, vectors), width - (vectors - 1) * lanes
        packed = function.offset(scratch, column * depth, element)
        panel = function.select(in_place, b.at(element, 0, 0, column).data, packed)
        reading = (a.at(element, 0, row, 0).data, a.row, a.column, panel, b_step, depth)
        prefetching = (a.at(element, 0, row + TILE_ROWS, 0).data, TILE_ROWS)
        out = c.at(element, 0, row, column)
        with function.when(c.column == 1):
            function.call(tile, VOID, *reading, *prefetching, out.data, c.row, last_lanes, accumulate)
        with function.otherwise():
            function.call(tile, VOID, *reading, *prefetching, staging, tiling.panel_width, last_lanes, 0)
            with function.loop(0, height) as down, function.loop(0, width) as across:
                place = out.at(element, 0, down, across).data
                value = function.load(element, function.offset(staging, down * tiling.panel_width + across, element))
                with function.when(accumulate == 0):
                    function.store(value, place)
                with function.otherwise():
                    function.store(value + function.load(element, place), place)
