"""Counting elements in bins. Each bin includes its lower edge, and the last one its upper edge too."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import NamedTuple

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX, INTEGER
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_same_dtype, expect_tensor, size_of
from pliant.ops.making.creation import linspace
from pliant.ops.promotion import as_tensor_of, refuse_kinds
from pliant.ops.reducing.sorting import searchsorted
from pliant.ops.shaping.shapes import flattened
from pliant.primitives.checks import ensure
from pliant.primitives.creation import full
from pliant.primitives.elementwise import convert, copy
from pliant.primitives.indexing import scatter
from pliant.sizes import require, require_shape, shown

__all__ = ["histc", "histogram", "histogramdd"]


class Histogram(NamedTuple):
    """The weight in each bin, and the edges: a vector, or one for each dimension."""

    hist: Tensor
    bin_edges: Tensor | tuple[Tensor, ...]


def _elements(op: str, input: Tensor) -> Tensor:
    refuse_kinds(op, expect_tensor(op, input).dtype, BOOLEAN, INTEGER, COMPLEX)
    return input.detach()


def _bin_count(op: str, bins: object) -> int:
    count = size_of(bins)
    require(count > 0, op + ": the number of bins must be positive, not {}", count)
    return count


def _extent(values: Tensor, if_empty: tuple[float, float]) -> tuple[Tensor, Tensor]:
    low, high = values.amin(initial=math.inf), values.amax(initial=-math.inf)
    return low.masked_fill(low > high, if_empty[0]), high.masked_fill(low > high, if_empty[1])


def _checked_range(op: str, low: Tensor, high: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """The ends in double precision, moved apart by `margin` if they are equal."""
    low, high = convert(low, dtypes.float64), convert(high, dtypes.float64)
    ensure(low.isfinite() & high.isfinite(), op + ": the range from {} to {} is not finite; give one", low, high)
    ensure(low <= high, op + ": the low end {} must not be above the high end {}", low, high)
    return low - (low == high) * margin, high + (low == high) * margin


def _totals(positions: Tensor, is_inside: Tensor, weights: Tensor | None, count: int) -> Tensor:
    """The weight at each of `count` positions, in double precision, which counts exactly."""
    amounts = convert(is_inside if weights is None else weights.where(is_inside, 0), dtypes.float64)
    empty = full(shape=(count,), value=0, dtype=dtypes.float64)
    return scatter(empty, amounts, positions.where(is_inside, 0), combiner="add")


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """How many elements lie in each of `bins` equal parts of a range. If `min == max`, it is that of the data."""
    values, count = flattened(_elements("histc", input)), _bin_count("histc", bins)
    values = convert(values, dtypes.computation_dtype(input.dtype))
    given = as_tensor_of(min, values.dtype), as_tensor_of(max, values.dtype)
    low, high = (own.where(given[0] == given[1], end) for own, end in zip(_extent(values, (0, 0)), given))
    low, high = (convert(end, values.dtype) for end in _checked_range("histc", low, high, margin=1))
    positions = convert(((values - low) * count / (high - low)).nan_to_num().clamp(0, count), dtypes.int64)
    is_inside = (values >= low) & (values <= high)
    return convert(_totals(positions.clamp(max=count - 1), is_inside, None, count), input.dtype)


def _edges(op: str, values: Tensor, bins: Tensor | int, ends: Sequence[float] | None) -> Tensor:
    if isinstance(bins, Tensor) and bins.dtype.is_inexact:
        expect_same_dtype(op, values, bins, "bins")
        template = op + ": the edges must be a vector of two or more elements, not of shape {}"
        require(bins.ndim == 1 and bins.shape[0] > 1, template, tuple(bins.shape))
        return copy(bins.detach())
    low, high = _extent(values, (0, 1)) if ends is None else (as_tensor_of(end, dtypes.float64) for end in ends)
    return linspace(*_checked_range(op, low, high, margin=0.5), _bin_count(op, bins) + 1, dtype=values.dtype)


def _histogram(
    op: str,
    points: Tensor,
    bins: Sequence[Tensor | int],
    ranges: Sequence[float] | None,
    weight: Tensor | None,
    density: bool,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The histogram of points whose coordinates lie along the last dimension."""
    rank = len(bins)
    require(points.shape[-1] == rank, op + ": got bins for {} dimensions, but points of {}", rank, points.shape[-1])
    if ranges is not None and len(ranges) != 2 * rank:
        raise RuntimeError(f"{op}: range must hold two ends for each of {rank} dimensions, not {ranges}")
    if weight is not None:
        expect_same_dtype(op, points, weight, "weight")
        require_shape(weight.shape, points.shape[:-1], op + ": the weights have shape {}, but the points call for {}")
        weight = flattened(weight.detach())
    positions, is_inside = as_tensor_of(0, dtypes.int64), as_tensor_of(True, dtypes.bool)
    volumes, all_edges = as_tensor_of(1, dtypes.float64), []
    for axis in builtins.range(rank):
        values = flattened(points.select(-1, axis))
        edges = _edges(op, values, bins[axis], ranges and ranges[2 * axis : 2 * axis + 2])
        count = edges.shape[0] - 1
        positions = positions * count + (searchsorted(edges, values, right=True) - 1).clamp(0, count - 1)
        is_inside = is_inside & (values >= edges[0]) & (values <= edges[-1])
        volumes = volumes.unsqueeze(-1) * edges.diff()
        all_edges.append(edges)
    totals = _totals(positions, is_inside, weight, volumes.numel()).reshape(volumes.shape)
    return convert(totals / totals.sum() / volumes if density else totals, points.dtype), tuple(all_edges)


def histogram(
    input: Tensor,
    bins: Tensor | int = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """The count, `weight` or `density` of the elements in each bin. `bins` is their number, or their edges."""
    hist, (edges,) = _histogram(
        "histogram", _elements("histogram", input).unsqueeze(-1), [bins], range, weight, density
    )
    return Histogram(hist, edges)


def histogramdd(
    input: Tensor,
    bins: int | Sequence[Tensor | int],
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """`histogram` for points whose coordinates lie along the last dimension."""
    points = _elements("histogramdd", input)
    if points.ndim < 2:
        raise RuntimeError(f"histogramdd: expected at least 2 dimensions, not shape {shown(input.shape)}")
    each = bins if isinstance(bins, Sequence) else [bins] * int(points.shape[-1])
    return Histogram(*_histogram("histogramdd", points, each, range, weight, density))
