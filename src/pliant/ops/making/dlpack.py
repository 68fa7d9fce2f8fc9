"""Share memory with other array libraries through DLPack.

NumPy makes and takes the capsules. The floats that it lacks travel as integers, relabelled inside the capsule.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.number import read_array
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_cpu
from pliant.ops.making.creation import from_numpy
from pliant.ops.types import DeviceLike

__all__ = ["from_dlpack", "to_dlpack"]

_CPU = (1, 0)
_INTEGER_CODE = 0
_CODES: dict[dtypes.DType, int] = {
    dtypes.bfloat16: 4,
    dtypes.float8_e4m3fn: 10,
    dtypes.float8_e4m3fnuz: 11,
    dtypes.float8_e5m2: 12,
    dtypes.float8_e5m2fnuz: 13,
    dtypes.float8_e8m0fnu: 14,
}
_RELABELLED = {(code, 8 * dtype.itemsize): dtype for dtype, code in _CODES.items()}


class _Description(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


# Where the description lies in each kind of capsule. A versioned one starts with a version, two pointers and flags.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * ctypes.sizeof(ctypes.c_void_p)}
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _description_in(capsule: object) -> _Description:
    for name, offset in _OFFSETS.items():
        if _is_capsule(capsule, name):
            return _Description.from_address(_address_in(capsule, name) + offset)
    raise RuntimeError(
        f"from_dlpack: expected an array or a DLPack capsule that has not been used, got a {type(capsule).__name__}"
    )


class _Offer:
    """A capsule, in the form in which NumPy takes it."""

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: object) -> object:
        return self.capsule


def _capsule_of(source: Any, may_copy: bool) -> object:
    # PyTorch keeps a pending conjugation or negation in a flag, which a capsule has no place for.
    if hasattr(source, "resolve_neg"):
        resolved = source.resolve_conj().resolve_neg()
        if resolved is not source and not may_copy:
            raise BufferError("from_dlpack: a pending conjugation or negation needs a copy; leave out copy=False")
        source = resolved
    if not hasattr(source, "__dlpack__"):
        return source
    try:
        return source.__dlpack__(max_version=(1, 0), copy=None if may_copy else False)
    except TypeError:  # The first version of the protocol has no options, and never copies.
        return source.__dlpack__()


def from_dlpack(ext_tensor: Any, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of another library's array, or of a DLPack capsule."""
    expect_cpu("from_dlpack", device)
    capsule = _capsule_of(ext_tensor, may_copy=copy is not False)
    description = _description_in(capsule)
    dtype = _RELABELLED.get((description.code, description.bits))
    if dtype:
        description.code = _INTEGER_CODE
    offer: Any = _Offer(capsule)
    array = np.from_dlpack(offer)
    tensor = from_numpy(array.view(dtype.numpy) if dtype else array)
    return tensor.clone() if copy else tensor


def to_dlpack(tensor: Tensor) -> object:
    """A DLPack capsule over the memory of `tensor`. It can be used once."""
    return __dlpack__(tensor.detach())


def __dlpack__(
    self: Tensor,
    *,
    stream: object = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    if self._is_wrapper:
        raise BufferError("DLPack: a jagged tensor cannot be exported; export its values() and offsets()")
    if self.requires_grad:
        raise BufferError("DLPack: a tensor that requires grad cannot be exported; use detach()")
    array: Any = self._storage.lend(read_array(self))
    # PyTorch aborts on a negative stride, and writes into memory that is marked as read-only.
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        if copy is False:
            raise BufferError("DLPack: a read-only or reversed tensor is exported as a copy; leave out copy=False")
        array = array.copy()
    code = _CODES.get(self.dtype)
    array = array.view(f"i{array.itemsize}") if code else array
    capsule = array.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
    if code:
        _description_in(capsule).code = code
    return capsule


def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    return _CPU
