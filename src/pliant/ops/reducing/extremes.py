"""The largest and smallest elements over dimensions, and where they are."""

from __future__ import annotations

from typing import NamedTuple

from pliant.core import dtypes
from pliant.core.dtypes import BOOLEAN, COMPLEX
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large
from pliant.ops.arguments import Dims, axes_of, expect_tensor, one_axis_of, require_nonempty
from pliant.ops.pointwise.arithmetic import maximum, minimum
from pliant.ops.promotion import refuse_kinds
from pliant.ops.reducing.reductions import drop_axes, reduced_widely, temporary_work, widened
from pliant.ops.reducing.sorting import ValuesAndIndices
from pliant.ops.shaping.shapes import positions_along
from pliant.primitives.creation import number
from pliant.primitives.elementwise import convert, overwrite, where, zero_where
from pliant.primitives.reductions import Reduction, identity_of, reduce_max, reduce_min, reduce_sum
from pliant.primitives.views import detach
from pliant.sizes import require

__all__ = ["amax", "amin", "aminmax", "argmax", "argmin", "max", "min"]


class MinAndMax(NamedTuple):
    """The result of `aminmax`."""

    min: Tensor
    max: Tensor


def _extreme(
    op: str, reduction: Reduction, input: Tensor, axes: tuple[int, ...], error: type[Exception] = IndexError
) -> Tensor:
    """The reduction with its axes kept, in the dtype that it computes in."""
    refuse_kinds(op, input.dtype, COMPLEX)
    if len(axes) == input.ndim:
        template = op + ": a tensor of shape {} is empty, and at least one element is needed"
        require(input.numel() > 0, template, tuple(input.shape), error=error)
    else:
        for axis in axes:
            require_nonempty(op, input, axis, error)
    return reduced_widely(reduction.name, input, input.dtype, axes)


def _extremum(
    op: str, reduction: Reduction, input: Tensor, dim: Dims, keepdim: bool, initial: float | None = None
) -> Tensor:
    axes = axes_of(op, dim, expect_tensor(op, input).ndim)
    if initial is None:
        extreme = _extreme(op, reduction, input, axes, RuntimeError if dim in (None, (), []) else IndexError)
    else:
        refuse_kinds(op, input.dtype, COMPLEX)
        combine = maximum if reduction is reduce_max else minimum
        extreme = combine(reduction(widened(input, input.dtype), axes=axes), initial)
    return convert(drop_axes(extreme, axes, keepdim), input.dtype)


def amax(input: Tensor, dim: Dims = None, keepdim: bool = False, *, initial: float | None = None) -> Tensor:
    """The largest element over `dim`, or over everything. The number `initial` takes part, so there may be none."""
    return _extremum("amax", reduce_max, input, dim, keepdim, initial)


def amin(input: Tensor, dim: Dims = None, keepdim: bool = False, *, initial: float | None = None) -> Tensor:
    """The smallest element over `dim`, or over everything. The number `initial` takes part, so there may be none."""
    return _extremum("amin", reduce_min, input, dim, keepdim, initial)


def _located(op: str, reduction: Reduction, input: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Without history: the extreme along at most one axis, the position of its first occurrence, and all positions."""
    elements = detach(input)
    extreme = _extreme(op, reduction, elements, axes)
    positions = positions_along(input, axes[0] if axes else 0)
    never = number(identity_of("minimum", dtypes.int64.numpy), dtypes.int64)
    wins = (elements == extreme) | (elements != elements) if input.dtype.is_inexact else elements == extreme
    return extreme, reduce_min(where(wins, positions, never), axes=axes), positions


def _position(op: str, reduction: Reduction, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    refuse_kinds(op, expect_tensor(op, input).dtype, BOOLEAN)
    if dim is None:
        return _position(op, reduction, input.reshape(-1), 0, False).reshape((1,) * input.ndim if keepdim else ())
    axes = one_axis_of(op, input, dim)
    return drop_axes(_located(op, reduction, input, axes)[1], axes, keepdim)


@compiled_when_large(work=temporary_work)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first largest element along `dim`, or in the flattened input. NaN counts as largest."""
    return _position("argmax", reduce_max, input, dim, keepdim)


@compiled_when_large(work=temporary_work)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first smallest element along `dim`, or in the flattened input. NaN counts as smallest."""
    return _position("argmin", reduce_min, input, dim, keepdim)


@compiled_when_large(work=temporary_work)
def _chosen(op: str, input: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    axes, reduction = one_axis_of(op, input, dim), reduce_max if op == "max" else reduce_min
    extreme, first, positions = _located(op, reduction, input, axes)
    if input.dtype.is_inexact:
        # The whole gradient goes to the element that the index names.
        winner = zero_where(positions != first, widened(input, input.dtype))
        extreme = overwrite(reduce_sum(winner, axes=axes), extreme)
    return convert(drop_axes(extreme, axes, keepdim), input.dtype), drop_axes(first, axes, keepdim)


def max(
    input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Tensor | ValuesAndIndices:
    """The largest element; with `dim`, the largest along it and their indices; with a second tensor, `maximum`."""
    if other is not None:
        return maximum(input, other)
    if isinstance(dim, Tensor):
        return maximum(input, dim)
    if dim is None:
        return _extremum("max", reduce_max, input, None, keepdim)
    return ValuesAndIndices(*_chosen("max", input, dim, keepdim))


def min(
    input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Tensor | ValuesAndIndices:
    """The smallest element; with `dim`, the smallest along it and their indices; with a second tensor, `minimum`."""
    if other is not None:
        return minimum(input, other)
    if isinstance(dim, Tensor):
        return minimum(input, dim)
    if dim is None:
        return _extremum("min", reduce_min, input, None, keepdim)
    return ValuesAndIndices(*_chosen("min", input, dim, keepdim))


def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    """`amin` and `amax` together."""
    return MinAndMax(*(_extremum("aminmax", reduction, input, dim, keepdim) for reduction in (reduce_min, reduce_max)))
