"""Write the Python function that stands between a caller and one compiled program.

It checks guards, gathers arrays and rebuilds results on every call. Written out as straight-line code, that costs a
few tens of nanoseconds for each guard.
"""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pliant.capture.structures import is_same, is_value
from pliant.core.location import Location
from pliant.core.tensor import Tensor

# Within the package, so that tracebacks and warnings treat generated code as the framework's.
_FILE_NAME = os.path.join(os.path.dirname(__file__), "<generated>")


@dataclass(eq=False)
class Miss:
    """What a generated function returns when its program does not fit the call. Nothing has been changed."""

    reason: str
    location: Location | None = None
    # Whether no program could fit, so that the function has to run as plain Python.
    needs_eager: bool = False
    # Whether it is about grad mode, layout or aliasing, which say how a function is called and not what it computes.
    is_circumstance: bool = False
    # If the program has raised: the tensors that it would have written, and those that could have got gradients.
    failure: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None

    # What it has raised, for a caller that cannot leave the call to Python.
    error: BaseException | None = None

    @staticmethod
    def of_failure(written: Sequence[Tensor], tracked: Sequence[Tensor]) -> Miss:
        """A call that raises in the program or in its trace, and that Python has to take as far as the error."""
        reason = "an op raises, and an `except` clause handles that"
        return Miss(reason, needs_eager=True, failure=(written, tracked), error=sys.exception())

    def __str__(self) -> str:
        return self.reason if self.location is None else f"{self.reason}, at {self.location}"


class Source:
    """The body of a function of `args` and `kwargs`, and the objects that it refers to."""

    LINES_OF_AN_ATTEMPT = 2

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._namespace: dict[str, Any] = {}
        self._constants: dict[int, str] = {}
        self._conditions: set[str] = set()
        self._variable_count = 0

    def constant(self, value: Any) -> str:
        """An expression for this very object."""
        if value is None or value is True or value is False:
            return repr(value)
        if id(value) not in self._constants:
            is_named = type(value) in (type, types.FunctionType) and value.__name__.isidentifier()
            name = f"{value.__name__ if is_named else 'constant'}_{len(self._constants)}"
            self._constants[id(value)] = name
            self._namespace[name] = value
        return self._constants[id(value)]

    def call(self, function: Any, *arguments: str) -> str:
        """An expression that calls `function`."""
        return f"{self.constant(function)}({', '.join(arguments)})"

    def literal(self, value: object) -> str:
        """An expression for a value, or for any that is as good."""
        return (
            repr(value) if type(value) is str or (type(value) is int and abs(value) < 2**63) else self.constant(value)
        )

    def is_constant(self, expression: str) -> bool:
        """Whether `expression` is one that `constant` gave."""
        return expression in self._namespace

    def variable(self) -> str:
        """A fresh local name."""
        self._variable_count += 1
        return f"local_{self._variable_count}"

    def add(self, line: str) -> None:
        """Append a statement."""
        self.lines.append(line)

    def assign(self, expression: str) -> str:
        """Evaluate `expression` here, and give the name that holds the result."""
        if expression.isidentifier():
            return expression
        name = self.variable()
        self.add(f"{name} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        """The names of the items of `expression`, which is known to have `count`."""
        names = [self.variable() for _ in range(count)]
        if names:
            self.add(f"{as_tuple(names)} = {expression}")
        return names

    def guard(self, condition: str, miss: Miss) -> None:
        """Return `miss` unless `condition` holds."""
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.add(f"if not ({condition}): return {self.constant(miss)}")

    def attempt(self, expression: str, miss: Miss) -> str:
        """Like `assign`, but return `miss` if `expression` raises."""
        name = self.variable()
        self.add(f"try: {name} = {expression}")
        self.add(f"except Exception: return {self.constant(miss)}")
        return name

    def sameness(self, name: str, value: object) -> str:
        """A condition that holds if the variable `name` is as good as `value`."""
        known = self.constant(value)
        return f"{name} is {known} or {self.call(is_same, name, known)}" if is_value(value) else f"{name} is {known}"

    def build(
        self, dropped: Container[int] = (), known: Mapping[str, object] | None = None
    ) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """The function, without some lines if the variables that they assign are `known`."""
        kept = (line for position, line in enumerate(self.lines) if position not in dropped)
        text = "def run(args, kwargs):\n" + "".join(f"    {line}\n" for line in kept)
        namespace = {**self._namespace, **(known or {})}
        exec(compile(text, _FILE_NAME, "exec"), namespace)
        return namespace.pop("run")


def as_tuple(expressions: Any) -> str:
    """A tuple display."""
    return f"({''.join(f'{expression}, ' for expression in expressions)})"
