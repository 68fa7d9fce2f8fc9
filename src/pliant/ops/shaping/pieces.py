"""Cutting tensors along fixed dimensions, and assembling them from blocks and grids."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from pliant.core.dtypes import promote_types
from pliant.core.tensor import Tensor
from pliant.ops.arguments import axis_of, expect_tensor, shape_of
from pliant.ops.making.creation import zeros
from pliant.ops.selecting.selection import repeat_interleave
from pliant.ops.shaping.diagonals import diag_embed
from pliant.ops.shaping.joining import atleast_2d, cat, split, stack, tensor_split
from pliant.ops.shaping.rearranging import meshgrid
from pliant.ops.shaping.shapes import flattened, placed
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import convert, copy
from pliant.sizes import prove, require, shown

__all__ = [
    "block_diag",
    "cartesian_prod",
    "combinations",
    "diagflat",
    "dsplit",
    "hsplit",
    "rot90",
    "split_with_sizes",
    "vsplit",
]


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive pieces of the listed sizes along `dim`."""
    return split(input, list(split_sizes), dim)


def _split_evenly(op: str, input: Tensor, cuts: int | Sequence[int], axis: int) -> tuple[Tensor, ...]:
    if input.ndim <= axis:
        raise RuntimeError(f"{op}: expected at least {axis + 1} dimensions, but got shape {shown(input.shape)}")
    if isinstance(cuts, int) and cuts > 0:
        template = op + ": the size {} of dimension {} is not divisible by {}; tensor_split() allows unequal pieces"
        require(input.shape[axis] % cuts == 0, template, input.shape[axis], axis, cuts)
    return tensor_split(input, cuts, axis)


def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Views of equal pieces, or of those between the indices, of a vector or along the second dimension."""
    return _split_evenly("hsplit", input, indices_or_sections, int(expect_tensor("hsplit", input).ndim > 1))


def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Like `hsplit`, along the first of two or more dimensions."""
    if expect_tensor("vsplit", input).ndim < 2:
        raise RuntimeError(f"vsplit: expected at least 2 dimensions, but got shape {shown(input.shape)}; use hsplit()")
    return _split_evenly("vsplit", input, indices_or_sections, 0)


def dsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Like `hsplit`, along the third dimension."""
    return _split_evenly("dsplit", expect_tensor("dsplit", input), indices_or_sections, 2)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy turned `k` times by a right angle, from the first of `dims` towards the second."""
    axes = [axis_of("rot90", dim, expect_tensor("rot90", input).ndim) for dim in dims]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise RuntimeError(f"rot90: dims must be two different dimensions of shape {shown(input.shape)}, not {dims}")
    turns = operator.index(k % 4)
    flipped = input.flip(((), axes[1:], axes, axes[:1])[turns])
    return copy(flipped.transpose(*axes)) if turns % 2 else flipped


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The matrix that has all the elements of `input` on one diagonal."""
    return diag_embed(flattened(expect_tensor("diagflat", input)), offset)


def block_diag(*tensors: Tensor) -> Tensor:
    """The matrix that has these blocks along its diagonal. A vector is a block of one row."""
    if any(expect_tensor("block_diag", tensor, "tensors").ndim > 2 for tensor in tensors):
        shapes = [shown(tensor.shape) for tensor in tensors]
        raise RuntimeError(f"block_diag: a block may have at most 2 dimensions, but the shapes are {shapes}")
    if not tensors:
        return zeros(1, 0)
    dtype = functools.reduce(promote_types, [tensor.dtype for tensor in tensors])
    blocks = [convert(block, dtype) for block in atleast_2d(tensors)]
    width, start, bands = sum(block.shape[1] for block in blocks), 0, []
    for block in blocks:
        bands.append(placed(block, 1, start, width))
        start += block.shape[1]
    return cat(bands)


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to pick one element of each vector. A single vector stays as it is."""
    if not tensors or any(expect_tensor("cartesian_prod", tensor, "tensors").ndim != 1 for tensor in tensors):
        raise RuntimeError(f"cartesian_prod: expected vectors, not shapes {[shown(x.shape) for x in tensors]}")
    return stack([flattened(grid) for grid in meshgrid(*tensors)], 1) if tensors[1:] else tensors[0]


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to pick `r` elements of a vector, in the order of `itertools.combinations`."""
    if expect_tensor("combinations", input).ndim != 1 or r < 0:
        raise RuntimeError(f"combinations: expected a vector and r >= 0, but got shape {shown(input.shape)} and r={r}")
    if r == 0:
        return input.new_zeros(0)
    size, gap = input.shape[0], 0 if with_replacement else 1
    # Each step extends every row by each position that leaves room for the rest, so no row is ever thrown away.
    picks, lowest = iota(length=0).reshape(1, 0), iota(length=1)
    for remaining in reversed(range(r)):
        counts = (size - gap * remaining - lowest).clamp(min=0)
        rows = repeat_interleave(counts)
        chosen = iota(length=rows.shape[0]) - (counts.cumsum(0) - counts - lowest)[rows]
        picks, lowest = cat([picks[rows], chosen.unsqueeze(1)], 1), chosen + gap
    return input[picks]


def sum_to_size(self: Tensor, *size: int | Sequence[int]) -> Tensor:
    """The sum over the dimensions along which a tensor of `size` would be broadcast to this one."""
    shape, own = shape_of("sum_to_size", size), tuple(self.shape)
    template, extra = "sum_to_size: size {} cannot be broadcast to shape {}", len(own) - len(shape)
    require(extra >= 0, template, shape, own)
    axes = list(range(extra))
    for axis, wanted in enumerate(shape, extra):
        if not prove(wanted == own[axis]) and wanted == 1:
            axes.append(axis)
        else:
            require(wanted == own[axis], template, shape, own)
    return self.sum(axes, keepdim=True).reshape(shape) if axes or not shape else self
