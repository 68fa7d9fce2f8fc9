"""Sizes that depend on data: they behave like ints, keep sound bounds, and cost no further compile."""

import operator

import numpy as np
import pytest
from capture.agreement import agrees, assert_same

import pliant

COUNTS = (3, 0, 1, 6, 2)


def mask_with(count, shape=(3, 2), seed=0):
    size = int(np.prod(shape))
    return pliant.from_numpy(np.random.default_rng([seed, count]).permutation(size).reshape(shape) < count)


def on_every_count(function, compiles=1):
    agrees(function, [(mask_with(count),) for count in COUNTS], compiles)


def compiled_call(function, *arguments):
    return pliant.compile(function, fullgraph=True)(*arguments)


def test_a_shape_prints_its_numbers_and_sizes_are_ints():
    def describe(mask):
        rows = mask.nonzero()
        shapes = [str(x.shape) for x in (rows, rows.t(), rows.unsqueeze(0), rows.float().abs(), rows.clone().fill_(1))]
        return shapes, type(rows.shape[1]), isinstance(rows.shape[0], int)

    expected = ["(4, 2)", "(2, 4)", "(1, 4, 2)", "(4, 2)", "(4, 2)"]
    assert compiled_call(describe, mask_with(4, (10, 2))) == (expected, int, True)


def test_the_bound_shows_in_the_printed_graph():
    compiled = pliant.compile(lambda mask: pliant.ones(1).expand(mask.nonzero().shape[0]))
    assert "u0" in (report := str(compiled.explain(mask_with(4)))) and "<=" in report


def test_ops_keep_the_size_and_the_values():
    def function(mask):
        rows = mask.nonzero()
        picked = pliant.arange(6.0).view(3, 2).masked_select(mask)
        blank = pliant.empty(rows.shape)
        return (
            rows,
            rows.float(),
            rows.t(),
            rows.unsqueeze(0),
            (-rows).abs(),
            rows.clone().fill_(7),
            picked,
            blank.zero_(),
        )

    on_every_count(function)


def test_a_size_in_expand_and_in_factories():
    def function(mask):
        n, one = mask.nonzero().shape[0], pliant.ones(1, 1)
        expanded = one.expand(n, 3), one.expand((2, n)), one.expand(n, 1, 1), one.expand(n, n), one.expand(n + 2, 1)
        values = pliant.arange(6.0) ** 2
        return *expanded, pliant.zeros(n, 2), pliant.arange(n), values[:n], values[n - 2 :], values.topk(n), values * n

    on_every_count(function)


def test_arithmetic_and_comparison_of_sizes():
    def function(mask):
        n, m = mask.nonzero().shape[0], (~mask).nonzero().shape[0] + 1
        comparisons = n >= 2, n > 2, n < 2, n != 2, n == m, n == mask.nonzero().shape[0]
        numbers = n + 2, n - 2, n % 2, n % m, n * m, n // m, n / 2, pliant.sym_max(n, 2), pliant.sym_min(n, 2)
        return *comparisons, *numbers

    on_every_count(function)


def test_reading_one_size_twice_gives_one_symbol():
    def function(mask):
        rows = mask.nonzero()
        return rows.shape[0] == rows.shape[0], rows.shape[0] == mask.nonzero().shape[0]

    assert all(answer is True for answer in compiled_call(function, mask_with(2)))


