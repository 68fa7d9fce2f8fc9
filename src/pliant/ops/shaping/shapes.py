"""Views that change a tensor's shape or show a part of it, and the unchecked forms of them that other ops build on."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from pliant.core import dtypes, layout
from pliant.core.batch_axes import rows_and_widths
from pliant.core.dispatch import current
from pliant.core.state import builds_program, state
from pliant.core.tensor import Tensor
from pliant.jagged.reshaping import merge
from pliant.jagged.selection import select_entry
from pliant.jagged.size import seem_equal
from pliant.jagged.tensor import is_in_order, is_packed
from pliant.ops.arguments import (
    Dims,
    axes_of,
    axis_of,
    existing_axis_of,
    expect_tensor,
    given_sizes,
    size_of,
    sizes_of,
)
from pliant.ops.promotion import broadcast_into
from pliant.ops.types import Sizes
from pliant.primitives import views as primitive
from pliant.primitives.creation import full, iota, number
from pliant.primitives.elementwise import copy
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import replaced
from pliant.sizes import example, is_batch, prove, require, require_equal, shown, sym_ite, sym_max, sym_min
from pliant.sizes.prover import depends_on_data
from pliant.sizes.symbolic import unwrap

__all__ = ["flatten", "narrow", "permute", "reshape", "select", "squeeze", "t", "transpose", "unflatten", "unsqueeze"]


def _is_placeholder(size: int) -> bool:
    """Whether `size` is the -1 that stands for "whatever fits". An integer argument of a compiled function may be."""
    if type(size) is int:
        return size == -1
    if is_jagged(size):
        return False
    return prove(size == -1) or (not prove(size >= 0) and not depends_on_data(unwrap(size)) and bool(size == -1))


def resolved(op: str, old: Sequence[int], new: tuple[int, ...]) -> tuple[int, ...]:
    """`new` with its -1 worked out, checked to hold as many elements as `old`."""
    if {*map(type, old), *map(type, new)} == {int} and (count := math.prod(old)):
        # Plain sizes that fit, as those of eager code mostly do, need none of the reasoning below.
        known = math.prod(new)
        if known == count and min(new, default=1) > 0:
            return new
        if known < 0 and count % known == 0 and [size for size in new if size < 0] == [-1]:
            return replaced(new, new.index(-1), count // -known)
    template, shapes = op + ": shape {} is invalid for input of shape {}", (new, tuple(old))
    inferred = [axis for axis, size in enumerate(new) if _is_placeholder(size)]
    require(len(inferred) <= 1, template + "; only one dimension can be -1", *shapes)
    given = [size for axis, size in enumerate(new) if axis not in inferred]
    for size in given:
        require(size >= 0, template + "; a size is negative", *shapes)
    # Sizes on both sides cancel, so that `x.view(x.shape[0], -1)` has an answer for an empty batch too.
    remaining, unmatched = list(old), []
    for size in given:
        match = next((i for i, own in enumerate(remaining) if type(own) is not int and prove(own == size)), None)
        unmatched.append(size) if match is None else remaining.pop(match)
    count, known = math.prod(remaining), math.prod(unmatched)
    if inferred:
        require(known != 0, template + "; with no elements, the -1 could be any size", *shapes)
        new = replaced(new, inferred[0], count // known)
        known = known * (count // known)
    # Sizes that were cancelled may be zero, and then the rest need not agree.
    if count != known if type(count) is type(known) is int else example(count) != example(known):
        count, known = math.prod(old), math.prod(new)
    require_equal(count, known, template + "; the numbers of elements differ", *shapes)
    return new


def _depends_on_sizes(input: Tensor, assumptions: layout.Assumptions) -> bool:
    """Whether a program copies a tensor that eager code, for other sizes, would not."""
    return builds_program() and bool(assumptions.conditions) and not input._is_wrapper


def _standing_for(copied: Tensor, input: Tensor, view: Tensor | None = None) -> Tensor:
    """Let a program's caller get `input` if it is contiguous, or else that `view` if its strides allow one."""
    # Eager code has no use for the tracer, which this would load.
    from pliant.autograd.region_aliases import always, note_choice

    if view is None or view._view is None:
        note_choice(copied, current(input), functools.partial(layout.contiguity, current(input)))
    else:
        note_choice(copied, current(input), always, [view._view])
    return copied


