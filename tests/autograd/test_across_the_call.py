"""Gradients and aliases across the border of a compiled call, and through its branches and loops, against PyTorch."""

import contextlib
import types

import numpy as np
import pytest
import torch

import pliant
from pliant.utils.checkpoint import checkpoint

PROGRAMS = []


def program(compiles=1):
    """A generator of results, from a library and a way to compile. `compiles` is the most that a function may take."""
    return lambda function: PROGRAMS.append(pytest.param(function, compiles, id=function.__name__)) or function


def leaf(T, size, seed=0):
    return T.tensor(np.random.default_rng([seed, size]).standard_normal(size), requires_grad=True)


def plain(value):
    if isinstance(value, torch.Tensor | pliant.Tensor):
        return value.detach().numpy().copy()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def assert_same(got, want):
    if isinstance(want, list):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_same(*pair)
    elif isinstance(want, np.ndarray):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12, strict=True)
    else:
        assert got == want


def raises(function):
    try:
        function()
    except RuntimeError:
        return True
    return False


@program()
def gradients_between_results(T, jit):
    chain = jit(lambda x: (a := x.tanh(), twin := x.tanh(), b := (3 * a).sin(), b * a + twin.exp()))
    for size in (3, 0, 1):
        x = leaf(T, size)
        results = chain(x)
        loss = sum(result.square().sum() for result in results)
        yield T.autograd.grad(loss, results[2], retain_graph=True)
        gradients = T.autograd.grad(loss, [*results, x], create_graph=True)
        yield gradients, T.autograd.grad(gradients[0].sum(), x, retain_graph=True)
        yield T.autograd.grad(results[2].sum(), results, allow_unused=True)


@program()
def views_among_the_results(T, jit):
    split = jit(lambda w: (v := w[1:], h := w.exp(), u := h[::2], (v * v).sum() + u.sin().sum()))
    for size in (4, 7):
        w = leaf(T, size)
        *parts, loss = split(w)
        for part in parts:
            part.retain_grad()
        (loss + sum(part.sum() for part in parts)).backward()
        yield [part.grad for part in parts], w.grad


@program()
def separate_backward_passes(T, jit):
    heads = jit(lambda x, y: (x.sin().sum(), (trunk := y.exp()).sin().sum(), trunk.cos().sum(), (x + y).sum()))
    for size in (3, 5):
        x, y = leaf(T, size), leaf(T, size, 1)
        first, second, third, linear = heads(x, y)
        for loss in (first, second, linear, linear):
            loss.backward()
        yield x.grad, y.grad, raises(first.backward), raises(third.backward)


@program()
def separate_backward_passes_through_a_branch_and_a_loop(T, jit):
    @jit
    def heads(x, y):
        if x.sum() > 0:
            x, y = x.sin(), y.exp()
        for _ in range(x.shape[0]):
            x, y = x.tanh(), y.cos()
        return x.sum(), y.sum()

    for size in (3, 4, 5):
        x, y = leaf(T, size), leaf(T, size, 1)
        losses = heads(x, y)
        for loss in losses:
            loss.backward()
        yield x.grad, y.grad, raises(losses[0].backward)


@program()
def a_result_is_what_its_arm_made_it(T, jit):
    @jit
    def choose(x, w):
        doubled, scaled = x, x + 1
        if x.sum() > 0:
            doubled, scaled = x * 2, x * w
        return doubled, scaled

    for value in (1.0, -1.0):
        x = T.full((2,), value, dtype=T.float64)
        doubled, scaled = choose(x, leaf(T, 2))
        yield doubled is x, scaled.requires_grad


@program(compiles=2)
def contiguous_results_share_memory_for_some_sizes(T, jit):
    for counts in ((3, 1, 2), (1, 3)):
        column = jit(lambda x: x[:, 1:].contiguous())
        for count in counts:
            x = T.zeros(count, 3, dtype=T.float64)
            column(x).add_(1)
            yield x


@program()
def a_gradient_for_one_input_leaves_the_rest_alone(T, jit):
    x, y = leaf(T, 3), leaf(T, 3, 1)
    first, second = jit(lambda x, y: (x.sin(), y.sin()))(x, y)
    other = second.exp().sum()
    yield T.autograd.grad(first.sum() + other, x), T.autograd.grad(other, y)


