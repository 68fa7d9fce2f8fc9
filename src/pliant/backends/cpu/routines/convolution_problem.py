"""What the three convolution routines share: their arguments, their scratch memory, and a product on matmul's tiles.

Each is a matrix product in which one matrix is the unfolded image. `primitives/convolution.py` defines them. The order
in which an element is summed depends on sizes alone; the thread count only decides who computes which elements.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pliant.backends.cpu.builder import I64, POINTER, VOID, Function, Module, Value
from pliant.backends.cpu.routines.convolution_patches import MAX_COLUMNS, MAX_TAPS, RUN_BYTES, Block, Patches, Window
from pliant.backends.cpu.routines.matmul_plan import divide_up, round_up
from pliant.backends.cpu.routines.matmul_tiles import TILE_ROWS, Tiling, outer_tile, write_outer_tiles
from pliant.backends.cpu.routines.operands import Words
from pliant.backends.cpu.threads import SCRATCH_BYTES

# Scratch holds two tables of runs, and then a block of patches and a block of responses.
_PATCH_TABLE_BYTES = MAX_TAPS * MAX_COLUMNS * RUN_BYTES
_TABLE_BYTES = _PATCH_TABLE_BYTES + MAX_COLUMNS * RUN_BYTES
_BLOCK_BYTES = (SCRATCH_BYTES - _TABLE_BYTES) // 2
# Work worth handing to another thread, in multiply-adds.
_GRAIN = 1 << 18


class Problem:
    """One call. `channels` and `filter_count` are those of one group, and `columns` counts the windows of the batch."""

    def __init__(self, tiling: Tiling, arguments: Value, order: Sequence[str]) -> None:
        self.tiling, self.function = tiling, arguments.function
        words = Words(self.function, arguments)
        tensors = {name: words.tensor(2 if name == "filters" else 5) for name in order}
        self.image, self.filters, self.response = tensors["image"], tensors["filters"], tensors["response"]
        kernel, stride, padding, dilation = (words.integers(3) for _ in range(4))
        (self.groups,) = words.integers(1)
        self.batch, _, *grid = self.response.sizes
        self.window = Window(grid, kernel, stride, padding, dilation)
        self.taps, self.positions = (sizes[0] * sizes[1] * sizes[2] for sizes in (kernel, grid))
        self.columns = self.batch * self.positions
        self.channels, self.filter_count = self.image.sizes[1] // self.groups, self.response.sizes[1] // self.groups

    def patches(self, scratch: Value, row_pitch: Value | int, panel_pitch: Value | int) -> Patches:
        """Return the unfolded image."""
        block = Block(self.function.offset(scratch, _TABLE_BYTES), row_pitch, panel_pitch)
        return Patches(self.tiling, self.image, self.window, scratch, block)

    def responses(self, scratch: Value, row_pitch: Value | int, panel_pitch: Value | int) -> Patches:
        """Return the response as a matrix with the same columns, and a row for each filter."""
        block = Block(self.function.offset(scratch, _TABLE_BYTES + _BLOCK_BYTES), row_pitch, panel_pitch)
        table = self.function.offset(scratch, _PATCH_TABLE_BYTES)
        return Patches(self.tiling, self.response, Window(self.window.grid), table, block)

    def weights(self, group: Value, first_filter: Value, first_channel: Value, first_tap: Value) -> Value:
        """Return a pointer into the filters."""
        row, column = group * self.filter_count + first_filter, first_channel * self.taps + first_tap
        offset = row * self.filters.strides[0] + column * self.filters.strides[1]
        return self.function.offset(self.filters.data, offset, self.tiling.element)

    def rows_within(self, rows: Value | int) -> tuple[Value, Value]:
        """Return how many channels, and how many taps of each, make a block of about `rows` rows of patches.

        A block that lacks some taps has one channel, so that its weights are always adjacent in a filter.
        """
        function = self.function
        channels = function.select(self.taps > MAX_TAPS, 1, function.maximum(rows // self.taps, 1))
        return evenly(self.channels, channels), evenly(self.taps, MAX_TAPS)

    def threads(self) -> Value:
        """Return how many threads the work can keep busy."""
        function = self.function
        available = function.atomic_load(I64, function.symbol("pliant_thread_count"))
        work = self.columns * self.filters.sizes[1] * (self.filters.sizes[0] + 8 * self.groups)
        return function.maximum(function.minimum(available, work // _GRAIN), 1)

    def share(self, tasks: Value, rows: Value, unit: int) -> tuple[Value, Value]:
        """Return how many groups, and how many of each one's `rows`, to give a task when there are `tasks` already."""
        function, threads = self.function, self.threads()
        is_even = (tasks % threads == 0) | (tasks >= 4 * threads)
        parts = function.select(is_even, 1, threads // function.select(threads % tasks == 0, tasks, 1))
        return divide_up(self.groups, parts), round_up(divide_up(rows, divide_up(parts, self.groups)), unit)


def evenly(count: Value, most: Value | int) -> Value:
    """Return the size of the fewest nearly equal parts, none larger than `most`, that cover a positive `count`."""
    return divide_up(count, divide_up(count, most))


@contextmanager
def pieces(begin: Value | int, end: Value, size: Value | int) -> Iterator[tuple[Value, Value]]:
    """Loop over a range in pieces of `size`, and yield the start and the length of each."""
    with end.function.loop(begin, end, size) as start:
        yield start, end.function.minimum(size, end - start)


def split_index(index: Value, *ranges: tuple[Value, Value]) -> list[tuple[Value, Value]]:
    """Return the begin and end in each range that a task's index stands for. A range is a length and a task's share."""
    parts = []
    for length, share in ranges:
        count = divide_up(length, share)
        index, begin = index // count, index % count * share
        parts.append((begin, index.function.minimum(begin + share, length)))
    return parts


def launch(function: Function, ranges: Sequence[tuple[Value, Value]], *words: Value) -> None:
    """Run `task` on each part of the ranges. It is given the routine's arguments, the shares, and then `words`."""
    words = (function.arguments[0], *(share for _, share in ranges), *words)
    shared, tasks = function.stack(I64, len(words)), function.constant(I64, 1)
    for index, word in enumerate(words):
        function.store(word, function.offset(shared, index, I64))
    for length, share in ranges:
        tasks = tasks * divide_up(length, share)
    function.call("pliant_parallel", VOID, function.symbol("task"), shared, tasks)


def multiply(
    weights: Value, strides: Sequence[Value], sizes: Sequence[Value], right: Block, result: Block, accumulate: Value
) -> None:
    """Set `result` to a strided matrix of weights times `right`, or add that. `sizes` are rows, depth and columns."""
    blocks = right.data, right.panel_pitch, result.data, result.panel_pitch
    weights.function.call("multiply", VOID, weights, *strides, *sizes, *blocks, accumulate)


def write_multiply(module: Module, tiling: Tiling) -> None:
    """Write what `multiply` calls. The rows of both blocks are one panel wide."""
    write_outer_tiles(module, tiling)
    function = module.function("multiply", VOID, [POINTER, *[I64] * 5, POINTER, I64, POINTER, I64, I64])
    weights, row_stride, step, rows, depth, columns, right, right_pitch, result, result_pitch, accumulate = (
        function.arguments
    )
    element, width = tiling.element, tiling.panel_width
    with pieces(0, rows, TILE_ROWS) as (row, height), pieces(0, columns, width) as (column, length):
        panel, left = column // width, function.offset(weights, row * row_stride, element)
        reading = left, row_stride, step, function.offset(right, panel * right_pitch, element), width, depth
        # Each panel's tile fetches one of the next rows of weights.
        ahead = function.offset(left, (TILE_ROWS + panel) * row_stride, element), step
        writing = function.offset(result, panel * result_pitch + row * width, element), width, tiling.lanes, accumulate
        tile = outer_tile(function, tiling, height, divide_up(length, tiling.lanes))
        function.call(tile, VOID, *reading, *ahead, *writing)
