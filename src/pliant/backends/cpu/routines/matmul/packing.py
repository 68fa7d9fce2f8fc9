"""Copying a block of B into the order in which matmul's outer tiles read it.

The packed form is a run of panels, each `depth` rows of `panel_width` columns. Lanes past the last column hold
harmless values, whose products are never stored.
"""

from __future__ import annotations

from collections.abc import Sequence

from pliant.backends.cpu.routines.matmul.tiles import ROW_GROUP, TILE_ROWS, Tiling
from pliant.backends.cpu.target import CACHE_LINE_BYTES
from pliant.backends.cpu.threads import SCRATCH_BYTES
from pliant.backends.llvm.builder import I64, POINTER, VOID, Function, Module, Value
from pliant.backends.llvm.builder.idioms import transposed

_ROWS_AHEAD = 8
_COLUMNS_AHEAD = 16
_DEEPEST_COPY = 256


def write_pack(module: Module, tiling: Tiling) -> None:
    """Write `void pack(ptr packed, ptr b, i64 step, i64 column_stride, i64 depth, i64 columns)`."""
    function = module.function("pack", VOID, [POINTER, POINTER, I64, I64, I64, I64])
    _, _, step, column_stride, _, columns = function.arguments
    with function.when((column_stride == 1) | (columns == 1)):
        _copy_rows(function, tiling)
        function.return_()
    with function.when(step == 1):
        _transpose_columns(function, tiling)
        function.return_()
    _copy_elements(function, tiling)


def close_together(
    tiling: Tiling, scratch: Value, a: Value, strides: tuple[Value, Value], rows: Value, depth: Value, columns: Value
) -> tuple[Value, Value]:
    """Where tiles should read a group of A's rows, and its stride along the depth.

    Each step of a transposed A is on a new cache line, and those lines share few of the cache's sets. So where several
    tiles would read them, they are copied to the end of `scratch` first.
    """
    function, element, (a_row, a_step) = a.function, tiling.element, strides
    place = function.offset(scratch, SCRATCH_BYTES - _DEEPEST_COPY * ROW_GROUP * element.bytes)
    is_reused = (rows > TILE_ROWS) & (columns > tiling.panel_width) & (depth <= _DEEPEST_COPY)
    copies = (a_row == 1) & (a_step > ROW_GROUP) & is_reused
    starts = range(0, ROW_GROUP, tiling.lanes)

    def copy(masks: Sequence[Value | None]) -> None:
        with function.loop(0, depth) as step:
            for start, mask in zip(starts, masks):
                values = function.load(tiling.vector, function.offset(a, step * a_step + start, element), mask)
                function.store(values, function.offset(place, step * ROW_GROUP + start, element))

    with function.when(copies):
        with function.when(rows == ROW_GROUP):
            copy([None for _ in starts])
        with function.otherwise():
            copy([function.lane_mask(rows - start, tiling.lanes) for start in starts])
    return function.select(copies, place, a), function.select(copies, ROW_GROUP, a_step)


def _place(function: Function, tiling: Tiling, row: Value | int, column: Value) -> Value:
    packed, _, _, _, depth, _ = function.arguments
    within = column & (tiling.panel_width - 1)
    return function.offset(packed, (column - within) * depth + row * tiling.panel_width + within, tiling.element)


def _copy_rows(function: Function, tiling: Tiling) -> None:
    _, b, step, _, depth, columns = function.arguments
    element, vector = tiling.element, tiling.vector
    in_panels, in_vectors = columns & -tiling.panel_width, columns & -tiling.lanes
    mask = function.lane_mask(columns - in_vectors, tiling.lanes)
    with function.loop(0, depth) as row:
        source = function.offset(b, row * step, element)
        with function.loop(0, in_panels, tiling.panel_width) as column:
            start, place = function.offset(source, column, element), _place(function, tiling, row, column)
            for index in range(tiling.panel_vectors):
                part = function.offset(start, index, vector)
                function.prefetch(function.offset(part, step * _ROWS_AHEAD, element), locality=2)
                function.store(function.load(vector, part), function.offset(place, index, vector))
        with function.loop(in_panels, in_vectors, tiling.lanes) as column:
            values = function.load(vector, function.offset(source, column, element))
            function.store(values, _place(function, tiling, row, column))
        with function.when(in_vectors < columns):
            values = function.load(vector, function.offset(source, in_vectors, element), mask)
            function.store(values, _place(function, tiling, row, in_vectors))


def _transpose_columns(function: Function, tiling: Tiling) -> None:
    _, b, _, column_stride, depth, columns = function.arguments
    element, vector, lanes = tiling.element, tiling.vector, tiling.lanes
    whole = depth & -lanes
    with function.loop(0, columns, lanes) as first:
        indices = [function.minimum(first + lane, columns - 1) for lane in range(lanes)]
        sources = [function.offset(b, index * column_stride, element) for index in indices]
        top = _place(function, tiling, 0, first)
        with function.loop(0, whole, lanes) as row:
            square = [function.load(vector, function.offset(source, row, element)) for source in sources]
            # Where the columns lie end to end, as a weight's do, this fetches later ones in the order of memory.
            later = function.offset(b, (first + _COLUMNS_AHEAD) * column_stride + row * lanes, element)
            for start in range(0, lanes * lanes * element.bytes, CACHE_LINE_BYTES):
                function.prefetch(function.offset(later, start), locality=2)
            for index, values in enumerate(transposed(square)):
                function.store(values, function.offset(top, (row + index) * tiling.panel_width, element))
        with function.when(whole < depth):
            mask = function.lane_mask(depth - whole, lanes)
            square = [function.load(vector, function.offset(source, whole, element), mask) for source in sources]
            # Going backwards, the rows that do not exist land on the last real one, which then overwrites them.
            for index, values in reversed(list(enumerate(transposed(square)))):
                row = function.minimum(whole + index, depth - 1)
                function.store(values, function.offset(top, row * tiling.panel_width, element))


def _copy_elements(function: Function, tiling: Tiling) -> None:
    _, b, step, column_stride, depth, columns = function.arguments
    with function.loop(0, depth) as row:
        last_vector = _place(function, tiling, row, (columns - 1) & -tiling.lanes)
        function.store(function.constant(tiling.vector, 0), last_vector)
        with function.loop(0, columns) as column:
            source = function.offset(b, row * step + column * column_stride, tiling.element)
            function.store(function.load(tiling.element, source), _place(function, tiling, row, column))
