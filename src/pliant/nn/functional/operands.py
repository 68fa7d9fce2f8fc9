"""Check and widen the operands of the functions in this package."""

from __future__ import annotations

from collections.abc import Collection

from pliant.core.dtypes import DType, computation_dtype, int64, uint16, uint32, uint64
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.promotion import promote
from pliant.primitives.elementwise import convert
from pliant.sizes import shown


def _expect_float(op: str, dtype: DType) -> None:
    if not dtype.is_floating_point:
        raise NotImplementedError(f"{op}: not implemented for {dtype}; convert the input with .float() first")


def as_float(op: str, input: Tensor) -> Tensor:
    """A floating-point tensor in the dtype to compute in."""
    _expect_float(op, expect_tensor(op, input).dtype)
    return convert(input, computation_dtype(input.dtype))


def as_float_or_complex(op: str, input: Tensor) -> Tensor:
    """Like `as_float`, for an op that also takes complex values."""
    return input if expect_tensor(op, input).dtype.is_complex else as_float(op, input)


def floats(op: str, *tensors: Tensor) -> tuple[list[Tensor], DType]:
    """The tensors in the floating-point dtype to compute in, and the dtype that the result should have."""
    widened, dtype = promote(op, *[expect_tensor(op, tensor) for tensor in tensors])
    _expect_float(op, dtype)
    return widened, dtype


def inexact_operands(op: str, *tensors: Tensor) -> tuple[list[Tensor], DType]:
    """Like `floats`, for an op that also takes integers and complex values, and whose result is real."""
    widened, dtype = promote(op, *[expect_tensor(op, tensor) for tensor in tensors], to_inexact=True)
    return widened, dtype.to_real()


def matching(op: str, name: str, tensor: Tensor, dtype: DType) -> Tensor:
    """A tensor that must have the input's `dtype`, in the dtype to compute in."""
    if expect_tensor(op, tensor, name).dtype is not dtype:
        raise RuntimeError(
            f"{op}: '{name}' has dtype {tensor.dtype}, but the input has {dtype}; convert one with .to()"
        )
    return convert(tensor, computation_dtype(dtype))


def as_indices(op: str, name: str, tensor: Tensor, also: DType | None = None) -> Tensor:
    """Indices as int64. PyTorch lets some ops take one narrower dtype, which is `also`.

    Data sets store token ids in the wider unsigned dtypes, so every op takes those.
    """
    if expect_tensor(op, tensor, name).dtype not in (int64, also, uint16, uint32, uint64):
        raise RuntimeError(f"{op}: '{name}' must hold int64 indices, not {tensor.dtype}; convert it with .long()")
    return convert(tensor, int64)


def expect_choice(
    op: str, name: str, value: object, choices: Collection[object], error: type[Exception] = ValueError
) -> None:
    """Check that an argument is one of a few choices."""
    if value not in choices:
        raise error(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def expect_rank(
    op: str, name: str, tensor: Tensor, lowest: int, highest: int | None = None, error: type[Exception] = RuntimeError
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
