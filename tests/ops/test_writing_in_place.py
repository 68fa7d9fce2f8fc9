"""Eager in-place ops on large tensors work in the tensor's own memory, and `out=` follows PyTorch."""

import tracemalloc

import numpy as np
import pytest
import torch

import pliant

ROWS = 512


def row(T):
    return T.arange(256.0)[None]


WRITES = {
    "add_": lambda T, x: x.add_(row(T), alpha=2),
    "*=": lambda T, x: x.__imul__(0.5),
    "assignment": lambda T, x: x.__setitem__(T.tensor([3]), row(T)),
    "columns": lambda T, x: x.__setitem__((slice(None), T.tensor([3, 5])), 7.0),
    "index_add_": lambda T, x: x.index_add_(0, T.tensor([3, 3]), row(T).expand(2, -1)),
    "index_copy_": lambda T, x: x.index_copy_(0, T.tensor([3]), row(T)),
    "index_put_": lambda T, x: x.t().index_put_((T.tensor([3, 3]),), T.ones(ROWS), accumulate=True),
    "scatter_": lambda T, x: x.scatter_(0, T.tensor([[4, 2]]), row(T)),
}
OVERLAPPING = {
    "itself": lambda T, x: x.add_(x, alpha=2),
    "other half": lambda T, x: x[: ROWS // 2].add_(x[ROWS // 2 :], alpha=2),
    "own rows": lambda T, x: x[:100].index_add_(0, T.tensor([1, 0]), x[100:102], alpha=3),
}


def matrix(T):
    return T.from_numpy(np.random.default_rng(0).integers(-9, 9, (ROWS, 256)).astype(np.float32))


@pytest.mark.parametrize("name", WRITES | OVERLAPPING)
def test_writes_agree_with_pytorch(name):
    ours, theirs, write = matrix(pliant), matrix(torch), (WRITES | OVERLAPPING)[name]
    write(pliant, ours)
    write(torch, theirs)
    assert ours.tolist() == theirs.tolist() and ours._storage.version == 1


@pytest.mark.parametrize("name", WRITES)
def test_writes_make_no_copy(name):
    x = matrix(pliant)
    tracemalloc.start()
    try:
        WRITES[name](pliant, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.numpy().nbytes // 4


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(pliant.ones(2, 1, 1)),
        lambda x: x.mul_(1j),
        lambda x: x.index_add_(0, pliant.tensor([0, ROWS]), pliant.ones(2, 256)),
        lambda x: x.requires_grad_().add_(1),
    ],
)
def test_a_write_that_raises_changes_nothing(write):
    x = matrix(pliant)
    with pytest.raises((RuntimeError, IndexError)):
        write(x)
    assert (x + 1).tolist() == (matrix(pliant) + 1).tolist() and pliant.equal(x, matrix(pliant))


OUTS = {
    "same shape": lambda T, x: (out := T.zeros(2, 3), T.add(x, 1, out=out)),
    "its input": lambda T, x: (x, T.mul(x, x, out=x)),
    "empty": lambda T, x: (out := T.empty(0), T.matmul(x, x.t(), out=out)),
    "wider": lambda T, x: (out := T.empty(0, dtype=T.float64), T.mul(x, 2, out=out)),
    "view": lambda T, x: (out := T.zeros(3, 2).t(), T.abs(x, out=out)),
    "list": lambda T, x: (out := T.empty(0), T.cat([x, x], out=out)),
    "factory": lambda T, x: (out := T.empty(0, dtype=T.int32), T.ones(2, out=out)),
    "reduction": lambda T, x: (out := T.empty(0, dtype=T.float64), T.sum(x, 0, out=out)),
    "two results": lambda T, x: (out := T.empty(0), T.max(x, 1, out=(out, T.empty(0).long())).values),
    "linalg": lambda T, x: (out := T.empty(0), T.linalg.vector_norm(x[0] * 1j, 1, out=out)),
    "fft": lambda T, x: (out := T.empty(0, dtype=T.complex64), T.fft.fft(x, dim=0, out=out)),
}


@pytest.mark.parametrize("name", OUTS)
def test_out_agrees_with_pytorch(name):
    (out, returned), (expected, _) = (OUTS[name](T, T.arange(6.0).reshape(2, 3)) for T in (pliant, torch))
    assert returned is out and out.tolist() == expected.tolist()
    assert (out.dtype.name, out.stride()) == (str(expected.dtype).removeprefix("torch."), expected.stride())


def test_resizing_an_out_that_has_elements_warns():
    base = pliant.zeros(4)
    with pytest.warns(UserWarning, match="was resized"):
        pliant.add(pliant.ones(2, 2), 1, out=base[:])
    assert base.tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("T", [pliant, torch])
def test_bad_outs_raise(T):
    x = T.ones(2)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        T.add(T.ones(2, requires_grad=True), 1, out=x)
    with pytest.raises(RuntimeError, match="can't be cast"):
        T.add(x, 1, out=x.long())
    with pytest.raises(TypeError):
        T.add(x, 1, out="x")
    with pytest.raises(TypeError):
        x.add(1, out=x)
    assert T.add(x, 1, out=None).tolist() == [2, 2]


def test_out_compiles_once():
    compiled = pliant.compile(lambda x, out: pliant.add(x, 1, out=out))
    for size in (2, 5):
        out = pliant.zeros(size)
        compiled(pliant.ones(size), out)
        assert out.tolist() == [2] * size
    assert compiled.compile_count == 1


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
def test_a_number_that_overflows_the_dtype_is_refused(run):
    x, fill = pliant.zeros(2, dtype=pliant.float16), run(lambda x, value: x.fill_(value))
    for fitting, overflowing in (((1.5, float("inf"), 2.5), 1e6), ((1, 2, 3), 70_000)):
        for value in fitting:
            fill(x, value)
        with pytest.raises(RuntimeError, match="without overflow"):
            fill(x, overflowing)
        assert x.tolist() == [fitting[-1]] * 2
