"""For each position, the segment that holds it.

The arguments are the offsets, with any stride, and a contiguous result. A task bisects for the segment of its first
position and fills runs from there. Nothing is written outside the result, whatever the offsets hold.
"""

from __future__ import annotations

from pliant.backends.cpu.builder import I32, I64, POINTER, VOID, Module, Type, Value
from pliant.backends.cpu.routines.matmul_plan import divide_up
from pliant.backends.cpu.routines.operands import Words
from pliant.backends.cpu.target import Target

_POSITIONS_PER_TASK = 1 << 16


def build(element: Type, target: Target) -> Module:
    """Write the routine. `element` is int64."""
    module = Module()
    _write_task(module, target.lanes(I64))
    function = module.function("routine", I32, [POINTER], exported=True)
    words = Words(function, function.arguments[0])
    _, result = words.tensor(1), words.tensor(1)
    tasks = divide_up(result.sizes[0], _POSITIONS_PER_TASK)
    function.call("pliant_parallel", VOID, function.symbol("task"), function.arguments[0], tasks)
    function.return_(0)
    return module


def _write_task(module: Module, lanes: int) -> None:
    function = module.function("task", VOID, [POINTER, I64, POINTER])
    words = Words(function, function.arguments[0])
    offsets, result = words.tensor(1), words.tensor(1)
    position = function.variable(function.arguments[1] * _POSITIONS_PER_TASK)
    end = function.minimum(position.get() + _POSITIONS_PER_TASK, result.sizes[0])

    def stop_of(segment: Value) -> Value:
        return function.load(I64, function.offset(offsets.data, (segment + 1) * offsets.strides[0], I64))

    count = offsets.sizes[0] - 1
    low, high = function.variable(0), function.variable(count)
    with function.forever() as search:
        search.break_if(low.get() >= high.get())
        middle = (low.get() + high.get()) >> 1
        is_beyond = stop_of(middle) > position.get()
        low.set(function.select(is_beyond, low.get(), middle + 1))
        high.set(function.select(is_beyond, middle, high.get()))
    with function.loop(low.get(), count) as segment:
        stop = function.maximum(function.minimum(stop_of(segment), end), position.get())
        with function.loop(position.get(), stop, lanes) as first:
            place = function.offset(result.data, first, I64)
            function.store(function.splat(segment, lanes), place, function.lane_mask(stop - first, lanes))
        position.set(stop)
        with function.when(stop == end):
            function.return_()
