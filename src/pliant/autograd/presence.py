"""Gradients that exist only on some runs of a program.

Eager code gives no gradient to what only an untaken arm uses, or a loop of no steps, and an optimizer then leaves
that parameter alone. One program serves all runs, so it computes zeros there, beside a condition that says whether
the gradient exists. The condition may err towards existing, which is never worse than the zeros alone.
"""

from __future__ import annotations

from typing import Any, Generic, NamedTuple, TypeVar

from pliant.core.state import state
from pliant.core.tensor import Tensor

Key = TypeVar("Key")


class Perhaps(NamedTuple):
    """What a derivative gives for a gradient that exists only where a symbolic condition holds."""

    gradient: Tensor
    exists: Any


def perhaps(gradient: Tensor, exists: Any) -> Any:
    """`gradient` if it `exists`, else `None`. Where only a run can tell, both."""
    if type(exists) is bool or state.interpreter is None or state.interpreter.keeps_tape:
        return gradient if exists else None
    return Perhaps(gradient, exists)


def taken_apart(gradient: Tensor | Perhaps) -> tuple[Tensor, Any]:
    """The tensor of a gradient, and the condition on which it exists."""
    return gradient if isinstance(gradient, Perhaps) else (gradient, True)


class Conditions(dict[Key, Any], Generic[Key]):
    """For each place that collects gradients and may have received none, the condition on which it has."""

    def arrived(self, key: Key, exists: Any, is_first: bool) -> None:
        """Note one more gradient."""
        if not is_first:
            exists = exists | self.pop(key, True)
        if exists is not True:
            self[key] = exists
