"""A batch of matrix products whose sizes differ from one to the next, with all matrices inside three flat vectors."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pliant.core import dtypes
from pliant.core.blas import single_threaded_blas
from pliant.core.contract import SIZE, Conditions, Signature
from pliant.core.layout import Assumptions, strides_of
from pliant.core.primitive import Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.primitives.creation import full
from pliant.primitives.elementwise import conjugate
from pliant.primitives.products import swap_last
from pliant.primitives.segments import starts_of, stops_of
from pliant.primitives.views import concatenate, reshape
from pliant.sizes.expression import Extent
from pliant.sizes.scope import equality_margin


class Blocks(NamedTuple):
    """Where the `[heads, rows, columns]` block of each product lies in a flat vector: its start and its strides.

    Each field has an int64 for each product. A block ends before the next one starts, and does not overlap itself.
    """

    start: Any
    head: Any
    row: Any
    column: Any

    def transposed(self) -> Blocks:
        """The same blocks with rows and columns exchanged."""
        return self._replace(row=self.column, column=self.row)


def _split(description: Sequence[Any]) -> tuple[Blocks, Blocks, Blocks, Sequence[Any]]:
    """The blocks of the left operand, the right one and the result, and then the sizes."""
    return Blocks(*description[:4]), Blocks(*description[4:8]), Blocks(*description[8:12]), description[12:]


def _block(flat: np.ndarray, place: Blocks, *shape: int) -> np.ndarray:
    strides = [stride * flat.itemsize for stride in place[1:]]
    return np.ndarray(shape, flat.dtype, flat, place.start * flat.itemsize, strides)


def _lies_inside(place: Blocks, heads: int, rows: Tensor, columns: Tensor, length: Tensor | int) -> Tensor:
    """For each block, whether it is empty or ends inside a vector of `length`."""
    last = place.start + place.head * (heads - 1) + place.row * (rows - 1) + place.column * (columns - 1)
    return (last >= 0) & (last < length) | (rows.minimum(columns).clamp(max=heads) == 0)


class BlockMatmul(Primitive):
    """A vector of length `total` that holds each product in its block, and zeros between the blocks.

    After the two flat operands come the fields of their `Blocks` and of the result's, and then the rows, the depth
    and the columns of each product. The caller has checked that every block lies inside its vector.
    """

    signature = Signature("TT" + "i" * 15, heads=SIZE, total=SIZE)

    def requires(self, *inputs: TensorType, heads: Extent, total: Extent) -> Conditions:
        yield from (len(x.shape) == 1 for x in inputs)
        yield heads
        yield from (equality_margin(vector.shape[0], inputs[2].shape[0]) for vector in inputs[3:])

    def requires_of_elements(
        self, left: Tensor, right: Tensor, *description: Tensor, heads: int, total: int
    ) -> Iterator[Tensor]:
        in_left, in_right, in_result, (rows, depth, columns) = _split(description)
        yield from (vector >= 0 for vector in description)
        yield _lies_inside(in_left, heads, rows, depth, left.shape[0])
        yield _lies_inside(in_right, heads, depth, columns, right.shape[0])
        # Each block of the result has the stretch up to the next one to itself.
        ends = concatenate(in_result.start, full(shape=(1,), value=total, dtype=dtypes.int64), axis=0)
        yield in_result.start <= stops_of(ends)
        yield _lies_inside(in_result, heads, rows, columns, stops_of(ends))

    def infer(self, left: TensorType, *others: TensorType, heads: Extent, total: Extent) -> TensorType:
        return TensorType((total,), left.dtype)

    def evaluate(self, *arrays: np.ndarray, heads: int, total: int) -> np.ndarray:
        left, right = map(np.ascontiguousarray, arrays[:2])
        result = np.zeros(total, left.dtype)
        with single_threaded_blas():
            for description in zip(*(vector.tolist() for vector in arrays[2:])):
                in_left, in_right, in_result, (rows, depth, columns) = _split(description)
                if heads and rows and depth and columns:
                    factors = _block(left, in_left, heads, rows, depth), _block(right, in_right, heads, depth, columns)
                    _block(result, in_result, heads, rows, columns)[...] = np.matmul(*factors)
        return result

    def reads(self, position: int, count: int) -> Collection[int]:
        return (1 - position, *range(2, count))

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, *inputs: Tensor, heads: int, total: int
    ) -> Tensor:
        in_left, in_right, in_result, (rows, depth, columns) = _split(inputs[2:])
        other = conjugate(inputs[1 - position])
        if position == 0:
            arguments = (grad, other, *in_result, *in_right.transposed(), *in_left, rows, columns, depth)
        else:
            arguments = (other, grad, *in_left.transposed(), *in_result, *in_right, depth, rows, columns)
        return self(*arguments, heads=heads, total=inputs[position].shape[0])


block_matmul = BlockMatmul("block_matmul")


def multiply_blocks(
    operands: Sequence[Tensor],
    blocks: Sequence[Blocks],
    sizes: Sequence[Tensor | int],
    heads: int,
    shape: Sequence[int],
) -> Tensor:
    """`block_matmul` on two tensors of any shape, taken in row-major order, for a result of `shape`.

    `blocks` places left, right and result, and `sizes` are the rows, depth and columns. A stride or a size that all
    products share may be a number.
    """
    batch = tuple(blocks[0].start.shape)
    description = [
        entry if isinstance(entry, Tensor) else full(shape=batch, value=entry, dtype=dtypes.int64)
        for entry in (*blocks[0], *blocks[1], *blocks[2], *sizes)
    ]
    flat = (reshape(operand, shape=(math.prod(operand.shape),)) for operand in operands)
    return reshape(block_matmul(*flat, *description, heads=heads, total=math.prod(shape)), shape=tuple(shape))


def segment_matmul(
    left: Tensor, right: Tensor, *vectors: Tensor, letters: Sequence[str], jagged: str, total: int
) -> Tensor:
    """The product of `left` and `right` in each row of a batch and each head.

    `letters` names the two matrix axes of left, right and result as `einsum` would, and the letter that the
    result lacks is summed. Those in `jagged` differ from row to row and come first in each pair. All three
    tensors are `[packed, H, *other letters]`, where a row's part of the packed axis runs through its jagged letters in
    row-major order.

    `vectors` are the offsets of the rows in left, right and result, and then each row's size for each jagged letter.
    `total` is the length of the result's packed axis.
    """
    if right.ndim == 4 and Assumptions()(strides_of(right, Assumptions())[2] == 1):
        # A transposed weight is taken as it lies, so that its gradient comes in the same layout.
        right, letters = swap_last(right), (letters[0], letters[1][::-1], letters[2])
    heads = left.shape[1]
    sizes: dict[str, Any] = dict(zip(jagged, vectors[3:]))
    for operand, pair in zip((left, right), letters):
        sizes.update(zip([letter for letter in pair if letter not in jagged], operand.shape[2:]))

    def placed(pair: str, stored: str, offsets: Tensor) -> Blocks:
        first, second = tuple(stored)
        head = math.prod(sizes[letter] for letter in stored if letter not in jagged)
        entry = heads * head
        if second in jagged:
            strides = {first: sizes[second] * entry, second: entry}
        else:
            strides = {first: entry if first in jagged else sizes[second], second: 1}
        return Blocks(starts_of(offsets) * entry, head, *(strides[letter] for letter in pair))

    (inner,) = set(letters[0]) - set(letters[2])
    rows, columns = (pair.replace(inner, "") for pair in letters[:2])
    blocks = [placed(*each) for each in zip((rows + inner, inner + columns, rows + columns), letters, vectors)]
    shape = (total, heads, *(sizes[letter] for letter in letters[2] if letter not in jagged))
    return multiply_blocks((left, right), blocks, (sizes[rows], sizes[inner], sizes[columns]), heads, shape)
