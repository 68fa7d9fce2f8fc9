"""Primitives that show the elements of their input in another arrangement, without moving them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeVar

import numpy as np

from pliant import scalar
from pliant.core.contract import (
    COMPLEX_KIND,
    COUNT,
    COUNTS,
    FLOATING_KIND,
    SIZE,
    SIZES,
    Conditions,
    OneOf,
    Signature,
    are_axes,
    same_sizes,
    spreads_to,
    stays_inside,
    tuple_of,
)
from pliant.core.layout import contiguous_strides, reshaped_strides
from pliant.core.primitive import Index, Operand, Primitive, TensorType, UpdatePrimitive, ViewPrimitive
from pliant.core.tape import Gradients
from pliant.core.tensor import Tensor
from pliant.core.types import Axes, Decide, Params, Shape
from pliant.primitives.creation import iota, zeros_like
from pliant.primitives.elementwise import broadcast_element, copy
from pliant.primitives.indexing import Scatter, scatter
from pliant.primitives.sized import SizedPrimitive
from pliant.scalar import Element, Pair
from pliant.sizes import SymInt, prove
from pliant.sizes.arithmetic import flatten_index, unflatten_index
from pliant.sizes.expression import Extent, product
from pliant.sizes.scope import current_scope, equality_margin

Item = TypeVar("Item")


def replaced(items: tuple[Item, ...], axis: int, item: Item) -> tuple[Item, ...]:
    """`items` with the one at `axis` replaced."""
    return (*items[:axis], item, *items[axis + 1 :])


class Reshape(SizedPrimitive, ViewPrimitive):
    """The same elements, in row-major order, under another shape."""

    signature = Signature("T", shape=SIZES)
    jagged_rule = "reshape"

    def requires(self, x: TensorType, *, shape: Index) -> Conditions:
        yield equality_margin(product(x.shape), product(shape))

    def infer(self, x: TensorType, *, shape: Index) -> TensorType:
        return TensorType(shape, x.dtype)

    def evaluate(self, x: np.ndarray, *, shape: Shape) -> np.ndarray:
        return x.reshape(shape)

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, shape: Shape) -> Tensor:
        return reshape(grad, shape=tuple(x.shape))

    def strides(self, old: Shape, strides: Shape, decide: Decide, /, *, shape: Shape) -> Shape:
        return reshaped_strides(old, strides, shape, decide) or contiguous_strides(shape)

    def write_back(self, base: Tensor, value: Tensor, *, shape: Shape) -> Tensor:
        return reshape(value, shape=tuple(base.shape))

    def element(self, index: Index, x: Operand, *, shape: Index) -> Element:
        # Axes are matched in the smallest groups of equal extent, so that untouched axes need no division.
        source: list[Extent] = [0] * len(x.shape)
        old = [axis for axis, size in enumerate(x.shape) if size != 1]
        new = [axis for axis, size in enumerate(shape) if size != 1]
        while old:
            old_count, new_count = _first_group([x.shape[axis] for axis in old], [shape[axis] for axis in new])
            position = flatten_index([index[a] for a in new[:new_count]], [shape[a] for a in new[:new_count]])
            for axis, coordinate in zip(old, unflatten_index(position, [x.shape[a] for a in old[:old_count]])):
                source[axis] = coordinate
            old, new = old[old_count:], new[new_count:]
        return x[source]


def _first_group(old: list[Extent], new: list[Extent]) -> tuple[int, int]:
    """How many leading axes of each shape it takes to cover the same elements."""
    extents = {product(new[:count]): count for count in range(len(new) - 1, 0, -1)}
    for count in range(1, len(old)):
        if product(old[:count]) in extents:
            return count, extents[product(old[:count])]
    return len(old), len(new)


def whole_view(x: Tensor) -> Tensor:
    """A view of all of `x`. Unlike `detach`, it lets gradients through."""
    return reshape(x, shape=tuple(x.shape))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with axes of size 1 appended."""
    return x if x.ndim == rank else reshape(x, shape=(*x.shape, *(1,) * (rank - x.ndim)))


