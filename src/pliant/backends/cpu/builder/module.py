"""A module of LLVM IR: the unit that is compiled, cached and loaded."""

from __future__ import annotations

from collections.abc import Sequence

from pliant.backends.cpu.builder.function import Function
from pliant.backends.cpu.builder.types import Type, listed

# Without the widths, LLVM may split 512-bit vectors in two on processors that have them.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Module:
    """Functions, declarations and globals that compile together."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self._declarations: dict[str, str] = {}
        self._globals: dict[str, str] = {}

    def function(self, name: str, result: Type, parameters: Sequence[Type], *, exported: bool = False) -> Function:
        """Start a function."""
        if name in self.functions:
            raise ValueError(f"the module already has a function named {name!r}")
        function = Function(self, name, result, parameters, exported)
        self.functions[name] = function
        return function

    def replace_with_alias(self, function: Function, twin: Function) -> None:
        """Drop an exported function that nothing here calls, and make its name another name of `twin`."""
        del self.functions[function.name]
        signature = f"{twin.result} ({listed(argument.type for argument in twin.arguments)})"
        self._globals[function.name] = f"@{function.name} = alias {signature}, ptr @{twin.name}"

    def declare(self, name: str, result: Type, parameters: Sequence[Type]) -> None:
        """Declare a function. Harmless if repeated, or if the module defines it too."""
        if name not in self._declarations:
            self._declarations[name] = f"declare {result} @{name}({listed(parameters)})"

    def global_bytes(self, name: str, size: int) -> None:
        """Define `size` zeroed, writable bytes, which `Function.symbol` points to."""
        self._globals[name] = f"@{name} = internal global [{size} x i8] zeroinitializer, align 64"

    def global_table(self, name: str, functions: Sequence[Function]) -> None:
        """Define a read-only array of pointers to functions."""
        pointers = listed(f"ptr @{function.name}" for function in functions)
        self._globals[name] = f"@{name} = private constant [{len(functions)} x ptr] [{pointers}]"

    def external_global(self, name: str) -> None:
        """Declare data that the process or an import defines."""
        self._globals[name] = f"@{name} = external global i8"

    def text(self) -> str:
        """Return the module as LLVM IR."""
        parts = list(self._globals.values())
        parts += [line for name, line in self._declarations.items() if name not in self.functions]
        parts += [function.text() for function in self.functions.values()]
        parts.append(f"attributes #0 = {{ {_ATTRIBUTES} }}\n")
        return "\n".join(parts)
