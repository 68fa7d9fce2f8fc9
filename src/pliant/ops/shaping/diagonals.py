"""Diagonals and triangles of matrices."""

from __future__ import annotations

from collections.abc import Callable

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import axis_of, dtype_of, expect_tensor, size_of
from pliant.ops.in_place import has_in_place_form
from pliant.ops.making.creation import ones
from pliant.ops.promotion import Operand
from pliant.ops.selecting.indexing import true_coordinates
from pliant.ops.shaping.joining import stack
from pliant.ops.shaping.rearranging import movedim, unit_steps
from pliant.ops.shaping.shapes import positions_along
from pliant.ops.types import DeviceLike, DTypeLike
from pliant.primitives.creation import full, iota
from pliant.primitives.elementwise import convert, copy, zero_where
from pliant.primitives.indexing import scatter
from pliant.primitives.views import affine, reshape
from pliant.sizes import require_shape, shown, sym_max, sym_min

__all__ = ["diag", "diag_embed", "diagonal", "trace", "tril", "tril_indices", "triu", "triu_indices"]


def _two_axes(op: str, dim1: int, dim2: int, rank: int) -> tuple[int, int]:
    first, second = axis_of(op, dim1, rank), axis_of(op, dim2, rank)
    if first == second:
        raise RuntimeError(f"{op}: the dimensions {dim1} and {dim2} are the same one; name two different ones")
    return first, second


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of the diagonal `offset` above the main one of two dimensions, as a last dimension in their place."""
    rank, shape, offset = expect_tensor("diagonal", input).ndim, input.shape, size_of(offset)
    rows, columns = _two_axes("diagonal", dim1, dim2, rank)
    starts = {rows: sym_max(-offset, 0), columns: sym_max(offset, 0)}
    length = sym_max(sym_min(*(shape[axis] - start for axis, start in starts.items())), 0)
    kept, steps = [axis for axis in range(rank) if axis not in starts], unit_steps(rank)
    return affine(
        input,
        shape=(*(shape[axis] for axis in kept), length),
        origin=tuple(starts.get(axis, 0) for axis in range(rank)),
        steps=(*(steps[axis] for axis in kept), tuple(int(axis in starts) for axis in range(rank))),
    )


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices along `dim1` and `dim2`, zero but for the last dimension of `input` on one diagonal."""
    if not expect_tensor("diag_embed", input).ndim:
        raise IndexError("diag_embed: expected a tensor with at least one dimension, but got a 0-d one")
    axes, offset = _two_axes("diag_embed", dim1, dim2, input.ndim + 1), size_of(offset)
    *batch, length = input.shape
    zeros = full(shape=(length + abs(offset), length + abs(offset), *batch), value=0, dtype=input.dtype)
    rows, columns = (iota(length=length) + sym_max(shift, 0) for shift in (-offset, offset))
    return copy(movedim(scatter(zeros, movedim(input, -1, 0), rows, columns, combiner="replace"), (0, 1), axes))


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on a diagonal, or a copy of that diagonal of a matrix."""
    if expect_tensor("diag", input).ndim not in (1, 2):
        raise RuntimeError(f"diag: expected a vector or a matrix, not shape {shown(input.shape)}; use diagonal()")
    return diag_embed(input, diagonal) if input.ndim == 1 else copy(input.diagonal(diagonal))


def trace(input: Tensor) -> Tensor:
    """The sum of the main diagonal of a matrix."""
    if expect_tensor("trace", input).ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, not shape {shown(input.shape)}; use diagonal() and sum()")
    return diagonal(input).sum()


def fill_diagonal_(self: Tensor, fill_value: Operand, wrap: bool = False) -> Tensor:
    """Set the main diagonal to a number. With `wrap`, that of a tall matrix starts again after skipping a row."""
    shape = tuple(self.shape)
    if len(shape) < 2:
        raise RuntimeError(f"fill_diagonal_: expected at least 2 dimensions, but got shape {shown(shape)}")
    if len(shape) == 2 and wrap:
        return self.masked_fill_(positions_along(self, 0) % (shape[1] + 1) == positions_along(self, 1), fill_value)
    if len(shape) > 2:
        require_shape(shape, shape[:1] * len(shape), "fill_diagonal_: shape {} must have equal sizes, as {} has")
    line = self
    while line.ndim > 1:
        line = diagonal(line)
    line.fill_(fill_value)
    return self


def _heights(op: str, input: Tensor) -> Tensor:
    """For each position in the matrices of `input`, how far it lies above the main diagonal."""
    if expect_tensor(op, input).ndim < 2:
        raise RuntimeError(f"{op}: expected at least 2 dimensions, but got shape {shown(input.shape)}")
    rows, columns = input.shape[-2:]
    return iota(length=columns) - reshape(iota(length=rows), shape=(rows, 1))


@has_in_place_form
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above the given diagonal."""
    return zero_where(_heights("tril", input) > size_of(diagonal), input)


@has_in_place_form
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below the given diagonal."""
    return zero_where(_heights("triu", input) < size_of(diagonal), input)


def _positions_in(
    op: str,
    triangle: Callable[[Tensor, int], Tensor],
    shape: tuple[int, int],
    offset: int,
    dtype: DTypeLike,
    device: DeviceLike,
) -> Tensor:
    is_inside = triangle(ones(shape, dtype=dtypes.bool, device=device), offset)
    return convert(stack(true_coordinates(is_inside)), dtype_of(op, dtype, dtypes.int64))


def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DTypeLike = None, device: DeviceLike = None) -> Tensor:
    """The rows, and under them the columns, of the elements that `tril` keeps of a `row` by `col` matrix."""
    return _positions_in("tril_indices", tril, (row, col), offset, dtype, device)


def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DTypeLike = None, device: DeviceLike = None) -> Tensor:
    """The rows, and under them the columns, of the elements that `triu` keeps of a `row` by `col` matrix."""
    return _positions_in("triu_indices", triu, (row, col), offset, dtype, device)
