"""Copies of a tensor: `clone`, pickling and the `copy` module. Pickles name `_rebuilt`, so it must stay here."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.creation import from_numpy
from pliant.primitives import elementwise

__all__ = ["clone"]


def clone(input: Tensor) -> Tensor:
    """A contiguous copy, through which gradients flow."""
    return elementwise.copy(expect_tensor("clone", input))


def _rebuilt(array: np.ndarray, requires_grad: bool) -> Tensor:
    # Unpickling may give an array over the pickle's own bytes, which cannot be written.
    return from_numpy(array if array.flags.writeable else array.copy()).requires_grad_(requires_grad)


def __reduce_ex__(self: Tensor, protocol: Any) -> Any:
    if self._is_wrapper:
        return object.__reduce_ex__(self, protocol)
    return _rebuilt, (self.numpy(force=True), self.requires_grad), vars(self) or None


def __copy__(self: Tensor) -> Tensor:
    duplicate = self.detach().requires_grad_(self.requires_grad)
    if not self._is_wrapper:
        duplicate.__class__ = type(self)
        vars(duplicate).update(vars(self))
    return duplicate


def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("deepcopy: only a tensor without history can be copied deeply; use clone() or detach()")
    if self._is_wrapper:
        return self._rewrap(copy.deepcopy(self._unwrap(), memo))
    duplicate = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
    duplicate.__class__ = type(self)
    duplicate.grad = copy.deepcopy(self.grad, memo)
    vars(duplicate).update(copy.deepcopy(vars(self), memo))
    return duplicate
