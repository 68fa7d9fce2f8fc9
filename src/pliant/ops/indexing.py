"""`x[key]` and `x[key] = value`.

Integers, slices, `None` and `...` make a view. Index tensors and masks then select from that view, as in PyTorch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pliant.autograd.mutation import write
from pliant.core import dtypes
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.jagged.indexing import positions_like, scatter_through
from pliant.jagged.selection import select_where
from pliant.jagged.tensor import is_packed, pass_writes_on
from pliant.ops.arguments import require_shape
from pliant.ops.creation import tensor
from pliant.ops.in_place import overwriting
from pliant.ops.promotion import Operand, align, as_tensor_of, broadcast_into, broadcast_shape, common_dtype
from pliant.ops.shapes import select, slice_along, unsqueeze
from pliant.primitives import indexing as primitive
from pliant.primitives.checks import ensure
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert, floor_divide, remainder, where
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import permute, reshape
from pliant.sizes import require

# The index tensor, already in range, for each axis that has one.
Indices = dict[int, Tensor]

_TENSOR_LIKE = (list, tuple, range, np.ndarray, bool, np.bool_)


def checked_index(
    op: str, index: Tensor, axis: int, size: Any, allow_negative: bool = True, error: Any = IndexError
) -> Tensor:
    """`index` as int64 positions from the front, after checking that each is in range."""
    if index.dtype.kind != dtypes.INTEGER:
        raise IndexError(
            f"{op}: a tensor used as an index must hold integers, not {index.dtype}; convert it with long()"
        )
    index = convert(index, dtypes.int64)
    if is_jagged(size):
        # The rules for jagged tensors do the rest, since only they know the row of each index.
        if not allow_negative:
            ensure(index >= 0, op + ": index {} is out of bounds for dimension {}", index, values=(axis,), error=error)
        return index
    template = op + ": index {} is out of bounds for dimension {} with size {}"
    ensure(
        (index >= (-size if allow_negative else 0)) & (index < size), template, index, values=(axis, size), error=error
    )
    return where(index < 0, index + size, index) if allow_negative else index


def true_coordinates(mask: Tensor) -> list[Tensor]:
    """For each axis of a boolean tensor, the coordinates of its true elements in row-major order.

    Their number is a size that depends on data. One mask gives the same size each time it is used.
    """
    shape = mask.shape
    if mask._is_wrapper:
        (flat,) = true_coordinates(mask.flatten())
        along = (reshape(iota(length=n), shape=(n, *(1,) * (len(shape) - a - 1))) for a, n in enumerate(shape))
        return [primitive.gather((mask * 0 + coordinate).flatten(), flat) for coordinate in along]
    total = math.prod(shape)
    flat = mask if len(shape) == 1 else reshape(mask, shape=(total,))
    positions = primitive.true_positions(flat, count=read_number(mask.sum(), 0, total))
    coordinates = []
    for size in reversed(shape[1:]):
        divisor = as_tensor_of(size, dtypes.int64)
        coordinates.append(remainder(positions, divisor))
        positions = floor_divide(positions, divisor)
    return [positions, *reversed(coordinates)] if shape else []


def _normalised(item: Any) -> Any:
    if isinstance(item, _TENSOR_LIKE):
        item = tensor(item, dtype=dtypes.int64 if isinstance(item, list | tuple | range) and not item else None)
    if isinstance(item, Tensor):
        if item.dtype is dtypes.uint8:
            return convert(item, dtypes.bool)
        return item.item() if item.ndim == 0 and item.dtype.kind == dtypes.INTEGER else item
    if item is None or item is ... or isinstance(item, slice) or hasattr(item, "__index__"):
        return item
    raise IndexError(f"only integers, slices, ..., None, and integer or bool tensors are valid indices, not {item!r}")


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is dtypes.bool


def _basic_view(input: Tensor, key: Any) -> tuple[Tensor, Indices]:
    """Apply the parts of `key` that make a view. Return it, and the tensors of `key` by the axis where each starts."""
    is_nested = isinstance(key, list) and any(x is None or x is ... or isinstance(x, slice) for x in key)
    items = [_normalised(item) for item in (key if isinstance(key, tuple) or is_nested else (key,))]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    if used > input.ndim:
        raise IndexError(f"too many indices for a tensor of dimension {input.ndim}: got {used}")
    skipped, axis, tensors = input.ndim - used, 0, {}
    for item in items:
        if item is ...:
            axis, skipped = axis + skipped, 0
        elif item is None:
            input, axis = unsqueeze(input, axis), axis + 1
        elif isinstance(item, slice):
            is_whole = item.start is None and item.stop is None and item.step is None
            input, axis = input if is_whole else slice_along(input, axis, item), axis + 1
        elif not isinstance(item, Tensor):
            input = select(input, axis, item)
        else:
            if _is_mask(item) and item.ndim == 0:
                input, item = unsqueeze(input, axis), unsqueeze(item, 0)
            if _is_mask(item):
                template = (
                    f"the shape of the mask {{}} does not match the shape {{}} that it indexes from dimension {axis}"
                )
                require_shape(item.shape, input.shape[axis : axis + item.ndim], template, IndexError)
            tensors[axis] = item
            axis += item.ndim if _is_mask(item) else 1
    return input, tensors


def _positions(input: Tensor, tensors: Indices) -> Indices:
    indices: Indices = {}
    for axis, item in tensors.items():
        if _is_mask(item):
            indices.update(enumerate(true_coordinates(item), axis))
        else:
            indices[axis] = checked_index("index", item, axis, input.shape[axis])
    try:
        return dict(zip(indices, align("index", *indices.values())))
    except RuntimeError as error:
        raise IndexError(str(error)) from None


def _reordered(input: Tensor, axes: Sequence[int]) -> Tensor:
    return input if list(axes) == sorted(axes) else permute(input, axes=tuple(axes))


def _indexed_first(input: Tensor, indices: Indices) -> list[int]:
    return [*indices, *(axis for axis in range(input.ndim) if axis not in indices)]


def _result_order(input: Tensor, indices: Indices) -> list[int]:
    """The order in which the result shows the gathered axes: in the place of adjacent indices, else first."""
    first, rank = min(indices), max(index.ndim for index in indices.values())
    lead = first if max(indices) - first + 1 == len(indices) else 0
    return [*range(rank, rank + lead), *range(rank), *range(rank + lead, rank + input.ndim - len(indices))]


def _undone(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def gather_at(input: Tensor, indices: Indices) -> Tensor:
    """`input` indexed by tensors that are in range and broadcast together."""
    if list(indices) == [0]:
        return primitive.gather(input, indices[0])
    gathered = primitive.gather(_reordered(input, _indexed_first(input, indices)), *indices.values())
    ordered = _reordered(gathered, _result_order(input, indices))
    return gathered if ordered is gathered else ordered.clone()


def scatter_at(op: str, input: Tensor, indices: Indices, value: Tensor, combiner: str) -> Tensor:
    """A copy of `input` with `value`, which broadcasts to the shape of `gather_at(input, indices)`, combined in."""
    order, result_order = _indexed_first(input, indices), _result_order(input, indices)
    base = _reordered(input, order)
    shape = broadcast_shape(op, *(index.shape for index in indices.values())) + tuple(base.shape[len(indices) :])
    update = _reordered(_fitted(op, value, [shape[axis] for axis in result_order]), _undone(result_order))
    return _reordered(primitive.scatter(base, update, *indices.values(), combiner=combiner), _undone(order))


def _fitted(op: str, value: Tensor, shape: Sequence[Any]) -> Tensor:
    """`value` broadcast to `shape`. In an assignment it may also have extra leading dimensions of size 1."""
    extra = value.ndim - len(shape)
    if extra > 0:
        for size in value.shape[:extra]:
            require(size == 1, op + ": shape {} cannot be broadcast to shape {}", tuple(value.shape), tuple(shape))
        value = reshape(value, shape=tuple(value.shape[extra:]))
    return broadcast_into(op, value, shape)


def _masked_rows(input: Tensor, tensors: Indices) -> Tensor:
    """What a jagged mask keeps of each row, as a jagged tensor."""
    (first, mask), *others = tensors.items()
    if others or not is_packed(input, first):
        raise IndexError("a jagged mask must be the only tensor in an index, and start at the batch or a jagged axis")
    last = first + mask.ndim - 1
    start = first if is_jagged(input.shape[first]) else first + 1
    whole = broadcast_into("index", mask, input.shape[: last + 1])
    rows: Any = input.flatten(start, last)
    return select_where(rows, start, whole.flatten(start, last))


def __getitem__(self: Tensor, key: Any) -> Tensor:
    view, tensors = _basic_view(self, key)
    if any(_is_mask(item) and item._is_wrapper for item in tensors.values()):
        return _masked_rows(view, tensors)
    if tensors:
        return gather_at(view, _positions(view, tensors))
    if self._is_wrapper and view is not self:
        pass_writes_on(view, self, functools.partial(__setitem__, self, key))
    return reshape(self, shape=tuple(self.shape)) if view is self else view


def __setitem__(self: Tensor, key: Any, value: Operand) -> None:
    op = "index assignment"
    if isinstance(value, list | tuple | np.ndarray):
        value = tensor(value, dtype=self.dtype)
    common_dtype(op, value)
    value = as_tensor_of(value, self.dtype)
    if self._is_wrapper:
        # A part of a jagged tensor is not always a view, so the write goes by the positions of its elements.
        positions = __getitem__(positions_like(self), key)
        write(self, scatter_through(self, _fitted(op, value, positions.shape), positions, "replace"), op)
        return
    view, tensors = _basic_view(self, key)
    if not tensors:
        write(view, _fitted(op, value, view.shape), op, allow_overlap=value.ndim == 0)
        return
    (axis, first), *others = tensors.items()
    if _is_mask(first) and not others and value.ndim == 0:
        # Filling under a mask needs no size that depends on data.
        mask = reshape(first, shape=(*first.shape, *(1,) * (view.ndim - axis - first.ndim)))
        write(view, where(mask, value, view), op)
    else:
        assign = functools.partial(scatter_at, op)
        write(view, overwriting(assign, view, _positions(view, tensors), value, "replace"), op)
