"""Lazy modules, parametrized weights and the adaptive softmax, beside PyTorch's."""

import copy
import importlib
import pickle

import numpy as np
import pytest
import torch

import pliant
from pliant import nn
from pliant.nn.utils import parametrizations, parametrize
from pliant.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def normal(T, *shape):
    return T.tensor(np.random.default_rng(sum(shape)).normal(size=shape))


def built(T, source):
    names = {**vars(T.nn), **vars(T.nn.utils.parametrizations), "utils": T.nn.utils}
    return eval(source, names).double()


def twins(source, first_input=None):
    theirs, ours = built(torch, source), built(pliant, source)
    if first_input:
        theirs(normal(torch, *first_input))
    ours.load_state_dict({key: pliant.tensor(value.numpy()) for key, value in theirs.state_dict().items()})
    return ours, theirs


def outcome(module, outputs):
    module.zero_grad()
    outputs.sin().sum().backward()
    tensors = [outputs, *(parameter.grad for parameter in module.parameters()), *module.buffers()]
    return [tensor.detach().numpy().copy() for tensor in tensors]


def assert_alike(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, 1e-8, 1e-10)


LAZY = [
    ("LazyLinear(3)", (2, 5)),
    ("LazyConv1d(4, 2, groups=2)", (6, 5)),
    ("LazyConv2d(3, 2, bias=False)", (1, 2, 4, 4)),
    ("LazyConvTranspose1d(4, 2, stride=2, groups=2)", (2, 6, 3)),
    ("LazyConv3d(1, 1)", (2, 1, 2, 2)),
    ("LazyBatchNorm1d()", (4, 3)),
    ("LazyInstanceNorm1d()", (2, 3, 5)),
]


@pytest.mark.parametrize(("source", "shape"), LAZY)
def test_a_lazy_module_takes_its_sizes_from_an_input_or_a_state_dict(source, shape):
    loaded, theirs = twins(source, shape)
    assert_alike(outcome(loaded, loaded(normal(pliant, *shape))), outcome(theirs, theirs(normal(torch, *shape))))
    called = pickle.loads(pickle.dumps(copy.deepcopy(built(pliant, source))))
    called.load_state_dict(built(pliant, source).state_dict())
    called(normal(pliant, *shape))
    assert type(called).__name__ == type(theirs).__name__ and repr(called) == repr(loaded)
    assert called.weight.shape == theirs.weight.shape and called.weight.abs().min() > 0


def test_an_optimizer_made_before_the_first_call_trains_a_lazy_module():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyLinear(1).requires_grad_(False))
    optimizer = pliant.optim.Adam(model.parameters(), lr=0.1)
    with pytest.raises(ValueError, match="no shape yet"):
        model[0].weight.numel()
    model(pliant.ones(3)).sum().backward()
    before = model[0].weight.clone()
    optimizer.step()
    assert_close((model[0].weight - before).abs(), pliant.full((2, 3), 0.1), atol=1e-3, rtol=0)
    assert model[1].weight.grad is None


PARAMETRIZED = [
    ("weight_norm(Linear(3, 4))", (3,)),
    ("weight_norm(Conv1d(2, 3, 2), dim=2)", (2, 4)),
    ("weight_norm(weight_norm(Linear(3, 4), dim=None), 'bias')", (3,)),
    ("spectral_norm(ConvTranspose1d(2, 3, 2), n_power_iterations=2)", (2, 4)),
    ("spectral_norm(weight_norm(Linear(3, 4)))", (3,)),
    ("orthogonal(Linear(3, 4), orthogonal_map='cayley')", (3,)),
    ("orthogonal(Linear(3, 3))", (3,)),
    ("orthogonal(Linear(4, 2), use_trivialization=False)", (4,)),
    ("utils.weight_norm(Conv1d(2, 3, 2))", (2, 4)),
    ("utils.spectral_norm(Linear(3, 4))", (3,)),
]


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("source", "shape"), PARAMETRIZED)
def test_a_parametrized_layer_trains_as_pytorchs(source, shape, is_compiled):
    ours, theirs = twins(source)
    call = pliant.compile(ours) if is_compiled else ours
    for size in (2, 5):
        found = outcome(ours, call(normal(pliant, size, *shape)))
        assert_alike(found, outcome(theirs, theirs(normal(torch, size, *shape))))
    assert not is_compiled or call.compile_count == 1


@pytest.mark.parametrize("options", [{}, {"orthogonal_map": "cayley"}, {"use_trivialization": False}], ids=str)
@pytest.mark.parametrize("shape", [(4, 2), (2, 4)])
def test_an_orthogonal_weight_can_be_assigned(shape, options):
    layer = parametrizations.orthogonal(nn.Linear(*shape).double(), **options)
    for basis in (pliant.linalg.qr(normal(pliant, 4, 2)).Q, pliant.eye(4, 2).double()):
        layer.weight = basis.T if shape[0] == 4 else basis
        assert_close(layer.weight, basis.T if shape[0] == 4 else basis)


