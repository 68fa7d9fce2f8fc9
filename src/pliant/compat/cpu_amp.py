"""`pliant.cpu.amp`: the older spelling of `pliant.amp`, in which the device is implied."""

from __future__ import annotations

import functools

from pliant.compat import amp
from pliant.core.dtypes import DType

__all__ = ["GradScaler", "autocast"]

GradScaler = functools.partial(amp.GradScaler, "cpu")


class autocast(amp.autocast):
    """`amp.autocast("cpu", ...)`."""

    def __init__(self, enabled: bool = True, dtype: DType | None = None, cache_enabled: bool = True) -> None:
        super().__init__("cpu", dtype, enabled, cache_enabled)
