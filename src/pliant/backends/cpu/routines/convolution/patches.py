"""Moving a block of the unfolded image between the image and scratch memory.

The unfolded image is a matrix that never exists as a whole. It has a row for each channel and tap, and a column for
each window, counted over the whole batch. Where a vector of its columns lies in the image is the same for all
channels, so that is worked out once, as a table of *runs*: a run is a set of lanes whose elements are evenly spaced.
Replaying the table for a channel then costs one masked access for each run, whatever the padding and the edges.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pliant.backends.cpu.builder import (
    I1,
    I16,
    I64,
    POINTER,
    VOID,
    Function,
    Module,
    Value,
    Variable,
)
from pliant.backends.cpu.builder.idioms import (
    load_words,
    store_words,
)
from pliant.backends.cpu.routines.arguments import Array
from pliant.backends.cpu.routines.matmul.tiles import (
    Tiling,
)

# The most that one table covers.
MAX_TAPS = 64
MAX_COLUMNS = 512

# A run is its place in the block, the offset of its lane 0 in the image, and a bit for each of its lanes.
_RUN_WORDS = 3
RUN_BYTES = _RUN_WORDS * I64.bytes
# Set in the bits of each run but the first for its place.
_CONTINUES = 1 << 16


@dataclass(frozen=True)
class Window:
    """How the windows lie along each of the three spatial axes. `grid` is how many there are."""

    grid: Sequence[Value | int]
    kernel: Sequence[Value | int] = (1, 1, 1)
    stride: Sequence[Value | int] = (1, 1, 1)
    padding: Sequence[Value | int] = (0, 0, 0)
    dilation: Sequence[Value | int] = (1, 1, 1)


@dataclass(frozen=True)
class Block:
    """A matrix in scratch memory, cut into panels of columns. The pitches are in elements."""

    data: Value
    row_pitch: Value | int
    panel_pitch: Value | int


class Patches:
    """The part of an unfolded image that `locate` has chosen, and the block that it moves to or from."""

    def __init__(self, image: Array, window: Window, table: Value, block: Block) -> None:
        self._function = function = table.function
        self._image, self._window, self._table, self.block = image, window, table, block
        self._runs, self._taps = function.variable(0), function.variable(0)

    def locate(self, first_column: Value, columns: Value, first_tap: Value | int = 0, taps: Value | int = 1) -> None:
        """Choose the columns, and the taps of each channel."""
        image, window, block = self._image, self._window, self.block
        chosen = first_column, columns, first_tap, taps, block.row_pitch, block.panel_pitch
        layout = image.strides[0], *image.strides[2:], *image.sizes[2:]
        geometry = *window.grid, *window.kernel, *window.stride, *window.padding, *window.dilation
        self._runs.set(self._function.call("list_runs", I64, self._table, *chosen, *layout, *geometry))
        self._taps.set(taps)

    def move(self, how: str, first_channel: Value, channels: Value) -> None:
        """`read` these channels into the block, or `write` or `add` the block to them."""
        function, image = self._function, self._image
        data = image.at(0, first_channel)
        in_image = data, image.strides[1], image.strides[4] * self._window.stride[2]
        in_block = self.block.data, self._taps.get() * self.block.row_pitch
        function.call(f"{how}_runs", VOID, self._table, self._runs.get(), channels, *in_image, *in_block)


def write_patch_functions(module: Module, tiling: Tiling, *moves: str) -> None:
    """Write what `Patches` calls, for the given kinds of move."""
    _write_list_runs(module, tiling)
    for how in moves:
        _write_move(module, tiling, how)


def _digits(number: Value, radices: Sequence[Value]) -> list[Variable]:
    """Split a number into digits, the first of which has no limit."""
    digits = []
    for radix in reversed(radices):
        number, digit = number // radix, number % radix
        digits.append(digit)
    return [number.function.variable(digit) for digit in (number, *reversed(digits))]


def _increment(function: Function, digits: Sequence[Variable], radices: Sequence[Value]) -> None:
    digits[-1].set(digits[-1].get() + 1)
    if radices:
        with function.when(digits[-1].get() == radices[-1]):
            digits[-1].set(0)
            _increment(function, digits[:-1], radices[:-1])


def _bits_of(function: Function, mask: Value) -> Value:
    lanes = mask.type.lanes
    widened = function.shuffle(mask, function.constant(mask.type, 0), [min(lane, lanes) for lane in range(I16.bits)])
    return function.cast(function.bitcast(widened, I16), I64, signed=False)


def _mask_of(function: Function, bits: Value, lanes: int) -> Value:
    return function.shuffle(function.bitcast(function.cast(bits, I16), I1.vector(I16.bits)), None, range(lanes))


def _write_list_runs(module: Module, tiling: Tiling) -> None:
    function = module.function("list_runs", I64, [POINTER, *[I64] * 28])
    table, first_column, columns, first_tap, taps, row_pitch, panel_pitch, image_stride, *rest = function.arguments
    strides, sizes, grid, kernel, stride, padding, dilation = (rest[start : start + 3] for start in range(0, 21, 3))
    lanes, wide = tiling.lanes, I64.vector(tiling.lanes)
    count, window = function.variable(0), _digits(first_column, grid)
    first_taps = [digit.get() for digit in _digits(first_tap, kernel[1:])]
    coordinates, origins = [function.stack(I64, lanes) for _ in window], function.stack(I64, lanes)

    with function.loop(0, columns, lanes) as column:
        with function.loop(0, lanes) as lane:
            for digit, array in zip(window, coordinates):
                function.store(digit.get(), function.offset(array, lane, I64))
            _increment(function, window, grid)
        images, *positions = (function.load(wide, array) for array in coordinates)
        corners = [position * step - before for position, step, before in zip(positions, stride, padding)]
        offsets = sum((corner * step for corner, step in zip(corners, strides)), images * image_stride)
        # Lanes belong to one run when they agree on where its lane 0 would be.
        lane_origins = offsets - function.iota(wide) * (stride[2] * strides[2])
        function.store(lane_origins, origins)
        present = function.lane_mask(columns - column, lanes)
        start = column // tiling.panel_width * panel_pitch + column % tiling.panel_width

        tap = [function.variable(digit) for digit in first_taps]
        with function.loop(0, taps) as row:
            shifts = [digit.get() * step for digit, step in zip(tap, dilation)]
            inside = present
            for corner, shift, size in zip(corners, shifts, sizes):
                inside = inside & function.compare("<", corner + shift, size, signed=False)
            tap_offset = sum(shift * step for shift, step in zip(shifts, strides))
            remaining, flag = function.variable(_bits_of(function, inside)), function.variable(0)
            # A place with no lane inside still gets a run, which reading fills with zeros.
            with function.forever() as runs:
                lowest = function.intrinsic("cttz", remaining.get() | 1 << (lanes - 1), function.constant(I1, 0))
                origin = function.load(I64, function.offset(origins, lowest, I64))
                bits = remaining.get() & _bits_of(function, lane_origins == origin)
                run = start + row * row_pitch, origin + tap_offset, bits | flag.get()
                store_words(function.offset(table, count.get() * RUN_BYTES), run)
                count.set(count.get() + 1)
                flag.set(_CONTINUES)
                remaining.set(remaining.get() ^ bits)
                runs.break_if(remaining.get() == 0)
            _increment(function, tap, kernel[1:])
    function.return_(count.get())


# How to load and to store the lanes of one run, given a pointer to where its lane 0 would be.
_Access = tuple[Callable[[Value], Value], Callable[[Value, Value], None]]


def _adjacent(function: Function, tiling: Tiling, mask: Value, step: Value) -> _Access:
    return lambda at: function.load(tiling.vector, at, mask), lambda values, at: function.store(values, at, mask)


def _alternate(function: Function, tiling: Tiling, mask: Value, step: Value) -> _Access:
    """Every other element: two vectors and a shuffle, which is much faster than a gather."""
    lanes, vector = tiling.lanes, tiling.vector
    halves = [[lanes if i % 2 else (start + i) // 2 for i in range(lanes)] for start in (0, lanes)]
    masks = [function.shuffle(mask, function.constant(mask.type, 0), half) for half in halves]

    def load(at: Value) -> Value:
        low, high = (function.load(vector, function.offset(at, i, vector), masks[i]) for i in range(2))
        return function.shuffle(low, high, range(0, 2 * lanes, 2))

    def store(values: Value, at: Value) -> None:
        for index, half in enumerate(halves):
            function.store(function.shuffle(values, values, half), function.offset(at, index, vector), masks[index])

    return load, store


def _spaced(function: Function, tiling: Tiling, mask: Value, step: Value) -> _Access:
    offsets, element = function.iota(I64.vector(tiling.lanes)) * step, tiling.element
    return (
        lambda at: function.gather(element, function.offset(at, offsets, element), mask),
        lambda values, at: function.scatter(values, function.offset(at, offsets, element), mask),
    )


def _write_move(module: Module, tiling: Tiling, how: str) -> None:
    function = module.function(f"{how}_runs", VOID, [POINTER, I64, I64, POINTER, I64, I64, POINTER, I64])
    table, count, channels, image, channel_stride, step, block, channel_pitch = function.arguments
    element, vector = tiling.element, tiling.vector

    def replay(access: Callable[[Function, Tiling, Value, Value], _Access]) -> None:
        with function.loop(0, count) as run:
            place, origin, bits = load_words(function.offset(table, run * RUN_BYTES), [I64] * _RUN_WORDS)
            mask = _mask_of(function, bits, tiling.lanes)
            load, store = access(function, tiling, mask, step)

            def for_each_channel(move: Callable[[Value, Value], None]) -> None:
                in_image = function.variable(function.offset(image, origin, element))
                in_block = function.variable(function.offset(block, place, element))
                with function.loop(channels, 0, -1):
                    move(in_image.get(), in_block.get())
                    in_image.set(function.offset(in_image.get(), channel_stride, element))
                    in_block.set(function.offset(in_block.get(), channel_pitch, element))

            if how == "write":
                for_each_channel(lambda at, slot: store(function.load(vector, slot), at))
            elif how == "add":
                for_each_channel(lambda at, slot: store(load(at) + function.load(vector, slot), at))
            else:
                with function.when(bits & _CONTINUES == 0):
                    for_each_channel(lambda at, slot: function.store(load(at), slot))
                with function.otherwise():
                    for_each_channel(lambda at, slot: function.store(load(at), slot, mask))
        function.return_()

    with function.when(step == 1):
        replay(_adjacent)
    with function.when(step == 2):
        replay(_alternate)
    replay(_spaced)
