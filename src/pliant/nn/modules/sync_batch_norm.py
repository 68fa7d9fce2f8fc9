"""Batch normalisation over the batches of all ranks."""

from __future__ import annotations

import pliant
from pliant import autograd, distributed
from pliant.autograd.grad_mode import no_grad
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.distributed.primitives import all_reduce
from pliant.nn.functional.operands import along, as_float
from pliant.nn.modules.batch_norm import _BatchNorm
from pliant.nn.modules.module import Module
from pliant.ops.types import DeviceLike


class _SumOverRanks(autograd.Function):
    @staticmethod
    def forward(context: object, tensor: Tensor) -> Tensor:
        return all_reduce(tensor, op="SUM")

    @staticmethod
    def backward(context: object, grad: Tensor) -> Tensor:
        return _SumOverRanks.apply(grad)


class SyncBatchNorm(_BatchNorm):
    """Normalises each channel of `(N, C, ...)`. In training the statistics are those of all ranks' batches together."""

    _ranks = (2, None)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: None = None,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _normalize(
        self, input: Tensor, mean: Tensor | None, variance: Tensor | None, from_batch: bool, momentum: float
    ) -> Tensor:
        if not (self.training and distributed.is_initialized() and distributed.get_world_size(self.process_group) > 1):
            return super()._normalize(input, mean, variance, from_batch, momentum)
        x, axes = as_float("SyncBatchNorm", input), (0, *range(2, input.ndim))
        count = pliant.full((1,), x.numel() // self.num_features, dtype=pliant.float64, device=x.device)
        sums = _SumOverRanks.apply(pliant.cat([x.sum(axes).double(), count]))
        count = sums[-1].detach()
        own_mean = (sums[:-1] / count).to(x.dtype)
        centered = x - along(own_mean, 1, x.ndim)
        squares = _SumOverRanks.apply(centered.square().sum(axes))
        if mean is not None and variance is not None:
            with no_grad():
                mean.add_((own_mean - mean) * momentum)
                variance.add_((squares / (count - 1) - variance) * momentum)
        scale = (squares / count + self.eps).rsqrt()
        result = centered * along(scale if self.weight is None else scale * self.weight, 1, x.ndim)
        return (result if self.bias is None else result + along(self.bias, 1, x.ndim)).to(input.dtype)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: None = None) -> Module:
        """`module`, with a `SyncBatchNorm` over the same tensors in the place of each batch norm."""
        converted = module
        if isinstance(module, _BatchNorm):
            settings = module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats
            converted = cls(*settings, process_group).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(converted, name, getattr(module, name))
        for name, child in list(module.named_children()):
            converted.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return converted