def surrogate(T, settings):
    class Spike(T.autograd.Function):
        @staticmethod
        def forward(ctx, x, width):
            result = x.tanh()
            ctx.save_for_backward(x, result)
            ctx.parts = [x > 0, x.shape[0], width]
            return result

        @staticmethod
        def backward(ctx, grad):
            (x, result), (is_on, count, width) = ctx.saved_tensors, ctx.parts
            settings.seen.append(grad.sum().item())
            return (grad * x * result * is_on * settings.scale / (count + width)).clamp(min=-0.1), None

    return Spike.apply


@program()
def a_function_reads_and_changes_python_state(T, jit):
    settings = types.SimpleNamespace(scale=1.0, seen=[])
    spike = surrogate(T, settings)
    model = jit(lambda x, width: (spike(h := x.sin(), width) * spike(2 * x, 1.0) + spike(h + x, width) + h).sum())
    for size in (3, 6):
        x = leaf(T, size)
        loss = model(x, size / 2)
        for settings.scale in (2.0, -3.0):
            (gradient,) = T.autograd.grad(loss, x, create_graph=True)
            yield gradient, T.autograd.grad(gradient.square().sum(), x, retain_graph=True), np.array(settings.seen)


@program()
def a_function_in_a_loop_reads_python_state(T, jit):
    settings = types.SimpleNamespace(scale=1.0, seen=[])
    spike = surrogate(T, settings)

    @jit
    def neurons(x):
        potential = x.new_zeros(2)
        for step in range(x.shape[0]):
            potential = potential / 2 + spike(potential + x[step], step)
        return potential.sum()

    for size in (3, 6):
        x = leaf(T, size)
        loss = neurons(x)
        settings.scale = size
        yield T.autograd.grad(loss, x), np.array(settings.seen)


@program()
def hooks_from_inside_run_outside(T, jit):
    settings = types.SimpleNamespace(limit=1.0, seen=[])

    def clip(grad):
        settings.seen.append(grad)
        return grad.clamp(max=settings.limit)

    @jit
    def model(x):
        x.register_hook(clip)
        first, second = x.exp(), x.exp()
        first.register_hook(clip)
        return (first * first + second * x).sum()

    for size in (3, 5):
        x = leaf(T, size)
        loss = model(x)
        settings.limit = size / 2
        loss.backward()
        yield x.grad, settings.seen


@program()
def a_hook_holds_values_of_its_own_call(T, jit):
    @jit
    def model(x):
        hidden, mask, seen = x.exp(), x > 0, []
        hidden.register_hook(lambda grad: seen.append(grad) or grad * mask * x.shape[0])
        return hidden.sin().sum(), seen

    inputs = [leaf(T, size) for size in (3, 5)]
    for x, (loss, seen) in zip(inputs, list(map(model, inputs))):
        yield T.autograd.grad(loss, x), seen


@program(compiles=None)
def a_hook_in_a_branch(T, jit):
    @jit
    def model(x):
        if x.sum() > 0:
            x = x.sin()
            x.register_hook(lambda grad: 5 * grad)
        return x.square().sum()

    for sign in (1, -1):
        x = (sign * leaf(T, 3).abs()).detach().requires_grad_()
        yield T.autograd.grad(model(x), x)


@program(compiles=2)
def absent_gradients(T, jit):
    a, b, calls = leaf(T, 1), leaf(T, 1, 1), T.zeros(1)
    a.register_hook(lambda grad: calls.add_(1) * grad)
    gradients = jit(lambda x: T.autograd.grad((a * x if x > 0 else b * x).sum(), [a, b], allow_unused=True))
    required = jit(lambda x: T.autograd.grad((a * x if x > 0 else b * x).sum(), b))
    for value in (1.0, -1.0, 2.0):
        x = T.tensor([value], dtype=T.float64)
        yield gradients(x), calls.clone(), raises(lambda x=x: required(x))


@program()
def a_gradient_that_needs_several_steps(T, jit):
    @jit
    def delayed(x, w):
        near, far = x.new_zeros(()), x.new_zeros(())
        for item in x:
            near, far = far + item, w * item
        return near

    for size in (1, 2, 4):
        x, w = leaf(T, size), leaf(T, 1)[0]
        yield T.autograd.grad(delayed(x, w), [x, w], allow_unused=True)


