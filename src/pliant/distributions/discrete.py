"""Distributions over choices and counts."""

# ruff: noqa: RUF012 (subclasses replace `arg_constraints`, and nothing changes it)

from __future__ import annotations

import math

import pliant
from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Size, Tensor
from pliant.distributions import constraints
from pliant.distributions.constraints import Constraint
from pliant.distributions.distribution import Distribution, ExponentialFamily
from pliant.distributions.utils import (
    Real,
    Shape,
    floating,
    lazy_property,
    logits_to_probs,
    only_one,
    probs_to_logits,
    softplus,
    weighted,
)
from pliant.ops.making.laws import standard_gamma


class Odds(Distribution):
    """A distribution with a chance of success, which is given as `probs` or as `logits`."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}

    def __init__(
        self, probs: Real | None = None, logits: Real | None = None, validate_args: bool | None = None
    ) -> None:
        self._set_odds(probs, logits, validate_args)

    def _set_odds(self, probs: Real | None, logits: Real | None, validate_args: bool | None, **others: Real) -> None:
        self._given, odds = only_one(self, probs=probs, logits=logits)
        self._set_parameters(validate_args, **{self._given: odds}, **others)

    @lazy_property
    def probs(self) -> Tensor:
        """The chance of success."""
        return logits_to_probs(self.logits, is_binary=True)

    @lazy_property
    def logits(self) -> Tensor:
        """The logarithm of the odds, after moving chances of 0 and 1 just inside that range."""
        return probs_to_logits(self.probs, is_binary=True)

    @property
    def _param(self) -> Tensor:
        return getattr(self, self._given)

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and `logits`."""
        return self.batch_shape

    def _log_chance(self, successes: Tensor, failures: Tensor) -> Tensor:
        """The log-probability of one sequence with so many successes and failures."""
        return -weighted(successes, softplus(-self.logits)) - weighted(failures, softplus(self.logits))


class Weights(Distribution):
    """A distribution with a weight for each entry of a last dimension, given as `probs` or as `logits`."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    # Whether an event has an entry for each weight, rather than naming one.
    _draws_vectors = True

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self._given, weights = only_one(self, probs=probs, logits=logits)
        (weights,) = floating(weights)
        if not weights.ndim:
            raise ValueError(
                f"{type(self).__name__}: {self._given} needs a last dimension with an entry for each choice"
            )
        setattr(
            self, self._given, weights.log_softmax(-1) if probs is None else weights / weights.sum(-1, keepdim=True)
        )
        super().__init__(weights.shape[:-1], weights.shape[-1:] if self._draws_vectors else (), validate_args)

    @lazy_property
    def probs(self) -> Tensor:
        """The probability of each choice."""
        return self.logits.exp()

    @lazy_property
    def logits(self) -> Tensor:
        """The logarithm of each probability, after moving those of 0 and 1 just inside that range."""
        return probs_to_logits(self.probs)

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and `logits`."""
        return self._param.shape

    @property
    def _param(self) -> Tensor:
        return getattr(self, self._given)

    @property
    def _num_events(self) -> int:
        return self._param.shape[-1]

    def _choices(self, sample_shape: Shape) -> Tensor:
        probs = self.probs.detach()
        if not sample_shape:
            # Exponential clocks whose rates are the weights: the first to ring is the choice.
            return (probs / -pliant.rand_like(probs, dtype=pliant.float64).log()).argmax(-1)
        rows = probs.reshape(self.batch_shape.numel(), probs.shape[-1])
        drawn = pliant.multinomial(rows, Size(sample_shape).numel(), replacement=True)
        return drawn.t().reshape((*sample_shape, *self.batch_shape))

    def _one_hot(self, choices: Tensor) -> Tensor:
        positions = pliant.ones_like(self.probs, dtype=pliant.int64).cumsum(-1) - 1
        return (positions == choices.unsqueeze(-1)).to(self.probs.dtype)

    def _entropy_of_choice(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)


