"""Distributions over the positive numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import pliant
from pliant.core.tensor import Tensor
from pliant.distributions import constraints
from pliant.distributions.composite import TransformedDistribution
from pliant.distributions.constraints import Constraint
from pliant.distributions.distribution import Distribution, ExponentialFamily
from pliant.distributions.real_line import Cauchy, Normal, open_uniform
from pliant.distributions.transforms import AbsTransform, AffineTransform, ExpTransform, PowerTransform
from pliant.distributions.utils import Real, Shape, euler_constant, log_beta
from pliant.ops.making.laws import at_least, standard_gamma


def all_positive(*names: str) -> Mapping[str, Constraint]:
    """The `arg_constraints` of parameters that must be positive."""
    return dict.fromkeys(names, constraints.positive)


def above_zero(draws: Tensor) -> Tensor:
    """Draws that have rounded to zero become the least positive number, and keep their gradient."""
    return at_least(draws, pliant.finfo(draws.dtype).tiny)


class Exponential(ExponentialFamily):
    """The wait for an event that comes at a constant `rate`."""

    arg_constraints, support, has_rsample = all_positive("rate"), constraints.nonnegative, True
    rate: Tensor

    def __init__(self, rate: Real, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    stddev = mean

    @property
    def mode(self) -> Tensor:
        return pliant.zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.rate**-2

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return -open_uniform(self._for_each_draw(self.rate, sample_shape)).log() / self.rate

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._checked(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._checked(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Gamma(ExponentialFamily):
    """The wait for event number `concentration`, of events that come at a constant `rate`."""

    arg_constraints, support, has_rsample = all_positive("concentration", "rate"), constraints.nonnegative, True
    concentration: Tensor
    rate: Tensor

    def __init__(self, concentration: Real, rate: Real, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, concentration=concentration, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return (self.concentration - 1).clamp(min=0) / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return above_zero(standard_gamma(self._for_each_draw(self.concentration, sample_shape)) / self.rate)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(pliant.as_tensor(value, self.rate.dtype))
        height = self.concentration * self.rate.log() - self.concentration.lgamma()
        return height + (self.concentration - 1).xlogy(value) - self.rate * value

    def cdf(self, value: Tensor) -> Tensor:
        return pliant.special.gammainc(self.concentration, self.rate * self._checked(value))

    def entropy(self) -> Tensor:
        shape = self.concentration
        return shape + shape.lgamma() - (shape - 1) * shape.digamma() - self.rate.log()


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal draws."""

    def __init__(self, df: Real, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return self.concentration * 2


class InverseGamma(TransformedDistribution):
    """One over a draw from a `Gamma`."""

    arg_constraints, support = Gamma.arg_constraints, constraints.positive
    concentration: Tensor
    rate: Tensor

    def __init__(self, concentration: Real, rate: Real, validate_args: bool | None = None) -> None:
        self._keep(validate_args, concentration=concentration, rate=rate)
        base = Gamma(self.concentration, self.rate, False)
        super().__init__(base, PowerTransform(self.rate.new_full((), -1)), validate_args)

    @property
    def mean(self) -> Tensor:
        return (self.rate / (self.concentration - 1)).where(self.concentration > 1, math.inf)

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        shape = self.concentration
        return ((self.rate / (shape - 1)) ** 2 / (shape - 2)).where(shape > 2, math.inf)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + 2 * (self.rate.log() - self.concentration.digamma())


class FisherSnedecor(Distribution):
    """The ratio of two `Chi2` draws, each divided by its degrees of freedom."""

    arg_constraints, support, has_rsample = all_positive("df1", "df2"), constraints.positive, True
    df1: Tensor
    df2: Tensor

    def __init__(self, df1: Real, df2: Real, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, df1=df1, df2=df2)

    @property
    def mean(self) -> Tensor:
        df2 = self.df2.where(self.df2 > 2, math.nan)
        return df2 / (df2 - 2)

    @property
    def mode(self) -> Tensor:
        return ((1 - 2 / self.df1) * self.df2 / (self.df2 + 2)).where(self.df1 > 2, math.nan)

    @property
    def variance(self) -> Tensor:
        df2 = self.df2.where(self.df2 > 4, math.nan)
        return 2 * (df2 / (df2 - 2)) ** 2 * (self.df1 + df2 - 2) / (self.df1 * (df2 - 4))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        top, bottom = (Gamma(df / 2, df / 2, False).rsample(sample_shape) for df in (self.df1, self.df2))
        return above_zero(top / bottom)

    def log_prob(self, value: Tensor) -> Tensor:
        first, second, scaled = self.df1 / 2, self.df2 / 2, self._checked(value) * self.df1 / self.df2
        return first * scaled.log() - (first + second) * scaled.log1p() - value.log() - log_beta(first, second)


class LogNormal(TransformedDistribution):
    """The exponential of a draw from `Normal(loc, scale)`."""

    arg_constraints, support = Normal.arg_constraints, constraints.positive
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Real, scale: Real, validate_args: bool | None = None) -> None:
        loc, scale = self._keep(validate_args, loc=loc, scale=scale)
        super().__init__(Normal(loc, scale, False), ExpTransform(), validate_args)

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale**2 / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale**2).exp()

    @property
    def variance(self) -> Tensor:
        return (self.scale**2).expm1() * self.mean**2

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class _Folded(TransformedDistribution):
    """The magnitude of a draw from a distribution that is symmetric around zero."""

    arg_constraints, support = all_positive("scale"), constraints.nonnegative
    _whole: ClassVar[type[Normal | Cauchy]]
    scale: Tensor

    def __init__(self, scale: Real, validate_args: bool | None = None) -> None:
        (scale,) = self._keep(validate_args, scale=scale)
        super().__init__(self._whole(0, scale, False), AbsTransform(), validate_args)

    @property
    def mode(self) -> Tensor:
        return pliant.zeros_like(self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.base_dist.log_prob(self._checked(value)) + math.log(2)).where(value >= 0, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(self._checked(value)) - 1

    def icdf(self, prob: Tensor) -> Tensor:
        return self.base_dist.icdf((1 + prob) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """The magnitude of a draw from `Normal(0, scale)`."""

    _whole = Normal

    @property
    def mean(self) -> Tensor:
        return self.scale * math.sqrt(2 / math.pi)

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * (1 - 2 / math.pi)


class HalfCauchy(_Folded):
    """The magnitude of a draw from `Cauchy(0, scale)`."""

    _whole = Cauchy

    @property
    def mean(self) -> Tensor:
        return self.base_dist.variance

    variance = mean


class Pareto(TransformedDistribution):
    """A power law from `scale` on, whose tail falls with the exponent `alpha`."""

    arg_constraints = all_positive("alpha", "scale")
    scale: Tensor
    alpha: Tensor

    def __init__(self, scale: Real, alpha: Real, validate_args: bool | None = None) -> None:
        scale, alpha = self._keep(validate_args, scale=scale, alpha=alpha)
        super().__init__(Exponential(alpha, False), [ExpTransform(), AffineTransform(0, scale)], validate_args)

    @constraints.dependent_property
    def support(self) -> Constraint:
        """From `scale` on."""
        return constraints.greater_than_eq(self.scale)

    @property
    def mean(self) -> Tensor:
        return self.scale / (1 - 1 / self.alpha.clamp(min=1))

    @property
    def mode(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        alpha = self.alpha.clamp(min=2)
        return (self.scale / (alpha - 1)) ** 2 * alpha / (alpha - 2)

    def entropy(self) -> Tensor:
        return (self.scale / self.alpha).log() + 1 / self.alpha + 1


class Weibull(TransformedDistribution):
    """`scale` times a standard exponential draw to the power `1 / concentration`."""

    arg_constraints, support = all_positive("scale", "concentration"), constraints.positive
    scale: Tensor
    concentration: Tensor

    def __init__(self, scale: Real, concentration: Real, validate_args: bool | None = None) -> None:
        scale, concentration = self._keep(validate_args, scale=scale, concentration=concentration)
        transforms = [PowerTransform(1 / concentration), AffineTransform(0, scale)]
        super().__init__(Exponential(pliant.ones_like(scale), False), transforms, validate_args)

    def _moment(self, order: int) -> Tensor:
        return self.scale**order * (1 + order / self.concentration).lgamma().exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - 1 / self.concentration) ** (1 / self.concentration)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self.mean**2

    def entropy(self) -> Tensor:
        return euler_constant * (1 - 1 / self.concentration) + (self.scale / self.concentration).log() + 1
