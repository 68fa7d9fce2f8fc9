"""Activation functions, and the in-place forms of those that have one."""

from __future__ import annotations

import functools
import math

from pliant.core.dtypes import BOOLEAN, COMPLEX, DType, computation_dtype
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, weighted
from pliant.nn.functional.operands import along, as_float, as_float_or_complex, expect_choice, expect_rank, matching
from pliant.ops.arguments import axis_of, expect_tensor
from pliant.ops.autocast import autocasting
from pliant.ops.in_place import in_place, scalar_tensor_of
from pliant.ops.making.creation import arange
from pliant.ops.making.sampling import rand_like
from pliant.ops.pointwise.logic import where
from pliant.ops.promotion import as_tensor_of, promote, refuse_kinds
from pliant.primitives import activations as primitive
from pliant.primitives.elementwise import convert, zero_where
from pliant.sizes import require

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805

# Making an in-place form costs as much as a small call of it.
_in_place = functools.cache(in_place)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`."""
    return relu_(input) if inplace else expect_tensor("relu", input).relu()


def relu_(input: Tensor) -> Tensor:
    """The in-place form of `relu`."""
    return expect_tensor("relu_", input).relu_()


@compiled_when_large
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`input` where it exceeds `threshold`, and `value` elsewhere."""
    if inplace:
        return threshold_(input, threshold, value)
    refuse_kinds("threshold", expect_tensor("threshold", input).dtype, BOOLEAN, COMPLEX)
    x = convert(input, computation_dtype(input.dtype))
    return input.masked_fill(x <= scalar_tensor_of("threshold", threshold, x.dtype), value)


_threshold = threshold  # a parameter hides this name below


def threshold_(input: Tensor, threshold: float, value: float) -> Tensor:
    """The in-place form of `threshold`."""
    return _in_place(_threshold)(input, threshold, value)


@compiled_when_large
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` limited to the range from `min_val` to `max_val`. At the limits the gradient is 0."""
    if inplace:
        return hardtanh_(input, min_val, max_val)
    refuse_kinds("hardtanh", expect_tensor("hardtanh", input).dtype, BOOLEAN, COMPLEX)
    template = "hardtanh: min_val {} cannot be greater than max_val {}"
    require(min_val <= max_val, template, min_val, max_val, error=ValueError)
    if not input.dtype.is_signed:
        require(min_val >= 0, "hardtanh: an unsigned tensor cannot have the negative limit {}", min_val)
    low, high = (scalar_tensor_of("hardtanh", limit, input.dtype) for limit in (min_val, max_val))
    return where(input <= low, low, where(input >= high, high, input))


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """The in-place form of `hardtanh`."""
    return _in_place(hardtanh)(input, min_val, max_val)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input` limited to the range from 0 to 6."""
    return hardtanh(input, 0.0, 6.0, inplace)


@compiled_when_large
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(input + 3) / 6`."""
    if inplace:
        return _in_place(hardsigmoid)(input)
    return convert(relu6(as_float("hardsigmoid", input) + 3) / 6, input.dtype)


@compiled_when_large
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    if inplace:
        return _in_place(hardswish)(input)
    x = as_float("hardswish", input)
    return convert(x * hardsigmoid(x), input.dtype)


def _exponential_below_zero(x: Tensor, alpha: float, rate: float | None = None) -> Tensor:
    is_positive = x > 0
    # A large positive element would overflow in the branch that it does not take, and its gradient would be NaN.
    negative = zero_where(is_positive, x)
    return where(is_positive, x, alpha * (negative if rate is None else negative * rate).expm1())


@compiled_when_large
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    if inplace:
        return elu_(input, alpha)
    return convert(_exponential_below_zero(as_float("elu", input), alpha), input.dtype)


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """The in-place form of `elu`."""
    return _in_place(elu)(input, alpha)


@compiled_when_large
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, with the constants that keep a mean of 0 and a variance of 1 from layer to layer."""
    if inplace:
        return selu_(input)
    return convert(SELU_SCALE * _exponential_below_zero(as_float("selu", input), SELU_ALPHA), input.dtype)


def selu_(input: Tensor) -> Tensor:
    """The in-place form of `selu`."""
    return _in_place(selu)(input)


@compiled_when_large
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""
    if inplace:
        return celu_(input, alpha)
    require(alpha != 0, "celu: alpha cannot be 0, since the input is divided by it")
    return convert(_exponential_below_zero(as_float("celu", input), alpha, 1 / alpha), input.dtype)


def celu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """The in-place form of `celu`."""
    return _in_place(celu)(input, alpha)


def _sloped_below_zero(x: Tensor, slope: float | Tensor) -> Tensor:
    return where(x > 0, x, x * slope)


@compiled_when_large
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `negative_slope * input` elsewhere."""
    if inplace:
        return leaky_relu_(input, negative_slope)
    return convert(_sloped_below_zero(as_float("leaky_relu", input), negative_slope), input.dtype)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """The in-place form of `leaky_relu`."""
    return _in_place(leaky_relu)(input, negative_slope)


@autocasting
@compiled_when_large
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one for all of `input`, or one for each entry of its dimension 1."""
    x, slope = as_float("prelu", input), matching("prelu", "weight", weight, input.dtype)
    expect_rank("prelu", "weight", slope, 0, 1)
    if slope.ndim:
        count, channels = slope.shape[0], x.shape[1] if x.ndim > 1 else 1
        template = "prelu: there are {} slopes for {} channels; give one slope, or one for each channel"
        require((count == 1) | (count == channels), template, count, channels)
        slope = along(slope, 1, x.ndim) if x.ndim > 1 else slope.reshape(())
    return convert(_sloped_below_zero(x, slope), input.dtype)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` whose slopes are drawn uniformly from `lower` to `upper` in training, and else lie midway."""
    if inplace:
        return rrelu_(input, lower, upper, training)
    require(lower <= upper, "rrelu: the lower bound {} cannot be greater than the upper bound {}", lower, upper)
    x = as_float("rrelu", input)
    share = rand_like(x) if training else 0.5
    return convert(_sloped_below_zero(x, lower + (upper - lower) * share), input.dtype)


def rrelu_(input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    """The in-place form of `rrelu`."""
    return _in_place(rrelu)(input, lower, upper, training)


@compiled_when_large(work=weighted(4))
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it, or with `approximate="tanh"` a close fit to that."""
    expect_choice("gelu", "approximate", approximate, ("none", "tanh"), RuntimeError)
    x = as_float("gelu", input)
    if approximate == "tanh":
        spread = (x * (math.sqrt(2 / math.pi) + math.sqrt(2 / math.pi) * 0.044715 * (x * x))).tanh()
    else:
        spread = (x * math.sqrt(0.5)).erf()
    return convert(x * (0.5 * spread + 0.5), input.dtype)


