"""`pliant.save` and `pliant.load`."""

import argparse
import collections
import datetime
import fractions
import io
import math
import pathlib
import types

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import pliant
from pliant.core import dtypes
from pliant.ops.sparse.construction import sparse_coo_tensor
from pliant.utils import serialization

# Its files were written once, by the release that had their version. They are never written again.
FOLDER = pathlib.Path(__file__).parent


def everything():
    names = [*(f"int{bits}" for bits in (8, 16, 32, 64)), "float16", "bfloat16", "float32", "float64"]
    names = ["bool", "uint8", *names, "complex64", "complex128"]
    return {
        "tensors": collections.OrderedDict((name, pliant.tensor([0, 3]).to(dtypes.BY_NAME[name])) for name in names),
        "shapes": [pliant.tensor(1 - 2j), pliant.zeros(0, 3), pliant.arange(6).reshape(2, 3).transpose(0, 1)],
        "leaves": (pliant.nn.Parameter(pliant.ones(1)), pliant.ones(1, requires_grad=True), pliant.tensor(True)),
        "numbers": [2**70, -0.0, 0.1, math.inf, math.nan, True, None, 1 + 2j],
        "numpy": [np.arange(3, dtype=np.int16), np.float64(0.5)],
        "keys": {0: pliant.ones(1), "0": pliant.zeros(1), (1, "é"): {2}},
        "others": [b"\x00\xff", pliant.float16, pliant.Size((2, 3)), collections.Counter([4, 4]), {}],
        "__metadata__": pliant.ones(1),
    }


def additions():
    """What version 2 can hold besides."""
    rows = pliant.jagged.from_list([[[1.0, 2], [3, 4]], [], [[5, 6]]])
    dense = pliant.tensor([[0.0, 2], [3, 0], [0, 0]])
    repeating = sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,))
    names = ["uint16", "uint32", "uint64", *(name for name in dtypes.BY_NAME if name.startswith("float8"))]
    return {
        "jagged": [rows, rows.transpose(1, 2), rows @ rows.transpose(1, 2), rows.detach().requires_grad_()],
        "levels": pliant.jagged.from_list([[[1], [2, 3]], [[]]], levels=2),
        "sparse": [repeating, dense.to_sparse(1).requires_grad_(), dense.to_sparse_csr(), dense.to_sparse_csc()],
        "tensors": [pliant.tensor([1, 4]).to(dtypes.BY_NAME[name]) for name in names],
        "arguments": argparse.Namespace(folder=pathlib.Path("runs/é"), more=types.SimpleNamespace(depth=3)),
        "others": [pathlib.PureWindowsPath("C:/runs"), collections.deque([1], 3), bytearray(b"a"), -(2**2000)],
        "ranges": [
            range(1, 9, 2),
            slice(None, 3),
            np.array(["cat", "é"]),
            np.datetime64("2024-01-31"),
            np.array([b""]),
        ],
        "times": [datetime.datetime(2024, 1, 31, 1, tzinfo=datetime.UTC), datetime.date.min, datetime.timedelta(-1, 2)],
    }


def described(value):
    if isinstance(value, pliant.Tensor) and value.layout != pliant.strided and not value.is_nested:
        return repr(value)
    if isinstance(value, pliant.Tensor) and value.is_nested:
        return value.dtype, str(value.shape), value.requires_grad, value.tolist()
    if isinstance(value, pliant.Tensor):
        return type(value), value.dtype, value.shape, value.requires_grad, value.tolist()
    if isinstance(value, dict):
        return type(value), described(list(value.items()))
    return (type(value), [described(item) for item in value]) if isinstance(value, list | tuple) else repr(value)


def saved(value):
    pliant.save(value, file := io.BytesIO())
    return file.getvalue()


def test_round_trip_through_paths_and_files(tmp_path):
    pliant.save(everything(), tmp_path / "state")
    for file in (tmp_path / "state", str(tmp_path / "state"), io.BytesIO(saved(everything()))):
        assert described(pliant.load(file, map_location="cpu", weights_only=True)) == described(everything())
    assert pliant.load(io.BytesIO(saved(pliant.ones(2)))).add_(1).tolist() == [2, 2]
    assert pliant.load(io.BytesIO(saved(3))) == 3


def test_numpys_random_state_and_other_arrays_that_no_tensor_could_hold():
    generator, resumed = np.random.RandomState(1), np.random.RandomState()
    state, swapped = pliant.load(io.BytesIO(saved([generator.get_state(), np.arange(3, dtype=">f4")])))
    resumed.set_state(state)
    assert (resumed.rand(), swapped.tolist()) == (generator.rand(), [0, 1, 2])
    assert pliant.load(io.BytesIO(safetensors.numpy.save({"ids": np.ones(1, np.uint32)})))["ids"].dtype is pliant.uint32


@pytest.mark.parametrize("value", [np.ma.array([1], mask=[True]), fractions.Fraction(1), np.array([None]), print])
def test_what_would_not_come_back_is_refused_with_its_place(value):
    with pytest.raises(TypeError, match=r"at 'log\.0'"):
        saved({"log": [value]})


def test_a_file_of_another_kind_is_quoted():
    with pytest.raises(RuntimeError, match="begins with b'version https://git-lfs"):
        pliant.load(io.BytesIO(b"version https://git-lfs.github.com/spec/v1\n"))


def test_jagged_and_sparse_tensors_and_arguments_come_back():
    assert described(pliant.load(io.BytesIO(saved(additions())))) == described(additions())


