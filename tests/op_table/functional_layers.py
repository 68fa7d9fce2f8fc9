"""Activations, projections, embeddings, norms and attention of `nn.functional`."""

import warnings

import numpy as np

from op_table import COMPLEX, HALF, INTEGER, REAL, Op


def functional(name, inputs, *variants, **fields):
    """A record that calls `nn.functional.name` once for each dict of keyword arguments in `variants`."""

    def call(T, *arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            return [getattr(T.nn.functional, name)(*arguments, **kwargs) for kwargs in variants or ({},)]

    return Op(f"nn.functional.{name}", inputs, **{"call": call, "sizes": (5, 0, 1, 7), **fields})


def activation(name, *variants, dtypes=REAL + HALF):
    return functional(name, lambda make, n: (make(n, 4),), *variants, dtypes=dtypes, domain=(-7, 7))


def in_place(name, *arguments, **kwargs):
    def call(T, x):
        written = x * 1
        assert getattr(T.nn.functional, name)(written, *arguments, **kwargs) is written
        return written

    return functional(name, lambda make, n: (make(n, 4),), call=call, variant="in-place")


def dropout(name, *shape, scale=2.0, shift=0.0, dropped=0.0):
    """The libraries draw different masks, so what a dropped element would have been is put back."""

    def call(T, x):
        y = getattr(T.nn.functional, name)(x, 0.5, training=True)
        return T.where((y - dropped).abs() < 1e-3, x * scale + shift, y)

    return functional(name, lambda make, n: (make(n, *shape),), call=call, domain=(0.5, 2))


def alpha_dropout(name):
    limit = 1.7580993408473766
    scale = (0.5 + limit**2 / 4) ** -0.5
    return dropout(name, 3, 2, scale=scale, shift=scale * limit / 2, dropped=-scale * limit / 2)


def noiseless_gumbel(T, x):
    return [T.nn.functional.gumbel_softmax(x * 1e12, tau=1e12, hard=hard) for hard in (False, True)]


def with_running_statistics(name, flag):
    def call(T, x, mean, variance, weight, bias):
        function, mean, variance = getattr(T.nn.functional, name), mean.clone(), variance.clone()
        evaluated = function(x, mean.clone(), variance.clone(), weight, bias, **{flag: False})
        trained = function(x, mean, variance, weight, bias, momentum=0.3, eps=1e-3, **{flag: True})
        return evaluated, trained, mean, variance

    def inputs(make, n):
        return make(n + 1, 3, 2), make(3, grad=False), make(3, low=0.5, grad=False), make(3), make(3)

    return functional(name, inputs, call=call)


def limited_embedding(T, indices, weight):
    table = weight.clone()
    return T.nn.functional.embedding(indices, table, max_norm=2.0, norm_type=1.0), table


def bags(make, n):
    offsets = np.concatenate([[0], np.sort(make.index(2 * n + 1, n))])
    return make.index(6, 2 * n), make(6, 3), offsets


def weighted_bags(T, indices, weight, offsets, scales):
    options = {"mode": "sum", "include_last_offset": True, "padding_idx": 1}
    return T.nn.functional.embedding_bag(indices, weight, offsets, per_sample_weights=scales, **options)


def self_attention(T, x, projection, bias, output, padding):
    causal = T.arange(x.shape[0])[:, None] < T.arange(x.shape[0])
    arguments = x, x, x, 4, 2, projection, bias, None, None, False, 0.0, output, None
    attend = T.nn.functional.multi_head_attention_forward
    return (
        attend(*arguments, key_padding_mask=padding),
        attend(*arguments, need_weights=False, attn_mask=causal, is_causal=True)[0],
    )


def cross_attention(T, query, key, value, weights, biases, mask):
    separate = dict(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), weights), use_separate_proj_weight=True)
    arguments = query, key, value, 4, 2, None, None, *biases, True, 0.0, weights[0], None
    return T.nn.functional.multi_head_attention_forward(
        *arguments, attn_mask=mask, average_attn_weights=False, **separate
    )


def static_attention(T, query, key, projection, static_k, static_v):
    arguments = query, key, key, 4, 2, projection, None, None, None, False, 0.0, projection[:4], None
    return T.nn.functional.multi_head_attention_forward(*arguments, static_k=static_k, static_v=static_v)


