"""Matrix products."""

from __future__ import annotations

from pliant.core import dtypes
from pliant.core.dtypes import computation_dtype
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.promotion import broadcast_into, broadcast_shape, refuse_kinds
from pliant.primitives import products as primitive
from pliant.primitives.elementwise import convert
from pliant.sizes import require, require_equal

__all__ = ["matmul"]


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and for batch dimensions."""
    left, right = expect_tensor("matmul", input), expect_tensor("matmul", other, "other")
    shapes = tuple(left.shape), tuple(right.shape)
    require(
        left.ndim > 0 and right.ndim > 0, "matmul: both operands need a dimension, but have shapes {} and {}", *shapes
    )
    if left.dtype is not right.dtype:
        raise RuntimeError(f"matmul: the operands have dtypes {left.dtype} and {right.dtype}; convert one with .to()")
    refuse_kinds("matmul", left.dtype, dtypes.BOOLEAN)
    left = left.unsqueeze(0) if left.ndim == 1 else left
    right = right.unsqueeze(1) if right.ndim == 1 else right
    template = (
        "matmul: shapes {} and {} cannot be multiplied; the last size of the first must equal the rows of the second"
    )
    require_equal(left.shape[-1], right.shape[-2], template, *shapes)
    left, right = (convert(operand, computation_dtype(input.dtype)) for operand in (left, right))
    if right.ndim > 2:
        batch = broadcast_shape("matmul", left.shape[:-2], right.shape[:-2])
        left, right = (broadcast_into("matmul", x, (*batch, *x.shape[-2:])) for x in (left, right))
    result = convert(primitive.matmul(left, right), input.dtype)
    result = result.squeeze(-2) if input.ndim == 1 else result
    return result.squeeze(-1) if other.ndim == 1 else result
