"""Normalisation layers that can keep running statistics, for use in evaluation."""

from __future__ import annotations

from typing import ClassVar

import pliant
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn.functional.operands import expect_rank
from pliant.nn.modules.normalization import AffineNorm
from pliant.ops.types import DeviceLike


class _RunningNorm(AffineNorm):
    _ranks: ClassVar[tuple[int, int | None]]  # of an input, the lowest and the highest
    # Many published weights are older than this counter.
    _optional_state = ("num_batches_tracked",)
    _version = 2

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        tracks = track_running_stats
        super().__init__(
            num_features=num_features, eps=eps, momentum=momentum, affine=affine, track_running_stats=tracks
        )
        self._make_affine((num_features,), affine, bias, device, dtype)
        for name in ("running_mean", "running_var"):
            self.register_buffer(name, pliant.zeros(num_features, device=device, dtype=dtype) if tracks else None)
        self.register_buffer("num_batches_tracked", pliant.tensor(0) if tracks else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget every batch seen so far."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Reset the weight, the bias and the running statistics."""
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        expect_rank(type(self).__name__, "input", input, *self._ranks, ValueError)


class _BatchNorm(_RunningNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        momentum = self.momentum
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if momentum is None:
                momentum = self.num_batches_tracked.double().reciprocal().item()
        # Statistics that are no longer tracked must not move, so training does not see them.
        is_frozen = self.training and not self.track_running_stats
        mean, variance = (None, None) if is_frozen else (self.running_mean, self.running_var)
        from_batch = self.training or mean is None
        momentum = 0.0 if momentum is None else momentum
        return self._normalize(input, mean, variance, from_batch, momentum)

    def _normalize(
        self, input: Tensor, mean: Tensor | None, variance: Tensor | None, from_batch: bool, momentum: float
    ) -> Tensor:
        return F.batch_norm(input, mean, variance, self.weight, self.bias, from_batch, momentum, self.eps)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of `(N, C)` or `(N, C, L)` over the batch. `momentum=None` keeps a plain average."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of `(N, C, H, W)` over the batch."""

    _ranks = (4, 4)


class BatchNorm3d(_BatchNorm):
    """Normalises each channel of `(N, C, D, H, W)` over the batch."""

    _ranks = (5, 5)


class _InstanceNorm(_RunningNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        is_batched = input.ndim == self._ranks[-1]
        result = F.instance_norm(
            input if is_batched else input.unsqueeze(0),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            0.0 if self.momentum is None else self.momentum,
            self.eps,
        )
        return result if is_batched else result[0]


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sequence by itself."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each image by itself."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each volume by itself."""

    _ranks = (4, 5)


# PyTorch's name for it.
_NormBase = _RunningNorm
