"""Schedules that move the rate between two bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from pliant.optim.lr_scheduler.base import LRScheduler
from pliant.optim.optimizer import Optimizer

PerGroup = float | Sequence[float]


def _half_wave(progress: float) -> float:
    """Falls from 1 to 0 along a cosine, as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine wave of `T_max` epochs."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._expect(T_max > 0, f"T_max must be positive, not {T_max}")
        self.T_max = T_max
        self.eta_min = eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        # Each rate follows from the one before, so that another scheduler's changes carry over.
        if self._step_count == 1:
            return self._rates()
        height = _half_wave(self.last_epoch / self.T_max)
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:
            return [rate + (base - self.eta_min) * height for rate, base in zip(self._rates(), self.base_lrs)]
        change = height / _half_wave((self.last_epoch - 1) / self.T_max)
        return [_between(self.eta_min, rate, change) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[float]:
        return [_between(self.eta_min, base, _half_wave(self.last_epoch / self.T_max)) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine annealing that starts again after `T_0` epochs, each time for `T_mult` times as long.

    `step(epoch)` takes a fraction, so that the rate can change with every batch.
    """

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            self._expect(isinstance(value, int) and value > 0, f"{name} must be a positive integer, not {value}")
        self.T_0 = T_0
        self.T_mult = T_mult
        self.eta_min = eta_min
        self.T_i = T_0
        self.T_cur = float(last_epoch)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [_between(self.eta_min, base, _half_wave(self.T_cur / self.T_i)) for base in self.base_lrs]

    def _rewind(self) -> None:
        super()._rewind()
        self.T_cur -= 1

    def _advance(self, epoch: Any = None) -> None:
        self._expect(epoch is None or epoch >= 0, f"the epoch must be 0 or more, not {epoch}")
        position, period = (self.T_cur + 1, self.T_i) if epoch is None else (float(epoch), self.T_0)
        while self.T_mult > 1 and position >= period:
            position, period = position - period, period * self.T_mult
        self.T_cur, self.T_i = position % period, period
        super()._advance(None if epoch is None else math.floor(epoch))


class _WithMomentum(LRScheduler):
    """A schedule that may move momentum, or Adam's first beta, against the rate."""

    def _cycle_momentum(
        self, is_wanted: bool, base_momentum: PerGroup, max_momentum: PerGroup, last_epoch: int
    ) -> None:
        self.cycle_momentum = is_wanted
        if not is_wanted:
            return
        has_momentum = not {"momentum", "betas"}.isdisjoint(self.optimizer.defaults)
        self._expect(has_momentum, "the optimizer has neither momentum nor betas; pass cycle_momentum=False")
        for name, value in (("base_momentum", base_momentum), ("max_momentum", max_momentum)):
            self._keep_in_groups(name, self._per_group(name, value), last_epoch)

    def _keep_in_groups(self, name: str, values: Sequence[float], last_epoch: int) -> None:
        for group, value in zip(self.optimizer.param_groups, values):
            if last_epoch == -1 or name not in group:
                group[name] = float(value)

    def _momentum_drop(self) -> float:
        """How far momentum now lies below its maximum, as a share of its range."""
        raise NotImplementedError

    def _advance(self, epoch: Any = None) -> None:
        super()._advance(epoch)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            momentum = _between(group["max_momentum"], group["base_momentum"], self._momentum_drop())
            group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})
        if self.cycle_momentum and self._step_count == 1:
            self.optimizer._complete_states(self.optimizer.param_groups, self.optimizer.state)


