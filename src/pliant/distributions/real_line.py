"""Distributions over all real numbers, and over an interval or a circle."""

# ruff: noqa: RUF012 (subclasses replace `arg_constraints`, and nothing changes it)

from __future__ import annotations

import math
from collections.abc import Mapping

import pliant
from pliant.core.tensor import Tensor
from pliant.distributions import constraints
from pliant.distributions.constraints import Constraint
from pliant.distributions.distribution import Distribution, ExponentialFamily
from pliant.distributions.utils import Real, Shape, euler_constant, log_beta
from pliant.ops.making.laws import standard_gamma, von_mises


def open_uniform(like: Tensor) -> Tensor:
    """Uniform values between 0 and 1 that are neither. A zero moves to the middle of the step that it stands for."""
    return pliant.rand_like(like).clamp(min=pliant.finfo(like.dtype).eps / 4)


class _LocationScale(Distribution):
    """A standard distribution, stretched by `scale` and moved by `loc`."""

    arg_constraints: Mapping[str, Constraint] = {"loc": constraints.real, "scale": constraints.positive}
    support, has_rsample = constraints.real, True
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Real, scale: Real, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, loc=loc, scale=scale)

    def _standardized(self, value: Tensor) -> Tensor:
        return (self._checked(value) - self.loc) / self.scale

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self.stddev**2

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(open_uniform(self._for_each_draw(self.loc, sample_shape)))


