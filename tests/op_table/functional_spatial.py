"""Padding, resizing, sampling and shuffling of `nn.functional`."""

from op_table import BOOLEAN, COMPLEX, HALF, INTEGER, REAL
from op_table.functional_layers import functional

CORNERS = {"align_corners": False}, {"align_corners": True}


def signal(make, n):
    return (make(n, 2, n + 3),)


def image(make, n):
    return (make(n, 2, n + 3, n + 4),)


def volume(make, n):
    return (make(n, 1, n + 2, 3, n + 3),)


def resized(mode, inputs, *variants, **fields):
    variants = ({"mode": mode, **kwargs} for kwargs in variants)
    return functional("interpolate", inputs, *variants, **{"variant": mode, **fields})


def sampled(mode, padding_mode, align_corners, **fields):
    return functional(
        "grid_sample",
        lambda make, n: (make(n, 2, n + 1, n + 2), make(n, 3, n + 1, 2)),
        {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners},
        variant=f"{mode}-{padding_mode}",
        **fields,
    )


OPS = [
    functional(
        "pad",
        lambda make, n: (make(n, n + 2),),
        {"pad": (1, 2, 0, 3)},
        {"pad": (-1, 2), "value": 1},
        dtypes=REAL + COMPLEX + INTEGER + BOOLEAN,
    ),
    functional("pad", lambda make, n: (make(2, 6), (n - 2, 3 - n)), variant="any-amount"),
    *(
        functional(
            "pad", image, {"pad": (1, 2, 2, 0), "mode": mode}, {"pad": (-1, 1, 0, 0), "mode": mode}, variant=mode
        )
        for mode in ("reflect", "replicate", "circular")
    ),
    functional("pixel_shuffle", lambda make, n: (make(n, 8, n + 1, 3), 2), dtypes=REAL + INTEGER),
    functional("pixel_unshuffle", lambda make, n: (make(n + 1, 2, 2 * n + 2, 4), 2), dtypes=REAL + INTEGER),
    functional("channel_shuffle", lambda make, n: (make(n, 6, n + 1), 2), dtypes=REAL + INTEGER),
    functional("native_channel_shuffle", lambda make, n: (make(n + 1, 6, 2), 3), order=0),
    resized("nearest", image, {"size": (5, 3)}, {"scale_factor": (1.7, 2)}, dtypes=(*REAL, "uint8")),
    resized("nearest-exact", signal, {"size": 7}, {"scale_factor": 0.6}),
    resized("area", image, {"size": (2, 5)}, {"scale_factor": 0.7}),
    resized("linear", signal, {"size": 1, "align_corners": True}, {"scale_factor": 1.7}, dtypes=REAL + HALF),
    resized("bilinear", image, {"size": 5, "align_corners": True}, {"scale_factor": 2.0}),
    resized("trilinear", volume, {"scale_factor": 1.7, "recompute_scale_factor": True}),
    resized("bicubic", image, {"size": (5, 2), "align_corners": True}, {"scale_factor": 1.7}),
    *(
        resized(mode, image, {"antialias": True, **kwargs}, variant=f"{mode}-antialias")
        for mode, kwargs in (
            ("bilinear", {"scale_factor": 0.6}),
            ("bicubic", {"size": (2, 9)}),
            ("lanczos", {"size": 4}),
        )
    ),
    functional("upsample", lambda make, n: (*signal(make, n), n + 5, None, "linear")),
    functional("upsample_nearest", volume, {"scale_factor": 2}),
    functional("upsample_bilinear", image, {"size": (3, 4)}),
    functional("affine_grid", lambda make, n: (make(n + 1, 2, 3), (n + 1, 2, n + 1, 3)), *CORNERS),
    functional("affine_grid", lambda make, n: (make(2, 3, 4), (2, 1, 2, n + 1, 3)), CORNERS[0], variant="volume"),
    sampled("bilinear", "zeros", False),
    sampled("bilinear", "reflection", True),
    sampled("nearest", "border", False),
    sampled("bicubic", "reflection", False),
    functional(
        "grid_sample",
        lambda make, n: (make(2, 2, n + 1, 3, 2), make(2, 2, n + 1, 2, 3)),
        {"padding_mode": "border", "align_corners": True},
        variant="volume",
    ),
]
