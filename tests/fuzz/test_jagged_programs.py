import pytest
from fuzz.jagged_programs import compare

import pliant


@pytest.mark.parametrize("seed", range(40))
def test_each_row_gets_what_it_would_get_alone(seed):
    counts = compare(seed, compiles=seed % 8 == 0)
    assert counts["agree"] + counts["refused"] > 0


def test_the_features_of_a_single_row_are_not_taken_for_its_batch():
    x = pliant.jagged.from_list([pliant.arange(12.0).view(3, 4)])
    assert (x.topk(1, 1)[0] / x.shape[1]).flatten().tolist() == pytest.approx([8 / 3, 3, 10 / 3, 11 / 3])


def per_row_after_a_branch(x, weight):
    j = x.shape[1]
    pooled = x.sum(1) if j > 1 else weight * j
    return pooled / j


def per_row_after_a_loop(x, weight):
    pooled = x.sum(1)
    for row in weight:
        pooled = pooled * row
    return pooled / x.shape[1]


def made_in_each_arm(x, weight):
    j = x.shape[1]
    square = pliant.eye(j) if j == 1 else pliant.ones(j, j).tril()
    return square[None] * pliant.ones(x.shape[0], 1, 1)


@pytest.mark.parametrize("function", [per_row_after_a_branch, per_row_after_a_loop, made_in_each_arm])
def test_rows_stay_rows_through_captured_control_flow(function):
    x, weight = pliant.jagged.from_list([pliant.randn(n, 3) for n in (2, 4, 3)]), pliant.randn(3, 3)
    pliant.testing.assert_close(pliant.compile(function)(x, weight).unbind(), function(x, weight).unbind())


def test_as_many_entries_as_rows_are_not_taken_for_the_batch():
    x = pliant.jagged.from_list([pliant.ones(2, 4), pliant.ones(0, 4)])
    assert x[..., : x.shape[1]].cumsum(-1).unbind()[0].tolist() == [[1, 2], [1, 2]]
