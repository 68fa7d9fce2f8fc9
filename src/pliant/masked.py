"""Reductions and normalizations over the elements at which `mask` is true. A mask broadcasts to the input's shape."""

from __future__ import annotations

import math

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import Dims, dtype_of, expect_mask, expect_tensor
from pliant.ops.pointwise import functions
from pliant.ops.promotion import Operand, broadcast_into, inexact
from pliant.ops.reducing import extremes, reductions, scans, statistics
from pliant.ops.types import DTypeLike
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert
from pliant.primitives.reductions import identity_of

__all__ = [
    "amax",
    "amin",
    "argmax",
    "argmin",
    "cumprod",
    "cumsum",
    "log_softmax",
    "logaddexp",
    "logsumexp",
    "mean",
    "median",
    "norm",
    "normalize",
    "prod",
    "softmax",
    "softmin",
    "std",
    "sum",
    "var",
]

Mask = Tensor | None


def _kept(input: Tensor, mask: Mask) -> Tensor:
    if mask is None:
        return input.new_ones((), dtype=dtypes.bool).expand(input.shape)
    return broadcast_into("masked", expect_mask("masked", mask), input.shape)


def _filled(input: Tensor, mask: Mask, value: Operand, dtype: DTypeLike = None) -> Tensor:
    x = convert(expect_tensor("masked", input), dtype_of("masked", dtype, input.dtype))
    return x if mask is None else x.masked_fill(~_kept(x, mask), value)


def _neutral(input: Tensor, mask: Mask, combiner: str, dtype: DTypeLike) -> Tensor:
    """`input` with what `combiner` ignores in the place of each element that is left out."""
    dtype = dtype_of("masked", dtype, expect_tensor("masked", input).dtype)
    return _filled(input, mask, identity_of(combiner, dtypes.computation_dtype(dtype).numpy), dtype)


def sum(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """The sum, which is 0 over no elements."""
    return reductions.sum(_filled(input, mask, 0), dim, keepdim, dtype=dtype)


def prod(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """The product, which is 1 over no elements."""
    return reductions.prod(_filled(input, mask, 1), dim, keepdim, dtype=dtype)


def mean(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """The mean, which is NaN over no elements."""
    return sum(input, dim, keepdim=keepdim, dtype=dtype, mask=mask) / _kept(input, mask).sum(dim, keepdim)


def cumsum(input: Tensor, dim: int, *, dtype: DTypeLike = None, mask: Mask = None) -> Tensor:
    """The running sum."""
    return scans.cumsum(_filled(input, mask, 0), dim, dtype=dtype or input.dtype)


def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike = None, mask: Mask = None) -> Tensor:
    """The running product."""
    return scans.cumprod(_filled(input, mask, 1), dim, dtype=dtype or input.dtype)


def amax(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """The largest element, which over none is the dtype's lowest value."""
    return extremes.amax(_neutral(input, mask, "maximum", dtype), dim, keepdim)


def amin(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """The smallest element, which over none is the dtype's highest value."""
    return extremes.amin(_neutral(input, mask, "minimum", dtype), dim, keepdim)


def argmax(
    input: Tensor, dim: int | None = None, *, keepdim: bool = False, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """The position of `amax`."""
    return extremes.argmax(_neutral(input, mask, "maximum", dtype), dim, keepdim)


def argmin(
    input: Tensor, dim: int | None = None, *, keepdim: bool = False, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """The position of `amin`."""
    return extremes.argmin(_neutral(input, mask, "minimum", dtype), dim, keepdim)


def median(
    input: Tensor, dim: int = -1, *, keepdim: bool = False, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """The lower middle element, which is NaN over no floats. NaN itself is left out."""
    dtype = dtype_of("masked.median", dtype, expect_tensor("masked.median", input).dtype)
    if not dtype.is_inexact:
        ensure(_kept(input, mask).any(dim), "masked.median: integers have no median where all are left out")
    values = _filled(input, mask, math.nan, dtype if dtype.is_inexact else dtypes.float64)
    return convert(values.nanmedian(dim, keepdim).values, dtype)


def logsumexp(
    input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """`log(sum(exp(input)))`, which is minus infinity over no elements."""
    result = statistics.logsumexp(_filled(input, mask, -math.inf, inexact(input.dtype)), dim, keepdim)
    return convert(result, dtype_of("masked.logsumexp", dtype, input.dtype))


def logaddexp(
    input: Tensor, other: Tensor, *, dtype: DTypeLike = None, input_mask: Mask = None, other_mask: Mask = None
) -> Tensor:
    """`log(exp(input) + exp(other))`, without the terms that are left out."""
    return functions.logaddexp(
        _filled(input, input_mask, -math.inf, dtype), _filled(other, other_mask, -math.inf, dtype)
    )


def norm(
    input: Tensor,
    ord: float = 2.0,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    dtype: DTypeLike = None,
    mask: Mask = None,
) -> Tensor:
    """The vector norm of order `ord`."""
    return statistics.vector_norm(_filled(input, mask, math.inf if ord < 0 else 0), ord, dim, keepdim, dtype=dtype)


def normalize(
    input: Tensor, ord: float, dim: int, *, eps: float = 1e-12, dtype: DTypeLike = None, mask: Mask = None
) -> Tensor:
    """The elements divided by their `norm`, or by `eps` if that is more. Those that are left out become zero."""
    return _filled(input, mask, 0, dtype) / norm(input, ord, dim, keepdim=True, dtype=dtype, mask=mask).clamp(min=eps)


def _variance(
    input: Tensor, dim: Dims, unbiased: bool | None, correction: float | None, keepdim: bool, mask: Mask
) -> Tensor:
    if unbiased is not None and correction is not None:
        raise TypeError("masked: pass either 'unbiased' or 'correction', not both")
    lost = int(unbiased is None or unbiased) if correction is None else correction
    x = convert(input, dtypes.promote_types(input.dtype, dtypes.float64))
    deviations = _filled(x - mean(x, dim, keepdim=True, mask=mask), mask, 0)
    freedom = (_kept(input, mask).sum(dim, keepdim) - lost).clamp(min=0)
    return (deviations * deviations.conj()).real.sum(dim, keepdim) / freedom


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: DTypeLike = None,
    mask: Mask = None,
) -> Tensor:
    """The variance. It divides by the count less `correction`, which defaults to 1."""
    dtype = dtype_of("masked.var", dtype, inexact(input.dtype))
    return convert(_variance(input, dim, unbiased, correction, keepdim, mask), dtype)


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: DTypeLike = None,
    mask: Mask = None,
) -> Tensor:
    """The square root of `var`."""
    dtype = dtype_of("masked.std", dtype, inexact(input.dtype))
    return convert(_variance(input, dim, unbiased, correction, keepdim, mask).sqrt(), dtype)


def softmax(input: Tensor, dim: int, *, dtype: DTypeLike = None, mask: Mask = None) -> Tensor:
    """The softmax, which is zero at the elements that are left out."""
    return statistics.softmax(_filled(input, mask, -math.inf, dtype), dim)


def log_softmax(input: Tensor, dim: int, *, dtype: DTypeLike = None, mask: Mask = None) -> Tensor:
    """The logarithm of `softmax`."""
    return statistics.log_softmax(_filled(input, mask, -math.inf, dtype), dim)


def softmin(input: Tensor, dim: int, *, dtype: DTypeLike = None, mask: Mask = None) -> Tensor:
    """`softmax(-input)`."""
    return statistics.softmax(-_filled(input, mask, math.inf, dtype), dim)
