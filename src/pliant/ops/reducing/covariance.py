"""Covariance and correlation between the rows of a matrix."""

from __future__ import annotations

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.promotion import as_tensor_of, inexact, refuse_kinds
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert, make_complex
from pliant.sizes import require_shape, shown

__all__ = ["corrcoef", "cov"]


def _weights(weights: Tensor, name: str, kind: int, count: int) -> Tensor:
    if expect_tensor("cov", weights, name).dtype.kind != kind:
        wanted = "integers" if kind == dtypes.INTEGER else "floats"
        raise RuntimeError(f"cov: {name} must hold {wanted}, not {weights.dtype}; convert them with to()")
    vector = weights if weights.ndim else weights.unsqueeze(0)
    require_shape(vector.shape, (count,), f"cov: {name} has shape {{}}, but one for each observation makes {{}}")
    ensure(~(vector < 0), f"cov: {name} must not be negative, but holds {{}}", vector.detach())
    return convert(vector, dtypes.computation_dtype(vector.dtype))


def _covariance(op: str, input: Tensor, correction: int, fweights: Tensor | None, aweights: Tensor | None) -> Tensor:
    """The matrix in double precision, in which no product of narrower deviations overflows or vanishes."""
    if expect_tensor(op, input).ndim > 2:
        raise RuntimeError(f"{op}: expected at most 2 dimensions, but got shape {shown(input.shape)}")
    refuse_kinds(op, input.dtype, dtypes.BOOLEAN)
    x = convert(
        input.reshape(1, input.numel()) if input.ndim < 2 else input, dtypes.promote_types(input.dtype, dtypes.float64)
    )
    count, one = x.shape[1], as_tensor_of(1, dtypes.int64)
    frequencies = one.expand(count) if fweights is None else _weights(fweights, "fweights", dtypes.INTEGER, count)
    reliabilities = one if aweights is None else _weights(aweights, "aweights", dtypes.FLOATING, count)
    weights = frequencies * reliabilities
    total = weights.sum()
    ensure((total != 0) | (count == 0), op + ": the weights sum to zero, so they cannot be normalized")
    lost = correction if aweights is None else correction * (weights * reliabilities).sum() / total
    deviations = x - (x * weights).sum(1, keepdim=True) / total
    return deviations @ (deviations * weights).mH / (total - lost).clamp(min=0)


def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariance of each pair of rows, whose columns are observations. That of a single row is 0-d.

    `fweights` says how often each observation occurred, and `aweights` how much it counts.
    """
    return convert(_covariance("cov", input, correction, fweights, aweights), inexact(input.dtype)).squeeze()


def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlation of each pair of rows, whose columns are observations. That of a single row is 0-d."""
    covariance = _covariance("corrcoef", input, 1, None, None)
    spreads = covariance.diagonal().real.sqrt()
    ratios = covariance / spreads.unsqueeze(1) / spreads
    # Rounding may carry a ratio beyond 1.
    real = ratios.real.clamp(-1, 1)
    ratios = make_complex(real, ratios.imag.clamp(-1, 1)) if ratios.dtype.is_complex else real
    return convert(ratios, inexact(input.dtype)).squeeze()
