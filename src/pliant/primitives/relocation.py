"""Moving rows to other places, each to at most one. Padding and its inverse are such moves."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from pliant import scalar
from pliant.core import dtypes
from pliant.core.contract import FLAG, Conditions, Signature, have_ranks, same_sizes
from pliant.core.primitive import Index, Operand, Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.primitives.creation import number
from pliant.primitives.elementwise import zero_where
from pliant.scalar import Element
from pliant.scalar.pairs import from_parts, parts_of
from pliant.sizes.expression import Symbol

NOWHERE = -1


class Relocate(Primitive):
    """The rows of the matrix `x` at `sources`, with the 0-d `filler` wherever a source is `NOWHERE`.

    `targets` is the inverse: for each row of `x`, where it goes, or `NOWHERE`. Knowing it makes the derivative a
    second parallel read, where that of a gather fills with zeros and then adds row by row.

    With `fuses`, it runs inside the arithmetic around it. Alone it is faster without, as it then copies whole runs.
    """

    signature = Signature("TTii", fuses=FLAG)

    def requires(
        self, x: TensorType, filler: TensorType, sources: TensorType, targets: TensorType, *, fuses: bool
    ) -> Conditions:
        yield have_ranks([x, filler, sources], 2, 0, 1)
        yield from same_sizes(targets.shape, x.shape[:1])

    def requires_of_elements(
        self, x: Tensor, filler: Tensor, sources: Tensor, targets: Tensor, *, fuses: bool
    ) -> Iterator[Tensor]:
        yield (sources >= NOWHERE) & (sources < x.shape[0])
        yield (targets >= NOWHERE) & (targets < sources.shape[0])

    def infer(
        self, x: TensorType, filler: TensorType, sources: TensorType, targets: TensorType, *, fuses: bool
    ) -> TensorType:
        return TensorType(sources.shape + x.shape[1:], x.dtype)

    def evaluate(
        self, x: np.ndarray, filler: np.ndarray, sources: np.ndarray, targets: np.ndarray, *, fuses: bool
    ) -> np.ndarray:
        if not len(x):
            return np.full(sources.shape + x.shape[1:], filler)
        result = x.take(sources, axis=0)
        result[sources == NOWHERE] = filler
        return result

    def reads(self, position: int, count: int) -> Collection[int]:
        return (2, 3)

    def derivative(self, position: int, grad: Tensor, result: TensorType, *inputs: Tensor, fuses: bool) -> Tensor:
        _, _, sources, targets = inputs
        if position == 1:
            return zero_where((sources != NOWHERE).unsqueeze(1), grad)
        return self(grad, number(0, grad.dtype), targets, sources, fuses=False)

    def has_element(self, x: TensorType, *others: TensorType, fuses: bool) -> bool:
        return fuses or x.dtype not in (dtypes.float32, dtypes.float64, dtypes.int64)

    def element(
        self, index: Index, x: Operand, filler: Operand, sources: Operand, targets: Operand, *, fuses: bool
    ) -> Element:
        source = sources[index[:1]]
        # `x` may have no rows, so none is safe to read in place of `NOWHERE`. A loop of one pass or none reads only
        # a real source, and the maximum of one number is that number, to the sign of a zero.
        row = Symbol("r", scalar.as_index(scalar.operation("maximum", source, 0)), scalar.as_index(source))
        parts = parts_of(scalar.cast(x[(row, *index[1:])], dtypes.computation_dtype(x.dtype).numpy))
        found = from_parts(*(scalar.reduce_over("maximum", row, part) for part in parts))
        return scalar.select(source >= 0, scalar.cast(found, x.dtype.numpy), filler[()])


relocate = Relocate("relocate")
