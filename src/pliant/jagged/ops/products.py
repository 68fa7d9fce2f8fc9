"""Matrix products and softmax within each row, over its first entries only."""

from __future__ import annotations

import math

from pliant.core.tensor import Tensor
from pliant.jagged.arguments import as_size, checked_offsets, expect_shape, expect_tensor, widened
from pliant.jagged.padding import between
from pliant.primitives.block_products import Blocks, multiply_blocks
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert
from pliant.primitives.indexing import gather
from pliant.primitives.segments import lengths_of, segment_ids, segment_reduce, spread, starts_of
from pliant.primitives.views import with_rank
from pliant.sizes import require, sym_max


def _heads_of_rows(op: str, values: Tensor, offsets: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Where each row starts, and how many of its entries count."""
    offsets = checked_offsets(op, offsets, values.shape[0])
    return starts_of(offsets), lengths_of(offsets).clamp(max=as_size(op, "max_L", limit))


def _matrices(starts: Tensor, columns: int) -> Blocks:
    """Blocks that start at these rows of a matrix."""
    return Blocks(starts * columns, 0, columns, 1)


def batched_dense_vec_jagged_2d_mul(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    """For each row and head, the sum of `a`'s entries weighted by `v`. Entries beyond the length of `v` are ignored.

    `v` is `(B * H, L)`, the values are `(total, H * D)`, and the result is `(B * H, D)`.
    """
    op = "batched_dense_vec_jagged_2d_mul"
    expect_tensor(op, "v", v, 2)
    expect_tensor(op, "the values", a_values, 2)
    (count, length), features = v.shape, a_values.shape[1]
    starts, lengths = _heads_of_rows(op, a_values, a_offsets, length)
    batch = starts.shape[0]
    # An empty batch does not show the number of heads, and counts as having one.
    heads = sym_max(count // sym_max(batch, 1), 1)
    require(count == batch * heads, op + ": v has {} rows, which is not a multiple of the batch size {}", count, batch)
    width = features // heads
    require(features == heads * width, op + ": {} features do not divide into {} heads", features, heads)
    first_heads = iota(length=batch) * heads
    blocks = (
        Blocks(first_heads * length, length, length, 1),
        Blocks(starts * features, width, features, 1),
        Blocks(first_heads * width, width, width, 1),
    )
    return convert(
        multiply_blocks(widened(op, v, a_values), blocks, (1, lengths, width), heads, (count, width)), v.dtype
    )


def jagged_jagged_bmm(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    """For each row, `x.T @ y` over its first `max_L` entries: `(total, M)` and `(total, N)` give `(B, M, N)`."""
    op = "jagged_jagged_bmm"
    expect_tensor(op, "x_values", x_values, 2)
    expect_tensor(op, "y_values", y_values, 2)
    (total, rows), columns = x_values.shape, y_values.shape[1]
    expect_shape(op, "y_values", y_values, (total, columns))
    starts, lengths = _heads_of_rows(op, x_values, x_offsets, max_L)
    batch = starts.shape[0]
    blocks = (
        _matrices(starts, rows).transposed(),
        _matrices(starts, columns),
        _matrices(iota(length=batch) * rows, columns),
    )
    operands = widened(op, x_values, y_values)
    return convert(
        multiply_blocks(operands, blocks, (rows, lengths, columns), 1, (batch, rows, columns)), x_values.dtype
    )


def jagged_dense_bmm(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    """The values of `x[b] @ y[b]`, and the offsets: `(total, M)` and `(B, M, N)` give `(total, N)`.

    Entries beyond `max_L` are 0.
    """
    op = "jagged_dense_bmm"
    expect_tensor(op, "x_values", x_values, 2)
    expect_tensor(op, "y", y, 3)
    (total, depth), columns = x_values.shape, y.shape[2]
    starts, lengths = _heads_of_rows(op, x_values, x_offsets, max_L)
    batch = starts.shape[0]
    expect_shape(op, "y", y, (batch, depth, columns))
    blocks = _matrices(starts, depth), _matrices(iota(length=batch) * depth, columns), _matrices(starts, columns)
    product = multiply_blocks(widened(op, x_values, y), blocks, (lengths, depth, columns), 1, (total, columns))
    return convert(product, y.dtype), x_offsets


def jagged_softmax(values: Tensor, x_offsets: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    """The softmax of each column over the first `max_L` entries of each row, and the offsets. Later entries are 0."""
    op = "jagged_softmax"
    expect_tensor(op, "the values", values)
    if not values.dtype.is_inexact:
        raise RuntimeError(f"{op}: the values must be floating-point or complex, not {values.dtype}; use float()")
    (x,), total = widened(op, values), values.shape[0]
    # What lies before the first row and after the last makes two more segments, of which nothing counts.
    covering = between(0, checked_offsets(op, x_offsets, total), total)
    segments = segment_ids(covering, total=total)
    is_in_row = (segments > 0) & (segments < covering.shape[0] - 2)
    positions = iota(length=total) - gather(covering, segments)
    counts = with_rank(is_in_row & (positions < as_size(op, "max_L", max_L)), x.ndim)
    peaks = segment_reduce(x.detach().real.where(counts, -math.inf), covering, "maximum")
    powers = (x - spread(peaks, covering, total)).where(counts, 0).exp().where(counts, 0)
    sums = segment_reduce(powers, covering, "add")
    # Dividing once for each row keeps the gradient of the sums to one pass over the values.
    scales = 1 / sums.where(sums != 0, 1)
    return convert((powers * spread(scales, covering, total)).where(counts, 0), values.dtype), x_offsets
