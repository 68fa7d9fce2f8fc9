"""Rules for operands whose batch is hidden, where a primitive already has a way to keep parts of its input apart.

The rows are laid end to end along the first axis, as more segments, or side by side, as more images or groups.
"""

from __future__ import annotations

from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.core.types import Shape
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing
from pliant.jagged.size import JaggedSize
from pliant.jagged.tensor import JaggedTensor, pack_fully, wrap
from pliant.primitives.convolution import convolution_filters, transposed_convolution
from pliant.primitives.creation import full
from pliant.primitives.indexing import gather
from pliant.primitives.segments import starts_of
from pliant.primitives.views import concatenate, take_slice, update_slice
from pliant.sizes import prove, sym_max


def _hidden_batch(op: str, inputs: Sequence[Tensor]) -> Packing:
    """The batch of operands that show no level but, at most, a jagged first axis."""
    packings = [x._packing for x in inputs if isinstance(x, JaggedTensor)]
    if not packings or any(packing.axes not in ((None,), (None, 0)) for packing in packings):
        raise unsupported(op, "this op has no meaning for these jagged dimensions")
    return packings[0].outer(1)


def _end_to_end(x: Tensor, packing: Packing) -> Tensor:
    return pack_fully(x, packing, x.ndim)


def _joined_offsets(offsets: Tensor, segments: Packing, entries: Level) -> Tensor:
    """The offsets of the `segments` of all rows, among the `entries` of all rows."""
    starts = _end_to_end(starts_of(offsets), segments) + segments.level.inherit(entries.offsets(), 0)
    return concatenate(starts, full(shape=(1,), value=entries.total(), dtype=dtypes.int64), axis=0)


@rule("true_positions")
def _true_positions(primitive: Primitive, mask: Tensor, *, count: int) -> Tensor:
    batch = _hidden_batch(primitive.name, [mask])
    entries, kept = batch.extended(0, mask.shape[0]), batch.extended(0, count)
    found = primitive(_end_to_end(mask, entries), count=kept.level.total())
    return wrap(gather(entries.level.positions(1), found), kept)


@rule("segment_ids")
def _segment_ids(primitive: Primitive, offsets: Tensor, *, total: int) -> Tensor:
    batch = _hidden_batch(primitive.name, [offsets])
    entries, segments = batch.extended(0, total), batch.extended(0, offsets.shape[0] - 1)
    ids = primitive(_joined_offsets(offsets, segments, entries.level), total=entries.level.total())
    return wrap(gather(segments.level.positions(1), ids), entries)


@rule("segment_reduce")
def _segment_reduce(primitive: Primitive, x: Tensor, offsets: Tensor, *, combiner: str) -> Tensor:
    batch = _hidden_batch(primitive.name, [x, offsets])
    entries, segments = batch.extended(0, x.shape[0]), batch.extended(0, offsets.shape[0] - 1)
    joined = _joined_offsets(offsets, segments, entries.level)
    return wrap(primitive(_end_to_end(x, entries), joined, combiner=combiner), segments)


@rule("spread")
def _spread(primitive: Primitive, per_segment: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
    return gather(per_segment, ids)


@rule("attention")
def _attention(primitive: Primitive, *inputs: Tensor, causal: bool) -> tuple[Tensor, ...]:
    query, key, value, query_offsets, key_offsets, scale, *of_queries = inputs
    if scale._is_wrapper:
        raise unsupported(primitive.name, "the scale cannot differ from row to row")
    batch = _hidden_batch(primitive.name, inputs)
    queries, keys, segments = (batch.extended(0, n) for n in (query.shape[0], key.shape[0], key_offsets.shape[0] - 1))
    results = primitive(
        *map(_end_to_end, (query, key, value), (queries, keys, keys)),
        _joined_offsets(query_offsets, segments, queries.level),
        _joined_offsets(key_offsets, segments, keys.level),
        scale,
        *(_end_to_end(x, queries) for x in of_queries),
        causal=causal,
    )
    return tuple(map(wrap, results, (queries, keys, keys) if of_queries else (queries, queries)))


@rule("convolution_filters")
def convolve_rows(primitive: Primitive, first: Tensor, second: Tensor, *, groups: int, **params: Shape) -> Tensor:
    """Any of the three convolution primitives, on operands that have no jagged axis."""
    batch = _hidden_batch(primitive.name, [first, second])
    if any(isinstance(size, JaggedSize) for x in (first, second) for size in x.shape[1:]):
        raise unsupported(primitive.name, "the channels and the images of this op cannot be jagged")
    if primitive is not convolution_filters and not second._is_wrapper:
        images = batch.extended(0, first.shape[0])
        return wrap(primitive(_end_to_end(first, images), second, groups=groups, **params), images)
    if isinstance(first.shape[0], JaggedSize) or isinstance(second.shape[0], JaggedSize):
        raise unsupported(primitive.name, "rows that have filters of their own must have equally many images")
    count = batch.level.total()
    # A convolution needs at least one group.
    padded = sym_max(count, 1)

    def side_by_side(x: Tensor) -> Tensor:
        """The rows as further channels, or as further filters."""
        rows = pack_fully(x, batch, x.ndim)
        if not prove(count >= 1):
            rows = update_slice(rows.new_zeros(padded, *x.shape), rows, axis=0, start=0, step=1, combiner="replace")
        return rows.flatten(0, 1) if x.ndim == 2 else rows.transpose(0, 1).flatten(1, 2)

    if primitive is transposed_convolution:
        channels, *image = params["size"]
        params = {**params, "size": (padded * channels, *image)}
    result = primitive(side_by_side(first), side_by_side(second), groups=groups * padded, **params)
    if primitive is convolution_filters:
        rows = result.unflatten(0, (padded, second.shape[1]))
    else:
        channels = channels if primitive is transposed_convolution else second.shape[0]
        rows = result.unflatten(1, (padded, channels)).transpose(0, 1).contiguous()
    return wrap(take_slice(rows, axis=0, start=0, length=count, step=1), batch)
