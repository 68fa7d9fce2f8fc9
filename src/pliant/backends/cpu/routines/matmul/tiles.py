"""The register tiles of matmul: the loops in which nearly all of its time is spent.

An *outer* tile adds up outer products: it broadcasts single elements of A, so A may have any strides and is never
packed, against vectors from the rows of B. A *dot* tile runs vectors along the depth of both operands, for thin
products whose B is transposed and too little used to repay packing. Strides are in elements.
"""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass

from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import I64, POINTER, VOID, Function, Module, Type, Value, Variable
from pliant.backends.llvm.builder.idioms import fold_lanes

TILE_ROWS = 6
DOT_COLUMNS = 4
# Rows of C that are finished, and given to the epilogue, together.
ROW_GROUP = 8 * TILE_ROWS
_STEPS_AHEAD = 4
# Memory answers in about the time that a dot tile takes to read this much.
_FEWEST_BYTES_AHEAD = 4096


@dataclass(frozen=True)
class Tiling:
    """The tile shapes that fill a target's vector registers."""

    element: Type
    target: Target

    @property
    def lanes(self) -> int:
        """The elements in a vector."""
        return self.target.lanes(self.element)

    @property
    def vector(self) -> Type:
        """The type of a vector register."""
        return self.element.vector(self.lanes)

    @property
    def panel_vectors(self) -> int:
        """The vectors across an outer tile, whose sums take three quarters of the registers."""
        return self.target.vector_registers // 8

    @property
    def panel_width(self) -> int:
        """The columns of an outer tile, and so of a packed panel of B."""
        return self.panel_vectors * self.lanes

    def unroll(self, vectors: int) -> int:
        """The steps in one turn of the loop of a tile this wide: enough that moving its pointers costs little."""
        return 2 if vectors > 2 else 4

    @property
    def dot_rows(self) -> int:
        """The rows of a dot tile."""
        return 5 if self.target.vector_registers == 32 else 3


def write_outer_tiles(module: Module, tiling: Tiling) -> None:
    """Write an outer tile of every size up to the largest, and the table that `outer_tile` reads."""
    widths = range(1, tiling.panel_vectors + 1)
    outer = [_write_outer(module, tiling, rows + 1, vectors) for rows in range(TILE_ROWS) for vectors in widths]
    module.global_table("outer_tiles", outer)


def write_dot_tiles(module: Module, tiling: Tiling) -> None:
    """Write a dot tile of every height up to the largest, and the table that `dot_tile` reads."""
    module.global_table("dot_tiles", [_write_dot(module, tiling, rows + 1) for rows in range(tiling.dot_rows)])


def outer_tile(function: Function, tiling: Tiling, rows: Value, vectors: Value) -> Value:
    """Return a pointer to the outer tile of this size."""
    index = (rows - 1) * tiling.panel_vectors + vectors - 1
    return function.load(POINTER, function.offset(function.symbol("outer_tiles"), index, POINTER))


def dot_tile(function: Function, rows: Value) -> Value:
    """Return a pointer to the dot tile of this height."""
    return function.load(POINTER, function.offset(function.symbol("dot_tiles"), rows - 1, POINTER))


