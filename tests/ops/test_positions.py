"""Bad input to the rearranging, indexing, sorting and windowed ops, and the corners that the op table cannot reach."""

import math

import pytest
import torch

import pliant
from pliant.testing import assert_close, check_op

NAN = math.nan

# Each takes the library, a float matrix [3, 4], and the int64 vector [0, 5].
BAD_CALLS = {
    "gather out of range": lambda T, x, i: x.gather(1, i[None]),
    "gather negative": lambda T, x, i: x.gather(1, -i[None].clamp(max=1)),
    "gather with a larger index": lambda T, x, i: x.gather(1, i[:1].expand(4, 1)),
    "gather with another rank": lambda T, x, i: x.gather(0, i[:1]),
    "gather with floats": lambda T, x, i: x.gather(0, x * 0),
    "take": lambda T, x, i: x.take(i * 3),
    "index_select out of range": lambda T, x, i: x.index_select(0, i),
    "index_select with a matrix": lambda T, x, i: x.index_select(0, i[None] * 0),
    "index_add with a short source": lambda T, x, i: x.index_add(0, i * 0, x[:1]),
    "index_copy": lambda T, x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda T, x, i: x.index_fill(0, i, 1.0),
    "index_put": lambda T, x, i: x.index_put((i,), x[0]),
    "scatter out of range": lambda T, x, i: x.scatter(1, i[None], x),
    "scatter with a short source": lambda T, x, i: x.scatter(1, i[None] * 0, x[:, :1]),
    "scatter with another dtype": lambda T, x, i: x.scatter(1, i[None] * 0, x.double()),
    "scatter_reduce": lambda T, x, i: x.scatter_reduce(1, i[None] * 0, x, "median"),
    "masked_scatter": lambda T, x, i: x.masked_scatter(x == x, x[0]),
    "masked_select": lambda T, x, i: x.masked_select(x),
    "bincount": lambda T, x, i: (-i).bincount(),
    "repeat_interleave negative": lambda T, x, i: x[:2].repeat_interleave(i - 1, 0),
    "repeat_interleave with too few": lambda T, x, i: x.repeat_interleave(i, 0),
    "repeat_interleave output_size": lambda T, x, i: x[:2].repeat_interleave(i, 0, output_size=9),
    "topk": lambda T, x, i: x.topk(5),
    "kthvalue": lambda T, x, i: x.kthvalue(0),
    "median": lambda T, x, i: x[:0].median(0),
    "searchsorted": lambda T, x, i: T.searchsorted(x, x[:2]),
    "sorter": lambda T, x, i: T.searchsorted(x[0, :2], x, sorter=i),
    "flip": lambda T, x, i: x.flip(0, 0),
    "movedim": lambda T, x, i: x.movedim((0, 1), (1, 1)),
    "repeat": lambda T, x, i: x.repeat(2),
    "roll": lambda T, x, i: x.roll((1, 2), 0),
    "unfold": lambda T, x, i: x.unfold(0, 4, 1),
    "tril": lambda T, x, i: i.tril(),
    "diagonal": lambda T, x, i: x.diagonal(0, 1, -1),
    "conv with other channels": lambda T, x, i: T.nn.functional.conv1d(x, x[None, :2]),
    "conv with a large kernel": lambda T, x, i: T.nn.functional.conv1d(x[:, :3], x[None]),
    "conv with a zero stride": lambda T, x, i: T.nn.functional.conv1d(x, x[None], stride=0),
    "conv with a long bias": lambda T, x, i: T.nn.functional.conv1d(x, x[None], x[0]),
    "conv with odd groups": lambda T, x, i: T.nn.functional.conv1d(x, x[:2, None], groups=3),
    "conv_transpose": lambda T, x, i: T.nn.functional.conv_transpose1d(x, x[:, None], output_padding=1),
    "fold": lambda T, x, i: T.nn.functional.fold(x, (3, 3), (3, 1)),
    "pool with much padding": lambda T, x, i: T.nn.functional.max_pool1d(x, 2, padding=2),
    "pool with a large kernel": lambda T, x, i: T.nn.functional.avg_pool2d(x[None], 4),
    "fractional pool": lambda T, x, i: T.nn.functional.fractional_max_pool2d(x[None], 2, (3, 3)),
    "unpool": lambda T, x, i: T.nn.functional.max_unpool1d(x[:1, :2], i[None], 2),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_input_raises_what_pytorch_raises(name):
    def run(T, wrap=lambda function: function):
        return wrap(lambda x, i: BAD_CALLS[name](T, x, i))(T.arange(12.0).view(3, 4), T.tensor([0, 5]))

    with pytest.raises((RuntimeError, IndexError)) as expected:
        run(torch)
    with pytest.raises(expected.type):
        run(pliant)
    with pytest.raises(expected.type):
        run(pliant, pliant.compile)


def test_sums_of_repeats_that_overflow_raise():
    with pytest.raises(RuntimeError, match="64 bits"):
        pliant.repeat_interleave(pliant.tensor([2**63 - 1, 2**63 - 1, 4]))


@pytest.mark.parametrize("wrap", [lambda function: function, pliant.compile], ids=["eager", "compiled"])
def test_nan_is_largest_and_equal_to_nothing(wrap):
    def function(T, x):
        ordered = x.sort().values
        places = T.searchsorted(ordered[:3], x), T.isin(x, x)
        return ordered, x.topk(3).values, x.median(), x.nanmedian(), *x.median(0), x.unique(), *places

    values = [2.0, NAN, -1.0, NAN, math.inf]
    results = wrap(lambda x: function(pliant, x))(pliant.tensor(values))
    for got, want in zip(results, function(torch, torch.tensor(values)), strict=True):
        assert_close(got.numpy(), want.numpy(), equal_nan=True)


def test_equal_medians_share_the_gradient():
    x = pliant.tensor([1.0, 5.0, 5.0, 9.0], requires_grad=True)
    x.median().backward()
    assert x.grad.tolist() == [0, 0.5, 0.5, 0]


def test_unpooling_gives_no_gradient_to_an_overwritten_element():
    indices = pliant.tensor([[1, 1, 3]])
    check_op(lambda x: pliant.nn.functional.max_unpool1d(x, indices, 2, 1), (pliant.rand(1, 3).double(),), modes=())


def test_fractional_windows_are_random_and_cover_the_input():
    x = pliant.arange(49.0).view(1, 7, 7).expand(200, 7, 7)
    pooled = pliant.nn.functional.fractional_max_pool2d(x, 2, output_ratio=0.5)
    assert pooled[:, 0, 0].unique().tolist() == [8] and pooled[:, 2, 2].unique().tolist() == [48]
    assert pooled[:, 1, 1].unique().tolist() == [24, 25, 31, 32]


def test_a_change_of_shape_in_place_keeps_earlier_views_and_history():
    def run(T):
        x = T.arange(6.0).view(2, 3).requires_grad_()
        y = x * 2
        row = y[1]
        assert y.t_().unsqueeze_(0) is y
        y.mul_(T.tensor([1.0, 3.0]))
        (row * row).sum().backward()
        return y.tolist(), row.tolist(), x.grad.tolist()

    assert run(pliant) == run(torch)


def test_a_change_of_shape_in_lazy_mode():
    x = pliant.zeros(2, 3)
    with pliant.lazy():
        x[0] += 1
        y = (x.t_() * 2).unsqueeze_(0)
        x[0] += 5
    assert x.tolist() == [[6, 5], [1, 0], [1, 0]] and y.tolist() == [[[2, 0]] * 3]


def test_changes_of_shape_that_are_refused():
    leaf = pliant.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        leaf.t_()
    with pliant.no_grad():
        leaf.t_()
    leaf.sum().backward()
    assert leaf.is_leaf and leaf.grad.shape == (3, 2)
    argument = pliant.ones(2)
    with pytest.warns(pliant.RecompileWarning, match=r"use unsqueeze\(\) instead"):
        pliant.compile(lambda x: x.unsqueeze_(0))(argument)
    assert argument.shape == (1, 2)
    inner = leaf * 2
    loss = inner.sin().sum()
    inner.t_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
