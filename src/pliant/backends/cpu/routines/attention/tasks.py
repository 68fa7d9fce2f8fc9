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
from pliant.backends.cpu.builder.idioms import load_words, round_up, stack_words, store_words
from pliant.backends.cpu.routines.arguments import Arguments, Array
from pliant.backends.cpu.routines.attention.tiles import PANEL, Matrix, Packed, Tiles
from pliant.backends.cpu.routines.tasks import DONE, OUT_OF_MEMORY, begin_routine, begin_task, borrowed, run_tasks
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.threads import SCRATCH_BYTES

# A span holds at most this many queries: enough that copying its keys costs little beside using them.
SPAN = 256
# A broadcast head can be any size. No allocation this large succeeds, and byte counts up to it cannot overflow.
_ABSURD_SIZE = 1 << 46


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
    status: Value


# Given a whole row and the round, emits loops that yield the spans to run.
Planner = Callable[[Span, Value], Iterator[Span]]


def write_routine(module: Module, element: Type, ranks: Sequence[int], plan: Planner, *, one_round: bool) -> None:
    """Write `routine`, which runs the module's task on what `plan` yields, until a round is empty."""
    function, words = begin_routine(module)
    (query, key, _, query_offsets, key_offsets, *_), causal = _read(words, element, ranks)
    rows, heads = query_offsets.sizes[0] - 1, query.sizes[1]
    most_spans = rows + (query.sizes[0] + key.sizes[0]) // SPAN
    status, round_index = function.variable(DONE), function.variable(0)
    with borrowed(most_spans * (len(Span._fields) * I64.bytes)) as spans, function.forever() as rounds:
        count = function.variable(0)
        with function.loop(0, rows) as row:
            first_query, queries = _row_range(query_offsets, row)
            first_key, keys = _row_range(key_offsets, row)
            whole = Span(first_query, queries, first_key, keys, function.select(causal != 0, 0, keys))
            for span in plan(whole, round_index.get()):
                store_words(function.offset(spans, count.get() * len(span), I64), span)
                count.set(count.get() + 1)
        tasks = count.get() * heads
        run_tasks(stack_words(function, _Launch(words, spans, tasks, round_index.get(), status.slot)), tasks)
        rounds.break_if((tasks == 0) | (status.get() != DONE) | one_round)
        round_index.set(round_index.get() + 1)
    function.return_(function.cast(status.get(), I32))


class Task:
    """The function that runs one span and one head, with its inputs loaded."""

    def __init__(self, module: Module, element: Type, target: Target, ranks: Sequence[int]) -> None:
        self.function = function = begin_task(module)
        self.tiles = Tiles(module, function, element, target)
        launch, self._index, self._scratch = function.arguments
        self._launch = _Launch(*load_words(launch, [POINTER, POINTER, I64, I64, POINTER]))
        self.round_index = self._launch.round_index
        self.arrays, _ = _read(self._launch.arguments, element, ranks)
        query, _, value, _, _, scale, *_ = self.arrays
        self.span, self.head = self._locate(self._index)
        self.scale = scale.load()
        self.key_size, self.value_size = query.sizes[2], value.sizes[2]

    def _locate(self, index: Value) -> tuple[Span, Value]:
        heads, words = self.arrays[0].sizes[1], len(Span._fields)
        record = self.function.offset(self._launch.spans, index // heads * words, I64)
        return Span(*load_words(record, [I64] * words)), index % heads

    def by_query(self, array: Array) -> Matrix:
        """Return this task's part of an array that has a row for each query."""
        return _one_head(array, self.span.first_query, self.head)

    def by_key(self, array: Array) -> Matrix:
        """Return this task's part of an array that has a row for each key."""
        return _one_head(array, self.span.first_key, self.head)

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
                    self.tiles.lookahead.add(array.at(first, head), stride, rows, size)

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
                function.atomic_store(OUT_OF_MEMORY, self._launch.status)
                function.return_()
        base = memory.get()
        yield [Packed(element, function.offset(base, start), rows) for start, (rows, _) in zip(starts, sizes)]
        with function.when(too_large):
            function.call("pliant_release", VOID, base)


def _read(words: Value, element: Type, ranks: Sequence[int]) -> tuple[list[Array], Value]:
    """Return the arrays and `causal`. `ranks` are those of the arrays after the six that both routines start with."""
    arguments = Arguments(words)
    query, key, value = (arguments.array(element, 3) for _ in range(3))
    offsets = arguments.array(I64, 1), arguments.array(I64, 1)
    scale, *rest = (arguments.array(element, rank) for rank in (0, *ranks))
    return [query, key, value, *offsets, scale, *rest], arguments.word()


def _one_head(array: Array, first: Value, head: Value) -> Matrix:
    """Return one head of the tokens from `first` on."""
    return Matrix(array.element, array.at(first, head), array.strides[0], *array.strides[2:])


def _row_range(offsets: Array, row: Value) -> tuple[Value, Value]:
    first = offsets.load(row)
    return first, offsets.load(row + 1) - first
