"""Schedulers give PyTorch's rates: eager, inside a compiled step, and after a checkpoint."""

import io
import math

import numpy as np
import pytest
import torch

import pliant

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore:Detected call of", "ignore:The epoch param"
)

SCHEDULES = [
    "LambdaLR(o, lambda e: e / 4 if e < 4 else math.cos(e / 20))",
    "LambdaLR(o, [lambda e: 1, lambda e: 0.9**e])",
    "MultiplicativeLR(o, lambda e: 1 - 1 / (e + 3))",
    "StepLR(o, 3, 0.5)",
    "MultiStepLR(o, [0, 4, 4, 9], 0.5)",
    "ConstantLR(o, 0.25, 4)",
    "LinearLR(o, 0.5, 0.0, 6)",
    "ExponentialLR(o, 0.8)",
    "PolynomialLR(o, 8, 2.0)",
    "CosineAnnealingLR(o, 4, 0.01)",
    "CosineAnnealingWarmRestarts(o, 2, 2, 0.01)",
    "CosineAnnealingWarmRestarts(o, 3)",
    "CyclicLR(o, 0.01, [0.1, 0.3], 2, 3, 'triangular2')",
    "CyclicLR(o, 0.01, 0.1, 2, mode='exp_range', gamma=0.9, cycle_momentum=False)",
    "CyclicLR(o, 0.01, 0.1, 3, scale_fn=lambda cycle: 1 / cycle)",
    "OneCycleLR(o, [0.5, 0.2], 15)",
    "OneCycleLR(o, 0.5, epochs=3, steps_per_epoch=5, anneal_strategy='linear', three_phase=True)",
    "SequentialLR(o, [LinearLR(o, 0.1, 1, 3), CosineAnnealingLR(o, 5), ExponentialLR(o, 0.5)], [3, 8])",
    "SequentialLR(o, [ConstantLR(o, 0.1, 3), CosineAnnealingWarmRestarts(o, 4)], [3])",
    "ChainedScheduler([ConstantLR(o, 0.1, 3), ExponentialLR(o, 0.9), CosineAnnealingLR(o, 20)])",
    "ReduceLROnPlateau(o, patience=1, cooldown=1, factor=0.5, min_lr=[0.03, 0])",
    "ReduceLROnPlateau(o, 'max', patience=0, threshold=0.5, threshold_mode='abs')",
    "SequentialLR(o, [LinearLR(o, 0.1, 1, 0), CosineAnnealingLR(o, 5)], [0])",
    "SequentialLR(o, [PolynomialLR(o, 0), CosineAnnealingWarmRestarts(o, 4), StepLR(o, 2)], [0, 6])",
]


class Run:
    def __init__(self, T, schedule, optimizer="Adam"):
        self.T = T
        self.parameters = [T.nn.Parameter(T.ones(2, dtype=T.float64)) for _ in range(2)]
        groups = [{"params": self.parameters[0]}, {"params": self.parameters[1], "lr": 0.2}]
        self.optimizer = getattr(T.optim, optimizer)(groups, lr=0.1)
        self.scheduler = eval(schedule, {**vars(T.optim.lr_scheduler), "o": self.optimizer, "math": math})

    def step(self, metric):
        self.optimizer.zero_grad()
        (self.parameters[0] * self.parameters[1]).sum().backward()
        self.optimizer.step()
        self.scheduler.step(*[metric] * ("Plateau" in type(self.scheduler).__name__))
        return self.scheduler.get_last_lr()[0]

    def rates(self):
        groups = self.optimizer.param_groups
        momenta = [group["betas"][0] if "betas" in group else group["momentum"] for group in groups]
        return [
            *self.scheduler.get_last_lr(),
            *(group["lr"] for group in groups),
            *momenta,
            self.parameters[0][0].item(),
        ]

    def history(self, epochs, step=None):
        metrics = (self.T.tensor(abs(epoch - 3.0)) for epoch in epochs)
        return [[(step or self.step)(metric), *self.rates()] for metric in metrics]

    def resume(self, file):
        optimizer, scheduler, parameters = pliant.load(io.BytesIO(file.getvalue()))
        self.optimizer.load_state_dict(optimizer)
        self.scheduler.load_state_dict(scheduler)
        for parameter, saved in zip(self.parameters, parameters):
            parameter.data = saved.data


