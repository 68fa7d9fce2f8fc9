"""Batched matrix multiplication with a fused epilogue.

The arguments are A[b0, b1, M, K] and B[b0, b1, K, N] with any strides, a contiguous C[b0, b1, M, N] to overwrite, and
three callbacks, which may be null: an epilogue, `fetch` and `dot`. Every element of C is passed exactly once to
`void epilogue(ptr arguments, i64 row_begin, i64 row_end, i64 column_begin, i64 column_end)`, in a block that is
finished and still in cache, and which the epilogue may overwrite. Its rows count over b0 * b1 * M.

With `fetch`, B is a formula and not memory: see `contractions/operands.py`.

A task packs a block of B that fits the second-level cache, and then sweeps it with a few rows of A at a time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from pliant.backends.cpu.routines.matmul.packing import close_together, write_pack
from pliant.backends.cpu.routines.matmul.plan import (
    DOT,
    IN_PLACE,
    PACKED,
    PLAN_WORDS,
    Plan,
    choose_blocks,
    choose_tasks,
    read_problem,
    streams_b,
)
from pliant.backends.cpu.routines.matmul.tiles import (
    DOT_COLUMNS,
    ROW_GROUP,
    TILE_ROWS,
    Tiling,
    add_slices,
    dot_tile,
    outer_tile,
    write_dot_tiles,
    write_outer_tiles,
)
from pliant.backends.cpu.routines.tasks import (
    DONE,
    begin_part,
    begin_routine,
    begin_task,
    borrowed,
    run_parts,
    run_tasks,
)
from pliant.backends.cpu.target import CACHE_LINE_BYTES, Target
from pliant.backends.cpu.threads import SCRATCH_BYTES
from pliant.backends.llvm.builder import I64, POINTER, VOID, Function, Module, Type, Value
from pliant.backends.llvm.builder.idioms import blocks, divide_up, round_up

# After the plan comes a small hash table of the scratch blocks that this call has used. Only in those can the
# header, which says what block of B is packed there, be believed.
_VISITOR_WORDS = 32
_HEADER_BYTES = CACHE_LINE_BYTES
_ELEMENTS_PER_SUM_TASK = 4096


@dataclass(frozen=True)
class _Block:
    """The operands of `c = a @ b`, or of `c += a @ b` when `accumulate` is not zero."""

    a: Value
    b: Value
    c: Value
    rows: Value
    columns: Value
    depth: Value
    accumulate: Value
    is_last: Value


def build(element: Type, target: Target) -> Module:
    """Write the routine."""
    module = Module()
    tiling = Tiling(element, target)
    write_outer_tiles(module, tiling)
    write_dot_tiles(module, tiling)
    write_pack(module, tiling)
    _write_pack_once(module, tiling)
    _write_finish(module)
    _write_part(module, tiling)
    _write_task(module, tiling)
    _write_sum_task(module, tiling)
    _write_routine(module, tiling)
    return module


def _write_routine(module: Module, tiling: Tiling) -> None:
    function, words = begin_routine(module)
    plan = read_problem(words, tiling.element)
    shared = function.stack(I64, PLAN_WORDS + _VISITOR_WORDS)
    size = plan.products * plan.rows * plan.columns
    with function.when(size == 0):
        function.return_(DONE)
    with function.when(plan.depth == 0):
        plan.store(shared)
        function.zero_bytes(plan.c, size * tiling.element.bytes)
        with function.loop(0, plan.products) as product:
            function.call("finish", VOID, shared, product, 0, plan.rows, 0, plan.columns)
        function.return_(DONE)
    choose_blocks(function, tiling, plan)
    tasks = choose_tasks(function, tiling, plan)
    function.zero_bytes(function.offset(shared, PLAN_WORDS, I64), I64.bytes * _VISITOR_WORDS)
    with function.when(plan.slices == 1):
        plan.store(shared)
        run_tasks(shared, tasks)
    with function.otherwise(), borrowed(plan.slices * size * tiling.element.bytes) as partial:
        replace(plan, c=partial, epilogue=function.constant(POINTER, 0)).store(shared)
        run_tasks(shared, tasks)
        plan.store(shared)
        bands = plan.rows, divide_up(_ELEMENTS_PER_SUM_TASK, plan.columns)
        run_parts([bands, (plan.products, 1)], shared, partial, name="sum_task")
    function.return_(DONE)


def _write_task(module: Module, tiling: Tiling) -> None:
    """Find the rows and columns that a task's index stands for, and compute them in each of its pieces."""
    function = begin_task(module)
    shared, index, scratch = function.arguments
    plan = Plan.load(shared)
    index, chunk = index // plan.chunks, index % plan.chunks
    index, column_part = index // plan.column_parts, index % plan.column_parts
    index, row_part = index // plan.row_parts, index % plan.row_parts
    part_begin = row_part * plan.part_rows
    row_begin = part_begin + chunk * plan.chunk_rows
    row_end = function.minimum(row_begin + plan.chunk_rows, function.minimum(part_begin + plan.part_rows, plan.rows))
    column_begin = column_part * plan.part_columns
    column_end = function.minimum(column_begin + plan.part_columns, plan.columns)
    with function.when(row_begin >= row_end):
        function.return_()
    first = index * plan.pieces_per_task
    with function.loop(first, function.minimum(first + plan.pieces_per_task, plan.products * plan.slices)) as piece:
        function.call("part", VOID, shared, scratch, piece, row_begin, row_end, column_begin, column_end)


