"""`GradScaler`: scales a loss up, so that gradients do not vanish in float16, and the gradients down again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import pliant
from pliant.autograd.engine import possible_grad
from pliant.autograd.grad_mode import no_grad
from pliant.core.devices import has_gpu
from pliant.core.location import warn
from pliant.core.tensor import Tensor
from pliant.optim.optimizer import Optimizer

__all__ = ["GradScaler"]

Losses = TypeVar("Losses")


def exists(device: object) -> bool:
    """Whether a device is the CPU, or a GPU that is available."""
    name = str(device).partition(":")[0]
    return name == "cpu" or (name == "cuda" and has_gpu())


def is_usable(name: str, device: object, enabled: bool) -> bool:
    """`enabled`, unless the device is one that Pliant lacks. That gets a warning."""
    if enabled and not exists(device):
        warn(f"{name} is disabled, because there is no {device} device")
        return False
    return enabled


class GradScaler:
    """Use `scaler.scale(loss).backward()`, `scaler.step(optimizer)` and `scaler.update()` for each batch.

    A step whose gradients overflow is skipped, and the scale shrinks. After `growth_interval` good steps it grows.
    For a device that is not available, as the default "cuda" may be, it warns and scales nothing.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._enabled = is_usable("GradScaler", device, enabled)
        if self._enabled and not backoff_factor < 1 < growth_factor:
            raise AssertionError(
                f"GradScaler: expected backoff_factor < 1 < growth_factor, not {backoff_factor}, {growth_factor}"
            )
        self._growth_factor, self._backoff_factor, self._growth_interval = (
            growth_factor,
            backoff_factor,
            growth_interval,
        )
        self._scale, self._growth_tracker = pliant.tensor(init_scale, dtype=pliant.float32), pliant.tensor(0)
        # Since the last `update`: whether the gradients of each optimizer were finite, and which have stepped.
        self._is_finite: dict[Optimizer, Tensor] = {}
        self._stepped: tuple[Optimizer, ...] = ()

    def scale(self, outputs: Losses) -> Losses:
        """A tensor, or a list or tuple of them, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs * self._scale.clone()  # type: ignore[return-value]
        if not isinstance(outputs, list | tuple):
            raise ValueError(f"GradScaler: expected a tensor, or a list or tuple of them, not {type(outputs).__name__}")
        return type(outputs)(map(self.scale, outputs))

    @no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale now, as for clipping, rather than in `step`."""
        if not self._enabled:
            return
        if optimizer in self._is_finite:
            raise RuntimeError("unscale_: these gradients have been unscaled already; call update() after each step")
        grads = [possible_grad(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        if any(grad is not None and grad.dtype is pliant.float16 for grad in grads):
            raise ValueError("unscale_: float16 gradients would vanish again; keep the parameters in float32")
        is_finite = pliant.tensor(True)
        for grad in grads:
            if grad is not None:
                is_finite = is_finite & grad.div_(self._scale).isfinite().all()
        self._is_finite[optimizer] = is_finite

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> object:
        """Unscale the gradients, and call `optimizer.step` if they are all finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or optimizer in self._stepped:
            raise RuntimeError("GradScaler.step: it takes no closure, and needs update() after each step")
        if optimizer not in self._is_finite:
            self.unscale_(optimizer)
        self._stepped += (optimizer,)
        return optimizer.step(*args, **kwargs) if self._is_finite[optimizer] else None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale to the gradients since the last update, or set it."""
        if self._enabled and new_scale is not None:
            self._scale.copy_(pliant.as_tensor(new_scale).reshape(()))
        elif self._enabled:
            if not self._is_finite:
                raise AssertionError("GradScaler.update: no gradients have been checked; call step(optimizer) first")
            is_finite = pliant.stack(list(self._is_finite.values())).all()
            streak = (self._growth_tracker + 1) * is_finite
            is_due, grown = streak == self._growth_interval, self._scale * self._growth_factor
            kept = grown.where(is_due & grown.isfinite(), self._scale)
            self._scale.copy_(kept.where(is_finite, self._scale * self._backoff_factor))
            self._growth_tracker.copy_(streak * ~is_due)
        self._is_finite, self._stepped = {}, ()

    def get_scale(self) -> float:
        """The present scale."""
        return self._scale.item() if self._enabled else 1.0

    def is_enabled(self) -> bool:
        """Whether it scales."""
        return self._enabled

    def state_dict(self) -> dict[str, float]:
        """The scale, the settings and the count of good steps. It is empty if the scaler is disabled."""
        settings = {name: getattr(self, f"_{name}") for name in ("growth_factor", "backoff_factor", "growth_interval")}
        state = {"scale": self.get_scale(), **settings, "_growth_tracker": self._growth_tracker.item()}
        return state if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, float]) -> None:
        """Restore what `state_dict()` gave. A disabled scaler ignores it."""
        if self._enabled:
            if not state_dict:
                raise RuntimeError("GradScaler: the state is empty, as that of a disabled scaler is; do not load it")
            self._scale.fill_(state_dict["scale"])
            self._growth_tracker.fill_(state_dict["_growth_tracker"])
            for name in ("growth_factor", "backoff_factor", "growth_interval"):
                setattr(self, f"_{name}", state_dict[name])
