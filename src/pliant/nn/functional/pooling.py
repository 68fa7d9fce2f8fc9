"""Pooling and unpooling.

A box-shaped window is pooled one axis at a time, which costs the sum of its sides and not their product. The kinds of
pooling differ only in where the windows lie along an axis, which a `Windows` function says.
"""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pliant.autograd.large_calls import compiled_when_large
from pliant.core import dtypes
from pliant.core.dtypes import computation_dtype
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import along, as_float
from pliant.nn.functional.spatial import Slide, per_axis, slides, spatial_sizes
from pliant.ops.arguments import expect_tensor, require_shape, sizes_of
from pliant.ops.indexing import checked_index, gather_at
from pliant.ops.promotion import as_tensor_of, refuse_kinds
from pliant.ops.sampling import rand
from pliant.ops.scattering import coordinates_along, gather_along
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, where
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.reductions import reduce_max, reduce_min, reduce_sum
from pliant.primitives.views import expand, positions_of, replaced, reshape
from pliant.sizes import prove, require, sym_max

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices",
    "adaptive_max_pool2d",
    "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d",
    "adaptive_max_pool3d_with_indices",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool2d_with_indices",
    "fractional_max_pool3d",
    "fractional_max_pool3d_with_indices",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool1d_with_indices",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool3d",
    "max_pool3d_with_indices",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
]

Ints = int | Sequence[int]
# From a tensor, an axis and the value of absent taps: the windows along that axis, with their taps first.
Windows = Callable[[Tensor, int, Any], Tensor]

_NOWHERE = 2**63 - 1


def _widened(op: str, input: Tensor) -> Tensor:
    refuse_kinds(op, input.dtype, dtypes.BOOLEAN, dtypes.COMPLEX)
    return convert(input, computation_dtype(input.dtype))


def _over_taps(reduction: Any, taps: Tensor) -> Tensor:
    return reshape(reduction(taps, axes=(0,)), shape=tuple(taps.shape[1:]))


def _pooled(reduction: Any, input: Tensor, windows: Sequence[Windows], fill: Any) -> Tensor:
    # The last axis comes last: there a window reads with a stride, which is slower, and least is left to read.
    for axis, take in enumerate(windows, input.ndim - len(windows)):
        input = _over_taps(reduction, take(input, axis, fill))
    return input


def _planes(input: Tensor, rank: int) -> Tensor:
    """`input` with its spatial axes merged."""
    return reshape(input, shape=(*input.shape[:-rank], math.prod(input.shape[-rank:])))


def _maximum(op: str, input: Tensor, windows: Sequence[Windows], return_indices: bool) -> Any:
    """The largest element of each window, and on request its position in its plane. Only it gets a gradient."""
    values, rank = _widened(op, input), len(windows)
    lowest = -math.inf if values.dtype.is_inexact else int(np.iinfo(values.dtype.numpy).min)
    if not return_indices and not (state.grad_enabled and input.requires_grad):
        return convert(_pooled(reduce_max, values, windows, lowest), input.dtype)
    # The least key wins a tie: the first of equal numbers, or the last NaN.
    best, positions = values.detach(), positions_of(tuple(input.shape[-rank:]))
    keys, nowhere = where(best == best, positions, ~positions), as_tensor_of(_NOWHERE, dtypes.int64)
    for axis, take in enumerate(windows, input.ndim - rank):
        taps = take(best, axis, lowest)
        best = _over_taps(reduce_max, taps)
        keys = _over_taps(reduce_min, where((taps == best) | (taps != taps), take(keys, axis, _NOWHERE), nowhere))
    # A dilated window can miss the input altogether.
    is_found = keys != nowhere
    indices = where(keys < 0, ~keys, keys) * is_found
    chosen = gather_along(_planes(values, rank), input.ndim - rank, _planes(indices, rank))
    result = convert(where(is_found, reshape(chosen, shape=tuple(best.shape)), best), input.dtype)
    return (result, indices) if return_indices else result