@program()
def grad_modes_in_regions(T, jit):
    @jit
    def model(x, average):
        hidden, written = x.sin(), x * 2
        with T.no_grad():
            if not hidden.isfinite().all():
                hidden = hidden.nan_to_num()
            for item in x:
                with T.enable_grad():
                    written += item
        if x.sum() > -100:
            with T.no_grad():
                average.copy_(hidden.sum())
        return (hidden * written).sum()

    for size in (3, 1, 6):
        x, average = leaf(T, size), T.zeros((), dtype=T.float64)
        yield T.autograd.grad(model(x, average), x), average, average.requires_grad


@program()
def data_is_swapped(T, jit):
    weight = leaf(T, 3)

    @jit
    def binarized(x):
        precise = weight.data
        weight.data = precise.sign()
        result = (weight[None] * x).sum() + (weight * x.sin()).sum()
        weight.data = precise
        return result

    @jit
    def replaced():
        head = weight.data[:2]
        weight.data = weight.data * 2
        weight.data[0] += 1
        return head, weight[1:]

    for _ in range(2):
        x, old = leaf(T, 3, 1), weight.data
        yield T.autograd.grad(binarized(x), [x, weight]), weight
        head, tail = replaced()
        head.add_(1)
        tail.data.mul_(3)
        yield old, weight, T.autograd.grad(tail.sum(), weight)


@program()
def data_is_assigned_between_the_passes(T, jit):
    x, viewed, used = leaf(T, 3), leaf(T, 3, 1), leaf(T, 3, 2)
    loss = jit(lambda x: (viewed[None] * x).sum() + (used * x.sin()).sum())(x)
    viewed.data, used.data = viewed.data.sign().mul_(2), used.data.sign().mul_(2)
    yield T.autograd.grad(loss, x)


@program()
def a_view_from_no_grad_refuses_a_write(T, jit):
    @jit
    def model(w):
        y = w * 1
        with T.no_grad():
            view = y[:1]
        view *= 3
        return y

    yield raises(lambda: model(leaf(T, 2)))


@program()
def buffers_rotate(T, jit):
    @jit
    def propagate(source):
        now, before, spare = (source.new_zeros(()) for _ in range(3))
        for t in range(source.shape[0]):
            now, before, spare = spare, now, before
            now += source[t] + 0.5 * before
        return now * before

    for size in (3, 4, 8):
        source = leaf(T, size)
        yield (result := propagate(source)), T.autograd.grad(result, source)


@program()
def checkpointed_blocks(T, jit):
    remember = checkpoint if T is pliant else lambda function, *args: function(*args)
    w = leaf(T, 1, 1)

    def block(x):
        return x + (x * w).sin().cumsum(0).exp() / (x[x > 0].shape[0] + 1)

    def model(x):
        hidden = remember(block, remember(block, x / 4).tanh())
        for _ in range(x.shape[0]):
            hidden = remember(lambda h: (h * w).sin().tanh(), hidden)
        return hidden.sum()

    inside, outside = jit(lambda x: T.autograd.grad(model(x), [x, w], create_graph=True)), jit(model)
    for size in (3, 5):
        x = leaf(T, size)
        for gradients in (inside(x), T.autograd.grad(outside(x), [x, w], create_graph=True)):
            yield gradients, T.autograd.grad(gradients[0].square().sum(), w)


@pytest.mark.parametrize(("function", "compiles"), PROGRAMS)
def test_every_mode_agrees_with_pytorch(function, compiles):
    def run(T, jit=lambda f: f, context=contextlib.nullcontext):
        with context():
            return [plain(results) for results in function(T, jit)]

    want, made, uncompiled = run(torch), [], pliant.stats().eager_calls
    assert_same(run(pliant), want)
    assert_same(run(pliant, lambda f: made.append(pliant.compile(f)) or made[-1]), want)
    if compiles is not None:
        assert max(each.compile_count for each in made) <= compiles and pliant.stats().eager_calls == uncompiled
    assert_same(run(pliant, context=pliant.lazy), want)


def test_a_compiled_checkpoint_keeps_only_its_arguments():
    up, down = pliant.randn(2, 64, requires_grad=True), pliant.randn(64, 2, requires_grad=True)

    def block(x):
        return (x @ up).tanh().softmax(-1) @ down

    def looped(x):
        for _ in range(x.shape[0] // 10):
            x = checkpoint(block, x)
        return x

    for model in (lambda x: checkpoint(block, checkpoint(block, x)), looped):
        saved = pliant.compile(model)(pliant.randn(50, 2)).grad_fn.kept()
        assert 0 < sum(each.tensor.numel() for each in saved) < 50 * 64
