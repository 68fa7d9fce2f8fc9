"""Library objects that hold settings, NumPy on sizes, `except` clauses, and gradients of a call's own results."""

import collections
import configparser
import contextvars
import operator
import os
import threading
import types
import weakref

import numpy as np
import pytest

import pliant
from pliant.capture import RecompileWarning
from pliant.graph.region_tracer import CaptureError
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


@pytest.mark.parametrize(
    "make", [chain_map, config_parser, context_variable, thread_local, weak_reference, attribute_getter]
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
        (lambda n: np.arctan(n), 3),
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


def features_and_loss(x):
    features = x * 2
    return features, features.square().sum()


@pytest.mark.parametrize("observe", [lambda h: h.retain_grad(), lambda h: h.register_hook(lambda grad: grad * 2)])
def test_a_partial_gradient_of_a_result_is_refused(observe):
    compiled, x = pliant.compile(features_and_loss), pliant.ones(2, requires_grad=True)
    features, loss = compiled(x)
    observe(features)
    with pytest.raises(RuntimeError, match="another result of the same call"):
        (loss + features.sum()).backward()
    features, loss = compiled(x)
    assert pliant.autograd.grad(features.sum() * 3, features)[0].tolist() == [3, 3]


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
        return x

    with pytest.raises(CaptureError, match=rf"branch at .*:{ranks_differ.__code__.co_firstlineno + 1}: .*compile"):
        pliant.jit.script(ranks_differ)(pliant.ones(2))
    compiled = pliant.compile(ranks_differ)
    assert [compiled(sign * pliant.ones(2)).tolist() for sign in (1, -1)] == [1, [-1, -1]]
