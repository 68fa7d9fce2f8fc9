"""Transposed convolution: the transposed filters times the response, folded back into an image.

Windows overlap, so a task owns whole channels of whole images. It computes a block of their unfolded form at a time
with matmul's outer tiles, and adds that in while it is still in cache.
"""

from __future__ import annotations

from pliant.backends.cpu.routines.convolution import depthwise
from pliant.backends.cpu.routines.convolution.patches import write_patch_functions
from pliant.backends.cpu.routines.convolution.problem import Problem, multiply, write_multiply
from pliant.backends.cpu.routines.matmul.tiles import Tiling
from pliant.backends.cpu.routines.tasks import DONE, begin_part, begin_routine, run_parts
from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import I64, Module, Type, Value
from pliant.backends.llvm.builder.idioms import blocks, divide_up, evenly, round_up

_ORDER = ("response", "filters", "image")
_ROW_BYTES = 1024
_MAX_FILTERS = 256
_PATCH_ROWS = 216
# Small images are taken several at a time, to fill the tiles.
_TASK_COLUMNS = 1024


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module, tiling = Module(), Tiling(element, target)
    write_multiply(module, tiling)
    write_patch_functions(module, tiling, "read", "write", "add")
    depthwise.write_spread(module, tiling)
    _write_task(module, tiling)

    def read_mirrored(words: Value) -> Problem:
        return depthwise.mirrored(Problem.read(words, element, _ORDER))

    depthwise.write_forward(module, tiling, read_mirrored, skips_padding=True)

    function, words = begin_routine(module)
    problem = Problem.read(words, element, _ORDER)
    size = problem.batch * problem.image.sizes[1] * _plane(problem)
    with function.when((size == 0) | (problem.positions == 0) | (problem.filter_count == 0)):
        function.zero_bytes(problem.image.data, size * element.bytes)
        function.return_(DONE)
    with function.when(depthwise.applies(problem) & depthwise.can_mirror(problem)):
        depthwise.run_forward(depthwise.mirrored(problem), words, tiling)
        function.return_(DONE)
    images = evenly(problem.batch, function.maximum(_TASK_COLUMNS // problem.positions, 1))
    groups, channels = problem.share(divide_up(problem.batch, images), problem.channels, 1)
    run_parts([(problem.channels, channels), (problem.groups, groups), (problem.batch, images)], words)
    function.return_(DONE)
    return module


def _plane(problem: Problem) -> Value:
    depth, height, width = problem.image.sizes[2:]
    return depth * height * width


def _write_task(module: Module, tiling: Tiling) -> None:
    function, (owned, groups, images), _, (words,), scratch = begin_part(module, 3)
    element, width = tiling.element, tiling.panel_width
    problem = Problem.read(words, element, _ORDER)
    with function.loop(*images) as image, function.loop(*groups) as group:
        first = ((image * problem.groups + group) * problem.channels + owned[0]) * _plane(problem)
        size = (owned[1] - owned[0]) * _plane(problem)
        function.zero_bytes(function.offset(problem.image.data, first, element), size * element.bytes)

    begin, end = (image * problem.positions for image in images)
    with function.when(depthwise.applies(problem)):
        depthwise.spread(problem, tiling, scratch, groups, (begin, end))
        function.return_()
    column_block = round_up(evenly(end - begin, _ROW_BYTES // element.bytes), width)
    filter_block = evenly(problem.filter_count, _MAX_FILTERS)
    channel_block, tap_block = problem.rows_within(_PATCH_ROWS)
    patches = problem.patches(scratch, width, channel_block * tap_block * width)
    responses = problem.responses(scratch, width, filter_block * width)
    overwrite = function.constant(I64, 0)
    with blocks(begin, end, column_block) as columns, blocks(0, problem.taps, tap_block) as (first_tap, taps):
        responses.locate(*columns)
        patches.locate(*columns, first_tap, taps)
        with function.loop(*groups) as group, blocks(0, problem.filter_count, filter_block) as (first_filter, filters):
            responses.move("read", group * problem.filter_count + first_filter, filters)
            with blocks(*owned, channel_block) as (first_channel, channels):
                weights = problem.weights(group, first_filter, first_channel, first_tap)
                sizes = channels * taps, filters, columns[1]
                multiply(weights, problem.filters.strides[::-1], sizes, responses.block, patches.block, overwrite)
                patches.move("add", group * problem.channels + first_channel, channels)
