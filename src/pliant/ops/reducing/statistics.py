"""Variances, vector norms, and sums of exponentials."""

from __future__ import annotations

import math

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER, DType
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large
from pliant.ops.arguments import (
    Dims,
    axes_of,
    axis_of,
    dtype_of,
    expect_inexact,
    expect_tensor,
    one_axis_of,
    require_nonempty,
)
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import inexact, refuse_kinds
from pliant.ops.reducing.reductions import drop_axes, mean, temporary_work, widened
from pliant.ops.types import DTypeLike
from pliant.primitives.creation import number
from pliant.primitives.elementwise import convert, sign, where, zero_where
from pliant.primitives.reductions import reduce_max, reduce_min, reduce_sum
from pliant.primitives.transcendental import exp, log
from pliant.primitives.views import detach
from pliant.sizes import require, shown, sym_max

__all__ = ["dist", "log_softmax", "logsumexp", "renorm", "softmax", "std", "std_mean", "var", "var_mean"]

# Doubles between this and its reciprocal can be squared and summed. Dividing by `_UNIT` brings any larger one there.
_SAFE = 2.0**400
_UNIT = 2.0**650


def _below_peak(op: str, input: Tensor, dim: int, dtype: DTypeLike) -> tuple[Tensor, tuple[int, ...], DType]:
    """`input` less its maximum along `dim`, so that no exponential overflows. The shift cancels, so it is detached."""
    axes, dtype = one_axis_of(op, input, dim), dtype_of(op, dtype, input.dtype)
    refuse_kinds(op, dtype, BOOLEAN, INTEGER, COMPLEX)
    x = widened(input, dtype)
    return x - reduce_max(detach(x), axes=axes), axes, dtype


@compiled_when_large
def softmax(input: Tensor, dim: int, dtype: DTypeLike = None) -> Tensor:
    """The exponentials of `input`, scaled to sum to 1 along `dim`."""
    shifted, axes, dtype = _below_peak("softmax", input, dim, dtype)
    weights = exp(shifted)
    return convert(weights * (1 / reduce_sum(weights, axes=axes)), dtype)


@compiled_when_large
def log_softmax(input: Tensor, dim: int, dtype: DTypeLike = None) -> Tensor:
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


