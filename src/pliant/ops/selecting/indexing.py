"""`x[key]` and `x[key] = value`.

Integers, slices, `None` and `...` make a view. Index tensors and masks then select from that view, as in PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pliant.autograd.mutation import write
from pliant.core import arrays, dtypes
from pliant.core.arrays import is_in_host_memory
from pliant.core.dispatch import current
from pliant.core.number import read_number
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.eager.device_calls import refuse_gpu_indices
from pliant.jagged.indexing import positions_like, scatter_through
from pliant.jagged.selection import select_where
from pliant.jagged.tensor import is_packed
from pliant.ops.in_place import overwriting
from pliant.ops.making.creation import tensor
from pliant.ops.promotion import Operand, as_tensor_of, broadcast_into, broadcast_shape, common_dtype, expect_broadcast
from pliant.ops.scalars import assigned_value
from pliant.ops.shaping.shapes import flattened, positions_along, select, slice_along, unsqueeze
from pliant.primitives import indexing as primitive
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert, copy, floor_divide, remainder, where
from pliant.primitives.sized import is_jagged
from pliant.primitives.views import reordered, reshape, sorting_order, whole_view
from pliant.sizes import prove, require, require_shape

# The index tensor, already in range, for each axis that has one.
Indices = dict[int, Tensor]

_TENSOR_LIKE = (list, tuple, range, np.ndarray, bool, np.bool_)
_NOT_NUMBERS = (Tensor, slice, list, tuple, range, np.ndarray)


def _is_known_within(index: Tensor, size: int) -> bool:
    """Whether an int64 index has its elements at hand, as in eager code, and none is negative or beyond `size`."""
    if state.interpreter is not None or index._is_wrapper or not is_in_host_memory(index._data):
        return False
    # Seen as unsigned, a negative index is huge.
    return bool(np.maximum.reduce(index._data.view(np.uint64), None, initial=0) < size)


def checked_index(
    op: str, index: Tensor, axis: int, size: int, allow_negative: bool = True, error: type[Exception] = IndexError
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
    if _is_known_within(index, size):
        # A copy, as the general case gives, so that a later write to the index cannot reach the tape.
        return copy(index) if allow_negative else index
    template = op + ": index {} is out of bounds for dimension {} with size {}"
    lowest = -size if allow_negative else 0
    ensure((index >= lowest) & (index < size), template, index, values=(axis, size), error=error)
    return where(index < 0, index + size, index) if allow_negative else index


def true_positions(mask: Tensor, least: int = 0) -> Tensor:
    """The row-major positions at which a dense boolean tensor is true. It is known to be at `least` so many.

    Their number is a size that depends on data. One mask gives the same size each time it is used.
    """
    if state.interpreter is None and is_in_host_memory(mask._data):
        count = int(np.count_nonzero(current(mask)._data))
    else:
        count = read_number(mask.sum(), least, mask.shape.numel())
    return primitive.true_positions(flattened(mask), count=count)


def true_coordinates(mask: Tensor) -> list[Tensor]:
    """For each axis of a boolean tensor that has some, the coordinates of its true elements in row-major order."""
    if mask._is_wrapper:
        flat = true_positions(mask.flatten())
        return [primitive.gather((mask * 0 + positions_along(mask, axis)).flatten(), flat) for axis in range(mask.ndim)]
    positions, coordinates = true_positions(mask), []
    for size in tuple(mask.shape)[:0:-1]:
        divisor = as_tensor_of(size, dtypes.int64)
        coordinates.append(remainder(positions, divisor))
        positions = floor_divide(positions, divisor)
    return [positions, *reversed(coordinates)]


def _normalised(item: object) -> object:
    """An item of a key as `None`, `...`, a slice, an integer, a boolean tensor or another tensor."""
    if type(item) in (int, slice) or item is None or item is ...:
        return item
    if isinstance(item, _TENSOR_LIKE):
        is_array, item = isinstance(item, np.ndarray), tensor(item)
        if not is_array and item.dtype.is_floating_point and prove(item.numel() == 0):
            return convert(item, dtypes.int64)
    if isinstance(item, Tensor):
        if item.dtype is dtypes.uint8:
            return convert(item, dtypes.bool)
        return item.item() if item.dtype.kind == dtypes.INTEGER and item.ndim == 0 else item
    if hasattr(item, "__index__"):
        return item
    raise IndexError(f"only integers, slices, ..., None, and integer or bool tensors are valid indices, not {item!r}")


def _items(key: Any) -> list[object]:
    """The normalised items of a key. As in PyTorch, a short list that holds anything but numbers stands for a tuple."""
    is_short_list = isinstance(key, list) and len(key) < 32
    is_nested = is_short_list and any(x is None or x is ... or isinstance(x, _NOT_NUMBERS) for x in key)
    return list(map(_normalised, key)) if is_nested or isinstance(key, tuple) else [_normalised(key)]


def basic_view(input: Tensor, items: Sequence[Any]) -> tuple[Tensor, Indices]:
    """Apply the items of a key that make a view. Return it, and the key's tensors by the axis where each starts."""
    skipped = rank = input.ndim
    for item in items:
        if item is not None and item is not ...:
            skipped -= item.ndim if isinstance(item, Tensor) and item.dtype is dtypes.bool else 1
    if skipped < 0:
        raise IndexError(f"too many indices for a tensor of dimension {rank}: got {rank - skipped}")
    axis, tensors = 0, {}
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
        elif item.dtype is not dtypes.bool:
            tensors[axis], axis = item, axis + 1
        else:
            if not item.ndim:
                input, item = unsqueeze(input, axis), unsqueeze(item, 0)
            shape = item.shape
            template = f"the shape of the mask {{}} does not match the shape {{}} that it indexes from dimension {axis}"
            require_shape(shape, tuple(input.shape)[axis : axis + len(shape)], template, IndexError)
            tensors[axis], axis = item, axis + len(shape)
    return input, tensors


