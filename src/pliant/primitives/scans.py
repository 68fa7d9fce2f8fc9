"""Running totals along the middle axis of `[outer, length, inner]` tensors, which are never 16-bit floats.

The derivative of a linear recurrence is another one, run backwards. That of a running product is one too, and since
it never divides, derivatives of every order are right where factors are zero.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from pliant.core import dtypes
from pliant.core.contract import FLAG, Conditions, Signature, have_ranks, same_sizes
from pliant.core.primitive import RESULT, Primitive, TensorType
from pliant.core.tape import Gradients
from pliant.core.tensor import Tensor
from pliant.core.types import Number
from pliant.primitives.creation import full
from pliant.primitives.elementwise import conjugate
from pliant.primitives.views import concatenate, replaced, reshape, take_slice


def _accumulator(x: np.ndarray) -> np.dtype:
    """Double precision for inexact elements: rounding errors pile up along a scan, with no pairwise sums to help."""
    return np.promote_types(x.dtype, dtypes.float64.numpy) if x.dtype.kind in "fc" else x.dtype


def _ordered(x: np.ndarray, reverse: bool) -> np.ndarray:
    return x[:, ::-1] if reverse else x


def _doubling_reaches(x: np.ndarray) -> list[int]:
    """For a scan that NumPy lacks: each pass doubles how far back a total reaches, so Python runs only a few."""
    return [1 << step for step in range(max(x.shape[1] - 1, 0).bit_length())]


def shifted(x: Tensor, first: Number, reverse: bool = False) -> Tensor:
    """Each element replaced by the one that a scan meets just before it, or by `first` if there is none."""
    edge = full(shape=replaced(tuple(x.shape), 1, 1), value=first, dtype=x.dtype)
    joined = concatenate(x, edge, axis=1) if reverse else concatenate(edge, x, axis=1)
    return take_slice(joined, axis=1, start=int(reverse), length=x.shape[1], step=1)


def as_lines(x: Tensor, axis: int) -> Tensor:
    """`x` as `[outer, length, inner]`, with `axis` in the middle. A 0-d tensor is one line of one element."""
    shape = tuple(x.shape) or (1,)
    return reshape(x, shape=(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))


class Scan(Primitive):
    """Each element combined with all before it, or with `reverse` all after it."""

    signature = Signature("T", reverse=FLAG)
    jagged_rule = "scan"

    def __init__(self, name: str, combine: np.ufunc) -> None:
        super().__init__(name)
        self._combine = combine

    def requires(self, x: TensorType, *, reverse: bool) -> Conditions:
        yield have_ranks([x], 3)

    def infer(self, x: TensorType, *, reverse: bool) -> TensorType:
        return x

    def evaluate(self, x: np.ndarray, *, reverse: bool) -> np.ndarray:
        totals = self._combine.accumulate(_ordered(x, reverse), 1, _accumulator(x))
        return _ordered(totals, reverse).astype(x.dtype, copy=False)


class RunningSum(Scan):
    """The running sum."""

    def derivative(self, position: int, grad: Tensor, result: TensorType, x: TensorType, *, reverse: bool) -> Tensor:
        return running_sum(grad, reverse=not reverse)


class RunningProduct(Scan):
    """The running product."""

    def reads(self, position: int, count: int) -> Collection[int]:
        return (0, RESULT)

    def derivative(self, position: int, grad: Tensor, result: Tensor, x: Tensor, *, reverse: bool) -> Tensor:
        return _adjoint(x, grad, reverse) * conjugate(shifted(result, 1, reverse))


class RunningMaximum(Scan):
    """The running maximum, which is NaN from the first NaN on."""

    is_differentiable = False


class Recurrence(Primitive):
    """`result[i] = factors[i] * result[i - 1] + terms[i]`, from `result[0] = terms[0]`. Both have one type.

    A factor of zero restarts it, even after a total that is infinite or NaN.
    """

    signature = Signature("TT", reverse=FLAG)
    jagged_rule = "scan"

    def requires(self, factors: TensorType, terms: TensorType, *, reverse: bool) -> Conditions:
        yield have_ranks([factors], 3)
        yield from same_sizes(factors.shape, terms.shape)

    def infer(self, factors: TensorType, terms: TensorType, *, reverse: bool) -> TensorType:
        return terms

    def evaluate(self, factors: np.ndarray, terms: np.ndarray, *, reverse: bool) -> np.ndarray:
        products, totals = (_ordered(x, reverse).astype(_accumulator(x)) for x in (factors, terms))
        products[:, :1] = 0
        for reach in _doubling_reaches(terms):
            if not products.any():
                break
            totals[:, reach:] += _absorbing_product(products[:, reach:], totals[:, :-reach])
            products[:, reach:] = _absorbing_product(products[:, reach:], products[:, :-reach])
        return _ordered(totals, reverse).astype(terms.dtype, copy=False)

    def reads(self, position: int, count: int) -> Collection[int]:
        return (0, RESULT) if position == 0 else (0,)

    def backward(
        self,
        grads: Sequence[Tensor],
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        *,
        reverse: bool,
    ) -> Gradients:
        adjoint = _adjoint(inputs[0], grads[0], reverse)
        return adjoint * conjugate(shifted(results[0], 0, reverse)) if wanted[0] else None, adjoint


def _absorbing_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left * right`, where a zero on the left restarts, and a zero on the right beats a run that has overflowed."""
    product = left * right
    if np.isnan(product).any():
        product[(left == 0) | (np.isinf(left) & (right == 0))] = 0
    return product


def _adjoint(factors: Tensor, grad: Tensor, reverse: bool) -> Tensor:
    """The gradient of each running total, counting its effect on all later ones."""
    return recurrence(conjugate(shifted(factors, 0, not reverse)), grad, reverse=not reverse)


running_sum = RunningSum("running_sum", np.add)
running_product = RunningProduct("running_product", np.multiply)
running_maximum = RunningMaximum("running_maximum", np.maximum)
recurrence = Recurrence("recurrence")
