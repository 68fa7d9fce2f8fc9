"""How a program is cut up for a few threads with caches and vector units."""

from __future__ import annotations

from pliant.backends.cpu.routines import ROUTINES
from pliant.backends.llvm.builder import F32, F64, I8, I64
from pliant.compiler.contraction import Contraction
from pliant.compiler.cost import arithmetic_cost
from pliant.compiler.kernel_ir import Block, Kernel, Launch, Stage, Step, extent_of, loop_variable
from pliant.compiler.launches import joined
from pliant.compiler.loops import reindexed
from pliant.core import dtypes
from pliant.graph.ir import Node
from pliant.scalar.expression import Scalar, computed_in, walk
from pliant.sizes.arithmetic import floor_divide, remainder
from pliant.sizes.expression import Extent, product

# The routines' element for each dtype that any of them serves.
ELEMENTS = {dtypes.bool: I8, dtypes.int64: I64, dtypes.float32: F32, dtypes.float64: F64}

# A block of a reduction's first stage has about this many elements.
_BLOCK_ELEMENTS = 8192
# Each block leaves a row of totals, which should be little beside the rows that it has read.
_FEWEST_ROWS = 64
# The rows in a block where each is reduced along other axes too, and has an unknown length.
_ROWS_OF_UNKNOWN_LENGTH = 8
# An epilogue is vectorised along the columns, so there should be a vector's worth of them.
_FEWEST_COLUMNS = 8
# A leading loop this short cannot be shared evenly between threads.
_SHORTEST_SHARED_LOOP = 64
# Into how many parts a scatter's rows are cut, if their bytes are a multiple of the key. Each part reads all the
# indices again, and needs whole pairs of cache lines.
_COLUMN_PARTS = {1024: 4, 256: 2}
_MOST_STAGES = 16
_MEMORY_COST = 8
# Stands in for the length of a loop whose bounds are read from memory.
_TYPICAL_SEGMENT = 32


class CpuSchedule:
    """The CPU's answers to `compiler.schedule.Schedule`."""

    has_matrix_units = False

    def has_routine(self, node: Node) -> bool:
        routine = ROUTINES.get(node.primitive.name)
        return routine is not None and ELEMENTS.get(node.inputs[0].dtype) in routine.elements

    def rows_per_block(self, shape: tuple[Extent, ...], axes: tuple[int, ...]) -> int | None:
        # A reduction over the leading axis has no other loop to share out, so a long one first reduces blocks of rows.
        if any(size != 1 for size in shape[: axes[0]]):
            return None
        length, row_length = shape[axes[0]], product(shape[axes[0] + 1 :])
        if isinstance(row_length, int):
            rows = max(_BLOCK_ELEMENTS // max(row_length, 1), _FEWEST_ROWS if len(axes) == 1 else 1)
        else:
            rows = _FEWEST_ROWS if len(axes) == 1 else _ROWS_OF_UNKNOWN_LENGTH
        return rows if not isinstance(length, int) or length > 2 * rows else None

    def takes_epilogue(self, step: Contraction) -> bool:
        columns = extent_of(step.column)
        return not isinstance(columns, int) or columns >= _FEWEST_COLUMNS

    def form_launches(self, block: Block) -> None:
        steps: list[Step] = []
        for step in block.steps:
            if not isinstance(step, Kernel):
                steps.append(step)
                continue
            launch, last = _launch_of(_with_shareable_rows(_by_columns(step))), steps[-1] if steps else None
            if isinstance(last, Launch) and len(last.stages) < _MOST_STAGES and (both := joined(last, launch)):
                steps[-1] = both
            else:
                steps.append(launch)
        block.steps = steps


def _launch_of(kernel: Kernel) -> Launch:
    rows = kernel.extents[0]
    # An ordered loop is one row, and so one thread's.
    return (
        Launch(1, [Stage(kernel, rows)]) if kernel.variables[0] in kernel.ordered else Launch(rows, [Stage(kernel, 1)])
    )


def _by_columns(kernel: Kernel) -> Kernel:
    """A scatter of rows, with a first loop over parts of the columns. Threads can share that, and keep the order."""
    columns = kernel.extents[-1]
    if len(kernel.variables) != 2 or kernel.ordered != {kernel.variables[0]} or not isinstance(columns, int):
        return kernel
    (row, column), itemsize = kernel.variables, kernel.stores[0].value.dtype.itemsize
    for multiple, count in _COLUMN_PARTS.items():
        if columns and columns * itemsize % multiple == 0:
            part, within = loop_variable("i", count), loop_variable("i", columns // count)
            return reindexed(kernel, (part, row, within), {column: part * (columns // count) + within})
    return kernel


def _with_shareable_rows(kernel: Kernel) -> Kernel:
    """`kernel` with its first two loops as one, if the first alone may be too short."""
    outer = kernel.extents[0]
    if (
        len(kernel.variables) > 2
        and not kernel.ordered
        and not (isinstance(outer, int) and outer >= _SHORTEST_SHARED_LOOP)
    ):
        # The leading size may be a batch of one. Its division runs outside the innermost loop.
        first, second, *rest = kernel.variables
        if isinstance(outer, int) or not isinstance(extent_of(second), int) or len(rest) > 1:
            both = loop_variable("i", outer * extent_of(second))
            values = {first: floor_divide(both, extent_of(second)), second: remainder(both, extent_of(second))}
            return reindexed(kernel, (both, *rest), values)
    return kernel


def _work(nodes: list[Scalar]) -> int:
    return arithmetic_cost(nodes) + _MEMORY_COST * sum(node.op == "load" for node in nodes)


def _inner_iterations(scalar: Scalar) -> Extent:
    """How often the innermost term of a reduction is evaluated."""
    if scalar.op != "reduce":
        return 1
    start, stop = scalar.bounds
    length = stop - start
    if any(computed_in(length)) or not isinstance(start, int):
        length = _TYPICAL_SEGMENT
    return length * _inner_iterations(scalar.operands[0])


def work_per_row(kernel: Kernel) -> Extent:
    """The cost of one iteration of a kernel's first loop."""
    work: Extent = _work(kernel.scalars) + _MEMORY_COST * len(kernel.stores)
    for scalar in kernel.scalars:
        if scalar.op == "reduce":
            iterations = _inner_iterations(scalar)
            if isinstance(iterations, int) or iterations.symbols.isdisjoint(_loop_variables(kernel)):
                work = work + iterations * _work(walk(scalar))
    return work * product(kernel.extents[1:])


def _loop_variables(kernel: Kernel) -> list[object]:
    return [*kernel.variables, *(scalar.variable for scalar in kernel.scalars)]
