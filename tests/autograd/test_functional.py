import numpy as np
import pytest
import torch

import pliant
from pliant import autograd
from pliant.autograd.gradcheck import GradcheckError
from pliant.testing import assert_close


def pair(T):
    return T.tensor([0.5, -1.0, 2.0], dtype=T.float64), T.tensor([[1.5], [0.25]], dtype=T.float64)


def vector_function(x, y):
    return (x * y).sin(), x.exp()


def scalar_function(x, y):
    return (x**3 * y).cos().sum()


def arrays(value):
    return [arrays(item) for item in value] if isinstance(value, tuple) else value.detach().numpy()


CASES = {
    "jacobian": lambda T, F: F.jacobian(vector_function, pair(T)),
    "single jacobian": lambda T, F: F.jacobian(T.sin, pair(T)[1]),
    "hessian": lambda T, F: F.hessian(scalar_function, pair(T)),
    "linear hessian": lambda T, F: F.hessian(T.sum, pair(T)[0]),
    "vjp": lambda T, F: F.vjp(vector_function, pair(T), vector_function(*pair(T))),
    "jvp": lambda T, F: F.jvp(vector_function, pair(T), pair(T)),
    "complex jvp": lambda T, F: F.jvp(lambda z: z.conj() * z.exp(), pair(T)[0] * 1j + 1, pair(T)[0] + 2j),
    "hvp": lambda T, F: F.hvp(scalar_function, pair(T), pair(T)),
    "vhp": lambda T, F: F.vhp(scalar_function, pair(T), pair(T)),
    "same tensor twice": lambda T, F: F.vjp(scalar_function, (pair(T)[0],) * 2),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_agrees_with_pytorch(case):
    assert_close(*(arrays(case(T, T.autograd.functional)) for T in (pliant, torch)))


def test_products_compile_once_for_all_sizes():
    product = pliant.compile(lambda x: autograd.functional.hvp(lambda y: (y**3).sum(), x, x)[1])
    for x in map(pliant.rand, (3, 0, 1, 8)):
        assert_close(product(x), 6 * x * x)
    assert product.compile_count == 1


def test_results_have_a_history_only_with_create_graph():
    x = pair(pliant)[0].requires_grad_()
    assert not autograd.functional.jacobian(pliant.sin, x).requires_grad
    assert not autograd.functional.vjp(lambda y: y + 1, x, x)[1].requires_grad
    assert autograd.gradcheck(lambda x: autograd.functional.jacobian(pliant.sin, x, create_graph=True), x)
    assert autograd.gradcheck(lambda x: autograd.functional.jvp(pliant.sin, x, x, create_graph=True), x)


def test_bad_calls():
    with pytest.raises(RuntimeError, match="strict=False"):
        autograd.functional.jacobian(vector_function, pair(pliant), strict=True)
    with pytest.raises(RuntimeError, match="single element"):
        autograd.functional.hessian(vector_function, pair(pliant))
    with pytest.raises(RuntimeError, match="v can be left out"):
        autograd.functional.vjp(vector_function, pair(pliant))
    with pytest.raises(RuntimeError, match=r"jvp: v has shape \(2, 1\), but shape \(3,\)"):
        autograd.functional.jvp(pliant.detach, *pair(pliant))


def test_gradcheck_accepts_true_derivatives_and_restores_its_inputs():
    x, z = pair(pliant)[0].requires_grad_(), (pair(pliant)[1] * (1 + 2j)).requires_grad_()
    for check in (autograd.gradcheck, autograd.gradgradcheck):
        assert check(lambda x, z, k: ((x * z.conj()).sin(), z.abs() ** k, x > 0), (x, z, 3))
    assert x.tolist() == [0.5, -1, 2]


def test_gradcheck_names_the_entry_that_is_wrong():
    x = pair(pliant)[0].requires_grad_()
    mask = pliant.tensor([0.0, 0.0, 1.0])
    with pytest.raises(GradcheckError, match=r"element \(2,\) of output 0 .* gives 1, .* give 2;"):
        autograd.gradcheck(lambda x: x + x.detach() * mask, x)
    assert not autograd.gradcheck(pliant.detach, x, raise_exception=False)


def test_gradgradcheck_sees_a_wrong_second_derivative():
    def square(x):
        return 2 * x * x.detach() - x.detach() ** 2

    x = pair(pliant)[0].requires_grad_()
    assert autograd.gradcheck(square, x)
    assert not autograd.gradgradcheck(square, x, raise_exception=False)


def test_gradcheck_refuses_unfit_inputs():
    with pytest.raises(ValueError, match="requires grad"):
        autograd.gradcheck(pliant.sin, pliant.ones(2))
    with pytest.warns(UserWarning, match="too coarse"):
        autograd.gradcheck(pliant.neg, pliant.from_numpy(np.zeros(1, np.float32)).requires_grad_())