class Doubled(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return 2 * x

    def right_inverse(self, x):
        return x / 2


def test_a_parametrization_is_assigned_cached_copied_and_removed():
    layer, doubled = nn.Linear(2, 2), Doubled()
    original, value = layer.weight, layer.weight.clone()
    parametrize.register_parametrization(layer, "weight", doubled)
    assert layer.parametrizations.weight.original is original and layer.weight.equal(value)
    layer.weight = pliant.eye(2)
    assert original.equal(pliant.eye(2) / 2)
    doubled.calls = 0
    with parametrize.cached():
        assert layer.weight is layer.weight and doubled.calls == 1
    duplicate = copy.deepcopy(layer)
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Linear and layer.weight is original and original.equal(pliant.eye(2))
    assert duplicate.weight.equal(pliant.eye(2)) and parametrize.type_before_parametrizations(duplicate) is nn.Linear
    with pytest.raises(ValueError, match="unsafe=True"):
        parametrize.register_parametrization(layer, "weight", nn.Flatten(0))
    assert layer.weight is original


def test_the_two_forms_of_weight_norm_share_files_and_can_be_removed():
    older, newer = nn.utils.weight_norm(nn.Linear(3, 2)), parametrizations.weight_norm(nn.Linear(3, 2))
    newer.load_state_dict(older.state_dict())
    nn.utils.remove_weight_norm(older)
    parametrize.remove_parametrizations(newer, "weight")
    assert_close(older.state_dict(), newer.state_dict())
    with pytest.raises(ValueError, match="has not been applied"):
        nn.utils.remove_weight_norm(older)


def test_the_adaptive_softmax_is_pytorchs_and_compiles_once():
    ours, theirs = twins("AdaptiveLogSoftmaxWithLoss(8, 9, [1, 5], div_value=2.0)")
    compiled = pliant.compile(ours)
    for targets in ([0, 8, 3, 4], [6, 2, 2, 0, 5, 7]):
        x = [normal(T, len(targets), 8) for T in (pliant, torch)]
        expected = outcome(theirs, theirs(x[1], torch.tensor(targets)).output)
        assert_alike(outcome(ours, compiled(x[0], pliant.tensor(targets)).output), expected)
        assert_alike(outcome(ours, ours.log_prob(x[0])), outcome(theirs, theirs.log_prob(x[1])))
        assert ours.predict(x[0]).tolist() == theirs.predict(x[1]).tolist()
    rows = [pliant.jagged.from_lengths(each, pliant.tensor([2, 4])) for each in (x[0], pliant.tensor(targets))]
    assert_alike([ours(*rows).output.values().detach().numpy()], expected[:1])
    assert compiled.compile_count == 1
    with pytest.raises(RuntimeError, match="target 9"):
        ours(x[0][0], pliant.tensor(9))


def test_repeated_pruning_leaves_what_pytorchs_does():
    def pruned(T, model):
        prune = importlib.import_module(f"{T.__name__}.nn.utils.prune")
        prune.l1_unstructured(model[0], "weight", 0.2)
        prune.ln_structured(model[0], "weight", 1, n=2, dim=0)
        prune.ln_structured(model[0], "weight", 0.5, n=1, dim=0)
        prune.global_unstructured([(model[0], "weight"), (model[1], "bias")], prune.L1Unstructured, amount=0.3)
        found = outcome(model, model(normal(T, 2, 3)))
        original = model[0].weight_orig
        assert prune.is_pruned(model) and prune.remove(model[0], "weight").weight is original
        assert (prune.random_structured(model[1], "weight", 2, dim=1).weight == 0).all(0).sum() == 2
        return [*found, original.detach().numpy()]

    ours, theirs = twins("Sequential(Linear(3, 5), Linear(5, 4))")
    assert_alike(pruned(pliant, ours), pruned(torch, theirs))


def test_a_fused_layer_does_what_it_and_its_norm_did():
    for layer, is_transposed in ((nn.Conv1d(2, 3, 2, bias=False), False), (nn.ConvTranspose1d(2, 3, 2), True)):
        both, x = nn.Sequential(layer, nn.BatchNorm1d(3)).double(), normal(pliant, 4, 2, 5)
        both(x)
        assert_close(nn.utils.fuse_conv_bn_eval(*both.eval(), is_transposed)(x), both(x))


def test_a_step_with_a_lazy_module_is_compiled_whole_from_its_second_call():
    model = nn.LazyLinear(2)
    optimizer = pliant.optim.SGD(model.parameters(), 1.0)

    @pliant.compile
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    with pytest.warns(pliant.RecompileWarning, match="lazy"):
        step(pliant.ones(1, 3))
    weight, calls = model.weight.clone(), pliant.stats().eager_calls
    step(pliant.ones(2, 3))
    count = step.compile_count
    step(pliant.ones(5, 3))
    assert (step.compile_count, pliant.stats().eager_calls) == (count, calls)
    assert_close(model.weight, weight - 7)
