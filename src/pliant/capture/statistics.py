"""Process-wide counters."""

from __future__ import annotations

import collections
from typing import NamedTuple

from pliant.core.locks import fork_safe_lock

__all__ = ["Statistics", "stats"]

_counts: collections.Counter[str] = collections.Counter()
_lock = fork_safe_lock()


class Statistics(NamedTuple):
    """What Pliant has done since the process started."""

    compiles: int = 0  # programs captured, by `compile`, `jit` and lazy mode
    compile_seconds: float = 0.0
    eager_calls: int = 0  # calls of a compiled function that had to run as plain Python
    syncs: int = 0  # recordings that lazy mode has run


def stats() -> Statistics:
    """The counters as they are now."""
    with _lock:
        return Statistics(**_counts)


def count(**amounts: float) -> None:
    """Add to some counters."""
    with _lock:
        _counts.update(amounts)
