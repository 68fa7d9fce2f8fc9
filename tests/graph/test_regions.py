"""Branches and loops go through the tracer and the graph interpreter, against Python's control flow in PyTorch."""

import numpy as np
import pytest
import torch
from graph.test_tracing import assert_one_graph_fits, normal, trace

import pliant
from pliant.autograd.regions import Branches, record_loop
from pliant.capture.control_flow import counted_loop
from pliant.core.state import state
from pliant.graph.errors import CaptureError
from pliant.graph.interpreter import interpret, replay
from pliant.graph.verify import MalformedGraph, verify
from pliant.primitives.creation import number


def as_tensors(values):
    """A region takes and gives only tensors. Capture does this for the numbers in a user's code."""
    kinds = {bool: pliant.bool, int: pliant.int64, float: pliant.float64}
    return [x if pliant.is_tensor(x) else number(x, kinds[x.__class__]) for x in values]


def cond(T, pred, true_fn, false_fn):
    if T is torch or state.interpreter is None or type(pred) is bool:
        return true_fn() if pred else false_fn()

    def arm(function):
        return lambda: as_tensors(result if isinstance(result := function(), tuple) else [result])

    branches = Branches(pred, arm(true_fn), arm(false_fn))
    results = branches.finish(*branches.outcomes)
    return results if len(results) > 1 else results[0]


def while_loop(T, cond_fn, body_fn, carried):
    if T is torch or state.interpreter is None:
        while cond_fn(*carried):
            carried = body_fn(*carried)
        return carried

    def with_condition(values):
        return as_tensors([cond_fn(*values), *values])

    def step(counter, carries):
        return with_condition(body_fn(*carries[1:])), ()

    return record_loop(step, with_condition(carried), None, is_conditional=True)[0][1:]


def scan(T, count, body, first):
    """The last carry and all carries, for a body that keeps the carry's shape."""
    if T is pliant:
        (last,), (stacked,) = counted_loop(count, lambda step, carries: ((body(step, *carries),),) * 2, (first,))
        return last, stacked
    carries = [first]
    for step in range(count):
        carries.append(body(step, carries[-1]))
    return carries[-1], torch.stack(carries)[1:]


def with_derivatives(program):
    """`program`, followed by the first and second derivatives of its results."""

    def differentiate(T, outputs, inputs):
        loss = sum((output * output).sum() for output in [*outputs, *inputs])
        return T.autograd.grad(loss, inputs, create_graph=True)

    def extended(T, *inputs):
        inputs = [x.requires_grad_() for x in inputs]
        outputs = program(T, *inputs)
        first = differentiate(T, outputs, inputs)
        return [*outputs, *first, *differentiate(T, first, inputs)]

    return extended


def loops(graph):
    return [node for node in graph.nodes if node.primitive.name == "loop"]


def rnn(T, x, weight):
    return scan(T, x.shape[1], lambda t, h: T.tanh(x[:, t] + h @ weight), x.sum(1))


def rnn_inputs(n):
    return normal(2, n, 3), normal(3, 3) / 2


def growing(T, x, weight):
    def step(t, cache):
        row = T.tanh(cache.sum(0) @ weight + x[0, t])
        return t + 1, T.cat([cache, row[None]])

    return [while_loop(T, lambda t, cache: t < x.shape[1], step, (0, weight[:1]))[1]]


def shrinking(T, x, weight):
    def step(rows, total, scale):
        return T.tanh(rows[1:] * rows[:-1]), total + scale * (rows[0] @ weight), scale / 2

    return while_loop(T, lambda rows, *_: rows.shape[0] > 0, step, (x[0], weight[0], 1.0))[:2]


def nested(T, x, weight):
    def outer(i, h):
        inner, _ = scan(T, i, lambda j, g: T.tanh(g * x[1, j]), h)
        return cond(T, x[0, i, 0] > 0, lambda: T.tanh(inner @ weight), lambda: inner / 2 + x[0, i])

    return scan(T, x.shape[1], outer, weight[0])


def masked(T, x, weight):
    def step(t, h):
        row = x[0, t] * h
        return T.tanh(h + row[row > 0].pow(2).sum() * weight[1])

    return scan(T, x.shape[1], step, weight[0])


def over_rows(T, x, weight):
    if T is torch:
        return scan(T, x.shape[1], lambda t, h: T.tanh(h * x[0, t]) + x[1, t], weight[0])[:1]

    def step(t, carries, scale, shift):
        return (T.tanh(carries[0] * scale) + shift,), ()

    return counted_loop(x.shape[1], step, (weight[0],), sequences=(x[0], x[1]))[0]


def written(T, x, weight):
    cache = T.zeros_like(x[0])
    column = cache[:, 0]

    def step(t, h):
        cache[t] = T.tanh(h @ weight)
        return h * column.sum().tanh() + x[1, t]

    return [*scan(T, x.shape[1], step, weight[0]), cache, column]


