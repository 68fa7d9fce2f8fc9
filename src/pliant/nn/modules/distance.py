"""Distances between vectors, as modules."""

from __future__ import annotations

from pliant.nn import functional as F
from pliant.nn.modules.layer import FunctionLayer


class CosineSimilarity(FunctionLayer, function=F.cosine_similarity):
    """The cosine of the angle between two tensors' vectors along `dim`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__(dim=dim, eps=eps)


class PairwiseDistance(FunctionLayer, function=F.pairwise_distance):
    """The `p`-norm of the difference between two tensors' vectors along the last dimension."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__(p=p, eps=eps, keepdim=keepdim)
