"""Distributions and transforms give PyTorch's numbers, and their draws follow their own formulas."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch

import pliant
from pliant import distributions as D
from pliant.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# `a` and `b` are positive vectors, `p` is a vector of chances and `x` a vector of any sign, all with three entries.
SOURCES = [
    *(f"{name}(x, a)" for name in ("Normal", "Laplace", "Cauchy", "Gumbel", "LogNormal", "VonMises", "LogisticNormal")),
    *(f"{name}(a, b)" for name in ("Gamma", "Beta", "InverseGamma", "Weibull", "Kumaraswamy", "FisherSnedecor")),
    *(f"{name}(a)" for name in ("Exponential", "Chi2", "HalfNormal", "HalfCauchy", "Poisson", "Dirichlet")),
    *(f"{name}(p)" for name in ("Bernoulli", "Geometric", "ContinuousBernoulli", "Categorical", "OneHotCategorical")),
    "Pareto(a, b + 3)",
    "StudentT(b + 3, x, a)",
    "Uniform(p / 2, p)",
    "GeneralizedPareto(x, a, (p - 0.6) / 4)",
    "ContinuousBernoulli(logits=x / 1000)",
    "Binomial(5, logits=x)",
    "NegativeBinomial(a, p)",
    "Multinomial(4, logits=x[:, None] * a)",
    "RelaxedBernoulli(a[0], p)",
    "RelaxedOneHotCategorical(a[0], logits=x[:, None] * b)",
    "MultivariateNormal(x, a.diag() + b[:, None] * b)",
    "MultivariateNormal(x[:, None] * a, precision_matrix=a.diag() + p[:, None, None])",
    "LowRankMultivariateNormal(x, b[:, None] * p[:2], a)",
    "Wishart(a + 6, scale_tril=(b[:, None] * p).tril())",
    "LKJCholesky(4, a)",
    "Independent(Normal(x[:, None], a), 1)",
    "MixtureSameFamily(Categorical(p.expand(3, 3)), Normal(x[:, None] * b, a))",
    "MixtureSameFamily(Categorical(p), Independent(Gamma(a[:, None], b), 1))",
    "TransformedDistribution(Normal(x[0], p[0]), [TanhTransform(), AffineTransform(b, -a)])",
    "TransformedDistribution(Normal(x[:, None], p), [AffineTransform(0, a, 1), CorrCholeskyTransform()])",
]


# Here PyTorch gives NaN for the mode, or takes the density near 1/2 to be flat. The tests after these have the truth.
UNLIKE_PYTORCH = {"Kumaraswamy(a, b)": ["d.mode"], "ContinuousBernoulli(logits=x / 1000)": ["d.cdf(v)", "d.icdf(u)"]}


@pytest.fixture(autouse=True)
def double_precision_in_pytorch():
    """Some of its formulas make their constants in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def names(T, seed=0, size=3):
    rng = np.random.default_rng(seed)
    arrays = {"a": rng.uniform(1.2, 3, size), "b": rng.uniform(4.5, 7, size), "p": rng.uniform(0.1, 0.9, size)}
    arrays["x"] = rng.uniform(-1, 1, size)
    return {name: T.tensor(array, requires_grad=True) for name, array in arrays.items()}


def built(T, source, parameters):
    return eval(source, vars(T.distributions) | {"constraints": T.distributions.constraints} | parameters)


def with_gradients(T, result, parameters):
    arrays = [result.detach().numpy()]
    if result.requires_grad and np.isfinite(arrays[0]).all():
        grads = T.autograd.grad(result.sin().sum(), list(parameters.values()), retain_graph=True, allow_unused=True)
        arrays += [np.zeros(3) if grad is None else grad.numpy() for grad in grads]
    return arrays


def assert_agree(compute, label, tolerance=1e-7):
    """`compute(T)` gives a result and the parameters behind it. Where PyTorch has no formula, nothing is asked."""
    try:
        expected = with_gradients(torch, *compute(torch))
    except NotImplementedError:
        return
    for ours, theirs in zip(with_gradients(pliant, *compute(pliant)), expected):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=label)


QUESTIONS = ["d.log_prob(v)", "d.cdf(v)", "d.icdf(u)", "d.entropy()", "d.mean", "d.variance", "d.stddev", "d.mode"]
QUESTIONS += ["d.enumerate_support()", "d.expand((2, *d.batch_shape)).log_prob(v[0])", "d.support.check(v)"]


