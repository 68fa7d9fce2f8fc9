"""Activation functions as modules."""

from __future__ import annotations

from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn import init as initializers
from pliant.nn.functional.operands import expect_rank
from pliant.nn.modules.attention import MultiheadAttention as MultiheadAttention  # where PyTorch keeps it
from pliant.nn.modules.layer import FunctionLayer, Layer, UnaryLayer, new_parameter
from pliant.nn.modules.module import Module
from pliant.ops.types import DeviceLike


class _Plain(UnaryLayer):
    def __init__(self) -> None:
        super().__init__()


class _WithInPlace(UnaryLayer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class _WithAlpha(UnaryLayer):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class _Shrink(UnaryLayer):
    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__(lambd=lambd)


class _OverDimension(UnaryLayer):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__(dim=dim)


class ReLU(_WithInPlace, function=F.relu):
    """`max(x, 0)`."""


class SELU(_WithInPlace, function=F.selu):
    """An ELU that is scaled to keep a mean of 0 and a variance of 1."""


class SiLU(_WithInPlace, function=F.silu):
    """`x * sigmoid(x)`."""


class Mish(_WithInPlace, function=F.mish):
    """`x * tanh(softplus(x))`."""


class Hardsigmoid(_WithInPlace, function=F.hardsigmoid):
    """`relu6(x + 3) / 6`."""


class Hardswish(_WithInPlace, function=F.hardswish):
    """`x * hardsigmoid(x)`."""


class ELU(_WithAlpha, function=F.elu):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""


class CELU(_WithAlpha, function=F.celu):
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""


class Hardshrink(_Shrink, function=F.hardshrink):
    """Zero within `lambd` of zero, and `x` elsewhere."""


class Softshrink(_Shrink, function=F.softshrink):
    """`x` moved towards zero by at most `lambd`."""


class Softmax(_OverDimension, function=F.softmax):
    """`exp(x)`, scaled to sum to 1 along `dim`."""


class Softmin(_OverDimension, function=F.softmin):
    """`softmax(-x)`."""


class LogSoftmax(_OverDimension, function=F.log_softmax):
    """`log(softmax(x))`, without the overflow."""


class Sigmoid(_Plain, function=F.sigmoid):
    """`1 / (1 + exp(-x))`."""


class LogSigmoid(_Plain, function=F.logsigmoid):
    """`log(sigmoid(x))`, without the overflow."""


class Tanh(_Plain, function=F.tanh):
    """The hyperbolic tangent."""


class Tanhshrink(_Plain, function=F.tanhshrink):
    """`x - tanh(x)`."""


class Softsign(_Plain, function=F.softsign):
    """`x / (1 + abs(x))`."""


class GELU(UnaryLayer, function=F.gelu):
    """`x` times the normal distribution function of `x`, which `approximate="tanh"` estimates."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__(approximate=approximate)


class GLU(UnaryLayer, function=F.glu):
    """The first half along `dim`, times the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim=dim)


class Hardtanh(UnaryLayer, function=F.hardtanh):
    """`x` clamped between `min_val` and `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        if max_val <= min_val:
            raise AssertionError(f"Hardtanh: max_val ({max_val}) must be greater than min_val ({min_val})")
        super().__init__(min_val=min_val, max_val=max_val, inplace=inplace)


class ReLU6(Hardtanh):
    """`x` clamped between 0 and 6."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)


class LeakyReLU(UnaryLayer, function=F.leaky_relu):
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(negative_slope=negative_slope, inplace=inplace)


class Softplus(UnaryLayer, function=F.softplus):
    """`log(1 + exp(beta * x)) / beta`, or just `x` once `beta * x` exceeds `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__(beta=beta, threshold=threshold)


class Threshold(UnaryLayer, function=F.threshold):
    """`x` where it exceeds `threshold`, and `value` elsewhere."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(threshold=threshold, value=value, inplace=inplace)


class RReLU(FunctionLayer, function=F.rrelu):
    """A leaky ReLU whose slope is drawn from `lower` to `upper` in training, and is their mean in evaluation."""

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        super().__init__(lower=lower, upper=upper, inplace=inplace)

    def forward(self, input: Tensor) -> Tensor:
        return self._call_function(input, training=self.training)


class PReLU(Layer):
    """A leaky ReLU that learns its slope: one in all, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: DeviceLike = None, dtype: DType | None = None
    ) -> None:
        super().__init__(num_parameters=num_parameters, init=init)
        self.register_parameter("weight", new_parameter((num_parameters,), device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Give every slope its first value."""
        initializers.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)


class Softmax2d(Module):
    """A softmax over the channels at each pixel."""

    def forward(self, input: Tensor) -> Tensor:
        expect_rank("Softmax2d", "input", input, 3, 4, ValueError)
        return F.softmax(input, -3)
