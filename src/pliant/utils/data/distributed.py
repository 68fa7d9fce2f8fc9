"""Samplers that give each rank its share of the data."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sized

import pliant
from pliant import distributed
from pliant.utils.data.sampler import Sampler, TokenBudgetBatchSampler

__all__ = ["DistributedSampler", "TokenBalancedBatchSampler"]


class _Shared:
    """An order of samples that is the same on every rank, and this rank's place among them."""

    def __init__(self, num_replicas: int | None, rank: int | None, shuffle: bool, seed: int) -> None:
        self.num_replicas = distributed.get_world_size() if num_replicas is None else num_replicas
        self.rank = distributed.get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"{type(self).__name__}: rank must be from 0 to {self.num_replicas - 1}, not {self.rank}")
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this call every pass has the same."""
        self.epoch = epoch

    def _order(self, count: int) -> list[int]:
        if not self.shuffle:
            return list(range(count))
        return pliant.randperm(count, generator=pliant.Generator().manual_seed(self.seed + self.epoch)).tolist()


class DistributedSampler(_Shared, Sampler[int]):
    """This rank's indices. Every rank gets the same number: a few samples repeat, or with `drop_last` are left out."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__(num_replicas, rank, shuffle, seed)
        self.dataset = dataset
        self.drop_last = drop_last
        self.num_samples = (len(dataset) + (0 if drop_last else self.num_replicas - 1)) // self.num_replicas
        self.total_size = self.num_samples * self.num_replicas

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        order = self._order(len(self.dataset))
        return (order[place % len(order)] for place in range(self.rank, self.total_size, self.num_replicas))


class TokenBalancedBatchSampler(_Shared, Sampler[list[int]]):
    """This rank's part of each batch, with about as many tokens as every other rank's.

    The `lengths` of a whole batch sum to at most `max_tokens`, and batches do not depend on the number of ranks. Each
    sample comes exactly once and every rank takes the same number of steps, so a part may be empty.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        max_tokens: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(num_replicas, rank, shuffle, seed)
        self._batches = TokenBudgetBatchSampler(lengths, max_tokens)

    def __len__(self) -> int:
        return sum(1 for _ in self._whole_batches())

    def __iter__(self) -> Iterator[list[int]]:
        return map(self._own_part, self._whole_batches())

    def _whole_batches(self) -> Iterator[list[int]]:
        return self._batches._grouped(self._order(len(self._batches.lengths)))

    def _own_part(self, batch: list[int]) -> list[int]:
        """Deal the samples, longest first, each to the rank that has the fewest tokens so far."""
        lengths = self._batches.lengths
        loads = [(0, rank) for rank in range(self.num_replicas)]
        own = set()
        for index in sorted(batch, key=lambda index: -lengths[index]):
            tokens, rank = loads[0]
            heapq.heapreplace(loads, (tokens + lengths[index], rank))
            if rank == self.rank:
                own.add(index)
        return [index for index in batch if index in own]
