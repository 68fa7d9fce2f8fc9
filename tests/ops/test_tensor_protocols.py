"""Construction, copying, type queries, and the other spellings of names and keywords."""

import collections
import copy
import inspect
import pickle

import numpy as np
import pytest
import torch

import pliant
from pliant import special
from pliant.core.dtypes import BY_NUMPY
from pliant.ops.keywords import ALIASES
from pliant.ops.methods import public_functions, tensor_members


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
        lambda T: T.tensor([-1, 1], dtype=T.uint8),
        lambda T: T.tensor([T.ones(1), T.zeros(1, 1)]),
        lambda T: T.tensor([collections.deque([1, 2]), range(2)]),
        lambda T: T.full((2,), T.tensor(1.5, dtype=T.float64)),
        lambda T: T.isclose(T.tensor([2**24 + 1]), T.tensor([2**24]), 0, 0),
        lambda T: T.add(T.ones(2), 2, T.ones(2), out=T.zeros(2)),
        lambda T: T.flip(input=T.arange(3), dims=[0]).repeat(repeats=(2,)).view(size=(3, 2)),
        lambda T: T.concatenate(T.arange(4).split(split_size=3)[::-1], axis=0),
        lambda T: T.tensor_split(T.arange(4), indices=[1])[1],
        lambda T: T.cat([T.ones(0), T.ones(0)], 1),
        lambda T: T.zeros(2).uniform_(**{"from": 2, "to": 2}) + T.zeros(2).random_(**{"from": 3, "to": 4}),
        lambda T: T.normal(1, 0, (2,), layout=T.strided, dtype=T.float64),
        lambda T: T.hann_window(3, layout=T.strided),
        lambda T: T.linalg.inv(A=T.eye(2)) * T.linalg.vector_norm(input=T.ones(4)),
        lambda T: T.linalg.pinv(T.tensor([[2.0, 9], [1, 3]]), 1e-3, hermitian=True),
        lambda T: T.linalg.pinv(T.eye(2).expand(2, 2, 2), atol=T.tensor([2.0, 0])),
        lambda T: T.zeros(7, 2).fill_diagonal_(1, wrap=True),
        lambda T: T.zeros(2, 2, 2).fill_diagonal_(1),
        lambda T: T.zeros(2, 3).index_put((T.tensor(True),), T.tensor(1.0)),
    ],
)
@pytest.mark.filterwarnings("ignore:This overload of add")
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
        lambda T: T.ones(2, 2).sum(True),
        lambda T: T.ones(2).sum(memory_format=3),
        lambda T: T.ones(2).flip(),
        lambda T: T.ones(2).reshape(2, shape=(2,)),
        lambda T: T.flatten([1]),
        lambda T: T.stack([]),
        lambda T: T.tensor([T.ones(2), T.ones(2)]),
        lambda T: T.arange(2).add(1, alpha=T.tensor(2.5)),
        lambda T: T.ones(2).uniform_(0, float("inf")),
        lambda T: T.ones(2).half().uniform_(0, 1e9),
        lambda T: copy.deepcopy(T.ones(2, requires_grad=True) * 2),
    ],
)
def test_raises_what_pytorch_raises(call):
    with pytest.raises((RuntimeError, TypeError, IndexError, ValueError)) as expected:
        call(torch)
    with pytest.raises(expected.type):
        call(pliant)


def test_every_op_and_method_is_one_that_pytorch_has():
    assert [name for name in public_functions() if not hasattr(torch, name)] == []
    assert [name for name in tensor_members() if not hasattr(torch.Tensor, name)] == ["__copy__"]


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    "key",
    [
        lambda T: [[0, 1], [1, 0]],
        lambda T: [T.tensor(0), T.tensor(1)],
        lambda T: [np.arange(2), slice(1)],
        lambda T: [T.tensor(1)] * 32,
        lambda T: ([[0, 1], [1, 0]],),
        lambda T: [[]],
    ],
)
def test_a_short_nested_list_indexes_as_a_tuple(key):
    got, want = (T.arange(6).view(2, 3)[key(T)].numpy() for T in (pliant, torch))
    np.testing.assert_array_equal(got, want, strict=True)


# Each stores a number in a vector of two bytes, or computes with it as a byte.
OVERFLOWS = {
    "assignment": lambda x, n: x.clone().__setitem__(0, n),
    "fill_": lambda x, n: x.clone().fill_(n),
    "where": lambda x, n: x.where(x > 0, n),
    "scatter": lambda x, n: x.scatter(0, x.long(), n),
    "index_fill": lambda x, n: x.index_fill(0, x.long(), n),
    "clamp": lambda x, n: x.clamp(max=n),
    "floor_divide": lambda x, n: x // n,
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_a_number_never_wraps_around_unnoticed(name):
    call, x = OVERFLOWS[name], pliant.ones(2, dtype=pliant.uint8)
    compiled = pliant.compile(call)
    compiled(x, 255)
    for function, tensor, number in [
        (call, torch.ones(2, dtype=torch.uint8), 256),
        (call, x, 256),
        (call, x, np.int64(256)),
        (compiled, x, 256),
    ]:
        with pytest.raises(RuntimeError, match=r"overflow|ZeroDivisionError"):
            function(tensor, number)


def test_as_tensor_shares_memory_with_a_dtype_that_is_new_to_the_process(monkeypatch):
    array = np.ones(2, np.int16)
    monkeypatch.delitem(BY_NUMPY, array.dtype, raising=False)
    assert pliant.as_tensor(array).data_ptr() == array.ctypes.data


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("kind", [pliant.nn.Parameter, pliant.nn.Buffer])
def test_a_copy_keeps_its_class(duplicate, kind):
    assert type(duplicate(kind(pliant.ones(2)))) is kind


def test_a_leaf_that_was_frozen_for_a_while_keeps_its_tape_and_hooks():
    x = pliant.ones(1, requires_grad=True)
    x.register_hook(lambda grad: grad * 2)
    y = x * 3
    x.requires_grad_(False).requires_grad_(True)
    y.backward(inputs=[x])
    assert x.grad.item() == 6


def test_a_view_keeps_its_memory_when_its_parent_gets_other_data():
    parent = pliant.ones(3, requires_grad=True) * 1
    view = parent[1:]
    parent.data = pliant.zeros(3)
    assert (view.mul_(2).tolist(), parent.tolist()) == ([2, 2], [0, 0, 0])


def test_an_index_may_be_overwritten_before_backward():
    x, index = pliant.ones(2, requires_grad=True), pliant.tensor([1])
    picked = x[index]
    index.zero_()
    picked.backward()
    assert x.grad.tolist() == [0, 1]


def test_ops_can_be_pickled():
    """Modules hold them as activations, and data loaders send them to workers."""
    modules = pliant.fft, pliant.linalg, special
    ops = [getattr(pliant, name) for name in public_functions()] + [getattr(m, x) for m in modules for x in m.__all__]
    ops += [getattr(pliant.Tensor, name) for name in tensor_members() if not name.startswith("_")]
    for op in filter(inspect.isfunction, ops):
        assert pickle.loads(pickle.dumps(op)) is op
