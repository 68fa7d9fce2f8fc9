"""Mapped tensors: jagged tensors whose batch no axis shows, so that each has the shape of one row.

A dense batch is one without a jagged axis. This module hides and shows the batch, and cuts out and joins single rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.core.types import Shape
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing
from pliant.jagged.size import JaggedSize
from pliant.jagged.tensor import JaggedTensor
from pliant.primitives.views import expand, reordered, reshape, sorting_order, take_slice
from pliant.sizes import require_equal


def mapped(batch: Tensor, root: Level) -> JaggedTensor:
    """The rows of a dense `batch`."""
    return JaggedTensor(batch, Packing(root, (None,)))


def for_each_row(x: Tensor, root: Level) -> JaggedTensor:
    """`x`, which may be the same for all rows, as a mapped tensor."""
    return x if isinstance(x, JaggedTensor) else mapped(expand(x, shape=(root.total(), *x.shape)), root)


def packing_of_rows(shape: Shape, root: Level) -> Packing:
    """The packing for rows of `shape`, with the jagged axes nested in their order."""
    packing = Packing(root, (None,))
    for axis, size in enumerate(shape):
        if isinstance(size, JaggedSize):
            packing = packing.extended(axis, size)
    return packing


def with_batch_shown(x: JaggedTensor) -> Tensor:
    """The inverse of mapping: a dense or jagged tensor whose first axis is the batch."""
    level, axes = x._packing
    if not level.depth:
        return x._values
    tensors, structure = JaggedTensor(x._values, Packing(level, (0, *(axis + 1 for axis in axes[1:]))))._flatten()
    # That gives the levels a root which the user's code knows as a batch.
    return structure.unflatten(tensors)


def one_row(x: JaggedTensor, row: int, shape: Shape) -> Tensor:
    """A view of a row whose shape is known."""
    level, (_, *packed) = x._packing
    order = [*packed, *x._packing.dense_axes(x.ndim)]
    start, count = row, math.prod(shape[axis] for axis in packed)
    if packed:
        start = read_number(level.spans(0)[row], 0)
    block = take_slice(x._values, axis=0, start=start, length=count, step=1)
    return reordered(reshape(block, shape=tuple(shape[axis] for axis in order)), sorting_order(order))


def eager_row(x: JaggedTensor, row: int) -> Tensor:
    """`one_row` for a tensor whose lengths are at hand."""
    shape = tuple(size.level.lengths()[row].item() if isinstance(size, JaggedSize) else size for size in x.shape)
    return one_row(x, row, shape)


def as_block(row: Tensor, jagged_axes: Sequence[int]) -> Tensor:
    """A row as its part of the values of a mapped tensor that has these jagged axes."""
    dense = [axis for axis in range(row.ndim) if axis not in jagged_axes]
    count = math.prod(row.shape[axis] for axis in jagged_axes)
    return reordered(row, [*jagged_axes, *dense]).reshape(count, *(row.shape[axis] for axis in dense))


def from_blocks(values: Tensor, shape: Shape, root: Level) -> JaggedTensor:
    """The mapped tensor whose rows have `shape`, from their blocks one after another."""
    packing = packing_of_rows(shape, root)
    for own, size in zip(values.shape, packing.values_shape(shape)):
        require_equal(own, size, "vmap: the rows hold {} entries, not {}", own, size)
    return JaggedTensor(values, packing)
