"""A small structured writer of LLVM IR text.

Text is an order of magnitude cheaper to produce than `llvmlite.ir` objects. Loops and branches are
context managers, and mutable variables are stack slots that LLVM turns into registers::

    module = Module()
    function = module.function("total", F32, [POINTER, I64], exported=True)
    data, count = function.arguments
    total = function.variable(function.constant(F32, 0))
    with function.loop(0, count) as index:
        total.set(total.get() + function.load(F32, function.offset(data, index, F32)))
    function.return_(total.get())

Integers are signed, except `I1`, which is a truth value.
"""

from pliant.backends.llvm.builder.function import Function, Operand, Value, Variable
from pliant.backends.llvm.builder.module import Module
from pliant.backends.llvm.builder.types import F16, F32, F64, I1, I8, I16, I32, I64, POINTER, VOID, Type

__all__ = [
    "F16",
    "F32",
    "F64",
    "I1",
    "I8",
    "I16",
    "I32",
    "I64",
    "POINTER",
    "VOID",
    "Function",
    "Module",
    "Operand",
    "Type",
    "Value",
    "Variable",
]
