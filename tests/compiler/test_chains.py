"""Hand-written attention, compiled to chains, against the same code uncompiled.

Each formula runs on dense or on jagged rows. With `EVERY_CHAIN=1` it runs on both, in both precisions, and so on.
"""

import itertools
import math
import os

import numpy as np
import pytest
from backend.native import HOST, TARGETS

import pliant
from pliant.backends.cpu import executable
from pliant.compiler import kernel_ir as ir
from pliant.compiler.contraction import Contraction
from pliant.nn import functional as F

HEADS, SIZE, BUCKETS = 3, 20, 16


def softmax_of(masked):
    return lambda s, i, j, **rest: masked(s, i, j, **rest).softmax(-1)


def hide(scores, allowed, fill=-math.inf):
    return scores.masked_fill(~allowed, fill)


def hstu(s, i, j, table, times, **_):
    table = table.view(BUCKETS)
    gap = (times[:, :, None] - times[:, None, :]).abs().clamp(min=1)
    bias = table[(i - j).clamp(0, BUCKETS - 1)] + table[(gap.float().log() / 0.7).long().clamp(max=BUCKETS - 1)]
    return F.silu(s + bias[:, None]) / 32 * (i >= j)


def by_hand(s, i, j, **_):
    weights = (s - s.amax(-1, keepdim=True).detach()).exp() * (j <= i)
    return weights / (weights.sum(-1, keepdim=True) + 0.5)


def with_sinks(s, i, j, slopes, **_):
    weights = hide(s, j <= i).sigmoid()
    return weights / (weights.sum(-1, keepdim=True) + slopes[:, None, None].exp())


def counted(s, i, j, **_):
    is_kept = (s > 0) & (j <= i)
    return s.where(is_kept, 0).where(is_kept.any(-1, keepdim=True), 1) / (1 + is_kept.sum(-1, keepdim=True))


def shared_by_heads(s, i, j, **_):
    near = ((i - j).to(s.dtype) / 7).cos()
    return (s * near + (near + 2).log()).softmax(-1) * near


