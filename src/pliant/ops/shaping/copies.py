"""What programs without views use in their place: `*_copy` reads a part, and `*_scatter` writes one into a copy."""

from __future__ import annotations

import functools
from collections.abc import Callable

from pliant.core.tensor import Tensor
from pliant.ops.arguments import existing_axis_of, expect_tensor
from pliant.ops.pointwise import complex_parts
from pliant.ops.promotion import Operand
from pliant.ops.shaping import diagonals, joining, pieces, rearranging, shapes
from pliant.primitives.elementwise import copy
from pliant.sizes import require_shape

__all__ = [
    "alias_copy",
    "detach_copy",
    "diagonal_copy",
    "diagonal_scatter",
    "expand_copy",
    "fill",
    "narrow_copy",
    "permute_copy",
    "select_copy",
    "select_scatter",
    "slice_copy",
    "slice_scatter",
    "split_copy",
    "split_with_sizes_copy",
    "squeeze_copy",
    "t_copy",
    "transpose_copy",
    "unbind_copy",
    "unfold_copy",
    "unsqueeze_copy",
    "view_as_complex_copy",
    "view_as_real_copy",
    "view_copy",
]

_Views = Tensor | tuple[Tensor, ...]


def copying(name: str, view: Callable[..., _Views]) -> Callable[..., _Views]:
    """The op that gives a copy of each view that `view` gives."""

    @functools.wraps(view)
    def op(input: Tensor, *args: object, **kwargs: object) -> _Views:
        views = view(expect_tensor(op.__name__, input), *args, **kwargs)
        return tuple(map(copy, views)) if isinstance(views, tuple) else copy(views)

    op.__name__ = op.__qualname__ = f"{name}_copy"
    op.__doc__ = f"Like `{name}`, but in new memory."
    return op


def _sliced(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return shapes.slice_along(input, existing_axis_of("slice", input, dim), slice(start, end, step))


def _viewed(input: Tensor, size: object) -> Tensor:
    return input.contiguous().view(size)


diagonal_copy = copying("diagonal", diagonals.diagonal)
expand_copy = copying("expand", rearranging.broadcast_to)
narrow_copy = copying("narrow", shapes.narrow)
permute_copy = copying("permute", shapes.permute)
select_copy = copying("select", shapes.select)
slice_copy = copying("slice", _sliced)
split_copy = copying("split", joining.split)
split_with_sizes_copy = copying("split_with_sizes", pieces.split_with_sizes)
squeeze_copy = copying("squeeze", shapes.squeeze)
t_copy = copying("t", shapes.t)
transpose_copy = copying("transpose", shapes.transpose)
unbind_copy = copying("unbind", joining.unbind)
unsqueeze_copy = copying("unsqueeze", shapes.unsqueeze)
view_as_complex_copy = copying("view_as_complex", complex_parts.view_as_complex)
view_as_real_copy = copying("view_as_real", complex_parts.view_as_real)
view_copy = copying("view", _viewed)


def unfold_copy(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Like `unfold`, but in new memory."""
    return copy(rearranging.unfold(expect_tensor("unfold_copy", input), dimension, size, step))


def alias_copy(input: Tensor) -> Tensor:
    """`input` in new memory."""
    return copy(expect_tensor("alias_copy", input))


def detach_copy(input: Tensor) -> Tensor:
    """`input` in new memory, without its history."""
    return copy(expect_tensor("detach_copy", input).detach())


def fill(input: Tensor, value: Operand) -> Tensor:
    """A copy of `input` in which every element is `value`."""
    return copy(expect_tensor("fill", input)).fill_(value)


def with_part(op: str, input: Tensor, src: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    """A copy of `input` in which what `view` shows is `src`."""
    result = copy(expect_tensor(op, input))
    part = view(result)
    require_shape(
        expect_tensor(op, src, "src").shape, part.shape, op + ": src has shape {}, but its place has shape {}"
    )
    part.copy_(src)
    return result


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy of `input` in which the entry `index` along `dim` is `src`."""
    return with_part("select_scatter", input, src, lambda whole: whole.select(dim, index))


def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy of `input` in which the slice `start:end:step` along `dim` is `src`."""
    return with_part("slice_scatter", input, src, lambda whole: _sliced(whole, dim, start, end, step))


def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy of `input` in which what `diagonal` shows is `src`."""
    return with_part("diagonal_scatter", input, src, lambda whole: whole.diagonal(offset, dim1, dim2))
