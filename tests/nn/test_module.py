"""`Module` and the containers: registration, walking, state, conversion, hooks, and what compiled code sees of them."""

import copy
import multiprocessing
import pickle
from collections import OrderedDict

import pytest
import torch

import pliant
from pliant import nn


def tree(T):
    """A model with shared, absent, non-persistent and contained parts."""
    shared = T.nn.Linear(2, 2)
    model = T.nn.Module()
    model.first, model.scale, model.again = shared, T.nn.Parameter(T.ones(1)), shared
    model.register_parameter("absent", None)
    model.register_buffer("count", T.tensor(0))
    model.mask = T.nn.Buffer(T.ones(2), persistent=False)
    model.stack = T.nn.Sequential(OrderedDict(norm=T.nn.BatchNorm1d(2), last=T.nn.Linear(2, 2)))
    model.stack.last.weight = shared.weight
    model.heads = T.nn.ModuleDict({"b": T.nn.PReLU(), "a": T.nn.ModuleList([T.nn.ReLU(), T.nn.PReLU()])})
    model.listed = T.nn.ParameterList([T.ones(1), "text", T.ones(2)])
    model.keyed = T.nn.ParameterDict({"z": T.ones(1), "y": T.ones(2)})
    return model


@pytest.mark.parametrize(
    "walk",
    [
        "named_parameters()",
        "named_parameters('top', remove_duplicate=False)",
        "named_parameters(recurse=False)",
        "named_buffers()",
        "named_children()",
        "state_dict(None, 'top.').items()",
        "named_modules()",
        "named_modules(remove_duplicate=False)",
        "state_dict().items()",
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_walks_give_pytorchs_names(walk):
    ours, theirs = ([name for name, _ in eval(f"model.{walk}", {"model": tree(T)})] for T in (pliant, torch))
    assert ours == theirs


def test_attributes_move_between_kinds_and_are_checked():
    model = nn.Linear(2, 2)
    model.extra = 3
    model.extra = nn.ReLU()
    model.bias = None
    assert (list(model.children()), list(model.state_dict())) == ([model.extra], ["weight"])
    del model.extra
    assert not hasattr(model, "extra")
    with pytest.raises(TypeError, match="'weight' must be a Parameter"):
        model.weight = pliant.ones(2, 2)
    for other in (nn.ReLU(), nn.Buffer(pliant.ones(2, 2))):
        with pytest.raises(TypeError, match="'weight' must be a Parameter"):
            model.weight = other
    with pytest.raises(AttributeError, match="not a buffer"):
        model.get_buffer("weight")
    with pytest.raises(KeyError, match="already exists"):
        model.register_buffer("in_features", pliant.ones(1))
    with pytest.raises(KeyError, match="dot"):
        model.add_module("a.b", nn.ReLU())
    with pytest.raises(AttributeError, match=r"call super\(\).__init__"):
        nn.Module.__new__(nn.Module).layer = model


def test_dotted_names_modes_and_apply():
    model, visited = tree(pliant), []
    assert model.get_parameter("stack.last.weight") is model.first.weight
    model.set_submodule("heads.a.0", nn.Tanh())
    assert isinstance(model.get_submodule("heads.a.0"), nn.Tanh)
    assert not any(module.training for module in model.eval().modules())
    model.stack.apply(lambda module: visited.append(type(module)))
    assert visited == [nn.BatchNorm1d, nn.Linear, nn.Sequential]


def test_loading_reports_every_problem_and_loads_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    before = model[0].bias.tolist()
    state = {"0.bias": pliant.zeros(2), "0.weight": pliant.zeros(2), "1.weight": [1], "other": pliant.zeros(1)}
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*1.bias.*Unexpected.*other.*size mismatch for 0.weight.*list"):
        model.load_state_dict(state)
    assert model[0].bias.tolist() == before
    keys = model.load_state_dict({"0.bias": pliant.ones(2).double(), "other": 1}, strict=False)
    assert (keys.unexpected_keys, len(keys.missing_keys), model[0].bias.tolist()) == (["other"], 3, [1, 1])


def test_assigning_integers_to_a_trained_parameter_loads_nothing():
    model = nn.Linear(1, 1)
    weight = model.weight
    with pytest.raises(RuntimeError, match="cannot have a gradient"):
        model.load_state_dict({"weight": pliant.ones(1, 1), "bias": pliant.tensor([1])}, assign=True)
    assert model.weight is weight


def test_batch_norm_loads_weights_that_have_no_counter():
    layer = nn.BatchNorm1d(2)
    layer.load_state_dict({name: pliant.full((2,), 3.0) for name in ("weight", "bias", "running_mean", "running_var")})
    assert layer.running_var.tolist() == [3, 3]


def test_loading_can_assign_and_carries_extra_state():
    class Tagged(nn.Linear):
        tag = "new"

        def get_extra_state(self):
            return self.tag

        def set_extra_state(self, tag):
            self.tag = tag

    source, target = Tagged(2, 2).double(), Tagged(2, 2)
    source.tag = "trained"
    target.load_state_dict(source.state_dict(), assign=True)
    source.bias.data.fill_(7)
    assert (target.tag, target.bias.tolist(), target.bias.requires_grad) == ("trained", [7, 7], True)


def test_conversion_keeps_parameters_and_leaves_integers():
    model = tree(pliant)
    weight = model.first.weight
    weight.grad = pliant.ones(2, 2)
    assert model.to("cpu", pliant.float64).to("cpu") is model
    assert model.first.weight is weight
    assert {weight.dtype, weight.grad.dtype, model.mask.dtype, model.stack.norm.running_var.dtype} == {pliant.float64}
    assert (model.count.dtype, "mask" in model.state_dict()) == (pliant.int64, False)
    with pytest.raises(TypeError, match="floating-point or complex"):
        model.to(pliant.int8)
    with pytest.raises(RuntimeError, match="CPU only"):
        model.cuda()


@pytest.mark.parametrize("target", ["T.float64", "T.DoubleTensor", "'torch.DoubleTensor'"])
def test_type_converts_integers_too(target):
    model = tree(pliant).type(eval(target, {"T": pliant}))
    assert {tensor.dtype for tensor in (*model.parameters(), *model.buffers())} == {pliant.float64}


def test_compile_in_place_keeps_state_hooks_and_copies():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), pliant.randn(3, 2)
    keys, want = list(model.state_dict()), model(x)
    model.compile(dynamic=True)
    model.register_forward_hook(lambda module, args, output: 2 * output)
    other = copy.deepcopy(model)
    nn.init.zeros_(other[0].weight)
    nn.init.zeros_(other[0].bias)
    pliant.testing.assert_close((model(x), model(x[:1]), other(x)), (2 * want, 2 * want[:1], 0 * want))
    assert (model.forward.compile_count, list(model.state_dict())) == (1, keys)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_writes_to_shared_memory(method):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 0))
    weight, fresh = model[0].weight, copy.deepcopy(model.state_dict())
    model.share_memory().share_memory()
    assert (model[0].weight is weight, weight.tolist()) == (True, [1, 1])
    state = {key: value + 2 for key, value in fresh.items()}
    process = multiprocessing.get_context(method).Process(target=model.load_state_dict, args=(state,))
    process.start()
    process.join()
    pliant.testing.assert_close(dict(model.state_dict()), state)


