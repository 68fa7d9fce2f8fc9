"""Lower reductions, in two stages where that lets threads share one."""

from __future__ import annotations

from typing import Any

from pliant.compiler.lowering.formulas import Formula, Writer
from pliant.core.primitive import Index
from pliant.primitives.reductions import Reduction
from pliant.primitives.views import replaced
from pliant.sizes.arithmetic import ceiling_divide, minimum
from pliant.sizes.expression import Extent, product

# A block of the first stage has about this many elements.
_BLOCK_ELEMENTS = 8192
# Each block leaves a row of totals, which should be little beside the rows that it has read.
_FEWEST_ROWS = 64
# The rows in a block where each is reduced along other axes too, and has an unknown length.
_ROWS_OF_UNKNOWN_LENGTH = 8


def lower_reduction(writer: Writer, primitive: Reduction, operand: Formula, axes: tuple[int, ...]) -> Formula:
    """A reduction over the leading axis has no other loop to share out, so a long one first reduces blocks of rows."""
    shape = operand.shape
    axes = tuple(axis for axis in axes if shape[axis] != 1)
    if axes and all(size == 1 for size in shape[: axes[0]]):
        length, rows = shape[axes[0]], _rows_per_block(product(shape[axes[0] + 1 :]), len(axes))
        if not isinstance(length, int) or length > 2 * rows:
            operand, axes = _block_totals(writer, primitive, operand, axes, rows), axes[:1]
    result = primitive.infer(operand.type, axes=axes)
    return writer.formula(*result, lambda index: primitive.element(index, operand, axes=axes))


def _rows_per_block(row_length: Extent, axis_count: int) -> int:
    if isinstance(row_length, int):
        return max(_BLOCK_ELEMENTS // max(row_length, 1), _FEWEST_ROWS if axis_count == 1 else 1)
    return _FEWEST_ROWS if axis_count == 1 else _ROWS_OF_UNKNOWN_LENGTH


def _block_totals(writer: Writer, primitive: Reduction, operand: Formula, axes: tuple[int, ...], rows: int) -> Formula:
    """The reduction of each block of `rows` along the first of `axes`, stored."""
    length = operand.shape[axes[0]]

    def total(index: Index) -> Any:
        start = index[axes[0]] * rows
        return primitive.combine_range(index, operand, axes, start, minimum(start + rows, length))

    shape = replaced(primitive.infer(operand.type, axes=axes).shape, axes[0], ceiling_divide(length, rows))
    totals = writer.formula(shape, operand.dtype, total)
    writer.settle(totals)
    return totals
