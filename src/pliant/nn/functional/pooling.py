"""Pooling over windows of a given size that slide at a fixed stride."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large
from pliant.nn.functional.operands import as_float
from pliant.nn.functional.spatial import Ints, Slide, per_axis, slides, spatial_sizes
from pliant.nn.functional.window_reductions import (
    maximum,
    pooled,
    product_of_vectors,
    sliding,
    with_indices,
)
from pliant.ops.autocast import autocasting
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert, where
from pliant.primitives.reductions import reduce_sum
from pliant.sizes import prove, require


def _pool_slides(
    op: str, rank: int, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints = 1
) -> list[Slide]:
    if stride is None or (isinstance(stride, tuple | list) and not stride):
        stride = kernel_size
    axes = slides(op, rank, kernel_size, stride, padding, dilation)
    for axis in axes:
        template = op + ": the padding {} must be at most half of the kernel size {}"
        require(2 * axis.padding <= axis.taps, template, axis.padding, axis.taps)
    return axes


@compiled_when_large
def _max_pool(rank: int, input: Tensor, geometry: Sequence[Any], ceil_mode: bool, return_indices: bool) -> Any:
    op = f"max_pool{rank}d"
    axes = zip(_pool_slides(op, rank, *geometry), spatial_sizes(op, input, rank))
    windows = [sliding(axis, axis.window_count(op, size, ceil_mode)) for axis, size in axes]
    return maximum(op, input, windows, return_indices)


def _tap_counts(slide: Slide, size: int, count: int, count_include_pad: bool) -> Tensor:
    """How many taps of each window count. Those that `ceil_mode` lets overhang the padding never do."""
    starts = iota(length=count) * slide.stride - slide.padding
    margin = slide.padding if count_include_pad else 0
    return (starts + slide.taps).clamp(max=size + margin) - starts.clamp(min=-margin)


@compiled_when_large
def _avg_pool(
    rank: int,
    input: Tensor,
    geometry: Sequence[Any],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | Tensor | None = None,
) -> Tensor:
    op = f"avg_pool{rank}d"
    sizes, axes = spatial_sizes(op, input, rank), _pool_slides(op, rank, *geometry)
    counts = [axis.window_count(op, size, ceil_mode) for axis, size in zip(axes, sizes)]
    # A sum of narrower integers would wrap around.
    values = input if input.dtype is dtypes.int64 else as_float(op, input)
    total = pooled(reduce_sum, values, list(map(sliding, axes, counts)), 0)
    if divisor is not None:
        require(divisor != 0, op + ": divisor_override must not be zero")
    elif not ceil_mode and (count_include_pad or all(prove(axis.padding == 0) for axis in axes)):
        divisor = math.prod(axis.taps for axis in axes)
    else:
        divisor = product_of_vectors([_tap_counts(*axis, count_include_pad) for axis in zip(axes, sizes, counts)])
    return convert(total.div(divisor, rounding_mode=None if input.dtype.is_inexact else "trunc"), input.dtype)


def _lp_pool(rank: int, input: Tensor, power: float, kernel_size: Ints, stride: Ints | None, ceil_mode: bool) -> Tensor:
    op = f"lp_pool{rank}d"
    require(power != 0, op + ": norm_type must not be zero", error=ValueError)
    if abs(power) == math.inf:
        sign = 1 if power > 0 else -1
        return sign * _max_pool(rank, sign * input.abs(), (kernel_size, stride, 0, 1), ceil_mode, False)
    mean = _avg_pool(rank, as_float(op, input) ** power, (kernel_size, stride, 0), ceil_mode, True)
    total = mean * math.prod(per_axis(op, "kernel_size", kernel_size, rank))
    # The root is infinitely steep at zero, where the gradient is taken to be zero.
    return convert(where(total == 0, total.detach(), total) ** (1 / power), input.dtype)


def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of an input [N, C, L]. The stride defaults to the kernel size."""
    return _avg_pool(1, input, (kernel_size, stride, padding), ceil_mode, count_include_pad)


def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of an input [N, C, H, W]. The stride defaults to the kernel size."""
    return _avg_pool(2, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override)


@autocasting
def avg_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of an input [N, C, D, H, W]. The stride defaults to the kernel size."""
    return _avg_pool(3, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override)


def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window of an input [N, C, L], and on request its index in its channel."""
    return _max_pool(1, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window of an input [N, C, H, W], and on request its index in its channel."""
    return _max_pool(2, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


@autocasting
def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window of an input [N, C, D, H, W], and on request its index in its channel."""
    return _max_pool(3, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def lp_pool1d(
    input: Tensor, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
) -> Tensor:
    """The `norm_type`-th root of the sum of those powers over each window of an input [N, C, L]."""
    return _lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool2d(
    input: Tensor, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
) -> Tensor:
    """The `norm_type`-th root of the sum of those powers over each window of an input [N, C, H, W]."""
    return _lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool3d(
    input: Tensor, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
) -> Tensor:
    """The `norm_type`-th root of the sum of those powers over each window of an input [N, C, D, H, W]."""
    return _lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode)


max_pool1d_with_indices = with_indices(max_pool1d)
max_pool2d_with_indices = with_indices(max_pool2d)
max_pool3d_with_indices = with_indices(max_pool3d)
