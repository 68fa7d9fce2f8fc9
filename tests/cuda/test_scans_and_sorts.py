"""The GPU's scans and sorts, against the primitives' NumPy evaluation."""

import numpy as np
import pytest
from simulator.assembling import assert_assembles

import pliant
from pliant.primitives import scans
from pliant.primitives.sorting import argsort
from pliant.testing import simulated_gpu

# A thread or a warp for each line, whole or in parts, and nothing at all.
SHAPES = [(3, 5, 2), (2, 77, 3), (1, 2500, 2), (2, 100, 17), (2, 0, 3), (0, 4, 1)]


def values(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    array = rng.integers(-3, 4, shape) if dtype != "float32" else rng.choice([0, 1, -1, 0.5, 1.5], shape)
    return pliant.from_numpy(array).to(getattr(pliant, dtype))


def assert_same_on_both(function, *tensors):
    got, want = function(*(tensor.cuda() for tensor in tensors)), function(*tensors)
    pliant.testing.assert_close(got.cpu(), want, equal_nan=True)


@pytest.mark.parametrize(
    ("scan", "dtype", "reverse"),
    [
        (scans.running_sum, "float32", False),
        (scans.running_sum, "int64", True),
        (scans.running_product, "int64", False),
        (scans.running_product, "float32", True),
        (scans.running_maximum, "float64", True),
        (scans.running_maximum, "bool", False),
        (scans.recurrence, "float32", False),
        (scans.recurrence, "int64", True),
    ],
    ids=str,
)
def test_scans(scan, dtype, reverse):
    for shape in SHAPES:
        tensors = [values(shape, dtype, seed) for seed in range(1 + (scan is scans.recurrence))]
        assert_same_on_both(lambda *tensors: scan(*tensors, reverse=reverse), *tensors)


def test_scans_of_extreme_values():
    line = pliant.tensor([1, 0, *[1e200] * 40, 0, 2, np.nan, 3, 0, 4], dtype=pliant.float64)[None, :, None]
    assert_same_on_both(lambda x: scans.running_product(x, reverse=False), line)
    assert_same_on_both(lambda x: scans.running_maximum(x, reverse=False), line)
    assert_same_on_both(lambda x: scans.recurrence(x, pliant.ones_like(x), reverse=False), line)


@pytest.mark.parametrize("length", [0, 1, 33, 5000])
def test_true_positions(length):
    assert_same_on_both(pliant.nonzero, values(length, "int64") > 0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "uint8", "bool"])
def test_sorts_are_stable(dtype):
    for (rows, length), descending in zip([(1, 1), (70, 5), (3, 300), (2, 1500), (1, 4100), (0, 3)], [True, False] * 3):
        matrix = values((rows, length), dtype)
        if matrix.is_floating_point() and length > 5:
            matrix[:, :5] = pliant.tensor([np.nan, -0.0, np.inf, -np.nan, -np.inf])
        elif dtype == "int64" and length > 5:
            matrix[:, :2] = pliant.tensor([2**63 - 1, -(2**63)])
        for count in {length, length // 3}:
            assert_same_on_both(lambda x: argsort(x, count=count, descending=descending), matrix)  # noqa: B023


def test_they_stay_on_the_gpu_and_assemble():
    with simulated_gpu() as report:
        x = values((1, 2500), "float32").cuda()
        x.cumsum(1), x.cumprod(1), x.argsort()
    assert report.reads_back == 0
    assert_assembles(report.modules, may_spill=False)
