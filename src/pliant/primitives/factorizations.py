"""Linear systems and matrix factorizations. They run on LAPACK, also from compiled code.

Each takes a stack of float32, float64 or complex matrices, and each derivative is written in these same primitives.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from pliant.core.blas import single_threaded_blas
from pliant.core.contract import FLAG, INEXACT_KINDS, TEXT, Conditions, Signature, optional, same_sizes
from pliant.core.primitive import RESULT, Primitive, TensorType
from pliant.core.tape import Gradients
from pliant.core.tensor import Tensor
from pliant.primitives.creation import iota, zeros_like
from pliant.primitives.elementwise import conjugate, convert, zero_where
from pliant.primitives.products import swap_last
from pliant.primitives.views import expand, take_slice
from pliant.sizes import prove
from pliant.sizes.arithmetic import minimum
from pliant.sizes.scope import equality_margin


class LinAlgError(RuntimeError):
    """A matrix is singular, is not positive definite, or has defeated an iterative method."""


def adjoint(x: Tensor) -> Tensor:
    """The conjugate transpose of each matrix."""
    return swap_last(conjugate(x))


def _on_diagonal(size: int) -> Tensor:
    return iota(length=size).unsqueeze(1) == iota(length=size)


def identity_like(x: Tensor) -> Tensor:
    """An identity matrix for each square matrix of `x`."""
    return expand(convert(_on_diagonal(x.shape[-1]), x.dtype), shape=tuple(x.shape))


def _inverse_adjoint(x: Tensor) -> Tensor:
    return solve(adjoint(x), identity_like(x), op=None)


def _divided_from_right(x: Tensor, divisor: Tensor) -> Tensor:
    return swap_last(solve(swap_last(divisor), swap_last(x), op=None))


def _per_matrix(x: Tensor) -> Tensor:
    return x.unsqueeze(-1).unsqueeze(-1)


def _skew(x: Tensor) -> Tensor:
    return x - adjoint(x)


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, with zero on the diagonal."""
    on_diagonal = _on_diagonal(values.shape[-1])
    return zero_where(on_diagonal, x) / (values.unsqueeze(-2) - values.unsqueeze(-1) + on_diagonal)


def _which(failed: np.ndarray | np.bool_) -> str:
    return f"matrix {tuple(np.argwhere(failed)[0].tolist())} of the batch" if failed.ndim else "the matrix"


def _lapack(op: str, routine: Callable[..., Any], *arrays: np.ndarray, **options: object) -> Any:
    try:
        with single_threaded_blas():
            return routine(*arrays, **options)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"linalg.{op}: {error}; check the input for NaN and infinity") from None


class MatrixFunction(Primitive):
    """A function of the matrices in the last two axes. Its derivatives read what `saved` lists."""

    signature = Signature("T", INEXACT_KINDS)
    jagged_rule = "matrix_function"
    saved: ClassVar[tuple[int, ...]] = (0, RESULT)

    def requires(self, a: TensorType, **_: object) -> Conditions:
        yield len(a.shape) >= 2
        yield equality_margin(*a.shape[-2:])

    def reads(self, position: int, count: int) -> Collection[int]:
        return self.saved


class Solve(MatrixFunction):
    """`X` with `A @ X == B`, for equal batch axes. A singular `A` raises in the name of `op`, or without one is NaN."""

    signature = Signature("TT", INEXACT_KINDS, op=optional(TEXT))

    def requires(self, a: TensorType, b: TensorType, *, op: str | None) -> Conditions:
        yield from super().requires(a)
        yield from same_sizes(a.shape[:-1], b.shape[:-1])

    def can_fail(self, *, op: str | None) -> bool:
        return op is not None

    def infer(self, a: TensorType, b: TensorType, *, op: str | None) -> TensorType:
        return b

    def evaluate(self, a: np.ndarray, b: np.ndarray, *, op: str | None) -> np.ndarray:
        with single_threaded_blas():
            try:
                return np.linalg.solve(a, b)
            except np.linalg.LinAlgError:
                is_singular = np.linalg.slogdet(a).sign == 0
            if op is not None:
                raise LinAlgError(f"{op}: {_which(is_singular)} is singular; regularize it, or use linalg.pinv()")
            is_singular = is_singular[..., None, None]
            regular = np.where(is_singular, np.eye(a.shape[-1], dtype=a.dtype), a)
            return np.where(is_singular, np.nan, np.linalg.solve(regular, b))

    def backward(
        self,
        grads: Sequence[Tensor],
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        *,
        op: str | None,
    ) -> Gradients:
        grad_b = solve(adjoint(inputs[0]), grads[0], op=None)
        return -grad_b @ adjoint(results[0]) if wanted[0] else None, grad_b


