"""What TorchScript asked of a model's source. Pliant needs none of it, since it runs that source as Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, TypeVar

__all__ = ["Final", "annotate", "export", "ignore", "is_scripting", "is_tracing", "unused"]

Marked = TypeVar("Marked")


def export(fn: Marked) -> Marked:
    """`fn`, unchanged. Every method of a scripted module can be called."""
    return fn


def unused(fn: Marked) -> Marked:
    """`fn`, unchanged. If scripted code calls it, it runs."""
    return fn


def ignore(drop: Any = False) -> Callable[..., Any]:
    """A decorator, with or without arguments, that changes nothing. The function is captured with its caller."""
    return drop if callable(drop) else unused


def annotate(the_type: Any, the_value: Marked) -> Marked:
    """`the_value`, whose type need not be declared."""
    return the_value


def is_scripting() -> bool:
    """False, so that a model takes the same path in every mode."""
    return False


def is_tracing() -> bool:
    """False, so that a model takes the same path in every mode."""
    return False
