"""Combining the elements along some axes into one."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

import numpy as np

from pliant import scalar
from pliant.core.contract import COUNTS, REAL_KINDS, Conditions, Signature, are_axes
from pliant.core.primitive import RESULT, Index, Operand, Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.core.types import Axes, Number
from pliant.primitives.elementwise import cast, conjugate
from pliant.primitives.indexing import COMBINERS
from pliant.primitives.scans import as_lines, running_product, shifted
from pliant.primitives.views import expand, replaced, reshape
from pliant.scalar import Element
from pliant.scalar.pairs import from_parts, parts_of
from pliant.sizes.expression import Extent, Symbol

# The most single-precision terms that may be added one after another before rounding errors show.
_LONGEST_PLAIN_SUM = 2048


@functools.cache
def identity_of(combiner: str, dtype: np.dtype) -> Number:
    """What combining no elements gives."""
    if combiner in ("add", "multiply"):
        return int(combiner == "multiply")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if combiner == "maximum" else np.iinfo(dtype).max
    lowest, highest = (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
    return lowest if combiner == "maximum" else highest


class Reduction(Primitive):
    """The elements along `axes`, which are sorted, combined into one. Those axes stay, with size 1.

    The dtype is the input's, and never a 16-bit float.
    """

    signature = Signature("T", axes=COUNTS)
    jagged_rule = "reduction"

    def __init__(self, name: str, combiner: str) -> None:
        super().__init__(name)
        self.combiner = combiner

    def requires(self, x: TensorType, *, axes: Axes) -> Conditions:
        yield are_axes(axes, x)

    def infer(self, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        return TensorType(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype)

    def evaluate(self, x: np.ndarray, *, axes: tuple[int, ...]) -> np.ndarray:
        identity = identity_of(self.combiner, x.dtype)
        return COMBINERS[self.combiner].reduce(x, axes, x.dtype, keepdims=True, initial=identity)

    def has_element(self, x: TensorType, *, axes: tuple[int, ...]) -> bool:
        return self.combiner == "add" or not x.dtype.is_complex

    def element(self, index: Index, x: Operand, *, axes: tuple[int, ...]) -> Element:
        return self.combine_range(index, x, axes, 0, x.shape[axes[0]]) if axes else x[index]

    def combine_range(self, index: Index, x: Operand, axes: tuple[int, ...], start: Extent, stop: Extent) -> Element:
        """The element at `index` if the first of `axes` ran only from `start` to `stop`."""
        variable = Symbol("r", start, stop - 1)
        term = self.element(replaced(index, axes[0], variable), x, axes=axes[1:])
        return from_parts(*(scalar.reduce_over(self.combiner, variable, part) for part in parts_of(term)))


class Sum(Reduction):
    """The sum, which is 0 over no elements."""

    def evaluate(self, x: np.ndarray, *, axes: tuple[int, ...]) -> np.ndarray:
        if x.size > _LONGEST_PLAIN_SUM and x.dtype.kind in "fc" and _plain_terms(x, axes) > _LONGEST_PLAIN_SUM:
            return np.add.reduce(x, axes, np.promote_types(x.dtype, np.float64), keepdims=True).astype(x.dtype)
        return np.add.reduce(x, axes, x.dtype, keepdims=True)

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, axes: tuple[int, ...]
    ) -> Tensor:
        return expand(grad, shape=tuple(x.shape))


def _plain_terms(x: np.ndarray, axes: tuple[int, ...]) -> int:
    """How many terms of a sum NumPy adds one after another. It adds pairwise only along one unbroken run of memory."""
    count, run = math.prod(x.shape[axis] for axis in axes), 1
    for axis in reversed(axes):
        if x.strides[axis] == run * x.itemsize:
            run *= x.shape[axis]
    return count // run


class Product(Reduction):
    """The product along one axis, which is 1 over no elements."""

    def requires(self, x: TensorType, *, axes: Axes) -> Conditions:
        yield len(axes) == 1 and are_axes(axes, x)

    def reads(self, position: int, count: int) -> Collection[int]:
        return (0,)

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, x: Tensor, *, axes: tuple[int, ...]
    ) -> Tensor:
        # The product of the other elements, without dividing by this one, which may be zero.
        lines = as_lines(x, *axes)
        before, after = (shifted(running_product(lines, reverse=way), 1, way) for way in (False, True))
        return grad * conjugate(reshape(before * after, shape=tuple(x.shape)))


class Extremum(Reduction):
    """The largest or smallest element, or NaN if there is one. Equal winners share the gradient.

    Over no elements it is the far end of the dtype's range.
    """

    signature = Signature("T", REAL_KINDS, axes=COUNTS)

    def reads(self, position: int, count: int) -> Collection[int]:
        return (0, RESULT)

    def derivative(self, position: int, grad: Tensor, result: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
        wins = cast((x == result) | (x != x), dtype=grad.dtype)
        return grad / reduce_sum(wins, axes=axes) * wins


reduce_sum = Sum("sum", "add")
reduce_product = Product("product", "multiply")
reduce_max = Extremum("max", "maximum")
reduce_min = Extremum("min", "minimum")
