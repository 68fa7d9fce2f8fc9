"""What only an untaken arm or an empty loop uses has no gradient, and is not optimized, as in PyTorch."""

import itertools

import pytest
import torch

import pliant
from pliant.testing import assert_close


def one_arm(layers, x):
    early = layers[1](x)
    y = layers[0](x)
    if x.sum() > 0:
        y = layers[2](y) + early
    return y.sum()


def both_arms(layers, x):
    y = layers[1](x) if x.sum() > 0 else layers[2](x)
    return layers[0](y).sum()


def nested_arms(layers, x):
    y = layers[0](x)
    if x.sum() > 0:
        y = layers[1](y)
        if x.shape[0] > 2:
            y = layers[2](y)
    return y.sum()


def experts(layers, x):
    y = layers[0](x)
    for sign, expert in ((1, layers[1]), (-1, layers[2])):
        chosen = (sign * x[:, 0] > 0).nonzero()[:, 0]
        if chosen.shape[0] > 0:
            y = y.index_add(0, chosen, expert(x[chosen]))
    return y.sum()


def loop(layers, x):
    state, inputs = layers[0].bias * 2, layers[1](x)
    for step in range(x.shape[0]):
        state = (layers[2](state) + inputs[step]).tanh()
    return state.sum()


def arm_in_loop(layers, x):
    state, inputs = layers[0].bias * 2, layers[1](x)
    for step in range(x.shape[0]):
        if x[step, 0] > 0:
            state = (layers[2](state) + inputs[step]).tanh()
    return state.sum()


def looked_up_rows(layers, x):
    rows = layers[3]((x[:, 0] > 0).long())
    y = layers[0](x)
    if x.sum() > 0:
        y = y * rows
    return y.sum()


def guarded_root(layers, x):
    # The derivative of each root is infinite exactly when its arm is skipped.
    y = layers[0](x)
    scale = (y.square().sum() * (x.sum() > 0)).sqrt()
    if scale > 0:
        y = y / scale
    total = y.sum()
    for step in range(x.shape[0]):
        length = (layers[1](total * x[step]).square().sum() * (x[step, 0] > 0)).sqrt()
        if length > 0:
            total = total / length
    return total


def one_of_two_results(layers, x):
    first, second = layers[0].bias * 2, layers[1].bias * 2
    if x[:1].sum() > 0:
        first, second = first.sin(), layers[2](second)
    for step in range(x.shape[0]):
        if x[step, 0] > 0:
            first, second = first.tanh(), second * layers[3].weight[0]
    if x.sum() > 2:
        first = first * second
    return first.sum()


MODELS = [one_arm, both_arms, nested_arms, experts, loop, arm_in_loop, looked_up_rows, guarded_root, one_of_two_results]
BATCHES = [[1, 2, -1], [-1, -2], [], [3], [-1], [2, -3, 4, 1], []]


def adamw(T, parameters):
    return T.optim.AdamW(parameters, lr=0.1, weight_decay=0.5)


def adagrad(T, parameters):
    return T.optim.Adagrad(parameters, lr=0.1, lr_decay=0.5)


def train(T, model, compiled_part=None, make_optimizer=adamw, passes=1):
    """The parameters and gradients after each step, and the function that was compiled."""
    layers = T.nn.ModuleList([*(T.nn.Linear(2, 2) for _ in range(3)), T.nn.Embedding(2, 2)]).double()
    for position, parameter in enumerate(parameters := list(layers.parameters())):
        parameter.data.copy_((T.arange(parameter.numel()).double() + position).sin().view(parameter.shape))
    optimizer = make_optimizer(T, parameters)
    forward = T.compile(model) if compiled_part == "forward" else model

    def step(x):
        optimizer.zero_grad()
        for sign in (1, -1)[:passes]:
            forward(layers, sign * x).backward()
        T.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    run = T.compile(step) if compiled_part == "step" else step
    seen = []
    for rows in BATCHES:
        run(T.tensor(rows, dtype=T.float64)[:, None] * T.tensor([1.0, 0.5]))
        seen += [(x.tolist(), None if x.grad is None else x.grad.tolist()) for x in parameters]
    return seen, forward if compiled_part == "forward" else run


def assert_same(seen, expected):
    assert [gradient is None for _, gradient in seen] == [gradient is None for _, gradient in expected]
    for ours, theirs in zip(itertools.chain(*seen), itertools.chain(*expected), strict=True):
        assert_close(
            pliant.tensor(ours or 0.0, dtype=pliant.float64), pliant.tensor(theirs or 0.0, dtype=pliant.float64)
        )


@pytest.mark.parametrize("part", ["forward", "step"])
@pytest.mark.parametrize("model", MODELS)
def test_training_leaves_unused_parameters_alone_with_one_compile(model, part):
    seen, compiled = train(pliant, model, part)
    assert_same(seen, train(torch, model)[0])
    assert compiled.compile_count == 1


@pytest.mark.parametrize("model", [experts, looked_up_rows])
def test_gradients_that_may_be_absent_accumulate(model):
    options = {"make_optimizer": adagrad, "passes": 2}
    seen, compiled = train(pliant, model, "step", **options)
    assert_same(seen, train(torch, model, **options)[0])
    assert compiled.compile_count == 1


def test_an_optimizer_of_the_users_sees_none():
    def decaying(T, parameters):
        class Decaying(T.optim.Optimizer):
            def step(self):
                for parameter in parameters:
                    if parameter.grad is not None:
                        parameter.data.mul_(0.5).sub_(parameter.grad)

        return Decaying(parameters, {})

    seen, compiled = train(pliant, loop, "step", decaying)
    assert_same(seen, train(torch, loop, make_optimizer=decaying)[0])
    # One program for the batches with steps, and one for those without.
    assert compiled.compile_count == 2


def shrink(parameter):
    parameter.data.mul_(0.9)


@pytest.mark.parametrize(
    "register",
    [
        lambda parameter: parameter.register_hook(lambda gradient: gradient + 1),
        lambda parameter: parameter.register_post_accumulate_grad_hook(shrink),
    ],
)
def test_hooks_do_not_act_on_a_gradient_that_is_absent(register):
    def hooked(T, parameters):
        for parameter in parameters:
            register(parameter)
        return adamw(T, parameters)

    assert_same(train(pliant, one_arm, "step", hooked)[0], train(torch, one_arm, make_optimizer=hooked)[0])
