"""Convolution: the filters times the unfolded image.

A task takes a block of windows. It unfolds a few channels of them at a time into panels that fit the second-level
cache, sweeps those with matmul's outer tiles, which read the filters in place, and finally copies the sums out.
"""

from __future__ import annotations

from pliant.backends.cpu.routines.convolution import depthwise
from pliant.backends.cpu.routines.convolution.patches import write_patch_functions
from pliant.backends.cpu.routines.convolution.problem import Problem, multiply, write_multiply
from pliant.backends.cpu.routines.matmul.tiles import TILE_ROWS, Tiling
from pliant.backends.cpu.routines.tasks import DONE, begin_part, begin_routine, run_parts
from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import Module, Type
from pliant.backends.llvm.builder.idioms import blocks, divide_up, evenly, round_up

_ORDER = ("image", "filters", "response")
_ROW_BYTES = 1024
_MAX_FILTERS = 516
_PATCH_BYTES = 400 << 10


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module, tiling = Module(), Tiling(element, target)
    write_multiply(module, tiling)
    write_patch_functions(module, tiling, "read", "write")
    _write_task(module, tiling)
    depthwise.write_forward(module, tiling, lambda words: Problem.read(words, element, _ORDER), skips_padding=False)

    function, words = begin_routine(module)
    problem = Problem.read(words, element, _ORDER)
    size = problem.columns * problem.response.sizes[1]
    with function.when((size == 0) | (problem.channels == 0)):
        function.zero_bytes(problem.response.data, size * element.bytes)
        function.return_(DONE)
    with function.when(depthwise.applies(problem)):
        depthwise.run_forward(problem, words, tiling)
        function.return_(DONE)
    columns = round_up(evenly(problem.columns, _ROW_BYTES // element.bytes), tiling.panel_width)
    groups, filters = problem.share(divide_up(problem.columns, columns), problem.filter_count, TILE_ROWS)
    filters = round_up(evenly(filters, _MAX_FILTERS), TILE_ROWS)
    run_parts([(problem.filter_count, filters), (problem.groups, groups), (problem.columns, columns)], words)
    function.return_(DONE)
    return module


def _write_task(module: Module, tiling: Tiling) -> None:
    function, ranges, shares, (words,), scratch = begin_part(module, 3)
    problem, width = Problem.read(words, tiling.element, _ORDER), tiling.panel_width
    (first_filter, filter_end), groups, (first_column, column_end) = ranges
    filters, columns = filter_end - first_filter, column_end - first_column
    channel_block, tap_block = problem.rows_within(_PATCH_BYTES // tiling.element.bytes // shares[2])
    patches = problem.patches(scratch, width, channel_block * tap_block * width)
    responses = problem.responses(scratch, width, filters * width)
    responses.locate(first_column, columns)
    with function.loop(*groups) as group:
        with blocks(0, problem.taps, tap_block) as (first_tap, taps):
            with function.when((group == groups[0]) | (taps < problem.taps)):
                patches.locate(first_column, columns, first_tap, taps)
            with blocks(0, problem.channels, channel_block) as (first_channel, channels):
                patches.move("read", group * problem.channels + first_channel, channels)
                weights = problem.weights(group, first_filter, first_channel, first_tap)
                sizes, accumulate = (filters, channels * taps, columns), first_tap + first_channel
                multiply(weights, problem.filters.strides, sizes, patches.block, responses.block, accumulate)
        responses.move("write", group * problem.filter_count + first_filter, filters)
