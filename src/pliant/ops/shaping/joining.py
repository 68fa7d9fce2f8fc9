"""Join tensors, and split them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.dtypes import promote_types
from pliant.core.tensor import Tensor
from pliant.ops.arguments import axis_of, existing_axis_of, expect_tensor, size_of, tensors_of
from pliant.ops.shaping.shapes import part, select, slice_along, unsqueeze
from pliant.ops.types import Sizes
from pliant.primitives import views as primitive
from pliant.primitives.elementwise import convert
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import replaced
from pliant.sizes import require, require_equal, require_shape, shown, sym_max, sym_min

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "cat",
    "chunk",
    "column_stack",
    "dstack",
    "hstack",
    "split",
    "stack",
    "tensor_split",
    "unbind",
    "vstack",
]


def _operands(op: str, tensors: Sequence[Tensor], if_empty: type[Exception] = RuntimeError) -> list[Tensor]:
    """The tensors to join, in their common dtype."""
    if not isinstance(tensors, (tuple, list)):
        raise TypeError(f"{op}: expected a list or tuple of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise if_empty(f"{op}: expected a non-empty list of tensors")
    dtype = functools.reduce(promote_types, [expect_tensor(op, tensor, "tensors").dtype for tensor in tensors])
    return [convert(tensor, dtype) for tensor in tensors]


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension. An empty vector may stand among tensors of any shape."""
    tensors = _operands("cat", tensors, if_empty=ValueError)
    widest = max(tensors, key=lambda tensor: tensor.ndim)
    if widest.ndim == 1 and dim not in (0, -1):
        for tensor in tensors:
            require(tensor.shape[0] == 0, "cat: vectors that are not empty have no dimension {}", dim, error=IndexError)
        dim = 0
    axis = existing_axis_of("cat", widest, dim)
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
    tensors = _operands("stack", tensors)
    axis = axis_of("stack", dim, tensors[0].ndim + 1)
    for tensor in tensors[1:]:
        require_shape(tensors[0].shape, tensor.shape, "stack: every tensor must have the same shape, but got {} and {}")
    return primitive.concatenate(*(unsqueeze(tensor, axis) for tensor in tensors), axis=axis)


def _with_rank(rank: int, input: Tensor) -> Tensor:
    if input.ndim >= rank:
        return input
    matrix = (1, 1, *input.shape)[-min(rank, 2) :]
    return primitive.reshape(input, shape=(*matrix, 1)[:rank])


def _at_least(rank: int, *tensors: Tensor | Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    results = tuple(_with_rank(rank, tensor) for tensor in tensors_of(f"atleast_{rank}d", tensors))
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results


def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    """Each tensor with at least one dimension."""
    return _at_least(1, *tensors)


def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    """Each tensor with at least two dimensions. A vector becomes a row."""
    return _at_least(2, *tensors)


def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    """Each tensor with at least three dimensions. A matrix gets a last one."""
    return _at_least(3, *tensors)


def _ranked(op: str, tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
    return [_with_rank(rank, tensor) for tensor in _operands(op, tensors)]


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join vectors end to end, and other tensors along their second dimension."""
    pieces = _ranked("hstack", tensors, 1)
    return cat(pieces, 0 if pieces[0].ndim == 1 else 1)


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their first dimension, with each vector as a row."""
    return cat(_ranked("vstack", tensors, 2), 0)


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their third dimension."""
    return cat(_ranked("dstack", tensors, 3), 2)


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their second dimension, with each vector as a column."""
    return cat([piece.unsqueeze(1) if piece.ndim == 1 else piece for piece in _ranked("column_stack", tensors, 1)], 1)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each entry along `dim`."""
    axis = existing_axis_of("unbind", input, dim)
    return tuple(select(input, axis, index) for index in range(input.shape[axis]))


def _pieces(input: Tensor, axis: int, lengths: Sequence[int]) -> tuple[Tensor, ...]:
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(part(input, axis, start, length) for start, length in zip(starts, lengths))


def split(input: Tensor, split_size_or_sections: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive pieces along `dim`: of one size, the last perhaps shorter, or of the listed sizes."""
    axis = existing_axis_of("split", input, dim)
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
    axis, chunks = existing_axis_of("chunk", input, dim), operator.index(chunks)
    if chunks <= 0:
        raise RuntimeError(f"chunk: the number of chunks must be greater than 0, not {chunks}")
    size = input.shape[axis]
    length = (size + chunks - 1) // chunks
    # One guard covers every size that gives the full count, an empty dimension included.
    if (size == 0) | (length * (chunks - 1) < size):
        return _pieces(input, axis, [length] * (chunks - 1) + [size - length * (chunks - 1)])
    return split(input, length, axis)


def tensor_split(input: Tensor, indices_or_sections: Sizes | Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of pieces along `dim`: so many of nearly equal size, the longer ones first, or cut at the given indices."""
    axis, cuts = existing_axis_of("tensor_split", input, dim), indices_or_sections
    if isinstance(cuts, Tensor):
        if cuts.dtype is not dtypes.int64 or cuts.ndim > 1:
            raise RuntimeError(
                f"tensor_split: the indices must be a 0-d or 1-d int64 tensor, not {cuts.dtype} {shown(cuts.shape)}"
            )
        cuts = cuts.tolist()
    if isinstance(cuts, tuple | list):
        return tuple(slice_along(input, axis, slice(*limits)) for limits in itertools.pairwise((None, *cuts, None)))
    count = int(size_of(cuts))
    if count <= 0:
        raise RuntimeError(f"tensor_split: the number of sections must be greater than 0, not {count}")
    length, longer = divmod(input.shape[axis], count)
    starts = [piece * length + sym_min(piece, longer) for piece in range(count + 1)]
    return tuple(part(input, axis, start, stop - start) for start, stop in itertools.pairwise(starts))
