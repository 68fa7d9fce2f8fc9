"""Matrix products on the GPU, against NumPy in float64."""

import numpy as np
import pytest
from simulator.assembling import assert_assembles

import pliant
from pliant.backends.cuda.contractions import products
from pliant.testing import simulated_gpu

# Rows, depth and columns: whole chunks, ragged edges, thin, empty, and deep enough to be cut into parts.
SIZES = [(64, 32, 64), (70, 37, 131), (2, 50, 90), (40, 0, 40), (0, 3, 5), (20, 1100, 24), (2, 1100, 3)]


def integers(*shape, dtype):
    """Their products and sums are exact in every precision, so any misplaced element shows."""
    return pliant.from_numpy(np.random.default_rng(shape).integers(-4, 5, shape)).to(dtype)


def exact(tensor):
    return tensor.cpu().double().numpy()


def transposes(a, b, c, d):
    return a @ b, c.mT @ d.mT


def operands(rows, depth, columns, dtype):
    shapes = (2, rows, depth), (2, depth, columns), (2, depth, rows), (2, columns, depth)
    return [integers(*shape, dtype=dtype).cuda() for shape in shapes]


def assert_exact(function, tensors):
    for got, want in zip(function(*tensors), transposes(*map(exact, tensors)), strict=True):
        np.testing.assert_array_equal(exact(got), exact(pliant.from_numpy(want).to(got.dtype)))


@pytest.mark.parametrize("dtype", [pliant.float32, pliant.float64, pliant.float16, pliant.bfloat16], ids=str)
def test_every_layout_and_size(dtype):
    compiled = pliant.compile(transposes)
    for sizes in SIZES:
        assert_exact(compiled, operands(*sizes, dtype))
    assert compiled.compile_count == 1


@pytest.fixture
def precision():
    yield pliant.set_float32_matmul_precision
    pliant.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("dtype", "allowed", "instruction", "is_large"),
    [
        (pliant.float32, "highest", "fma.rn.f32", False),
        (pliant.float32, "highest", "fma.rn.f32", True),
        (pliant.float32, "high", "m16n8k8.row.col.f32.tf32", True),
        (pliant.float16, "highest", "m16n8k16.row.col.f32.f16", False),
        (pliant.bfloat16, "highest", "m16n8k16.row.col.f32.bf16", True),
        (pliant.float64, "high", "m8n8k4.row.col.f64", False),
    ],
    ids=str,
)
def test_instructions_registers_and_traffic(dtype, allowed, instruction, is_large, precision, monkeypatch):
    precision(allowed)
    monkeypatch.setattr(products, "_ENOUGH_TASKS", 1 if is_large else 256)
    with simulated_gpu(count_traffic=True) as report:
        assert_exact(pliant.compile(transposes), operands(128, 64, 128, dtype))
    assert len(report.launches) == 2
    for launch in report.launches:
        assert launch.block[0] == (256 if is_large else 128)
        assert launch.traffic.sectors == launch.traffic.ideal_sectors
        assert launch.traffic.needed_sectors == 2 * (2 * 128 * 64 + 128 * 128) * dtype.itemsize // 32
        assert launch.traffic.bank_passes <= 1.5 * launch.traffic.ideal_bank_passes
    assert all(instruction in ptx for ptx in report.modules)
    assert_assembles(report.modules, may_spill=False)


def test_float32_keeps_its_bits_unless_the_switch_says_otherwise(precision):
    x = pliant.full((32, 32), 1 + 2**-20).cuda()
    multiply = pliant.compile(lambda x: x @ pliant.eye(32, device="cuda"))
    assert multiply(x).cpu().equal(x.cpu())
    precision("high")
    assert pliant.get_float32_matmul_precision() == "high"
    assert multiply(x).cpu().equal(pliant.ones(32, 32))


def test_formulas_as_operands_and_epilogues():
    def layer(x, packed, scale, rows, bias):
        hidden = x[:, 1:] @ (packed.float() * scale).T
        return (hidden + bias).relu().sum(0), (x[:, 1:] @ packed.float()[rows].T).tanh() * 2, hidden

    for count in (33, 2):
        tensors = [integers(count, 41, dtype=pliant.float32), integers(50, 40, dtype=pliant.int8)]
        tensors += [
            integers(50, 1, dtype=pliant.float32),
            pliant.arange(30) * 7 % 50,
            integers(50, dtype=pliant.float32),
        ]
        got = pliant.compile(layer)(*(tensor.cuda() for tensor in tensors))
        pliant.testing.assert_close([each.cpu() for each in got], list(layer(*tensors)))


@pytest.mark.parametrize("lengths", [[70, 0, 3], [1, 0, 0, 5] * 9, [0]], ids=["long", "many", "empty"])
@pytest.mark.parametrize("dtype", [pliant.float32, pliant.bfloat16], ids=str)
def test_experts_over_their_tokens(lengths, dtype):
    def step(tokens, counts, weights):
        result = (pliant.jagged.from_lengths(tokens, counts) @ weights.mT).values()
        return result.detach(), *pliant.autograd.grad(result, (tokens, weights), result.detach().clamp(-1, 1))

    def run(function, device):
        shapes = (sum(lengths), 20), (len(lengths), 66, 20)
        tokens, weights = (integers(*shape, dtype=dtype).to(device).requires_grad_() for shape in shapes)
        return [exact(x) for x in function(tokens, pliant.tensor(lengths, device=device), weights)]

    for got, want in zip(run(pliant.compile(step), "cuda"), run(step, "cpu"), strict=True):
        np.testing.assert_array_equal(got, want)