def _product_of_vectors(vectors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.mul, (along(vector, axis, len(vectors)) for axis, vector in enumerate(vectors)))


# Windows that slide.


def _sliding(slide: Slide, count: Any) -> Windows:
    return lambda tensor, axis, fill: slide.windows(tensor, axis, count, fill)


def _pool_slides(op: str, rank: int, kernel_size: Ints, stride: Any, padding: Ints, dilation: Ints = 1) -> list[Slide]:
    has_no_stride = stride is None or (isinstance(stride, tuple | list) and not stride)
    axes = slides(op, rank, kernel_size, kernel_size if has_no_stride else stride, padding, dilation)
    for axis in axes:
        template = op + ": the padding {} must be at most half of the kernel size {}"
        require(2 * axis.padding <= axis.taps, template, axis.padding, axis.taps)
    return axes


@compiled_when_large
def _max_pool(rank: int, input: Tensor, geometry: Sequence[Any], ceil_mode: bool, return_indices: bool) -> Any:
    op = f"max_pool{rank}d"
    axes = zip(_pool_slides(op, rank, *geometry), spatial_sizes(op, input, rank))
    windows = [_sliding(axis, axis.window_count(op, size, ceil_mode)) for axis, size in axes]
    return _maximum(op, input, windows, return_indices)


def _tap_counts(slide: Slide, size: Any, count: Any, count_include_pad: bool) -> Tensor:
    """How many taps of each window count. Those that `ceil_mode` lets overhang the padding never do."""
    starts = iota(length=count) * slide.stride - slide.padding
    margin = slide.padding if count_include_pad else 0
    return (starts + slide.taps).clamp(max=size + margin) - starts.clamp(min=-margin)


@compiled_when_large
def _avg_pool(
    rank: int, input: Tensor, geometry: Sequence[Any], ceil_mode: bool, count_include_pad: bool, divisor: Any = None
) -> Tensor:
    op = f"avg_pool{rank}d"
    sizes, axes = spatial_sizes(op, input, rank), _pool_slides(op, rank, *geometry)
    counts = [axis.window_count(op, size, ceil_mode) for axis, size in zip(axes, sizes)]
    total = _pooled(reduce_sum, _widened(op, input), list(map(_sliding, axes, counts)), 0)
    if divisor is not None:
        require(divisor != 0, op + ": divisor_override must not be zero")
    elif not ceil_mode and (count_include_pad or all(prove(axis.padding == 0) for axis in axes)):
        divisor = math.prod(axis.taps for axis in axes)
    else:
        divisor = _product_of_vectors([_tap_counts(*axis, count_include_pad) for axis in zip(axes, sizes, counts)])
    return convert(total.div(divisor, rounding_mode=None if input.dtype.is_inexact else "trunc"), input.dtype)


def _lp_pool(rank: int, input: Tensor, power: float, kernel_size: Ints, stride: Any, ceil_mode: bool) -> Tensor:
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


# Windows that adapt to the size of the input.


def _adaptive_bounds(size: Any, count: Any) -> tuple[Tensor, Tensor]:
    """Where each of `count` windows that cover `size` elements starts and stops."""
    window, parts = iota(length=count), sym_max(count, 1)
    return window * size // parts, ((window + 1) * size + parts - 1) // parts


