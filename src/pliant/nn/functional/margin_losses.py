"""Losses that ask for a margin between scores or between distances."""

from __future__ import annotations

from collections.abc import Callable

from pliant.core.tensor import Tensor
from pliant.nn.functional.classification_losses import class_weights, picked
from pliant.nn.functional.distances import pairwise_distance
from pliant.nn.functional.loss_reduction import reduced, reduction_of
from pliant.nn.functional.operands import as_float, as_indices, expect_choice, expect_rank, inexact_operands
from pliant.ops.arguments import expect_tensor
from pliant.ops.autocast import autocasting
from pliant.ops.making.creation import arange
from pliant.ops.pointwise.arithmetic import minimum
from pliant.ops.pointwise.logic import where
from pliant.ops.promotion import broadcast_into
from pliant.primitives.activations import log_sigmoid
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert, zero_where
from pliant.primitives.indexing import gather
from pliant.sizes import require, require_shape, shown


def _expect_same_rank(op: str, *tensors: Tensor) -> None:
    if len({expect_tensor(op, tensor).ndim for tensor in tensors}) > 1:
        shapes = ", ".join(str(shown(tensor.shape)) for tensor in tensors)
        raise RuntimeError(f"{op}: the tensors must have the same number of dimensions, but have shapes {shapes}")


@autocasting
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """`log(1 + exp(-target * input))`, for targets of 1 or -1."""
    op = "soft_margin_loss"
    reduction, x = reduction_of(op, reduction, size_average, reduce), as_float(op, input)
    signs = broadcast_into(op, convert(expect_tensor(op, target, "target"), x.dtype), x.shape)
    return reduced(-log_sigmoid(x * signs), reduction, input.dtype)


@autocasting
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin - target * (input1 - input2))`, for targets of 1 or -1."""
    op = "margin_ranking_loss"
    reduction = reduction_of(op, reduction, size_average, reduce)
    _expect_same_rank(op, input1, input2, target)
    (first, second, signs), dtype = inexact_operands(op, input1, input2, target)
    return reduced((margin - signs * (first - second)).clamp(min=0), reduction, dtype)


@autocasting
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    op = "hinge_embedding_loss"
    reduction, x = reduction_of(op, reduction, size_average, reduce), as_float(op, input)
    apart = where(expect_tensor(op, target, "target") != 1, (margin - x).clamp(min=0), 0)
    return reduced(where(target != -1, x, 0) + apart, reduction, input.dtype)


@autocasting
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For the cosine `c` between two rows: `1 - c` where the target is 1, and `max(0, c - margin)` where it is -1."""
    op = "cosine_embedding_loss"
    reduction = reduction_of(op, reduction, size_average, reduce)
    expect_rank(op, "target", target, 0, 1)
    expect_rank(op, "input1", input1, target.ndim + 1, target.ndim + 1)
    _expect_same_rank(op, input1, input2)
    (first, second), dtype = inexact_operands(op, input1, input2)
    squared_lengths = ((first * first).sum(-1) + 1e-12) * ((second * second).sum(-1) + 1e-12)
    cosine = (first * second).sum(-1) / squared_lengths.sqrt()
    losses = where(target == 1, 1 - cosine, where(target == -1, (cosine - margin).clamp(min=0), 0))
    return reduced(losses, reduction, dtype)


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`. By default `d` is `pairwise_distance`.

    With `swap`, the negative's distance is that to the anchor or to the positive, whichever is smaller.
    """
    op = "triplet_margin_loss"
    reduction, distance = reduction_of(op, reduction), distance_function or pairwise_distance
    require(margin > 0, "triplet_margin_loss: the margin must be greater than 0, not {}", margin, error=ValueError)
    _expect_same_rank(op, anchor, positive, negative)
    near, far = distance(anchor, positive), distance(anchor, negative)
    (near, far), dtype = inexact_operands(op, near, minimum(far, distance(positive, negative)) if swap else far)
    return reduced((margin + near - far).clamp(min=0), reduction, dtype)


@autocasting
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss` for the distance `pairwise_distance(x1, x2, p, eps)`."""
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda x1, x2: pairwise_distance(x1, x2, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction_of("triplet_margin_loss", reduction, size_average, reduce),
    )


def _scores(op: str, input: Tensor, target: Tensor, lowest: int) -> Tensor:
    """The input as a matrix with a row for each sample, after checking that the targets are classes of it."""
    expect_rank(op, "input", input, 0, 2)
    x = as_float(op, input)
    x = x if x.ndim == 2 else x.reshape(1, x.numel())
    classes = x.shape[1]
    require(classes > 0, op + ": the input of shape {} has no classes", tuple(input.shape))
    target = as_indices(op, "target", target)
    template = op + ": target {} is out of range for {} classes"
    ensure((target >= lowest) & (target < classes), template, target, values=(classes,))
    return x


@autocasting
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The sum of `max(0, margin - input[target] + input[c]) ** p` over the other classes `c`, over their number."""
    op = "multi_margin_loss"
    reduction = reduction_of(op, reduction, size_average, reduce)
    expect_choice(op, "p", p, (1, 2))
    if weight is not None:
        expect_rank(op, "weight", weight, 1, 1, ValueError)
    x = _scores(op, input, target, 0)
    expect_rank(op, "target", target, 0, 1)
    classes = target.flatten()
    require_shape(classes.shape, x.shape[:1], "multi_margin_loss: the target has shape {}, but the input needs {}")
    shortfalls = (margin - picked(x, classes.unsqueeze(1), 1) + x).relu()
    shortfalls = zero_where(arange(x.shape[1]) == classes.unsqueeze(1), shortfalls)
    losses = (shortfalls if p == 1 else shortfalls * shortfalls).mean(1)
    if weight is not None:
        losses = losses * gather(class_weights(op, weight, input.dtype, x.shape[1]), classes)
    return reduced(losses.reshape(target.shape), reduction, input.dtype)


@autocasting
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """The sum of `max(0, 1 - input[t] + input[c])` over labels `t` and other classes `c`, over the number of classes.

    The target has the input's shape. Each row lists its sample's labels, up to the first -1.
    """
    op = "multilabel_margin_loss"
    reduction, x = reduction_of(op, reduction, size_average, reduce), _scores(op, input, target, -1)
    labels = target if input.ndim == 2 or target.ndim > 1 else target.reshape(1, target.numel())
    require_shape(labels.shape, x.shape, "multilabel_margin_loss: the target has shape {}, but the input has {}")
    # The last two dimensions below are the list of labels and the classes.
    is_listed = ((labels < 0).cumsum(1) == 0).unsqueeze(2)
    is_label = (is_listed & (labels.unsqueeze(2) == arange(x.shape[1]))).any(1, keepdim=True)
    label_scores = gather(x, arange(x.shape[0]).unsqueeze(1), labels.clamp(min=0))
    shortfalls = zero_where(is_label | ~is_listed, (1 - label_scores.unsqueeze(2) + x.unsqueeze(1)).relu())
    losses = shortfalls.sum((1, 2)) / x.shape[1]
    return reduced(losses if input.ndim == 2 else losses.reshape(()), reduction, input.dtype)
