"""Losses that compare predicted probabilities, or logits, with classes or with other probabilities."""

from __future__ import annotations

import math
from typing import Any

from pliant.core import dtypes
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.eager.device_calls import on_one_device
from pliant.eager.large_calls import compiled_when_large, weighted
from pliant.nn.functional.loss_reduction import reduced, reduction_of
from pliant.nn.functional.operands import along, as_float, as_indices, expect_rank, floats, matching
from pliant.nn.functional.projections import linear
from pliant.ops.arguments import expect_tensor
from pliant.ops.autocast import autocasting
from pliant.ops.pointwise.logic import where
from pliant.ops.promotion import broadcast_into
from pliant.primitives.activations import log_sigmoid
from pliant.primitives.checks import ensure
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert, zero_where
from pliant.primitives.indexing import gather
from pliant.primitives.reductions import reduce_max, reduce_sum
from pliant.primitives.transcendental import exp, log
from pliant.primitives.views import detach
from pliant.sizes import require, require_equal, require_shape

# `binary_cross_entropy` takes no logarithm to be lower than this, so that a confident mistake has a finite loss.
_LOWEST_LOG = -100.0


def _class_axis(op: str, input: Tensor) -> int:
    expect_rank(op, "input", input, 1, error=ValueError)
    return min(input.ndim - 1, 1)


def class_weights(op: str, weight: Tensor | None, dtype: dtypes.DType, classes: int) -> Any:
    """An optional vector with one weight for each class, in the dtype to compute in."""
    if weight is None:
        return None
    weight = matching(op, "weight", weight, dtype)
    require_shape(weight.shape, (classes,), op + ": the weight has shape {}, but the classes need shape {}")
    return weight