def test_parameters_and_buffers_keep_their_kind():
    parameter = nn.Parameter(pliant.ones(1))
    duplicate = copy.copy(parameter)
    parameter.data.fill_(3)
    assert (type(duplicate), duplicate.item(), duplicate.requires_grad) == (nn.Parameter, 3, True)
    assert nn.Buffer(parameter).requires_grad


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_keep_sharing(duplicate):
    model = tree(pliant)
    model.scale.requires_grad_(False)
    other = duplicate(model)
    assert other.stack.last.weight is other.first.weight is not model.first.weight
    other.count.add_(1)
    other.stack(pliant.randn(3, 2)).sum().backward()
    assert (model.count.item(), model.first.weight.grad, other.scale.requires_grad) == (0, None, False)
    assert (type(other.first.weight), other.first.weight.grad.shape) == (nn.Parameter, (2, 2))


@pytest.mark.parametrize("make", [nn.ModuleList, lambda modules: nn.Sequential(*modules)])
def test_lists_behave_as_lists(make):
    a, b, c, d = (nn.PReLU() for _ in range(4))
    modules = make([a, b])
    modules.insert(1, c)
    modules += [d]
    assert (list(modules), list(modules[1:3]), modules[-1]) == ([a, c, b, d], [c, b], d)
    assert modules.pop(0) is a
    modules[1] = a
    assert (list(modules + make([b])), list(modules.state_dict())) == (
        [c, a, d, b],
        ["0.weight", "1.weight", "2.weight"],
    )
    with pytest.raises(IndexError, match="out of range"):
        modules[3]
    with pytest.raises(TypeError, match="must be a Module"):
        modules.append(pliant.relu)


