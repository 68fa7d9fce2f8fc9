"""Initialisers give PyTorch's values, or its distributions."""

import numpy as np
import pytest
import torch

import pliant


def filled(T, call, *shape):
    T.manual_seed(0)
    parameter = T.nn.Parameter(T.full(shape, 9.0))
    assert eval(call, {**vars(T.nn.init), "p": parameter}) is parameter
    return parameter.detach().numpy()


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("constant_(p, 0.5)", (2,)),
        ("ones_(p)", ()),
        ("zeros_(p)", (2,)),
        ("eye_(p)", (2, 3)),
        ("dirac_(p, 2)", (6, 2, 3, 4)),
        ("kaiming_uniform_(p)", (3, 0)),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_values(call, shape):
    np.testing.assert_array_equal(filled(pliant, call, *shape), filled(torch, call, *shape), strict=True)


@pytest.mark.parametrize(
    "call",
    [
        "uniform_(p, -2, 5)",
        "normal_(p, 1, 3)",
        "trunc_normal_(p, 1, 2, 0, 3)",
        "xavier_uniform_(p, calculate_gain('tanh'))",
        "xavier_normal_(p, calculate_gain('leaky_relu', 0.5))",
        "kaiming_uniform_(p, 5**0.5)",
        "kaiming_normal_(p, mode='fan_out', nonlinearity='relu')",
        "orthogonal_(p, 2)",
    ],
)
def test_distribution(call):
    ours, theirs = (np.quantile(filled(T, call, 50, 100, 4), np.linspace(0.05, 0.95, 7)) for T in (pliant, torch))
    np.testing.assert_allclose(ours, theirs, atol=0.025 * np.ptp(theirs))


def test_orthogonal_and_sparse_structure():
    wide, tall = filled(pliant, "orthogonal_(p, 2)", 3, 5), filled(pliant, "orthogonal_(p, 2)", 5, 3)
    np.testing.assert_allclose([wide @ wide.T, tall.T @ tall], [4 * np.eye(3)] * 2, atol=1e-5)
    assert (filled(pliant, "sparse_(p, 0.25)", 10, 4) == 0).sum(0).tolist() == [3] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("xavier_uniform_(p)", "at least 2 dimensions"),
        ("eye_(p)", "must have 2 dimensions"),
        ("calculate_gain('gelu')", "unknown nonlinearity"),
        ("trunc_normal_(p, a=3)", "expected a < b"),
    ],
)
def test_bad_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        filled(pliant, call, 3)
