"""Transforms of functions that use `no_grad`, write to their arguments or register hooks."""

import io

import pytest

import pliant
from pliant import func
from pliant.autograd import forward_ad
from pliant.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
wrapped = pytest.mark.parametrize("wrap", [lambda function: function, pliant.compile], ids=["eager", "compiled"])


def points(requires_grad=False):
    return pliant.tensor([1.0, 2.0, 3.0], requires_grad=requires_grad).clone()


def tangent_of(function, x):
    return func.jvp(function, (x,), (pliant.ones_like(x),))[1]


def paused_cube(x):
    with pliant.no_grad():
        square = x * x
    return square * x


def in_a_branch(x):
    if x.sum() > 0:
        return paused_cube(x)
    return x * 3


def scaled_unseen(x):
    y = x * x
    with pliant.no_grad():
        y.mul_(x)
    return y


def through_a_leaf(x):
    leaf = pliant.ones(3, requires_grad=True)
    with pliant.no_grad():
        leaf.mul_(x * x)
    return leaf * x


def chosen_view(x):
    cube = x**3
    if x.sum() > 0:
        with pliant.no_grad():
            return cube[None][0], cube
    return x * 2, cube


def loaded(function):
    file = io.BytesIO()
    pliant.jit.save(function, file, example_inputs=(points(),))
    return pliant.jit.load(io.BytesIO(file.getvalue()))


def first_result(function):
    return lambda x: function(x)[0]


CUBES = {
    "branch": lambda: in_a_branch,
    "write": lambda: scaled_unseen,
    "leaf": lambda: through_a_leaf,
    "checkpoint": lambda: lambda x: checkpoint(paused_cube, x),
    "loaded": lambda: loaded(paused_cube),
    "loaded_branch": lambda: loaded(in_a_branch),
    "loaded_view": lambda: first_result(loaded(chosen_view)),
}


@wrapped
@pytest.mark.parametrize("name", CUBES)
def test_tangents_pass_through_no_grad(name, wrap):
    cube = CUBES[name]()
    assert wrap(lambda x: tangent_of(cube, x))(points()).tolist() == [3, 12, 27]


@wrapped
def test_a_loop_has_tangents_under_no_grad(wrap):
    def run(x):
        with pliant.no_grad(), forward_ad.dual_level():
            y = forward_ad.make_dual(x, pliant.ones_like(x))
            for _ in range(x.shape[0]):
                y = y * 2
            return forward_ad.unpack_dual(y).tangent

    assert wrap(run)(points()).tolist() == [8, 8, 8]
    assert pliant.is_grad_enabled() and points(requires_grad=True).requires_grad


@wrapped
def test_a_hessian_is_forward_mode_over_reverse_mode(wrap):
    assert wrap(func.hessian(lambda x: paused_cube(x).sum()))(points()).diagonal().tolist() == [2, 4, 6]


def test_gradients_still_miss_a_write_that_tangents_follow():
    x = pliant.tensor([1.0, 2.0, 3.0], requires_grad=True)
    value, tangent = func.jvp(scaled_unseen, (x,), (pliant.ones(3),))
    assert tangent.tolist() == [3, 12, 27]
    assert pliant.autograd.grad(value.sum(), x)[0].tolist() == [2, 4, 6]


def test_a_leaf_is_one_again_after_forward_mode():
    leaf = pliant.ones(3, requires_grad=True)

    def function(x):
        with pliant.no_grad():
            leaf.mul_(x)
        return leaf * 2

    value, tangent = func.jvp(function, (points(),), (pliant.ones(3),))
    value.sum().backward()
    assert leaf.is_leaf and tangent.tolist() == leaf.grad.tolist() == [2, 2, 2]


def test_a_loaded_program_refuses_tangents_through_an_unseen_write():
    with pytest.raises(NotImplementedError, match="use reverse mode"):
        tangent_of(loaded(scaled_unseen), points())


@wrapped
@pytest.mark.parametrize("has_history", [False, True])
def test_a_write_to_a_part_of_an_argument_leaves_the_rest_its_derivative(has_history, wrap):
    def function(x):
        x[0] = x[1] * 2
        return x * x

    assert wrap(lambda x: tangent_of(function, x))(points(has_history)).tolist() == [16, 4, 6]
    assert wrap(func.grad(lambda x: function(x).sum()))(points(has_history)).tolist() == [0, 20, 6]


def test_a_write_behind_the_back_of_a_dual_tensor_is_refused():
    x = points(requires_grad=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, pliant.ones(3))
        x.mul_(2)
        with pytest.raises(RuntimeError, match="write to that argument or dual tensor"):
            dual.sin()
    assert dual.tolist() == [2, 4, 6]


@wrapped
def test_vmap_runs_a_hook_on_each_row_of_its_argument(wrap):
    def function(row):
        row.register_hook(lambda grad: grad * 10)
        return row * 2

    x = pliant.ones(2, 2, requires_grad=True)
    wrap(func.vmap(function))(x).sum().backward()
    assert x.grad.tolist() == [[20, 20], [20, 20]]


@wrapped
def test_vmap_gives_no_history_to_a_view_from_no_grad(wrap):
    def function(row):
        with pliant.no_grad():
            return row[1:]

    assert not wrap(func.vmap(function))(pliant.ones(2, 2, requires_grad=True)).requires_grad


@wrapped
def test_rows_that_branch_apart_may_write_to_their_argument(wrap):
    def function(row):
        row.mul_(2)
        return row * row if row.sum() > 0 else row

    x = pliant.tensor([[1.0], [-1.0], [3.0]], requires_grad=True)
    written = x.clone()
    wrap(func.vmap(function))(written).sum().backward()
    assert written.tolist() == [[2], [-2], [6]] and x.grad.tolist() == [[8], [2], [24]]
