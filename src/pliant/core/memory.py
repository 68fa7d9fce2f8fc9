"""The block of memory in which an eager tensor lies, for the few ops that see past the tensor's own elements."""

from __future__ import annotations

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pliant.core.arrays import Array, DeviceArray, address_of
from pliant.core.lending import whole_of
from pliant.core.tensor import Tensor
from pliant.core.types import Shape


class _Span:
    """What NumPy takes for the bytes from the first element of an array to its last."""

    def __init__(self, array: np.ndarray) -> None:
        low, high = byte_bounds(array)
        self.base = array
        shape, is_fixed = (high - low if array.size else 0,), not array.flags.writeable
        self.__array_interface__ = {"data": (low, is_fixed), "shape": shape, "typestr": "|u1", "version": 3}


def block_of(tensor: Tensor) -> Array:
    """The bytes of the array that `tensor` is a view of, through any number of steps."""
    array = tensor._data
    if isinstance(array, DeviceArray):
        return array.restrided(array.base.address - array.address, (array.base.size,), dtype=np.dtype(np.uint8))
    return np.asarray(_Span(whole_of(array)))


def offset_in_block(tensor: Tensor) -> int:
    """How many bytes of `block_of(tensor)` lie before the first element."""
    return address_of(tensor._data) - address_of(block_of(tensor)) if tensor._data.size else 0


def laid_over(block: Array, offset: int, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> Array:
    """A view of the bytes of `block`, which starts at `offset`."""
    if isinstance(block, DeviceArray):
        return block.restrided(offset, shape, strides, dtype)
    return np.ndarray(shape, dtype, block, offset, strides)