class Normal(_LocationScale, ExponentialFamily):
    """Normal distributions of mean `loc` and standard deviation `scale`."""

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self.scale * pliant.randn_like(self._for_each_draw(self.loc, sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return -(self._standardized(value) ** 2 + math.log(math.tau)) / 2 - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (self._standardized(value) * -math.sqrt(0.5)).erfc() / 2

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * math.sqrt(2) * (2 * value - 1).erfinv()

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + math.log(math.tau)) / 2


class Laplace(_LocationScale):
    """A density that falls by a factor of e with each `scale` of distance from `loc`."""

    @property
    def stddev(self) -> Tensor:
        return self.scale * math.sqrt(2)

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standardized(value).abs() - (2 * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        x = self._standardized(value)
        tail = x.where(x < 0, -x).exp() / 2
        return tail.where(x < 0, 1 - tail)

    def icdf(self, value: Tensor) -> Tensor:
        is_low = value < 0.5
        depth = (2 * value.where(is_low, 1 - value)).log()
        return self.loc + self.scale * depth.where(is_low, -depth)

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()


class Cauchy(_LocationScale):
    """The ratio of two standard normal draws, times `scale`, plus `loc`."""

    @property
    def mean(self) -> Tensor:
        return pliant.full_like(self.loc, math.nan)

    @property
    def stddev(self) -> Tensor:
        return pliant.full_like(self.loc, math.inf)

    def log_prob(self, value: Tensor) -> Tensor:
        return -(self._standardized(value) ** 2).log1p() - (math.pi * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        return 0.5 + self._standardized(value).atan() / math.pi

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * ((value - 0.5) * math.pi).tan()

    def entropy(self) -> Tensor:
        return (4 * math.pi * self.scale).log()


class Gumbel(_LocationScale):
    """The limit of the largest of many draws, with its mode at `loc`."""

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * euler_constant

    @property
    def stddev(self) -> Tensor:
        return self.scale * (math.pi / math.sqrt(6))

    def log_prob(self, value: Tensor) -> Tensor:
        x = self._standardized(value)
        return -x - (-x).exp() - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (-(-self._standardized(value)).exp()).exp()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (-value.log()).log()

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + euler_constant)


class StudentT(_LocationScale):
    """Student's t with `df` degrees of freedom."""

    arg_constraints = {"df": constraints.positive, **_LocationScale.arg_constraints}
    df: Tensor

    def __init__(self, df: Real, loc: Real = 0.0, scale: Real = 1.0, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return self.loc.where(self.df > 1, math.nan)

    @property
    def stddev(self) -> Tensor:
        df = self.df.where(self.df > 2, 3)
        return (self.scale * (df / (df - 2)).sqrt()).where(self.df > 2, math.inf).where(self.df > 1, math.nan)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        half = self._for_each_draw(self.df / 2, sample_shape)
        return self.loc + self.scale * pliant.randn_like(half) * half.sqrt() * standard_gamma(half).rsqrt()

    def _log_width(self) -> Tensor:
        return self.scale.log() + self.df.log() / 2 + log_beta(self.df / 2, self.df.new_full((), 0.5))

    def log_prob(self, value: Tensor) -> Tensor:
        return -(self.df + 1) / 2 * (self._standardized(value) ** 2 / self.df).log1p() - self._log_width()

    def entropy(self) -> Tensor:
        power = (self.df + 1) / 2
        return power * (power.digamma() - (self.df / 2).digamma()) + self._log_width()


class GeneralizedPareto(_LocationScale):
    """The excesses over a threshold `loc`. A `concentration` of 0 is exponential, and a negative one bounded."""

    arg_constraints = {**_LocationScale.arg_constraints, "concentration": constraints.real}
    concentration: Tensor

    def __init__(self, loc: Real, scale: Real, concentration: Real, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, loc=loc, scale=scale, concentration=concentration)

    @constraints.dependent_property
    def support(self) -> Constraint:
        """From `loc` on, and for a negative concentration up to `loc - scale / concentration`."""
        end = self.loc - self.scale / self.concentration
        return constraints.interval(self.loc, end.where(self.concentration < 0, math.inf))

    @property
    def mean(self) -> Tensor:
        exists = self.concentration < 1
        return (self.loc + self.scale / (1 - self.concentration.where(exists, 0))).where(exists, math.nan)

    @property
    def stddev(self) -> Tensor:
        exists = self.concentration < 0.5
        shape = self.concentration.where(exists, 0)
        return (self.scale / (1 - shape) * (1 - 2 * shape).rsqrt()).where(exists, math.nan)

    def _nonzero_concentration(self) -> tuple[Tensor, Tensor]:
        is_curved = self.concentration.abs() > 1e-8
        return is_curved, self.concentration.where(is_curved, 1)

    def log_survival_function(self, value: Tensor) -> Tensor:
        """The logarithm of the chance of drawing more than `value`."""
        x, (is_curved, shape) = self._standardized(value), self._nonzero_concentration()
        return -((shape * x).log1p() / shape).where(is_curved, x - self.concentration * x * x / 2)

    def log_cdf(self, value: Tensor) -> Tensor:
        """The logarithm of `cdf`."""
        return self.cdf(value).log()

    def log_prob(self, value: Tensor) -> Tensor:
        return (1 + self.concentration) * self.log_survival_function(value) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return -self.log_survival_function(value).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        x, (is_curved, shape) = -(-value).log1p(), self._nonzero_concentration()
        return self.loc + self.scale * ((shape * x).expm1() / shape).where(
            is_curved, x + self.concentration * x * x / 2
        )

    def entropy(self) -> Tensor:
        return self.scale.log() + self.concentration + 1


class Uniform(Distribution):
    """Every number from `low` up to, but not including, `high` is equally likely."""

    arg_constraints = {"low": constraints.dependent, "high": constraints.dependent}
    has_rsample = True
    low: Tensor
    high: Tensor

    def __init__(self, low: Real, high: Real, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, low=low, high=high)
        if self._validate_args:
            self._check("high - low", self.high - self.low, constraints.positive)

    @constraints.dependent_property
    def support(self) -> Constraint:
        """From `low` to `high`."""
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low) ** 2 / 12

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(pliant.rand_like(self._for_each_draw(self.low, sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return (-self.entropy()).where((self._checked(value) >= self.low) & (value < self.high), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._checked(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class VonMises(Distribution):
    """Angles around `loc`. They are drawn between -pi and pi, and `variance` is the circular one."""

    arg_constraints = {"loc": constraints.real, "concentration": constraints.positive}
    support = constraints.real
    loc: Tensor
    concentration: Tensor

    def __init__(self, loc: Real, concentration: Real, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, loc=loc, concentration=concentration)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return 1 - pliant.special.i1e(self.concentration) / pliant.special.i0e(self.concentration)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return von_mises(*(self._for_each_draw(x.detach(), sample_shape) for x in (self.loc, self.concentration)))

    def log_prob(self, value: Tensor) -> Tensor:
        closeness = (self._checked(value) - self.loc).cos() - 1
        return self.concentration * closeness - (math.tau * pliant.special.i0e(self.concentration)).log()
