"""The guards that can be written only when a trace has ended."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from pliant.capture.boundary.source import Miss, as_tuple
from pliant.capture.log.places import base_of, namespace_of
from pliant.capture.log.records import Layer, Record

if TYPE_CHECKING:
    from pliant.capture.log.heap import Heap


def add_last_guards(heap: Heap) -> None:
    """Guard the names that were looked for in vain, and that objects which were distinct still are."""
    source = heap.source
    inputs = heap.paths.tracer.tensors.values()
    miss = Miss("Python uses a NumPy array that shares memory with one of its tensors", needs_eager=True)
    for arrays, only_written in ((heap.arrays_read, True), (heap.arrays_written, False)):
        tensors = as_tuple(f"{known.name}._data" for known in inputs if known.is_target or not only_written)
        for array in arrays if tensors != "()" else ():
            source.guard(source.call(_is_apart, array.name, tensors), miss)
    for record, names in heap.absent.items():
        owner = record.origin.example
        entries = namespace_of(owner) if isinstance(owner, type) else cast("dict[str, object]", owner)
        start, keys = len(source.lines), source.constant(entries.keys())
        label = record.origin.label.rstrip(".") or "the module"
        miss = Miss(f"{label} now defines one of {', '.join(names[:8])}")
        source.guard(f"{keys}.isdisjoint({source.constant(tuple(names))})", miss)
        for name in names:
            heap.paths.lookups.entry(start, source.constant(entries), entries, heap.item(name), None)
    for group in _possible_aliases(heap):
        names = [record.origin.name for record in group]
        if len(names) > 1 and not all(map(source.is_constant, names)):
            distinct = f"len({{{', '.join(f'id({name})' for name in names)}}}) == {len(names)}"
            miss = Miss(f"two {type(group[0].origin.example).__name__}s that were distinct are now the same one")
            source.guard(f"{names[0]} is not {names[1]}" if len(names) == 2 else distinct, miss)


def _possible_aliases(heap: Heap) -> Iterator[list[Record]]:
    """Groups of objects for which the trace would have gone otherwise if two of them had been one."""
    families = collections.defaultdict(list)
    for record in heap.records.values():
        families[type(record.origin.example)].append(record)
    for family in families.values():
        yield [record for record in family if record.is_key]
        if not (writers := [record for record in family if record.written]):
            continue
        places = {place for record in writers for place in record.written}
        is_reshaped = Layer.CLEARED in places or any(getattr(place, "is_run_time", False) for place in places)
        is_indexed = base_of(family[0].origin.example) in (list, collections.deque)
        readers = [
            record
            for record in family
            if record.is_read_whole or (record.loaded and (is_reshaped or is_indexed)) or places & record.loaded.keys()
        ]
        if readers:
            yield list(dict.fromkeys((*readers, *writers)))


def _is_apart(array: np.ndarray, others: tuple[np.ndarray, ...]) -> bool:
    return not any(np.may_share_memory(array, other) for other in others)
