"""Special functions, under the names that `torch.special` gives them."""

from __future__ import annotations

import math
import operator

from pliant.core import dtypes
from pliant.core.dtypes import COMPLEX, DType
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.functions import digamma, erf, erfc, erfinv, exp2, expm1, log1p, logit, round, weighted_logarithm, xlogy
from pliant.ops.functions import digamma as psi
from pliant.ops.functions import lgamma as gammaln
from pliant.ops.functions import sigmoid as expit
from pliant.ops.keywords import accept_other_keywords
from pliant.ops.promotion import Operand, promote, refuse_kinds
from pliant.ops.statistics import log_softmax, logsumexp, softmax
from pliant.primitives import transcendental
from pliant.primitives.elementwise import convert

__all__ = [
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "gammaln",
    "log1p",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "multigammaln",
    "ndtr",
    "polygamma",
    "psi",
    "round",
    "sinc",
    "softmax",
    "xlog1py",
    "xlogy",
]

# Below this, the asymptotic series of `ndtr` is exact to rounding. Above it, `ndtr` can be cubed without underflow,
# as the derivatives of its logarithm need.
_FAR_TAIL = -20
_TAIL_SERIES = (1, -1, 3, -15, 105, -945, 10395, -135135)
# The Taylor series of `sin(t) / t` in `t * t`, which is exact to rounding for `abs(t) < 0.5`.
_SINC_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(8))


def _real(op: str, input: Tensor) -> tuple[Tensor, DType]:
    """`input` in the floating-point dtype to compute in, and the dtype that the result should have."""
    (x,), dtype = promote(op, expect_tensor(op, input), to_inexact=True)
    refuse_kinds(op, dtype, COMPLEX)
    return x, dtype


def _polynomial(x: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def entr(input: Tensor) -> Tensor:
    """`-input * log(input)`, which is zero at zero and minus infinity below it."""
    x, dtype = _real("entr", input)
    return convert((0 - xlogy(x, x)).masked_fill(x < 0, -math.inf), dtype)


def xlog1py(input: Operand, other: Operand) -> Tensor:
    """`input * log1p(other)`, but zero where `input` is zero and `other` is not NaN."""
    return weighted_logarithm("xlog1py", input, other, log1p, pole=-1)


def ndtr(input: Tensor) -> Tensor:
    """The chance that a standard normal value is below each element."""
    x, dtype = _real("ndtr", input)
    return convert(erfc(x * -math.sqrt(0.5)) / 2, dtype)


def log_ndtr(input: Tensor) -> Tensor:
    """`log(ndtr(input))`, accurate in both tails."""
    x, dtype = _real("log_ndtr", input)
    x = convert(x, dtypes.float64)
    is_far, is_positive = x < _FAR_TAIL, x > 0
    # Each formula sees only arguments that suit it, so that none of them gives the gradient a NaN.
    far, near = x.where(is_far, _FAR_TAIL), x.masked_fill(is_far, 0)
    asymptote = (_polynomial(1 / far / far, _TAIL_SERIES) / math.sqrt(math.tau)).log() - (-far).log() - far * far / 2
    tail = ndtr((-near).where(is_positive, near))
    return convert(
        asymptote.where(is_far, log1p(-tail).where(is_positive, tail.masked_fill(is_positive, 1).log())), dtype
    )


def sinc(input: Tensor) -> Tensor:
    """`sin(pi * input) / (pi * input)`, which is 1 at zero."""
    (x,), dtype = promote("sinc", expect_tensor("sinc", input), to_inexact=True)
    angle = x * math.pi
    # Near zero the derivatives of the quotient cancel.
    is_small = abs(angle) < 0.5
    small, large = angle.where(is_small, 0), angle.masked_fill(is_small, 1)
    return convert(_polynomial(small * small, _SINC_SERIES).where(is_small, large.sin() / large), dtype)


def polygamma(n: int, input: Tensor) -> Tensor:
    """Derivative number `n` of `digamma`."""
    (x, dtype), n = _real("polygamma", input), operator.index(n)
    if n < 0:
        raise RuntimeError(f"polygamma: n must not be negative, but is {n}; gammaln() is the integral of digamma()")
    return convert(transcendental.polygamma(x, order=n), dtype)


def multigammaln(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`. The elements should exceed `(p - 1) / 2`."""
    (x, dtype), p = _real("multigammaln", input), operator.index(p)
    if p < 1:
        raise RuntimeError(f"multigammaln: the dimension p must be at least 1, not {p}")
    total = gammaln(x) + p * (p - 1) / 4 * math.log(math.pi)
    return convert(sum((gammaln(x - k / 2) for k in range(1, p)), total), dtype)


accept_other_keywords(globals())
