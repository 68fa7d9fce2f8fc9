"""Convolution over three spatial axes, and its two adjoints. The derivatives of each are the other two.

All three are about one sum, over the taps `t` of a kernel and the channels `c` of the filter's group:

    response[n, f, o] = sum of filters[f, (c, t)] * image[n, c, o * stride - padding + t * dilation]

An image is [N, C, D, H, W], and zero outside its bounds. A response is [N, F, D', H', W']. The filters are a matrix
with a row for each. Every parameter but `groups` has an entry for each spatial axis. `padding` is that before the first
element; how far the windows reach past the last follows from the response's size. The dtype is never a 16-bit float.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from pliant.core.blas import single_threaded_blas
from pliant.core.contract import SIZE, SIZES, Conditions, ParameterType, Signature, same_sizes
from pliant.core.primitive import Index, Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.primitives.elementwise import conjugate
from pliant.sizes.arithmetic import remainder
from pliant.sizes.expression import Extent, product
from pliant.sizes.scope import equality_margin

# NumPy unfolds about this many elements at a time.
_BLOCK_ELEMENTS = 1 << 19


class Window(NamedTuple):
    """The parameters that the three primitives share, in the order in which native routines read them."""

    kernel: Any
    stride: Any
    padding: Any
    dilation: Any
    groups: Any


class _Unfolding:
    """The unfolded image, a block at a time: several small images, or a band of the windows of a large one.

    A block is a stack of matrices [images, groups, channels * taps, windows].
    """

    def __init__(self, window: Window, image_shape: tuple[int, ...], grid: tuple[int, ...]) -> None:
        self.window, self.grid = window, grid
        batch, self.channels, *sizes = image_shape
        stops = [before + size for before, size in zip(window.padding, sizes)]
        reaches = zip(grid, window.stride, window.kernel, window.dilation, stops)
        self.padded_sizes = tuple(max((o - 1) * s + (k - 1) * d + 1, stop) for o, s, k, d, stop in reaches)
        self.inside: Any = (..., *map(slice, window.padding, stops))
        unfolded_size = max(self.channels * math.prod(window.kernel) * math.prod(grid), 1)
        self.batches = _cut(batch, _BLOCK_ELEMENTS // unfolded_size)
        # Bands cut the first axis that can be cut, so that each is one run of the windows in row-major order.
        axis = next((axis for axis, count in enumerate(grid) if count > 1), 0)
        bands = _cut(grid[axis], _BLOCK_ELEMENTS * grid[axis] // unfolded_size)
        self.bands: list[Any] = [(..., band, *[slice(None)] * (2 - axis)) for band in bands]

    def padded(self, images: np.ndarray) -> np.ndarray:
        if self.padded_sizes == images.shape[2:]:
            return images
        padded = np.zeros((*images.shape[:2], *self.padded_sizes), images.dtype)
        padded[self.inside] = images
        return padded

    def windows(self, padded: np.ndarray) -> np.ndarray:
        """A view [images, channels, *kernel, *grid]."""
        steps = (*self.window.dilation, *self.window.stride)
        strides = (*padded.strides[:2], *(step * stride for step, stride in zip(steps, padded.strides[2:] * 2)))
        return np.lib.stride_tricks.as_strided(padded, (*padded.shape[:2], *self.window.kernel, *self.grid), strides)

    def matrices(self, band: np.ndarray) -> np.ndarray:
        """A band of the windows as a block, or a band of a contiguous response as a view of that shape."""
        groups = self.window.groups
        return band.reshape(len(band), groups, math.prod(band.shape[1:-3]) // groups, math.prod(band.shape[-3:]))


def _cut(length: int, most: int) -> list[slice]:
    return [slice(start, start + max(most, 1)) for start in range(0, length, max(most, 1))]


def _by_group(filters: np.ndarray, groups: int) -> np.ndarray:
    return filters.reshape(groups, len(filters) // groups, filters.shape[1])


_WINDOW: dict[str, ParameterType] = {
    "kernel": SIZES,
    "stride": SIZES,
    "padding": SIZES,
    "dilation": SIZES,
    "groups": SIZE,
}


def _convolved(image: Index, filters: Index, response: Index, window: Window) -> Conditions:
    """These shapes are those of the one sum."""
    yield from (len(image) == 5, len(filters) == 2, len(response) == 5)
    yield from (len(each) == 3 for each in (window.kernel, window.stride, window.padding, window.dilation))
    yield from (size - 1 for size in (window.groups, *window.kernel, *window.stride, *window.dilation))
    yield from same_sizes((image[0], filters[0]), response[:2])
    yield from same_sizes((remainder(filters[0], window.groups), remainder(image[1], window.groups)), (0, 0))
    yield equality_margin(filters[1] * window.groups, image[1] * product(window.kernel))


class _Bilinear(Primitive):
    def reads(self, position: int, count: int) -> Collection[int]:
        return (1 - position,)


class Convolution(_Bilinear):
    """The response, of spatial `size`, of an image to the filters."""

    signature = Signature("TT", size=SIZES, **_WINDOW)
    jagged_rule = "convolution"

    def requires(self, image: TensorType, filters: TensorType, *, size: Index, **window: object) -> Conditions:
        response = (*image.shape[:1], *filters.shape[:1], *size)
        yield from _convolved(image.shape, filters.shape, response, Window(**window))

    def infer(self, image: TensorType, filters: TensorType, *, size: Index, **window: object) -> TensorType:
        return TensorType((image.shape[0], filters.shape[0], *size), image.dtype)

    def evaluate(self, image: np.ndarray, filters: np.ndarray, *, size: tuple[int, ...], **window: Any) -> np.ndarray:
        unfolding, matrices = _Unfolding(Window(**window), image.shape, size), _by_group(filters, window["groups"])
        response = np.empty((len(image), len(filters), *size), image.dtype)
        with single_threaded_blas():
            for batch in unfolding.batches:
                windows = unfolding.windows(unfolding.padded(image[batch]))
                for band in unfolding.bands:
                    np.matmul(
                        matrices, unfolding.matrices(windows[band]), out=unfolding.matrices(response[batch][band])
                    )
        return response

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, image: Tensor, filters: Tensor, **params: object
    ) -> Tensor:
        if position == 0:
            return transposed_convolution(grad, conjugate(filters), **_window(params), size=tuple(image.shape[1:]))
        return convolution_filters(conjugate(image), grad, **_window(params), depth=filters.shape[1])


class TransposedConvolution(_Bilinear):
    """The image in which each element of a response has spread its filter. `size` is its shape after the batch."""

    signature = Signature("TT", size=SIZES, **_WINDOW)
    jagged_rule = "convolution"

    def requires(self, response: TensorType, filters: TensorType, *, size: Index, **window: object) -> Conditions:
        yield from _convolved((*response.shape[:1], *size), filters.shape, response.shape, Window(**window))

    def infer(self, response: TensorType, filters: TensorType, *, size: Index, **window: object) -> TensorType:
        return TensorType((response.shape[0], *size), response.dtype)

    def evaluate(
        self, response: np.ndarray, filters: np.ndarray, *, size: tuple[int, ...], **window: Any
    ) -> np.ndarray:
        image = np.empty((len(response), *size), response.dtype)
        unfolding = _Unfolding(Window(**window), image.shape, response.shape[2:])
        matrices = _by_group(filters, window["groups"]).swapaxes(1, 2)
        with single_threaded_blas():
            for batch in unfolding.batches:
                padded = np.zeros((*image[batch].shape[:2], *unfolding.padded_sizes), image.dtype)
                for band in unfolding.bands:
                    _add_windows(unfolding.windows(padded)[band], matrices @ unfolding.matrices(response[batch][band]))
                image[batch] = padded[unfolding.inside]
        return image

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, response: Tensor, filters: Tensor, **params: object
    ) -> Tensor:
        if position == 0:
            return convolution(grad, conjugate(filters), **_window(params), size=tuple(response.shape[2:]))
        return convolution_filters(grad, conjugate(response), **_window(params), depth=filters.shape[1])


class ConvolutionFilters(_Bilinear):
    """For each filter, the sum of an image's patches of `depth` elements, weighted by that filter's response."""

    signature = Signature("TT", depth=SIZE, **_WINDOW)
    jagged_rule = "convolution_filters"

    def requires(self, image: TensorType, response: TensorType, *, depth: Extent, **window: object) -> Conditions:
        yield from _convolved(image.shape, (*response.shape[1:2], depth), response.shape, Window(**window))

    def infer(self, image: TensorType, response: TensorType, *, depth: Extent, **window: object) -> TensorType:
        return TensorType((response.shape[1], depth), image.dtype)

    def evaluate(self, image: np.ndarray, response: np.ndarray, *, depth: int, **window: Any) -> np.ndarray:
        unfolding = _Unfolding(Window(**window), image.shape, response.shape[2:])
        filters = np.zeros((response.shape[1], depth), image.dtype)
        matrices = _by_group(filters, window["groups"])
        with single_threaded_blas():
            for batch in unfolding.batches:
                windows = unfolding.windows(unfolding.padded(image[batch]))
                for band in unfolding.bands:
                    weights, patches = (_side_by_side(unfolding.matrices(x[band])) for x in (response[batch], windows))
                    matrices += weights @ patches.swapaxes(1, 2)
        return filters

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, image: Tensor, response: Tensor, **params: object
    ) -> Tensor:
        if position == 0:
            return transposed_convolution(conjugate(response), grad, **_window(params), size=tuple(image.shape[1:]))
        return convolution(conjugate(image), grad, **_window(params), size=tuple(response.shape[2:]))


def _add_windows(windows: np.ndarray, block: np.ndarray) -> None:
    # Windows overlap, but the elements under one tap do not.
    patches = block.reshape(windows.shape)
    for depth, row, column in np.ndindex(windows.shape[2:5]):
        windows[:, :, depth, row, column] += patches[:, :, depth, row, column]


def _side_by_side(matrices: np.ndarray) -> np.ndarray:
    """[images, groups, rows, positions] as [groups, rows, images * positions]."""
    images, groups, rows, positions = matrices.shape
    return matrices.transpose(1, 2, 0, 3).reshape(groups, rows, images * positions)


def _window(params: dict[str, object]) -> dict[str, object]:
    return {name: params[name] for name in Window._fields}


convolution = Convolution("convolution")
transposed_convolution = TransposedConvolution("transposed_convolution")
convolution_filters = ConvolutionFilters("convolution_filters")
