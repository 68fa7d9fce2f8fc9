"""Sliding windows along one axis, and their adjoint. Pooling, `unfold` and `fold` apply them to each axis in turn.

Tap `t` of window `o` lies at `o * stride - padding + t * dilation`. The taps run along a new first axis, so that a
reduction over them combines whole planes. Both primitives fuse, so compiled code never stores the windows. No size
along the axis is zero.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pliant import scalar
from pliant.core.contract import COUNT, NUMBER, SIZE, Conditions, Signature, are_axes
from pliant.core.primitive import Index, Operand, Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.core.types import Number
from pliant.primitives.views import replaced
from pliant.scalar import Element, Scalar
from pliant.scalar.pairs import from_parts, parts_of
from pliant.sizes.arithmetic import floor_divide, maximum, minimum, remainder
from pliant.sizes.expression import Extent, Symbol
from pliant.sizes.prover import is_nonnegative


def _progressions(
    axis: int, taps: int, count: int, length: int, stride: int, padding: int, dilation: int
) -> Iterator[tuple[tuple[int | slice, ...], tuple[slice, ...]]]:
    """Pairs of keys, into the windows and into the plain array, that together cover every tap inside the bounds.

    There is one for each tap or one for each window, whichever makes fewer.
    """
    before = (slice(None),) * axis
    by_tap = taps <= count
    (outer, outer_step), (inner, step) = ((taps, dilation), (count, stride))[:: 1 if by_tap else -1]
    for fixed in range(outer):
        origin = fixed * outer_step - padding
        first, stop = max(-(origin // step), 0), min(-((origin - length) // step), inner)
        if first < stop:
            positions = slice(origin + first * step, origin + (stop - 1) * step + 1, step)
            run = slice(first, stop)
            yield (*before, fixed, run) if by_tap else (*before, run, fixed), (*before, positions)


def _read_if_inside(
    operand: Operand, index: Index, axes: tuple[int, ...], fill: Number, *conditions: Scalar
) -> Element:
    """The element at `index`, or `fill` if that is out of range along one of `axes` or a condition fails."""
    tests = list(conditions)
    for axis in axes:
        position, last = index[axis], operand.shape[axis] - 1
        clamped = position
        if not is_nonnegative(last - position):
            tests.append(scalar.from_size(position) <= scalar.from_size(last))
            clamped = minimum(clamped, last)
        if not is_nonnegative(position):
            tests.append(scalar.from_size(position) >= 0)
            clamped = maximum(clamped, 0)
        index = replaced(index, axis, clamped)
    value = operand[index]
    for test in tests:
        value = scalar.select(test, value, scalar.literal(fill, operand.dtype.numpy))
    return value


class Windows(Primitive):
    """`count` windows of `taps` taps along `axis`: [taps, ..., count, ...]. A tap outside the input holds `fill`."""

    signature = Signature("T", axis=COUNT, taps=SIZE, count=SIZE, fill=NUMBER, stride=SIZE, padding=SIZE, dilation=SIZE)
    jagged_rule = "windows"

    def requires(self, x: TensorType, *, axis: int, stride: Extent, dilation: Extent, **_: object) -> Conditions:
        yield are_axes([axis], x)
        yield from (size - 1 for size in (stride, dilation, x.shape[axis]))

    def infer(self, x: TensorType, *, axis: int, taps: Extent, count: Extent, **_: object) -> TensorType:
        return TensorType((taps, *replaced(x.shape, axis, count)), x.dtype)

    def evaluate(self, x: np.ndarray, *, axis: int, taps: int, count: int, fill: Number, **steps: int) -> np.ndarray:
        result = np.full((taps, *replaced(x.shape, axis, count)), fill, x.dtype)
        paired = np.moveaxis(result, 0, axis)
        for in_windows, in_plain in _progressions(axis, taps, count, x.shape[axis], **steps):
            paired[in_windows] = x[in_plain]
        return result

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, axis: int, **params: object
    ) -> Tensor:
        steps = {name: params[name] for name in ("stride", "padding", "dilation")}
        return overlap_add(grad, axis=axis, length=x.shape[axis], **steps)

    def element(self, index: Index, x: Operand, *, axis: int, fill: Number, **params: Extent) -> Element:
        position = index[axis + 1] * params["stride"] - params["padding"] + index[0] * params["dilation"]
        return _read_if_inside(x, replaced(index[1:], axis, position), (axis,), fill)


class OverlapAdd(Primitive):
    """For each of `length` positions along `axis`, the sum of the taps that lie there."""

    signature = Signature("T", axis=COUNT, length=SIZE, stride=SIZE, padding=SIZE, dilation=SIZE)
    jagged_rule = "overlap_add"

    def requires(self, taps: TensorType, *, axis: int, stride: Extent, dilation: Extent, **_: object) -> Conditions:
        yield are_axes([axis + 1], taps)
        yield from (size - 1 for size in (stride, dilation, taps.shape[0], taps.shape[axis + 1]))

    def infer(self, taps: TensorType, *, axis: int, length: Extent, **_: object) -> TensorType:
        return TensorType(replaced(taps.shape[1:], axis, length), taps.dtype)

    def evaluate(self, taps: np.ndarray, *, axis: int, length: int, **steps: int) -> np.ndarray:
        result = np.zeros(replaced(taps.shape[1:], axis, length), taps.dtype)
        paired = np.moveaxis(taps, 0, axis)
        for in_windows, in_plain in _progressions(axis, len(taps), taps.shape[axis + 1], length, **steps):
            result[in_plain] += paired[in_windows]
        return result

    def derivative(
        self, position: int, grad: Tensor, result: TensorType, taps: TensorType, *, length: int, **params: int
    ) -> Tensor:
        return windows(grad, taps=taps.shape[0], count=taps.shape[params["axis"] + 1], fill=0, **params)

    def element(
        self, index: Index, taps: Operand, *, axis: int, stride: Extent, dilation: Extent, **params: Extent
    ) -> Element:
        # Go back from the last window that starts at or before this position, as far as a window can reach.
        position = index[axis] + params["padding"]
        back = Symbol("r", 0, floor_divide((taps.shape[0] - 1) * dilation, stride))
        distance = remainder(position, stride) + back * stride
        source = (floor_divide(distance, dilation), *replaced(index, axis, floor_divide(position, stride) - back))
        is_on_tap = () if dilation == 1 else (scalar.from_size(remainder(distance, dilation)).equals(0),)
        term = _read_if_inside(taps, source, (0, axis + 1), 0, *is_on_tap)
        return from_parts(*(scalar.reduce_over("add", back, part) for part in parts_of(term)))


windows = Windows("windows")
overlap_add = OverlapAdd("overlap_add")
