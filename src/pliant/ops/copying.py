"""Copies of a tensor: `clone`, pickling and the `copy` module. Pickles name the rebuilders, so they must stay here."""

from __future__ import annotations

import copy
import typing
import weakref

import numpy as np

from pliant.core.arrays import DeviceArray
from pliant.core.dispatch import apply, current
from pliant.core.lending import whole_of
from pliant.core.memory import block_of, laid_over, offset_in_block
from pliant.core.number import peek_array
from pliant.core.storage import Storage
from pliant.core.tensor import Tensor, from_array
from pliant.ops.arguments import expect_tensor
from pliant.ops.making.creation import from_numpy
from pliant.primitives import elementwise

__all__ = ["clone"]

# For each memory that a traced `deepcopy` made, the one that it copied.
_traced_originals: weakref.WeakKeyDictionary[Storage, Storage] = weakref.WeakKeyDictionary()


def clone(input: Tensor) -> Tensor:
    """A contiguous copy, through which gradients flow."""
    return elementwise.copy(expect_tensor("clone", input))


def _rebuilt(array: np.ndarray, requires_grad: bool) -> Tensor:
    # Unpickling may give an array over the pickle's own bytes, which cannot be written.
    return from_numpy(array if array.flags.writeable else array.copy()).requires_grad_(requires_grad)


def _rebuilt_on_gpu(array: np.ndarray, requires_grad: bool) -> Tensor:
    return from_numpy(array).cuda().requires_grad_(requires_grad)


def __reduce_ex__(self: Tensor, protocol: int) -> object:
    if self._is_wrapper:
        return object.__reduce_ex__(self, protocol)
    return (
        _rebuilt_on_gpu if self.is_cuda else _rebuilt,
        (self.numpy(force=True), self.requires_grad),
        vars(self) or None,
    )


def __copy__(self: Tensor) -> Tensor:
    duplicate = self.detach().requires_grad_(self.requires_grad)
    if not self._is_wrapper:
        duplicate.__class__ = type(self)
        vars(duplicate).update(vars(self))
    return duplicate


def _base_of(tensor: Tensor) -> Tensor:
    while tensor._view is not None:
        tensor = tensor._view.parent
    return tensor


def _in_traced_copy(tensor: Tensor, memo: dict[int, object]) -> Tensor:
    """In a trace an op cannot add to the `memo`, so the copy of a memory is found through the tensors that it lists."""
    if (view := tensor._view) is not None:
        return apply(view.primitive, (_in_traced_copy(view.parent, memo),), view.params)
    for earlier in memo.values():
        if isinstance(earlier, Tensor) and _traced_originals.get(earlier._unwrap()._storage) is tensor._storage:
            return _base_of(current(earlier._unwrap()))
    whole = tensor.detach().clone()
    _traced_originals[whole._storage] = tensor._storage
    return whole


def _in_copied_memory(tensor: Tensor, memo: dict[int, object]) -> Tensor:
    """The like of `tensor` in the copy of its memory, which one `deepcopy` makes once."""
    tensor = current(tensor)
    array = tensor._data if isinstance(tensor._data, DeviceArray) else peek_array(tensor)
    if array is None:
        return _in_traced_copy(tensor, memo)
    if not array.size:
        return tensor.detach().clone()
    # `deepcopy` keeps its own copies under positive keys. The original is kept so that nothing else takes its id.
    whole = array.base if isinstance(array, DeviceArray) else whole_of(array)
    if (key := -id(whole)) not in memo:
        memo[key] = whole, from_array(block_of(tensor).copy())
    block = typing.cast(tuple[object, Tensor], memo[key])[1]
    copied = laid_over(block._data, offset_in_block(tensor), array.shape, array.dtype, array.strides)
    return from_array(copied, block._storage)


def __deepcopy__(self: Tensor, memo: dict[int, object]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("deepcopy: only a tensor without history can be copied deeply; use clone() or detach()")
    if self._is_wrapper:
        return self._rewrap(copy.deepcopy(self._unwrap(), memo))
    duplicate = memo[id(self)] = _in_copied_memory(self, memo).detach().requires_grad_(self.requires_grad)
    duplicate.__class__ = type(self)
    duplicate.grad = copy.deepcopy(self.grad, memo)
    vars(duplicate).update(copy.deepcopy(vars(self), memo))
    return duplicate
