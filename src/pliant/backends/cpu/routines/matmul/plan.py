"""How one call of matmul is cut into blocks and tasks, decided at run time from its sizes and strides.

The order in which an element of C is summed is fixed by `method`, `depth_block` and `slices`, which never depend on
the thread count. The thread count only decides who computes which elements.
"""

from __future__ import annotations

from dataclasses import dataclass, fields

from pliant.backends.cpu.routines.arguments import Arguments
from pliant.backends.cpu.routines.matmul.tiles import ROW_GROUP, TILE_ROWS, Tiling
from pliant.backends.cpu.routines.tasks import useful_threads
from pliant.backends.cpu.target import CACHE_LINE_BYTES
from pliant.backends.llvm.builder import I64, POINTER, Function, Type, Value
from pliant.backends.llvm.builder.idioms import divide_up, load_words, round_up, store_words

# How B is read: packed into panels, in place by outer tiles, or in place by dot tiles.
PACKED, IN_PLACE, DOT = 0, 1, 2

# Where B is a formula, blocks of the depth start at multiples of this, and so never inside a group of packed values.
FORMULA_GRANULE = 128

# Work worth handing to another thread, in vector multiply-adds: about three microseconds.
_GRAIN = 16384
# The depth of a block for which `_runs_along_depth` holds. This one and the next share the second-level cache.
_RUN_DEPTH = 96
_SHARED_DOT_COLUMNS = 256
# A B that streams from memory is read in blocks of this many rows, or of this size if its rows are short.
_STREAM_DEPTH, _STREAM_BYTES = 32, 8 << 10


@dataclass
class Plan:
    """The words that the tasks of one call share. Strides are in elements, and `step` is the stride along the depth.

    The batch is `outer_batch` by `inner_batch` products. Each is cut into `slices` along the depth, whose partial
    results lie side by side at `c`, and each slice into `row_parts` by `column_parts` parts of `chunks` tasks.
    """

    a: Value
    b: Value
    c: Value
    epilogue: Value
    epilogue_arguments: Value
    fetch: Value
    dot: Value
    b_arguments: Value
    a_outer: Value
    a_inner: Value
    a_row: Value
    a_step: Value
    b_outer: Value
    b_inner: Value
    b_step: Value
    b_column: Value
    inner_batch: Value
    products: Value
    rows: Value
    columns: Value
    depth: Value
    is_flipped: Value
    method: Value
    depth_block: Value
    slices: Value
    slice_depth: Value
    pieces_per_task: Value
    row_parts: Value
    column_parts: Value
    chunks: Value
    chunk_rows: Value
    part_columns: Value
    part_rows: Value
    prefetched_columns: Value
    prefetched_depth: Value

    def store(self, record: Value) -> None:
        """Write the plan to `PLAN_WORDS` words of memory."""
        store_words(record, [getattr(self, field.name) for field in fields(self)])

    @classmethod
    def load(cls, record: Value) -> Plan:
        """Read a stored plan."""
        return cls(*load_words(record, [POINTER if field.name in _POINTER_FIELDS else I64 for field in fields(cls)]))


_POINTER_FIELDS = ("a", "b", "c", "epilogue", "epilogue_arguments", "fetch", "dot", "b_arguments")
PLAN_WORDS = len(fields(Plan))


def read_problem(words: Value, element: Type) -> Plan:
    """Start a plan from the routine's arguments, restated as the equal product that runs fastest."""
    function, arguments = words.function, Arguments(words)
    a, b, c = (arguments.array(element, 4) for _ in range(3))
    plan = Plan(*[function.constant(I64, 1)] * PLAN_WORDS)
    plan.a, plan.b, plan.c, plan.depth = a.data, b.data, c.data, a.sizes[3]
    plan.epilogue, plan.epilogue_arguments = arguments.word(POINTER), arguments.word(POINTER)
    plan.fetch, plan.b_arguments, plan.dot = (arguments.word(POINTER) for _ in range(3))
    plan.a_outer, plan.a_inner, plan.a_row, plan.a_step = a.strides
    plan.b_outer, plan.b_inner, plan.b_step, plan.b_column = b.strides
    outer_batch, inner_batch, plan.rows, plan.columns = c.sizes
    plan.inner_batch = _fold_batch(function, plan, inner_batch, plan.a_inner, plan.b_inner == 0)
    is_shared = (plan.b_outer == 0) & (plan.inner_batch == 1)
    plan.products = _fold_batch(function, plan, outer_batch, plan.a_outer, is_shared) * plan.inner_batch
    _flip_column(function, plan)
    return plan


