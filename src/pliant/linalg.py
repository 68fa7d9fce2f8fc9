"""Linear algebra on matrices and on batches of them. Everything is differentiable, and compiles for any size."""

from pliant.ops.keywords import accept_other_keywords
from pliant.ops.linear_algebra import (
    cholesky,
    cross,
    det,
    eigh,
    eigvalsh,
    matrix_norm,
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
from pliant.ops.linear_algebra import linalg_norm as norm
from pliant.ops.products import matmul
from pliant.ops.statistics import vector_norm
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

accept_other_keywords(globals())
