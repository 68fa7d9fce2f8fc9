"""Paddle's matmul cases, and what the op table cannot say about products."""

import functools

import numpy as np
import pytest
import torch

import pliant
from pliant.primitives import products
from pliant.testing import assert_close, check_op

# The shapes of both operands, and which of them are transposed.
CASES = [
    ((100,), (100,), ""),
    ((100,), (1, 3, 2, 100), "y"),
    ((100,), (1, 1, 100, 2), ""),
    ((100,), (1, 2, 100, 2), ""),
    ((1, 1, 100, 1), (100,), "x"),
    ((1, 2, 102, 1), (102,), "x"),
    ((1, 2, 1, 100), (100,), ""),
    ((1, 1, 2, 100), (1, 1, 100, 2), ""),
    ((1, 1, 1, 100), (2, 1, 2, 100), "y"),
    ((1, 1, 25, 4), (1, 2, 4, 25), ""),
    ((2, 1, 2, 100), (1, 1, 100, 2), ""),
    ((2, 1, 4, 25), (1, 1, 4, 25), "x"),
    ((2, 2, 10, 10), (2, 2, 10, 10), "x"),
    ((3, 1, 6, 6), (1, 2, 6, 9), "x"),
    ((3, 1, 6, 6), (1, 2, 6, 9), ""),
    ((100,), (1, 2, 2, 100, 2), ""),
    ((2, 1, 100), (100,), ""),
    ((3, 1, 10, 10), (1, 2, 10, 10), "xy"),
    ((3, 1, 10, 10), (1, 2, 10, 10), "y"),
]
INSIDE = ("compile_backward",)


def uniform(shape, dtype=float):
    rng = np.random.default_rng(shape)
    values = rng.uniform(-0.1, 0.1, shape)
    return values + 1j * rng.uniform(-0.1, 0.1, shape) if dtype is complex else values


def flagged(transposed):
    return functools.partial(pliant.matmul, transpose_x="x" in transposed, transpose_y="y" in transposed)


def reference(transposed):
    def product(x, y):
        return (x.mT if "x" in transposed and x.ndim > 1 else x) @ (y.mT if "y" in transposed and y.ndim > 1 else y)

    return product


@pytest.mark.parametrize(("x", "y", "transposed"), CASES)
def test_float64(x, y, transposed):
    check_op(flagged(transposed), (uniform(x), uniform(y)), reference=reference(transposed), order=1, modes=INSIDE)


@pytest.mark.parametrize("dtype", [pliant.float16, pliant.bfloat16])
@pytest.mark.parametrize(("x", "y", "transposed"), CASES)
def test_16_bit_floats(x, y, transposed, dtype):
    sample = tuple(pliant.tensor(uniform(shape) * 10).to(dtype) for shape in (x, y))
    expected = reference(transposed)(*(operand.double().numpy() for operand in sample))
    assert_close(flagged(transposed)(*sample), pliant.tensor(expected).to(dtype))
    check_op(flagged(transposed), sample, order=1, modes=INSIDE if (x, y, transposed) in CASES[1::8] else ())


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
@pytest.mark.parametrize("dtype", [pliant.float16, pliant.bfloat16])
def test_16_bit_floats_accumulate_in_float32(run, dtype):
    ones = pliant.ones(4096, dtype=dtype)
    assert run(pliant.matmul)(ones, ones).item() == 4096


@pytest.mark.parametrize("left_out", [(), (0,), (1,)])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (uniform((10, 10), complex), uniform((10, 10), complex).T.copy()),
        (uniform((10, 2, 5), complex), uniform((5, 20), complex)),
        (uniform((10, 10)), uniform((10, 10), complex)),
        (uniform((10, 2, 5), complex), uniform((5, 20))),
    ],
    ids=["complex", "broadcast", "real with complex", "complex with real"],
)
def test_complex(x, y, left_out):
    upstream = np.full((x @ y).shape, 1 + 1j)
    gradients = upstream @ y.conj().T, (x.conj().mT @ upstream).reshape(-1, *y.shape).sum(0)
    expected = [g if np.iscomplexobj(operand) else g.real for g, operand in zip(gradients, (x, y))]
    expected = [gradient for position, gradient in enumerate(expected) if position not in left_out]
    options = {"grad_outputs": upstream, "expected_grads": expected, "no_grad": left_out}
    check_op(pliant.matmul, (x, y), reference=np.matmul, modes=INSIDE if left_out else ("compile",), **options)


