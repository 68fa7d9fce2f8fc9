"""Ops on row-major positions, and on the coordinates that they stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_same_dtype, expect_tensor, shape_of
from pliant.ops.in_place import has_in_place_form
from pliant.ops.selecting.indexing import checked_index
from pliant.ops.selecting.scattering import index_put
from pliant.ops.selecting.selection import nonzero
from pliant.ops.shaping.shapes import flattened, positions_along, resized
from pliant.primitives.elementwise import convert
from pliant.sizes import require, sym_max

__all__ = ["nonzero_static", "put", "unravel_index"]


@has_in_place_form
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of `input` with `source` written, or with `accumulate` added, where `take` would read."""
    flat = flattened(expect_tensor("put", input))
    positions = checked_index("put", flattened(expect_tensor("put", index, "index")), 0, flat.shape[0])
    update = flattened(expect_same_dtype("put", input, source, "source"))
    counts = positions.shape[0], update.shape[0]
    require(counts[0] == counts[1], "put: there are {} indices, but {} elements to put", *counts, error=IndexError)
    return index_put(flat, (positions,), update, accumulate).reshape(input.shape)


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """For each dimension of `shape`, the coordinates of these row-major positions. They wrap around."""
    if expect_tensor("unravel_index", indices, "indices").dtype.kind != dtypes.INTEGER:
        raise TypeError(f"unravel_index: the indices must be integers, not {indices.dtype}; convert them with long()")
    sizes, positions = shape_of("unravel_index", (shape,)), convert(indices, dtypes.int64)
    is_possible = (math.prod(sizes) > 0) | (indices.numel() == 0)
    require(is_possible, "unravel_index: a tensor of shape {} has no positions", sizes)
    sizes = tuple(sym_max(size, 1) for size in sizes)
    return tuple(positions // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The first `size` rows of `nonzero`. Where there are fewer, the rest hold `fill_value`."""
    (size,) = shape_of("nonzero_static", (size,))
    found = nonzero(expect_tensor("nonzero_static", input))
    rows = resized(found, 0, size)
    return rows.masked_fill(positions_along(rows, 0) >= found.shape[0], fill_value)
