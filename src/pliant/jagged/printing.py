"""Jagged tensors as text: one row a line, each laid out as a dense tensor is."""

from __future__ import annotations

import re
import textwrap
from typing import TYPE_CHECKING, cast

from pliant.core import dtypes
from pliant.core.arrays import is_array
from pliant.core.state import state
from pliant.sizes import shown

if TYPE_CHECKING:
    from pliant.core.tensor import Tensor
    from pliant.jagged.tensor import JaggedTensor

_MOST_ROWS, _EDGE_ROWS = 12, 3


def _body(x: Tensor) -> str:
    """The brackets and elements of a tensor, with later lines indented as if the first began the line."""
    if not x._is_wrapper:
        elements = re.match(r"(?s).*\]", repr(x)) if x.ndim else None
        text = repr(x.item()) if elements is None else " " * len("tensor(") + elements.group().removeprefix("tensor(")
        return textwrap.dedent(text)
    x = cast("JaggedTensor", x)
    level, axes = x._packing
    if axes[0] is None:
        x = type(x)(x._values, type(x._packing)(level, (0, *(axis if axis is None else axis + 1 for axis in axes[1:]))))
    count, batch = level.chain[0].total(), x._packing.axes[0]
    rows = range(count) if count <= _MOST_ROWS else [*range(_EDGE_ROWS), None, *range(count - _EDGE_ROWS, count)]
    values = x._values if not level.depth else None
    lines = ["..." if row is None else _body(x.select(batch, row) if values is None else values[row]) for row in rows]
    return "[" + textwrap.indent(",\n".join(lines), " ").removeprefix(" ") + "]"


def text_of(x: JaggedTensor) -> str:
    """The `repr` of a jagged tensor. The rows come first, wherever the batch stands in the shape."""
    is_known = state.interpreter is None and is_array(x._values._data)
    body = _body(x.detach()) if is_known else "..."
    notes = [f"size={shown(x.shape) if is_known else tuple(x.shape)}"]
    if x.is_cuda:
        notes.append(f"device='{x.device}'")
    if x.dtype is not dtypes.default_of(x.dtype.kind):
        notes.append(f"dtype={x.dtype}")
    if x.requires_grad:
        notes.append("requires_grad=True" if x.is_leaf else f"grad_fn=<{x.grad_fn.name()}>")
    return "jagged(" + ", ".join([textwrap.indent(body, " " * len("jagged(")).lstrip(), *notes]) + ")"
