"""Normal distributions over vectors, and distributions over their covariances and correlations."""

# ruff: noqa: RUF012 (subclasses replace `arg_constraints`, and nothing changes it)

from __future__ import annotations

import math

import pliant
from pliant.core.tensor import Tensor
from pliant.distributions import constraints
from pliant.distributions.distribution import Distribution, ExponentialFamily
from pliant.distributions.shares import Beta
from pliant.distributions.utils import Real, Shape, diagonal_of, floating, lazy_property, log_beta, only_one
from pliant.ops.making.laws import standard_gamma
from pliant.sizes import require_shape


def whitened(factor: Tensor, columns: Tensor) -> Tensor:
    """`inverse(factor) @ columns`, for a lower triangular `factor`."""
    return pliant.linalg.solve_triangular(factor, columns, upper=False)


def whitened_squares(factor: Tensor, vectors: Tensor) -> Tensor:
    """The squared length of each of `vectors`, after `whitened`."""
    # Vectors that share a factor become columns of one system.
    shared = vectors.ndim - (factor.ndim - 1)
    if shared <= 0:
        return whitened(factor, vectors.unsqueeze(-1)).square().sum((-2, -1))
    if factor.ndim == 2 and vectors._is_wrapper:
        return (vectors @ whitened(factor, _identity_like(factor)).mT).square().sum(-1)
    squares = whitened(factor, vectors.flatten(0, shared - 1).movedim(0, -1)).square().sum(-2)
    return squares.movedim(-1, 0).unflatten(0, vectors.shape[:shared])


def _identity_like(matrix: Tensor) -> Tensor:
    return pliant.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def _log_determinant(factor: Tensor) -> Tensor:
    """That of `factor @ factor.mT`."""
    return 2 * diagonal_of(factor).log().sum(-1)


