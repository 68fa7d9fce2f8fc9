"""`pliant.cuda.amp`: the older spelling of `pliant.amp`, in which the device is implied."""

from __future__ import annotations

import functools
from types import ModuleType

from pliant._aliases import aliased_submodule
from pliant.compat import amp
from pliant.core.dtypes import DType

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

custom_fwd, custom_bwd = (functools.partial(each, device_type="cuda") for each in (amp.custom_fwd, amp.custom_bwd))

# The import system looks for `cuda.amp.autocast_mode` only in something that has a path.
__path__: list[str] = []


def __getattr__(name: str) -> ModuleType:
    return aliased_submodule("pliant.cuda.amp", name)


class autocast(amp.autocast):
    """`amp.autocast("cuda", ...)`."""

    def __init__(self, enabled: bool = True, dtype: DType | None = None, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    """`amp.GradScaler("cuda", ...)`."""

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__("cuda", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
