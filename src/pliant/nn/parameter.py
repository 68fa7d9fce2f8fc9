"""Tensors that a module registers when they are assigned to its attributes."""

from __future__ import annotations

from typing import Any

from pliant.core.dispatch import current
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.creation import zeros

__all__ = ["Buffer", "Parameter"]


def _sharing(cls: type, data: Tensor | None) -> Any:
    """An instance of `cls`, without history, over the memory of `data`."""
    source = zeros(0) if data is None else expect_tensor(cls.__name__, data, "data")
    if source._is_wrapper:
        raise TypeError(f"{cls.__name__}: the data cannot be jagged; pass its values()")
    source = current(source.detach())
    tensor: Tensor = object.__new__(cls)
    tensor._initialize(source._data, source._storage)
    tensor._view = source._view
    return tensor


class Parameter(Tensor):
    """A leaf tensor that a module lists among its `parameters()`. It shares the memory of `data`."""

    __slots__ = ()

    data: Tensor
    grad: Tensor | None

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Parameter:
        return _sharing(cls, data).requires_grad_(requires_grad)

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        pass

    def __copy__(self) -> Parameter:
        return self._over(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return self._over(self.detach().clone())

    def _over(self, data: Tensor) -> Parameter:
        """A parameter with this one's class and attributes, over the memory of `data`."""
        duplicate = _sharing(type(self), data)
        vars(duplicate).update(vars(self))
        return duplicate.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Parameter, (self.detach(), self.requires_grad), vars(self) or None

    def __repr__(self) -> str:
        return "Parameter containing:\n" + super().__repr__()


class Buffer(Tensor):
    """A tensor that a module lists among its `buffers()`, and in its state dict if it is `persistent`."""

    __slots__ = ()

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Buffer:
        return _sharing(cls, data).requires_grad_(data is not None and data.requires_grad)

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent
