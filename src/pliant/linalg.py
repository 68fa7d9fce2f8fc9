"""Linear algebra on matrices and on batches of them. Everything compiles once for all sizes."""

from pliant.ops.keywords import accept_other_keywords
from pliant.ops.matrices.elimination import (
    cholesky_ex,
    inv_ex,
    ldl_factor,
    ldl_factor_ex,
    ldl_solve,
    lu_factor,
    lu_factor_ex,
    solve_ex,
)
from pliant.ops.matrices.elimination import linalg_lu as lu
from pliant.ops.matrices.elimination import linalg_lu_solve as lu_solve
from pliant.ops.matrices.linear_algebra import (
    cholesky,
    cross,
    det,
    diagonal,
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
from pliant.ops.matrices.linear_algebra import inverse as inv
from pliant.ops.matrices.linear_algebra import linalg_norm as norm
from pliant.ops.matrices.products import matmul
from pliant.ops.matrices.reflections import householder_product
from pliant.ops.matrices.spectra import cond, eig, eigvals, lstsq, matrix_exp, matrix_rank
from pliant.ops.matrices.tensor_equations import linalg_vander as vander
from pliant.ops.matrices.tensor_equations import multi_dot, tensorinv, tensorsolve
from pliant.ops.reducing.statistics import vector_norm
from pliant.primitives.factorizations import LinAlgError

__all__ = [
    "LinAlgError",
    "cholesky",
    "cholesky_ex",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "householder_product",
    "inv",
    "inv_ex",
    "ldl_factor",
    "ldl_factor_ex",
    "ldl_solve",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "matmul",
    "matrix_exp",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensorinv",
    "tensorsolve",
    "vander",
    "vecdot",
    "vector_norm",
]

accept_other_keywords(globals())
