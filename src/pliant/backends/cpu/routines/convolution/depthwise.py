"""The three routines where each group has one channel and one filter.

An element of the unfolded image is then used once, so copying it into a block for matmul's tiles would cost more than
the arithmetic. These loops work straight from the table of runs instead, on a *bundle* of channels at a time, which
share the cost of reading each run and keep independent sums in flight.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from pliant.backends.cpu.routines.convolution.patches import MAX_COLUMNS, MAX_TAPS, Patches, Replay, Run, mask_of
from pliant.backends.cpu.routines.convolution.problem import Problem
from pliant.backends.cpu.routines.matmul.tiles import Tiling
from pliant.backends.cpu.routines.tasks import begin_part, run_parts
from pliant.backends.llvm.builder import I1, I64, POINTER, Module, Type, Value
from pliant.backends.llvm.builder.idioms import blocks, divide_up, evenly, fold_lanes, round_up

_BUNDLE = 4
# The rows of a bundle's responses in scratch are a little over a power of two apart, to fall in different cache sets.
_PITCH = MAX_COLUMNS + 16


def applies(problem: Problem) -> Value:
    """Return whether a call is for these loops."""
    return (problem.channels == 1) & (problem.filter_count == 1)


class _Step(NamedTuple):
    """A block of columns and of taps, for a bundle of channels."""

    patches: Patches
    responses: Patches
    first_channel: Value
    channels: Value
    column: Value
    columns: Value
    first_tap: Value
    taps: Value

    def replay(self, name: str, by_tap: Value, *more: Value) -> None:
        """Call a `_Sweep`. `by_tap` points to a weight, or a vector of sums, for each tap and channel."""
        arguments = self.columns, self.taps, self.responses.block.data, by_tap, *more
        self.patches.replay(name, self.first_channel, self.channels, *arguments)

    def move_responses(self, how: str) -> None:
        """`read` the responses into their block, or `write` them from it."""
        self.responses.move(how, self.first_channel, self.channels)

    def pack_weights(self, problem: Problem) -> Value:
        """Return the weights, those of one tap side by side."""
        function, element = problem.function, problem.filters.element
        packed = function.stack(element, MAX_TAPS * _BUNDLE)
        rows = [self.first_channel + function.minimum(member, self.channels - 1) for member in range(_BUNDLE)]
        with function.loop(0, self.taps) as tap:
            for member, row in enumerate(rows):
                weight = problem.filters.load(row, self.first_tap + tap)
                function.store(weight, function.offset(packed, tap * _BUNDLE + member, element))
        return packed


@contextmanager
def _steps(
    problem: Problem, tiling: Tiling, scratch: Value, channels: tuple[Value, Value], columns: tuple[Value, Value]
) -> Iterator[_Step]:
    """Loop over ranges of the channels and of the columns, and over all taps."""
    patches = problem.patches(scratch, _PITCH, tiling.panel_width)
    responses = problem.responses(scratch, _PITCH, tiling.panel_width)
    with blocks(*columns, MAX_COLUMNS) as column_block:
        responses.locate(*column_block)
        with blocks(0, problem.taps, evenly(problem.taps, MAX_TAPS)) as tap_block:
            patches.locate(*column_block, *tap_block)
            with blocks(*channels, _BUNDLE) as bundle:
                yield _Step(patches, responses, *bundle, *column_block, *tap_block)


class _Sweep(Replay):
    """A function for `_Step.replay`. In a bundle that is not full, the last channel stands in for the missing ones."""

    def __init__(self, module: Module, tiling: Tiling, name: str, *more: Type) -> None:
        super().__init__(module, tiling, name, [I64, I64, POINTER, POINTER, *more])
        self.columns, self.taps, self._responses, self._by_tap, *self.more = self.arguments
        self.tiling = tiling
        self._members = [self.function.minimum(member, self.channels - 1) for member in range(_BUNDLE)]
        self._planes = [
            self.function.offset(self.image, m * self.channel_stride, tiling.element) for m in self._members
        ]

    def in_image(self, run: Run) -> list[Value]:
        """Return where a run lies in each channel."""
        return [self.function.offset(plane, run.origin, self.tiling.element) for plane in self._planes]

    def in_responses(self, column: Value) -> list[Value]:
        """Return where a vector of columns lies in each channel's row of responses."""
        return [self.function.offset(self._responses, m * _PITCH + column, self.tiling.element) for m in self._members]

    def of_tap(self, tap: Value, type: Type) -> list[Value]:
        """Return where each channel has its weight for a tap, or its vector of sums."""
        first = self.function.offset(self._by_tap, tap * _BUNDLE, type)
        return [self.function.offset(first, member, type) for member in range(_BUNDLE)]

    def load_all(self, type: Type, places: list[Value]) -> list[Value]:
        """Load a value for each channel."""
        return [self.function.load(type, place) for place in places]

    def patch(self, take_run: Callable[[], Run]) -> tuple[list[Value], Value]:
        """Return each channel's vector for the next tap, and the mask of the lanes that lie inside the image."""
        function, run = self.function, take_run()
        vectors, bits = [function.variable(run.load(at)) for at in self.in_image(run)], function.variable(run.bits)
        with function.when(~run.is_last), function.forever() as runs:
            run = take_run()
            for vector, at in zip(vectors, self.in_image(run)):
                vector.set(function.select(mask_of(self.tiling, run.bits), run.load(at), vector.get()))
            bits.set(bits.get() | run.bits)
            runs.break_if(run.is_last)
        return [vector.get() for vector in vectors], mask_of(self.tiling, bits.get())


