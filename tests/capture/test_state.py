"""Python state outside modules that a compiled function changes ends up as it does in eager mode."""

import collections
import dataclasses
import functools
import json
import random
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


def list_that_is_only_measured():
    seen = []

    def step(x):
        seen.append(None)
        return x * len(seen)

    return step, lambda: seen


def counter_that_must_be_a_real_int():
    state = types.SimpleNamespace(steps=0)

    def step(x):
        state.steps += 1
        return x * int(json.dumps(state.steps))

    return step, lambda: state.steps


def slot_of_a_frozen_object():
    @dataclasses.dataclass(frozen=True, slots=True)
    class State:
        last: object

    state = State(None)
    return lambda x: object.__setattr__(state, "last", x * 2), lambda: state.last


def counter_beside_a_cached_tensor():
    state, table = types.SimpleNamespace(steps=0), functools.lru_cache(pliant.arange)

    def step(x):
        state.steps += 1
        return x.sum() + table(3) * state.steps

    return step, lambda: table(3)


def entries_that_are_taken_in_order():
    waiting = {"first": 1, "second": 2, "third": 3, "fourth": 4, "fifth": 5}
    return lambda x: x * waiting.pop(next(iter(waiting))), lambda: waiting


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
        (window_of_results, 3),
        (list_that_is_used_up, 4),
        (array_that_counts, 1),
        (list_that_is_only_measured, 1),
        (counter_that_must_be_a_real_int, 1),
        (slot_of_a_frozen_object, 1),
        (counter_beside_a_cached_tensor, 1),
        (entries_that_are_taken_in_order, 4),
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


def test_the_statements_before_an_error_happen():
    state = types.SimpleNamespace(steps=0, waiting={"first": 1, "second": 2}, scales=[1, 2])

    @pliant.compile
    def step(x):
        state.steps += 1
        state.last = x * state.waiting.pop("first") * state.scales.pop()
        return x[5]

    with pytest.raises(IndexError):
        step(pliant.ones(1))
    assert (state.steps, state.waiting, state.scales, state.last.item()) == (1, {"second": 2}, [1], 2)


class Scaler:
    def __init__(self):
        self.factor, self.callback = 2, self.scale

    def scale(self):
        return self.factor


def test_an_object_is_made_again_unless_a_cache_holds_it():
    shared = functools.cache(Scaler)
    compiled = pliant.compile(lambda: (Scaler(), shared()))
    (first, cached), (second, _) = compiled(), compiled()
    first.factor = 3
    assert (first.callback(), second.callback()) == (3, 2)
    assert cached is shared()


def test_an_assignment_of_the_old_value_is_not_lost():
    state = types.SimpleNamespace(cache=None)

    @pliant.compile
    def reset():
        state.cache = None

    reset()
    state.cache = pliant.ones(1)
    reset()
    assert state.cache is None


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
    with pytest.warns(pliant.RecompileWarning, match="runs uncompiled, because it calls"):
        assert [compiled(pliant.ones((), dtype=pliant.float64)).item() for _ in range(3)] == want


def move_first_to_end(table):
    table.move_to_end(next(iter(table)))


def pop_first_and_insert(table):
    key = next(iter(table))
    table[key] = table.pop(key)


def delete_and_assign(table):
    del table["a"]
    table["a"] = 1.0


@pytest.mark.parametrize("is_in_module", [False, True])
@pytest.mark.parametrize(
    ("kind", "reorder"),
    [(collections.OrderedDict, move_first_to_end), (dict, pop_first_and_insert), (dict, delete_and_assign)],
)
def test_moving_the_keys_of_a_dict_is_repeated(kind, reorder, is_in_module):
    def history(wrap):
        owner = nn.Module() if is_in_module else types.SimpleNamespace()
        owner.table = kind(a=1.0, b=2.0, c=3.0)

        @wrap
        def scale(x):
            reorder(owner.table)
            return x * next(iter(owner.table.values()))

        seen = []
        for call in range(5):
            seen.append((scale(pliant.ones(1)).item(), list(owner.table.items())))
            owner.table["c"] = 3.0 + call // 2
        return seen

    assert history(pliant.compile) == history(lambda function: function)


def test_moving_a_key_keeps_later_changes_to_the_others():
    table = {"a": 1.0, "b": 2.0}

    @pliant.compile
    def scale(x):
        first = table["a"]
        del table["a"]
        table["a"] = first
        return x * first

    scale(pliant.ones(1))
    table.clear()
    table.update(a=1.0, b=5.0)
    scale(pliant.ones(1))
    assert list(table.items()) == [("b", 5.0), ("a", 1.0)]
