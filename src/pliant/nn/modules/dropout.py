"""Layers that drop random elements or channels in training, and do nothing in evaluation."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn.modules.layer import FunctionLayer


class _DropoutNd(FunctionLayer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"{type(self).__name__}: the dropout probability must be between 0 and 1, not {p}")
        super().__init__(p=p, inplace=inplace)

    def forward(self, input: Tensor) -> Tensor:
        return self._call_function(input, training=self.training)


class Dropout(_DropoutNd, function=F.dropout):
    """Zeroes each element with probability `p`, and scales the others to keep the mean."""


class Dropout1d(_DropoutNd, function=F.dropout1d):
    """Dropout of whole channels of sequences."""


class Dropout2d(_DropoutNd, function=F.dropout2d):
    """Dropout of whole channels of images."""


class Dropout3d(_DropoutNd, function=F.dropout3d):
    """Dropout of whole channels of volumes."""


class AlphaDropout(_DropoutNd, function=F.alpha_dropout):
    """Dropout that keeps both the mean and the variance of a SELU's output."""


class FeatureAlphaDropout(_DropoutNd, function=F.feature_alpha_dropout):
    """Alpha dropout of whole channels."""
