"""Numbers that an op stores in a tensor. Unlike the operands of arithmetic, they must fit its dtype."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from pliant.core.dtypes import BOOLEAN, DType, float64, float_limits, int64
from pliant.core.number import SymFloat
from pliant.core.tensor import Tensor
from pliant.ops.promotion import Operand, as_tensor_of, common_dtype
from pliant.primitives.checks import ensure
from pliant.sizes import SymInt, require, shown


@functools.cache
def limits_of(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value of a dtype, or of the parts of a complex one."""
    if dtype.is_inexact:
        largest = float(float_limits(dtype).max)
        return -largest, largest
    if dtype.kind == BOOLEAN:
        return 0, 1
    limits = np.iinfo(dtype.numpy)
    return int(limits.min), int(limits.max)


def require_fit(op: str, value: Any, dtype: DType) -> None:
    """Check that a real number does not overflow `dtype`. Any other operand passes."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (int, float):
        if dtype.kind == BOOLEAN or (dtype.is_inexact and not abs(value) < math.inf):
            return
    elif not _may_overflow(value, dtype):
        return
    lowest, highest = limits_of(dtype)
    template = f"{op}: the value {{}} cannot be converted to {dtype} without overflow; use a wider dtype"
    if isinstance(value, SymFloat) and dtype.is_inexact:
        size = abs(value.tensor)
        ensure(~((size > highest) & (size < math.inf)), template, value.tensor)
        return
    if not dtype.is_signed and isinstance(value, int):
        # An unsigned dtype takes a negative integer as its two's complement.
        lowest = -highest
    fits = (value >= lowest) & (value <= highest if dtype.is_inexact else value < highest + 1)
    if fits is not True:
        require(fits, template, value)


def _may_overflow(value: Operand, dtype: DType) -> bool:
    """Whether `value` is a symbolic number that may lie outside `dtype`."""
    if type(value) is SymInt:
        return dtype.kind != BOOLEAN and limits_of(dtype)[1] < limits_of(int64)[1]
    is_real = isinstance(value, SymFloat) and isinstance(value, float)
    return is_real and dtype.kind != BOOLEAN and dtype.to_real() is not float64


def scalar_tensor_of(op: str, value: Operand, dtype: DType) -> Tensor:
    """A value to fill with, which is a 0-d tensor or a number that `dtype` can hold, as a 0-d tensor."""
    common_dtype(op, value)
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"{op}: the value must be a number or a 0-d tensor, not of shape {shown(value.shape)}")
    require_fit(op, value, dtype)
    return as_tensor_of(value, dtype)


def assigned_value(op: str, value: Operand, dtype: DType) -> Tensor:
    """A tensor of any shape, or a number, as `dtype`. A number may round to infinity, but may not wrap around."""
    if not dtype.is_inexact:
        require_fit(op, value, dtype)
    return as_tensor_of(value, dtype)
