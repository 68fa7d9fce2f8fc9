"""Reductions, statistics and scans."""

import numpy as np

from op_table import BOOLEAN, COMPLEX, HALF, INTEGER, REAL, Op
from op_table.pointwise import ALL, each

NOT_EMPTY = (5, 1, 19)


def middle(make, n):
    return make(2, n, 3), 1


def last(make, n):
    return make(3, n), -1


def whole(make, n):
    return (make(n, 3),)


def with_zeros(make, n):
    x = make(3, n)
    x[1, :1] = x[2, 1:4:2] = 0
    return x, 1


def with_nans(make, n):
    x = make(n, 3, grad=False)
    x[1::2, 1] = np.nan
    return x, 0


OPS = [
    each("sum prod count_nonzero any all", middle, dtypes=ALL + BOOLEAN),
    each("sum prod count_nonzero any all", whole, dtypes=ALL + BOOLEAN),
    each("mean logsumexp", middle, dtypes=REAL + COMPLEX + HALF),
    Op("sum", lambda make, n: (make(2, n, 3), (0, 2)), {"keepdim": True}, dtypes=REAL + HALF),
    each("nansum nanmean", with_nans, order=0),
    each("amax amin max min argmax argmin", middle, dtypes=REAL + INTEGER + HALF, sizes=NOT_EMPTY),
    each("amax amin max min argmax argmin aminmax", whole, dtypes=REAL + INTEGER, sizes=NOT_EMPTY),
    each("max min argmax argmin cummax cummin", with_nans, order=0, sizes=NOT_EMPTY),
    each("softmax log_softmax", last, dtypes=REAL + HALF),
    each("softmax log_softmax", middle, domain=(-500, 500)),
    each("var std var_mean std_mean", middle, dtypes=REAL + COMPLEX, sizes=(5, 2, 19)),
    each("var std", middle, order=0, dtypes=REAL + HALF),
    Op("var", whole, {"correction": 0, "keepdim": True}, sizes=NOT_EMPTY),
    Op("norm", whole, call=lambda T, x: [x.norm(p, 1) for p in (2, 1, 3, 0.5, -1, np.inf)], dtypes=REAL + COMPLEX),
    Op("dist", lambda make, n: (make(n, 3), make(3))),
    each("cumsum cumprod", middle, dtypes=ALL + BOOLEAN),
    each("prod cumprod", with_zeros, dtypes=REAL + COMPLEX),
    each("cummax cummin", last, dtypes=REAL + INTEGER + BOOLEAN),
    Op("logcumsumexp", middle, dtypes=REAL + COMPLEX),
    Op("logcumsumexp", last, domain=(-2000, 2000), order=1),
]
