"""The stable sorting order of each row of a matrix.

The result holds the first `count` positions of each row's order. Elements become integer keys that compare in the order
wanted. A few leading positions are found by insertion, in one pass over the row; more take a radix sort, whose cost
does not depend on the order of the data.
"""

from __future__ import annotations

from dataclasses import dataclass

from pliant.backends.cpu.routines.arguments import Arguments, Array
from pliant.backends.cpu.routines.tasks import DONE, begin_part, begin_routine, borrowed, run_parts
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.threads import SCRATCH_BYTES
from pliant.backends.llvm.builder import I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.llvm.builder.idioms import divide_up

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

    values: Array
    count: Value
    descending: Value
    order: Value

    @property
    def length(self) -> Value:
        return self.values.sizes[0]

    def key(self, position: Value) -> Value:
        """Return a signed integer that sorts as the element should: the zeros equal, and NaN after every number."""
        function, element, value = position.function, self.values.element, self.values.load(position)
        if element.is_float:
            bits, largest = function.bitcast(value, element.as_integer), 2 ** (element.bits - 1) - 1
            value = function.select(value != value, largest, function.select(bits < 0, -(bits & largest), bits))
        return function.cast(value, I64) ^ -self.descending


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module = Module()
    _write_sort_rows(module, element)
    part = begin_part(module, 1)
    part.function.call("sort_rows", VOID, *part.pointers, *part.ranges[0], part.scratch)

    function, words = begin_routine(module)
    matrix, _, count, _ = _read(words, element)
    rows, length = matrix.sizes
    with function.when((rows == 0) | (count == 0)):
        function.return_(DONE)
    with function.when((count <= _MOST_BY_INSERTION) | (length <= SCRATCH_BYTES // _BYTES_PER_ELEMENT)):
        run_parts([(rows, divide_up(_ELEMENTS_PER_TASK, length))], words)
    # A broadcast row can be any length. The limit is too large to allocate, and too small to overflow.
    with function.otherwise(), borrowed(function.minimum(length, 2**50) * _BYTES_PER_ELEMENT) as buffers:
        function.call("sort_rows", VOID, words, 0, rows, buffers)
    function.return_(DONE)
    return module


def _read(words: Value, element: Type) -> tuple[Array, Array, Value, Value]:
    """Return the matrix, the result, the count, and 1 for a descending order or 0."""
    arguments = Arguments(words)
    return arguments.array(element, 2), arguments.array(I64, 2), arguments.word(), arguments.word()


def _write_sort_rows(module: Module, element: Type) -> None:
    function = module.function("sort_rows", VOID, [POINTER, I64, I64, POINTER])
    words, begin, end, buffers = function.arguments
    matrix, result, count, descending = _read(words, element)
    with function.loop(begin, end) as index:
        values = Array(element, matrix.at(index), matrix.sizes[1:], matrix.strides[1:])
        row = _Row(values, count, descending, function.offset(result.data, index * count, I64))
        with function.when(count <= _MOST_BY_INSERTION):
            _insert_each(function, row, buffers)
        with function.otherwise():
            _sort_by_digits(function, row, buffers)


def _insert_each(function: Function, row: _Row, keys: Value) -> None:
    """Keep the least `count` keys so far in order. Once there are that many, most elements fail one comparison."""
    with function.loop(0, row.length) as position:
        key = row.key(position)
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
        key = row.key(position)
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