OPS = [
    Op("relu", lambda make, n: (make(n, 3),), dtypes=REAL + INTEGER),
    *(activation(name, dtypes=REAL + HALF + INTEGER) for name in ("relu", "relu6")),
    *map(activation, ("selu", "hardsigmoid", "hardswish", "silu", "mish", "logsigmoid", "tanh", "sigmoid")),
    *(activation(name, dtypes=REAL + COMPLEX + INTEGER) for name in ("softsign", "tanhshrink")),
    activation("threshold", {"threshold": 1.5, "value": -3.0}, dtypes=REAL + INTEGER),
    activation("hardtanh", {}, {"min_val": -2.5, "max_val": 4.0}, dtypes=REAL + INTEGER),
    activation("elu", {}, {"alpha": 0.3}),
    activation("celu", {}, {"alpha": 2.5}),
    activation("leaky_relu", {}, {"negative_slope": 0.3}),
    activation("rrelu", {}, {"lower": 0.1, "upper": 0.5}, dtypes=REAL),
    activation("gelu", {}, {"approximate": "tanh"}),
    activation("glu"),
    activation("softplus", {}, {"beta": 2.0, "threshold": 3.0}),
    *(activation(name, {}, {"lambd": 3.0}) for name in ("hardshrink", "softshrink")),
    *(activation(name, {"dim": 0}, {"dim": -1}) for name in ("softmax", "softmin", "log_softmax")),
    functional("prelu", lambda make, n: (make(n, 3, 2), make(3))),
    functional("prelu", lambda make, n: (make(n), make(1)), variant="shared"),
    *map(in_place, ("relu_", "hardtanh_", "elu_", "selu_", "celu_", "leaky_relu_", "rrelu_")),
    in_place("threshold_", 0.5, -1.0),
    *(in_place(name, inplace=True) for name in ("silu", "hardswish")),
    dropout("dropout", 3),
    dropout("dropout1d", 3, 2),
    dropout("dropout2d", 3, 2, 2),
    dropout("dropout3d", 3, 2, 1, 2),
    *map(alpha_dropout, ("alpha_dropout", "feature_alpha_dropout")),
    functional("gumbel_softmax", lambda make, n: (make(n, 4),), call=noiseless_gumbel),
    functional("linear", lambda make, n: (make(n, 2, 3), make(4, 3), make(4)), dtypes=REAL + COMPLEX + HALF + INTEGER),
    functional("linear", lambda make, n: (make(n), make(n)), variant="vectors"),
    functional("bilinear", lambda make, n: (make(n, 2), make(n, 3), make(4, 2, 3), make(4)), sizes=(5, 1, 7)),
    functional(
        "embedding",
        lambda make, n: (make.index(4, n, 2), make(4, 3)),
        {},
        {"padding_idx": -2},
        {"scale_grad_by_freq": True},
        order=1,
    ),
    functional("embedding", lambda make, n: (make.index(6, n), make(6, 3)), call=limited_embedding, variant="max_norm"),
    functional("embedding_bag", bags, {"mode": "sum"}, {}, {"padding_idx": 2}, {"mode": "max", "padding_idx": 2}),
    functional(
        "embedding_bag",
        lambda make, n: (make.index(6, n + 1, n + 2), make(6, 3)),
        {},
        {"mode": "max"},
        variant="matrix",
    ),
    functional(
        "embedding_bag",
        lambda make, n: (make.index(6, n + 1), make(6, 3), np.array([0, 1, 1, n + 1]), make(n + 1)),
        call=weighted_bags,
        variant="weighted",
    ),
    functional("one_hot", lambda make, n: (make.index(4, n + 1, 2),), {}, {"num_classes": 6}, dtypes=INTEGER),
    functional("layer_norm", lambda make, n: (make(n, 2, 3), (2, 3), make(2, 3), make(2, 3)), dtypes=REAL + HALF),
    functional("layer_norm", lambda make, n: (make(2, n + 2), (n + 2,)), {"eps": 0.1}, variant="any-width"),
    functional("rms_norm", lambda make, n: (make(n, 3), (3,), make(3)), {}, {"eps": 0.1}, dtypes=REAL + HALF),
    functional("group_norm", lambda make, n: (make(n, 4, n + 1), 2, make(4), make(4)), sizes=(5, 1, 7)),
    with_running_statistics("batch_norm", "training"),
    with_running_statistics("instance_norm", "use_input_stats"),
    functional("local_response_norm", lambda make, n: (make(n, 4, n + 1),), {"size": 2, "alpha": 0.5, "k": 2.0}),
    functional(
        "multi_head_attention_forward",
        lambda make, n: (make(n, n, 4), make(12, 4), make(12), make(4, 4), np.tri(n) == 0),
        call=self_attention,
        sizes=(3, 1, 4),
        variant="self",
    ),
    functional(
        "multi_head_attention_forward",
        lambda make, n: (
            make(n, 3, 4),
            make(n + 1, 3, 2),
            make(n + 1, 3, 5),
            (make(4, 4), make(4, 2), make(4, 5)),
            (make(1, 1, 4), make(1, 1, 4)),
            make(6, n, n + 1),
        ),
        call=cross_attention,
        sizes=(3, 1, 4),
        variant="cross",
    ),
    functional(
        "multi_head_attention_forward",
        lambda make, n: (make(n, 4), make(3, 4), make(12, 4), make(2, n + 1, 2), make(2, n + 1, 2)),
        call=static_attention,
        sizes=(3, 1, 4),
        variant="unbatched",
    ),
]