# Convolution


def write_forward(module: Module, tiling: Tiling, read: Callable[[Value], Problem], *, skips_padding: bool) -> None:
    """Write the task of `run_forward`, which gets its problem from `read`.

    A convolution multiplies padding by its weights, so one that is not finite gives NaN there. A `mirrored` one has
    no such terms, and so `skips_padding`.
    """
    sweep = _Sweep(module, tiling, "correlate", I1)
    function, (accumulate,) = sweep.function, sweep.more
    for take_run in sweep.versions():
        with function.loop(0, sweep.columns, tiling.lanes) as column:
            places = sweep.in_responses(column)
            sums = [function.variable(function.select(accumulate, x, 0)) for x in sweep.load_all(tiling.vector, places)]
            with function.loop(0, sweep.taps) as tap:
                vectors, inside = sweep.patch(take_run)
                weights = sweep.load_all(tiling.element, sweep.of_tap(tap, tiling.element))
                for total, vector, weight in zip(sums, vectors, weights):
                    factor = function.select(inside, weight, 0) if skips_padding else weight
                    total.set(function.fused_multiply_add(vector, factor, total.get()))
            for total, place in zip(sums, places):
                function.store(total.get(), place)

    function, (channels, columns), _, (words,), scratch = begin_part(module, 2, name="depthwise")
    problem = read(words)
    with _steps(problem, tiling, scratch, channels, columns) as step:
        with function.when(step.first_tap > 0):
            step.move_responses("read")
        step.replay("correlate", step.pack_weights(problem), step.first_tap > 0)
        step.move_responses("write")


def run_forward(problem: Problem, words: Value, tiling: Tiling) -> None:
    """Compute the response."""
    columns = round_up(evenly(problem.columns, MAX_COLUMNS), tiling.lanes)
    channels, _ = problem.share(divide_up(problem.columns, columns), problem.filter_count, 1)
    run_parts([(problem.groups, round_up(channels, _BUNDLE)), (problem.columns, columns)], words, name="depthwise")


# Transposed convolution


def can_mirror(problem: Problem) -> Value:
    """Return whether every stride is 1. Gathering is then possible, and is faster than spreading."""
    depth, height, width = problem.function.unify(*problem.window.stride)
    return (depth == 1) & (height == 1) & (width == 1)


def mirrored(problem: Problem) -> Problem:
    """Return the convolution that equals a transposed one of stride 1: its taps step backwards over the response."""
    padding, dilation = ([-size for size in sizes] for sizes in (problem.window.padding, problem.window.dilation))
    window = replace(problem.window, grid=problem.image.sizes[2:], padding=padding, dilation=dilation)
    return Problem(problem.response, problem.filters, problem.image, window, problem.groups)


def write_spread(module: Module, tiling: Tiling) -> None:
    """Write what `spread` calls."""
    sweep = _Sweep(module, tiling, "spread")
    function = sweep.function
    for take_run in sweep.versions():
        with function.loop(0, sweep.columns, tiling.lanes) as column:
            responses = sweep.load_all(tiling.vector, sweep.in_responses(column))
            with function.loop(0, sweep.taps) as tap, function.forever() as runs:
                run = take_run()
                places, weights = sweep.in_image(run), sweep.load_all(tiling.element, sweep.of_tap(tap, tiling.element))
                # All loads come first, so that a channel which stands in for another is added to only once.
                sums = list(map(function.fused_multiply_add, responses, weights, map(run.load, places)))
                for total, at in zip(sums, places):
                    run.store(total, at)
                runs.break_if(run.is_last)


def spread(
    problem: Problem, tiling: Tiling, scratch: Value, channels: tuple[Value, Value], columns: tuple[Value, Value]
) -> None:
    """Add to the image what a part of the response spreads over it."""
    with _steps(problem, tiling, scratch, channels, columns) as step:
        step.move_responses("read")
        step.replay("spread", step.pack_weights(problem))


# The gradient of the filters


def write_weigh(module: Module, tiling: Tiling) -> None:
    """Write what `weigh` calls."""
    sweep = _Sweep(module, tiling, "weigh")
    function = sweep.function
    for take_run in sweep.versions():
        with function.loop(0, sweep.columns, tiling.lanes) as column:
            responses = sweep.load_all(tiling.vector, sweep.in_responses(column))
            with function.loop(0, sweep.taps) as tap:
                vectors, _ = sweep.patch(take_run)
                for vector, response, place in zip(vectors, responses, sweep.of_tap(tap, tiling.vector)):
                    total = function.load(tiling.vector, place)
                    function.store(function.fused_multiply_add(vector, response, total), place)


def weigh(
    problem: Problem, tiling: Tiling, scratch: Value, channels: tuple[Value, Value], columns: tuple[Value, Value]
) -> None:
    """Set some filters to the sums, over a range of columns, of the patches weighted by the response."""
    function, vector = problem.function, tiling.vector
    with _steps(problem, tiling, scratch, channels, columns) as step:
        sums = step.patches.block.data
        function.zero_bytes(sums, step.taps * (_BUNDLE * tiling.target.vector_bytes))
        step.move_responses("read")
        step.replay("weigh", sums)
        with function.loop(0, step.channels) as member, function.loop(0, step.taps) as tap:
            total = fold_lanes(
                function.load(vector, function.offset(sums, tap * _BUNDLE + member, vector)), operator.add
            )
            place = problem.filters.at(step.first_channel + member, step.first_tap + tap)
            earlier = function.load(tiling.element, place, step.column > columns[0])
            function.store(earlier + total, place)
