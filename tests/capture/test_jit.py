"""`jit.trace`, `jit.script`, and when `compile` turns to rewriting by itself."""

import math

import pytest

import pliant
from pliant import jit, nn
from pliant.testing import assert_close


def test_a_trace_takes_any_size_in_any_grad_mode():
    model = nn.Linear(2, 3)
    traced = jit.trace(model, pliant.ones(4, 2))
    for size in (4, 1, 0, 9):
        assert_close(traced(pliant.ones(size, 2)), model(pliant.ones(size, 2)))
    assert isinstance(traced, nn.Linear)
    assert traced.compile_count == 1
    with pliant.no_grad():
        assert not traced(pliant.ones(1, 2)).requires_grad


def test_a_trace_raises_with_the_line_that_assumed_a_size():
    def function(x):
        return x * 2 if len(x) == 2 else x

    traced = jit.trace(function, (pliant.ones(2),))
    assert traced(pliant.ones(2)).tolist() == [2, 2]
    with pytest.raises(
        RuntimeError, match=f"s0 == 2, where s0 is size 0 of argument x, at .*:{function.__code__.co_firstlineno + 1};"
    ):
        traced(pliant.ones(3))


def test_a_trace_refuses_a_branch_on_data():
    with pytest.raises(RuntimeError, match=r"branches on a tensor's data.*jit\.script"):
        jit.trace(lambda x: x if x.sum() > 0 else -x, pliant.ones(2))


@pytest.mark.parametrize("wrap", [pliant.compile, jit.script])
def test_control_flow_compiles_once_and_is_still_watched(wrap):
    gain, weight = 1.0, pliant.tensor(0.5, requires_grad=True)

    def function(x):
        total = pliant.zeros(())
        for step in range(x.shape[0]):
            total = total * weight + x[step] * gain
        if total > 0:
            return total / math.sqrt(len(x))
        return -total * weight

    def outcome(callee, x):
        result = callee(x)
        return result, pliant.autograd.grad(result, weight)

    compiled = wrap(function)
    for x in (pliant.ones(3), -pliant.ones(5), pliant.ones(2)):
        assert_close(outcome(compiled, x), outcome(function, x))
    assert compiled.compile_count == 1
    gain = 3.0
    assert_close(compiled(x), function(x))


def test_a_scripted_class_is_the_class():
    class Box:
        pass

    assert jit.script(Box) is Box
    with pytest.raises(RuntimeError, match="script an instance"):
        jit.script(nn.Linear)


def test_code_without_source_is_captured_too():
    compiled = pliant.compile(eval("lambda x: x * len(x) if x.sum() > 0 else x"))
    arguments = (pliant.ones(2), pliant.ones(3), -pliant.ones(1), -pliant.ones(2))
    assert [compiled(x).sum().item() for x in arguments] == [4, 9, -1, -2]
    assert compiled.compile_count == 1


def test_compile_guards_a_branch_that_cannot_be_captured():
    def function(x):
        if x.sum() > 0:
            return "positive"
        return x

    compiled = pliant.compile(function)
    assert compiled(pliant.ones(1)) == "positive"
    assert compiled(pliant.zeros(1)).item() == 0