# Each gives the weights from the scores, the two positions and some more tensors. The flag says that it has a band.
FORMULAS = {
    "plain": (lambda s, i, j, **_: s.softmax(-1), False),
    "window": (softmax_of(lambda s, i, j, **_: hide(s, (i - j >= 0) & (i - j < 9))), True),
    "alibi": (softmax_of(lambda s, i, j, slopes, **_: hide(s - slopes[:, None, None] * (i - j), i >= j)), True),
    "hstu": (hstu, True),
    "softcap both ways": (softmax_of(lambda s, i, j, **_: hide(5 * (s / 5).tanh(), (i - j).abs() <= 30)), True),
    "blind first row": (softmax_of(lambda s, i, j, **_: hide(s, j < i)), True),
    "finite fill": (softmax_of(lambda s, i, j, **_: hide(s, j < i, -1e4)), True),
    "blocks": (softmax_of(lambda s, i, j, **_: hide(s, i // 16 == j // 16)), True),
    "added mask": (softmax_of(lambda s, i, j, **_: s + pliant.where(j > i, -math.inf, 0.0).to(s.dtype)), True),
    "documents": (
        softmax_of(lambda s, i, j, times, **_: hide(s, times[:, None, :, None] // 99 == times[:, None, None] // 99)),
        False,
    ),
    "prefix": (softmax_of(lambda s, i, j, **_: hide(s, (j <= i) | (j < 5))), True),
    "suffix": (softmax_of(lambda s, i, j, **_: hide(s, (j >= i + 3) | (j > 90))), True),
    "window and first keys": (softmax_of(lambda s, i, j, **_: hide(s, ((i - j).abs() < 9) | (j < 2))), True),
    "either side": (softmax_of(lambda s, i, j, **_: hide(s, (j < i - 20) | (j >= i))), False),
    "sinks": (with_sinks, True),
    "counted": (counted, False),
    "shared by heads": (shared_by_heads, False),
    "by hand": (by_hand, False),
    "nan behind the mask": (lambda s, i, j, **_: s * (i - j + 40).to(s.dtype).sqrt() * (i >= j), False),
    "squared relu": (lambda s, i, j, slopes, **_: (s * slopes.sum()).relu().square().tril(), True),
}
LENGTHS = {
    "dense": [[5, 5], [0, 0], [1], [70, 70, 70], [300], []],
    "jagged": [[5, 3], [0, 1, 0], [1], [17, 0, 130, 64, 2], [300, 33], [0]],
}


def attention(weigh, layout, sweeps=2):
    """With one sweep, the gradient does not wait for the output, so one chain can compute both."""

    def run(qkv, times, lengths, table, slopes, grad):
        if layout == "dense":
            x, times = (t.unflatten(0, lengths) for t in (qkv, times))
        else:
            x, times = (pliant.jagged.from_lengths(t, lengths) for t in (qkv, times))
        q, k, v = (part.unflatten(-1, (HEADS, SIZE)).transpose(1, 2) for part in x.chunk(3, -1))
        place = pliant.arange(q.shape[2])
        weights = weigh(q @ k.mT * SIZE**-0.5, place[:, None], place, table=table, slopes=slopes, times=times)
        mixed = (weights @ v).transpose(1, 2).flatten(2)
        mixed = mixed.flatten(0, 1) if layout == "dense" else mixed.values()
        grad = grad if sweeps == 1 else grad + mixed.detach().nan_to_num(0, 0, 0).clamp(-1, 1)
        return mixed.detach(), *pliant.autograd.grad(mixed, (qkv, table, slopes), grad, materialize_grads=True)

    return run


def arguments(layout, lengths, dtype, poison=None):
    random, total = np.random.default_rng(len(lengths)), sum(lengths)
    shapes = (total, 3 * HEADS * SIZE), (BUCKETS,), (HEADS,), (total, HEADS * SIZE)
    qkv, table, slopes, grad = arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    slopes[:] = np.abs(slopes) / 10
    if poison is not None:
        position, index, value = poison
        arrays[position][index] = value
    qkv, table, slopes = (pliant.from_numpy(x).requires_grad_() for x in (qkv, table, slopes))
    sizes = (len(lengths), max(lengths, default=4)) if layout == "dense" else pliant.tensor(lengths)
    return qkv, pliant.from_numpy(random.integers(1, 30, total).cumsum()), sizes, table, slopes, pliant.from_numpy(grad)


def assert_agree(results, expected):
    for got, want in zip(results, expected, strict=True):
        got, want = got.numpy(), want.numpy()
        tolerance = 200 * np.finfo(want.dtype).eps * np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, strict=True)


CASES = list(zip(FORMULAS, itertools.cycle(LENGTHS), itertools.repeat("float32"), itertools.cycle([2, 2, 1])))
if os.environ.get("EVERY_CHAIN"):
    CASES = list(itertools.product(FORMULAS, LENGTHS, ["float32", "float64"], [1, 2]))
# A query, a key that later queries see, the last value, a gradient and a table.
POISONS = [(0, (40, 1)), (0, (100, HEADS * SIZE)), (0, (-1, -1)), (3, (2, 0)), (1, 0)]


@pytest.mark.parametrize(("name", "layout", "dtype", "sweeps"), CASES)
def test_scores_are_never_stored(name, layout, dtype, sweeps, contractions):
    weigh, has_band = FORMULAS[name]
    run = attention(weigh, layout, sweeps)
    compiled = pliant.compile(run)
    for lengths in LENGTHS[layout]:
        if name != "by hand" or min(lengths, default=4):
            assert_agree(*(f(*arguments(layout, lengths, dtype)) for f in (compiled, run)))
    # Weights that are linear in the scores have a gradient that shares nothing with the values'.
    count = sweeps + (name == "nan behind the mask")
    assert [step.chain and step.chain.band is not None for step in contractions()] == [has_band] * count
    for (position, index), value in zip(POISONS, itertools.cycle([np.nan, np.inf])):
        results = [f(*arguments(layout, [110], dtype, (position, index, value))) for f in (compiled, run)]
        for got, want in zip(*results):
            np.testing.assert_array_equal(got.isfinite().numpy(), want.isfinite().numpy())
        assert_agree(*([x.nan_to_num(0, 0, 0) for x in each] for each in results))


def test_memory_follows_the_rows_and_not_the_pairs(contractions):
    pliant.compile(attention(hstu, "jagged"))(*arguments("jagged", [9, 4], "float32"))
    sizes = {size for step in contractions(ir.Acquire) for buffer in step.buffers for size in buffer.shape}
    read_from_data = {symbol for step in contractions(ir.Assign) for symbol in step.values}
    assert read_from_data and not any(read_from_data & getattr(size, "symbols", set()) for size in sizes)


@pytest.mark.parametrize("target", ["avx512", "avx2"])
def test_the_vectors_of_another_processor(target, monkeypatch):
    if TARGETS[target].vector_bytes == HOST.vector_bytes:
        target = "neon"
    monkeypatch.setattr(executable, "host_target", lambda: TARGETS[target])
    run = attention(lambda s, i, j, **rest: hide(hstu(s, i, j, **rest), i - j < 40).softmax(-1), "jagged")
    assert_agree(*(f(*arguments("jagged", [130, 0, 7], "float32")) for f in (pliant.compile(run), run)))


def test_weights_may_vanish_below_the_normal_range_but_nothing_else_does():
    def run(q, v):
        place = pliant.arange(q.shape[1])
        return (q @ q.mT - (place[:, None] - place).abs()).softmax(-1) @ v, v * 1e-40

    q, v = pliant.randn(2, 1, 600, 8)
    (mixed, tiny), (expected, expected_tiny) = pliant.compile(run)(q, v), run(q, v)
    assert_agree([mixed], [expected])
    assert tiny.equal(expected_tiny) and np.count_nonzero(tiny.numpy().view(np.int32) & 0x7FFFFF) > 4000


def test_a_chain_inside_a_loop_and_in_bfloat16(contractions):
    def run(x, count):
        def layer(step, x):
            return step + 1, (x @ x.mT / 8).softmax(-1) @ x

        return pliant.while_loop(lambda step, x: step < count, layer, (pliant.zeros_like(count), x))[1]

    x = pliant.randn(2, 33, 8).bfloat16()
    pliant.testing.assert_close(*(f(x, pliant.tensor(2)) for f in (pliant.compile(run), run)))
    assert [step.chain is not None for step in contractions(ir.Repeat)[0].body.steps if type(step) is Contraction] == [
        True
    ]


def test_bits_do_not_depend_on_threads():
    compiled, count, runs = pliant.compile(attention(hstu, "jagged")), pliant.get_num_threads(), []
    for threads in (1, 2, 5, count):
        pliant.set_num_threads(threads)
        runs.append(compiled(*arguments("jagged", [700, 3, 200, *[2] * 150], "float32")))
    for first, *others in zip(*runs):
        assert all(first.equal(other) for other in others)


def test_a_window_that_is_read_at_run_time(contractions):
    def run(q, width):
        place = pliant.arange(q.shape[1])
        return [hide(q @ q.mT, place - place[:, None] <= width).softmax(-1) @ q]

    compiled, q = pliant.compile(run), pliant.randn(2, 90, 8)
    for width in map(pliant.tensor, [3, 0, -5, 2**63 - 1, -(2**63), 2**40]):
        assert_agree(compiled(q, width), run(q, width))
    assert contractions()[0].chain.band is not None


STORED = {
    "the weights are returned": lambda q, w: [w := (q @ q.mT).softmax(-1), w @ q],
    "scores meet their transpose": lambda q, w: [((s := q @ q.mT) + s.mT).softmax(-1) @ q],
    "a softmax down the columns": lambda q, w: [(q @ q.mT).softmax(-2) @ q],
    "the precision changes": lambda q, w: [((q @ q.mT).softmax(-1).double() @ q.double()).float()],
    "totals in blocks": lambda q, w: [(q[0] @ q[1].T).T.exp().sum(0)],
    "a perceptron": lambda q, w: [(q @ w).relu() @ w.mT],
}


@pytest.mark.parametrize("name", STORED)
def test_what_cannot_or_should_not_chain_is_still_right(name, contractions):
    q, w = pliant.randn(2, 40, 8), pliant.randn(8, 70)
    assert_agree(pliant.compile(STORED[name])(q, w), STORED[name](q, w))
    assert not any(step.chain for step in contractions())


def test_a_mask_in_memory_with_dropout_and_shared_heads(contractions):
    def run(q, k, mask):
        pliant.manual_seed(0)
        output = F.scaled_dot_product_attention(q, k, k, mask, dropout_p=0.25, enable_gqa=True)
        return output.detach(), *pliant.autograd.grad(output.square().sum(), (q, k))

    q, k = pliant.randn(2, 6, 50, 8).requires_grad_(), pliant.randn(2, 2, 75, 8).requires_grad_()
    mask = pliant.rand(2, 1, 50, 75) > 0.5
    mask[0, 0, 7] = False
    assert_agree(pliant.compile(run)(q, k, mask), run(q, k, mask))
    assert [step.chain is not None for step in contractions()] == [True, True]
