"""Reading and writing through index tensors, sorting, and sizes that depend on data."""

import numpy as np

from op_table import BOOLEAN, COMPLEX, HALF, INTEGER, REAL, Op

NUMBERS = REAL + INTEGER + HALF
ANY = NUMBERS + BOOLEAN


def for_scatter(make, n):
    return make(4, 3), 0, make.index(4, n, 2), make(n + 1, 3)


def for_exact_scatter(make, n):
    return make(4, 3), 0, make.index(4, n, 3), make(n, 3)


def with_zeros(make, n):
    base, dim, index, source = for_exact_scatter(make, n)
    return base * (abs(base) > 0.5), dim, index, source * (abs(source) > 0.5)


def in_order(make, *shape):
    return np.sort(make(*shape).round(), -1)


def both_ways(name, reduce):
    return lambda T, *args: [getattr(T, name)(*args, reduce, include_self=flag) for flag in (True, False)]


OPS = [
    Op("gather", lambda make, n: (make(n + 1, 4), 1, make.index(4, n, 6)), dtypes=ANY + COMPLEX),
    Op("take", lambda make, n: (make(3, 4), make.index(24, n, 2) - 12), dtypes=ANY),
    Op("take_along_dim", lambda make, n: (make(3, 4), make.index(4, 1, n), 1), dtypes=ANY),
    Op("index_select", lambda make, n: (make(2, 4, 3), 1, make.index(4, n)), dtypes=ANY),
    Op("index_add", lambda make, n: (make(2, 4), 1, make.index(4, n), make(2, n)), kwargs={"alpha": 2}, dtypes=NUMBERS),
    Op("index_copy", lambda make, n: (make(n + 2, 3), 0, make.rng.permutation(n + 2)[:n], make(n, 3)), dtypes=ANY),
    Op("index_fill", lambda make, n: (make(2, 4), 1, make.index(8, n) - 4, make()), dtypes=ANY),
    Op(
        "index_reduce",
        lambda make, n: (make(4, 2), 0, make.index(4, n), make(n, 2)),
        call=both_ways("index_reduce", "amin"),
    ),
    Op(
        "index_put", lambda make, n: (make(4, 3, 2), (make.index(4, n), make.index(3, n)), make(n, 2), True), dtypes=ANY
    ),
    Op("index_put", lambda make, n: (make(n, 3), (make.mask(n),), make(3)), variant="mask"),
    Op(
        "scatter",
        lambda make, n: (make(n, 4), make.index(4, n, 1), make(n, 1)),
        call=lambda T, x, index, source: (x.scatter(1, index, source), x.clone().scatter_(1, index, 1)),
        dtypes=ANY,
    ),
    Op("scatter", for_scatter, kwargs={"reduce": "multiply"}, variant="multiply", order=0),
    Op("scatter_add", for_exact_scatter, dtypes=ANY + COMPLEX),
    Op("scatter_add", for_scatter, variant="larger_source", order=0),
    *(
        Op(
            "scatter_reduce",
            for_exact_scatter,
            call=both_ways("scatter_reduce", reduce),
            variant=reduce,
            dtypes=REAL + INTEGER,
        )
        for reduce in ("mean", "amax")
    ),
    Op("scatter_reduce", with_zeros, call=both_ways("scatter_reduce", "prod"), variant="prod"),
    Op(
        "sort",
        lambda make, n: (make(n, 3),),
        call=lambda T, x: (*T.sort(x, dim=0, stable=True), T.argsort(x, dim=0, descending=True, stable=True)),
        dtypes=ANY,
        sizes=(5, 0, 1, 70),
    ),
    Op("topk", lambda make, n: (make(2, n), n // 2), call=lambda T, x, k: (*x.topk(k), *x.topk(k, largest=False))),
    Op("kthvalue", lambda make, n: (make(n + 1, 2), n // 3 + 1, 0)),
    Op("median", lambda make, n: (make(n + 1, 2),), call=lambda T, x: (*x.median(0), x[1:].median())),
    Op(
        "nanmedian",
        lambda make, n: (make(n + 1, 3), make.mask(n, 3)),
        call=lambda T, x, mask: T.cat([x[:1], x[1:].masked_fill(mask, np.nan)]).nanmedian(0, keepdim=True),
    ),
    Op(
        "searchsorted",
        lambda make, n: (in_order(make, 2, n), make(2, 6).round()),
        call=lambda T, rows, x: (T.searchsorted(rows, x), T.searchsorted(rows, x, side="right", out_int32=True)),
        dtypes=NUMBERS,
        order=0,
    ),
    Op("bucketize", lambda make, n: (make(3, 2), in_order(make, n)), kwargs={"right": True}, dtypes=NUMBERS, order=0),
    Op("isin", lambda make, n: (make(3, 4), make(n)), dtypes=INTEGER + REAL, domain=(-9, 9), order=0),
    Op(
        "nonzero",
        lambda make, n: (make(n, 3),),
        call=lambda T, x: (x.nonzero(), *x.nonzero(as_tuple=True), T.argwhere(x.any())),
        dtypes=BOOLEAN + NUMBERS,
        order=0,
    ),
    Op("masked_select", lambda make, n: (make(n, 3), make.mask(n, 1)), dtypes=ANY),
    Op("masked_scatter", lambda make, n: (make(n, 3), make.mask(3), make(3, n)), dtypes=ANY),
    *(
        Op(
            name,
            lambda make, n: (make(n, 2),),
            kwargs={"return_inverse": True, "return_counts": True, "dim": dim},
            variant=f"dim_{dim}",
            dtypes=INTEGER + BOOLEAN + REAL,
            domain=(0, 2),
            order=0,
        )
        for name in ("unique", "unique_consecutive")
        for dim in (None, 0)
    ),
    Op("bincount", lambda make, n: (make.index(7, n),), kwargs={"minlength": 3}, dtypes=INTEGER),
    Op("bincount", lambda make, n: (make.index(7, n + 1), make(n + 1)), variant="weights"),
    Op(
        "repeat_interleave",
        lambda make, n: (make(2, n), make.index(3, n)),
        call=lambda T, x, counts: (x.repeat_interleave(counts, 1), x.repeat_interleave(2), T.repeat_interleave(counts)),
        dtypes=ANY,
    ),
]
