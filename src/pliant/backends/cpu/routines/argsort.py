"""The stable sorting order of each row of a matrix.

The arguments are the matrix, with any strides, a contiguous int64 result [rows, count], `count`, and whether the order
is descending. Elements become integer keys that compare in the order wanted. A few leading positions are found by
insertion, in one pass over the row; more take a radix sort, whose cost does not depend on the order of the data.
"""

from __future__ import annotations

from dataclasses import dataclass

from pliant.backends.cpu.builder import I32, I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.cpu.routines.matmul_plan import divide_up
from pliant.backends.cpu.routines.operands import Words
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.threads import SCRATCH_BYTES

_MOST_BY_INSERTION = 64
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_ELEMENTS_PER_TASK = 4096
# The radix sort moves entries of a key and a position between two buffers.
_ENTRY = I64.vector(2)
_BYTES_PER_ELEMENT = 2 * 2 * I64.bytes


@dataclass(frozen=True)
class _Row:
    """One row to sort, and where its order goes."""

    element: Type
    data: Value
    length: Value
    stride: Value
    count: Value
    descending: Value
    order: Value

    def key(self, function: Function, position: Value) -> Value:
        """Return a signed integer that sorts as the element should: the zeros equal, and NaN after every number."""
        value = function.load(self.element, function.offset(self.data, position * self.stride, self.element))
        if self.element.is_float:
            bits, largest = function.bitcast(value, self.element.as_integer), 2 ** (self.element.bits - 1) - 1
            value = function.select(value != value, largest, function.select(bits < 0, -(bits & largest), bits))
        return function.cast(value, I64) ^ -self.descending


def build(element: Type, target: Target) -> Module:
    """Write the routine for an integer or floating-point type."""
    module = Module()
    _write_sort_rows(module, element)

    task = module.function("task", VOID, [POINTER, I64, POINTER])
    arguments, index, scratch = task.arguments
    rows, length = Words(task, arguments).tensor(2).sizes
    share = divide_up(task.constant(I64, _ELEMENTS_PER_TASK), length)
    task.call("sort_rows", VOID, arguments, index * share, task.minimum((index + 1) * share, rows), scratch)

    function = module.function("routine", I32, [POINTER], exported=True)
    (arguments,) = function.arguments
    words = Words(function, arguments)
    (rows, length), (_, count) = words.tensor(2).sizes, words.tensor(2).sizes
    with function.when((rows == 0) | (count == 0)):
        function.return_(0)
    with function.when((count <= _MOST_BY_INSERTION) | (length <= SCRATCH_BYTES // _BYTES_PER_ELEMENT)):
        tasks = divide_up(rows, divide_up(function.constant(I64, _ELEMENTS_PER_TASK), length))
        function.call("pliant_parallel", VOID, function.symbol(task), arguments, tasks)
        function.return_(0)
    buffers = function.call("pliant_acquire", POINTER, function.minimum(length, 2**50) * _BYTES_PER_ELEMENT)
    with function.when(buffers == 0):
        function.return_(1)
    function.call("sort_rows", VOID, arguments, 0, rows, buffers)
    function.call("pliant_release", VOID, buffers)
    function.return_(0)
    return module


def _write_sort_rows(module: Module, element: Type) -> None:
    function = module.function("sort_rows", VOID, [POINTER, I64, I64, POINTER])
    arguments, begin, end, buffers = function.arguments
    words = Words(function, arguments)
    matrix, result, (count, descending) = words.tensor(2), words.tensor(2), words.integers(2)
    with function.loop(begin, end) as index:
        data = function.offset(matrix.data, index * matrix.strides[0], element)
        order = function.offset(result.data, index * count, I64)
        row = _Row(element, data, matrix.sizes[1], matrix.strides[1], count, descending, order)
        with function.when(count <= _MOST_BY_INSERTION):
            _insert_each(function, row, buffers)
        with function.otherwise():
            _sort_by_digits(function, row, buffers)


def _insert_each(function: Function, row: _Row, keys: Value) -> None:
    """Keep the least `count` keys so far in order. Once there are that many, most elements fail one comparison."""
    with function.loop(0, row.length) as position:
        key = row.key(function, position)
        slot = function.variable(function.minimum(position, row.count - 1))
        is_kept = function.variable(position < row.count)
        with function.when(position >= row.count):
            is_kept.set(key < function.load(I64, function.offset(keys, row.count - 1, I64)))
        with function.when(is_kept.get()):
            with function.forever() as shifting:
                shifting.break_if(slot.get() == 0)
                shifting.break_if(function.load(I64, function.offset(keys, slot.get() - 1, I64)) <= key)
                for array in (keys, row.order):
                    earlier = function.load(I64, function.offset(array, slot.get() - 1, I64))
                    function.store(earlier, function.offset(array, slot.get(), I64))
                slot.set(slot.get() - 1)
            function.store(key, function.offset(keys, slot.get(), I64))
            function.store(position, function.offset(row.order, slot.get(), I64))


def _sort_by_digits(function: Function, row: _Row, buffers: Value) -> None:
    """Sort by each digit of the keys' distance from the least, lowest first, as far as any of them has digits."""
    source, destination = function.variable(buffers), function.variable(function.offset(buffers, row.length, _ENTRY))
    least, greatest = function.variable(2**63 - 1), function.variable(-(2**63))
    with function.loop(0, row.length) as position:
        key = row.key(function, position)
        function.store(function.insert(function.splat(key, 2), 1, position), function.offset(buffers, position, _ENTRY))
        least.set(function.minimum(least.get(), key))
        greatest.set(function.maximum(greatest.get(), key))
    starts = function.stack(I64, _DIGITS)

    def count_digit(position: Value, shift: Value) -> Value:
        """Add one to the counter of an entry's digit, and return what it was."""
        distance = function.load(I64, function.offset(source.get(), position, _ENTRY)) - least.get()
        counter = function.offset(starts, function.binary("lshr", distance, shift) & (_DIGITS - 1), I64)
        before = function.load(I64, counter)
        function.store(before + 1, counter)
        return before

    spread = greatest.get() - least.get()
    with function.loop(0, 64, _DIGIT_BITS) as shift, function.when(function.binary("lshr", spread, shift) != 0):
        function.zero_bytes(starts, _DIGITS * I64.bytes)
        with function.loop(0, row.length) as position:
            count_digit(position, shift)
        total = function.variable(0)
        with function.loop(0, _DIGITS) as digit:
            counter = function.offset(starts, digit, I64)
            occurrences = function.load(I64, counter)
            function.store(total.get(), counter)
            total.set(total.get() + occurrences)
        with function.loop(0, row.length) as position:
            entry = function.load(_ENTRY, function.offset(source.get(), position, _ENTRY))
            function.store(entry, function.offset(destination.get(), count_digit(position, shift), _ENTRY))
        emptied = source.get()
        source.set(destination.get())
        destination.set(emptied)
    with function.loop(0, row.count) as rank:
        position = function.load(I64, function.offset(source.get(), 2 * rank + 1, I64))
        function.store(position, function.offset(row.order, rank, I64))
