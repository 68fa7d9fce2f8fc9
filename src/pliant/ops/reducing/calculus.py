"""Slopes and integrals of sampled functions."""

from __future__ import annotations

from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import Dims, axis_of, existing_axis_of, expect_tensor, listed
from pliant.ops.promotion import Operand, common_dtype, inexact, refuse_kinds
from pliant.ops.shaping.joining import cat
from pliant.ops.shaping.shapes import part, slice_along
from pliant.primitives.elementwise import convert
from pliant.sizes import require, require_equal, require_shape

__all__ = ["cumulative_trapezoid", "gradient", "trapezoid"]


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector in a shape that broadcasts along `axis`."""
    return vector.reshape(*(1,) * axis, vector.shape[0], *(1,) * (rank - axis - 1))


def _trapezoids(op: str, y: Tensor, x: Tensor | None, dx: Operand | None, dim: int) -> tuple[Tensor, int]:
    """Twice the area under each piece of the curve, and the axis along which they lie."""
    axis = existing_axis_of(op, y, dim)
    refuse_kinds(op, y.dtype, dtypes.BOOLEAN)
    heights = slice_along(y, axis, slice(None, -1)) + slice_along(y, axis, slice(1, None))
    if x is None:
        return heights * (1 if dx is None else dx), axis
    if dx is not None:
        raise TypeError(f"{op}: pass either the points 'x' or their spacing 'dx', not both")
    refuse_kinds(op, expect_tensor(op, x, "x").dtype, dtypes.BOOLEAN)
    if x.ndim == 1:
        template = op + ": there are {} points x for {} values y; give one for each"
        require_equal(x.shape[0], y.shape[axis], template, x.shape[0], y.shape[axis])
        x = _along(x, axis, y.ndim)
    elif x.ndim < y.ndim:
        x = x.reshape(*(1,) * (y.ndim - x.ndim), *x.shape)
    return heights * x.diff(dim=axis), axis


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Operand | None = None, dim: int = -1) -> Tensor:
    """The integral of `y` along `dim` by the trapezoidal rule, over the points `x` or over points `dx` apart."""
    areas, axis = _trapezoids("trapezoid", y, x, dx, dim)
    return areas.sum(axis) / 2


def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Operand | None = None, dim: int = -1) -> Tensor:
    """`trapezoid` up to each point but the first."""
    areas, axis = _trapezoids("cumulative_trapezoid", y, x, dx, dim)
    return areas.cumsum(axis) / 2


def _slopes(y: Tensor, axis: int, spacing: Operand, edge_order: int) -> Tensor:
    """The slope of the parabola through each point and its neighbours. At the ends, order 1 takes a line."""
    size = y.shape[axis]
    template = "gradient: dimension {} has size {}, but edge_order={} needs more points"
    require(size > edge_order, template, axis, size, edge_order)
    is_even = not (isinstance(spacing, Tensor) and spacing.ndim)
    if isinstance(spacing, Tensor) and spacing.ndim:
        require_shape(spacing.shape, (size,), "gradient: the coordinates have shape {}, but the input calls for {}")
        spacing = _along(spacing.diff(), axis, y.ndim)

    def step(start: int, length: int) -> Operand:
        return part(spacing, axis, start, length) if isinstance(spacing, Tensor) and spacing.ndim else spacing

    def parabola(start: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """The slopes of the chords before and after a point, and half the second derivative there."""
        before, after = part(chords, axis, start, length), part(chords, axis, start + 1, length)
        return before, after, (after - before) / (step(start, length) + step(start + 1, length))

    chords = y.diff(dim=axis) / spacing
    if is_even:
        inner = (part(y, axis, 2, size - 2) - part(y, axis, 0, size - 2)) / (2 * spacing)
    else:
        before, _, bend = parabola(0, size - 2)
        inner = before + bend * step(0, size - 2)
    first, last = part(chords, axis, 0, 1), part(chords, axis, size - 2, 1)
    if edge_order == 2:
        first = first - parabola(0, 1)[2] * step(0, 1)
        last = last + parabola(size - 3, 1)[2] * step(size - 2, 1)
    return cat([first, inner, last], axis)


def gradient(
    input: Tensor, *, spacing: Operand | Sequence[Operand] | None = None, dim: Dims = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """The slope of the samples along each of `dim`, or of all dimensions, by central differences.

    `spacing` is one step for all, or for each dimension a step or a vector of coordinates.
    """
    rank = expect_tensor("gradient", input).ndim
    refuse_kinds("gradient", input.dtype, dtypes.BOOLEAN)
    axes = list(range(rank)) if dim is None else [axis_of("gradient", one, rank) for one in listed(dim)]
    steps = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(axes)
    if len(steps) != len(axes) or len(set(axes)) != len(axes):
        raise RuntimeError(
            f"gradient: expected one spacing for each of the distinct dimensions {axes}, got {len(steps)}"
        )
    if edge_order not in (1, 2):
        raise RuntimeError(f"gradient: edge_order must be 1 or 2, not {edge_order}")
    samples = (convert(input, inexact(common_dtype("gradient", input, step))) for step in steps)
    return tuple(_slopes(y, axis, step, edge_order) for y, axis, step in zip(samples, axes, steps))
