"""Factorizations in LAPACK's packed forms, the general eigenproblem, and the matrix exponential.

A factorization that can break down gives `info` for each matrix in place of raising: zero, or LAPACK's position of the
fault, counted from 1.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pliant.core import dtypes
from pliant.core.blas import single_threaded_blas
from pliant.core.contract import FLAG, INEXACT_KINDS, SIZE, Conditions, Signature, same_sizes
from pliant.core.primitive import RESULT, TensorType
from pliant.core.tape import Gradients
from pliant.primitives.creation import iota, zeros_like
from pliant.primitives.elementwise import conjugate, zero_where
from pliant.primitives.factorizations import LinAlgError, MatrixFunction, adjoint, cholesky, identity_like, solve
from pliant.primitives.products import swap_last
from pliant.primitives.views import concatenate
from pliant.sizes.arithmetic import minimum
from pliant.sizes.expression import Extent

if TYPE_CHECKING:
    from pliant.core.tensor import Tensor

Arrays = tuple[np.ndarray, ...]


def _routine(name: str, a: np.ndarray) -> Callable[..., Arrays]:
    # SciPy takes long to import, and most programs never need it.
    return importlib.import_module("scipy.linalg").get_lapack_funcs(name, dtype=a.dtype)


def _each_matrix(a: np.ndarray) -> Iterator[tuple[int, ...]]:
    """The position of each matrix in the batch. LAPACK refuses empty ones."""
    if a.size:
        with single_threaded_blas():
            yield from np.ndindex(a.shape[:-2])


def _info_type(a: TensorType) -> TensorType:
    return TensorType(a.shape[:-2], dtypes.int32)


class Oblong(MatrixFunction):
    """A function of matrices of any shape."""

    def requires(self, a: TensorType, **_: object) -> Conditions:
        yield len(a.shape) >= 2


def _right_solve(a: Tensor, b: Tensor) -> Tensor:
    return swap_last(solve(swap_last(a), swap_last(b), op=None))


class Elimination(Oblong):
    """`L` below the diagonal and `U` from it up, the row that each step exchanged, counted from 1, and `info`."""

    saved = (RESULT,)
    has_many_results = True

    def infer(self, a: TensorType) -> tuple[TensorType, ...]:
        return a, TensorType((*a.shape[:-2], minimum(*a.shape[-2:])), dtypes.int32), _info_type(a)

    def evaluate(self, a: np.ndarray) -> Arrays:
        packed, getrf = np.empty(a.shape, a.dtype), _routine("getrf", a)
        pivots, info = np.empty((*a.shape[:-2], min(a.shape[-2:])), np.int32), np.zeros(a.shape[:-2], np.int32)
        for at in _each_matrix(a):
            packed[at], pivots[at], info[at] = getrf(a[at])
        return packed, pivots + 1, info

    def backward(
        self, grads: Sequence[Tensor], wanted: Sequence[bool], results: Sequence[Tensor], inputs: Sequence[TensorType]
    ) -> Gradients:
        packed, pivots, grad = results[0], results[1], grads[0]
        rank = pivots.shape[-1]
        # The factors of a square corner, and beside or below it `inv(L) @ B` and `C @ inv(U)`. One of those is empty.
        corner, beside, below = packed[..., :rank, :rank], packed[..., :rank, rank:], packed[..., rank:, :rank]
        lower, upper = adjoint(corner.tril(-1) + identity_like(corner)), adjoint(corner.triu())
        grad_beside = solve(lower, grad[..., :rank, rank:], op=None)
        grad_below = _right_solve(upper, grad[..., rank:, :rank])
        grad_lower = (grad[..., :rank, :rank] - grad_beside @ adjoint(beside)).tril(-1)
        grad_upper = (grad[..., :rank, :rank] - adjoint(below) @ grad_below).triu()
        middle = (lower @ grad_lower).tril(-1) + (grad_upper @ upper).triu()
        top = concatenate(_right_solve(upper, solve(lower, middle, op=None)), grad_beside, axis=grad.ndim - 1)
        bottom = concatenate(grad_below, zeros_like(grad[..., rank:, rank:]), axis=grad.ndim - 1)
        rows = row_order(pivots.long().unsqueeze(-1), size=grad.shape[-2])
        return (concatenate(top, bottom, axis=grad.ndim - 2).take_along_dim(rows.argsort(-2), -2),)


class RowOrder(MatrixFunction):
    """A column that lists `size` rows as they stand after the exchanges that a column of pivots lists."""

    signature = Signature("i", size=SIZE)
    is_differentiable = False

    def requires(self, pivots: TensorType, *, size: Extent) -> Conditions:
        yield len(pivots.shape) >= 2
        yield from same_sizes(pivots.shape[-1:], [1])
        yield size - pivots.shape[-2]

    def can_fail(self, **_: object) -> bool:
        return True

    def infer(self, pivots: TensorType, *, size: Extent) -> TensorType:
        return TensorType((*pivots.shape[:-2], size, 1), dtypes.int64)

    def evaluate(self, pivots: np.ndarray, *, size: int) -> np.ndarray:
        if (wrong := pivots[(pivots < 1) | (pivots > size)]).size:
            raise RuntimeError(f"the pivot {wrong[0]} is not between 1 and {size}; pass those that lu_factor() gives")
        order = np.broadcast_to(np.arange(size, dtype=np.int64)[:, None], (*pivots.shape[:-2], size, 1)).copy()
        for step in range(pivots.shape[-2]):
            other = pivots[..., step : step + 1, :] - 1
            arriving = np.take_along_axis(order, other, -2)
            np.put_along_axis(order, other, order[..., step : step + 1, :].copy(), -2)
            order[..., step : step + 1, :] = arriving
        return order


class Reflection(Oblong):
    """`R` from the diagonal up and Householder's vectors below it, and their weights."""

    is_differentiable = False
    has_many_results = True

    def infer(self, a: TensorType) -> tuple[TensorType, ...]:
        return a, TensorType((*a.shape[:-2], minimum(*a.shape[-2:])), a.dtype)

    def evaluate(self, a: np.ndarray) -> Arrays:
        with single_threaded_blas():
            transposed, weights = np.linalg.qr(a, "raw")
        return transposed.mT, weights


