"""Library objects that hold settings, NumPy on sizes, `except` clauses, and gradients of a call's own results."""

import collections
import configparser
import contextvars
import functools
import importlib.util
import logging
import math
import operator
import os
import pkgutil
import threading
import types
import weakref

import numpy as np
import pytest
from capture.agreement import agrees

import pliant
from pliant import RecompileWarning
from pliant.capture import origins
from pliant.graph.errors import CaptureError
from pliant.testing import assert_close


class Plain:
    pass


def chain_map():
    defaults = {}
    settings = collections.ChainMap({}, defaults)
    return lambda: settings["scale"], lambda value: defaults.update(scale=value)


def config_parser():
    parser = configparser.ConfigParser()
    parser.add_section("model")
    return lambda: parser.getint("model", "scale"), lambda value: parser.set("model", "scale", str(value))


def context_variable():
    variable = contextvars.ContextVar("scale")
    return lambda: variable.get(), variable.set


def thread_local():
    local = threading.local()
    return lambda: local.scale, lambda value: setattr(local, "scale", value)


def weak_reference():
    owner = Plain()
    reference = weakref.ref(owner)
    return lambda: reference().scale, lambda value: setattr(owner, "scale", value)


def attribute_getter():
    owner, get = types.SimpleNamespace(inner=Plain()), operator.attrgetter("inner.scale")
    return lambda: get(owner), lambda value: setattr(owner.inner, "scale", value)


def cached_function():
    settings = functools.cache(Plain)
    return lambda: settings().scale, lambda value: setattr(settings(), "scale", value)


@pytest.mark.parametrize(
    "make",
    [chain_map, config_parser, context_variable, thread_local, weak_reference, attribute_getter, cached_function],
)
def test_a_setting_in_a_library_object_is_watched(make):
    read, write = make()
    compiled = pliant.compile(lambda x: x * read())
    for scale in (2, 2, 3):
        write(scale)
        assert compiled(pliant.ones(1)).item() == scale
    assert compiled.compile_count == 2


def test_getenv_is_watched(monkeypatch):
    compiled = pliant.compile(lambda x: x * int(os.getenv("PLIANT_TEST_SCALE", "1")))
    assert compiled(pliant.ones(1)).item() == 1
    monkeypatch.setenv("PLIANT_TEST_SCALE", "4")
    assert compiled(pliant.ones(1)).item() == 4


@pytest.mark.parametrize(
    ("number", "compiles"),
    [
        (lambda n: max(n, 1), 1),
        (lambda n: min(n, 3), 1),
        (lambda n: np.sqrt(n), 1),
        (lambda n: np.float32(2) * n + (np.int64(2) < n), 1),
        (lambda n: np.log(n + 1) + np.ceil(n / 2), 1),
        (lambda n: (n / 2).is_integer() + divmod(n / 2, 2)[1] + np.float32(2) * (n > 1) ** 2, 1),
        (lambda n: (n + 2).bit_length(), 2),
        (lambda n: np.arctan(n), 1),
        (lambda n: (np.arange(3) * n).sum(), 3),
    ],
)
def test_functions_of_a_size(number, compiles):
    compiled = pliant.compile(lambda x: x.sum() + number(x.shape[0]))
    for n in (5, 0, 1):
        assert compiled(pliant.ones(n)).item() == pytest.approx(n + number(n))
    assert compiled.compile_count == compiles


def test_an_except_clause_catches_what_data_raises():
    @pliant.compile
    def factor(x, calls):
        calls += 1
        try:
            return pliant.linalg.cholesky(x)
        except pliant.linalg.LinAlgError:
            return x * 2

    calls = pliant.zeros(())
    assert_close(factor(pliant.eye(2), calls), pliant.eye(2))
    with pytest.warns(RecompileWarning, match="except"):
        assert_close(factor(-pliant.eye(2), calls), -2 * pliant.eye(2))
    assert (calls.item(), factor.compile_count) == (2, 1)


def test_an_error_that_the_example_raises_and_catches_is_guarded():
    @pliant.compile
    def fifth_or_first(x):
        try:
            return x[4]
        except IndexError:
            return x[0]

    assert [fifth_or_first(pliant.arange(size)).item() for size in (3, 5, 2)] == [0, 4, 0]
    assert fifth_or_first.compile_count == 2


