"""Running totals along the middle axis of `[outer, length, inner]` arrays.

A line is one outer index and a block of inner ones. Each line is scanned from end to end by one task. Floats are
accumulated in double precision, as in eager code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from pliant.backends.cpu.routines.arguments import Arguments
from pliant.backends.cpu.routines.tasks import DONE, begin_part, begin_routine, run_parts
from pliant.backends.cpu.target import Target
from pliant.backends.llvm.builder import F64, I64, Module, Type, Value
from pliant.backends.llvm.builder.idioms import divide_up

_BLOCK_COLUMNS = 256
_ELEMENTS_PER_TASK = 1 << 15


def build_sum(element: Type, target: Target) -> Module:
    """Write the running sum."""
    return _build(element, 1, operator.add)


def build_product(element: Type, target: Target) -> Module:
    """Write the running product."""
    return _build(element, 1, operator.mul)


def build_maximum(element: Type, target: Target) -> Module:
    """Write the running maximum, which is NaN from the first NaN on."""
    return _build(element, 1, lambda total, x: x.function.select((x > total) | (x != x), x, total))


def build_recurrence(element: Type, target: Target) -> Module:
    """Write `result[i] = factors[i] * result[i - 1] + terms[i]`, which a zero factor restarts."""
    return _build(
        element, 2, lambda total, factor, term: term.function.select(factor == 0, term, factor * total + term)
    )


def _build(element: Type, operand_count: int, step: Callable[..., Value]) -> Module:
    """Write a scan that starts from its last operand, and goes on by `step(total, *elements)`."""
    module = Module()
    _write_task(module, element, operand_count, step)
    function, words = begin_routine(module)
    outer, length, inner = Arguments(words).array(element, 3).sizes
    with function.when(outer * length * inner != 0):
        line_size = length * function.minimum(inner, _BLOCK_COLUMNS)
        lines = outer * divide_up(inner, _BLOCK_COLUMNS)
        run_parts([(lines, function.maximum(_ELEMENTS_PER_TASK // line_size, 1))], words)
    function.return_(DONE)
    return module


def _write_task(module: Module, element: Type, operand_count: int, step: Callable[..., Value]) -> None:
    part = begin_part(module, 1)
    function, arguments = part.function, Arguments(*part.pointers)
    *operands, result = (arguments.array(element, 3) for _ in range(operand_count + 1))
    _, length, inner = result.sizes
    is_reversed = arguments.word() != 0
    first, direction = function.select(is_reversed, length - 1, 0), function.select(is_reversed, -1, 1)
    wide = F64 if element.is_float else element

    def advance(slot: Value, is_first: bool, *index: Value) -> None:
        elements = [function.cast(operand.load(*index), wide) for operand in operands]
        total = elements[-1] if is_first else step(function.load(wide, slot), *elements)
        function.store(total, slot)
        function.store(function.cast(total, element), result.at(*index))

    def scan(outer: Value, start: Value, columns: Value, totals: Value) -> None:
        with function.loop(0, columns) as column:
            advance(function.offset(totals, column, wide), True, outer, first, start + column)
        with function.loop(1, length) as count, function.loop(0, columns) as column:
            advance(function.offset(totals, column, wide), False, outer, first + count * direction, start + column)

    lines_across = divide_up(inner, _BLOCK_COLUMNS)
    with function.loop(*part.ranges[0]) as line:
        # A single column is written out on its own, so that its total stays in a register.
        with function.when(inner == 1):
            scan(line, function.constant(I64, 0), function.constant(I64, 1), function.stack(wide))
        with function.otherwise():
            start = line % lines_across * _BLOCK_COLUMNS
            columns = function.minimum(inner - start, _BLOCK_COLUMNS)
            scan(line // lines_across, start, columns, function.stack(wide, _BLOCK_COLUMNS))
