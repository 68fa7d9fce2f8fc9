"""Writes through the parts of a jagged tensor, products that are not finite, and draws from rows."""

import math

import pytest

import pliant
from pliant import jagged
from pliant.testing import assert_close

MODES = pytest.mark.parametrize("wrap", [lambda function: function, pliant.compile], ids=["eager", "compiled"])


def add_to_tail(x):
    x[:, 1:] += 1


def scale_last(x):
    x[:, -1] *= 3


def write_twice(x):
    part = x[:, ::2, 1:]
    part.mul_(2)
    part[:, :1].sub_(5)


@MODES
@pytest.mark.parametrize("change", [add_to_tail, scale_last, write_twice])
def test_a_write_to_a_slice_reaches_the_whole(change, wrap):
    def program(x):
        y = x * 1
        change(y)
        return y

    values = pliant.arange(12.0).view(6, 2).requires_grad_()
    actual = wrap(program)(jagged.from_lengths(values, [3, 1, 2])).values()
    expected = pliant.cat([program(row[None])[0] for row in values.split([3, 1, 2])])
    assert_close(actual, expected)
    assert_close(*(pliant.autograd.grad(y.square().sum(), values)[0] for y in (actual, expected)))


@MODES
def test_a_write_to_a_slice_reaches_an_argument(wrap):
    x = jagged.from_list([[1.0, 2.0], [], [3.0]])
    wrap(add_to_tail)(x)
    assert x.tolist() == [[1, 3], [], [3]]


def test_a_slice_that_is_out_of_date_cannot_be_written():
    x = jagged.from_list([[1.0, 2.0], [3.0]])
    part = x[:, 1:]
    x += 1
    with pytest.raises(RuntimeError, match="is a copy"):
        part += 1


def test_a_compiled_write_to_a_slice_that_is_passed_reaches_the_whole():
    x = jagged.from_list([[1.0, 2.0], [3.0, 4.0]])
    compiled = pliant.compile(lambda part: part.add_(1))
    compiled(x[:, 1:].clone())
    with pytest.warns(pliant.capture.RecompileWarning, match="jagged"):
        compiled(x[:, 1:])
    assert x.tolist() == [[1, 3], [3, 5]]


@MODES
def test_multinomial_draws_from_each_row(wrap):
    draw = wrap(lambda weights: pliant.multinomial(weights, 1))
    assert draw(jagged.from_list([[0.0, 0.0, 2.0], [1.0], [0.0, 5.0]])).tolist() == [[2], [0], [1]]


@MODES
def test_zero_times_what_is_not_finite_is_nan(wrap):
    rows = [[math.nan, 0.0, 2.0], [0.0, math.inf, 1.0], [math.inf, 2.0, 0.0], [2.0, 0.0], []]
    running, whole = wrap(lambda x: (x.cumprod(1), x.prod(1)))(jagged.from_list(rows))
    assert_close(running.values(), pliant.cat([pliant.tensor(row).cumprod(0) for row in rows]), equal_nan=True)
    assert_close(whole, pliant.stack([pliant.tensor(row).prod() for row in rows]), equal_nan=True)
