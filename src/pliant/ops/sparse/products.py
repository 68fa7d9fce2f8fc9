"""Matrix products with a sparse operand. Large ones run as machine code, which stores nothing for each entry."""

from __future__ import annotations

import math

from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.core.types import Number
from pliant.eager.large_calls import compiled_when_large
from pliant.ops.matrices.products import mm
from pliant.ops.sparse.patterns import Compressed, Layout, in_rows, raveled
from pliant.ops.sparse.rearranging import chosen_rows, from_coordinates, in_layout, with_sparse_axes
from pliant.ops.sparse.tensor import SparseTensor, coalesced, rule
from pliant.primitives.creation import full
from pliant.primitives.elementwise import copy
from pliant.primitives.indexing import gather, scatter
from pliant.primitives.products import as_rows, matmul, swap_last
from pliant.primitives.views import reshape

__all__ = ["hspmm", "smm", "spmm", "sspaddmm"]


def weighted_rows(entries: Tensor, columns: Tensor, dense: Tensor) -> Tensor:
    """For each entry of a sparse matrix, the row of `dense` that it meets, times that entry."""
    return entries.unsqueeze(1) * gather(dense, columns)


@compiled_when_large
def _sum_by_offsets(entries: Tensor, columns: Tensor, dense: Tensor, offsets: Tensor) -> Tensor:
    return in_rows(weighted_rows(entries, columns, dense), offsets).sum(1, dtype=dense.dtype)


@compiled_when_large
def _sum_by_rows(entries: Tensor, columns: Tensor, dense: Tensor, rows: Tensor, start: Tensor) -> Tensor:
    zeros = full(shape=(start.shape[0], dense.shape[1]), value=0, dtype=dense.dtype)
    return scatter(zeros, weighted_rows(entries, columns, dense), rows, combiner="add")


@compiled_when_large
def dot_products(left: Tensor, rows: Tensor, right: Tensor, columns: Tensor) -> Tensor:
    """The elements of `left @ right.T` at some rows and columns."""
    return (gather(left, rows) * gather(right, columns)).sum(1, dtype=left.dtype)


def _rows_met(left: SparseTensor, right: Tensor) -> Tensor:
    """For each entry of `left`, the row of `right` that it meets, among those of all its matrices."""
    pattern = left._pattern
    if isinstance(pattern, Compressed) and left.layout is Layout.sparse_csr and right.ndim == 2:
        return pattern.indices
    *outer, _, columns = pattern.coordinates()
    return columns if right.ndim == 2 else raveled([*outer, columns], tuple(right.shape[:-1]), pattern.count)


def _sparse_by_dense(left: SparseTensor, right: Tensor) -> Tensor:
    pattern, operands = left._pattern, (left._entries, _rows_met(left, right), as_rows(right))
    if isinstance(pattern, Compressed) and left.layout is Layout.sparse_csr:
        result = _sum_by_offsets(*operands, pattern.offsets)
    else:
        rows = raveled(pattern.coordinates()[:-1], pattern.sizes[:-1], pattern.count)
        # An int argument would be compiled in, so the number of rows travels as a shape.
        result = _sum_by_rows(*operands, rows, rows.new_zeros(math.prod(pattern.sizes[:-1]), dtype=bool))
    return reshape(result, shape=(*left.shape[:-1], right.shape[-1]))


def _sparse_by_sparse(left: SparseTensor, right: SparseTensor) -> Tensor:
    sources, entries, (columns,) = chosen_rows(right, _rows_met(left, right), right.ndim - 1)
    rows = [gather(coordinate, sources) for coordinate in left._pattern.coordinates()[:-1]]
    terms = gather(left._entries, sources) * entries
    return in_layout(
        coalesced(from_coordinates(terms, [*rows, columns], (*left.shape[:-1], right.shape[-1]))), left.layout
    )


@rule(matmul)
def _matmul(primitive: Primitive, left: Tensor, right: Tensor) -> Tensor:
    if any(x._is_wrapper and not isinstance(x, SparseTensor) for x in (left, right)):
        raise NotImplementedError("matmul: a sparse tensor cannot be multiplied by a jagged one; use its values()")
    if isinstance(left, SparseTensor):
        left = with_sparse_axes(left, left.ndim)
        if isinstance(right, SparseTensor):
            return _sparse_by_sparse(left, with_sparse_axes(right, right.ndim))
        return _sparse_by_dense(left, right)
    transposed = primitive(swap_last(right), copy(swap_last(as_rows(left) if right.ndim == 2 else left)))
    return reshape(copy(swap_last(transposed)), shape=(*left.shape[:-1], right.shape[-1]))


def spmm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """An older name of `mm`, for a sparse `mat1`."""
    return mm(mat1, mat2)


def smm(input: Tensor, mat: Tensor) -> Tensor:
    """The product of a sparse matrix and a dense one, as a sparse matrix."""
    return mm(input, mat).to_sparse()


def hspmm(mat1: Tensor, mat2: Tensor) -> Tensor:
    """The product of a sparse matrix and a dense one, as a sparse tensor of dense rows."""
    return mm(mat1, mat2).to_sparse(1)


def sspaddmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`beta * input + alpha * smm(mat1, mat2)`, for a sparse `input`."""
    return input * beta + smm(mat1, mat2) * alpha
