"""What follows from eigenvalues and singular values: ranks, conditions, least squares and the exponential."""

from __future__ import annotations

import math
from typing import NamedTuple

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_same_dtype, expect_tensor
from pliant.ops.making.sampling import randn
from pliant.ops.matrices.linear_algebra import (
    Eigensystem,
    eigvalsh,
    expect_matrices,
    expect_square,
    is_negligible,
    matrix_norm,
    pinv,
    qr,
    solve_matrices,
    svd,
    svdvals,
)
from pliant.ops.promotion import Operand, broadcast_into, broadcast_shape
from pliant.primitives import decompositions as primitive
from pliant.primitives.elementwise import convert, copy
from pliant.primitives.factorizations import identity_like
from pliant.sizes import require, require_equal, sym_min

__all__ = ["matrix_exp", "pca_lowrank", "svd_lowrank"]

_DRIVERS = ("gelsy", "gels", "gelsd", "gelss")


class LeastSquares(NamedTuple):
    """The result of `lstsq`. What its driver does not compute is empty."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def eig(input: Tensor) -> Eigensystem:
    """The complex eigenvalues of any square matrix, in no set order, and its eigenvectors."""
    return Eigensystem(*primitive.eig(expect_square("linalg.eig", input)))


def eigvals(input: Tensor) -> Tensor:
    """The eigenvalues of `eig`."""
    return primitive.eig(expect_square("linalg.eigvals", input))[0]


def matrix_exp(input: Tensor) -> Tensor:
    """The exponential of each square matrix: the sum of `matrix_power(input, k) / k!`."""
    wide = convert(input, dtypes.computation_dtype(expect_tensor("matrix_exp", input).dtype))
    return convert(primitive.matrix_exponential(expect_square("matrix_exp", wide)), input.dtype)


def matrix_rank(
    input: Tensor,
    tol: Operand | None = None,
    hermitian: bool = False,
    *,
    atol: Operand | None = None,
    rtol: Operand | None = None,
) -> Tensor:
    """How many singular values exceed `max(atol, rtol * largest)`. `tol` is an older name for `atol`."""
    matrices = expect_matrices("linalg.matrix_rank", input).detach()
    if tol is not None:
        atol, rtol = tol, 0
    values = abs(eigvalsh(matrices)) if hermitian else svdvals(matrices)
    return (~is_negligible(values, matrices, atol, rtol)).sum(-1)


def cond(input: Tensor, p: float | str | None = None) -> Tensor:
    """The norm of order `p` of each matrix times that of its inverse. Orders 2 and -2 take any shape."""
    op = "linalg.cond"
    if p is None or p in (2, -2):
        values = svdvals(expect_matrices(op, input))
        largest, smallest = values[..., :1].sum(-1), values[..., -1:].sum(-1)
        above, below = (smallest, largest) if p == -2 else (largest, smallest)
        return above / below.masked_fill(below.new_full((), values.shape[-1]) == 0, 1)
    inverse = solve_matrices(op, expect_square(op, input), identity_like(input), raises=False)
    is_singular = inverse.isnan().any((-2, -1)) & ~input.isnan().any((-2, -1))
    inverse = inverse.masked_fill(is_singular[..., None, None], 0)
    return (matrix_norm(input, p) * matrix_norm(inverse, p)).masked_fill(is_singular, math.inf)


def lstsq(input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """The shortest `X` that makes `input @ X - b` shortest. Singular values up to `rcond * largest` count as zero.

    `driver` says only which other results there are, as in PyTorch: the solution always comes from singular values.
    """
    op, driver = "linalg.lstsq", (driver or _DRIVERS[0]).lower()
    if driver not in _DRIVERS:
        raise RuntimeError(f"{op}: driver must be one of {_DRIVERS}, not {driver!r}")
    expect_same_dtype(op, expect_matrices(op, input), b, "b")
    is_vector = b.ndim == 1 or (b.ndim == input.ndim - 1 and tuple(b.shape) == tuple(input.shape[:-1]))
    targets = expect_matrices(op, b.unsqueeze(-1) if is_vector else b)
    template = op + ": shapes {} and {} must have equally many rows"
    require_equal(input.shape[-2], targets.shape[-2], template, tuple(input.shape), tuple(b.shape))
    if driver == "gels" or (rcond is not None and rcond < 0):
        rcond = float(dtypes.float_limits(input.dtype).eps)
    solution = pinv(input, rcond) @ targets
    residuals, values = (input.new_zeros(0, dtype=input.dtype.to_real()) for _ in range(2))
    rank, (rows, columns) = input.new_zeros(0, dtype=dtypes.int64), input.shape[-2:]
    if driver != "gels":
        spectrum = svdvals(input.detach())
        spectrum = broadcast_into(op, spectrum, (*broadcast_shape(op, solution.shape[:-2]), spectrum.shape[-1]))
        rank = (~is_negligible(spectrum, input, None, rcond)).sum(-1)
        values = values if driver == "gelsy" else copy(spectrum)
    if driver != "gelsy" and rows > columns and (driver == "gels" or (rank == columns).all()):
        errors = input @ solution - targets
        residuals = (errors * errors.conj()).real.sum(-2)
    return LeastSquares(solution.squeeze(-1) if is_vector else solution, residuals, rank, values)


def svd_lowrank(A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None) -> tuple[Tensor, ...]:
    """`U`, `S` and `V` for about the `q` largest singular values of `A - M`, from `niter` steps on a random basis."""
    matrices = expect_matrices("svd_lowrank", A) if M is None else A - M
    columns = sym_min(6 if q is None else q, sym_min(*A.shape[-2:]))
    basis = qr(matrices @ randn(A.shape[-1], columns, dtype=A.dtype)).Q
    for _ in range(2 if niter is None else niter):
        basis = qr(matrices @ qr(matrices.mH @ basis).Q).Q
    left, values, right = svd(basis.mH @ matrices, full_matrices=False)
    return basis @ left, values, right.mH


def pca_lowrank(A: Tensor, q: int | None = None, center: bool = True, niter: int = 2) -> tuple[Tensor, ...]:
    """`svd_lowrank` of samples in rows, less their mean if `center`. `V` holds the principal directions."""
    most = sym_min(*expect_matrices("pca_lowrank", A).shape[-2:])
    if q is not None:
        require((q >= 0) & (q <= most), "pca_lowrank: q={} must be between 0 and {}", q, most, error=ValueError)
    require(niter >= 0, "pca_lowrank: niter={} must not be negative", niter, error=ValueError)
    return svd_lowrank(A, q, niter, A.mean(-2, keepdim=True) if center else None)
