"""The layers as PyTorch has them in its top namespace, where their arguments or results are not `functional`'s."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pliant.core.dtypes import computation_dtype
from pliant.core.tensor import Tensor
from pliant.nn import functional
from pliant.ops.arguments import sizes_of
from pliant.ops.reducing.statistics import var_mean
from pliant.primitives.elementwise import convert
from pliant.sizes import require_equal

_INTERPOLATIONS = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


def _statistics(x: Tensor, axes: Sequence[int], eps: float, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal of the standard deviation."""
    wide = convert(x, computation_dtype(x.dtype))
    variance, mean = var_mean(wide, tuple(axes), keepdim=keepdim, correction=0)
    return convert(mean, x.dtype), convert((variance + eps).rsqrt(), x.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """`nn.functional.layer_norm`."""
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)


def native_layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`layer_norm`, and the mean and the reciprocal standard deviation that it used."""
    result = functional.layer_norm(input, normalized_shape, weight, bias, eps)
    axes = range(-len(sizes_of((normalized_shape,))), 0)
    mean, scale = _statistics(input.detach(), axes, eps, keepdim=True)
    return result, mean.masked_fill(mean.new_full((), math.prod(input.shape[axes[0] :])) == 0, 0), scale


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """`nn.functional.group_norm`."""
    return functional.group_norm(input, num_groups, weight, bias, eps)


def native_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`group_norm`, and the mean and the reciprocal standard deviation of each group of each sample."""
    template = "native_group_norm: shape {} does not have N={} times C={} times HxW={} elements"
    require_equal(input.numel(), N * C * HxW, template, tuple(input.shape), N, C, HxW)
    result = functional.group_norm(input, group, weight, bias, eps)
    return result, *_statistics(input.reshape(N, group, C // group * HxW), [2], eps, keepdim=False)


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`nn.functional.batch_norm`, with the weight and the bias first."""
    return functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm`, and the batch's mean and reciprocal standard deviation, which outside training are empty."""
    result = functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if not training:
        return result, input.new_zeros(0), input.new_zeros(0)
    return result, *_statistics(input.detach(), (0, *range(2, input.ndim)), eps, keepdim=False)


def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`nn.functional.instance_norm`, with the weight and the bias first."""
    return functional.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    """`nn.functional.grid_sample`, with the modes as numbers: bilinear, nearest, bicubic; zeros, border, reflection."""
    if interpolation_mode not in range(3) or padding_mode not in range(3):
        raise RuntimeError(f"grid_sampler: the modes must be 0, 1 or 2, not {interpolation_mode} and {padding_mode}")
    modes = _INTERPOLATIONS[interpolation_mode], _PADDINGS[padding_mode]
    return functional.grid_sample(input, grid, *modes, align_corners)


grid_sampler_2d = grid_sampler_3d = grid_sampler


def constant_pad_nd(input: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    """`nn.functional.pad` with a constant."""
    return functional.pad(input, pad, value=value)


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """`nn.functional.dropout`."""
    return functional.dropout(input, p, train)


def alpha_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """`nn.functional.alpha_dropout`."""
    return functional.alpha_dropout(input, p, train)


def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """`nn.functional.embedding`, with the table first. A negative `padding_idx` stands for none."""
    padding = None if padding_idx < 0 else padding_idx
    return functional.embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
