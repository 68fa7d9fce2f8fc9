"""Scans, extremes and statistics of a jagged tensor equal those of each row alone."""

import numpy as np
import pytest

import pliant

SCANS = {
    "cumsum": lambda x, dim: x.cumsum(dim),
    "cumprod": lambda x, dim: x.cumprod(dim),
    "cummax": lambda x, dim: x.cummax(dim).values,
    "cummin": lambda x, dim: x.cummin(dim).indices + x,
    "logcumsumexp": lambda x, dim: (x * 400).logcumsumexp(dim),
    "softmax": lambda x, dim: x.softmax(dim),
    "prod": lambda x, dim: x.prod(dim),
    "logsumexp": lambda x, dim: x.logsumexp(dim),
    "norm": lambda x, dim: x.norm(dim=dim),
}
NEEDING_ELEMENTS = {
    "max": lambda x, dim: x.max(dim).values,
    "argmin": lambda x, dim: x.argmin(dim, keepdim=True) * x,
    "std": lambda x, dim: x.std(dim),
    "norm of order 3": lambda x, dim: x.norm(3, dim),
    "quantile": lambda x, dim: x.quantile(0.3, dim),
    "mode": lambda x, dim: x.mode(dim).values,
    "trapezoid": lambda x, dim: pliant.trapezoid(x, x.cumsum(dim), dim=dim),
    "gradient": lambda x, dim: pliant.gradient(x, dim=dim)[0],
    "slice_scatter": lambda x, dim: x.slice_scatter(x.narrow(dim, 0, 1) * 2, dim, 1, 2),
    "masked mean": lambda x, dim: pliant.masked.mean(x, dim, mask=x > x.amin(dim, keepdim=True)),
    "bessel": lambda x, dim: pliant.special.i1e(x),
    "matrix_exp": lambda x, dim: (x.unsqueeze(-1) * x.unsqueeze(-2)).matrix_exp(),
}


def with_gradient(function, values):
    result = function(values)
    return result.detach(), pliant.autograd.grad(result.nan_to_num(neginf=0).sin().sum(), values)[0]


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("name", [*SCANS, *NEEDING_ELEMENTS])
def test_each_row_alone(name, dim):
    op, lengths = (SCANS | NEEDING_ELEMENTS)[name], [3, 0, 1, 6, 0] if name in SCANS else [3, 2, 6]
    values = pliant.tensor(np.random.default_rng(0).uniform(-2, 2, (sum(lengths), 2)), requires_grad=True)

    def together(values):
        return op(pliant.jagged.from_lengths(values, pliant.tensor(lengths)), dim)._unwrap().flatten()

    def apart(values):
        return pliant.cat([op(row, dim - 1).flatten() for row in values.split(lengths)])

    modes = [together, pliant.compile(together)] if dim == 1 and "cum" in name else [together]
    for mode in modes:
        for got, want in zip(with_gradient(mode, values), with_gradient(apart, values)):
            np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-9, atol=1e-9)


def test_a_row_is_not_spoiled_by_the_one_before():
    x = pliant.jagged.from_lengths(pliant.tensor([np.nan, np.inf, 1, 2]), pliant.tensor([2, 2]))
    assert x.cumsum(1).values()[2:].tolist() == [1, 3]
    assert x.cummax(1).values.values()[2:].tolist() == [1, 2]


def test_an_empty_row_has_an_extreme_only_with_an_initial_value():
    x = pliant.jagged.from_lengths(pliant.tensor([1.0, -5]), pliant.tensor([1, 0, 1]))
    assert x.amax(1, initial=-2).tolist() == [1, -2, -2]
    assert x.max().item() == 1
    with pytest.raises(IndexError, match="empty"):
        x.amax(1)
    with pytest.raises(NotImplementedError, match="jagged dimension"):
        x.cumsum(0)
