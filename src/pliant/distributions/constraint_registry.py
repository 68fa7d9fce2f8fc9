"""For a constraint, a transform from unconstrained numbers onto its set."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pliant.distributions import constraints, transforms
from pliant.distributions.constraints import Constraint
from pliant.distributions.transforms import AffineTransform, ComposeTransform, ExpTransform, Transform

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]

Factory = Callable[[Any], Transform]


class ConstraintRegistry:
    """Call it with a constraint to get a transform onto that set."""

    def __init__(self) -> None:
        self._registry: dict[type, Factory] = {}

    def register(self, constraint: Constraint | type[Constraint], factory: Factory | None = None) -> Callable[..., Any]:
        """Use `factory` for each constraint of this class. Without `factory` it is a decorator."""
        if factory is None:
            return functools.partial(self.register, constraint)
        kind = constraint if isinstance(constraint, type) else type(constraint)
        if not issubclass(kind, Constraint):
            raise TypeError(f"register: expected a constraint or its class, not {constraint!r}")
        self._registry[kind] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        if type(constraint) not in self._registry:
            raise NotImplementedError(f"no transform onto {constraint} is known; register one")
        return self._registry[type(constraint)](constraint)


def _onto_interval(interval: constraints._Interval) -> Transform:
    low, high, squash = interval.lower_bound, interval.upper_bound, transforms.SigmoidTransform()
    is_unit = type(low) in (int, float) and type(high) in (int, float) and (low, high) == (0, 1)
    return squash if is_unit else ComposeTransform([squash, AffineTransform(low, high - low)])


def _with_bijections() -> ConstraintRegistry:
    onto = ConstraintRegistry()
    onto.register(constraints.real, lambda _: transforms.identity_transform)
    for above in (constraints.greater_than, constraints.greater_than_eq):
        onto.register(above, lambda x: ComposeTransform([ExpTransform(), AffineTransform(x.lower_bound, 1)]))
    onto.register(
        constraints.less_than, lambda x: ComposeTransform([ExpTransform(), AffineTransform(x.upper_bound, -1)])
    )
    onto.register(constraints.interval, _onto_interval)
    onto.register(constraints.half_open_interval, _onto_interval)
    onto.register(constraints.simplex, lambda _: transforms.StickBreakingTransform())
    onto.register(constraints.corr_cholesky, lambda _: transforms.CorrCholeskyTransform())
    onto.register(constraints.cat, lambda x: transforms.CatTransform([*map(onto, x.cseq)], x.dim, x.lengths))
    onto.register(constraints.stack, lambda x: transforms.StackTransform([*map(onto, x.cseq)], x.dim))
    onto.register(
        constraints.independent,
        lambda x: transforms.IndependentTransform(onto(x.base_constraint), x.reinterpreted_batch_ndims),
    )
    return onto


# The first gives bijections. The second gives maps that are cheaper or better to optimize through, but may not be.
biject_to, transform_to = _with_bijections(), _with_bijections()
transform_to.register(constraints.simplex, lambda _: transforms.SoftmaxTransform())
transform_to.register(constraints.lower_cholesky, lambda _: transforms.LowerCholeskyTransform())
transform_to.register(constraints.positive_definite, lambda _: transforms.PositiveDefiniteTransform())
transform_to.register(constraints.positive_semidefinite, lambda _: transforms.PositiveDefiniteTransform())