@pytest.mark.parametrize("source", SOURCES)
def test_a_distribution_answers_as_pytorchs(source):
    pliant.manual_seed(0)
    ours, theirs = (built(T, source, names(T)) for T in (pliant, torch))
    draws = ours.sample((2,))
    assert (ours.batch_shape, ours.event_shape) == (theirs.batch_shape, theirs.event_shape)
    assert draws.shape == theirs.sample((2,)).shape and ours.has_rsample == theirs.has_rsample
    assert ours.expand((4, *ours.batch_shape)).sample().shape == (4, *draws.shape[1:])
    for question in QUESTIONS:

        def compute(T, question=question):
            parameters = names(T)
            values = {"v": T.tensor(draws.numpy()), "u": T.tensor([0.2, 0.4, 0.9], dtype=T.float64)}
            return eval(question, {"d": built(T, source, parameters), **values}), parameters

        if question not in UNLIKE_PYTORCH.get(source, ()):
            # PyTorch computes Bessel functions by short polynomials.
            assert_agree(compute, question, 1e-5 if "VonMises" in source else 1e-7)


def test_the_cdf_of_a_nearly_flat_continuous_bernoulli_has_its_density_as_its_slope():
    distribution, value = built(pliant, "ContinuousBernoulli(logits=x / 1000)", names(pliant)), names(pliant)["p"]
    chance = distribution.cdf(value)
    assert_close(pliant.autograd.grad(chance.sum(), value)[0], distribution.log_prob(value).exp())
    assert_close(distribution.icdf(chance), value)


def test_the_mode_of_kumaraswamy_is_where_its_density_peaks():
    distribution = built(pliant, "Kumaraswamy(a, b)", names(pliant))
    mode = distribution.mode.detach().requires_grad_()
    assert_close(pliant.autograd.grad(distribution.log_prob(mode).sum(), mode)[0], pliant.zeros_like(mode))


