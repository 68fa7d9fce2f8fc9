"""Maps between sets of events, with their inverses and the logarithms of their Jacobian determinants."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import pliant
from pliant.core.tensor import Size, Tensor
from pliant.distributions import constraints
from pliant.distributions.constraints import Constraint
from pliant.distributions.utils import (
    Real,
    Shape,
    _sum_rightmost,
    diagonal_of,
    floating,
    softplus,
    triangle_side,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)
from pliant.nn.functional import pad
from pliant.sizes import require_shape

if TYPE_CHECKING:
    from pliant.distributions.distribution import Distribution

__all__ = [
    "AbsTransform",
    "AffineTransform",
    "CatTransform",
    "ComposeTransform",
    "CorrCholeskyTransform",
    "CumulativeDistributionTransform",
    "ExpTransform",
    "IndependentTransform",
    "LowerCholeskyTransform",
    "PositiveDefiniteTransform",
    "PowerTransform",
    "ReshapeTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "SoftplusTransform",
    "StackTransform",
    "StickBreakingTransform",
    "TanhTransform",
    "Transform",
    "identity_transform",
]


def with_event_dim(constraint: Constraint, event_dim: int) -> Constraint:
    """`constraint`, for events of at least that many dimensions."""
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra > 0 else constraint


def _is_equal(first: object, second: object) -> bool:
    outcome = first is second or first == second
    return bool(outcome.all() if isinstance(outcome, Tensor) else outcome)


class Transform:
    """A map from `domain` to `codomain`. A subclass defines `_call`, `_inverse` and `log_abs_det_jacobian`.

    With `cache_size=1` it remembers its last pair of tensors, and so inverts its own result exactly.
    """

    bijective = False
    domain: Constraint
    codomain: Constraint
    # 1 or -1, for an increasing or a decreasing map of single numbers.
    sign: Real
    # The attributes that decide whether two transforms of one class are equal. With `None` no two are.
    _settings: ClassVar[tuple[str, ...] | None] = None

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"{type(self).__name__}: cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Tensor, Tensor] | None = None

    @property
    def event_dim(self) -> int:
        """The number of dimensions of an event, if the map keeps that."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError(f"{type(self).__name__} changes event_dim; read that of its domain or its codomain")
        return self.domain.event_dim

    @property
    def inv(self) -> Transform:
        """The inverse map."""
        return _InverseTransform(self)

    def with_cache(self, cache_size: int = 1) -> Self:
        """This map, with that `cache_size`."""
        if cache_size == self._cache_size:
            return self
        duplicate = copy.copy(self)
        Transform.__init__(duplicate, cache_size)
        return duplicate

    def __call__(self, x: Tensor) -> Tensor:
        if self._cached_x_y is not None and self._cached_x_y[0] is x:
            return self._cached_x_y[1]
        return self._remembered(x, self._call(x))[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        if self._cached_x_y is not None and self._cached_x_y[1] is y:
            return self._cached_x_y[0]
        return self._remembered(self._inverse(y), y)[0]

    def _remembered(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self._cache_size:
            self._cached_x_y = x, y
        return x, y

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _call method; define one")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _inverse method; define one")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """`log |det dy/dx|` for each event, where `y` is the image of `x`."""
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian")

    def forward_shape(self, shape: Shape) -> Size:
        """The shape of the image of a tensor of `shape`."""
        return Size(shape)

    def inverse_shape(self, shape: Shape) -> Size:
        """The shape of the inverse image of a tensor of `shape`."""
        return Size(shape)

    def __eq__(self, other: object) -> bool:
        if self._settings is None or type(other) is not type(self):
            return self is other
        return all(_is_equal(getattr(self, name), getattr(other, name)) for name in self._settings)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _InverseTransform(Transform):
    _settings = ("_inv",)

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self._inv, self.bijective = transform, transform.bijective

    def __getattr__(self, name: str) -> object:
        if name not in ("domain", "codomain", "sign"):
            raise AttributeError(f"the inverse of a transform has no attribute {name!r}")
        return getattr(self._inv, {"domain": "codomain", "codomain": "domain"}.get(name, name))

    @property
    def inv(self) -> Transform:
        return self._inv

    def with_cache(self, cache_size: int = 1) -> Self:
        return type(self)(self._inv.with_cache(cache_size))

    def _call(self, x: Tensor) -> Tensor:
        return self._inv._inv_call(x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Size:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Size:
        return self._inv.forward_shape(shape)

    def __repr__(self) -> str:
        return f"_InverseTransform({self._inv!r})"


class _Compound(Transform):
    """A map that is made of others, and caches in them."""

    _settings: ClassVar[tuple[str, ...]] = ("transforms",)

    def __init__(self, transforms: Sequence[Transform], cache_size: int) -> None:
        super().__init__()
        self.transforms = [part.with_cache(cache_size) if cache_size else part for part in transforms]
        self.bijective = all(part.bijective for part in transforms)

    def with_cache(self, cache_size: int = 1) -> Self:
        duplicate = copy.copy(self)
        duplicate.transforms = [part.with_cache(cache_size) for part in self.transforms]
        return duplicate

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.transforms))})"