def test_a_transpose_flag_does_not_conjugate():
    x = uniform((3, 2), complex)
    assert_close(pliant.matmul(pliant.tensor(x), pliant.tensor(x), transpose_x=True), x.T @ x)


@pytest.fixture
def operands(monkeypatch):
    """The arrays that reach each eager product."""
    seen, matmul = [], np.matmul
    monkeypatch.setattr(products.np, "matmul", lambda *arrays: seen.append(arrays) or matmul(*arrays))
    return seen


def test_real_with_complex_costs_two_real_products(operands):
    pliant.ones(30, 30) @ pliant.ones(30, 30, dtype=pliant.complex64)
    assert [array.dtype for pair in operands for array in pair] == [np.float32] * 4


@pytest.mark.parametrize("batch", [(), (2,)])
def test_transposes_cost_no_copy(operands, batch):
    x = pliant.ones(*batch, 30, 30)
    pliant.matmul(x, x, transpose_x=True, transpose_y=True)
    assert all(np.shares_memory(array, x.numpy()) for array in operands[0])


def test_beta_zero_ignores_nan_also_as_a_run_time_number():
    nan, ones = pliant.full((2, 2), np.nan), pliant.ones(2, 2)
    compiled = pliant.compile(lambda beta: pliant.addmm(nan, ones, ones, beta=beta))
    assert compiled(1.0).isnan().all() and compiled.compile_count == 1
    assert compiled(0.0).tolist() == pliant.addmm(nan, ones, ones, beta=0).tolist() == [[2, 2], [2, 2]]
    assert compiled.compile_count == 1


def test_many_float32_distances_stay_accurate_far_from_the_origin():
    points = (uniform((40, 3)) + 100).astype(np.float32)
    expected = np.linalg.norm(points[:, None] - points, axis=-1)
    assert_close(pliant.cdist(pliant.tensor(points), pliant.tensor(points)), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda T: T.ones(2, 3) @ T.ones(2, 3),
        lambda T: T.ones(2, 3) @ T.ones(3, dtype=T.float64),
        lambda T: T.ones(2, 2, 3) @ T.ones(3, 3, 2),
        lambda T: T.ones(()) @ T.ones(3),
        lambda T: T.mm(T.ones(3), T.ones(3, 3)),
        lambda T: T.bmm(T.ones(1, 2, 2), T.ones(3, 2, 2)),
        lambda T: T.addmm(T.ones(3, 2, 2), T.ones(2, 2), T.ones(2, 2)),
        lambda T: T.tensordot(T.ones(2, 3), T.ones(2, 3), 1),
        lambda T: T.cross(T.ones(2, 4), T.ones(2, 4), 1),
        lambda T: T.cdist(T.ones(2, 3), T.ones(2, 4)),
        lambda T: T.einsum("ij,jk", T.ones(2, 3), T.ones(2, 3)),
        lambda T: T.einsum("ii", T.ones(2, 3)),
        lambda T: T.einsum("i->ii", T.ones(2)),
        lambda T: T.einsum("i->j", T.ones(2)),
        lambda T: T.einsum("i,j", T.ones(2)),
        lambda T: T.einsum("i..", T.ones(2, 2)),
        lambda T: T.einsum(T.ones(2), [52]),
        lambda T: T.complex(T.ones(2), T.ones(2, dtype=T.float64)),
        lambda T: T.view_as_complex(T.ones(2, 3).t()),
        lambda T: T.fft.fft(T.ones(0)),
        lambda T: T.fft.fft(T.ones(2), norm="none"),
        lambda T: T.fft.fft2(T.ones(2)),
        lambda T: T.fft.rfft(T.ones(2) * 1j),
        lambda T: T.fft.fftn(T.ones(2, 2), s=(2,), dim=(0, 1)),
        lambda T: T.stft(T.ones(4), 16, window=T.ones(16), return_complex=True),
        lambda T: T.istft(T.ones(5, 3) * 1j, 8, 8, window=T.hann_window(8)),
        lambda T: T.linalg.inv(T.ones(2, 3)),
        lambda T: T.linalg.solve(T.eye(2), T.ones(3)),
        lambda T: T.linalg.norm(T.ones(2, 2), 3),
    ],
)
def test_bad_arguments_raise_as_in_pytorch(call):
    with pytest.raises(Exception) as expected:
        call(torch)
    with pytest.raises(expected.type):
        call(pliant)
