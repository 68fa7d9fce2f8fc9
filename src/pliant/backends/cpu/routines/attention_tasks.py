"""How the attention routines read their arguments and deal their work to threads.

A routine cuts each row into spans of queries against spans of keys, by sizes alone, and a task is one span and one
head. Spans run in rounds. No two spans of a round write the same memory, so there are no atomic sums, and results do
not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pliant.backends.cpu.builder import I32, I64, POINTER, VOID, Module, Type, Value
from pliant.backends.cpu.routines.attention_tiles import PANEL, Matrix, Packed, Tiles, round_up
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.threads import SCRATCH_BYTES

# A span holds at most this many queries: enough that copying its keys costs little beside using them.
SPAN = 256
# The ranks of query, key, value, the two offsets and the scale, which start both routines' arguments.
COMMON_RANKS = (3, 3, 3, 1, 1, 0)
_WORD = 8
# A broadcast head can be any size. No allocation this large succeeds, and byte counts up to it cannot overflow.
_ABSURD_SIZE = 1 << 46


class Array(NamedTuple):
    """An operand or a result of a routine."""

    data: Value
    sizes: list[Value]
    strides: list[Value]

    def matrix(self, element: Type, first: Value, head: Value) -> Matrix:
        """Return one head of the tokens from `first` on."""
        data = self.data.function.offset(self.data, first * self.strides[0] + head * self.strides[1], element)
        return Matrix(element, data, self.strides[0], *self.strides[2:])


class Span(NamedTuple):
    """Queries and keys of one row. Query i of the span sees its keys up to `i + lead`."""

    first_query: Value
    queries: Value
    first_key: Value
    keys: Value
    lead: Value


class _Launch(NamedTuple):
    """What the tasks of a round share, a word each."""

    arguments: Value
    spans: Value
    tasks: Value
    round_index: Value
    failed: Value


# Given a whole row and the round, emits loops that yield the spans to run.
Planner = Callable[[Span, Value], Iterator[Span]]


def write_routine(module: Module, ranks: Sequence[int], plan: Planner, *, one_round: bool) -> None:
    """Write `routine`, which runs the module's task on what `plan` yields, until a round is empty."""
    function = module.function("routine", I32, [POINTER], exported=True)
    (query, key, _, query_offsets, key_offsets, *_), causal = _read_arguments(function.arguments[0], ranks)
    rows, heads = query_offsets.sizes[0] - 1, query.sizes[1]
    most_spans = rows + (query.sizes[0] + key.sizes[0]) // SPAN
    spans = function.call("pliant_acquire", POINTER, most_spans * (len(Span._fields) * _WORD))
    with function.when(spans == 0):
        function.return_(1)
    launch = function.stack(I64, len(_Launch._fields))
    failed, round_index = function.variable(0), function.variable(0)
    with function.forever() as rounds:
        count = function.variable(0)
        with function.loop(0, rows) as row:
            first_query, queries = _row_range(query_offsets, row)
            first_key, keys = _row_range(key_offsets, row)
            whole = Span(first_query, queries, first_key, keys, function.select(causal != 0, 0, keys))
            for span in plan(whole, round_index.get()):
                _store_words(function.offset(spans, count.get() * len(span), I64), span)
                count.set(count.get() + 1)
        tasks = count.get() * heads
        _store_words(launch, _Launch(function.arguments[0], spans, tasks, round_index.get(), failed.slot))
        function.call("pliant_parallel", VOID, function.symbol("task"), launch, tasks)
        rounds.break_if((tasks == 0) | (failed.get() != 0) | one_round)
        round_index.set(round_index.get() + 1)
    function.call("pliant_release", VOID, spans)
    function.return_(function.cast(failed.get(), I32))


def span_count(length: Value) -> Value:
    """Return how many parts of at most `SPAN` cover a length."""
    return (length + (SPAN - 1)) // SPAN