class Determinant(MatrixFunction):
    """The determinant. Its derivative is right for singular matrices too."""

    saved = (0,)

    def infer(self, a: TensorType) -> TensorType:
        return TensorType(a.shape[:-2], a.dtype)

    def evaluate(self, a: np.ndarray) -> np.ndarray:
        return _lapack("det", np.linalg.det, a)

    def derivative(self, position: int, grad: Tensor, result: TensorType, a: Tensor) -> Tensor:
        return _per_matrix(grad) * adjoint(adjugate(a))


def _adjugate(a: np.ndarray) -> np.ndarray:
    determinants = np.linalg.det(a)[..., None, None]
    if determinants.all():
        return determinants * np.linalg.inv(a)
    # Only derivatives use this, and they give NaN where LAPACK would raise.
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    left, values, right = np.linalg.svd(np.where(is_finite, a, 0))
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    rotation = (np.linalg.det(left) * np.linalg.det(right))[..., None, None]
    return np.where(is_finite, rotation * ((left * others[..., None, :]) @ right).conj().mT, np.nan)


class Adjugate(MatrixFunction):
    """`det(A) * inv(A)`, which is a polynomial in `A`. Its own derivative needs `A` to be regular."""

    def infer(self, a: TensorType) -> TensorType:
        return a

    def evaluate(self, a: np.ndarray) -> np.ndarray:
        return _lapack("det", _adjugate, a)

    def derivative(self, position: int, grad: Tensor, result: Tensor, a: Tensor) -> Tensor:
        inverse = solve(adjoint(a), identity_like(a), op="the second derivative of linalg.det")
        return (grad * conjugate(result)).sum((-2, -1), keepdim=True) * inverse - adjoint(result) @ grad @ inverse


