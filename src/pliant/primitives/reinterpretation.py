"""The view of a tensor's bytes as elements of another dtype."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from pliant import scalar
from pliant.core import dtypes
from pliant.core.contract import DTYPE, REAL_KINDS, Conditions, Signature
from pliant.core.dtypes import DType
from pliant.core.layout import Decide
from pliant.core.primitive import Index, Operand, TensorType, ViewPrimitive
from pliant.core.types import Shape
from pliant.scalar import Element, Scalar
from pliant.sizes.arithmetic import floor_divide, remainder
from pliant.sizes.scope import equality_margin

if TYPE_CHECKING:
    from pliant.core.tensor import Tensor


def _word(dtype: DType) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def _bits_of(element: Scalar, dtype: DType) -> Scalar:
    """An element's bits, as the low ones of an int64 whose others are zero."""
    convert = scalar.cast if dtype is dtypes.bool else scalar.bitcast
    bits = scalar.cast(convert(element, _word(dtype)), dtypes.int64.numpy)
    return bits if dtype.itemsize == 8 else scalar.operation("and", bits, 256**dtype.itemsize - 1)


class Reinterpret(ViewPrimitive):
    """The bytes of real elements of dtype `source` as ones of `dtype`. The last axis makes up for another width."""

    signature = Signature("T", REAL_KINDS, source=DTYPE, dtype=DTYPE)
    is_differentiable = False

    def requires(self, x: TensorType, *, source: DType, dtype: DType) -> Conditions:
        yield x.dtype is source and not dtype.is_complex
        if dtype.itemsize != source.itemsize:
            yield len(x.shape) > 0
            yield equality_margin(remainder(x.shape[-1] * source.itemsize, dtype.itemsize), 0)

    def infer(self, x: TensorType, *, source: DType, dtype: DType) -> TensorType:
        last = (floor_divide(size * source.itemsize, dtype.itemsize) for size in x.shape[-1:])
        return TensorType((*x.shape[:-1], *last), dtype)

    def evaluate(self, x: np.ndarray, *, source: DType, dtype: DType) -> np.ndarray:
        is_viewable = dtype.itemsize == source.itemsize or x.shape[-1] == 1 or x.strides[-1] == x.itemsize
        return (x if is_viewable else np.ascontiguousarray(x)).view(dtype.numpy)

    def strides(self, shape: Shape, strides: Shape, decide: Decide, /, *, source: DType, dtype: DType) -> Shape:
        if dtype.itemsize == source.itemsize:
            return strides
        return (*(stride * source.itemsize // dtype.itemsize for stride in strides[:-1]), 1)

    def write_back(self, base: Tensor, value: Tensor, *, source: DType, dtype: DType) -> Tensor:
        return reinterpret(value.clone(), source=dtype, dtype=source).reshape(base.shape)

    def element(self, index: Index, x: Operand, *, source: DType, dtype: DType) -> Element:
        # The first of several narrow elements holds the lowest bits, as on every machine that Pliant runs on.
        if dtype.itemsize == source.itemsize:
            bits = _bits_of(x[index], source)
        elif dtype.itemsize < source.itemsize:
            count = source.itemsize // dtype.itemsize
            whole = _bits_of(x[(*index[:-1], floor_divide(index[-1], count))], source)
            shift = scalar.from_size(remainder(index[-1], count) * 8 * dtype.itemsize)
            bits = scalar.operation("shift_right", whole, shift)
        else:
            count = dtype.itemsize // source.itemsize
            parts = (_bits_of(x[(*index[:-1], index[-1] * count + k)], source) for k in range(count))
            placed = (scalar.operation("shift_left", part, k * 8 * source.itemsize) for k, part in enumerate(parts))
            bits = functools.reduce(functools.partial(scalar.operation, "or"), placed)
        convert = scalar.cast if dtype is dtypes.bool else scalar.bitcast
        return convert(scalar.cast(bits, _word(dtype)), dtype.numpy)


reinterpret = Reinterpret("reinterpret")
