"""Tests that run a scenario twice, with its functions compiled and without, and compare all that it shows."""

import contextlib
import io
import warnings

import numpy as np
from capture.state_programs import plain

import pliant


def sample(*shape, seed=0):
    return pliant.tensor(np.random.default_rng([seed, *shape]).standard_normal(shape))


def _is_close(got, want):
    if isinstance(want, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(want) and all(map(_is_close, got, want))
    if isinstance(want, float):
        return isinstance(got, float) and np.isclose(got, want, rtol=1e-5, atol=1e-6, equal_nan=True)
    return type(got) is type(want) and got == want


def _shown(scenario, jit):
    pliant.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return [plain((each, output.getvalue())) for each in scenario(jit)]


def _compare(scenario):
    """The functions that the scenario compiled."""
    functions = []

    def jit(function):
        functions.append(pliant.compile(function))
        return functions[-1]

    wanted = _shown(scenario, lambda function: function)
    assert wanted
    for step, (got, want) in enumerate(zip(_shown(scenario, jit), wanted, strict=True)):
        assert _is_close(got, want), f"step {step}: compiled {got}, uncompiled {want}"
    return functions


def compiles(most):
    """Make a test of a generator that takes `jit`. All of it must compile, at most `most` times."""

    def decorate(scenario):
        def test():
            assert 0 < max(function.compile_count for function in _compare(scenario)) <= most

        return test

    return decorate


def runs_as_python(scenario):
    """Make a test of a scenario that needs Python, and must say so."""

    def test():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", pliant.RecompileWarning)
            _compare(scenario)
        gaps = [each for each in caught if "runs uncompiled" in str(each.message)]
        assert gaps and len({(each.filename, each.lineno) for each in gaps}) == len(gaps)

    return test
