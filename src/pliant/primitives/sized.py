"""Primitives whose result can be jagged although no input is, because a jagged size is among their parameters."""

from __future__ import annotations

from typing import Any

from pliant.core.batch_axes import mark_sizes
from pliant.core.dispatch import apply
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.sizes import SymInt, is_batch, without_origin
from pliant.sizes.symbolic import require_64_bits


def is_jagged(size: object) -> bool:
    """Whether `size` differs from row to row."""
    return type(size) is not int and hasattr(size, "_apply")


class SizedPrimitive(Primitive):
    """A primitive with a parameter `shape` or `length`. Any size there, or as its `start` or `value`, may be jagged."""

    def __call__(self, *inputs: Tensor, **params: Any) -> Any:
        sizes = params["shape"] if "shape" in params else (params["length"], params.get("start", 0))
        names_batch = False
        for size in (*sizes, params["value"]) if "value" in params else sizes:
            if type(size) is not int:
                if is_jagged(size):
                    return size._apply(self, inputs, params)
                names_batch |= is_batch(size)
        if type(params.get("value")) is SymInt:
            require_64_bits(params["value"])
        if not names_batch or (inputs and inputs[0]._is_wrapper):
            return apply(self, inputs, params)
        result = apply(self, inputs, {name: without_origin(param) for name, param in params.items()})
        if "axis" not in params:
            mark_sizes(result, params["shape"] if "shape" in params else (params["length"],))
        return result
