"""Pooling to an output of a given size: the windows are placed to fit the input, evenly or at random."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large
from pliant.nn.functional.operands import along, as_float
from pliant.nn.functional.spatial import Ints, Slide, per_axis, per_dimension, spatial_sizes
from pliant.nn.functional.window_reductions import (
    Windows,
    maximum,
    pooled,
    product_of_vectors,
    sliding,
    with_indices,
)
from pliant.ops.autocast import autocasting
from pliant.ops.making.sampling import rand
from pliant.ops.promotion import as_tensor_of
from pliant.ops.selecting.indexing import gather_at
from pliant.ops.selecting.scattering import coordinates_along
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert, where
from pliant.primitives.indexing import gather
from pliant.primitives.reductions import reduce_sum
from pliant.primitives.views import expand, replaced, reshape
from pliant.sizes import prove, require, require_shape, sym_max

# Windows at even intervals.

# One size for all spatial dimensions, or one for each. `None` keeps the input's.
OutputSize = int | Sequence[int | None]


def _adaptive_bounds(size: int, count: int) -> tuple[Tensor, Tensor]:
    """Where each of `count` windows that cover `size` elements starts and stops."""
    window, parts = iota(length=count), sym_max(count, 1)
    return window * size // parts, ((window + 1) * size + parts - 1) // parts


def _adaptive(size: int, count: int) -> Windows:
    if prove(count > 0) and prove(size % count == 0):
        return sliding(Slide(size // count, size // count, 0, 1), count)
    starts, stops = _adaptive_bounds(size, count)
    longest = (size - 1) // sym_max(count, 1) + 2
    positions = starts + reshape(iota(length=longest), shape=(longest, 1))

    def take(tensor: Tensor, axis: int, fill: float) -> Tensor:
        taps = gather_at(tensor, {axis: positions.clamp(max=size - 1)}).movedim(axis, 0)
        is_inside = reshape(positions < stops, shape=(longest, *replaced((1,) * tensor.ndim, axis, count)))
        return where(is_inside, taps, as_tensor_of(fill, tensor.dtype))

    return take


def _adaptive_axes(op: str, rank: int, input: Tensor, output_size: OutputSize) -> list[tuple[int, int]]:
    """The input's and the output's size along each spatial axis. An output size of `None` is the input's."""
    sizes = spatial_sizes(op, input, rank)
    if isinstance(output_size, tuple | list) and len(output_size) == rank:
        output_size = [size if count is None else count for size, count in zip(sizes, output_size)]
    return list(zip(sizes, per_axis(op, "output_size", output_size, rank, least=0)))  # type: ignore[arg-type]


@compiled_when_large
def _adaptive_avg_pool(rank: int, input: Tensor, output_size: OutputSize) -> Tensor:
    op = f"adaptive_avg_pool{rank}d"
    axes, values = _adaptive_axes(op, rank, input, output_size), as_float(op, input)
    if all(prove(count == 1) for _, count in axes):
        return input.mean(tuple(range(-rank, 0)), keepdim=True)
    total = pooled(reduce_sum, values, [_adaptive(*axis) for axis in axes], 0)
    lengths = [stops - starts for starts, stops in (_adaptive_bounds(*axis) for axis in axes)]
    return convert(total / product_of_vectors(lengths), input.dtype)


