"""Tensors that a module registers when they are assigned to its attributes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, Self, SupportsIndex, TypeVar

import pliant
from pliant.core.dispatch import current
from pliant.core.dtypes import DType
from pliant.core.tensor import Size, Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.making.creation import zeros
from pliant.ops.sparse.tensor import SparseTensor
from pliant.ops.types import DeviceLike

__all__ = ["Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter", "is_lazy"]

Kind = TypeVar("Kind", bound=Tensor)


@functools.cache
def _sparse_kind(cls: type[Kind]) -> type[Kind]:
    return type(cls.__name__, (cls, SparseTensor), {"__slots__": (), "__module__": cls.__module__})


def _sharing(cls: type[Kind], data: Tensor | None, requires_grad: bool) -> Kind:
    """An instance of `cls`, without history, over the memory of `data`."""
    source = zeros(0) if data is None else expect_tensor(cls.__name__, data, "data")
    if isinstance(source, SparseTensor):
        tensor = object.__new__(cls if issubclass(cls, SparseTensor) else _sparse_kind(cls))  # type: ignore[arg-type]
        SparseTensor.__init__(tensor, source._entries.detach(), source._pattern)
    elif source._is_wrapper:
        raise TypeError(f"{cls.__name__}: the data cannot be jagged; pass its values()")
    else:
        source = current(source.detach())
        tensor = object.__new__(cls)
        tensor._initialize(source._data, source._storage)
        tensor._view = source._view
    tensor.requires_grad_(requires_grad)
    return tensor


class Parameter(Tensor):
    """A leaf tensor that a module lists among its `parameters()`. It shares the memory of `data`."""

    __slots__ = ()

    data: Tensor
    grad: Tensor | None

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        return _sharing(cls, data, requires_grad)

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        pass

    def __copy__(self) -> Parameter:
        return self._over(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Parameter:
        return self._over(self.detach().clone())

    def _over(self, data: Tensor) -> Parameter:
        """A parameter with this one's class and attributes, over the memory of `data`."""
        duplicate = _sharing(type(self), data, self.requires_grad)
        vars(duplicate).update(vars(self))
        return duplicate

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return Parameter, (self.detach(), self.requires_grad), vars(self) or None

    def __repr__(self) -> str:
        return "Parameter containing:\n" + super().__repr__()


class Buffer(Tensor):
    """A tensor that a module lists among its `buffers()`, and in its state dict if it is `persistent`."""

    __slots__ = ()

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        return _sharing(cls, data, data is not None and data.requires_grad)

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent


def _set_as_empty_vector(name: str) -> property:
    """The property of that name, for a lazy tensor. Assigning it reads the shape, which only an ordinary one has."""

    def assign(self: UninitializedTensorMixin, value: object) -> None:
        kind = type(self)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]
        try:
            setattr(self, name, value)
        finally:
            self.__class__ = kind

    return property(getattr(Tensor, name).fget, assign)


class UninitializedTensorMixin(Tensor):
    """A tensor that has a dtype, and gets its shape from `materialize`. Until then it cannot be computed with."""

    __slots__ = ()

    cls_to_become: ClassVar[type[Tensor]]

    def __new__(cls, requires_grad: bool, device: DeviceLike, dtype: DType | None) -> Self:
        tensor = _sharing(cls.cls_to_become, pliant.zeros(0, device=device, dtype=dtype), requires_grad)
        tensor.__class__ = cls
        return tensor  # type: ignore[return-value]

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def materialize(self, shape: Sequence[int], device: DeviceLike = None, dtype: DType | None = None) -> None:
        """Turn this very object into an ordinary tensor, of zeros, so that whatever holds it sees the change."""
        self.data = pliant.zeros(tuple(shape), device=device or self.device, dtype=dtype or self.dtype)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]

    def _refuse(self, error: type[Exception]) -> NoReturn:
        raise error(f"an {type(self).__name__} has no shape yet; call its module on an input, or load a state dict")

    @property
    def shape(self) -> Size:
        """Raises."""
        self._refuse(RuntimeError)

    def numel(self) -> int:
        """Raises."""
        self._refuse(ValueError)

    data, requires_grad = _set_as_empty_vector("data"), _set_as_empty_vector("requires_grad")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Choose whether the tensor that this becomes has gradients."""
        self.requires_grad = requires_grad
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Another tensor without a shape, with the dtype and the device that are asked for."""
        converted = self._alias().to(*args, **kwargs)
        duplicate = type(self)(self.requires_grad, converted.device, converted.dtype)
        vars(duplicate).update(vars(self))
        return duplicate

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return type(self), (self.requires_grad, self.device, self.dtype), vars(self) or None

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.to()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    """A parameter whose shape a lazy module will take from its first input."""

    __slots__ = ()

    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: DeviceLike = None, dtype: DType | None = None) -> Self:
        return super().__new__(cls, requires_grad, device, dtype)


class UninitializedBuffer(UninitializedTensorMixin, Buffer):
    """A buffer whose shape a lazy module will take from its first input."""

    __slots__ = ()

    cls_to_become = Tensor

    def __new__(
        cls, requires_grad: bool = False, device: DeviceLike = None, dtype: DType | None = None, persistent: bool = True
    ) -> Self:
        buffer = super().__new__(cls, requires_grad, device, dtype)
        buffer.persistent = persistent
        return buffer


def is_lazy(param: object) -> bool:
    """Whether `param` is a parameter or buffer that has no shape yet."""
    return isinstance(param, UninitializedTensorMixin)
