"""Combining the elements along some axes into one."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from pliant import scalar
from pliant.core.primitive import RESULT, Index, Operand, Primitive, TensorType
from pliant.primitives.elementwise import cast
from pliant.primitives.indexing import COMBINERS
from pliant.primitives.views import expand, replaced
from pliant.scalar.pairs import from_parts, parts_of
from pliant.sizes.expression import Size, Symbol


class Reduction(Primitive):
    """The elements along `axes`, which are sorted, combined into one. Those axes stay, with size 1.

    The dtype is the input's, and never a 16-bit float.
    """

    def __init__(self, name: str, combiner: str) -> None:
        super().__init__(name)
        self.combiner = combiner

    def infer(self, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        return TensorType(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype)

    def evaluate(self, x: np.ndarray, *, axes: tuple[int, ...]) -> np.ndarray:
        return COMBINERS[self.combiner].reduce(x, axes, x.dtype, keepdims=True)

    def has_element(self, x: TensorType, *, axes: tuple[int, ...]) -> bool:
        return self.combiner == "add" or not x.dtype.is_complex

    def element(self, index: Index, x: Operand, *, axes: tuple[int, ...]) -> Any:
        return self.combine_range(index, x, axes, 0, x.shape[axes[0]]) if axes else x[index]

    def combine_range(self, index: Index, x: Operand, axes: tuple[int, ...], start: Size, stop: Size) -> Any:
        """The element at `index` if the first of `axes` ran only from `start` to `stop`."""
        variable = Symbol("r", start, stop - 1)
        term = self.element(replaced(index, axes[0], variable), x, axes=axes[1:])
        return from_parts(*(scalar.reduce_over(self.combiner, variable, part) for part in parts_of(term)))


class Sum(Reduction):
    """The sum, which is 0 over no elements."""

    def derivative(self, position: int, grad: Any, result: Any, x: Any, *, axes: tuple[int, ...]) -> Any:
        return expand(grad, shape=tuple(x.shape))


class Extremum(Reduction):
    """The largest or smallest of at least one element, or NaN if there is one. Equal winners share the gradient."""

    def reads(self, position: int, count: int) -> Collection[int]:
        return (0, RESULT)

    def derivative(self, position: int, grad: Any, result: Any, x: Any, *, axes: tuple[int, ...]) -> Any:
        wins = cast(x == result, dtype=grad.dtype)
        return grad / reduce_sum(wins, axes=axes) * wins


reduce_sum = Sum("sum", "add")
reduce_max = Extremum("max", "maximum")
reduce_min = Extremum("min", "minimum")
