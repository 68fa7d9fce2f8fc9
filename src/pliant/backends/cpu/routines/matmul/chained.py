"""Deal the rows of a chained contraction to threads, and lend its tasks the products of tiles.

The arguments are the five sizes of `_Problem`, and three callbacks from `contractions/chains.py`:

- `i64 count_rows(ptr closure, i64 group)`.
- `i64 task(ptr closure, ptr job)` runs one span of a group's rows for one head. It returns `FINISHED`, `OUTSIDE_BAND`,
  or the bytes of workspace that it needs. In the last two cases it is run again.
- `void add_tables(ptr closure, ptr tables)` makes the chain's sums from the total of the tasks' tables.

Spans depend on sizes alone, and those that add to the same results take turns in order. So threads change no bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pliant.backends.cpu.routines.matmul.tiles import TILE_ROWS, Tiling, add_slices, outer_step, write_back
from pliant.backends.cpu.routines.tasks import DONE, OUT_OF_MEMORY, begin_routine, begin_task, borrowed, run_tasks
from pliant.backends.cpu.target import Target
from pliant.backends.cpu.threads import SCRATCH_BYTES
from pliant.backends.llvm.builder import I32, I64, POINTER, VOID, Module, Type, Value
from pliant.backends.llvm.builder.idioms import bisect, blocks, divide_up, load_words, stack_words, transposed

FINISHED, OUTSIDE_BAND = 0, -1

_DEPTH_BLOCK = 128
_HEIGHTS = (TILE_ROWS, 4, 2, 1)
# Each task adds into tables of its own. After a wave of tasks they are added up, and their memory is used again.
_FEWEST_IN_WAVE, _MOST_IN_WAVE, _WAVE_ELEMENTS = 4, 128, 1 << 22


class Job(NamedTuple):
    """What a task is told, a word each."""

    group: Value
    head: Value
    span: Value
    first_row: Value
    row_count: Value
    is_banded: Value
    capacity: Value
    workspace: Value
    tables: Value
    # `wait(turn, span)` returns once the group's earlier spans have finished.
    turn: Value
    wait: Value
    # Both take each matrix with the stride of its rows, C first, and then the rows, the depth and the columns.
    multiply: Value
    add_transposed: Value
    transpose: Value

    @classmethod
    def load(cls, record: Value) -> Job:
        """Read a job."""
        return cls(*load_words(record, [I64] * 7 + [POINTER] * 7))


class _Problem(NamedTuple):
    """The routine's arguments."""

    groups: Value
    heads: Value
    span_rows: Value
    take_turns: Value
    table_length: Value
    count_rows: Value
    rows_closure: Value
    task: Value
    task_closure: Value
    add_tables: Value
    tables_closure: Value

    @classmethod
    def load(cls, words: Value) -> _Problem:
        return cls(*load_words(words, [I64] * 5 + [POINTER] * 6))

    def rows_of(self, group: Value) -> Value:
        return group.function.call(self.count_rows, I64, self.rows_closure, group)


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module, tiling = Module(), Tiling(element, target)
    _write_multiply(module, tiling, is_transposed=False)
    _write_multiply(module, tiling, is_transposed=True)
    _write_transpose(module, tiling)
    _write_wait(module)
    _write_task(module, element)
    _write_routine(module, tiling)
    return module


