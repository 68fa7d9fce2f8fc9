"""The names of devices."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from pliant.ops.placement import Device

# What `device=` takes.
DeviceLike: TypeAlias = "Device | str | int | None"
