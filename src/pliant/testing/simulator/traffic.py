"""Count the memory transactions of a launch, as the hardware would make them for each warp's instruction."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from pliant.testing.simulator.memory import Region

SECTOR_BYTES, _BANKS, _BANK_BYTES = 32, 32, 4
_GROUP_SHIFT = 40


@dataclass
class Traffic:
    """What one launch moved."""

    # The 32-byte sectors of global memory that warps asked for. No cache is modelled.
    sectors: int = 0
    # How many they would have asked for, had the bytes of each request been side by side.
    ideal_sectors: int = 0
    # The distinct bytes read and the distinct bytes written, in sectors: what a perfect cache would move.
    needed_sectors: int = 0
    # The passes through the banks of shared memory, and how many there would be without conflicts.
    bank_passes: int = 0
    ideal_bank_passes: int = 0
    _touched: dict[tuple[Region, bool], np.ndarray] = field(default_factory=dict, repr=False)

    def count(self, region: Region, threads: np.ndarray, indices: np.ndarray, width: int, is_store: bool) -> None:
        """Count accesses of `width` bytes, at `indices` in units of that."""
        if region.space == "global":
            requests = np.unique((threads >> 5) << _GROUP_SHIFT | indices * width)
            self.sectors += len(np.unique(requests // SECTOR_BYTES))
            self.ideal_sectors += int((-(-np.bincount(requests >> _GROUP_SHIFT) * width // SECTOR_BYTES)).sum())
            if (region, is_store) not in self._touched:
                self._touched[region, is_store] = np.zeros(region.stride, bool)
            self._touched[region, is_store].reshape(-1, width)[indices] = True
        elif region.space == "shared":
            # Wide accesses are served a half or a quarter of a warp at a time, and then stand for their first bank.
            unit = max(width, _BANK_BYTES)
            lanes = _BANKS * _BANK_BYTES // unit
            requests = np.unique((threads // lanes) << _GROUP_SHIFT | indices * width // unit)
            slots = (requests >> _GROUP_SHIFT) * lanes + requests % lanes
            passes = np.bincount(slots, minlength=(int(slots.max()) // lanes + 1) * lanes).reshape(-1, lanes).max(1)
            self.bank_passes += int(passes.sum())
            self.ideal_bank_passes += int(np.count_nonzero(passes))

    def finish(self) -> None:
        """End the launch."""
        self.needed_sectors = sum(
            -(-int(np.count_nonzero(bytes_)) // SECTOR_BYTES) for bytes_ in self._touched.values()
        )
        self._touched = {}
