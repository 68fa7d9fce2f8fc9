"""A large eager reduction makes no array as long as its input in a wider dtype."""

import tracemalloc

import pytest

import pliant

COUNT = 2**21
REDUCTIONS = {
    "sum": (lambda x: x.sum(), 5),
    "sum of columns": (lambda x: x.view(-1, 2).sum(0)[1], 5),
    "mean": (lambda x: x.mean(dtype=pliant.float64), 5 / COUNT),
    "prod": (lambda x: x.prod(), 0),
    "count_nonzero": (lambda x: x.count_nonzero(), 1),
    "argmax": (lambda x: x.argmax(), 7),
    "max": (lambda x: x.max(0).indices, 7),
    "bincount": (lambda x: x.bincount()[5], 1),
    "nonzero": (lambda x: x.nonzero(), 7),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_peak_memory(name):
    reduce, expected = REDUCTIONS[name]
    x = pliant.zeros(COUNT, dtype=pliant.int8)
    x[7] = 5
    assert reduce(x).item() == expected
    tracemalloc.start()
    try:
        reduce(x)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * COUNT
    finally:
        tracemalloc.stop()


def test_gradients_of_large_calls_reach_the_chosen_elements():
    x = pliant.zeros(4, COUNT // 4, dtype=pliant.float16)
    x[:, 9] = 1
    values, indices = x.requires_grad_().max(1)
    (values.sum() + x.amax() + x.norm()).backward()
    assert indices.tolist() == [9] * 4 and x.grad[:, 9].tolist() == [1.75] * 4 and x.grad.sum() == 7
