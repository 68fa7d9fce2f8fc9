"""`j` as a number and in branches, and which axis of a tensor is the batch."""

import math
import pickle
import tracemalloc

import pytest

import pliant
import pliant.nn.functional as F
from pliant import jagged
from pliant.testing import assert_close

MODES = pytest.mark.parametrize("wrap", [lambda function: function, pliant.compile], ids=["eager", "compiled"])
W = pliant.arange(9.0).view(3, 3) / 9


def batch(*lengths):
    return jagged.from_lengths(pliant.arange(3.0 * sum(lengths)).view(-1, 3).sin(), lengths)


def check(function, x, engine=None):
    for actual, row in zip((engine or function)(x).unbind(), x.unbind(), strict=True):
        assert_close(actual, function(row[None])[0])


SPELLINGS = {
    "mean by hand": lambda x, B, j: x.sum(1) / j,
    "after a layer": lambda x, B, j: F.layer_norm(F.linear(x.sum(1), W), (3,)).cumsum(1).flip(1).sort()[0] / j,
    "a vector": lambda x, B, j: x.sum((1, 2)) / j**0.5,
    "batch last": lambda x, B, j: (x.sum(1).T / j).T,
    "merged and split": lambda x, B, j: (x.mT @ x).flatten(0, 1).tanh().unflatten(0, (-1, x.size(2))) / j,
    "whatever fits": lambda x, B, j: x.sum(1).view(-1, 1, 3) / j,
    "flat and back": lambda x, B, j: x.sum(1).view(-1).view(-1, 3) / j,
    "transposed in place": lambda x, B, j: (x.amax(1).t_() * j).T,
    "made from the size": lambda x, B, j: pliant.zeros(B, 3) + j,
    "repeated for each row": lambda x, B, j: W[:1].repeat(B, 1) / j,
    "expanded for each row": lambda x, B, j: W[:1].expand(B, -1) * j,
    "weight over j": lambda x, B, j: x @ (W / j),
    "vector over j": lambda x, B, j: x * (W[0] / j),
    "identity over j": lambda x, B, j: x.mT @ x + pliant.eye(3) / j,
    "n by j": lambda x, B, j: x * pliant.ones(3, j).sum(),
    "mask for n queries": lambda x, B, j: F.scaled_dot_product_attention(W, x, x, pliant.ones(3, j).tril() > 0),
    "scale for each row": lambda x, B, j: F.scaled_dot_product_attention(x, x, x, scale=1 / j),
    "pooled by a table": lambda x, B, j: x.sum(1) @ W.repeat(2, 1)[:j].T,
    "pooled and sliced": lambda x, B, j: x.sum(1)[:, :j],
    "pooled and expanded": lambda x, B, j: x.sum(1)[:, None].expand(-1, j, -1),
    "two ranges": lambda x, B, j: x[pliant.arange(B)[:, None], pliant.arange(j)[None]],
    "dense operand first": lambda x, B, j: pliant.einsum("kd,bjd->bkj", W, x),
    "floats promote as numbers": lambda x, B, j: pliant.arange(j).expand(B, -1) / (j / 2),
    "powers stay integers": lambda x, B, j: (x > 0).sum(1) * j**2,
    "a condition as a number": lambda x, B, j: x * (j > 2) + ((j % 2 == 1) + 1) + pliant.sym_not(j / 2 > 1) * x,
    "rounding": lambda x, B, j: x[:, math.floor(j * 0.3) : round(j * 0.8)],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_sizes_that_coincide_change_nothing(name):
    def function(x):
        return SPELLINGS[name](x, *x.shape[:2])

    compiled = pliant.compile(function)
    for lengths in ([3, 1, 4], [2, 5], [3], [3, 3, 3]):
        check(function, batch(*lengths))
        if name in ("mean by hand", "weight over j", "merged and split", "whatever fits", "flat and back"):
            check(function, batch(*lengths), compiled)
    assert compiled.compile_count <= 1


def test_a_large_call_keeps_the_batch():
    check(lambda x: x.mean(1).softmax(1) / x.shape[1], jagged.from_lengths(pliant.rand(6, 4000), [1, 2, 3]))


@pytest.mark.parametrize("lengths", [[3, 1, 4], [2, 5]])
def test_a_plain_tensor_finds_its_batch_when_it_meets_one(lengths):
    x, y = batch(*lengths), pliant.rand(len(lengths), 3, requires_grad=True)
    scaled = y / x.shape[1]
    assert_close(x + scaled[:, None], x + (y / x.lengths()[:, None])[:, None])
    for read in (scaled.tolist, scaled.detach().numpy, scaled.sum().item, scaled.sum().backward):
        with pytest.raises(RuntimeError, match=r"use x.lengths\(\)"):
            read()


def test_the_size_of_another_batch_must_fit():
    with pytest.raises(RuntimeError, match="each of 2 rows, but meets a batch of 3"):
        batch(1, 2, 3).sum(1) / batch(1, 2).shape[1]


def test_the_batch_size_is_an_int():
    size = batch(1, 2).shape[0]
    assert (size, repr(size), type(size + 0), type(pickle.loads(pickle.dumps(size)))) == (2, "2", int, int)


CONDITIONS = [
    lambda j: j % 2,
    lambda j: j == 3,
    lambda j: j != 2,
    lambda j: not j > 2,
    lambda j: j / 2 > 1,
    lambda j: (j > 2) | (j == 0),
    lambda j: j in (1, 3),
]


@MODES
@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_branch_needs_one_answer_from_all_rows(condition, wrap):
    def function(x):
        return x * 2 if condition(x.shape[1]) else x - 1

    engine = wrap(function)
    for lengths in ([3, 3], [2], [2, 2, 2], [3]):
        check(function, batch(*lengths), engine)
    with pytest.raises(RuntimeError, match="cannot branch on a jagged size"):
        engine(batch(3, 2))


@MODES
def test_cond_takes_a_condition_on_j(wrap):
    function = wrap(lambda x: pliant.cond(x.shape[1] > 2, x.sin, x.cos))
    assert_close(function(batch(3, 4)), batch(3, 4).sin())
    assert_close(function(batch(1, 2)), batch(1, 2).cos())
    with pytest.raises(RuntimeError, match="false in row 1"):
        function(batch(3, 2))


def test_shapes_compare_by_their_lengths():
    assert batch(1, 2).shape == batch(1, 2).shape
    assert batch(1, 2).shape != batch(2, 1).shape
    assert batch(1, 2).shape[1] != batch(1, 2, 3).shape[1]


def test_an_expansion_without_a_batch_takes_no_memory_for_each_row():
    x, y = jagged.from_lengths(pliant.ones(2000, 3), [10] * 200), pliant.ones(200, 3, requires_grad=True)
    tracemalloc.start()
    (x * y[:, None].expand(-1, x.shape[1], -1)).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * x.values().numpy().nbytes
    assert y.grad.unique().tolist() == [10]


def test_the_batch_passes_through_compiled_functions():
    pool, head = pliant.compile(lambda x: x.sum(1)), pliant.compile(lambda pooled: (pooled @ W).tanh())
    divide = pliant.compile(lambda x, pooled: pooled / x.shape[1])
    for lengths in ([4], [3, 1, 4], [2, 5]):
        x = batch(*lengths)
        assert_close(divide(x, head(pool(x)[:, None])[:, 0]), (x.sum(1) @ W).tanh() / x.lengths()[:, None])
    assert (pool.compile_count, head.compile_count, divide.compile_count) == (1, 1, 1)
    assert divide(batch(3, 1, 4), W).is_nested


def test_scores_may_leave_an_arm_that_is_not_taken():
    def mix(x):
        j = x.shape[1]
        mask = pliant.ones(j, j) if j == 1 else pliant.ones(j, j).tril()
        return mask @ x

    compiled = pliant.compile(mix)
    for lengths in ([2, 3], [1, 1], [4]):
        check(mix, batch(*lengths), compiled)
    assert compiled.compile_count == 1


def test_a_length_is_the_same_after_heads_have_joined_the_batch():
    x = jagged.from_lengths(pliant.randn(5, 2, 3), [2, 3]).transpose(1, 2)
    batch, heads, length, width = x.shape
    merged = x.reshape(batch * heads, -1, width)
    scores = merged @ merged.transpose(1, 2)
    assert scores.shape == (batch * heads, length, length)
    for shape in ((batch, heads, length, merged.shape[1]), (-1, heads, *scores.shape[1:])):
        for got, row in zip(scores.view(shape).unbind(), x.unbind(), strict=True):
            assert_close(got, row @ row.transpose(1, 2))