def test_bounds_of_arithmetic_on_sizes():
    def bounds(mask):
        n = mask.nonzero().shape[0]
        return [pliant.upper_bound(size) for size in (n, n + 2, n - 2, n % 2, 3 * n, n // 3, pliant.sym_min(n, 4))]

    assert pliant.compile(bounds)(mask_with(1, (10,))) == [10, 12, 8, 1, 30, 3, 4]


def test_bounds_hold_when_both_operands_depend_on_data():
    def function(first, second):
        n, m = first.nonzero().shape[0], second.nonzero().shape[0] + 1
        sizes = [combine(n, m) for combine in (operator.sub, operator.mod, operator.floordiv, operator.mul)]
        return [(size, pliant.upper_bound(size)) for size in (*sizes, 7 - n, abs(n - m))]

    compiled = pliant.compile(function)
    for left in range(7):
        for right in range(7):
            assert all(size <= bound for size, bound in compiled(mask_with(left), mask_with(right)))
    assert compiled.compile_count == 1


def test_bounds_of_the_ops_follow_the_input():
    def bounds(x):
        results = x.unique(), x.unique_consecutive(dim=0), x.masked_select(x[0] > 0), x.flatten().byte().bincount()
        return [pliant.upper_bound(result.shape[0]) for result in results]

    compiled = pliant.compile(bounds)
    assert [compiled(pliant.ones(rows, 3, dtype=pliant.int64)) for rows in (2, 5)] == [[6, 2, 6, 256], [15, 5, 15, 256]]
    assert compiled.compile_count == 1


def test_a_size_without_a_bound_says_so():
    with pytest.raises(RuntimeError, match="nothing bounds"):
        pliant.compile(lambda x: pliant.upper_bound(pliant.repeat_interleave(x).shape[0])).explain(
            pliant.tensor([1, 2])
        )


@pytest.mark.parametrize(
    ("function", "valid", "invalid"),
    [
        (lambda rows: pliant.arange(4).view(rows.shape), 2, 3),
        (lambda rows: rows.view(4), 2, 1),
        (lambda rows: rows + pliant.ones(2, 2), 2, 3),
        (lambda rows: pliant.ones(2, 2) - rows, 2, 0),
    ],
    ids=["static_as_dynamic", "dynamic_as_static", "add_static", "subtract_from_static"],
)
def test_meeting_a_static_size_works_exactly_when_it_does_in_eager(function, valid, invalid):
    compiled = pliant.compile(lambda mask: function(mask.nonzero()))
    assert_same(compiled(mask_with(valid)), function(mask_with(valid).nonzero()))
    with pytest.raises(RuntimeError):
        compiled(mask_with(invalid))
    assert_same(compiled(mask_with(valid, seed=1)), function(mask_with(valid, seed=1).nonzero()))


def test_views_and_broadcasts_of_a_dynamic_size():
    def function(mask):
        rows, row = mask.nonzero(), pliant.tensor([[10, 20]])
        n = rows.shape[0]
        return rows.view(2, n), rows.view(2 * n), rows.view(-1), rows + row, row - rows

    on_every_count(function)


def test_two_data_dependent_sizes_broadcast_as_in_eager():
    def function(first, second):
        return first.nonzero() + second.nonzero(), first.nonzero() - second.nonzero()

    equal = [(mask_with(count), mask_with(count, seed=1)) for count in COUNTS]
    agrees(function, equal)
    agrees(function, [*equal, (mask_with(1), mask_with(4)), (mask_with(1), mask_with(0))], compiles=2)
    compiled = pliant.compile(function)
    compiled(*equal[0])
    with pytest.raises(RuntimeError, match="broadcast"):
        compiled(mask_with(2), mask_with(3))


def test_squeeze_of_a_size_that_may_be_one_follows_eager():
    on_every_count(lambda mask: mask.nonzero().squeeze(), compiles=2)
    on_every_count(lambda mask: mask.flatten().nonzero().squeeze(1))


def test_values_as_sizes_slice_bounds_and_split_lengths():
    def function(x, lengths):
        first = lengths[0].item()
        return x[first:], x.new_ones(first), *x.split(lengths.tolist()), *x.tensor_split(lengths.cumsum(0))

    agrees(
        function, [(pliant.arange(float(sum(lengths))), pliant.tensor(lengths)) for lengths in ([2, 3], [0, 1], [4, 0])]
    )


def test_mask_reads_and_writes_with_gradients():
    def function(x, mask):
        y = x.clone()
        y[mask] = x[mask].softmax(0)
        z = y.masked_scatter(~mask, x.flip(0)).repeat_interleave(mask.sum(1), 0)
        return z, pliant.autograd.grad(z.square().sum(), x)[0]

    agrees(function, [(pliant.linspace(-1, 2, 6).view(3, 2).requires_grad_(), mask_with(count)) for count in COUNTS])


def test_a_size_still_broadcasts_after_a_later_guard_has_renamed_it():
    def function(x):
        shorter = x[:-1]
        return (shorter[:-1] @ shorter.t())[:-1] * shorter

    x = pliant.arange(12.0).reshape(4, 3)
    assert pliant.compile(function)(x).tolist() == function(x).tolist()
