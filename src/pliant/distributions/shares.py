"""Distributions over the numbers between 0 and 1, and over vectors of them that sum to 1."""

# ruff: noqa: RUF012 (subclasses replace `arg_constraints`, and nothing changes it)

from __future__ import annotations

import math

import pliant
from pliant.core.tensor import Tensor
from pliant.distributions import constraints
from pliant.distributions.composite import TransformedDistribution
from pliant.distributions.discrete import Odds, Weights
from pliant.distributions.distribution import ExponentialFamily
from pliant.distributions.half_line import all_positive
from pliant.distributions.real_line import Normal, Uniform, open_uniform
from pliant.distributions.transforms import (
    AffineTransform,
    ExpTransform,
    PowerTransform,
    SigmoidTransform,
    StickBreakingTransform,
)
from pliant.distributions.utils import Real, Shape, clamp_probs, euler_constant, floating, log_beta, softplus
from pliant.ops.making.laws import dirichlet


class Dirichlet(ExponentialFamily):
    """Shares of 1 along the last dimension, on average in proportion to `concentration`."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support, has_rsample = constraints.simplex, True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        (self.concentration,) = floating(concentration)
        if not self.concentration.ndim:
            raise ValueError("Dirichlet: concentration needs a last dimension with an entry for each share")
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def mode(self) -> Tensor:
        # With every concentration below 1 each corner is a mode, and the first is taken.
        is_first = pliant.ones_like(self.concentration).cumsum(-1) == 1
        excess = (self.concentration - 1).clamp(min=0) + (is_first & (self.concentration < 1).all(-1, keepdim=True))
        return excess / excess.sum(-1, keepdim=True)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, keepdim=True) + 1)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return dirichlet(self._for_each_draw(self.concentration, sample_shape))

    def _log_volume(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _mean_log(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, keepdim=True).digamma()

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.concentration - 1).xlogy(self._checked(value)).sum(-1) - self._log_volume()

    def entropy(self) -> Tensor:
        return self._log_volume() - ((self.concentration - 1) * self._mean_log()).sum(-1)


class Beta(ExponentialFamily):
    """The first share of a `Dirichlet` over two."""

    arg_constraints = all_positive("concentration1", "concentration0")
    support, has_rsample = constraints.unit_interval, True
    concentration1: Tensor
    concentration0: Tensor

    def __init__(self, concentration1: Real, concentration0: Real, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, concentration1=concentration1, concentration0=concentration0)

    @property
    def _dirichlet(self) -> Dirichlet:
        return Dirichlet(pliant.stack([self.concentration1, self.concentration0], -1), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._dirichlet.log_prob(pliant.stack([self._checked(value), 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()


class Kumaraswamy(TransformedDistribution):
    """Shaped much like a `Beta`, with the `cdf` `1 - (1 - x ** concentration1) ** concentration0`."""

    arg_constraints, support = Beta.arg_constraints, constraints.unit_interval
    concentration1: Tensor
    concentration0: Tensor

    def __init__(self, concentration1: Real, concentration0: Real, validate_args: bool | None = None) -> None:
        inner, outer = self._keep(validate_args, concentration1=concentration1, concentration0=concentration0)
        transforms = [PowerTransform(1 / outer), AffineTransform(1.0, -1.0), PowerTransform(1 / inner)]
        super().__init__(Uniform(pliant.zeros_like(inner), 1, False), transforms, validate_args)

    def _moment(self, order: int) -> Tensor:
        return self.concentration0 * log_beta(1 + order / self.concentration1, self.concentration0).exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        inner, outer = self.concentration1, self.concentration0
        return (((inner - 1) / (inner * outer - 1)) ** (1 / inner)).where((inner >= 1) & (outer >= 1), math.nan)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self.mean**2

    def entropy(self) -> Tensor:
        inner, outer = self.concentration1, self.concentration0
        harmonic = (outer + 1).digamma() + euler_constant
        return 1 - 1 / outer + (1 - 1 / inner) * harmonic - (inner * outer).log()


class ContinuousBernoulli(Odds, ExponentialFamily):
    """A density between 0 and 1 in proportion to `probs ** x * (1 - probs) ** (1 - x)`.

    Formulas give way to series where `probs` is within `lims`, around 1/2.
    """

    support, has_rsample = constraints.unit_interval, True

    def __init__(
        self,
        probs: Real | None = None,
        logits: Real | None = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self._lims = lims
        if probs is not None:
            self.probs = clamp_probs(self.probs)

    def _slope(self) -> tuple[Tensor, Tensor]:
        """Where the formulas hold, and logits with which they can be evaluated everywhere."""
        is_steep = (self.probs <= self._lims[0]) | (self.probs > self._lims[1])
        return is_steep, self.logits.where(is_steep, 1)

    @property
    def mean(self) -> Tensor:
        is_steep, slope = self._slope()
        return 0.5 + (0.5 / (slope / 2).tanh() - 1 / slope).where(is_steep, self.logits / 12 - self.logits**3 / 720)

    @property
    def variance(self) -> Tensor:
        is_steep, slope = self._slope()
        return (slope**-2 - (2 * (slope / 2).sinh()) ** -2).where(is_steep, 1 / 12 - self.logits**2 / 240)

    def _log_height(self) -> Tensor:
        """The log-density at zero."""
        is_steep, slope = self._slope()
        exact = (slope.abs() / -(-slope.abs()).expm1()).log() - slope.clamp(min=0)
        return exact.where(is_steep, -self.logits / 2 - self.logits**2 / 24)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(pliant.rand_like(self._for_each_draw(self.logits, sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_height() + self.logits * self._checked(value)

    def cdf(self, value: Tensor) -> Tensor:
        (is_steep, slope), x = self._slope(), self._checked(value).clamp(0, 1)
        # A rising density is the mirror image of a falling one, for which nothing overflows.
        mirrored = (-slope.abs() * x.where(slope < 0, 1 - x)).expm1() / (-slope.abs()).expm1()
        return mirrored.where(slope < 0, 1 - mirrored).where(is_steep, x - self.logits * x * (1 - x) / 2)

    def icdf(self, value: Tensor) -> Tensor:
        is_steep, slope = self._slope()
        mirrored = (value.where(slope < 0, 1 - value) * (-slope.abs()).expm1()).log1p() / -slope.abs()
        series = value + self.logits * value * (1 - value) / 2
        return mirrored.where(slope < 0, 1 - mirrored).where(is_steep, series).clamp(0, 1)

    def entropy(self) -> Tensor:
        return -self._log_height() - self.logits * self.mean


class LogisticNormal(TransformedDistribution):
    """Shares of 1, broken off as by `StickBreakingTransform` from draws of `Normal(loc, scale)`."""

    support = constraints.simplex

    def __init__(self, loc: Real, scale: Real, validate_args: bool | None = None) -> None:
        base = Normal(loc, scale, validate_args)
        super().__init__(base if base.batch_shape else base.expand((1,)), StickBreakingTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        """The mean of the normal draws."""
        return self.base_dist.mean

    @property
    def scale(self) -> Tensor:
        """Their standard deviation."""
        return self.base_dist.stddev


class LogitRelaxedBernoulli(Odds):
    """The logit of a draw from a `RelaxedBernoulli`."""

    support, has_rsample = constraints.real, True

    def __init__(
        self,
        temperature: Real,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = pliant.as_tensor(temperature, self._param.dtype)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return (self.logits + open_uniform(self._for_each_draw(self.logits, sample_shape)).logit()) / self.temperature

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self._checked(value) * self.temperature - self.logits
        return self.temperature.log() - softplus(noise) - softplus(-noise)


class ExpRelaxedCategorical(Weights):
    """The logarithm of a draw from a `RelaxedOneHotCategorical`."""

    support, has_rsample = constraints.real_vector, True

    def __init__(
        self,
        temperature: Real,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = pliant.as_tensor(temperature, self._param.dtype)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = -(-open_uniform(self._for_each_draw(self.logits, sample_shape)).log()).log()
        return ((self.logits + noise) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        scores = (self.logits - self._checked(value) * self.temperature).log_softmax(-1)
        count = pliant.ones_like(scores).sum(-1)
        return scores.sum(-1) + count.lgamma() + (count - 1) * self.temperature.log()


class _Relaxed(TransformedDistribution):
    base_dist: LogitRelaxedBernoulli | ExpRelaxedCategorical

    @property
    def temperature(self) -> Tensor:
        """The lower it is, the nearer draws are to discrete ones."""
        return self.base_dist.temperature

    @property
    def probs(self) -> Tensor:
        """Those of the discrete distribution."""
        return self.base_dist.probs

    @property
    def logits(self) -> Tensor:
        """Those of the discrete distribution."""
        return self.base_dist.logits


class RelaxedBernoulli(_Relaxed):
    """A `Bernoulli` made smooth, so that it has `rsample`."""

    support = constraints.unit_interval

    def __init__(
        self,
        temperature: Real,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = LogitRelaxedBernoulli(temperature, probs, logits, validate_args)
        super().__init__(base, SigmoidTransform(), validate_args)


class RelaxedOneHotCategorical(_Relaxed):
    """A `OneHotCategorical` made smooth, so that it has `rsample`. It is also known as Gumbel-softmax."""

    support = constraints.simplex

    def __init__(
        self,
        temperature: Real,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(
            ExpRelaxedCategorical(temperature, probs, logits, validate_args), ExpTransform(), validate_args
        )
