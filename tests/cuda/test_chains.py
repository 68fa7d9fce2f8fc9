"""Attention of every kind as chains on the GPU, against the same code uncompiled on the CPU."""

import itertools
import os

import numpy as np
import pytest
from compiler.test_chains import FORMULAS, POISONS, arguments, assert_agree, attention, hide, hstu
from simulator.assembling import assert_assembles

import pliant
from pliant.backends.cuda.contractions import chains
from pliant.nn import functional as F
from pliant.testing import simulated_gpu

LENGTHS = {"dense": [[5, 5], [0, 0], [1], [70, 70]], "jagged": [[5, 3], [0, 1, 0], [17, 0, 130, 2], [0]]}
CASES = [
    ("window", "jagged", "float32", 2),
    ("alibi", "dense", "float64", 1),
    ("hstu", "jagged", "float32", 2),
    ("finite fill", "dense", "float32", 2),
    ("counted", "jagged", "float32", 1),
]
EVERY = os.environ.get("EVERY_CHAIN")
if EVERY:
    CASES = list(itertools.product(FORMULAS, LENGTHS, ["float32", "float64"], [1, 2]))


def on_gpu(function, given):
    def moved(x):
        return x.detach().cuda().requires_grad_(x.requires_grad) if isinstance(x, pliant.Tensor) else x

    with pliant.device("cuda"):
        return [result.cpu() for result in function(*map(moved, given))]


@pytest.mark.parametrize(("name", "layout", "dtype", "sweeps"), CASES)
def test_written_by_hand(name, layout, dtype, sweeps):
    run = attention(FORMULAS[name][0], layout, sweeps)
    compiled = pliant.compile(run)
    for lengths in LENGTHS[layout]:
        if name != "by hand" or min(lengths):
            given = arguments(layout, lengths, dtype)
            assert_agree(on_gpu(compiled, given), run(*given))
    for (position, index), value in zip(POISONS if EVERY else POISONS[1::2], itertools.cycle([np.nan, np.inf])):
        given = arguments(layout, [110], dtype, (position, index, value))
        results = on_gpu(compiled, given), run(*given)
        for got, want in zip(*results):
            np.testing.assert_array_equal(got.isfinite().numpy(), want.isfinite().numpy())
        assert_agree(*([x.nan_to_num(0, 0, 0) for x in each] for each in results))


def test_more_tasks_than_blocks_and_more_groups_than_lanes(monkeypatch):
    monkeypatch.setattr(chains, "count_blocks", lambda *_: 5)
    run, given = attention(hstu, "jagged"), arguments("jagged", [3, *[0] * 30, 2, 1, *[0] * 70, 4], "float32")
    assert_agree(on_gpu(pliant.compile(run), given), run(*given))


def causal(query, key, value, lengths):
    rows = (pliant.jagged.from_lengths(x, lengths).transpose(1, 2) for x in (query, key, value))
    output = F.scaled_dot_product_attention(*rows, is_causal=True).transpose(1, 2).values()
    return output.detach(), *pliant.autograd.grad(output, (query, key, value), output.detach())


def rows_of(lengths, features, dtype):
    pliant.manual_seed(0)
    tensors = (
        pliant.randn(sum(lengths), 2, size).to(dtype) for size in (features, features, features + 3 * (features % 2))
    )
    return *(tensor.requires_grad_() for tensor in tensors), pliant.tensor(lengths)


@pytest.mark.parametrize(
    ("dtype", "features"),
    [(pliant.float32, 7), (pliant.float32, 141), (pliant.float64, 40), (pliant.float16, 33), (pliant.bfloat16, 128)],
    ids=str,
)
def test_fused_attention(dtype, features):
    given = rows_of([70, 0, 9], features, dtype)
    tolerance = 4 * pliant.finfo(dtype).eps if dtype.itemsize == 2 else 200 * pliant.finfo(dtype).eps
    for got, want in zip(on_gpu(pliant.compile(causal), given), causal(*given), strict=True):
        pliant.testing.assert_close(got, want, rtol=0, atol=tolerance * want.abs().max().item())


@pytest.mark.parametrize(
    ("dtype", "features", "instruction"),
    [(pliant.float32, 64, "fma.rn.f32"), (pliant.bfloat16, 128, "m16n8k16"), (pliant.float64, 64, "m8n8k4")],
    ids=str,
)
def test_fused_attention_spills_nothing(dtype, features, instruction):
    with simulated_gpu() as report:
        on_gpu(pliant.compile(causal), rows_of([20, 9], features, dtype))
    modules = [ptx for ptx in report.modules if "vote.sync.ballot" in ptx]
    assert len(modules) == 3 and all(instruction in ptx for ptx in modules)
    assert_assembles(modules, may_spill=False)


def test_a_large_formula_spills_nothing():
    with simulated_gpu() as report:
        on_gpu(pliant.compile(attention(hstu, "jagged")), arguments("jagged", [9, 4], "float32"))
    assert_assembles([ptx for ptx in report.modules if "vote.sync.ballot" in ptx], may_spill=False)


def test_a_mask_in_memory_with_dropout_and_shared_heads():
    def run(q, k, mask):
        pliant.manual_seed(0)
        output = F.scaled_dot_product_attention(q, k, k, mask, dropout_p=0.25, enable_gqa=True)
        return output.detach(), *pliant.autograd.grad(output.square().sum(), (q, k))

    q, k = pliant.randn(2, 4, 20, 8).requires_grad_(), pliant.randn(2, 2, 35, 8).requires_grad_()
    mask = pliant.rand(2, 1, 20, 35) > 0.5
    mask[0, 0, 7] = False
    assert_agree(on_gpu(pliant.compile(run), (q, k, mask)), run(q, k, mask))


def test_a_window_that_is_read_at_run_time():
    def run(q, width):
        place = pliant.arange(q.shape[1])
        return [hide(q @ q.mT, place - place[:, None] <= width).softmax(-1) @ q]

    compiled, q = pliant.compile(run), pliant.randn(2, 90, 8)
    for width in map(pliant.tensor, [3, -5, 2**63 - 1, -(2**63)]):
        assert_agree(on_gpu(compiled, (q, width)), run(q, width))


def test_both_products_of_bfloat16_attention_written_by_hand_use_tensor_cores():
    def run(q, k, v):
        return [((q * 0.5) @ k.mT).softmax(-1) @ v]

    given = [pliant.randn(2, 40, 16).bfloat16() for _ in "qkv"]
    with simulated_gpu() as report:
        pliant.testing.assert_close(on_gpu(pliant.compile(run), given), run(*given), rtol=0, atol=0.02)
    (chain,) = (ptx for ptx in report.modules if "mma.sync" in ptx)
    assert "ldmatrix.sync.aligned.m8n8.x4.trans" in chain and "tf32" not in chain


def test_split_weights_treat_infinity_as_whole_ones_do():
    q, v = pliant.zeros(1, 2, 4, 8).half(), pliant.ones(1, 2, 4, 8).half()
    v[0, 0, 1, :2] = pliant.tensor([np.inf, -np.inf])
    (got,) = on_gpu(pliant.compile(lambda *x: [F.scaled_dot_product_attention(*x)]), (q, q, v))
    assert got.equal(F.scaled_dot_product_attention(q, q, v)) and got.isinf().any()