@compiled_when_large
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    if inplace:
        return _in_place(silu)(input)
    x = as_float_or_complex("silu", input)
    return convert(x * x.sigmoid(), input.dtype)


@compiled_when_large
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    if inplace:
        return _in_place(mish)(input)
    x = as_float("mish", input)
    return convert(x * (-primitive.log_sigmoid(-x)).tanh(), input.dtype)


@compiled_when_large
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `input` along `dim`, times the sigmoid of the second half."""
    expect_rank("glu", "input", input, 1)
    x, axis = as_float("glu", input), axis_of("glu", dim, input.ndim)
    size = x.shape[axis]
    require(size % 2 == 0, "glu: dimension {} must have an even size to be halved, not {}", axis, size)
    values, gates = x.narrow(axis, 0, size // 2), x.narrow(axis, size // 2, size // 2)
    return convert(values * gates.sigmoid(), input.dtype)


@compiled_when_large
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(input))`, without overflow."""
    return convert(primitive.log_sigmoid(as_float("logsigmoid", input)), input.dtype)


@compiled_when_large
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, or `input` itself where `beta * input` exceeds `threshold`."""
    x = as_float("softplus", input)
    scaled = x * beta
    return convert(where(scaled > threshold, x, primitive.log_sigmoid(-scaled) / -beta), input.dtype)


def softsign(input: Tensor) -> Tensor:
    """`input / (1 + abs(input))`."""
    (x,), dtype = promote("softsign", expect_tensor("softsign", input), to_inexact=True)
    return convert(x / (1 + x.abs()), dtype)


def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`."""
    (x,), dtype = promote("tanhshrink", expect_tensor("tanhshrink", input), to_inexact=True)
    return convert(x - x.tanh(), dtype)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`input`, with zero wherever its magnitude is at most `lambd`."""
    return zero_where(as_float("hardshrink", input).abs() <= as_tensor_of(lambd, input.dtype), input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`input` moved towards zero by `lambd`, but not past it."""
    require(lambd >= 0, "softshrink: lambd must be at least 0, not {}", lambd)
    x = as_float("softshrink", input)
    return convert(zero_where(x.abs() <= lambd, where(x > 0, x - lambd, x + lambd)), input.dtype)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return expect_tensor("tanh", input).tanh()


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return expect_tensor("sigmoid", input).sigmoid()


def _softmax_dim(op: str, input: Tensor, dim: int | None) -> int:
    """`dim`, or PyTorch's old default. The warning finds the user's line itself, so `_stacklevel` is not needed."""
    expect_tensor(op, input)
    if dim is not None:
        return dim
    warn(f"{op}: leaving the dimension implicit is deprecated; pass dim=")
    return 0 if input.ndim in (0, 1, 3) else 1


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    dim = _softmax_dim("softmax", input, dim)
    return input.softmax(dim, dtype=dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`softmax(-input)`."""
    dim = _softmax_dim("softmin", input, dim)
    return (-input).softmax(dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    """`log(softmax(input))`, without overflow."""
    dim = _softmax_dim("log_softmax", input, dim)
    return input.log_softmax(dim, dtype=dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A differentiable draw from the categorical distribution along `dim`, sharper for a lower temperature `tau`.

    With `hard`, the result is one-hot and has the gradient of the soft draw. `eps` is deprecated and has no effect.
    """
    if eps != 1e-10:
        warn("gumbel_softmax: eps is deprecated and has no effect")
    x = as_float("gumbel_softmax", logits)
    # A uniform draw can be exactly 0, which would rule its class out.
    uniform = rand_like(x).clamp(min=1e-30)
    soft = ((x - (-uniform.log()).log()) / tau).softmax(dim)
    if not hard:
        return convert(soft, logits.dtype)
    axis = axis_of("gumbel_softmax", dim, x.ndim)
    classes = along(arange(x.shape[axis]), axis, x.ndim) if x.ndim else 0
    return convert((soft.argmax(axis, keepdim=True) == classes) + (soft - soft.detach()), logits.dtype)
