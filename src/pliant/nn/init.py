"""Fill parameters with their first values. Each function writes in place, out of autograd's sight."""

from __future__ import annotations

import math

import pliant
from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import expect_choice, expect_rank
from pliant.ops.making.generators import Generator

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ["linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a signal's variance through `nonlinearity`. `param` is the slope of a leaky ReLU."""
    if nonlinearity in _GAINS:
        return _GAINS[nonlinearity]
    if nonlinearity != "leaky_relu":
        raise ValueError(f"calculate_gain: unknown nonlinearity {nonlinearity!r}; use one of {[*_GAINS, 'leaky_relu']}")
    slope = 0.01 if param is None else param
    if isinstance(slope, bool) or not isinstance(slope, int | float):
        raise ValueError(f"calculate_gain: the negative slope must be a number, not {param!r}")
    return math.sqrt(2 / (1 + slope**2))


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw uniformly from `a` to `b`."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw from a normal distribution."""
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Draw from the part of a normal distribution that lies between `a` and `b`."""
    from scipy import stats

    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_: expected a < b and std > 0, got a={a}, b={b} and std={std}")
    quantiles = pliant.zeros(tensor.shape, dtype=pliant.float64).uniform_(generator=generator)
    values = stats.truncnorm.ppf(quantiles.numpy(force=True), (a - mean) / std, (b - mean) / std, mean, std)
    return tensor.copy_(pliant.tensor(values)).clamp_(a, b)


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Set every element to `val`."""
    return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    """Set every element to one."""
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    """Set every element to zero."""
    return constant_(tensor, 0)


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    """Make a matrix the identity, so that a linear layer passes on as many of its inputs as it can."""
    expect_rank("eye_", "tensor", tensor, 2, 2, error=ValueError)
    return tensor.copy_(pliant.eye(*tensor.shape))


@no_grad()
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Make a convolution's weight pass on as many of each group's input channels as it can."""
    expect_rank("dirac_", "tensor", tensor, 3, 5, error=ValueError)
    outputs, inputs, *kernel = tensor.shape
    if outputs % groups:
        raise ValueError(f"dirac_: {outputs} output channels cannot be divided into {groups} groups")
    centre = (..., *(size // 2 for size in kernel))
    tensor.zero_()[centre] = pliant.eye(outputs // groups, inputs, dtype=tensor.dtype).repeat(groups, 1)
    return tensor


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """How many inputs feed each output of a weight, and the reverse. Many programs call it by this name."""
    expect_rank("fan in and fan out", "tensor", tensor, 2, error=ValueError)
    outputs, inputs, *kernel = tensor.shape
    return inputs * math.prod(kernel), outputs * math.prod(kernel)


def _xavier_deviation(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw uniformly, with a variance of `2 * gain**2 / (fan_in + fan_out)`."""
    bound = math.sqrt(3) * _xavier_deviation(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw normally, with a variance of `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, _xavier_deviation(tensor, gain), generator)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor)))
    expect_choice("kaiming initialisation", "mode", mode.lower(), fans)
    return fans[mode.lower()]


def _kaiming_deviation(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, slope) / math.sqrt(max(_calculate_correct_fan(tensor, mode), 1))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draw uniformly, with a variance of `gain**2 / fan`. `a` is the slope of a leaky ReLU."""
    bound = math.sqrt(3) * _kaiming_deviation(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draw normally, with a variance of `gain**2 / fan`. `a` is the slope of a leaky ReLU."""
    return normal_(tensor, 0.0, _kaiming_deviation(tensor, a, mode, nonlinearity), generator)


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Draw a matrix whose rows or columns, whichever are fewer, are orthonormal. Later dimensions count as columns."""
    expect_rank("orthogonal_", "tensor", tensor, 2, error=ValueError)
    if tensor.numel() == 0:
        return tensor
    rows, columns = tensor.flatten(1).shape
    noise = pliant.zeros(max(rows, columns), min(rows, columns), dtype=pliant.float64).normal_(generator=generator)
    basis, triangle = pliant.linalg.qr(noise)
    # QR's own choice of signs would make some matrices likelier than others.
    basis = basis * triangle.diagonal().sign() * gain
    return tensor.copy_((basis if rows >= columns else basis.transpose(0, 1)).reshape(tensor.shape))


@no_grad()
def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Draw a matrix normally, and then zero a random fraction `sparsity` of each column."""
    expect_rank("sparse_", "tensor", tensor, 2, 2, error=ValueError)
    ranks = pliant.zeros(tensor.shape, dtype=pliant.float64).uniform_(generator=generator).argsort(dim=0)
    return normal_(tensor, 0.0, std, generator).masked_fill_(ranks < math.ceil(sparsity * tensor.shape[0]), 0)


# Their names in older programs.
constant, dirac, eye, normal, orthogonal, sparse = constant_, dirac_, eye_, normal_, orthogonal_, sparse_
kaiming_normal, kaiming_uniform, uniform = kaiming_normal_, kaiming_uniform_, uniform_
xavier_normal, xavier_uniform, _no_grad_trunc_normal_ = xavier_normal_, xavier_uniform_, trunc_normal_
