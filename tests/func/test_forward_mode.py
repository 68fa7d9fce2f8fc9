"""Forward mode through what is not a plain op: NumPy, compiled calls, jagged tensors and state."""

import numpy as np
import pytest

import pliant
from pliant import func, jagged, nn
from pliant.autograd import forward_ad, gradcheck
from pliant.testing import assert_close


class NumpyExp(pliant.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.result = np.exp(x.detach().numpy())
        return pliant.tensor(ctx.result)

    @staticmethod
    def backward(ctx, grad):
        return pliant.tensor(grad.detach().numpy() * ctx.result)


def with_jvp(factor):
    return type("Exp", (NumpyExp,), {"jvp": staticmethod(lambda ctx, t: t * pliant.tensor(factor * ctx.result))})


def test_a_derivative_in_numpy_needs_its_own_jvp():
    x = pliant.tensor([0.5, 1.0], dtype=pliant.float64, requires_grad=True)
    with pytest.raises(NotImplementedError, match="define the static method jvp"):
        func.jvp(NumpyExp.apply, (x,), (x,))
    assert gradcheck(with_jvp(1).apply, x, check_forward_ad=True)
    with pytest.raises(RuntimeError, match="forward mode gives"):
        gradcheck(with_jvp(2).apply, x, check_forward_ad=True)
    assert_close(func.jacrev(NumpyExp.apply)(x.detach()), x.detach().exp().diag())


class Doubled(pliant.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize("inner", [pliant.sin, Doubled.apply])
def test_transforms_of_a_compiled_function(inner):
    def function(x):
        return (inner(x) * x).cumsum(0)

    x, compiled = pliant.randn(3), pliant.compile(function)
    for transform in (func.jacfwd, func.jacrev, lambda f: lambda x: func.jvp(f, (x,), (x,))):
        assert_close(transform(compiled)(x), transform(function)(x))


def test_jagged_tangents():
    x = jagged.from_lengths(pliant.randn(5), [3, 0, 2])
    result, tangent = func.jvp(lambda x: x.softmax(1), (x,), (x.cos(),))
    assert_close(tangent, result * (x.cos() - (result * x.cos()).sum(1, keepdim=True)))
    assert_close(func.grad(lambda x: x.square().sum())(x), 2 * x)


def test_state_keeps_no_history():
    norm, total, x = nn.BatchNorm1d(2), pliant.zeros(()), pliant.randn(4, 2)

    def function(x):
        with pliant.no_grad():
            assert not pliant.is_grad_enabled()
            total.add_(x.sum())
            norm.weight.mul_(2)
        return norm(x)

    func.jvp(function, (x,), (x,))
    assert not total.requires_grad and not norm.running_mean.requires_grad
    assert norm.weight.is_leaf and norm.weight.tolist() == [2, 2]


def test_levels():
    x = pliant.ones(2)
    with pytest.raises(RuntimeError, match="no level"):
        forward_ad.make_dual(x, x)
    with pliant.no_grad():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x)
            assert forward_ad.unpack_dual(dual).tangent is x
            with pytest.raises(RuntimeError, match="cannot be nested"), forward_ad.dual_level():
                pass
            assert forward_ad.unpack_dual(dual.mul_(3)).tangent.tolist() == [3, 3]
        assert not pliant.is_grad_enabled()
    assert forward_ad.unpack_dual(dual).tangent is None
    assert not x.requires_grad
