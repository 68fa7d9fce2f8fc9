"""Moving a block of the unfolded image between the image and scratch memory.

The unfolded image is a matrix that never exists as a whole. It has a row for each channel and tap, and a column for
each window, counted over the whole batch. Where a vector of its columns lies in the image is the same for all
channels, so that is worked out once, as a table of *runs*: a run is a set of lanes whose elements are evenly spaced.
Replaying the table for a channel then costs one masked access for each run, whatever the padding and the edges.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from pliant.backends.cpu.routines.arguments import Array
from pliant.backends.cpu.routines.matmul.tiles import Tiling
from pliant.backends.llvm.builder import I1, I16, I64, POINTER, VOID, Function, Module, Type, Value, Variable
from pliant.backends.llvm.builder.idioms import load_words, store_words

# The most that one table covers.
MAX_TAPS = 64
MAX_COLUMNS = 512

# A run is its place in the block, the offset of its lane 0 in the image, and a bit for each of its lanes.
_RUN_WORDS = 3
RUN_BYTES = _RUN_WORDS * I64.bytes
# Set in the bits of each run but the first for its place, and of each but the last.
_CONTINUES, _IS_CONTINUED = 1 << 16, 1 << 17
# The position of a bit that no run has.
_NEVER_SET = 31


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
        in_block = self.block.data, self._taps.get() * self.block.row_pitch
        self.replay(f"{how}_runs", first_channel, channels, self._runs.get(), *in_block)

    def replay(self, name: str, first_channel: Value, channels: Value, *arguments: Value) -> None:
        """Call a function that was started as a `Replay`."""
        image = self._image
        in_image = image.at(0, first_channel), image.strides[1], image.strides[4] * self._window.stride[2]
        self._function.call(name, VOID, self._table, channels, *in_image, *arguments)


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


def mask_of(tiling: Tiling, bits: Value, positions: Sequence[int] | None = None) -> Value:
    """Return the mask that a run's bits stand for, or that of the bits at these positions."""
    function, words = bits.function, tiling.vector.as_integer
    # Shifting each bit to a lane's sign is fast on every target. Bitcasting and shuffling truth values is not.
    shifts = [words.bits - 1 - position for position in positions or range(tiling.lanes)]
    return function.cast(bits, words) << function.constant_vector(words, shifts) < 0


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
                remaining.set(remaining.get() ^ bits)
                is_last = remaining.get() == 0
                flags = flag.get() | function.select(is_last, 0, _IS_CONTINUED)
                run = start + row * row_pitch, origin + tap_offset, bits | flags
                store_words(function.offset(table, count.get() * RUN_BYTES), run)
                count.set(count.get() + 1)
                flag.set(_CONTINUES)
                runs.break_if(is_last)
            _increment(function, tap, kernel[1:])
    function.return_(count.get())


# How to load and to store the lanes of one run, given a pointer to where its lane 0 would be.
_Access = tuple[Callable[[Value], Value], Callable[[Value, Value], None]]


def _adjacent(function: Function, tiling: Tiling, bits: Value, step: Value) -> _Access:
    mask = mask_of(tiling, bits)
    return lambda at: function.load(tiling.vector, at, mask), lambda values, at: function.store(values, at, mask)


def _alternate(function: Function, tiling: Tiling, bits: Value, step: Value) -> _Access:
    """Every other element: two vectors and a shuffle, which is much faster than a gather."""
    lanes, vector = tiling.lanes, tiling.vector
    halves = [[lane // 2 for lane in range(start, start + lanes)] for start in (0, lanes)]
    masks = [mask_of(tiling, bits, [_NEVER_SET if i % 2 else lane for i, lane in enumerate(half)]) for half in halves]

    def load(at: Value) -> Value:
        low, high = (function.load(vector, function.offset(at, i, vector), masks[i]) for i in range(2))
        return function.shuffle(low, high, range(0, 2 * lanes, 2))

    def store(values: Value, at: Value) -> None:
        for index, half in enumerate(halves):
            function.store(function.shuffle(values, None, half), function.offset(at, index, vector), masks[index])

    return load, store


def _spaced(function: Function, tiling: Tiling, bits: Value, step: Value) -> _Access:
    offsets, element = function.iota(I64.vector(tiling.lanes)) * step, tiling.element
    mask = mask_of(tiling, bits)
    return (
        lambda at: function.gather(element, function.offset(at, offsets, element), mask),
        lambda values, at: function.scatter(values, function.offset(at, offsets, element), mask),
    )


class Run(NamedTuple):
    """One entry of a table. `load` and `store` reach its lanes, given a pointer to where lane 0 would be."""

    place: Value
    origin: Value
    bits: Value
    is_first: Value
    is_last: Value
    load: Callable[[Value], Value]
    store: Callable[[Value, Value], None]


class Replay:
    """A function that walks a table for some channels. Runs come by vector of columns, and within that by tap."""

    def __init__(self, module: Module, tiling: Tiling, name: str, parameters: Sequence[Type]) -> None:
        self.function = module.function(name, VOID, [POINTER, I64, POINTER, I64, I64, *parameters])
        table, self.channels, self.image, self.channel_stride, self._step, *self.arguments = self.function.arguments
        self._tiling, self._next = tiling, self.function.variable(table)

    def versions(self) -> Iterator[Callable[[], Run]]:
        """Have the caller's body emitted once for each spacing of lanes, with the function that takes the next run."""
        for step, access in enumerate((_adjacent, _alternate), 1):
            with self.function.when(self._step == step):
                yield functools.partial(self._take, access)
                self.function.return_()
        yield functools.partial(self._take, _spaced)

    def _take(self, access: Callable[[Function, Tiling, Value, Value], _Access]) -> Run:
        function, record = self.function, self._next.get()
        self._next.set(function.offset(record, RUN_BYTES))
        place, origin, bits = load_words(record, [I64] * _RUN_WORDS)
        ends = bits & _CONTINUES == 0, bits & _IS_CONTINUED == 0
        return Run(place, origin, bits, *ends, *access(function, self._tiling, bits, self._step))


def _write_move(module: Module, tiling: Tiling, how: str) -> None:
    replay = Replay(module, tiling, f"{how}_runs", [I64, POINTER, I64])
    function, (count, block, channel_pitch) = replay.function, replay.arguments
    element, vector = tiling.element, tiling.vector

    @contextmanager
    def each_channel(run: Run) -> Iterator[tuple[Value, Value]]:
        in_image = function.variable(function.offset(replay.image, run.origin, element))
        in_block = function.variable(function.offset(block, run.place, element))
        with function.loop(replay.channels, 0, -1):
            yield in_image.get(), in_block.get()
            in_image.set(function.offset(in_image.get(), replay.channel_stride, element))
            in_block.set(function.offset(in_block.get(), channel_pitch, element))

    for take_run in replay.versions():
        with function.loop(0, count):
            run = take_run()
            if how == "read":
                with function.when(run.is_first), each_channel(run) as (at, slot):
                    function.store(run.load(at), slot)
                with function.otherwise(), each_channel(run) as (at, slot):
                    function.store(run.load(at), slot, mask_of(tiling, run.bits))
            else:
                with each_channel(run) as (at, slot):
                    values = function.load(vector, slot)
                    run.store(run.load(at) + values if how == "add" else values, at)
