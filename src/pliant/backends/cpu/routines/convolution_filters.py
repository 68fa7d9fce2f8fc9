"""The gradient of a convolution's filters: the response times the transpose of the unfolded image.

The sum runs over the windows, along which both matrices are contiguous once they are in scratch, so it uses matmul's
dot tiles. When the result is too small to share out, the windows are cut into slices whose results are added up.
"""

from __future__ import annotations

from dataclasses import replace

from pliant.backends.cpu.builder import F32, F64, I32, I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.cpu.routines.convolution_patches import write_patch_functions
from pliant.backends.cpu.routines.convolution_problem import Problem, evenly, launch, pieces, split_index
from pliant.backends.cpu.routines.matmul_plan import divide_up, round_up
from pliant.backends.cpu.routines.matmul_tiles import Tiling, dot_tile, write_dot_tiles
from pliant.backends.cpu.routines.operands import Words
from pliant.backends.cpu.target import Target

ELEMENTS = (F32, F64)
_ORDER = ("image", "response", "filters")
_ROW_BYTES = 2048
_PATCH_ROWS = 288
_MAX_FILTERS = 60
_ENOUGH_TASKS = 16
_LEAST_SLICE = 1024


def build(element: Type, target: Target) -> Module:
    """Write the routine for float32 or float64."""
    module, tiling = Module(), Tiling(element, target)
    module.external_global("pliant_thread_count")
    write_dot_tiles(module, tiling)
    write_patch_functions(module, tiling, "read")
    _write_task(module, tiling)

    function = module.function("routine", I32, [POINTER], exported=True)
    problem = Problem(tiling, function.arguments[0], _ORDER)
    result, size = problem.filters.data, problem.filters.sizes[0] * problem.filters.sizes[1]
    with function.when((size == 0) | (problem.columns == 0)):
        function.zero_bytes(result, size * element.bytes)
        function.return_(0)
    channels, _ = problem.rows_within(_PATCH_ROWS)
    groups = evenly(problem.groups, divide_up(function.constant(I64, _PATCH_ROWS), channels * problem.taps))
    wanted = divide_up(function.constant(I64, _ENOUGH_TASKS), divide_up(problem.channels, channels))
    wanted = divide_up(wanted, divide_up(problem.groups, groups))
    columns = round_up(function.maximum(divide_up(problem.columns, wanted), _LEAST_SLICE), tiling.lanes)
    ranges = [(problem.channels, channels), (problem.groups, groups), (problem.columns, columns)]
    slices = divide_up(problem.columns, columns)
    with function.when(slices == 1):
        launch(function, ranges, result)
        function.return_(0)
    partial = function.call("pliant_acquire", POINTER, slices * size * element.bytes)
    with function.when(partial == 0):
        function.return_(1)
    launch(function, ranges, partial)
    _add_slices(function, tiling, result, partial, slices, size)
    function.call("pliant_release", VOID, partial)
    function.return_(0)
    return module


def _add_slices(function: Function, tiling: Tiling, result: Value, partial: Value, slices: Value, size: Value) -> None:
    with function.loop(0, size, tiling.lanes) as position:
        mask = function.lane_mask(size - position, tiling.lanes)
        total = function.variable(function.constant(tiling.vector, 0))
        with function.loop(0, slices) as piece:
            place = function.offset(partial, piece * size + position, tiling.element)
            total.set(total.get() + function.load(tiling.vector, place, mask))
        function.store(total.get(), function.offset(result, position, tiling.element), mask)


def _write_task(module: Module, tiling: Tiling) -> None:
    function = module.function("task", VOID, [POINTER, I64, POINTER])
    shared, index, scratch = function.arguments
    words, element = Words(function, shared), tiling.element
    problem, shares = Problem(tiling, words.pointer(), _ORDER), words.integers(3)
    ranges = zip((problem.channels, problem.groups, problem.columns), shares)
    (first_channel, channel_end), groups, (begin, end) = split_index(index, *ranges)
    channels, (count, depth) = channel_end - first_channel, problem.filters.sizes
    own_result = function.offset(words.pointer(), begin // shares[2] * count * depth, element)
    problem.filters = replace(problem.filters, data=own_result, strides=[depth, function.constant(I64, 1)])

    # One vector more than a power of two, so that the rows of a tile fall into different cache sets.
    pitch = _ROW_BYTES // element.bytes + tiling.lanes
    patches = problem.patches(scratch, pitch, tiling.panel_width)
    responses = problem.responses(scratch, pitch, tiling.panel_width)
    column_block = round_up(evenly(end - begin, _ROW_BYTES // element.bytes), tiling.lanes)
    _, tap_block = problem.rows_within(_PATCH_ROWS)
    with pieces(begin, end, column_block) as (column, columns), pieces(0, problem.taps, tap_block) as (first_tap, taps):
        responses.locate(column, columns)
        patches.locate(column, columns, first_tap, taps)
        with function.loop(*groups) as group:
            patches.move("read", group * problem.channels + first_channel, channels)
            with pieces(0, problem.filter_count, _MAX_FILTERS) as (first_filter, filters):
                responses.move("read", group * problem.filter_count + first_filter, filters)
                with pieces(0, filters, tiling.dot_rows) as (row, height):
                    left = function.offset(responses.block.data, row * pitch, element)
                    reading = left, pitch, patches.block.data, pitch, round_up(columns, tiling.lanes), channels * taps
                    sums = problem.weights(group, first_filter + row, first_channel, first_tap)
                    function.call(dot_tile(function, height), VOID, *reading, sums, depth, column - begin)
