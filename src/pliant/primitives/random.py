"""Random bits as a pure function of a generator's state and an element's position.

No element depends on another, so eager and compiled code draw the same values on any number of threads, and a fused
kernel can compute a dropout mask again instead of storing it. The mixers serve NumPy arrays and scalar expressions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from pliant import scalar
from pliant.core import dtypes
from pliant.core.contract import DTYPE, SIZES, Conditions, Signature
from pliant.core.dtypes import DType
from pliant.core.primitive import Index, Operand, TensorType
from pliant.primitives.sized import SizedPrimitive
from pliant.scalar import Element, Scalar
from pliant.sizes.expression import Extent

# 2**64 divided by the golden ratio. It is odd, so a state that advances by it repeats only after 2**64 draws.
STATE_INCREMENT = 0x9E3779B97F4A7C15

_Bits = TypeVar("_Bits", np.ndarray, Scalar)

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
# Few enough positions for the mixer's many passes to stay in the cache.
_BLOCK_LENGTH = 1 << 15


def _mix_64(bits: _Bits) -> _Bits:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _mix_32(bits: _Bits, key: _Bits) -> _Bits:
    """Wellons's three-round mixer. The key enters between rounds, so that no stream is a shift of another."""
    bits = (bits ^ (bits >> 17)) * 0xED5AD4BB + key
    bits = (bits ^ (bits >> 11)) * 0xAC4C1B51
    bits = (bits ^ (bits >> 15)) * 0x31848BAB
    return bits ^ (bits >> 14)


def _hashed(state: _Bits, position: _Bits, convert: Callable[[_Bits, np.dtype], _Bits]) -> _Bits:
    """Bits as wide as the unsigned `position`. Most vector units multiply 32-bit lanes several times faster."""
    key = _mix_64(convert(state, _UINT64))
    if position.dtype == _UINT64:
        return _mix_64(key + position * STATE_INCREMENT)
    return _mix_32(position + convert(key, _UINT32), convert(key >> 32, _UINT32))


def _unsigned(dtype: DType) -> np.dtype:
    return _UINT64 if dtype.itemsize == 8 else _UINT32


class RandomBits(SizedPrimitive):
    """Uniformly random int64 elements, or at most 2**32 int32 ones, decided by the 0-d int64 `state`."""

    signature = Signature("i", shape=SIZES, dtype=DTYPE)
    jagged_rule = "random_bits"
    is_differentiable = False

    def requires(self, state: TensorType, *, shape: Index, dtype: DType) -> Conditions:
        yield not state.shape and dtype in (dtypes.int32, dtypes.int64)

    def infer(self, state: TensorType, *, shape: Index, dtype: DType) -> TensorType:
        return TensorType(shape, dtype)

    def evaluate(self, state: np.ndarray, *, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        bits = np.arange(math.prod(shape), dtype=_unsigned(dtype))
        for start in range(0, bits.size, _BLOCK_LENGTH):
            block = bits[start : start + _BLOCK_LENGTH]
            block[:] = _hashed(state[()], block, lambda value, unsigned: value.astype(unsigned))
        return bits.view(dtype.numpy).reshape(shape)

    def element(self, index: Index, state: Operand, *, shape: Index, dtype: DType) -> Element:
        position: Extent = 0
        for size, coordinate in zip(shape, index):
            position = position * size + coordinate
        bits = _hashed(state[()], scalar.cast(scalar.from_size(position), _unsigned(dtype)), scalar.cast)
        return scalar.bitcast(bits, dtype.numpy)


random_bits = RandomBits("random_bits")
