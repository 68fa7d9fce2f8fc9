"""Turn a list of samples into one batch with the samples' structure."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import pliant
from pliant.core.tensor import Tensor

# Joins the values of one field. It also gets the position or key under which the field stands in a sample.
Join = Callable[[Sequence[Any], object], Tensor]


def _is_text(value: object) -> bool:
    return isinstance(value, str | bytes)


def _rebuilt(model: Any, fields: Iterable[object]) -> Any:
    """Fields in a container like `model`. A plain tuple becomes a list."""
    if isinstance(model, dict | UserDict):
        # The constructor of a subclass may take anything.
        rebuilt = copy.copy(model)
        for key, field in zip(model, fields):
            rebuilt[key] = field
        return rebuilt
    if isinstance(model, Mapping):
        return dict(zip(model, fields))
    return model._make(fields) if hasattr(model, "_make") else list(fields)


def _collate(batch: Sequence[Any], join: Join, field: object = None) -> Any:
    if not len(batch):
        raise ValueError("collate: a batch needs at least one sample")
    first = batch[0]
    if _is_text(first):
        return batch
    if not isinstance(first, Mapping | Sequence):
        return join(batch, field)
    if len(lengths := sorted({len(sample) for sample in batch})) > 1:
        raise RuntimeError(
            f"collate: each element of a batch must be of equal size, but they have sizes {lengths}; make them "
            "tensors and pass collate_fn=jagged_collate"
        )
    if isinstance(first, Mapping):
        columns: Iterable[Any] = ((key, [sample[key] for sample in batch]) for key in first)
    else:
        columns = enumerate(zip(*batch))
    return _rebuilt(first, [_collate(column, join, key if field is None else field) for key, column in columns])


def _as_tensor(value: object) -> Tensor:
    return value if isinstance(value, Tensor) else pliant.tensor(value)


def _stacked(values: Sequence[Any], field: object) -> Tensor:
    first = values[0]
    if isinstance(first, int | float):
        has_floats = any(isinstance(value, float) for value in values)
        return pliant.tensor(list(values), dtype=pliant.float64 if has_floats else None)
    if not isinstance(first, Tensor | np.ndarray | np.generic):
        raise TypeError(
            f"collate: a sample must hold tensors, arrays, numbers, strings, dicts or lists, not a "
            f"{type(first).__name__}; pass a collate_fn of your own"
        )
    if len(shapes := sorted({tuple(value.shape) for value in values})) > 1:
        raise RuntimeError(
            f"collate: cannot stack samples of shapes {shapes[0]} and {shapes[-1]}; if only their lengths differ, "
            "pass collate_fn=jagged_collate"
        )
    return pliant.stack([_as_tensor(value) for value in values])


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack each field of the samples along a new first dimension. Python's floats become float64."""
    return _collate(batch, _stacked)


def jagged_collate(batch: Sequence[Any], *, dense: Collection[int | str] = ()) -> Any:
    """Like `default_collate`, but tensors and arrays become jagged along their first dimension, without padding.

    They do so even when their lengths happen to agree, so that all batches are alike to a compiled step. Numbers and
    0-d tensors are stacked, and so are the fields whose positions or keys in a sample are listed in `dense`.
    """

    def join(values: Sequence[Any], field: object) -> Tensor:
        if field in dense or not getattr(values[0], "ndim", 0):
            return _stacked(values, field)
        return pliant.jagged.from_list([_as_tensor(value) for value in values])

    return _collate(batch, join)


def without_samples(batch: Any) -> Any:
    """A batch of no samples, with the structure, dtypes and other sizes of a collated `batch`."""
    if isinstance(batch, Mapping):
        return _rebuilt(batch, map(without_samples, batch.values()))
    if isinstance(batch, Tensor) or all(map(_is_text, batch)):
        return batch[:0]
    return _rebuilt(batch, map(without_samples, batch))


def default_convert(data: Any) -> Any:
    """One sample, with its NumPy arrays of numbers as tensors."""
    if isinstance(data, np.ndarray | np.generic) and data.dtype.kind not in "OSU":
        return pliant.tensor(data)
    if isinstance(data, Mapping | Sequence) and not _is_text(data):
        return _rebuilt(data, map(default_convert, data.values() if isinstance(data, Mapping) else data))
    return data