def test_adding_to_a_slice_of_a_sequential_replaces_nothing():
    a, b, c, d = (nn.Tanh() for _ in range(4))
    assert list(nn.Sequential(a, b, c)[1:].append(d)) == [b, c, d]
    assert list(nn.Sequential(a, b, c)[1:].insert(0, d)) == [d, b, c]


def test_a_parameter_dict_orders_new_entries_as_pytorch_does():
    def keys(T):
        parameters, value = T.nn.ParameterDict({"z": T.ones(1)}), T.ones(1)
        for entries in ({"y": value, "x": value}, OrderedDict(w=value, v=value), [("u", value), ("t", value)]):
            parameters.update(entries)
        return list(T.nn.ParameterDict(parameters))

    assert keys(pliant) == keys(torch)


def test_dicts_and_parameter_containers():
    model = tree(pliant)
    assert isinstance(model.heads.pop("b"), nn.PReLU)
    model.keyed["x"] = pliant.zeros(3)
    del model.keyed["z"]
    model.listed.append(pliant.ones(3))
    assert (list(model.heads), list(model.keyed), model.listed[1]) == (["a"], ["y", "x"], "text")
    assert [name for name in model.state_dict() if name[0] in "lk"] == [
        "listed.0",
        "listed.2",
        "listed.3",
        "keyed.y",
        "keyed.x",
    ]


def test_repr_shows_the_tree():
    assert repr(nn.Sequential(nn.Linear(1, 2), nn.ModuleList([nn.Tanh()]))).splitlines() == [
        "Sequential(",
        "  (0): Linear(in_features=1, out_features=2, bias=True)",
        "  (1): ModuleList(",
        "    (0): Tanh()",
        "  )",
        ")",
    ]


@pytest.mark.parametrize("wrap", [lambda model: model, pliant.compile], ids=["eager", "compiled"])
def test_hooks_change_values_and_gradients_as_in_pytorch(wrap):
    def results(T, wrap):
        layer = T.nn.Softsign()

        @wrap
        def step(x):
            y = layer(x)
            y.sum().backward()
            return y.detach()

        def run():
            x = T.tensor([1.0, -3.0], requires_grad=True)
            return [*step(x).tolist(), *x.grad.tolist()]

        found = run()
        layer.register_forward_pre_hook(lambda module, args: args[0] * 2)
        layer.register_forward_hook(lambda module, args, output: output + args[0])
        with layer.register_forward_hook(
            lambda module, args, kwargs, output: output * 3, prepend=True, with_kwargs=True
        ):
            found += run()
        layer.register_full_backward_pre_hook(lambda module, grad_output: (grad_output[0] * 5,))
        layer.register_full_backward_hook(lambda module, grad_input, grad_output: (grad_input[0] - grad_output[0],))
        return found + run()

    assert results(pliant, wrap) == pytest.approx(results(torch, lambda model: model), rel=1e-5)


def test_backward_hook_of_a_compiled_module_runs_in_a_backward_pass_from_outside():
    layer, x = nn.Tanh(), pliant.ones(1, requires_grad=True)
    layer.register_full_backward_hook(lambda module, grad_input, grad_output: (grad_output[0] * 7,))
    pliant.compile(layer)(x).backward()
    assert x.grad.item() == 7


def test_hooks_run_after_an_error_and_without_input_gradients():
    layer, calls = nn.Linear(2, 1), []
    layer.register_forward_hook(lambda module, args, output: calls.append(output is None), always_call=True)
    layer.register_full_backward_hook(lambda module, grad_input, grad_output: calls.append(grad_input))
    with pytest.raises(RuntimeError):
        layer(pliant.ones(3))
    layer(pliant.ones(2)).backward()
    assert calls == [True, False, (None,)]


@pytest.mark.parametrize(
    "change",
    [
        "model.eval()",
        "model[1].negative_slope = 0.5",
        "model[0].bias = None",
        "model[0].weight = nn.Parameter(pliant.eye(2))",
        "model[1] = nn.Tanh()",
        "model.append(nn.Tanh())",
        "model.insert(0, nn.Tanh())",
        "del model[1]",
        "model[0].load_state_dict(nn.Linear(2, 2).state_dict())",
    ],
)
def test_compiled_model_sees_a_change(change):
    pliant.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(), nn.RReLU(0.0, 1.0)).requires_grad_(False),
        pliant.randn(9, 2),
    )

    def seeded(function):
        pliant.manual_seed(1)
        with pliant.no_grad():
            return function(x).flatten().tolist()

    compiled = pliant.compile(model)
    before = seeded(compiled)
    exec(change)
    assert seeded(compiled) == pytest.approx(seeded(model), abs=1e-6) != before
