"""The behaviours of Paddle's auto-prune tests. Where Paddle and PyTorch differ, PyTorch's rule holds."""

import pytest

import pliant
from pliant import nn


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Call a function that takes no arguments, in one mode."""
    return lambda function: (pliant.compile(function) if request.param == "compiled" else function)()


@pytest.fixture
def layers():
    pliant.manual_seed(0)
    return nn.Linear(4, 4), nn.Linear(4, 4), pliant.randn(2, 4)


def has_gradients(*layers):
    return tuple(layer.weight.grad is not None for layer in layers)


def test_both_branches_of_a_product_get_gradients(run, layers):
    first, second, x = layers
    run(lambda: (first(x) * second(x)).mean().backward())
    assert has_gradients(first, second) == (True, True)


def test_a_detached_intermediate_cuts_its_branch(run, layers):
    first, second, x = layers
    run(lambda: (first(x).detach() * second(x)).mean().backward())
    assert has_gradients(first, second) == (False, True)
    with pytest.raises(RuntimeError, match="use detach"):
        first(x).requires_grad = False


@pytest.mark.parametrize("used", [0, 1])
def test_the_unused_half_of_a_split_gets_none(run, layers, used):
    layer, _, x = layers

    def step():
        halves = layer(x).split(2, dim=1)
        halves[1 - used].retain_grad()
        halves[used].mean().backward()
        return halves[1 - used].grad

    assert run(step) is None
    assert layer.bias.grad.view(2, 2).sum(1).tolist() == [1 - used, used]


def test_backward_from_a_non_scalar_needs_a_gradient(run, layers):
    layer, _, x = layers
    with pytest.raises(RuntimeError, match="scalar outputs"):
        run(lambda: layer(x).split(2, dim=1)[1].backward())
    run(lambda: layer(x).split(2, dim=1)[1].backward(pliant.ones(2, 2)))
    assert layer.bias.grad.tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_stopped_input_of_cat_gets_none(run, layers, position):
    first, second, x = layers

    def step():
        parts, stopped = [second(x), x], first(x).detach()
        parts.insert(position, stopped)
        pliant.cat(parts, dim=1).sum().backward()
        return stopped.grad

    assert run(step) is None
    assert has_gradients(first, second) == (False, True)


def test_a_weight_frozen_after_forward_is_not_updated(layers):
    first, second, x = layers
    before = first.weight.tolist(), second.weight.tolist()
    loss = second(first(x)).sum()
    second.weight.requires_grad = False
    loss.backward()
    pliant.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1).step()
    assert first.weight.tolist() != before[0] and second.weight.tolist() == before[1]


def test_backward_from_a_stopped_output_raises(run, layers):
    first, second, x = layers
    with pytest.raises(RuntimeError, match="does not require grad"):
        run(lambda: second(first(x)).sum().detach().backward())
    assert has_gradients(first, second) == (False, False)


def test_an_optimizer_skips_parameters_of_a_discarded_forward(run, layers):
    first, second, x = layers
    parameters, before = [*first.parameters(), *second.parameters()], first.weight.tolist()
    optimizer = pliant.optim.Adam(parameters)

    def step():
        first(x)
        second(x).sum().backward()
        nn.utils.clip_grad_norm_(parameters, 0.001)
        optimizer.step()

    run(step)
    assert has_gradients(first, second) == (False, True) and first.weight.tolist() == before


@pytest.mark.parametrize(
    "loss", [nn.functional.cross_entropy, lambda scores, label: (scores * nn.functional.one_hot(label, 4)).sum()]
)
def test_a_cast_to_integers_cuts_the_graph(run, layers, loss):
    first, second, x = layers
    run(lambda: loss(second(x), first(x)[:, 0].clamp(0, 3).long()).backward())
    assert has_gradients(first, second) == (False, True)


def test_backward_from_a_random_tensor_raises(run):
    with pytest.raises(RuntimeError, match="does not require grad"):
        run(lambda: pliant.randn(3).mean().backward())
