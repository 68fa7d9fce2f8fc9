"""Large eager calls run as compiled programs, and nothing but rounding tells them from the op's plain definition."""

import contextlib
import subprocess
import sys
import warnings

import numpy as np
import pytest

import pliant
from pliant import nn
from pliant.eager import CompilerFaultWarning, large_calls, op_programs
from pliant.eager.large_calls import compiled_when_large
from pliant.nn import functional as F
from pliant.testing import assert_close


@pytest.fixture
def runs(monkeypatch):
    """Makes every call a large one, and lists the programs that run to their end."""
    finished = []
    run = op_programs._CompiledOp.__call__

    def noting(program, *arguments):
        result = run(program, *arguments)
        finished.append(program)
        return result

    monkeypatch.setattr(large_calls, "LARGE", 0)
    monkeypatch.setattr(op_programs._CompiledOp, "__call__", noting)
    return finished


@contextlib.contextmanager
def plainly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_calls, "LARGE", float("inf"))
        yield


def leaf(*shape):
    return pliant.randn(*shape, dtype=pliant.float64, requires_grad=True)


def jagged(values):
    return pliant.jagged.from_lengths(values, pliant.tensor([2, 0, values.shape[0] - 2]))


def with_derivatives(function, inputs, order):
    results = [function(*inputs)._unwrap()]
    latest = results
    for step in range(order):
        total = sum(result.sin().sum() for result in latest)
        latest = pliant.autograd.grad(total, inputs, create_graph=step + 1 < order)
        results = [*results, *latest]
    return results


def lstm(x):
    pliant.manual_seed(0)
    return nn.LSTM(3, 2, dtype=pliant.float64)(x)[0]


CASES = {
    "linear": (F.linear, lambda n: [(n, 3), (4, 3), (4,)], 2),
    "transposed": (lambda x, y: x.t() @ y[:, ::2], lambda n: [(n, 3), (n, 4)], 1),
    "jagged": (lambda x, w: F.gelu(F.layer_norm(jagged(x), (3,), w)), lambda n: [(n, 3), (3,)], 1),
    "softmax": (lambda x: x.softmax(1), lambda n: [(n, 3)], 3),
    "attention": (F.scaled_dot_product_attention, lambda n: [(2, 2, n, 4)] * 3, 2),
    "embedding": (lambda w: F.embedding(pliant.tensor([1, 1, 0]), w), lambda n: [(n, 3)], 1),
    "cross_entropy": (lambda x: F.cross_entropy(x, pliant.arange(x.shape[0]) % 3), lambda n: [(n, 3)], 1),
    "convolution": (lambda x, w: F.max_pool1d(F.conv1d(x, w, padding=1), 2), lambda n: [(2, 3, n), (2, 3, 2)], 1),
    "lstm": (lstm, lambda n: [(n, 2, 3)], 1),
    "ctc_loss": (lambda x: F.ctc_loss(x, pliant.tensor([[1, 2], [2, 2]]), [4, 5], [2, 2]), lambda n: [(n, 2, 3)], 1),
}


@pytest.mark.parametrize("name", CASES)
def test_programs_serve_all_sizes_and_agree_with_the_definition(name, runs):
    function, shapes, order = CASES[name]
    compiles, used = pliant.stats().compiles, []
    for size in (5, 8):
        pliant.manual_seed(size)
        inputs = [leaf(*shape) for shape in shapes(size)]
        with plainly():
            expected = with_derivatives(function, inputs, order)
        runs.clear()
        actual = with_derivatives(function, inputs, order)
        used.append(list(runs))
        assert_close(actual, expected)
        assert [x.stride() for x in actual[:1]] == [x.stride() for x in expected[:1]]
    assert used[0] and used[0] == used[1]
    assert pliant.stats().compiles == compiles


def test_floats_are_read_at_run_time(runs):
    x = pliant.tensor([-1.0, 2.0])
    assert [F.leaky_relu(x, slope).tolist() for slope in (0.5, 0.25)] == [[-0.5, 2], [-0.25, 2]]
    assert len(runs) == 2 and runs[0] is runs[1]


def test_a_branch_on_a_size_gets_a_program_for_each_arm(runs):
    op = compiled_when_large(lambda x: x + 1 if x.shape[0] > 2 else x - 1)
    assert [op(pliant.zeros(size))[0].item() for size in (3, 2, 4, 2)] == [1, -1, 1, -1]
    assert runs[:2] == runs[2:] and runs[0] is not runs[1]


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.linear(pliant.ones(2, 3), pliant.ones(4, 5)),
        lambda: F.cross_entropy(pliant.ones(2, 3), pliant.tensor([0, 7])),
        lambda: F.gelu(pliant.ones(2, 3), "roughly"),
        lambda: F.layer_norm([1.0], (1,)),
    ],
)
def test_errors_are_those_of_the_definition(call, runs):
    with plainly(), pytest.raises(Exception) as expected:
        call()
    with pytest.raises(expected.type) as actual:
        call()
    assert str(actual.value) == str(expected.value) and actual.value.__context__ is None


def test_a_bad_first_call_does_not_keep_later_ones_from_being_compiled(runs):
    op = compiled_when_large(lambda x, y: x + y)
    with pytest.raises(RuntimeError, match="broadcast"):
        op(pliant.ones(2), pliant.ones(3))
    assert op(pliant.ones(2), pliant.ones(2)).tolist() == [2, 2] and len(runs) == 1


