"""`JaggedTensor`, and the two steps of every rule: `pack` the operands as dense values, and `wrap` the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, SupportsIndex

import numpy as np

from pliant.core.arrays import is_array
from pliant.core.batch_axes import BatchAxis
from pliant.core.primitive import Primitive
from pliant.core.state import state
from pliant.core.tensor import Size, Tensor
from pliant.jagged.dispatch import apply_rule, unsupported
from pliant.jagged.levels import Level, unify
from pliant.jagged.packing import Packing
from pliant.jagged.padding import Lengths, to_padded
from pliant.jagged.parts import is_copy
from pliant.jagged.printing import text_of
from pliant.jagged.size import is_one, size_of_level
from pliant.primitives.elementwise import copy
from pliant.primitives.indexing import gather
from pliant.primitives.segments import lengths_of
from pliant.primitives.transfer import placed
from pliant.primitives.views import expand, reordered, reshape, sorting_order, with_rank
from pliant.sizes import require, require_equal


class _DenseOnlyError(NotImplementedError, AttributeError):
    """An op reached for memory that only a dense tensor has."""


def _refuse_dense_state(x: Tensor) -> NoReturn:
    raise _DenseOnlyError("this op needs a dense tensor here; call values(), unbind() or to_padded() on the jagged one")


class JaggedTensor(Tensor):
    """A tensor whose rows differ in length. Its elements and its history are those of one dense tensor."""

    __slots__ = ("_packing", "_shape", "_values")
    _is_wrapper = True
    _data = _storage = _view = property(_refuse_dense_state)

    def __init__(self, values: Tensor, packing: Packing) -> None:
        self._values = values
        self._packing = packing
        self._shape: Size | None = None
        self.dtype = values.dtype

    @property
    def shape(self) -> Size:
        """The size of each dimension. That of a jagged one is `j`, which stands for the length of each row."""
        if self._shape is not None:
            return self._shape
        shape = list(self._values.shape[1:])
        levels = self._packing.level.chain
        for axis, depth in sorted((axis, depth) for depth, axis in enumerate(self._packing.axes) if axis is not None):
            shape.insert(axis, size_of_level(levels[depth]))
        # While tracing, a later check may still simplify a size.
        self._shape = Size(shape) if state.interpreter is None else None
        return Size(shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        axes = self._packing.axes
        return self._values.ndim - 1 + len(axes) - axes.count(None)

    @property
    def is_nested(self) -> bool:
        """True, as it is for PyTorch's nested tensors."""
        return True

    def numel(self) -> int:
        """The number of elements. Without a batch dimension, as in `arange(j)`, it differs from row to row."""
        return (self.shape if self._packing.axes[0] is None else self._values.shape).numel()

    def _expect_batch(self, op: str) -> None:
        root = self._packing.level.chain[0]
        if self._packing.axes[0] is None and root.is_batch:
            template = (
                op + ": this tensor of shape {} has other elements in each row, but none of its dimensions came from "
                "the batch of a jagged tensor; for a dense tensor with an entry for each row, use x.lengths() in "
                "place of j, and in a new shape use x.shape[0]"
            )
            require(root.total() == 1, template, tuple(self.shape))

    def item(self) -> complex:
        """The value of a tensor of one element, as a Python number."""
        self._expect_batch("item")
        return super().item()

    def tolist(self) -> object:
        """The elements as nested lists of Python numbers."""
        self._expect_batch("tolist")
        return super().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """It raises, since an array cannot be jagged."""
        self._expect_batch("numpy")
        return super().numpy(force=force)

    def values(self) -> Tensor:
        """The rows one after another, in shared memory: all entries first, and then the dense dimensions."""
        return self._values

    def offsets(self, level: int = 0) -> Tensor:
        """Where each row starts, and then the total. With nested dimensions, `level` counts from the outermost."""
        return placed(copy(self._level("offsets", level).offsets()), self.is_cuda)

    def lengths(self, level: int = 0) -> Tensor:
        """The length of each row. With nested dimensions, `level` counts from the outermost."""
        own = self._level("lengths", level)
        lengths = placed(copy(own.lengths()), self.is_cuda)
        return wrap(lengths, Packing(own.parent, (0,))) if own.depth == 1 else lengths

    def _level(self, op: str, level: int) -> Level:
        levels = self._packing.level.chain[1:]
        if not -len(levels) <= level < len(levels):
            raise IndexError(f"{op}: there is no level {level} in a tensor with {len(levels)} jagged dimensions")
        return levels[level]

    def to_padded(self, padding: complex = 0, length: Lengths = None) -> Tensor:
        """A dense copy, with `padding` after the end of each row.

        `length` is the size that the jagged dimension gets, or a sequence of sizes if there are several. It defaults
        to that of the longest row, and a longer row is cut.
        """
        return to_padded(self._values, self._packing, self.ndim, padding, length)

    def _apply(self, primitive: Primitive, inputs: Sequence[Tensor], params: Mapping[str, object]) -> object:
        return apply_rule(primitive, inputs, params)

    def _unwrap(self) -> Tensor:
        return self._values

    def _rewrap(self, dense: Tensor) -> Tensor:
        return JaggedTensor(dense, self._packing)

    def _align(self, other: Tensor) -> Tensor:
        return expanded(pack(other, self._packing, self.ndim), self._values.shape)

    def _count(self, axes: Sequence[int]) -> int | Tensor:
        packing, shape = self._packing, self.shape
        count = math.prod(shape[axis] for axis in axes if axis not in packing.axes)
        reduced = [axis for axis in packing.axes if axis in axes]
        if not reduced or len(reduced) == len(packing.axes):
            return count * packing.level.total() if reduced else count
        packing = packing.ending_with("mean", reduced)
        outer = packing.outer(len(packing.axes) - len(reduced))
        counts = lengths_of(packing.level.spans(outer.level.depth)) * count
        return wrap(with_rank(counts, 1 + len(outer.dense_axes(self.ndim))), outer)

    def _flatten(self) -> tuple[list[Tensor], Structure]:
        """The dense tensors that hold everything, and a hashable description that puts them together again."""
        level, data = self._packing.level, self._values._data
        # Compiled code trusts the offsets, so it must not get values whose shape has since been changed in place.
        if is_array(data) and type(total := level.total()) is int and data.shape[:1] != (total,):
            raise RuntimeError(
                f"the values of this jagged tensor now have shape {data.shape}, but its rows hold {total} entries; "
                "make it again with from_offsets()"
            )
        levels = level.chain[1:]
        structure = Structure(self._packing.axes, tuple(level.origin.depth for level in levels))
        return [self._values, *(level.origin.offsets() for level in levels)], structure

    def __repr__(self) -> str:
        return text_of(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        tensors, structure = self._flatten()
        return structure.unflatten, (tensors,)


@dataclass(frozen=True)
class Structure:
    """What a jagged tensor is besides its values and offsets."""

    axes: tuple[int | None, ...]
    # For each level under the root, the depth of the level that it was lifted from, or its own.
    origin_depths: tuple[int, ...]

    def unflatten(self, tensors: Sequence[Tensor], is_checked: bool = True) -> Tensor:
        """The inverse of `JaggedTensor._flatten`. What an untaken arm leaves fits nothing, and must not be checked."""
        values, *offsets = tensors
        level = Level(None, total=offsets[0].shape[0] - 1 if offsets else values.shape[0], is_batch=True)
        for depth, (vector, origin_depth) in enumerate(zip(offsets, self.origin_depths), 1):
            parent, total = level.chain[origin_depth - 1], values.shape[0] if depth == len(offsets) else None
            if is_checked:
                require_equal(parent.total(), vector.shape[0] - 1, "the levels of a jagged tensor do not fit together")
            origin = Level(parent, offsets=vector, total=total if origin_depth == depth else None)
            level = origin.under(level, None if is_checked else total)
        require_equal(level.total(), values.shape[0], "the values of a jagged tensor do not fit its offsets")
        return JaggedTensor(values, Packing(level, self.axes))


def expanded(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` broadcast to a shape that it is known to fit."""
    if x.ndim == len(shape) and all(is_one(own) == is_one(size) for own, size in zip(x.shape, shape)):
        return x
    return expand(x, shape=tuple(shape))


def is_in_order(x: Tensor) -> bool:
    """Whether `x` is contiguous, given that `x._unwrap()` is. A slice along a packed axis counts as having gaps."""
    if isinstance(x, JaggedTensor):
        shown = [axis for axis in x._packing.axes if axis is not None]
        if shown != list(range(len(shown))):
            return False
    storage = x._unwrap()._storage
    return not (storage.on_write and is_copy(storage))


def packing_of(x: Tensor, rank: int) -> Packing:
    """The packing of a jagged tensor, as it is after broadcasting to `rank` dimensions."""
    assert isinstance(x, JaggedTensor)
    shift = rank - x.ndim
    return x._packing.moved(lambda axis: axis + shift) if shift else x._packing


def sources_of(own: Packing, packing: Packing) -> Tensor | None:
    """For each entry of `packing`, the entry of `own` that meets it. `None` if they are the same entries."""
    levels, target = own.level.chain, packing.level
    if own.axes[0] not in (None, packing.axes[0]) and not is_one(levels[0].total()):
        raise NotImplementedError(
            f"dimension {own.axes[0]} is the batch of one jagged tensor but not of the other; a new tensor has a "
            "batch only where its shape has x.shape[0] of a jagged tensor"
        )
    shared = 1
    while shared < min(len(levels), len(packing.axes)) and own.axes[shared] in (None, packing.axes[shared]):
        shared += 1
    unify(levels[shared - 1], target.chain[shared - 1])
    if shared == len(levels) == len(packing.axes):
        return None
    entries = target.ancestors(shared - 1)
    for axis, level in zip(own.axes[shared:], levels[shared:]):
        if axis is None or axis not in packing.axes or level.origin.depth > shared:
            raise unsupported("jagged", "these tensors nest their jagged dimensions differently")
        depth = packing.axes.index(axis)
        unify(level.origin, target.chain[depth].origin)
        entries = gather(level.offsets(), entries) + target.positions(depth)
    return entries


def _is_regular(own_axes: tuple[int | None, ...], varying: Sequence[int], packing: Packing) -> bool:
    """Whether `packing` only adds dense axes inside a tensor's own levels, so that no element has to move."""
    count = max(len(own_axes), 1)
    added = list(zip(packing.axes, packing.level.chain))[count:]
    if any(level.width is None for _, level in added):
        return False
    return [*packing.axes[:count], *(axis for axis, level in added if not is_one(level.width))] == [*own_axes, *varying]


def _repeated_entry(values: Tensor) -> Tensor | None:
    """The one entry that `values` repeat, if they are its expansion."""
    view = values._view
    if view is None or view.primitive is not expand or not view.is_tracked:
        return None
    entry = view.parent
    if entry.ndim != values.ndim or not is_one(entry.shape[0]):
        return None
    return expanded(reshape(entry, shape=tuple(entry.shape[1:])), values.shape[1:])


def pack(x: Tensor, packing: Packing, rank: int, read: Callable[..., Tensor] = gather) -> Tensor:
    """`x`, broadcast against a tensor of `rank` dimensions, as values for `packing`.

    The result has the packed axis and then each dense axis. Any of them has size 1 if `x` does not vary along it.
    Elements that have to move are taken by `read`.
    """
    is_jagged = isinstance(x, JaggedTensor)
    values, axes, entries = x._unwrap(), list(range(rank - x.ndim, rank)), None
    if is_jagged:
        own = packing_of(x, rank)
        if own.level is packing.level and own.axes == packing.axes and x.ndim == rank:
            return values
        axes, entries = [axis for axis in axes if axis not in own.axes], sources_of(own, packing)
    sizes = dict(zip(axes, values.shape[is_jagged:]))
    dense_shape = [sizes.get(axis, 1) for axis in packing.dense_axes(rank)]
    # Axes that `x` has as dense ones, but that are packed in the result.
    varying = [axis for axis in packing.axes if axis in sizes and not is_one(sizes[axis])]
    levels, total = packing.level.chain, packing.level.total()
    if varying and is_jagged and (entry := _repeated_entry(values)) is not None:
        # As after `y[:, None].expand(-1, j, -1)`. Read through the expansion, its gradient would have every row of `y`
        # for every entry.
        values, is_jagged, entries = entry, False, None
    for axis in varying:
        size = size_of_level(levels[packing.axes.index(axis)])
        require_equal(size, sizes[axis], "a dimension of size {} cannot meet one of size {}", sizes[axis], size)
    if varying:
        order = [*varying, *(axis for axis in axes if axis not in varying)]
        values = reordered(values, [*range(is_jagged), *(is_jagged + axes.index(axis) for axis in order)])
    shape = (total if is_jagged or varying else 1, *dense_shape)
    if (varying or entries is not None) and _is_regular(own.axes if is_jagged else (), varying, packing):
        return values.reshape(shape)
    if varying or entries is not None:
        indices = [packing.level.positions(packing.axes.index(axis)) for axis in varying]
        if is_jagged:
            indices.insert(0, packing.level.entries() if entries is None else entries)
        values = read(values, *indices)
    return reshape(values, shape=shape)


def pack_fully(x: Tensor, packing: Packing, rank: int) -> Tensor:
    """Like `pack`, but the packed axis always has its whole length."""
    values = pack(x, packing, rank)
    return expanded(values, (packing.level.total(), *values.shape[1:]))


def wrap(values: Tensor, packing: Packing, dense_axes: Sequence[int] | None = None) -> Tensor:
    """The tensor that has these values. It is dense if no level is jagged or hidden.

    `dense_axes` says which axis each of the values' other axes is, if they are out of order.
    """
    if dense_axes is None and packing.level.depth and packing.level.width is None:
        return JaggedTensor(values, packing)
    rank = values.ndim - 1 + len(packing.axes) - packing.axes.count(None)
    dense_axes = list(packing.dense_axes(rank) if dense_axes is None else dense_axes)
    while packing.level.width is not None:
        level = packing.level
        values = reshape(values, shape=(level.parent.total(), level.width, *values.shape[1:]))
        dense_axes.insert(0, packing.axes[-1])
        packing = packing.outer(level.depth)
    is_dense = packing.level.depth == 0 and packing.axes[0] is not None
    axes = [packing.axes[0] if is_dense else -1, *dense_axes]
    values = reordered(values, sorting_order(axes))
    if not is_dense:
        return JaggedTensor(values, packing)
    if packing.level.is_batch:
        values._batch = (BatchAxis(packing.axes[0]),)
    return values


def is_packed(x: Tensor, axis: int) -> bool:
    """Whether `axis` is the batch of a jagged tensor, or one of its jagged dimensions."""
    return isinstance(x, JaggedTensor) and axis in x._packing.axes
