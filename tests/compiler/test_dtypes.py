"""Every dtype through the scalar ops of compiled code, on the values where machines and libraries tend to differ."""

import itertools
import operator

import numpy as np
import pytest

import pliant

SIGNED = [pliant.int8, pliant.int16, pliant.int32, pliant.int64]
INTEGERS = [pliant.uint8, *SIGNED]
FLOATS = [pliant.float16, pliant.bfloat16, pliant.float32, pliant.float64]
REAL = [pliant.bool, *INTEGERS, *FLOATS]
COMPLEX = [pliant.complex64, pliant.complex128]


def edge_values(dtype):
    if dtype in INTEGERS:
        limits = pliant.iinfo(dtype)
        values = [limits.min, limits.min + 1, limits.max, 0, 1, 2, 3, 7, 8, 63, 64, 100, -1, -2, -7]
        return pliant.tensor(values).to(dtype)
    values = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-40, 6e-8, 1.00390625, 65520.0, 3.4e38, np.inf, -np.inf, np.nan]
    return pliant.tensor(values, dtype=pliant.float64).to(dtype)


def all_pairs(dtype):
    values = edge_values(dtype)
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def assert_compiles_exactly(function, *arguments):
    for position, (got, want) in enumerate(
        zip(pliant.compile(function)(*arguments), function(*arguments), strict=True)
    ):
        assert got.dtype is want.dtype
        wide = pliant.float64 if want.dtype in FLOATS else want.dtype
        np.testing.assert_array_equal(got.to(wide).numpy(), want.to(wide).numpy(), f"result {position}")


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_arithmetic_comparisons_and_reductions(dtype):
    def function(x, y):
        binary = [operator.add, operator.mul, operator.eq, operator.lt, operator.ge, pliant.maximum, pliant.minimum]
        results = [op(x, y) for op in binary] + [pliant.where(x > y, x, y), x.view(15, -1).amax(0), x[:14].amin()]
        if dtype is not pliant.bool:
            divisor = pliant.where(y == 0, 1, y)
            results += [x - y, -x, x.abs(), x // divisor, x % divisor, x.fmod(divisor)]
        if dtype in INTEGERS:
            results += [x & y, x | y, x ^ y, ~x, x << y, x >> y, x.div(divisor, rounding_mode="trunc"), x.sum()]
        if dtype in FLOATS:
            results += [x / y, x.floor(), x.ceil(), x.round(), x.trunc(), x.sqrt(), x.copysign(y)]
        return results

    assert_compiles_exactly(function, *all_pairs(dtype))


@pytest.mark.parametrize("source", REAL + COMPLEX, ids=str)
def test_conversions(source):
    def function(any_values, small_values):
        # A float that an integer dtype cannot hold has no defined conversion.
        return [
            (small_values if target in INTEGERS and source.is_inexact else any_values).to(target)
            for target in REAL + COMPLEX
        ]

    assert_compiles_exactly(function, edge_values(source), pliant.tensor([0.0, 0.9, 1.5, 100.7, -0.9]).to(source))


@pytest.mark.parametrize("dtype", REAL + COMPLEX, ids=str)
def test_moving_elements(dtype):
    def function(x, index):
        written = x.clone()
        written[1::2, 1] = x[0, 0]
        return [
            x.t().clone(),
            x[index],
            x[:, 1].flip(0),
            written,
            x.index_add(0, index, x[index]),
            pliant.cat([x, x], 1),
        ]

    values = pliant.arange(63).reshape(21, 3).remainder(5).to(dtype)
    assert_compiles_exactly(function, values, pliant.tensor([20, 0, 3, 3, 7]))


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_complex_magnitude_and_division_do_not_overflow(dtype):
    limits = pliant.finfo(dtype.to_real())
    scales = [limits.tiny * 8, 1.0, limits.max / 8]
    x = pliant.tensor([scale * (3 + 4j) for scale in scales], dtype=dtype)
    y = pliant.tensor([scale * (2 - 1j) for scale in scales], dtype=dtype)
    magnitude, quotient = pliant.compile(lambda x, y: (x.abs(), x / y))(x, y)
    np.testing.assert_allclose(magnitude.numpy(), [5 * scale for scale in scales], rtol=4 * limits.eps)
    np.testing.assert_allclose(quotient.numpy(), list(itertools.repeat(0.4 + 2.2j, 3)), rtol=4 * limits.eps)


def test_complex_values_are_multiplied_together_by_a_scatter():
    def function(z):
        return [z.scatter_reduce(0, pliant.tensor([0, 0, 2]), z, "prod")]

    z = pliant.tensor([1 + 2j, 3 - 1j, 2j])
    assert function(z)[0].tolist() == [(1 + 2j) ** 2 * (3 - 1j), 3 - 1j, -4]
    assert_compiles_exactly(function, z)