class Task:
    """The function that runs one span and one head, with its inputs loaded."""

    def __init__(self, module: Module, element: Type, target: Target, ranks: Sequence[int]) -> None:
        self.function = function = module.function("task", VOID, [POINTER, I64, POINTER])
        self.tiles = Tiles(function, element, target)
        launch, self._index, self._scratch = function.arguments
        self._launch = _Launch(*_load_words(launch, [POINTER, POINTER, I64, I64, POINTER]))
        self.round_index = self._launch.round_index
        self.arrays, _ = _read_arguments(self._launch.arguments, ranks)
        query, _, value, _, _, scale = self.arrays[: len(COMMON_RANKS)]
        self.span, self.head = self._locate(self._index)
        self.scale = function.load(element, scale.data)
        self.key_size, self.value_size = query.sizes[2], value.sizes[2]

    def _locate(self, index: Value) -> tuple[Span, Value]:
        heads, words = self.arrays[0].sizes[1], len(Span._fields)
        record = self.function.offset(self._launch.spans, index // heads * words, I64)
        return Span(*_load_words(record, [I64] * words)), index % heads

    def by_query(self, array: Array) -> Matrix:
        """Return this task's part of an array that has a row for each query."""
        return array.matrix(self.tiles.element, self.span.first_query, self.head)

    def by_key(self, array: Array) -> Matrix:
        """Return this task's part of an array that has a row for each key."""
        return array.matrix(self.tiles.element, self.span.first_key, self.head)

    def look_ahead(self, by_query: Sequence[Array], by_key: Sequence[Array]) -> None:
        """Have this task's products fetch the next task's part of these arrays."""
        function, element = self.function, self.tiles.element
        with function.when(self._index + 1 < self._launch.tasks):
            span, head = self._locate(self._index + 1)
            sides = (
                (by_query, span.first_query, span.queries),
                (by_key, span.first_key, function.minimum(span.keys, SPAN)),
            )
            for arrays, first, rows in sides:
                for array in arrays:
                    stride, size = array.strides[0] * element.bytes, array.sizes[2] * element.bytes
                    self.tiles.lookahead.add(array.matrix(element, first, head).data, stride, rows, size)

    @contextmanager
    def workspace(self, *shapes: tuple[Value | int, Value | int]) -> Iterator[list[Packed]]:
        """Lend a matrix of each shape, from the thread's scratch if they fit there."""
        function, element = self.function, self.tiles.element
        sizes = [[function.minimum(size, _ABSURD_SIZE) for size in shape] for shape in shapes]
        starts = [function.constant(I64, 0)]
        for rows, columns in sizes:
            starts.append(starts[-1] + rows * round_up(columns, PANEL) * element.bytes)
        memory, too_large = function.variable(self._scratch), starts[-1] > SCRATCH_BYTES
        with function.when(too_large):
            memory.set(function.call("pliant_acquire", POINTER, starts[-1]))
            with function.when(memory.get() == 0):
                function.atomic_store(1, self._launch.failed)
                function.return_()
        base = memory.get()
        yield [Packed(element, function.offset(base, start), rows) for start, (rows, _) in zip(starts, sizes)]
        with function.when(too_large):
            function.call("pliant_release", VOID, base)


def _read_arguments(arguments: Value, ranks: Sequence[int]) -> tuple[list[Array], Value]:
    """Return the arrays, and the one parameter that follows them."""
    types = [type for rank in ranks for type in (POINTER, *[I64] * (2 * rank))]
    words = iter(_load_words(arguments, [*types, I64]))
    arrays = [
        Array(next(words), [next(words) for _ in range(rank)], [next(words) for _ in range(rank)]) for rank in ranks
    ]
    return arrays, next(words)


def _row_range(offsets: Array, row: Value) -> tuple[Value, Value]:
    function = row.function
    first, end = (
        function.load(I64, function.offset(offsets.data, i * offsets.strides[0], I64)) for i in (row, row + 1)
    )
    return first, end - first


def _load_words(pointer: Value, types: Sequence[Type]) -> list[Value]:
    function = pointer.function
    return [function.load(type, function.offset(pointer, index * _WORD)) for index, type in enumerate(types)]


def _store_words(pointer: Value, words: Sequence[Value]) -> None:
    for index, word in enumerate(words):
        pointer.function.store(word, pointer.function.offset(pointer, index * _WORD))
