"""Primitives whose result can be jagged although no input is, because a jagged size is among their parameters."""

from __future__ import annotations

from typing import Any

from pliant.core.dispatch import apply
from pliant.core.primitive import Primitive


def is_jagged(size: Any) -> bool:
    """Whether `size` differs from row to row."""
    return type(size) is not int and hasattr(size, "_apply")


class SizedPrimitive(Primitive):
    """A primitive with a parameter `shape` or `length`. Any size there, or as its `start` or `value`, may be jagged."""

    def __call__(self, *inputs: Any, **params: Any) -> Any:
        sizes = params["shape"] if "shape" in params else (params["length"], params.get("start", 0))
        for size in (*sizes, params["value"]) if "value" in params else sizes:
            if type(size) is not int and is_jagged(size):
                return size._apply(self, inputs, params)
        return apply(self, inputs, params)
