"""The Python state that training and serving code keeps stays compiled, and ends up as it would without `compile`."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import json
import math
import os
import types
import weakref

import einops
import numpy as np
import pytest
from capture import state_programs
from capture.scenarios import compiles, sample

import pliant
from pliant import nn

LOSSES = 3.0, 4.0, 2.0, 1.0, 5.0, 6.0, 0.5


@pytest.mark.parametrize("seed", [*range(16), 562, 1932])
def test_a_random_program_does_what_python_does(seed):
    state_programs.compare(seed)


@compiles(2)
def test_early_stopping(jit):
    model = nn.Linear(1, 1)
    stop = types.SimpleNamespace(best=math.inf, waited=0, weights=None, is_done=False)

    @jit
    def step(loss):
        model.bias.data.add_(1)
        if loss < stop.best:
            stop.best, stop.waited, stop.weights = loss.item(), 0, copy.deepcopy(model.state_dict())
        else:
            stop.waited += 1
            stop.is_done = stop.is_done or stop.waited >= 2

    for loss in LOSSES:
        step(pliant.tensor(loss))
        yield vars(stop)


@compiles(2)
def test_meters(jit):
    class Meter:
        def __init__(self):
            self.total, self.count, self.window = 0.0, 0, collections.deque([0.0] * 3, maxlen=3)

        def update(self, value, count):
            self.total += value * count
            self.count += count
            self.window.append(value)

        @property
        def mean(self):
            return self.total / max(self.count, 1)

    meters = collections.defaultdict(Meter)

    @jit
    def step(x):
        meters["loss"].update(x.square().mean().item(), len(x))
        return meters["loss"].mean

    for rows in (3, 1, 4, 2, 5):
        yield step(sample(rows)), vars(meters["loss"])


@compiles(3)
def test_accumulation_a_schedule_and_an_average_of_weights(jit):
    model = nn.Linear(2, 1).double()
    average = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer = pliant.optim.AdamW(model.parameters(), 0.1)
    scheduler = pliant.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 3))
    calls = 0

    @jit
    def step(x):
        nonlocal calls
        model(x).square().mean().backward()
        calls += 1
        if calls % 2 == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            for name, parameter in model.named_parameters():
                average[name].lerp_(parameter.detach(), 0.1)

    for rows in range(1, 11):
        step(sample(rows, 2))
        yield calls, scheduler.get_last_lr(), model.weight, average


@compiles(1)
def test_state_of_any_size(jit):
    sessions, seen = {user: {"turns": 0} for user in range(50_000)}, np.zeros(1_000_000)

    @jit
    def function(x):
        sessions[7]["turns"] += 1
        seen[3] += len(x)
        return x * sessions[7]["turns"]

    for rows in (1, 2, 3):
        yield function(sample(rows)), sessions[7], seen[:5]


@compiles(1)
def test_a_write_of_what_is_there_already(jit):
    state, cache = types.SimpleNamespace(left=3), {}

    @jit
    def function(x):
        state.left = 3
        cache.clear()

    for key in range(3):
        function(pliant.ones(1))
        yield vars(state), cache
        state.left, cache[key] = 0, 1


@compiles(2)
def test_attributes_of_parameters_classes_and_functions(jit):
    weight = nn.Parameter(pliant.ones(1))
    weight.uses = 0

    class Counter:
        calls = 0

    def helper():
        helper.calls += 1

    helper.calls, variable = 0, contextvars.ContextVar("variable", default=0)

    @jit
    def function(x):
        weight.uses += 1
        Counter.calls += 2
        helper()
        variable.set(variable.get() + 1)
        return x * weight * Counter.calls

    for _ in range(4):
        yield function(pliant.ones(1)), weight.uses, helper.calls, variable.get()


@compiles(3)
def test_settings_are_followed(jit):
    class Mode(enum.Enum):
        SUM, MEAN = range(2)

    @dataclasses.dataclass
    class Settings:
        mode: Mode
        options: dict

    settings = Settings(Mode.SUM, {"gain": 2.0})

    @jit
    def function(x):
        x = x * float(os.environ.get("TEST_GAIN", "1")) * getattr(settings, "".join(["opt", "ions"]))["gain"]
        match settings:
            case Settings(mode=Mode.SUM):
                return x.sum()
        return x.mean()

    yield function(sample(3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_GAIN", "3")
        yield function(sample(3))
    settings.mode, settings.options = Mode.MEAN, {"gain": 5.0}
    yield function(sample(3))


@compiles(3)
def test_a_cached_function_runs_once_until_it_is_cleared(jit):
    projection = functools.cache(lambda width: pliant.randn(width, 2, dtype=pliant.float64))
    function = jit(lambda x: x @ projection(3))
    for step in range(5):
        yield function(sample(2, 3))
        if step == 2:
            projection.cache_clear()


@compiles(1)
def test_a_fresh_batch_with_entries_that_are_never_read(jit):
    class Batch:
        def __init__(self, rows):
            self.x, self.ids, self.extra = sample(rows), np.arange(rows), {"files": [f"{rows}.wav"] * rows}

    function = jit(lambda batch: batch.x * pliant.from_numpy(batch.ids))
    for rows in (2, 5, 3):
        yield function(Batch(rows))


@compiles(2)
def test_a_fresh_cache_for_each_request(jit):
    @dataclasses.dataclass
    class Cache:
        keys: object = None
        length: int = 0

    @jit
    def decode(x, cache):
        cache.keys = x if cache.keys is None else pliant.cat([cache.keys, x])
        cache.length += len(x)
        return (x @ cache.keys.T).softmax(-1) @ cache.keys

    for prompt in (3, 2):
        cache = Cache()
        for rows in (prompt, 1, 1):
            yield decode(sample(rows, 2), cache), cache


@compiles(1)
def test_loops_over_pieces_and_chosen_experts(jit):
    experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(3)).double()

    @jit
    def route(x, choice):
        result = pliant.zeros_like(x)
        for expert in choice.unique():
            (rows,) = pliant.where(choice == expert)
            result.index_add_(0, rows, experts[expert](x[rows]))
        return pliant.cat([piece.softmax(0) for piece in result.split(2)])

    for choice in ([0, 2, 2], [1], [2, 1, 0, 0, 1]):
        yield route(sample(len(choice), 2), pliant.tensor(choice))


@compiles(1)
def test_einops(jit):
    class Backend(einops._backends.TorchBackend):
        """einops finds this by its base class. Under `pliant.run` it takes Pliant for PyTorch instead."""

        framework_name = "pliant"

        def __init__(self):
            self.torch = pliant

    function = jit(lambda x: einops.reduce(einops.rearrange(x, "t (h d) -> h t d", h=2), "h t d -> t", "sum"))
    for rows in (2, 3, 5):
        yield function(sample(rows, 4))


@compiles(2)
def test_symbols_do_not_leak(jit):
    state = types.SimpleNamespace(seed=12345)

    @jit
    def function(x):
        state.seed = (state.seed * 6364136223846793005 + len(x)) % 2**70
        table = {len(x): "rows", str(x.shape): "shape"}
        return (x > 0).all().item() is True, hash(len(x)), json.dumps(list(x.shape)), table, isinstance(len(x), int)

    for rows in (2, 3):
        yield function(sample(rows).abs()), state.seed


@compiles(1)
def test_a_loop_that_leaves_with_blocks(jit):
    @jit
    def total(x):
        result = x.new_zeros(())
        for item in x:
            with pliant.no_grad():
                if item > 1:
                    continue
                with pliant.enable_grad():
                    if item < -1:
                        break
                    result = result + item * item
            result = result + item
        return result

    for rows in (3, 9, 20):
        x = sample(rows).requires_grad_()
        yield pliant.autograd.grad(total(x) + x.sum(), x), pliant.is_grad_enabled()


@compiles(1)
def test_deep_copies_of_fresh_arguments(jit):
    function = jit(lambda batch: copy.deepcopy(batch)["x"].add_(1))
    for rows in (2, 3, 4):
        yield function(batch := {"x": sample(rows), "ids": [1, 2]}), batch


def test_a_first_dispatch_on_a_class_compiles_once():
    @functools.singledispatch
    def doubled(x):
        return x * 2

    function = pliant.compile(lambda x: doubled(x))
    assert [function(pliant.ones(rows)).sum().item() for rows in (1, 2, 3)] == [2, 4, 6]
    assert function.compile_count == 1


@compiles(1)
def test_an_attention_layer_that_gets_an_argument_as_it_is(jit):
    layer = jit(nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True).double())
    for rows in (2, 3, 4):
        yield layer(sample(2, rows, 4))


@compiles(2)
def test_a_property_that_a_class_gains_hides_an_attribute(jit):
    class Settings:
        def __init__(self):
            self.a, self.b, self.c, self.d, self.e, self.f, self.g = range(7)

    settings = Settings()
    function = jit(lambda x: x * sum(getattr(settings, name) for name in "abcdefg"))
    yield function(pliant.ones(1))
    Settings.unrelated = 1
    yield function(pliant.ones(1))
    Settings.g = property(lambda self: 100)
    yield function(pliant.ones(1))


@compiles(6)
def test_every_way_to_change_a_module_is_seen(jit):
    class Scale(nn.Module):
        def forward(self, x):
            return x * 2

    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(2, 2), Scale())))
    function = jit(lambda x: model(x))
    changes = [
        lambda: None,
        lambda: vars(model[1]).update(forward=pliant.neg),
        lambda: model[0]._parameters.update(bias=None),
        lambda: setattr(Scale, "__call__", lambda self, x: x + 1),
        lambda: setattr(model[3], "__class__", nn.Identity),
        lambda: setattr(model[2], "__dict__", dict(vars(model[2]))),
        lambda: setattr(model[2], "bias", None),
    ]
    for change in changes:
        change()
        yield function(pliant.ones(2)), function(pliant.zeros(2))


def test_an_object_that_is_replaced_by_its_like_is_let_go():
    model = nn.Sequential(*(nn.ReLU() for _ in range(8)))
    function, old = pliant.compile(lambda x: model(x)), weakref.ref(model[3])
    function(pliant.ones(1))
    model[3] = nn.ReLU()
    function(pliant.ones(1))
    gc.collect()
    assert function.compile_count == 1 and old() is None