@pytest.mark.parametrize("mmap", [False, True])
def test_the_files_of_every_version_still_open(mmap):
    assert described(pliant.load(FOLDER / "checkpoint_v1.safetensors", mmap=mmap)) == described(everything())
    assert described(pliant.load(FOLDER / "checkpoint_v2.safetensors", mmap=mmap)) == described(
        [everything(), additions()]
    )


def test_a_run_of_version_1_goes_on_as_it_did_there():
    """The file holds a whole model, the state of its optimizer and its scheduler, and the losses that came next."""
    run = pliant.load(FOLDER / "run_v1.safetensors")
    model, losses = run["model"], []
    optimizer = pliant.optim.AdamW(model.parameters())
    scheduler = pliant.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    optimizer.load_state_dict(run["optimizer"])
    scheduler.load_state_dict(run["scheduler"])
    for _ in run["losses"]:
        optimizer.zero_grad()
        loss = model["last"](model["layers"](run["tokens"]))[0].sin().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    assert losses == pytest.approx(run["losses"], rel=1e-6)


def test_plain_values_of_any_size_leave_the_header_small(monkeypatch):
    monkeypatch.setattr(serialization, "_LONGEST_STRUCTURE", 1000)
    value = {"w": [0.1] * 1000, "bytes": bytes(range(256)) * 999, "text": "é\udc80" * 99_999, "huge": 10**5000}
    contents = saved(value)
    assert pliant.load(io.BytesIO(contents)) == value
    assert int.from_bytes(contents[:8], "little") < 1000


def test_large_arrays_of_any_layout_come_back():
    grid = np.arange(2**19, dtype=np.float64).reshape(2, 1, 512, 512)
    arrays = [grid, grid.T, grid[:, :, ::-1], grid.astype(">f8"), (grid * 1j).T, np.broadcast_to(1.5, (2**18,))]
    np.testing.assert_equal(pliant.load(io.BytesIO(saved(arrays))), arrays)


def test_nesting_has_a_limit():
    value = None
    for _ in range(250):
        value = {"a": value}
    assert pliant.load(io.BytesIO(saved(value))) == value
    cycle = []
    cycle.append(cycle)
    for deeper in ([value], cycle):
        with pytest.raises(ValueError, match="contains itself, or is nested more than 250"):
            saved(deeper)


def test_the_versions_of_modules_come_back_with_a_state_dict():
    for T in (pliant, torch):
        T.save(state := T.nn.Sequential(T.nn.Linear(1, 1)).state_dict(), file := io.BytesIO())
        assert pliant.load(io.BytesIO(file.getvalue()))._metadata == state._metadata


@pytest.mark.parametrize(
    "value",
    [
        torch.ones(1),
        np.random.RandomState(0),
        np.ma.array([1], mask=[True]),
        type("Plain", (argparse.Namespace,), {})(a=1),
    ],
)
def test_the_advice_for_what_cannot_be_saved_works(value):
    with pytest.raises(TypeError) as refusal:
        saved(value)
    advised = eval(str(refusal.value).partition("; save ")[2].removesuffix(" instead").replace("its ", "value."))
    assert described(pliant.load(io.BytesIO(saved(advised)))) == described(advised)


def test_state_dicts_pass_to_and_from_pytorch():
    ours, theirs = pliant.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    theirs.load_state_dict(safetensors.torch.load(saved(ours.state_dict())))
    assert theirs.weight.tolist() == ours.weight.tolist()
    assert safetensors.torch.load(saved({"z": pliant.tensor([1j])}))["z"].tolist() == [1j]
    ours.load_state_dict(pliant.load(io.BytesIO(safetensors.torch.save(theirs.bfloat16().state_dict()))))
    assert theirs.weight.tolist() == ours.weight.tolist()


def test_every_truncation_and_changed_byte_is_noticed():
    value = {"weight": pliant.arange(4.0), "step": 7}
    contents = saved(value)
    for place in range(len(contents)):
        with pytest.raises(RuntimeError, match="damaged"):
            pliant.load(io.BytesIO(contents[:place]))
        with pytest.raises(RuntimeError, match="load: "):
            pliant.load(io.BytesIO(contents[:place] + bytes([contents[place] ^ 1]) + contents[place + 1 :]))


def test_newer_file_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 3)
        contents = saved([1])
    with pytest.raises(RuntimeError, match=r"version '3'.*upgrade"):
        pliant.load(io.BytesIO(contents))


@pytest.mark.parametrize("wrap", [lambda step: step, pliant.compile], ids=["eager", "compiled"])
def test_training_resumes_bit_for_bit(wrap, tmp_path):
    def start(seed):
        pliant.manual_seed(seed)
        model = pliant.nn.Sequential(pliant.nn.Linear(3, 4), pliant.nn.BatchNorm1d(4), pliant.nn.Dropout(0.3))
        optimizer = pliant.optim.AdamW(model.parameters())
        scheduler = pliant.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).sin().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
            return loss.detach()

        return (model, optimizer, scheduler), lambda: [step(pliant.randn(5 + n, 3)).item() for n in range(4)]

    parts, train = start(0)
    train()
    pliant.save({"parts": [part.state_dict() for part in parts], "random": pliant.get_rng_state()}, tmp_path / "run")
    expected = train(), described([part.state_dict() for part in parts])

    parts, train = start(1)
    checkpoint = pliant.load(tmp_path / "run")
    for part, state in zip(parts, checkpoint["parts"]):
        part.load_state_dict(state)
    pliant.set_rng_state(checkpoint["random"])
    assert (train(), described([part.state_dict() for part in parts])) == expected
