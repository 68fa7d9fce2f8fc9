"""Convolutions, and the unfolding of images into patches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pliant.core import dtypes
from pliant.core.dtypes import computation_dtype
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, elements
from pliant.nn.functional.operands import along, expect_choice, expect_rank, matching
from pliant.nn.functional.spatial import Ints, Slide, per_axis, slides, spatial_sizes
from pliant.ops.arguments import size_of
from pliant.ops.autocast import autocasting
from pliant.ops.promotion import refuse_kinds
from pliant.primitives import convolution as primitive
from pliant.primitives.elementwise import cast, convert, copy
from pliant.primitives.views import permute, reshape
from pliant.primitives.windows import overlap_add
from pliant.sizes import require, require_equal, require_shape, sym_max


def _check_operands(op: str, rank: int, input: Tensor, weight: Tensor, groups: int) -> None:
    expect_rank(op, "input", input, rank + 1, rank + 2)
    expect_rank(op, "weight", weight, rank + 2, rank + 2)
    refuse_kinds(op, input.dtype, dtypes.BOOLEAN)
    require(groups > 0, op + ": groups must be positive, not {}", groups)
    template = op + ": the first size of the weight {} must be a positive multiple of groups={}"
    require((weight.shape[0] > 0) & (weight.shape[0] % groups == 0), template, tuple(weight.shape), groups)
    for size in input.shape[-rank:]:
        template = op + ": only an empty batch may have a spatial size of zero, but the input has shape {}"
        require((size > 0) | (math.prod(input.shape[:-rank]) == 0), template, tuple(input.shape))


def _require_channels(op: str, rank: int, input: Tensor, weight: Tensor, expected: int, groups: int) -> None:
    template = op + ": with groups={} and a weight of shape {}, the input must have {} channels, but has shape {}"
    require_equal(input.shape[-rank - 1], expected, template, groups, tuple(weight.shape), expected, tuple(input.shape))


def _in_three(values: Sequence[int], neutral: int = 1) -> tuple[int, ...]:
    """The primitives always have three spatial axes. Those that a function lacks come first."""
    return (neutral,) * (3 - len(values)) + tuple(values)


def _apply(
    op: str,
    transposed: bool,
    operands: tuple[Tensor, Tensor, Tensor | None],
    axes: list[Slide],
    groups: int,
    sizes: Sequence[int],
) -> Tensor:
    """Call a primitive on an input, a weight and a bias whose shapes fit, for a result with the given spatial sizes."""
    input, weight, bias = operands
    rank, wide = len(axes), computation_dtype(input.dtype)
    *batch, channels = input.shape[:-rank]
    source = reshape(convert(input, wide), shape=(math.prod(batch), channels, *_in_three(input.shape[-rank:])))
    filters = reshape(matching(op, "weight", weight, input.dtype), shape=(weight.shape[0], math.prod(weight.shape[1:])))
    kernel, stride, padding, dilation = zip(*axes)
    window = primitive.Window(_in_three(kernel), _in_three(stride), _in_three(padding, 0), _in_three(dilation), groups)
    if transposed:
        size = (weight.shape[1] * groups, *_in_three(sizes))
        result = primitive.transposed_convolution(source, filters, **window._asdict(), size=size)
    else:
        result = primitive.convolution(source, filters, **window._asdict(), size=_in_three(sizes))
    produced = result.shape[1]
    result = reshape(result, shape=(*batch, produced, *sizes))
    if bias is not None:
        bias = matching(op, "bias", bias, input.dtype)
        require_shape(bias.shape, (produced,), op + ": the bias has shape {}, but the weight calls for {}")
        result = result + along(bias, 0, rank + 1)
    return convert(result, input.dtype)


def _work(*arguments: Any) -> int:
    """A convolution uses each element many times."""
    return 4 * elements(arguments)


@compiled_when_large(work=_work)
def _convolve(
    rank: int,
    operands: tuple[Tensor, Tensor, Tensor | None],
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Tensor:
    op, groups, (input, weight, _) = f"conv{rank}d", size_of(groups), operands
    _check_operands(op, rank, input, weight, groups)
    _require_channels(op, rank, input, weight, weight.shape[1] * groups, groups)
    if isinstance(padding, str):
        expect_choice(op, "padding", padding, ("valid", "same"), RuntimeError)
    axes = slides(op, rank, tuple(weight.shape[2:]), stride, 0 if isinstance(padding, str) else padding, dilation)
    sizes = list(input.shape[-rank:])
    if isinstance(padding, str) and padding == "same":
        for axis in axes:
            require(axis.stride == 1, op + ": padding='same' needs a stride of 1, not {}; give it in numbers", stride)
        axes = [axis._replace(padding=(axis.span - 1) // 2) for axis in axes]
    else:
        sizes = [axis.window_count(op, size) for axis, size in zip(axes, sizes)]
    return _apply(op, False, operands, axes, groups, sizes)


@compiled_when_large(work=_work)
def _convolve_transposed(
    rank: int,
    operands: tuple[Tensor, Tensor, Tensor | None],
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Tensor:
    op, groups, (input, weight, _) = f"conv_transpose{rank}d", size_of(groups), operands
    _check_operands(op, rank, input, weight, groups)
    _require_channels(op, rank, input, weight, weight.shape[0], groups)
    axes = slides(op, rank, tuple(weight.shape[2:]), stride, padding, dilation)
    sizes = []
    for axis, count, extra in zip(axes, input.shape[-rank:], per_axis(op, "output_padding", output_padding, rank, 0)):
        template = op + ": output_padding {} must be smaller than the stride {} or the dilation {}"
        require(extra < sym_max(axis.stride, axis.dilation), template, extra, axis.stride, axis.dilation)
        sizes.append((count - 1) * axis.stride + axis.span - 2 * axis.padding + extra)
        require(sizes[-1] > 0, op + ": the padding {} leaves an output of size {}", axis.padding, sizes[-1])
    return _apply(op, True, operands, axes, groups, sizes)


@autocasting
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate an input [N, C, L] with filters [F, C / groups, ...]. The batch dimension may be left out."""
    return _convolve(1, (input, weight, bias), stride, padding, dilation, groups)


