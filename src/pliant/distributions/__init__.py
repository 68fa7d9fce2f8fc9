"""Probability distributions that can be sampled and scored, and transforms between them."""

from types import ModuleType as _ModuleType

from pliant._aliases import aliased_submodule as _aliased_submodule
from pliant.distributions import constraints, transforms, utils
from pliant.distributions.composite import Independent, MixtureSameFamily, TransformedDistribution
from pliant.distributions.constraint_registry import biject_to, transform_to
from pliant.distributions.discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    Multinomial,
    NegativeBinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    Poisson,
)
from pliant.distributions.distribution import Distribution, ExponentialFamily
from pliant.distributions.half_line import (
    Chi2,
    Exponential,
    FisherSnedecor,
    Gamma,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    LogNormal,
    Pareto,
    Weibull,
)
from pliant.distributions.kl import kl_divergence, register_kl
from pliant.distributions.multivariate import LKJCholesky, LowRankMultivariateNormal, MultivariateNormal, Wishart
from pliant.distributions.real_line import (
    Cauchy,
    GeneralizedPareto,
    Gumbel,
    Laplace,
    Normal,
    StudentT,
    Uniform,
    VonMises,
)
from pliant.distributions.shares import (
    Beta,
    ContinuousBernoulli,
    Dirichlet,
    Kumaraswamy,
    LogisticNormal,
    RelaxedBernoulli,
    RelaxedOneHotCategorical,
)
from pliant.distributions.transforms import *  # noqa: F403

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Chi2",
    "ContinuousBernoulli",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "ExponentialFamily",
    "FisherSnedecor",
    "Gamma",
    "GeneralizedPareto",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "Independent",
    "InverseGamma",
    "Kumaraswamy",
    "LKJCholesky",
    "Laplace",
    "LogNormal",
    "LogisticNormal",
    "LowRankMultivariateNormal",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "OneHotCategorical",
    "OneHotCategoricalStraightThrough",
    "Pareto",
    "Poisson",
    "RelaxedBernoulli",
    "RelaxedOneHotCategorical",
    "StudentT",
    "TransformedDistribution",
    "Uniform",
    "VonMises",
    "Weibull",
    "Wishart",
    "biject_to",
    "constraints",
    "kl_divergence",
    "register_kl",
    "transform_to",
    "transforms",
    "utils",
]
__all__ += transforms.__all__


def __getattr__(name: str) -> _ModuleType:
    return _aliased_submodule(__name__, name)