def _write_outer(module: Module, tiling: Tiling, rows: int, vectors: int) -> Function:
    """Write `c = a @ b`, or `c += a @ b`, where only `last_lanes` of C's last vector exist and `depth` is positive.

    Each step also prefetches at `ahead` and moves it on, which hides the memory traffic of a later tile behind this
    one's arithmetic.
    """
    parameters = [POINTER, I64, I64, POINTER, I64, I64, POINTER, I64, POINTER, I64, I64, I64]
    function = module.function(f"outer_{rows}x{vectors}", VOID, parameters)
    a, a_row, a_step, b, b_step, depth, ahead, ahead_step, c, c_row, last_lanes, accumulate = function.arguments
    element, vector = tiling.element, tiling.vector
    c_rows = [function.offset(c, c_row * row, element) for row in range(rows)]
    places = [[function.offset(start, column, vector) for column in range(vectors)] for start in c_rows]
    sums = [[function.variable(function.constant(vector, 0)) for _ in range(vectors)] for _ in range(rows)]
    a_cursor, b_cursor, ahead_cursor = (function.variable(pointer) for pointer in (a, b, ahead))

    def run(count: Value, unroll: int, a_row: Value | int, a_step: Value | int, b_step: Value | int) -> None:
        a_offsets = [a_row * row for row in range(rows)]
        with function.loop(count, 0, -unroll):
            for _ in range(unroll):
                a_column = a_cursor.get()
                a_elements = [function.offset(a_column, offset, element) for offset in a_offsets]
                outer_step(function, sums, a_elements, b_cursor.get())
                function.prefetch(ahead_cursor.get(), locality=2)
                if isinstance(a_row, int) and not isinstance(a_step, int):
                    # Every step of a transposed A is on a new cache line.
                    function.prefetch(function.offset(a_elements[-1], a_step * _STEPS_AHEAD, element))
                for cursor, step in ((a_cursor, a_step), (b_cursor, b_step), (ahead_cursor, ahead_step)):
                    cursor.set(function.offset(cursor.get(), step, element))

    remaining = function.variable(depth)
    if rows == TILE_ROWS and vectors == tiling.panel_vectors:
        for place in itertools.chain(*places):
            function.prefetch(place)
        # The full tile earns loops of its own for the usual strides, which then cost no instructions.
        unroll = tiling.unroll(vectors)
        with function.when(a_row == 1):
            with function.when(a_step == ROW_GROUP):
                run(depth & -unroll, unroll, 1, ROW_GROUP, b_step)
                remaining.set(depth & (unroll - 1))
            with function.otherwise():
                run(depth, 1, 1, a_step, b_step)
                remaining.set(0)
        with function.otherwise(), function.when((a_step == 1) & (b_step == tiling.panel_width)):
            run(depth & -unroll, unroll, a_row, 1, tiling.panel_width)
            remaining.set(depth & (unroll - 1))
    run(remaining.get(), 1, a_row, a_step, b_step)
    write_edge(tiling.target, sums, places, accumulate, last_lanes)
    return function


def outer_step(function: Function, sums: list[list[Variable]], a_elements: list[Value], b_row: Value) -> None:
    """Add to `sums` the outer product of some elements of A and a row of B."""
    vector = sums[0][0].type
    right = [function.load(vector, function.offset(b_row, column, vector)) for column in range(len(sums[0]))]
    for pointer, row_sums in zip(a_elements, sums):
        left = function.splat(function.load(vector.element, pointer), vector.lanes)
        for total, factor in zip(row_sums, right):
            total.set(function.fused_multiply_add(left, factor, total.get()))


def write_back(
    function: Function, sums: list[list[Variable]], places: list[list[Value]], accumulate: Value, mask: Value | None
) -> None:
    """Store `sums`, or add them to what is there. `mask` is for the last vector of each row."""
    masks = [None] * (len(sums[0]) - 1) + [mask]
    cells = [cell for row_sums, row_places in zip(sums, places) for cell in zip(row_sums, row_places, masks)]
    # Adding to C last, not starting from it, keeps the rounding error of a deep product small.
    with function.when(accumulate != 0):
        for total, place, cell_mask in cells:
            total.set(total.get() + function.load(total.type, place, cell_mask))
    for total, place, cell_mask in cells:
        function.store(total.get(), place, cell_mask)


def write_edge(
    target: Target, sums: list[list[Variable]], places: list[list[Value]], accumulate: Value, last_lanes: Value
) -> None:
    """`write_back` where only `last_lanes` of each row's last vector exist. Mostly all do, and no mask is needed."""
    function, lanes = accumulate.function, sums[0][0].type.lanes
    if target.cheap_masks:
        write_back(function, sums, places, accumulate, function.lane_mask(last_lanes, lanes))
        return
    with function.when(last_lanes >= lanes):
        write_back(function, sums, places, accumulate, None)
    with function.otherwise():
        write_back(function, sums, places, accumulate, function.lane_mask(last_lanes, lanes))


