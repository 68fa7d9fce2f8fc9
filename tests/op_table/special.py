"""`pliant.special`."""

from op_table import COMPLEX, HALF, INTEGER, REAL, Op
from op_table.pointwise import each, one, two

WITHOUT_DERIVATIVES = (
    "bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 "
    "modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0 airy_ai"
)
POLYNOMIALS = " ".join(
    [f"{prefix}chebyshev_polynomial_{kind}" for prefix in ("", "shifted_") for kind in "tuvw"]
    + ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]
)


def degrees(make, n):
    return make(n, 1), make(9, low=-1, high=7, dtype="int64")


def constant_and_positive(make, n):
    return make(3, low=1.5, high=4, grad=False), make(n, 3, low=0.3, high=4)


def older_names(T, x):
    return T.polygamma(1, x), x.polygamma(2), x.mvlgamma(2), x.sinc(), x.i0()


OPS = [
    each(
        "expit erf erfc exp2 expm1 round gammaln digamma psi erfinv logit log1p",
        one,
        domain=(0.1, 0.9),
        order=0,
        module="special",
    ),
    each("ndtr entr", one, dtypes=REAL + INTEGER + HALF, domain=(0.1, 3), module="special"),
    each("xlog1py xlogy", two, domain=(0.1, 3), module="special"),
    each("softmax log_softmax logsumexp", lambda make, n: (make(n, 3), 1), order=0, module="special"),
    Op("special.log_ndtr", one, domain=(-45, 8), dtypes=("float64",)),
    Op("special.sinc", one, dtypes=REAL + COMPLEX, domain=(-1, 1)),
    Op("special.polygamma", lambda make, n: (2, make(n, 3)), domain=(0.5, 3)),
    Op("special.multigammaln", lambda make, n: (make(n, 3), 3), domain=(1.5, 4)),
    each("i0 i0e i1 i1e erfcx", one, dtypes=REAL + INTEGER, module="special"),
    Op("special.ndtri", one, domain=(0.05, 0.95)),
    # PyTorch has no derivatives of these, so `tests/ops/test_special.py` checks those.
    each(WITHOUT_DERIVATIVES, one, domain=(0.2, 4), order=0, module="special"),
    each(POLYNOMIALS, degrees, domain=(-1.2, 1.2), order=0, module="special"),
    each("zeta gammainc gammaincc", constant_and_positive, module="special"),
    each("igamma igammac", constant_and_positive),
    Op("polygamma", one, call=older_names, domain=(1.5, 4)),
]
