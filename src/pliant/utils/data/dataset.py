"""Collections of samples, and ways to join and divide them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import pliant
from pliant.core.tensor import Tensor
from pliant.ops.making.generators import Generator

Sample = TypeVar("Sample", covariant=True)


class Indexed(Protocol[Sample]):
    """What serves as a dataset: anything with a length and a sample at each position."""

    def __getitem__(self, index: Any, /) -> Sample: ...

    def __len__(self) -> int: ...


class Dataset(Generic[Sample]):
    """Samples that are found by index. A subclass defines `__getitem__`, and usually `__len__`."""

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} has no __getitem__ method; define one")

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample], Iterable[Sample]):
    """Samples that arrive as a stream. A subclass defines `__iter__`."""

    def __add__(self, other: Any) -> Dataset[Sample]:
        return ChainDataset([self, other])


def samples_at(dataset: Any, indices: Iterable[object]) -> Sequence[Any]:
    """Several samples. A dataset that can read them at once has a `__getitems__` method."""
    read_all = getattr(dataset, "__getitems__", None)
    return read_all(indices) if read_all else [dataset[index] for index in indices]


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample `i` is the tuple of row `i` of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        lengths = [len(tensor) for tensor in tensors]
        if len(set(lengths)) != 1:
            raise AssertionError(f"TensorDataset: size mismatch; the tensors must have one length, not {lengths}")
        self.tensors = tensors

    def __getitem__(self, index: object) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Sample]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Indexed[Sample], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: Any) -> Sample:
        return self.dataset[[self.indices[each] for each in index] if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Sample]:
        if type(self).__getitem__ is not Subset.__getitem__:
            # A subclass changes each sample, which reading past it would skip.
            return [self[index] for index in indices]
        return samples_at(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


class StackDataset(Dataset[tuple[object, ...] | dict[str, object]]):
    """Datasets of one length, side by side. A sample is a tuple, or a dict if they are given by keyword."""

    def __init__(self, *args: Indexed[object], **kwargs: Indexed[object]) -> None:
        lengths = {len(dataset) for dataset in (*args, *kwargs.values())}
        if bool(args) == bool(kwargs) or len(lengths) != 1:
            raise ValueError(f"StackDataset: give datasets of one length, by position or by keyword; got {lengths}")
        self.datasets, (self._length,) = args or kwargs, lengths

    def __getitem__(self, index: int) -> tuple[object, ...] | dict[str, object]:
        if isinstance(self.datasets, dict):
            return {name: dataset[index] for name, dataset in self.datasets.items()}
        return tuple(dataset[index] for dataset in self.datasets)

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[Sample]):
    """Several datasets, end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise AssertionError("ConcatDataset: expected one or more indexed datasets; use ChainDataset for streams")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Sample:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: index {index} is out of range for {len(self)} samples")
        position = int(index) % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, position)
        return self.datasets[part][position - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Sample]):
    """Several streams, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def random_split(
    dataset: Indexed[Sample], lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Sample]]:
    """Divide a dataset at random. `lengths` are counts that sum to its length, or fractions that sum to 1."""
    total = len(dataset)
    counts: list[Any] = list(lengths)
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * fraction) for fraction in lengths]
        for spare in range(total - sum(counts)):
            counts[spare % len(counts)] += 1
    if sum(counts) != total or any(count < 0 or count % 1 for count in counts):
        raise ValueError(f"random_split: lengths must be counts that sum to {total} or fractions of 1, not {lengths}")
    order = iter(pliant.randperm(total, generator=generator).tolist())
    return [Subset(dataset, list(itertools.islice(order, int(count)))) for count in counts]
