"""Layers that normalise each sample by itself."""

from __future__ import annotations

from collections.abc import Sequence

from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn import init
from pliant.nn.functional.spatial import per_dimension
from pliant.nn.modules.layer import Layer, UnaryLayer, new_parameter
from pliant.ops.types import DeviceLike


class AffineNorm(Layer):
    """A normalisation that may be followed by a learned `weight` and `bias`."""

    def _make_affine(
        self, shape: Sequence[int], has_weight: bool, has_bias: bool, device: DeviceLike, dtype: DType | None
    ) -> None:
        self.register_parameter("weight", new_parameter(shape, device, dtype, has_weight))
        self.register_parameter("bias", new_parameter(shape, device, dtype, has_weight and has_bias))

    def reset_parameters(self) -> None:
        """Make the weight and the bias change nothing."""
        if self.weight is not None:
            init.ones_(self.weight)
        if getattr(self, "bias", None) is not None:
            init.zeros_(self.bias)


class LayerNorm(AffineNorm):
    """Gives the last dimensions, of `normalized_shape`, a mean of 0 and a variance of 1."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        shape = per_dimension(normalized_shape, 1)
        super().__init__(normalized_shape=shape, eps=eps, elementwise_affine=elementwise_affine)
        self._make_affine(shape, elementwise_affine, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(AffineNorm):
    """Gives the last dimensions, of `normalized_shape`, a mean square of 1."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        shape = per_dimension(normalized_shape, 1)
        super().__init__(normalized_shape=shape, eps=eps, elementwise_affine=elementwise_affine)
        self.register_parameter("weight", new_parameter(shape, device, dtype, elementwise_affine))
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(AffineNorm):
    """Gives each group of channels a mean of 0 and a variance of 1."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_channels % num_groups:
            raise ValueError(f"GroupNorm: num_channels ({num_channels}) must be divisible by num_groups ({num_groups})")
        super().__init__(num_groups=num_groups, num_channels=num_channels, eps=eps, affine=affine)
        self._make_affine((num_channels,), affine, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LocalResponseNorm(UnaryLayer, function=F.local_response_norm):
    """Divides each element by a power of the energy in `size` neighbouring channels."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__(size=size, alpha=alpha, beta=beta, k=k)
