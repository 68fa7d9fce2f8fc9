"""The random functions have the right distributions, and draw the same values eager and compiled."""

import numpy as np
import pytest

import pliant
from pliant.nn import functional as F

RANDOM = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout1d": lambda x: F.dropout1d(x[..., 0], 0.3),
    "dropout2d": lambda x: F.dropout2d(x, 0.3),
    "dropout3d": lambda x: F.dropout3d(x[..., None], 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x, 0.3, training=True),
    "rrelu": lambda x: F.rrelu(x, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x, 0.7, hard=True, dim=1),
}


@pytest.fixture(autouse=True)
def seeded():
    pliant.manual_seed(0)


@pytest.mark.parametrize("name", RANDOM)
def test_compiled_draws_are_the_eager_ones_and_fresh(name):
    def with_gradient(x):
        y = RANDOM[name](x)
        return y.detach(), pliant.autograd.grad((y * y).sum(), x)[0]

    def run(function):
        pliant.manual_seed(1)
        return [result.numpy() for x in inputs for result in function(x)]

    inputs = [pliant.randn(n, 6, n + 1, 2, requires_grad=True) for n in (5, 0, 1)]
    inputs.insert(0, inputs[0])
    compiled = pliant.compile(with_gradient)
    eager = run(with_gradient)
    for got, want in zip(run(compiled), eager, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    assert not np.array_equal(eager[0], eager[2])
    assert compiled.compile_count == 1


def test_dropout_zeroes_a_share_and_keeps_the_mean():
    y = F.dropout(pliant.ones(100_000), 0.3).numpy()
    np.testing.assert_allclose(np.unique(y), [0, 1 / 0.7], rtol=1e-6)
    assert (y == 0).mean() == pytest.approx(0.3, abs=0.006)


def test_dropout_at_its_limits():
    x = pliant.ones(100)
    assert F.dropout(x, 0.0) is x
    assert F.dropout(x, 0.5, training=False) is x
    assert not F.dropout(x, 1.0).any()
    assert not F.alpha_dropout(x, 1.0, training=True).any()
    assert F.dropout(x, 0.5, inplace=True) is x
    assert set(x.tolist()) == {0, 2}


def test_a_changing_probability_compiles_once():
    dropout, x = pliant.compile(F.dropout), pliant.ones(20_000)
    for p in (0.2, 0.7, 1.0):
        assert (dropout(x, p) == 0).float().mean().item() == pytest.approx(p, abs=0.015)
    assert dropout.compile_count == 1


@pytest.mark.parametrize(
    ("function", "channels", "space"),
    [
        (F.dropout1d, (80, 50), (3,)),
        (F.dropout1d, (4000,), (3,)),
        (F.dropout2d, (80, 50), (2, 2)),
        (F.dropout3d, (80, 50), (2, 1, 2)),
        (F.dropout3d, (4000,), (2, 1, 2)),
        (F.feature_alpha_dropout, (80, 50), (3,)),
    ],
)
def test_channel_dropout_drops_whole_channels(function, channels, space):
    y = function(pliant.ones(*channels, *space), 0.25, training=True).numpy().reshape(4000, -1)
    assert (y == y[:, :1]).all()
    assert (y[:, 0] == y.min()).mean() == pytest.approx(0.25, abs=0.03)


def test_alpha_dropout_keeps_mean_and_variance():
    y = F.alpha_dropout(pliant.randn(100_000), 0.3, training=True).numpy()
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.02)


def test_rrelu_draws_uniform_slopes():
    slopes = -F.rrelu(-pliant.ones(50_000), 0.1, 0.5, training=True).numpy()
    np.testing.assert_allclose(np.quantile(slopes, [0, 0.25, 0.5, 0.75, 1]), [0.1, 0.2, 0.3, 0.4, 0.5], atol=0.005)
    assert F.rrelu(pliant.ones(9), training=True).tolist() == [1] * 9


def test_gumbel_softmax_draws_from_the_softmax():
    probabilities = np.array([0.1, 0.6, 0.3], np.float32)
    logits = pliant.from_numpy(np.log(probabilities)).expand(30_000, 3)
    hard, soft = F.gumbel_softmax(logits, hard=True).numpy(), F.gumbel_softmax(logits, tau=2.0).numpy()
    assert set(np.unique(hard)) == {0, 1}
    np.testing.assert_allclose(hard.mean(0), probabilities, atol=0.012)
    np.testing.assert_allclose(np.bincount(soft.argmax(1)) / len(soft), probabilities, atol=0.012)
    np.testing.assert_allclose(soft.sum(1), 1, rtol=1e-5)