@compiled_when_large
def _adaptive_max_pool(rank: int, input: Tensor, output_size: OutputSize, return_indices: bool) -> Any:
    op = f"adaptive_max_pool{rank}d"
    windows = [_adaptive(*axis) for axis in _adaptive_axes(op, rank, input, output_size)]
    return maximum(op, input, windows, return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of windows that divide an input [N, C, L] into `output_size` nearly equal parts."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of windows that divide an input [N, C, H, W] into `output_size` nearly equal parts."""
    return _adaptive_avg_pool(2, input, output_size)


@autocasting
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of windows that divide an input [N, C, D, H, W] into `output_size` nearly equal parts."""
    return _adaptive_avg_pool(3, input, output_size)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The largest elements of the windows of `adaptive_avg_pool1d`, and on request their indices."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The largest elements of the windows of `adaptive_avg_pool2d`, and on request their indices."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


@autocasting
def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The largest elements of the windows of `adaptive_avg_pool3d`, and on request their indices."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


# Windows at random intervals.


def _fractional(size: int, taps: int, count: int, samples: Tensor) -> Windows:
    """Windows whose starts step by a fraction, rounded down from a phase that `samples` gives for each channel."""
    step = as_tensor_of(size - taps, samples.dtype) / as_tensor_of(sym_max(count - 1, 1), samples.dtype)
    window, phase = iota(length=count), samples.unsqueeze(-1)
    starts = ((window + phase) * step).long() - (phase * step).long()
    starts = where(window == count - 1, as_tensor_of(size - taps, dtypes.int64), starts.clamp(0, size - taps))

    def take(tensor: Tensor, axis: int, fill: float) -> Tensor:
        spread = (*samples.shape, *replaced((1,) * tensor.ndim, axis, count)[samples.ndim :])
        first = expand(reshape(starts, shape=spread), shape=replaced(tuple(tensor.shape), axis, count))
        positions = first + along(iota(length=taps), 0, tensor.ndim + 1)
        return gather(tensor, *replaced(tuple(coordinates_along(first, axis)), axis, positions))

    return take


def _fractional_max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None,
    ratio: float | Sequence[float] | None,
    return_indices: bool,
    samples: Tensor | None,
) -> Any:
    op = f"fractional_max_pool{rank}d"
    sizes, dtype = spatial_sizes(op, input, rank), as_float(op, input).dtype
    if output_size is None:
        ratios = per_dimension(ratio, rank)
        if ratio is None or len(ratios) != rank:
            raise ValueError(f"{op}: expected output_size, or an output_ratio of one or {rank} numbers; got {ratio}")
        output_size = [math.trunc(size * share) for size, share in zip(sizes, ratios)]
    shape = (math.prod(input.shape[: -rank - 1]), input.shape[-rank - 1], rank)
    samples = rand(shape, dtype=dtype) if samples is None else convert(samples.detach(), dtype)
    # As in PyTorch, samples for a larger batch will do.
    samples = samples[: shape[0]] if samples.ndim == len(shape) else samples
    require_shape(samples.shape, shape, op + ": _random_samples has shape {}, but must have {}")
    phases = reshape(samples, shape=(*input.shape[:-rank], rank)).unbind(-1)
    kernel, counts = per_axis(op, "kernel_size", kernel_size, rank), per_axis(op, "output_size", output_size, rank, 0)
    for size, taps, count in zip(sizes, kernel, counts):
        template = op + ": {} windows of size {} do not fit in a size of {}; ask for a smaller output"
        require(sym_max(count, 1) + taps - 1 <= size, template, count, taps, size)
    # In two dimensions the first sample is for the width, as in PyTorch.
    windows = list(map(_fractional, sizes, kernel, counts, phases[::-1] if rank == 2 else phases))
    return maximum(op, input, windows, return_indices)


@autocasting
def fractional_max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """`max_pool2d` with windows at random intervals, so that the output has `output_size` or `output_ratio`."""
    return _fractional_max_pool(2, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


@autocasting
def fractional_max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    """`max_pool3d` with windows at random intervals, so that the output has `output_size` or `output_ratio`."""
    return _fractional_max_pool(3, input, kernel_size, output_size, output_ratio, return_indices, _random_samples)


adaptive_max_pool1d_with_indices = with_indices(adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = with_indices(adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = with_indices(adaptive_max_pool3d)
fractional_max_pool2d_with_indices = with_indices(fractional_max_pool2d)
fractional_max_pool3d_with_indices = with_indices(fractional_max_pool3d)
