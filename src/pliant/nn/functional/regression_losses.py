"""Losses that compare predicted values with target values."""

from __future__ import annotations

import math

from pliant.core.dtypes import DType, int64
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.eager.device_calls import on_one_device
from pliant.eager.large_calls import compiled_when_large
from pliant.nn.functional.loss_reduction import reduced, reduction_of
from pliant.nn.functional.operands import floats
from pliant.ops.arguments import expect_tensor
from pliant.ops.autocast import autocasting
from pliant.ops.pointwise.logic import where
from pliant.ops.promotion import as_tensor_of, promote
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import overwrite, zero_where
from pliant.sizes import example, prove, require, require_shape, shown


def _is_stretched(left: int, right: int) -> bool:
    """Whether one of two sizes that were broadcast together grew. A warning is not worth a guard."""
    return prove(left == 1) != prove(right == 1) and example(left) != example(right)


def _errors(op: str, input: Tensor, target: Tensor) -> Tensor:
    """`input - target`. Broadcasting them is allowed, but is usually a mistake."""
    errors = input - target
    if input.ndim != target.ndim or any(map(_is_stretched, input.shape, target.shape)):
        message = f"{op}: the target's shape {shown(target.shape)} differs from the input's {shown(input.shape)}"
        warn(message + ", so they are broadcast; give them the same shape")
    return errors


def _weighted(op: str, losses: Tensor, input: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return losses
    template = op + ": the weight's shape {} must be the same as the input's shape {}"
    require_shape(expect_tensor(op, weight, "weight").shape, input.shape, template, ValueError)
    return losses * weight


@autocasting
@compiled_when_large
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error. With a `weight` for each element, the mean divides by the total weight."""
    reduction = reduction_of("mse_loss", reduction, size_average, reduce)
    (x, y), dtype = floats("mse_loss", input, target)
    errors = _errors("mse_loss", x, y)
    return reduced(_weighted("mse_loss", errors * errors, input, weight), reduction, dtype, weight)


@autocasting
@compiled_when_large
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error. With a `weight` for each element, the mean divides by the total weight."""
    op = "l1_loss"
    reduction = reduction_of(op, reduction, size_average, reduce)
    (x, y), dtype = promote(op, expect_tensor(op, input), expect_tensor(op, target, "target"))
    # Integers are summed as int64, and the sum must not be narrowed again.
    dtype = int64 if reduction == "sum" and not dtype.is_inexact else dtype.to_real()
    return reduced(_weighted(op, _errors(op, x, y).abs(), input, weight), reduction, dtype, weight)


def _quadratic_then_linear(errors: Tensor, bound: float) -> Tensor:
    """`errors ** 2 / (2 * bound)` within `bound`, and its tangent beyond."""
    limit, magnitudes = as_tensor_of(bound, errors.dtype), errors.abs()
    is_large = magnitudes >= limit
    small = zero_where(is_large, errors)
    return where(is_large, magnitudes - 0.5 * limit, small * small * (0.5 / where(limit == 0, 1, limit)))


@autocasting
@compiled_when_large
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`error ** 2 / (2 * beta)` where the error is smaller than `beta`, and `abs(error) - beta / 2` elsewhere."""
    op = "smooth_l1_loss"
    reduction = reduction_of(op, reduction, size_average, reduce)
    require(beta >= 0, "smooth_l1_loss: beta must not be negative, but is {}", beta)
    (x, y), dtype = floats(op, input, target)
    return reduced(_quadratic_then_linear(_errors(op, x, y), beta), reduction, dtype)


@autocasting
@compiled_when_large
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """`delta` times `smooth_l1_loss` with `beta=delta`. The mean divides by the count, even with a `weight`."""
    op = "huber_loss"
    reduction = reduction_of(op, reduction)
    require(delta > 0, "huber_loss: delta must be positive, not {}", delta)
    (x, y), dtype = floats(op, input, target)
    losses = delta * _quadratic_then_linear(_errors(op, x, y), delta)
    return reduced(_weighted(op, losses, input, weight), reduction, dtype)


@autocasting
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-likelihood of counts `target` under Poisson rates `input`, or `exp(input)` with `log_input`.

    `full` adds Stirling's approximation of `log(target!)`, which does not depend on the input.
    """
    op = "poisson_nll_loss"
    reduction = reduction_of(op, reduction, size_average, reduce)
    (x, y), dtype = promote(op, expect_tensor(op, input), expect_tensor(op, target, "target"), to_inexact=True)
    losses = x.exp() - y * x if log_input else x - y * (x + eps).log()
    if full:
        is_small = y <= 1
        count = where(is_small, 1, y)
        losses = losses + zero_where(is_small, count * count.log() - count + 0.5 * (2 * math.pi * count).log())
    return reduced(losses, reduction, dtype)


def _variances(input: Tensor, var: Tensor | float, dtype: DType) -> Tensor:
    """The checked variances, shaped to broadcast against `input`."""
    variances = as_tensor_of(var, dtype)
    ensure(variances >= 0, "gaussian_nll_loss: var has the negative entry {}", variances, error=ValueError)
    if not isinstance(var, Tensor):
        return variances
    template = "gaussian_nll_loss: var has shape {}, but needs the input's {}, with one size 1 or without the last"
    shapes = tuple(var.shape), tuple(input.shape)
    if var.ndim == input.ndim - 1:
        require_shape(var.shape, input.shape[:-1], "gaussian_nll_loss: var has shape {}, but needs {}", ValueError)
        return variances.unsqueeze(-1)
    require(var.ndim == input.ndim, template, *shapes, error=ValueError)
    for own, size in zip(*shapes):
        require((own == size) | (own == 1), template, *shapes, error=ValueError)
    require(sum(own != size for own, size in zip(*shapes)) <= 1, template, *shapes, error=ValueError)
    return variances


@on_one_device
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """Minus the log-likelihood of `target` under normal distributions with means `input` and variances `var`.

    A variance below `eps` counts as `eps` and still gets a gradient. `full` adds the constant `log(2 pi) / 2`.
    """
    op = "gaussian_nll_loss"
    reduction = reduction_of(op, reduction)
    (x, y, *_), dtype = floats(op, input, target, *([var] if isinstance(var, Tensor) else []))
    variances = _variances(x, var, x.dtype)
    variances = overwrite(variances, variances.detach().clamp(min=eps))
    losses = 0.5 * (variances.log() + (x - y) ** 2 / variances)
    return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction, dtype)
