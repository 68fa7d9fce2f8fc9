"""Attention within each row of a packed batch, in memory that is linear in the rows' lengths.

Both primitives take `query[Tq, H, D]`, `key[Tk, H, D]`, `value[Tk, H, Dv]`, the offsets of the rows in query and in
key, and a 0-d scale. With `causal`, query `i` of a row sees its keys 0 to `i`. A query whose scores are all minus
infinity, or that has no keys, gives an output of 0 and a logsumexp of minus infinity.

First derivatives are tiled too. Higher ones use the plain definition, which holds every pair of a query and a key.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from pliant.core.blas import single_threaded_blas
from pliant.core.contract import FLAG, FLOATING_KIND, Conditions, Signature, same_sizes
from pliant.core.number import read_number
from pliant.core.primitive import RESULT, Primitive, TensorType
from pliant.core.tape import Gradients
from pliant.core.tensor import Tensor
from pliant.primitives.block_products import segment_matmul
from pliant.primitives.creation import iota, number, zeros_like
from pliant.primitives.elementwise import where, zero_where
from pliant.primitives.indexing import gather
from pliant.primitives.segments import (
    cuts,
    is_offset_vector,
    lengths_of,
    segment_ids,
    segment_offsets,
    segment_reduce,
    spread,
    starts_of,
)

# A tile is some queries of one row against all the keys that they see. It has about this many scores.
_TILE_SCORES = 1 << 20
_FEWEST_QUERIES = 16


def _tiles(
    query: np.ndarray,
    key: np.ndarray,
    query_offsets: np.ndarray,
    key_offsets: np.ndarray,
    scale: np.ndarray,
    causal: bool,
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """The queries, the keys and the `[H, queries, keys]` scores of each tile."""
    rows = zip(itertools.pairwise(query_offsets.tolist()), itertools.pairwise(key_offsets.tolist()))
    for (first, last), (key_start, key_stop) in rows:
        if key_start == key_stop:
            continue
        step = max(_TILE_SCORES // max((key_stop - key_start) * query.shape[1], 1), _FEWEST_QUERIES)
        for start in range(first, last, step):
            stop = min(start + step, last)
            queries = slice(start, stop)
            keys = slice(key_start, min(key_stop, key_start + stop - first) if causal else key_stop)
            scores = (query[queries].swapaxes(0, 1) * scale) @ key[keys].transpose(1, 2, 0)
            if causal:
                is_hidden = np.arange(keys.stop - key_start) > np.arange(start - first, stop - first)[:, None]
                np.copyto(scores, -np.inf, where=is_hidden)
            yield queries, keys, scores


def _weights(scores: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """`exp(scores - reference)`, in the memory of `scores`."""
    scores -= np.where(reference == -np.inf, 0, reference)[..., None]
    return np.exp(scores, out=scores)


class _Pairs:
    """The plain definition: every pair of a query and a key of one row, in the order of the queries."""

    def __init__(self, query: Tensor, key: Tensor, query_offsets: Tensor, key_offsets: Tensor) -> None:
        self.lengths = lengths_of(query_offsets), lengths_of(key_offsets)
        offsets = segment_offsets(self.lengths[0] * self.lengths[1])
        self.offsets = {"qd": query_offsets, "kd": key_offsets, "qk": offsets}
        self.totals = {"qd": query.shape[0], "kd": key.shape[0], "qk": read_number(offsets[-1], 0)}
        self.by_query = segment_offsets(spread(self.lengths[1], query_offsets, query.shape[0]))
        self.queries = segment_ids(self.by_query, total=self.totals["qk"])

    def product(self, formula: str, left: Tensor, right: Tensor) -> Tensor:
        """A product within each row, in the notation of `einsum`."""
        letters = tuple(formula.replace("->", ",").split(","))
        offsets = (self.offsets[pair] for pair in letters)
        total = self.totals[letters[2]]
        return segment_matmul(left, right, *offsets, *self.lengths, letters=letters, jagged="qk", total=total)

    def sum_over_keys(self, pairs: Tensor) -> Tensor:
        """One number for each query and head."""
        return segment_reduce(pairs, self.by_query, "add")

    def weights(self, query: Tensor, key: Tensor, scale: Tensor, logsumexp: Tensor, causal: bool) -> Tensor:
        """The softmax of the scores."""
        reference = zero_where(logsumexp == -math.inf, logsumexp)
        scores = self.product("qd,kd->qk", query, key) * scale - gather(reference, self.queries)
        if causal:
            row_starts = spread(starts_of(self.offsets["qd"]), self.offsets["qk"], self.totals["qk"])
            key_positions = iota(length=self.totals["qk"]) - gather(self.by_query, self.queries)
            is_hidden = (key_positions > self.queries - row_starts).unsqueeze(1)
            scores = where(is_hidden, number(-math.inf, scores.dtype), scores)
        return scores.exp()


class _Attention(Primitive):
    def requires(self, *inputs: TensorType, causal: bool) -> Conditions:
        yield from (len(x.shape) == rank for x, rank in zip(inputs, (3, 3, 3, 1, 1, 0)))
        query, key, value, query_offsets, key_offsets, _, *results = (x.shape for x in inputs)
        yield from is_offset_vector(inputs[3])
        yield from same_sizes((*query[1:], *key[:2], *query_offsets), (*key[1:], *value[:2], *key_offsets))
        for shape, expected in zip(results, ((*query[:2], value[2]), query[:2], (*query[:2], value[2]))):
            yield from same_sizes(shape, expected)

    def requires_of_elements(self, *inputs: Tensor, causal: bool) -> Iterator[Tensor]:
        query, key, _, query_offsets, key_offsets = inputs[:5]
        yield from cuts(query_offsets, query.shape[0])
        yield from cuts(key_offsets, key.shape[0])


class AttentionForward(_Attention):
    """Gives `output[Tq, H, Dv]` and `logsumexp[Tq, H]`."""

    signature = Signature("TTTiiT", FLOATING_KIND, causal=FLAG)
    jagged_rule = "attention"
    has_many_results = True

    def infer(
        self, query: TensorType, key: TensorType, value: TensorType, *_: TensorType, causal: bool
    ) -> tuple[TensorType, ...]:
        return TensorType((*query.shape[:2], value.shape[2]), query.dtype), TensorType(query.shape[:2], query.dtype)

    def evaluate(
        self, query: np.ndarray, key: np.ndarray, value: np.ndarray, *rest: np.ndarray, causal: bool
    ) -> tuple[np.ndarray, ...]:
        output = np.zeros((*query.shape[:2], value.shape[2]), query.dtype)
        logsumexp = np.full(query.shape[:2], -np.inf, query.dtype)
        with single_threaded_blas():
            for queries, keys, scores in _tiles(query, key, rest[0], rest[1], rest[2], causal):
                highest = scores.max(2)
                weights = _weights(scores, highest)
                sums = weights.sum(2)
                mixed = weights @ value[keys].swapaxes(0, 1) / np.where(sums == 0, 1, sums)[..., None]
                output[queries] = mixed.swapaxes(0, 1)
                logsumexp[queries] = (highest + np.log(sums)).T
        return output, logsumexp

    def reads(self, position: int, count: int) -> Collection[int]:
        return (*range(count), RESULT)

    def backward(
        self,
        grads: Gradients,
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        *,
        causal: bool,
    ) -> Gradients:
        grad_output = zeros_like(results[0]) if grads[0] is None else grads[0]
        grad_query, grad_key, grad_value = attention_backward(*inputs, *results, grad_output, causal=causal)
        if grads[1] is not None:
            query, key, _, query_offsets, key_offsets, scale = inputs
            pairs = _Pairs(query, key, query_offsets, key_offsets)
            slopes = pairs.weights(query, key, scale, results[1], causal) * gather(grads[1] * scale, pairs.queries)
            grad_query = grad_query + pairs.product("qk,kd->qd", slopes, key)
            grad_key = grad_key + pairs.product("qk,qd->kd", slopes, query)
        return grad_query, grad_key, grad_value, None, None, None


class AttentionBackward(_Attention):
    """Also takes `output`, `logsumexp` and `grad_output`. Gives the gradients of query, key and value."""

    signature = Signature("TTTiiTTTT", FLOATING_KIND, causal=FLAG)
    jagged_rule = "attention"
    has_many_results = True

    def infer(self, *inputs: TensorType, causal: bool) -> tuple[TensorType, ...]:
        return inputs[:3]

    def evaluate(self, *arrays: np.ndarray, causal: bool) -> tuple[np.ndarray, ...]:
        query, key, value, query_offsets, key_offsets, scale, output, logsumexp, grad_output = arrays
        grad_query, grad_key, grad_value = (np.zeros(array.shape, array.dtype) for array in arrays[:3])
        baselines = (grad_output * output).sum(2)
        with single_threaded_blas():
            for queries, keys, scores in _tiles(query, key, query_offsets, key_offsets, scale, causal):
                weights = _weights(scores, logsumexp[queries].T)
                grad = grad_output[queries].swapaxes(0, 1)
                grad_value[keys] += (weights.swapaxes(1, 2) @ grad).swapaxes(0, 1)
                weights *= grad @ value[keys].transpose(1, 2, 0) - baselines[queries].T[..., None]
                grad_query[queries] = (weights @ key[keys].swapaxes(0, 1)).swapaxes(0, 1) * scale
                grad_key[keys] += (weights.swapaxes(1, 2) @ query[queries].swapaxes(0, 1)).swapaxes(0, 1) * scale
        return grad_query, grad_key, grad_value

    def reads(self, position: int, count: int) -> Collection[int]:
        return range(count)

    def backward(
        self,
        grads: Gradients,
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        *,
        causal: bool,
    ) -> Gradients:
        query, key, value, query_offsets, key_offsets, scale, output, logsumexp, grad_output = inputs
        for_query, for_key, for_value = (zeros_like(x) if grad is None else grad for grad, x in zip(grads, inputs))
        pairs = _Pairs(query, key, query_offsets, key_offsets)
        product = pairs.product
        # What `evaluate` computed: the gradient of a score is its weight times its advantage.
        weights = pairs.weights(query, key, scale, logsumexp, causal)
        advantages = product("qd,kd->qk", grad_output, value) - gather((grad_output * output).sum(2), pairs.queries)
        slopes = weights * advantages * scale
        # Back through it. `for_x` is the gradient that arrives for `x`.
        for_slopes = product("qd,kd->qk", for_query, key) + product("qd,kd->qk", query, for_key)
        for_advantages = for_slopes * weights * scale
        for_scores = weights * product("qd,kd->qk", grad_output, for_value) + for_advantages * advantages
        for_baselines = -pairs.sum_over_keys(for_advantages).unsqueeze(2)
        through_weights = product("qk,kd->qd", weights, for_value) + product("qk,kd->qd", for_advantages, value)
        return (
            product("qk,kd->qd", for_scores, key) * scale + product("qk,kd->qd", slopes, for_key),
            product("qk,qd->kd", for_scores, query) * scale + product("qk,qd->kd", slopes, for_query),
            product("qk,qd->kd", for_advantages, grad_output),
            *(None, None, None),
            for_baselines * grad_output,
            -pairs.sum_over_keys(for_scores),
            through_weights + for_baselines * output,
        )


attention_forward = AttentionForward("attention_forward")
attention_backward = AttentionBackward("attention_backward")
