"""Random ops have the right distributions, and one seed gives one stream in every mode."""

import copy

import numpy as np
import pytest
from scipy import stats

import pliant

COUNT = 50_000
SIGNIFICANCE = 1e-4


@pytest.fixture(autouse=True)
def seeded():
    pliant.manual_seed(0)


@pytest.mark.parametrize("dtype", [pliant.float32, pliant.float64])
@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (pliant.rand_like, stats.uniform()),
        (pliant.randn_like, stats.norm()),
        (lambda x: x.uniform_(-2, 3), stats.uniform(-2, 5)),
        (lambda x: x.normal_(1, 3), stats.norm(1, 3)),
        (lambda x: pliant.normal(x + 1, 3), stats.norm(1, 3)),
        (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
        (lambda x: x.log_normal_(1, 0.5), stats.lognorm(0.5, scale=np.e)),
        (lambda x: x.cauchy_(1, 3), stats.cauchy(1, 3)),
    ],
)
def test_continuous_distributions(draw, distribution, dtype):
    values = draw(pliant.zeros(COUNT, dtype=dtype))
    assert values.dtype is dtype
    assert stats.kstest(values.numpy(), distribution.cdf).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (lambda: pliant.randint(-2, 3, (COUNT,)) + 2, [0.2] * 5),
        (lambda: pliant.empty(COUNT).random_(4), [0.25] * 4),
        (lambda: pliant.empty(COUNT, dtype=pliant.bool).random_(), [0.5] * 2),
        (lambda: pliant.empty(COUNT).bernoulli_(0.3), [0.7, 0.3]),
        (lambda: pliant.full((COUNT,), 0.9).bernoulli(), [0.1, 0.9]),
        (lambda: pliant.empty(COUNT, dtype=pliant.int64).geometric_(0.6).clamp(max=3) - 1, [0.6, 0.24, 0.16]),
        (lambda: pliant.tensor([1.0, 2, 7]).multinomial(COUNT, replacement=True), [0.1, 0.2, 0.7]),
        (lambda: pliant.tensor([1.0, 2, 7]).expand(COUNT, 3).multinomial(2)[:, 0], [0.1, 0.2, 0.7]),
        (lambda: pliant.randint(-(2**63), 2**63 - 1, (COUNT,)) >= 2**62, [0.75, 0.25]),
    ],
)
def test_discrete_distributions(draw, chances):
    assert stats.chisquare(np.bincount(draw().long().numpy()), COUNT * np.array(chances)).pvalue > SIGNIFICANCE


def test_neighbouring_positions_calls_and_seeds_are_independent():
    first, second = pliant.rand(COUNT + 1).numpy(), pliant.rand(COUNT).numpy()
    reseeded = pliant.rand(COUNT, generator=pliant.Generator().manual_seed(1)).numpy()
    for other in (first[1:], second, reseeded):
        assert stats.chisquare(np.histogram2d(first[:-1], other, 16)[0].ravel()).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("dtype", [pliant.float16, pliant.bfloat16])
def test_narrow_floats_never_reach_the_high_end(dtype):
    assert pliant.rand(COUNT, dtype=dtype).max() < 1
    assert pliant.empty(COUNT, dtype=dtype).uniform_(1, 2).max() < 2


def test_complex_normal_values_have_unit_variance():
    assert pliant.randn(COUNT, dtype=pliant.complex64).var().item() == pytest.approx(1, abs=0.02)


def test_orders_hold_each_position_once_and_skip_zero_weights():
    order = pliant.randperm(100).tolist()
    assert order != sorted(order) == list(range(100))
    weights = pliant.tensor([0.0, 1, 0, 3, 0]).expand(100, 5)
    assert set(weights.multinomial(2).sum(1).tolist()) == {4}
    assert set(weights.multinomial(9, replacement=True).flatten().tolist()) == {1, 3}


def test_a_saved_state_resumes_the_stream():
    generator = pliant.Generator().manual_seed(2**64 - 1)
    pliant.rand(3, generator=generator)
    duplicate = copy.deepcopy(generator)
    pliant.set_rng_state(generator.get_state())
    draws = [pliant.randn(5, generator=source).tolist() for source in (generator, duplicate, None)]
    assert draws[0] == draws[1] == draws[2]
    assert pliant.initial_seed() == 2**64 - 1


def test_compiled_code_draws_what_eager_code_does():
    def draw(x):
        wide = pliant.rand(x.shape, dtype=pliant.float64)
        return pliant.rand_like(x), wide, pliant.randn_like(x), pliant.randint(7, x.shape), x.bernoulli()

    compiled, results = pliant.compile(draw), []
    for function in (draw, compiled):
        pliant.manual_seed(3)
        results.append([y for n in (5, 5, 0, 1, 40) for y in function(pliant.full((n, 3), 0.5))])
    for eager, native in zip(*results):
        np.testing.assert_allclose(native.numpy(), eager.numpy(), rtol=1e-5, atol=1e-6)
    assert compiled.compile_count == 1


def test_a_failed_compiled_call_leaves_the_stream_alone():
    compiled = pliant.compile(lambda p: (pliant.rand_like(p) * p).bernoulli())
    compiled(pliant.ones(4))
    before = pliant.get_rng_state()
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        compiled(-pliant.ones(4))
    assert pliant.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pliant.randint(3, 3, (2,)), "must be less than"),
        (lambda: pliant.randint(300, (2,), dtype=pliant.uint8), "out of bounds"),
        (lambda: pliant.rand(2, dtype=pliant.int64), "not implemented"),
        (lambda: pliant.empty(2).normal_(0, -1), "must not be negative"),
        (lambda: pliant.empty(2).uniform_(1, 0), "low end"),
        (lambda: pliant.empty(2).bernoulli_(1.5), "between 0 and 1"),
        (lambda: pliant.zeros(2).multinomial(1), "positive sum"),
        (lambda: pliant.tensor([1.0, -1]).multinomial(1), "not negative"),
        (lambda: pliant.ones(2).multinomial(3), "without replacement"),
    ],
)
def test_bad_parameters_raise(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_distributions_sample_what_they_describe():
    loc = pliant.tensor([3.0], requires_grad=True)
    normal, bernoulli = pliant.distributions.Normal(loc, 2), pliant.distributions.Bernoulli(logits=pliant.tensor([1.0]))
    values, trials = normal.sample((COUNT,)), bernoulli.sample((COUNT,))
    assert values.shape == trials.shape == (COUNT, 1)
    assert stats.kstest(values.numpy().ravel(), stats.norm(3, 2).cdf).pvalue > SIGNIFICANCE
    assert stats.binomtest(int(trials.sum()), COUNT, bernoulli.probs.item()).pvalue > SIGNIFICANCE
    normal.rsample((4,)).sum().backward()
    assert loc.grad.item() == 4
    with pytest.raises(ValueError, match="scale must be positive"):
        pliant.distributions.Normal(0, 0)