def assert_same(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
def test_rates_are_pytorchs(schedule, optimizer):
    ours, theirs = Run(pliant, schedule, optimizer), Run(torch, schedule, optimizer)
    assert_same(ours.rates(), theirs.rates())
    assert_same(ours.history(range(14)), theirs.history(range(14)))


@pytest.mark.parametrize("schedule", [SCHEDULES[index] for index in (0, 4, 10, 12, 15, 17, 19, 20)])
def test_step_inside_a_compiled_function_compiles_once(schedule):
    ours, theirs = Run(pliant, schedule, "SGD"), Run(torch, schedule, "SGD")
    step = pliant.compile(ours.step)
    assert_same(ours.history(range(8), step), theirs.history(range(8)))
    # Eager steps in between must carry over too.
    assert_same(ours.history([8]) + ours.history(range(9, 14), step), theirs.history(range(8, 14)))
    assert step.compile_count == 1


def test_schedules_nest():
    flat = Run(pliant, "SequentialLR(o, [ConstantLR(o), StepLR(o, 2), ExponentialLR(o, 0.25)], [2, 7])")
    inner = (
        "SequentialLR(o, [ConstantLR(o), StepLR(o, 2)], [2]), ChainedScheduler([StepLR(o, 1, 0.5), StepLR(o, 1, 0.5)])"
    )
    assert_same(Run(pliant, f"SequentialLR(o, [{inner}], [7])").history(range(10)), flat.history(range(10)))


def test_compiled_function_may_step_first_twice_and_to_a_fraction():
    def history(T, wrap):
        run = Run(T, "CosineAnnealingWarmRestarts(o, 2, 2)")
        decay = T.optim.lr_scheduler.StepLR(run.optimizer, 2, 0.5)

        @wrap
        def step(epoch):
            run.scheduler.step(epoch)
            decay.step()
            return run.step(None)

        return [[step(epoch / 3), *run.rates()] for epoch in range(9)], step

    got, step = history(pliant, pliant.compile)
    assert_same(got, history(torch, lambda step: step)[0])
    assert step.compile_count == 1


def test_compiled_step_past_the_end_raises_and_changes_no_rate():
    run = Run(pliant, "OneCycleLR(o, 0.5, 4, pct_start=0.5)")
    step = pliant.compile(run.step)
    before = run.history(range(4), step)[-1][1:]
    with pytest.raises(ValueError, match="total_steps is 4"):
        run.history([4], step)
    assert run.rates() == before


def test_a_scheduler_of_ones_own_may_keep_any_state():
    class Phased(pliant.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            self.phase = "early" if self.last_epoch < 2 else "late"
            return [base / (1 + self.last_epoch) for base in self.base_lrs]

    step = pliant.compile((scheduler := Phased(optimizer := Run(pliant, "None").optimizer)).step)
    step()
    assert optimizer.param_groups[0]["lr"] == 0.05
    step()
    assert (scheduler.phase, step.compile_count) == ("late", 1)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule_resumes_from_a_checkpoint(schedule):
    first, second, file = Run(pliant, schedule), Run(pliant, schedule), io.BytesIO()
    first.history(range(5))
    pliant.save([first.optimizer.state_dict(), first.scheduler.state_dict(), first.parameters], file)
    second.resume(file)
    assert second.history(range(5, 14)) == first.history(range(5, 14))


@pytest.mark.parametrize("schedule", SCHEDULES[:17])
def test_last_epoch_continues_a_schedule(schedule):
    first, second = Run(pliant, schedule), Run(pliant, schedule)
    first.history(range(4))
    second.history(range(4))
    names = {**vars(pliant.optim.lr_scheduler), "o": second.optimizer, "math": math}
    second.scheduler = eval(schedule[:-1] + ", last_epoch=3)", names)
    assert_same(second.history(range(4, 9)), first.history(range(4, 9)))


@pytest.mark.parametrize("schedule", SCHEDULES[3:12])
def test_step_jumps_to_an_epoch(schedule):
    ours, theirs = Run(pliant, schedule), Run(torch, schedule)
    for epoch in (7, 2, 6):
        ours.scheduler.step(epoch)
        theirs.scheduler.step(epoch)
        assert_same(ours.rates(), theirs.rates())


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule_resumes_from_pytorchs_checkpoint(schedule):
    theirs, ours, file = Run(torch, schedule), Run(pliant, schedule), io.BytesIO()
    theirs.history(range(5))
    torch.save([theirs.optimizer.state_dict(), theirs.scheduler.state_dict(), theirs.parameters], file)
    ours.resume(file)
    assert_same(ours.history(range(5, 14)), theirs.history(range(5, 14)))


def test_rate_that_is_a_tensor_is_written_in_place():
    rate = pliant.tensor(1.0)
    optimizer = pliant.optim.SGD([pliant.ones(1, requires_grad=True)], lr=rate)
    scheduler = pliant.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = pliant.compile(scheduler.step)
    for advance in (scheduler.step, step, step):
        advance()
    assert optimizer.param_groups[0]["lr"] is rate
    assert [rate.item()] == scheduler.get_last_lr() == [0.125]
