"""Whatever the traced code read is checked on each call, and nothing else is."""

import functools
import sys
import types

import numpy as np
import pytest

import pliant
from pliant import nn
from pliant.testing import assert_close

SCALE = 2.0
CONFIG = {"gain": 1.0, "nested": {"bias": [0.0, 1.0]}, "unused": 0}


class Settings:
    shift = 0.0

    def __init__(self):
        self.power, self.unused, self.count = 1, 0, 0

    @property
    def exponent(self):
        return self.power

    def __call__(self, x):
        self.count += 1
        return x**self.exponent + self.shift


def helper(x, offset=0.0):
    return x * SCALE + offset


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(2, 2), nn.Dropout(1.0)
        self.temperature, self.unused = 1.0, 0
        self.options = types.SimpleNamespace(flip=False)
        self.activation = pliant.tanh

    def forward(self, x):
        y = self.activation(self.linear(x) / self.temperature) + self.drop(x) + getattr(self, "extra", 0)
        return -y if self.options.flip else y


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setitem(globals(), "CONFIG", {"gain": 1.0, "nested": {"bias": [0.0, 1.0]}, "unused": 0})
    factor, model, settings = 1.0, Block(), Settings()
    layers = [functools.partial(helper)]

    def function(x):
        for layer in layers:
            x = layer(x)
        y = model(settings(x) * CONFIG["gain"]) + CONFIG["nested"]["bias"][1]
        return y * sum(factor for _ in range(2)) + pliant.ones(())

    def set_factor(value):
        nonlocal factor
        factor = value

    return types.SimpleNamespace(**locals(), patch=monkeypatch)


def ones_like(world):
    return {name: pliant.ones_like(value) for name, value in world.model.state_dict().items()}


CHANGES = {
    "global": lambda world: world.patch.setattr(sys.modules[__name__], "SCALE", 3.0),
    "entry": lambda world: CONFIG.update(gain=0.5),
    "nested entry": lambda world: CONFIG["nested"]["bias"].reverse(),
    "closure": lambda world: world.set_factor(4.0),
    "default": lambda world: world.patch.setattr(helper, "__defaults__", (1.0,)),
    "list": lambda world: world.layers.append(pliant.sin),
    "attribute behind a property": lambda world: setattr(world.settings, "power", 2),
    "class attribute": lambda world: world.patch.setattr(Settings, "shift", 1.0),
    "eval": lambda world: world.model.eval(),
    "module attribute": lambda world: setattr(world.model, "temperature", 3.0),
    "new module attribute": lambda world: setattr(world.model, "extra", 3),
    "object on a module": lambda world: setattr(world.model.options, "flip", True),
    "function on a module": lambda world: setattr(world.model, "activation", pliant.sin),
    "submodule": lambda world: setattr(world.model, "linear", nn.Identity()),
    "parameter": lambda world: setattr(world.model.linear, "bias", nn.Parameter(pliant.ones(2))),
    "frozen": lambda world: world.model.requires_grad_(False),
    "hook": lambda world: world.model.linear.register_forward_hook(lambda module, args, output: output * 2),
    "forward": lambda world: world.patch.setattr(Block, "forward", lambda self, x: x),
}
FREE_CHANGES = {
    "unread entry": lambda world: CONFIG.update(unused=1, other=2),
    "unread attribute": lambda world: setattr(world.settings, "unused", 1),
    "unread module attribute": lambda world: setattr(world.model, "unused", 1),
    "equal value": lambda world: world.set_factor(float("1")),
    "data": lambda world: setattr(world.model.linear.weight, "data", pliant.eye(2)),
    "state dict": lambda world: world.model.load_state_dict(ones_like(world)),
}


@pytest.mark.parametrize("name", [*CHANGES, *FREE_CHANGES])
def test_a_change_gives_eagers_answer(world, name):
    compiled, x = pliant.compile(world.function), pliant.tensor([[0.1, -0.3]])
    compiled(x)
    (CHANGES | FREE_CHANGES)[name](world)
    want = world.function(x)
    got = compiled(x)
    assert_close(got, want)
    assert got.requires_grad == want.requires_grad
    assert compiled.compile_count == (2 if name in CHANGES else 1)


def array_in_a_tuple():
    arrays = (np.ones(1),)
    return lambda: float(sum(arrays)[0]), lambda: arrays[0].fill(2)


def array_in_a_long_list():
    arrays = [np.zeros(1) for _ in range(99)] + [np.ones(1)]
    return lambda: float(sum(arrays)[0]), lambda: arrays[0].fill(1)


def bytes_that_change():
    data = bytearray([1])
    return lambda: data[0], lambda: data.__setitem__(0, 2)


def view_of_a_dict():
    entries = {"scale": 1}
    values = entries.values()
    return lambda: sum(values), lambda: entries.update(scale=2)


def method_of_one_object():
    owner = type("Owner", (), {"scale": lambda self: 1})()
    return lambda: owner.scale(), lambda: setattr(owner, "scale", lambda: 2)


def replaced_property():
    owner = type("Owner", (), {"scale": property(lambda self: 1)})()
    return lambda: owner.scale, lambda: setattr(type(owner), "scale", property(lambda self: 2))