class Refine(ViewPrimitive):
    """The input itself, under sizes that checks have shown to equal its own."""

    signature = Signature("T", shape=SIZES)

    def requires(self, x: TensorType, *, shape: Index) -> Conditions:
        yield from same_sizes(x.shape, shape)

    def infer(self, x: TensorType, *, shape: Index) -> TensorType:
        return TensorType(shape, x.dtype)

    def evaluate(self, x: np.ndarray, *, shape: Shape) -> np.ndarray:
        return x

    def learn_ones(self, x: Tensor, shape: Shape) -> None:
        """Let a replay broadcast the sizes of `x` that the trace has found to be 1."""
        for own, size in zip(x.shape, shape):
            if type(own) is SymInt and type(size) is int and size == 1:
                current_scope().spell_as_one(own.expression)

    def replay(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        (x,), shape = inputs, params["shape"]
        self.learn_ones(x, shape)
        # The code that was traced had one tensor. A trace respells its sizes again where it uses them.
        is_same = all(prove(own == size) for own, size in zip(x.shape, shape))
        return inputs if is_same else (self(x, shape=shape),)

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, shape: Shape) -> Tensor:
        return grad

    def strides(self, old: Shape, strides: Shape, decide: Decide, /, *, shape: Shape) -> Shape:
        return strides

    def write_back(self, base: Tensor, value: Tensor, *, shape: Shape) -> Tensor:
        return value

    def element(self, index: Index, x: Operand, *, shape: Index) -> Element:
        return x[index]


class Detach(ViewPrimitive):
    """The input itself, without its history."""

    signature = Signature("T")
    jagged_rule = "on_values"
    is_differentiable = False

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x

    def strides(self, shape: Shape, strides: Shape, decide: Decide, /) -> Shape:
        return strides

    def write_back(self, base: Tensor, value: Tensor) -> Tensor:
        return value

    def element(self, index: Index, x: Operand) -> Element:
        return x[index]


def sorting_order(items: Sequence[int]) -> tuple[int, ...]:
    """The positions of `items` in ascending order. For a permutation, that is its inverse."""
    return tuple(sorted(range(len(items)), key=items.__getitem__))


