"""LU and LDL factorizations, and the `_ex` forms, which report a breakdown in `info` where the plain forms raise."""

from __future__ import annotations

from typing import NamedTuple

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_same_dtype, expect_tensor
from pliant.ops.matrices.linear_algebra import expect_matrices, expect_square, solve_matrices, solve_systems
from pliant.ops.promotion import broadcast_into, broadcast_shape
from pliant.ops.shaping.shapes import positions_along
from pliant.primitives import decompositions as primitive
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert, copy
from pliant.primitives.factorizations import LinAlgError, identity_like
from pliant.sizes import require_equal, require_shape, sym_min

__all__ = ["lu", "lu_solve", "lu_unpack"]


class PackedLU(NamedTuple):
    """`L` below the diagonal and `U` from it up, and the row that each step exchanged, counted from 1."""

    LU: Tensor
    pivots: Tensor


class ReportedLU(NamedTuple):
    """`PackedLU`, and the position from 1 of the first zero on the diagonal of `U`, or 0."""

    LU: Tensor
    pivots: Tensor
    info: Tensor


class TriangularFactors(NamedTuple):
    """A matrix as `P @ L @ U`."""

    P: Tensor
    L: Tensor
    U: Tensor


class PackedLDL(NamedTuple):
    """`L` and `D` in one lower triangle, and the pivots, as LAPACK's `sytrf` gives them."""

    LD: Tensor
    pivots: Tensor


class ReportedLDL(NamedTuple):
    """`PackedLDL`, and the position from 1 of the first zero on the diagonal of `D`, or 0."""

    LD: Tensor
    pivots: Tensor
    info: Tensor


class ReportedCholesky(NamedTuple):
    """A Cholesky factor, and the order of the first leading minor that is not positive definite, or 0."""

    L: Tensor
    info: Tensor


class ReportedInverse(NamedTuple):
    """An inverse, and the `info` of the LU factorization."""

    inverse: Tensor
    info: Tensor


class ReportedSolution(NamedTuple):
    """A solution, and the `info` of the LU factorization."""

    result: Tensor
    info: Tensor


def _check(op: str, info: Tensor, fault: str = "is singular") -> None:
    ensure(info == 0, f"{op}: a matrix {fault}, as step {{}} shows; regularize it", info, error=LinAlgError)


def _factored(op: str, A: Tensor, pivot: bool, check_errors: bool) -> ReportedLU:
    if not pivot:
        raise RuntimeError(f"{op}: LU without pivoting is not implemented on the CPU; leave pivot=True")
    result = ReportedLU(*primitive.lu(expect_matrices(op, A)))
    if check_errors:
        _check(op, result.info)
    return result


def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> ReportedLU:
    """`lu_factor`, which raises for a singular matrix only with `check_errors`."""
    return _factored("linalg.lu_factor_ex", A, pivot, check_errors)


def lu_factor(A: Tensor, *, pivot: bool = True) -> PackedLU:
    """The LU factorization with exchanges of rows, packed for `lu_solve`."""
    return PackedLU(*_factored("linalg.lu_factor", A, pivot, check_errors=True)[:2])


