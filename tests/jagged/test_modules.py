"""Modules run unchanged on jagged input, in memory that follows the values."""

import tracemalloc

import numpy as np
import pytest

import pliant
import pliant.nn.functional as F
from pliant import jagged, nn

LAYER = {"d_model": 4, "nhead": 2, "dim_feedforward": 6, "dropout": 0.0, "batch_first": True}
MODULES = {
    "attention": (lambda: nn.MultiheadAttention(4, 2, batch_first=True), lambda m, x: m(x, x[:, 1:], x[:, 1:])[0]),
    "attention weights": (lambda: nn.MultiheadAttention(4, 2), lambda m, x: m(*[x.transpose(0, 1)] * 3)[1]),
    "encoder": (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(**LAYER), 2), lambda m, x: m(x)),
    "decoder": (lambda: nn.TransformerDecoderLayer(**LAYER), lambda m, x: m(x, x[:, ::2])),
    "convolution": (lambda: nn.Conv1d(4, 3, 3, padding=1), lambda m, x: m(x.mT)),
    "gru": (lambda: nn.GRU(4, 3, batch_first=True), lambda m, x: m(x)[0]),
    "lstm": (lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), lambda m, x: m(x)[0]),
    "lstm states": (lambda: nn.LSTM(4, 3), lambda m, x: pliant.cat(m(x.transpose(0, 1))[1]).transpose(0, 1)),
}


def random_batch(lengths, width=4):
    return jagged.from_lengths(pliant.tensor(np.random.default_rng(0).normal(size=(sum(lengths), width))), lengths)


@pytest.mark.parametrize("name", MODULES)
def test_module_equals_itself_on_each_row(name):
    pliant.manual_seed(0)
    make, call = MODULES[name]
    module = make().double()

    def run(x):
        result = call(module, x).flatten()
        return result.detach(), *pliant.autograd.grad(result.sin().sum(), next(module.parameters()))

    engines = [run, pliant.compile(run)] if name == "gru" else [run]
    for lengths in ([3, 2, 7, 2], [2]):
        x = random_batch(lengths)
        results, gradients = zip(*(run(row[None]) for row in x))
        for engine in engines:
            for got, wanted in zip(engine(x), (pliant.cat(results), sum(gradients))):
                np.testing.assert_allclose(got.numpy(), wanted.numpy(), 1e-9, 1e-12)
    assert name != "gru" or engines[1].compile_count == 1


def test_an_empty_row_keeps_its_first_state():
    first = pliant.rand(1, 3, 2, dtype=pliant.float64)
    output, last = nn.RNN(4, 2, batch_first=True).double()(random_batch([0, 2, 0]), first)
    assert last[0].tolist() == [first[0, 0].tolist(), output[1][-1].tolist(), first[0, 2].tolist()]


def test_batch_norm_spans_the_batch():
    x = random_batch([3, 0, 5])
    normalized = nn.BatchNorm1d(4).double()(x.mT).mT
    np.testing.assert_allclose(normalized.values().detach(), nn.BatchNorm1d(4).double()(x.values()).detach(), 1e-9)


def test_dropout_draws_as_it_does_for_the_values():
    x = random_batch([3, 0, 5])
    results = []
    for operand in (x, x.values()):
        pliant.manual_seed(1)
        results.append(F.dropout(operand, 0.5).flatten().tolist())
    assert results[0] == results[1]
    assert 0 in results[0]


def test_one_huge_row_trains_in_memory_that_follows_the_values():
    layer = nn.TransformerEncoderLayer(**LAYER)
    x = random_batch([8] * 255 + [4096]).float()
    tracemalloc.start()
    layer(x).mean(1).square().sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The scores of the long row alone would take 128 MiB.
    assert peak < 32 * 2**20


def test_second_derivative_of_compiled_attention_from_outside():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    x, results = random_batch([3, 0, 2]).requires_grad_(), []
    for function in (attend, pliant.compile(attend)):
        (gradient,) = pliant.autograd.grad(function(x).sum(), x, create_graph=True)
        results.append(pliant.autograd.grad(gradient.square().sum(), x)[0].values().numpy())
    np.testing.assert_allclose(*results, 1e-9)


def test_a_layer_that_expects_time_first_says_so():
    x = pliant.jagged.from_lengths(pliant.ones(4, 2), [2, 2])
    for call in (lambda: pliant.nn.GRU(2, 2)(x), lambda: pliant.nn.MultiheadAttention(2, 1)(x, x, x)):
        with pytest.raises(RuntimeError, match="batch_first=True"):
            call()
