"""`DataLoader`: draws samples from a dataset and collates them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic

import pliant
from pliant.ops.making.generators import Generator
from pliant.utils.data.collate import default_collate, default_convert
from pliant.utils.data.dataset import IterableDataset, Sample
from pliant.utils.data.fetching import Fetcher
from pliant.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    from pliant.utils.data.workers import WorkerBatches

# These are made from one another, so a later change to one would have no effect.
_FIXED = frozenset(("dataset", "batch_size", "drop_last", "sampler", "batch_sampler", "persistent_workers"))


class DataLoader(Generic[Sample]):
    """The batches of a dataset. With `batch_size=None` it gives single samples.

    With `num_workers`, that many processes make the batches, each `prefetch_factor` ahead. Each seeds Pliant, NumPy and
    `random` afresh, and then calls `worker_init_fn` with its number. `pin_memory` is a speed hint for GPUs.
    """

    _workers: WorkerBatches | None = None
    _is_built = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[object] | None = None,
        batch_sampler: Iterable[object] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[..., object] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: Generator | None = None,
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
        if not num_workers and (prefetch_factor is not None or persistent_workers or multiprocessing_context):
            raise ValueError("DataLoader: prefetch_factor, persistent_workers and a context need num_workers above 0")
        if prefetch_factor is not None and prefetch_factor < 1:
            raise ValueError(f"DataLoader: prefetch_factor must be 1 or more, not {prefetch_factor}")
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
        self.multiprocessing_context = multiprocessing_context
        self.generator = generator
        self.prefetch_factor = (prefetch_factor or 2) if num_workers else None
        self.persistent_workers = persistent_workers
        self.pin_memory_device = pin_memory_device
        self.in_order = in_order
        if sampler is None and not is_stream:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.sampler = sampler
        if self.batch_size is not None:
            batch_sampler = BatchSampler(dataset if sampler is None else sampler, self.batch_size, drop_last)
        self.batch_sampler = batch_sampler
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self._is_built = True

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and self._is_built:
            raise ValueError(f"DataLoader: {name} cannot be changed once the loader is built; make a new loader")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_workers": None}

    def _fetcher(self) -> Fetcher:
        source = next(each for each in (self.batch_sampler, self.sampler, self.dataset) if each is not None)
        return Fetcher(self.dataset, source, self.collate_fn, self.batch_sampler is not None)

    def __iter__(self) -> Iterator[Any]:
        # It is drawn with or without workers, so that their number does not change what is drawn next.
        base_seed = int(pliant.randint(2**63 - 2**32, (), generator=self.generator, device="cpu"))
        if not self.num_workers:
            return _OwnBatches(self._fetcher())
        if self._workers is not None and self._workers.is_running:
            return self._workers.restart()
        # Few programs need these, and they are slow to import.
        import multiprocessing

        from pliant.utils.data.workers import Settings, WorkerBatches

        context = self.multiprocessing_context
        settings = Settings(
            self.num_workers,
            multiprocessing.get_context(context) if context is None or isinstance(context, str) else context,
            self.worker_init_fn,
            self.prefetch_factor or 2,
            self.timeout,
            self.in_order,
            self.persistent_workers,
        )
        batches = WorkerBatches(self._fetcher(), settings, base_seed)
        self._workers = batches if self.persistent_workers else None
        return batches

    def __len__(self) -> int:
        return len(self._fetcher().source)  # type: ignore[arg-type]


class _OwnBatches(Iterator[object]):
    """The batches of an epoch, made in this process as they are asked for."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher, self._draws = fetcher, iter(fetcher.source)

    def __next__(self) -> object:
        return self._fetcher(next(self._draws))

    def __len__(self) -> int:
        return len(self._fetcher.source)  # type: ignore[arg-type]
