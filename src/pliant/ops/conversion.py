"""Turn a tensor into other dtypes, Python values and NumPy arrays."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.number import peek_array, read_array, read_number
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.ops.arguments import dtype_of, expect_tensor
from pliant.ops.attributes import numel
from pliant.ops.placing import moved
from pliant.ops.promotion import kind_of_number
from pliant.ops.types import DeviceLike, DTypeLike
from pliant.primitives.elementwise import cast, convert
from pliant.primitives.views import reshape
from pliant.sizes import require

TYPE_NAMES = {
    dtypes.bool: "Bool",
    dtypes.uint8: "Byte",
    dtypes.uint16: "UInt16",
    dtypes.uint32: "UInt32",
    dtypes.uint64: "UInt64",
    dtypes.int8: "Char",
    dtypes.int16: "Short",
    dtypes.int32: "Int",
    dtypes.int64: "Long",
    dtypes.float16: "Half",
    dtypes.bfloat16: "BFloat16",
    dtypes.float32: "Float",
    dtypes.float64: "Double",
    dtypes.complex64: "ComplexFloat",
    dtypes.complex128: "ComplexDouble",
    **{dtype: name.capitalize() for name, dtype in dtypes.BY_NAME.items() if name.startswith("float8")},
}


def target_of(
    *target: object,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    non_blocking: object = False,
    copy: object = False,
) -> tuple[DeviceLike, DType | None, builtins.bool]:
    """The device and the dtype, if any, that the arguments of `to` ask for, and whether they ask for a copy."""
    flags = [value for value in target if isinstance(value, builtins.bool)]
    for value in target[: len(target) - len(flags)]:
        if isinstance(value, Tensor):
            device, dtype = value.device, value.dtype
        elif isinstance(value, DType | builtins.type):
            dtype = value
        else:
            device = value  # type: ignore[assignment]
    return device, dtype_of("to", dtype), builtins.bool(copy) or flags[1:] == [True]


def to(
    self: Tensor,
    *target: object,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    non_blocking: builtins.bool = False,
    copy: builtins.bool = False,
) -> Tensor:
    """This tensor with another dtype or device, given as such or by a tensor that has them."""
    device, dtype, copy = target_of(*target, dtype=dtype, device=device, copy=copy)
    source, dtype = moved("to", self, device), dtype or self.dtype
    return cast(source, dtype=dtype) if copy else convert(source, dtype)


def type_as(self: Tensor, other: Tensor) -> Tensor:
    """This tensor with the dtype of `other`, and on the GPU if that is."""
    is_cuda = expect_tensor("type_as", other, "other").is_cuda
    return convert(moved("type_as", self, other.device) if is_cuda or self.is_cuda else self, other.dtype)


def type(self: Tensor, dtype: DTypeLike | str = None, non_blocking: builtins.bool = False) -> Tensor | str:
    """The name of this tensor's type, such as "pliant.FloatTensor". Given a dtype, a type or a name, `to` that."""
    if dtype is None:
        return f"pliant.{'cuda.' if self.is_cuda else ''}{TYPE_NAMES[self.dtype]}Tensor"
    if isinstance(dtype, str):
        named = {f"{name}Tensor": known for known, name in TYPE_NAMES.items()}
        if dtype.rpartition(".")[2] in named and (self.is_cuda or ".cuda." in dtype):
            self, dtype = moved("type", self, "cuda" if ".cuda." in dtype else "cpu"), dtype.replace(".cuda.", ".")
        dtype = named.get(dtype.partition(".")[2], dtype)
    return convert(self, dtype_of("type", getattr(dtype, "dtype", dtype), self.dtype))


def _converter(dtype: DType) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return convert(self, dtype)

    method.__doc__ = f"This tensor as {dtype.name}."
    return method


def item(self: Tensor) -> Any:
    """The value of a tensor of one element, as a Python number. In compiled code the number stays symbolic."""
    dense = self._unwrap()
    if dense.ndim:
        template = "item: a tensor of shape {} cannot be converted to a number; it must have exactly one element"
        require(dense.shape.numel() == 1, template, tuple(self.shape))
        dense = reshape(dense, shape=())
    return read_number(dense)


def tolist(self: Tensor) -> object:
    """The elements as nested lists of Python numbers."""
    array = None if self._is_wrapper else peek_array(self)
    if array is not None:
        return array.tolist()
    return [tolist(entry) for entry in self.unbind()] if self.ndim else item(self)


def numpy(self: Tensor, *, force: builtins.bool = False) -> np.ndarray:
    """A NumPy array that shares this tensor's memory."""
    if self._is_wrapper:
        raise RuntimeError("numpy: an array cannot be jagged; call values(), to_padded() or unbind() first")
    if self.requires_grad and state.grad_enabled and not force:
        raise RuntimeError("numpy: can't call numpy() on a tensor that requires grad; use detach().numpy() instead")
    if self.is_cuda:
        if not force:
            raise TypeError("numpy: can't convert a cuda tensor to NumPy; use cpu() to copy it to the host first")
        return read_array(self)
    return self._storage.lend(read_array(self))


def __array__(self: Tensor, dtype: np.dtype | None = None, copy: builtins.bool | None = None) -> np.ndarray:
    return np.array(numpy(self), dtype, copy=copy)


def __bool__(self: Tensor) -> builtins.bool:
    template = "the boolean value of a tensor of shape {} is ambiguous; use any() or all()"
    require(numel(self) == 1, template, tuple(self.shape))
    return builtins.bool(item(convert(self, dtypes.bool)))


def __int__(self: Tensor) -> builtins.int:
    return builtins.int(item(self))


def __float__(self: Tensor) -> builtins.float:
    return builtins.float(item(self))


def __complex__(self: Tensor) -> complex:
    return complex(item(self))


def __index__(self: Tensor) -> builtins.int:
    if self.dtype.is_inexact or numel(self) != 1:
        raise TypeError(f"only an integer tensor of one element can be an index, not {self.dtype} {tuple(self.shape)}")
    return builtins.int(item(self))


def __len__(self: Tensor) -> builtins.int:
    if not self.ndim:
        raise TypeError("len() of a 0-d tensor")
    return operator.index(self.shape[0])


def __iter__(self: Tensor) -> Iterator[Tensor]:
    if not self.ndim:
        raise TypeError("iteration over a 0-d tensor")
    return iter(self.unbind())


def __reversed__(self: Tensor) -> Tensor:
    return self.flip(0) if self.ndim else self


def __contains__(self: Tensor, element: object) -> builtins.bool:
    if not isinstance(element, Tensor) and kind_of_number(element) is None:
        raise RuntimeError(f"'in' looks for a tensor or a number in a tensor, not {element.__class__.__name__}")
    return builtins.bool(self.eq(element).any())


bool = _converter(dtypes.bool)
byte = _converter(dtypes.uint8)
char = _converter(dtypes.int8)
short = _converter(dtypes.int16)
int = _converter(dtypes.int32)
long = _converter(dtypes.int64)
half = _converter(dtypes.float16)
bfloat16 = _converter(dtypes.bfloat16)
float = _converter(dtypes.float32)
double = _converter(dtypes.float64)
cfloat = _converter(dtypes.complex64)
cdouble = _converter(dtypes.complex128)
