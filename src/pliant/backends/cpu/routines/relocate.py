"""Copy the rows of a matrix to new places, and fill the places between.

Rows that are neighbours on both sides are copied as one run, as are places to fill, so that narrow rows move at the
speed of memory too.
"""

from __future__ import annotations

from pliant.backends.cpu.routines.arguments import Arguments, Array
from pliant.backends.cpu.routines.tasks import DONE, begin_part, begin_routine, run_parts
from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import I64, Module, Type, Value

_ELEMENTS_PER_TASK = 1 << 16


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module = Module()
    _write_task(module, element, target.lanes(element))
    function, words = begin_routine(module)
    rows, width = _read(words, element)[-1].sizes
    with function.when(width != 0):
        run_parts([(rows, function.maximum(_ELEMENTS_PER_TASK // width, 1))], words)
    function.return_(DONE)
    return module


def _read(words: Value, element: Type) -> list[Array]:
    """Return the matrix, the filler, the sources, the targets and the result."""
    arguments = Arguments(words)
    return [arguments.array(*form) for form in ((element, 2), (element, 0), (I64, 1), (I64, 1), (element, 2))]


def _write_task(module: Module, element: Type, lanes: int) -> None:
    part = begin_part(module, 1)
    function, (begin, end) = part.function, part.ranges[0]
    x, filler, sources, _, result = _read(part.pointers[0], element)
    start, width, value = function.variable(begin), result.sizes[1], filler.load()
    is_contiguous = (x.strides[0] == width) & ((x.strides[1] == 1) | (width == 1))
    with function.forever() as runs:
        first = start.get()
        runs.break_if(first >= end)
        source = sources.load(first)
        step = function.select(source < 0, 0, 1)
        with function.forever() as run:
            start.set(start.get() + 1)
            run.break_if(start.get() >= end)
            run.break_if(sources.load(start.get()) != source + (start.get() - first) * step)
        out, count = function.offset(result.data, first * width, element), start.get() - first
        length = count * width
        with function.when((source < 0) & (function.bitcast(value, element.as_integer) == 0)):
            function.zero_bytes(out, length * element.bytes)
            runs.continue_()
        with function.when(source < 0):
            with function.loop(0, length, lanes) as position:
                mask = function.lane_mask(length - position, lanes)
                function.store(function.splat(value, lanes), function.offset(out, position, element), mask)
            runs.continue_()
        with function.when(is_contiguous):
            function.copy_bytes(out, function.offset(x.data, source * width, element), length * element.bytes)
            runs.continue_()
        with function.loop(0, count) as row, function.loop(0, width) as column:
            function.store(x.load(source + row, column), function.offset(out, row * width + column, element))