class CyclicLR(_WithMomentum):
    """Moves the rate from `base_lr` up to `max_lr` and back, again and again.

    The height stays with the mode "triangular", halves in each cycle with "triangular2", and shrinks by `gamma` in each
    step with "exp_range". A `scale_fn` of the cycle, or with `scale_mode="iterations"` of the step, replaces the mode.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        modes = ("triangular", "triangular2", "exp_range")
        self._expect(scale_fn is not None or mode in modes, f"mode must be one of {modes}, not {mode!r}")
        if last_epoch == -1:
            self._set_rates(self._per_group("base_lr", base_lr))
        self.max_lrs = self._per_group("max_lr", max_lr)
        self.total_size = float(step_size_up + (step_size_up if step_size_down is None else step_size_down))
        self.step_ratio = step_size_up / self.total_size
        self.mode = mode
        self.gamma = gamma
        self.scale_fn = scale_fn
        self.scale_mode = scale_mode
        self._cycle_momentum(cycle_momentum, base_momentum, max_momentum, last_epoch)
        super().__init__(optimizer, last_epoch)

    def _height(self) -> float:
        finished, position = divmod(self.last_epoch / self.total_size, 1)
        if self.scale_fn is not None:
            scale = self.scale_fn(int(finished) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        elif self.mode == "exp_range":
            scale = self.gamma**self.last_epoch
        else:
            scale = 0.5**finished if self.mode == "triangular2" else 1.0
        is_rising = position <= self.step_ratio
        return scale * (position / self.step_ratio if is_rising else (1 - position) / (1 - self.step_ratio))

    _momentum_drop = _height

    def get_lr(self) -> list[float]:
        return [_between(base, peak, self._height()) for base, peak in zip(self.base_lrs, self.max_lrs)]


class OneCycleLR(_WithMomentum):
    """Raises the rate from `max_lr / div_factor` to `max_lr`, then lowers it to `1 / final_div_factor` of its start.

    The rise takes `pct_start` of the steps. With `three_phase`, the rate first falls back as fast as it rose.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        counts = [epochs or 0, steps_per_epoch or 0] if total_steps is None else [total_steps]
        self._expect(min(counts) > 0, "give a positive total_steps, or positive epochs and steps_per_epoch")
        self.total_steps = math.prod(counts)
        self._expect(0 <= pct_start <= 1, f"pct_start must be between 0 and 1, not {pct_start}")
        self._expect(
            anneal_strategy in ("cos", "linear"), f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}"
        )
        self.anneal_strategy = anneal_strategy
        rise = pct_start * self.total_steps - 1
        # The corners of the schedule: a step, which of a group's rates it has, and how far momentum has dropped.
        self._corners = [
            (0, "initial_lr", 0),
            (rise, "max_lr", 1),
            *([(2 * rise, "initial_lr", 0)] if three_phase else []),
            (self.total_steps - 1, "min_lr", 0),
        ]
        peaks = self._per_group("max_lr", max_lr)
        self._keep_in_groups("max_lr", peaks, last_epoch)
        self._keep_in_groups("initial_lr", [peak / div_factor for peak in peaks], last_epoch)
        self._keep_in_groups("min_lr", [peak / div_factor / final_div_factor for peak in peaks], last_epoch)
        self._cycle_momentum(cycle_momentum, base_momentum, max_momentum, last_epoch)
        super().__init__(optimizer, last_epoch)

    def _phase(self) -> tuple[Any, Any, float]:
        """The corners before and after this step, and the share of the way between them that is done."""
        step = self.last_epoch
        self._expect(step <= self.total_steps, f"tried to step {step} times, but total_steps is {self.total_steps}")
        phases = list(zip(self._corners, self._corners[1:]))
        start, end = phases[-1]
        for phase in reversed(phases):
            if step <= phase[1][0]:
                start, end = phase
        progress = (step - start[0]) / (end[0] - start[0]) if end[0] != start[0] else 1.0
        return start, end, 1 - _half_wave(progress) if self.anneal_strategy == "cos" else progress

    def _momentum_drop(self) -> float:
        start, end, share = self._phase()
        return _between(start[2], end[2], share)

    def get_lr(self) -> list[float]:
        start, end, share = self._phase()
        return [_between(group[start[1]], group[end[1]], share) for group in self.optimizer.param_groups]
