"""Machine code is found on disk by the forms of its kernels, so programs that differ must never share one."""

import numpy as np
import pytest

import pliant
from pliant.backends.cpu import jit, kernels

X = np.arange(-6, 10, dtype=np.float32).reshape(4, 4)
Y = X[::-1].copy() + 0.5
# Neighbours differ in one detail.
FUNCTIONS = [
    lambda x, y: x - y,
    lambda x, y: y - x,
    lambda x, y: x - x,
    lambda x, y: x - y.T,
    lambda x, y: x - y[1],
    lambda x, y: x - y[2],
    lambda x, y: x * 0.0,
    lambda x, y: x * -0.0,
    lambda x, y: x * 1e-30,
    lambda x, y: x.sum(0),
    lambda x, y: x.sum(1),
    lambda x, y: x.prod(1),
    lambda x, y: x[1:].sum(0),
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path))


def check(function, dtype=np.float32):
    x, y = X.astype(dtype), Y.astype(dtype)
    result = pliant.compile(function)(pliant.tensor(x), pliant.tensor(y))
    assert result.numpy().tobytes() == np.ascontiguousarray(function(x, y)).tobytes()


def test_programs_that_nearly_agree_keep_their_own_code():
    for function in FUNCTIONS:
        check(function)
    for dtype in (np.float64, np.int32, np.int64):
        check(FUNCTIONS[0], dtype)


def test_a_known_program_is_not_written_again(monkeypatch):
    check(lambda x, y: (x * y).sum(0))
    monkeypatch.setattr(kernels, "_read_closure", None)
    check(lambda x, y: (x * y).sum(0))


def test_another_code_generator_writes_its_own_code(monkeypatch, tmp_path):
    check(FUNCTIONS[0])
    entries = len(list(tmp_path.glob("*/*")))
    monkeypatch.setattr(jit, "versions", lambda: "another")
    check(FUNCTIONS[0])
    assert len(list(tmp_path.glob("*/*"))) == entries + 1
