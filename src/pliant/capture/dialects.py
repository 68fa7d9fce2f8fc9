"""Code that was written for another tensor library, such as PyTorch.

The interpreter follows and guards it like any other. Inside the trace that library's tensors, dtypes and functions are
replaced by Pliant's, and whatever leaves the trace is converted back. A *dialect* does both, for one trace.
"""

from __future__ import annotations

import abc
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pliant.capture.log.values import Pending, Retrace, Unsupported

if TYPE_CHECKING:
    from pliant.capture.compiled import CompiledFunction
    from pliant.capture.interpreter.machine import Machine
    from pliant.capture.log.paths import Paths
    from pliant.core.tensor import Tensor

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]

# The package and the classes that give a library away, and its dialect, which is loaded only when it is needed.
_PYTORCH = "pliant.interop.pytorch.dialect", "PyTorch"
_DIALECTS = {"torch": _PYTORCH, "torch.Tensor": _PYTORCH, "torch.nn.modules.module.Module": _PYTORCH}


class Dialect(abc.ABC):
    """What one trace needs to know of the other library."""

    # The name under which the library is imported.
    package: ClassVar[str]

    def __init__(self, paths: Paths) -> None:
        self.paths = paths

    @staticmethod
    @abc.abstractmethod
    def members_for(compiled: CompiledFunction) -> dict[str, object]:
        """What a compiled module of the library has, besides what any compiled module does."""

    @abc.abstractmethod
    def modes(self) -> dict[str, object]:
        """The library's modes now, as those of `core.state`."""

    @abc.abstractmethod
    def trace_modes(self) -> dict[str, object]:
        """More modes, which hold only while the trace records."""

    @abc.abstractmethod
    def translated(self, pending: Pending) -> Pending:
        """Pliant's counterpart of a value from outside, or that value if it needs none."""

    @abc.abstractmethod
    def original(self, constant: object) -> object:
        """The inverse of `translated`, for a dtype, a class or another constant."""

    @abc.abstractmethod
    def call(self, machine: Machine, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """The result of a call that means something else here, or `MISSING`."""

    @abc.abstractmethod
    def attribute(self, machine: Machine, tensor: Tensor, name: str) -> object:
        """An attribute that the library's tensors have and Pliant's do not have alike, or `MISSING`."""

    @abc.abstractmethod
    def leaving(self, tensor: Tensor) -> Tensor:
        """The dense tensor that the caller is to get for one of the trace."""

    @abc.abstractmethod
    def exports(self, names: Sequence[str]) -> str:
        """An expression for the library's tensors, one for each of Pliant's that the variables `names` hold."""

    @abc.abstractmethod
    def check(self, changed_modes: dict[str, object]) -> None:
        """Raise if the finished trace has an effect that cannot be passed on to the library."""

    @abc.abstractmethod
    def around(self, run: Run) -> Run:
        """A generated function, made to run in the library's modes."""


class OtherDialect(Retrace):
    """The trace has met another library's tensor, module or function, and has to start again in its dialect."""

    def __init__(self, dialect: type[Dialect]) -> None:
        self.dialect = dialect


class MissingOp(Unsupported):
    """The code calls an op of the other library that Pliant lacks."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it calls {name}, which Pliant lacks")


def dialect_of(value: object) -> type[Dialect] | None:
    """The dialect that a tensor or a module of another library calls for."""
    return _dialect_of_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _dialect_of_class(kind: type) -> type[Dialect] | None:
    for base in kind.__mro__:
        if dialect := _named(f"{getattr(base, '__module__', None)}.{base.__qualname__}"):
            return dialect
    return None


def dialect_of_function(function: object) -> type[Dialect] | None:
    """The dialect that a function of another library calls for."""
    return _named(str(getattr(function, "__module__", None)).partition(".")[0])


def _named(name: str) -> type[Dialect] | None:
    found = _DIALECTS.get(name)
    return None if found is None else getattr(importlib.import_module(found[0]), found[1])
