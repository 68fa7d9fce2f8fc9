"""The routines for `true_positions` and `argsort`, against NumPy."""

import numpy as np
import pytest
from backend.native import call_routine, fenced

from pliant.primitives.sorting import argsort


@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 1000])
@pytest.mark.parametrize("density", [0, 0.05, 0.6, 1])
def test_true_positions(length, density):
    mask = fenced(np.random.default_rng(length).random(length) < density)
    for view in (mask, mask[::3], mask[::-1], np.broadcast_to(mask.any(), length)):
        expected = np.flatnonzero(view)
        for count in (len(expected), len(expected) // 2):
            result = fenced(np.full(count, -1))
            call_routine("true_positions", [view, result], {"count": count})
            np.testing.assert_array_equal(result, expected[:count])


@pytest.mark.parametrize("dtype", ["int64", "float32", "float64"])
@pytest.mark.parametrize(
    ("rows", "length", "count"),
    [(0, 5, 5), (3, 0, 0), (2, 1, 1), (300, 64, 64), (5, 65, 65), (3, 5000, 7), (2, 900, 100), (1, 140_000, 140_000)],
)
def test_argsort_is_stable_and_puts_nan_last(dtype, rows, length, count):
    rng = np.random.default_rng(length)
    extremes = [-(2**63), 2**63 - 1, 0] if dtype == "int64" else [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    pool = np.concatenate([np.array(extremes, dtype), (rng.standard_normal(length // 2) * 99).astype(dtype)])
    values = fenced(rng.choice(pool, (length, rows))).T
    ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    for descending in (False, True):
        params = {"count": count, "descending": descending}
        expected = np.argsort(-ranks if descending else ranks, axis=1, kind="stable")[:, :count]
        result = fenced(np.full((rows, count), -1))
        call_routine("argsort", [values, result], params)
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(argsort.evaluate(values, **params), expected)