def _write_part(module: Module, tiling: Tiling) -> None:
    """Compute a rectangle of one piece, which is one slice of one product."""
    function = module.function("part", VOID, [POINTER, POINTER, I64, I64, I64, I64, I64])
    shared, scratch, piece, row_begin, row_end, column_begin, column_end = function.arguments
    plan, element = Plan.load(shared), tiling.element
    product, depth_begin = piece // plan.slices, piece % plan.slices * plan.slice_depth
    depth_end = function.minimum(depth_begin + plan.slice_depth, plan.depth)
    outer, inner = product // plan.inner_batch, product % plan.inner_batch
    a = function.offset(plan.a, outer * plan.a_outer + inner * plan.a_inner, element)
    b = function.offset(plan.b, outer * plan.b_outer + inner * plan.b_inner + column_begin * plan.b_column, element)
    c = function.offset(plan.c, piece * plan.rows * plan.columns + column_begin, element)
    columns = column_end - column_begin
    # Even where B is read in place, a panel that ends inside a vector is packed, so that tiles need not mask loads.
    readable = function.select(columns & (tiling.lanes - 1) == 0, columns, columns & -tiling.panel_width)
    unpacked = function.select(plan.method == PACKED, 0, function.select(plan.method == IN_PLACE, readable, columns))
    with blocks(depth_begin, depth_end, plan.depth_block) as (start, depth):
        b_block = function.offset(b, start * plan.b_step, element)
        with function.when(unpacked < columns):
            rest = function.offset(b_block, unpacked, element)
            function.call("pack_once", VOID, shared, scratch, rest, depth, columns - unpacked)
        with blocks(row_begin, row_end, ROW_GROUP) as (row, rows):
            block = _Block(
                a=function.offset(a, row * plan.a_row + start * plan.a_step, element),
                b=b_block,
                c=function.offset(c, row * plan.columns, element),
                rows=rows,
                columns=columns,
                depth=depth,
                accumulate=start - depth_begin,
                is_last=start + depth == depth_end,
            )
            with function.when(plan.method == DOT):
                _sweep_dots(function, tiling, plan, block, scratch)
            with function.otherwise():
                _sweep_outer(function, tiling, plan, block, scratch, unpacked, row - row_begin)
            with function.when(block.is_last & (plan.epilogue != 0)):
                function.call("finish", VOID, shared, product, row, row + block.rows, column_begin, column_end)


