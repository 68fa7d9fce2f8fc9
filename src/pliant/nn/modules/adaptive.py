"""A softmax over many classes that spends little on the rare ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import pliant
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn.modules.container import ModuleList, Sequential
from pliant.nn.modules.linear import Linear
from pliant.nn.modules.module import Module
from pliant.ops.types import DeviceLike
from pliant.primitives.checks import ensure
from pliant.sizes import require_shape


class AdaptiveOutput(NamedTuple):
    """The log-probability of each target, and minus their mean."""

    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """Scores classes that are sorted by frequency, in clusters that begin at the `cutoffs`.

    The head scores the first cluster's classes, and each other cluster as a whole. Only the samples whose target is in
    such a cluster go through its layers, which are narrower by `div_value` for each cluster.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if not cutoffs or any(low >= high or low % 1 for low, high in itertools.pairwise((0, *cutoffs, n_classes))):
            raise ValueError(
                f"AdaptiveLogSoftmaxWithLoss: cutoffs must be rising integers from 1 to {n_classes - 1}, not {cutoffs}"
            )
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, [*cutoffs, n_classes]
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, self.n_clusters = cutoffs[0], len(cutoffs)
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for depth, (low, high) in enumerate(itertools.pairwise(self.cutoffs), 1):
            width = int(in_features // div_value**depth)
            sizes = (in_features, width), (width, high - low)
            self.tail.append(Sequential(*(Linear(*pair, False, device, dtype) for pair in sizes)))

    def reset_parameters(self) -> None:
        """Draw fresh parameters."""
        for layer in self.modules():
            if isinstance(layer, Linear):
                layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> AdaptiveOutput:
        name = "AdaptiveLogSoftmaxWithLoss"
        require_shape(input_.shape[:-1], target_.shape, name + ": the input has samples of shape {}, the target {}")
        input, target = input_._unwrap().reshape(-1, self.in_features), input_[..., 0]._align(target_).reshape(-1)
        ensure((target >= 0) & (target < self.n_classes), name + ": the target {} is not one of the classes", target)
        in_head, in_tail = target, input.new_zeros(target.shape)
        for cluster, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            is_member = (target >= low) & (target < high)
            rows = is_member.nonzero()[:, 0]
            scores = self.tail[cluster](input[rows]).log_softmax(1).gather(1, target[rows, None] - low)
            in_tail = in_tail.index_copy(0, rows, scores[:, 0].to(in_tail.dtype))
            in_head = in_head.masked_fill(is_member, self.shortlist_size + cluster)
        output = in_tail + self.head(input).log_softmax(1).gather(1, in_head[:, None])[:, 0]
        return AdaptiveOutput(input_[..., 0]._rewrap(output.reshape(target_._unwrap().shape)), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probability of every class."""
        head = self.head(input).log_softmax(-1)
        clusters = enumerate(self.tail, self.shortlist_size)
        tails = [layers(input).log_softmax(-1) + head[..., position, None] for position, layers in clusters]
        return pliant.cat([head[..., : self.shortlist_size], *tails], -1)

    def predict(self, input: Tensor) -> Tensor:
        """The most likely class of each sample."""
        best = self.head(input).argmax(-1)
        is_rare = best >= self.shortlist_size
        return best.masked_scatter(is_rare, self.log_prob(input[is_rare]).argmax(-1))
