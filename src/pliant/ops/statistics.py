"""Variances, vector norms, and sums of exponentials."""

from __future__ import annotations

import math
from typing import Any

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER, DType
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large
from pliant.ops.arguments import (
    Dims,
    axes_of,
    dtype_of,
    expect_inexact,
    expect_tensor,
    one_axis_of,
    require_nonempty,
)
from pliant.ops.promotion import inexact, refuse_kinds
from pliant.ops.reductions import drop_axes, widened
from pliant.primitives.creation import number
from pliant.primitives.elementwise import convert, sign, where, zero_where
from pliant.primitives.reductions import reduce_max, reduce_min, reduce_sum
from pliant.primitives.transcendental import exp, log
from pliant.primitives.views import detach
from pliant.sizes import sym_max

__all__ = ["dist", "log_softmax", "logsumexp", "softmax", "std", "std_mean", "var", "var_mean"]


def _below_peak(op: str, input: Tensor, dim: int, dtype: Any) -> tuple[Tensor, tuple[int, ...], DType]:
    """`input` less its maximum along `dim`, so that no exponential overflows. The shift cancels, so it is detached."""
    axes, dtype = one_axis_of(op, input, dim), dtype_of(op, dtype, input.dtype)
    refuse_kinds(op, dtype, BOOLEAN, INTEGER, COMPLEX)
    x = widened(input, dtype)
    return x - reduce_max(detach(x), axes=axes), axes, dtype


@compiled_when_large
def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """The exponentials of `input`, scaled to sum to 1 along `dim`."""
    shifted, axes, dtype = _below_peak("softmax", input, dim, dtype)
    weights = exp(shifted)
    return convert(weights * (1 / reduce_sum(weights, axes=axes)), dtype)


@compiled_when_large
def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """`log(softmax(input, dim))`, accurate even where the softmax underflows."""
    shifted, axes, dtype = _below_peak("log_softmax", input, dim, dtype)
    return convert(shifted - log(reduce_sum(exp(shifted), axes=axes)), dtype)


@compiled_when_large
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input), dim))`, without overflow."""
    axes = axes_of("logsumexp", dim, expect_tensor("logsumexp", input).ndim)
    dtype = inexact(input.dtype)
    x = widened(input, dtype)
    peak = reduce_max(detach(x).real, axes=axes)
    peak = zero_where(abs(peak) == math.inf, peak)
    return convert(drop_axes(log(reduce_sum(exp(x - peak), axes=axes)) + peak, axes, keepdim), dtype)


def _squared_magnitude(x: Tensor) -> Tensor:
    return x.real * x.real + x.imag * x.imag if x.dtype.is_complex else x * x


def _power_flat_at_zero(x: Tensor, exponent: Any) -> Tensor:
    """`x ** exponent` for a positive exponent, with a gradient of zero at zero, where a root's is infinite."""
    is_zero = x == 0
    return zero_where(is_zero, where(is_zero, number(1, x.dtype), x) ** exponent)


def _spread(
    op: str, input: Tensor, dim: Any, unbiased: Any, keepdim: bool, correction: Any, take_root: bool
) -> tuple[Tensor, Tensor]:
    """The variance or its root, and the mean. It takes two passes, since a difference of two sums would cancel."""
    expect_inexact(op, expect_tensor(op, input).dtype)
    if type(dim) is bool:
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{op}: pass either 'unbiased' or 'correction', not both")
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    axes = axes_of(op, dim, input.ndim)
    x, count = widened(input, input.dtype), input._count(axes)
    mean = reduce_sum(x, axes=axes) / count
    freedom = (count - correction).clamp(min=0) if isinstance(count, Tensor) else sym_max(count - correction, 0)
    spread = reduce_sum(_squared_magnitude(x - mean), axes=axes) / freedom
    if take_root:
        spread = _power_flat_at_zero(spread, 0.5)
    spread, mean = drop_axes(spread, axes, keepdim), drop_axes(mean, axes, keepdim)
    return convert(spread, input.dtype.to_real()), convert(mean, input.dtype)


@compiled_when_large
def var(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    """The variance over `dim`, or over everything. It divides by the count less `correction`, which defaults to 1."""
    return _spread("var", input, dim, unbiased, keepdim, correction, take_root=False)[0]


@compiled_when_large
def std(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    """The standard deviation, which is the square root of `var`."""
    return _spread("std", input, dim, unbiased, keepdim, correction, take_root=True)[0]


def var_mean(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> tuple[Tensor, Tensor]:
    """`var` and `mean` together."""
    return _spread("var_mean", input, dim, unbiased, keepdim, correction, take_root=False)


def std_mean(
    input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> tuple[Tensor, Tensor]:
    """`std` and `mean` together."""
    return _spread("std_mean", input, dim, unbiased, keepdim, correction, take_root=True)


def _norm(x: Tensor, order: Any, axes: tuple[int, ...]) -> Tensor:
    if order == 2:
        return _power_flat_at_zero(reduce_sum(_squared_magnitude(x), axes=axes), 0.5)
    lengths = abs(x)
    if abs(order) == math.inf:
        return (reduce_max if order > 0 else reduce_min)(lengths, axes=axes)
    if order in (0, 1):
        return reduce_sum(lengths if order else sign(lengths) + convert(lengths != lengths, lengths.dtype), axes=axes)
    if order > 0:
        powers = lengths**order if order > 1 else _power_flat_at_zero(lengths, order)
        return _power_flat_at_zero(reduce_sum(powers, axes=axes), 1 / order)
    is_zero = lengths == 0
    total = reduce_sum(where(is_zero, number(1, lengths.dtype), lengths) ** order, axes=axes)
    return zero_where(reduce_sum(is_zero, axes=axes), total ** (1 / order))


def vector_norm(x: Tensor, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `dim`, or over everything. Order 0 counts the nonzero elements."""
    axes = axes_of("vector_norm", dim, expect_tensor("vector_norm", x, "x").ndim)
    dtype = dtype_of("vector_norm", dtype, expect_inexact("vector_norm", x.dtype))
    if dtype.kind != x.dtype.kind or dtypes.promote_types(x.dtype, dtype) is not dtype:
        raise RuntimeError(f"vector_norm: dtype={dtype} must be of the input's kind and no narrower than {x.dtype}")
    order = ord if isinstance(ord, int | float) else float(ord)
    if order < 0 or order == math.inf:
        for axis in axes:
            require_nonempty("vector_norm", x, axis, RuntimeError)
    return convert(drop_axes(_norm(widened(x, dtype), order, axes), axes, keepdim), dtype.to_real())


def dist(input: Tensor, other: Tensor, p: Any = 2) -> Tensor:
    """The norm of order `p` of `input - other`."""
    return vector_norm(input - other, p)
