"""From what a sampler draws to a batch, in whichever process reads the dataset."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self

import pliant
from pliant.core.tensor import Tensor
from pliant.utils.data.collate import default_collate, jagged_collate, without_samples
from pliant.utils.data.dataset import IterableDataset, Subset, TensorDataset, samples_at


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """Which worker this is, of how many, with its seed and its own copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker of a `DataLoader`, which one it is, so that a stream can give just its share. Elsewhere `None`."""
    return _worker_info


def become_worker(info: WorkerInfo) -> None:
    """Make `get_worker_info` give `info` in this process."""
    global _worker_info
    _worker_info = info


def _rows_at_once(dataset: object, indices: object) -> list[Tensor] | None:
    """The default batch of a plain `TensorDataset`, or of a `Subset` of one, by one gather from each tensor."""
    if type(indices) is not list or not all(type(index) is int for index in indices):
        return None
    if type(dataset) is Subset:
        return _rows_at_once(dataset.dataset, [dataset.indices[index] for index in indices])
    if type(dataset) is not TensorDataset or any(tensor._is_wrapper for tensor in dataset.tensors):
        return None
    rows = pliant.tensor(indices, device="cpu")
    return [tensor[rows] for tensor in dataset.tensors]


@dataclasses.dataclass(frozen=True)
class Fetcher:
    """Call it with an item of `source` to get a batch."""

    dataset: Any
    # Indices or lists of them, or for a stream the samples themselves or lists of those.
    source: Iterable[object]
    collate: Callable[..., object]
    is_batched: bool

    @property
    def is_stream(self) -> bool:
        """Whether the dataset sets its own order."""
        return isinstance(self.dataset, IterableDataset)

    def for_worker(self) -> Self:
        """Without the sampler, which stays with the loader and need not be picklable."""
        return self if self.is_stream else dataclasses.replace(self, source=())

    def __call__(self, drawn: Any) -> object:
        if self.is_stream:
            return self.collate(drawn)
        if not self.is_batched:
            return self.collate(self.dataset[drawn])
        is_own = getattr(self.collate, "func", self.collate) in (default_collate, jagged_collate)
        if is_own and isinstance(drawn, list) and not drawn:
            # A rank's part of a batch may be empty, and only a sample shows which fields it has.
            return without_samples(self([0]))
        if self.collate is default_collate and (batch := _rows_at_once(self.dataset, drawn)) is not None:
            return batch
        return self.collate(samples_at(self.dataset, drawn))
