"""What the user is told: reports, warnings and tracebacks."""

import traceback

import pytest

import pliant
from pliant import RecompileWarning


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_explain_names_lines_and_causes_and_runs_nothing():
    factor, offset, total = 2, 1, pliant.zeros(())

    def function(x):
        total.add_(1)
        return x[x > 0].squeeze() * factor + offset

    compiled = pliant.compile(function)
    compiled(pliant.ones(3))
    factor = 3
    compiled(pliant.ones(3))
    report = compiled.explain(pliant.ones(3))
    assert "float32[s0]" in report
    assert f"u0 != 1, at {line_of(function, 2)}" in report
    assert f"offset = 1, at {line_of(function, 2)}" in report
    assert f"compile 2: factor is no longer 2, at {line_of(function, 2)}" in report
    assert (total.item(), compiled.compile_count) == (2, 2)


def test_repeated_recompiles_warn_once():
    def function(x):
        return x + len(text)

    compiled, before = pliant.compile(function), pliant.stats().compiles
    with pytest.warns(RecompileWarning, match="text is no longer .* as an argument") as caught:
        for length in range(10):
            text = "a" * length
            assert compiled(pliant.zeros(1)).item() == length
    assert [f"{warning.filename}:{warning.lineno}" for warning in caught] == [line_of(function, 1)]
    assert pliant.stats().compiles - before == 10


def test_a_traceback_is_that_of_the_uncompiled_call():
    def function(x):
        return x @ pliant.ones(5, 2)

    with pytest.raises(RuntimeError, match="matmul") as caught:
        pliant.compile(function)(pliant.ones(2, 3))
    assert line_of(function, 1) in [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(caught.tb)]


def test_a_fault_of_the_tracer_costs_only_speed(monkeypatch):
    monkeypatch.setattr("pliant.graph.tracer.Node", None)
    with pytest.warns(RecompileWarning, match="not callable"):
        assert pliant.compile(lambda x: x + 1)(pliant.ones(2)).tolist() == [2, 2]


def test_a_cause_says_what_its_symbols_stand_for():
    compiled = pliant.compile(lambda x, dim: (x.sum(dim), x * len(bytes(int(x.max())))))
    for value, dim in ((1.0, 0), (1.0, 1), (2.0, 1)):
        compiled(pliant.full((2, 2), value), dim)
    assert "where s2 is argument dim" in compiled.explain()
    assert "a number that Python took from a tensor has changed" in compiled.explain()
