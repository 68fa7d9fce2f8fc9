"""Tensors whose memory several processes share, as `Module.share_memory` makes them."""

from __future__ import annotations

import ctypes
import pickle
from typing import Any

import numpy as np

from pliant.core.number import read_array
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.nn.parameter import Parameter
from pliant.ops.creation import from_numpy


def _block_of(array: np.ndarray) -> Any:
    """The block of shared memory in which `array` lies, or `None`."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    # `RawArray` gives a ctypes array that holds on to its part of the shared heap under this name.
    return owner if hasattr(owner, "_wrapper") else None


def _rebuilt(view: dict[str, Any], is_parameter: bool, requires_grad: bool) -> Tensor:
    tensor = from_numpy(np.ndarray(**view))
    return Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _reduced(tensor: Tensor) -> Any:
    """How `multiprocessing` pickles a tensor: a shared one as its place in its block, and any other as usual."""
    if tensor._is_wrapper or (block := _block_of(array := read_array(tensor))) is None:
        return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    offset = array.ctypes.data - ctypes.addressof(block)
    view = {"shape": array.shape, "dtype": array.dtype, "buffer": block, "offset": offset, "strides": array.strides}
    return _rebuilt, (view, isinstance(tensor, Parameter), tensor.requires_grad), vars(tensor) or None


def move_to_shared_memory(tensor: Tensor) -> None:
    """Give `tensor` new memory, with the same elements, that forked and spawned processes share with this one."""
    # Few programs need these, and they are slow to import.
    from multiprocessing.reduction import ForkingPickler
    from multiprocessing.sharedctypes import RawArray

    if state.interpreter is not None:
        raise RuntimeError("share_memory: cannot move memory inside a compiled function; call it before")
    array = read_array(tensor)
    if _block_of(array) is None:
        block: Any = RawArray(ctypes.c_byte, array.nbytes)
        shared = np.ndarray(array.shape, array.dtype, block)
        shared[...] = array
        tensor.data = from_numpy(shared)
    # A forked process inherits the memory. A spawned one gets its arguments pickled, which must not copy them.
    for kind in (Tensor, type(tensor)):
        ForkingPickler.register(kind, _reduced)
