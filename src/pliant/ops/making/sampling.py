"""Random tensors. Each is a fixed function of random bits, so it fuses like any other elementwise op."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import EllipsisType

from pliant.autograd.mutation import write
from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER, DType, computation_dtype
from pliant.core.tensor import Tensor
from pliant.ops.arguments import dtype_of, expect_cpu, expect_tensor, shape_of, size_of
from pliant.ops.making.generators import Generator, draw_bits
from pliant.ops.promotion import Operand, RealOperand, as_tensor_of, broadcast_into, common_dtype, inexact, refuse_kinds
from pliant.ops.reducing.sorting import searchsorted
from pliant.ops.scalars import limits_of, require_fit
from pliant.ops.types import DeviceLike, DTypeLike, Sizes
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert, make_complex, remainder
from pliant.sizes import is_symbolic, require

__all__ = [
    "bernoulli",
    "multinomial",
    "normal",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
]

Shape = tuple[int, ...]
Source = Generator | None

_LARGEST_INT64 = 2**63 - 1


@functools.cache
def _precision(dtype: DType) -> int:
    """How many significant bits a floating-point dtype has."""
    return int(dtypes.float_limits(dtype).nmant) + 1


def _shape(tensor: Tensor) -> Shape:
    """The shape in which to draw one value for each element of a tensor, which may be jagged."""
    return tuple(tensor._unwrap().shape)


def _uniform(op: str, shape: Shape, dtype: DType, generator: Source) -> Tensor:
    """Values from 0 up to 1, in the computation dtype. They are exact in `dtype`, so none rounds to 1."""
    refuse_kinds(op, dtype, BOOLEAN, INTEGER)
    if dtype.is_complex:
        return make_complex(*(_uniform(op, shape, dtype.to_real(), generator) for _ in range(2)))
    bits = draw_bits(op, generator, shape, dtypes.int64 if dtype is dtypes.float64 else dtypes.int32)
    count = 2 ** _precision(dtype)
    return convert(bits & (count - 1), computation_dtype(dtype)) * (1 / count)


def _exponential(op: str, shape: Shape, dtype: DType, generator: Source) -> Tensor:
    """Positive values of rate 1, in the computation dtype."""
    refuse_kinds(op, dtype, BOOLEAN, INTEGER, COMPLEX)
    wide = computation_dtype(dtype)
    # Zero becomes half a step, since samplers divide by these values and take their logarithms.
    return -_uniform(op, shape, wide, generator).clamp(min=0.5 ** (_precision(wide) + 1)).log()


def _normal(op: str, shape: Shape, dtype: DType, generator: Source) -> Tensor:
    """Values of mean 0 and variance 1, in the computation dtype, by the method of Box and Muller."""
    refuse_kinds(op, dtype, BOOLEAN, INTEGER)
    real = computation_dtype(dtype).to_real()
    squared_radius = _exponential(op, shape, real, generator)
    angle = _uniform(op, shape, real, generator) * math.tau
    if dtype.is_complex:
        radius = squared_radius.sqrt()
        return make_complex(radius * angle.cos(), radius * angle.sin())
    return (2 * squared_radius).sqrt() * angle.cos()


def _whole_range(dtype: DType) -> tuple[int, int]:
    """The lowest and highest of the consecutive integers that `dtype` holds."""
    if dtype.is_inexact:
        return -(2 ** _precision(dtype)), 2 ** _precision(dtype)
    lowest, highest = limits_of(dtype)
    return int(lowest), int(highest)


def _integers(op: str, low: int, high: int, shape: Shape, dtype: DType, generator: Source) -> Tensor:
    """Integers from `low` up to, but not including, `high`.

    As in PyTorch they are remainders, so their chances differ by up to one part in `2**63 / (high - low)`.
    """
    refuse_kinds(op, dtype, COMPLEX)
    low, high = size_of(low), size_of(high)
    require(low < high, op + ": the low end {} must be less than the high end {}", low, high)
    lowest, highest = _whole_range(dtype)
    is_static = not (is_symbolic(low) or is_symbolic(high))
    if is_static or dtype is not dtypes.int64:
        template = f"{op}: the range from {{}} to {{}} is out of bounds for {dtype}; use a wider dtype"
        require((low >= lowest) & (high - 1 <= highest), template, low, high)
    bits = draw_bits(op, generator, shape, dtypes.int64)
    span = high - low
    if is_static and span > _LARGEST_INT64:
        # Seen as unsigned, the bits are less than twice the span.
        is_beyond = bits ^ -(2**63) > span - 1 - 2**63
        return bits - is_beyond * as_tensor_of(span % 2**64, dtypes.int64) + low
    return convert(remainder(bits & _LARGEST_INT64, as_tensor_of(span, dtypes.int64)) + low, dtype)


def _factory(
    op: str,
    sample: Callable[[str, Shape, DType, Source], Tensor],
    size: Sequence[Sizes],
    generator: Source,
    dtype: DTypeLike,
    device: DeviceLike,
    requires_grad: bool,
) -> Tensor:
    expect_cpu(op, device)
    dtype = dtype_of(op, dtype, dtypes.get_default_dtype())
    return convert(sample(op, shape_of(op, size), dtype, generator), dtype).requires_grad_(requires_grad)


def rand(
    *size: Sizes,
    generator: Source = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform values from 0 up to, but not including, 1."""
    return _factory("rand", _uniform, size, generator, dtype, device, requires_grad)


