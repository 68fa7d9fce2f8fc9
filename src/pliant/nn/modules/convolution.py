"""Convolution layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn.functional.operands import expect_choice
from pliant.nn.functional.spatial import Ints, per_dimension
from pliant.nn.modules.layer import FunctionLayer, new_parameter, reset_uniformly
from pliant.ops.types import DeviceLike
from pliant.sizes import require

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _ConvNd(FunctionLayer):
    """The settings and the filters of a convolution. Custom layers subclass it, with PyTorch's arguments."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int] | str,
        dilation: Sequence[int],
        transposed: bool,
        output_padding: Sequence[int],
        groups: int,
        bias: bool,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=kernel_size,
            stride=stride,
            padding=padding,
            **({"output_padding": output_padding} if transposed else {}),
            dilation=dilation,
            groups=groups,
            padding_mode=padding_mode,
        )
        self.transposed, self.output_padding = transposed, output_padding
        name = type(self).__name__
        if groups <= 0 or self.in_channels % groups or self.out_channels % groups:
            raise ValueError(
                f"{name}: groups ({groups}) must be positive and divide both in_channels ({self.in_channels}) and "
                f"out_channels ({self.out_channels})"
            )
        expect_choice(name, "padding_mode", padding_mode, ("zeros",) if transposed else _PADDING_MODES)
        outer, inner = (self.out_channels, self.in_channels)[:: -1 if self.transposed else 1]
        self.register_parameter("weight", new_parameter((outer, inner // groups, *self.kernel_size), device, dtype))
        self.register_parameter("bias", new_parameter((self.out_channels,), device, dtype, bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw fresh parameters."""
        reset_uniformly(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def _reaches(self) -> list[int]:
        """How far the last tap of the kernel lies from the first, in each dimension."""
        return [dilation * (size - 1) for dilation, size in zip(self.dilation, self.kernel_size)]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class _Conv(_ConvNd):
    def __init__(
        self,
        in_channels: int,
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
        if (
            isinstance(padding, str)
            and padding != "valid"
            and (padding != "same" or set(per_dimension(stride, 1)) != {1})
        ):
            raise ValueError(
                f"{type(self).__name__}: padding must be numbers, 'valid', or with a stride of 1 'same'; "
                f"got padding={padding!r} and stride={stride}"
            )
        each = functools.partial(per_dimension, rank=self._rank)
        window = each(kernel_size), each(stride), padding if isinstance(padding, str) else each(padding), each(dilation)
        super().__init__(in_channels, out_channels, *window, False, each(0), groups, bias, padding_mode, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            totals = self._reaches() if padding == "same" else [2 * amount for amount in padding]
            amounts = [amount for total in reversed(totals) for amount in (total // 2, total - total // 2)]
            input, padding = F.pad(input, amounts, mode=self.padding_mode), 0
        return type(self)._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv, function=F.conv1d, rank=1):
    """Slides learned filters along sequences of shape `(N, C, L)`."""


class Conv2d(_Conv, function=F.conv2d, rank=2):
    """Slides learned filters over images of shape `(N, C, H, W)`."""


class Conv3d(_Conv, function=F.conv3d, rank=3):
    """Slides learned filters through volumes of shape `(N, C, D, H, W)`."""


class _ConvTranspose(_ConvNd):
    def __init__(
        self,
        in_channels: int,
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
        each = functools.partial(per_dimension, rank=self._rank)
        window = each(kernel_size), each(stride), each(padding), each(dilation)
        super().__init__(
            in_channels, out_channels, *window, True, each(output_padding), groups, bias, padding_mode, device, dtype
        )

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._padding_to_reach(input, output_size)
        convolve = type(self)._function
        return convolve(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)

    def _padding_to_reach(self, input: Tensor, output_size: Sequence[int]) -> list[int]:
        name, rank = type(self).__name__, self._rank
        if len(output_size) not in (rank, input.ndim):
            raise ValueError(f"{name}: output_size must have {rank} or {input.ndim} entries, not {len(output_size)}")
        extras = []
        dimensions = zip(input.shape[-rank:], output_size[-rank:], self.stride, self.padding, self._reaches())
        for size, wanted, stride, padding, reach in dimensions:
            least = (size - 1) * stride - 2 * padding + reach + 1
            template = name + ": an input size of {} gives an output size from {} to {}, so it cannot give {}"
            fits = (wanted >= least) & (wanted < least + stride)
            require(fits, template, size, least, least + stride - 1, wanted, error=ValueError)
            extras.append(wanted - least)
        return extras


class ConvTranspose1d(_ConvTranspose, function=F.conv_transpose1d, rank=1):
    """The transpose of `Conv1d`, which lengthens a sequence by `stride`."""


class ConvTranspose2d(_ConvTranspose, function=F.conv_transpose2d, rank=2):
    """The transpose of `Conv2d`, which enlarges an image by `stride`."""


class ConvTranspose3d(_ConvTranspose, function=F.conv_transpose3d, rank=3):
    """The transpose of `Conv3d`, which enlarges a volume by `stride`."""


# PyTorch's name for it.
_ConvTransposeNd = _ConvTranspose
