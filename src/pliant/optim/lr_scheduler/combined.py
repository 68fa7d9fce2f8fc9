"""Schedules that are made of others."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from pliant.optim.lr_scheduler.base import LRScheduler
from pliant.optim.lr_scheduler.plateau import ReduceLROnPlateau
from pliant.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        self._expect(len(schedulers) > 0, "expected at least one scheduler")
        self._attach(schedulers[0].optimizer if optimizer is None else optimizer)
        for scheduler in schedulers:
            self._expect(scheduler.optimizer is self.optimizer, "all the schedulers must belong to one optimizer")
            self._expect(
                not isinstance(scheduler, ReduceLROnPlateau), "ReduceLROnPlateau needs a metric; step it yourself"
            )
        self._schedulers = list(schedulers)

    def step(self) -> None:
        """Move on to the next epoch."""
        self._advance()

    def _rewind(self) -> None:
        for scheduler in self._schedulers:
            scheduler._rewind()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})
        for scheduler, saved in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(saved)


class ChainedScheduler(_Combined):
    """Steps all of its schedulers in each epoch."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(schedulers, optimizer)

    def _start(self) -> None:
        for scheduler in self._schedulers:
            scheduler._start()
        self._last_lr = self._rates()

    def _advance(self, epoch: Any = None) -> None:
        for position, scheduler in enumerate(self._schedulers):
            # On a restart the first one sets the rates, and the others scale them.
            if epoch is None:
                scheduler.step()
            elif position == 0:
                scheduler._advance(epoch)
            else:
                scheduler._start()
        self._last_lr = self._rates()


class SequentialLR(_Combined):
    """Follows its schedulers in turn. At each epoch in `milestones`, the next one starts from its epoch 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(schedulers, optimizer)
        wanted = len(schedulers) - 1
        self._expect(
            len(milestones) == wanted, f"expected {wanted} milestones, one fewer than schedulers, got {milestones}"
        )
        self._milestones = list(milestones)
        # Each scheduler took its first step when it was made. Only the one for epoch 0 should have started yet.
        self._set_rates([group["initial_lr"] for group in optimizer.param_groups])
        super()._rewind()
        self.last_epoch = last_epoch
        self._start()

    def _scheduler_at(self, epoch: int) -> LRScheduler:
        return self._schedulers[bisect.bisect_right(self._milestones, epoch)]

    def _start(self) -> None:
        self.last_epoch += 1
        self._scheduler_at(0)._start()
        self._last_lr = self._rates()

    def _rewind(self) -> None:
        # The other schedulers have been rewound once already, and have not started since.
        self.last_epoch -= 1
        self._scheduler_at(0)._rewind()

    def _advance(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        # Comparisons, unlike an index into the list, keep a compiled step to one program.
        for scheduler, start, end in zip(self._schedulers, [0, *self._milestones], [*self._milestones, None]):
            if start <= self.last_epoch and (end is None or self.last_epoch < end):
                if self.last_epoch == start:
                    scheduler._advance(0)
                else:
                    scheduler.step()
        self._last_lr = self._rates()
