"""Symbolic integers. This layer knows no tensors.

Ops use the ints of `symbolic.py`, which are exported here. The graph and the compiler use the expressions behind
them, from `expression.py` and `arithmetic.py`.
"""

from pliant.sizes.symbolic import (
    BatchSize,
    SymBool,
    SymInt,
    as_batch,
    as_template,
    example,
    is_batch,
    is_symbolic,
    prove,
    require,
    require_equal,
    require_shape,
    shown,
    sym_ite,
    sym_max,
    sym_min,
    sym_not,
    upper_bound,
    without_origin,
)

__all__ = [
    "BatchSize",
    "SymBool",
    "SymInt",
    "as_batch",
    "as_template",
    "example",
    "is_batch",
    "is_symbolic",
    "prove",
    "require",
    "require_equal",
    "require_shape",
    "shown",
    "sym_ite",
    "sym_max",
    "sym_min",
    "sym_not",
    "upper_bound",
    "without_origin",
]