def _sweep_outer(
    function: Function, tiling: Tiling, plan: Plan, block: _Block, scratch: Value, unpacked: Value, rows_done: Value
) -> None:
    """Run outer tiles over a block, whose first `unpacked` columns of B are read in place."""
    element, lanes, packed = tiling.element, tiling.lanes, function.offset(scratch, _HEADER_BYTES)
    first_a, a_step = close_together(
        tiling, scratch, block.a, (plan.a_row, plan.a_step), block.rows, block.depth, block.columns
    )
    with blocks(0, block.rows, TILE_ROWS) as (row, rows):
        a, source = (function.offset(start, row * plan.a_row, element) for start in (first_a, block.a))
        ahead, ahead_step, ahead_panel, last_turn = _choose_prefetch(
            function, tiling, plan, block, source, rows_done + row
        )
        with blocks(0, block.columns, tiling.panel_width) as (column, width):
            vectors = divide_up(width, lanes)
            in_place = column < unpacked
            b_packed = function.offset(packed, (column - unpacked) * block.depth, element)
            b = function.select(in_place, function.offset(block.b, column, element), b_packed)
            b_step = function.select(in_place, plan.b_step, tiling.panel_width)
            turn = function.minimum(divide_up(column, tiling.panel_width), last_turn)
            c = function.offset(block.c, row * plan.columns + column, element)
            reading = (a, plan.a_row, a_step, b, b_step, block.depth)
            prefetching = (function.offset(ahead, turn * ahead_panel, element), ahead_step)
            writing = (c, plan.columns, width - (vectors - 1) * lanes, block.accumulate)
            function.call(outer_tile(function, tiling, rows, vectors), VOID, *reading, *prefetching, *writing)


def _choose_prefetch(
    function: Function, tiling: Tiling, plan: Plan, block: _Block, a: Value, rows_done: Value
) -> tuple[Value, Value, Value, Value]:
    """Return where a row of tiles starts to prefetch, and how that moves: each step, each panel, and up to which."""
    start = function.variable(function.offset(a, TILE_ROWS * plan.a_row, tiling.element))
    step, panel = function.variable(TILE_ROWS), function.variable(0)  # The next rows of A, when they are one run.
    with function.when(plan.a_row != block.depth):  # Otherwise one of them for each panel.
        step.set(1)
        panel.set(plan.a_row)
    with function.when(plan.a_step != 1):  # The next cache line of each step of a transposed A.
        start.set(function.offset(a, ROW_GROUP * plan.a_row, tiling.element))
        step.set(plan.a_step)
        panel.set(0)
    with function.when(plan.prefetched_columns != 0):  # This tile's share of the next panel of B.
        column = tiling.panel_width + divide_up(rows_done, TILE_ROWS) * plan.prefetched_columns
        start.set(function.offset(block.b, column * plan.b_column, tiling.element))
        step.set(plan.prefetched_columns)
    panels, last_panel = divide_up(block.columns, tiling.panel_width), function.variable(TILE_ROWS - 1)
    with function.when((plan.prefetched_depth != 0) & ~block.is_last):  # Its share of the next block: B's, then A's.
        share = plan.prefetched_depth * panels
        done, b_shares = divide_up(rows_done, TILE_ROWS) * share, round_up(plan.b_step, share)
        next_b = function.offset(block.b, (plan.b_step + done) * block.depth, tiling.element)
        next_a = function.offset(a, (plan.a_step + done - b_shares) * block.depth - rows_done, tiling.element)
        start.set(function.select(done < b_shares, next_b, next_a))
        step.set(function.select(done < b_shares + plan.a_step, plan.prefetched_depth, 0))
        panel.set(step.get() * block.depth)
        last_panel.set(panels)
    with function.when(streams_b(plan)):  # The same columns of the next block of B.
        start.set(function.offset(block.b, block.depth * plan.b_step, tiling.element))
        step.set(plan.b_step)
        panel.set(tiling.panel_width)
        last_panel.set(panels)
    return start.get(), step.get(), panel.get(), last_panel.get()


def _position(tiling: Tiling, b: Value) -> Value:
    """What a pointer into a B that is a formula stands for."""
    return b.function.cast(b, I64) // tiling.element.bytes


