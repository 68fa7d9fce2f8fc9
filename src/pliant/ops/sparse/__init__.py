"""Sparse tensors. Ops reach them through primitives, for which the modules here hold rules.

A CSR matrix is a jagged tensor of entries beside one of columns, so work along its rows is jagged work.
"""

from pliant.ops.sparse import elementwise  # noqa: F401  (importing a module of rules registers them)
from pliant.ops.sparse.construction import (  # noqa: F401  (those that are not in `__all__` become methods)
    dense_dim,
    is_sparse_csr,
    sparse_compressed_tensor,
    sparse_coo_tensor,
    sparse_csc_tensor,
    sparse_csr_tensor,
    sparse_dim,
    sparse_mask,
    to_dense,
    to_sparse,
    to_sparse_coo,
    to_sparse_csc,
    to_sparse_csr,
)
from pliant.ops.sparse.patterns import Layout
from pliant.ops.sparse.products import hspmm, smm, spmm, sspaddmm

__all__ = [
    "hspmm",
    "smm",
    "sparse_compressed_tensor",
    "sparse_coo",
    "sparse_coo_tensor",
    "sparse_csc",
    "sparse_csc_tensor",
    "sparse_csr",
    "sparse_csr_tensor",
    "spmm",
    "sspaddmm",
]

sparse_coo, sparse_csr, sparse_csc = Layout