def _reshaped(op: str, input: Tensor, shape: tuple[int, ...], may_copy: bool) -> Tensor:
    if state.interpreter is None and layout.is_contiguous(input):
        return primitive.reshape(input, shape=shape)
    assumptions = layout.Assumptions()
    if layout.reshaped_strides(input.shape, layout.strides_of(input, assumptions), shape, assumptions) is not None:
        result = primitive.reshape(input, shape=shape)
    elif not may_copy:
        raise RuntimeError(
            f"{op}: view size {shown(shape)} is not compatible with the strides of the input of shape "
            f"{shown(input.shape)}; use reshape() instead"
        )
    elif _depends_on_sizes(input, assumptions):
        view = primitive.reshape(input, shape=shape)
        result = _standing_for(copy(view), input, view)
    else:
        result = primitive.reshape(copy(input), shape=shape)
    assumptions.confirm_on_write(input, result)
    return result


def _with_batch_named(input: Tensor, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """`sizes` with the number of rows for a -1 that stands for just that. From a quotient, a trace could not tell."""
    given = [size for size in sizes if not prove(size == -1)]
    if len(given) == len(sizes) - 1 and not any(map(is_batch, given)):
        for rows, width in rows_and_widths(input):
            if seem_equal(width, math.prod(given)):
                return tuple(rows if prove(size == -1) else size for size in sizes)
    return sizes


def _reshaped_to(op: str, input: Tensor, sizes: tuple[int, ...], may_copy: bool) -> Tensor:
    """`_reshaped` for sizes as a user gives them."""
    if not (input._is_wrapper or any(map(is_jagged, sizes))):
        if input._batch and builds_program():
            sizes = _with_batch_named(input, sizes)
        return _reshaped(op, input, resolved(op, input.shape, sizes), may_copy)
    # Here a -1 may stand for a jagged size, which only the jagged rule can work out.
    sizes = tuple(-1 if _is_placeholder(size) else size for size in sizes)
    given = [size for size in sizes if type(size) is not int or size != -1]
    require(len(given) >= len(sizes) - 1, op + ": only one dimension of shape {} can be -1", sizes)
    for size in itertools.filterfalse(is_jagged, given):
        require(size >= 0, op + ": a size in shape {} is negative", sizes)
    return primitive.reshape(input, shape=sizes)


def reshape(input: Tensor, *shape: Sizes) -> Tensor:
    """The same elements under another shape: a view if the strides allow one, else a copy."""
    return _reshaped_to("reshape", expect_tensor("reshape", input), given_sizes("reshape", shape), may_copy=True)


def view_under(tensor: Tensor, *size: object) -> Tensor:
    """`Tensor.view` for a shape."""
    return _reshaped_to("view", tensor, given_sizes("view", size), may_copy=False)


def contiguous(self: Tensor) -> Tensor:
    """This tensor if its elements lie in row-major order without gaps, else such a copy."""
    assumptions = layout.Assumptions()
    result = self if layout.is_contiguous(self._unwrap(), assumptions) and is_in_order(self) else copy(self)
    if result is not self and _depends_on_sizes(self, assumptions):
        # Under `no_grad` the copy lacks the history that the tensor itself would have kept, so that is guarded.
        if self._node is not None and result._node is None and layout.contiguity(current(self)):
            return self
        _standing_for(result, self)
    if result is self and state.interpreter is not None and self._unwrap()._storage.on_write:
        from pliant.autograd.region_aliases import note_taken_as_contiguous

        note_taken_as_contiguous(self._unwrap())
    if result is self and assumptions.conditions:
        assumptions.uncopied = current(self._unwrap())
    assumptions.confirm_on_write(self, result)
    return result


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim` into one."""
    rank = expect_tensor("flatten", input).ndim
    start, end = axis_of("flatten", start_dim, rank), axis_of("flatten", end_dim, rank)
    if start > end:
        raise RuntimeError(f"flatten: start_dim {start_dim} cannot come after end_dim {end_dim}")
    if start == end and rank:
        return input
    shape = tuple(input.shape)
    if any(map(is_jagged, shape[start : end + 1])):
        return merge(input, start, end)
    flat = (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])
    return primitive.reshape(input, shape=flat) if input._is_wrapper else _reshaped("flatten", input, flat, True)


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one dimension into several."""
    axis, shape = existing_axis_of("unflatten", input, dim), tuple(input.shape)
    parts = sizes_of((sizes,))
    if not parts:
        raise RuntimeError("unflatten: sizes must be non-empty")
    if any(map(is_jagged, (shape[axis], *parts))):
        return _reshaped_to("unflatten", input, shape[:axis] + parts + shape[axis + 1 :], True)
    parts = resolved("unflatten", shape[axis : axis + 1], parts)
    return primitive.reshape(input, shape=shape[:axis] + parts + shape[axis + 1 :])


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    axis, shape = axis_of("unsqueeze", dim, expect_tensor("unsqueeze", input).ndim + 1), tuple(input.shape)
    if input._is_wrapper:
        # From shapes alone, a batch of one row could not be told from the new dimension.
        last = len(shape)
        appended = primitive.reshape(input, shape=(*shape, 1))
        return primitive.permute(appended, axes=(*range(axis), last, *range(axis, last)))
    return primitive.reshape(input, shape=(*shape[:axis], 1, *shape[axis:]))


def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    """Remove the dimensions of size 1, or only those among `dim`."""
    shape = tuple(expect_tensor("squeeze", input).shape)
    axes = () if isinstance(dim, tuple | list) and not dim else axes_of("squeeze", dim, len(shape))
    kept = [axis for axis, size in enumerate(shape) if axis not in axes or is_jagged(size) or size != 1]
    return primitive.reshape(input, shape=tuple(shape[axis] for axis in kept))


def permute(input: Tensor, *dims: Sizes) -> Tensor:
    """Reorder the dimensions."""
    rank = expect_tensor("permute", input).ndim
    axes = tuple([axis_of("permute", dim, rank) for dim in given_sizes("permute", dims)])
    if sorted(axes) != list(range(rank)):
        raise RuntimeError(f"permute: {axes} is not an order of the {rank} dimensions; name each one once")
    return primitive.permute(input, axes=axes)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Exchange two dimensions."""
    axes = list(range(expect_tensor("transpose", input).ndim))
    first, second = axis_of("transpose", dim0, len(axes)), axis_of("transpose", dim1, len(axes))
    if axes:
        axes[first], axes[second] = second, first
    return primitive.permute(input, axes=tuple(axes))


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix. Vectors and 0-d tensors stay as they are."""
    if expect_tensor("t", input).ndim > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, but got shape {shown(input.shape)}; use transpose()")
    return primitive.permute(input, axes=tuple(reversed(range(input.ndim))))


def expand(self: Tensor, *size: Sizes) -> Tensor:
    """A view that repeats dimensions of size 1 and adds leading ones. A size of -1 keeps that dimension."""
    sizes = given_sizes("expand", size)
    extra = len(sizes) - self.ndim
    shape = tuple(self.shape[a - extra] if a >= extra >= 0 and _is_placeholder(n) else n for a, n in enumerate(sizes))
    for length in itertools.filterfalse(is_jagged, shape):
        require(length >= 0, "expand: the size {} in {} is negative", length, sizes)
    expanded = broadcast_into("expand", self, shape)
    return primitive.whole_view(self) if expanded is self else expanded


def from_front(position: int, size: int) -> int:
    """A position that may count from the end, counted from the front."""
    return sym_ite(position < 0, position + size, position)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` entries along `dim`, from `start`."""
    axis, start, length = existing_axis_of("narrow", input, dim), size_of(start), size_of(length)
    size = input.shape[axis]
    template = "narrow: start {} and length {} do not fit in a dimension of size {}"
    require((start >= -size) & (start <= size), template, start, length, size, error=IndexError)
    first = from_front(start, size)
    require((length >= 0) & (first + length <= size), template, start, length, size)
    return part(input, axis, first, length)


def slice_along(input: Tensor, axis: int, key: slice) -> Tensor:
    """`input[key]` along one axis, by Python's rules."""
    size, step = input.shape[axis], 1 if key.step is None else size_of(key.step)
    require(
        step > 0, "slice: the step must be greater than zero, not {}; use flip() to reverse", step, error=ValueError
    )

    def clamped(limit: int) -> int:
        if prove(limit >= 0):
            return sym_min(limit, size)
        return sym_max(limit + size, 0) if prove(limit < 0) else sym_min(sym_max(from_front(limit, size), 0), size)

    start = 0 if key.start is None else clamped(size_of(key.start))
    stop = size if key.stop is None else clamped(size_of(key.stop))
    length = (sym_max(stop - start, 0) + step - 1) // step
    return primitive.take_slice(input, axis=axis, start=start, length=length, step=step)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of one entry along `dim`, without that dimension."""
    shape = tuple(expect_tensor("select", input).shape)
    if not shape:
        raise IndexError("select: a 0-d tensor cannot be indexed; use item() for its value")
    axis, index = axis_of("select", dim, len(shape)), size_of(index)
    size = shape[axis]
    template = "index {} is out of bounds for dimension {} with size {}"
    require((index >= -size) & (index < size), template, index, axis, size, error=IndexError)
    if is_packed(input, axis):
        return select_entry(input, axis, from_front(index, size))
    entry = part(input, axis, from_front(index, size), 1)
    return primitive.reshape(entry, shape=shape[:axis] + shape[axis + 1 :])


def part(input: Tensor, axis: int, start: int, length: int) -> Tensor:
    """`narrow` for a range that is known to fit."""
    return primitive.take_slice(input, axis=axis, start=start, length=length, step=1)


def flattened(input: Tensor) -> Tensor:
    """The elements as a vector, for reading only."""
    return input if input.ndim == 1 else primitive.reshape(input, shape=(input.shape.numel(),))


def with_dimension(input: Tensor) -> Tensor:
    """`input`, with a 0-d tensor as a vector of one element."""
    return input if input.ndim else primitive.reshape(input, shape=(1,))


def placed(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    """`x` among zeros, from `start` along an axis of `length`."""
    if prove(x.shape[axis] == length):
        return x
    zeros = full(shape=replaced(tuple(x.shape), axis, length), value=0, dtype=x.dtype)
    return primitive.update_slice(zeros, x, axis=axis, start=start, step=1, combiner="replace")


def resized(x: Tensor, axis: int, length: int) -> Tensor:
    """`x` trimmed to `length` along `axis`, or padded to it with zeros."""
    if not prove(x.shape[axis] <= length):
        x = part(x, axis, 0, sym_min(x.shape[axis], length))
    return placed(x, axis, 0, length)


def positions_along(input: Tensor, axis: int) -> Tensor:
    """Each element's position along `axis`, in a shape that broadcasts against `input`."""
    if not input.ndim:
        return number(0, dtypes.int64)
    length = input.shape[axis]
    return primitive.reshape(iota(length=length), shape=(length, *(1,) * (input.ndim - axis - 1)))
