"""Probability distributions that can be sampled and scored."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import pliant
from pliant.core.tensor import Size, Tensor
from pliant.ops.arguments import expect_tensor
from pliant.primitives.checks import ensure

__all__ = ["Categorical"]


class Categorical:
    """A choice among the entries of the last dimension, given by `probs` or by `logits`. Neither need be normalized."""

    has_rsample = False
    event_shape = Size()

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("Categorical: give either probs or logits, but not both")
        given = expect_tensor("Categorical", logits if probs is None else probs)
        if not given.ndim:
            raise ValueError("Categorical: the parameter needs a last dimension with one entry for each choice")
        self.batch_shape = given.shape[:-1]
        self._validates = validate_args is not False
        if probs is None:
            self.logits = logits.log_softmax(-1)
            self._check(~self.logits.isnan(), "logits must hold no NaN and have a finite maximum, but one is {}", given)
        else:
            self.probs = probs / probs.sum(-1, keepdim=True)
            self._check(self.probs >= 0, "probs must be non-negative with a positive sum, but one is {}", given)

    def _check(self, holds: Tensor, template: str, shown: Tensor) -> None:
        if self._validates:
            ensure(holds, "Categorical: " + template, shown.detach(), error=ValueError)

    @functools.cached_property
    def probs(self) -> Tensor:
        """The probability of each choice."""
        return self.logits.exp()

    @functools.cached_property
    def logits(self) -> Tensor:
        """The logarithm of each probability, after moving those of 0 and 1 just inside that range."""
        margin = pliant.finfo(self.probs.dtype).eps
        return self.probs.clamp(margin, 1 - margin).log()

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
        is_choice = (value == value.long()) & (value >= 0) & (value < self.logits.shape[-1])
        self._check(is_choice, "the value {} is not one of the choices", value)
        choices, logits = pliant.broadcast_tensors(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, choices[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        return -(self.logits.clamp(min=pliant.finfo(self.logits.dtype).min) * self.probs).sum(-1)

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()
