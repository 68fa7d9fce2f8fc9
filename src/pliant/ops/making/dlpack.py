"""Share memory with other array libraries through DLPack.

NumPy makes and takes the capsules. The floats that it lacks travel as integers, relabelled inside the capsule. Memory
of the GPU is relabelled in the same way, and NumPy never reads it.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.arrays import DeviceArray
from pliant.core.devices import current_gpu
from pliant.core.dispatch import current
from pliant.core.number import read_array
from pliant.core.state import state
from pliant.core.tensor import Tensor, from_array
from pliant.core.types import Shape
from pliant.ops.making.creation import from_numpy
from pliant.ops.placing import device_type, moved
from pliant.ops.types import DeviceLike

__all__ = ["from_dlpack", "to_dlpack"]

_CPU, _GPU = (1, 0), (2, 0)
# How DLPack names the stream on which all of Pliant's work runs, and that a consumer does not want to wait.
_DEFAULT_STREAM, _NO_STREAM = 1, -1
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
    is_on_gpu = hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] == _GPU[0]
    stream = {"stream": _DEFAULT_STREAM} if is_on_gpu else {}
    try:
        return source.__dlpack__(max_version=(1, 0), copy=None if may_copy else False, **stream)
    except TypeError:  # The first version of the protocol has no other options, and never copies.
        return source.__dlpack__(**stream)


@dataclass(eq=False)
class _ForeignBlock:
    """Memory of the GPU that another library frees when the capsule `owner` goes."""

    owner: object
    address: int = 0
    size: int = 0
    is_foreign: bool = True


def _layout_of(array: np.ndarray) -> tuple[object, int, Shape, np.dtype, Shape]:
    return array.base, array.ctypes.data, array.shape, array.dtype, array.strides


def _on_gpu(offer: Any, description: _Description, dtype: dtypes.DType | None) -> Tensor:
    device_type("from_dlpack", description.device_id)
    description.device_type = _CPU[0]
    try:
        owner, address, shape, own_dtype, strides = _layout_of(np.from_dlpack(offer))
    finally:
        description.device_type = _GPU[0]
    block, dtype = _ForeignBlock(owner), dtype or dtypes.from_numpy_dtype(own_dtype)
    if address % dtype.to_real().itemsize:
        raise ValueError(f"from_dlpack: the GPU's array of {dtype} is not aligned; copy it first")
    array = DeviceArray(current_gpu(), block, address, shape, dtype.numpy, strides)
    block.address, end = array.bounds()
    block.size = end - block.address
    return from_array(array)


def from_dlpack(ext_tensor: Any, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of another library's array, or of a DLPack capsule."""
    capsule = _capsule_of(ext_tensor, may_copy=copy is not False)
    description = _description_in(capsule)
    dtype = _RELABELLED.get((description.code, description.bits))
    if dtype:
        description.code = _INTEGER_CODE
    offer: Any = _Offer(capsule)
    if description.device_type == _GPU[0]:
        tensor = _on_gpu(offer, description, dtype)
    else:
        array = np.from_dlpack(offer)
        tensor = from_numpy(array.view(dtype.numpy) if dtype else array)
    result = moved("from_dlpack", tensor, device)
    if result is not tensor and copy is False:
        raise BufferError(f"from_dlpack: moving from {tensor.device} to {device} needs a copy; leave out copy=False")
    return result.clone() if copy and result is tensor else result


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
    if self.is_cuda and state.interpreter is None and dl_device in (None, _GPU):
        return _gpu_capsule(current(self), stream, max_version, copy)
    if self.is_cuda and copy is False:
        raise BufferError("DLPack: a tensor on the GPU reaches the CPU only as a copy; leave out copy=False")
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


def _gpu_capsule(tensor: Tensor, stream: object, max_version: tuple[int, int] | None, copy: bool | None) -> object:
    array, code = tensor._data, _CODES.get(tensor.dtype)
    if copy or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        if copy is False:
            raise BufferError("DLPack: a reversed tensor is exported as a copy; leave out copy=False")
        array = array.copy()
    if stream not in (None, _DEFAULT_STREAM, _NO_STREAM):
        array.gpu.synchronize()
    capsule = array.outline().view(f"i{array.itemsize}" if code else array.dtype).__dlpack__(max_version=max_version)
    description = _description_in(capsule)
    description.device_type, description.code = _GPU[0], code or description.code
    return capsule


def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    return _GPU if self.is_cuda else _CPU
