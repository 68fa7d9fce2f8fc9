"""Automatic mixed precision, switched off. Ops always compute in the dtypes of their operands."""

from __future__ import annotations

import contextlib
from typing import Any

from pliant.core.location import warn

__all__ = ["GradScaler", "autocast"]


def _expect_off(name: str, device: Any, enabled: bool) -> None:
    if enabled and str(device).partition(":")[0] == "cpu":
        raise NotImplementedError(
            f"{name}: Pliant has no automatic mixed precision; pass enabled=False, and convert with to() where needed"
        )
    if enabled:
        warn(f"{name} is disabled, because there is no {device} device")


def is_autocast_enabled(device_type: str | None = None) -> bool:
    """False."""
    return False


class autocast(contextlib.nullcontext, contextlib.ContextDecorator):
    """A context or decorator that changes nothing. It must be disabled, or be meant for a device other than the CPU."""

    def __init__(
        self, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        super().__init__()
        _expect_off("autocast", device_type, enabled)


class GradScaler:
    """A scaler whose scale is 1. It must be disabled, or be meant for a device other than the CPU."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        _expect_off("GradScaler", device, enabled)

    def scale(self, outputs: Any) -> Any:
        """`outputs`, unchanged."""
        return outputs

    def unscale_(self, optimizer: Any) -> None:
        """Leave the gradients, which were never scaled."""

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step()`."""
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: Any = None) -> None:
        """Keep the scale."""

    def get_scale(self) -> float:
        """One."""
        return 1.0

    def is_enabled(self) -> bool:
        """False."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """An empty dict."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Ignore a saved scale."""
