"""What distributions, and users' own, are written with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import pliant
from pliant.autograd.grad_mode import enable_grad
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.ops.promotion import as_tensor_of, common_dtype, inexact, kind_of_number
from pliant.ops.types import DeviceLike

__all__ = [
    "broadcast_all",
    "clamp_probs",
    "lazy_property",
    "logits_to_probs",
    "probs_to_logits",
    "tril_matrix_to_vec",
    "vec_to_tril_matrix",
]

Value = TypeVar("Value")
# A parameter as a user gives it.
Real = Tensor | float
Shape = Sequence[int]

euler_constant = 0.5772156649015329


class lazy_property(Generic[Value]):
    """A property that is computed once. It records its history even under `no_grad`, for later readers to use."""

    def __init__(self, wrapped: Callable[..., Value]) -> None:
        self.wrapped, self.__doc__ = wrapped, wrapped.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        with enable_grad():
            value = self.wrapped(instance)
        setattr(instance, self.wrapped.__name__, value)
        return value

    if TYPE_CHECKING:

        def __set__(self, instance: object, value: Value) -> None: ...


def broadcast_all(*values: Real) -> tuple[Tensor, ...]:
    """Tensors and numbers as tensors of one shape. A number takes the floating-point dtype of the tensors."""
    for value in values:
        if not isinstance(value, Tensor) and kind_of_number(value) is None:
            raise ValueError(f"a parameter must be a tensor or a number, not a {type(value).__name__}; use tensor()")
    dtype = inexact(common_dtype("broadcast_all", *values))
    return pliant.broadcast_tensors(*(x if isinstance(x, Tensor) else as_tensor_of(x, dtype) for x in values))


def floating(*values: Real) -> tuple[Tensor, ...]:
    """`broadcast_all`, with tensors of integers converted too."""
    tensors = broadcast_all(*values)
    dtype = inexact(common_dtype("broadcast_all", *tensors))
    return tuple(tensor if tensor.dtype.is_inexact else tensor.to(dtype) for tensor in tensors)


def only_one(owner: object, **choices: Value | None) -> tuple[str, Value]:
    """The name and the value of the one argument that was given."""
    given = [(name, value) for name, value in choices.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"{type(owner).__name__}: give exactly one of {' and '.join(choices)}")
    return given[0]


def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    """The sum over the last `dim` dimensions."""
    return value.sum(tuple(range(-dim, 0))) if dim else value


def _standard_normal(shape: Shape, dtype: DType | None, device: DeviceLike) -> Tensor:
    return pliant.randn(tuple(shape), dtype=dtype, device=device)


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities with those of 0 and 1 moved just inside that range, so that their logarithms are finite."""
    margin = pliant.finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """Probabilities from log-odds, or from log-probabilities along the last dimension."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The inverse of `logits_to_probs`, after `clamp_probs`."""
    return clamp_probs(probs).logit() if is_binary else clamp_probs(probs).log()


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, exact for large `x` too."""
    return x.logaddexp(x.new_zeros(()))


def weighted(weight: Tensor, logarithm: Tensor) -> Tensor:
    """`weight * logarithm`, which is zero for a weight of zero even if the logarithm is not finite."""
    return weight * logarithm.where((weight != 0) | logarithm.isfinite(), 0)


def log_beta(first: Tensor, second: Tensor) -> Tensor:
    """The logarithm of the beta function."""
    return first.lgamma() + second.lgamma() - (first + second).lgamma()


def diagonal_of(matrix: Tensor) -> Tensor:
    """The diagonal of each matrix of a batch."""
    return matrix.diagonal(0, -2, -1)


def _triangle(side: int, diag: int) -> Tensor:
    return pliant.ones(side, side, dtype=pliant.bool).tril(diag)


def triangle_side(count: int, diag: int) -> int:
    """The side of the square matrix that has `count` elements on and below diagonal `diag`."""
    for side in range(max(-diag, 0), math.isqrt(2 * count) + abs(diag) + 2):
        if sum(min(max(row + diag + 1, 0), side) for row in range(side)) == count:
            return side
    raise ValueError(f"no square matrix has {count} elements on and below its diagonal {diag}")


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The elements on and below diagonal `diag`, row by row."""
    return mat[..., _triangle(mat.shape[-1], diag)]


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros above."""
    side = triangle_side(int(vec.shape[-1]), diag)
    is_kept = _triangle(side, diag)
    positions = (is_kept.flatten().cumsum(0) * is_kept.flatten()).reshape(side, side)
    return pliant.nn.functional.pad(vec, (1, 0))[..., positions]
