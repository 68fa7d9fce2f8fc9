"""`DataLoader`: draws samples from a dataset and collates them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic

from pliant.core.location import warn
from pliant.utils.data.collate import default_collate, default_convert, jagged_collate, without_samples
from pliant.utils.data.dataset import IterableDataset, Sample, samples_at
from pliant.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

# These are made from one another, so a later change to one would have no effect.
_FIXED = frozenset(("dataset", "batch_size", "drop_last", "sampler", "batch_sampler"))


def get_worker_info() -> None:
    """`None`, which tells a dataset that it is being read by the main process and should give all its samples."""


class DataLoader(Generic[Sample]):
    """The batches of a dataset. With `batch_size=None` it gives single samples.

    Samples are read in the calling process. `num_workers`, `pin_memory` and the other arguments about workers and
    memory are accepted as speed hints. There is no worker to call `worker_init_fn` in.
    """

    _is_built = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        is_stream = isinstance(dataset, IterableDataset)
        has_order = bool(shuffle) or sampler is not None
        if num_workers < 0 or timeout < 0:
            raise ValueError(f"DataLoader: num_workers and timeout must be 0 or more, not {num_workers} and {timeout}")
        if num_workers and worker_init_fn is not None:
            warn(
                "DataLoader: samples are read in this process, so worker_init_fn is never called; do what the dataset "
                "needs beforehand, and pass num_workers=0"
            )
        if is_stream and (has_order or batch_sampler is not None):
            raise ValueError("DataLoader: an IterableDataset sets its own order; drop shuffle and the samplers")
        if shuffle and sampler is not None:
            raise ValueError("DataLoader: shuffle and sampler both set the order; give only one")
        if batch_sampler is not None and (has_order or batch_size != 1 or drop_last):
            raise ValueError("DataLoader: batch_sampler takes the place of batch_size, shuffle, sampler and drop_last")
        if batch_size is None and drop_last:
            raise ValueError("DataLoader: drop_last needs a batch_size")
        self.dataset = dataset
        self.batch_size = batch_size if batch_sampler is None else None
        self.drop_last = drop_last
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.generator = generator
        if sampler is None and not is_stream:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.sampler = sampler
        if self.batch_size is not None:
            batch_sampler = BatchSampler(dataset if is_stream else sampler, self.batch_size, drop_last)
        self.batch_sampler = batch_sampler
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self._is_built = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and self._is_built:
            raise ValueError(f"DataLoader: {name} cannot be changed once the loader is built; make a new loader")
        super().__setattr__(name, value)

    def _draws(self) -> Any:
        """What to iterate over: indices or lists of them, or for a stream the samples themselves."""
        return next(source for source in (self.batch_sampler, self.sampler, self.dataset) if source is not None)

    def _fetch(self, drawn: Any) -> Any:
        if isinstance(self.dataset, IterableDataset):
            return drawn
        return self.dataset[drawn] if self.batch_sampler is None else samples_at(self.dataset, drawn)

    def _batch(self, drawn: Any) -> Any:
        is_own = getattr(self.collate_fn, "func", self.collate_fn) in (default_collate, jagged_collate)
        if is_own and self.batch_sampler is not None and isinstance(drawn, list) and not drawn:
            # A rank's part of a batch may be empty, and only a sample shows which fields it has.
            return without_samples(self.collate_fn(self._fetch([0])))
        return self.collate_fn(self._fetch(drawn))

    def __iter__(self) -> Iterator[Any]:
        return map(self._batch, self._draws())

    def __len__(self) -> int:
        return len(self._draws())
