"""Linear algebra on matrices and on batches of them. Everything is differentiable, and compiles for any size."""

from pliant.ops import linear_algebra, statistics
from pliant.ops.keywords import accepting_other_keywords
from pliant.ops.linear_algebra import (
    cholesky,
    cross,
    det,
    eigh,
    eigvalsh,
    matrix_power,
    pinv,
    qr,
    slogdet,
    solve,
    solve_triangular,
    svd,
    svdvals,
    vecdot,
)
from pliant.ops.linear_algebra import inverse as inv
from pliant.ops.products import matmul
from pliant.primitives.factorizations import LinAlgError

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "vecdot",
    "vector_norm",
]

# These also take NumPy's `axis` and `keepdims`.
norm = accepting_other_keywords(linear_algebra.norm)
matrix_norm = accepting_other_keywords(linear_algebra.matrix_norm)
vector_norm = accepting_other_keywords(statistics.vector_norm)
