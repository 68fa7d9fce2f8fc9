"""In-place forms of ops: compute the result as usual, then write it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import ml_dtypes

from pliant.autograd.mutation import write
from pliant.core.dtypes import BOOLEAN, DType, can_cast
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.ops.arguments import require_shape
from pliant.ops.promotion import Operand, as_tensor_of, broadcast_into, common_dtype
from pliant.primitives.elementwise import convert, copy

Function = TypeVar("Function", bound=Callable[..., Any])


def has_in_place_form(function: Function) -> Function:
    """Mark an op `f` so that tensors get the method `f_`."""
    function.has_in_place_form = True  # type: ignore[attr-defined]
    return function


def store(op: str, target: Tensor, result: Tensor) -> Tensor:
    """Write the result of `op` into `target`, which keeps its shape and dtype."""
    if not can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"{op}: the result type {result.dtype} can't be cast to the output type {target.dtype}")
    require_shape(target.shape, result.shape, op + ": the output's shape {} doesn't match the result's shape {}")
    write(target, convert(result, target.dtype), op)
    return target


def in_place(function: Callable[..., Tensor], name: str | None = None) -> Callable[..., Tensor]:
    """The in-place form of `function`, which writes its result into its first argument."""
    op = (name or function.__name__) + "_"

    @functools.wraps(function)
    def form(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        operands = [value for value in (input, *args, *kwargs.values()) if isinstance(value, Tensor)]
        if not (state.grad_enabled and any(operand.requires_grad for operand in operands)):
            return store(op, input, function(input, *args, **kwargs))
        # The derivative may read the old elements, which the write is about to destroy.
        old = copy(input)
        return store(op, input, function(old, *(old if value is input else value for value in args), **kwargs))

    form.__name__ = form.__qualname__ = op
    form.__doc__ = f"The in-place form of `{op[:-1]}`."
    return form


def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Copy the elements of `src` into this tensor, broadcasting and converting them."""
    common_dtype("copy_", src)
    write(self, broadcast_into("copy_", as_tensor_of(src, self.dtype), self.shape))
    return self


def scalar_tensor_of(op: str, value: Operand, dtype: DType) -> Tensor:
    """A value to fill with, which is a 0-d tensor or a number that `dtype` can hold, as a 0-d tensor."""
    common_dtype(op, value)
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"{op}: the value must be a number or a 0-d tensor, not of shape {tuple(value.shape)}")
    if type(value) in (int, float) and _overflows(value, dtype):
        raise RuntimeError(
            f"{op}: the value {value} cannot be converted to {dtype} without overflow; use a wider dtype"
        )
    return as_tensor_of(value, dtype)


def _overflows(value: float, dtype: DType) -> bool:
    if dtype.is_inexact:
        return float(ml_dtypes.finfo(dtype.numpy).max) < abs(value) < math.inf
    if dtype.kind == BOOLEAN:
        return False
    # An unsigned dtype takes a negative integer as its two's complement.
    limit = 2 ** (8 * dtype.itemsize - dtype.is_signed)
    return not -limit + (not dtype.is_signed) <= value < limit


def fill_(self: Tensor, value: Operand) -> Tensor:
    """Set every element to a number, or to the value of a 0-d tensor."""
    filler = scalar_tensor_of("fill_", value, self.dtype)
    write(self, broadcast_into("fill_", filler, self.shape), "fill_", allow_overlap=True)
    return self


def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return fill_(self, 0)
