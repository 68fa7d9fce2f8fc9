"""The loops that all scans share.

The arguments are the operands and then the result, each `[outer, length, inner]` with any strides, and the word
`reverse`. A line is one outer index and a block of inner ones. Each line is scanned from end to end by one task, so
the result does not depend on the number of threads. Floats are accumulated in double precision, as in eager code.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pliant.backends.cpu.builder import F64, I32, I64, POINTER, VOID, Function, Module, Type, Value

_WORDS_PER_TENSOR = 7
_BLOCK_COLUMNS = 256
_ELEMENTS_PER_TASK = 1 << 15


@dataclass(frozen=True)
class _Tensor:
    """One operand or the result, as the argument block describes it."""

    data: Value
    sizes: list[Value]
    strides: list[Value]

    def address(self, element: Type, *index: Value) -> Value:
        outer, position, column = (coordinate * stride for coordinate, stride in zip(index, self.strides))
        return self.data.function.offset(self.data, outer + position + column, element)


def _word(function: Function, index: int, type: Type = I64) -> Value:
    return function.load(type, function.offset(function.arguments[0], index, I64))


def _tensor(function: Function, position: int) -> _Tensor:
    first = position * _WORDS_PER_TENSOR
    words = [_word(function, first + index) for index in range(1, _WORDS_PER_TENSOR)]
    return _Tensor(_word(function, first, POINTER), words[:3], words[3:])


def _division(function: Function) -> tuple[Value, Value, Value]:
    """The blocks for each outer index, the lines in all, and the lines in a task. No size is zero."""
    outer, length, inner = _tensor(function, 0).sizes
    blocks = (inner + (_BLOCK_COLUMNS - 1)) // _BLOCK_COLUMNS
    line_size = length * function.minimum(inner, _BLOCK_COLUMNS)
    return blocks, outer * blocks, function.maximum(_ELEMENTS_PER_TASK // line_size, 1)


def build_scan(element: Type, operand_count: int, step: Callable[..., Value]) -> Module:
    """Write a scan that starts from its last operand, and goes on by `step(total, *elements)`."""
    module = Module()
    _write_task(module, element, operand_count, step)
    function = module.function("routine", I32, [POINTER], exported=True)
    outer, length, inner = _tensor(function, 0).sizes
    with function.when(outer * length * inner != 0):
        _, lines, lines_per_task = _division(function)
        tasks = (lines + lines_per_task - 1) // lines_per_task
        function.call("pliant_parallel", VOID, function.symbol("task"), function.arguments[0], tasks)
    function.return_(0)
    return module


def _write_task(module: Module, element: Type, operand_count: int, step: Callable[..., Value]) -> None:
    function = module.function("task", VOID, [POINTER, I64, POINTER])
    *operands, result = (_tensor(function, position) for position in range(operand_count + 1))
    _, length, inner = result.sizes
    is_reversed = _word(function, (operand_count + 1) * _WORDS_PER_TENSOR) != 0
    first, direction = function.select(is_reversed, length - 1, 0), function.select(is_reversed, -1, 1)
    wide = F64 if element.is_float else element

    def advance(slot: Value, is_first: bool, *index: Value) -> None:
        elements = [function.cast(function.load(element, x.address(element, *index)), wide) for x in operands]
        total = elements[-1] if is_first else step(function.load(wide, slot), *elements)
        function.store(total, slot)
        function.store(function.cast(total, element), result.address(element, *index))

    def scan(outer: Value, start: Value, columns: Value, totals: Value) -> None:
        with function.loop(0, columns) as column:
            advance(function.offset(totals, column, wide), True, outer, first, start + column)
        with function.loop(1, length) as count, function.loop(0, columns) as column:
            advance(function.offset(totals, column, wide), False, outer, first + count * direction, start + column)

    blocks, lines, lines_per_task = _division(function)
    begin = function.arguments[1] * lines_per_task
    with function.loop(begin, function.minimum(begin + lines_per_task, lines)) as line:
        # A single column is written out on its own, so that its total stays in a register.
        with function.when(inner == 1):
            scan(line, function.constant(I64, 0), function.constant(I64, 1), function.stack(wide))
        with function.otherwise():
            start = line % blocks * _BLOCK_COLUMNS
            columns = function.minimum(inner - start, _BLOCK_COLUMNS)
            scan(line // blocks, start, columns, function.stack(wide, _BLOCK_COLUMNS))
