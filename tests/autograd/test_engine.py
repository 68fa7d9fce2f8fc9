import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import pliant
from pliant import autograd
from pliant.testing import assert_close


def leaf(*values, dtype=pliant.float64):
    return pliant.tensor(values, dtype=dtype, requires_grad=True)


def test_gradients_accumulate_and_grad_leaves_them_alone():
    x = leaf(1, 2)
    for _ in range(2):
        (x * x).sum().backward()
    assert autograd.grad(x.sum(), x)[0].tolist() == [1, 1]
    assert x.grad.tolist() == [4, 8]


def test_third_derivative():
    x = leaf(2)
    y = x**4
    for _ in range(3):
        (y,) = autograd.grad(y, x, create_graph=True)
    assert y.item() == 48


def test_backward_reaches_only_its_inputs():
    x, y = leaf(1), leaf(2)
    middle = x * y
    (middle * 3).backward(inputs=iter([y, middle]))
    assert (x.grad, y.grad.item(), middle.grad.item()) == (None, 3, 3)


def test_inputs_may_be_a_dict():
    named = {"x": leaf(1), "y": leaf(2)}
    loss = named["x"] * named["y"]
    assert_close(autograd.grad(loss, named, retain_graph=True), {"x": leaf(2), "y": leaf(1)})
    loss.backward(inputs={"y": named["y"]})
    assert named["x"].grad is None and named["y"].grad.item() == 1


