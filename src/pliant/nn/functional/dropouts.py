"""Drop random elements, or random channels, in training."""

from __future__ import annotations

from collections.abc import Callable

from pliant.core.dtypes import float32
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.nn.functional.activations import SELU_ALPHA, SELU_SCALE
from pliant.nn.functional.operands import as_float, expect_rank
from pliant.ops.arguments import expect_tensor
from pliant.ops.in_place import in_place
from pliant.ops.making.sampling import rand, rand_like
from pliant.primitives.elementwise import convert
from pliant.sizes import require, sym_max

# What a dropout does with the input, the mask of ones and zeros, and the probabilities of dropping and keeping.
Rule = Callable[[Tensor, Tensor, float, float], Tensor]


def _rescaled(x: Tensor, mask: Tensor, p: float, kept: float) -> Tensor:
    return x * (mask * (1 / kept))


def _saturated(x: Tensor, mask: Tensor, p: float, kept: float) -> Tensor:
    saturation = SELU_ALPHA * SELU_SCALE
    scale = (kept * (1 + saturation * saturation * p)) ** -0.5
    return (x * mask + saturation * (mask - (1 - p))) * scale


def _drop(
    op: str, rule: Rule, input: Tensor, p: float, training: bool, inplace: bool, rank: int | None = None
) -> Tensor:
    """Apply `rule`, with one draw for each position in the first `rank` dimensions, or else for each element."""
    expect_tensor(op, input)
    require((p >= 0) & (p <= 1), op + ": the probability must be between 0 and 1, not {}", p, error=ValueError)
    if not training or p == 0:
        return input

    def dropped(input: Tensor) -> Tensor:
        x = as_float(op, input)
        if rank is None:
            draws = rand_like(x, dtype=float32)
        else:
            expect_rank(op, "input", x, rank)
            draws = rand((*x.shape[:rank], *(1,) * (x.ndim - rank)), dtype=float32)
        # When nothing is kept any finite scale will do.
        return convert(rule(x, convert(draws >= p, x.dtype), p, sym_max(1.0 - p, 1e-20)), input.dtype)

    return in_place(dropped, op)(input) if inplace else dropped(input)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`."""
    return _drop("dropout", _rescaled, input, p, training, inplace)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an input of shape `(N, C, L)` or `(C, L)`."""
    expect_rank("dropout1d", "input", input, 2, 3)
    return _drop("dropout1d", _rescaled, input, p, training, inplace, input.ndim - 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an input of shape `(N, C, H, W)`. Three dimensions are read as `(N, C, L)`."""
    if expect_tensor("dropout2d", input).ndim != 4:
        warn(f"dropout2d: a {input.ndim}-D input is read as (N, C, ...); use the dropout for its rank instead")
    return _drop("dropout2d", _rescaled, input, p, training, inplace, 2)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an input of shape `(N, C, D, H, W)` or `(C, D, H, W)`."""
    if expect_tensor("dropout3d", input).ndim not in (4, 5):
        warn(f"dropout3d: a {input.ndim}-D input is read as (C, ...); use the dropout for its rank instead")
    return _drop("dropout3d", _rescaled, input, p, training, inplace, 2 if input.ndim == 5 else 1)


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """The dropout for `selu`: set elements to its lower limit, then restore a mean of 0 and a variance of 1."""
    return _drop("alpha_dropout", _saturated, input, p, training, inplace)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels of an input of shape `(N, C, ...)`."""
    return _drop("feature_alpha_dropout", _saturated, input, p, training, inplace, 2)