def reordered(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`permute`, unless that changes nothing."""
    return x if list(axes) == sorted(axes) else permute(x, axes=tuple(axes))


class Permute(ViewPrimitive):
    """Axis `i` of the result is axis `axes[i]` of the input."""

    signature = Signature("T", axes=COUNTS)
    jagged_rule = "permute"

    def requires(self, x: TensorType, *, axes: Axes) -> Conditions:
        yield sorted(axes) == list(range(len(x.shape)))

    def infer(self, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        return TensorType(tuple(x.shape[axis] for axis in axes), x.dtype)

    def evaluate(self, x: np.ndarray, *, axes: tuple[int, ...]) -> np.ndarray:
        return x.transpose(axes)

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, axes: tuple[int, ...]
    ) -> Tensor:
        return permute(grad, axes=sorting_order(axes))

    def strides(self, shape: Shape, strides: Shape, decide: Decide, /, *, axes: tuple[int, ...]) -> Shape:
        return tuple(strides[axis] for axis in axes)

    def write_back(self, base: Tensor, value: Tensor, *, axes: tuple[int, ...]) -> Tensor:
        return permute(value, axes=sorting_order(axes))

    def element(self, index: Index, x: Operand, *, axes: tuple[int, ...]) -> Element:
        return x[[index[axis] for axis in sorting_order(axes)]]


class Expand(SizedPrimitive, ViewPrimitive):
    """The input repeated along new leading axes, and along axes whose size is the literal 1."""

    signature = Signature("T", shape=SIZES)
    jagged_rule = "expand"
    is_invertible = False

    def requires(self, x: TensorType, *, shape: Index) -> Conditions:
        yield from spreads_to(x.shape, shape)

    def infer(self, x: TensorType, *, shape: Index) -> TensorType:
        return TensorType(shape, x.dtype)

    def evaluate(self, x: np.ndarray, *, shape: Shape) -> np.ndarray:
        result = np.broadcast_to(x, shape)
        if x.flags.writeable:
            result.flags.writeable = True
        return result

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, shape: Shape) -> Tensor:
        return grad

    def strides(self, old: Shape, strides: Shape, decide: Decide, /, *, shape: Shape) -> Shape:
        kept = (0 if type(size) is int and size == 1 else stride for size, stride in zip(old, strides))
        return (0,) * (len(shape) - len(old)) + tuple(kept)

    def element(self, index: Index, x: Operand, *, shape: Index) -> Element:
        return broadcast_element(x, index)


def _slice_key(axis: int, start: int, length: int, step: int) -> tuple[slice, ...]:
    return (slice(None),) * axis + (slice(start, start + length * step, step),)


class Slice(SizedPrimitive, ViewPrimitive):
    """`length` entries along `axis`, all in range: the one at `start`, and each `step`-th after it."""

    signature = Signature("T", axis=COUNT, start=SIZE, length=SIZE, step=SIZE)
    jagged_rule = "slice"

    def requires(self, x: TensorType, *, axis: int, start: Extent, length: Extent, step: Extent) -> Conditions:
        yield are_axes([axis], x)
        yield step - 1
        yield from stays_inside(x.shape[axis], start, [step], [length])

    def infer(self, x: TensorType, *, axis: int, start: Extent, length: Extent, step: Extent) -> TensorType:
        return TensorType(replaced(x.shape, axis, length), x.dtype)

    def evaluate(self, x: np.ndarray, *, axis: int, start: int, length: int, step: int) -> np.ndarray:
        return x[_slice_key(axis, start, length, step)]

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType, **params: int) -> Tensor:
        return self.write_back(zeros_like(x), grad, **params)

    def strides(self, shape: Shape, strides: Shape, decide: Decide, /, *, axis: int, step: int, **_: object) -> Shape:
        return replaced(strides, axis, strides[axis] * step)

    def write_back(self, base: Tensor, value: Tensor, *, axis: int, start: int, length: int, step: int) -> Tensor:
        return update_slice(base, value, axis=axis, start=start, step=step, combiner="replace")

    def element(self, index: Index, x: Operand, *, axis: int, start: Extent, length: Extent, step: Extent) -> Element:
        return x[replaced(index, axis, start + index[axis] * step)]


class UpdateSlice(UpdatePrimitive):
    """A copy of `base` in which a slice is replaced by `update`, or has it added."""

    signature = Signature("TT", axis=COUNT, start=SIZE, step=SIZE, combiner=OneOf("replace", "add"))
    jagged_rule = "update_slice"

    def requires(
        self, base: TensorType, update: TensorType, *, axis: int, start: Extent, step: Extent, **_: object
    ) -> Conditions:
        yield are_axes([axis], base) and are_axes([axis], update)
        yield from same_sizes(replaced(base.shape, axis, 0), replaced(update.shape, axis, 0))
        yield from take_slice.requires(base, axis=axis, start=start, length=update.shape[axis], step=step)

    def evaluate(
        self, base: np.ndarray, update: np.ndarray, *, axis: int, start: int, step: int, combiner: str
    ) -> np.ndarray:
        result = base.copy()
        key = _slice_key(axis, start, update.shape[axis], step)
        result[key] = update if combiner == "replace" else result[key] + update
        return result

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, base: TensorType, update: TensorType, **params: Any
    ) -> Tensor:
        if position == 0:
            return update_slice(grad, zeros_like(update), **params) if params["combiner"] == "replace" else grad
        axis = params["axis"]
        return take_slice(grad, axis=axis, start=params["start"], length=update.shape[axis], step=params["step"])

    def destination(
        self, index: Index, base: Operand, update: Operand, *, axis: int, start: Extent, step: Extent, **_: object
    ) -> Index:
        return replaced(index, axis, start + index[axis] * step)


class Affine(SizedPrimitive, ViewPrimitive):
    """The general view: `result[i] = x[origin + sum(i[k] * steps[k])]`, with one vector of steps for each new axis.

    Diagonals, sliding windows and reversals are such views. Every position that it reaches is in range.
    """

    signature = Signature("T", shape=SIZES, origin=SIZES, steps=tuple_of(SIZES))
    jagged_rule = "affine"
    is_invertible = False

    def requires(self, x: TensorType, *, shape: Index, origin: Index, steps: tuple[Index, ...]) -> Conditions:
        yield len(steps) == len(shape)
        yield from (len(vector) == len(x.shape) for vector in (origin, *steps))
        for axis, size in enumerate(x.shape):
            yield from stays_inside(size, origin[axis], [vector[axis] for vector in steps], shape)

    def infer(self, x: TensorType, *, shape: Index, origin: Index, steps: tuple[Index, ...]) -> TensorType:
        return TensorType(shape, x.dtype)

    def evaluate(self, x: np.ndarray, *, shape: Shape, origin: Shape, steps: tuple[Shape, ...]) -> np.ndarray:
        if 0 in shape:
            return np.empty(shape, x.dtype)
        # NumPy cannot restride a dtype that it does not define itself, such as bfloat16, but it can its bytes.
        key: tuple[slice | EllipsisType, ...] = (*(slice(start, None) for start in origin), ...)
        corner = x[key].view(f"V{x.itemsize}")
        strides = self.strides(x.shape, x.strides, bool, steps=steps)
        return np.lib.stride_tricks.as_strided(corner, shape, strides).view(x.dtype)

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType, **params: object) -> Tensor:
        return scatter_through(zeros_like(x), grad, affine(positions_of(x.shape), **params), "add")

    def strides(self, old: Shape, strides: Shape, decide: Decide, /, *, steps: tuple[Shape, ...], **_: object) -> Shape:
        return tuple(sum(step * stride for step, stride in zip(vector, strides)) for vector in steps)

    def element(self, index: Index, x: Operand, *, shape: Index, origin: Index, steps: tuple[Index, ...]) -> Element:
        return x[[sum((i * step[axis] for i, step in zip(index, steps)), start) for axis, start in enumerate(origin)]]


def positions_of(shape: Shape) -> Tensor:
    """A tensor of `shape` that holds each element's position in row-major order."""
    return reshape(iota(length=math.prod(shape)), shape=tuple(shape))


def scatter_through(
    base: Tensor, update: Tensor, positions: Tensor, combiner: str, primitive: Scatter = scatter
) -> Tensor:
    """A copy of `base` with `update` combined in at the row-major `positions`."""
    flat = reshape(base, shape=(math.prod(base.shape),))
    return reshape(primitive(flat, update, positions, combiner=combiner), shape=tuple(base.shape))


class AsReal(ViewPrimitive):
    """Complex elements as a last axis of two reals."""

    signature = Signature("T", COMPLEX_KIND)
    jagged_rule = "on_values"

    def infer(self, x: TensorType) -> TensorType:
        return TensorType((*x.shape, 2), x.dtype.to_real())

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x[..., None].view(x.real.dtype)

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType) -> Tensor:
        return as_complex(copy(grad))

    def strides(self, shape: Shape, strides: Shape, decide: Decide, /) -> Shape:
        return (*(2 * stride for stride in strides), 1)

    def write_back(self, base: Tensor, value: Tensor) -> Tensor:
        return as_complex(copy(value))

    def element(self, index: Index, x: Operand) -> Element:
        pair = x[index[:-1]]
        if isinstance(index[-1], int):
            return pair.imag if index[-1] else pair.real
        return scalar.select(scalar.from_size(index[-1]).equals(0), pair.real, pair.imag)


