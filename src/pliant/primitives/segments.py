"""Primitives over segments: consecutive runs along the first axis, cut by a vector of offsets.

Offsets are int64, start at 0, never decrease, and end at the length of that axis. Their makers have checked that.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from pliant import scalar
from pliant.core import dtypes
from pliant.core.contract import FLAG, REAL_KINDS, SIZE, Conditions, OneOf, Signature, have_ranks, same_sizes
from pliant.core.primitive import RESULT, Index, Operand, Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.primitives.creation import full
from pliant.primitives.elementwise import cast, convert
from pliant.primitives.indexing import COMBINERS, gather, indices_in_range
from pliant.primitives.reductions import identity_of
from pliant.primitives.scans import as_lines, running_sum
from pliant.primitives.views import concatenate, reshape, take_slice
from pliant.scalar import Element
from pliant.scalar.pairs import from_parts, parts_of
from pliant.sizes.expression import Extent, Symbol
from pliant.sizes.scope import equality_margin


def starts_of(offsets: Tensor) -> Tensor:
    """Where each segment starts."""
    return take_slice(offsets, axis=0, start=0, length=offsets.shape[0] - 1, step=1)


def stops_of(offsets: Tensor) -> Tensor:
    """Where each segment ends."""
    return take_slice(offsets, axis=0, start=1, length=offsets.shape[0] - 1, step=1)


def lengths_of(offsets: Tensor) -> Tensor:
    """The length of each segment."""
    return stops_of(offsets) - starts_of(offsets)


def segment_offsets(lengths: Tensor) -> Tensor:
    """The offsets of segments that have these lengths."""
    steps = concatenate(full(shape=(1,), value=0, dtype=dtypes.int64), lengths, axis=0)
    return reshape(running_sum(as_lines(steps, 0), reverse=False), shape=tuple(steps.shape))


def is_offset_vector(offsets: TensorType) -> Conditions:
    """Offsets are a vector, with one entry more than there are segments."""
    yield have_ranks([offsets], 1)
    yield offsets.shape[0] - 1


def cuts(offsets: Tensor, total: int) -> Iterator[Tensor]:
    """`offsets` cut `total` positions into segments."""
    for place, end in ((0, 0), (offsets.shape[0] - 1, total)):
        yield take_slice(offsets, axis=0, start=place, length=1, step=1) == end
    yield starts_of(offsets) <= stops_of(offsets)


class OverSegments(Primitive):
    """A primitive of a tensor and of the offsets that cut its first axis."""

    def requires(self, x: TensorType, offsets: TensorType, **_: object) -> Conditions:
        yield len(x.shape) > 0
        yield from is_offset_vector(offsets)

    def requires_of_elements(self, x: Tensor, offsets: Tensor, **_: object) -> Iterator[Tensor]:
        yield from cuts(offsets, x.shape[0])


class SegmentIds(Primitive):
    """For each of the `total` positions, the segment that holds it."""

    signature = Signature("i", total=SIZE)
    jagged_rule = "segment_ids"
    is_differentiable = False

    def requires(self, offsets: TensorType, *, total: Extent) -> Conditions:
        yield from is_offset_vector(offsets)

    def requires_of_elements(self, offsets: Tensor, *, total: int) -> Iterator[Tensor]:
        yield from cuts(offsets, total)

    def infer(self, offsets: TensorType, *, total: Extent) -> TensorType:
        return TensorType((total,), dtypes.int64)

    def evaluate(self, offsets: np.ndarray, *, total: int) -> np.ndarray:
        return np.repeat(np.arange(len(offsets) - 1, dtype=np.int64), offsets[1:] - offsets[:-1])


class SegmentReduce(OverSegments):
    """The entries of each segment combined into one. An empty segment gives the identity of `combiner`."""

    jagged_rule = "segment_reduce"

    def infer(self, x: TensorType, offsets: TensorType, *, combiner: str) -> TensorType:
        return TensorType((offsets.shape[0] - 1, *x.shape[1:]), x.dtype)

    def evaluate(self, x: np.ndarray, offsets: np.ndarray, *, combiner: str) -> np.ndarray:
        result = np.full((len(offsets) - 1, *x.shape[1:]), identity_of(combiner, x.dtype), x.dtype)
        is_filled = offsets[1:] > offsets[:-1]
        if len(x):
            result[is_filled] = COMBINERS[combiner].reduceat(x, offsets[:-1][is_filled], 0, x.dtype)
        return result

    def has_element(self, x: TensorType, offsets: TensorType, *, combiner: str) -> bool:
        return combiner == "add" or not x.dtype.is_complex

    def element(self, index: Index, x: Operand, offsets: Operand, *, combiner: str) -> Element:
        start, stop = (scalar.as_index(offsets[(index[0] + step,)]) for step in (0, 1))
        entry = Symbol("r", start, stop - 1)
        return from_parts(*(scalar.reduce_over(combiner, entry, part) for part in parts_of(x[(entry, *index[1:])])))


class Spread(Primitive):
    """`per_segment[ids]`, where `ids` are those of `offsets`. Unlike a gather's, its derivative needs no scatter."""

    signature = Signature("Tii")
    jagged_rule = "spread"

    def requires(self, per_segment: TensorType, ids: TensorType, offsets: TensorType) -> Conditions:
        yield len(per_segment.shape) > 0 and have_ranks([ids, offsets], 1, 1)
        yield equality_margin(per_segment.shape[0] + 1, offsets.shape[0])

    def requires_of_elements(self, per_segment: Tensor, ids: Tensor, offsets: Tensor) -> Iterator[Tensor]:
        yield from indices_in_range(per_segment, [ids])
        yield from cuts(offsets, ids.shape[0])

    def infer(self, per_segment: TensorType, ids: TensorType, offsets: TensorType) -> TensorType:
        return gather.infer(per_segment, ids)

    def evaluate(self, per_segment: np.ndarray, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return gather.evaluate(per_segment, ids)

    def reads(self, position: int, count: int) -> Collection[int]:
        return (2,)

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, per_segment: TensorType, ids: TensorType, offsets: Tensor
    ) -> Tensor:
        return segment_reduce(convert(grad, dtypes.computation_dtype(grad.dtype)), offsets, "add")

    def element(self, index: Index, per_segment: Operand, ids: Operand, offsets: Operand) -> Element:
        return gather.element(index, per_segment, ids)


