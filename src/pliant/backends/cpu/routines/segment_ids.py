"""For each position, the segment that holds it.

A task bisects the offsets for the segment of its first position, and fills runs from there. Nothing is written outside
the result, whatever the offsets hold.
"""

from __future__ import annotations

from pliant.backends.cpu.routines.arguments import Arguments, Array
from pliant.backends.cpu.routines.tasks import DONE, begin_part, begin_routine, run_parts
from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import I64, Module, Type, Value
from pliant.backends.llvm.builder.idioms import bisect

_POSITIONS_PER_TASK = 1 << 16


def build(element: Type, target: Target) -> Module:
    """Write the routine. `element` is int64."""
    module = Module()
    _write_task(module, target.lanes(I64))
    function, words = begin_routine(module)
    _, result = _read(words)
    run_parts([(result.sizes[0], _POSITIONS_PER_TASK)], words)
    function.return_(DONE)
    return module


def _read(words: Value) -> tuple[Array, Array]:
    """Return the offsets and the result."""
    arguments = Arguments(words)
    return arguments.array(I64, 1), arguments.array(I64, 1)


def _write_task(module: Module, lanes: int) -> None:
    part = begin_part(module, 1)
    function, (begin, end), (offsets, result) = part.function, part.ranges[0], _read(*part.pointers)
    position, count = function.variable(begin), offsets.sizes[0] - 1
    first_segment = bisect(0, count, lambda segment: offsets.load(segment + 1) > begin)
    with function.loop(first_segment, count) as segment:
        stop = function.maximum(function.minimum(offsets.load(segment + 1), end), position.get())
        with function.loop(position.get(), stop, lanes) as first:
            place = function.offset(result.data, first, I64)
            function.store(function.splat(segment, lanes), place, function.lane_mask(stop - first, lanes))
        position.set(stop)
        with function.when(stop == end):
            function.return_()
