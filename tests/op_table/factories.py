"""Tensors made from sizes and numbers."""

from op_table import BOOLEAN, INTEGER, REAL, Op
from op_table.pointwise import each

OPS = [
    each("zeros ones eye", lambda make, n: (n, 3), dtypes=("float32",)),
    Op("full", lambda make, n: ((n, 3), n / 2), dtypes=("float32",)),
    Op(
        "arange",
        lambda make, n: (n,),
        call=lambda T, n: (T.arange(n), T.arange(n, -3, -2), T.arange(0.5, n + 1, 0.25)),
        dtypes=("float32",),
    ),
    each("linspace logspace", lambda make, n: (-1, 2.5, n), dtypes=("float32",)),
    each("tril_indices triu_indices", lambda make, n: (n, 4, -1), dtypes=("float32",)),
    each("zeros_like ones_like", lambda make, n: (make(n, 3),), dtypes=REAL + INTEGER + BOOLEAN),
    Op("full_like", lambda make, n: (make(n, 3), 7), dtypes=REAL + INTEGER),
    Op("new_zeros", lambda make, n: (make(2), (n, 3)), dtypes=REAL + INTEGER),
    Op("new_ones", lambda make, n: (make(2), (n, 3)), dtypes=REAL + INTEGER),
    Op("new_full", lambda make, n: (make(2), (n, 3), 7), dtypes=REAL + INTEGER),
]
