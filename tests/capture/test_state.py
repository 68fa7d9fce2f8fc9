"""Python state outside modules that a compiled function changes ends up as it does in eager mode."""

import collections
import functools
import random
import threading
import types

import numpy as np
import pytest

import pliant
from pliant import nn
from pliant.testing import assert_close

STEP = 0


def counter_that_is_never_read():
    trainer = types.SimpleNamespace(steps=0)

    def step(x):
        trainer.steps += 1
        return x

    return step, lambda: trainer.steps


def counter_in_a_class():
    class Schedule:
        steps = 0

        def warm_up(self, x):
            Schedule.steps = Schedule.steps + 1
            return x * min(1, Schedule.steps / 3)

    return Schedule().warm_up, lambda: Schedule.steps


def global_that_a_captured_loop_reads():
    global STEP
    STEP = 0

    def step(x):
        global STEP
        STEP += 1
        for _ in range(x.shape[0]):
            x = x + STEP
        return x

    return step, lambda: STEP


def tensor_in_a_closure():
    average = pliant.zeros(())

    def step(x):
        nonlocal average
        average = average / 2 + x.sum()
        return average

    return step, lambda: average


def entries_of_containers():
    counts, cache = collections.UserDict(steps=0), [pliant.zeros(0)]

    def step(x):
        counts["steps"] += 1
        cache[0] = pliant.cat([cache[0], x * counts["steps"]])
        return cache[0].sum()

    return step, lambda: (dict(counts), cache)


class Meter:
    __slots__ = ("count", "total")

    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value, count):
        self.total += value * count
        self.count += count


def slots_of_an_object_on_a_module():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.meter = Meter()

        def forward(self, x):
            if x.sum() > 1:
                self.meter.update(x.sum().item(), x.shape[0])
            return x

    model = Model()
    return model, lambda: (model.meter.total, model.meter.count)


def flag_that_is_cleared():
    state = types.SimpleNamespace(is_first=True)

    def step(x):
        scale = 0 if state.is_first else 1
        state.is_first = False
        return x * scale

    return step, lambda: state.is_first


def cached_property():
    class Tables:
        @functools.cached_property
        def scale(self):
            return pliant.full((), 3.0)

    tables = Tables()
    return lambda x: x * tables.scale, lambda: tables.scale


def window_of_results():
    window = collections.deque(maxlen=2)

    def step(x):
        window.append(x.sum())
        return sum(window)

    return step, lambda: list(window)


def list_that_is_used_up():
    scales = [1, 2, 3, 4, 5]
    return lambda x: x * scales.pop(), lambda: scales


def array_that_counts():
    counts = np.zeros(1)

    def step(x):
        counts[0] += 1
        return x * float(counts[0])

    return step, counts.tolist


@pytest.mark.parametrize(
    ("make", "compiles"),
    [
        (counter_that_is_never_read, 1),
        (counter_in_a_class, 1),
        (global_that_a_captured_loop_reads, 1),
        (tensor_in_a_closure, 1),
        (entries_of_containers, 1),
        (slots_of_an_object_on_a_module, 1),
        (flag_that_is_cleared, 2),
        (cached_property, 2),
        (window_of_results, 4),
        (list_that_is_used_up, 4),
        (array_that_counts, 4),
    ],
)
@pytest.mark.filterwarnings("error")
def test_state_advances_on_every_call(make, compiles):
    def run(function, observe):
        return [function(pliant.arange(float(size))) for size in (3, 0, 1, 4)], observe()

    want = run(*make())
    function, observe = make()
    compiled = pliant.compile(function)
    assert_close(run(compiled, observe), want)
    assert compiled.compile_count == compiles


def test_a_trace_alone_changes_nothing():
    step, observe = entries_of_containers()
    pliant.compile(step).explain(pliant.ones(2))
    counts, (cache,) = observe()
    assert (counts, cache.shape) == ({"steps": 0}, (0,))


def test_an_assignment_of_the_old_value_is_not_lost():
    state = types.SimpleNamespace(cache=None)

    @pliant.compile
    def reset():
        state.cache = None

    reset()
    state.cache = pliant.ones(1)
    reset()
    assert state.cache is None


def test_what_another_thread_assigns_during_a_trace_is_left_alone():
    server = types.SimpleNamespace(requests=0, scale=2)
    thread = threading.Thread(target=setattr, args=(server, "requests", 5))

    @pliant.compile
    def function(x):
        thread.start()
        thread.join()
        return x * server.scale

    function(pliant.ones(1))
    assert server.requests == 5
    server.requests = 6
    function(pliant.ones(1))
    assert (server.requests, function.compile_count) == (6, 1)


def test_what_is_not_repeated_warns():
    log, calls, batches = [], 0, iter([pliant.ones(1)] * 3)

    def function(x):
        nonlocal calls
        calls += 1
        log.append("called")
        return x + next(batches)

    with pytest.warns(UserWarning, match="only while the function is being traced") as caught:
        pliant.compile(function)(pliant.ones(1))
    assert sorted(str(warning.message).split()[0] for warning in caught) == ["`batches`", "`calls`", "`log`"]
    assert {warning.filename for warning in caught} == {__file__}


def seeded(seed, draw):
    seed(0)
    return draw


@pytest.mark.parametrize(
    "make",
    [
        lambda: seeded(random.seed, lambda: random.random()),
        lambda: seeded(np.random.seed, lambda: np.random.beta(1, 1)),
        lambda: random.Random(0).random,
        lambda: np.random.default_rng(0).random,
    ],
)
def test_a_draw_from_another_librarys_generator_runs_uncompiled(make):
    draw = make()
    want = [draw() for _ in range(3)]
    draw = make()
    compiled = pliant.compile(lambda x: x * draw())
    with pytest.warns(pliant.RecompileWarning, match="draws from"):
        assert [compiled(pliant.ones((), dtype=pliant.float64)).item() for _ in range(3)] == want
