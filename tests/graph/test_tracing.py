"""The IR on its own: programs go through the tracer and the graph interpreter, with no backend."""

import numpy as np
import pytest
import torch

import pliant
from pliant.graph.interpreter import interpret, replay
from pliant.graph.size_nodes import GuardMiss
from pliant.graph.tracer import Tracer
from pliant.graph.verify import verify
from pliant.sizes import require


def trace(function, *examples):
    tracer = Tracer()
    with tracer.recording():
        inputs = [
            tracer.add_input([tracer.new_symbol("s") for _ in array.shape], pliant.from_numpy(array).dtype, array)
            for array in examples
        ]
        outputs = function(pliant, *inputs)
    graph = tracer.finish(outputs)
    verify(graph)
    return graph


def assert_one_graph_fits(function, make_inputs, sizes=(7, 0, 1, 12), trace=trace):
    graph = trace(function, *make_inputs(sizes[0]))
    for size in sizes:
        arrays = make_inputs(size)
        expected = function(torch, *(torch.tensor(array) for array in arrays))
        eager = function(pliant, *(pliant.tensor(array) for array in arrays))
        replayed = replay(graph, [pliant.tensor(array) for array in arrays])
        for want, *results in zip(expected, interpret(graph, arrays), eager, replayed, strict=True):
            for got in results:
                got = got.detach().numpy() if isinstance(got, pliant.Tensor) else got
                np.testing.assert_allclose(got, want.detach().numpy(), rtol=1e-10, atol=1e-12, strict=True)
    return graph


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def test_mask():
    def program(T, x, y):
        keep = y > 0
        return [x[keep] * y[keep][:, None], x[keep].sum(0)]

    graph = assert_one_graph_fits(program, lambda n: (normal(n, 3), normal(n)))
    assert sum(len(node.defines) for node in graph.nodes) == 1


def test_write_through_a_view():
    def program(T, x):
        x.requires_grad_()
        y = x * 2
        column, rows = y.t()[1], y[1:]
        column.mul_(x[:, 0])
        rows += 1
        return [y, column, rows, *T.autograd.grad((y * y).sum() + column.sum(), x)]

    assert_one_graph_fits(program, lambda n: (normal(n, 3),))


def test_second_derivative():
    def program(T, x, weight):
        x.requires_grad_()
        (first,) = T.autograd.grad(T.tanh(x @ weight).pow(3).sum(), x, create_graph=True)
        return [first, *T.autograd.grad((first * first).sum(), x)]

    assert_one_graph_fits(program, lambda n: (normal(n, 3), normal(3, 2)))


def test_a_branch_on_a_size_is_guarded():
    graph = trace(lambda T, x: [x * 2 if x.shape[0] > 3 else x], normal(5))
    np.testing.assert_array_equal(interpret(graph, [normal(9)])[0], normal(9) * 2)
    with pytest.raises(GuardMiss, match=r"test_tracing\.py"):
        interpret(graph, [normal(2)])


def test_a_failed_requirement_shows_floats_among_its_other_values():
    def function(T, x):
        total = x.sum().item()
        require(total < 10, "{!r} of {} values is {:.1f}, {{above}} {}", "the sum", x.shape[0], total, 10)
        return [x]

    graph = trace(function, np.ones(3))
    for each in (graph, trace(lambda T, x: replay(graph, [x]), np.ones(3))):
        with pytest.raises(RuntimeError, match=r"^'the sum' of 4 values is 12\.0, \{above\} 10$"):
            interpret(each, [np.full(4, 3.0)])


def test_catching_a_failed_requirement_guards_on_its_failure():
    def function(T, x):
        try:
            return [x.view(2, 3)]
        except RuntimeError:
            return [x]

    graph = trace(function, np.ones(5))
    assert interpret(graph, [np.ones(4)])[0].shape == (4,)
    with pytest.raises(GuardMiss):
        interpret(graph, [np.ones(6)])
