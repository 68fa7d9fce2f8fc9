"""Linear systems, determinants, factorizations and matrix norms. Most are public only in `pliant.linalg`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import Dims, axes_of, axis_of, dtype_of, expect_tensor, listed
from pliant.ops.matrices import products
from pliant.ops.promotion import Operand, as_tensor_of, broadcast_into, broadcast_shape
from pliant.ops.reducing.statistics import vector_norm
from pliant.ops.shaping.shapes import positions_along, resized
from pliant.ops.types import DTypeLike
from pliant.primitives import factorizations as primitive
from pliant.primitives.elementwise import conjugate, convert, copy
from pliant.primitives.factorizations import adjoint, identity_like
from pliant.primitives.products import swap_last
from pliant.primitives.views import concatenate
from pliant.sizes import require_equal, shown, sym_max, sym_min

__all__ = ["cholesky_solve", "det", "inverse", "logdet", "matrix_power", "norm", "slogdet"]


class SignAndLogarithm(NamedTuple):
    """A determinant as `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


class OrthogonalFactors(NamedTuple):
    """A matrix as `Q @ R`."""

    Q: Tensor
    R: Tensor


class Eigensystem(NamedTuple):
    """Eigenvalues, and the eigenvectors as columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class SingularSystem(NamedTuple):
    """A matrix as `U @ diag(S) @ Vh`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _shape_of_matrices(op: str, x: Tensor) -> tuple[int, ...]:
    if expect_tensor(op, x).ndim < 2:
        raise RuntimeError(f"{op}: expected a matrix or a batch of matrices, but got shape {shown(x.shape)}")
    return tuple(x.shape)


def _require_square(op: str, shape: tuple[int, ...]) -> None:
    require_equal(shape[-2], shape[-1], op + ": expected square matrices, but got shape {}", shape)


def expect_matrices(op: str, x: Tensor) -> Tensor:
    """`x`, which must be matrices that LAPACK takes."""
    _shape_of_matrices(op, x)
    if x.dtype.to_real() not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(f"{op}: expected float32, float64 or a complex dtype, not {x.dtype}; convert it with .to()")
    return x


def expect_square(op: str, x: Tensor) -> Tensor:
    """`x`, which must be square matrices that LAPACK takes."""
    _require_square(op, tuple(expect_matrices(op, x).shape))
    return x


def solve_matrices(op: str, a: Tensor, b: Tensor, left: bool = True, raises: bool = True) -> Tensor:
    """`X` with `a @ X == b`, or with `X @ a == b` unless `left`. Unless it `raises`, a singular `a` gives NaN."""
    if expect_square(op, a).dtype is not expect_matrices(op, b).dtype:
        raise RuntimeError(f"{op}: the operands have dtypes {a.dtype} and {b.dtype}; convert one with .to()")
    template = op + ": shapes {} and {} do not fit the equation " + ("A @ X = B" if left else "X @ A = B")
    require_equal(a.shape[-1], b.shape[-2 if left else -1], template, tuple(a.shape), tuple(b.shape))
    batch = broadcast_shape(op, a.shape[:-2], b.shape[:-2])
    a, b = (broadcast_into(op, x, (*batch, *x.shape[-2:])) for x in (a, b))
    name = op if raises else None
    return primitive.solve(a, b, op=name) if left else swap_last(primitive.solve(swap_last(a), swap_last(b), op=name))


def solve_systems(op: str, A: Tensor, B: Tensor, left: bool, raises: bool) -> Tensor:
    """`solve_matrices`, for a `B` that may also be a vector, or one for each matrix."""
    A, B = expect_square(op, A), expect_tensor(op, B, "B")
    if not (B.ndim == 1 or (B.ndim == A.ndim - 1 and tuple(B.shape) == tuple(A.shape[:-1]))):
        return solve_matrices(op, A, B, left, raises)
    if not left:
        raise RuntimeError(f"{op}: with left=False, B must be a matrix; pass B.unsqueeze(-2)")
    return solve_matrices(op, A, B.unsqueeze(-1), raises=raises).squeeze(-1)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """`X` with `A @ X == B`, or with `X @ A == B` unless `left`. `B` may be a vector, or one for each matrix."""
    return solve_systems("linalg.solve", A, B, left, raises=True)


def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Like `solve`, reading only one triangle of `input`, and with `unitriangular` taking its diagonal for ones."""
    expect_square("linalg.solve_triangular", input)
    triangle = input.triu(int(unitriangular)) if upper else input.tril(-int(unitriangular))
    return solve_matrices(
        "linalg.solve_triangular", triangle + identity_like(input) if unitriangular else triangle, B, left
    )


def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """`X` with `A @ X == input`, from the Cholesky factor `input2` of `A`."""
    lower = (
        adjoint(expect_square("cholesky_solve", input2)) if upper else expect_square("cholesky_solve", input2)
    ).tril()
    return solve_matrices("cholesky_solve", adjoint(lower), solve_matrices("cholesky_solve", lower, input))


def inverse(input: Tensor) -> Tensor:
    """The inverse of each matrix."""
    return primitive.solve(expect_square("linalg.inv", input), identity_like(input), op="linalg.inv")


def det(input: Tensor) -> Tensor:
    """The determinant of each matrix."""
    return primitive.determinant(expect_square("linalg.det", input))


def slogdet(input: Tensor) -> SignAndLogarithm:
    """The determinant's sign, or direction if complex, and the logarithm of its magnitude."""
    return SignAndLogarithm(*primitive.log_determinant(expect_square("linalg.slogdet", input)))


def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant, which is NaN for a negative one."""
    sign, logarithm = primitive.log_determinant(expect_square("logdet", input))
    return logarithm + sign.log() if sign.dtype.is_complex else logarithm.masked_fill(sign < 0, math.nan)


def matrix_power(input: Tensor, n: int) -> Tensor:
    """Each matrix multiplied by itself `n` times, or its inverse if `n` is negative."""
    _require_square("matrix_power", _shape_of_matrices("matrix_power", input))
    n = operator.index(n)
    if n < 0:
        return matrix_power(inverse(input), -n)
    if n < 2:
        return copy(input if n else identity_like(input))
    even = matrix_power(input @ input, n // 2)
    return even @ input if n % 2 else even


def cholesky(input: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.mH == input`, or its adjoint if `upper`."""
    return primitive.cholesky(expect_square("linalg.cholesky", input), upper=bool(upper))


def qr(A: Tensor, mode: str = "reduced") -> OrthogonalFactors:
    """`Q` with orthonormal columns and upper triangular `R`. In mode "r", `Q` is empty, and in "complete" square."""
    if mode not in ("reduced", "r", "complete"):
        raise RuntimeError(f"linalg.qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    rank = sym_min(*expect_matrices("linalg.qr", A).shape[-2:])
    columns = A.narrow(-1, 0, rank)
    q = _completed_basis(columns) if mode == "complete" else primitive.qr(columns)[0]
    return OrthogonalFactors(A.new_zeros(0) if mode == "r" else q, (adjoint(q) @ A).triu())


def _completed_basis(columns: Tensor) -> Tensor:
    """`Q` with LAPACK's further columns. These turn only as much as it takes to stay orthogonal to the others."""
    last, rank = columns.ndim - 1, columns.shape[-1]
    others = primitive.qr(resized(columns.detach(), last, columns.shape[-2]))[0][..., rank:]
    q, r = primitive.qr(concatenate(columns, others, axis=last))
    signs = r.detach().diagonal(0, -2, -1).real.sign().masked_fill(positions_along(q, last) < rank, 1)
    return q * signs.unsqueeze(-2)


