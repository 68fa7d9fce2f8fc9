"""Multi-head attention with its projections. Batch and heads stay apart throughout, so that lengths may be jagged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pliant.core import dtypes
from pliant.core.dtypes import DType
from pliant.core.tensor import Tensor
from pliant.nn.functional.attention import masked_scores, scaled_dot_product_attention
from pliant.nn.functional.dropouts import dropout
from pliant.nn.functional.operands import expect_rank
from pliant.nn.functional.padding import pad
from pliant.nn.functional.projections import linear
from pliant.ops.pointwise.logic import where
from pliant.ops.promotion import as_tensor_of
from pliant.ops.shaping.joining import cat
from pliant.primitives.elementwise import convert
from pliant.primitives.sized import is_jagged
from pliant.sizes import require, require_equal, require_shape

_OP = "multi_head_attention_forward"


def _expect(condition: bool, template: str, *values: object) -> None:
    require(condition, f"{_OP}: {template}", *values, error=AssertionError)


def _expect_shape(
    name: str, shape: Sequence[int], expected: Sequence[int], error: type[Exception] = AssertionError
) -> None:
    require_shape(shape, expected, f"{_OP}: expected {name} to be {{1}}, not {{0}}", error)


def _projected(inputs: list[Tensor], packed: Tensor | None, separate: list[Any], bias: Tensor | None) -> list[Tensor]:
    """The queries, keys and values, from one weight for all three or else from one for each."""
    width = inputs[0].shape[-1]

    def thirds(tensor: Tensor, dim: int) -> list[Any]:
        return list(tensor.split((width, width, width), dim))

    if packed is not None and inputs[0] is inputs[1] is inputs[2]:
        return thirds(linear(inputs[0], packed, bias), -1)
    weights = separate if packed is None else thirds(packed, 0)
    _expect(all(weight is not None for weight in weights), "the weights of the input projection are missing")
    return list(map(linear, inputs, weights, [None] * 3 if bias is None else thirds(bias, 0)))


def _additive(name: str, mask: Tensor, dtype: DType) -> Tensor:
    """A mask as what it adds to the scores. A boolean mask is true where attention is not allowed."""
    _expect(mask.dtype is dtypes.bool or mask.dtype.is_floating_point, name + " must be bool or floating-point")
    return where(mask, as_tensor_of(-math.inf, dtype), 0) if mask.dtype is dtypes.bool else convert(mask, dtype)


def _merged_mask(attn_mask: Tensor | None, key_padding_mask: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
    """One additive mask that broadcasts to `(batch, heads, queries, keys)`."""
    (batch, heads, queries, _), mask = q.shape, None
    if attn_mask is not None:
        expect_rank(_OP, "attn_mask", attn_mask, 2, 3, AssertionError)
        expected = (batch * heads, queries, keys)[-attn_mask.ndim :]
        _expect_shape("the shape of attn_mask", attn_mask.shape, expected, RuntimeError)
        mask = _additive("attn_mask", attn_mask, q.dtype)
        mask = mask if mask.ndim == 2 else mask.unflatten(0, (batch, heads))
    if key_padding_mask is not None:
        _expect_shape("the shape of key_padding_mask", key_padding_mask.shape, (batch, keys))
        padding = _additive("key_padding_mask", key_padding_mask, q.dtype)[:, None, None]
        mask = padding if mask is None else mask + padding
    return mask


def _static(name: str, given: Tensor, q: Tensor) -> Tensor:
    batch, heads, _, width = q.shape
    expect_rank(_OP, name, given, 3, 3, AssertionError)
    _expect_shape(f"the first and last sizes of {name}", given.shape[::2], (batch * heads, width))
    return given.unflatten(0, (batch, heads))


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes: the output, and the attention weights if `need_weights`.

    The inputs have shape `(length, batch, features)`, or no batch. A boolean mask is true where attention is not
    allowed, and a floating-point one is added to the scores. `is_causal` says that `attn_mask` is the causal mask;
    jagged inputs need no mask with it.
    """
    expect_rank(_OP, "query", query, 2, 3, AssertionError)
    expect_rank(_OP, "key", key, query.ndim, query.ndim, AssertionError)
    expect_rank(_OP, "value", value, query.ndim, query.ndim, AssertionError)
    is_batched, width = query.ndim == 3, query.shape[-1]
    template = _OP + ": expected an embedding dimension of {}, but got {}"
    require_equal(width, embed_dim_to_check, template, embed_dim_to_check, width, error=AssertionError)
    _expect(width % num_heads == 0, "the embedding dimension {} does not divide into {} heads", width, num_heads)
    _expect_shape("the value's length and batch", value.shape[:-1], key.shape[:-1])
    _expect_shape("the key's batch", key.shape[1:-1], query.shape[1:-1], RuntimeError)
    if is_causal and attn_mask is None and not is_jagged(query.shape[0]):
        raise RuntimeError(f"{_OP}: is_causal only describes attn_mask, so pass the causal mask as well")

    def split_heads(x: Tensor) -> Tensor:
        return x.unflatten(-1, (num_heads, width // num_heads)).transpose(1, 2)

    batch_first = {id(x): x.transpose(0, 1) if is_batched else x.unsqueeze(0) for x in (query, key, value)}
    inputs = [batch_first[id(x)] for x in (query, key, value)]
    packed = None if use_separate_proj_weight else in_proj_weight
    q, k, v = map(split_heads, _projected(inputs, packed, [q_proj_weight, k_proj_weight, v_proj_weight], in_proj_bias))
    k = k if static_k is None else _static("static_k", static_k, q)
    v = v if static_v is None else _static("static_v", static_v, q)

    # These keys and values come after the given ones, and no mask hides them.
    extra = []
    if bias_k is not None or bias_v is not None:
        _expect(bias_k is not None and bias_v is not None, "give both bias_k and bias_v, or neither")
        _expect(static_k is None and static_v is None, "bias_k and bias_v cannot be added to static keys or values")
        extra.append([split_heads(bias.reshape(1, 1, -1)) for bias in (bias_k, bias_v) if bias is not None])
    if add_zero_attn:
        extra.append([as_tensor_of(0, q.dtype)] * 2)
    # Without a mask attention runs faster, so a causal one is dropped when nothing has to be merged with it.
    is_causal = is_causal and (attn_mask is None or (key_padding_mask is None and not need_weights))
    if key_padding_mask is not None and not is_batched:
        key_padding_mask = key_padding_mask.unsqueeze(0)
    mask = _merged_mask(None if is_causal else attn_mask, key_padding_mask, q, k.shape[2])
    for entries in extra:
        k, v = (cat((x, entry.expand(*x.shape[:2], 1, x.shape[3])), 2) for x, entry in zip((k, v), entries))
        mask = None if mask is None else pad(mask, (0, 1))

    weights = None
    if need_weights:
        scores = masked_scores(q, k, mask, is_causal, q.shape[-1] ** -0.5)
        weights = dropout(scores.softmax(-1), dropout_p, training)
        attended = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if is_batched else weights.squeeze(0)
    else:
        attended = scaled_dot_product_attention(q, k, v, mask, dropout_p if training else 0.0, is_causal)
    output = linear(attended.transpose(1, 2).flatten(-2), out_proj_weight, out_proj_bias)
    return output.transpose(0, 1).contiguous() if is_batched else output.squeeze(0), weights