def spread(per_segment: Tensor, offsets: Tensor, total: int) -> Tensor:
    """Each entry of `per_segment`, repeated at every position of its segment."""
    return _spread(per_segment, segment_ids(offsets, total=total), offsets)


class SegmentSum(SegmentReduce):
    """`SegmentReduce` with the combiner `add`."""

    signature = Signature("Ti", combiner=OneOf("add"))

    def reads(self, position: int, count: int) -> Collection[int]:
        return (1,)

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, x: TensorType, offsets: Tensor, *, combiner: str
    ) -> Tensor:
        return spread(grad, offsets, x.shape[0])


class SegmentExtremum(SegmentReduce):
    """`SegmentReduce` with the combiner `maximum` or `minimum`. Equal winners share the gradient."""

    signature = Signature("Ti", REAL_KINDS, combiner=OneOf("maximum", "minimum"))

    def reads(self, position: int, count: int) -> Collection[int]:
        return (0, 1, RESULT)

    def derivative(
        self, position: int, grad: Tensor, result: Tensor, x: Tensor, offsets: Tensor, *, combiner: str
    ) -> Tensor:
        wins = cast((x == spread(result, offsets, x.shape[0])) | (x != x), dtype=grad.dtype)
        winners = spread(segment_reduce(wins, offsets, "add"), offsets, x.shape[0])
        return spread(grad, offsets, x.shape[0]) / winners * wins


class SegmentRunningMaximum(Primitive):
    """The running maximum along the first axis, or back along it, which restarts wherever `ids` changes."""

    signature = Signature("Ti", REAL_KINDS, reverse=FLAG)
    is_differentiable = False

    def requires(self, x: TensorType, ids: TensorType, *, reverse: bool) -> Conditions:
        yield len(x.shape) > 0
        yield from same_sizes(x.shape[:1], ids.shape)

    def infer(self, x: TensorType, ids: TensorType, *, reverse: bool) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray, ids: np.ndarray, *, reverse: bool) -> np.ndarray:
        result = x.copy()
        peaks, ids = (result[::-1], ids[::-1]) if reverse else (result, ids)
        # Each pass doubles how far back a maximum reaches, so Python runs a logarithmic number of steps.
        reach = 1
        while (is_inside := ids[reach:] == ids[:-reach]).any():
            mask = is_inside.reshape(-1, *(1,) * (x.ndim - 1))
            np.maximum(peaks[reach:], peaks[:-reach], out=peaks[reach:], where=mask)
            reach *= 2
        return result


segment_running_maximum = SegmentRunningMaximum("segment_running_maximum")
segment_ids = SegmentIds("segment_ids")
_spread = Spread("spread")
_segment_sum = SegmentSum("segment_sum")
_segment_extremum = SegmentExtremum("segment_extremum")


def segment_reduce(x: Tensor, offsets: Tensor, combiner: str) -> Tensor:
    """The sum (`add`), `maximum` or `minimum` of each segment."""
    return (_segment_sum if combiner == "add" else _segment_extremum)(x, offsets, combiner=combiner)
