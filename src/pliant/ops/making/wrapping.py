"""Tensors from single numbers, buffers, and whatever else may hold elements."""

from __future__ import annotations

import numpy as np

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import dtype_of, expect_cpu
from pliant.ops.making.creation import as_tensor, from_numpy, full, tensor
from pliant.ops.promotion import Operand
from pliant.ops.types import DeviceLike, DTypeLike

__all__ = ["asarray", "frombuffer", "scalar_tensor"]

Buffer = bytes | bytearray | memoryview


def scalar_tensor(
    s: Operand, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A 0-d tensor, by default of the default floating-point dtype."""
    dtype = dtype_of("scalar_tensor", dtype, dtypes.get_default_dtype())
    return full((), s, dtype=dtype, device=device, requires_grad=requires_grad)


def frombuffer(
    buffer: Buffer, *, dtype: DTypeLike, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A vector that shares the memory of a buffer, from `offset` bytes on. By default it takes all that is left."""
    dtype = dtype_of("frombuffer", dtype, dtypes.get_default_dtype())
    try:
        array = np.frombuffer(buffer, dtype.numpy, count, offset)
    except ValueError as error:
        raise ValueError(f"frombuffer: cannot read {count=} elements of {dtype} from {offset=}: {error}") from None
    if not array.flags.aligned:
        raise ValueError(f"frombuffer: {offset=} is not aligned for {dtype}; copy that part with bytearray() first")
    return from_numpy(array).requires_grad_(requires_grad)


def asarray(
    obj: object,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """`obj` as a tensor. It shares the memory of a tensor, an array or a buffer if it can, or as `copy` demands."""
    expect_cpu("asarray", device)
    if isinstance(obj, Buffer):
        obj = frombuffer(obj, dtype=dtype)
    is_shareable = isinstance(obj, Tensor | np.ndarray)
    source = as_tensor(obj) if is_shareable else tensor(obj, dtype=dtype)
    dtype = dtype_of("asarray", dtype, source.dtype)
    if copy is False and not (is_shareable and dtype is source.dtype):
        raise ValueError(f"asarray: this {type(obj).__name__} needs a copy to become {dtype}; drop copy=False")
    result = source.to(dtype, copy=bool(copy) and is_shareable)
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()