class AttemptedCholesky(MatrixFunction):
    """The lower or `upper` Cholesky factor, as far as it exists, and `info`."""

    signature = Signature("T", INEXACT_KINDS, upper=FLAG)
    saved = (RESULT,)
    has_many_results = True

    def infer(self, a: TensorType, *, upper: bool) -> tuple[TensorType, ...]:
        return a, _info_type(a)

    def evaluate(self, a: np.ndarray, *, upper: bool) -> Arrays:
        info = np.zeros(a.shape[:-2], np.int32)
        try:
            return cholesky.evaluate(a, upper=upper), info
        except LinAlgError:
            factor, potrf = np.empty(a.shape, a.dtype), _routine("potrf", a)
        for at in _each_matrix(a):
            factor[at], info[at] = potrf(a[at], lower=not upper)
            # Some builds of LAPACK let NaN through.
            if not info[at] and (is_nan := np.isnan(factor[at].diagonal())).any():
                info[at] = is_nan.argmax() + 1
        return factor, info

    def backward(
        self,
        grads: Sequence[Tensor],
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[TensorType],
        *,
        upper: bool,
    ) -> Gradients:
        return (cholesky.derivative(0, grads[0], results[0], inputs[0], upper=upper),)


class SymmetricElimination(MatrixFunction):
    """Bunch and Kaufman's `L` and `D` from the lower triangle, packed as `sytrf` packs them, its pivots, and `info`."""

    signature = Signature("T", INEXACT_KINDS, hermitian=FLAG)
    is_differentiable = False
    has_many_results = True

    def infer(self, a: TensorType, *, hermitian: bool) -> tuple[TensorType, ...]:
        return a, TensorType(a.shape[:-1], dtypes.int32), _info_type(a)

    def evaluate(self, a: np.ndarray, *, hermitian: bool) -> Arrays:
        packed, factor = (
            np.empty(a.shape, a.dtype),
            _routine("hetrf" if hermitian and a.dtype.kind == "c" else "sytrf", a),
        )
        pivots, info = np.empty(a.shape[:-1], np.int32), np.zeros(a.shape[:-2], np.int32)
        for at in _each_matrix(a):
            packed[at], pivots[at], info[at] = factor(a[at], lower=True)
        return np.tril(packed), pivots, info


