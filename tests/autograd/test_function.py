import gc
import weakref

import numpy as np
import pytest

import pliant
from pliant import autograd
from pliant.autograd import Function
from pliant.autograd.function import once_differentiable
from pliant.testing import assert_close, check_op

COMPILED = ("compile", "compile_backward")


def samples(*widths, dtype=float):
    rng = np.random.default_rng(0)
    return [tuple(rng.uniform(0.5, 1, (n, width)).astype(dtype) for width in widths) for n in (4, 0, 1, 9)]


def leaf(*values):
    return pliant.tensor(values, dtype=pliant.float64, requires_grad=True)


def function_with(backward, forward=lambda ctx, x, *others: x * 1):
    return type("Custom", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}).apply


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].conj()


class Reverse(Function):
    """Not the true derivative, so only the user's backward gives it. It calls itself and keeps a size."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale, ctx.rows = scale, x.shape[0]
        return x

    @staticmethod
    def backward(ctx, grad):
        return Reverse.apply(grad, ctx.scale) * ctx.scale * ctx.rows, None


class Several(Function):
    @staticmethod
    def forward(x, y, power=2):
        return x * y, "label", x > y, (x + y).floor(), x**power

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], None, inputs[1])
        ctx.power = inputs[2]
        ctx.mark_non_differentiable(output[3])

    @staticmethod
    def backward(ctx, product, label, mask, floor, raised):
        x, _, y = ctx.saved_tensors
        return product * y + raised * ctx.power * x ** (ctx.power - 1), product * x, None


class Rotate(Function):
    @staticmethod
    def forward(ctx, angle):
        ctx.save_for_backward(angle)
        return (1j * angle).exp()

    @staticmethod
    def backward(ctx, grad):
        return grad * (1j * (1j * ctx.saved_tensors[0]).exp()).conj()


class SquareInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(x))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0].sqrt()


def test_a_saved_output_has_its_history():
    check_op(Exp.apply, *samples(2))


def test_a_real_input_gets_the_real_part_to_second_order():
    check_op(Rotate.apply, *samples(2), modes=COMPILED)


def test_several_outputs_and_a_broadcast_input():
    def call(x, y):
        product, label, mask, floor, raised = Several.apply(x, y[:, :1])
        assert label == "label" and not floor.requires_grad
        return product, mask, raised

    check_op(call, *samples(3, 2), modes=COMPILED)


def test_the_users_backward_is_used_in_every_mode():
    check_op(
        lambda x: Reverse.apply(x * x, -2.0) ** 2,
        *samples(2),
        grad_outputs=1,
        expected_grads=lambda x: -2 * len(x) * 4 * x**3,
        finite_differences=False,
    )


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[:, 1:]])
def test_mark_dirty(part):
    def call(x):
        y = x * 1
        SquareInPlace.apply(part(y))
        return y

    check_op(call, *samples(3), modes=COMPILED)


def test_mark_dirty_refuses_a_leaf():
    with pytest.raises(RuntimeError, match="leaf"):
        SquareInPlace.apply(leaf(1))


def test_mark_dirty_counts_a_write_through_numpy():
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.numpy()[:] = 0
        return x

    factor = pliant.ones(1)
    y = pliant.ones(1, requires_grad=True) * factor
    function_with(None, forward)(factor)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()


def test_arguments_may_be_passed_by_name():
    x, factor = leaf(1), leaf(3)
    scaled = function_with(lambda ctx, g: (g, None, g * 5), lambda ctx, x, shift=0, factor=1: x * factor + shift)
    assert_close(autograd.grad(scaled(x, factor=factor), (x, factor)), (leaf(1), leaf(5)))


def test_jagged_arguments():
    x = pliant.jagged.from_lengths(leaf(1, 2, 3), pliant.tensor([2, 0, 1]))
    check_op(lambda x: Exp.apply(x).sum(1), x, modes=COMPILED)


def test_inside_a_captured_loop():
    def repeated(x):
        return pliant.while_loop(
            lambda i, y: i < 2, lambda i, y: (i + 1, Reverse.apply(y, 3.0)), (pliant.tensor(0), x)
        )[1]

    check_op(repeated, *samples(2), grad_outputs=1, expected_grads=lambda x: x * 0 + 9 * len(x) ** 2, modes=COMPILED)


def test_a_write_to_an_identitys_output_leaves_the_input_alone():
    x = leaf(1, 2) * 1
    Reverse.apply(x, 1.0).mul_(5)
    assert x.tolist() == [1, 2]


def test_a_write_to_one_output_leaves_another_alone():
    first, second = function_with(None, lambda ctx, x: (y := x * 2, y[:1]))(leaf(1, 2))
    first.mul_(5)
    assert second.tolist() == [2]


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
def test_a_backward_that_writes_to_its_gradient_changes_no_other(run):
    scaled = function_with(lambda ctx, grad: grad.mul_(5))
    gradients = run(lambda x, y: autograd.grad(((scaled(x) + y) * 2).sum(), (x, y)))(leaf(1, 2), leaf(3, 4))
    assert [gradient.tolist() for gradient in gradients] == [[10, 10], [2, 2]]


def test_a_backward_that_needs_a_size_adds_no_program():
    compiled = pliant.compile(function_with(lambda ctx, grad: grad * len(grad)))
    for x in (leaf(1, 2), leaf(1, 2, 3), leaf(3, 4)):
        assert autograd.grad(compiled(x).sum(), x)[0].tolist() == [len(x)] * len(x)
    assert compiled.compile_count == 1


def test_the_gradient_that_a_compiled_backward_returns_is_checked_on_each_call():
    wrong = function_with(lambda ctx, grad: (ctx.y * 1, None), lambda ctx, x, y: setattr(ctx, "y", y) or x * 1)
    compiled = pliant.compile(lambda x, y: wrong(x, y))
    compiled(leaf(1, 2), leaf(1, 2)).sum().backward()
    with pytest.raises(RuntimeError, match="invalid gradient at index 0"):
        compiled(leaf(*range(9)), leaf(1, 2)).sum().backward()


def test_unused_outputs_get_zeros_or_none():
    seen = []

    def forward(ctx, x, materialize):
        ctx.set_materialize_grads(materialize)
        seen.append(ctx.needs_input_grad)
        return x * 1, x * 2

    for materialize in (True, False):
        function_with(lambda ctx, a, b: (seen.append(b) or a, None), forward)(leaf(1), materialize)[0].backward()
    assert seen[0] == (True, False) and seen[1].tolist() == [0] and seen[3] is None


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda ctx, g: g, RuntimeError, "incorrect number"),
        (lambda ctx, g: (g[:1], None), RuntimeError, "invalid gradient at index 0"),
        (lambda ctx, g: (g, g), RuntimeError, "for no tensor"),
        (lambda ctx, g: (1.0, None), TypeError, "not a tensor"),
    ],
)
def test_bad_gradients_are_refused(backward, error, message):
    with pytest.raises(error, match=message):
        function_with(backward)(leaf(1, 2), 3).sum().backward()


def test_saved_tensors_are_watched_and_freed():
    y = Exp.apply(leaf(1))
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    y = Exp.apply(leaf(1)).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()
    gc.disable()
    try:
        memory = weakref.ref(Exp.apply(leaf(1))._data)
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
def test_once_differentiable(run):
    x = leaf(3)
    function = function_with(once_differentiable(lambda ctx, grad: grad * 2))
    (gradient,) = autograd.grad(run(lambda x: function(x) ** 2)(x), x, create_graph=True)
    assert gradient.item() == 12
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.backward()


def test_a_compiled_backward_may_call_numpy():
    x = leaf(1, 2)
    pliant.compile(function_with(lambda ctx, grad: pliant.from_numpy(3 * grad.numpy())))(x).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_the_kept_derivative_costs_nothing_when_the_program_runs(monkeypatch):
    from pliant.autograd.python_gradient import PythonGradient

    monkeypatch.setattr(PythonGradient, "evaluate", None)
    compiled = pliant.compile(function_with(lambda ctx, g: g[2]))
    assert_close(compiled(leaf(1)), leaf(1))
    check_op(Exp.apply, *samples(2), modes=["compile"], finite_differences=False)


def test_a_compiled_call_saves_only_what_the_user_saved():
    x = leaf(1)
    y = pliant.compile(function_with(lambda ctx, grad: grad * 7))(x)
    x.detach().add_(1)
    y.add_(1).backward()
    assert x.grad.item() == 7


def test_backward_runs_once_in_lazy_mode():
    x, calls = leaf(1), []
    with pliant.lazy():
        y = function_with(lambda ctx, grad: calls.append(1) or grad * 7)(x)
    y.backward()
    assert x.grad.item() == 7 and calls == [1]