def _fold_batch(function: Function, plan: Plan, size: Value, a_stride: Value, shares_b: Value) -> Value:
    """Treat products that share B as more rows of one product where A's strides allow. Return the size left."""
    plan.a_row = function.select(plan.rows == 1, a_stride, plan.a_row)
    folds = shares_b & (a_stride == plan.rows * plan.a_row)
    plan.rows = function.select(folds, plan.rows * size, plan.rows)
    return function.select(folds, 1, size)


def _flip_column(function: Function, plan: Plan) -> None:
    """Compute a single column as its transpose, a single row, which is the same memory and fills the vectors."""
    flips = (plan.columns == 1) & (plan.rows > 1) & (plan.fetch == 0)
    pairs = [("a", "b"), ("a_outer", "b_outer"), ("a_inner", "b_inner"), ("a_step", "b_step")]
    for left, right in [*pairs, ("a_row", "b_column"), ("rows", "columns")]:
        first, second = getattr(plan, left), getattr(plan, right)
        setattr(plan, left, function.select(flips, second, first))
        setattr(plan, right, function.select(flips, first, second))
    plan.is_flipped = function.cast(flips, I64)


def choose_blocks(function: Function, tiling: Tiling, plan: Plan) -> None:
    """Decide how B is read and how the depth is cut. No size may be zero."""
    element_bytes = tiling.element.bytes
    is_thin = (plan.rows <= 3 * tiling.dot_rows) | (plan.columns <= tiling.lanes // 2)
    repays_reduction = plan.depth >= function.minimum(plan.rows + 1, 4) * tiling.lanes
    by_dots = (plan.a_step == 1) & (plan.b_step == 1) & is_thin & repays_reduction
    b_bytes = plan.depth * plan.columns * element_bytes
    is_large = (plan.columns * element_bytes > 1024) & (b_bytes > 512 << 10)
    most_tiles = function.select((b_bytes <= 64 << 10) | is_large, 8, 4)
    in_place = (plan.b_column == 1) & (plan.rows <= most_tiles * TILE_ROWS)
    # Short, aligned rows are as good as packed already. Both ways add in one order, so the address changes no bits.
    is_aligned = (function.cast(plan.b, I64) | plan.b_step * element_bytes) & (tiling.target.vector_bytes - 1) == 0
    is_ready = _runs_along_depth(tiling, plan) & is_aligned & (plan.b_step <= 2 * tiling.panel_width)
    in_place, is_ready = (choice & (plan.fetch == 0) for choice in (in_place, is_ready))
    plan.method = function.select(by_dots, DOT, function.select(in_place | is_ready, IN_PLACE, PACKED))
    granule = function.select(plan.fetch == 0, tiling.lanes, FORMULA_GRANULE)

    # A deep product with a small result, such as a weight's gradient, is shared best along its depth.
    is_small = plan.products * plan.rows * plan.columns <= 1 << 16
    # Dot tiles share their columns instead if they have enough, so that each thread reads one run of memory.
    is_small = is_small & ~(by_dots & (plan.products * plan.columns >= _SHARED_DOT_COLUMNS))
    work = _work(tiling, plan)
    slices = function.constant(I64, 1)
    for count in (2, 4, 8, 16):
        is_worthwhile = is_small & (plan.depth >= 200 * count * count) & (work >= 4 * count * _GRAIN)
        slices = function.select(is_worthwhile, count, slices)
    plan.slice_depth = round_up(divide_up(plan.depth, slices), granule)
    plan.slices = divide_up(plan.depth, plan.slice_depth)

    # A transposed A takes a cache line for each step, and lines that lie pages apart share few cache sets.
    limit = function.select(plan.a_step == 1, 512, function.select(plan.a_step * element_bytes < 4096, 256, 128))
    limit = function.select(_runs_along_depth(tiling, plan), _RUN_DEPTH, limit)
    # A large B read in place is walked a few rows at a time, which the processor's prefetcher can follow.
    limit = function.select(in_place & is_large, _STREAM_DEPTH, limit)
    streamed = function.maximum(_STREAM_BYTES // element_bytes // plan.columns, _STREAM_DEPTH)
    limit = function.select(by_dots, 4096, function.select(streams_b(plan), streamed, limit))
    plan.depth_block = round_up(divide_up(plan.slice_depth, divide_up(plan.slice_depth, limit)), granule)


def streams_b(plan: Plan) -> Value:
    """Whether one row of tiles reads B where it lies, so that the time is that of memory, as for a cache of values."""
    return (plan.method == IN_PLACE) & (plan.rows <= TILE_ROWS)


def _block_bytes(tiling: Tiling) -> int:
    """About half of the second-level cache, which is larger where vectors are wider."""
    return (640 if tiling.target.vector_bytes == 64 else 256) << 10


def _runs_along_depth(tiling: Tiling, plan: Plan) -> Value:
    """Whether a block of the depth is one short run of memory in each operand, as in a weight's gradient."""
    is_dense = (plan.a_row == 1) & (plan.a_step <= 2 * plan.rows) & (plan.b_step <= 2 * plan.columns)
    run_bytes = (plan.a_step + plan.b_step) * _RUN_DEPTH * tiling.element.bytes
    is_short = (plan.a_step > 1) & (plan.b_step > 1) & (run_bytes <= _block_bytes(tiling))
    return (plan.rows > 8 * TILE_ROWS) & (plan.b_column == 1) & is_dense & is_short & (plan.fetch == 0)


def _work(tiling: Tiling, plan: Plan) -> Value:
    """Estimate the cost in vector multiply-adds, counting the passes over B and C too."""
    return plan.products * (plan.rows + 8) * divide_up(plan.columns, tiling.lanes) * (plan.depth + 8)


def choose_tasks(function: Function, tiling: Tiling, plan: Plan) -> Value:
    """Share the work among the threads, and return the number of tasks."""
    threads = useful_threads(_work(tiling, plan) // _GRAIN)
    pieces = plan.products * plan.slices
    sharers = divide_up(threads, pieces)
    plan.row_parts = _squarest_split(function, tiling, plan, sharers)
    plan.part_rows = round_up(divide_up(plan.rows, plan.row_parts), TILE_ROWS)

    widest = (_block_bytes(tiling) // tiling.element.bytes // plan.depth_block) & -tiling.panel_width
    widest = function.minimum(function.maximum(widest, tiling.panel_width), 2048)
    column_parts = round_up(divide_up(plan.columns, widest), sharers // plan.row_parts)
    unit = function.select(plan.method == DOT, CACHE_LINE_BYTES // tiling.element.bytes, tiling.panel_width)
    part_columns = round_up(divide_up(plan.columns, column_parts), unit)
    # With few rows and a large transposed B, a part is one panel, and its tiles prefetch the next, a few columns each.
    is_thin = (plan.method == PACKED) & (plan.rows <= 256) & (plan.b_step == 1) & (plan.a_step == 1)
    is_thin = is_thin & (plan.depth * plan.columns * tiling.element.bytes > 128 << 10)
    share = divide_up(tiling.panel_width * TILE_ROWS, plan.part_rows)
    share = function.minimum(share, CACHE_LINE_BYTES // tiling.element.bytes)
    plan.prefetched_columns = function.select(is_thin & (plan.fetch == 0), share, 0)
    plan.part_columns = function.select(is_thin, tiling.panel_width, part_columns)
    plan.column_parts = divide_up(plan.columns, plan.part_columns)

    # Short tasks even out the threads, and cost nothing while a thread can keep its packed block between them.
    keeps_block = (plan.slice_depth <= plan.depth_block) & ~is_thin
    short = function.maximum(4 * _GRAIN * tiling.lanes // (plan.part_columns * plan.depth_block), ROW_GROUP)
    chunks = divide_up(plan.part_rows, function.select(keeps_block, short, 1024))
    plan.chunk_rows = round_up(divide_up(plan.part_rows, chunks), ROW_GROUP)
    plan.chunks = divide_up(plan.part_rows, plan.chunk_rows)

    # While tiles work on one block of the depth, each prefetches an even share of both operands' next one.
    tile_rows = function.maximum(function.minimum(plan.part_rows, plan.chunk_rows) // TILE_ROWS - 1, 1)
    share = divide_up(plan.a_step + plan.b_step, tile_rows * divide_up(plan.part_columns, tiling.panel_width))
    share = function.minimum(share, CACHE_LINE_BYTES // tiling.element.bytes)
    plan.prefetched_depth = function.select(_runs_along_depth(tiling, plan), share, 0)

    plan.pieces_per_task = function.maximum(pieces // (threads * 8), 1)
    return divide_up(pieces, plan.pieces_per_task) * plan.row_parts * plan.column_parts * plan.chunks


def _squarest_split(function: Function, tiling: Tiling, plan: Plan, sharers: Value) -> Value:
    """Return the divisor of `sharers` to cut the rows by, the columns taking the rest, that costs a thread least."""
    best, least = function.variable(1), function.variable(2**62)
    with function.loop(1, sharers + 1) as count, function.when(sharers % count == 0):
        rows = round_up(divide_up(plan.rows, count), TILE_ROWS)
        columns = round_up(divide_up(plan.columns, sharers // count), tiling.panel_width)
        columns = function.minimum(columns, plan.columns)
        # The multiply-adds, and then reading A and packing B, which other threads repeat. Reading A is the dearer,
        # since each thread has usually just written its own share of the rows.
        cost = rows * columns + 24 * rows + 12 * columns
        best.set(function.select(cost <= least.get(), count, best.get()))
        least.set(function.minimum(cost, least.get()))
    return best.get()