def _blocks(pivots: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """For each block of `D`: where it starts and stops, and the row that was exchanged with its last one."""
    start, size = 0, len(pivots)
    while start < size:
        stop, other = start + 1 + (pivots[start] < 0), abs(pivots[start]) - 1
        if stop > size or not 0 <= other < size:
            raise RuntimeError(f"linalg.ldl_solve: the pivot {pivots[start]} is invalid; pass those of ldl_factor()")
        yield start, stop, other
        start = stop


class SymmetricSubstitution(MatrixFunction):
    """`X` with `A @ X == B`, from what `SymmetricElimination` gives, with the pivots as a column."""

    signature = Signature("TiT", INEXACT_KINDS, hermitian=FLAG)
    is_differentiable = False

    def requires(self, packed: TensorType, pivots: TensorType, b: TensorType, **_: object) -> Conditions:
        yield from super().requires(packed)
        yield from same_sizes(pivots.shape, (*packed.shape[:-1], 1))
        yield from same_sizes(b.shape[:-1], packed.shape[:-1])

    def can_fail(self, **_: object) -> bool:
        return True

    def infer(self, packed: TensorType, pivots: TensorType, b: TensorType, *, hermitian: bool) -> TensorType:
        return b

    def evaluate(self, packed: np.ndarray, pivots: np.ndarray, b: np.ndarray, *, hermitian: bool) -> np.ndarray:
        solution = b.copy()
        for at in _each_matrix(b):
            lower, x, blocks = packed[at], solution[at], list(_blocks(pivots[at].ravel().tolist()))
            upper = lower.conj().T if hermitian else lower.T
            for start, stop, other in blocks:
                own = slice(start, stop)
                x[[stop - 1, other]] = x[[other, stop - 1]]
                x[stop:] -= lower[stop:, own] @ x[own]
                block = np.tril(lower[own, own]) + np.triu(upper[own, own], 1)
                if hermitian:
                    np.fill_diagonal(block, block.diagonal().real)
                x[own] = solve.evaluate(block, x[own], op=None)
            for start, stop, other in reversed(blocks):
                x[start:stop] -= upper[start:stop, stop:] @ x[stop:]
                x[[stop - 1, other]] = x[[other, stop - 1]]
        return solution


class Eigensystem(MatrixFunction):
    """The complex eigenvalues of any square matrix, and its eigenvectors as columns of length 1."""

    saved = (RESULT,)
    has_many_results = True

    def can_fail(self, **_: object) -> bool:
        return True

    def infer(self, a: TensorType) -> tuple[TensorType, ...]:
        return TensorType(a.shape[:-1], a.dtype.to_complex()), TensorType(a.shape, a.dtype.to_complex())

    def evaluate(self, a: np.ndarray) -> Arrays:
        try:
            with single_threaded_blas():
                return tuple(x.astype(np.promote_types(a.dtype, np.complex64)) for x in np.linalg.eig(a))
        except np.linalg.LinAlgError as error:
            raise LinAlgError(f"linalg.eig: {error}; check the input for NaN and infinity") from None

    def backward(
        self,
        grads: Sequence[Tensor | None],
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[TensorType],
    ) -> Gradients:
        values, vectors = results
        middle = zeros_like(vectors) if grads[0] is None else grads[0].diag_embed()
        if grads[1] is not None:
            inside = adjoint(vectors) @ grads[1]
            # No change can stretch a vector.
            inside = inside - adjoint(vectors) @ (vectors * inside.diagonal(0, -2, -1).real.unsqueeze(-2))
            on_diagonal = iota(length=values.shape[-1]).unsqueeze(1) == iota(length=values.shape[-1])
            gaps = conjugate(values.unsqueeze(-2) - values.unsqueeze(-1))
            middle = middle + zero_where(on_diagonal, inside) / (gaps + on_diagonal)
        return (solve(adjoint(vectors), middle @ adjoint(vectors), op=None),)


class Exponential(MatrixFunction):
    """The matrix exponential. That of a matrix which is not finite is NaN."""

    saved = (0,)

    def infer(self, a: TensorType) -> TensorType:
        return a

    def evaluate(self, a: np.ndarray) -> np.ndarray:
        if not a.size:
            return a.copy()
        is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
        finite = np.where(is_finite, a, 0).astype(np.promote_types(a.dtype, np.float64))
        expm = importlib.import_module("scipy.linalg").expm
        with single_threaded_blas():
            return np.where(is_finite, expm(finite), np.nan).astype(a.dtype)

    def derivative(self, position: int, grad: Tensor, result: TensorType, a: Tensor) -> Tensor:
        # The corner of exp([[A, G], [0, A]]) is linear in G. A large G would call for needless squarings.
        unit = abs(grad.detach()).amax((-2, -1), keepdim=True, initial=0)
        unit, size, last = unit.masked_fill(unit == 0, 1), a.shape[-1], a.ndim - 1
        top, bottom = concatenate(adjoint(a), grad / unit, axis=last), concatenate(zeros_like(a), adjoint(a), axis=last)
        return matrix_exponential(concatenate(top, bottom, axis=last - 1))[..., :size, size:] * unit


lu = Elimination("lu")
row_order = RowOrder("row_order")
reflections = Reflection("reflections")
attempted_cholesky = AttemptedCholesky("attempted_cholesky")
ldl = SymmetricElimination("ldl")
ldl_solve = SymmetricSubstitution("ldl_solve")
eig = Eigensystem("eig")
matrix_exponential = Exponential("matrix_exponential")
