"""The factorizations and solvers that PyTorch had before `linalg`, with their own arguments and results."""

from __future__ import annotations

from typing import NamedTuple

from pliant.core.tensor import Tensor
from pliant.ops.matrices import linear_algebra
from pliant.ops.matrices.linear_algebra import OrthogonalFactors, expect_square
from pliant.ops.promotion import broadcast_into
from pliant.primitives.elementwise import copy
from pliant.primitives.factorizations import identity_like

__all__ = ["cholesky", "cholesky_inverse", "pinverse", "qr", "svd", "triangular_solve"]


class SingularVectors(NamedTuple):
    """A matrix as `U @ diag(S) @ V.mH`."""

    U: Tensor
    S: Tensor
    V: Tensor


class TriangularSolution(NamedTuple):
    """The result of `triangular_solve`."""

    solution: Tensor
    cloned_coefficient: Tensor


def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """The older form of `linalg.cholesky`."""
    return linear_algebra.cholesky(input, upper=upper)


def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is `input`."""
    return linear_algebra.cholesky_solve(identity_like(expect_square("cholesky_inverse", input)), input, upper)


def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """The older form of `linalg.pinv`."""
    return linear_algebra.pinv(input, rcond)


def qr(input: Tensor, some: bool = True) -> OrthogonalFactors:
    """The older form of `linalg.qr`, in which `some` stands for the reduced mode."""
    return linear_algebra.qr(input, "reduced" if some else "complete")


def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> SingularVectors:
    """The older form of `linalg.svd`, which gives `V` in place of `Vh`. Unless `compute_uv`, the vectors are zeros."""
    if compute_uv:
        left, values, right = linear_algebra.svd(input, full_matrices=not some)
        return SingularVectors(left, values, right.mH)
    values = linear_algebra.svdvals(input)
    left, right = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
    return SingularVectors(left, values, right)


def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> TriangularSolution:
    """The older form of `linalg.solve_triangular`, which takes the right side first and also gives a copy of `A`."""
    matrices = expect_square("triangular_solve", A).mT if transpose else A
    solution = linear_algebra.solve_triangular(matrices, input, upper=upper != transpose, unitriangular=unitriangular)
    coefficients = broadcast_into("triangular_solve", A, (*solution.shape[:-2], *A.shape[-2:]))
    return TriangularSolution(solution, copy(coefficients))