def lu(input: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """The older form of `linalg.lu_factor`, and with `get_infos` of `linalg.lu_factor_ex`."""
    return _factored("lu", input, pivot, check_errors=not get_infos)[: 2 + bool(get_infos)]


def _pivot_column(op: str, packed: Tensor, pivots: Tensor) -> Tensor:
    if expect_tensor(op, pivots, "pivots").dtype.kind != dtypes.INTEGER:
        raise RuntimeError(f"{op}: the pivots must be integers, not {pivots.dtype}; pass those of the factorization")
    expected = (*packed.shape[:-2], sym_min(*packed.shape[-2:]))
    require_shape(pivots.shape, expected, op + ": the pivots have shape {}, but the factors call for {}")
    return convert(pivots, dtypes.int64).unsqueeze(-1)


def _triangles(packed: Tensor) -> tuple[Tensor, Tensor]:
    rank = sym_min(*packed.shape[-2:])
    lower = packed.narrow(-1, 0, rank)
    on_diagonal = positions_along(lower, lower.ndim - 2) == positions_along(lower, lower.ndim - 1)
    return lower.tril(-1) + on_diagonal, packed.narrow(-2, 0, rank).triu()


def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> TriangularFactors:
    """`P`, `L` and `U` from what `linalg.lu_factor` gives. What is not asked for is empty."""
    packed = expect_matrices("lu_unpack", LU_data)
    permutation, lower, upper = (packed.new_zeros(0) for _ in range(3))
    if unpack_pivots:
        order = primitive.row_order(_pivot_column("lu_unpack", packed, LU_pivots), size=packed.shape[-2])
        permutation = convert(positions_along(order, order.ndim - 2) == order.mT, packed.dtype)
    if unpack_data:
        lower, upper = _triangles(packed)
    return TriangularFactors(permutation, lower, upper)


def linalg_lu(A: Tensor, *, pivot: bool = True) -> TriangularFactors:
    """A permutation `P`, a lower triangular `L` with ones on its diagonal, and an upper triangular `U`."""
    return lu_unpack(*_factored("linalg.lu", A, pivot, check_errors=False)[:2])


def linalg_lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """`linalg.solve` from what `lu_factor` gives. With `adjoint`, it solves for `A.mH` in place of `A`."""
    op = "linalg.lu_solve"
    if not left:
        return copy(linalg_lu_solve(LU, pivots, expect_matrices(op, B).mH, adjoint=not adjoint).mH)
    lower, upper = _triangles(expect_square(op, LU))
    order = primitive.row_order(_pivot_column(op, LU, pivots), size=LU.shape[-1])

    def solved(triangle: Tensor, b: Tensor) -> Tensor:
        return solve_matrices(op, triangle, b, raises=False)

    def rows_of(b: Tensor, rows: Tensor) -> Tensor:
        batch = broadcast_shape(op, b.shape[:-2], rows.shape[:-2])
        whole = (*batch, *b.shape[-2:])
        return broadcast_into(op, b, whole).gather(-2, broadcast_into(op, rows, whole))

    template = op + ": shapes {} and {} do not fit the equation"
    require_equal(LU.shape[-1], expect_matrices(op, B).shape[-2], template, tuple(LU.shape), tuple(B.shape))
    if adjoint:
        return rows_of(solved(lower.mH, solved(upper.mH, B)), order.argsort(-2))
    return solved(upper, solved(lower, rows_of(B, order)))


def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """The older form of `linalg.lu_solve`, which takes the right side first."""
    return linalg_lu_solve(LU_data, LU_pivots, input)


def inv_ex(A: Tensor, *, check_errors: bool = False) -> ReportedInverse:
    """`inv`, which raises for a singular matrix only with `check_errors`, and else gives NaN."""
    op = "linalg.inv_ex"
    info = _factored(op, expect_square(op, A).detach(), True, check_errors).info
    return ReportedInverse(solve_matrices(op, A, identity_like(A), raises=False), info)


def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> ReportedSolution:
    """`solve`, which raises for a singular matrix only with `check_errors`, and else gives NaN."""
    op = "linalg.solve_ex"
    info = _factored(op, expect_square(op, A).detach(), True, check_errors).info
    return ReportedSolution(solve_systems(op, A, B, left, raises=False), info)


def cholesky_ex(input: Tensor, *, upper: bool = False, check_errors: bool = False) -> ReportedCholesky:
    """`cholesky`, which raises for a matrix that is not positive definite only with `check_errors`."""
    op = "linalg.cholesky_ex"
    factor, info = primitive.attempted_cholesky(expect_square(op, input), upper=bool(upper))
    if check_errors:
        _check(op, info, "is not positive-definite")
    return ReportedCholesky(factor, info)


def ldl_factor_ex(input: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> ReportedLDL:
    """`ldl_factor`, which raises for a singular matrix only with `check_errors`."""
    result = ReportedLDL(*primitive.ldl(expect_square("linalg.ldl_factor", input), hermitian=bool(hermitian)))
    if check_errors:
        _check("linalg.ldl_factor", result.info)
    return result


def ldl_factor(input: Tensor, *, hermitian: bool = False) -> PackedLDL:
    """The factors of a symmetric or Hermitian matrix, which may be indefinite, packed for `ldl_solve`."""
    return PackedLDL(*ldl_factor_ex(input, hermitian=hermitian, check_errors=True)[:2])


def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """`solve` from what `ldl_factor` gives."""
    op = "linalg.ldl_solve"
    expect_same_dtype(op, expect_square(op, LD), expect_matrices(op, B), "B")
    template = op + ": shapes {} and {} do not fit the equation"
    require_equal(LD.shape[-1], B.shape[-2], template, tuple(LD.shape), tuple(B.shape))
    batch = broadcast_shape(op, LD.shape[:-2], B.shape[:-2])
    operands = (broadcast_into(op, x, (*batch, *x.shape[-2:])) for x in (LD, _pivot_column(op, LD, pivots), B))
    return primitive.ldl_solve(*operands, hermitian=bool(hermitian))
