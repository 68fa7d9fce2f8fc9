"""The gradient of a tensor that a captured branch or loop made, passed on or wrote is the one that eager code gives."""

import io

import pytest

import pliant
from pliant.autograd import grad
from pliant.testing import assert_close


def used_in_its_arm(x):
    first = second = x * 3
    if x.sum() > 0:
        first = x.sin()
        second = first * 2
    return first, second


def computed_twice_in_an_arm(x):
    first, second = x * 3, x * 4
    if x.sum() > 0:
        first = x.sin()
        second = x.sin() * 2
    return first, second


def collected_by_a_loop(x):
    state, states = x[0] * 1, []
    for row in x:
        state = (state + row).tanh()
        states.append(state)
    return state, pliant.stack(states)


def passed_through_nested_regions(x):
    state = x * 2
    earlier = state.sin()
    for _ in range(x.shape[0] % 3):
        if x.sum() > 0:
            state = state.cos()
    return state, earlier


def written_in_an_arm(x):
    state = x * 2
    earlier = state + x
    if x.sum() > 0:
        state.add_(x)
    return state, earlier


def viewed_before_a_write_in_an_arm(x):
    state = x * 2
    row = state[0]
    earlier = row + 1
    if x.sum() > 0:
        state.add_(x)
    return row, earlier


def chosen_as_a_view(x):
    state = x * 2
    part = state[1:] if x.sum() > 0 else state.sin()
    return part, part * state.sum(), state


PROGRAMS = [
    chosen_as_a_view,
    used_in_its_arm,
    computed_twice_in_an_arm,
    collected_by_a_loop,
    passed_through_nested_regions,
    written_in_an_arm,
]


def samples():
    for rows, sign in [(4, 1), (3, 1), (2, -1)]:
        yield (sign * pliant.linspace(0.1, 1, rows * 2, dtype=pliant.float64)).view(rows, 2).clone().requires_grad_()


def between_results(function, x):
    first, second, *_ = function(x)
    return grad(second.sum(), first, allow_unused=True, materialize_grads=True)


def through_a_hook(function, x):
    first, second, *_ = function(x)
    first.register_hook(pliant.tanh)
    (slope,) = grad(first.square().sum() + second.sum(), x, create_graph=True)
    return slope, *grad(slope.square().sum(), x)


def loaded(program):
    file = io.BytesIO()
    pliant.jit.save(program, file, example_inputs=(next(samples()),))
    return pliant.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("wrap", [pliant.compile, loaded])
def test_after_the_call(program, wrap):
    compiled = wrap(program)
    for x in samples():
        assert_close(between_results(compiled, x), between_results(program, x))
        assert_close(through_a_hook(compiled, x)[0], through_a_hook(program, x)[0])
    assert compiled.compile_count == 1


def test_a_second_derivative_passes_through_an_unrolled_region():
    def curvature(function, x):
        first, second = function(x)
        slopes = grad(second.square().sum(), (x, first), create_graph=True)
        return grad(sum(slope.square().sum() for slope in slopes), x)

    for program in (used_in_its_arm, collected_by_a_loop):
        x = next(samples())
        assert_close(curvature(pliant.compile(program), x), curvature(program, x))


@pytest.mark.parametrize("program", [*PROGRAMS, viewed_before_a_write_in_an_arm])
def test_inside_the_call(program):
    compiled = pliant.compile(lambda x: between_results(program, x))
    for x in samples():
        assert_close(compiled(x), between_results(program, x))


def test_a_view_keeps_its_history_if_the_write_to_its_base_is_skipped():
    compiled = pliant.compile(viewed_before_a_write_in_an_arm)
    for x in samples():
        assert_close(between_results(compiled, x), between_results(viewed_before_a_write_in_an_arm, x))


def test_an_argument_that_no_arm_wrote_is_as_it_was():
    @pliant.compile
    def halve_if_negative(x):
        if x.sum() < 0:
            x.mul_(0.5)

    leaf = pliant.ones(3, requires_grad=True)
    x = leaf * 2
    earlier, history = x.square(), x.grad_fn
    halve_if_negative(x)
    assert x.grad_fn is history
    assert grad(earlier.sum(), x)[0].tolist() == [4.0] * 3


def test_the_items_of_a_list_show_their_gradients_inside_and_refuse_outside():
    def states(x, retains):
        state, found = x[0] * 1, []
        for row in x:
            state = state * row
            if retains:
                state.retain_grad()
            found.append(state)
        return found

    compiled, x = pliant.compile(states), next(samples())
    with pytest.raises(RuntimeError, match=r"appended to a list.*retain_grad\(\)"):
        compiled(x, False)[0].retain_grad()
    got, want = compiled(x, True), states(x, True)
    (got[-1].sum() + want[-1].sum()).backward()
    assert_close([state.grad for state in got], [state.grad for state in want])