def _sweep_dots(function: Function, tiling: Tiling, plan: Plan, block: _Block, scratch: Value) -> None:
    element, is_formula = tiling.element, plan.fetch != 0
    with function.when(is_formula & (block.rows == 1)):
        sizes = _position(tiling, block.b), block.depth, block.columns
        function.call(plan.dot, VOID, plan.b_arguments, *sizes, block.a, block.c, block.accumulate)
    with function.otherwise():
        # Every row meets a few columns of B before the next few are fetched.
        stride = function.select((block.rows <= tiling.dot_rows) & ~is_formula, block.columns, 4 * DOT_COLUMNS)
        b_column = function.select(is_formula, round_up(block.depth, tiling.lanes), plan.b_column)
        with blocks(0, block.columns, stride) as (column, columns):
            b = function.offset(block.b, column * plan.b_column, element)
            with function.when(is_formula):
                sizes = _position(tiling, b), block.depth, columns
                function.call(plan.fetch, VOID, plan.b_arguments, *sizes, scratch, b_column)
            with blocks(0, block.rows, tiling.dot_rows) as (row, rows):
                a = function.offset(block.a, row * plan.a_row, element)
                c = function.offset(block.c, row * plan.columns + column, element)
                reading = (a, plan.a_row, function.select(is_formula, scratch, b), b_column, block.depth, columns)
                function.call(dot_tile(function, rows), VOID, *reading, c, plan.columns, block.accumulate)


def _write_pack_once(module: Module, tiling: Tiling) -> None:
    """Pack a block of B into scratch, unless an earlier task of this call left it there."""
    function = module.function("pack_once", VOID, [POINTER, POINTER, POINTER, I64, I64])
    shared, scratch, b, depth, columns = function.arguments
    plan = Plan.load(shared)
    address = function.cast(scratch, I64)
    bucket = function.binary("udiv", address, SCRATCH_BYTES) & (_VISITOR_WORDS - 1)
    visitor = function.offset(shared, PLAN_WORDS + bucket, I64)
    header = [(function.offset(scratch, index, I64), word) for index, word in enumerate((b, depth, columns))]
    with function.when(function.atomic_load(I64, visitor, "monotonic") == address):
        matches = [function.load(word.type, place) == word for place, word in header]
        with function.when(matches[0] & matches[1] & matches[2]):
            function.return_()
    with function.otherwise():
        function.atomic_store(address, visitor, "monotonic")
    for place, word in header:
        function.store(word, place)
    packed, element = function.offset(scratch, _HEADER_BYTES), tiling.element
    with function.when(plan.fetch == 0):
        function.call("pack", VOID, packed, b, plan.b_step, plan.b_column, depth, columns)
        function.return_()
    with blocks(0, columns, tiling.panel_width) as (column, width):
        sizes = _position(tiling, function.offset(b, column * plan.b_column, element)), depth, width
        panel = function.offset(packed, column * depth, element)
        with function.when(plan.b_step == 1):
            staging, stride = function.offset(scratch, SCRATCH_BYTES // 2), round_up(depth, tiling.lanes)
            function.call(plan.fetch, VOID, plan.b_arguments, *sizes, staging, stride)
            function.call("pack", VOID, panel, staging, 1, stride, depth, width)
        with function.otherwise():
            function.call(plan.fetch, VOID, plan.b_arguments, *sizes, panel, tiling.panel_width)


def _write_finish(module: Module) -> None:
    """Run the epilogue, if there is one, on a rectangle of one product."""
    function = module.function("finish", VOID, [POINTER, I64, I64, I64, I64, I64])
    shared, product, row_begin, row_end, column_begin, column_end = function.arguments
    plan = Plan.load(shared)
    with function.when(plan.epilogue == 0):
        function.return_()
    with function.when(plan.is_flipped != 0):
        first = product * plan.columns
        function.call(plan.epilogue, VOID, plan.epilogue_arguments, first + column_begin, first + column_end, 0, 1)
    with function.otherwise():
        rows = product * plan.rows + row_begin, product * plan.rows + row_end
        function.call(plan.epilogue, VOID, plan.epilogue_arguments, *rows, column_begin, column_end)


def _write_sum_task(module: Module, tiling: Tiling) -> None:
    """Add up the slices of a band of rows of one product, and finish it."""
    part = begin_part(module, 2, pointer_count=2, name="sum_task")
    function, (shared, partial), (rows, (product, _)) = part.function, part.pointers, part.ranges
    plan = Plan.load(shared)
    size = plan.rows * plan.columns
    result = function.offset(plan.c, product * size, tiling.element)
    slices = function.offset(partial, product * plan.slices * size, tiling.element)
    add_slices(tiling, result, slices, plan.slices, size, (rows[0] * plan.columns, rows[1] * plan.columns))
    function.call("finish", VOID, shared, product, *rows, 0, plan.columns)
