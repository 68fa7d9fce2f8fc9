"""`LRScheduler`: the count of steps, and the way in which rates reach the optimizer."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from pliant.core.tensor import Tensor
from pliant.optim.optimizer import Optimizer


class LRScheduler:
    """The base of all schedulers. A subclass defines `get_lr`, from `last_epoch` and `base_lrs`.

    A `last_epoch` other than -1 resumes a schedule, on an optimizer whose state has been loaded.
    """

    last_epoch: Any
    _step_count: int

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for group, rate in zip(optimizer.param_groups, self._rates()):
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f"{type(self).__name__}: last_epoch={last_epoch} resumes a schedule, but the optimizer has no "
                    "'initial_lr'; load its state first"
                )
            group.setdefault("initial_lr", rate)
        self.base_lrs = [float(group["initial_lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._start()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: expected an Optimizer, not a {type(optimizer).__name__}")
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _start(self) -> None:
        """Take the step that sets the first rates."""
        self._step_count = 0
        self.step()

    def _rewind(self) -> None:
        """Take back the count of that step, so that `_start` can be called again."""
        self.last_epoch -= 1

    def _rates(self) -> list[float]:
        """The optimizer's present rates."""
        rates = (group["lr"] for group in self.optimizer.param_groups)
        return [1.0 * (rate.item() if isinstance(rate, Tensor) else rate) for rate in rates]

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate if isinstance(rate, Tensor) else 1.0 * rate
        self._last_lr = self._rates()

    def _per_group(self, name: str, value: Any) -> list[Any]:
        """A setting that was given once for all parameter groups, or for each."""
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        if len(values) != count:
            raise ValueError(f"{type(self).__name__}: {name} has {len(values)} values for {count} parameter groups")
        return values

    def _expect(self, condition: bool, message: str) -> None:
        if not condition:
            raise ValueError(f"{type(self).__name__}: {message}")

    def get_lr(self) -> list[float]:
        """Compute each group's rate for `last_epoch`. Only `step` should call this; see `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method; define one")

    def _get_closed_form_lr(self) -> list[float]:
        """Like `get_lr`, without relying on the rates of the epoch before."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        """Each group's rate, as the last step set it."""
        return self._last_lr

    def step(self, epoch: float | None = None) -> None:
        """Move on to the next epoch, or jump to `epoch`."""
        self._advance(epoch)

    def _advance(self, epoch: Any = None) -> None:
        """What a step does."""
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def state_dict(self) -> dict[str, Any]:
        """The attributes, without the optimizer and without functions."""
        kept = {name: value for name, value in vars(self).items() if name != "optimizer" and not callable(value)}
        return {name: copy.copy(value) for name, value in kept.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict()` gave. The present rates are part of the optimizer's state, not of this."""
        for name, value in state_dict.items():
            setattr(self, name, copy.copy(value))
