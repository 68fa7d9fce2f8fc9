"""The matrix product."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from pliant import scalar
from pliant.core.blas import single_threaded_blas
from pliant.core.contract import Conditions, Signature, same_sizes
from pliant.core.primitive import Index, Operand, Primitive, TensorType
from pliant.core.tensor import Tensor
from pliant.primitives.elementwise import conjugate
from pliant.primitives.views import permute, reshape
from pliant.scalar import Element
from pliant.sizes.expression import Symbol

# Below this many multiplications BLAS stays on one thread by itself.
_THREADED_WORK = 8192


def swap_last(x: Tensor) -> Tensor:
    """`x` with its last two axes exchanged."""
    return permute(x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix, with all axes but the last merged."""
    return x if x.ndim == 2 else reshape(x, shape=(math.prod(x.shape[:-1]), x.shape[-1]))


def _for_blas(matrices: np.ndarray) -> np.ndarray:
    """`matrices`, copied only if BLAS could not read them: NumPy's own loop is a hundred times slower."""
    steps = sorted(stride for stride, size in zip(matrices.strides[-2:], matrices.shape[-2:]) if size > 1)
    is_readable = not steps or (steps[0] == matrices.itemsize and len(set(steps)) == len(steps))
    return matrices if is_readable else np.ascontiguousarray(matrices)


class Matmul(Primitive):
    """`[..., M, K] @ [..., K, N]` with equal batch axes, or `[..., M, K] @ [K, N]`. Never on 16-bit floats."""

    signature = Signature("TT")
    jagged_rule = "matmul"

    def requires(self, left: TensorType, right: TensorType) -> Conditions:
        yield len(left.shape) >= 2 and len(right.shape) >= 2
        batch = left.shape[:-2] if len(right.shape) > 2 else ()
        yield from same_sizes((*batch, left.shape[-1]), right.shape[:-1])

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        return TensorType((*left.shape[:-1], right.shape[-1]), left.dtype)

    def evaluate(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        shape = (*left.shape[:-1], right.shape[-1])
        if right.ndim == 2:
            left = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        if left.size * shape[-1] < _THREADED_WORK:
            return np.matmul(left, right).reshape(shape)
        with single_threaded_blas():
            return np.matmul(_for_blas(left), _for_blas(right)).reshape(shape)

    def reads(self, position: int, count: int) -> Collection[int]:
        return (1 - position,)

    def derivative(self, position: int, grad: Tensor, result: TensorType, left: Tensor, right: Tensor) -> Tensor:
        if position == 0:
            return matmul(grad, swap_last(conjugate(right)))
        if len(right.shape) == 2:
            left, grad = as_rows(left), as_rows(grad)
        return matmul(swap_last(conjugate(left)), grad)

    def has_element(self, left: TensorType, right: TensorType) -> bool:
        # Floating-point products run on the backend's tiled routine.
        return not left.dtype.is_inexact

    def element(self, index: Index, left: Operand, right: Operand) -> Element:
        inner = Symbol("k", 0, left.shape[-1] - 1)
        term = left[(*index[:-1], inner)] * right[(*index[: len(right.shape) - 2], inner, index[-1])]
        return scalar.reduce_over("add", inner, term)


matmul = Matmul("matmul")
