"""Ops keep their digits where the obvious formula would overflow or cancel."""

import itertools
import math

import numpy as np
import pytest
import scipy.special
import torch

import pliant
from pliant import special
from pliant.primitives.scans import recurrence, running_maximum, running_product, running_sum

ANALYTIC = "exp expm1 log log1p sqrt sin cos tan sinh cosh tanh sigmoid asin acos atan asinh acosh atanh"
PARTS = [sign * size for size in (0.0, 1e-30, 1e-6, 0.3, 0.9, 2.5, 30, 89, 1e20, 3e38) for sign in (1, -1)]


def test_fused_complex_functions_neither_overflow_nor_cancel():
    names = ANALYTIC.split()
    z = np.array([complex(*parts) for parts in itertools.product(PARTS, PARTS)], np.complex64)
    compiled = pliant.compile(lambda z: [getattr(z, name)() for name in names])
    for name, result in zip(names, compiled(pliant.from_numpy(z))):
        want = getattr(pliant.from_numpy(z).cdouble(), name)().numpy()
        fits = np.maximum(abs(want.real), abs(want.imag)) < np.finfo(np.float32).max
        np.testing.assert_allclose(result.numpy()[fits].astype(complex), want[fits], 2e-6, 1e-37, err_msg=name)


def test_long_sums_keep_their_digits():
    x = pliant.full((200_000, 2), 0.1)
    np.testing.assert_allclose(x.sum(0).numpy(), 20_000, rtol=1e-6)
    np.testing.assert_allclose(x.cumsum(0)[-1].numpy(), 20_000, rtol=1e-6)


def test_variance_far_from_zero():
    assert (pliant.arange(4.0) + 1e6).var().item() == pytest.approx(5 / 3)


@pytest.mark.parametrize("name", ["logsumexp", "logcumsumexp", "log_softmax", "softmax"])
def test_exponentials_of_extreme_values(name):
    rows = list(itertools.product([-math.inf, -1e30, 0.0, 1e30, math.inf], repeat=3))
    got, want = (getattr(T.tensor(rows), name)(1).numpy() for T in (pliant, torch))
    np.testing.assert_allclose(got, want, rtol=1e-6)


def test_second_derivative_of_logaddexp_at_a_tie():
    x = pliant.tensor(1.0, requires_grad=True)
    (slope,) = pliant.autograd.grad(x.logaddexp(pliant.tensor(1.0)), x, create_graph=True)
    assert (slope.item(), pliant.autograd.grad(slope, x)[0].item()) == (0.5, 0.25)


def test_native_scans_over_many_blocks_and_tasks():
    def scans(x):
        x = x.transpose(0, 2)
        results = [scan(x, reverse=way) for scan in (running_sum, running_product, running_maximum) for way in (0, 1)]
        return [*results, recurrence(x, x, reverse=False), recurrence(x, x, reverse=True)]

    compiled, rng = pliant.compile(scans), np.random.default_rng(0)
    for shape in [(600, 70, 3), (1, 50, 2000), (3, 0, 2), (2, 1, 2)]:
        x = pliant.from_numpy(rng.uniform(-1.5, 1.5, shape))
        for got, want in zip(compiled(x), scans(x)):
            np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod", "pow", "copysign", "atan2", "logaddexp"])
def test_zeros_infinities_and_nan(name):
    values = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e30, math.inf, -math.inf, math.nan]
    operands = np.array(list(itertools.product(values, values))).T.copy()
    got, want = (getattr(T, name)(*T.from_numpy(operands)).numpy() for T in (pliant, torch))
    np.testing.assert_allclose(got, want, rtol=1e-12)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_lgamma_at_its_poles_and_ends():
    assert pliant.tensor([-math.inf, -1, 0, math.inf]).lgamma().tolist() == [math.inf] * 4


def test_special_functions_keep_their_tails():
    x = np.array([-math.inf, -1e30, -100, -20.1, -19.9, -8, 0, 8, 30, math.inf])
    functions = [special.ndtr, special.log_ndtr, special.entr]
    for run in (lambda function: function, pliant.compile):
        results = run(lambda x: [function(x) for function in functions])(pliant.tensor(x))
        for function, result in zip(functions, results):
            np.testing.assert_allclose(result.numpy(), getattr(scipy.special, function.__name__)(x), rtol=1e-12)


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
@pytest.mark.parametrize(
    ("dtype", "exponents"), [("float32", (-120, -80, 80, 125)), ("float64", (-1000, -600, 600, 1020))]
)
def test_deviations_and_norms_scale_with_their_input(run, dtype, exponents):
    measures = run(lambda x: pliant.stack([x.std(), pliant.std_mean(x)[0], x.norm(), x.norm(5), x.norm(-3)]))

    def with_gradient(exponent):
        x = pliant.from_numpy(np.ldexp(np.array([1.5, -0.25, 3, 2], dtype), exponent)).requires_grad_()
        results = measures(x)
        return np.ldexp(results.detach().numpy(), -exponent), pliant.autograd.grad(results.sum(), x)[0].numpy()

    for exponent in exponents:
        for got, want in zip(with_gradient(exponent), with_gradient(0)):
            np.testing.assert_allclose(got, want, rtol=8 * np.finfo(dtype).eps)


def test_a_variance_that_fits_is_finite():
    x = pliant.tensor([1.5e19, -1.5e19] * 8)
    assert x.var(correction=0).item() == pytest.approx(2.25e38)
    assert pliant.var_mean(pliant.full((4,), 3e38)) == (0, pliant.tensor(3e38))
    assert pliant.corrcoef(pliant.stack([x, x * -1e-44]))[0, 1] == -1


def test_ldexp_reaches_results_whose_power_of_two_is_out_of_range():
    x, exponents = np.array([1e-300, 1e300, 0, 3]), np.array([2000, -2000, 5000, -1074])
    np.testing.assert_array_equal(pliant.ldexp(pliant.tensor(x), pliant.tensor(exponents)), np.ldexp(x, exponents))
