"""Tensors of one library over the memory of the other's.

A *twin* is the Pliant tensor that stands for one of PyTorch's. It has the same memory, so it sees every write, and each
call checks that PyTorch's tensor has not been given other memory. It is a leaf exactly if that tensor requires grad.
"""

from __future__ import annotations

import weakref

import numpy as np
import torch

from pliant.backends.cuda import driver
from pliant.core import arrays, dtypes
from pliant.core.arrays import Array, is_in_host_memory
from pliant.core.devices import has_gpu
from pliant.core.lending import borrow
from pliant.core.locks import fork_safe_lock
from pliant.core.tape import Leaf
from pliant.core.tensor import Tensor, from_array
from pliant.nn.parameter import Parameter
from pliant.ops.making.dlpack import from_dlpack

DTYPES = {getattr(torch, name): dtype for name, dtype in dtypes.BY_NAME.items() if hasattr(torch, name)}
CLASSES: dict[type, type[Tensor]] = {torch.Tensor: Tensor, torch.nn.Parameter: Parameter}
_NUMPY_HAS = {dtype for dtype in DTYPES.values() if type(dtype) is dtypes.DType}


class _Memory:
    """What NumPy needs to make an array of a tensor's elements. `Tensor.numpy` would forbid `resize_` for good."""

    def __init__(self, tensor: torch.Tensor) -> None:
        width = tensor.element_size()
        self.storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else tuple([step * width for step in tensor.stride()]),
            "typestr": f"V{width}",
            "version": 3,
        }


class _Known(weakref.ref):
    """A tensor of PyTorch's with its twin, and how it lay in memory when they were last compared."""

    __slots__ = ("identity", "layout", "twin")
    identity: int
    layout: tuple[object, ...]
    twin: Tensor


_known: dict[int, _Known] = {}
_renewing = fork_safe_lock()


def _forget(known: _Known, table: dict[int, _Known] = _known) -> None:
    if table.get(known.identity) is known:
        del table[known.identity]


def _is_on_our_gpu(tensor: torch.Tensor) -> bool:
    """Whether Pliant's work on a tensor would be in order with PyTorch's, and have the dtypes that PyTorch's has."""
    if not (tensor.is_cuda and tensor.device.index == 0 and driver.replacement() is None and has_gpu()):
        return False
    return torch.cuda.current_stream(0) == torch.cuda.default_stream(0) and not torch.is_autocast_enabled("cuda")


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why a tensor can have no twin, if so."""
    if type(tensor) not in CLASSES:
        return f"is a {type(tensor).__name__}, which may give ops another meaning"
    if not (tensor.is_cpu or _is_on_our_gpu(tensor)):
        return f"is on the device {tensor.device}"
    if tensor.layout is not torch.strided or tensor.is_nested or not torch._C._has_storage(tensor):
        return "is sparse, nested or inside a transform of torch.func"
    if tensor.dtype not in DTYPES:
        return f"has the dtype {tensor.dtype}"
    return "has a pending conjugation or negation" if tensor.is_conj() or tensor.is_neg() else None


def _align(parameter: torch.Tensor) -> None:
    """Move a weight that was mapped from a file at an odd address. All of PyTorch's views of it follow."""
    storage = parameter.untyped_storage()
    former = storage.clone()
    storage._swap_data_ptr_(former)
    # An array that the user has made of it still points there.
    weakref.finalize(storage, former.nbytes)


def _array_over(tensor: torch.Tensor) -> Array:
    if not tensor.is_cpu:
        return from_dlpack(tensor.detach())._data
    dtype = DTYPES[tensor.dtype].numpy
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    if tensor.data_ptr() % dtype.alignment and type(tensor) is torch.nn.Parameter:
        _align(tensor)
    return borrow(np.asarray(_Memory(tensor)).view(dtype))


def twin_of(tensor: torch.Tensor) -> Tensor | None:
    """The twin of a tensor, or `None` if there is an `obstacle`. It is the same object while shape and dtype are."""
    known = _known.get(id(tensor))
    if known is None or known.layout != (
        (tensor.data_ptr(), tensor.requires_grad, tensor.shape, tensor.stride(), tensor.dtype)
    ):
        with _renewing:
            return None if obstacle(tensor) else _renewed(tensor, _known.get(id(tensor)))
    if arrays.gpu_in_use and not (tensor.is_cpu or _is_on_our_gpu(tensor)):
        return None
    return known.twin


def _renewed(tensor: torch.Tensor, known: _Known | None) -> Tensor:
    array, address = _array_over(tensor), tensor.data_ptr()
    layout = (address, tensor.requires_grad, tensor.shape, tensor.stride(), tensor.dtype)
    if isinstance(array, np.ndarray) and not array.flags.aligned:
        # Each call takes a new copy, and one that would write to it runs as Python.
        array, layout = array.copy(), (None, *layout[1:])
        array.flags.writeable = False
    if known is None or known.layout[2:] != layout[2:]:
        known = _Known(tensor, _forget)
        known.identity, known.twin = id(tensor), from_array(array)
        known.twin.__class__ = CLASSES[type(tensor)]
    twin = known.twin
    twin._data, twin._node = array, (twin._node or Leaf(twin)) if tensor.requires_grad else None
    known.layout = layout
    _known[id(tensor)] = known
    return twin


def as_pytorch(tensor: Tensor) -> torch.Tensor:
    """A tensor of PyTorch's over the same memory, without history."""
    flags = tensor._data.flags
    if is_in_host_memory(tensor._data) and flags.writeable and flags.c_contiguous and tensor.dtype in _NUMPY_HAS:
        return torch.from_numpy(tensor._data)
    return torch.from_dlpack(tensor.detach())


def as_result(tensor: Tensor) -> torch.Tensor:
    """`as_pytorch` for the result of a call. It may be an argument of the next, as a cache is, so it gets its twin."""
    result, array = as_pytorch(tensor), tensor._data
    if is_in_host_memory(array) and array.flags.carray:
        known = _known[id(result)] = _Known(result, _forget)
        known.identity, known.twin = id(result), from_array(borrow(array))
        known.layout = (result.data_ptr(), False, result.shape, result.stride(), result.dtype)
    return result
