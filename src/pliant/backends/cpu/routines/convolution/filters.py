"""The gradient of a convolution's filters: the response times the transpose of the unfolded image.

The sum runs over the windows, along which both matrices are contiguous once they are in scratch, so it uses matmul's
dot tiles. When the result is too small to share out, the windows are cut into slices whose results are added up.
"""

from __future__ import annotations

from dataclasses import replace

from pliant.backends.cpu.routines.convolution import depthwise
from pliant.backends.cpu.routines.convolution.patches import write_patch_functions
from pliant.backends.cpu.routines.convolution.problem import Problem
from pliant.backends.cpu.routines.matmul.tiles import Tiling, add_slices, dot_tile, write_dot_tiles
from pliant.backends.cpu.routines.tasks import DONE, begin_part, begin_routine, borrowed, run_parts
from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import I64, VOID, Module, Type
from pliant.backends.llvm.builder.idioms import blocks, divide_up, evenly, round_up

_ORDER = ("image", "response", "filters")
_ROW_BYTES = 2048
_PATCH_ROWS = 288
_MAX_FILTERS = 60
_MAX_DEPTHWISE_GROUPS = 128
_ENOUGH_TASKS = 16
_LEAST_SLICE = 1024


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module, tiling = Module(), Tiling(element, target)
    write_dot_tiles(module, tiling)
    write_patch_functions(module, tiling, "read")
    depthwise.write_weigh(module, tiling)
    _write_task(module, tiling)

    function, words = begin_routine(module)
    problem = Problem.read(words, element, _ORDER)
    result, size = problem.filters.data, problem.filters.sizes[0] * problem.filters.sizes[1]
    with function.when((size == 0) | (problem.columns == 0)):
        function.zero_bytes(result, size * element.bytes)
        function.return_(DONE)
    channels, _ = problem.rows_within(_PATCH_ROWS)
    most_groups = divide_up(_PATCH_ROWS, channels * problem.taps)
    groups = evenly(problem.groups, function.select(depthwise.applies(problem), _MAX_DEPTHWISE_GROUPS, most_groups))
    wanted = divide_up(_ENOUGH_TASKS, divide_up(problem.channels, channels))
    wanted = divide_up(wanted, divide_up(problem.groups, groups))
    columns = round_up(function.maximum(divide_up(problem.columns, wanted), _LEAST_SLICE), tiling.lanes)
    ranges = [(problem.channels, channels), (problem.groups, groups), (problem.columns, columns)]
    slices = divide_up(problem.columns, columns)
    with function.when(slices == 1):
        run_parts(ranges, words, result)
    with function.otherwise(), borrowed(slices * size * element.bytes) as partial:
        run_parts(ranges, words, partial)
        add_slices(tiling, result, partial, slices, size, (0, size))
    function.return_(DONE)
    return module


def _write_task(module: Module, tiling: Tiling) -> None:
    function, ranges, shares, (words, results), scratch = begin_part(module, 3, pointer_count=2)
    element = tiling.element
    problem = Problem.read(words, element, _ORDER)
    (first_channel, channel_end), groups, (begin, end) = ranges
    channels, (count, depth) = channel_end - first_channel, problem.filters.sizes
    own_result = function.offset(results, begin // shares[2] * count * depth, element)
    problem.filters = replace(problem.filters, data=own_result, strides=[depth, function.constant(I64, 1)])
    with function.when(depthwise.applies(problem)):
        depthwise.weigh(problem, tiling, scratch, groups, (begin, end))
        function.return_()

    # One vector more than a power of two, so that the rows of a tile fall into different cache sets.
    pitch = _ROW_BYTES // element.bytes + tiling.lanes
    patches = problem.patches(scratch, pitch, tiling.panel_width)
    responses = problem.responses(scratch, pitch, tiling.panel_width)
    column_block = round_up(evenly(end - begin, _ROW_BYTES // element.bytes), tiling.lanes)
    _, tap_block = problem.rows_within(_PATCH_ROWS)
    with blocks(begin, end, column_block) as (column, columns), blocks(0, problem.taps, tap_block) as (first_tap, taps):
        responses.locate(column, columns)
        patches.locate(column, columns, first_tap, taps)
        with function.loop(*groups) as group:
            patches.move("read", group * problem.channels + first_channel, channels)
            with blocks(0, problem.filter_count, _MAX_FILTERS) as (first_filter, filters):
                responses.move("read", group * problem.filter_count + first_filter, filters)
                with blocks(0, filters, tiling.dot_rows) as (row, height):
                    left = function.offset(responses.block.data, row * pitch, element)
                    reading = left, pitch, patches.block.data, pitch, round_up(columns, tiling.lanes), channels * taps
                    sums = problem.weights(group, first_filter + row, first_channel, first_tap)
                    function.call(dot_tile(function, height), VOID, *reading, sums, depth, column - begin)
