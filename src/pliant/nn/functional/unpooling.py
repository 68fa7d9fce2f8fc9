"""The partial inverses of max pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pliant.core import dtypes
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.eager.device_calls import on_one_device
from pliant.nn.functional.spatial import Ints, Slide, slides, spatial_sizes
from pliant.nn.functional.window_reductions import (
    planes,
)
from pliant.ops.arguments import expect_tensor, sizes_of
from pliant.ops.autocast import autocasting
from pliant.ops.selecting.indexing import checked_index
from pliant.ops.selecting.scattering import coordinates_along
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, where
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.views import expand, reshape
from pliant.sizes import require, require_shape


def _unpooled_sizes(
    op: str, axes: list[Slide], counts: Sequence[int], output_size: Sequence[int] | None
) -> tuple[int, ...]:
    natural = tuple((count - 1) * axis.stride + axis.taps - 2 * axis.padding for axis, count in zip(axes, counts))
    sizes = natural if output_size is None else sizes_of((output_size,))
    if len(sizes) not in (len(axes), len(axes) + 2):
        raise ValueError(f"{op}: output_size must have {len(axes)} or {len(axes) + 2} entries, but is {output_size}")
    sizes = sizes[-len(axes) :]
    for axis, size, usual in zip(axes, sizes, natural):
        template = op + ": the output size {} must not be negative, and must lie within a stride of {}"
        require((size >= 0) & (abs(size - usual) < axis.stride), template, sizes, natural, error=ValueError)
    return sizes


def _max_unpool(
    rank: int, input: Tensor, indices: Tensor, geometry: Sequence[Any], output_size: Sequence[int] | None
) -> Tensor:
    op, (kernel_size, stride, padding) = f"max_unpool{rank}d", geometry
    axes = slides(op, rank, kernel_size, kernel_size if stride is None else stride, padding, 1)
    sizes = _unpooled_sizes(op, axes, spatial_sizes(op, input, rank), output_size)
    template = op + ": the indices {} must have the input's shape {}"
    require_shape(expect_tensor(op, indices, "indices").shape, input.shape, template)
    leading, axis = tuple(input.shape[:-rank]), input.ndim - rank
    positions = checked_index(op, planes(indices, rank), axis, math.prod(sizes), False, RuntimeError)
    zeros = full(shape=(*leading, math.prod(sizes)), value=0, dtype=input.dtype)
    values, coordinates = planes(input, rank), coordinates_along(positions, axis)
    if state.grad_enabled and input.requires_grad:
        # Overlapping windows can name one position twice. Only the last write stays, so only it has a gradient.
        order = expand(iota(length=positions.shape[axis]), shape=tuple(positions.shape))
        last = scatter(convert(zeros, dtypes.int64), order, *coordinates, combiner="replace")
        values = where(gather(last, *coordinates) == order, values, values.detach())
    return reshape(scatter(zeros, values, *coordinates, combiner="replace"), shape=(*leading, *sizes))


@on_one_device
def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with the results of `max_pool1d` put back at their indices."""
    return _max_unpool(1, input, indices, (kernel_size, stride, padding), output_size)


@autocasting
def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with the results of `max_pool2d` put back at their indices."""
    return _max_unpool(2, input, indices, (kernel_size, stride, padding), output_size)


@autocasting
def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with the results of `max_pool3d` put back at their indices."""
    return _max_unpool(3, input, indices, (kernel_size, stride, padding), output_size)