class Bernoulli(Odds, ExponentialFamily):
    """Ones with the chance that `probs` or `logits` gives, and else zeros."""

    support, has_enumerate_support = constraints.boolean, True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self.probs.detach().round().masked_fill(self.probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._for_each_draw(self.probs.detach(), sample_shape).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(self._checked(value), 1 - value)

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs, 1 - self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(pliant.arange(2, dtype=self.probs.dtype, device=self.probs.device), expand)


def _log_ways(first: Tensor, second: Tensor) -> Tensor:
    """The logarithm of the number of ways to interleave two sequences of these lengths."""
    return (first + second + 1).lgamma() - (first + 1).lgamma() - (second + 1).lgamma()


class Binomial(Odds):
    """The number of successes in `total_count` trials."""

    arg_constraints = {"total_count": constraints.nonnegative_integer, **Odds.arg_constraints}
    has_enumerate_support = True
    total_count: Tensor

    def __init__(
        self,
        total_count: Real = 1,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._set_odds(probs, logits, validate_args, total_count=total_count)

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> Constraint:
        """The integers up to `total_count`."""
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return (self.mean + self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return pliant.binomial(*(self._for_each_draw(x.detach(), sample_shape) for x in (self.total_count, self.probs)))

    def log_prob(self, value: Tensor) -> Tensor:
        failures = self.total_count - self._checked(value)
        return _log_ways(value.to(failures.dtype), failures) + self._log_chance(value, failures)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        most = self.total_count.max()
        if self.total_count.min() != most:
            raise NotImplementedError("Binomial: to enumerate the support, the whole batch needs one total_count")
        return self._enumerated(pliant.arange(most.long() + 1, dtype=most.dtype, device=most.device), expand)

    def entropy(self) -> Tensor:
        scores = self.log_prob(self.enumerate_support(expand=False))
        return -weighted(scores.exp(), scores).sum(0)


class NegativeBinomial(Odds):
    """The number of successes before failure number `total_count`."""

    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer
    total_count: Tensor

    def __init__(
        self,
        total_count: Real,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._set_odds(probs, logits, validate_args, total_count=total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return (self.mean - self.logits.exp()).floor().clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 + self.logits.exp())

    @no_grad()
    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return pliant.poisson(standard_gamma(self._for_each_draw(self.total_count, sample_shape)) * self.logits.exp())

    def log_prob(self, value: Tensor) -> Tensor:
        trials = self.total_count + self._checked(value)
        # The last trial is a failure, unless there is no trial at all.
        ways = _log_ways(value.to(trials.dtype), self.total_count.masked_fill(trials == 0, 1) - 1)
        return ways + self._log_chance(value, self.total_count)


class Geometric(Odds):
    """The number of failures before the first success."""

    support = constraints.nonnegative_integer

    def __init__(
        self, probs: Real | None = None, logits: Real | None = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        if self._validate_args and probs is not None:
            self._check("probs", self.probs, constraints.positive)

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return pliant.zeros_like(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        probs = self._for_each_draw(self.probs.detach(), sample_shape)
        return ((-pliant.rand_like(probs)).log1p() / (-probs).log1p()).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        # Without a failure its chance does not count, even if it is zero.
        return self._checked(value) * (-self.probs.where(value != 0, 0)).log1p() + self.probs.log()

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs, 1 - self.probs) / self.probs


class Poisson(ExponentialFamily):
    """The number of independent events in a time in which `rate` are expected."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    rate: Tensor

    def __init__(self, rate: Real, validate_args: bool | None = None) -> None:
        self._set_parameters(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.rate

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return pliant.poisson(self._for_each_draw(self.rate.detach(), sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._checked(value).xlogy(self.rate) - self.rate - (value.to(self.rate.dtype) + 1).lgamma()

    def entropy(self) -> Tensor:
        self._lacks("entropy")


class Categorical(Weights):
    """A choice among the entries of the last dimension, given by `probs` or by `logits`. Neither need be normalized."""

    has_enumerate_support, _draws_vectors = True, False

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> Constraint:
        """The positions along the last dimension."""
        weights = self._param
        count = weights._count((weights.ndim - 1,))
        return constraints.integer_interval(0, (count.squeeze(-1) if isinstance(count, Tensor) else count) - 1)

    @property
    def mean(self) -> Tensor:
        return self.probs.detach().sum(-1) * math.nan

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._choices(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        choices, logits = pliant.broadcast_tensors(self._checked(value).long().unsqueeze(-1), self.logits)
        return logits.gather(-1, choices[..., :1]).sum(-1)

    def entropy(self) -> Tensor:
        return self._entropy_of_choice()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(pliant.arange(self.param_shape[-1], device=self.probs.device), expand)


class OneHotCategorical(Weights):
    """Like `Categorical`, with each choice as a vector that is one there and zero elsewhere."""

    support, has_enumerate_support = constraints.one_hot, True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._one_hot(self.probs.argmax(-1))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._one_hot(self._choices(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits.where(self._one_hot(self._checked(value).argmax(-1)) != 0, 0).sum(-1)

    def entropy(self) -> Tensor:
        return self._entropy_of_choice()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(
            pliant.eye(self.param_shape[-1], dtype=self.probs.dtype, device=self.probs.device), expand
        )


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """A `OneHotCategorical` whose `rsample` has the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(Weights):
    """How often each choice comes up in `total_count` draws. `log_prob` takes the total from its value."""

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError(f"Multinomial: total_count must be one int, not a {type(total_count).__name__}")
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> Constraint:
        """Vectors of counts."""
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.probs * self.total_count

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        choices = self._choices((self.total_count, *sample_shape)).movedim(0, -1)
        counts = self.probs.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(-1, choices, pliant.ones_like(choices, dtype=counts.dtype))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value).to(self.logits.dtype)
        return (value.sum(-1) + 1).lgamma() + (weighted(value, self.logits) - (value + 1).lgamma()).sum(-1)

    def entropy(self) -> Tensor:
        each = Binomial(self.total_count, self.probs, validate_args=False)
        counts = each._enumerated(
            pliant.arange(self.total_count + 1, dtype=self.probs.dtype, device=self.probs.device), expand=False
        )
        expected_ways = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return self.total_count * self._entropy_of_choice() - math.lgamma(self.total_count + 1) + expected_ways
