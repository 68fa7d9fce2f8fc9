"""Construction, copying, type queries, and the other spellings of names and keywords."""

import copy
import pickle

import numpy as np
import pytest
import torch

import pliant
from pliant.ops.keywords import ALIASES


@pytest.mark.parametrize(
    "call",
    [
        lambda T: T.Tensor([[1, 2]]),
        lambda T: T.Tensor(2, 3).zero_(),
        lambda T: T.Tensor(),
        lambda T: T.as_tensor(np.arange(3), dtype=T.double),
        lambda T: T.ones(2, dtype=T.long).new_tensor([1.5]),
        lambda T: T.ones(2).type(T.int).type_as(T.ones(1).half()),
        lambda T: reversed(T.arange(3)),
        lambda T: T.zeros(size=(2, 1), pin_memory=False, layout=T.strided, device=T.device("cpu")),
        lambda T: T.ones(2).new_ones(size=(3,)).clone(memory_format=T.preserve_format),
        lambda T: T.ones(2, 3).sum(axis=1, keepdims=True),
        lambda T: T.cat([T.ones(1, 2)] * 2, axis=1),
        lambda T: T.arange(4.0).clip_(1, 2).multiply(T.arange(4).arctan()),
        lambda T: T.arange(3.0).where(T.arange(3) > 0, 7),
        lambda T: T.arange(6.0).reshape(2, 3).var(False),
        lambda T: T.arange(6.0).max(T.tensor(2.0)),
        lambda T: T.ones(3, dtype=T.int32).cumsum_(0),
    ],
)
def test_agrees_with_pytorch(call):
    got, want = call(pliant).numpy(), call(torch).numpy()
    np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


def test_aliases_have_the_forms_that_pytorch_has():
    for name in (alias + suffix for alias in ALIASES for suffix in ("", "_")):
        assert hasattr(pliant.Tensor, name) == hasattr(torch.Tensor, name), name


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64", "uint8", "int64"])
def test_limits(name):
    query, fields = ("iinfo", "min max bits") if "int" in name else ("finfo", "min max bits eps tiny resolution")
    ours, theirs = (getattr(T, query)(getattr(T, name)) for T in (pliant, torch))
    for field in fields.split():
        assert getattr(ours, field) == pytest.approx(getattr(theirs, field), rel=1e-6, abs=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x, 5))])
def test_copies_are_independent(duplicate):
    original = pliant.ones(2, 3, dtype=pliant.bfloat16).t().requires_grad_()
    original.note = ["kept"]
    first, second = duplicate([original, original])
    first.detach().mul_(2)
    assert first is second
    assert (first.dtype, first.requires_grad, first.note) == (pliant.bfloat16, True, ["kept"])
    assert (first.sum().item(), original.sum().item()) == (12, 6)


def test_membership_and_memory():
    array = np.arange(4)
    x = pliant.as_tensor(array)
    assert (2 in x, 7 in x) == (True, False)
    assert (x[1:].data_ptr(), x.nelement(), x.type()) == (array.ctypes.data + x.element_size(), 4, "pliant.LongTensor")


@pytest.mark.parametrize(
    "call",
    [
        lambda T: T.ones(2).sum(dim=0, axis=0),
        lambda T: T.ones(2).exp(pin_memory=True),
        lambda T: T.full((2,), 300, dtype=T.uint8),
        lambda T: T.ones(2).half().masked_fill(T.ones(2).bool(), -1e9),
        lambda T: T.arange(0, float("inf")),
        lambda T: T.tensor([300], dtype=T.uint8),
        lambda T: T.tensor([[1], [2, 3]]),
        lambda T: T.tensor("1", dtype=T.float32),
        lambda T: T.ones(0).max(),
        lambda T: T.ones(0, 2).argmax(0),
        lambda T: T.ones(2).softmax(1),
        lambda T: T.arange(2).softmax(0),
        lambda T: T.arange(2).fmod(0),
        lambda T: T.ones(2).lerp(T.ones(2).double(), 0.5),
        lambda T: T.ones(2).isclose(T.ones(2), rtol=-1),
        lambda T: T.finfo(T.int32),
        lambda T: copy.deepcopy(T.ones(2, requires_grad=True) * 2),
    ],
)
def test_raises_what_pytorch_raises(call):
    with pytest.raises((RuntimeError, TypeError, IndexError, ValueError)) as expected:
        call(torch)
    with pytest.raises(expected.type):
        call(pliant)