def _applied(matrix: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ matrix.mT if matrix.ndim == 2 else (matrix @ vectors.unsqueeze(-1)).squeeze(-1)


class _Covariance(Distribution):
    """A distribution with a covariance, which it keeps as a Cholesky factor that has not been broadcast."""

    _unbroadcasted_scale_tril: Tensor
    _forms = {
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }

    def _set_factor(self, validate_args: bool | None, **forms: Tensor | None) -> Tensor:
        name, matrix = only_one(self, **forms)
        if matrix.ndim < 2:
            raise ValueError(f"{type(self).__name__}: {name} must be a matrix, but has shape {tuple(matrix.shape)}")
        if self._validate_args if validate_args is None else validate_args:
            self._check(name, matrix, self._forms[name])
        if name == "precision_matrix":
            # With both axes reversed, a lower triangular factor becomes the upper one whose inverse is wanted.
            matrix = whitened(pliant.linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT, _identity_like(matrix))
        self._unbroadcasted_scale_tril = pliant.linalg.cholesky(matrix) if name == "covariance_matrix" else matrix
        return self._unbroadcasted_scale_tril

    def _for_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand((*self.batch_shape, *matrix.shape[-2:]))

    @property
    def scale_tril(self) -> Tensor:
        """The lower triangular Cholesky factor of the covariance."""
        return self._for_batch(self._unbroadcasted_scale_tril)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance."""
        return self._for_batch(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        inverse = whitened(self._unbroadcasted_scale_tril, _identity_like(self._unbroadcasted_scale_tril))
        return self._for_batch(inverse.mT @ inverse)


class NormalVectors(_Covariance):
    """What both multivariate normal distributions compute from three questions about their covariance."""

    arg_constraints = {"loc": constraints.real_vector}
    support, has_rsample = constraints.real_vector, True

    def _set_location(self, loc: Tensor, matrix: Tensor, validate_args: bool | None, *batches: Shape) -> None:
        name = type(self).__name__
        if not loc.ndim:
            raise ValueError(f"{name}: loc must be a vector, or a batch of them")
        template = name + ": loc ends in sizes {}, but the covariance is for {}"
        require_shape(loc.shape[-1:], matrix.shape[-2:-1], template, error=ValueError)
        batch = pliant.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2], *batches)
        self.loc = loc.expand((*batch, loc.shape[-1]))
        Distribution.__init__(self, batch, loc.shape[-1:], validate_args)

    def _log_volume(self) -> Tensor:
        """The logarithm of the covariance's determinant."""
        raise NotImplementedError

    def _distance(self, vectors: Tensor) -> Tensor:
        """`vectors @ precision @ vectors`, for each vector."""
        raise NotImplementedError

    def _trace_over(self, other: NormalVectors) -> Tensor:
        """The trace of this covariance times the precision of `other`."""
        factor = self._unbroadcasted_scale_tril
        return whitened(other._unbroadcasted_scale_tril, factor).square().sum((-2, -1))

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._distance(self._checked(value) - self.loc)
        return -(distance + self._log_volume() + self.event_shape[0] * math.log(math.tau)) / 2

    def entropy(self) -> Tensor:
        return ((self._log_volume() + self.event_shape[0] * (1 + math.log(math.tau))) / 2).expand(self.batch_shape)


class MultivariateNormal(NormalVectors):
    """Normal vectors around `loc`. Give their covariance, its inverse, or its lower triangular Cholesky factor."""

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = {"covariance_matrix": covariance_matrix, "precision_matrix": precision_matrix, "scale_tril": scale_tril}
        self._set_location(loc, self._set_factor(validate_args, **forms), validate_args)

    def _log_volume(self) -> Tensor:
        return _log_determinant(self._unbroadcasted_scale_tril)

    def _distance(self, vectors: Tensor) -> Tensor:
        return whitened_squares(self._unbroadcasted_scale_tril, vectors)

    @property
    def variance(self) -> Tensor:
        return self._for_each_draw(self._unbroadcasted_scale_tril.square().sum(-1), ())

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = pliant.randn_like(self._for_each_draw(self.loc, sample_shape))
        return self.loc + _applied(self._unbroadcasted_scale_tril, noise)


class LowRankMultivariateNormal(NormalVectors):
    """Normal vectors of covariance `cov_factor @ cov_factor.T + diag(cov_diag)`, which scoring never forms."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }

    def __init__(self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None) -> None:
        template = "LowRankMultivariateNormal: cov_diag ends in sizes {}, but cov_factor has {} rows"
        require_shape(cov_diag.shape[-1:], cov_factor.shape[-2:-1], template, error=ValueError)
        self.cov_factor, self.cov_diag = self._factor, self._diagonal = cov_factor, cov_diag
        self._set_location(loc, cov_factor, validate_args, cov_diag.shape[:-1])
        self.cov_factor, self.cov_diag = self._for_batch(cov_factor), self._for_each_draw(cov_diag, ())
        # By the Woodbury identity, the precision is `diag(1 / cov_diag) - correction.mT @ correction`.
        weighted = cov_factor.mT / cov_diag.unsqueeze(-2)
        self._small_factor = pliant.linalg.cholesky(weighted @ cov_factor + _identity_like(cov_factor))
        self._correction = whitened(self._small_factor, weighted)

    @lazy_property
    def _unbroadcasted_scale_tril(self) -> Tensor:
        return pliant.linalg.cholesky(self._factor @ self._factor.mT + self._diagonal.diag_embed())

    def _log_volume(self) -> Tensor:
        return _log_determinant(self._small_factor) + self._diagonal.log().sum(-1)

    def _distance(self, vectors: Tensor) -> Tensor:
        return (vectors.square() / self._diagonal).sum(-1) - _applied(self._correction, vectors).square().sum(-1)

    def _trace_over(self, other: NormalVectors) -> Tensor:
        if not isinstance(other, LowRankMultivariateNormal):
            return super()._trace_over(other)
        of_diagonal = (other._correction.square() * self._diagonal.unsqueeze(-2)).sum((-2, -1))
        of_factor = (other._correction @ self._factor).square().sum((-2, -1))
        return (self.variance / other._diagonal).sum(-1) - of_diagonal - of_factor

    @property
    def variance(self) -> Tensor:
        return self._for_each_draw(self._factor.square().sum(-1) + self._diagonal, ())

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        own = pliant.randn_like(self._for_each_draw(self.loc, sample_shape))
        shared = pliant.randn_like(own[..., :1].expand((*own.shape[:-1], self._factor.shape[-1])))
        return self.loc + _applied(self._factor, shared) + self._diagonal.sqrt() * own


class Wishart(_Covariance, ExponentialFamily):
    """The sum of the outer products of `df` normal vectors. Their covariance is given as for `MultivariateNormal`."""

    arg_constraints = {"df": constraints.positive}
    support, has_rsample = constraints.positive_definite, True

    def __init__(
        self,
        df: Real,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = {"covariance_matrix": covariance_matrix, "precision_matrix": precision_matrix, "scale_tril": scale_tril}
        factor = self._set_factor(validate_args, **forms)
        self.df = pliant.broadcast_tensors(pliant.as_tensor(df, factor.dtype), factor[..., 0, 0])[0]
        super().__init__(self.df.shape, factor.shape[-2:], validate_args)
        self._check("df", self.df, constraints.greater_than(factor.shape[-1] - 1))

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        excess = self.df - (self.event_shape[0] + 1)
        return excess.where(excess > 0, math.nan)[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        spreads = diagonal_of(self.covariance_matrix)
        return self.df[..., None, None] * (self.covariance_matrix**2 + spreads.unsqueeze(-1) * spreads.unsqueeze(-2))

    def _halves(self) -> Tensor:
        """Half the degrees of freedom that are left for each row."""
        return (self.df.unsqueeze(-1) - pliant.arange(self.event_shape[0], device=self.df.device)) / 2

    def rsample(self, sample_shape: Shape = (), max_try_correction: int | None = None) -> Tensor:
        # Bartlett's decomposition.
        noise = pliant.randn_like(self._for_each_draw(self._unbroadcasted_scale_tril, sample_shape))
        lengths = (2 * standard_gamma(self._halves().expand(noise.shape[:-1]))).sqrt()
        factor = self._unbroadcasted_scale_tril @ (noise.tril(-1) + lengths.diag_embed())
        return factor @ factor.mT

    def _log_volume(self) -> Tensor:
        side = self.event_shape[0]
        log_gamma = self._halves().lgamma().sum(-1) + side * (side - 1) * (math.log(math.pi) / 4)
        return self.df / 2 * (side * math.log(2) + _log_determinant(self._unbroadcasted_scale_tril)) + log_gamma

    def _score(self, matrix: Tensor, log_determinant: Tensor) -> Tensor:
        """The log-density, which is linear in both arguments."""
        trace, excess = (self.precision_matrix * matrix).sum((-2, -1)), self.df - (self.event_shape[0] + 1)
        return (excess * log_determinant - trace) / 2 - self._log_volume()

    def _mean_score(self, other: Wishart) -> Tensor:
        """The mean log-density that `other` gives to these draws."""
        mean_log = (self._halves().digamma() + math.log(2)).sum(-1) + _log_determinant(self._unbroadcasted_scale_tril)
        return other._score(self.mean, mean_log)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score(self._checked(value), pliant.linalg.slogdet(value).logabsdet)

    def entropy(self) -> Tensor:
        return -self._mean_score(self)


class LKJCholesky(Distribution):
    """Cholesky factors of `dim` by `dim` correlation matrices weighted by `det ** (concentration - 1)`."""

    arg_constraints, support = {"concentration": constraints.positive}, constraints.corr_cholesky

    def __init__(self, dim: int, concentration: Real = 1.0, validate_args: bool | None = None) -> None:
        if dim < 2:
            raise ValueError(f"LKJCholesky: dim must be 2 or more, not {dim}")
        self.dim, (self.concentration,) = dim, floating(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _row_parameters(self) -> tuple[Tensor, Tensor]:
        """For each row after the first, those of the `Beta` that its squared length left of the diagonal follows."""
        rows = pliant.arange(1, self.dim, dtype=self.concentration.dtype, device=self.concentration.device)
        return rows / 2, self.concentration.unsqueeze(-1) + (self.dim - 1 - rows) / 2

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        squares = Beta(*self._row_parameters(), validate_args=False).sample(sample_shape)
        squares = pliant.nn.functional.pad(squares, (1, 0))
        noise = pliant.randn(self._extended_shape(sample_shape), dtype=squares.dtype, device=squares.device).tril(-1)
        directions = pliant.nn.functional.normalize(noise, dim=-1)
        return directions * squares.sqrt().unsqueeze(-1) + (1 - squares).sqrt().diag_embed()

    def log_prob(self, value: Tensor) -> Tensor:
        halves, rest = self._row_parameters()
        log_volume = halves * math.log(math.pi) - halves.lgamma() + log_beta(halves, rest)
        return (2 * (rest - 1) * diagonal_of(self._checked(value))[..., 1:].log() - log_volume).sum(-1)