def eigh(input: Tensor, UPLO: str = "L") -> Eigensystem:
    """The ascending eigenvalues and the eigenvectors of a Hermitian matrix, from its lower or upper triangle."""
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"linalg.eigh: UPLO must be 'L' or 'U', not {UPLO!r}")
    expect_square("linalg.eigh", input)
    return Eigensystem(*primitive.eigh(input if UPLO.upper() == "L" else adjoint(input)))


def eigvalsh(input: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(input, UPLO).eigenvalues


def svd(A: Tensor, full_matrices: bool = True) -> SingularSystem:
    """The singular value decomposition, with the values in descending order."""
    return SingularSystem(*primitive.svd(expect_matrices("linalg.svd", A), is_full=bool(full_matrices)))


def svdvals(A: Tensor) -> Tensor:
    """The singular values, in descending order."""
    return svd(A, full_matrices=False).S


def is_negligible(values: Tensor, matrices: Tensor, atol: Operand | None, rtol: Operand | None) -> Tensor:
    """Which singular values are at most `max(atol, rtol * largest)`. With neither, `rtol` is the rounding error."""
    least = as_tensor_of(0 if atol is None else atol, values.dtype)
    if rtol is None:
        rounding = float(dtypes.float_limits(values.dtype).eps) * sym_max(*matrices.shape[-2:])
        rtol = as_tensor_of(rounding, values.dtype).masked_fill(least > 0, 0)
    return values <= (values.amax(-1, initial=0) * rtol).clamp(min=least).unsqueeze(-1)


def pinv(
    A: Tensor,
    rcond: float | None = None,
    hermitian: bool = False,
    *,
    atol: float | None = None,
    rtol: float | None = None,
) -> Tensor:
    """The pseudoinverse. Singular values up to `max(atol, rtol * largest)` count as zero.

    `rcond` is an older name for `rtol`. With `hermitian`, only the lower triangle is read.
    """
    if rcond is not None and not (atol is None and rtol is None):
        raise TypeError("linalg.pinv: pass either 'rcond', or 'atol' and 'rtol'")
    if hermitian:
        below = expect_square("linalg.pinv", A).tril(-1)
        A = below + adjoint(below) + A.diagonal(0, -2, -1).real.diag_embed()
    left, values, right = svd(expect_matrices("linalg.pinv", A).detach(), full_matrices=False)
    is_zero = is_negligible(values, A, atol, rcond if rtol is None else rtol)
    left, right = left.masked_fill(is_zero.unsqueeze(-2), 0), adjoint(right).masked_fill(is_zero.unsqueeze(-2), 0)
    # The result is `C @ inv(R @ A @ C) @ R` for any bases `C` and `R` of the row and column spaces. These ones are
    # made with constant singular vectors, so that no derivative divides by the gaps between singular values.
    scale = values.masked_fill(is_zero, 1).unsqueeze(-2)
    columns, rows = adjoint(A) @ (left / scale), adjoint(A @ (right / scale))
    core = rows @ A @ columns
    return columns @ primitive.solve(core + identity_like(core) * is_zero.unsqueeze(-1), rows, op=None)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of 3-vectors along `dim`."""
    return products.cross(input, other, dim)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of a diagonal of each matrix."""
    return expect_tensor("linalg.diagonal", A, "A").diagonal(offset, dim1, dim2)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The dot products along `dim`, with `x` conjugated."""
    return (conjugate(expect_tensor("linalg.vecdot", x, "x")) * y).sum(dim)


def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DTypeLike = None,
) -> Tensor:
    """A norm of the matrices along the two dimensions `dim`. `ord` is "fro", "nuc", or plus or minus 1, 2 or inf."""
    op = "linalg.matrix_norm"
    axes = [axis_of(op, one, expect_tensor(op, input).ndim) for one in dim]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise RuntimeError(f"{op}: dim must be two different dimensions of shape {shown(input.shape)}, not {dim}")
    if ord == "fro":
        return vector_norm(input, 2, axes, keepdim, dtype=dtype)
    if ord != "nuc" and (isinstance(ord, str) or abs(ord) not in (1, 2, math.inf)):
        raise RuntimeError(f"{op}: ord must be 'fro', 'nuc', or plus or minus 1, 2 or inf, not {ord!r}")
    dtype = dtype_of(op, dtype, input.dtype)
    if not input.dtype.is_inexact or dtypes.promote_types(dtype, input.dtype) is not dtype:
        raise RuntimeError(f"{op}: cannot compute the norm of a {input.dtype} tensor in {dtype}; convert it first")
    matrices = convert(input, dtype).movedim(axes, (-2, -1))
    if isinstance(ord, str):
        result = svdvals(matrices).sum(-1)
    else:
        norms = svdvals(matrices) if abs(ord) == 2 else matrices.abs().sum(-2 if abs(ord) == 1 else -1)
        # The largest of no norms is zero.
        result = resized(norms, norms.ndim - 1, sym_max(norms.shape[-1], 1)).amax(-1) if ord > 0 else norms.amin(-1)
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(input.shape)]) if keepdim else result


def linalg_norm(
    input: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    """`matrix_norm` if `ord` is given with two dimensions, else `vector_norm`."""
    rank = expect_tensor("linalg.norm", input).ndim
    dims = tuple(range(rank)) if dim is None else listed(dim)
    if len(dims) not in (1, 2) and (dim is not None or ord is not None):
        raise RuntimeError(f"linalg.norm: expected one or two dimensions, not {dims}; vector_norm() takes any number")
    if isinstance(ord, str) or (ord is not None and len(dims) == 2):
        return matrix_norm(input, ord, dims, keepdim, dtype=dtype)
    return vector_norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)


def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None
) -> Tensor:
    """The vector norm of order `p` over `dim`, or over everything. "fro" is order 2, and "nuc" the nuclear norm."""
    if not isinstance(p, str):
        return vector_norm(input, 2 if p is None else p, dim, keepdim, dtype=dtype)
    if p == "fro":
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    if p != "nuc":
        raise RuntimeError(f"norm: the order must be a number, 'fro' or 'nuc', not {p!r}")
    axes = axes_of("norm", dim, expect_tensor("norm", input).ndim)
    if len(axes) != 2:
        raise RuntimeError(f"norm: the nuclear norm is over exactly two dimensions, not {axes}; pass them as dim=")
    return matrix_norm(input, "nuc", axes, keepdim, dtype=dtype)
