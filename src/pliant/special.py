"""Special functions, under the names that `torch.special` gives them."""

from __future__ import annotations

import math
from collections.abc import Callable

from pliant.core import dtypes
from pliant.core.dtypes import COMPLEX
from pliant.core.tensor import Tensor
from pliant.ops.keywords import accept_other_keywords
from pliant.ops.pointwise.functions import (
    digamma,
    erf,
    erfc,
    erfinv,
    exp2,
    expm1,
    log1p,
    logit,
    round,
    weighted_logarithm,
    xlogy,
)
from pliant.ops.pointwise.functions import digamma as psi
from pliant.ops.pointwise.functions import lgamma as gammaln
from pliant.ops.pointwise.functions import sigmoid as expit
from pliant.ops.pointwise.special import i0, of_order, polygamma, real_function, real_operand, series, sinc, sine_ratio
from pliant.ops.pointwise.special import igamma as gammainc
from pliant.ops.pointwise.special import igammac as gammaincc
from pliant.ops.pointwise.special import mvlgamma as multigammaln
from pliant.ops.promotion import Operand, elementwise, expect_broadcast, promote, refuse_kinds
from pliant.ops.reducing.statistics import log_softmax, logsumexp, softmax
from pliant.primitives import special
from pliant.primitives.checks import ensure
from pliant.primitives.elementwise import Elementwise, convert

__all__ = [
    "airy_ai",
    "bessel_j0",
    "bessel_j1",
    "bessel_y0",
    "bessel_y1",
    "chebyshev_polynomial_t",
    "chebyshev_polynomial_u",
    "chebyshev_polynomial_v",
    "chebyshev_polynomial_w",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "gammainc",
    "gammaincc",
    "gammaln",
    "hermite_polynomial_h",
    "hermite_polynomial_he",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "laguerre_polynomial_l",
    "legendre_polynomial_p",
    "log1p",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "modified_bessel_i0",
    "modified_bessel_i1",
    "modified_bessel_k0",
    "modified_bessel_k1",
    "multigammaln",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "round",
    "scaled_modified_bessel_k0",
    "scaled_modified_bessel_k1",
    "shifted_chebyshev_polynomial_t",
    "shifted_chebyshev_polynomial_u",
    "shifted_chebyshev_polynomial_v",
    "shifted_chebyshev_polynomial_w",
    "sinc",
    "softmax",
    "spherical_bessel_j0",
    "xlog1py",
    "xlogy",
    "zeta",
]

# Below this, the asymptotic series of `ndtr` is exact to rounding. Above it, `ndtr` can be cubed without underflow,
# as the derivatives of its logarithm need.
_FAR_TAIL = -20
_TAIL_SERIES = (1, -1, 3, -15, 105, -945, 10395, -135135)


def entr(input: Tensor) -> Tensor:
    """`-input * log(input)`, which is zero at zero and minus infinity below it."""
    x, dtype = real_operand("entr", input)
    return convert((0 - xlogy(x, x)).masked_fill(x < 0, -math.inf), dtype)


def xlog1py(input: Operand, other: Operand) -> Tensor:
    """`input * log1p(other)`, but zero where `input` is zero and `other` is not NaN."""
    return weighted_logarithm("xlog1py", input, other, log1p, pole=-1)


def ndtr(input: Tensor) -> Tensor:
    """The chance that a standard normal value is below each element."""
    x, dtype = real_operand("ndtr", input)
    return convert(erfc(x * -math.sqrt(0.5)) / 2, dtype)


def log_ndtr(input: Tensor) -> Tensor:
    """`log(ndtr(input))`, accurate in both tails."""
    x, dtype = real_operand("log_ndtr", input)
    x = convert(x, dtypes.float64)
    is_far, is_positive = x < _FAR_TAIL, x > 0
    # Each formula sees only arguments that suit it, so that none of them gives the gradient a NaN.
    far, near = x.where(is_far, _FAR_TAIL), x.masked_fill(is_far, 0)
    asymptote = (series(1 / far / far, _TAIL_SERIES) / math.sqrt(math.tau)).log() - (-far).log() - far * far / 2
    tail = ndtr((-near).where(is_positive, near))
    return convert(
        asymptote.where(is_far, log1p(-tail).where(is_positive, tail.masked_fill(is_positive, 1).log())), dtype
    )


def _bessel(name: str, summary: str, family: Elementwise) -> Callable[[Tensor], Tensor]:
    order = int("1" in name)
    return real_function(name, summary.format(order), of_order(family, order))


