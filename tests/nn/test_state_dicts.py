"""Modules that take part in saving and loading their own state, against PyTorch."""

import copy

import numpy as np
import pytest
import torch

import pliant
from pliant import nn


def listed(state):
    return {key: value.tolist() for key, value in state.items()}


def overriding(T):
    class Scaled(T.nn.Module):
        _version = 2

        def __init__(self):
            super().__init__()
            self.register_buffer("variance", T.ones(2))
            self.scale = 1.0

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "scale"] = T.tensor(self.scale)

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2:
                state[prefix + "variance"] = state.pop(prefix + "deviation") ** 2
            self.scale = state.pop(prefix + "scale").item()
            super()._load_from_state_dict(state, prefix, metadata, *rest)
            self.factor = self.variance.rsqrt()

    model, old = T.nn.Sequential(Scaled()), {"0.deviation": T.tensor([2.0, 4.0]), "0.scale": T.tensor(3.0)}
    model.load_state_dict(old)
    other = T.nn.Sequential(Scaled())
    other.load_state_dict(model.state_dict())
    return list(old), listed(other.state_dict()), other[0].factor.tolist(), model.state_dict()._metadata


def hooked(T):
    model, log = T.nn.Sequential(T.nn.Linear(1, 1, bias=False), T.nn.Linear(1, 1)), []

    def rename(module, state, prefix, metadata):
        state[prefix + "w"] = state.pop(prefix + "weight")

    def restore(state, prefix, *rest):
        state[prefix + "weight"] = state.pop(prefix + "w")

    def forgive(module, keys):
        log.append((module[0].weight.item(), module[1].weight.item(), copy.deepcopy(tuple(keys))))
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    model[1].register_state_dict_pre_hook(lambda module, *arguments: log.append(arguments))
    handle = model[1].register_state_dict_post_hook(rename)
    model[1]._register_load_state_dict_pre_hook(restore)
    model[1].register_load_state_dict_pre_hook(lambda module, state, *rest: log.append((list(state), rest[:3])))
    model.register_load_state_dict_post_hook(forgive)
    model.load_state_dict({"0.weight": T.full((1, 1), 2.0), "1.w": T.full((1, 1), 3.0), "1.x": 0, "2.y": 0, "1": 0})
    log.append(list(model.state_dict()))
    handle.remove()
    return log, list(model.state_dict()), model(T.ones(1)).shape


@pytest.mark.parametrize("program", [overriding, hooked])
def test_a_modules_own_code_runs_as_in_pytorch(program):
    assert program(pliant) == program(torch)


@pytest.mark.parametrize("wrap", [lambda model: model, pliant.compile], ids=["plain", "compiled"])
def test_the_keys_of_pytorchs_compiled_modules_fit(wrap):
    model = nn.Sequential(nn.Linear(1, 1))
    state = {"_orig_mod.0._orig_mod.weight": pliant.full((1, 1), 2.0), "_orig_mod.0.bias": pliant.ones(1)}
    wrap(model).load_state_dict(state)
    assert listed(model.state_dict()) == {"0.weight": [[2]], "0.bias": [1]}
    with pytest.raises(RuntimeError, match=r"Unexpected.*_orig_mod\.0\.bias"):
        wrap(model).load_state_dict(state | {"0.bias": pliant.zeros(1)})


def test_a_scalar_of_an_old_release_has_one_dimension():
    layer = nn.BatchNorm1d(1)
    layer.load_state_dict({"num_batches_tracked": pliant.tensor([7])}, strict=False)
    assert layer.num_batches_tracked.tolist() == 7


@pytest.mark.parametrize("value", [torch.ones(1, 1, requires_grad=True), np.ones((1, 1)), [[1.0]]])
def test_the_advice_for_another_librarys_values_works(value):
    layer = nn.Linear(1, 1, bias=False)
    with pytest.raises(RuntimeError, match="convert it with") as refusal:
        layer.load_state_dict({"weight": value})
    advice = str(refusal.value).rpartition("convert it with ")[2]
    layer.load_state_dict({"weight": eval(advice.replace("tensor()", "tensor(value)"))})
    assert layer.weight.tolist() == [[1]]


def test_an_optimizer_updates_the_state_of_its_older_releases():
    class Counting(pliant.optim.Optimizer):
        def __setstate__(self, attributes):
            super().__setstate__(attributes)
            for entry in self.state.values():
                entry["step"] = pliant.tensor(entry["step"])

    optimizer = Counting([nn.Parameter(pliant.ones(1))], {})
    optimizer.load_state_dict({"state": {140_000: {"step": 3}}, "param_groups": [{"params": [140_000]}]})
    assert optimizer.state_dict()["state"][0]["step"].tolist() == 3
