"""Reading and writing at positions that are held in tensors.

The index tensors are int64, one for each of the first axes, and broadcast as elementwise operands do. They are in
range: `checks.ensure` has run on those that come from a user.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from pliant import scalar
from pliant.core import dtypes
from pliant.core.contract import SIZE, Conditions, OneOf, Signature, have_ranks, same_sizes
from pliant.core.primitive import Index, Operand, Primitive, TensorType, UpdatePrimitive
from pliant.core.tape import Gradients
from pliant.core.tensor import Tensor
from pliant.primitives.creation import number, zeros_like
from pliant.primitives.elementwise import (
    are_broadcast,
    broadcast_element,
    broadcast_shape,
    cast,
    conjugate,
    where,
    zero_where,
)
from pliant.scalar import Element
from pliant.sizes import sym_min
from pliant.sizes.expression import Extent

COMBINERS = {"add": np.add, "multiply": np.multiply, "minimum": np.minimum, "maximum": np.maximum}


def _looked_up(index: Index, indices: Sequence[Operand]) -> Index:
    """The position in the indexed tensor that corresponds to `index` in the gathered one."""
    rank = max(len(operand.shape) for operand in indices)
    return (*(scalar.as_index(broadcast_element(operand, index[:rank])) for operand in indices), *index[rank:])


def _row_numbers(shape: tuple[int, ...], indices: Sequence[np.ndarray]) -> np.ndarray:
    """The indices as positions along the axes that they index, merged into one."""
    rows = indices[0]
    for size, index in zip(shape[1:], indices[1:]):
        rows = rows * size + index
    return np.asarray(rows)


def indices_in_range(x: Tensor, indices: Sequence[Tensor]) -> Iterator[Tensor]:
    """Each of `indices` lies inside its axis of `x`, unless they select no elements."""
    sizes = (*x.shape[len(indices) :], *(size for index in indices for size in index.shape))
    selects_nothing = number(functools.reduce(sym_min, sizes, 1), dtypes.int64) == 0
    for size, index in zip(x.shape, indices):
        yield (index >= 0) & (index < size) | selects_nothing


class Gather(Primitive):
    """`x[indices]`: the shape of the indices, then the axes of `x` that they leave."""

    signature = Signature("Tii*")
    jagged_rule = "gather"

    def requires(self, x: TensorType, *indices: TensorType) -> Conditions:
        yield len(indices) <= len(x.shape)
        yield from are_broadcast(*indices)

    def requires_of_elements(self, x: Tensor, *indices: Tensor) -> Iterator[Tensor]:
        yield from indices_in_range(x, indices)

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return TensorType(broadcast_shape(*(index.shape for index in indices)) + x.shape[len(indices) :], x.dtype)

    def evaluate(self, x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        if not x.size:
            return np.empty(np.broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :], x.dtype)
        if x.flags.c_contiguous:
            merged = x.reshape(math.prod(x.shape[: len(indices)]), *x.shape[len(indices) :])
            return merged.take(_row_numbers(x.shape, indices), axis=0)
        # NumPy takes 0-d indices for plain integers, and then gives a view.
        return np.array(x[indices]) if all(index.ndim == 0 for index in indices) else x[indices]

    def reads(self, position: int, count: int) -> Collection[int]:
        return range(1, count)

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType, *indices: Tensor) -> Tensor:
        return scatter(zeros_like(x), grad, *indices, combiner="add")

    def element(self, index: Index, x: Operand, *indices: Operand) -> Element:
        return x[_looked_up(index, indices)]


class Scatter(UpdatePrimitive):
    """A copy of `base` with `update`, which has the shape of `base[indices]`, combined in there."""

    signature = Signature("TTii*", combiner=OneOf("replace", *COMBINERS))
    jagged_rule = "scatter"

    def requires(self, base: TensorType, update: TensorType, *indices: TensorType, combiner: str) -> Conditions:
        yield from gather.requires(base, *indices)
        yield from same_sizes(update.shape, gather.infer(base, *indices).shape)

    def requires_of_elements(self, base: Tensor, update: Tensor, *indices: Tensor, combiner: str) -> Iterator[Tensor]:
        yield from indices_in_range(base, indices)

    def evaluate(self, base: np.ndarray, update: np.ndarray, *indices: np.ndarray, combiner: str) -> np.ndarray:
        result = base.copy()
        self.evaluate_in_place(result, update, *indices, combiner=combiner)
        return result

    def evaluate_in_place(self, base: np.ndarray, update: np.ndarray, *indices: np.ndarray, combiner: str) -> bool:
        if not update.size:
            return True
        if combiner == "replace":
            base[indices] = update
        elif not base.flags.c_contiguous:
            COMBINERS[combiner].at(base, indices, update)
        else:
            # `ufunc.at` has a fast path for vectors only.
            row_length = math.prod(base.shape[len(indices) :])
            positions = _row_numbers(base.shape, indices)
            if row_length > 1:
                positions = positions.reshape(-1, 1) * row_length + np.arange(row_length)
            COMBINERS[combiner].at(base.reshape(-1), positions.reshape(-1), update.reshape(-1))
        return True

    def reads(self, position: int, count: int) -> Collection[int]:
        return range(2, count)

    def derivative(
        self,
        position: int,
        grad: Tensor,
        result: TensorType,
        base: TensorType,
        update: TensorType,
        *indices: Tensor,
        combiner: str,
    ) -> Tensor:
        if combiner not in ("replace", "add"):
            raise NotImplementedError(f"scatter has no derivative for the combiner {combiner!r}; use scatter_reduce")
        if position == 1:
            return gather(grad, *indices)
        return grad if combiner == "add" else scatter(grad, zeros_like(update), *indices, combiner="replace")

    def destination(self, index: Index, base: Operand, update: Operand, *indices: Operand, combiner: str) -> Index:
        return _looked_up(index, indices)


class ScatterReduce(Scatter):
    """A scatter that multiplies, or keeps an extreme. It stands apart because its derivative reads the values."""

    signature = Signature("TTii*", combiner=OneOf("multiply", "minimum", "maximum"))

    def reads(self, position: int, count: int) -> Collection[int]:
        return range(count)

    def backward(
        self,
        grads: Sequence[Tensor],
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        *,
        combiner: str,
    ) -> Gradients:
        base, update, *indices = inputs
        if combiner == "multiply":
            for_base, for_update = map(conjugate, _products_of_others(base, update, indices))
        else:
            for_base, for_update = _shares_of_winners(base, update, indices, combiner)
        return [grads[0] * for_base, gather(grads[0], *indices) * for_update, *(None for _ in indices)]


def _shares_of_winners(base: Tensor, update: Tensor, indices: Sequence[Tensor], combiner: str) -> tuple[Tensor, Tensor]:
    """For each element, 1 over the number of those that tie for its destination if it is one of them, else 0."""
    result = scatter_reduce(base, update, *indices, combiner=combiner)
    base_wins = cast(base == result, dtype=base.dtype)
    update_wins = cast(update == gather(result, *indices), dtype=base.dtype)
    winners = scatter(base_wins, update_wins, *indices, combiner="add")
    return base_wins / winners, update_wins / gather(winners, *indices)


def _products_of_others(base: Tensor, update: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """For each factor, the product of the others with its destination.

    Zero factors are kept out of the division. One other zero enters as itself, so that this has a true derivative too.
    """
    one = number(1, base.dtype)
    factors = base, update
    is_zero = [factor == 0 for factor in factors]
    divisors = [where(zero, one, factor) for zero, factor in zip(is_zero, factors)]
    zeros = [zero_where(~zero, factor) for zero, factor in zip(is_zero, factors)]
    counts = [cast(zero, dtype=dtypes.int64) for zero in is_zero]
    totals = (
        scatter_reduce(*divisors, *indices, combiner="multiply"),
        scatter(*zeros, *indices, combiner="add"),
        scatter(*counts, *indices, combiner="add"),
    )

    def others(own: int, product: Tensor, zero_sum: Tensor, zero_count: Tensor) -> Tensor:
        remaining = zero_count - counts[own]
        return product / divisors[own] * where(remaining == 0, one, zero_where(remaining > 1, zero_sum - zeros[own]))

    return others(0, *totals), others(1, *(gather(total, *indices) for total in totals))


class TruePositions(Primitive):
    """The positions, in order, at which a boolean vector is true. `count` is how many there are."""

    signature = Signature("b", count=SIZE)
    jagged_rule = "true_positions"
    is_differentiable = False

    def requires(self, mask: TensorType, *, count: Extent) -> Conditions:
        yield have_ranks([mask], 1)
        yield mask.shape[0] - count

    def requires_of_elements(self, mask: Tensor, *, count: int) -> Iterator[Tensor]:
        yield mask.sum() == count

    def infer(self, mask: TensorType, *, count: Extent) -> TensorType:
        return TensorType((count,), dtypes.int64)

    def evaluate(self, mask: np.ndarray, *, count: int) -> np.ndarray:
        return np.flatnonzero(mask).astype(np.int64, copy=False)


gather = Gather("gather")
scatter = Scatter("scatter")
scatter_reduce = ScatterReduce("scatter_reduce")
true_positions = TruePositions("true_positions")
