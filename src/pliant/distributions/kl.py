"""The Kullback-Leibler divergence between two distributions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import pliant
from pliant.core.tensor import Tensor
from pliant.distributions.composite import Independent, TransformedDistribution
from pliant.distributions.discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    Odds,
    OneHotCategorical,
    Poisson,
    Weights,
)
from pliant.distributions.distribution import Distribution, ExponentialFamily
from pliant.distributions.half_line import Exponential, Gamma, Pareto
from pliant.distributions.multivariate import NormalVectors, Wishart
from pliant.distributions.real_line import Cauchy, Gumbel, Laplace, Normal, Uniform
from pliant.distributions.shares import Beta, ContinuousBernoulli, Dirichlet
from pliant.distributions.utils import _sum_rightmost, log_beta, softplus, weighted

__all__ = ["kl_divergence", "register_kl"]

Formula = TypeVar("Formula", bound=Callable[..., Tensor])

_KL_REGISTRY: dict[tuple[type, type], Callable[..., Tensor]] = {}


def register_kl(type_p: type[Distribution], type_q: type[Distribution]) -> Callable[[Formula], Formula]:
    """A decorator for the function that gives `kl_divergence` for these classes, and for their subclasses."""
    if not all(isinstance(kind, type) and issubclass(kind, Distribution) for kind in (type_p, type_q)):
        raise TypeError(f"register_kl: expected two subclasses of Distribution, not {type_p!r} and {type_q!r}")

    def register(formula: Formula) -> Formula:
        _KL_REGISTRY[type_p, type_q] = formula
        return formula

    return register


def _unknown(p: Distribution, q: Distribution) -> NotImplementedError:
    return NotImplementedError(
        f"kl_divergence: no formula for a {type(p).__name__} and a {type(q).__name__}; estimate it from samples"
    )


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """`KL(p || q)` for two batches that broadcast, by the formula for the nearest of their base classes."""
    for first in type(p).__mro__:
        for second in type(q).__mro__:
            if (first, second) in _KL_REGISTRY:
                return _KL_REGISTRY[first, second](p, q)
    raise _unknown(p, q)


def _outcome(chance: Tensor, log_ratio: Tensor, other_chance: Tensor) -> Tensor:
    """What one outcome adds to a divergence. That is infinite if only the other distribution rules it out."""
    return weighted(chance, log_ratio).masked_fill((other_chance == 0) & (chance != 0), math.inf)


@register_kl(Bernoulli, Bernoulli)
def _of_one_trial(p: Odds, q: Odds) -> Tensor:
    of_failure = _outcome(1 - p.probs, softplus(q.logits) - softplus(p.logits), 1 - q.probs)
    return of_failure + _outcome(p.probs, softplus(-q.logits) - softplus(-p.logits), q.probs)


@register_kl(Binomial, Binomial)
def _binomial(p: Binomial, q: Binomial) -> Tensor:
    if (p.total_count < q.total_count).any():
        raise NotImplementedError("kl_divergence: no formula for a Binomial with fewer trials than the other has")
    return (p.total_count * _of_one_trial(p, q)).masked_fill(p.total_count > q.total_count, math.inf)


@register_kl(Geometric, Geometric)
def _geometric(p: Geometric, q: Geometric) -> Tensor:
    return _of_one_trial(p, q) / p.probs


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _of_one_choice(p: Weights, q: Weights) -> Tensor:
    return _outcome(p.probs, p.logits - q.logits, q.probs).sum(-1)


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return weighted(p.rate, p.rate.log() - q.rate.log()) + q.rate - p.rate


@register_kl(Bernoulli, Poisson)
def _bernoulli_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - p.probs.xlogy(q.rate) - p.entropy()


@register_kl(Poisson, Bernoulli)
@register_kl(Poisson, Binomial)
def _infinite(p: Distribution, q: Distribution) -> Tensor:
    return pliant.full_like(p.mean + q.mean, math.inf)


@register_kl(Normal, Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio = p.scale / q.scale
    return (ratio**2 + ((p.loc - q.loc) / q.scale) ** 2 - 1) / 2 - ratio.log()


@register_kl(Cauchy, Cauchy)
def _cauchy(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale - q.scale) ** 2 + (p.loc - q.loc) ** 2) / (4 * p.scale * q.scale)).log1p()


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    return q._log_volume() - p._log_volume() + ((p.concentration - q.concentration) * p._mean_log()).sum(-1)


@register_kl(NormalVectors, NormalVectors)
def _normal_vectors(p: NormalVectors, q: NormalVectors) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(f"kl_divergence: the events have shapes {tuple(p.event_shape)} and {tuple(q.event_shape)}")
    return (p._trace_over(q) + q._distance(p.loc - q.loc) - p.event_shape[0] + q._log_volume() - p._log_volume()) / 2


@register_kl(Wishart, Wishart)
def _wishart(p: Wishart, q: Wishart) -> Tensor:
    return p._mean_score(p) - p._mean_score(q)


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _unknown(p, q)
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise _unknown(p, q)
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(ExponentialFamily, ExponentialFamily)
def _bregman(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        raise _unknown(p, q)
    return q._log_normalizer(*q._natural_params) - p._tangent_plane(q._natural_params)


# The other formulas are `-p.entropy() - E[q.log_prob(x)]`, where that mean needs only a few means under `p`.


def _mean_log(p: Distribution) -> Tensor:
    """`E[log x]`."""
    match p:
        case Exponential():
            return _mean_log(Gamma(1.0, p.rate, False))
        case Gamma():
            return p.concentration.digamma() - p.rate.log()
        case Beta():
            return p._dirichlet._mean_log()[..., 0]
        case Pareto():
            return p.scale.log() + 1 / p.alpha
    assert isinstance(p, Uniform)
    low, high = p.low.clamp(min=0), p.high.clamp(min=0)
    return (weighted(high, high.log()) - weighted(low, low.log())) / (p.high - p.low) - 1


def _mean_decay(p: Distribution, q: Gumbel) -> Tensor:
    """`E[exp((q.loc - x) / q.scale)]`."""
    match p:
        case Exponential() | Gamma():
            start = q.loc / q.scale - getattr(p, "concentration", 1) * (1 / (p.rate * q.scale)).log1p()
            return start.exp()
        case Normal():
            return ((q.loc - p.loc) / q.scale + (p.scale / q.scale) ** 2 / 2).exp()
        case Gumbel():
            return ((q.loc - p.loc) / q.scale + (1 + p.scale / q.scale).lgamma()).exp()
    assert isinstance(p, Uniform)
    return (((q.loc - p.low) / q.scale).exp() - ((q.loc - p.high) / q.scale).exp()) * q.scale / (p.high - p.low)


def _mean_distance(p: Distribution, point: Tensor) -> Tensor:
    """`E[abs(x - point)]`."""
    assert isinstance(p, Laplace | Normal)
    gap = (p.loc - point) / p.scale
    if isinstance(p, Laplace):
        return p.scale * (gap.abs() + (-gap.abs()).exp())
    return p.scale * (gap * (gap * math.sqrt(0.5)).erf() + (-(gap**2) / 2).exp() * math.sqrt(2 / math.pi))


def _mean_log_prob(p: Distribution, q: Distribution) -> Tensor:
    match q:
        case Normal():
            return q.log_prob(q.loc) - (p.variance + (p.mean - q.loc) ** 2) / (2 * q.variance)
        case Laplace():
            return -_mean_distance(p, q.loc) / q.scale - (2 * q.scale).log()
        case Gumbel():
            return (q.loc - p.mean) / q.scale - _mean_decay(p, q) - q.scale.log()
        case Exponential():
            return q.rate.log() - q.rate * p.mean
        case Gamma():
            height = q.concentration * q.rate.log() - q.concentration.lgamma()
            return height + (q.concentration - 1) * _mean_log(p) - q.rate * p.mean
        case Pareto():
            return q.alpha.log() + q.alpha * q.scale.log() - (q.alpha + 1) * _mean_log(p)
        case ContinuousBernoulli():
            return q._log_height() + q.logits * p.mean
        case Beta():
            assert isinstance(p, Beta | Uniform)
            if isinstance(p, Beta):
                mirror: Distribution = Beta(p.concentration0, p.concentration1, False)
            else:
                mirror = Uniform(1 - p.high, 1 - p.low, False)
            ones, zeros = q.concentration1, q.concentration0
            return (ones - 1) * _mean_log(p) + (zeros - 1) * _mean_log(mirror) - log_beta(ones, zeros)
    return -q.entropy()


def _leaves_support(p: Distribution, q: Distribution) -> Tensor | bool:
    """Whether `p` draws values that `q` cannot."""
    (low, high), (least, most) = (
        (getattr(x.support, "lower_bound", -math.inf), getattr(x.support, "upper_bound", math.inf)) for x in (p, q)
    )
    return (low < least) | (high > most)


def _from_means(p: Distribution, q: Distribution) -> Tensor:
    divergence, is_infinite = -p.entropy() - _mean_log_prob(p, q), _leaves_support(p, q)
    return divergence.masked_fill(pliant.as_tensor(is_infinite), math.inf)


# For each class of `q`: the classes of `p` with the means that it needs, and those that always leave its support.
_WHOLE_LINE, _HALF_LINE = (Normal, Laplace, Gumbel), (Exponential, Gamma, Pareto)
_PAIRS: dict[type[Distribution], tuple[tuple[type[Distribution], ...], ...]] = {
    Normal: ((Laplace, Gumbel, *_HALF_LINE, Beta, ContinuousBernoulli, Uniform), ()),
    Laplace: ((Normal, Laplace), ()),
    Gumbel: ((Normal, Gumbel, Exponential, Gamma, Uniform), ()),
    Exponential: ((*_HALF_LINE, Beta, ContinuousBernoulli, Uniform), _WHOLE_LINE),
    Gamma: ((*_HALF_LINE, Beta, Uniform), _WHOLE_LINE),
    Pareto: ((Pareto, Uniform), (*_WHOLE_LINE, Exponential, Gamma, Beta, ContinuousBernoulli)),
    Beta: ((Beta, Uniform), (*_WHOLE_LINE, *_HALF_LINE)),
    ContinuousBernoulli: ((Beta, ContinuousBernoulli, Uniform), (*_WHOLE_LINE, *_HALF_LINE)),
    Uniform: ((Beta, ContinuousBernoulli, Uniform), (*_WHOLE_LINE, *_HALF_LINE)),
}
for _second, (_with_means, _outside) in _PAIRS.items():
    _KL_REGISTRY |= {(first, _second): _from_means for first in _with_means}
    _KL_REGISTRY |= {(first, _second): _infinite for first in _outside}
