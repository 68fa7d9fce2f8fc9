"""Gradient clipping, and parameters as one vector."""

import math

import pytest
import torch

import pliant


@pytest.mark.parametrize(
    "call", ["clip_grad_norm_(p, 2.0)", "clip_grad_norm_(iter(p), 2.0, 'inf')", "clip_grad_value_(p[0], 1.5)"]
)
def test_clipping_matches_pytorch_and_compiles_once(call):
    def results(T, wrap):
        parameters = [T.nn.Parameter(T.tensor(values)) for values in ([1.0, -2.0], [[3.0]], [4.0])]
        clip = eval(f"lambda p: {call}", dict(vars(T.nn.utils)))

        @wrap
        def step(scale):
            for parameter in parameters:
                parameter.grad = None
            (parameters[0].square().sum() * parameters[1].sum() * scale).backward()
            return clip(parameters)

        found = []
        for scale in (1.0, 0.01, 0.0):
            norm = step(scale)
            found += [0 if norm is None else norm.item(), *parameters[0].grad.tolist(), parameters[1].grad.item()]
        return found, step

    expected = pytest.approx(results(torch, lambda step: step)[0], rel=1e-5)
    assert results(pliant, lambda step: step)[0] == expected
    found, step = results(pliant, pliant.compile)
    assert (found, step.compile_count) == (expected, 1)


def test_nonfinite_norm_raises_on_request():
    parameter = pliant.nn.Parameter(pliant.ones(1))
    assert pliant.nn.utils.clip_grad_norm_(parameter, 1.0).item() == 0
    parameter.grad = pliant.tensor([math.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        pliant.nn.utils.clip_grad_norm_(parameter, 1.0, error_if_nonfinite=True)


def test_parameters_round_trip_through_a_vector():
    model = pliant.nn.Linear(2, 2)
    pliant.nn.utils.vector_to_parameters(pliant.arange(6.0), model.parameters())
    assert model.bias.tolist() == [4, 5]
    assert pliant.nn.utils.parameters_to_vector(model.parameters()).tolist() == [0, 1, 2, 3, 4, 5]
