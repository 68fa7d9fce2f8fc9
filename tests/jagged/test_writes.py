"""Writes through the parts of a jagged tensor, products that are not finite, and draws from rows."""

import math
import weakref

import numpy as np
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


def write_to_the_whole(x):
    first, reversed_tail = x[:, :1], x[:, 1:].mT
    x.mul_(x + 1)
    return pliant.cat([first, reversed_tail.mT], 1)


def write_to_overlapping_parts(x):
    head, tail, last = x.narrow(1, 0, x.shape[1] - 1), x[:, 1:], x.select(1, -1)
    head.mul_(2)
    tail[:, :1].add_(last[:, None])
    return pliant.cat([head, tail, x], 1)


def write_out_of_sight(x):
    hidden = x[:, 1:].detach()
    with pliant.no_grad():
        x[:, :1] *= 2
        x.add_(1)
    x[:, ::2].detach().mul_(3)
    return pliant.cat([x, hidden], 1)


def write_through_other_views(x):
    windows = x.unfold(1, 1, 1)
    x.flatten(1).mul_(2)
    scores = x @ x.mT
    scores.diagonal(0, 1, 2).zero_()
    return scores @ x + windows[..., 0]


def write_after_a_change_of_shape(x):
    last = x[:, -1]
    last.unsqueeze_(1).mul_(3)
    x.add_(1)
    return x * last


def write_through_data(x):
    early = x.data
    tail, hidden = x[:, 1:], early[:, 1:]
    early.mul_(2)
    x.add_(1)
    early.add_(1)
    return tail + hidden


def lazily(function):
    def run(*arguments):
        with pliant.lazy():
            return function(*arguments)

    return run


WRITES_TO_PARTS = [add_to_tail, scale_last, write_twice]
READS_OF_PARTS = [write_to_the_whole, write_to_overlapping_parts, write_out_of_sight, write_through_other_views]
READS_OF_PARTS += [write_after_a_change_of_shape, write_through_data]


@pytest.mark.parametrize("wrap", [lambda function: function, pliant.compile, lazily], ids=["eager", "compiled", "lazy"])
@pytest.mark.parametrize("change", WRITES_TO_PARTS + READS_OF_PARTS)
def test_a_slice_and_its_whole_see_each_others_writes(change, wrap):
    def program(x):
        y = x * 1
        result = change(y)
        return y if result is None else result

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


def test_a_saved_slice_notices_a_write_to_the_whole():
    x, weight = jagged.from_list([[1.0, 2.0], [3.0]]), pliant.ones(1, requires_grad=True)
    loss = (x[:, 1:].detach() * weight).sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_slice_leaves_nothing_behind():
    x = jagged.from_list([[1.0, 2.0], [3.0]])
    part = x[1:]
    x += 1
    assert part.tolist() == [[4]]
    del part
    assert not x.values()._storage.on_write


def test_a_detached_slice_lets_go_of_the_tape():
    weight = pliant.ones(1, requires_grad=True)
    hidden = (jagged.from_list([[0.0, 0.0], [0.0]]) * weight).exp()
    saved, whole = weakref.ref(hidden.values()._data), hidden * weight
    last, whole = whole[:, -1].detach(), whole.detach()
    del hidden
    assert saved() is None
    whole += 1
    assert last.tolist() == [2, 2]
    last += 1
    assert whole.tolist() == [[2, 3], [3]]


@pytest.mark.parametrize(
    "part", [lambda x: x.unfold(1, 2, 1), lambda x: pliant.ones(9)[: x.shape[1]], lambda x: x.mT.flatten(1)]
)
def test_a_write_without_one_meaning_is_refused(part):
    with pytest.raises(RuntimeError, match=r"clone\(\)"):
        part(jagged.from_lengths(pliant.ones(5, 2), [3, 2])).add_(1)


def test_a_compiled_write_reaches_the_slices_and_wholes_outside():
    x = jagged.from_list([[1.0, 2.0], [3.0, 4.0]])
    tail = x[:, 1:]
    increment = pliant.compile(lambda x: x.add_(1))
    increment(tail)
    increment(x)
    pliant.compile(lambda: x.mul_(2))()
    assert (x.tolist(), tail.tolist(), increment.compile_count) == ([[4, 8], [8, 12]], [[8], [12]], 1)
    with pytest.warns(pliant.RecompileWarning, match="jagged"):
        assert pliant.compile(lambda x, tail: x.zero_().sum() + tail.sum())(x, tail) == 0


def test_a_slice_that_a_compiled_function_returns_is_still_a_part():
    x = jagged.from_list([[1.0, 2.0], [3.0, 4.0]])
    last, (doubled, head) = pliant.compile(lambda x: (x[:, -1], (y := x * 2, y[:, :1])))(x)
    x += 1
    head.data.zero_()
    assert (last.tolist(), doubled.tolist()) == ([3, 5], [[0, 4], [0, 8]])


