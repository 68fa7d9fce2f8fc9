"""Check and widen the operands of the functions in this package."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from pliant.core.dtypes import DType, computation_dtype
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.promotion import promote
from pliant.primitives.elementwise import convert
from pliant.sizes import shown


def floats(op: str, *tensors: Tensor) -> tuple[list[Tensor], DType]:
    """The tensors in the floating-point dtype to compute in, and the dtype that the result should have."""
    widened, dtype = promote(op, *(expect_tensor(op, tensor) for tensor in tensors))
    if not dtype.is_floating_point:
        raise NotImplementedError(f"{op}: not implemented for {dtype}; convert the input with .float() first")
    return widened, dtype


def inexact_operands(op: str, *tensors: Tensor) -> tuple[list[Tensor], DType]:
    """Like `floats`, for an op that also takes integers and complex values, and whose result is real."""
    widened, dtype = promote(op, *(expect_tensor(op, tensor) for tensor in tensors), to_inexact=True)
    return widened, dtype.to_real()


def as_float(op: str, input: Tensor) -> Tensor:
    """A floating-point tensor in the dtype to compute in."""
    return floats(op, input)[0][0]


def matching(op: str, name: str, tensor: Tensor, dtype: DType) -> Tensor:
    """A tensor that goes with an input of `dtype`, in the dtype to compute in. It may be in that one already."""
    wide = computation_dtype(dtype)
    if expect_tensor(op, tensor, name).dtype not in (dtype, wide):
        raise RuntimeError(
            f"{op}: '{name}' has dtype {tensor.dtype}, but the input has {dtype}; convert one with .to()"
        )
    return convert(tensor, wide)


def expect_choice(op: str, name: str, value: Any, choices: Collection[Any], error: Any = ValueError) -> None:
    """Check that an argument is one of a few choices."""
    if value not in choices:
        raise error(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def expect_rank(
    op: str, name: str, tensor: Tensor, lowest: int, highest: int | None = None, error: Any = RuntimeError
) -> None:
    """Check that a tensor has from `lowest` to `highest` dimensions. `None` sets no upper limit."""
    rank = expect_tensor(op, tensor, name).ndim
    if rank < lowest or (highest is not None and rank > highest):
        wanted = f"at least {lowest}" if highest is None else lowest if lowest == highest else f"{lowest} to {highest}"
        raise error(f"{op}: '{name}' must have {wanted} dimensions, but has shape {shown(tensor.shape)}")


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along `axis` of a tensor with `rank` dimensions."""
    trailing = rank - 1 - axis
    return vector.reshape(vector.shape[0], *(1,) * trailing) if trailing else vector
