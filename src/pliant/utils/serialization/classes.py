"""Name the classes and functions that a saved object consists of, and find them again without importing anything.

Only modules and records qualify, since an instance of any other class may act on what a file puts into it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import pliant
from pliant import nn
from pliant.ops.methods import public_functions
from pliant.utils.serialization.limits import Refusal

_vouched_for: list[Any] = []


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` make instances of these modules, dataclasses, named tuples and enumerations."""
    _vouched_for.extend(safe_globals)


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals`, until the end of a `with` block."""
    added = list(safe_globals)
    add_safe_globals(added)
    try:
        yield
    finally:
        for kind in added:
            _vouched_for.remove(kind)


def is_record(kind: type) -> bool:
    """Whether `kind` is the user's, and an enumeration, a named tuple, or a dataclass that is no container."""
    if str(kind.__module__).startswith("pliant."):
        return False
    if dataclasses.is_dataclass(kind):
        return kind.__new__ is object.__new__ and not issubclass(kind, nn.Module)
    return issubclass(kind, enum.Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def name_of_class(kind: type) -> str:
    """The name under which a class is saved. Pliant's own layers go by their public names."""
    is_built_in = kind.__module__.startswith("pliant.") and kind.__name__ in vars(nn)
    name = f"{'pliant.nn' if is_built_in else kind.__module__}:{kind.__qualname__}"
    if _defined(name) is None:
        remedy = "save the state_dict() instead" if issubclass(kind, nn.Module) else "move it there"
        raise TypeError(f"save: the class {name} is not defined at the top of a file; {remedy}")
    return name


def _defined(name: str) -> Any:
    home, _, path = name.partition(":")
    found: Any = sys.modules.get(home)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and (issubclass(found, nn.Module) or is_record(found)) else None


def class_named(name: str, allows_any: bool) -> Any:
    """The inverse of `name_of_class`, or `None` if this program has not defined the class."""
    kind = _defined(name)
    if not (kind is None or allows_any or name.startswith("pliant.nn:") or kind in _vouched_for):
        raise Refusal(
            f"the file holds an object of class {name}; pass weights_only=False, or list the class in "
            "serialization.safe_globals"
        )
    return kind


@functools.cache
def functions() -> dict[str, Any]:
    """The functions that a saved module may hold, such as an activation, by name."""
    ops = {name: getattr(pliant, name) for name in public_functions() if inspect.isfunction(getattr(pliant, name))}
    return ops | {f"nn.functional.{name}": getattr(nn.functional, name) for name in nn.functional.__all__}
