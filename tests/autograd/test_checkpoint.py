import weakref

import numpy as np
import pytest

import pliant
from pliant import nn
from pliant.testing import assert_close, check_op
from pliant.utils.checkpoint import checkpoint, checkpoint_sequential


def training_step(run):
    pliant.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2), nn.Dropout(), nn.Tanh())
    run(model, pliant.randn(5, 3))
    return [parameter.grad for parameter in model.parameters()], pliant.rand(3)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=False).sum().backward(),
        lambda model, x: checkpoint(checkpoint, model, x).sum().backward(),
        lambda model, x: checkpoint_sequential(model, 3, x).sum().backward(),
        lambda model, x: pliant.compile(lambda x: checkpoint(model, x).sum().backward())(x),
        lambda model, x: checkpoint(pliant.compile(model), x).sum().backward(),
    ],
)
def test_gradients_and_random_numbers_are_those_of_a_plain_call(run):
    assert_close(training_step(run), training_step(lambda model, x: model(x).sum().backward()))


def test_nested_results_related_arguments_and_second_derivatives():
    def function(x):
        y = x.sin()
        return checkpoint(lambda a, b: {"product": (a * b * y).exp(), "others": [a, b[1:], a > 0]}, x, b=y)

    check_op(function, np.array([0.5, 1.0, -0.25]), modes=())


def test_activations_are_not_kept():
    memories = []

    def function(x):
        hidden = x.exp()
        memories.append(weakref.ref(hidden._data))
        return hidden.sin()

    y = checkpoint(function, pliant.ones(3, requires_grad=True))
    assert memories[0]() is None
    y.sum().backward()
    assert len(memories) == 2 and memories[1]() is None


def test_hooks_outside_run_once():
    x, seen = pliant.ones(1, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(grad.item()))
    checkpoint(lambda y: y * 3, x).backward()
    assert seen == [3]


def test_a_change_to_what_a_compiled_call_saved_raises():
    weight = pliant.ones(1, requires_grad=True)
    y = checkpoint(pliant.compile(lambda x: x * weight), pliant.ones(1, requires_grad=True))
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()


def test_a_change_before_backward_raises():
    x, weights = pliant.ones(1, requires_grad=True), [pliant.ones(1, requires_grad=True)]
    y = checkpoint(lambda x: x * weights[0], x)
    weights[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()
    y = checkpoint(lambda x: x * weights[0], x)
    weights[0] = pliant.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="something else"):
        y.backward()
