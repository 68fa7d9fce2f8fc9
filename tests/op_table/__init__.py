"""The op table: one record for each op or variant, checked by the generic tests in `test_op_table.py`.

A family is a file in this folder with a list `OPS`. `docs/testing-ops.md` shows how to add a record.
"""

from op_table.record import BOOLEAN, COMPLEX, HALF, INTEGER, REAL, Op

__all__ = ["BOOLEAN", "COMPLEX", "HALF", "INTEGER", "REAL", "Op"]