class LogDeterminant(MatrixFunction):
    """The determinant's direction, and the logarithm of its magnitude."""

    has_many_results = True

    def infer(self, a: TensorType) -> tuple[TensorType, ...]:
        return TensorType(a.shape[:-2], a.dtype), TensorType(a.shape[:-2], a.dtype.to_real())

    def evaluate(self, a: np.ndarray) -> tuple[np.ndarray, ...]:
        return _lapack("slogdet", np.linalg.slogdet, a)

    def backward(
        self, grads: Gradients, wanted: Sequence[bool], results: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Gradients:
        scale = zeros_like(results[1]) if grads[1] is None else grads[1]
        if grads[0] is not None and results[0].dtype.is_complex:
            scale = scale - 1j * (conjugate(grads[0]) * results[0]).imag
        return (_per_matrix(scale) * _inverse_adjoint(inputs[0]),)


def _hermitian_from_lower(x: Tensor) -> Tensor:
    return x.tril() + adjoint(x.tril(-1))


class Cholesky(MatrixFunction):
    """The lower or `upper` factor of a Hermitian matrix, from that triangle. The gradient is spread over both."""

    signature = Signature("T", INEXACT_KINDS, upper=FLAG)
    saved = (RESULT,)

    def can_fail(self, **_: object) -> bool:
        return True

    def infer(self, a: TensorType, *, upper: bool) -> TensorType:
        return a

    def evaluate(self, a: np.ndarray, *, upper: bool) -> np.ndarray:
        with single_threaded_blas():
            try:
                factor = np.linalg.cholesky(a, upper=upper)
                failed = np.isnan(factor).any((-2, -1))
            except np.linalg.LinAlgError:
                least = np.linalg.eigvalsh(np.nan_to_num(a), "U" if upper else "L")[..., 0]
                failed = np.asarray((least <= 0) | (least == least.min()))
        if failed.any():
            raise LinAlgError(
                f"linalg.cholesky: {_which(failed)} is not positive-definite; add a little to its diagonal"
            )
        return factor

    def derivative(self, position: int, grad: Tensor, result: Tensor, a: TensorType, *, upper: bool) -> Tensor:
        if upper:
            grad, result = adjoint(grad), adjoint(result)
        middle = _hermitian_from_lower(adjoint(result) @ grad) / 2
        return _divided_from_right(solve(adjoint(result), middle, op=None), result)


class Orthogonalization(MatrixFunction):
    """The reduced factors `Q` and `R` of a matrix that has at least as many rows as columns."""

    saved = (RESULT,)
    has_many_results = True

    def requires(self, a: TensorType) -> Conditions:
        yield len(a.shape) >= 2
        yield a.shape[-2] - a.shape[-1]

    def infer(self, a: TensorType) -> tuple[TensorType, ...]:
        return a, TensorType((*a.shape[:-2], a.shape[-1], a.shape[-1]), a.dtype)

    def evaluate(self, a: np.ndarray) -> tuple[np.ndarray, ...]:
        return _lapack("qr", np.linalg.qr, a)

    def backward(
        self, grads: Gradients, wanted: Sequence[bool], results: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Gradients:
        q, r = results
        grad_q, grad_r = (zeros_like(result) if grad is None else grad for grad, result in zip(grads, results))
        mixed = grad_r @ adjoint(r) - adjoint(q) @ grad_q
        halved = (mixed.triu() + mixed.triu(1)) / 2
        return (_divided_from_right(grad_q + q @ (halved + adjoint(halved)), adjoint(r)),)


class HermitianEigensystem(MatrixFunction):
    """The ascending eigenvalues and the eigenvectors of a Hermitian matrix, from its lower triangle."""

    saved = (RESULT,)
    has_many_results = True

    def can_fail(self, **_: object) -> bool:
        return True

    def infer(self, a: TensorType) -> tuple[TensorType, ...]:
        return TensorType(a.shape[:-1], a.dtype.to_real()), a

    def evaluate(self, a: np.ndarray) -> tuple[np.ndarray, ...]:
        return _lapack("eigh", np.linalg.eigh, a)

    def backward(
        self, grads: Gradients, wanted: Sequence[bool], results: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Gradients:
        values, vectors = results
        left = 0 if grads[0] is None else vectors * grads[0].unsqueeze(-2)
        if grads[1] is not None:
            left = left + vectors @ _over_gaps(_skew(adjoint(vectors) @ grads[1]) / 2, values)
        return (left @ adjoint(vectors),)


class SingularSystem(MatrixFunction):
    """`U`, `S` and `Vh` of the singular value decomposition. The vectors that `is_full` adds pass no gradient."""

    signature = Signature("T", INEXACT_KINDS, is_full=FLAG)
    saved = (RESULT,)
    has_many_results = True

    def requires(self, a: TensorType, *, is_full: bool) -> Conditions:
        yield len(a.shape) >= 2

    def can_fail(self, **_: object) -> bool:
        return True

    def infer(self, a: TensorType, *, is_full: bool) -> tuple[TensorType, ...]:
        *batch, rows, columns = a.shape
        rank = minimum(rows, columns)
        return (
            TensorType((*batch, rows, rows if is_full else rank), a.dtype),
            TensorType((*batch, rank), a.dtype.to_real()),
            TensorType((*batch, columns if is_full else rank, columns), a.dtype),
        )

    def evaluate(self, a: np.ndarray, *, is_full: bool) -> tuple[np.ndarray, ...]:
        # LAPACK may never return from a matrix that holds an infinity.
        if not np.isfinite(a).all():
            raise LinAlgError(f"linalg.svd: {_which(~np.isfinite(a).all((-2, -1)))} holds NaN or infinity")
        return _lapack("svd", np.linalg.svd, a, full_matrices=is_full)

    def backward(
        self,
        grads: Gradients,
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        *,
        is_full: bool,
    ) -> Gradients:
        values = results[1]

        def leading(vectors: Tensor) -> Tensor:
            return take_slice(vectors, axis=vectors.ndim - 1, start=0, length=values.shape[-1], step=1)

        left, right = leading(results[0]), leading(adjoint(results[2]))
        total: Any = 0 if grads[1] is None else left * grads[1].unsqueeze(-2) @ adjoint(right)
        if grads[0] is not None:
            total = total + _through_vectors(left, leading(grads[0]), values) @ adjoint(right)
        if grads[2] is not None:
            total = total + left @ adjoint(_through_vectors(right, leading(adjoint(grads[2])), values))
        return (total,)


def _through_vectors(vectors: Tensor, grad: Tensor, values: Tensor) -> Tensor:
    """What the gradient of one side's singular vectors adds, before it meets the other side's vectors."""
    scale, inside = values.unsqueeze(-2), adjoint(vectors) @ grad
    middle = _over_gaps(_skew(inside), values * values) * scale
    if vectors.dtype.is_complex:
        middle = middle + zero_where(~_on_diagonal(values.shape[-1]), _skew(inside) / (4 * scale))
    result = vectors @ middle
    if prove(vectors.shape[-2] == values.shape[-1]):
        return result
    # Nothing lies outside the span of square vectors, and the rounding errors there must not be divided by zero.
    is_square = scale.new_full((), vectors.shape[-2] - values.shape[-1]) == 0
    return result + (grad - vectors @ inside) / scale.masked_fill(is_square, 1)


solve = Solve("solve")
determinant = Determinant("determinant")
adjugate = Adjugate("adjugate")
log_determinant = LogDeterminant("log_determinant")
cholesky = Cholesky("cholesky")
qr = Orthogonalization("qr")
eigh = HermitianEigensystem("eigh")
svd = SingularSystem("svd")