def randn(
    *size: Sizes,
    generator: Source = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Normal values of mean 0 and variance 1."""
    return _factory("randn", _normal, size, generator, dtype, device, requires_grad)


def randint(
    low: int | None = None,
    high: Sizes | None = None,
    size: Sizes | None = None,
    *,
    generator: Source = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform integers from `low` up to, but not including, `high`. `randint(high, size)` starts from 0."""
    expect_cpu("randint", device)
    given = [value for value in (low, high, size) if value is not None]
    if len(given) < 2 or not isinstance(given[-1], tuple | list):
        raise TypeError("randint: expected (high, size) or (low, high, size), where size is a tuple")
    start, stop, size = (0, *given)[-3:]
    shape, dtype = shape_of("randint", (size,)), dtype_of("randint", dtype, dtypes.int64)
    return _integers("randint", size_of(start), size_of(stop), shape, dtype, generator).requires_grad_(requires_grad)


def rand_like(
    input: Tensor,
    *,
    generator: Source = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`rand` with the shape and dtype of `input`."""
    size = (_shape(expect_tensor("rand_like", input)),)
    return input._rewrap(_factory("rand_like", _uniform, size, generator, dtype or input.dtype, device, requires_grad))


def randn_like(
    input: Tensor,
    *,
    generator: Source = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`randn` with the shape and dtype of `input`."""
    size = (_shape(expect_tensor("randn_like", input)),)
    return input._rewrap(_factory("randn_like", _normal, size, generator, dtype or input.dtype, device, requires_grad))


def randint_like(
    input: Tensor,
    low: int | None = None,
    high: int | None = None,
    *,
    generator: Source = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`randint` with the shape and dtype of `input`."""
    size, dtype = _shape(expect_tensor("randint_like", input)), dtype or input.dtype
    return input._rewrap(
        randint(low, high, size, generator=generator, dtype=dtype, device=device, requires_grad=requires_grad)
    )


def randperm(
    n: int, *, generator: Source = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """The integers from 0 to `n - 1` in random order."""
    expect_cpu("randperm", device)
    shape, dtype = shape_of("randperm", (size_of(n),)), dtype_of("randperm", dtype, dtypes.int64)
    if dtype is not dtypes.int64:
        require(shape[0] - 1 <= _whole_range(dtype)[1], f"randperm: n={{}} is too large for {dtype}", shape[0])
    # The 64-bit mixer is one to one, so no two keys tie.
    order = draw_bits("randperm", generator, shape, dtypes.int64).argsort()
    return convert(order, dtype).requires_grad_(requires_grad)


def _expect(op: str, holds: Tensor | bool, rule: str, value: RealOperand) -> None:
    """Check a parameter of a distribution, which is a number or a tensor."""
    if isinstance(value, Tensor) and isinstance(holds, Tensor):
        ensure(holds, f"{op}: {rule}, but got {{}}", value.detach())
    else:
        require(holds, f"{op}: {rule}, but got {{}}", value)


def normal(
    mean: Operand = 0.0,
    std: RealOperand = 1.0,
    size: Sizes | None = None,
    *,
    generator: Source = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Normal values. The shape is `size` for two numbers, and else that of the tensors. No gradient flows."""
    promoted = inexact(common_dtype("normal", mean, std))
    _expect("normal", std >= 0, "std must not be negative", std)
    if (isinstance(mean, Tensor) or isinstance(std, Tensor)) != (size is None):
        raise TypeError("normal: pass either two numbers and a size, or at least one tensor and no size")
    if size is None:
        mean = mean.detach() if isinstance(mean, Tensor) else mean
        std = std.detach() if isinstance(std, Tensor) else std
        draws = randn_like(as_tensor_of(mean + std, promoted), generator=generator, dtype=promoted, device=device)
    else:
        draws = randn(size, generator=generator, dtype=dtype, device=device)
    return convert(draws * std + mean, dtype_of("normal", dtype, draws.dtype)).requires_grad_(requires_grad)


def _trials(op: str, like: Tensor, p: RealOperand, generator: Source) -> Tensor:
    """Ones with probability `p` and else zeros, with the shape and dtype of `like`."""
    _expect(op, (p >= 0) & (p <= 1), "a probability must be between 0 and 1", p)
    is_double = dtypes.float64 in (like.dtype, common_dtype(op, p))
    draws = like._rewrap(_uniform(op, _shape(like), dtypes.float64 if is_double else dtypes.float32, generator))
    chances = as_tensor_of(p, draws.dtype)
    return convert(draws < (broadcast_into(op, chances, like.shape) if chances.ndim else chances), like.dtype)


def bernoulli(input: Tensor, p: float | None = None, *, generator: Source = None) -> Tensor:
    """Ones with the probabilities in `input`, or with probability `p`, and else zeros."""
    if p is None:
        refuse_kinds("bernoulli", expect_tensor("bernoulli", input).dtype, BOOLEAN, INTEGER, COMPLEX)
    return _trials("bernoulli", input, input if p is None else p, generator)


def multinomial(input: Tensor, num_samples: int, replacement: bool = False, *, generator: Source = None) -> Tensor:
    """Positions along the last dimension of a vector or matrix of weights, drawn in proportion to those."""
    if expect_tensor("multinomial", input).ndim not in (1, 2) or not input.dtype.is_floating_point:
        raise RuntimeError(f"multinomial: expected a vector or matrix of floats, got {input.dtype} {input.ndim}-d")
    count, choices = size_of(num_samples), input.shape[-1]
    require(count > 0, "multinomial: the number of samples must be positive, not {}", count)
    weights = convert(input.detach(), dtypes.float64)
    _expect("multinomial", (weights >= 0) & (weights < math.inf), "weights must be finite and not negative", weights)
    totals = weights.sum(-1, keepdim=True)
    _expect("multinomial", totals > 0, "the weights of a row must have a positive sum", totals)
    if replacement:
        bounds = (weights / totals).cumsum(-1)
        draws = _uniform("multinomial", (*input.shape[:-1], count), dtypes.float64, generator)
        # Scaling by the last bound, which may have rounded to just under 1, keeps every draw in range.
        return searchsorted(bounds, draws * bounds.select(-1, -1).unsqueeze(-1), right=True)
    require(count <= choices, "multinomial: cannot draw {} of {} positions without replacement", count, choices)
    # Exponential clocks whose rates are the weights ring in the order of sampling without replacement.
    clocks = input._rewrap(_exponential("multinomial", _shape(input), dtypes.float64, generator))
    return (weights / totals / clocks).topk(count).indices


def _fill(op: str, target: Tensor, samples: Tensor) -> Tensor:
    write(target, target._rewrap(convert(samples, target.dtype)), op)
    return target


def uniform_(self: Tensor, from_: float = 0.0, to: float = 1.0, *, generator: Source = None) -> Tensor:
    """Fill with uniform values from `from_`, which may also be named `from`, up to `to`."""
    low, high = from_, to
    require(low <= high, "uniform_: the low end {} must not be above the high end {}", low, high)
    refuse_kinds("uniform_", self.dtype, BOOLEAN, INTEGER)
    require(high - low < math.inf, "uniform_: the range from {} to {} is not finite", low, high)
    for value in (low, high, high - low):
        require_fit("uniform_", value, self.dtype)
    samples = _uniform("uniform_", _shape(self), self.dtype, generator) * (high - low)
    if self.dtype.is_complex:
        return _fill("uniform_", self, samples + low * (1 + 1j))
    # Rounding may carry a value up to the high end, which is excluded.
    samples = convert(samples + low, self.dtype)
    return _fill("uniform_", self, samples.where(samples < high, low))


def normal_(self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Source = None) -> Tensor:
    """Fill with normal values."""
    _expect("normal_", std >= 0, "std must not be negative", std)
    return _fill("normal_", self, _normal("normal_", _shape(self), self.dtype, generator) * std + mean)


def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Source = None) -> Tensor:
    """Fill with exponentially distributed values of rate `lambd`."""
    _expect("exponential_", lambd > 0, "the rate must be positive", lambd)
    return _fill("exponential_", self, _exponential("exponential_", _shape(self), self.dtype, generator) / lambd)


def log_normal_(self: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Source = None) -> Tensor:
    """Fill with values whose logarithms are normal, with this `mean` and `std`."""
    _expect("log_normal_", std > 0, "std must be positive", std)
    refuse_kinds("log_normal_", self.dtype, COMPLEX)
    return _fill("log_normal_", self, (_normal("log_normal_", _shape(self), self.dtype, generator) * std + mean).exp())


def cauchy_(self: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Source = None) -> Tensor:
    """Fill with Cauchy values, half of which lie within `sigma` of `median`."""
    _expect("cauchy_", sigma > 0, "sigma must be positive", sigma)
    refuse_kinds("cauchy_", self.dtype, COMPLEX)
    shares = _uniform("cauchy_", _shape(self), computation_dtype(self.dtype), generator)
    lowest, highest = limits_of(self.dtype)
    # The tails are so heavy that a narrow dtype would soon overflow.
    return _fill("cauchy_", self, (((shares - 0.5) * math.pi).tan() * sigma + median).clamp(lowest, highest))


def geometric_(self: Tensor, p: float, *, generator: Source = None) -> Tensor:
    """Fill with how many trials it takes to succeed, if each does with probability `p`."""
    _expect("geometric_", (p > 0) & (p < 1), "p must lie strictly between 0 and 1", p)
    refuse_kinds("geometric_", self.dtype, BOOLEAN, COMPLEX)
    waits = _exponential("geometric_", _shape(self), dtypes.float64, generator)
    return _fill("geometric_", self, (waits / -(-as_tensor_of(p, dtypes.float64)).log1p()).ceil())


def bernoulli_(self: Tensor, p: RealOperand = 0.5, *, generator: Source = None) -> Tensor:
    """Fill with ones with probability `p`, which is a number or a tensor, and else zeros."""
    write(self, _trials("bernoulli_", self, p, generator), "bernoulli_")
    return self


def random_(
    self: Tensor, from_: int | None = None, to: int | EllipsisType | None = ..., *, generator: Source = None
) -> Tensor:
    """Fill with uniform integers: `random_(from_, to)`, or `random_(to)` from 0.

    Without an upper end, or with `None` for it, they go as far as the dtype is exact.
    """
    low, high = (None, from_) if to is ... else (from_, to)
    low, high = 0 if low is None else low, _whole_range(self.dtype)[1] + 1 if high is None else high
    return _fill("random_", self, _integers("random_", low, high, _shape(self), self.dtype, generator))
