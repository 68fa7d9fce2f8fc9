"""Sets of valid values: the supports of distributions, and the ranges of their parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import pliant
from pliant.core.tensor import Tensor
from pliant.distributions.utils import Real, diagonal_of
from pliant.sizes import is_symbolic

__all__ = [
    "Constraint",
    "MixtureSameFamilyConstraint",
    "boolean",
    "cat",
    "corr_cholesky",
    "dependent",
    "dependent_property",
    "greater_than",
    "greater_than_eq",
    "half_open_interval",
    "independent",
    "integer_interval",
    "interval",
    "is_dependent",
    "less_than",
    "lower_cholesky",
    "lower_triangular",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "one_hot",
    "positive",
    "positive_definite",
    "positive_integer",
    "positive_semidefinite",
    "real",
    "real_vector",
    "simplex",
    "square",
    "stack",
    "symmetric",
    "unit_interval",
]


def _all_rightmost(holds: Tensor, count: int) -> Tensor:
    return holds.all(tuple(range(-count, 0))) if count else holds


def _tolerance(value: Tensor) -> float:
    return max(1e-6, 2 * pliant.finfo(value.dtype).eps) if value.dtype.is_inexact else 1e-6


class Constraint:
    """A set of events, each of which takes the last `event_dim` dimensions of a tensor."""

    is_discrete = False
    event_dim = 0
    _words = ""

    def check(self, value: Tensor) -> Tensor:
        """Whether each event of `value` is in the set."""
        raise NotImplementedError

    def _shown(self) -> dict[str, str]:
        # These go into the error messages of compiled code, where tensors and sizes have no values yet.
        given = {name: value for name, value in vars(self).items() if name not in ("event_dim", "is_discrete")}
        known = {name: x for name, x in given.items() if type(x) in (int, float) and not is_symbolic(x)}
        return {name: str(known[name]) if name in known else f"its {name.replace('_', ' ')}" for name in given}

    def _in_words(self) -> str:
        """What a value must be."""
        words = self._words.format(**self._shown()) if self._words else f"in {self}"
        return "positive" if words == "greater than 0.0" else words

    def __repr__(self) -> str:
        parts = (f"{name}={value}" for name, value in self._shown().items())
        return f"{type(self).__name__.lstrip('_')}({', '.join(parts)})"


class _Dependent(Constraint):
    """Stands for a set that depends on the parameters of a distribution."""

    def __init__(self, *, is_discrete: bool = False, event_dim: int = 0) -> None:
        self.is_discrete, self.event_dim = is_discrete, event_dim

    def __call__(self, **traits: Any) -> Self:
        return type(self)(**{"is_discrete": self.is_discrete, "event_dim": self.event_dim, **traits})

    def check(self, value: Tensor) -> Tensor:
        raise ValueError("check: this constraint depends on parameters; take it from a distribution, not its class")


class dependent_property(property, _Dependent):
    """A decorator like `property`. Read from the class, the attribute is a dependent constraint."""

    def __init__(self, fn: Callable[..., Constraint] | None = None, **traits: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **traits)

    def __call__(self, fn: Callable[..., Constraint]) -> Self:
        return type(self)(fn, is_discrete=self.is_discrete, event_dim=self.event_dim)


def is_dependent(constraint: Constraint) -> bool:
    """Whether `constraint` only stands for one that depends on parameters."""
    return isinstance(constraint, _Dependent)


class _Real(Constraint):
    _words = "a number"

    def check(self, value: Tensor) -> Tensor:
        return ~value.isnan()


class _Boolean(Constraint):
    _words = "0 or 1"
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value == 0) | (value == 1)


class _LowerBound(Constraint):
    def __init__(self, lower_bound: Real) -> None:
        self.lower_bound = lower_bound


class _GreaterThan(_LowerBound):
    """The numbers above `lower_bound`."""

    _words = "greater than {lower_bound}"

    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound


class _GreaterThanEq(_LowerBound):
    """The numbers from `lower_bound` on."""

    _words = "at least {lower_bound}"

    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound


class _IntegerGreaterThan(_LowerBound):
    _words = "an integer of at least {lower_bound}"
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value % 1 == 0) & (value >= self.lower_bound)


class _LessThan(Constraint):
    """The numbers below `upper_bound`."""

    _words = "less than {upper_bound}"

    def __init__(self, upper_bound: Real) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound


class _Interval(Constraint):
    """The numbers from `lower_bound` to `upper_bound`, both included."""

    _words = "between {lower_bound} and {upper_bound}"

    def __init__(self, lower_bound: Real, upper_bound: Real) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)


class _HalfOpenInterval(_Interval):
    """The numbers from `lower_bound` up to, but not including, `upper_bound`."""

    _words = "at least {lower_bound} and less than {upper_bound}"

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class _IntegerInterval(_Interval):
    """The integers from `lower_bound` to `upper_bound`, both included."""

    _words = "an integer from {lower_bound} to {upper_bound}"
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value % 1 == 0) & super().check(value)


class _Simplex(Constraint):
    _words = "non-negative, with a sum of 1"
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < _tolerance(value))


class _OneHot(Constraint):
    _words = "a vector of zeros with a single one"
    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return boolean.check(value).all(-1) & (value.sum(-1) == 1)


class _Multinomial(_LessThan):
    """Vectors of counts whose sum is at most `upper_bound`."""

    _words = "counts with a sum of at most {upper_bound}"
    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)


class _LowerTriangular(Constraint):
    _words = "lower triangular"
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return _all_rightmost(value == value.tril(), 2)


class _LowerCholesky(_LowerTriangular):
    _words = "lower triangular with a positive diagonal"

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) & (diagonal_of(value) > 0).all(-1)


class _CorrCholesky(_LowerCholesky):
    _words = "the Cholesky factor of a correlation matrix"

    def check(self, value: Tensor) -> Tensor:
        error = (value.detach().square().sum(-1).sqrt() - 1).abs()
        return super().check(value) & (error / value.shape[-1] <= 10 * pliant.finfo(value.dtype).eps).all(-1)


class _Square(Constraint):
    _words = "square"
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return value.new_full(value.shape[:-2], value.shape[-2] == value.shape[-1], dtype=pliant.bool)


class _Symmetric(_Square):
    _words = "symmetric"

    def check(self, value: Tensor) -> Tensor:
        if value.shape[-2] != value.shape[-1]:
            return super().check(value)
        is_symmetric = _all_rightmost(value.isclose(value.mT, atol=1e-6), 2)
        return is_symmetric & self._check_spectrum(value.detach().nan_to_num(0, 0, 0))

    def _check_spectrum(self, value: Tensor) -> Tensor | bool:
        return True


class _PositiveSemidefinite(_Symmetric):
    _words = "symmetric and positive semidefinite"

    def _check_spectrum(self, value: Tensor) -> Tensor:
        return (pliant.linalg.eigvalsh(value) >= 0).all(-1)


class _PositiveDefinite(_Symmetric):
    _words = "symmetric and positive definite"

    def _check_spectrum(self, value: Tensor) -> Tensor:
        return pliant.linalg.cholesky_ex(value).info == 0


class _IndependentConstraint(Constraint):
    """Takes the last `reinterpreted_batch_ndims` dimensions of a batch of events as one event."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ValueError(f"check: expected at least {self.event_dim} dimensions, not shape {tuple(value.shape)}")
        return _all_rightmost(self.base_constraint.check(value), self.reinterpreted_batch_ndims)

    def _in_words(self) -> str:
        return f"{self.base_constraint._in_words()} throughout"

    def __repr__(self) -> str:
        return f"IndependentConstraint({self.base_constraint}, {self.reinterpreted_batch_ndims})"


