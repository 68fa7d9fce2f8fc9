"""Describe a tensor: its sizes, its strides and its kind of dtype."""

from __future__ import annotations

from typing import Any

from pliant.core import layout
from pliant.core.number import read_array
from pliant.core.tensor import Tensor
from pliant.jagged.tensor import is_in_order
from pliant.ops.arguments import axis_of, expect_tensor
from pliant.ops.placement import channels_last, contiguous_format

__all__ = ["is_complex", "is_floating_point", "is_nonzero", "is_same_size", "is_signed", "numel"]


def size(self: Tensor, dim: int | None = None) -> Any:
    """The shape, or the size of one dimension."""
    return self.shape if dim is None else self.shape[axis_of("size", dim, self.ndim)]


def dim(self: Tensor) -> int:
    """The number of dimensions."""
    return self.ndim


def numel(input: Tensor) -> Any:
    """The number of elements."""
    return input.numel() if expect_tensor("numel", input)._is_wrapper else input.shape.numel()


def nelement(self: Tensor) -> Any:
    """The number of elements."""
    return numel(self)


def stride(self: Tensor, dim: int | None = None) -> Any:
    """The distance in memory, in elements, between neighbours along each dimension, or along one."""
    strides = layout.strides_of(self)
    return strides if dim is None else strides[axis_of("stride", dim, self.ndim)]


def element_size(self: Tensor) -> int:
    """The bytes in one element."""
    return self.dtype.itemsize


def data_ptr(self: Tensor) -> int:
    """The address of the first element."""
    return read_array(self._unwrap()).ctypes.data


def is_contiguous(self: Tensor, memory_format: Any = contiguous_format) -> bool:
    """Whether the elements lie in row-major order without gaps, or would with the channels last."""
    if memory_format is channels_last:
        return self.ndim == 4 and is_contiguous(self.permute(0, 2, 3, 1))
    return layout.is_contiguous(self._unwrap()) and is_in_order(self)


def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a real floating-point one."""
    return expect_tensor("is_floating_point", input).dtype.is_floating_point


def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex."""
    return expect_tensor("is_complex", input).dtype.is_complex


def is_signed(input: Tensor) -> bool:
    """Whether the dtype has negative values."""
    return expect_tensor("is_signed", input).dtype.is_signed


def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have one shape."""
    return expect_tensor("is_same_size", input).shape == expect_tensor("is_same_size", other, "other").shape


def is_nonzero(input: Tensor) -> bool:
    """Whether the only element is nonzero."""
    return bool(expect_tensor("is_nonzero", input))


is_mps = is_xpu = is_xla = property(lambda self: False, doc="Whether the elements are on such a device, as none are.")
is_quantized = property(lambda self: False, doc="Whether the tensor carries a scale of its own, as none does.")
itemsize = property(element_size)
nbytes = property(lambda self: numel(self) * self.dtype.itemsize, doc="The bytes in all elements.")
