"""A module of LLVM IR: the unit that is compiled, cached and loaded."""

from __future__ import annotations

from collections.abc import Sequence

from pliant.backends.llvm.builder.function import Function
from pliant.backends.llvm.builder.types import Type, listed

# Without the widths, LLVM may split 512-bit vectors in two on processors that have them.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Module:
    """Functions, declarations and globals that compile together."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._globals: dict[str, str] = {}

    def function(self, name: str, result: Type, parameters: Sequence[Type], *, exported: bool = False) -> Function:
        """Start a function."""
        if name in self.functions:
            raise ValueError(f"the module already has a function named {name!r}")
        function = Function(name, result, parameters, exported)
        self.functions[name] = function
        return function

    def replace_with_alias(self, function: Function, twin: Function) -> None:
        """Drop an exported function that nothing here calls, and make its name another name of `twin`."""
        del self.functions[function.name]
        signature = f"{twin.result} ({listed(argument.type for argument in twin.arguments)})"
        self._globals[function.name] = f"@{function.name} = alias {signature}, ptr @{twin.name}"

    def global_bytes(self, name: str, size: int) -> None:
        """Define `size` zeroed, writable bytes, which `Function.symbol` points to."""
        self._globals[name] = f"@{name} = internal global [{size} x i8] zeroinitializer, align 64"

    def global_table(self, name: str, functions: Sequence[Function]) -> None:
        """Define a read-only array of pointers to functions."""
        pointers = listed(f"ptr @{function.name}" for function in functions)
        self._globals[name] = f"@{name} = private constant [{len(functions)} x ptr] [{pointers}]"

    def text(self) -> str:
        """Return the module as LLVM IR."""
        helpers = {name: helper for function in self.functions.values() for name, helper in function.helpers.items()}
        functions = self.functions | helpers
        declared = {name: line for function in functions.values() for name, line in function.declarations.items()}
        parts = list(self._globals.values())
        parts += [line for name, line in declared.items() if name not in functions and name not in self._globals]
        parts += [function.text() for function in functions.values()]
        parts.append(f"attributes #0 = {{ {_ATTRIBUTES} }}\n")
        return "\n".join(parts)