@pytest.mark.parametrize("source", [source for source in SOURCES if "Cauchy" not in source])
def test_draws_follow_the_density(source):
    """The mean of the score is zero, and that of a draw, or of its gradient, is the formula's."""
    pliant.manual_seed(0)
    parameters, count = names(pliant), 2000
    distribution, leaves = built(pliant, source, parameters), list(parameters.values())

    def assert_centered(groups):
        groups = pliant.stack(groups)
        assert (groups.mean(0).abs() <= 2 * groups.std(0) + 1e-9).all()

    def slopes(total):
        return pliant.cat(pliant.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True))

    draw = distribution.rsample if distribution.has_rsample else distribution.sample
    groups = [draw((count // 10,)) for _ in range(10)]
    if not any(name in source for name in ("Uniform", "Pareto", "Tanh")):  # their supports move with the parameters
        assert_centered([slopes(distribution.log_prob(group.detach()).mean()) for group in groups])
    if hasattr(type(distribution), "mean") and not source.startswith(("Categorical", "VonMises")):
        try:
            errors = [group.mean(0) - distribution.mean for group in groups]
        except NotImplementedError:
            return
        assert_centered([error.detach() for error in errors])
        if distribution.has_rsample:
            assert_centered([slopes(error.flatten()[0]) for error in errors])


def test_every_divergence_that_pytorch_has():
    count, theirs = 0, {source: built(torch, source, names(torch)) for source in SOURCES}
    for first, second in itertools.product(SOURCES, repeat=2):
        try:
            torch.distributions.kl_divergence(theirs[first], theirs[second])
        except NotImplementedError:
            continue

        def compute(T, first=first, second=second):
            own, other = names(T), names(T, 1)
            parameters = own | {name * 2: value for name, value in other.items()}
            return T.distributions.kl_divergence(built(T, first, own), built(T, second, other)), parameters

        # For these, PyTorch's general formula sums one term over the batch. The next test has the truth.
        if not first.startswith("Wishart"):
            assert_agree(compute, f"{first} || {second}")
            count += 1
    assert count > 100


def test_the_divergence_of_two_wisharts_is_the_mean_of_their_log_ratio():
    pliant.manual_seed(0)
    p, q = (built(pliant, "Wishart(a + 6, (b + seed).diag())", names(pliant, seed) | {"seed": seed}) for seed in (0, 3))
    draws = p.sample((2000,))
    assert_close(D.kl_divergence(p, q), (p.log_prob(draws) - q.log_prob(draws)).mean(0), atol=0.1, rtol=0)


TRANSFORMS = [
    *(f"{name}Transform()" for name in ("Exp", "Sigmoid", "Softplus", "Tanh", "Abs", "Softmax", "StickBreaking")),
    *(f"{name}Transform()" for name in ("LowerCholesky", "PositiveDefinite", "CorrCholesky")),
    "ComposeTransform([ExpTransform(), PowerTransform(a), AffineTransform(x, -2.0, 1)], cache_size=1)",
    "IndependentTransform(AffineTransform(x, b), 2).inv",
    "CatTransform([ExpTransform(), TanhTransform()], -1, [1, 2])",
    "StackTransform([ExpTransform(), TanhTransform(), AffineTransform(1, a)], 0)",
    "ReshapeTransform((3, 3), (9,))",
    "CumulativeDistributionTransform(Normal(x, a))",
    "biject_to(constraints.independent(constraints.interval(x, b), 1))",
    "transform_to(constraints.less_than(a))",
]


@pytest.mark.parametrize("source", TRANSFORMS)
def test_a_transform_answers_as_pytorchs(source):
    for question in ("t(v)", "t.inv(t(v) * 1)", "t.log_abs_det_jacobian(v, t(v))", "t.codomain.check(t(v))"):

        def compute(T, question=question):
            parameters = names(T)
            transform, value = built(T, source, parameters), parameters["x"][:, None] * parameters["p"]
            assert transform.inverse_shape(transform.forward_shape((3, 3))) == (3, 3) and transform.inv.inv == transform
            return eval(question, {"t": transform, "v": value}), parameters

        assert_agree(compute, question)


@pytest.mark.parametrize("source", ["Beta(a, b)", "NegativeBinomial(a, p)", "Weibull(a, b)", "Categorical(p)"])
def test_a_compiled_draw_and_its_score_are_eager_ones_at_every_size(source):
    build = built(pliant, f"lambda a, b, p, x: {source}", {})

    def scored(parameters):
        distribution = build(**parameters)
        draws = distribution.rsample() if distribution.has_rsample else distribution.sample()
        return draws, distribution.log_prob(draws)

    compiled = pliant.compile(scored)
    for size in (3, 7):
        outcomes = []
        for call in (scored, compiled):
            pliant.manual_seed(size)
            parameters = names(pliant, size=size)
            draws, scores = call(parameters)
            grads = pliant.autograd.grad(scores.sum(), list(parameters.values()), materialize_grads=True)
            outcomes.append((draws, scores, grads))
        assert_close(*outcomes)
    assert compiled.compile_count == 1


@pytest.mark.parametrize("source", ["Gamma(a, b)", "LogNormal(x, a)", "Categorical(logits=x)", "Dirichlet(a)"])
def test_jagged_parameters_give_a_distribution_for_each_row(source):
    lengths = [2, 1, 4]
    rows = {name: pliant.jagged.from_lengths(x, pliant.tensor(lengths)) for name, x in names(pliant, size=7).items()}
    distribution = built(pliant, source, rows)
    draws = distribution.sample()
    for row, (draw, score) in enumerate(zip(draws.unbind(), distribution.log_prob(draws).unbind())):
        assert_close(score, built(pliant, source, {name: x[row] for name, x in rows.items()}).log_prob(draw))


def test_a_family_of_ones_own_gets_entropy_and_divergence_from_its_normalizer():
    class Waiting(D.ExponentialFamily):
        arg_constraints, _mean_carrier_measure = {"rate": D.constraints.positive}, 0

        def __init__(self, rate):
            self.rate = rate
            super().__init__(rate.shape)

        _natural_params = property(lambda self: (-self.rate,))

        def _log_normalizer(self, x):
            return -(-x).log()

    a, b, *_ = names(pliant).values()
    found, expected = ((kind(a).entropy(), D.kl_divergence(kind(a), kind(b))) for kind in (Waiting, D.Exponential))
    assert_close(found, expected)
    assert_close(*(pliant.autograd.grad(sum(each).sum(), (a, b)) for each in (found, expected)))
    with pytest.raises(ValueError, match=r"rate must be positive, but one is -1"):
        Waiting(-pliant.ones(()))
    with pytest.raises(NotImplementedError, match="expand"):
        Waiting(a).expand((2, 3))


def test_draws_at_the_extremes_stay_inside_the_support():
    pliant.manual_seed(0)
    for distribution in (D.Gamma(1e-4, 1e3), D.Beta(1e-4, 1e-4), D.Dirichlet(pliant.full((3,), 1e-4))):
        assert distribution.log_prob(distribution.sample((500,))).isfinite().all()
    assert copy.deepcopy(D.Poisson(0.0)).sample((0,)).shape == (0,)
    with pytest.raises(RuntimeError, match="a rate must be from 0"):
        pliant.poisson(pliant.tensor(math.nan))
