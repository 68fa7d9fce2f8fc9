"""Views that change a tensor's shape, and the joining and splitting of tensors."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from pliant.core import layout
from pliant.core.dtypes import promote_types
from pliant.core.tensor import Tensor
from pliant.jagged.reshaping import merge
from pliant.jagged.selection import select_entry
from pliant.jagged.tensor import is_packed, is_sealed
from pliant.ops.arguments import Dims, axes_of, axis_of, expect_tensor, require_shape, size_of, sizes_of
from pliant.ops.promotion import broadcast_into
from pliant.primitives import views as primitive
from pliant.primitives.elementwise import convert, copy
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import replaced
from pliant.sizes import example, prove, require, require_equal, shown, sym_ite, sym_max, sym_min
from pliant.sizes.prover import depends_on_data
from pliant.sizes.symbolic import unwrap

__all__ = [
    "cat",
    "chunk",
    "flatten",
    "narrow",
    "permute",
    "reshape",
    "select",
    "split",
    "squeeze",
    "stack",
    "t",
    "transpose",
    "unbind",
    "unflatten",
    "unsqueeze",
]


def _is_placeholder(size: Any) -> bool:
    """Whether `size` is the -1 that stands for "whatever fits". An integer argument of a compiled function may be."""
    if is_jagged(size):
        return False
    return prove(size == -1) or (not prove(size >= 0) and not depends_on_data(unwrap(size)) and bool(size == -1))


def _resolved(op: str, old: Sequence[Any], new: tuple[Any, ...]) -> tuple[Any, ...]:
    """`new` with its -1 worked out, checked to hold as many elements as `old`."""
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
    if (type(count) is type(known) is int and count != known) or example(count) != example(known):
        count, known = math.prod(old), math.prod(new)
    require_equal(count, known, template + "; the numbers of elements differ", *shapes)
    return new


def _reshaped(op: str, input: Tensor, shape: tuple[Any, ...], may_copy: bool) -> Tensor:
    assumptions = layout.Assumptions()
    source = input
    if layout.reshaped_strides(input.shape, layout.strides_of(input, assumptions), shape, assumptions) is None:
        if not may_copy:
            raise RuntimeError(
                f"{op}: view size {shown(shape)} is not compatible with the strides of the input of shape "
                f"{shown(input.shape)}; use reshape() instead"
            )
        source = copy(input)
    result = primitive.reshape(source, shape=shape)
    assumptions.confirm_on_write(input, result)
    return result


def _reshaped_to(op: str, input: Tensor, sizes: tuple[Any, ...], may_copy: bool) -> Tensor:
    """`_reshaped` for sizes as a user gives them."""
    if not (input._is_wrapper or any(map(is_jagged, sizes))):
        return _reshaped(op, input, _resolved(op, input.shape, sizes), may_copy)
    # Here a -1 may stand for a jagged size, which only the jagged rule can work out.
    sizes = tuple(-1 if _is_placeholder(size) else size for size in sizes)
    given = [size for size in sizes if type(size) is not int or size != -1]
    require(len(given) >= len(sizes) - 1, op + ": only one dimension of shape {} can be -1", sizes)
    for size in itertools.filterfalse(is_jagged, given):
        require(size >= 0, op + ": a size in shape {} is negative", sizes)
    return primitive.reshape(input, shape=sizes)


def reshape(input: Tensor, *shape: Any, **named: Any) -> Tensor:
    """The same elements under another shape: a view if the strides allow one, else a copy."""
    sizes = sizes_of(_given("reshape", shape, named, "shape"))
    return _reshaped_to("reshape", expect_tensor("reshape", input), sizes, True)


def view(self: Tensor, *size: Any, **named: Any) -> Tensor:
    """The same memory under another shape. Unlike `reshape`, it never copies."""
    return _reshaped_to("view", self, sizes_of(_given("view", size, named, "size")), False)


def _given(op: str, positional: tuple[Any, ...], named: dict[str, Any], name: str) -> tuple[Any, ...]:
    """Sizes that were passed one by one, as one sequence, or as a sequence under the keyword `name`."""
    if set(named) - {name} or bool(named) == bool(positional):
        raise TypeError(f"{op}: expected '{name}' once, and no other keywords; got {[*positional, *named]}")
    return positional or (named[name],)


def contiguous(self: Tensor) -> Tensor:
    """This tensor if its elements lie in row-major order without gaps, else such a copy."""
    assumptions = layout.Assumptions()
    result = self if layout.is_contiguous(self._unwrap(), assumptions) and not is_sealed(self) else copy(self)
    assumptions.confirm_on_write(self, result)
    return result


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim` into one."""
    start, end = (axis_of("flatten", dim, input.ndim) for dim in (start_dim, end_dim))
    if start > end:
        raise RuntimeError(f"flatten: start_dim {start_dim} cannot come after end_dim {end_dim}")
    if start == end and input.ndim:
        return input
    shape = tuple(input.shape)
    if any(map(is_jagged, shape[start : end + 1])):
        return merge(input, start, end)
    flat = (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])
    return primitive.reshape(input, shape=flat) if input._is_wrapper else _reshaped("flatten", input, flat, True)


