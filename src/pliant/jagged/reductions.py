"""Rules for reductions."""

from __future__ import annotations

import math

from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule
from pliant.jagged.levels import Level
from pliant.jagged.scans import row_products
from pliant.jagged.tensor import JaggedTensor, pack, wrap
from pliant.primitives.reductions import Reduction
from pliant.primitives.segments import segment_reduce
from pliant.primitives.views import reordered, reshape


@rule("reduction")
def _reduce(primitive: Reduction, x: JaggedTensor, *, axes: tuple[int, ...]) -> Tensor:
    packing, rank = x._packing, x.ndim
    dense = packing.dense_axes(rank)
    own_axes = tuple(1 + dense.index(axis) for axis in axes if axis in dense)
    reduced = [axis for axis in packing.axes if axis in axes]
    if not reduced:
        return JaggedTensor(primitive(x._values, axes=own_axes), packing)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if len(reduced) == len(packing.axes):
        return reshape(primitive(x._values, axes=(0, *own_axes)), shape=tuple(shape))
    packing = packing.ending_with(primitive.name, reduced)
    outer = packing.outer(len(packing.axes) - len(reduced))
    values, offsets = pack(x, packing, rank), packing.level.spans(outer.level.depth)
    if own_axes and primitive.combiner in ("minimum", "maximum"):
        # One step, so that equal winners share the gradient evenly.
        values, count = _folded(values, own_axes)
        offsets = offsets * count
    elif own_axes:
        values = primitive(values, axes=own_axes)
    if primitive.combiner == "multiply":
        result = row_products(values, Level(outer.level, offsets=offsets, total=values.shape[0]))
    else:
        result = segment_reduce(values, offsets, primitive.combiner)
    return wrap(reshape(result, shape=(result.shape[0], *(shape[axis] for axis in outer.dense_axes(rank)))), outer)


def _folded(values: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, int]:
    """`values` with `axes` merged into the first, and by how much that has grown."""
    others = [axis for axis in range(1, values.ndim) if axis not in axes]
    shape = values.shape
    count = math.prod(shape[axis] for axis in axes)
    return reordered(values, [0, *axes, *others]).reshape(shape[0] * count, *(shape[a] for a in others)), count
