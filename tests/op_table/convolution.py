"""Convolution and pooling. The batch, the height and the width all change with `n`."""

import numpy as np

from op_table import COMPLEX, HALF, INTEGER, REAL, Op


def batch(n):
    return min(n, 2)


def line(make, n):
    return make(batch(n), 4, n + 5)


def image(make, n):
    return make(batch(n), 4, n % 7 + 4, n + 5)


def volume(make, n):
    return make(batch(n), 2, n % 3 + 3, 4, n % 7 + 4)


def op(name, inputs, *, dtypes=REAL, variant="", call=None, sizes=(5, 0, 1, 19), **kwargs):
    return Op(f"nn.functional.{name}", inputs, kwargs, call, variant=variant, dtypes=dtypes, sizes=sizes)


def alone(source, *arguments):
    return lambda make, n: (source(make, n), *arguments)


def with_filters(source, *shape, bias):
    return lambda make, n: (source(make, n), make(*shape), make(bias))


def unpooled(rank):
    def call(T, x):
        pool, unpool = (getattr(T.nn.functional, f"{name}{rank}d") for name in ("max_pool", "max_unpool"))
        return unpool(*pool(x, 2, return_indices=True), 2, output_size=x.shape)

    return call


def fractional(source, rank):
    def inputs(make, n):
        x = source(make, n)
        return x, 2, 2, None, True, make(*x.shape[:2], rank, low=0, high=1, grad=False)

    return inputs


def with_ties(make, n):
    x = image(make, n).round()
    return np.where(make.rng.random(x.shape) < 0.1, np.nan, x).astype(x.dtype)


def folded(T, x):
    geometry = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (1, 2)}
    patches = T.nn.functional.unfold(x, **geometry)
    return patches, T.nn.functional.fold(patches * patches, x.shape[2:], **geometry)


OPS = [
    op("conv1d", with_filters(line, 6, 2, 2, bias=6), padding="same", dilation=3, groups=2, dtypes=REAL + COMPLEX),
    op("conv2d", with_filters(image, 3, 4, 3, 2, bias=3), stride=(1, 2), padding=(2, 1), dtypes=REAL + INTEGER + HALF),
    op("conv2d", lambda make, n: (make(4, n + 3, 5), make(4, 1, 3, 3)), variant="unbatched_depthwise", groups=4),
    op("conv3d", with_filters(volume, 3, 2, 2, 2, 3, bias=3), stride=(2, 1, 3), padding=1, dilation=(1, 2, 1)),
    op("conv_transpose1d", with_filters(line, 4, 3, 3, bias=6), dilation=3, output_padding=2, groups=2),
    op("conv_transpose2d", with_filters(image, 4, 2, 3, 4, bias=2), stride=2, padding=1, output_padding=(0, 1)),
    op("conv_transpose3d", with_filters(volume, 2, 2, 1, 2, 2, bias=2), stride=(1, 2, 3)),
    op("conv_tbc", lambda make, n: (make(n + 2, 2, 3), make(3, 3, 4), make(4), 1)),
    op("unfold", alone(image), call=folded, sizes=(5, 1, 19)),
    op("avg_pool1d", alone(line, 3), padding=1, count_include_pad=False, dtypes=REAL + INTEGER),
    op("avg_pool2d", alone(image, 3, 2, 1), ceil_mode=True, dtypes=REAL + HALF),
    op("avg_pool2d", alone(image), variant="global", call=lambda T, x: T.nn.functional.avg_pool2d(x, x.shape[2:])),
    op("avg_pool3d", alone(volume, 2, 1), divisor_override=3),
    op("max_pool1d", alone(line, 3, 2, 1, 2), ceil_mode=True),
    op("max_pool2d", alone(image, 3, 2, 1), ceil_mode=True, dtypes=REAL + INTEGER + HALF),
    op("max_pool2d", alone(with_ties, 3, 2, 1), variant="ties_and_nan", return_indices=True),
    op("max_pool3d_with_indices", alone(volume, 2, (1, 2, 2))),
    Op("nn.functional.lp_pool1d", alone(line, 3.0, 2, 1), domain=(0.1, 2)),
    op("lp_pool2d", alone(image, 2, 3, 2, True)),
    op("lp_pool3d", alone(volume, np.inf, 2)),
    op("adaptive_avg_pool1d", alone(line, 7)),
    op("adaptive_avg_pool2d", alone(image, (None, 3))),
    op("adaptive_avg_pool3d", alone(volume, 1)),
    op("adaptive_max_pool1d", alone(line, 1)),
    op("adaptive_max_pool2d_with_indices", alone(image, (5, 3))),
    op("adaptive_max_pool3d", alone(volume, (2, None, 1))),
    op("fractional_max_pool2d", fractional(image, 2)),
    op("fractional_max_pool3d_with_indices", fractional(lambda make, n: make(batch(n), 2, 4, n % 3 + 5, n + 4), 3)),
    op("max_pool1d_with_indices", alone(line, 2)),
    op("max_pool2d_with_indices", alone(image, 2)),
    op("adaptive_max_pool1d_with_indices", alone(line, 2)),
    op("adaptive_max_pool2d", alone(image, (1, 2))),
    op("adaptive_max_pool3d_with_indices", alone(volume, 1)),
    op("fractional_max_pool2d_with_indices", fractional(image, 2)),
    op("fractional_max_pool3d", fractional(lambda make, n: make(batch(n), 1, 4, 5, n + 4), 3)),
    op("max_unpool1d", alone(line), call=unpooled(1)),
    op("max_unpool2d", alone(image), call=unpooled(2)),
    op("max_unpool3d", alone(volume), call=unpooled(3)),
]
