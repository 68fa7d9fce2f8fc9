"""Random draws from laws whose parameters are tensors: counts, gamma variates, shares and angles."""

from __future__ import annotations

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_same_dtype, expect_tensor
from pliant.ops.making.generators import Generator, draw_bits
from pliant.ops.making.sampling import rand_like
from pliant.ops.promotion import refuse_kinds
from pliant.ops.shaping.rearranging import broadcast_tensors
from pliant.ops.type_queries import finfo
from pliant.primitives import laws
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import Elementwise, convert

__all__ = ["binomial", "poisson"]


def _drawn(op: str, law: Elementwise, generator: Generator | None, *parameters: Tensor) -> Tensor:
    """A draw in float64 for each position of the first parameter."""
    first = parameters[0]
    refuse_kinds(op, first.dtype, dtypes.BOOLEAN, dtypes.INTEGER, dtypes.COMPLEX)
    keys = first._rewrap(draw_bits(op, generator, tuple(first._unwrap().shape), dtypes.int64))
    return law(keys, *(convert(parameter, dtypes.float64) for parameter in parameters))


def _expect_count(op: str, name: str, count: Tensor) -> None:
    is_valid = (count >= 0) & (convert(count, dtypes.float64) <= laws.LARGEST_COUNT)
    ensure(is_valid, f"{op}: {name} must be from 0 to {laws.LARGEST_COUNT}, but one is {{}}", count.detach())


def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Counts from Poisson distributions with the rates in `input`."""
    _expect_count("poisson", "a rate", expect_tensor("poisson", input))
    return convert(_drawn("poisson", laws.draw_poisson, generator, input), input.dtype)


def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """The numbers of successes in `count` trials with the chances `prob`."""
    expect_same_dtype("binomial", expect_tensor("binomial", count, "count"), prob, "prob")
    _expect_count("binomial", "a count", count)
    ensure((prob >= 0) & (prob <= 1), "binomial: a chance must be from 0 to 1, but one is {}", prob.detach())
    return convert(_drawn("binomial", laws.draw_binomial, generator, *broadcast_tensors(count, prob)), count.dtype)


def _expect_concentration(op: str, concentration: Tensor) -> Tensor:
    ensure(concentration >= 0, op + ": a concentration must not be negative, but one is {}", concentration.detach())
    return concentration


def at_least(draws: Tensor, least: float) -> Tensor:
    """`clamp`, without its effect on the gradient."""
    return draws + (least - draws.detach()).clamp(min=0)


def standard_gamma(concentration: Tensor) -> Tensor:
    """Positive draws from gamma distributions of rate 1, with a gradient."""
    draws = _drawn("Gamma", laws.draw_gamma, None, _expect_concentration("Gamma", concentration))
    return at_least(convert(draws, concentration.dtype), finfo(concentration.dtype).tiny)


def dirichlet(concentration: Tensor) -> Tensor:
    """Shares of 1 along the last dimension, none of them 0 or 1, with a gradient."""
    wide, limits = (
        convert(_expect_concentration("Dirichlet", concentration), dtypes.float64),
        finfo(concentration.dtype),
    )
    # A draw for `a` is one for `a + 1` times `uniform ** (1 / a)`. In logarithms that cannot underflow.
    logarithms = standard_gamma(wide + 1).log() + (-rand_like(wide)).log1p() / wide
    shares = at_least(convert(logarithms.softmax(-1), concentration.dtype), limits.tiny)
    return -at_least(-shares, limits.eps / 2 - 1)


def von_mises(loc: Tensor, concentration: Tensor) -> Tensor:
    """Angles from -pi to pi around `loc`."""
    draws = _drawn("VonMises", laws.draw_von_mises, None, loc, _expect_concentration("VonMises", concentration))
    return convert(draws, loc.dtype)
