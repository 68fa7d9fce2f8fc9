"""Stochastic weight averaging, and exponential moving averages of a model."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence

import pliant
from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor
from pliant.nn.modules.batch_norm import _BatchNorm
from pliant.nn.modules.module import Module
from pliant.ops.types import DeviceLike
from pliant.optim.lr_scheduler import LRScheduler
from pliant.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

# From an average, a new value and how many values the average holds, to the next average.
Average = Callable[[Tensor, Tensor, Tensor], Tensor]
# The same for lists of tensors, in place.
AverageInPlace = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], None]


def _in_place(average: Average) -> AverageInPlace:
    @no_grad()
    def update(averages: Sequence[Tensor], values: Sequence[Tensor], count: Tensor) -> None:
        for old, value in zip(averages, values):
            old.copy_(average(old, value, count))

    return update


def get_swa_avg_fn() -> Average:
    """The `avg_fn` of a plain mean."""
    return _mean


def _mean(average: Tensor, value: Tensor, count: Tensor) -> Tensor:
    return average + (value - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """The `avg_fn` of a moving average, in which the past weighs `decay`."""
    if not 0 <= decay <= 1:
        raise ValueError(f"get_ema_avg_fn: decay must be between 0 and 1, not {decay}")
    return lambda average, value, count: average + (value - average) * (1 - decay)


def get_swa_multi_avg_fn() -> AverageInPlace:
    """The `multi_avg_fn` of a plain mean."""
    return _in_place(_mean)


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageInPlace:
    """The `multi_avg_fn` of a moving average, in which the past weighs `decay`."""
    return _in_place(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of `model` that holds an average of its parameters. Buffers are copied, or with `use_buffers` averaged."""

    def __init__(
        self,
        model: Module,
        device: DeviceLike = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageInPlace | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("AveragedModel: give either avg_fn or multi_avg_fn, but not both")
        self.module = copy.deepcopy(model).to(device=device)
        self.register_buffer("n_averaged", pliant.tensor(0))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Add the present state of `model` to the average."""
        own, given = (
            [*each.parameters(), *(each.buffers() if self.use_buffers else ())] for each in (self.module, model)
        )
        if self.n_averaged == 0:
            for average, value in zip(own, given):
                average.copy_(value)
        else:
            (self.multi_avg_fn or _in_place(self.avg_fn or _mean))(own, given, self.n_averaged)
        if not self.use_buffers:
            for buffer, value in zip(self.module.buffers(), model.buffers()):
                buffer.copy_(value)
        self.n_averaged.add_(1)


@no_grad()
def update_bn(loader: Iterable[Tensor | Sequence[Tensor]], model: Module, device: DeviceLike = None) -> None:
    """Compute the statistics of each batch norm afresh, over the batches of `loader` or their first fields."""
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    was_training = model.training
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None
    try:
        model.train()
        for batch in loader if momenta else ():
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else input.to(device))  # type: ignore[union-attr]
    finally:
        model.train(was_training)
        for layer, momentum in momenta.items():
            layer.momentum = momentum


class SWALR(LRScheduler):
    """Moves each rate to `swa_lr` over `anneal_epochs`, along a "cos" or a "linear" curve, and then holds it."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self._expect(anneal_strategy in ("cos", "linear"), f"anneal_strategy {anneal_strategy!r} is not cos or linear")
        self._expect(anneal_epochs >= 0, f"anneal_epochs must be 0 or more, not {anneal_epochs}")
        for group, rate in zip(optimizer.param_groups, self._per_group("swa_lr", swa_lr)):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _remaining(self, steps: int) -> float:
        """The share of the way to `swa_lr` that is left after some steps."""
        progress = min(max(steps, 0) / self.anneal_epochs, 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * progress)) / 2 if self._anneal_strategy == "cos" else 1 - progress

    def get_lr(self) -> list[float]:
        before, now = self._remaining(self._step_count - 2), self._remaining(self._step_count - 1)
        targets = [group["swa_lr"] for group in self.optimizer.param_groups]
        return [goal + (rate - goal) * (now / before if now else 0) for rate, goal in zip(self._rates(), targets)]