class AsComplex(ViewPrimitive):
    """A last axis of two adjacent reals as complex elements."""

    signature = Signature("T", FLOATING_KIND)
    jagged_rule = "on_values"

    def requires(self, x: TensorType) -> Conditions:
        yield x.dtype.to_complex().to_real() is x.dtype
        yield from same_sizes(x.shape[-1:], [2])

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape[:-1], x.dtype.to_complex())

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        adjacent = x if x.strides[-1] == x.itemsize else np.ascontiguousarray(x)
        return adjacent.view(np.promote_types(x.dtype, np.complex64))[..., 0]

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType) -> Tensor:
        return as_real(grad)

    def strides(self, shape: Shape, strides: Shape, decide: Decide, /) -> Shape:
        return tuple(stride // 2 for stride in strides[:-1])

    def write_back(self, base: Tensor, value: Tensor) -> Tensor:
        return as_real(value)

    def element(self, index: Index, x: Operand) -> Element:
        return Pair(x[(*index, 0)], x[(*index, 1)])


class Concatenate(Primitive):
    """The inputs, one after another along `axis`. Compiled code writes each straight into its part of the result."""

    signature = Signature("TT*", axis=COUNT)
    jagged_rule = "concatenate"

    def requires(self, *inputs: TensorType, axis: int) -> Conditions:
        for x in inputs:
            yield are_axes([axis], x)
            yield from same_sizes(replaced(x.shape, axis, 0), replaced(inputs[0].shape, axis, 0))

    def infer(self, *inputs: TensorType, axis: int) -> TensorType:
        return TensorType(replaced(inputs[0].shape, axis, sum(x.shape[axis] for x in inputs)), inputs[0].dtype)

    def evaluate(self, *arrays: np.ndarray, axis: int) -> np.ndarray:
        return np.concatenate(arrays, axis)

    def backward(
        self,
        grads: Sequence[Tensor],
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[TensorType],
        *,
        axis: int,
    ) -> Gradients:
        gradients, start = [], 0
        for x, is_wanted in zip(inputs, wanted):
            length = x.shape[axis]
            gradients.append(take_slice(grads[0], axis=axis, start=start, length=length, step=1) if is_wanted else None)
            start = start + length
        return gradients


reshape = Reshape("reshape")
refine = Refine("refine")
detach = Detach("detach")
permute = Permute("permute")
expand = Expand("expand")
take_slice = Slice("slice")
update_slice = UpdateSlice("update_slice")
affine = Affine("affine")
as_real = AsReal("as_real")
as_complex = AsComplex("as_complex")
concatenate = Concatenate("concatenate")
