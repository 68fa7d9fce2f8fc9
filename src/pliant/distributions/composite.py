"""Distributions that are made from others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor
from pliant.distributions import constraints
from pliant.distributions.constraints import Constraint
from pliant.distributions.discrete import Categorical
from pliant.distributions.distribution import Distribution
from pliant.distributions.transforms import ComposeTransform, Transform, with_event_dim
from pliant.distributions.utils import Real, Shape, _sum_rightmost
from pliant.sizes import require_equal


class Independent(Distribution):
    """`base_distribution`, with the last `reinterpreted_batch_ndims` dimensions of its batch as part of an event."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        batch = base_distribution.batch_shape
        cut = len(batch) - reinterpreted_batch_ndims
        if not 0 <= cut <= len(batch):
            raise ValueError(
                f"Independent: a batch of shape {tuple(batch)} lacks {reinterpreted_batch_ndims} dimensions"
            )
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        self.has_rsample = base_distribution.has_rsample
        self.has_enumerate_support = base_distribution.has_enumerate_support and not reinterpreted_batch_ndims
        super().__init__(batch[:cut], batch[cut:] + base_distribution.event_shape, validate_args)

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:
        new = super().expand(batch_shape, _instance)
        new.base_dist = self.base_dist.expand((*batch_shape, *self.event_shape[: self.reinterpreted_batch_ndims]))
        return new

    @constraints.dependent_property
    def support(self) -> Constraint:
        """That of the base, for larger events."""
        return with_event_dim(self.base_dist.support, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            self._lacks("enumerate_support")
        return self.base_dist.enumerate_support(expand)

    def __repr__(self) -> str:
        return f"Independent({self.base_dist}, {self.reinterpreted_batch_ndims})"


class TransformedDistribution(Distribution):
    """The image of `base_distribution` under one transform, or under a list of them in order."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = list(transforms) if isinstance(transforms, Sequence) else [transforms]
        if not all(isinstance(part, Transform) for part in self.transforms):
            raise ValueError(f"{type(self).__name__}: expected a Transform or a list of them, not {transforms!r}")
        whole, base = ComposeTransform(self.transforms), base_distribution
        if len(base._extended_shape()) < whole.domain.event_dim:
            raise ValueError(
                f"{type(self).__name__}: the transforms take events of {whole.domain.event_dim} dimensions, but the "
                f"base draws tensors of shape {tuple(base._extended_shape())}"
            )
        shape = whole.forward_shape(base._extended_shape())
        self.base_dist = self._base_for(base, shape)
        if whole.domain.event_dim > len(base.event_shape):
            self.base_dist = Independent(self.base_dist, whole.domain.event_dim - len(base.event_shape))
        cut = len(shape) - len(self.base_dist.event_shape) - whole.codomain.event_dim + whole.domain.event_dim
        super().__init__(shape[:cut], shape[cut:], validate_args)

    def _keep(self, validate_args: bool | None, **parameters: Real) -> tuple[Tensor, ...]:
        """For a subclass: keep and check its own parameters, before the base is built from them."""
        self._set_parameters(validate_args, **parameters)
        return tuple(getattr(self, name) for name in parameters)

    def _base_for(self, base: Distribution, shape: Shape) -> Distribution:
        """`base`, with a batch large enough for independent draws of `shape` after the transforms."""
        before = ComposeTransform(self.transforms).inverse_shape(shape)
        batch = before[: len(before) - len(base.event_shape)]
        return base if batch == base.batch_shape else base.expand(batch)

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:
        new = super().expand(batch_shape, _instance)
        new.base_dist = self._base_for(self.base_dist, new._extended_shape())
        return new

    @property
    def has_rsample(self) -> bool:
        """Whether the base has."""
        return self.base_dist.has_rsample

    @constraints.dependent_property
    def support(self) -> Constraint:
        """The codomain of the last transform."""
        last = self.transforms[-1].codomain if self.transforms else self.base_dist.support
        return with_event_dim(last, len(self.event_shape))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with no_grad():
            return ComposeTransform(self.transforms)(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        image, stretches, event_dim = self._checked(value), [], len(self.event_shape)
        for part in reversed(self.transforms):
            source, extra = part.inv(image), event_dim - part.codomain.event_dim
            stretches.append(_sum_rightmost(part.log_abs_det_jacobian(source, image), extra))
            image, event_dim = source, extra + part.domain.event_dim
        return _sum_rightmost(self.base_dist.log_prob(image), event_dim - len(self.base_dist.event_shape)) - sum(
            stretches
        )

    def _oriented(self, chance: Tensor) -> Tensor:
        """A chance of being below some value as the chance of being below its image, or the reverse."""
        sign = ComposeTransform(self.transforms).sign
        return chance * sign + (1 - sign) / 2

    def cdf(self, value: Tensor) -> Tensor:
        return self._oriented(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.icdf(self._oriented(value)))


class MixtureSameFamily(Distribution):
    """Draws from one of the distributions along the last batch dimension of the second, which the first chooses."""

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        if not isinstance(mixture_distribution, Categorical) or not isinstance(component_distribution, Distribution):
            raise ValueError("MixtureSameFamily: expected a Categorical, and a distribution with the components")
        self.mixture_distribution, self.component_distribution = mixture_distribution, component_distribution
        *batch, count = component_distribution.batch_shape or (1,)
        template = "MixtureSameFamily: there are {} weights for {} components"
        weights = mixture_distribution.param_shape[-1]
        require_equal(weights, count, template, weights, count, error=ValueError)
        super().__init__(batch, component_distribution.event_shape, validate_args)

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:
        new, components = super().expand(batch_shape, _instance), self.component_distribution
        new.mixture_distribution = self.mixture_distribution.expand(batch_shape)
        new.component_distribution = components.expand((*batch_shape, components.batch_shape[-1]))
        return new

    @constraints.dependent_property
    def support(self) -> Constraint:
        """What every component can draw."""
        return constraints.MixtureSameFamilyConstraint(self.component_distribution.support)

    @property
    def _axis(self) -> int:
        return -1 - len(self.event_shape)

    def _average(self, of_components: Tensor) -> Tensor:
        return (self.mixture_distribution.probs[(..., *(None,) * len(self.event_shape))] * of_components).sum(
            self._axis
        )

    @property
    def mean(self) -> Tensor:
        return self._average(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        components = self.component_distribution
        return self._average(components.variance + (components.mean - self.mean.unsqueeze(self._axis)) ** 2)

    def cdf(self, value: Tensor) -> Tensor:
        return self._average(self.component_distribution.cdf(value.unsqueeze(self._axis)))

    def log_prob(self, value: Tensor) -> Tensor:
        scores = self.component_distribution.log_prob(self._checked(value).unsqueeze(self._axis))
        return (scores + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        draws = self.component_distribution.sample(sample_shape)
        chosen = self.mixture_distribution.expand(self.batch_shape).sample(sample_shape)
        return draws.take_along_dim(chosen[(..., *(None,) * -self._axis)], self._axis).squeeze(self._axis)

    def __repr__(self) -> str:
        return f"MixtureSameFamily({self.mixture_distribution}, {self.component_distribution})"
