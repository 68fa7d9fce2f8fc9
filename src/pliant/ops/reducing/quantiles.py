"""Statistics of the sorted elements: quantiles and the mode."""

from __future__ import annotations

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import axis_of, expect_same_dtype, expect_tensor, require_nonempty
from pliant.ops.promotion import as_tensor_of
from pliant.ops.reducing.sorting import ValuesAndIndices, sort
from pliant.ops.selecting.scattering import gather_along
from pliant.ops.shaping.shapes import flattened, positions_along, with_dimension
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert, copy, zero_where
from pliant.sizes import shown

__all__ = ["mode", "msort", "nanquantile", "quantile"]

_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}
_INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)


def msort(input: Tensor) -> Tensor:
    """The elements sorted along the first dimension."""
    return sort(input, 0).values


def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The smallest of the most frequent elements along `dim`, and the index of its last occurrence."""
    axis, lines = axis_of("mode", dim, expect_tensor("mode", input).ndim), with_dimension(input)
    require_nonempty("mode", lines, axis)
    ordered, order = sort(lines.detach(), axis)
    positions = positions_along(lines, axis)
    run_starts = zero_where(ordered == ordered.roll(1, axis), positions).cummax(axis).values
    indices = gather_along(order, axis, (positions - run_starts).argmax(axis, keepdim=True))
    results = gather_along(lines, axis, indices), indices
    return ValuesAndIndices(*(x if keepdim and input.ndim else x.squeeze(axis) for x in results))


def _shares(op: str, input: Tensor, q: Tensor | float) -> Tensor:
    if input.dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(f"{op}: the input must be float32 or float64, not {input.dtype}; convert it with float()")
    shares = expect_same_dtype(op, input, q, "q") if isinstance(q, Tensor) else as_tensor_of(q, input.dtype)
    if shares.ndim > 1:
        raise RuntimeError(f"{op}: q must be a number or a vector, not of shape {shown(shares.shape)}")
    ensure((shares >= 0) & (shares <= 1), op + ": q must be between 0 and 1, but holds {}", shares.detach())
    return shares


def _ranks(shares: Tensor, last: Tensor) -> Tensor:
    """`shares * last`, rounded as PyTorch rounds it, except where that dtype could not tell positions apart."""
    exact = convert(shares, dtypes.float64) * last
    return convert(convert(exact, shares.dtype), dtypes.float64).where(last < 2**22, exact)


def _quantile(
    op: str, input: Tensor, q: Tensor | float, dim: int | None, keepdim: bool, interpolation: str, skips_nan: bool
) -> Tensor:
    if interpolation not in _INTERPOLATIONS:
        raise RuntimeError(f"{op}: interpolation must be one of {_INTERPOLATIONS}, not {interpolation!r}")
    shares = _shares(op, expect_tensor(op, input), q)
    lines = flattened(input) if dim is None else with_dimension(input)
    axis = 0 if dim is None else axis_of(op, dim, input.ndim)
    require_nonempty(op, lines, axis, RuntimeError)
    ordered = sort(lines, axis).values
    numbers = (lines == lines).sum(axis, keepdim=True)
    along_axis = shares.reshape(shares.numel(), *(1,) * (lines.ndim - axis - 1))
    ranks = _ranks(along_axis, (numbers - 1).clamp(min=0))
    if not skips_nan:
        # The first NaN, if there is one, comes straight after the numbers.
        ranks = ranks.where((lines == lines).all(axis, keepdim=True), convert(numbers, ranks.dtype))

    def at(rounding: str) -> Tensor:
        return gather_along(ordered, axis, convert(getattr(ranks.detach(), rounding)(), dtypes.int64))

    if interpolation in _ROUNDINGS:
        result = at(_ROUNDINGS[interpolation])
    else:
        weight = 0.5 if interpolation == "midpoint" else convert(ranks - ranks.detach().floor(), input.dtype)
        result = at("floor").lerp(at("ceil"), weight)
    result = result.movedim(axis, 0)
    if keepdim and input.ndim:
        result = result.reshape(shares.numel(), *(1,) * input.ndim) if dim is None else result.unsqueeze(axis + 1)
    return copy(result if shares.ndim else result.squeeze(0))


def quantile(
    input: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value below which the share `q` of the elements along `dim`, or of all, lies. NaN spreads.

    A vector of shares adds a first dimension. `interpolation` says what lies between two elements.
    """
    return _quantile("quantile", input, q, dim, keepdim, interpolation, skips_nan=False)


def nanquantile(
    input: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """Like `quantile`, over the elements that are not NaN."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation, skips_nan=True)
