"""What the user is told: reports, warnings and tracebacks."""

import traceback

import pytest

import pliant
from pliant import RecompileWarning


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_explain_names_lines_and_causes_and_runs_nothing():
    factor, total = 2, pliant.zeros(())

    def function(x):
        total.add_(1)
        return x[x > 0].squeeze() * factor

    compiled = pliant.compile(function)
    compiled(pliant.ones(3))
    factor = 3
    compiled(pliant.ones(3))
    report = compiled.explain(pliant.ones(3))
    assert "float32[s0]" in report
    assert f"u0 != 1, at {line_of(function, 2)}" in report
    assert f"factor = 3, at {line_of(function, 2)}" in report
    assert f"compile 2: factor is no longer 2, at {line_of(function, 2)}" in report
    assert (total.item(), compiled.compile_count) == (2, 2)


def test_repeated_recompiles_warn_once():
    def function(x):
        return x + factor

    compiled, before = pliant.compile(function), pliant.stats().compiles
    with pytest.warns(RecompileWarning, match="factor is no longer .* as an argument") as caught:
        for factor in range(10):
            assert compiled(pliant.zeros(1)).item() == factor
    assert [f"{warning.filename}:{warning.lineno}" for warning in caught] == [line_of(function, 1)]
    assert pliant.stats().compiles - before == 10


def test_a_traceback_ends_at_the_users_line():
    def function(x):
        return x @ pliant.ones(5, 2)

    with pytest.raises(RuntimeError, match="matmul") as caught:
        pliant.compile(function)(pliant.ones(2, 3))
    last = traceback.extract_tb(caught.tb)[-1]
    assert f"{last.filename}:{last.lineno}" == line_of(function, 1)


def test_a_traceback_is_whole_if_the_fault_may_be_the_frameworks(monkeypatch):
    monkeypatch.setattr("pliant.graph.tracer.Node", None)
    with pytest.raises(TypeError, match="not callable") as caught:
        pliant.compile(lambda x: x + 1)(pliant.ones(2))
    assert traceback.extract_tb(caught.tb)[-1].filename.endswith("tracer.py")


def test_a_cause_says_what_its_symbols_stand_for():
    compiled = pliant.compile(lambda x, dim: (x.sum(dim), f"{x.max().item():.1f}"))
    for value, dim in ((1.0, 0), (1.0, 1), (2.0, 1)):
        compiled(pliant.full((2, 2), value), dim)
    assert "where s2 is argument dim" in compiled.explain()
    assert "a number that Python took from a tensor has changed" in compiled.explain()


def test_an_escaped_tensor_names_its_line():
    kept = []

    def function(x):
        kept.append(x * 2)

    with pytest.warns(UserWarning, match="`kept` changes only while"):
        pliant.compile(function)(pliant.ones(2))
    for use in (pliant.neg, pliant.compile(pliant.neg)):
        with pytest.raises(RuntimeError, match=line_of(function, 1)):
            use(kept[0])
