"""`Distribution`: shapes, validation, and what every distribution can be asked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn, Self

import pliant
from pliant.autograd.grad_mode import enable_grad, no_grad
from pliant.core.tensor import Size, Tensor
from pliant.distributions import constraints
from pliant.distributions.constraints import Constraint
from pliant.distributions.utils import Real, Shape, _sum_rightmost, floating, lazy_property
from pliant.primitives.checks import ensure
from pliant.sizes import as_template, require_shape


class Distribution:
    """A batch of distributions over events. A draw has the shape `sample_shape + batch_shape + event_shape`.

    Parameters are checked against `arg_constraints`, and values against `support`, unless `validate_args=False`.
    """

    has_rsample = False
    has_enumerate_support = False
    arg_constraints: Mapping[str, Constraint] = {}
    support: Constraint = constraints.dependent
    _validate_args = True

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            for name, constraint in self.arg_constraints.items():
                if name in vars(self) or not isinstance(getattr(type(self), name), lazy_property):
                    self._check(name, getattr(self, name), constraint)

    def _set_parameters(self, validate_args: bool | None, **parameters: Real) -> None:
        """The constructor of a distribution over numbers whose parameters broadcast together."""
        tensors = floating(*parameters.values())
        for name, tensor in zip(parameters, tensors):
            setattr(self, name, tensor)
        Distribution.__init__(self, tensors[0].shape, (), validate_args)

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Choose whether distributions check their parameters and values, where they are not told."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args: expected True or False, not {value!r}")
        Distribution._validate_args = value

    def _check(self, name: str, value: Tensor, constraint: Constraint) -> None:
        if not constraints.is_dependent(constraint):
            holds = constraint.check(value.detach())
            message = as_template(f"{type(self).__name__}: {name} must be {constraint._in_words()}")
            if constraint.event_dim:
                ensure(holds, message, error=ValueError)
            else:
                ensure(holds, message + ", but one is {}", value.detach(), error=ValueError)

    def _validate_sample(self, value: Tensor) -> None:
        name, shape = type(self).__name__, self._extended_shape()
        if not isinstance(value, Tensor):
            raise ValueError(f"{name}: the value must be a Tensor, not {type(value).__name__}; wrap it in tensor()")
        template = name + ": the value ends in sizes {}, but an event has shape {}"
        require_shape(value.shape[value.ndim - len(self.event_shape) :], self.event_shape, template, error=ValueError)
        for size, own in zip(reversed(value.shape), reversed(shape)):
            # Other sizes are left to the ops, which know how to compare them.
            if type(size) is type(own) is int and size != own and 1 not in (size, own):
                raise ValueError(
                    f"{name}: a value of shape {tuple(value.shape)} does not broadcast with {tuple(shape)}"
                )
        self._check("the value", value, self.support)

    def _checked(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value

    @property
    def batch_shape(self) -> Size:
        """The shape of the batch of independent distributions."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one of them."""
        return self._event_shape

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _for_each_draw(self, parameter: Tensor, sample_shape: Shape) -> Tensor:
        return parameter.expand(self._extended_shape(sample_shape))

    def _get_checked_instance(self, cls: type, _instance: Self | None = None) -> Self:
        if _instance is None and type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            self._lacks("expand, which a subclass with a constructor of its own must define")
        return object.__new__(type(self)) if _instance is None else _instance

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:
        """The same distributions, broadcast to `batch_shape`. They share their parameters' memory."""
        built_in = next(kind for kind in type(self).__mro__ if kind.__module__.startswith(f"{__package__}."))
        new = self._get_checked_instance(built_in, _instance)
        for name, value in vars(self).items():
            if name in self.arg_constraints:
                event_dim = self.arg_constraints[name].event_dim
                value = value.expand((*batch_shape, *value.shape[value.ndim - event_dim :]))
            vars(new).setdefault(name, value)
        new._batch_shape = Size(batch_shape)
        return new

    def _lacks(self, what: str) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} has no {what}")

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The most likely value."""
        self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The expected squared distance from the mean."""
        self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The square root of the variance."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Random draws, without history."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """Random draws through which gradients flow to the parameters."""
        self._lacks("rsample; use sample()")

    def sample_n(self, n: int) -> Tensor:
        """`sample((n,))`."""
        return self.sample((n,))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the probability of each event in `value`, which broadcasts with the batch."""
        self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The chance of drawing at most `value`."""
        self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        self._lacks("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible event, along a new first dimension. Without `expand` the batch has sizes of 1."""
        self._lacks("enumerate_support")

    def _enumerated(self, events: Tensor, expand: bool) -> Tensor:
        events = events.reshape(events.shape[0], *(1,) * len(self.batch_shape), *self.event_shape)
        return self._for_each_draw(events, events.shape[:1]) if expand else events

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def __repr__(self) -> str:
        given = {name: vars(self)[name] for name in self.arg_constraints if name in vars(self)}
        parts = (f"{name}: {value.item() if value.numel() == 1 else value.shape}" for name, value in given.items())
        return f"{type(self).__name__}({', '.join(parts)})"


class ExponentialFamily(Distribution):
    """A subclass that has `_natural_params`, `_log_normalizer` and `_mean_carrier_measure` gets entropy and KL free."""

    _mean_carrier_measure: float

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        self._lacks("_natural_params")

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        self._lacks("_log_normalizer")

    def _tangent_plane(self, points: tuple[Real, ...]) -> Tensor:
        """The linear approximation of the log-normalizer around these parameters, at others."""
        with enable_grad():
            own = [x.clone() if x.requires_grad else x.detach().requires_grad_() for x in self._natural_params]
            height = self._log_normalizer(*own)
            slopes = pliant.autograd.grad(height.sum(), own, create_graph=True)
        for start, point, slope in zip(own, points, slopes):
            height = height + _sum_rightmost((point - start) * slope, start.ndim - len(self.batch_shape))
        return height

    def entropy(self) -> Tensor:
        return self._tangent_plane((0.0,) * len(self._natural_params)) - self._mean_carrier_measure