def _class_targets(op: str, input: Tensor, target: Tensor, axis: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The checked class of each sample, and whether the sample is ignored. Both have size 1 at the class axis."""
    target, shape = as_indices(op, "target", target, dtypes.uint8), tuple(input.shape)
    if input.ndim == target.ndim == 1:
        require(target.shape[0] == 1, op + ": a 1-D input has one target, not {}", target.shape[0], error=ValueError)
        target = target.reshape(())
    if input.ndim > 1 and target.ndim:
        sizes = shape[0], target.shape[0]
        require_equal(*sizes, op + ": the input has batch size {}, but the target has {}", *sizes, error=ValueError)
    expected = shape[:axis] + shape[axis + 1 :]
    require_shape(target.shape, expected, op + ": the target has shape {}, but class indices need shape {}")
    target, classes = target.unsqueeze(axis), shape[axis]
    is_ignored = target == ignore_index
    is_valid = is_ignored | ((target >= 0) & (target < input._count((axis,))))
    template = op + ": target {} is out of bounds for {} classes"
    ensure(is_valid, template, target, values=(classes,), error=IndexError)
    return target, is_ignored


def picked(scores: Tensor, target: Tensor, axis: int) -> Tensor:
    """The score of each sample's class. The target and the result have size 1 at `axis`."""
    # A masked sum has an elementwise gradient, where a gather's is a scatter.
    is_other = along(iota(length=scores.shape[axis]), axis, scores.ndim) != target
    return reduce_sum(zero_where(is_other, scores), axes=(axis,))


def _weighted(losses: Tensor, target: Tensor, is_ignored: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """The losses times the weights of their classes, and those weights, which are 0 for ignored samples."""
    if weight is None:
        return losses, convert(~is_ignored, losses.dtype)
    weights = zero_where(is_ignored, gather(weight, zero_where(is_ignored, target)))
    return losses * weights, weights


@autocasting
@compiled_when_large(work=weighted(128))
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability that an `(N, C, ...)` or `(C,)` input gives to each target class.

    Targets equal to `ignore_index` add nothing. The mean divides by the total weight of the others.
    """
    op = "nll_loss"
    reduction, axis = reduction_of(op, reduction, size_average, reduce), _class_axis(op, input)
    x, weight = as_float(op, input), class_weights(op, weight, input.dtype, input.shape[axis])
    target, is_ignored = _class_targets(op, x, target, axis, ignore_index)
    losses, weights = _weighted(-picked(x, target, axis), target, is_ignored, weight)
    return reduced(zero_where(is_ignored, losses).squeeze(axis), reduction, input.dtype, weights)


def _weighted_sum(terms: Tensor, weight: Tensor | None, axis: int) -> Tensor:
    return (terms if weight is None else terms * along(weight, axis, terms.ndim)).sum(axis, keepdim=True)


@autocasting
@compiled_when_large(work=weighted(128))
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of the `log_softmax` of the logits `input`. The target may also be probabilities of the same shape.

    `label_smoothing` is the share of each target that is spread evenly over all classes.
    """
    op = "cross_entropy"
    reduction, axis = reduction_of(op, reduction, size_average, reduce), _class_axis(op, input)
    x, weight = as_float(op, input), class_weights(op, weight, input.dtype, input.shape[axis])
    template = "cross_entropy: label_smoothing must be between 0 and 1, not {}"
    require((label_smoothing >= 0) & (label_smoothing <= 1), template, label_smoothing)
    if expect_tensor(op, target, "target").dtype.is_floating_point and target.ndim == x.ndim:
        require_shape(target.shape, x.shape, "cross_entropy: the probabilities have shape {}, but the input has {}")
        require(ignore_index < 0, "cross_entropy: ignore_index={} needs class indices as targets", ignore_index)
        (x, target), dtype = floats(op, input, target)
        if label_smoothing != 0:
            target = target * (1 - label_smoothing) + label_smoothing / x.shape[axis]
        return reduced(-_weighted_sum(x.log_softmax(axis) * target, weight, axis).squeeze(axis), reduction, dtype)

    target, is_ignored = _class_targets(op, x, target, axis, ignore_index)
    # Only one log-probability of each sample is needed, so the others are never formed.
    peak = reduce_max(detach(x), axes=(axis,))
    shifted = x - peak
    log_total = log(reduce_sum(exp(shifted), axes=(axis,)))
    losses, weights = _weighted(log_total - (picked(x, target, axis) - peak), target, is_ignored, weight)
    if label_smoothing != 0:
        spread = _weighted_sum(log_total - shifted, weight, axis) / x.shape[axis]
        losses = (1 - label_smoothing) * losses + label_smoothing * spread
    return reduced(zero_where(is_ignored, losses).squeeze(axis), reduction, input.dtype, weights)


@on_one_device
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`. That weight may be `(C, ..., in_features)`.

    PyTorch's `options` choose how it saves memory, and change no result. Pliant ignores them.
    """
    op = "linear_cross_entropy"
    expect_rank(op, "linear_weight", linear_weight, 2)
    expect_rank(op, "input", input, 1 if linear_weight.ndim == 2 else 2, 2)
    if ignore_index is not None and expect_tensor(op, target, "target").dtype.is_floating_point:
        raise RuntimeError(f"{op}: ignore_index needs class indices as targets, not probabilities")
    outputs = tuple(linear_weight.shape[:-1])
    if linear_bias is not None:
        require_shape(linear_bias.shape, outputs, op + ": linear_bias has shape {}, but linear_weight asks for {}")
        linear_bias = linear_bias.flatten()
    logits = linear(input, linear_weight.flatten(0, -2), linear_bias).unflatten(-1, outputs)
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, target, weight, None, ignored, None, reduction, label_smoothing)


def _binary_operands(op: str, input: Tensor, target: Tensor) -> tuple[list[Tensor], dtypes.DType]:
    operands = floats(op, input, target)
    template = op + ": the target's shape {} must be the same as the input's shape {}"
    require_shape(target.shape, input.shape, template, ValueError)
    return operands


def _times(op: str, name: str, losses: Tensor, factor: Tensor | None) -> Tensor:
    if factor is None:
        return losses
    return losses * broadcast_into(op, convert(expect_tensor(op, factor, name), losses.dtype), losses.shape)


@autocasting
@compiled_when_large(work=weighted(128))
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`-target * log(input) - (1 - target) * log(1 - input)` for probabilities. No logarithm goes below -100."""
    op = "binary_cross_entropy"
    reduction = reduction_of(op, reduction, size_average, reduce)
    (x, y), dtype = _binary_operands(op, input, target)
    for name, tensor in (("input", x), ("target", y)):
        ensure((tensor >= 0) & (tensor <= 1), f"{op}: all elements of {name} must be between 0 and 1, not {{}}", tensor)
    is_zero, is_one = x <= math.exp(_LOWEST_LOG), x == 1
    log_true = where(is_zero, _LOWEST_LOG, where(is_zero, 1, x).log())
    log_false = where(is_one, _LOWEST_LOG, (-zero_where(is_one, x)).log1p())
    return reduced(_times(op, "weight", (y - 1) * log_false - y * log_true, weight), reduction, dtype)


@autocasting
@compiled_when_large(work=weighted(128))
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow. `pos_weight` scales the positive targets' term."""
    op = "binary_cross_entropy_with_logits"
    reduction = reduction_of(op, reduction, size_average, reduce)
    (x, y), dtype = _binary_operands(op, input, target)
    negative, log_true = 1 - y, log_sigmoid(x)
    if pos_weight is not None:
        log_true = log_true * (negative + _times(op, "pos_weight", y, pos_weight))
    return reduced(_times(op, "weight", negative * x - log_true, weight), reduction, dtype)


@on_one_device
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The binary cross-entropy of logits, averaged over the classes in the last dimension."""
    op = "multilabel_soft_margin_loss"
    reduction = reduction_of(op, reduction, size_average, reduce)
    expect_rank(op, "input", input, 1, error=IndexError)
    (x, y), dtype = floats(op, input, target)
    losses = (1 - y) * x - log_sigmoid(x)
    return reduced((losses if weight is None else losses * weight).mean(-1), reduction, dtype)


@autocasting
@compiled_when_large(work=weighted(128))
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)` for log-probabilities `input`. With `log_target`, the target is a log too.

    The reduction "batchmean" divides the sum by the batch size, and so gives the mean Kullback-Leibler divergence.
    """
    is_per_batch = reduction == "batchmean" and size_average is None and reduce is None
    reduction = reduction_of("kl_div", "sum" if is_per_batch else reduction, size_average, reduce)
    if reduction == "mean":
        warn("kl_div: 'mean' also divides by the number of classes; 'batchmean' does not")
    (x, y), dtype = floats("kl_div", input, target)
    losses = y.exp() * (y - x) if log_target else y * (where(y == 0, 1, y).log() - x)
    return convert(losses.sum() / x.shape[0], dtype) if is_per_batch and x.ndim else reduced(losses, reduction, dtype)
