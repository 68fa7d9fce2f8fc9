"""Look up rows of a table, one by one or reduced in bags."""

from __future__ import annotations

from typing import Any

from pliant.autograd import no_grad
from pliant.core import dtypes
from pliant.core.dtypes import computation_dtype
from pliant.core.number import read_number
from pliant.core.tensor import Tensor
from pliant.nn.functional.operands import as_float, expect_choice, expect_rank, matching
from pliant.ops.arguments import expect_tensor, require_shape, size_of
from pliant.ops.creation import arange, full, ones_like, zeros
from pliant.ops.indexing import checked_index
from pliant.ops.logic import where
from pliant.ops.shapes import cat, from_front
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import convert, overwrite, zero_where
from pliant.primitives.indexing import gather, scatter
from pliant.sizes import require


def _integers(op: str, name: str, tensor: Tensor) -> Tensor:
    if expect_tensor(op, tensor, name).dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError(f"{op}: '{name}' must be int64 or int32, not {tensor.dtype}; convert it with .long()")
    return convert(tensor, dtypes.int64)


def _padding_row(op: str, padding_idx: Any, rows: Any) -> Any:
    fits = (padding_idx >= -rows) & (padding_idx < rows)
    require(fits, op + ": padding_idx {} must be within the {} embeddings", padding_idx, rows, error=AssertionError)
    return from_front(padding_idx, rows)


@no_grad()
def _limit_norms(op: str, weight: Tensor, indices: Tensor, max_norm: Any, norm_type: Any) -> None:
    """Scale down, in place, the rows at `indices` whose norm exceeds `max_norm`."""
    indices = indices._unwrap().reshape(indices.numel())
    rows = as_float(op, gather(weight, indices))
    norms = vector_norm(rows, norm_type, -1, keepdim=True)
    weight[indices] = where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)


def _looked_up(weight: Tensor, indices: Tensor, scale_grad_by_freq: bool) -> Tensor:
    rows = gather(weight, indices)
    if not (scale_grad_by_freq and rows.requires_grad):
        return rows
    dense = indices._unwrap()
    counts = scatter(zeros(weight.shape[0], dtype=dtypes.int64), ones_like(dense), dense, combiner="add")
    return overwrite(rows / gather(counts, indices).unsqueeze(-1), rows)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of the matrix `weight` at the indices in `input`.

    The row `padding_idx` gets no gradient. With `max_norm`, longer rows that are used are first shortened in place.
    `scale_grad_by_freq` divides a row's gradient by how often it is used. `sparse` is a hint: gradients read as dense.
    """
    op = "embedding"
    expect_rank(op, "weight", weight, 2, 2)
    indices = checked_index(op, _integers(op, "input", input), 0, weight.shape[0], allow_negative=False)
    padding = None if padding_idx is None else _padding_row(op, padding_idx, weight.shape[0])
    if max_norm is not None:
        _limit_norms(op, weight, indices, max_norm, norm_type)
    rows = _looked_up(weight, indices, scale_grad_by_freq)
    if padding is None or not rows.requires_grad:
        return rows
    return where((indices == padding).unsqueeze(-1), rows.detach(), rows)
