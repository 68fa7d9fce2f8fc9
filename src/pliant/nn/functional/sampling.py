"""Read images and volumes at positions that a tensor gives, as spatial transformers do."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from pliant.core import dtypes
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.nn.functional.activations import hardtanh
from pliant.nn.functional.filters import neighbours
from pliant.nn.functional.operands import along, as_float, expect_choice, expect_rank, matching
from pliant.ops.arguments import expect_tensor, sizes_of
from pliant.ops.autocast import autocasting
from pliant.ops.making.creation import arange
from pliant.ops.pointwise.logic import where
from pliant.primitives.elementwise import cast, convert
from pliant.primitives.indexing import gather
from pliant.sizes import require, require_equal, require_shape, sym_max


def _aligns_corners(op: str, align_corners: bool | None) -> bool:
    if align_corners is None:
        warn(f"{op}: align_corners is taken to be False; pass it to make that explicit")
    return bool(align_corners)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that applies the affine maps `theta`, of shape `(N, 2, 3)` or `(N, 3, 4)`.

    `size` is the shape of the output that the grid is for: `(N, C, H, W)` or `(N, C, D, H, W)`.
    """
    op = "affine_grid"
    aligned, shape = _aligns_corners(op, align_corners), sizes_of((size,))
    if not expect_tensor(op, theta, "theta").dtype.is_floating_point:
        raise ValueError(f"{op}: theta must be floating-point, not {theta.dtype}; convert it with .float()")
    template = "affine_grid: the size must be (N, C, H, W) or (N, C, D, H, W), not {}"
    require(len(shape) in (4, 5), template, shape, error=NotImplementedError)
    count = len(shape) - 2
    template = "affine_grid: theta holds matrices of shape {}, but this size needs {}"
    require_shape(theta.shape[1:], (count, count + 1), template, ValueError)
    require_equal(theta.shape[0], shape[0], "affine_grid: there are {} matrices for size {}", theta.shape[0], shape)
    for length in shape[2:]:
        require(length > 0, "affine_grid: the spatial sizes in {} must be positive", shape, error=ValueError)
    maps = as_float(op, theta).reshape(theta.shape[0], *(1,) * count, count, count + 1)
    grid = maps[..., count]
    for axis, length in enumerate(shape[2:], 1):
        centers = (2 * arange(length, dtype=maps.dtype) - (length - 1)) / (
            sym_max(length - 1, 1) if aligned else length
        )
        grid = grid + along(centers, axis, count + 2) * maps[..., count - axis]
    return convert(grid, theta.dtype)


def _brought_inside(positions: Tensor, size: int, padding_mode: str, aligned: bool) -> Tensor:
    """Where the padding at `positions` comes from. Zeros come from nowhere, so those positions stay outside."""
    if padding_mode == "reflection":
        edge, span = (0, sym_max(size - 1, 1)) if aligned else (-0.5, size)
        phase = (positions - edge) % (2 * span)
        positions = where(phase > span, 2 * span - phase, phase) + edge
    return positions if padding_mode == "zeros" else hardtanh(positions, 0, size - 1)


def _taps(coordinates: Tensor, size: int, mode: str, padding_mode: str, aligned: bool) -> tuple[Tensor, Tensor | None]:
    """The whole positions along one dimension that each output reads, and their weights, on a new first dimension."""
    positions = (coordinates + 1) * ((size - 1) / 2) if aligned else (coordinates + 1) * (size / 2) - 0.5
    if mode == "bicubic":
        taps, weights = neighbours(positions, is_cubic=True)
        return _brought_inside(taps, size, padding_mode, aligned), weights
    positions = _brought_inside(positions, size, padding_mode, aligned)
    return (positions.round().unsqueeze(0), None) if mode == "nearest" else neighbours(positions, is_cubic=False)


@autocasting
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Interpolate `(N, C, H, W)` images at the `(x, y)` of an `(N, H_out, W_out, 2)` grid, or volumes at `(x, y, z)`.

    Coordinates -1 and 1 are the input's edges, or with `align_corners` the centres of its outermost samples. The modes
    are "nearest", "bilinear" and, for images, "bicubic". `padding_mode` is "zeros", "border" or "reflection".
    """
    op = "grid_sample"
    expect_choice(op, "mode", mode, ("bilinear", "nearest", "bicubic"))
    expect_choice(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    expect_rank(f"{op} with mode {mode!r}", "input", input, 4, 4 if mode == "bicubic" else 5)
    expect_rank(op, "grid", grid, input.ndim, input.ndim)
    aligned, count = _aligns_corners(op, align_corners), input.ndim - 2
    x, grid = as_float(op, input), matching(op, "grid", grid, input.dtype)
    template = "grid_sample: the grid's first and last sizes are {}, but this input needs {}"
    require_shape((grid.shape[0], grid.shape[-1]), (x.shape[0], count), template)
    indices, insides, weights = [], [], []
    for axis, size in enumerate(x.shape[2:]):
        require(size > 0, "grid_sample: the input of shape {} has an empty spatial dimension", tuple(x.shape))
        taps, own_weights = _taps(grid[..., count - 1 - axis], size, mode, padding_mode, aligned)
        # Each spatial dimension has its taps on a leading dimension of its own, so that they combine by broadcasting.
        shape = (taps.shape[0], *(1,) * (count - 1 - axis), *taps.shape[1:])
        taps = taps.detach().reshape(shape)
        insides.append((taps >= 0) & (taps <= size - 1))
        indices.append(convert(where(insides[-1], taps, 0), dtypes.int64))
        weights += [] if own_weights is None else [own_weights.reshape(shape)]
    samples = gather(x.permute(0, *range(2, x.ndim), 1), along(arange(x.shape[0]), 0, count + 1), *indices)
    samples = where(functools.reduce(operator.and_, insides).unsqueeze(-1), samples, 0)
    if weights:
        samples = samples * functools.reduce(operator.mul, weights).unsqueeze(-1)
    return cast(samples.sum(tuple(range(count))).permute(0, -1, *range(1, count + 1)), dtype=input.dtype)
