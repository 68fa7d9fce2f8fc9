"""What a branch or a loop of a loaded program chooses shares memory as in the saved function, or refuses to differ."""

import gc
import io

import pytest

import pliant


def loaded(function, *example):
    file = io.BytesIO()
    pliant.jit.save(function, file, example_inputs=example)
    return pliant.jit.load(io.BytesIO(file.getvalue()))


def test_a_view_that_a_branch_chooses_is_a_view():
    program = loaded(lambda x: x[1:].t() if x.sum() > 0 else x * 2, pliant.ones(3, 2))
    for rows in (3, 5):
        x = pliant.ones(rows, 2)
        program(x).add_(1)
        assert x[:, 0].tolist() == [1.0] + [2.0] * (rows - 1)
        x = -x
        program(x).zero_()
        assert x.lt(0).all()
    assert program.compile_count == 1


def without_leading_zeros(x):
    while x[0] == 0:
        x = x[1:]
    return x


def test_a_view_that_a_loop_chooses_is_a_guarded_copy():
    program = loaded(without_leading_zeros, pliant.tensor([0.0, 1.0]))
    x = pliant.tensor([0.0, 0.0, 3.0, 4.0])
    with pytest.warns(pliant.RecompileWarning):
        rest = program(x)
    assert rest.tolist() == [3.0, 4.0]
    with pytest.raises(RuntimeError, match=r"cannot be written in place.*clone\(\)"):
        rest.add_(1)
    x.add_(1)
    with pytest.raises(RuntimeError, match="would have changed with another"):
        rest.tolist()
    del rest
    gc.collect()
    assert not x._storage.on_write


def writes_if_both(x, y):
    total = y + y
    if x.sum() > 0:  # noqa: SIM102  The nesting is what is tested.
        if x[0] > 0:
            y.mul_(2)
            total = total + y
    return total


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
@pytest.mark.parametrize(("sign", "expected"), [(1, 2.0), (-1, 3.0)])
def test_an_argument_that_a_nested_branch_may_write_gets_its_whole_gradient(sign, expected):
    program = loaded(writes_if_both, pliant.ones(3), pliant.ones(3, requires_grad=True).clone())
    y = pliant.ones(3, requires_grad=True).clone()
    total = program(sign * pliant.ones(3), y)
    assert pliant.autograd.grad(total.sum() + y.sum(), y)[0].tolist() == [expected] * 3