@autocasting
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate an input [N, C, H, W] with filters [F, C / groups, ...]. The batch dimension may be left out."""
    return _convolve(2, (input, weight, bias), stride, padding, dilation, groups)


@autocasting
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate an input [N, C, D, H, W] with filters [F, C / groups, ...]. The batch dimension may be left out."""
    return _convolve(3, (input, weight, bias), stride, padding, dilation, groups)


@autocasting
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv1d`. `output_padding` picks among the sizes that a stride maps to the input's."""
    return _convolve_transposed(1, (input, weight, bias), stride, padding, output_padding, groups, dilation)


@autocasting
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv2d`. `output_padding` picks among the sizes that a stride maps to the input's."""
    return _convolve_transposed(2, (input, weight, bias), stride, padding, output_padding, groups, dilation)


@autocasting
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of `conv3d`. `output_padding` picks among the sizes that a stride maps to the input's."""
    return _convolve_transposed(3, (input, weight, bias), stride, padding, output_padding, groups, dilation)


@autocasting
def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """`conv1d` for an input [time, batch, channels] and a weight [taps, channels, filters]."""
    for name, tensor in (("input", input), ("weight", weight)):
        expect_rank("conv_tbc", name, tensor, 3, 3)
    result = conv1d(permute(input, axes=(1, 2, 0)), permute(weight, axes=(2, 1, 0)), bias, padding=pad)
    return copy(permute(result, axes=(2, 0, 1)))


def unfold(input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Tensor:
    """The patches of images [N, C, H, W] as the columns of matrices [N, C * taps, patches]."""
    height, width = spatial_sizes("unfold", input, 2)
    down, across = slides("unfold", 2, kernel_size, stride, padding, dilation)
    rows, columns = down.window_count("unfold", height), across.window_count("unfold", width)
    # Each step puts its taps first, and the last axis stays last.
    patches = across.windows(convert(input, computation_dtype(input.dtype)), input.ndim - 1, columns, 0)
    patches = down.windows(patches, input.ndim - 1, rows, 0)
    ordered = cast(patches.movedim((0, 1), (-4, -3)), dtype=input.dtype)
    *batch, channels = input.shape[:-2]
    return reshape(ordered, shape=(*batch, channels * down.taps * across.taps, rows * columns))


def fold(
    input: Tensor, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    """The adjoint of `unfold`: images of `output_size` in which the patches are added up where they overlap."""
    expect_rank("fold", "input", input, 2, 3)
    sizes = per_axis("fold", "output_size", output_size, 2)
    axes = slides("fold", 2, kernel_size, stride, padding, dilation)
    taps, grid = [axis.taps for axis in axes], [axis.window_count("fold", size) for axis, size in zip(axes, sizes)]
    *batch, depth, count = input.shape
    template = (
        "fold: the input {} must have a multiple of {} rows, one for each tap, and {} columns, one for each patch"
    )
    details = tuple(input.shape), math.prod(taps), math.prod(grid)
    require(depth % math.prod(taps) == 0, template, *details)
    require_equal(count, math.prod(grid), template, *details)
    patches = convert(input, computation_dtype(input.dtype))
    result = reshape(patches, shape=(*batch, depth // math.prod(taps), *taps, *grid)).movedim((-4, -3), (0, 1))
    for (_, step, before, spacing), size in zip(axes, sizes):
        result = overlap_add(result, axis=input.ndim, length=size, stride=step, padding=before, dilation=spacing)
    return convert(result, input.dtype)
