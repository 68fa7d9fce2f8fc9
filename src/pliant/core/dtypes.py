"""Element types and PyTorch's rules for promoting them."""

from __future__ import annotations

import builtins
import functools
from typing import Any

import ml_dtypes
import numpy as np

# Kinds, in the order in which they promote.
BOOLEAN, INTEGER, FLOATING, COMPLEX = range(4)


class DType:
    """The type of a tensor's elements. There is one instance of each."""

    __slots__ = ("is_complex", "is_floating_point", "is_inexact", "is_signed", "itemsize", "kind", "name", "numpy")

    def __init__(self, numpy_type: Any, kind: int) -> None:
        self.numpy = np.dtype(numpy_type)
        self.name = self.numpy.name
        self.kind = kind
        self.itemsize = self.numpy.itemsize
        self.is_floating_point = kind == FLOATING
        self.is_complex = kind == COMPLEX
        self.is_inexact = kind >= FLOATING
        self.is_signed = self.numpy.kind not in "bu"
        BY_NUMPY[self.numpy] = self
        BY_NAME[self.name] = self

    def to_real(self) -> DType:
        """The dtype of this one's real part."""
        return {complex64: float32, complex128: float64}.get(self, self)

    def to_complex(self) -> DType:
        """The narrowest complex dtype that holds this one."""
        return complex128 if self in (float64, complex128) else complex64

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def __repr__(self) -> str:
        return f"pliant.{self.name}"


BY_NUMPY: dict[np.dtype, DType] = {}
BY_NAME: dict[str, DType] = {}

bool = DType(np.bool_, BOOLEAN)
uint8 = DType(np.uint8, INTEGER)
int8 = DType(np.int8, INTEGER)
int16 = DType(np.int16, INTEGER)
int32 = DType(np.int32, INTEGER)
int64 = DType(np.int64, INTEGER)
float16 = DType(np.float16, FLOATING)
bfloat16 = DType(ml_dtypes.bfloat16, FLOATING)
float32 = DType(np.float32, FLOATING)
float64 = DType(np.float64, FLOATING)
complex64 = DType(np.complex64, COMPLEX)
complex128 = DType(np.complex128, COMPLEX)

dtype = DType  # its public name, as in PyTorch

_default = float32


def _named(name: str) -> DType:
    return BY_NAME[name]


def get_default_dtype() -> DType:
    """The dtype that Python floats and the factories use."""
    return _default


def set_default_dtype(dtype: DType) -> None:
    """Choose the dtype that Python floats and the factories use."""
    global _default
    if not isinstance(dtype, DType) or not dtype.is_floating_point:
        raise TypeError(f"set_default_dtype: expected a floating-point dtype, got {dtype!r}")
    _default = dtype


def default_of(kind: int) -> DType:
    """The dtype that a Python number of this kind gets."""
    return (bool, int64, _default, _default.to_complex())[kind] if kind != FLOATING else _default


def from_numpy_dtype(numpy_dtype: np.dtype) -> DType:
    """The dtype that stands for a NumPy one."""
    if numpy_dtype not in BY_NUMPY:
        raise TypeError(f"NumPy's {numpy_dtype} has no Pliant dtype; convert it to one of {', '.join(BY_NAME)}")
    return BY_NUMPY[numpy_dtype]


def computation_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done: 16-bit floats are stored narrow and computed in float32."""
    return float32 if dtype is float16 or dtype is bfloat16 else dtype


@functools.cache
def promote_types(left: DType, right: DType) -> DType:
    """The narrowest dtype of the higher kind that can stand for both."""
    if left.kind < right.kind:
        left, right = right, left
    if left.is_complex:
        return complex128 if float64 in (left.to_real(), right.to_real()) else complex64
    if left is right or left.kind != right.kind:
        return left
    if left.is_floating_point and left.itemsize == right.itemsize:
        return float32
    return BY_NUMPY[np.promote_types(left.numpy, right.numpy)] if left.kind == INTEGER else max(left, right, key=_width)


def _width(dtype: DType) -> int:
    return dtype.itemsize


def can_cast(source: DType, target: DType) -> builtins.bool:
    """Whether a result of dtype `source` may be stored in a tensor of dtype `target`."""
    return source.kind <= target.kind
