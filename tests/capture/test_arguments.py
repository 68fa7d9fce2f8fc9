"""What a compiled function takes and returns."""

import collections
import copy
import dataclasses
import threading

import numpy as np
import pytest

import pliant
from pliant import nn
from pliant.testing import assert_close

Pair = collections.namedtuple("Pair", ["left", "right"])


@dataclasses.dataclass(frozen=True)
class Batch:
    values: pliant.Tensor
    scale: float
    name: str = "train"


def test_nested_values_and_numbers_share_one_program():
    def function(batch, extras, *, count):
        kept = batch.values[batch.values > 0] * batch.scale
        sizes = [kept.shape[0] + count, kept.shape[0] > 1, batch.scale / 2, None]
        return {"batch": Batch(kept, 1.0, batch.name), "pair": Pair(extras["a"][0] + count, sizes)}

    compiled = pliant.compile(function)
    for size in (5, 1, 0, 8):
        args = Batch(pliant.arange(size) - 1.0, size / 4), {"a": [pliant.ones(size, 2)], "b": None}
        got, want = compiled(*args, count=size), function(*args, count=size)
        assert_close(got["batch"].values, want["batch"].values)
        assert_close(got["pair"].left, want["pair"].left)
        assert got["batch"].name == "train"
        assert [(type(x), x) for x in got["pair"].right] == [(type(x), x) for x in want["pair"].right]
    assert compiled.compile_count == 1


class Tagged(list):
    scale = 1


class Options(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


def test_a_subclass_of_a_container_keeps_its_attributes():
    def function(items, options):
        items.calls += 1
        return items[0] * items.scale + options.shift, options.copy(), Options(first=items[0])

    compiled = pliant.compile(function)
    for scale in (2, 3):
        items = Tagged([pliant.ones(1)])
        items.scale, items.calls = scale, scale
        result, entries, options = compiled(items, Options(shift=scale))
        assert (result.item(), items.calls, entries) == (2 * scale, scale + 1, {"shift": scale})
        assert options.first is options["first"] is items[0]
    assert compiled.compile_count == 1


def test_a_container_may_be_inside_itself():
    compiled = pliant.compile(lambda tree: tree["x"] * tree["child"]["parent"]["scale"])
    tree = {"x": pliant.ones(1)}
    tree["child"] = {"parent": tree}
    for scale in (2, 3):
        tree["scale"] = scale
        assert compiled(tree).item() == scale


def test_attributes_of_tensors_go_in_and_come_out():
    @pliant.compile
    def function(x):
        y = x * getattr(x, "scale", 1)
        x.is_seen, y.rows = True, x.shape[0]
        return y

    plain, scaled = pliant.ones(2), pliant.ones(3)
    scaled.scale = 5
    results = [function(x) for x in (plain, scaled, pliant.ones(4))]
    assert [(y[0].item(), y.rows) for y in results] == [(1, 2), (5, 3), (1, 4)]
    assert plain.is_seen
    assert scaled.is_seen


class Report:
    def __init__(self, x):
        self.name, self.value, self.itself = "first", x, self


def test_each_call_makes_its_own_results():
    outer = {"kept": 1}

    @pliant.compile
    def function(x):
        return {1}, np.zeros(1), Report(None), Report(x + 1), collections.deque([x * 2], 3), outer

    items, array, report, *_ = function(pliant.ones(1))
    items.add(2)
    array[0], report.name = 1, "changed"
    items, array, report, holder, queue, kept = function(pliant.ones(2))
    assert (items, array[0], report.name, holder.value.tolist()) == ({1}, 0, "first", [2, 2])
    assert (queue[0].tolist(), queue.maxlen) == ([2, 2], 3)
    assert holder.itself is holder
    assert kept is outer


def test_a_changed_container_is_seen_under_its_other_names():
    shared = []

    @pliant.compile
    def function(first, second):
        first.append(1)
        return len(second), len(shared)

    twice = []
    assert [function([], []), function(twice, twice)] == [(0, 0), (1, 0)]
    assert function(shared, []) == (0, 1)


def test_a_branch_adds_one_variant_for_each_arm():
    compiled = pliant.compile(lambda x, dim: x.sum(dim))
    x = pliant.arange(6.0).view(2, 3)
    assert [compiled(x, dim).tolist() for dim in (0, 1, 0, 1)] == [[3, 5, 7], [3, 12]] * 2
    assert compiled.compile_count == 2


def test_one_mask_gives_one_size_even_after_sizes_are_found_equal():
    def function(x, y):
        kept = x[y > 0]
        return kept, kept.shape[0] == y[y > 0].shape[0]

    compiled = pliant.compile(function)
    assert compiled(pliant.ones(3), pliant.tensor([1, 0, 2]))[1] is True
    assert "u1" not in compiled.explain()


def test_an_array_argument_is_guarded_by_its_elements():
    compiled = pliant.compile(lambda x, table: x + pliant.tensor(table))
    table = np.zeros(2, np.float32)
    compiled(pliant.ones(2), table)
    table += 1
    assert compiled(pliant.ones(2), table).tolist() == [2, 2]


def test_identity_of_arguments_is_kept():
    compiled = pliant.compile(lambda x, y: x + (1 if x is y else 2))
    x, y = pliant.zeros(1), pliant.zeros(1)
    assert [compiled(*pair).item() for pair in ((x, y), (x, x), (y, x), (y, y))] == [2, 1, 2, 1]


def test_changes_to_a_container_argument_reach_the_caller():
    @pliant.compile
    def function(cache, x):
        cache["keys"] = pliant.cat([cache["keys"], x])
        return cache

    cache = {"keys": pliant.zeros(0)}
    for step in range(3):
        assert function(cache, pliant.full((1,), float(step))) is cache
    assert cache["keys"].tolist() == [0, 1, 2]
    assert function.compile_count == 1


def test_jagged_arguments_and_results():
    compiled = pliant.compile(lambda x, y: (x * y, x.sum(1)))
    for lengths in ([2, 0, 3], [1], [4, 4]):
        x = pliant.jagged.from_lengths(pliant.arange(float(sum(lengths))), pliant.tensor(lengths))
        product, total = compiled(x, x + 1)
        assert_close(product.values(), x.values() * (x.values() + 1))
        assert product.lengths().tolist() == lengths
        assert_close(total, x.sum(1))
    assert compiled.compile_count == 1


def test_a_compiled_module_is_a_module():
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(1.0))
    compiled = pliant.compile(model)
    x = pliant.ones(4, 2)
    assert isinstance(compiled, nn.Sequential)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert not compiled(x).any()
    assert_close(compiled.eval()(x), model[0](x))
    assert compiled.compile_count == 2
    duplicate = copy.deepcopy(compiled)
    assert duplicate[0].weight is not model[0].weight
    assert_close(duplicate(x), model(x))
    assert duplicate.compile_count == 1