def test_hooks_of_independent_results_run_youngest_first():
    order = []
    for position, result in enumerate(results := pliant.compile(lambda x: (x.sin(), x.cos()))(next(samples()))):
        result.register_hook(lambda gradient, position=position: order.append(position))
    sum(results).sum().backward()
    assert order == [1, 0]


def test_a_hook_does_not_run_for_a_target_that_only_the_other_arm_uses():
    @pliant.compile
    def either(x, y):
        return x.sin() if x.sum() > 0 else y.sin()

    x, y, seen = next(samples()), next(samples()), []
    result = either(x, y)
    result.register_hook(seen.append)
    assert grad(result.sum() + y.sum(), y)[0].eq(1).all()
    assert not seen


def test_a_saved_tensor_shows_its_new_data_if_a_loop_takes_no_steps():
    def program(x):
        hidden = x * 1
        result = hidden.sin()
        hidden.data = hidden.data * 2
        for _ in range(x.shape[0] % 3):
            hidden.zero_()
        return result

    x = list(samples())[1]
    assert_close(grad(pliant.compile(program)(x).sum(), x), grad(program(x).sum(), x))


def test_a_detached_tensor_keeps_the_history_that_an_arm_writes_to_it():
    def program(x):
        hidden = (x * 1).detach()
        if x.sum() > 0:
            hidden[1:] = x[:-1]
        return hidden * x

    compiled = pliant.compile(program)
    for x in samples():
        assert_close(grad(compiled(x).sum(), x), grad(program(x).sum(), x))


def test_a_result_that_an_arm_passes_on_is_the_older_tensor():
    def program(x):
        hidden = x * 2
        return hidden.sin() if x.sum() > 0 else hidden, hidden.cos()

    compiled = pliant.compile(program)
    for x in samples():
        assert_close(between_results(compiled, x), between_results(program, x))
    assert compiled.compile_count == 1


def test_a_derivative_sees_what_a_loop_writes_through_data():
    def program(x):
        hidden = x * 1
        result, data = hidden.sin(), hidden.data
        for _ in range(x.shape[0] % 3):
            data.mul_(2)
        return result

    compiled = pliant.compile(program)
    for x in samples():
        assert_close(grad(compiled(x).sum(), x), grad(program(x).sum(), x))
    assert compiled.compile_count == 1


def passes_a_view_on(x):
    base = x * 2
    row = base[0]
    used = row.sin()
    if x.sum() > 100:
        base.zero_()
        row = row * 2
    return used, row


def passes_a_view_on_twice(x):
    base = x * 2
    row = base[0]
    used = row.sin()
    if x.sum() > -100:
        used = used + 1
        if x.sum() > 100:
            base.zero_()
            row = row * 2
    return used, row


@pytest.mark.parametrize("function", [passes_a_view_on, passes_a_view_on_twice])
def test_a_view_whose_base_a_branch_may_write_never_shows_a_part_of_its_gradient(function):
    def slope(function, x):
        used, row = function(x)
        return grad(used.sum(), row)

    x = pliant.ones(2, 3, requires_grad=True)
    assert_close(pliant.compile(slope)(function, x), slope(function, x))
    with pytest.raises(RuntimeError, match=r"written to its base; clone\(\)"):
        slope(pliant.compile(function), x)


def saved_by_its_own_op(x):
    result = x.tanh() if x.sum() > 0 else x.sin()
    return result, result * 2


def computed_twice(x):
    first, second = x.tanh(), x.tanh()
    return first, first[:1].cos() * second[:1].cos().exp()


def saved_by_a_later_step(x):
    result = other = x * 1
    for _ in range(x.shape[0]):
        result = (result * 2).tanh()
        other = result.sin() * other
    return result, other


@pytest.mark.parametrize("is_watched_first", [False, True])
@pytest.mark.parametrize("function", [saved_by_its_own_op, used_in_its_arm, saved_by_a_later_step, computed_twice])
def test_a_second_derivative_reaches_the_result_of_a_region(function, is_watched_first):
    def second(function):
        x = pliant.full((2,), 0.3, dtype=pliant.float64, requires_grad=True)
        results = function(x)
        targets = [x, *results] if is_watched_first else [x]
        slope = grad(sum(result.sin().sum() for result in results), targets, create_graph=True)[0]
        return grad(slope.square().sum(), [x, *results])

    assert_close(second(pliant.compile(function)), second(function))


def test_a_derivative_reads_a_result_whose_size_its_arm_decides():
    def roots(x):
        return x[x > 0].sqrt() if x.sum() > 0 else -x

    x = pliant.tensor([4.0, -1.0, 9.0], requires_grad=True)
    assert_close(grad(pliant.compile(roots)(x).sum(), x), grad(roots(x).sum(), x))
