"""Whole training steps, compiled once."""

import numpy as np
import pytest

import pliant
from pliant import nn, optim
from pliant.testing import assert_close


def train(make_optimizer, wrap):
    pliant.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1), nn.Sigmoid())
    optimizer = make_optimizer(model.parameters())

    @wrap
    def step(flags):
        optimizer.zero_grad()
        positions = flags.nonzero().float()
        loss = nn.functional.binary_cross_entropy(model(positions), (positions > 3).float(), reduction="sum")
        loss.backward()
        optimizer.step()
        return loss

    rng, losses = np.random.default_rng(0), []
    for density in (0.5, 0.0, 0.2, 1.0, 0.6):
        losses.append(step(pliant.from_numpy(rng.random(rng.integers(5, 9)) < density)).item())
        optimizer.param_groups[0]["lr"] *= 0.5
    return step, [pliant.tensor(losses), *model.parameters(), *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize(
    "make_optimizer", [lambda params: optim.SGD(params, 0.05, momentum=0.9), lambda params: optim.AdamW(params, 0.05)]
)
def test_one_program_for_every_size_and_learning_rate(make_optimizer):
    step, got = train(make_optimizer, pliant.compile)
    assert_close(got, train(make_optimizer, lambda step: step)[1])
    assert step.compile_count == 1


class Averaging(optim.Optimizer):
    """An optimizer as users write them, which makes its state and counts its steps in Python."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @pliant.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(count=0, total=pliant.zeros_like(parameter))
                state["count"] += 1
                state["total"] = state["total"] + parameter.grad
                parameter.sub_(state["total"] * (group["lr"] / state["count"]))


def test_a_users_optimizer_compiles_its_first_step_and_then_once_more():
    step, got = train(Averaging, pliant.compile)
    assert_close(got, train(Averaging, lambda step: step)[1])
    assert step.compile_count == 2
