"""Symbolic integers. This layer knows no tensors.

Ops use the ints of `symbolic.py`, which are exported here. The graph and the compiler use the expressions behind
them, from `expression.py` and `arithmetic.py`.
"""

from pliant.sizes.symbolic import (
    SymBool,
    SymInt,
    as_template,
    example,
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
)

__all__ = [
    "SymBool",
    "SymInt",
    "as_template",
    "example",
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
]
