"""Numbers that an op stores in a tensor. Unlike the operands of arithmetic, they must fit its dtype."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from pliant.core.dtypes import BOOLEAN, INTEGER, DType, float_limits, int64
from pliant.core.number import SymFloat
from pliant.core.tensor import Tensor
from pliant.ops.promotion import Operand, as_tensor_of, common_dtype
from pliant.sizes import SymInt, require, shown


@functools.cache
def limits_of(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest finite value of a dtype, or of the parts of a complex one."""
    if dtype.is_inexact:
        largest = float(float_limits(dtype).max)
        return -largest, largest
    if dtype.kind == BOOLEAN:
        return 0, 1
    limits = np.iinfo(dtype.numpy)
    return int(limits.min), int(limits.max)


def require_fit(op: str, value: Operand, dtype: DType) -> None:
    """Check that a real number does not overflow `dtype`. Any other operand passes.

    A symbolic number is checked only against an integer dtype, where it would wrap around instead of becoming infinite.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (int, float):
        if dtype.kind == BOOLEAN or (dtype.is_inexact and not abs(value) < math.inf):
            return
    elif dtype.kind != INTEGER or not _may_overflow(value, dtype):
        return
    lowest, highest = limits_of(dtype)
    if not dtype.is_signed and isinstance(value, int):
        # An unsigned dtype takes a negative integer as its two's complement.
        lowest = -highest
    fits = (value >= lowest) & (value <= highest if dtype.is_inexact else value < highest + 1)
    if fits is not True:
        template = f"{op}: the value {{}} cannot be converted to {dtype} without overflow; use a wider dtype"
        require(fits, template, value)


def _may_overflow(value: Operand, dtype: DType) -> bool:
    """Whether `value` is a symbolic number that may lie outside an integer dtype."""
    return dtype is not int64 if type(value) is SymInt else isinstance(value, SymFloat) and isinstance(value, float)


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