class MixtureSameFamilyConstraint(Constraint):
    """The events that are in the set of every component, which lie along the last dimension of the batch."""

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint
        self.is_discrete, self.event_dim = base_constraint.is_discrete, base_constraint.event_dim

    def check(self, value: Tensor) -> Tensor:
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).all(-1)


class _Cat(Constraint):
    """Applies each of `cseq` to a piece along `dim`, of the matching entry of `lengths`."""

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0, lengths: Sequence[int] | None = None) -> None:
        self.cseq, self.dim, self.lengths = list(cseq), dim, list(lengths or [1] * len(cseq))
        self.is_discrete, self.event_dim = any(x.is_discrete for x in cseq), max(x.event_dim for x in cseq)

    def check(self, value: Tensor) -> Tensor:
        return pliant.cat(
            [x.check(piece) for x, piece in zip(self.cseq, value.split(self.lengths, self.dim))], self.dim
        )


class _Stack(Constraint):
    """Applies each of `cseq` to one slice along `dim`."""

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.is_discrete, self.event_dim = any(x.is_discrete for x in cseq), max(x.event_dim for x in cseq)
        self.event_dim += self.event_dim + dim < 0

    def check(self, value: Tensor) -> Tensor:
        return pliant.stack([x.check(value.select(self.dim, i)) for i, x in enumerate(self.cseq)], self.dim)


greater_than, greater_than_eq, less_than = _GreaterThan, _GreaterThanEq, _LessThan
interval, half_open_interval, integer_interval = _Interval, _HalfOpenInterval, _IntegerInterval
independent, multinomial, cat, stack = _IndependentConstraint, _Multinomial, _Cat, _Stack

dependent = _Dependent()
real, boolean, one_hot, simplex = _Real(), _Boolean(), _OneHot(), _Simplex()
real_vector = independent(real, 1)
positive, nonnegative, unit_interval = greater_than(0.0), greater_than_eq(0.0), interval(0.0, 1.0)
nonnegative_integer, positive_integer = _IntegerGreaterThan(0), _IntegerGreaterThan(1)
lower_triangular, lower_cholesky, corr_cholesky = _LowerTriangular(), _LowerCholesky(), _CorrCholesky()
square, symmetric = _Square(), _Symmetric()
positive_semidefinite, positive_definite = _PositiveSemidefinite(), _PositiveDefinite()
