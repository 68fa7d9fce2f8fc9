"""The frame that all routines share: the entry point, temporary memory, and tasks for the thread pool.

The order in which an element is summed must depend on sizes alone. The thread count may decide only who computes which
elements.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pliant.backends.llvm.builder import I32, I64, POINTER, VOID, Function, Module, Value
from pliant.backends.llvm.builder.idioms import divide_up, load_words, stack_words

# What a routine returns.
DONE, OUT_OF_MEMORY = 0, 1


def begin_routine(module: Module) -> tuple[Function, Value]:
    """Start the entry point. Return it and the pointer to its arguments."""
    function = module.function("routine", I32, [POINTER], exported=True)
    return function, function.arguments[0]


@contextmanager
def borrowed(size: Value) -> Iterator[Value]:
    """Lend the entry point `size` bytes, or return from it if there are none. The body must not return."""
    function = size.function
    memory = function.call("pliant_acquire", POINTER, size)
    with function.when(memory == 0):
        function.return_(OUT_OF_MEMORY)
    yield memory
    function.call("pliant_release", VOID, memory)


def useful_threads(most: Value) -> Value:
    """Return how many threads there are for work that can keep `most` of them busy: at least one."""
    function = most.function
    available = function.atomic_load(I64, function.external("pliant_thread_count"))
    return function.maximum(function.minimum(available, most), 1)


def begin_task(module: Module, name: str = "task") -> Function:
    """Start a function of `(ptr shared, i64 index, ptr scratch)` for `run_tasks`."""
    return module.function(name, VOID, [POINTER, I64, POINTER])


def run_tasks(shared: Value, count: Value, name: str = "task") -> None:
    """Run a task for each index below `count`, and wait for them all."""
    function = shared.function
    function.call("pliant_parallel", VOID, function.symbol(name), shared, count)


# Most routines cut one or more ranges into equal shares, and give each task one part of the grid that these make.


class Part(NamedTuple):
    """A task that computes one part of a grid, with its inputs loaded."""

    function: Function
    ranges: list[tuple[Value, Value]]  # where it begins and ends in each range
    shares: list[Value]  # the most that any task has of each range
    pointers: list[Value]
    scratch: Value


def begin_part(module: Module, range_count: int, pointer_count: int = 1, name: str = "task") -> Part:
    """Start a task for `run_parts`."""
    function = begin_task(module, name)
    shared, index, scratch = function.arguments
    words = load_words(shared, [POINTER] * pointer_count + [I64] * (2 * range_count))
    lengths, shares = words[pointer_count::2], words[pointer_count + 1 :: 2]
    begins = []
    for length, share in zip(lengths[:-1], shares):
        count = divide_up(length, share)
        begins.append(index % count * share)
        index = index // count
    begins.append(index * shares[-1])
    ranges = [(begin, function.minimum(begin + share, length)) for begin, share, length in zip(begins, shares, lengths)]
    return Part(function, ranges, shares, words[:pointer_count], scratch)


def run_parts(ranges: Sequence[tuple[Value, Value | int]], *pointers: Value, name: str = "task") -> None:
    """Run a task on each part of a grid. A range is a length and a positive share, and the first varies fastest."""
    function = pointers[0].function
    count = function.constant(I64, 1)
    for length, share in ranges:
        count = count * divide_up(length, share)
    run_tasks(stack_words(function, [*pointers, *(word for pair in ranges for word in pair)]), count, name)