@pytest.mark.parametrize("compile", [pliant.compile, pliant.jit.script])
def test_a_number_as_text_is_its_value(compile):
    def function(x, layer):
        return f"layer{layer}", str(x.shape[0]), f"{x.sum().item()} {x.shape[0] > 2}"

    agrees(function, [(pliant.ones(2), 0), (pliant.ones(3), 1)], wrap=compile)


def test_text_can_be_a_key():
    layers = types.SimpleNamespace(info={"layer0": 2, "layer1": 3})
    agrees(lambda layer: layers.info.get(f"layer{layer}", 0), [(0,), (1,), (2,)])


@pytest.mark.parametrize("compile", [pliant.compile, pliant.jit.script])
def test_a_number_that_is_only_shown_stays_symbolic(compile, capsys):
    def function(x):
        print(x.shape[0], f"rows: {x.shape[0]}", "sum: " + str(x.sum().item()))
        logging.getLogger(__name__).debug(f"{x.shape[0]} rows")
        logging.getLogger(__name__).log(logging.DEBUG, f"{x.shape[0]} rows")
        return x

    compiled = compile(function)
    for size in (2, 3):
        compiled(pliant.ones(size))
    assert capsys.readouterr().out == "2 rows: 2 sum: 2.0\n3 rows: 3 sum: 3.0\n"
    assert compiled.compile_count == 1


def test_the_type_of_a_symbolic_number_is_pythons():
    compiled = pliant.compile(lambda size, scale: (size, size) if type(size) is int else type(scale) is float)
    assert [compiled(2, 1.0), compiled(3, 1.0), compiled((1, 2), 1.0)] == [(2, 2), (3, 3), True]
    assert compiled.compile_count == 2


def test_the_larger_of_two_floats_treats_nan_as_python_does():
    def function(first, second):
        return max(first, second), min(first, second)

    compiled = pliant.compile(function)
    for arguments in ((1.0, 2.0), (math.nan, 1.0), (1.0, math.nan)):
        assert repr(compiled(*arguments)) == repr(function(*arguments))
    assert compiled.compile_count == 1


def test_a_loop_over_unbind_compiles_once():
    agrees(lambda x: pliant.stack([row * 2 for row in x.unbind()]), [(pliant.ones(size, 2),) for size in (2, 3)])


@pytest.mark.parametrize("pairs", [enumerate, lambda x: zip(range(3), [1.0, 2.0, 3.0])])
def test_an_iterator_goes_on_where_a_break_left_it(pairs):
    def function(x):
        remaining, total = pairs(x), x[0] * 0
        for _, value in remaining:
            if value > x[0]:
                break
        for _, value in remaining:
            total = total + value
        return total

    compiled = pliant.compile(function)
    for x in (pliant.arange(1.0, 5), pliant.arange(5.0)):
        assert_close(compiled(x), function(x))


def test_an_assignment_in_an_arm_of_cond_happens_if_it_is_taken():
    counts = {"taken": 0}

    def taken(x):
        counts["taken"] += 1
        return x

    compiled = pliant.compile(lambda x: pliant.cond(x.sum() > 0, taken, pliant.neg, (x,)))
    assert [compiled(pliant.tensor([value])).item() for value in (1.0, -2.0, 3.0)] == [1, 2, 3]
    assert (counts, compiled.compile_count) == ({"taken": 2}, 1)


def features_and_loss(x):
    features = x * 2
    return features, features.square().sum()


def test_a_gradient_that_is_retained_inside_comes_out():
    @pliant.compile
    def saliency(x):
        features, loss = features_and_loss(x)
        features.retain_grad()
        loss.backward()
        return features

    assert saliency(pliant.ones(2, requires_grad=True)).grad.tolist() == [4, 4]


def test_script_refuses_a_branch_on_data_that_it_cannot_capture():
    def ranks_differ(x):
        if x.sum() > 0:
            x = x[0]
        return pliant.flatten(x)

    with pytest.raises(
        CaptureError, match=rf"branch before the line at .*:{ranks_differ.__code__.co_firstlineno + 3}: .*rank.*compile"
    ):
        pliant.jit.script(ranks_differ)(pliant.ones(2))
    compiled = pliant.compile(ranks_differ)
    assert [compiled(sign * pliant.ones(2)).tolist() for sign in (1, -1)] == [[1], [-1, -1]]


def test_the_table_of_origins_names_only_what_exists():
    for name in origins._ORIGINS:
        # The bridge's modules can be imported only where PyTorch is.
        if name.startswith("pliant") and (".pytorch." not in name or importlib.util.find_spec("torch")):
            assert pkgutil.resolve_name(name) is not None
