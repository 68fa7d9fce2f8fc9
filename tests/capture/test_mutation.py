"""Writes, views and aliasing end up as they do in eager mode."""

import numpy as np
import pytest

import pliant
from pliant import RecompileWarning, nn
from pliant.testing import assert_close


@pytest.mark.parametrize(
    "pick",
    [
        lambda base: (base, base),
        lambda base: (base[:2], base[2:]),
        lambda base: (base[:3], base[1:]),
        lambda base: (base[:, 0], base[:, 1]),
        lambda base: (base.t(), base[1]),
        lambda base: (base, pliant.from_numpy(base.detach().numpy()[::2])),
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.filterwarnings("ignore:part of function runs uncompiled.*with its history")
def test_aliased_and_strided_inputs(pick, requires_grad):
    def function(x, y):
        x.add_(1)
        y.mul_(3)
        return x.sum() * y.sum()

    def run(callee, rows):
        leaf = pliant.arange(rows * 3.0).view(rows, 3).requires_grad_(requires_grad)
        base = leaf.clone()
        result = callee(*pick(base))
        return [result, base, *(pliant.autograd.grad(result + base.sum(), leaf) if requires_grad else ())]

    compiled = pliant.compile(function)
    compiled(pliant.ones(2, 3), pliant.ones(2, 3))
    for rows in (4, 6):
        before = pliant.stats().eager_calls
        assert_close(run(compiled, rows), run(function, rows))
        assert requires_grad or pliant.stats().eager_calls == before


def test_whether_a_write_reaches_a_strided_input_follows_eager():
    def function(x):
        x.contiguous().add_(1)
        x.reshape(-1).add_(10)
        return x.is_contiguous()

    compiled = pliant.compile(function)
    for make in (lambda: pliant.zeros(2, 3), lambda: pliant.zeros(2, 3).t(), lambda: pliant.zeros(2, 6)[:, ::2]):
        x, y = make(), make()
        assert compiled(x) == function(y)
        assert_close(x, y)


def test_results_alias_as_in_eager():
    @pliant.compile
    def function(x):
        fresh = x * 2
        return x, x[1:], fresh, fresh.t()[0], x * 2

    x = pliant.zeros(3, 2)
    same, tail, fresh, column, twin = function(x)
    tail.add_(1)
    column.add_(5)
    assert same is x
    assert x.tolist() == [[0, 0], [1, 1], [1, 1]]
    assert fresh.tolist() == [[5, 0]] * 3
    assert not twin.any()


def test_a_write_bumps_the_version():
    weight, x = pliant.ones(2, requires_grad=True), pliant.ones(2)
    product = (weight * x).sum()
    pliant.compile(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_write_to_a_leaf_raises_whatever_was_traced():
    compiled = pliant.compile(lambda x: x.mul_(2))
    leaf = pliant.ones(2, requires_grad=True)
    compiled(leaf.clone())
    with pytest.raises(RuntimeError, match="leaf"):
        compiled(leaf)
    assert leaf.tolist() == [1, 1]


def test_a_call_that_raises_changes_nothing():
    total, table = pliant.zeros(2), pliant.arange(3.0)

    @pliant.compile
    def function(x, index):
        x.add_(1)
        total.add_(1)
        return table[index]

    x = pliant.zeros(2)
    function(x, pliant.tensor([0]))
    with pytest.raises(IndexError):
        function(x, pliant.tensor([7]))
    assert x.tolist() == total.tolist() == [1, 1]


def test_a_write_reaches_a_captured_tensor_that_is_used_later():
    table = pliant.zeros(3, 2)

    @pliant.compile
    def function(row, index):
        row.add_(1)
        return table[index].sum()

    assert [function(table[row], pliant.tensor([1])).item() for row in (1, 0, 1)] == [2, 2, 4]
    with pytest.raises(IndexError):
        function(table[1], pliant.tensor([3]))
    assert table.tolist() == [[1, 1], [2, 2], [0, 0]]
    assert function.compile_count == 1


def test_memory_that_is_shared_as_two_dtypes_runs_uncompiled():
    z = pliant.zeros(2, dtype=pliant.complex64)
    with pytest.warns(RecompileWarning, match="another dtype"):
        result = pliant.compile(lambda z, parts: (parts.add_(1), z * 2)[1])(z, pliant.view_as_real(z))
    assert result.tolist() == [2 + 2j] * 2


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_a_read_only_input_is_refused():
    array = np.zeros(2, np.float32)
    array.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        pliant.compile(lambda x: x.add_(1))(pliant.from_numpy(array))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", pliant.zeros(()))
        self.cache, self.calls, self.last = pliant.zeros(0), 0, None

    def forward(self, x):
        self.calls += 1
        self.average = 0.5 * self.average + x.sum()
        self.cache = pliant.cat([self.cache, x])
        self.last = {"size": x.shape[0]}
        return self.cache.sum() / self.calls


def test_attribute_assignments_are_replayed():
    eager, module = Stateful(), Stateful()
    compiled = pliant.compile(module)
    for size in (3, 0, 1, 4):
        x = pliant.arange(float(size))
        assert_close(compiled(x), eager(x))
        assert_close([module.cache, module.average], [eager.cache, eager.average])
        assert (type(module.calls), module.calls, module.last) == (int, eager.calls, eager.last)
    assert compiled.compile_count == 1


def test_assigning_the_present_value_is_still_a_write():
    model = nn.Linear(1, 1)
    compiled = pliant.compile(lambda x: model.train()(x))
    compiled(pliant.ones(1))
    model.eval()
    compiled(pliant.ones(1))
    assert model.training


def test_a_first_call_that_fails_changes_no_tensor():
    total, calls = pliant.zeros(()), []
    with pytest.raises(RuntimeError, match="view"):
        pliant.compile(lambda x: (calls.append("called"), total.add_(1), x.view(7)))(pliant.ones(2))
    assert (total.item(), calls) == (0, ["called"])


def test_random_state_advances_as_in_eager():
    def function(x):
        return x + pliant.rand_like(x)

    def draw(callee):
        pliant.manual_seed(3)
        return [callee(pliant.zeros(size)) for size in (4, 4, 2)]

    compiled = pliant.compile(function)
    assert_close(draw(compiled), draw(function))
    assert_close(draw(compiled), draw(function))
    assert compiled.compile_count == 1


def test_a_loop_that_writes_to_one_of_two_overlapping_inputs():
    def function(x, y):
        def body(count):
            x.add_(y)
            return (count + 1,)

        pliant.while_loop(lambda count: count < 2, body, (pliant.tensor(0),))

    x = pliant.ones(2)
    with pytest.warns(RecompileWarning, match="branch or loop"):
        pliant.compile(function)(x, x[:])
    assert x.tolist() == [4, 4]


def chosen_row(x, flag):
    return x, x[0] if flag else x[1]


def chosen_row_of_a_result(x, flag):
    y = x * 1
    return y, y[0] if flag else y[1] * 1


def last_row_of_a_loop(x, flag):
    row = x[0] * 1
    for position in range(flag.long().item() + 1):
        row = x[position]
    return x, row


def row_of_an_inner_arm(x, flag):
    row = x[0] * 1
    if x.sum() > 0:
        row = x.T[1] if flag else row
    return x, row


@pytest.mark.parametrize("wrap", [pliant.compile, pliant.jit.script])
@pytest.mark.parametrize("function", [chosen_row, chosen_row_of_a_result, last_row_of_a_loop, row_of_an_inner_arm])
def test_a_view_that_a_branch_or_a_loop_chooses_is_still_a_view(function, wrap):
    compiled = wrap(function)
    for flag in (False, True, False):
        outcomes = [each(pliant.ones(2, 2), pliant.tensor(flag)) for each in (compiled, function)]
        for _, row in outcomes:
            row.zero_()
        assert outcomes[0][0].tolist() == outcomes[1][0].tolist()
    assert compiled.compile_count == (1 if function in (chosen_row, chosen_row_of_a_result) else 2)


def test_gradients_pass_through_a_chosen_view():
    compiled = pliant.compile(chosen_row_of_a_result)
    for flag in (False, True):
        x = pliant.ones(2, 2, requires_grad=True)
        whole, row = compiled(x, pliant.tensor(flag))
        (whole.sum() + 2 * row.mul_(2).sum()).backward()
        assert x.grad.tolist() == ([[5, 5], [1, 1]] if flag else [[1, 1], [5, 5]])


def test_a_loop_that_may_pass_its_argument_through():
    def shrunk(x, limit):
        for _ in range(len(x)):
            if x.norm() < limit:
                break
            x = x * 0.5
        return x

    compiled = pliant.compile(shrunk)
    for rows in (3, 5, 9):
        assert compiled(pliant.ones(rows), 1.0).tolist() == shrunk(pliant.ones(rows), 1.0).tolist()
    assert compiled.compile_count == 1
    assert compiled(x := pliant.ones(4), 9.0) is x


def test_the_gradient_of_a_written_view_is_whole_or_refused():
    base = pliant.ones(3, requires_grad=True) * 1
    view = base[1:]
    result = pliant.compile(lambda x: x.mul_(2).square().sum())(view)
    with pytest.raises(RuntimeError, match=r"pass that call a clone\(\)"):
        pliant.autograd.grad(result + view.sum(), view)
    view.mul_(1)
    assert pliant.autograd.grad(view.sum(), view)[0].tolist() == [1, 1]


def test_an_error_that_shows_only_when_the_results_are_guarded():
    def checked(x, flag):
        assert x.sum() < 0, "too large"
        return row_of_an_inner_arm(x, flag)

    with pytest.raises(AssertionError, match="too large"):
        pliant.compile(checked)(pliant.ones(2, 2), pliant.tensor(True))


@pytest.mark.parametrize("shape", [(4, 3), (1, 3), (4, 1)])
def test_a_reshape_that_copies_keeps_the_elements_from_before_a_write(shape):
    def flatten_and_halve(x):
        flat = x.t().reshape(-1)
        x.mul_(0.5)
        return flat

    compiled = pliant.compile(flatten_and_halve)
    for size in (4, 3), shape:
        assert compiled(pliant.ones(size)).tolist() == flatten_and_halve(pliant.ones(size)).tolist()


@pytest.mark.parametrize("watch", ["hook before", "retain before", "hook inside"])
def test_a_write_ends_the_history_of_a_view_that_is_an_argument(watch):
    def function(row):
        if watch == "hook inside":
            row.register_hook(pliant.zeros_like)
        row[0] = 1.0
        return row.sin()

    def gradients(function):
        leaf = pliant.ones(2, 3, requires_grad=True)
        row = (leaf * 1)[0]
        if watch == "hook before":
            row.register_hook(pliant.zeros_like)
        if watch == "retain before":
            row.retain_grad()
        function(row).sum().backward()
        return [pliant.zeros(()) if x.grad is None else x.grad for x in (leaf, row)]

    with pytest.warns(pliant.RecompileWarning, match="hooked or retained"):
        pliant.testing.assert_close(gradients(pliant.compile(function)), gradients(function))
