"""The three convolution routines against their NumPy evaluation, on every way in which they cut up the work."""

import math

import numpy as np
import pytest
from backend.native import TARGETS, call_routine, fenced

from pliant.backends.cpu import allocator, threads
from pliant.primitives.convolution import Window, convolution, convolution_filters, transposed_convolution

ONES, ZEROS = (1, 1, 1), (0, 0, 0)
# The image's shape, the number of filters, and the window.
CASES = {
    "one element": ((1, 1, 1, 1, 1), 1, Window(ONES, ONES, ZEROS, ONES, 1)),
    "empty batch": ((0, 2, 1, 4, 4), 3, Window((1, 3, 3), ONES, ZEROS, ONES, 1)),
    "no channels": ((2, 0, 1, 4, 4), 3, Window((1, 3, 3), ONES, ZEROS, ONES, 1)),
    "several depth blocks": ((3, 70, 1, 13, 11), 23, Window((1, 3, 3), ONES, (0, 1, 1), ONES, 1)),
    "stride two": ((2, 3, 1, 61, 70), 16, Window((1, 7, 7), (1, 2, 2), (0, 3, 3), ONES, 1)),
    "wide stride": ((2, 4, 5, 9, 40), 6, Window((2, 3, 4), (2, 1, 3), (1, 0, 5), (2, 3, 2), 2)),
    "many taps": ((2, 4, 1, 1, 700), 6, Window((1, 1, 150), ONES, (0, 0, 9), ONES, 2)),
    "many filters": ((5, 9, 1, 3, 3), 1100, Window((1, 2, 2), ONES, (0, 1, 0), ONES, 1)),
    "two filters a channel": ((9, 40, 1, 17, 19), 80, Window((1, 3, 3), ONES, (0, 1, 1), ONES, 40)),
    "depthwise": ((9, 41, 1, 17, 19), 41, Window((1, 3, 3), ONES, (0, 1, 1), ONES, 41)),
    "depthwise, many channels": ((2, 263, 1, 3, 2), 263, Window((1, 2, 3), ONES, (0, 3, 1), (1, 2, 1), 263)),
    "depthwise, stride two": ((3, 7, 1, 41, 38), 7, Window((1, 3, 3), (1, 2, 2), (0, 1, 1), ONES, 7)),
    "depthwise, wide stride": ((2, 6, 5, 9, 40), 6, Window((2, 3, 4), (2, 1, 3), (1, 0, 5), (2, 3, 2), 6)),
    "depthwise, many taps": ((2, 3, 1, 30, 25), 3, Window((1, 9, 15), ONES, (0, 2, 7), ONES, 3)),
    "depthwise, many strided taps": ((2, 2, 1, 1, 1300), 2, Window((1, 1, 70), (1, 1, 2), ZEROS, ONES, 2)),
    "pointwise": ((2, 900, 1, 7, 7), 30, Window(ONES, ONES, ZEROS, ONES, 1)),
    "a run for each lane": ((1, 1, 1, 1100, 8), 2, Window((1, 8, 8), ONES, ZEROS, ONES, 1)),
    "only padding": ((2, 2, 1, 1, 1), 2, Window((1, 2, 2), ONES, (0, 2, 2), (1, 3, 3), 1)),
}


def calls(case, make):
    shape, count, window = CASES[case]
    grid = tuple((n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, p, d in zip(shape[2:], *window[:4]))
    depth = shape[1] // window.groups * math.prod(window.kernel)
    image, filters, response = make(shape), make((count, depth)), make((shape[0], count, *grid))
    yield convolution, [image, filters], window._asdict() | {"size": grid}
    yield transposed_convolution, [response, filters], window._asdict() | {"size": shape[1:]}
    yield convolution_filters, [image, response], window._asdict() | {"depth": depth}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("dtype", "target"), [("float32", "avx512"), ("float32", "avx2"), ("float64", "neon"), ("float64", "avx512")]
)
def test_exact_on_small_integers_with_any_strides(case, dtype, target):
    rng, before = np.random.default_rng(0), allocator.live_bytes()
    layouts = (
        lambda shape: fenced(rng.integers(-3, 4, shape).astype(dtype)),
        lambda shape: fenced(rng.integers(-3, 4, shape).astype(dtype), at_end=False),
        lambda shape: fenced(rng.integers(-3, 4, shape[::-1]).astype(dtype)).T[..., ::-1],
        lambda shape: np.broadcast_to(rng.integers(-3, 4, (*shape[:-1], 1)).astype(dtype), shape),
    )
    for make in layouts:
        for primitive, operands, params in calls(case, make):
            expected = primitive.evaluate(*operands, **params)
            result = fenced(np.full_like(expected, np.nan))
            call_routine(primitive.name, [*operands, result], params, TARGETS[target])
            np.testing.assert_array_equal(result, expected, primitive.name)
    assert allocator.live_bytes() == before


@pytest.mark.parametrize("case", ["wide stride", "depthwise", "depthwise, stride two", "depthwise, many taps"])
@pytest.mark.parametrize("spoiled", [0, 1])
def test_nan_reaches_the_same_elements_as_in_numpy(case, spoiled):
    rng = np.random.default_rng(3)
    for primitive, operands, params in calls(case, lambda shape: rng.integers(-3, 4, shape).astype(np.float32)):
        operands[spoiled] = operands[spoiled].copy()
        operands[spoiled].flat[[0, -1]] = np.nan
        expected = primitive.evaluate(*operands, **params)
        result = np.empty_like(expected)
        call_routine(primitive.name, [*operands, result], params)
        np.testing.assert_array_equal(result, expected, primitive.name)


@pytest.mark.parametrize("case", ["several depth blocks", "wide stride", "many taps"])
def test_numpy_gives_the_same_in_small_blocks(case, monkeypatch):
    rng = np.random.default_rng(2)
    for primitive, operands, params in calls(case, lambda shape: rng.integers(-3, 4, shape)):
        expected = primitive.evaluate(*operands, **params)
        with monkeypatch.context() as patch:
            patch.setattr("pliant.primitives.convolution._BLOCK_ELEMENTS", 5000)
            np.testing.assert_array_equal(primitive.evaluate(*operands, **params), expected, primitive.name)


@pytest.mark.parametrize(
    "case",
    [
        "several depth blocks",
        "stride two",
        "many filters",
        "two filters a channel",
        "depthwise",
        "depthwise, stride two",
        "pointwise",
    ],
)
def test_bits_do_not_depend_on_the_thread_count(case):
    rng = np.random.default_rng(1)
    for primitive, operands, params in calls(case, lambda shape: rng.standard_normal(shape, np.float32)):
        results = [np.empty_like(primitive.evaluate(*operands, **params)) for _ in range(3)]
        for count, result in zip((1, 2, 7), results):
            threads.set_num_threads(count)
            call_routine(primitive.name, [*operands, result], params)
            np.testing.assert_array_equal(result, results[0], primitive.name)