def _power_flat_at_zero(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent` for a positive exponent, with a gradient of zero at zero, where a root's is infinite."""
    is_zero = x == 0
    return zero_where(is_zero, where(is_zero, number(1, x.dtype), x) ** exponent)


def _in_double(x: Tensor) -> Tensor:
    return convert(x, dtypes.promote_types(x.dtype, dtypes.float64))


def _fit_for_squaring(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
    """`x` in double precision, in a unit in which its squares neither overflow nor vanish, and that unit if not 1.

    Any narrower value fits as it is. The unit is a power of two, so nothing is rounded, and it cancels, so it is
    detached.
    """
    if x.dtype.to_real() is not dtypes.float64:
        return _in_double(x), None
    peak = reduce_max(abs(detach(x)), axes=axes)
    unit = number(1, peak.dtype).masked_fill(peak > _SAFE, _UNIT).masked_fill(peak < 1 / _SAFE, 1 / _UNIT)
    return x * (1 / unit), unit


def _spread(
    op: str, input: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None, take_root: bool
) -> Tensor:
    """The variance or its root. The mean takes a pass of its own, since a difference of two sums would cancel."""
    expect_inexact(op, expect_tensor(op, input).dtype)
    if type(dim) is bool:
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{op}: pass either 'unbiased' or 'correction', not both")
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    axes = axes_of(op, dim, input.ndim)
    x, unit = _fit_for_squaring(input, axes) if take_root else (_in_double(input), None)
    count = input._count(axes)
    freedom = (count - correction).clamp(min=0) if isinstance(count, Tensor) else sym_max(count - correction, 0)
    spread = reduce_sum(_squared_magnitude(x - reduce_sum(x, axes=axes) / count), axes=axes) / freedom
    if take_root:
        spread = _power_flat_at_zero(spread, 0.5)
    return convert(drop_axes(spread if unit is None else spread * unit, axes, keepdim), input.dtype.to_real())


def _mean_beside_spread(input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    wide = dtypes.promote_types(input.dtype, dtypes.float64)
    return convert(mean(input, None if type(dim) is bool else dim, keepdim, dtype=wide), input.dtype)


@compiled_when_large
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance over `dim`, or over everything. It divides by the count less `correction`, which defaults to 1."""
    return _spread("var", input, dim, unbiased, keepdim, correction, take_root=False)


@compiled_when_large
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation, which is the square root of `var`."""
    return _spread("std", input, dim, unbiased, keepdim, correction, take_root=True)


def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean` together."""
    return var(input, dim, unbiased, keepdim, correction=correction), _mean_beside_spread(input, dim, keepdim)


def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean` together."""
    return std(input, dim, unbiased, keepdim, correction=correction), _mean_beside_spread(input, dim, keepdim)


@compiled_when_large(work=temporary_work)
def _euclidean_norm(x: Tensor, dtype: DType, axes: tuple[int, ...]) -> Tensor:
    x, unit = _fit_for_squaring(convert(x, dtype), axes)
    norm = _power_flat_at_zero(reduce_sum(_squared_magnitude(x), axes=axes), 0.5)
    return convert(norm if unit is None else norm * unit, dtype.to_real())


def _norm(x: Tensor, order: float, axes: tuple[int, ...]) -> Tensor:
    lengths = abs(x)
    extreme = reduce_max if order > 0 else reduce_min
    if abs(order) == math.inf:
        return extreme(lengths, axes=axes)
    if order in (0, 1):
        return reduce_sum(lengths if order else sign(lengths) + convert(lengths != lengths, lengths.dtype), axes=axes)
    if 0 < order < 1:
        return _power_flat_at_zero(reduce_sum(_power_flat_at_zero(lengths, order), axes=axes), 1 / order)
    # In units of the element that weighs most, no power exceeds 1. The unit cancels, so it is detached.
    unit = extreme(detach(lengths), axes=axes)
    unit = unit.where((unit > 0) & (unit < math.inf), 1)
    lengths = lengths / unit
    if order > 0:
        return _power_flat_at_zero(reduce_sum(lengths**order, axes=axes), 1 / order) * unit
    is_zero = lengths == 0
    total = reduce_sum(where(is_zero, number(1, lengths.dtype), lengths) ** order, axes=axes)
    return zero_where(reduce_sum(is_zero, axes=axes), total ** (1 / order) * unit)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `dim`, or over everything. Order 0 counts the nonzero elements."""
    axes = axes_of("vector_norm", dim, expect_tensor("vector_norm", x, "x").ndim)
    dtype = dtype_of("vector_norm", dtype, expect_inexact("vector_norm", x.dtype))
    if dtype.kind != x.dtype.kind or dtypes.promote_types(x.dtype, dtype) is not dtype:
        raise RuntimeError(f"vector_norm: dtype={dtype} must be of the input's kind and no narrower than {x.dtype}")
    order = ord if isinstance(ord, int | float) else float(ord)
    if order < 0 or order == math.inf:
        for axis in axes:
            require_nonempty("vector_norm", x, axis, RuntimeError)
    norm = _euclidean_norm(x, dtype, axes) if order == 2 else _norm(widened(x, dtype), order, axes)
    return convert(drop_axes(norm, axes, keepdim), dtype.to_real())


@has_in_place_form
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`input` with each entry along `dim` scaled down until its norm of order `p` is at most `maxnorm`."""
    if expect_tensor("renorm", input).ndim < 2:
        raise RuntimeError(f"renorm: expected at least 2 dimensions, but got shape {shown(input.shape)}")
    require((p > 0) & (maxnorm >= 0), "renorm: expected p > 0 and maxnorm >= 0, but got {} and {}", p, maxnorm)
    kept, x = axis_of("renorm", dim, input.ndim), widened(input, expect_inexact("renorm", input.dtype))
    norms = vector_norm(x, p, [axis for axis in range(x.ndim) if axis != kept], keepdim=True)
    fits = norms <= maxnorm
    return convert(x * (maxnorm / (norms.masked_fill(fits, 1) + 1e-7)).masked_fill(fits, 1), input.dtype)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The norm of order `p` of `input - other`."""
    return vector_norm(input - other, p)
