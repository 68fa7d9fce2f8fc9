"""Rules for scans and sorts. Along a jagged axis, each runs once over all values and restarts at every row."""

from __future__ import annotations

import math

from pliant.core import dtypes
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.elementwise import broadcast_packing
from pliant.jagged.levels import Level
from pliant.jagged.size import JaggedSize
from pliant.jagged.tensor import JaggedTensor, pack, pack_fully, wrap
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, copy, where, zero_where
from pliant.primitives.indexing import gather
from pliant.primitives.products import as_rows, swap_last
from pliant.primitives.scans import as_lines, recurrence, running_maximum, running_product, running_sum
from pliant.primitives.segments import segment_running_maximum, stops_of
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import concatenate, detach, expand, reshape, take_slice


def _restarting(primitive: Primitive, operands: list[Tensor], level: Level, reverse: bool) -> Tensor:
    """A scan of values along their first axis, within each row of `level`."""
    shape = tuple(operands[0].shape)
    if primitive is running_maximum:
        return segment_running_maximum(operands[0], level.ancestors(level.depth - 1), reverse=reverse)
    first = level.inherit(level.lengths() - 1, level.depth - 1) if reverse else 0
    restarts = reshape(level.positions(level.depth) == first, shape=(1, shape[0], 1))
    lines = [as_lines(operand, 0) for operand in operands]
    if primitive is running_sum:
        factors, terms = expand(convert(~restarts, lines[0].dtype), shape=tuple(lines[0].shape)), lines[0]
    else:
        factors = zero_where(restarts, lines[0])
        terms = zero_where(~restarts, lines[0]) if primitive is running_product else lines[1]
    result = reshape(recurrence(factors, terms, reverse=reverse), shape=shape)
    if primitive is not running_product or not result.dtype.is_inexact:
        return result
    # A zero factor restarts a recurrence, whereas a product in which zero meets infinity or NaN stays NaN.
    values = detach(operands[0])
    zeros, others = (
        _restarting(running_sum, [convert(flags, dtypes.int64)], level, reverse)
        for flags in (values == 0, ~values.isfinite())
    )
    return where((zeros > 0) & (others > 0), full(shape=(), value=math.nan, dtype=result.dtype), result)


def row_products(values: Tensor, level: Level) -> Tensor:
    """The product of the values in each row of `level`, as the last of its running products."""
    ones = full(shape=(1, *values.shape[1:]), value=1, dtype=values.dtype)
    running = concatenate(ones, _restarting(running_product, [values], level, False), axis=0)
    return gather(running, zero_where(level.lengths() == 0, stops_of(level.offsets())))


@rule("scan")
def _scan(primitive: Primitive, *inputs: Tensor, reverse: bool) -> Tensor:
    packing = broadcast_packing(inputs, 3)
    is_packed = 1 in packing.axes
    packing = packing.ending_with(primitive.name, [1]) if is_packed else packing
    operands = [pack_fully(x, packing, 3) for x in inputs]
    if is_packed:
        if not packing.level.depth:
            raise unsupported(primitive.name, "a scan cannot run across the rows of a jagged tensor")
        return wrap(_restarting(primitive, operands, packing.level, reverse), packing)
    axis = 1 + packing.dense_axes(3).index(1)
    result = primitive(*(as_lines(operand, axis) for operand in operands), reverse=reverse)
    return wrap(reshape(result, shape=tuple(operands[0].shape)), packing)


@rule("argsort")
def _argsort(primitive: Primitive, rows: JaggedTensor, *, count: int, descending: bool) -> Tensor:
    if 1 not in rows._packing.axes:
        order = primitive(as_rows(rows._values), count=count, descending=descending)
        return rows._rewrap(reshape(order, shape=(*rows._values.shape[:-1], count)))
    packing = rows._packing.ending_with("sort", [1])
    level, values = packing.level, pack(rows, packing, 2)
    total = level.total()
    lines = reshape(values, shape=(1, total)) if values.ndim == 1 else swap_last(values)
    # Sort all values at once. A second, stable sort by row then brings each row together again.
    by_value = primitive(lines, count=total, descending=descending)
    by_row = primitive(gather(level.ancestors(level.depth - 1), by_value), count=total, descending=False)
    order = gather(by_value, reshape(iota(length=lines.shape[0]), shape=(lines.shape[0], 1)), by_row)
    positions = gather(level.positions(level.depth), swap_last(order))
    result = wrap(reshape(positions, shape=tuple(values.shape)), packing)
    if isinstance(count, JaggedSize) and level.origin.stands_for(count.level):
        return result
    return copy(take_slice(result, axis=1, start=0, length=count, step=1))


@rule("search_sorted")
def _search_sorted(primitive: Primitive, rows: Tensor, values: Tensor, *, right: bool) -> Tensor:
    if isinstance(rows, JaggedTensor) and rows._packing.axes == (None,) and not any(map(is_jagged, values.shape)):
        batch = rows._packing
        stacks = (pack_fully(x, batch, 2) for x in (expand(rows, shape=(values.shape[0], rows.shape[1])), values))
        found = primitive(*map(as_rows, stacks), right=right)
        return wrap(reshape(found, shape=(batch.level.total(), *values.shape)), batch)
    if rows._is_wrapper or not isinstance(values, JaggedTensor) or rows.shape[0] != 1:
        raise unsupported("searchsorted", "only the values can be jagged, and only against one sorted vector")
    found = primitive(rows, values._values.reshape(1, values._values.numel()), right=right)
    return values._rewrap(reshape(found, shape=tuple(values._values.shape)))