def test_what_a_program_cannot_repeat_is_left_to_the_definition(runs):
    x = pliant.ones(2, 3)
    assert compiled_when_large(lambda x: x)(x) is x
    assert compiled_when_large(lambda x: (x + 1).t())(x).stride() == (1, 3)
    compiled_when_large(lambda x: x[0])(x).zero_()
    assert x.tolist() == [[0, 0, 0], [1, 1, 1]]
    noise = compiled_when_large(lambda x: pliant.rand_like(x))
    assert not pliant.equal(noise(x), noise(x))
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as warned:
            F.mse_loss(x, x[0], reduction="none")
        assert [warning.filename for warning in warned] == [__file__]
    assert not runs


def test_a_write_to_a_saved_input_is_noticed(runs):
    x, weight = leaf(2, 3) * 1, leaf(4, 3)
    y = F.linear(x, weight)
    assert runs and y.grad_fn.name() == "LinearBackward"
    x[0] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_that_no_derivative_reads_may_be_written(runs):
    x, weight = leaf(2, 3), leaf(4, 3)
    y = F.linear(x, weight).mul_(2)
    y.register_hook(lambda grad: grad * 3)
    y.sum().backward()
    assert_close(x.grad, 6 * weight.detach().sum(0).expand(2, 3))


def test_anomaly_detection_names_the_primitive(runs):
    with pliant.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="MatmulBackward returned nan"):
        F.linear(leaf(2, 3), leaf(4, 3) * float("nan")).sum().backward()


def test_running_statistics_are_written_once(runs):
    x, compiled, plain = leaf(5, 3), nn.BatchNorm1d(3, dtype=pliant.float64), nn.BatchNorm1d(3, dtype=pliant.float64)
    compiled(x).sum().backward()
    with plainly():
        plain(x).sum().backward()
    assert runs and compiled.running_mean._storage.version == plain.running_mean._storage.version
    assert_close(compiled.state_dict(), plain.state_dict())


def test_a_written_input_that_overlaps_another_is_left_to_the_definition(runs):
    @compiled_when_large
    def op(x, y):
        x.add_(1)
        return y * 2

    assert op(pliant.zeros(2), pliant.zeros(2)).tolist() == [0, 0]
    array = np.zeros(3, np.float32)
    assert op(pliant.from_numpy(array[:2]), pliant.from_numpy(array[1:])).tolist() == [2, 0]
    assert len(runs) == 1


@pytest.mark.parametrize("make", [pliant.optim.AdamW, lambda params: pliant.optim.SGD(params, momentum=0.9)])
def test_an_optimizer_needs_one_program_as_its_rate_changes(make, runs):
    def trained():
        pliant.manual_seed(0)
        params = [leaf(2, 3), leaf(3)]
        optimizer = make(params)
        for rate in (0.1, 0.2, 0.3):
            optimizer.param_groups[0]["lr"] = rate
            for parameter in params:
                parameter.grad = parameter.detach().sin()
            optimizer.step()
        return params, [parameter._storage.version for parameter in params]

    with plainly():
        expected, versions = trained()
    actual, own_versions = trained()
    assert_close(actual, expected)
    assert own_versions == versions and len(runs) == 3 and len(set(runs)) == 1


def test_a_call_has_the_same_bits_every_time():
    x = pliant.randn(large_calls.LARGE // 64, 64)
    first = F.layer_norm(x, (64,))
    assert all(pliant.equal(F.layer_norm(x, (64,)), first) for _ in range(3))


def test_small_work_loads_no_slow_library():
    source = """
import sys, pliant
layer = pliant.nn.Linear(16, 16)
layer(pliant.randn(32, 16)).relu().sum().backward()
pliant.optim.Adam(layer.parameters()).step()
print(*(name for name in ("llvmlite", "ml_dtypes", "scipy") if name in sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True)
    assert not result.stdout.strip()


@pytest.mark.parametrize("stage", ["_Trace", "executable_for"])
def test_a_fault_of_the_compiler_is_reported_and_costs_only_speed(stage, monkeypatch):
    def crash(*args):
        raise KeyError("a bug")

    monkeypatch.setattr(op_programs, stage, crash)
    x = pliant.ones(large_calls.LARGE)
    with pytest.warns(CompilerFaultWarning, match="(?s)doubled: the compiler failed.*KeyError: 'a bug'"):
        assert compiled_when_large(doubled)(x).sum().item() == 2 * len(x)
    with pytest.raises(CompilerFaultWarning):
        compiled_when_large(doubled)(x)


def doubled(x):
    return x + x


def test_a_gradient_that_a_program_gives_belongs_to_one_tensor(runs):
    x, weight, bias, shift, seen = leaf(5, 3), leaf(4, 3), leaf(4), leaf(5, 3), []
    bias.register_hook(seen.append)
    for _ in range(2):
        # The addition sends one gradient to both its operands, and the weight gets two.
        (F.linear(x + shift, weight, bias).sum() + F.linear(x.detach(), weight).sum()).backward()
    assert runs
    for gradient in (x.grad, shift.grad):
        np.testing.assert_allclose(gradient, 2 * weight.detach().sum(0).expand(5, 3))
    np.testing.assert_allclose(weight.grad, 2 * (2 * x + shift).detach().sum(0).expand(4, 3))
    assert [each.tolist() for each in (*seen, bias.grad)] == [[5.0] * 4, [5.0] * 4, [10.0] * 4]