def method_of_a_base_class():
    class Base(nn.Module):
        def forward(self):
            return 1

    class Derived(Base):
        def forward(self):
            return super().forward()

    return Derived(), lambda: setattr(Base, "forward", lambda self: 2)


def new_class_attribute():
    owner = type("Owner", (), {})()
    return lambda: getattr(owner, "scale", 1), lambda: setattr(type(owner), "scale", 2)


def attribute_that_was_tried():
    owner = types.SimpleNamespace()

    def read():
        try:
            return owner.scale
        except AttributeError:
            return 1

    return read, lambda: setattr(owner, "scale", 2)


def new_attribute_among_all():
    owner = types.SimpleNamespace(first=1)
    return lambda: sum(vars(owner).values()), lambda: setattr(owner, "second", 1)


def dict_of_a_module():
    block = Block()
    return lambda: vars(block).get("scale", 1), lambda: setattr(block, "scale", 2)


def computed_name_in_a_python_module():
    settings, name = types.ModuleType("settings"), "scale"
    settings.scale = 1
    return lambda: getattr(settings, name), lambda: setattr(settings, name, 2)


@pytest.mark.parametrize(
    "make",
    [
        array_in_a_tuple,
        array_in_a_long_list,
        bytes_that_change,
        view_of_a_dict,
        method_of_one_object,
        replaced_property,
        method_of_a_base_class,
        new_class_attribute,
        attribute_that_was_tried,
        new_attribute_among_all,
        dict_of_a_module,
        computed_name_in_a_python_module,
    ],
)
def test_a_value_that_is_read_in_a_roundabout_way_is_watched(make):
    read, change = make()
    compiled = pliant.compile(lambda x: x * read())
    assert [compiled(pliant.ones(1)).item() for _ in range(2)] == [1, 1]
    change()
    assert compiled(pliant.ones(1)).item() == 2
    assert compiled.compile_count == 2


class Dataset:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)


@pytest.mark.parametrize("hold", [lambda rows: rows, Dataset])
def test_len_watches_only_the_length(hold):
    rows = [[0], [1]]
    data = hold(rows)
    compiled = pliant.compile(lambda: len(data))
    assert compiled() == 2
    rows[0] = [2]
    assert (compiled(), compiled.compile_count) == (2, 1)
    rows.append([3])
    assert compiled() == 3


def test_another_use_beside_len_watches_the_entries():
    data, reduce = Dataset([1, 2]), sum
    functions = [lambda: sum(data.rows) + len(data) - 2, lambda: (reduce or len)(data.rows)]
    functions = list(map(pliant.compile, functions))
    assert [function() for function in functions] == [3, 3]
    data.rows[0] = 5
    assert [function() for function in functions] == [7, 7]


def test_modes_are_watched():
    weight = pliant.ones(1, requires_grad=True)
    compiled = pliant.compile(lambda: (weight * 2, pliant.ones(1)))
    assert compiled()[0].requires_grad
    with pliant.no_grad():
        assert not compiled()[0].requires_grad
    pliant.set_default_dtype(pliant.float64)
    try:
        assert compiled()[1].dtype is pliant.float64
    finally:
        pliant.set_default_dtype(pliant.float32)


def test_new_data_of_another_shape():
    weight, other = pliant.ones(2), pliant.ones(2)
    compiled = pliant.compile(lambda: weight.sum() * other.shape[0])
    assert compiled().item() == 4
    weight.data = pliant.ones(3)
    assert compiled().item() == 6
    other.data = pliant.ones(5)
    assert compiled().item() == 15


def test_a_float_on_a_module_that_keeps_changing_becomes_a_run_time_value():
    model, x = Block().eval(), pliant.ones(2)
    compiled = pliant.compile(model)
    for temperature in (1.0, 2.0, 3.0, 4.0):
        model.temperature = temperature
        assert_close(compiled(x), model(x))
    assert compiled.compile_count == 2


def test_a_closure_that_only_a_library_holds_is_found():
    def make():
        factor = 1

        def scale(x):
            return x * factor

        def change():
            nonlocal factor
            factor = 5

        return iter([scale] * 9), change

    functions, change = make()
    compiled = pliant.compile(lambda x: next(functions)(x))
    with pytest.warns(UserWarning, match="runs uncompiled"):
        compiled(pliant.ones(1))
        change()
        assert compiled(pliant.ones(1)).item() == 5


def test_a_tensor_variable_that_keeps_being_replaced_becomes_an_input():
    weight = pliant.ones(2)
    compiled = pliant.compile(lambda: weight.sum() / weight.shape[0])
    for value in range(5):
        weight = pliant.full((2,), float(value))
        assert compiled().item() == value
    assert compiled.compile_count == 2
    weight = pliant.ones(3)
    assert compiled().item() == 1


def test_a_fetched_variable_may_part_from_another_name_for_its_tensor():
    weight = pliant.zeros(1)
    others = [pliant.ones(1)]
    compiled = pliant.compile(lambda: weight - others[0])
    compiled()
    weight = others[0]
    assert compiled().item() == 0
    weight = pliant.full((1,), 5.0)
    assert compiled().item() == 4