class ComposeTransform(_Compound):
    """Applies `parts` one after another."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(parts, cache_size)
        # An event has as many dimensions as the part that needs the most of them asks for.
        gained = needed = 0
        for part in parts:
            needed = max(needed, part.domain.event_dim - gained)
            gained += part.codomain.event_dim - part.domain.event_dim
        self.domain = with_event_dim(parts[0].domain, needed) if parts else constraints.real
        self.codomain = with_event_dim(parts[-1].codomain, needed + gained) if parts else constraints.real

    @property
    def parts(self) -> list[Transform]:
        """The maps, in the order in which they are applied."""
        return self.transforms

    @property
    def sign(self) -> Real:
        """The product of the parts' signs."""
        return math.prod(part.sign for part in self.parts)

    @property
    def inv(self) -> Transform:
        return ComposeTransform([part.inv for part in reversed(self.parts)])

    def _call(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        total, event_dim = x.new_zeros(()) if self.parts else pliant.zeros_like(x), self.domain.event_dim
        for position, part in enumerate(self.parts, 1):
            image = y if position == len(self.parts) else part(x)
            total = total + _sum_rightmost(part.log_abs_det_jacobian(x, image), event_dim - part.domain.event_dim)
            x, event_dim = image, event_dim + part.codomain.event_dim - part.domain.event_dim
        return total

    def forward_shape(self, shape: Shape) -> Size:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return Size(shape)

    def inverse_shape(self, shape: Shape) -> Size:
        return self.inv.forward_shape(shape)


identity_transform = ComposeTransform([])


class IndependentTransform(ComposeTransform):
    """`base_transform`, with the last `reinterpreted_batch_ndims` dimensions of its batch as part of an event."""

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__([base_transform], cache_size)
        self.base_transform, self.reinterpreted_batch_ndims = self.parts[0], reinterpreted_batch_ndims
        self.domain = constraints.independent(base_transform.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(base_transform.codomain, reinterpreted_batch_ndims)

    _settings = ("transforms", "reinterpreted_batch_ndims")

    @property
    def inv(self) -> Transform:
        return IndependentTransform(self.parts[0].inv, self.reinterpreted_batch_ndims)


class CatTransform(_Compound):
    """Applies each of `tseq` to a piece along `dim`, of the matching entry of `lengths`."""

    _settings = ("transforms", "dim", "lengths")

    def __init__(
        self, tseq: Sequence[Transform], dim: int = 0, lengths: Sequence[int] | None = None, cache_size: int = 0
    ) -> None:
        super().__init__(tseq, cache_size)
        self.dim, self.lengths = dim, list(lengths or [1] * len(tseq))
        self.domain = constraints.cat([part.domain for part in tseq], dim, self.lengths)
        self.codomain = constraints.cat([part.codomain for part in tseq], dim, self.lengths)

    def _each(self, apply: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
        pieces = (tensor.split(self.lengths, self.dim) for tensor in tensors)
        return [apply(*entry) for entry in zip(self.transforms, *pieces, strict=True)]

    def _call(self, x: Tensor) -> Tensor:
        return pliant.cat(self._each(lambda part, piece: part(piece), x), self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return pliant.cat(self._each(lambda part, piece: part.inv(piece), y), self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        def of_piece(part: Transform, x: Tensor, y: Tensor) -> Tensor:
            return _sum_rightmost(part.log_abs_det_jacobian(x, y), self.event_dim - part.event_dim)

        terms, axis = self._each(of_piece, x, y), self.dim % x.ndim
        return pliant.cat(terms, axis) if axis < x.ndim - self.event_dim else pliant.stack(terms).sum(0)


class StackTransform(_Compound):
    """Applies each of `tseq` to one slice along `dim`."""

    _settings = ("transforms", "dim")

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(tseq, cache_size)
        self.dim = dim
        self.domain = constraints.stack([part.domain for part in tseq], dim)
        self.codomain = constraints.stack([part.codomain for part in tseq], dim)

    def _stacked(self, apply: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        slices = (tensor.unbind(self.dim) for tensor in tensors)
        return pliant.stack([apply(*entry) for entry in zip(self.transforms, *slices, strict=True)], self.dim)

    def _call(self, x: Tensor) -> Tensor:
        return self._stacked(lambda part, piece: part(piece), x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._stacked(lambda part, piece: part.inv(piece), y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._stacked(lambda part, x, y: part.log_abs_det_jacobian(x, y), x, y)


class _Increasing(Transform):
    """An increasing bijection from all real numbers."""

    bijective, sign = True, 1
    domain: Constraint = constraints.real
    _settings: ClassVar[tuple[str, ...]] = ()


class ExpTransform(_Increasing):
    """`exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


def _inside_unit_interval(y: Tensor) -> Tensor:
    limits = pliant.finfo(y.dtype)
    return y.clamp(limits.tiny, 1 - limits.eps)


class SigmoidTransform(_Increasing):
    """`sigmoid(x)`, kept from reaching 0 and 1."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return _inside_unit_interval(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return _inside_unit_interval(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -softplus(x) - softplus(-x)


class SoftplusTransform(_Increasing):
    """`log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -softplus(-x)


class TanhTransform(_Increasing):
    """`tanh(x)`. Use `cache_size=1` where results may round to 1 or -1."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return math.log(4) - softplus(2 * x) - softplus(-2 * x)


class CumulativeDistributionTransform(_Increasing):
    """The `cdf` of `distribution`."""

    codomain = constraints.unit_interval
    _settings = ("distribution",)

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution, self.domain = distribution, distribution.support

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)


class AbsTransform(Transform):
    """`abs(x)`."""

    domain, codomain = constraints.real, constraints.positive
    _settings = ()

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class _Broadcasting(Transform):
    """A bijection of single numbers whose settings may be tensors, which broadcast with its argument."""

    bijective = True

    def forward_shape(self, shape: Shape) -> Size:
        settings = (getattr(self, name) for name in self._settings or ())
        return pliant.broadcast_shapes(shape, *(value.shape for value in settings if isinstance(value, Tensor)))

    inverse_shape = forward_shape


class PowerTransform(_Broadcasting):
    """`x ** exponent`."""

    domain = codomain = constraints.positive
    _settings = ("exponent",)

    def __init__(self, exponent: Real, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = floating(exponent)
        self.sign = self.exponent.detach().sign()

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.exponent * y / x).abs().log()


class AffineTransform(_Broadcasting):
    """`loc + scale * x`, on events of `event_dim` dimensions."""

    _settings = ("loc", "scale", "event_dim")

    def __init__(self, loc: Real, scale: Real, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = with_event_dim(constraints.real, event_dim)

    @property
    def sign(self) -> Real:
        """That of `scale`."""
        return self.scale.sign() if isinstance(self.scale, Tensor) else 1 * (self.scale > 0) - 1 * (self.scale < 0)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        scale = self.scale if isinstance(self.scale, Tensor) else x.new_full((), self.scale)
        return _sum_rightmost(pliant.broadcast_tensors(scale.abs().log(), x)[0], self.event_dim)


class ReshapeTransform(Transform):
    """Turns events of `in_shape` into events of `out_shape`."""

    bijective = True
    _settings = ("in_shape", "out_shape")

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if self.in_shape.numel() != self.out_shape.numel():
            raise ValueError(f"ReshapeTransform: {tuple(in_shape)} and {tuple(out_shape)} differ in their elements")
        self.domain, self.codomain = (constraints.independent(constraints.real, len(x)) for x in (in_shape, out_shape))

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _sum_rightmost(pliant.zeros_like(x), len(self.in_shape))

    def forward_shape(self, shape: Shape) -> Size:
        cut, template = len(shape) - len(self.in_shape), "ReshapeTransform: a shape ends in {}, but should end in {}"
        require_shape(shape[max(cut, 0) :], self.in_shape, template, error=ValueError)
        return Size((*shape[:cut], *self.out_shape))

    def inverse_shape(self, shape: Shape) -> Size:
        return ReshapeTransform(self.out_shape, self.in_shape).forward_shape(shape)


class SoftmaxTransform(Transform):
    """`softmax(x, -1)`."""

    domain, codomain = constraints.real_vector, constraints.simplex
    _settings = ()

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


def _product_before(factors: Tensor) -> Tensor:
    """For each entry along the last dimension, the product of those before it."""
    return pad(factors[..., :-1].cumprod(-1), (1, 0), value=1)


class StickBreakingTransform(Transform):
    """From `n` numbers to `n + 1` shares of 1. Each number decides the part that is broken off what is left."""

    bijective, domain, codomain = True, constraints.real_vector, constraints.simplex
    _settings = ()

    @staticmethod
    def _shift(x: Tensor) -> Tensor:
        """What makes zeros give equal shares."""
        return pliant.ones_like(x).cumsum(-1).flip(-1).log()

    def _call(self, x: Tensor) -> Tensor:
        parts = pad(_inside_unit_interval((x - self._shift(x)).sigmoid()), (0, 1), value=1)
        return parts * _product_before(1 - parts)

    def _inverse(self, y: Tensor) -> Tensor:
        left = y[..., 1:].flip(-1).cumsum(-1).flip(-1).clamp(min=pliant.finfo(y.dtype).tiny)
        return y[..., :-1].log() - left.log() + self._shift(left)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (y[..., :-1].log() - softplus(x - self._shift(x))).sum(-1)

    def forward_shape(self, shape: Shape) -> Size:
        return Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Shape) -> Size:
        return Size((*shape[:-1], shape[-1] - 1))


class LowerCholeskyTransform(Transform):
    """The lower triangle of a matrix, with the exponential of its diagonal."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky
    _settings = ()

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + diagonal_of(x).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + diagonal_of(y).log().diag_embed()


class PositiveDefiniteTransform(Transform):
    """`L @ L.mT`, where `L` is the result of `LowerCholeskyTransform`."""

    domain, codomain = LowerCholeskyTransform.domain, constraints.positive_definite
    _settings = ()

    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(pliant.linalg.cholesky(y))


class CorrCholeskyTransform(Transform):
    """From `n * (n - 1) / 2` numbers to the Cholesky factor of an `n` by `n` correlation matrix."""

    bijective, domain, codomain = True, constraints.real_vector, constraints.corr_cholesky
    _settings = ()

    def _call(self, x: Tensor) -> Tensor:
        margin = pliant.finfo(x.dtype).eps
        # Each entry takes a share of what the entries before it have left of the row's unit length.
        shares = vec_to_tril_matrix(x.tanh().clamp(margin - 1, 1 - margin), -1)
        return (shares + pliant.eye(shares.shape[-1], dtype=x.dtype, device=x.device)) * _product_before(
            (1 - shares**2).sqrt()
        )

    @staticmethod
    def _left(y: Tensor) -> Tensor:
        """For each entry below the diagonal, the squared length that its row has left before it."""
        return tril_matrix_to_vec(1 - y.square().cumsum(-1) + y.square(), -1)

    def _inverse(self, y: Tensor) -> Tensor:
        return (tril_matrix_to_vec(y, -1) * self._left(y).rsqrt()).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._left(y).log() / 2 + TanhTransform().log_abs_det_jacobian(x, y)).sum(-1)

    def forward_shape(self, shape: Shape) -> Size:
        side = triangle_side(int(shape[-1]), -1)
        return Size((*shape[:-1], side, side))

    def inverse_shape(self, shape: Shape) -> Size:
        return Size((*shape[:-2], shape[-1] * (shape[-1] - 1) // 2))
