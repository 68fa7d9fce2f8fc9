"""How the CPU runs a contraction: a routine that is built once deals out tiles, and calls back for the formulas.

| Contraction | Routine in `routines/matmul/` | Code that is written for each |
| --- | --- | --- |
| Dense | `batched.py` | The epilogue, and `operands.py` if the right operand is a formula |
| Ragged | `ragged.py` | The epilogue, and where each group's blocks lie, in `calls.py` |
| Chained | `chained.py` | `chains.py`: all that a task does between its products |
"""
