"""Modules that take the sizes of their parameters from their first input, or from a state dict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from pliant.autograd.grad_mode import no_grad
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import expect_rank
from pliant.nn.functional.spatial import Ints
from pliant.nn.modules import batch_norm, convolution
from pliant.nn.modules.linear import Linear
from pliant.nn.modules.module import Module
from pliant.nn.parameter import UninitializedBuffer, UninitializedParameter, UninitializedTensorMixin, is_lazy
from pliant.ops.types import DeviceLike


class LazyModuleMixin(Module):
    """List it before a module's other bases, and define `initialize_parameters`, which materializes the lazy tensors.

    That runs before the first call, with its arguments. The module then becomes a `cls_to_become`, if there is one.
    """

    cls_to_become: ClassVar[type[Module] | None] = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._initialize_hook = self.register_forward_pre_hook(_materialize_lazy_module, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Materialize the lazy parameters and buffers for a call with these arguments, and give them values."""
        raise NotImplementedError(f"{type(self).__name__} has no initialize_parameters method; define one")

    def has_uninitialized_params(self) -> bool:
        """Whether any of this module's own parameters and buffers has no shape yet."""
        return any(map(is_lazy, (*self._parameters.values(), *self._buffers.values())))

    def _save_to_state_dict(self, destination: dict[str, object], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars or self.has_uninitialized_params())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        tensors = self._persistent_tensors()
        if self.has_uninitialized_params() and any(is_lazy(state_dict.get(prefix + name)) for name in tensors):
            return  # the module that was saved had not been called either
        for name, tensor in tensors.items():
            if isinstance(tensor, UninitializedTensorMixin) and isinstance(state_dict.get(prefix + name), Tensor):
                tensor.materialize(state_dict[prefix + name].shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _draw(self, **shapes: Sequence[int]) -> None:
        """Materialize the tensors of these names, and give them values. Those that were loaded keep theirs."""
        lazy = {name: shape for name, shape in shapes.items() if is_lazy(getattr(self, name))}
        loaded = {name: each.clone() for name, each in self._persistent_tensors().items() if name not in lazy}
        for name, shape in lazy.items():
            getattr(self, name).materialize(shape)
        if lazy:
            self.reset_parameters()
            for name, value in loaded.items():
                getattr(self, name).copy_(value)

    def reset_parameters(self) -> None:
        """Draw fresh parameters, if they have shapes."""
        if not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    def _make_lazy(self, kind: type[UninitializedParameter | UninitializedBuffer], *names: str) -> None:
        for name in names:
            if (tensor := getattr(self, name)) is not None:
                setattr(self, name, kind(device=tensor.device, dtype=tensor.dtype))


def _materialize_lazy_module(module: LazyModuleMixin, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    with no_grad():
        module.initialize_parameters(*args, **kwargs)
    if module.has_uninitialized_params():
        raise RuntimeError(f"{type(module).__name__}: initialize_parameters must materialize every lazy tensor")
    module._initialize_hook.remove()
    del module._initialize_hook
    if module.cls_to_become is not None:
        module.__class__ = module.cls_to_become  # type: ignore[assignment]


class LazyLinear(LazyModuleMixin, Linear):
    """A `Linear` that takes `in_features` from its first input."""

    cls_to_become = Linear

    def __init__(
        self, out_features: int, bias: bool = True, device: DeviceLike = None, dtype: DType | None = None
    ) -> None:
        super().__init__(0, 0, bias, device, dtype)
        self.out_features = out_features
        self._make_lazy(UninitializedParameter, "weight", "bias")

    def initialize_parameters(self, input: Tensor) -> None:
        expect_rank("LazyLinear", "input", input, 1)
        self.in_features = int(input.shape[-1] if is_lazy(self.weight) else self.weight.shape[1])
        self._draw(weight=(self.out_features, self.in_features), bias=(self.out_features,))


class _LazyConvNd(LazyModuleMixin):
    def _wait_for_input(self, out_channels: int) -> None:
        if out_channels % self.groups:
            raise ValueError(f"{type(self).__name__}: groups ({self.groups}) must divide out_channels ({out_channels})")
        self.out_channels = out_channels
        self._make_lazy(UninitializedParameter, "weight", "bias")

    def initialize_parameters(self, input: Tensor, *args: object, **kwargs: object) -> None:
        name, groups = type(self).__name__, self.groups
        expect_rank(name, "input", input, self._rank + 1, self._rank + 2)
        channels = int(input.shape[-self._rank - 1])
        if channels % groups:
            raise ValueError(f"{name}: groups ({groups}) must divide the input's channels ({channels})")
        outer, inner = (channels, self.out_channels) if self.transposed else (self.out_channels, channels)
        self._draw(weight=(outer, inner // groups, *self.kernel_size), bias=(self.out_channels,))
        self.in_channels = int(self.weight.shape[0] if self.transposed else self.weight.shape[1] * groups)


class _LazyConv(_LazyConvNd):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(0, 0, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype)
        self._wait_for_input(out_channels)


class _LazyConvTranspose(_LazyConvNd):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        window = kernel_size, stride, padding, output_padding
        super().__init__(0, 0, *window, groups, bias, dilation, padding_mode, device, dtype)
        self._wait_for_input(out_channels)


class _LazyNorm(LazyModuleMixin):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(0, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self._make_lazy(UninitializedParameter, "weight", "bias")
        self._make_lazy(UninitializedBuffer, "running_mean", "running_var")

    def initialize_parameters(self, input: Tensor) -> None:
        self._check_input_dim(input)
        # Only an instance norm takes one sample without a batch.
        is_sample = isinstance(self, batch_norm._InstanceNorm) and input.ndim == self._ranks[0]
        self.num_features = int(input.shape[0 if is_sample else 1])
        self._draw(**dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (self.num_features,)))


class LazyConv1d(_LazyConv, convolution.Conv1d):
    """A `Conv1d` that takes `in_channels` from its first input."""

    cls_to_become = convolution.Conv1d


class LazyConv2d(_LazyConv, convolution.Conv2d):
    """A `Conv2d` that takes `in_channels` from its first input."""

    cls_to_become = convolution.Conv2d


class LazyConv3d(_LazyConv, convolution.Conv3d):
    """A `Conv3d` that takes `in_channels` from its first input."""

    cls_to_become = convolution.Conv3d


class LazyConvTranspose1d(_LazyConvTranspose, convolution.ConvTranspose1d):
    """A `ConvTranspose1d` that takes `in_channels` from its first input."""

    cls_to_become = convolution.ConvTranspose1d


class LazyConvTranspose2d(_LazyConvTranspose, convolution.ConvTranspose2d):
    """A `ConvTranspose2d` that takes `in_channels` from its first input."""

    cls_to_become = convolution.ConvTranspose2d


class LazyConvTranspose3d(_LazyConvTranspose, convolution.ConvTranspose3d):
    """A `ConvTranspose3d` that takes `in_channels` from its first input."""

    cls_to_become = convolution.ConvTranspose3d


class LazyBatchNorm1d(_LazyNorm, batch_norm.BatchNorm1d):
    """A `BatchNorm1d` that takes `num_features` from its first input."""

    cls_to_become = batch_norm.BatchNorm1d


class LazyBatchNorm2d(_LazyNorm, batch_norm.BatchNorm2d):
    """A `BatchNorm2d` that takes `num_features` from its first input."""

    cls_to_become = batch_norm.BatchNorm2d


class LazyBatchNorm3d(_LazyNorm, batch_norm.BatchNorm3d):
    """A `BatchNorm3d` that takes `num_features` from its first input."""

    cls_to_become = batch_norm.BatchNorm3d


class LazyInstanceNorm1d(_LazyNorm, batch_norm.InstanceNorm1d):
    """An `InstanceNorm1d` that takes `num_features` from its first input."""

    cls_to_become = batch_norm.InstanceNorm1d


class LazyInstanceNorm2d(_LazyNorm, batch_norm.InstanceNorm2d):
    """An `InstanceNorm2d` that takes `num_features` from its first input."""

    cls_to_become = batch_norm.InstanceNorm2d


class LazyInstanceNorm3d(_LazyNorm, batch_norm.InstanceNorm3d):
    """An `InstanceNorm3d` that takes `num_features` from its first input."""

    cls_to_become = batch_norm.InstanceNorm3d
