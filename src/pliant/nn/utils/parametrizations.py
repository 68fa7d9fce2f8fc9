"""Weights that are kept orthogonal, of spectral norm 1, or as a direction and a length."""

from __future__ import annotations

import functools

import pliant
from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor
from pliant.nn import functional as F
from pliant.nn.modules.convolution import _ConvTranspose
from pliant.nn.modules.module import Module
from pliant.nn.parameter import is_lazy
from pliant.nn.utils.parametrize import Model, register_parametrization
from pliant.ops.arguments import axis_of

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]


def weight_of(op: str, module: Module, name: str) -> Tensor:
    """The tensor that `op` is to parametrize."""
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor) or is_lazy(weight):
        remedy = "; call the module once, so that it gets its shape" if is_lazy(weight) else ""
        raise ValueError(f"{op}: {type(module).__name__} has no parameter or buffer {name!r}{remedy}")
    return weight


def norm_except_dim(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`, shaped to broadcast. For `None` or -1 it is that of the whole."""
    if dim is None or dim == -1:
        return weight.norm()
    others = [axis for axis in range(weight.ndim) if axis != axis_of("weight_norm", dim, weight.ndim)]
    return pliant.linalg.vector_norm(weight, dim=others, keepdim=True) if others else weight.abs()


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_v * (weight_g / norm_except_dim(weight_v, self.dim))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except_dim(weight, self.dim), weight


def _rename_older_keys(name: str, state_dict: dict[str, object], prefix: str, *rest: object) -> None:
    """Read what `nn.utils.weight_norm` saves."""
    for position, suffix in enumerate("gv"):
        if (key := f"{prefix}{name}_{suffix}") in state_dict:
            state_dict[f"{prefix}parametrizations.{name}.original{position}"] = state_dict.pop(key)


def weight_norm(module: Model, name: str = "weight", dim: int | None = 0) -> Model:
    """Train a weight as a direction and, for each slice along `dim`, a length."""
    weight_of("weight_norm", module, name)
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(functools.partial(_rename_older_keys, name))
    return module


def output_axis(module: Module, weight: Tensor, dim: int | None, iterations: int) -> int:
    """The axis of `weight` that `spectral_norm` takes as the rows of a matrix. It checks that function's arguments."""
    if iterations <= 0:
        raise ValueError(f"spectral_norm: n_power_iterations must be positive, not {iterations}")
    return axis_of("spectral_norm", int(isinstance(module, _ConvTranspose)) if dim is None else dim, weight.ndim)


def as_matrix(weight: Tensor, axis: int) -> Tensor:
    """`weight` with `axis` as its rows, and all the others as its columns."""
    return weight.movedim(axis, 0).reshape(weight.shape[axis], -1)


def random_directions(matrix: Tensor, eps: float) -> list[Tensor]:
    """A first guess at the left and right singular vectors."""
    return [F.normalize(matrix.new_empty(size).normal_(), dim=0, eps=eps) for size in matrix.shape]


@no_grad()
def iterate_power(matrix: Tensor, left: Tensor, right: Tensor, count: int, eps: float) -> None:
    """Move `left` and then `right` towards the first singular vectors, `count` times, in place."""
    for _ in range(count):
        left.copy_(F.normalize(matrix.mv(right), dim=0, eps=eps))
        right.copy_(F.normalize(matrix.mH.mv(left), dim=0, eps=eps))


def largest_singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The estimate from these vectors. It uses copies, since the next forward pass may precede the backward one."""
    return (left.clone().conj() * matrix.mv(right.clone())).sum()


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        super().__init__()
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            for name, vector in zip(("_u", "_v"), random_directions(as_matrix(weight, dim), eps)):
                self.register_buffer(name, vector)
            iterate_power(as_matrix(weight, dim), self._u, self._v, 15, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        matrix = as_matrix(weight, self.dim)
        iterate_power(matrix, self._u, self._v, self.n_power_iterations if self.training else 0, self.eps)
        return weight / largest_singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Model, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Model:
    """Divide a weight by its largest singular value. Each read in training improves the estimate of that."""
    weight = weight_of("spectral_norm", module, name)
    axis = output_axis(module, weight, dim, n_power_iterations)
    return register_parametrization(module, name, _SpectralNorm(weight, n_power_iterations, axis, eps))


class _Orthogonal(Module):
    def __init__(self, weight: Tensor, orthogonal_map: str, use_trivialization: bool) -> None:
        super().__init__()
        self.shape, self.orthogonal_map = weight.shape, orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def _tall(self, matrix: Tensor) -> Tensor:
        """A matrix of the weight's shape with at least as many rows as columns, or the reverse."""
        return matrix.mT if self.shape[-2] < self.shape[-1] else matrix

    def forward(self, X: Tensor) -> Tensor:
        free = self._tall(X)
        rows, columns = free.shape[-2:]
        if self.orthogonal_map == "householder":
            reflectors = free.tril(-1)
            result = pliant.linalg.householder_product(reflectors, 2 / (1 + reflectors.square().sum(-2)))
            # The diagonal holds a sign for each column, and is not trained.
            result = result * free.diagonal(0, -2, -1).int().unsqueeze(-2)
        else:
            lower = F.pad(free.tril(), (0, rows - columns))
            skew, identity = lower - lower.mH, pliant.eye(rows, dtype=X.dtype, device=X.device)
            is_cayley = self.orthogonal_map == "cayley"
            result = pliant.linalg.solve(identity - skew / 2, identity + skew / 2) if is_cayley else skew.matrix_exp()
            result = result[..., :columns]
        return self._tall(self.base @ result if hasattr(self, "base") else result)

    @no_grad()
    def right_inverse(self, Q: Tensor) -> Tensor:
        if Q.shape != self.shape:
            raise ValueError(f"orthogonal: expected a matrix of shape {tuple(self.shape)}, not {tuple(Q.shape)}")
        tall = self._tall(Q)
        *batch, rows, columns = tall.shape
        identity = pliant.eye(rows, columns, dtype=Q.dtype, device=Q.device)
        if hasattr(self, "base"):
            # All of `Q` goes into the base, which random columns make square. Each map takes -I to the identity.
            extra = pliant.randn(*batch, rows, rows - columns, dtype=Q.dtype, device=Q.device)
            basis, triangle = pliant.linalg.qr(pliant.cat([tall, extra], -1))
            signs = triangle.diagonal(0, -2, -1).sgn()
            self.base = basis * signs.masked_fill(signs == 0, 1).unsqueeze(-2)
            return self._tall(-identity.expand(tall.shape))
        if self.orthogonal_map != "householder":
            raise NotImplementedError(f"orthogonal: to assign a weight, {self.orthogonal_map} needs use_trivialization")
        reflectors, scales = pliant.geqrf(tall)
        signs = reflectors.diagonal(0, -2, -1).sign()
        # LAPACK skips a reflection that `forward` makes, which turns that column round.
        return self._tall(reflectors.where(identity == 0, signs.where(scales != 0, -signs).unsqueeze(-2)))


def orthogonal(
    module: Model, name: str = "weight", orthogonal_map: str | None = None, *, use_trivialization: bool = True
) -> Model:
    """Keep the columns of a weight, or the rows of a wide one, orthonormal.

    `orthogonal_map` is "matrix_exp", the default for a square or complex weight, "cayley" or "householder".
    """
    weight = weight_of("orthogonal", module, name)
    if weight.ndim < 2:
        raise ValueError(f"orthogonal: expected a matrix or a batch of them, not shape {tuple(weight.shape)}")
    choices = ["matrix_exp", "cayley", *([] if weight.is_complex() else ["householder"])]
    if orthogonal_map is None:
        orthogonal_map = "matrix_exp" if weight.shape[-2] == weight.shape[-1] or weight.is_complex() else "householder"
    if orthogonal_map not in choices:
        raise ValueError(f"orthogonal: for {weight.dtype} the map must be one of {choices}, not {orthogonal_map!r}")
    return register_parametrization(module, name, _Orthogonal(weight, orthogonal_map, use_trivialization), unsafe=True)