def unflatten(input: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    """Split one dimension into several."""
    axis, shape = _existing_axis("unflatten", input, dim), tuple(input.shape)
    parts = sizes_of((sizes,))
    if not parts:
        raise RuntimeError("unflatten: sizes must be non-empty")
    if any(map(is_jagged, (shape[axis], *parts))):
        return _reshaped_to("unflatten", input, shape[:axis] + parts + shape[axis + 1 :], True)
    parts = _resolved("unflatten", shape[axis : axis + 1], parts)
    return primitive.reshape(input, shape=shape[:axis] + parts + shape[axis + 1 :])


def _existing_axis(op: str, input: Tensor, dim: int) -> int:
    if not expect_tensor(op, input).ndim:
        raise RuntimeError(f"{op}: expected a tensor with at least one dimension, but got a 0-d one")
    return axis_of(op, dim, input.ndim)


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
    axes = () if isinstance(dim, tuple | list) and not dim else axes_of("squeeze", dim, input.ndim)
    shape = tuple(input.shape)
    kept = [axis for axis, size in enumerate(shape) if axis not in axes or is_jagged(size) or size != 1]
    return primitive.reshape(input, shape=tuple(shape[axis] for axis in kept))


def permute(input: Tensor, *dims: Any, **named: Any) -> Tensor:
    """Reorder the dimensions."""
    axes = tuple(axis_of("permute", dim, input.ndim) for dim in sizes_of(_given("permute", dims, named, "dims")))
    if sorted(axes) != list(range(input.ndim)):
        raise RuntimeError(f"permute: {axes} is not an order of the {input.ndim} dimensions; name each one once")
    return primitive.permute(input, axes=axes)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Exchange two dimensions."""
    first, second = (axis_of("transpose", dim, expect_tensor("transpose", input).ndim) for dim in (dim0, dim1))
    return primitive.permute(input, axes=tuple({first: second, second: first}.get(a, a) for a in range(input.ndim)))


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix. Vectors and 0-d tensors stay as they are."""
    if input.ndim > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, but got shape {shown(input.shape)}; use transpose()")
    return primitive.permute(input, axes=tuple(reversed(range(input.ndim))))


def expand(self: Tensor, *size: Any, **named: Any) -> Tensor:
    """A view that repeats dimensions of size 1 and adds leading ones. A size of -1 keeps that dimension."""
    sizes = sizes_of(_given("expand", size, named, "size"))
    extra = len(sizes) - self.ndim
    shape = tuple(self.shape[a - extra] if a >= extra >= 0 and _is_placeholder(n) else n for a, n in enumerate(sizes))
    for length in itertools.filterfalse(is_jagged, shape):
        require(length >= 0, "expand: the size {} in {} is negative", length, sizes)
    expanded = broadcast_into("expand", self, shape)
    return primitive.reshape(self, shape=tuple(self.shape)) if expanded is self else expanded


def from_front(position: Any, size: Any) -> Any:
    """A position that may count from the end, counted from the front."""
    return sym_ite(position < 0, position + size, position)


def narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """A view of `length` entries along `dim`, from `start`."""
    axis, start, length = _existing_axis("narrow", input, dim), size_of(start), size_of(length)
    size = input.shape[axis]
    template = "narrow: start {} and length {} do not fit in a dimension of size {}"
    require((start >= -size) & (start <= size), template, start, length, size, error=IndexError)
    first = from_front(start, size)
    require((length >= 0) & (first + length <= size), template, start, length, size)
    return primitive.take_slice(input, axis=axis, start=first, length=length, step=1)


def slice_along(input: Tensor, axis: int, key: slice) -> Tensor:
    """`input[key]` along one axis, by Python's rules."""
    size, step = input.shape[axis], 1 if key.step is None else size_of(key.step)
    require(
        step > 0, "slice: the step must be greater than zero, not {}; use flip() to reverse", step, error=ValueError
    )

    def clamped(limit: Any) -> Any:
        if prove(limit >= 0):
            return sym_min(limit, size)
        return sym_max(limit + size, 0) if prove(limit < 0) else sym_min(sym_max(from_front(limit, size), 0), size)

    start = 0 if key.start is None else clamped(size_of(key.start))
    stop = size if key.stop is None else clamped(size_of(key.stop))
    length = (sym_max(stop - start, 0) + step - 1) // step
    return primitive.take_slice(input, axis=axis, start=start, length=length, step=step)


def select(input: Tensor, dim: int, index: Any) -> Tensor:
    """A view of one entry along `dim`, without that dimension."""
    if not input.ndim:
        raise IndexError("select: a 0-d tensor cannot be indexed; use item() for its value")
    axis, index, shape = axis_of("select", dim, input.ndim), size_of(index), tuple(input.shape)
    size = shape[axis]
    template = "index {} is out of bounds for dimension {} with size {}"
    require((index >= -size) & (index < size), template, index, axis, size, error=IndexError)
    if is_packed(input, axis):
        return select_entry(input, axis, from_front(index, size))
    entry = primitive.take_slice(input, axis=axis, start=from_front(index, size), length=1, step=1)
    return primitive.reshape(entry, shape=shape[:axis] + shape[axis + 1 :])


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each entry along `dim`."""
    axis = _existing_axis("unbind", input, dim)
    return tuple(select(input, axis, index) for index in range(input.shape[axis]))


def _pieces(input: Tensor, axis: int, lengths: Sequence[Any]) -> tuple[Tensor, ...]:
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(primitive.take_slice(input, axis=axis, start=s, length=n, step=1) for s, n in zip(starts, lengths))


def split(input: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive pieces along `dim`: of one size, the last perhaps shorter, or of the listed sizes."""
    axis = _existing_axis("split", input, dim)
    size = input.shape[axis]
    if isinstance(split_size_or_sections, tuple | list):
        lengths = tuple(map(size_of, split_size_or_sections))
        for length in lengths:
            require(length >= 0, "split: the sizes {} must not be negative", lengths)
        require(
            sum(lengths) == size, "split: the sizes {} must sum to {}, the size of dimension {}", lengths, size, axis
        )
        return _pieces(input, axis, lengths)
    length = size_of(split_size_or_sections)
    require((length > 0) | ((length == 0) & (size == 0)), "split: the size must be positive, not {}", length)
    count = int(sym_max((size + length - 1) // sym_max(length, 1), 1))
    return _pieces(input, axis, [length] * (count - 1) + [size - length * (count - 1)])


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` consecutive pieces along `dim`, of equal size but for the last."""
    axis, chunks = _existing_axis("chunk", input, dim), operator.index(chunks)
    if chunks <= 0:
        raise RuntimeError(f"chunk: the number of chunks must be greater than 0, not {chunks}")
    size = input.shape[axis]
    length = (size + chunks - 1) // chunks
    # One guard covers every size that gives the full count, an empty dimension included.
    if (size == 0) | (length * (chunks - 1) < size):
        return _pieces(input, axis, [length] * (chunks - 1) + [size - length * (chunks - 1)])
    return split(input, length, axis)


def _same_dtype(op: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, tuple | list):
        raise TypeError(f"{op}: expected a list or tuple of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{op}: expected a non-empty list of tensors")
    dtype = functools.reduce(promote_types, (expect_tensor(op, tensor, "tensors").dtype for tensor in tensors))
    return [convert(tensor, dtype) for tensor in tensors]


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension. An empty vector may stand among tensors of any shape."""
    tensors = _same_dtype("cat", tensors)
    widest = max(tensors, key=lambda tensor: tensor.ndim)
    axis = _existing_axis("cat", widest, dim)
    template = f"cat: shapes {{}} and {{}} must match except in dimension {axis}"
    parts = []
    for tensor in tensors:
        shapes = tuple(widest.shape), tuple(tensor.shape)
        if tensor.ndim == 1 < widest.ndim:
            require(tensor.shape[0] == 0, template, *shapes)
            tensor = primitive.reshape(tensor, shape=replaced(shapes[0], axis, 0))
        require(tensor.ndim == widest.ndim, template, *shapes)
        for position, (size, own) in enumerate(zip(widest.shape, tensor.shape)):
            # Jagged sizes need to agree only if they are not nested in `axis`, which the jagged rule knows.
            if position != axis and not (is_jagged(size) or is_jagged(own)):
                require_equal(size, own, template, *shapes)
        parts.append(tensor)
    return primitive.concatenate(*parts, axis=axis)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    tensors = _same_dtype("stack", tensors)
    axis = axis_of("stack", dim, tensors[0].ndim + 1)
    for tensor in tensors[1:]:
        require_shape(tensors[0].shape, tensor.shape, "stack: every tensor must have the same shape, but got {} and {}")
    return primitive.concatenate(*(unsqueeze(tensor, axis) for tensor in tensors), axis=axis)