def _adaptive(size: Any, count: Any) -> Windows:
    if prove(count > 0) and prove(size % count == 0):
        return _sliding(Slide(size // count, size // count, 0, 1), count)
    starts, stops = _adaptive_bounds(size, count)
    longest = (size - 1) // sym_max(count, 1) + 2
    positions = starts + reshape(iota(length=longest), shape=(longest, 1))

    def take(tensor: Tensor, axis: int, fill: Any) -> Tensor:
        taps = gather_at(tensor, {axis: positions.clamp(max=size - 1)}).movedim(axis, 0)
        is_inside = reshape(positions < stops, shape=(longest, *replaced((1,) * tensor.ndim, axis, count)))
        return where(is_inside, taps, as_tensor_of(fill, tensor.dtype))

    return take


def _adaptive_axes(op: str, rank: int, input: Tensor, output_size: Any) -> list[tuple[Any, Any]]:
    """The input's and the output's size along each spatial axis. An output size of `None` is the input's."""
    sizes = spatial_sizes(op, input, rank)
    if isinstance(output_size, tuple | list) and len(output_size) == rank:
        output_size = [size if count is None else count for size, count in zip(sizes, output_size)]
    return list(zip(sizes, per_axis(op, "output_size", output_size, rank, least=0)))


@compiled_when_large
def _adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor:
    op = f"adaptive_avg_pool{rank}d"
    axes, values = _adaptive_axes(op, rank, input, output_size), as_float(op, input)
    if all(prove(count == 1) for _, count in axes):
        return input.mean(tuple(range(-rank, 0)), keepdim=True)
    total = _pooled(reduce_sum, values, [_adaptive(*axis) for axis in axes], 0)
    lengths = [stops - starts for starts, stops in (_adaptive_bounds(*axis) for axis in axes)]
    return convert(total / _product_of_vectors(lengths), input.dtype)


@compiled_when_large
def _adaptive_max_pool(rank: int, input: Tensor, output_size: Any, return_indices: bool) -> Any:
    op = f"adaptive_max_pool{rank}d"
    windows = [_adaptive(*axis) for axis in _adaptive_axes(op, rank, input, output_size)]
    return _maximum(op, input, windows, return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:
    """The means of windows that divide an input [N, C, L] into `output_size` nearly equal parts."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """The means of windows that divide an input [N, C, H, W] into `output_size` nearly equal parts."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: Any) -> Tensor:
    """The means of windows that divide an input [N, C, D, H, W] into `output_size` nearly equal parts."""
    return _adaptive_avg_pool(3, input, output_size)


def adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """The largest elements of the windows of `adaptive_avg_pool1d`, and on request their indices."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """The largest elements of the windows of `adaptive_avg_pool2d`, and on request their indices."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """The largest elements of the windows of `adaptive_avg_pool3d`, and on request their indices."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


# Windows at random intervals.


def _fractional(size: Any, taps: Any, count: Any, samples: Tensor) -> Windows:
    """Windows whose starts step by a fraction, rounded down from a phase that `samples` gives for each channel."""
    step = as_tensor_of(size - taps, samples.dtype) / as_tensor_of(sym_max(count - 1, 1), samples.dtype)
    window, phase = iota(length=count), samples.unsqueeze(-1)
    starts = ((window + phase) * step).long() - (phase * step).long()
    starts = where(window == count - 1, as_tensor_of(size - taps, dtypes.int64), starts.clamp(0, size - taps))

    def take(tensor: Tensor, axis: int, fill: Any) -> Tensor:
        spread = (*samples.shape, *replaced((1,) * tensor.ndim, axis, count)[samples.ndim :])
        first = expand(reshape(starts, shape=spread), shape=replaced(tuple(tensor.shape), axis, count))
        positions = first + along(iota(length=taps), 0, tensor.ndim + 1)
        return gather(tensor, *replaced(tuple(coordinates_along(first, axis)), axis, positions))

    return take


def _fractional_max_pool(
    rank: int, input: Tensor, kernel_size: Ints, output_size: Any, ratio: Any, return_indices: bool, samples: Any
) -> Any:
    op = f"fractional_max_pool{rank}d"
    sizes, dtype = spatial_sizes(op, input, rank), as_float(op, input).dtype
    if output_size is None:
        ratios = tuple(ratio) if isinstance(ratio, tuple | list) else (ratio,) * rank
        if ratio is None or len(ratios) != rank:
            raise ValueError(f"{op}: expected output_size, or an output_ratio of one or {rank} numbers; got {ratio}")
        output_size = [math.trunc(size * share) for size, share in zip(sizes, ratios)]
    shape = (math.prod(input.shape[: -rank - 1]), input.shape[-rank - 1], rank)
    samples = rand(shape, dtype=dtype) if samples is None else convert(samples.detach(), dtype)
    require_shape(samples.shape, shape, op + ": _random_samples has shape {}, but must have {}")
    phases = reshape(samples, shape=(*input.shape[:-rank], rank)).unbind(-1)
    kernel, counts = per_axis(op, "kernel_size", kernel_size, rank), per_axis(op, "output_size", output_size, rank, 0)
    for size, taps, count in zip(sizes, kernel, counts):
        template = op + ": {} windows of size {} do not fit in a size of {}; ask for a smaller output"
        require(sym_max(count, 1) + taps - 1 <= size, template, count, taps, size)
    # In two dimensions the first sample is for the width, as in PyTorch.
    windows = list(map(_fractional, sizes, kernel, counts, phases[::-1] if rank == 2 else phases))
    return _maximum(op, input, windows, return_indices)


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


def _with_indices(pool: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    """The form of `pool` that returns the indices whatever `return_indices` says."""
    signature = inspect.signature(pool)

    @functools.wraps(pool)
    def form(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return pool(**signature.bind(*args, **kwargs).arguments | {"return_indices": True})

    form.__name__ = form.__qualname__ = pool.__name__ + "_with_indices"
    form.__doc__ = f"`{pool.__name__}`, always with the indices."
    return form


max_pool1d_with_indices = _with_indices(max_pool1d)
max_pool2d_with_indices = _with_indices(max_pool2d)
max_pool3d_with_indices = _with_indices(max_pool3d)
adaptive_max_pool1d_with_indices = _with_indices(adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = _with_indices(adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = _with_indices(adaptive_max_pool3d)
fractional_max_pool2d_with_indices = _with_indices(fractional_max_pool2d)
fractional_max_pool3d_with_indices = _with_indices(fractional_max_pool3d)


# Unpooling.


def _unpooled_sizes(op: str, axes: list[Slide], counts: Sequence[Any], output_size: Any) -> tuple[Any, ...]:
    natural = tuple((count - 1) * axis.stride + axis.taps - 2 * axis.padding for axis, count in zip(axes, counts))
    sizes = natural if output_size is None else sizes_of((output_size,))
    if len(sizes) not in (len(axes), len(axes) + 2):
        raise ValueError(f"{op}: output_size must have {len(axes)} or {len(axes) + 2} entries, but is {output_size}")
    sizes = sizes[-len(axes) :]
    for axis, size, usual in zip(axes, sizes, natural):
        template = op + ": the output size {} must not be negative, and must lie within a stride of {}"
        require((size >= 0) & (abs(size - usual) < axis.stride), template, sizes, natural, error=ValueError)
    return sizes


def _max_unpool(rank: int, input: Tensor, indices: Tensor, geometry: Sequence[Any], output_size: Any) -> Tensor:
    op, (kernel_size, stride, padding) = f"max_unpool{rank}d", geometry
    axes = slides(op, rank, kernel_size, kernel_size if stride is None else stride, padding, 1)
    sizes = _unpooled_sizes(op, axes, spatial_sizes(op, input, rank), output_size)
    template = op + ": the indices {} must have the input's shape {}"
    require_shape(expect_tensor(op, indices, "indices").shape, input.shape, template)
    leading, axis = tuple(input.shape[:-rank]), input.ndim - rank
    positions = checked_index(op, _planes(indices, rank), axis, math.prod(sizes), False, RuntimeError)
    zeros = full(shape=(*leading, math.prod(sizes)), value=0, dtype=input.dtype)
    values, coordinates = _planes(input, rank), coordinates_along(positions, axis)
    if state.grad_enabled and input.requires_grad:
        # Overlapping windows can name one position twice. Only the last write stays, so only it has a gradient.
        order = expand(iota(length=positions.shape[axis]), shape=tuple(positions.shape))
        last = scatter(convert(zeros, dtypes.int64), order, *coordinates, combiner="replace")
        values = where(gather(last, *coordinates) == order, values, values.detach())
    return reshape(scatter(zeros, values, *coordinates, combiner="replace"), shape=(*leading, *sizes))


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