def test_a_captured_branch_does_not_lose_a_write_between_a_slice_and_its_whole():
    def read_after(x, flag):
        tail = x[:, 1:]
        pliant.cond(flag, lambda: x.add_(1).sum(), x.sum)
        return tail.sum(1)

    def read_inside(x, flag):
        tail = x[:, 1:]
        return pliant.cond(flag, lambda: x.add_(1).sum() + tail.sum(), x.sum)

    def write_to_result(x, flag):
        pliant.cond(flag, lambda: x[:, 0], lambda: x[:, -1]).zero_()

    assert pliant.compile(read_after)(jagged.from_list([[1.0, 2.0]]), pliant.tensor(True)).tolist() == [3]
    x = jagged.from_list([[1.0, 2.0]])
    with pytest.raises(RuntimeError, match="captured branch"):
        pliant.compile(read_inside)(x, pliant.tensor(True))
    with pytest.warns(pliant.RecompileWarning, match="captured branch"):
        pliant.compile(write_to_result)(x, pliant.tensor(True))
    assert x.tolist() == [[0, 2]]


@MODES
def test_contiguous_copies_what_is_transposed(wrap):
    x = jagged.from_lengths(pliant.ones(3, 2), [2, 1])
    wrap(lambda x: (x.mT.contiguous().add_(1), x.contiguous().mul_(5)))(x)
    assert x.values().unique().tolist() == [5]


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


def test_a_dense_tensor_expanded_along_j_is_a_view():
    x, y = jagged.from_list([[1.0, 2.0], [3.0]]), pliant.tensor([[5.0], [6.0]])
    spread = y.expand_as(x)
    y += 1
    assert spread.tolist() == [[6, 6], [7]]
    with pytest.raises(RuntimeError, match=r"clone\(\)"):
        spread[:, :1] *= 2


@MODES
@pytest.mark.parametrize("size", [1, 5000])
def test_a_slice_sees_numpy_write_to_the_whole(wrap, size):
    buffer = np.zeros((5, size), np.float32)
    x = jagged.from_lengths(pliant.from_numpy(buffer), [3, 2])
    tail, last, total = x[:, 1:].mT, x[:, 1:][:, -1], wrap(lambda x: x.sum())
    for value in (1, 2):
        buffer[:] = value
        assert (total(tail).item(), total(last).item()) == (3 * value * size, 2 * value * size)


def test_numpy_writes_pass_both_ways_and_none_is_lost():
    x = jagged.from_list([[1.0, 2.0, 3.0], [4.0, 5.0]])
    tail, last = x[:, 1:], x[:, -1]
    x.values().numpy()[1] = 20
    assert tail.tolist() == [[20, 3], [5]]
    last.numpy()[0] = 30
    x.values().numpy()[4] = 50
    assert (tail.tolist(), last.tolist()) == ([[20, 30], [50]], [30, 50])
    array = tail.values().numpy()
    array[0] = 7
    x += 1
    assert (x.tolist(), array.tolist()) == ([[2, 8, 31], [5, 51]], [8, 31, 51])
    last.numpy()[1] = 0
    del last
    assert x.tolist() == [[2, 8, 31], [5, 0]]
    assert not x.unfold(1, 1, 1).values().numpy().flags.writeable


def test_a_slice_of_a_slice_lets_go_of_the_first():
    whole = x = jagged.from_lengths(pliant.zeros(9), [4, 5])
    x = x[:, 1:]
    first = weakref.ref(x.values()._data), weakref.ref(x.shape[1].level)
    x = x[:, 1:][:, 1:]
    assert [reference() for reference in first] == [None, None]
    x += 1
    assert whole.tolist() == [[0, 0, 0, 1], [0, 0, 0, 1, 1]]


def test_a_view_from_no_grad_has_no_history_although_it_only_relabels_axes():
    x = jagged.from_lengths(pliant.ones(3, 2, requires_grad=True), [1, 2])
    with pliant.no_grad():
        transposed = x.transpose(1, 2)
    assert not transposed.requires_grad and x.transpose(1, 2).requires_grad


@MODES
@pytest.mark.parametrize("writes_to_slice", [True, False])
def test_a_slice_and_its_whole_share_the_history_of_a_write_in_a_branch(writes_to_slice, wrap):
    def function(values, lengths):
        x = jagged.from_lengths(values.clone(), lengths)
        tail = x[:, 1:]
        written, other = (tail, x) if writes_to_slice else (x, tail)
        if values.sum() > 0:
            written.mul_(3)
        return other.sum()

    values = pliant.ones(3, requires_grad=True)
    wrap(function)(values, pliant.tensor([1, 2])).backward()
    assert values.grad.tolist() == ([1, 1, 3] if writes_to_slice else [0, 0, 3])


def test_a_branch_that_fails_halfway_into_the_graph_does_not_write_twice():
    def function(x, table):
        part = table[:, : x.shape[1]]
        if not x.shape[1]:
            part[:, 1:] += 1
        else:
            x.mul_(2)

    x = jagged.from_lengths(pliant.ones(3), [1, 2])
    pliant.compile(function)(x, pliant.ones(2, 4))
    assert x.values().tolist() == [2, 2, 2]
