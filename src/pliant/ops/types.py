"""The types of arguments that many ops share. As at run time, a symbolic number passes for an `int` or a `float`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from pliant.core.dtypes import DType

if TYPE_CHECKING:
    from pliant.ops.placement import Device

DTypeLike = DType | type | None
DeviceLike: TypeAlias = "Device | str | int | None"
# An entry of `*size`: the sizes come one by one, or as one sequence.
Sizes = int | Sequence[int]
