"""Probability distributions that can be sampled and scored."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import pliant
from pliant.core.tensor import Size, Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.promotion import Operand, as_tensor_of, common_dtype, inexact
from pliant.primitives.checks import ensure

__all__ = ["Bernoulli", "Categorical", "Normal", "kl_divergence"]


class _Distribution:
    """A batch of distributions over single numbers. Parameters and values are checked unless `validate_args=False`."""

    has_rsample = False
    event_shape = Size()

    def __init__(self, batch_shape: Size, validate_args: bool | None) -> None:
        self.batch_shape = batch_shape
        self._validates = validate_args is not False

    def _check(self, holds: Tensor, template: str, shown: Tensor) -> None:
        if self._validates:
            ensure(holds, f"{type(self).__name__}: {template}", shown.detach(), error=ValueError)

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        raise NotImplementedError

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()


def _parameters(op: str, *values: Operand) -> tuple[Tensor, ...]:
    """Tensors and numbers as floating-point tensors of one shape."""
    dtype = inexact(common_dtype(op, *values))
    return pliant.broadcast_tensors(*(as_tensor_of(value, dtype) for value in values))


def _expect_one(op: str, probs: Any, logits: Any) -> Any:
    if (probs is None) == (logits is None):
        raise ValueError(f"{op}: give either probs or logits, but not both")
    return logits if probs is None else probs


def _just_inside(probs: Tensor) -> Tensor:
    """Probabilities with those of 0 and 1 moved just inside that range, so that their logarithms are finite."""
    margin = pliant.finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)


def _weighted(weight: Tensor, logarithm: Tensor) -> Tensor:
    """`weight * logarithm`, which is zero for a weight of zero even if the logarithm is not finite."""
    return weight * logarithm.masked_fill((weight == 0) & ~logarithm.isfinite(), 0)


class Normal(_Distribution):
    """Normal distributions of mean `loc` and standard deviation `scale`, which broadcast together."""

    has_rsample = True

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        self.loc, self.scale = _parameters("Normal", loc, scale)
        super().__init__(self.loc.shape, validate_args)
        self._check(~self.loc.isnan(), "loc must not be {}", self.loc)
        self._check(self.scale > 0, "scale must be positive, but one is {}", self.scale)

    @property
    def mean(self) -> Tensor:
        """`loc`."""
        return self.loc

    mode = mean

    @property
    def stddev(self) -> Tensor:
        """`scale`."""
        return self.scale

    @property
    def variance(self) -> Tensor:
        """The square of `scale`."""
        return self.scale**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Random values of shape `(*sample_shape, *batch_shape)`, through which gradients flow to the parameters."""
        return self.loc + self.scale * pliant.randn_like(self.loc.expand((*sample_shape, *self.batch_shape)))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """`rsample` without history."""
        return self.rsample(sample_shape).detach()

    def _standardized(self, op: str, value: Tensor) -> Tensor:
        self._check(~expect_tensor(op, value, "value").isnan(), "the value must not be {}", value)
        return (value - self.loc) / self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density at `value`, which is broadcast with the batch."""
        return -(self._standardized("log_prob", value) ** 2 + math.log(math.tau)) / 2 - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        """The chance of drawing less than `value`."""
        return (self._standardized("cdf", value) * -math.sqrt(0.5)).erfc() / 2

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        return self.loc + self.scale * math.sqrt(2) * (2 * value - 1).erfinv()

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return self.scale.log() + (1 + math.log(math.tau)) / 2


class Bernoulli(_Distribution):
    """Ones with the chance that `probs` or `logits` gives, and else zeros."""

    def __init__(self, probs: Operand = None, logits: Operand = None, validate_args: bool | None = None) -> None:
        (given,) = _parameters("Bernoulli", _expect_one("Bernoulli", probs, logits))
        super().__init__(given.shape, validate_args)
        if probs is None:
            self.logits = given
            self._check(~given.isnan(), "logits must not be {}", given)
        else:
            self.probs = given
            self._check((given >= 0) & (given <= 1), "probs must be between 0 and 1, but one is {}", given)

    @functools.cached_property
    def probs(self) -> Tensor:
        """The chance of a one."""
        return self.logits.sigmoid()

    @functools.cached_property
    def logits(self) -> Tensor:
        """The logarithm of the odds, after moving chances of 0 and 1 just inside that range."""
        return _just_inside(self.probs).logit()

    @property
    def mean(self) -> Tensor:
        """`probs`."""
        return self.probs

    @property
    def variance(self) -> Tensor:
        """`probs * (1 - probs)`."""
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Random zeros and ones, of shape `(*sample_shape, *batch_shape)`."""
        return self.probs.detach().expand((*sample_shape, *self.batch_shape)).bernoulli()

    def _log_chances(self) -> tuple[Tensor, Tensor]:
        """The logarithms of the chances of a zero and of a one."""
        zero = self.logits.new_zeros(())
        return -zero.logaddexp(self.logits), -zero.logaddexp(-self.logits)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of the zeros and ones in `value`, which is broadcast with the batch."""
        self._check(
            (expect_tensor("log_prob", value, "value") == 0) | (value == 1), "the value {} is not 0 or 1", value
        )
        of_zero, of_one = self._log_chances()
        return _weighted(1 - value, of_zero) + _weighted(value, of_one)

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        of_zero, of_one = self._log_chances()
        return -_weighted(1 - self.probs, of_zero) - _weighted(self.probs, of_one)


class Categorical(_Distribution):
    """A choice among the entries of the last dimension, given by `probs` or by `logits`. Neither need be normalized."""

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        given = expect_tensor("Categorical", _expect_one("Categorical", probs, logits))
        if not given.ndim:
            raise ValueError("Categorical: the parameter needs a last dimension with one entry for each choice")
        super().__init__(given.shape[:-1], validate_args)
        if probs is None:
            self.logits = logits.log_softmax(-1)
            self._check(~self.logits.isnan(), "logits must hold no NaN and have a finite maximum, but one is {}", given)
        else:
            self.probs = probs / probs.sum(-1, keepdim=True)
            self._check(self.probs >= 0, "probs must be non-negative with a positive sum, but one is {}", given)

    @functools.cached_property
    def probs(self) -> Tensor:
        """The probability of each choice."""
        return self.logits.exp()

    @functools.cached_property
    def logits(self) -> Tensor:
        """The logarithm of each probability, after moving those of 0 and 1 just inside that range."""
        return _just_inside(self.probs).log()

    @property
    def mode(self) -> Tensor:
        """The most likely choice."""
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Random choices, of shape `(*sample_shape, *batch_shape)`."""
        rows = self.probs.detach().reshape(self.batch_shape.numel(), self.probs.shape[-1])
        drawn = pliant.multinomial(rows, Size(sample_shape).numel(), replacement=True)
        return drawn.t().reshape((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of the choices in `value`, which is broadcast with the batch."""
        expect_tensor("log_prob", value, "value")
        is_choice = (value == value.long()) & (value >= 0) & (value < self.logits.shape[-1])
        self._check(is_choice, "the value {} is not one of the choices", value)
        choices, logits = pliant.broadcast_tensors(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, choices[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return -_weighted(self.probs, self.logits).sum(-1)


def _divergence_term(chance: Tensor, logarithm: Tensor, other_chance: Tensor, other_logarithm: Tensor) -> Tensor:
    """What one outcome adds to a divergence. That is infinite if only the other distribution rules it out."""
    return _weighted(chance, logarithm - other_logarithm).masked_fill((other_chance == 0) & (chance != 0), math.inf)


def kl_divergence(p: Any, q: Any) -> Tensor:
    """The Kullback-Leibler divergence `KL(p || q)` between two batches of distributions of one class."""
    if isinstance(p, Normal) and isinstance(q, Normal):
        ratio = p.scale / q.scale
        return (ratio**2 + ((p.loc - q.loc) / q.scale) ** 2 - 1) / 2 - ratio.log()
    if isinstance(p, Categorical) and isinstance(q, Categorical):
        return _divergence_term(p.probs, p.logits, q.probs, q.logits).sum(-1)
    if isinstance(p, Bernoulli) and isinstance(q, Bernoulli):
        (p_zero, p_one), (q_zero, q_one) = p._log_chances(), q._log_chances()
        of_zero = _divergence_term(1 - p.probs, p_zero, 1 - q.probs, q_zero)
        return of_zero + _divergence_term(p.probs, p_one, q.probs, q_one)
    raise NotImplementedError(
        f"kl_divergence: no formula for a {type(p).__name__} and a {type(q).__name__}; estimate it from samples"
    )
