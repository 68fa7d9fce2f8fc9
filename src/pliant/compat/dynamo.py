"""`pliant._dynamo` and `pliant._inductor`: private names of PyTorch's compiler that training scripts use anyway."""

from __future__ import annotations

from collections.abc import Sequence

from pliant import compiler
from pliant.compat import compiler_switches as config
from pliant.core.tensor import Tensor

__all__ = ["config", "graph_break", "mark_dynamic", "mark_static", "maybe_mark_dynamic"]

# The import system looks for `config` only in something that has a path.
__path__: list[str] = []


def mark_dynamic(t: Tensor, index: int | Sequence[int] | None = None, **bounds: int | None) -> None:
    """A speed hint about which sizes vary. Every size may."""


mark_static = maybe_mark_dynamic = mark_dynamic


def graph_break(msg: str = "") -> None:
    """A hint to end a graph here. The results are the same without."""


def __getattr__(name: str) -> object:
    return getattr(compiler, name)
