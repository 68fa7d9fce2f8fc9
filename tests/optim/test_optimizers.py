"""Optimizers follow PyTorch's trajectories, eager and compiled, and exchange state dicts with it."""

import numpy as np
import pytest
import torch

import pliant

CONFIGURATIONS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.1, "maximize": True, "eps": 0.01}),
    ("AdamW", {"weight_decay": 0.3}),
    ("Adagrad", {"lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adadelta", {"rho": 0.8, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.7, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adamax", {"weight_decay": 0.1, "maximize": True}),
    ("RAdam", {"betas": (0.8, 0.7), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("Rprop", {"step_sizes": (0.03, 0.12)}),
    ("NAdam", {"weight_decay": 0.1, "momentum_decay": 0.5}),
    ("ASGD", {"lambd": 0.1, "t0": 2, "weight_decay": 0.1}),
]
# These keep a rate or a product of momenta in float32, and round it at other points than PyTorch does.
SINGLE_PRECISION = ("NAdam", "ASGD")
configurations = pytest.mark.parametrize(("name", "options"), CONFIGURATIONS, ids=str)


class Problem:
    """A real matrix, a complex vector in a group of its own, and a parameter that gets no gradient."""

    def __init__(self, T, name, options):
        rng = np.random.default_rng(0)
        arrays = rng.normal(size=(2, 3)), rng.normal(size=3) + 1j * rng.normal(size=3), np.ones(2)
        self.T = T
        self.tolerance = 1e-6 if name in SINGLE_PRECISION else 1e-10
        self.parameters = real, complex_, unused = [T.nn.Parameter(T.tensor(array)) for array in arrays]
        groups = [{"params": [real, unused]}, {"params": complex_, "lr": 0.05}]
        self.optimizer = getattr(T.optim, name)(groups, lr=0.1, **options)

    def step(self, x):
        self.optimizer.zero_grad()
        ((x @ self.parameters[0]).sin() * self.parameters[1] + 1).abs().sum().backward()
        self.optimizer.step()

    def run(self, count, step=None):
        for index in range(count):
            (step or self.step)(self.T.tensor(np.random.default_rng(index).normal(size=(index + 2, 2))))
            self.optimizer.param_groups[0]["lr"] *= 0.9
        return self

    def assert_like(self, other):
        for ours, theirs in zip(self.parameters, other.parameters):
            np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), self.tolerance, atol=1e-12)


@configurations
def test_trajectory_is_pytorchs(name, options):
    Problem(pliant, name, options).run(5).assert_like(Problem(torch, name, options).run(5))


@pytest.mark.parametrize(("name", "options"), [CONFIGURATIONS[index] for index in (2, 4, 5, 6, 8, 12, 14)], ids=str)
def test_compiled_step_compiles_once_through_changes_of_rate_and_loading(name, options):
    ours = Problem(pliant, name, options)
    step = pliant.compile(ours.step)
    ours.run(3, step).optimizer.load_state_dict(ours.optimizer.state_dict())
    ours.run(2, step).assert_like(Problem(torch, name, options).run(3).run(2))
    assert step.compile_count == 1


def converted(value, T):
    if isinstance(value, dict):
        return {key: converted(item, T) for key, item in value.items()}
    return T.tensor(value.numpy()) if hasattr(value, "numpy") else value


@configurations
@pytest.mark.parametrize(("source", "target"), [(torch, pliant), (pliant, torch)], ids=["from_pytorch", "to_pytorch"])
def test_state_dict_is_interchangeable_with_pytorchs(name, options, source, target):
    first, second = Problem(source, name, options).run(3), Problem(target, name, options)
    assert first.optimizer.param_groups[0].keys() == second.optimizer.param_groups[0].keys()
    second.optimizer.load_state_dict(converted(first.optimizer.state_dict(), target))
    for old, new in zip(first.parameters, second.parameters):
        new.data.copy_(converted(old.detach(), target))
    second.run(2).assert_like(first.run(2))


def test_compiled_step_sees_options_turned_on_and_parameters_thawed():
    def trained(T, wrap):
        problem = Problem(T, "SGD", {"weight_decay": 0.0})
        problem.parameters[0].requires_grad_(False)
        step = wrap(problem.step)
        problem.run(2, step).parameters[0].requires_grad_()
        problem.optimizer.param_groups[0].update(momentum=0.9, dampening=0.5, weight_decay=0.1)
        return problem.run(3, step)

    trained(pliant, pliant.compile).assert_like(trained(torch, lambda step: step))


def test_state_follows_a_model_that_is_converted_after_the_optimizer_was_made():
    pliant.manual_seed(0)
    model = pliant.nn.Linear(2, 1)
    optimizer = pliant.optim.Adam(model.named_parameters(), lr=pliant.tensor(0.5))
    before = model.double().bias.item()
    assert optimizer.step(lambda: model(pliant.ones(2).double()).sum().backward() or "loss") == "loss"
    assert optimizer.state[model.bias]["exp_avg"].dtype is pliant.float64
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
    assert model.bias.item() == pytest.approx(before - 0.5)


def test_half_precision_update_does_not_lose_epsilon():
    parameter = pliant.nn.Parameter(pliant.ones(2).half())
    parameter.grad = pliant.tensor([0.0, 1.0]).half()
    pliant.optim.Adam([parameter], lr=0.5).step()
    assert parameter.tolist() == [1.0, 0.5]


def test_optimizer_written_for_pytorch_works_compiled():
    def trained(T, wrap):
        class Signum(T.optim.Optimizer):
            @T.no_grad()
            def step(self):
                for group in self.param_groups:
                    for parameter in group["params"]:
                        state = self.state[parameter]
                        if not state:
                            state.update(count=0, total=T.zeros_like(parameter))
                        state["count"] += 1
                        parameter.sub_(state["total"].add_(parameter.grad).sign() * group["lr"] / state["count"])

        problem = Problem(T, "SGD", {})
        problem.optimizer = Signum(problem.parameters[:1], {"lr": 0.1})
        return problem.run(4, wrap(problem.step))

    trained(pliant, pliant.compile).assert_like(trained(torch, lambda step: step))


@pytest.mark.parametrize(
    "source",
    [
        "group = {'params': [p]}; o = SGD([group], 1.0); group['lr'] = 0.5",
        "o = AdamW([p]); o.load_state_dict(Adam([p], 0.1, weight_decay=0.5).state_dict())",
        "o = SGD([p], 0.1, 0.5, 0.5); o.load_state_dict(o.state_dict() | {'state': {0: {'momentum_buffer': None}}})",
        "o = SGD([p], 0.1); o.__setstate__({'param_groups': [o.param_groups[0] | {'lr': 0.2}]})",
    ],
)
def test_a_step_follows_settings_however_they_arrive(source):
    def stepped(T):
        names = {**vars(T.optim), "p": T.nn.Parameter(T.ones(1))}
        exec(source, names)
        names["p"].grad = T.ones(1)
        names["o"].step()
        return names["p"].item()

    assert stepped(pliant) == pytest.approx(stepped(torch))


def test_a_parameter_that_is_listed_twice_warns():
    with pytest.warns(UserWarning, match="duplicate"):
        pliant.optim.SGD([pliant.ones(1)] * 2)


def test_state_of_another_model_is_refused_and_changes_nothing():
    ours, other = (pliant.optim.Adam(pliant.nn.Linear(size, 1).parameters(), lr=size / 10) for size in (2, 3))
    saved = other.state_dict()
    saved["state"][0]["exp_avg"].fill_(1)
    with pytest.raises(ValueError, match=r"'exp_avg' has shape \(1, 3\)"):
        ours.load_state_dict(saved)
    assert ours.param_groups[0]["lr"] == 0.2


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("SGD([])", ValueError, "empty parameter list"),
        ("SGD(p)", TypeError, "put it in a list"),
        ("SGD([p * 2])", ValueError, "non-leaf"),
        ("SGD([{'params': p}, {'params': p}])", ValueError, "more than one group"),
        ("SGD([p], lr=-1)", ValueError, "lr must be 0 or more"),
        ("SGD([p], nesterov=True)", ValueError, "nesterov needs momentum"),
        ("Adam([p], betas=(0.9, 1.0))", ValueError, "betas"),
        ("Adam([p], differentiable=True)", NotImplementedError, "differentiable"),
        ("Adam([p]).load_state_dict({'param_groups': [], 'state': {}})", ValueError, "saved groups"),
    ],
)
def test_bad_arguments_are_explained(source, error, message):
    with pytest.raises(error, match=message):
        eval(source, {**vars(pliant.optim), "p": pliant.nn.Parameter(pliant.ones(2))})
