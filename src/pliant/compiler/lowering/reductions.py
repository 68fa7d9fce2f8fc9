"""Lower reductions, in two stages where that lets threads share one."""

from __future__ import annotations

from typing import Any

from pliant.compiler.lowering.formulas import Formula, Writer
from pliant.compiler.schedule import Schedule
from pliant.core.primitive import Index
from pliant.primitives.reductions import Reduction
from pliant.primitives.views import replaced
from pliant.sizes.arithmetic import ceiling_divide, minimum
from pliant.sizes.expression import Extent


def lower_reduction(
    writer: Writer, schedule: Schedule, primitive: Reduction, operand: Formula, axes: tuple[int, ...]
) -> Formula:
    """The reduction, of the totals of blocks of rows if the schedule asks for those."""
    axes = tuple(axis for axis in axes if operand.shape[axis] != 1)
    if axes and (rows := schedule.rows_per_block(operand.shape, axes)) is not None:
        operand, axes = _block_totals(writer, primitive, operand, axes, rows), axes[:1]
    result = primitive.infer(operand.type, axes=axes)
    return writer.formula(*result, lambda index: primitive.element(index, operand, axes=axes))


def _block_totals(
    writer: Writer, primitive: Reduction, operand: Formula, axes: tuple[int, ...], rows: Extent
) -> Formula:
    """The reduction of each block of `rows` along the first of `axes`, stored."""
    length = operand.shape[axes[0]]

    def total(index: Index) -> Any:
        start = index[axes[0]] * rows
        return primitive.combine_range(index, operand, axes, start, minimum(start + rows, length))

    shape = replaced(primitive.infer(operand.type, axes=axes).shape, axes[0], ceiling_divide(length, rows))
    totals = writer.formula(shape, operand.dtype, total)
    writer.settle(totals)
    return totals
