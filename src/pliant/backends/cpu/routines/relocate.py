"""Copy the rows of a matrix to new places, and fill the places between.

The arguments are those of the primitive `relocate` and a contiguous result. Rows that are neighbours on both sides are
copied as one run, as are places to fill, so that narrow rows move at the speed of memory too.
"""

from __future__ import annotations

from pliant.backends.cpu.builder import I32, I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.cpu.routines.matmul_plan import divide_up
from pliant.backends.cpu.routines.operands import Strided, Words
from pliant.backends.cpu.target import Target

_ELEMENTS_PER_TASK = 1 << 16


def _read_arguments(function: Function) -> list[Strided]:
    """The matrix, the filler, the sources, the targets and the result."""
    words = Words(function, function.arguments[0])
    return [words.tensor(rank) for rank in (2, 0, 1, 1, 2)]


def _rows_per_task(function: Function, width: Value) -> Value:
    return function.maximum(_ELEMENTS_PER_TASK // width, 1)


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module = Module()
    _write_task(module, element, target)
    function = module.function("routine", I32, [POINTER], exported=True)
    rows, width = _read_arguments(function)[-1].sizes
    with function.when(rows * width != 0):
        tasks = divide_up(rows, _rows_per_task(function, width))
        function.call("pliant_parallel", VOID, function.symbol("task"), function.arguments[0], tasks)
    function.return_(0)
    return module


def _write_task(module: Module, element: Type, target: Target) -> None:
    function = module.function("task", VOID, [POINTER, I64, POINTER])
    x, filler, sources, _, result = _read_arguments(function)
    (rows, width), lanes = result.sizes, target.lanes(element)
    height = _rows_per_task(function, width)
    start = function.variable(function.arguments[1] * height)
    end = function.minimum(start.get() + height, rows)
    value = function.load(element, filler.data)
    is_contiguous = (x.strides[0] == width) & ((x.strides[1] == 1) | (width == 1))

    def source_of(row: Value) -> Value:
        return function.load(I64, function.offset(sources.data, row * sources.strides[0], I64))

    with function.forever() as runs:
        first = start.get()
        runs.break_if(first >= end)
        source = source_of(first)
        step = function.select(source < 0, 0, 1)
        with function.forever() as run:
            start.set(start.get() + 1)
            run.break_if(start.get() >= end)
            run.break_if(source_of(start.get()) != source + (start.get() - first) * step)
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
            place = function.offset(x.data, (source + row) * x.strides[0] + column * x.strides[1], element)
            function.store(function.load(element, place), function.offset(out, row * width + column, element))
