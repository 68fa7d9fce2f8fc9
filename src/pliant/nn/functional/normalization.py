"""Scale activations by their own statistics, or by running ones."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from pliant.autograd import no_grad
from pliant.core.dtypes import computation_dtype, float_limits
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, weighted
from pliant.nn.functional.operands import along, as_float, as_float_or_complex, expect_rank, matching
from pliant.nn.functional.padding import pad
from pliant.ops.arguments import expect_tensor, sizes_of
from pliant.ops.pointwise.logic import where
from pliant.ops.promotion import as_tensor_of, promote
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert
from pliant.sizes import require, require_shape


def _standardized(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `axes`, and the mean and the biased variance that it had."""
    mean = x.mean(axes, keepdim=True)
    centered = x - mean
    variance = (centered * centered).mean(axes, keepdim=True)
    return centered * (variance + eps).rsqrt(), mean, variance


def _scaled_and_shifted(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _parameter(op: str, name: str, tensor: Tensor | None, input: Tensor, shape: Sequence[int]) -> Tensor | None:
    """An optional weight, bias or statistic, checked and widened. With a 16-bit input it may be float32 already."""
    if tensor is None:
        return None
    if expect_tensor(op, tensor, name).dtype is not computation_dtype(input.dtype):
        tensor = matching(op, name, tensor, input.dtype)
    require_shape(tensor.shape, shape, f"{op}: '{name}' has shape {{}}, but this input needs one of shape {{}}")
    return tensor


def _per_channel(op: str, input: Tensor, **tensors: Tensor | None) -> list[Tensor | None]:
    """Optional vectors with one entry for each channel, shaped to broadcast against `input`."""
    checked = [_parameter(op, name, tensor, input, input.shape[1:2]) for name, tensor in tensors.items()]
    return [None if vector is None else along(vector, 1, input.ndim) for vector in checked]


def _trailing_axes(op: str, input: Tensor, normalized_shape: Sequence[int]) -> tuple[int, ...]:
    shape = sizes_of((normalized_shape,))
    require(len(shape) > 0, op + ": normalized_shape must have at least one size")
    require_shape(input.shape[-len(shape) :], shape, op + ": the input ends in sizes {}, but normalized_shape is {}")
    return tuple(range(input.ndim - len(shape), input.ndim))


@compiled_when_large(work=weighted(16))
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last dimensions, of sizes `normalized_shape`, mean 0 and variance 1; then scale and shift."""
    op = "layer_norm"
    x, axes = as_float(op, input), _trailing_axes(op, input, normalized_shape)
    shape = input.shape[axes[0] :]
    weight, bias = _parameter(op, "weight", weight, input, shape), _parameter(op, "bias", bias, input, shape)
    return convert(_scaled_and_shifted(_standardized(x, axes, eps)[0], weight, bias), input.dtype)


@compiled_when_large(work=weighted(16))
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide the last dimensions, of sizes `normalized_shape`, by their root mean square; then scale."""
    op = "rms_norm"
    x = as_float_or_complex(op, input)
    axes = _trailing_axes(op, input, normalized_shape)
    if weight is not None:
        weight = _parameter(op, "weight", convert(expect_tensor(op, weight, "weight"), x.dtype), x, x.shape[axes[0] :])
    eps = float(float_limits(x.dtype).eps) if eps is None else eps
    normalized = x * ((x * x).mean(axes, keepdim=True) + eps).rsqrt()
    return convert(_scaled_and_shifted(normalized, weight, None), input.dtype)


@compiled_when_large
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Give each group of channels of each sample mean 0 and variance 1; then scale and shift each channel."""
    op = "group_norm"
    expect_rank(op, "input", input, 2)
    x, channels = as_float(op, input), input.shape[1]
    require(num_groups > 0, "group_norm: the number of groups must be greater than 0, not {}", num_groups)
    require(channels % num_groups == 0, "group_norm: {} channels do not divide into {} groups", channels, num_groups)
    weight, bias = _per_channel(op, input, weight=weight, bias=bias)
    grouped = x.unflatten(1, (num_groups, channels // num_groups))
    normalized = _standardized(grouped, tuple(range(2, grouped.ndim)), eps)[0].flatten(1, 2)
    return convert(_scaled_and_shifted(normalized, weight, bias), input.dtype)


def _update_running(running: Tensor, statistic: Tensor, momentum: float, has_values: Tensor) -> None:
    """Move a running statistic towards the mean, over the samples, of `statistic`."""
    old = convert(running, statistic.dtype)
    new = (1 - momentum) * old + momentum * statistic.detach().mean((0, *range(2, statistic.ndim)))
    running.copy_(where(has_values, new, old))


def _channel_norm(
    op: str,
    input: Tensor,
    axes: tuple[int, ...] | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Normalise by the statistics over `axes` and update the running ones, or without `axes` by the running ones."""
    x = as_float(op, input)
    weight, bias = _per_channel(op, input, weight=weight, bias=bias)
    mean, variance = _per_channel(op, input, running_mean=running_mean, running_var=running_var)
    if axes is None:
        if mean is None or variance is None:
            raise RuntimeError(f"{op}: running_mean and running_var are needed unless the input's statistics are used")
        scale = _scaled_and_shifted((variance + eps).rsqrt(), weight, None)
        return convert(_scaled_and_shifted(x - mean, scale, bias), input.dtype)
    if (mean is None) != (variance is None):
        raise ValueError(f"{op}: give both running_mean and running_var, or neither")
    count = x._count(axes)
    template = op + ": expected more than 1 value per channel when training; use a larger input, or eval()"
    (ensure if isinstance(count, Tensor) else require)(count != 1, template, error=ValueError)
    normalized, mean, variance = _standardized(x, axes, eps)
    if running_mean is not None and running_var is not None:
        with no_grad():
            has_values = as_tensor_of(x.numel(), x.dtype) > 0
            count = as_tensor_of(count, x.dtype)
            _update_running(running_mean, mean, momentum, has_values)
            _update_running(running_var, variance * (count / (count - 1)), momentum, has_values)
    return convert(_scaled_and_shifted(normalized, weight, bias), input.dtype)


@compiled_when_large
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Give each channel of an `(N, C, ...)` input mean 0 and variance 1 over the batch; then scale and shift.

    Training uses the batch's statistics and moves the running ones towards them by `momentum`, in place. An empty
    batch leaves them as they are. Outside training the running statistics are used.
    """
    if expect_tensor("batch_norm", input).ndim < 2:
        require(input.numel() == 0, "batch_norm: the input must have shape (N, C, ...), not {}", tuple(input.shape))
        return input.clone()
    template = "batch_norm: eps must be positive in training, and never negative, but is {}"
    require(eps > 0 if training else eps >= 0, template, eps, error=ValueError)
    axes = (0, *range(2, input.ndim)) if training else None
    return _channel_norm("batch_norm", input, axes, running_mean, running_var, weight, bias, momentum, eps)


@compiled_when_large
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Like `batch_norm`, with statistics for each sample. The running ones follow their mean over the batch."""
    expect_rank("instance_norm", "input", input, 3 if use_input_stats else 2, error=ValueError)
    axes = tuple(range(2, input.ndim)) if use_input_stats else None
    return _channel_norm("instance_norm", input, axes, running_mean, running_var, weight, bias, momentum, eps)


@compiled_when_large
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """`input / (k + alpha * m) ** beta`, where `m` is the mean square over `size` neighbouring channels."""
    expect_rank("local_response_norm", "input", input, 3, error=ValueError)
    (x,), dtype = promote("local_response_norm", input, to_inexact=True)
    size = operator.index(size)
    require(size > 0, "local_response_norm: the size must be greater than 0, not {}", size)
    # PyTorch hands an empty input back as it is, which for integers shows in the dtype.
    if not input.dtype.is_inexact and input.numel() == 0:
        return input
    padded = pad(x * x, (0, 0) * (x.ndim - 2) + (size // 2, (size - 1) // 2))
    total = sum(padded.narrow(1, offset, x.shape[1]) for offset in range(size))
    # The mean square of integers is an integer.
    mean_square = total / size if input.dtype.is_inexact else total // size
    return convert(x / (k + alpha * mean_square) ** beta, dtype)
