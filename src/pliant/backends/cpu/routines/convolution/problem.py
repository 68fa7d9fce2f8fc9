"""What the three convolution routines share: their arguments, their scratch memory, and a product on matmul's tiles.

`primitives/convolution.py` defines what they compute.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from pliant.backends.cpu.routines.arguments import Arguments, Array
from pliant.backends.cpu.routines.convolution.patches import MAX_COLUMNS, MAX_TAPS, RUN_BYTES, Block, Patches, Window
from pliant.backends.cpu.routines.matmul.tiles import TILE_ROWS, Tiling, outer_tile, write_outer_tiles
from pliant.backends.cpu.routines.tasks import useful_threads
from pliant.backends.cpu.threads import SCRATCH_BYTES
from pliant.backends.llvm.builder import I64, POINTER, VOID, Module, Type, Value
from pliant.backends.llvm.builder.idioms import blocks, divide_up, evenly, round_up

# Scratch holds two tables of runs, and then a block of patches and a block of responses.
_PATCH_TABLE_BYTES = MAX_TAPS * MAX_COLUMNS * RUN_BYTES
_TABLE_BYTES = _PATCH_TABLE_BYTES + MAX_COLUMNS * RUN_BYTES
_BLOCK_BYTES = (SCRATCH_BYTES - _TABLE_BYTES) // 2
# Work worth handing to another thread, in multiply-adds.
_GRAIN = 1 << 18


class Problem:
    """One call. `channels` and `filter_count` are those of one group, and `columns` counts the windows of the batch."""

    def __init__(self, image: Array, filters: Array, response: Array, window: Window, groups: Value) -> None:
        self.function = groups.function
        self.image, self.filters, self.response, self.window, self.groups = image, filters, response, window, groups
        self.batch, self.taps, self.positions = response.sizes[0], _volume(window.kernel), _volume(window.grid)
        self.columns = self.batch * self.positions
        self.channels, self.filter_count = image.sizes[1] // groups, response.sizes[1] // groups

    @classmethod
    def read(cls, words: Value, element: Type, order: Sequence[str]) -> Problem:
        """Read a routine's arguments. `order` names its two operands and its result."""
        arguments = Arguments(words)
        arrays = {name: arguments.array(element, 2 if name == "filters" else 5) for name in order}
        window = Window(arrays["response"].sizes[2:], *(arguments.integers(3) for _ in range(4)))
        return cls(**arrays, window=window, groups=arguments.word())

    def patches(self, scratch: Value, row_pitch: Value | int, panel_pitch: Value | int) -> Patches:
        """Return the unfolded image."""
        block = Block(self.function.offset(scratch, _TABLE_BYTES), row_pitch, panel_pitch)
        return Patches(self.image, self.window, scratch, block)

    def responses(self, scratch: Value, row_pitch: Value | int, panel_pitch: Value | int) -> Patches:
        """Return the response as a matrix with the same columns, and a row for each filter."""
        block = Block(self.function.offset(scratch, _TABLE_BYTES + _BLOCK_BYTES), row_pitch, panel_pitch)
        table = self.function.offset(scratch, _PATCH_TABLE_BYTES)
        return Patches(self.response, Window(self.window.grid), table, block)

    def weights(self, group: Value, first_filter: Value, first_channel: Value, first_tap: Value) -> Value:
        """Return a pointer into the filters."""
        return self.filters.at(group * self.filter_count + first_filter, first_channel * self.taps + first_tap)

    def rows_within(self, rows: Value | int) -> tuple[Value, Value]:
        """Return how many channels, and how many taps of each, make a block of about `rows` rows of patches.

        A block that lacks some taps has one channel, so that its weights are always adjacent in a filter.
        """
        function = self.function
        channels = function.select(self.taps > MAX_TAPS, 1, function.maximum(rows // self.taps, 1))
        return evenly(self.channels, channels), evenly(self.taps, MAX_TAPS)

    def share(self, tasks: Value, rows: Value, unit: int) -> tuple[Value, Value]:
        """Return how many groups, and how many of each one's `rows`, to give a task when there are `tasks` already."""
        work = self.columns * self.filters.sizes[1] * (self.filters.sizes[0] + 8 * self.groups)
        function, threads = self.function, useful_threads(work // _GRAIN)
        is_even = (tasks % threads == 0) | (tasks >= 4 * threads)
        parts = function.select(is_even, 1, threads // function.select(threads % tasks == 0, tasks, 1))
        return divide_up(self.groups, parts), round_up(divide_up(rows, divide_up(parts, self.groups)), unit)


def _volume(sizes: Sequence[Value | int]) -> Value:
    return cast(Value, math.prod(sizes))


def multiply(
    weights: Value, strides: Sequence[Value], sizes: Sequence[Value], right: Block, result: Block, accumulate: Value
) -> None:
    """Set `result` to a strided matrix of weights times `right`, or add that. `sizes` are rows, depth and columns."""
    pitched = right.data, right.panel_pitch, result.data, result.panel_pitch
    weights.function.call("multiply", VOID, weights, *strides, *sizes, *pitched, accumulate)


def write_multiply(module: Module, tiling: Tiling) -> None:
    """Write what `multiply` calls. The rows of both blocks are one panel wide."""
    write_outer_tiles(module, tiling)
    function = module.function("multiply", VOID, [POINTER, *[I64] * 5, POINTER, I64, POINTER, I64, I64])
    weights, row_stride, step, rows, depth, columns, right, right_pitch, result, result_pitch, accumulate = (
        function.arguments
    )
    element, width = tiling.element, tiling.panel_width
    with blocks(0, rows, TILE_ROWS) as (row, height), blocks(0, columns, width) as (column, length):
        panel, left = column // width, function.offset(weights, row * row_stride, element)
        reading = left, row_stride, step, function.offset(right, panel * right_pitch, element), width, depth
        # Each panel's tile fetches one of the next rows of weights.
        ahead = function.offset(left, (TILE_ROWS + panel) * row_stride, element), step
        writing = function.offset(result, panel * result_pitch + row * width, element), width, tiling.lanes, accumulate
        tile = outer_tile(function, tiling, height, divide_up(length, tiling.lanes))
        function.call(tile, VOID, *reading, *ahead, *writing)
