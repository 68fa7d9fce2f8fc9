"""Losses and distances of `nn.functional`."""

import numpy as np

from op_table import COMPLEX, HALF, REAL
from op_table.functional_layers import functional
from op_table.record import Constant

REDUCTIONS = {}, {"reduction": "sum"}, {"reduction": "none"}
NONE = {"reduction": "none"}
# PyTorch's own gradients of these losses are undefined, or raise, for an empty batch.
NOT_EMPTY = (5, 1, 7)


def pair(make, n):
    return make(n, 3), make(n, 3)


def signs(make, *shape):
    return np.where(make.mask(*shape), 1, -1).astype(make.dtype).view(Constant)


def probabilities(make, *shape):
    return make(*shape, low=0.05, high=0.95)


def with_weight(name):
    def call(T, x, y, weight):
        return getattr(T.nn.functional, name)(x, y, weight=weight)

    return functional(name, lambda make, n: (*pair(make, n), probabilities(make, n, 3)), call=call, variant="weighted")


def labels(make, n):
    return make(n, 4), make(n, 4, low=-1, high=3, dtype="int64")


def ctc(T, logits, targets, input_lengths, target_lengths):
    # PyTorch's gradient is the true one only through a `log_softmax`.
    arguments = logits.log_softmax(-1), targets, input_lengths, target_lengths
    return T.nn.functional.ctc_loss(*arguments, zero_infinity=True)


def sequences(make, n, concatenated=False):
    lengths = make.index(n + 2, n + 1)
    targets = make(*((lengths.sum(),) if concatenated else (n + 1, n + 1)), low=1, high=3, dtype="int64")
    return make(2 * n + 2, n + 1, 4), targets, n + 1 + make.index(n + 2, n + 1), lengths


def squared_triplets(T, anchor, positive, negative):
    def distance(x, y):
        return ((x - y) ** 2).sum(-1)

    loss = T.nn.functional.triplet_margin_with_distance_loss
    return loss(anchor, positive, negative, distance_function=distance, margin=3.0, swap=True, reduction="none")


def projected_classes(T, x, weight, target, bias):
    return T.nn.functional.linear_cross_entropy(x, weight, target, linear_bias=bias, ignore_index=1, reduction="sum")


OPS = [
    functional("mse_loss", pair, *REDUCTIONS, dtypes=REAL + HALF),
    functional("l1_loss", pair, dtypes=REAL + COMPLEX),
    functional("smooth_l1_loss", pair, {}, {"beta": 0.0}, {"beta": 2.0, **NONE}),
    functional("huber_loss", pair, {"delta": 2.0, **NONE}),
    *map(with_weight, ("mse_loss", "l1_loss", "huber_loss")),
    functional("poisson_nll_loss", pair, {"log_input": False, "full": True, **NONE}, domain=(0.1, 3)),
    functional(
        "gaussian_nll_loss",
        lambda make, n: (*pair(make, n), probabilities(make, n)),
        {"full": True, "eps": 0.5, **NONE},
    ),
    functional("kl_div", pair, {"reduction": "batchmean"}, {"log_target": True, **NONE}, domain=(0.1, 1)),
    functional("nll_loss", lambda make, n: (make(n, 4), make.index(4, n))),
    functional(
        "nll_loss",
        lambda make, n: (make(n, 3, n), make.index(3, n, n), make(3, low=0.5, grad=False)),
        {"ignore_index": 1, **NONE},
        {},
        variant="weighted",
    ),
    functional(
        "cross_entropy",
        lambda make, n: (make(n, n + 2), make.index(n + 2, n)),
        dtypes=REAL + HALF,
    ),
    functional(
        "cross_entropy",
        lambda make, n: (make(n, 4, 6), make.index(4, n, 6), make(4, low=0.5, grad=False)),
        {"ignore_index": 2, "label_smoothing": 0.2},
        variant="smoothed",
    ),
    functional(
        "cross_entropy",
        lambda make, n: (make(n, 4), probabilities(make, n, 4), make(4, low=0.5)),
        {"label_smoothing": 0.2},
        NONE,
        variant="probabilities",
    ),
    functional(
        "linear_cross_entropy",
        lambda make, n: (make(n, 3), make(4, 2, 3), make.index(4, n, 2), make(4, 2)),
        call=projected_classes,
    ),
    functional(
        "binary_cross_entropy",
        lambda make, n: (probabilities(make, n, 3), probabilities(make, n, 3), make(3, grad=False)),
        NONE,
    ),
    functional("binary_cross_entropy_with_logits", lambda make, n: (make(n), probabilities(make, n))),
    functional(
        "binary_cross_entropy_with_logits",
        lambda make, n: (*pair(make, n), make(3, grad=False), None, None, "sum", make(3, grad=False)),
        variant="weighted",
    ),
    functional("multilabel_soft_margin_loss", lambda make, n: (*pair(make, n), make(3)), NONE),
    functional("soft_margin_loss", lambda make, n: (make(n, 3), signs(make, n, 3)), NONE),
    functional("margin_ranking_loss", lambda make, n: (make(n), make(n), signs(make, n)), {"margin": 1.0, **NONE}),
    functional("hinge_embedding_loss", lambda make, n: (make(n), signs(make, n)), {"margin": 0.3, **NONE}),
    functional("cosine_embedding_loss", lambda make, n: (*pair(make, n), signs(make, n)), {"margin": -0.3, **NONE}),
    functional("triplet_margin_loss", lambda make, n: (*pair(make, n), make(n, 3)), {"p": 1, "swap": True, **NONE}),
    functional(
        "triplet_margin_with_distance_loss", lambda make, n: (*pair(make, n), make(n, 3)), call=squared_triplets
    ),
    functional("multi_margin_loss", lambda make, n: (make(n, 4), make.index(4, n)), NONE, sizes=NOT_EMPTY),
    functional(
        "multi_margin_loss",
        lambda make, n: (make(n, 4), make.index(4, n), 2, 0.5, make(4, grad=False)),
        variant="squared",
        sizes=NOT_EMPTY,
    ),
    functional("multilabel_margin_loss", labels, NONE, sizes=NOT_EMPTY),
    functional("ctc_loss", sequences, call=ctc, sizes=(3, 0, 1, 4)),
    functional("ctc_loss", lambda make, n: sequences(make, n, True), call=ctc, sizes=(3, 1), variant="flat"),
    functional("normalize", lambda make, n: (make(n, 3),), {}, {"p": 1.0, "dim": 0}, dtypes=REAL + HALF),
    functional("cosine_similarity", lambda make, n: (make(n, 3), make(3))),
    functional("pairwise_distance", pair, {}, {"p": 3.0, "eps": 0.1, "keepdim": True}),
    functional("pdist", lambda make, n: (make(n, 3),), {}, {"p": float("inf")}, sizes=(5, 2, 7)),
]
