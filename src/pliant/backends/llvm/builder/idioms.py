"""Short pieces of code that kernels, routines and the runtime have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pliant.backends.llvm.builder.function import Function, Value
from pliant.backends.llvm.builder.types import I64, Type

# Records: runs of 8-byte words, each an integer or a pointer


def load_words(record: Value, types: Sequence[Type]) -> list[Value]:
    """Read a word of each type."""
    function = record.function
    return [function.load(type, function.offset(record, index, I64)) for index, type in enumerate(types)]


def store_words(record: Value, words: Sequence[Value | int]) -> None:
    """Write words one after another."""
    function = record.function
    for index, word in enumerate(words):
        function.store(function.unify(word)[0], function.offset(record, index, I64))


def stack_words(function: Function, words: Sequence[Value | int]) -> Value:
    """Return a pointer to a record of these words in the function's frame."""
    record = function.stack(I64, len(words))
    store_words(record, words)
    return record


# Cutting up a range. No count is negative, and every size is positive.


def divide_up(count: Value | int, size: Value | int) -> Value:
    """Return how many parts of `size` cover `count`. At least one of the two is a `Value`."""
    padded = count + (size - 1)
    assert isinstance(padded, Value)
    return padded.function.binary("udiv", padded, size)


def round_up(count: Value, size: Value | int) -> Value:
    """Return the least multiple of `size` that covers `count`."""
    return divide_up(count, size) * size


def evenly(count: Value, most: Value | int) -> Value:
    """Return the size of the fewest nearly equal parts, none larger than `most`, that cover a positive `count`."""
    return divide_up(count, divide_up(count, most))


@contextmanager
def blocks(begin: Value | int, end: Value, size: Value | int) -> Iterator[tuple[Value, Value]]:
    """Loop over a range in blocks of `size`, and yield the start and the length of each."""
    with end.function.loop(begin, end, size) as start:
        yield start, end.function.minimum(size, end - start)


def bisect(begin: Value | int, end: Value, holds: Callable[[Value], Value]) -> Value:
    """Return the first index in a range from which on `holds` is true, or else the range's end."""
    function = end.function
    low, high = function.variable(begin), function.variable(end)
    with function.forever() as search:
        search.break_if(low.get() >= high.get())
        middle = low.get() + ((high.get() - low.get()) >> 1)
        is_found = holds(middle)
        low.set(function.select(is_found, low.get(), middle + 1))
        high.set(function.select(is_found, middle, high.get()))
    return low.get()


# Lanes, whose count is a power of two


def fold_lanes(vector: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combine the two halves of a vector, again and again, until `lanes` lanes are left."""
    while vector.type.lanes > lanes:
        half = vector.type.lanes // 2
        vector = combine(*(vector.function.shuffle(vector, None, range(first, first + half)) for first in (0, half)))
    return vector


def transposed(square: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors by swapping ever smaller blocks across its diagonal."""
    rows, lanes, shuffle = list(square), len(square), square[0].function.shuffle
    size = lanes // 2
    while size:
        upper = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
        lower = [index + size for index in upper]
        rows = [shuffle(rows[row & ~size], rows[row | size], lower if row & size else upper) for row in range(lanes)]
        size //= 2
    return rows
