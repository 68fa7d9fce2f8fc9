"""Write the Python function that stands between a caller and one compiled program.

It checks guards, gathers arrays and rebuilds results on every call. Written out as straight-line code, that costs a
few tens of nanoseconds for each guard.
"""

from __future__ import annotations

import collections
import os
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pliant.capture.snapshot import fetch
from pliant.capture.structures import MISSING, is_same, is_value
from pliant.core.location import Location

# Within the package, so that tracebacks and warnings treat generated code as the framework's.
_FILE_NAME = os.path.join(os.path.dirname(__file__), "<generated>")


@dataclass(eq=False)
class Miss:
    """What a generated function returns when its program does not fit the call. Nothing has been changed."""

    reason: str
    location: Location | None = None
    # The container and key of the watched value that has changed, if that is the reason.
    slot: tuple[Any, Any] | None = None
    # The cell or the globals, and the name, of the variable that has changed, if that is the reason.
    variable: tuple[Any, str] | None = None
    # Whether no program could fit, so that the function has to run as plain Python.
    needs_eager: bool = False
    # Whether it is about grad mode, layout or aliasing, which say how a function is called and not what it computes.
    is_circumstance: bool = False

    def __str__(self) -> str:
        return self.reason if self.location is None else f"{self.reason}, at {self.location}"


def _has_same_elements(array: Any, known: np.ndarray) -> bool:
    """Whether `array` is a NumPy array like `known`, bit for bit."""
    is_alike = isinstance(array, np.ndarray) and array.dtype == known.dtype and array.shape == known.shape
    return is_alike and array.tobytes() == known.tobytes()


class Source:
    """The body of a function of `args` and `kwargs`, and the objects that it refers to."""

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

    def fetch(self, container: Any, key: Any) -> str:
        """An expression for `fetch(container, key)`."""
        if type(container) in (dict, collections.OrderedDict):
            return f"{self.constant(container)}.get({self.constant(key)}, {self.constant(MISSING)})"
        return self.call(fetch, self.constant(container), self.constant(key))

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

    def guard_same(self, expression: str, value: Any, miss: Miss) -> None:
        """Return `miss` unless `expression` is as good as `value`."""
        known = self.constant(value)
        if isinstance(value, np.ndarray):
            # The array's own elements are guarded wherever it is found, so they are not compared a second time.
            self.guard(f"{expression} is {known} or {self.call(_has_same_elements, expression, known)}", miss)
        elif is_value(value):
            self.guard(f"{expression} is {known} or {self.call(is_same, expression, known)}", miss)
        else:
            self.guard(f"{expression} is {known}", miss)

    def guard_elements(self, array: np.ndarray, miss: Miss) -> None:
        """Return `miss` unless `array` has the elements that it has now."""
        self.guard(self.call(_has_same_elements, self.constant(array), self.constant(array.copy())), miss)

    def build(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """The function."""
        text = "def run(args, kwargs):\n" + "".join(f"    {line}\n" for line in self.lines)
        namespace = dict(self._namespace)
        exec(compile(text, _FILE_NAME, "exec"), namespace)
        return namespace.pop("run")


def as_tuple(expressions: Any) -> str:
    """A tuple display."""
    return f"({''.join(f'{expression}, ' for expression in expressions)})"
