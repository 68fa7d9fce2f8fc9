"""A pool of the GPU's memory. Asking the driver takes far longer than a kernel does, and freeing waits for the GPU.

All work runs in order on one stream, so memory may be handed out again while kernels that use it are still queued.
"""

from __future__ import annotations

import collections

from pliant.backends.cuda.driver import Driver, OutOfMemoryError

_SMALLEST = 512
# Sizes change with every batch, so they are rounded up, by an eighth at most, for blocks to be found again.
_CLASS_BITS = 4


class Allocation:
    """`size` bytes at `address`, which go back to their pool when nothing refers to them any more."""

    __slots__ = ("_pool", "address", "size")

    is_foreign = False

    def __init__(self, pool: Pool, address: int, size: int) -> None:
        self._pool, self.address, self.size = pool, address, size

    def __del__(self) -> None:
        if self.size:
            self._pool.take_back(self.address, self.size)


def _capacity(size: int) -> int:
    step = max(1 << max(size.bit_length() - _CLASS_BITS, 0), _SMALLEST)
    return -(-size // step) * step


class Pool:
    """The blocks of one GPU. It takes no lock, since a finalizer may run at any point. List operations are atomic."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._free: collections.defaultdict[int, list[int]] = collections.defaultdict(list)
        # In bytes: what tensors hold and what the driver has given, now and at most.
        self.allocated = self.reserved = self.most_allocated = self.most_reserved = 0

    def allocate(self, size: int) -> Allocation:
        """Fresh bytes that hold no values yet. None are at address 0."""
        if not size:
            return Allocation(self, 0, 0)
        capacity = _capacity(size)
        try:
            address = self._free[capacity].pop()
        except IndexError:
            address = self._reserve(capacity)
        self._driver.recycle(address, size)
        self.allocated += capacity
        self.most_allocated = max(self.most_allocated, self.allocated)
        return Allocation(self, address, size)

    def take_back(self, address: int, size: int) -> None:
        """Keep a block for later."""
        self._driver.recycle(address, 0)
        self.allocated -= _capacity(size)
        self._free[_capacity(size)].append(address)

    def empty(self) -> None:
        """Give the driver every block that is not in use."""
        for capacity, addresses in list(self._free.items()):
            while addresses:
                self._driver.free(addresses.pop())
                self.reserved -= capacity

    def _reserve(self, capacity: int) -> int:
        total = self._driver.properties.total_bytes
        if capacity <= total:
            for _ in range(2):
                try:
                    address = self._driver.allocate(capacity)
                except OutOfMemoryError:
                    self.empty()
                    continue
                self.reserved += capacity
                self.most_reserved = max(self.most_reserved, self.reserved)
                return address
        raise OutOfMemoryError(
            f"cuda: out of memory: cannot allocate {capacity:,} bytes while tensors hold {self.allocated:,} of the "
            f"GPU's {total:,}; use smaller sizes, or drop the tensors that are no longer needed"
        )
