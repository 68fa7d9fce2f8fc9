"""Questions about dtypes, PyTorch's other names for them, and mathematical constants."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from math import e, inf, nan, pi

import numpy as np

from pliant.core import dtypes
from pliant.core.dtypes import DType, can_cast
from pliant.core.tensor import Tensor
from pliant.ops.arguments import dtype_of
from pliant.ops.promotion import Operand, common_dtype
from pliant.ops.types import DTypeLike

__all__ = [
    "can_cast",
    "cdouble",
    "cfloat",
    "double",
    "e",
    "finfo",
    "float",
    "half",
    "iinfo",
    "inf",
    "int",
    "is_tensor",
    "long",
    "nan",
    "newaxis",
    "pi",
    "result_type",
    "short",
]


@dataclass(init=False)
class finfo:
    """The limits of a floating-point dtype, or of the parts of a complex one."""

    resolution: builtins.float
    min: builtins.float
    max: builtins.float
    eps: builtins.float
    smallest_normal: builtins.float
    tiny: builtins.float
    bits: builtins.int
    dtype: str

    def __init__(self, type: DTypeLike = None) -> None:
        dtype = dtype_of("finfo", type, dtypes.get_default_dtype()).to_real()
        if not dtype.is_floating_point:
            raise TypeError(f"finfo: expected a floating-point or complex dtype, not {dtype}; use iinfo for integers")
        limits = dtypes.float_limits(dtype)
        self.min, self.max, self.eps, self.tiny = map(builtins.float, (limits.min, limits.max, limits.eps, limits.tiny))
        self.smallest_normal = self.tiny
        self.resolution = 10.0 ** -builtins.int(limits.precision)
        self.bits, self.dtype = 8 * dtype.itemsize, dtype.name


@dataclass(init=False)
class iinfo:
    """The limits of an integer dtype."""

    min: builtins.int
    max: builtins.int
    bits: builtins.int
    dtype: str

    def __init__(self, type: DTypeLike) -> None:
        dtype = dtype_of("iinfo", type, dtypes.get_default_dtype())
        if dtype.kind != dtypes.INTEGER:
            raise TypeError(f"iinfo: expected an integer dtype, not {dtype}; use finfo for floats")
        limits = np.iinfo(dtype.numpy)
        self.min, self.max, self.bits, self.dtype = limits.min, limits.max, limits.bits, dtype.name


def result_type(tensor: Operand, other: Operand) -> DType:
    """The dtype of the sum of two tensors or numbers."""
    return common_dtype("result_type", tensor, other)


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


short, int, long = dtypes.int16, dtypes.int32, dtypes.int64
half, float, double = dtypes.float16, dtypes.float32, dtypes.float64
cfloat, cdouble = dtypes.complex64, dtypes.complex128
newaxis = None