def test_a_compiled_method_serves_each_object():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @pliant.compile
        def apply(self, x):
            return x * self.factor

    double, triple = Scaler(2), Scaler(3)
    assert [each.apply(pliant.ones(1)).item() for each in (double, triple, double)] == [2, 3, 2]
    assert double.apply.compile_count == 2


def test_a_compiled_function_inside_another_is_inlined():
    inner = pliant.compile(lambda x: x * 2)
    outer = pliant.compile(lambda x: inner(x) + 1)
    assert outer(pliant.ones(1)).item() == 3
    assert (inner.compile_count, outer.compile_count) == (0, 1)


def test_only_callables_compile():
    with pytest.raises(TypeError, match="function or a module"):
        pliant.compile(3)


def test_many_threads_share_one_program():
    model = nn.Linear(3, 3)
    compiled = pliant.compile(lambda x: model(x[x[:, 0] > 0]).sum(0))
    barrier, outcomes = threading.Barrier(8), []

    def work(seed):
        barrier.wait()
        for size in range(20):
            x = pliant.from_numpy(np.random.default_rng(seed).standard_normal((size, 3), np.float32)).requires_grad_()
            got, want = compiled(x), model(x[x[:, 0] > 0]).sum(0)
            gradients = [pliant.autograd.grad(y.sum(), x)[0] for y in (got, want)]
            outcomes.append(pliant.allclose(got, want, atol=1e-5) and pliant.allclose(*gradients))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 160
    assert compiled.compile_count == 1
