"""`pliant.special`."""

from op_table import COMPLEX, HALF, INTEGER, REAL, Op
from op_table.pointwise import each, one, two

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
]
