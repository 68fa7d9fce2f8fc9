"""Tensors whose memory several processes share."""

from __future__ import annotations

import ctypes
import pickle
from typing import Any

import numpy as np

from pliant.core.number import read_array
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.ops.making.creation import from_numpy


def _block_of(array: np.ndarray) -> Any:
    """The block of shared memory in which `array` lies, or `None`."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    # `RawArray` gives a ctypes array that holds on to its part of the shared heap under this name.
    return owner if hasattr(owner, "_wrapper") else None


def _rebuilt(view: dict[str, Any], kind: type[Tensor], requires_grad: bool) -> Tensor:
    tensor = from_numpy(np.ndarray(**view)).requires_grad_(requires_grad)
    tensor.__class__ = kind
    return tensor


def _reduced(tensor: Tensor) -> Any:
    """How `multiprocessing` pickles a tensor: a shared one as its place in its block, and any other as usual."""
    if tensor._is_wrapper or (block := _block_of(array := read_array(tensor))) is None:
        return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    offset = array.ctypes.data - ctypes.addressof(block)
    view = {"shape": array.shape, "dtype": array.dtype, "buffer": block, "offset": offset, "strides": array.strides}
    return _rebuilt, (view, type(tensor), tensor.requires_grad), vars(tensor) or None


def is_shared(self: Tensor) -> bool:
    """Whether this tensor's memory is shared with the processes that start from now on."""
    return _block_of(read_array(self._unwrap())) is not None


def share_memory_(self: Tensor) -> Tensor:
    """Move the elements to new memory, which processes that start later share. Earlier views keep the old memory."""
    # Few programs need these, and they are slow to import.
    from multiprocessing.reduction import ForkingPickler
    from multiprocessing.sharedctypes import RawArray

    if state.interpreter is not None:
        raise RuntimeError("share_memory: cannot move memory inside a compiled function; call it before")
    if self.is_cuda:
        return self  # as in PyTorch
    array = read_array(self)
    if _block_of(array) is None:
        block: Any = RawArray(ctypes.c_byte, array.nbytes)
        shared = np.ndarray(array.shape, array.dtype, block)
        shared[...] = array
        self.data = from_numpy(shared)
    # A forked process inherits the memory. A spawned one gets its arguments pickled, which must not copy them.
    for kind in (Tensor, type(self)):
        ForkingPickler.register(kind, _reduced)
    return self
