"""The order in which samples are drawn, and how they are grouped into batches."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import pliant
from pliant.core.tensor import Tensor
from pliant.ops.making.generators import Generator

Drawn = TypeVar("Drawn", covariant=True)


def _positive(op: str, name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) <= 0:
        raise ValueError(f"{op}: {name} must be a positive integer, not {value!r}")
    return int(value)


def _flag(op: str, name: str, value: object, error: type[Exception] = ValueError) -> bool:
    """A flag that stands next to a count, and so is easily given that count by mistake."""
    if not isinstance(value, bool):
        raise error(f"{op}: {name} must be True or False, not {value!r}")
    return value


class Sampler(Generic[Drawn]):
    """Gives indices into a dataset, or lists of them. A subclass defines `__iter__`, and usually `__len__`."""

    def __iter__(self) -> Iterator[Drawn]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__ method; define one")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Indices in a fresh random order. Without `replacement`, none repeats until all have come."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source = data_source
        self.replacement = _flag("RandomSampler", "replacement", replacement, TypeError)
        self.generator = generator
        self._num_samples = num_samples
        _positive("RandomSampler", "the length of the data", len(data_source))
        _positive("RandomSampler", "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        """How many indices one pass gives."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size, count = len(self.data_source), self.num_samples
        if self.replacement:
            yield from pliant.randint(0, size, (count,), generator=self.generator).tolist()
        else:
            for start in range(0, count, size):
                yield from pliant.randperm(size, generator=self.generator).tolist()[: count - start]

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a fresh random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices = indices
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[place] for place in pliant.randperm(len(self), generator=self.generator).tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn with a probability in proportion to its weight."""

    def __init__(
        self,
        weights: Tensor | Sequence[float],
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        self.weights = pliant.tensor(weights, dtype=pliant.float64)
        if self.weights.ndim != 1:
            raise ValueError(
                f"WeightedRandomSampler: weights must be a vector, not of shape {tuple(self.weights.shape)}"
            )
        self.num_samples = _positive("WeightedRandomSampler", "num_samples", num_samples)
        self.replacement = _flag("WeightedRandomSampler", "replacement", replacement)
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        return iter(self.weights.multinomial(self.num_samples, self.replacement, generator=self.generator).tolist())

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Groups what `sampler` gives into lists of `batch_size`. The last may be shorter, unless it is dropped."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = _positive("BatchSampler", "batch_size", batch_size)
        self.drop_last = _flag("BatchSampler", "drop_last", drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        drawn = iter(self.sampler)
        while batch := list(itertools.islice(drawn, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + bool(rest and not self.drop_last)


class TokenBudgetBatchSampler(Sampler[list[int]]):
    """Groups the indices that `sampler` gives into batches whose `lengths` sum to at most `max_tokens`.

    A jagged batch costs the sum of its lengths, so such batches take about equal time and memory, with no need to sort
    the samples by length. Without a `sampler` the order is the dataset's. The number of batches depends on the order,
    so this sampler has no `len`.
    """

    def __init__(self, lengths: Iterable[int], max_tokens: int, *, sampler: Iterable[int] | None = None) -> None:
        self.lengths = [int(length) for length in lengths]
        self.max_tokens = _positive("TokenBudgetBatchSampler", "max_tokens", max_tokens)
        self.sampler = SequentialSampler(self.lengths) if sampler is None else sampler
        for index, length in enumerate(self.lengths):
            if not 0 <= length <= max_tokens:
                raise ValueError(
                    f"TokenBudgetBatchSampler: sample {index} has length {length}, which is not between 0 and "
                    f"max_tokens ({max_tokens}); shorten it, or raise the budget"
                )

    def __iter__(self) -> Iterator[list[int]]:
        return self._grouped(self.sampler)

    def _grouped(self, order: Iterable[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        tokens = 0
        for index in order:
            if tokens + self.lengths[index] > self.max_tokens:
                yield batch
                batch, tokens = [], 0
            batch.append(index)
            tokens += self.lengths[index]
        if batch:
            yield batch
