"""Nested jagged dimensions, against the same computation on nested lists."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pliant
import pliant.nn.functional as F
from pliant import jagged

DOCUMENTS = st.lists(st.lists(st.lists(st.integers(-9, 9), max_size=4), max_size=3), max_size=3)
# Each op on a (documents, sentences, words) tensor, and on the sentences of one document.
OPS = [
    (lambda x: x.sum(2), lambda d: [sum(s) for s in d]),
    (lambda x: x.sum((1, 2)), lambda d: sum(map(sum, d))),
    (lambda x: x - x.sum(2, keepdim=True), lambda d: [[w - sum(s) for w in s] for s in d]),
    (lambda x: x * x.shape[2] + x.shape[1], lambda d: [[w * len(s) + len(d) for w in s] for s in d]),
    (lambda x: x.flatten(1), lambda d: [w for s in d for w in s]),
    (lambda x: x[:, -2:, 1:], lambda d: [s[1:] for s in d[-2:]]),
    (lambda x: x.flip(1, 2), lambda d: [s[::-1] for s in d[::-1]]),
    (lambda x: x.cumsum(2), lambda d: [np.cumsum(s).tolist() for s in d]),
    (lambda x: x.sort(2).values, lambda d: [sorted(s) for s in d]),
    (lambda x: x[x.sum(2) > 0], lambda d: [s for s in d if sum(s) > 0]),
    (lambda x: x[x > 0], lambda d: [w for s in d for w in s if w > 0]),
    (lambda x: pliant.cat([x, x[:, :1]], 1), lambda d: d + d[:1]),
    (lambda x: pliant.cat([x, x], 2), lambda d: [s + s for s in d]),
    (lambda x: pliant.cat([x, x]).flip(0)[len(x) :].flip(0), lambda d: d),
    (lambda x: jagged.positions(x, 1), lambda d: [[i] * len(s) for i, s in enumerate(d)]),
    (lambda x: (x[..., None] @ x[:, :, None]).sum(3), lambda d: [[w * sum(s) for w in s] for s in d]),
]


@settings(max_examples=12)
@given(DOCUMENTS)
@example([[[1, 2, 3], [], [-4]], [], [[5, -6]]])
def test_ops_on_two_levels(documents):
    x = jagged.from_list(documents, dtype=pliant.int64, levels=2)
    assert x.flatten(0, 1).tolist() == [sentence for document in documents for sentence in document]
    for number, (op, on_document) in enumerate(OPS):
        assert op(x).tolist() == list(map(on_document, documents)), number


def test_five_levels_and_no_more():
    rows = [[[[[[1.0, 2.0], []]], []]], [], [[[[[3.0]]]]]]
    x = jagged.from_list(rows, levels=5)
    assert x.tolist() == rows
    assert x.to_padded().shape == (3, 1, 2, 1, 2, 2)
    assert jagged.from_offsets(x.values(), [x.offsets(level) for level in range(5)]).tolist() == rows
    assert x.sum((1, 2, 3, 4, 5)).tolist() == [3, 0, 3]
    with pytest.raises(ValueError, match="at most 5"):
        jagged.from_lengths(x, [3])


def test_hierarchical_attention_compiles_once():
    def encode(values, offsets):
        words = jagged.from_offsets(values, offsets)
        sentences = F.scaled_dot_product_attention(words, words, words).sum(2)
        documents = F.scaled_dot_product_attention(sentences, sentences, sentences).sum(1)
        return documents.detach(), *pliant.autograd.grad(documents.square().sum(), values)

    def by_hand(x):
        return ((x @ x.T / 2).softmax(1) @ x).sum(0)

    compiled = pliant.compile(encode)
    for offsets in ([[0, 2, 3], [0, 3, 4, 6]], [[0, 1], [0, 1]]):
        values = pliant.tensor(np.random.default_rng(0).normal(size=(offsets[1][-1], 4)), requires_grad=True)
        sentences = pliant.stack([by_hand(part) for part in values.split(np.diff(offsets[1]).tolist())])
        documents = pliant.stack([by_hand(part) for part in sentences.split(np.diff(offsets[0]).tolist())])
        expected = documents.detach(), *pliant.autograd.grad(documents.square().sum(), values)
        for engine in (encode, compiled):
            for got, wanted in zip(engine(values, list(map(pliant.tensor, offsets))), expected):
                np.testing.assert_allclose(got.numpy(), wanted.numpy(), 1e-9)
    assert compiled.compile_count == 1


def test_an_inner_length_is_expanded_over_the_level_that_holds_it():
    x = jagged.from_list([[[3.0, 1.0], [2.0]], []], levels=2)
    inner = pliant.arange(x.shape[2])
    assert inner.expand(x.shape).tolist() == [[[0, 1], [0]], []]
    assert x.index_copy(2, inner.flip(0), x).tolist() == [[[1, 3], [2]], []]


def test_as_many_inner_rows_as_outer_ones():
    x = jagged.from_list([[[3.0, 1.0], [2.0]], []], levels=2)
    assert x.sort(2).values.tolist() == [[[1, 3], [2]], []]
