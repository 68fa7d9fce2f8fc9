"""Sequences whose length may be symbolic, so that a loop over one can be captured."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

from pliant.capture.rewriting.lists import as_one_run, expand, has_run
from pliant.core.tensor import Tensor
from pliant.graph.region_tracer import CaptureError
from pliant.sizes import is_symbolic, require, sym_ite, sym_max, sym_min


class Steps:
    """`item(0)`, `item(1)` and so on, `count` times or for ever. Python code that iterates over it freezes `count`."""

    def __init__(self, count: Any, item: Callable[[Any], Any]) -> None:
        self.count = count  # may be negative for none at all
        self.item = item

    @property
    def length(self) -> Any:
        """How many items there are."""
        return sym_max(self.count, 0)

    def __len__(self) -> int:
        return int(self.length)

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, itertools.count() if self.count is None else range(self.length))

    def __add__(self, other: Any) -> Any:
        return self.frozen() + (other.frozen() if isinstance(other, Steps) else other)

    def __radd__(self, other: Any) -> Any:
        return other + self.frozen()

    def __reversed__(self) -> StepIterator:
        return StepIterator(self.count, lambda position: self.item(self.count - 1 - position))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._sliced(key)
        require((key >= -self.length) & (key < self.length), "index {} is out of range", key, error=IndexError)
        return self.item(sym_ite(key < 0, key + self.length, key))

    def _sliced(self, key: slice) -> Any:
        if key.step is not None:
            return self.frozen()[key]

        def clamped(bound: Any) -> Any:
            return sym_ite(bound < 0, sym_max(bound + self.length, 0), sym_min(bound, self.length))

        start = 0 if key.start is None else clamped(key.start)
        stop = self.length if key.stop is None else clamped(key.stop)
        return Steps(stop - start, lambda position: self.item(start + position))

    def frozen(self) -> Any:
        """The object that Python itself would have made."""
        return tuple(self)


class Range(Steps):
    """`range(start, stop, step)`."""

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        require(step != 0, "range() arg 3 must not be zero", error=ValueError)
        count = (stop - start + step - sym_ite(step > 0, 1, -1)) // step
        super().__init__(count, lambda position: start + position * step)
        self.start, self.stop, self.step = start, stop, step

    def frozen(self) -> range:
        return range(self.start, self.stop, self.step)


class _Placed:
    """An iterator from which a captured loop may take items that Python would have left."""

    is_lost = False
    sources: Sequence[Any] = ()

    def __iter__(self) -> Any:
        return self

    def refuse_if_lost(self) -> None:
        if self.is_lost:
            raise CaptureError(
                "an iterator is used again after a captured loop, and how many items that took is not known; "
                "loop over a slice instead"
            )


def lose_place(iterable: Any) -> None:
    """Note that it is no longer known how far an iterator has come."""
    if isinstance(iterable, _Placed):
        iterable.is_lost = True
        for source in iterable.sources:
            lose_place(source)


def may_read_ahead(iterable: Any) -> bool:
    """Whether taking more items than Python would is harmless, or at least cannot go unnoticed."""
    return isinstance(iterable, _Placed) or (isinstance(iterable, Sized) and not isinstance(iterable, Iterator))


class CollectionIterator(_Placed):
    """An iterator that takes its items from `sources`, each of which may be read ahead."""

    def __init__(self, iterator: Iterator[Any], sources: Sequence[Any]) -> None:
        self._iterator = iterator
        self.sources = sources

    def __next__(self) -> Any:
        self.refuse_if_lost()
        return next(self._iterator)


class StepIterator(_Placed, Steps):
    """Steps that are used up as they are taken, as those of `zip` and `enumerate` are."""

    def __init__(self, count: Any, item: Callable[[Any], Any]) -> None:
        super().__init__(count, lambda position: item(self._taken + position))
        self._taken = 0

    def __next__(self) -> Any:
        self.refuse_if_lost()
        if self.count is not None and not self.count > 0:
            raise StopIteration
        item = self.item(0)
        self.skip(1)
        return item

    def skip(self, count: Any) -> None:
        """Go past some steps."""
        self._taken += count
        self.count = None if self.count is None else self.count - count

    def frozen(self) -> Any:
        return self


def as_steps(iterable: Any) -> Steps | None:
    """`iterable` as steps, if any of its items can be had from a symbolic position."""
    if isinstance(iterable, _Placed):
        iterable.refuse_if_lost()
    if isinstance(iterable, Steps):
        return iterable
    if isinstance(iterable, range):
        return Range(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, Tensor) and iterable.ndim:
        return Steps(iterable.shape[0], iterable.__getitem__)
    if has_run(iterable):
        run = as_one_run(iterable)
        return Steps(run.count, run.item) if run is not None else as_steps(expand(iterable))
    return None


def is_open_ended(steps: Steps | None) -> bool:
    """Whether Python cannot tell how many steps there are."""
    return steps is not None and (steps.count is None or is_symbolic(steps.count))
