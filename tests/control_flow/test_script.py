"""Modules and functions as compiled programs: state, errors, and what falls back on guards."""

import random

import numpy as np
import pytest
from capture.agreement import agrees

import pliant
from pliant import nn
from pliant.graph.errors import CaptureError


def sample(*shape):
    return pliant.tensor(np.random.default_rng(sum(shape)).standard_normal(shape), dtype=pliant.float32)


def assert_agrees(function, lengths, compiles, wrap=pliant.jit.script):
    agrees(function, [(sample(n, 3),) for n in lengths], compiles, wrap)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(3, 3)
        self.steps = 0
        self.last = pliant.zeros(3)

    def forward(self, x):
        h = self.last
        for row in x:
            h = pliant.tanh(self.cell(h) + row)
            self.steps += 1
        if h.sum() > 0:
            self.last = h.detach()
        return h


@pytest.mark.parametrize("wrap", ["script", "compile"])
def test_a_submodule_keeps_its_state_and_trains(wrap):
    models = []
    for _ in range(2):
        pliant.manual_seed(0)
        models.append(nn.Sequential(nn.Linear(3, 3), Recurrence()))
    compiled = (pliant.jit.script if wrap == "script" else pliant.compile)(models[1])
    for n in (4, 2, 7, 1, 5, 3):
        for model in (models[0], compiled):
            model(sample(n, 3)).sum().backward()
        for eager, scripted in zip(*(model.parameters() for model in models)):
            pliant.testing.assert_close(scripted.grad, eager.grad)
        assert models[1][1].steps == models[0][1].steps
        pliant.testing.assert_close(models[1][1].last, models[0][1].last)
    assert compiled.compile_count == 1


def test_raise_becomes_a_check_with_the_values_of_the_call():
    @pliant.jit.script
    def checked(x):
        if len(x) > 4:
            raise ValueError(f"{len(x)} rows {{of}} {x.shape}")
        for row in x:
            assert row.sum() < 100, "too large"
        return x * 2

    checked(sample(3, 3))
    with pytest.raises(ValueError, match=r"5 rows \{of\} \(5, 3\)"):
        checked(sample(5, 3))
    with pytest.raises(AssertionError, match="too large"):
        checked(sample(2, 3) + 100)
    assert checked.compile_count == 1


def test_an_exception_that_is_handled_is_not_a_check():
    def handled(x):
        try:
            if len(x) > 2:
                raise ValueError("long")
        except ValueError:
            return x * 2
        return x

    assert_agrees(handled, (1, 3, 2, 4), compiles=2)


def test_arms_may_give_results_of_different_ranks():
    assert_agrees(lambda x: x[0] if len(x) == 1 else x, (3, 1, 4, 1), compiles=1)


def test_the_first_step_may_settle_the_types():
    def total(x):
        result = 0
        for row in x:
            result = result + row
            last = row
        return result * last

    assert_agrees(total, (3, 1, 6), compiles=1)


def test_a_list_that_is_returned_has_its_items():
    assert_agrees(lambda x: [row * 2 for row in x], (3, 2, 0), compiles=1)


def test_a_loop_that_cannot_be_captured_is_unrolled():
    scales = [1.0, 2.0, 3.0]

    def weighted(x):
        total, seen = x.sum(), set()
        for i in range(len(x)):
            total = total + x[i].sum() * scales[i]
            seen.add(i)
        return total * len(seen)

    assert_agrees(weighted, (3, 2, 0, 3), compiles=3)


def test_a_write_after_a_branch_reaches_what_its_result_is():
    def bump(x):
        first, second = x * 1, x * 2
        chosen = first if x.sum() > 0 else second
        chosen += 1
        return first, second

    assert_agrees(bump, (3, 2, 4, 5), compiles=2, wrap=pliant.compile)
    with pytest.raises(CaptureError, match="clone"):
        pliant.jit.script(bump)(sample(3, 3))


def changes_rank(x):
    while x.sum() < 100:
        x = x[None].abs() * 2
    return x


def draws_in_python(x):
    while x.sum() < 100:
        x = x.abs() + random.random()
    return x


@pytest.mark.parametrize(("function", "message"), [(changes_rank, "`x` is a float32"), (draws_in_python, "random")])
def test_a_loop_on_data_that_cannot_be_captured_names_its_line(function, message):
    with pytest.raises(CaptureError, match=f"test_script.py:{function.__code__.co_firstlineno + 1}: .*{message}"):
        pliant.jit.script(function)(sample(2, 3))


def test_writes_that_no_other_name_sees_are_captured():
    def program(x):
        h, total = x.new_zeros(3), x.new_zeros(3)
        for row in x:
            h += row
            h = h.tanh()
            total = total + h
        if total.sum() > 0:
            total = -total
        total /= 2
        return h, total

    assert_agrees(program, (3, 0, 1, 6), compiles=1)


def test_a_write_after_no_steps_reaches_the_argument():
    def program(x, y):
        for row in x:
            y = y + row
        y += 1

    compiled = pliant.compile(program)
    for n, expected in ((2, 0), (0, 1), (5, 0)):
        compiled(sample(n, 3), y := pliant.zeros(3))
        assert y.tolist() == [expected] * 3
    assert compiled.compile_count == 2


def test_a_recursion_on_sizes_follows_the_example():
    def halves(x):
        if len(x) <= 1:
            return x.sum(0)
        return halves(x[: len(x) // 2]) * 2 + halves(x[len(x) // 2 :])

    assert_agrees(halves, (2, 3, 2), compiles=2, wrap=pliant.compile)


def test_ranges_and_lists_index_tensors():
    def suppress(x):
        order, keep = x[:, 0].argsort(), []
        while order.numel() > 0:
            keep.append(order[0].item())
            order = order[1:][(x[order[1:], 1] - x[order[0], 1]).abs() > 0.5]
        products = [a * b for a, b in zip(x.unbind()[1:], x)]
        return x[keep], x[range(len(x)), x.argmax(1)], pliant.stack([x[0]] + products[:-1])

    assert_agrees(suppress, (4, 1, 9), compiles=1)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_accumulate_between_conditional_updates(set_to_none):
    def make_step():
        weight = sample(3).requires_grad_()
        optimizer = pliant.optim.SGD([weight], lr=0.1, momentum=0.5)

        def step(x, number):
            (x @ weight).pow(2).mean().backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=set_to_none)
            return weight.detach().clone()

        return step

    eager, compiled = make_step(), pliant.compile(make_step())
    for number in range(7):
        pliant.testing.assert_close(compiled(sample(number + 2, 3), number), eager(sample(number + 2, 3), number))
