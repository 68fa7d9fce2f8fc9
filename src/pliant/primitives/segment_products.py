"""One matrix product for each row of a batch, where any of the three sizes may differ from row to row."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pliant import scalar
from pliant.core.blas import single_threaded_blas
from pliant.core.primitive import Index, Operand, Primitive, TensorType
from pliant.primitives.elementwise import conjugate
from pliant.primitives.segments import segment_at
from pliant.scalar.pairs import from_parts, parts_of
from pliant.sizes.expression import Size, Symbol


def _dense_sizes(operands: Sequence[Any], letters: Sequence[str], jagged: str) -> dict[str, Any]:
    """The size behind each letter that is the same in every row."""
    return {
        letter: size
        for operand, pair in zip(operands, letters)
        for letter, size in zip([letter for letter in pair if letter not in jagged], operand.shape[2:])
    }


def _matrices(array: np.ndarray, start: int, pair: str, sizes: Mapping[str, int], jagged: str) -> np.ndarray:
    """One row's part of `array` as `[H, first letter, second letter]`. It is a view if `array` is contiguous."""
    packed = [sizes[letter] for letter in pair if letter in jagged]
    block = array[start : start + math.prod(packed)].reshape(*packed, *array.shape[1:])
    return np.moveaxis(block, len(packed), 0)


class SegmentMatmul(Primitive):
    """The product of `left` and `right` in each row and head, summed over the letter that the result lacks.

    `letters` names the two matrix axes of left, right and result, as `einsum` would. Those in `jagged` differ from
    row to row and come first in each pair. All three tensors are `[packed, H, *other letters]`, where a row's part
    of the packed axis runs through its jagged letters in row-major order.

    The inputs after the two operands are the offsets of the rows in left, right and result, and then each row's
    size for each jagged letter. `total` is the length of the result's packed axis.
    """

    def infer(self, *inputs: TensorType, letters: tuple[str, ...], jagged: str, total: Size) -> TensorType:
        sizes = _dense_sizes(inputs[:2], letters, jagged)
        dense = (sizes[letter] for letter in letters[2] if letter not in jagged)
        return TensorType((total, inputs[0].shape[1], *dense), inputs[0].dtype)

    def evaluate(self, *arrays: np.ndarray, letters: tuple[str, ...], jagged: str, total: int) -> np.ndarray:
        left, right = arrays[:2]
        sizes = _dense_sizes((left, right), letters, jagged)
        dense = (sizes[letter] for letter in letters[2] if letter not in jagged)
        result = np.zeros((total, left.shape[1], *dense), left.dtype)
        (inner,) = set(letters[0]) - set(letters[2])
        # Each matrix is turned, if need be, into the order outer-inner, inner-outer, outer-outer.
        turned = (letters[0][0] == inner, letters[1][1] == inner, letters[2][0] not in letters[0])
        with single_threaded_blas():
            for row in zip(*(vector.tolist() for vector in arrays[2:])):
                sizes.update(zip(jagged, row[3:]))
                if all(sizes.values()):
                    parts = (_matrices(*part, sizes, jagged) for part in zip((left, right, result), row, letters))
                    first, second, out = (part.swapaxes(1, 2) if turn else part for part, turn in zip(parts, turned))
                    out[...] = first @ second
        return result

    def reads(self, position: int, count: int) -> Collection[int]:
        return (1 - position, *range(2, count))

    def derivative(
        self, position: int, grad: Any, result: Any, *inputs: Any, letters: tuple[str, ...], jagged: str, total: Any
    ) -> Any:
        order = (2, 1 - position, position)
        return segment_matmul(
            grad,
            conjugate(inputs[1 - position]),
            *(inputs[2 + role] for role in order),
            *inputs[5:],
            letters=tuple(letters[role] for role in order),
            jagged=jagged,
            total=inputs[position].shape[0],
        )

    def element(self, index: Index, *inputs: Operand, letters: tuple[str, ...], jagged: str, total: Size) -> Any:
        packed = [letter for letter in letters[2] if letter in jagged]
        row = scalar.as_index(segment_at(inputs[4], index[0])) if packed else index[0]
        sizes = _dense_sizes(inputs[:2], letters, jagged)
        sizes.update({letter: scalar.as_index(lengths[(row,)]) for letter, lengths in zip(jagged, inputs[5:])})
        at = dict(zip(letters[2][len(packed) :], index[2:]))
        within_row = scalar.from_size(index[0]) - inputs[4][(row,)]
        if len(packed) == 2:
            width = scalar.from_size(sizes[packed[1]])
            at[packed[0]] = scalar.as_index(scalar.operation("floor_divide", within_row, width))
            at[packed[1]] = scalar.as_index(scalar.operation("remainder", within_row, width))
        elif packed:
            at[packed[0]] = scalar.as_index(within_row)
        (inner,) = set(letters[0]) - set(letters[2])
        variable = at[inner] = Symbol("k", 0, sizes[inner] - 1)

        def entry(role: int) -> Any:
            position: Size = 0
            for letter in letters[role]:
                position = position * sizes[letter] + at[letter] if letter in jagged else position
            dense = (at[letter] for letter in letters[role] if letter not in jagged)
            return inputs[role][(scalar.as_index(inputs[2 + role][(row,)]) + position, index[1], *dense)]

        return from_parts(*(scalar.reduce_over("add", variable, part) for part in parts_of(entry(0) * entry(1))))


segment_matmul = SegmentMatmul("segment_matmul")
