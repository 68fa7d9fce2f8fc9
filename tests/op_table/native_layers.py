"""The layers that PyTorch also has in its top namespace, with other arguments or results."""

from op_table import Op


def channels(make, n):
    return make(n, 4, 3), make(4), make(4)


def normalizations(T, x, weight, bias):
    return (
        T.native_layer_norm(x.mT, [4], weight, bias, 0.1),
        T.native_group_norm(x, weight, bias, x.shape[0], 4, 3, 2, 0.1),
        T.native_batch_norm(x, weight, bias, None, None, True, 0.1, 0.1),
    )


def reordered(T, x, weight, bias):
    return (
        T.layer_norm(x.mT, [4], weight, bias),
        T.group_norm(x, 2, weight, bias),
        T.batch_norm(x, weight, bias, bias, weight.abs(), False, 0.1, 0.1, False),
        T.instance_norm(x, weight, bias, None, None, True, 0.1, 0.1, False),
        T.embedding(x[0], (weight > 0).long()),
        T.constant_pad_nd(x, [1, -1], 2),
        T.dropout(x, 0.5, False),
        T.alpha_dropout(x, 0.5, False),
    )


OPS = [
    Op("native_layer_norm", channels, call=normalizations, sizes=(5, 1, 9), order=0),
    Op("layer_norm", channels, call=reordered, sizes=(5, 1, 9), order=0),
    Op("grid_sampler_2d", lambda make, n: (make(n, 2, 3, 4), make(n, 2, 2, 2), 2, 1, True), order=0),
]
