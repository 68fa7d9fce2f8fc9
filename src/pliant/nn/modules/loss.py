"""Loss functions as modules. `reduction` is "mean", "sum" or "none"; `size_average` and `reduce` are its old form."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn.functional.ctc import Lengths
from pliant.nn.functional.loss_reduction import overridden
from pliant.nn.modules.layer import FunctionLayer
from pliant.nn.modules.linear import Linear
from pliant.ops.types import DeviceLike

Legacy = bool | None


class _Loss(FunctionLayer):
    """A loss. Its weights are buffers, so that they are saved and converted with the model."""

    def __init__(
        self, size_average: Legacy = None, reduce: Legacy = None, reduction: str = "mean", **settings: Any
    ) -> None:
        reduction = overridden(type(self).__name__, reduction, size_average, reduce)
        weights = {name: settings.pop(name) for name in ("weight", "pos_weight") if name in settings}
        super().__init__(**settings, reduction=reduction)
        self._setting_names += tuple(weights)
        for name, weight in weights.items():
            self.register_buffer(name, weight)


class _TargetLoss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._call_function(input, target)


class _TripletLoss(_Loss):
    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return self._call_function(anchor, positive, negative)


class _PlainLoss(_TargetLoss):
    def __init__(self, size_average: Legacy = None, reduce: Legacy = None, reduction: str = "mean") -> None:
        super().__init__(size_average, reduce, reduction)


class _WeightedLoss(_TargetLoss):
    def __init__(
        self, weight: Tensor | None = None, size_average: Legacy = None, reduce: Legacy = None, reduction: str = "mean"
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight)


class _PairLoss(_Loss):
    def __init__(
        self, margin: float = 0.0, size_average: Legacy = None, reduce: Legacy = None, reduction: str = "mean"
    ) -> None:
        super().__init__(size_average, reduce, reduction, margin=margin)

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:
        return self._call_function(input1, input2, target)


class L1Loss(_PlainLoss, function=F.l1_loss):
    """The absolute error."""


class MSELoss(_PlainLoss, function=F.mse_loss):
    """The squared error."""


class SoftMarginLoss(_PlainLoss, function=F.soft_margin_loss):
    """The logistic loss, for targets of 1 and -1."""


class MultiLabelMarginLoss(_PlainLoss, function=F.multilabel_margin_loss):
    """The hinge loss between each of a sample's listed classes and each of the others."""


class BCELoss(_WeightedLoss, function=F.binary_cross_entropy):
    """The binary cross-entropy of probabilities."""


class MultiLabelSoftMarginLoss(_WeightedLoss, function=F.multilabel_soft_margin_loss):
    """The binary cross-entropy of logits, averaged over the classes."""


class CosineEmbeddingLoss(_PairLoss, function=F.cosine_embedding_loss):
    """Aligns pairs whose target is 1, and turns those whose target is -1 apart until their cosine is `margin`."""


class MarginRankingLoss(_PairLoss, function=F.margin_ranking_loss):
    """`max(0, margin - target * (input1 - input2))`."""


class SmoothL1Loss(_TargetLoss, function=F.smooth_l1_loss):
    """The absolute error, rounded off to a parabola within `beta` of zero."""

    def __init__(
        self, size_average: Legacy = None, reduce: Legacy = None, reduction: str = "mean", beta: float = 1.0
    ) -> None:
        super().__init__(size_average, reduce, reduction, beta=beta)


class HuberLoss(_TargetLoss, function=F.huber_loss):
    """Half the squared error, continued as a straight line beyond `delta`."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)


class NLLLoss(_TargetLoss, function=F.nll_loss):
    """Minus the log-probability of the target class."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: Legacy = None,
        ignore_index: int = -100,
        reduce: Legacy = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight, ignore_index=ignore_index)


class CrossEntropyLoss(_TargetLoss, function=F.cross_entropy):
    """The cross-entropy of logits against class indices or class probabilities."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: Legacy = None,
        ignore_index: int = -100,
        reduce: Legacy = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            size_average, reduce, reduction, weight=weight, ignore_index=ignore_index, label_smoothing=label_smoothing
        )


class LinearCrossEntropyLoss(_Loss):
    """A linear layer that gives logits, and then their cross-entropy."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
    ) -> None:
        super().__init__(
            reduction=reduction,
            weight=weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            options=options,
        )
        self.num_classes = num_classes
        self.out_features = out_features
        self.linear = Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        shape = (self.num_classes, *self.out_features)
        weight = self.linear.weight.unflatten(0, shape)
        bias = None if self.linear.bias is None else self.linear.bias.reshape(shape)
        return F.linear_cross_entropy(input, weight, target, linear_bias=bias, **self._settings())


class BCEWithLogitsLoss(_TargetLoss, function=F.binary_cross_entropy_with_logits):
    """The binary cross-entropy of logits, which is more accurate than a sigmoid followed by `BCELoss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: Legacy = None,
        reduce: Legacy = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight, pos_weight=pos_weight)


class KLDivLoss(_TargetLoss, function=F.kl_div):
    """The Kullback-Leibler divergence of log-probabilities from the target. `reduction="batchmean"` is the true one."""

    def __init__(
        self, size_average: Legacy = None, reduce: Legacy = None, reduction: str = "mean", log_target: bool = False
    ) -> None:
        super().__init__(size_average, reduce, reduction, log_target=log_target)


class PoissonNLLLoss(_Loss, function=F.poisson_nll_loss):
    """Minus the log-likelihood of counts under a Poisson distribution."""

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        size_average: Legacy = None,
        eps: float = 1e-8,
        reduce: Legacy = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, log_input=log_input, full=full, eps=eps)

    def forward(self, log_input: Tensor, target: Tensor) -> Tensor:
        return self._call_function(log_input, target)


class GaussianNLLLoss(_Loss, function=F.gaussian_nll_loss):
    """Minus the log-likelihood of the target under a normal distribution of given mean and variance."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction, full=full, eps=eps)

    def forward(self, input: Tensor, target: Tensor, var: Tensor | float) -> Tensor:
        return self._call_function(input, target, var)


class HingeEmbeddingLoss(_TargetLoss, function=F.hinge_embedding_loss):
    """`x` where the target is 1, and `max(0, margin - x)` where it is -1."""

    def __init__(
        self, margin: float = 1.0, size_average: Legacy = None, reduce: Legacy = None, reduction: str = "mean"
    ) -> None:
        super().__init__(size_average, reduce, reduction, margin=margin)


class MultiMarginLoss(_TargetLoss, function=F.multi_margin_loss):
    """The hinge loss between the target class and each of the others."""

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: Tensor | None = None,
        size_average: Legacy = None,
        reduce: Legacy = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, p=p, margin=margin, weight=weight)


class TripletMarginLoss(_TripletLoss, function=F.triplet_margin_loss):
    """Wants an anchor nearer to its positive than to its negative, by `margin`, in the `p`-norm."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: Legacy = None,
        reduce: Legacy = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, margin=margin, p=p, eps=eps, swap=swap)


class TripletMarginWithDistanceLoss(_TripletLoss, function=F.triplet_margin_with_distance_loss):
    """`TripletMarginLoss` with a distance of your own."""

    def __init__(
        self,
        *,
        distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction, distance_function=distance_function, margin=margin, swap=swap)


class CTCLoss(_Loss, function=F.ctc_loss):
    """Connectionist temporal classification: minus the log-probability of all alignments with the target."""

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        super().__init__(reduction=reduction, blank=blank, zero_infinity=zero_infinity)

    def forward(self, log_probs: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> Tensor:
        return self._call_function(log_probs, targets, input_lengths, target_lengths)
