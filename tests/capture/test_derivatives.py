"""Gradients taken inside compiled functions, and through them from outside."""

import pytest

import pliant
from pliant import nn
from pliant.autograd import grad
from pliant.autograd.graph_derivative import GraphDerivative
from pliant.testing import assert_close


def leaf(size):
    return pliant.linspace(-1, 2, size, dtype=pliant.float64).requires_grad_()


def test_three_orders_through_a_data_dependent_size():
    def function(x, scale):
        kept = x[x > 0]
        return (kept.exp() * kept * scale).sum() / (kept.shape[0] + 1), x.sin()

    def derivatives(callee, size):
        x = leaf(size)
        levels = [callee(x, 0.5)[0]]
        for _ in range(3):
            levels.append(grad(levels[-1].square().sum(), x, create_graph=True)[0])
        return levels

    compiled = pliant.compile(function)
    for size in (5, 1, 0):
        assert_close(derivatives(compiled, size), derivatives(function, size))
    assert compiled.compile_count == 1


def test_an_input_that_only_an_unused_output_needs_gets_no_gradient():
    x, y = leaf(2), leaf(2)
    first, _, constant = pliant.compile(lambda x, y: (x * 2, y * y, y.detach() + 1))(x, y)
    first.sum().backward()
    assert (x.grad.tolist(), y.grad, constant.requires_grad) == ([2, 2], None, False)


def test_views_and_widening_casts_are_not_saved():
    compiled = pliant.compile(lambda x, w: (x.sin().double().expand(3, -1).t() * w).sum())
    compiled(leaf(2).float(), leaf(3))
    forward = GraphDerivative(compiled._programs[0].graph, [True, True]).graph
    assert [(len(value.shape), value.dtype) for value in forward.outputs[1:]] == [(1, pliant.float32)]


def test_a_copied_input_may_be_written_before_backward():
    x = leaf(3)
    argument = x * 1
    result = pliant.compile(lambda x: x.clone().sin())(argument)
    argument.zero_()
    assert_close(grad(result.sum(), x)[0], x.cos())


def test_a_written_input_gets_its_history():
    weight, target = leaf(3), pliant.ones(3, dtype=pliant.float64)
    pliant.compile(lambda x: x[1:].copy_(weight[1:].square()))(target)
    assert_close(grad(target.sum(), weight)[0], pliant.tensor([0, 1, 4], dtype=pliant.float64))


def test_saved_values_are_released():
    result = pliant.compile(lambda x: x.sin().sum())(leaf(2))
    result.backward()
    with pytest.raises(RuntimeError, match="second time"):
        result.backward()


def test_a_loss_that_was_differentiated_inside_cannot_be_again():
    x = leaf(2)

    @pliant.compile
    def step():
        loss = x.sin().sum()
        loss.backward()
        return loss

    loss = step()
    step()
    assert_close(x.grad, 2 * x.cos())
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_an_inner_backward_continues_through_computed_inputs():
    x, y = leaf(3), leaf(3)
    captured = y.exp()
    pliant.compile(lambda argument: (argument * captured).sum().backward())(x.sin())
    assert_close([x.grad, y.grad], [x.cos() * y.exp(), x.sin() * y.exp()])


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_an_inner_gradient_sees_that_one_input_was_computed_from_another():
    compiled = pliant.compile(lambda x, y: grad((x * y).sum(), x)[0])
    x = leaf(3)
    assert_close(compiled(x, leaf(3) * 2), 2 * x)
    assert_close(compiled(x, x * 2), 4 * x)


def test_an_inner_gradient_is_differentiable_from_outside():
    weight = leaf(3)

    def residual(x):
        x.requires_grad_()
        return grad((x * weight).tanh().sum(), x, create_graph=True)[0].square().sum()

    got, want = (grad(callee(leaf(3).detach()), weight) for callee in (pliant.compile(residual), residual))
    assert_close(got, want)


def test_hooks_of_a_captured_parameter_run_and_are_watched():
    weight = leaf(1)
    compiled = pliant.compile(lambda: (weight * 3).sum().backward())

    def gradient():
        weight.grad = None
        compiled()
        return weight.grad.item()

    assert gradient() == 3
    handle = weight.register_hook(lambda gradient: gradient * 2)
    assert gradient() == 6
    handle.remove()
    assert gradient() == 3


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_a_parameter_made_during_the_first_call_is_trained():
    class Late(nn.Module):
        def forward(self, x):
            if not hasattr(self, "weight"):
                self.weight = nn.Parameter(pliant.ones(2))
            return (x * self.weight).sum()

    compiled = pliant.compile(Late())
    for _ in range(3):
        compiled(pliant.ones(2)).backward()
    assert compiled.weight.grad.tolist() == [3, 3]


def test_a_hook_from_inside_runs_for_a_gradient_from_outside():
    def function(x):
        hidden = x * 2
        result = hidden.sum()
        hidden.register_hook(lambda gradient: gradient * 10)
        return result

    x = leaf(2)
    assert grad(pliant.compile(function)(x), x)[0].tolist() == [20, 20]


def also_computed_for_a_condition(x):
    scale = 2.0 if x.sum() > 0 else 3.0
    return x * x.sum() * scale


def viewed_after_a_write_to_a_view(x):
    hidden = x.cumsum(0)
    hidden[::2].zero_()
    return hidden[None] * x


@pytest.mark.parametrize("function", [also_computed_for_a_condition, viewed_after_a_write_to_a_view])
def test_a_second_derivative_passes_through_a_value_that_is_saved_in_place_of_its_view(function):
    def curvature(function):
        x = pliant.tensor([0.5, 1.0, 2.0], requires_grad=True)
        (slope,) = pliant.autograd.grad(function(x).sum(), x, create_graph=True)
        return pliant.autograd.grad(slope.square().sum(), x)

    assert_close(curvature(pliant.compile(function)), curvature(function))