def indices_of(op: str, input: Tensor, tensors: Indices) -> Indices:
    """What the index tensors and masks that `basic_view` returns mean for each axis, checked."""
    indices: Indices = {}
    for axis, item in tensors.items():
        if item.dtype is dtypes.bool:
            indices.update(enumerate(true_coordinates(item), axis))
        else:
            indices[axis] = checked_index(op, item, axis, input.shape[axis])
    try:
        if len(tensors) > 1:
            expect_broadcast(op, *indices.values())
    except RuntimeError as error:
        raise IndexError(str(error)) from None
    return indices


def _indexed_first(input: Tensor, indices: Indices) -> list[int]:
    return [*indices, *(axis for axis in range(input.ndim) if axis not in indices)]


def _result_order(input: Tensor, indices: Indices) -> list[int]:
    """The order in which the result shows the gathered axes: in the place of adjacent indices, else first."""
    first, rank = min(indices), max(index.ndim for index in indices.values())
    lead = first if max(indices) - first + 1 == len(indices) else 0
    return [*range(rank, rank + lead), *range(rank), *range(rank + lead, rank + input.ndim - len(indices))]


def gather_at(input: Tensor, indices: Indices) -> Tensor:
    """`input` indexed by tensors that are in range and broadcast together."""
    if list(indices) == [0]:
        return primitive.gather(input, indices[0])
    gathered = primitive.gather(reordered(input, _indexed_first(input, indices)), *indices.values())
    ordered = reordered(gathered, _result_order(input, indices))
    return gathered if ordered is gathered else ordered.clone()


def scatter_at(op: str, input: Tensor, indices: Indices, value: Tensor, combiner: str) -> Tensor:
    """A copy of `input` with `value`, which broadcasts to the shape of `gather_at(input, indices)`, combined in."""
    order, result_order = _indexed_first(input, indices), _result_order(input, indices)
    base = reordered(input, order)
    shape = broadcast_shape(op, *(index.shape for index in indices.values())) + tuple(base.shape[len(indices) :])
    update = reordered(_fitted(op, value, [shape[axis] for axis in result_order]), sorting_order(result_order))
    return reordered(primitive.scatter(base, update, *indices.values(), combiner=combiner), sorting_order(order))


def _fitted(op: str, value: Tensor, shape: Sequence[int]) -> Tensor:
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


def __getitem__(self: Tensor, key: object) -> Tensor:
    view, tensors = basic_view(self, _items(key))
    if arrays.gpu_in_use:
        refuse_gpu_indices(self, tensors.values())
    for item in tensors.values():
        if item._is_wrapper and item.dtype is dtypes.bool:
            return _masked_rows(view, tensors)
    if tensors:
        return gather_at(view, indices_of("index", view, tensors))
    return whole_view(self) if view is self else view


def __setitem__(self: Tensor, key: object, value: Operand) -> None:
    op = "index assignment"
    if isinstance(value, list | tuple | np.ndarray):
        value = tensor(value, dtype=self.dtype)
    common_dtype(op, value)
    value = assigned_value(op, value, self.dtype)
    if self._is_wrapper:
        # A part of a jagged tensor is not always a view, so the write goes by the positions of its elements.
        positions = __getitem__(positions_like(self), key)
        write(self, scatter_through(self, _fitted(op, value, positions.shape), positions, "replace"), op)
        return
    view, tensors = basic_view(self, _items(key))
    if arrays.gpu_in_use:
        refuse_gpu_indices(self, tensors.values())
    if not tensors:
        write(view, _fitted(op, value, view.shape), op, allow_overlap=value.ndim == 0)
        return
    (axis, first), *others = tensors.items()
    if first.dtype is dtypes.bool and not others and value.ndim == 0:
        # Filling under a mask needs no size that depends on data.
        mask = reshape(first, shape=(*first.shape, *(1,) * (view.ndim - axis - first.ndim)))
        write(view, where(mask, value, view), op)
    else:
        assign = functools.partial(scatter_at, op)
        write(view, overwriting(assign, view, indices_of("index", view, tensors), value, "replace"), op)
