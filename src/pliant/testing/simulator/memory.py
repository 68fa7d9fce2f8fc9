"""Simulated memory. Each allocation or variable is a region, far from any other, so that an overrun hits nothing."""

from __future__ import annotations

import numpy as np

from pliant.testing.simulator.faults import Fault
from pliant.testing.simulator.races import History, Use

# Shared and local variables and parameters have addresses of 32 bits.
NEAR_SPACING, FAR_SPACING = 1 << 20, 1 << 36
_WIDEST_ACCESS = 16


def base_of(address: int) -> int:
    """The address of the region that `address` is in or nearest to, if there is a region."""
    spacing = NEAR_SPACING if address < 1 << 32 else FAR_SPACING
    return (address + spacing // 2) // spacing * spacing


class Region:
    """`size` bytes, and which of them hold no value yet. Each block or thread may have a copy of its own."""

    def __init__(self, name: str, space: str, size: int, copies: int = 1) -> None:
        self.name, self.space = name, space
        self.size = self.capacity = size
        self.stride = -(-size // _WIDEST_ACCESS) * _WIDEST_ACCESS
        self.data = np.zeros(self.stride * copies, np.uint8)
        self.unset = np.ones(self.stride * copies, np.uint8)
        # Set only if no byte is unset, which saves looking.
        self.is_full = False
        self.histories: dict[Use, History] = {}
        self._views: dict[tuple[np.dtype, int], tuple[np.ndarray, np.ndarray]] = {}

    def __str__(self) -> str:
        return f"{self.name} ({self.size} bytes of {self.space} memory)"

    def views(self, dtype: np.dtype, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The data and the marks of unset bytes, as rows of `count` elements."""
        key = (dtype, count)
        if key not in self._views:
            self._views[key] = self.data.view(dtype).reshape(-1, count), self.unset.view(dtype).reshape(-1, count)
        return self._views[key]

    def write(self, offset: int, data: np.ndarray) -> None:
        """Set bytes, as the host does."""
        self.data[offset : offset + len(data)] = data
        self.unset[offset : offset + len(data)] = 0
        self.is_full |= len(data) == self.size

    def forget(self, size: int) -> None:
        """Become a fresh region of `size` bytes."""
        self.size, self.is_full = size, False
        self.unset[:size] = 1

    def settle(self) -> None:
        """End a launch, which orders all accesses so far before all later ones."""
        self.histories = {}
        self.is_full = self.is_full or not np.count_nonzero(self.unset[: self.size])


class Heap:
    """The global memory. An address is never used twice, so that a use after `free` shows."""

    def __init__(self, total_bytes: int) -> None:
        self.regions: dict[int, Region] = {}
        self.free_bytes = total_bytes
        self._count = 0

    def allocate(self, size: int, name: str = "", space: str = "global") -> int:
        """The address of a new region."""
        self._count += 1
        self.regions[self._count * FAR_SPACING] = Region(name or f"allocation {self._count}", space, size)
        self.free_bytes -= size
        return self._count * FAR_SPACING

    def whole(self, address: int) -> Region:
        """The region that starts at `address`."""
        if address not in self.regions:
            raise Fault("misuse", f"{address:#x} is not the address of a live allocation")
        return self.regions[address]

    def free(self, address: int) -> None:
        """Drop a region."""
        self.free_bytes += self.whole(address).capacity
        del self.regions[address]

    def span(self, address: int, size: int) -> tuple[Region, slice]:
        """Where the bytes of a copy lie."""
        base = base_of(address)
        region, offset = self.regions.get(base), address - base
        if region is None:
            raise Fault("out of bounds", f"a copy of {size} bytes at {address:#x}, which is in no live allocation")
        if offset < 0 or offset + size > region.size:
            raise Fault("out of bounds", f"a copy of {size} bytes at offset {offset} of {region}")
        return region, slice(offset, offset + size)
