"""What capture does not understand runs as Python, in as few frames as possible."""

import gc
import io
import itertools
import queue
import random
import threading
import time
import types
import uuid

import numpy as np
import pytest
import scipy.special
import scipy.stats
from capture.scenarios import runs_as_python, sample

import pliant
from pliant import nn
from pliant.graph.errors import CaptureError
from pliant.graph.tracer import Tracer


@pytest.mark.parametrize(
    "draw",
    [time.perf_counter_ns, uuid.uuid4, random.SystemRandom().random, lambda: np.random.default_rng().random()],
)
def test_clocks_and_fresh_generators_give_new_values(draw):
    function = pliant.compile(lambda x: (x + 1, draw()))
    with pytest.warns(pliant.RecompileWarning, match="runs uncompiled"):
        assert len({function(pliant.ones(1))[1] for _ in range(3)}) == 3


@runs_as_python
def test_seeded_generators_advance(jit):
    np.random.seed(0)
    dice = random.Random(0)
    function = jit(lambda x: x * float(scipy.stats.beta.rvs(2, 2)) + dice.random())
    for _ in range(3):
        yield function(pliant.ones(1))


@runs_as_python
def test_queues_and_iterators_advance(jit):
    batches, tickets = queue.Queue(), itertools.count()
    for rows in range(3):
        batches.put(sample(rows))
    function = jit(lambda: batches.get() * next(tickets))
    for _ in range(3):
        yield function()


@runs_as_python
def test_numpy_and_scipy_get_real_elements(jit):
    function = jit(lambda x: pliant.from_numpy(scipy.special.erf(x.sin().numpy())).cos())
    for rows in (2, 5):
        yield function(sample(rows))


@runs_as_python
def test_each_call_makes_its_own_stream(jit):
    function = jit(lambda x: (io.BytesIO(b"abc"), x * 2))
    for _ in range(2):
        yield function(pliant.ones(1))[0].read()


def test_callees_stay_compiled_and_one_warning_names_the_line():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double()

    @pliant.compile
    def timed(x):
        start = time.perf_counter()
        return model(x), time.perf_counter() - start

    line = timed.__wrapped__.__code__.co_firstlineno + 2
    before = pliant.stats().eager_calls
    with pytest.warns(pliant.RecompileWarning, match="perf_counter") as caught:
        for rows in (3, 1, 4):
            result, seconds = timed(x := sample(rows, 2))
            pliant.testing.assert_close(result, model(x))
            assert seconds > 0
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, line)]
    assert (timed.compile_count, pliant.stats().eager_calls - before) == (1, 3)
    assert f"test_fallback.py:{line}" in (report := str(timed.explain())) and "tanh" in report


def test_fullgraph_makes_a_gap_an_error_before_anything_happens():
    calls = []

    @pliant.compile(fullgraph=True)
    def function(x):
        calls.append(1)
        return x * time.time()

    with pytest.raises(CaptureError, match=r"time.*test_fallback\.py.*fullgraph"):
        function(pliant.ones(1))
    assert not calls


@pytest.mark.parametrize(("recursive", "compile_count"), [(True, 1), (False, 2)])
def test_disable_leaves_a_function_to_python(recursive, compile_count):
    def double(x):
        return x * 2

    def halve(x):
        return x / 2

    ranks = pliant.compiler.disable(lambda x: pliant.from_numpy(np.argsort(double(x).numpy())), recursive=recursive)
    function = pliant.compile(lambda x: halve(x[ranks(x)]))
    with pytest.warns(pliant.RecompileWarning, match="disable"):
        for rows in (3, 5):
            pliant.testing.assert_close(function(x := sample(rows)), x.sort().values / 2)
    assert function.compile_count == compile_count


def in_threads(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_a_lock_protects_a_counter():
    state, lock = types.SimpleNamespace(count=0), threading.Lock()

    @pliant.compile
    def function(x):
        with lock:
            state.count += 1
        return x * 2

    in_threads(*[lambda: [function(pliant.ones(2)) for _ in range(100)]] * 4)
    assert state.count == 400


def test_another_thread_sees_nothing_of_a_trace(monkeypatch):
    state, seen = types.SimpleNamespace(total=0.0, items=[]), []
    other = pliant.compile(lambda x: x + 1)

    def look():
        # This call would wait for ever if the trace held the compiler's lock.
        seen.append((state.total, list(state.items), other(pliant.ones(1)).item()))

    def spying(tracer, primitive, *args):
        if primitive.name == "tanh" and not seen:
            in_threads(look)
        return append(tracer, primitive, *args)

    append = Tracer.append
    monkeypatch.setattr(Tracer, "append", spying)

    @pliant.compile
    def function(x):
        state.total += x.sum().item()
        state.items.append(len(x))
        return x.tanh()

    function(pliant.ones(2))
    assert seen == [(0.0, [], 2.0)]
    assert vars(state) == {"total": 2.0, "items": [2]}


def test_a_trace_that_is_given_up_inside_a_mode_does_not_change_that_mode_later():
    @pliant.no_grad()
    def timed(x):
        return x * (time.time() > 0)

    gc.disable()
    try:
        with pytest.warns(pliant.RecompileWarning):
            pliant.compile(timed)(pliant.ones(2))
        with pliant.no_grad():
            gc.collect()
            assert not pliant.is_grad_enabled()
    finally:
        gc.enable()