def _write_routine(module: Module, tiling: Tiling) -> None:
    function, words = begin_routine(module)
    problem, element = _Problem.load(words), tiling.element
    groups, length = problem.groups, problem.table_length
    with function.when(function.maximum(groups, 1 << 20) > (1 << 50) // function.maximum(problem.heads, 1)):
        function.return_(OUT_OF_MEMORY)
    most = function.minimum(function.maximum(_WAVE_ELEMENTS // (length + 1), _FEWEST_IN_WAVE), _MOST_IN_WAVE)
    # The tables of all earlier waves and of each task, then the number of each group's first span, then the turns.
    table_bytes = (most + 1) * length * element.bytes
    turn_bytes = problem.take_turns * groups * problem.heads * I64.bytes
    status, ticket = function.variable(DONE), function.variable(0)
    with borrowed(table_bytes + (groups + 1) * I64.bytes + turn_bytes) as tables:
        firsts = function.offset(tables, table_bytes)
        turns, spans = function.offset(firsts, groups + 1, I64), function.variable(0)
        function.zero_bytes(tables, length * element.bytes)
        function.zero_bytes(turns, turn_bytes)
        with function.loop(0, groups) as group:
            function.store(spans.get(), function.offset(firsts, group, I64))
            # A group without rows still has zeros to write for its columns.
            spans.set(spans.get() + function.maximum(divide_up(problem.rows_of(group), problem.span_rows), 1))
        count, in_order = spans.get() * problem.heads, function.cast(spans.get() > groups, I64) & problem.take_turns
        with blocks(0, count, function.select(length > 0, most, count)) as (first, wave):
            ticket.set(0)
            run_tasks(
                stack_words(function, [words, tables, firsts, turns, status.slot, ticket.slot, first, in_order]), wave
            )
            add_slices(tiling, tables, tables, wave + 1, length, (0, length))
        with function.when(problem.add_tables != 0):
            function.call(problem.add_tables, VOID, problem.tables_closure, tables)
    function.return_(function.cast(status.get(), I32))


def _write_task(module: Module, element: Type) -> None:
    function = begin_task(module)
    shared, own_index, scratch = function.arguments
    words, tables, firsts, turns, status, ticket, first, in_order = load_words(shared, [POINTER] * 6 + [I64] * 2)
    problem, index = _Problem.load(words), function.variable(own_index)
    with function.when(in_order != 0):
        # Whatever a task waits for has a lower ticket, so some thread is already running it.
        index.set(function.atomic_update("add", ticket, 1))
    number, head = divmod(first + index.get(), problem.heads)
    group = (
        bisect(1, problem.groups, lambda later: function.load(I64, function.offset(firsts, later, I64)) > number) - 1
    )
    span = number - function.load(I64, function.offset(firsts, group, I64))
    first_row = span * problem.span_rows
    rows = first_row, function.minimum(problem.rows_of(group) - first_row, problem.span_rows)
    own_tables = function.offset(tables, (index.get() + 1) * problem.table_length, element)
    turn = function.offset(turns, group * problem.heads + head, I64)
    tools = [function.symbol(name) for name in ("wait", "multiply", "add_transposed", "transpose")]
    is_banded, capacity, workspace = (function.variable(value) for value in (1, SCRATCH_BYTES, scratch))
    with function.forever() as attempts:
        job = Job(group, head, span, *rows, is_banded.get(), capacity.get(), workspace.get(), own_tables, turn, *tools)
        outcome = function.call(problem.task, I64, problem.task_closure, stack_words(function, job))
        with function.when(outcome == OUTSIDE_BAND):
            is_banded.set(0)
            attempts.continue_()
        with function.when(workspace.get() != scratch):
            function.call("pliant_release", VOID, workspace.get())
        attempts.break_if(outcome == FINISHED)
        capacity.set(outcome)
        workspace.set(function.call("pliant_acquire", POINTER, outcome))
        with function.when(workspace.get() == 0):
            function.atomic_store(OUT_OF_MEMORY, status)
        attempts.break_if(workspace.get() == 0)
    with function.when(in_order != 0):
        function.call("wait", VOID, turn, span)
        function.atomic_store(span + 1, turn, "release")


def _write_wait(module: Module) -> None:
    function = module.function("wait", VOID, [POINTER, I64])
    turn, span = function.arguments
    with function.when(span > 0), function.forever() as waiting:
        waiting.break_if(function.atomic_load(I64, turn, "acquire") >= span)
        function.call("sched_yield", I32)


def _write_multiply(module: Module, tiling: Tiling, is_transposed: bool) -> None:
    """Write `c = a @ b`, or `c += a.T @ b`, where the rows of B and C are whole vectors.

    These products are shallow and in cache. So unlike matmul's, their tiles are inline and prefetch nothing.
    """
    name = "add_transposed" if is_transposed else "multiply"
    function, element, lanes = (
        module.function(name, VOID, [*[POINTER, I64] * 3, *[I64] * 3]),
        tiling.element,
        tiling.lanes,
    )
    c, c_row, a, a_stride, b, b_step, rows, depth, columns = function.arguments
    a_row, a_step = (1, a_stride) if is_transposed else (a_stride, 1)
    widths = [lanes * vectors for vectors in (4, 2, 1) if vectors <= tiling.panel_vectors]
    # A product of no depth still has zeros to store.
    with function.loop(0, function.maximum(depth, 1), _DEPTH_BLOCK) as start:
        steps = function.minimum(depth - start, _DEPTH_BLOCK)
        for width, column in _largest_pieces(columns, widths):
            for height, row in _largest_pieces(rows, _HEIGHTS):
                zero = function.constant(tiling.vector, 0)
                sums = [[function.variable(zero) for _ in range(width // lanes)] for _ in range(height)]
                left = function.variable(function.offset(a, row * a_row + start * a_step, element))
                right = function.variable(function.offset(b, start * b_step + column, element))
                offsets = [a_row * down for down in range(height)]
                unrolls = (tiling.unroll(width // lanes), 1) if height == TILE_ROWS else (1,)
                for unroll, _ in _largest_pieces(steps, unrolls):
                    for _ in range(unroll):
                        outer_step(
                            function, sums, [function.offset(left.get(), x, element) for x in offsets], right.get()
                        )
                        left.set(function.offset(left.get(), a_step, element))
                        right.set(function.offset(right.get(), b_step, element))
                starts = (function.offset(c, (row + down) * c_row + column, element) for down in range(height))
                places = [[function.offset(x, across, element) for across in range(0, width, lanes)] for x in starts]
                write_back(function, sums, places, function.constant(I64, 1) if is_transposed else start, None)


def _largest_pieces(total: Value, sizes: Sequence[int]) -> Iterator[tuple[int, Value]]:
    """Cover a range with the largest pieces that fit. The caller's body is emitted once for each size."""
    function = total.function
    done = function.variable(0)
    for size in sizes:
        with function.loop(done.get(), total - (size - 1), size) as start:
            yield size, start
            done.set(start + size)


def _write_transpose(module: Module, tiling: Tiling) -> None:
    """Write `transpose(target, stride, source, stride, rows, columns)`. The rows of both are whole vectors."""
    function = module.function("transpose", VOID, [POINTER, I64, POINTER, I64, I64, I64])
    target, target_stride, source, source_stride, rows, columns = function.arguments
    element, lanes = tiling.element, tiling.lanes
    with function.loop(0, rows, lanes) as row, function.loop(0, columns, lanes) as column:
        starts = (function.minimum(row + lane, rows - 1) * source_stride + column for lane in range(lanes))
        square = [function.load(tiling.vector, function.offset(source, start, element)) for start in starts]
        # Going backwards, the rows that do not exist land on the last real one, which then overwrites them.
        for lane, vector in reversed(list(enumerate(transposed(square)))):
            place = function.minimum(column + lane, columns - 1) * target_stride + row
            function.store(vector, function.offset(target, place, element))