def branches(T, x, weight):
    rows = cond(T, x.shape[1] > 0, lambda: x[:, 0] @ weight, lambda: weight)
    first, count = cond(T, x.sum() > 0, lambda: (rows.tanh()[1:], 2), lambda: (rows * rows, x.shape[1]))
    return [first * count]


@pytest.mark.parametrize("program", [rnn, growing, shrinking, nested, masked, over_rows, written, branches])
def test_one_graph_has_two_derivatives_at_every_length(program):
    assert_one_graph_fits(with_derivatives(program), rnn_inputs, sizes=(4, 0, 1, 3))


@pytest.mark.parametrize("program", [rnn, shrinking, nested, branches])
def test_a_graph_traced_without_gradients_can_be_differentiated(program):
    graph = trace(program, *rnn_inputs(0))
    arrays = rnn_inputs(3)
    found = with_derivatives(lambda T, *inputs: replay(graph, inputs))(pliant, *map(pliant.tensor, arrays))
    for got, want in zip(found, with_derivatives(program)(torch, *map(torch.tensor, arrays)), strict=True):
        np.testing.assert_allclose(got.detach().numpy(), want.detach().numpy(), rtol=1e-10)


def test_a_training_step_runs_the_loop_once_each_way():
    def step(T, x, weight):
        return T.autograd.grad(rnn(T, x, weight.requires_grad_())[1].sum(), weight)

    forward, backward = loops(trace(step, *rnn_inputs(4)))
    assert not forward.defines
    assert len(backward.outputs) == 2


def test_a_loop_draws_the_random_numbers_of_eager_mode():
    def program(x):
        return scan(pliant, x.shape[0], lambda t, h: h + pliant.rand(2, dtype=x.dtype), x.sum(0))[1], pliant.rand(2)

    x = pliant.tensor(normal(3, 2))
    pliant.manual_seed(1)
    expected = program(x)
    pliant.manual_seed(1)
    for got, want in zip(pliant.compile(program)(x), expected, strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-12)


def test_a_check_fails_only_in_the_arm_that_is_taken():
    graph = trace(lambda T, x, y: [cond(T, y.sum() > 0, lambda: x[2], lambda: x.sum())], normal(1), -np.ones(1))
    assert interpret(graph, [np.arange(3.0), np.ones(1)])[0] == 2
    assert interpret(graph, [np.ones(1), -np.ones(1)])[0] == 1
    with pytest.raises(IndexError):
        interpret(graph, [np.ones(1), np.ones(1)])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: while_loop(pliant, lambda y: y.sum() > 0, lambda y: (y.long(),), (x,)), "int64.* after it"),
        (lambda x: scan(pliant, x.shape[0], lambda t, h: h + x[t], x.new_zeros(1)), "start it with"),
        (lambda x: scan(pliant, x.shape[0], lambda t, h: h.add_(1) * 2, x), "in place"),
        (lambda x: cond(pliant, x.requires_grad_().sum() > 0, lambda: x.sum().backward(), lambda: 0), "gradient"),
    ],
)
def test_what_cannot_be_captured_is_refused(program, message):
    with pytest.raises(CaptureError, match=message):
        trace(lambda T, x: program(x), normal(3, 2))


def test_arms_of_different_ranks_each_get_a_program():
    compiled = pliant.compile(lambda x: pliant.cond(x.sum() > 0, lambda: x, lambda: x[0]))
    assert [compiled(sign * pliant.ones(3, 2)).shape for sign in (1, -1)] == [(3, 2), (2,)]


@pytest.mark.parametrize(
    "change", [{"carry_count": 9}, {"carry_count": 2}, {"sizes": ()}, {"limit": None}, {"is_conditional": True}]
)
def test_a_loop_that_does_not_fit_its_body_is_malformed(change):
    graph = trace(rnn, *rnn_inputs(3))
    (loop,) = loops(graph)
    loop.params = {**loop.params, **change}
    with pytest.raises(MalformedGraph):
        verify(graph)


@pytest.mark.parametrize("combine", [lambda t, u: t + u, lambda t, u: u * t, lambda t, u: t.clone().copy_(u)])
def test_an_arm_that_the_example_could_not_take_still_broadcasts(combine):
    compiled = pliant.compile(lambda t, u, c: pliant.cond(c, lambda: combine(t, u), lambda: t + 0))
    t = pliant.arange(4.0)
    assert compiled(t, pliant.ones(6), pliant.tensor(False)).tolist() == t.tolist()
    for u in (pliant.ones(4), pliant.ones(1)):
        assert compiled(t, u, pliant.tensor(True)).tolist() == combine(t, u).tolist()
    with pytest.raises(RuntimeError, match="broadcast"):
        compiled(t, pliant.ones(6), pliant.tensor(True))
