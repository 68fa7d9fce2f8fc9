"""Quantiles, histograms, covariance, calculus on samples, segments and masked reductions."""

import numpy as np

from op_table import COMPLEX, INTEGER, REAL, Op
from op_table.pointwise import one, two
from op_table.reductions import NOT_EMPTY, with_nans


def quantiles(T, x, q):
    ways = ("linear", "lower", "higher", "midpoint", "nearest")
    return [x.quantile(q, 0, interpolation=way) for way in ways], x.quantile(0.3, keepdim=True), x.msort()


def histograms(T, x, weights):
    return (
        *(x.histc(4), x.histc(5, -1, 1), x.histogram(3), x.histogram(T.tensor([-1, 0, 0.5, 3], dtype=x.dtype))),
        T.histogramdd(x, [2, 3, 1], range=[-2.0, 2.0, -1.0, 2.0, -2.0, 2.0], weight=weights),
    )


def weighted(make, n):
    return make(3, n), make(n, low=1, high=3, dtype="int64"), make(n, low=0.5, high=2, dtype="real")


def covariances(T, x, counts, weights):
    return x.cov(), x.cov(correction=0, fweights=counts, aweights=weights), x.corrcoef()


def samples(make, n):
    return make(n, 4), np.cumsum(make(n, low=0.5, high=1))


def slopes(T, y, x):
    return T.gradient(y, spacing=0.5), T.gradient(y, spacing=[x], dim=0, edge_order=2)


def integrals(T, y, x):
    return T.trapezoid(y, x, dim=0), T.trapz(y, dx=2), T.cumulative_trapezoid(y, x, dim=0)


def runs(make, n):
    return make(2, n + 2, 3), np.array([[n, 0, 2], [1, n, 1]])


def segment_reductions(T, x, lengths):
    ways = ("sum", "mean", "prod", "max", "min")
    return [T.segment_reduce(x, way, lengths=lengths, axis=1, initial=1 if way != "mean" else 0) for way in ways]


def under_mask(names):
    def call(T, x, mask):
        mask = mask | (T.arange(4) < 2)
        return [getattr(T.masked, name)(x, 1, mask=mask).to(x.dtype) for name in names.split()]

    return Op(f"masked.{names.split()[0]}", lambda make, n: (make(n, 4), make.mask(n, 4)), call=call, order=1)


def masked_norms(T, x, y):
    masked = T.masked
    return masked.norm(x, 3, 1, mask=y > -3), masked.normalize(x, 2, 1), masked.logaddexp(x, y, input_mask=x > 0)


OPS = [
    Op("quantile", lambda make, n: (make(n, 3), make(2, low=0, high=1)), call=quantiles, sizes=NOT_EMPTY, order=1),
    Op(
        "nanquantile",
        with_nans,
        call=lambda T, x, dim: (x.nanquantile(0.4, dim), x.quantile(0.4, dim)),
        sizes=NOT_EMPTY,
        order=0,
    ),
    Op("mode", lambda make, n: (make(3, n),), dtypes=INTEGER + REAL, sizes=(5, 1, 12)),
    Op("histogram", lambda make, n: (make(n, 3), make(n)), call=histograms, order=0),
    Op("histogram", one, {"bins": 4, "density": True}, order=0, sizes=NOT_EMPTY),
    Op("cov", weighted, call=covariances, dtypes=REAL + COMPLEX, sizes=(5, 3, 19), order=1),
    Op("renorm", lambda make, n: (make(n, 3), 3, 1, 2.0), dtypes=REAL + COMPLEX, sizes=NOT_EMPTY),
    Op("gradient", samples, call=slopes, sizes=(5, 3, 19), order=1),
    Op("trapezoid", samples, call=integrals, sizes=NOT_EMPTY),
    Op("segment_reduce", runs, call=segment_reductions, order=1),
    under_mask("sum prod mean amax amin argmax argmin median logsumexp var std"),
    under_mask("cumsum cumprod softmax softmin log_softmax"),
    Op("masked.norm", two, call=masked_norms, order=1),
]
