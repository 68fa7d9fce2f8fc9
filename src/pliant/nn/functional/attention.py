"""Scaled dot-product attention, on dense and on jagged tensors."""

from __future__ import annotations

import math
import operator
from typing import Any

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, weighted
from pliant.jagged.products import tiled_attention
from pliant.nn.functional.dropouts import dropout
from pliant.ops.arguments import expect_tensor
from pliant.ops.autocast import autocasting
from pliant.ops.making.creation import arange
from pliant.ops.promotion import as_tensor_of, broadcast_into, broadcast_shape
from pliant.primitives.elementwise import convert
from pliant.primitives.reductions import reduce_max, reduce_sum
from pliant.primitives.sized import is_jagged
from pliant.sizes import prove, require, require_equal, shown, sym_max

_OP = "scaled_dot_product_attention"


def check_operands(op: str, query: Tensor, key: Tensor, value: Tensor) -> None:
    """Raise unless these are the operands of some attention."""
    for name, operand in (("query", query), ("key", key), ("value", value)):
        if expect_tensor(op, operand, name).ndim < 2:
            raise RuntimeError(f"{op}: the {name} needs shape (..., length, features), not {shown(operand.shape)}")
        if operand.dtype is not query.dtype or not operand.dtype.is_floating_point:
            found = query.dtype, key.dtype, value.dtype
            raise RuntimeError(f"{op}: query, key and value must have one floating-point dtype, but have {found}")
        if is_jagged(operand.shape[-1]):
            raise RuntimeError(f"{op}: the features of the {name} are jagged in shape {shown(operand.shape)}")
    template = op + ": the query {} and the key {} must have the same last size"
    require_equal(query.shape[-1], key.shape[-1], template, tuple(query.shape), tuple(key.shape))
    template = op + ": the key {} and the value {} must have the same length"
    require_equal(key.shape[-2], value.shape[-2], template, tuple(key.shape), tuple(value.shape))


def _group_size(op: str, x: Tensor, query: Tensor) -> int:
    """How many query heads share each key or value head."""
    if min(x.ndim, query.ndim) < 3:
        raise RuntimeError(f"{op}: enable_gqa needs shapes (..., heads, length, features), not {shown(x.shape)}")
    heads, wanted = x.shape[-3], query.shape[-3]
    group = wanted // sym_max(heads, 1)
    require(heads * group == wanted, op + ": {} key or value heads do not divide {} query heads", heads, wanted)
    return group


def with_repeated_heads(op: str, x: Tensor, query: Tensor) -> Tensor:
    """Key or value heads, each repeated for the group of query heads that shares it. Compiled, that copies nothing."""
    group = _group_size(op, x, query)
    if prove(group == 1):
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], group, *x.shape[-2:]).flatten(-4, -3)


def _product_by_groups(rows: Tensor, shared: Tensor) -> Tensor:
    """`rows @ shared`, for one row in each query head. The heads of a group make the rows of one product."""
    grouped = rows.squeeze(-2).unflatten(-2, (shared.shape[-3], _group_size(_OP, shared, rows)))
    return (grouped @ shared).flatten(-3, -2).unsqueeze(-2)


def _masked(scores: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if causal:
        is_seen = arange(scores.shape[-1]).unsqueeze(-2) <= arange(scores.shape[-2]).unsqueeze(-1)
        scores = scores.where(is_seen, -math.inf)
    if mask is None:
        return scores
    broadcast_into(_OP, mask, scores.shape)  # only to check that the mask does not widen the scores
    return scores.where(mask, -math.inf) if mask.dtype is dtypes.bool else scores + convert(mask, scores.dtype)


def masked_scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: Any) -> Tensor:
    """The scaled product of each query with each key, and minus infinity where the query may not see the key."""
    return _masked((query * scale) @ key.transpose(-1, -2), mask, causal)


def attention_weights(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax of the scores, and their logsumexp. A query that sees no key gives zeros, as does its gradient."""
    axes = (scores.ndim - 1,)
    peak = reduce_max(scores.detach(), axes=axes)
    weights = (scores - peak.where(peak != -math.inf, 0)).exp()
    total = reduce_sum(weights, axes=axes)
    total = total.where(total != 0, 1)
    return weights * (1 / total), peak + total.log()


@compiled_when_large(work=weighted(16))
def _plain_attention(
    operands: list[Tensor], mask: Tensor | None, dropout_p: float | None, causal: bool, scale: Tensor, by_groups: bool
) -> Tensor:
    query, key, value = (convert(x, scale.dtype) for x in operands)
    multiply = _product_by_groups if by_groups else operator.matmul
    weights, _ = attention_weights(_masked(multiply(query * scale, key.transpose(-1, -2)), mask, causal))
    return multiply(weights if dropout_p is None else dropout(weights, dropout_p), value)


@compiled_when_large(work=weighted(16))
def _dense_attention(operands: list[Tensor], scale: Tensor, causal: bool) -> Tensor:
    """With the queries as its second dimension, as they lie. Packing the operands is then part of one program."""
    query, key, value = operands
    return tiled_attention(query, key, value, scale, causal).movedim(-2, 1)


@autocasting
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + mask) @ value`, for operands of shape `(..., length, features)`.

    Either length may be jagged. A boolean mask is true where a query may see a key. The scores are not stored,
    unless there is a mask or dropout and `backward()` is called outside a compiled function.
    """
    check_operands(_OP, query, key, value)
    if attn_mask is not None:
        if is_causal:
            raise RuntimeError(f"{_OP}: attn_mask cannot be set together with is_causal=True; put both in the mask")
        if expect_tensor(_OP, attn_mask, "attn_mask").dtype not in (dtypes.bool, dtypes.float32, query.dtype):
            raise RuntimeError(f"{_OP}: attn_mask must be boolean or have the query's dtype, not {attn_mask.dtype}")
    # One query has few scores, and its time is that of reading the keys and the values: once, where they lie.
    is_dense = not any(x.is_nested for x in (query, key, value))
    is_single = is_dense and prove(query.shape[-2] == 1)
    by_groups = is_single and bool(enable_gqa)
    if by_groups:
        _group_size(_OP, key, query), _group_size(_OP, value, query)
    elif enable_gqa:
        key, value = with_repeated_heads(_OP, key, query), with_repeated_heads(_OP, value, query)
    dtype, wide, operands = query.dtype, dtypes.computation_dtype(query.dtype), [query, key, value]
    factor = as_tensor_of(sym_max(query.shape[-1], 1) ** -0.5 if scale is None else scale, wide).detach()
    own = 3 if by_groups else 2
    batch = broadcast_shape(_OP, *(x.shape[:-own] for x in operands))
    operands = [broadcast_into(_OP, x, (*batch, *x.shape[-own:])) for x in operands]
    has_dropout, causal = bool(dropout_p != 0), bool(is_causal)
    if attn_mask is not None or has_dropout or is_single:
        result = _plain_attention(operands, attn_mask, dropout_p if has_dropout else None, causal, factor, by_groups)
    else:
        query, key, value = (convert(x if batch else x[None], wide) for x in operands)
        if is_dense:
            result = _dense_attention([query, key, value], factor, causal).movedim(1, -2)
        else:
            result = tiled_attention(query, key, value, factor, causal)
        result = result if batch else result.squeeze(0)
    return convert(result, dtype)