def test_threads_lose_no_gradient_of_a_shared_leaf():
    weight, interval = pliant.zeros(3000, requires_grad=True), sys.getswitchinterval()
    threads = [threading.Thread(target=lambda: [weight.sum().backward() for _ in range(200)]) for _ in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert weight.grad.unique().tolist() == [800]


def test_unused_inputs():
    x, y = leaf(1), leaf(2)
    with pytest.raises(RuntimeError, match="allow_unused"):
        autograd.grad(x * 2, [x, y])
    assert autograd.grad(x * 2, [x, y], allow_unused=True)[1] is None
    assert autograd.grad(x * 2, [x, y], materialize_grads=True)[1].tolist() == [0]


def test_a_second_backward_needs_retain_graph():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_saved_tensors_are_freed_without_the_collector():
    gc.disable()
    try:
        hidden = leaf(1, 2).exp()
        memory = weakref.ref(hidden._data)
        loss = hidden.sin().sum()
        del hidden
        assert memory() is not None
        loss.backward()
        assert memory() is None
    finally:
        gc.enable()


def test_changing_a_saved_tensor_raises():
    y = leaf(1, 2).exp()
    y[0] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_chain_of_100000_ops_is_built_run_and_freed():
    x = leaf(1)
    y = x.clone()
    first = weakref.ref(y.grad_fn)
    for step in range(100_000):
        y = y.clone() if step % 10 else y.abs()
    y.backward(retain_graph=True)
    assert x.grad.item() == 1
    del y
    assert first() is None


def test_reading_row_by_row_takes_linear_work(monkeypatch):
    from pliant.primitives.views import UpdateSlice

    monkeypatch.setattr(UpdateSlice, "evaluate", None)
    x, upstream = pliant.ones(3, 2, requires_grad=True), pliant.ones(3, 2)
    rows = sum(x[step % 3] * step for step in range(5))
    autograd.backward([rows, x[::2], x], [upstream[0], upstream[:2], upstream])
    assert x.grad.tolist() == [[5, 5], [6, 6], [4, 4]]
    assert upstream.eq(1).all()


@pytest.mark.parametrize("mode", [pliant.no_grad, autograd.inference_mode])
def test_modes_that_record_nothing(mode):
    x = leaf(1)
    with mode():
        assert not (x * 2).requires_grad
        with pliant.enable_grad():
            assert (x * 2).requires_grad
    assert not mode(pliant.sin)(x).requires_grad and not mode()(pliant.sin)(x).requires_grad
    assert pliant.is_grad_enabled()


def test_set_grad_enabled_holds_in_a_block_that_is_entered_later():
    mode = pliant.set_grad_enabled(False)
    pliant.set_grad_enabled(True)
    with mode:
        assert not pliant.is_grad_enabled()
    assert pliant.is_grad_enabled()


def test_detach_in_place_keeps_earlier_uses():
    x = leaf(2)
    y = x * 3
    earlier = y * y
    assert y.detach_().is_leaf and not y.requires_grad
    earlier.backward()
    assert x.grad.item() == 36


def test_retain_grad():
    y = leaf(2) * 3
    assert not y.retains_grad
    y.retain_grad()
    (y * y).backward()
    assert y.retains_grad and y.grad.item() == 12


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
def test_a_real_tensor_gets_the_real_part_at_every_node(run):
    def gradients(x):
        middle = x * 2
        loss = (middle * pliant.tensor(3 + 4j)).exp().imag.sum()
        inner, first = autograd.grad(loss, [middle, x], create_graph=True)
        return inner, first, autograd.grad(first.sum(), x)[0]

    field = np.exp(0.2 * (3 + 4j))
    expected = [(field * (3 + 4j)).imag, (field * (6 + 8j)).imag, (field * (6 + 8j) ** 2).imag]
    results = run(gradients)(leaf(0.1, dtype=pliant.float32))
    assert_close(results, [pliant.tensor([value], dtype=pliant.float32) for value in expected])


def test_the_complex_convention():
    z = leaf(3 + 4j, dtype=pliant.complex128)
    assert autograd.grad(z.abs() ** 2, z)[0].item() == pytest.approx(6 + 8j)
    assert autograd.grad(z * z, z, pliant.tensor([1 + 2j]))[0].item() == 22 + 4j
    with pytest.raises(RuntimeError, match="real scalar"):
        z.sum().backward()


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
def test_complex_magnitude_and_division_do_not_overflow(run):
    z = pliant.tensor([3e30 + 4e30j, 3e-30 + 4e-30j])
    magnitude, ratio = run(lambda a, b: (a.abs(), a / b))(z, z.conj())
    assert_close(magnitude, pliant.tensor([5e30, 5e-30]), rtol=1e-6, atol=0)
    assert_close(ratio, pliant.tensor([-0.28 + 0.96j] * 2))


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"])
def test_complex_parameters_train_as_in_pytorch(name):
    import torch

    def trained(T):
        weight = T.nn.Parameter(T.tensor([1 + 2j, -3j]))
        optimizer = getattr(T.optim, name)([weight], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (weight.sin() - 1j).abs().sum().backward()
            optimizer.step()
        return weight.detach().numpy()

    assert_close(trained(pliant), trained(torch))


def test_hooks_run_in_order_until_removed():
    x, seen = leaf(1), []
    doubling = x.register_hook(lambda grad: grad * 2)
    with x.register_hook(lambda grad: seen.append(grad.item())):
        (x * 3 + x).backward()
        doubling.remove()
        (x * 3).backward()
    (x * 1).backward()
    assert seen == [8, 3] and x.grad.item() == 12


def test_a_hook_changes_what_flows_on_and_what_is_retained():
    x = leaf(1)
    y = x * 3
    y.retain_grad()
    y.register_hook(lambda grad: -grad)
    (y * 2).backward()
    assert (y.grad.item(), x.grad.item()) == (-2, -6)


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
def test_a_hook_that_writes_to_its_gradient_changes_no_other(run):
    def gradients(x, other):
        y = x * 1
        y.register_hook(lambda grad: grad.clamp_(-1, 1))
        return autograd.grad(((y + other) * 2).sum(), (x, other))

    assert [gradient.tolist() for gradient in run(gradients)(leaf(1, 2), leaf(3, 4))] == [[1, 1], [2, 2]]


def test_a_hook_on_a_pruned_branch_does_not_run():
    x, y, seen = leaf(1), leaf(2), []
    pruned = y * 2
    pruned.register_hook(seen.append)
    autograd.grad(x * pruned, x)
    assert not seen


@pytest.mark.parametrize(
    ("hook", "error"), [(pliant.sum, RuntimeError), (lambda g: g.float(), RuntimeError), (lambda g: 1, TypeError)]
)
def test_a_hook_must_keep_the_gradients_type(hook, error):
    x = leaf(1, 2)
    x.register_hook(hook)
    with pytest.raises(error, match="register_hook"):
        x.sum().backward()


def test_hooks_outlast_freezing():
    x = leaf(1)
    x.register_hook(lambda grad: grad * 2)
    x.requires_grad_(False).requires_grad_().backward()
    assert x.grad.item() == 2


def test_a_post_accumulate_hook_sees_the_total():
    x, seen = leaf(1), []
    x.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.item()))
    for _ in range(2):
        (x * 2).backward()
    assert seen == [2, 4]
    with pytest.raises(RuntimeError, match="only a leaf"):
        (x * 2).register_post_accumulate_grad_hook(print)


