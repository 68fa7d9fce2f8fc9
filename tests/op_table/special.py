"""`pliant.special`."""

import pliant.special  # noqa: F401
from op_table import COMPLEX, HALF, INTEGER, REAL, Op
from op_table.pointwise import one, two


def each(names, inputs, **options):
    first, *others = names = names.split()
    return Op(
        f"special.{first}",
        inputs,
        call=lambda T, *xs: [getattr(T.special, name)(*xs) for name in names],
        variant="+".join(others),
        **options,
    )


OPS = [
    each("expit erf erfc exp2 expm1 round gammaln digamma psi erfinv logit log1p", one, domain=(0.1, 0.9), order=0),
    each("ndtr entr", one, dtypes=REAL + INTEGER + HALF, domain=(0.1, 3)),
    each("xlog1py xlogy", two, domain=(0.1, 3)),
    each("softmax log_softmax logsumexp", lambda make, n: (make(n, 3), 1), order=0),
    Op("special.log_ndtr", one, domain=(-45, 8), dtypes=("float64",)),
    Op("special.sinc", one, dtypes=REAL + COMPLEX, domain=(-1, 1)),
    Op("special.polygamma", lambda make, n: (2, make(n, 3)), domain=(0.5, 3)),
    Op("special.multigammaln", lambda make, n: (make(n, 3), 3), domain=(1.5, 4)),
]