_FIRST, _SECOND = "Bessel function of the first kind and order {}", "Bessel function of the second kind and order {}"
bessel_j0, bessel_j1 = (_bessel(f"bessel_j{n}", f"The {_FIRST}.", special.bessel_j) for n in (0, 1))
bessel_y0, bessel_y1 = (_bessel(f"bessel_y{n}", f"The {_SECOND}.", special.bessel_y) for n in (0, 1))
modified_bessel_i0, modified_bessel_i1, i1 = (
    _bessel(name, f"The modified {_FIRST}.", special.bessel_i)
    for name in ("modified_bessel_i0", "modified_bessel_i1", "i1")
)
modified_bessel_k0, modified_bessel_k1 = (
    _bessel(f"modified_bessel_k{n}", f"The modified {_SECOND}.", special.bessel_k) for n in (0, 1)
)
i0e, i1e = (_bessel(f"i{n}e", "`exp(-abs(input)) * i{}(input)`.", special.scaled_bessel_i) for n in (0, 1))
scaled_modified_bessel_k0, scaled_modified_bessel_k1 = (
    _bessel(f"scaled_modified_bessel_k{n}", "`exp(input) * modified_bessel_k{}(input)`.", special.scaled_bessel_k)
    for n in (0, 1)
)
spherical_bessel_j0 = real_function(
    "spherical_bessel_j0",
    "`sin(input) / input`, which is 1 at zero and 0 at infinity.",
    lambda x: sine_ratio(x.masked_fill(x.isinf(), 0)).masked_fill(x.isinf(), 0),
)
airy_ai = real_function("airy_ai", "Airy's function Ai.", special.airy)
erfcx = real_function("erfcx", "`exp(input ** 2) * erfc(input)`, without overflow.", special.erfcx)
ndtri = real_function("ndtri", "The inverse of `ndtr`.", special.ndtri)


def zeta(input: Operand, other: Operand) -> Tensor:
    """Hurwitz's zeta function: the sum of `(other + k) ** -input` over all `k` from 0."""
    return elementwise("zeta", special.zeta, input, other, to_inexact=True, refuse=(COMPLEX,))


def _polynomials(
    name: str, summary: str, family: Callable[[Tensor, Tensor], Tensor]
) -> Callable[[Operand, Operand], Tensor]:
    def op(x: Operand, n: Operand) -> Tensor:
        tensors, dtype = promote(name, x, n, to_inexact=True)
        refuse_kinds(name, dtype, COMPLEX)
        expect_broadcast(name, *tensors)
        argument, degree = tensors
        degree = degree.detach().trunc()
        template = name + ": the degree {} is above the limit of {}"
        ensure(~(degree > special.HIGHEST_DEGREE), template, degree, values=(special.HIGHEST_DEGREE,))
        return convert(family(degree, 2 * argument - 1 if name.startswith("shifted") else argument), dtype)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = f"{summary} of degree `n`, which is zero for a negative degree."
    return op


_CHEBYSHEV: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "t": ("first", special.chebyshev_t),
    "u": ("second", special.chebyshev_u),
    "v": ("third", lambda n, x: special.chebyshev_u(n, x) - special.chebyshev_u(n - 1, x)),
    "w": ("fourth", lambda n, x: special.chebyshev_u(n, x) + special.chebyshev_u(n - 1, x)),
}
chebyshev_polynomial_t, chebyshev_polynomial_u, chebyshev_polynomial_v, chebyshev_polynomial_w = (
    _polynomials(f"chebyshev_polynomial_{letter}", f"Chebyshev's polynomial of the {kind} kind and", family)
    for letter, (kind, family) in _CHEBYSHEV.items()
)
(
    shifted_chebyshev_polynomial_t,
    shifted_chebyshev_polynomial_u,
    shifted_chebyshev_polynomial_v,
    shifted_chebyshev_polynomial_w,
) = (
    _polynomials(f"shifted_chebyshev_polynomial_{letter}", f"`chebyshev_polynomial_{letter}` at `2 * x - 1`,", family)
    for letter, (_, family) in _CHEBYSHEV.items()
)
hermite_polynomial_h = _polynomials("hermite_polynomial_h", "The physicists' Hermite polynomial", special.hermite_h)
hermite_polynomial_he = _polynomials(
    "hermite_polynomial_he", "The probabilists' Hermite polynomial", special.hermite_he
)
laguerre_polynomial_l = _polynomials(
    "laguerre_polynomial_l", "Laguerre's polynomial", lambda n, x: special.laguerre(n, x.new_zeros(()), x)
)
legendre_polynomial_p = _polynomials(
    "legendre_polynomial_p", "Legendre's polynomial", lambda n, x: special.gegenbauer(n, x.new_full((), 0.5), x)
)

accept_other_keywords(globals())
