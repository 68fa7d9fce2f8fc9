"""`pliant.save` and `pliant.load`."""

import collections
import http
import io
import json
import math
import os
import pathlib

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import pliant
from pliant.core import dtypes
from pliant.utils import serialization

# Written once from `everything()`. Every later release must open it, so it is never written again.
VERSION_1 = pathlib.Path(__file__).with_name("checkpoint_v1.safetensors")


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


def described(value):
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


@pytest.mark.parametrize("value", [np.ma.array([1], mask=[True]), http.HTTPStatus.OK, np.array(["a"]), range(2)])
def test_what_would_not_come_back_is_refused_with_its_place(value):
    with pytest.raises(TypeError, match=r"at 'log\.0'"):
        saved({"log": [value]})


def test_a_file_of_another_kind_is_quoted():
    with pytest.raises(RuntimeError, match="begins with b'version https://git-lfs"):
        pliant.load(io.BytesIO(b"version https://git-lfs.github.com/spec/v1\n"))


def test_version_1_still_opens():
    assert described(pliant.load(VERSION_1)) == described(everything())


def test_state_dicts_pass_to_and_from_pytorch():
    ours, theirs = pliant.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    theirs.load_state_dict(safetensors.torch.load(saved(ours.state_dict())))
    assert theirs.weight.tolist() == ours.weight.tolist()
    ours.load_state_dict(pliant.load(io.BytesIO(safetensors.torch.save(theirs.bfloat16().state_dict()))))
    assert theirs.weight.tolist() == ours.weight.tolist()


def test_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "state"
    pliant.save([1], path)
    with pytest.raises(TypeError, match=r"SGD at 'run.optimizer'; save its state_dict"):
        pliant.save({"run": {"optimizer": pliant.optim.SGD(pliant.nn.Linear(1, 1).parameters())}}, path)

    def fail(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        pliant.save([2], path)
    assert (pliant.load(path), os.listdir(tmp_path)) == ([1], ["state"])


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
        patch.setattr(serialization, "FORMAT_VERSION", 2)
        contents = saved([1])
    with pytest.raises(RuntimeError, match=r"version '2'.*upgrade"):
        pliant.load(io.BytesIO(contents))


@pytest.mark.parametrize(
    "structure",
    ['["eval", "1"]', '["tensor", "absent", false, false]', '["dict", [["list"], 1]]', "{", '["list",' * 10**5],
    ids=lambda structure: structure[:12],
)
def test_invalid_structure_is_refused(structure):
    metadata = {"version": "1", "structure": structure, "checksum": serialization._checksum(structure, {})}
    contents = safetensors.numpy.save({}, {f"pliant.{key}": value for key, value in metadata.items()})
    with pytest.raises(RuntimeError, match="structure is not valid"):
        pliant.load(io.BytesIO(contents))


def test_oversized_tensor_is_refused_without_allocating():
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    with pytest.raises(RuntimeError, match="damaged"):
        pliant.load(io.BytesIO(len(header).to_bytes(8, "little") + header))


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