def test_hooks_under_compile_run_inside_and_outside():
    def loss(x):
        y = x * 3
        total = (y * y).sum()
        y.register_hook(lambda grad: grad * 10)
        return total

    x = leaf(1, 2)
    x.register_hook(lambda grad: grad + 1)
    pliant.compile(lambda: loss(x).backward())()
    assert x.grad.tolist() == [181, 361]
    pliant.compile(loss)(x).backward()
    assert x.grad.tolist() == [362, 722]


def with_a_size_learnt_later(x):
    inner = x * 2
    return inner, (inner * inner).sum() + x @ pliant.ones(2, dtype=x.dtype)


def with_a_copy(x):
    inner = x * 2
    return inner, pliant.zeros_like(x).copy_(inner)


def with_an_unseen_write(x):
    inner = x * 2
    outer = inner + 1
    with pliant.no_grad():
        inner += 1
    return inner, outer


@pytest.mark.parametrize(
    "function", [with_a_size_learnt_later, with_a_copy, with_an_unseen_write, lambda x: (x.mul_(2), x * 3)]
)
def test_the_gradient_of_a_compiled_result_includes_what_comes_through_another(function):
    def gradients(callee):
        x = leaf(1, 2)
        inner, outer = callee(x * 1)
        inner.retain_grad()
        inner.register_hook(lambda grad: grad * grad)
        (inner.sum() + outer.sum()).backward()
        return inner.grad.tolist(), x.grad.tolist()

    assert gradients(pliant.compile(function)) == gradients(function)


def rooted(x):
    root = x.sqrt()
    return (root * 0).sum()


@pytest.mark.parametrize("run", [lambda f: f, pliant.compile])
def test_anomaly_detection_names_the_forward_line(run):
    gradient = run(lambda x: autograd.grad(rooted(x), x)[0])
    assert gradient(leaf(0)).isnan().all()
    with autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"nan values.*test_engine.py:\d+: root = x.sqrt"):
        gradient(leaf(0))
    assert not pliant.is_anomaly_enabled()


def test_anomaly_detection_watches_slices():
    with autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SliceBackward returned nan"):
        leaf(1, 2)[:1].backward(leaf(np.nan))


def test_anomaly_detection_annotates_other_errors():
    with autograd.set_detect_anomaly(True, check_nan=False):
        rooted(leaf(0)).backward()
        y = leaf(1).exp()
        y += 1
        with pytest.raises(RuntimeError, match="inplace") as caught:
            y.backward()
    assert "y = leaf(1).exp()" in caught.value.__notes__[0]


def test_traced_backward_nodes_are_credited_to_the_forward_line():
    from pliant.graph.tracer import Tracer

    tracer = Tracer()
    with tracer.recording():
        x = tracer.add_input((3,), pliant.float64).requires_grad_()
        y = x.sin()
        (gradient,) = autograd.grad(y.sum(), x)
    lines = {node.primitive.name: node.location for node in tracer.finish([y, gradient]).nodes}
    assert lines["cos"] == lines["sin"]
