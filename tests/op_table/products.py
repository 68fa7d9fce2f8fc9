"""Products of matrices and vectors."""

from op_table import COMPLEX, INTEGER, REAL, Op

OPS = [
    Op("matmul", lambda make, n: (make(n, 3), make(3, 4)), dtypes=REAL + COMPLEX + INTEGER),
]
