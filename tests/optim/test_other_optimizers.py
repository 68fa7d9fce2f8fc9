"""Optimizers that look at a parameter as a whole, at rows of it, or at the loss; and averages of weights."""

import numpy as np
import pytest
import torch

import pliant


def normal(T, *shape, seed=0):
    return T.tensor(np.random.default_rng(seed).normal(size=shape))


def assert_same(program, tolerance=1e-9, wrap=lambda function: function):
    for ours, theirs in zip(program(pliant, wrap), program(torch, lambda function: function), strict=True):
        np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), tolerance, tolerance)


def compiled_once(function):
    compiled = pliant.compile(function)

    def call(*args):
        result = compiled(*args)
        assert compiled.compile_count == 1
        return result

    return call


modes = pytest.mark.parametrize("wrap", [lambda function: function, compiled_once], ids=["eager", "compiled"])


@modes
@pytest.mark.parametrize(
    ("name", "options", "shapes", "tolerance"),
    [
        ("Adafactor", {"lr": 0.6, "weight_decay": 0.1, "d": 1.1}, [(2, 3, 4), (4,)], 1e-9),
        ("RAdam", {"lr": 0.1, "betas": (0.5, 0.9)}, [(3,)], 1e-9),
        # It rounds to bfloat16.
        ("Muon", {"lr": 0.02, "ns_steps": 2}, [(4, 2), (2, 3)], 2e-3),
    ],
)
def test_trajectory_is_pytorchs(name, options, shapes, tolerance, wrap):
    def program(T, wrap):
        weights = [normal(T, *shape).requires_grad_() for shape in shapes]
        optimizer = getattr(T.optim, name)(weights, **options)

        @wrap
        def step(x):
            optimizer.zero_grad()
            sum((weight * x.sum()).sin().sum() for weight in weights).backward()
            optimizer.step()

        for size in range(2, 10):
            step(normal(T, size) / 2)
        return weights

    assert_same(program, tolerance, wrap)


@pytest.mark.parametrize("name", ["Rprop", "ASGD"])
def test_the_first_step_takes_the_rate_that_a_scheduler_has_set(name):
    def program(T, wrap):
        weight = T.ones(1, requires_grad=True)
        optimizer = getattr(T.optim, name)([weight], lr=0.5)
        T.optim.lr_scheduler.ConstantLR(optimizer, 0.1)
        weight.sum().backward()
        optimizer.step()
        return [weight]

    assert_same(program, 1e-6)


@modes
@pytest.mark.parametrize("reads_gradient", [False, True])
def test_sparse_adam_leaves_unused_rows_alone(reads_gradient, wrap):
    def program(T, wrap):
        table = T.nn.Embedding.from_pretrained(normal(T, 6, 2), freeze=False, sparse=True)
        optimizer = T.optim.SparseAdam(table.parameters(), lr=0.1)

        @wrap
        def step(indices):
            optimizer.zero_grad()
            table(indices).sin().sum().backward()
            if reads_gradient:
                table.weight.grad.mul_(2)
            optimizer.step()

        for indices in ([1, 3, 1], [4, 0], [3, 3, 3, 2]):
            step(T.tensor(indices))
        return table.weight, optimizer.state[table.weight]["exp_avg"]

    assert_same(program, wrap=wrap)


@pytest.mark.parametrize("name", ["SparseAdam", "SGD"])
def test_a_gradient_may_be_a_sparse_tensor(name):
    def program(T, wrap):
        weight = normal(T, 3, 2).requires_grad_()
        optimizer = getattr(T.optim, name)([weight], lr=0.1)
        for positions in ([[0, 2, 0], [1, 0, 1]], [[0, 1, 1], [0, 0, 1]]):
            weight.grad = T.sparse_coo_tensor(T.tensor(positions), normal(T, 3), (3, 2), check_invariants=True)
            optimizer.step()
        return [weight]

    assert_same(program)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.02, "history_size": 2},
        {"line_search_fn": "strong_wolfe"},
        {"line_search_fn": "strong_wolfe", "lr": 30, "max_eval": 5},
        {"line_search_fn": "strong_wolfe", "lr": 1e-3},
    ],
    ids=str,
)
def test_lbfgs_evaluates_the_points_that_pytorchs_does(options, seed):
    def program(T, wrap):
        x, z = normal(T, 4, seed=seed).requires_grad_(), (normal(T, 2) * (1 + 2j)).requires_grad_()
        optimizer, losses = T.optim.LBFGS([x, z, T.ones(1, dtype=x.dtype)], max_iter=6, **options), []

        def closure():
            optimizer.zero_grad()
            losses.append((5 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() + (z - 1).abs().square().sum())
            losses[-1].backward()
            return losses[-1].detach()

        return [optimizer.step(closure), optimizer.step(closure), x, z, *losses]

    assert_same(program, 1e-7)


def test_lbfgs_stays_at_a_minimum_and_puts_parameters_back_after_an_error():
    x = pliant.zeros(2, requires_grad=True)
    optimizer = pliant.optim.LBFGS([x], line_search_fn="strong_wolfe")

    def closure(goal):
        if x.any():
            raise KeyboardInterrupt
        optimizer.zero_grad()
        (loss := (x - goal).square().sum()).backward()
        return loss

    assert optimizer.step(lambda: closure(0)) == 0
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(lambda: closure(1))
    assert not x.any()


@pytest.mark.parametrize("averaging", ["{}", "dict(multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)"])
def test_weight_averaging_is_pytorchs(averaging):
    def program(T, wrap):
        swa = T.optim.swa_utils
        model = T.nn.BatchNorm1d(3).double()
        optimizer = T.optim.SGD(model.parameters(), lr=0.5)
        averaged, schedule = swa.AveragedModel(model, **eval(averaging, vars(swa))), swa.SWALR(optimizer, 0.1, 3)
        batches = [normal(T, 4, 3, seed=seed) for seed in range(5)]
        for x in batches:
            model(x).sin().sum().backward()
            optimizer.step()
            schedule.step()
            averaged.update_parameters(model)
        before = averaged.module.running_var.clone()
        swa.update_bn(batches, averaged)
        return [before, *averaged.state_dict().values()]

    assert_same(program, 1e-6)


def test_hooks_run_as_pytorchs():
    def events(T):
        optimizer, seen = T.optim.SGD([T.ones(1, requires_grad=True)]), []
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: "replaced"}))
        with optimizer.register_step_post_hook(lambda _, args, kwargs: seen.append((len(args), list(kwargs)))):
            seen.append(optimizer.step())
        optimizer.step()
        optimizer.register_state_dict_pre_hook(lambda _: seen.append("second"))
        optimizer.register_state_dict_pre_hook(lambda _: seen.append("first"), prepend=True)
        optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": saved})
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
        optimizer.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
        optimizer.load_state_dict(optimizer.state_dict())
        return seen

    assert events(pliant) == events(torch)
