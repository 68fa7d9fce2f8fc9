"""Pooling layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn.functional.spatial import Ints, per_dimension
from pliant.nn.modules.layer import FunctionLayer, UnaryLayer


class _Windowed(UnaryLayer):
    """Pools windows of `kernel_size`, which lie side by side unless a `stride` is given."""

    def __init__(self, kernel_size: Ints, stride: Ints | None, **settings: object) -> None:
        super().__init__(kernel_size=kernel_size, stride=kernel_size if stride is None else stride, **settings)


class _MaxPool(_Windowed):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            kernel_size, stride, padding=padding, dilation=dilation, return_indices=return_indices, ceil_mode=ceil_mode
        )


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """The maximum of each window of sequences."""


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """The maximum of each window of images."""


class MaxPool3d(_MaxPool, function=F.max_pool3d):
    """The maximum of each window of volumes."""


class _MaxUnpool(FunctionLayer):
    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        settings = {"kernel_size": kernel_size, "stride": kernel_size if stride is None else stride, "padding": padding}
        super().__init__(**{name: per_dimension(value, self._rank) for name, value in settings.items()})

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return self._call_function(input, indices, output_size=output_size)


class MaxUnpool1d(_MaxUnpool, function=F.max_unpool1d, rank=1):
    """Puts the maxima of `MaxPool1d` back at their indices, among zeros."""


class MaxUnpool2d(_MaxUnpool, function=F.max_unpool2d, rank=2):
    """Puts the maxima of `MaxPool2d` back at their indices, among zeros."""


class MaxUnpool3d(_MaxUnpool, function=F.max_unpool3d, rank=3):
    """Puts the maxima of `MaxPool3d` back at their indices, among zeros."""


class AvgPool1d(_Windowed, function=F.avg_pool1d):
    """The mean of each window of sequences."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        kernel_size, padding = per_dimension(kernel_size, 1), per_dimension(padding, 1)
        stride = None if stride is None else per_dimension(stride, 1)
        super().__init__(kernel_size, stride, padding=padding, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


class _AvgPool(_Windowed):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size,
            stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            divisor_override=divisor_override,
        )


class AvgPool2d(_AvgPool, function=F.avg_pool2d):
    """The mean of each window of images."""


class AvgPool3d(_AvgPool, function=F.avg_pool3d):
    """The mean of each window of volumes."""


class _LPPool(UnaryLayer):
    def __init__(
        self, norm_type: float, kernel_size: Ints, stride: Ints | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__(norm_type=norm_type, kernel_size=kernel_size, stride=stride, ceil_mode=ceil_mode)


class LPPool1d(_LPPool, function=F.lp_pool1d):
    """`sum(x**p) ** (1 / p)` over each window of sequences, where `p` is `norm_type`."""


class LPPool2d(_LPPool, function=F.lp_pool2d):
    """`sum(x**p) ** (1 / p)` over each window of images, where `p` is `norm_type`."""


class LPPool3d(_LPPool, function=F.lp_pool3d):
    """`sum(x**p) ** (1 / p)` over each window of volumes, where `p` is `norm_type`."""


class _AdaptiveMaxPool(UnaryLayer):
    def __init__(self, output_size: int | Sequence[int | None] | None, return_indices: bool = False) -> None:
        super().__init__(output_size=output_size, return_indices=return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool, function=F.adaptive_max_pool1d):
    """Brings sequences of any size to `output_size` by taking maxima."""


class AdaptiveMaxPool2d(_AdaptiveMaxPool, function=F.adaptive_max_pool2d):
    """Brings images of any size to `output_size` by taking maxima."""


class AdaptiveMaxPool3d(_AdaptiveMaxPool, function=F.adaptive_max_pool3d):
    """Brings volumes of any size to `output_size` by taking maxima."""


class _AdaptiveAvgPool(UnaryLayer):
    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        super().__init__(output_size=output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool, function=F.adaptive_avg_pool1d):
    """Brings sequences of any size to `output_size` by taking means."""


class AdaptiveAvgPool2d(_AdaptiveAvgPool, function=F.adaptive_avg_pool2d):
    """Brings images of any size to `output_size` by taking means."""


class AdaptiveAvgPool3d(_AdaptiveAvgPool, function=F.adaptive_avg_pool3d):
    """Brings volumes of any size to `output_size` by taking means."""


class _FractionalMaxPool(FunctionLayer):
    def __init__(
        self,
        kernel_size: Ints,
        output_size: Ints | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        if (output_size is None) == (output_ratio is None):
            raise ValueError(f"{type(self).__name__}: give exactly one of output_size and output_ratio")
        super().__init__(
            kernel_size=per_dimension(kernel_size, self._rank),
            output_size=None if output_size is None else per_dimension(output_size, self._rank),
            output_ratio=None if output_ratio is None else per_dimension(output_ratio, self._rank),
            return_indices=return_indices,
        )
        self.register_buffer("_random_samples", _random_samples)

    def forward(self, input: Tensor) -> Any:
        return self._call_function(input, _random_samples=self._random_samples)


class FractionalMaxPool2d(_FractionalMaxPool, function=F.fractional_max_pool2d, rank=2):
    """The maxima of randomly spaced windows of images."""


class FractionalMaxPool3d(_FractionalMaxPool, function=F.fractional_max_pool3d, rank=3):
    """The maxima of randomly spaced windows of volumes."""