def _write_dot(module: Module, tiling: Tiling, rows: int) -> Function:
    """Write `c = a @ b` or `c += a @ b` for any number of columns, where both operands are contiguous in depth."""
    function = module.function(f"dot_{rows}", VOID, [POINTER, I64, POINTER, I64, I64, I64, POINTER, I64, I64])
    a, a_row, b, b_column, depth, columns, c, c_row, accumulate = function.arguments
    element, vector, lanes = tiling.element, tiling.vector, tiling.lanes
    a_rows = [function.offset(a, a_row * row, element) for row in range(rows)]
    whole = depth & -lanes
    tail_mask = function.lane_mask(depth - whole, lanes)
    ahead = function.maximum(b_column * DOT_COLUMNS, _FEWEST_BYTES_AHEAD // element.bytes)
    with function.loop(0, columns, DOT_COLUMNS) as first:
        # Past the edge, the last column is computed again and not stored.
        indices = [function.minimum(first + column, columns - 1) for column in range(DOT_COLUMNS)]
        b_columns = [function.offset(b, index * b_column, element) for index in indices]
        sums = [[function.variable(function.constant(vector, 0)) for _ in b_columns] for _ in a_rows]
        with function.loop(0, whole, lanes) as step:
            for column in b_columns:
                function.prefetch(function.offset(column, step + ahead, element), locality=2)
            _dot_step(function, sums, a_rows, b_columns, step, None)
        with function.when(whole < depth):
            _dot_step(function, sums, a_rows, b_columns, whole, tail_mask)
        results = [function.variable(sum_each(function, [total.get() for total in row])) for row in sums]
        places = [[function.offset(c, c_row * row + first, element)] for row in range(rows)]
        write_edge(tiling.target, [[result] for result in results], places, accumulate, columns - first)
    return function


def _dot_step(
    function: Function,
    sums: list[list[Variable]],
    a_rows: list[Value],
    b_columns: list[Value],
    step: Value,
    mask: Value | None,
) -> None:
    vector = sums[0][0].type
    left = [function.load(vector, function.offset(row, step, vector.element), mask) for row in a_rows]
    for column, column_sums in zip(b_columns, zip(*sums)):
        right = function.load(vector, function.offset(column, step, vector.element), mask)
        for total, factor in zip(column_sums, left):
            total.set(function.fused_multiply_add(factor, right, total.get()))


def sum_each(function: Function, vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the sum of the lanes of `vectors[i]`."""
    count, lanes = len(vectors), vectors[0].type.lanes
    run = 1
    while len(vectors) > 1:
        pairs = list(zip(vectors[::2], vectors[1::2]))
        if run < lanes:
            kept = [lane + lanes * bool(lane & run) for lane in range(lanes)]
            crossed = [index ^ run for index in kept]
            vectors = [function.shuffle(*pair, kept) + function.shuffle(*pair, crossed) for pair in pairs]
        else:
            vectors = [function.shuffle(*pair, range(2 * run)) for pair in pairs]
        run *= 2
    (total,) = vectors
    return fold_lanes(total, operator.add, count)


def add_slices(
    tiling: Tiling, result: Value, partial: Value, slices: Value, size: Value, span: tuple[Value | int, Value]
) -> None:
    """Set a span of `result` to the sum, in order, of the `slices` arrays of `size` elements that lie at `partial`."""
    function, (begin, end) = result.function, span
    with function.loop(begin, end, tiling.lanes) as position:
        mask = function.lane_mask(end - position, tiling.lanes)
        total = function.variable(function.constant(tiling.vector, 0))
        with function.loop(0, slices) as piece:
            place = function.offset(partial, piece * size + position, tiling.element)
            total.set(total.get() + function.load(tiling.vector, place, mask))
        function.store(total.get(), function.offset(result, position, tiling.element), mask)
