"""Special functions have true derivatives where PyTorch has none, and refuse what they cannot do."""

import numpy as np
import pytest
from op_table.special import POLYNOMIALS, WITHOUT_DERIVATIVES

import pliant
from pliant import special
from pliant.testing import check_op


@pytest.mark.parametrize("name", WITHOUT_DERIVATIVES.split())
def test_derivatives_against_finite_differences(name):
    check_op(getattr(special, name), (np.array([0.3, 1.7, 6.5]),), order=2, modes=())


@pytest.mark.parametrize("name", POLYNOMIALS.split())
def test_derivatives_of_polynomials_also_at_the_ends(name):
    degrees = pliant.arange(-1, 6).unsqueeze(1)
    check_op(lambda x: getattr(special, name)(x, degrees), (np.array([-1, 0, 0.4, 1, 1.3]),), order=2, modes=())


def test_bessel_functions_have_derivatives_at_zero():
    check_op(lambda x: (special.i1(x), special.bessel_j1(x)), (np.zeros(1),), order=2, modes=())


def test_refusals():
    with pytest.raises(RuntimeError, match="above the limit"):
        special.legendre_polynomial_p(pliant.ones(2), 2**40)
    shape = pliant.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="igamma: the derivative"):
        shape.igamma(pliant.ones(2)).sum().backward()
