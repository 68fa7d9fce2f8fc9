"""Built-in functions that call back into Python, written in Python so that the interpreter can follow them."""

from __future__ import annotations

import builtins
import collections
import copyreg
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Function = TypeVar("_Function", bound=Callable[..., object])

# What the interpreter follows in place of each of these.
REPLACEMENTS: dict[object, Callable[..., object]] = {}
_UNSET: Any = ...


def _replaces(*originals: object) -> Callable[[_Function], _Function]:
    def register(replacement: _Function) -> _Function:
        REPLACEMENTS.update(dict.fromkeys(originals, replacement))
        return replacement

    return register


def invoke(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """The outermost frame of a trace."""
    return function(*args, **kwargs)


def feed(iterable: Iterable[_Item], consume: Callable[[_Item], object]) -> None:
    """Call `consume` on each item. Its model runs a generator's loops without suspending, so that they are captured."""
    for item in iterable:
        consume(item)


# Statements


def spread(target: dict[object, object], mapping: Mapping[object, object]) -> None:
    """`**mapping` in a dict display."""
    for key in mapping.keys():  # noqa: SIM118
        target[key] = mapping[key]


def merge_keywords(target: dict[str, object], mapping: Mapping[str, object]) -> None:
    """`**mapping` in a call."""
    for key in mapping.keys():  # noqa: SIM118
        if key in target or not isinstance(key, str):
            raise TypeError(f"got multiple values for keyword argument {key!r}, or it is not a string")
        target[key] = mapping[key]


def import_from(module: Any, name: str) -> object:
    """`from module import name`."""
    if hasattr(module, name):
        return getattr(module, name)
    if (submodule := sys.modules.get(f"{module.__name__}.{name}")) is None:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}")
    return submodule


def is_mapping(subject: object) -> bool:
    """Whether a mapping pattern applies."""
    return isinstance(subject, Mapping)


def is_sequence(subject: object) -> bool:
    """Whether a sequence pattern applies."""
    return isinstance(subject, Sequence) and not isinstance(subject, (str, bytes, bytearray))


def match_keys(subject: Mapping[object, object], keys: tuple[object, ...]) -> tuple[object, ...] | None:
    """The values for a mapping pattern."""
    return tuple([subject[key] for key in keys]) if all(key in subject for key in keys) else None


def match_class(subject: object, kind: Any, names: tuple[str, ...], count: int) -> tuple[object, ...] | None:
    """The values for a class pattern with `count` positional parts."""
    if not isinstance(subject, kind):
        return None
    if count == 1 and not hasattr(kind, "__match_args__") and issubclass(kind, _MATCH_THEMSELVES):
        values = [subject]
    else:
        values, names = [], (*[kind.__match_args__[position] for position in range(count)], *names)
    for name in names:
        if not hasattr(subject, name):
            return None
        values.append(getattr(subject, name))
    return tuple(values)


_MATCH_THEMSELVES = (bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


# Iteration


def indexed(sequence: Sequence[_Item]) -> Iterator[_Item]:
    """`iter` of something that has only `__getitem__`."""
    for position in itertools.count():
        try:
            item = sequence[position]
        except IndexError:
            return
        yield item


def backwards(sequence: Sequence[_Item]) -> Iterator[_Item]:
    """`reversed` of something that has only `__getitem__` and `__len__`."""
    return (sequence[position] for position in range(len(sequence) - 1, -1, -1))


def enumerated(iterator: Iterator[_Item], position: int) -> Iterator[tuple[int, _Item]]:
    """`enumerate`."""
    for item in iterator:
        yield position, item
        position += 1


def zipped(iterators: tuple[Iterator[object], ...], strict: bool) -> Iterator[tuple[object, ...]]:
    """`zip`."""
    while iterators:
        row: list[object] = []
        for iterator in iterators:
            if (item := next(iterator, _UNSET)) is _UNSET:
                if strict and (row or any(next(other, _UNSET) is not _UNSET for other in iterators[1:])):
                    raise ValueError("zip() arguments differ in length")
                return
            row.append(item)
        yield tuple(row)


@_replaces(map)
def _map(function: Callable[..., _Item], *iterables: Iterable[object]) -> Iterator[_Item]:
    if len(iterables) == 1:
        return (function(item) for item in iterables[0])
    return (function(*row) for row in zip(*iterables))


@_replaces(filter)
def _filter(function: Callable[[_Item], object] | None, iterable: Iterable[_Item]) -> Iterator[_Item]:
    return (item for item in iterable if (item if function is None else function(item)))


@_replaces(itertools.starmap)
def _starmap(function: Callable[..., _Item], iterable: Iterable[Iterable[object]]) -> Iterator[_Item]:
    return (function(*row) for row in iterable)


@_replaces(itertools.chain)
def _chain(*iterables: Iterable[_Item]) -> Iterator[_Item]:
    return (item for iterable in iterables for item in iterable)


@_replaces(vars(itertools.chain)["from_iterable"])
def _flatten(kind: type, iterables: Iterable[Iterable[_Item]]) -> Iterator[_Item]:
    return (item for iterable in iterables for item in iterable)


@_replaces(itertools.repeat)
def _repeat(item: _Item, times: int | None = None) -> Iterator[_Item]:
    return (item for _ in (itertools.count() if times is None else range(times)))


@_replaces(itertools.compress)
def _compress(data: Iterable[_Item], selectors: Iterable[object]) -> Iterator[_Item]:
    return (item for item, is_kept in zip(data, selectors) if is_kept)


@_replaces(itertools.islice)
def _islice(iterable: Iterable[_Item], *limits: int | None) -> Iterator[_Item]:
    wanted = slice(*limits)
    start, step = wanted.start or 0, wanted.step or 1
    if min(start, step - 1, wanted.stop or 0) < 0:
        raise ValueError("indices for islice() must be None or integers that are not negative")
    positions = itertools.count() if wanted.stop is None else range(max(wanted.stop, start))
    return (item for position, item in zip(positions, iterable) if position >= start and not (position - start) % step)


@_replaces(itertools.pairwise)
def _pairwise(iterable: Iterable[_Item]) -> Iterator[tuple[_Item, _Item]]:
    previous = _UNSET
    for item in iterable:
        if previous is not _UNSET:
            yield previous, item
        previous = item


@_replaces(itertools.accumulate)
def _accumulate(iterable: Iterable[Any], func: Any = None, *, initial: Any = None) -> Iterator[object]:
    total = _UNSET if initial is None else initial
    if initial is not None:
        yield total
    for item in iterable:
        total = item if total is _UNSET else total + item if func is None else func(total, item)
        yield total


@_replaces(itertools.cycle)
def _cycle(iterable: Iterable[_Item]) -> Iterator[_Item]:
    seen = []
    for item in iterable:
        seen.append(item)
        yield item
    while seen:
        yield from seen


@_replaces(itertools.zip_longest)
def _zip_longest(*iterables: Iterable[object], fillvalue: object = None) -> Iterator[tuple[object, ...]]:
    iterators = [iter(iterable) for iterable in iterables]
    while True:
        row = [next(iterator, _UNSET) for iterator in iterators]
        if all(item is _UNSET for item in row):
            return
        yield tuple([fillvalue if item is _UNSET else item for item in row])


@_replaces(itertools.takewhile)
def _takewhile(predicate: Callable[[_Item], object], iterable: Iterable[_Item]) -> Iterator[_Item]:
    for item in iterable:
        if not predicate(item):
            return
        yield item


# Reductions


@_replaces(builtins.any)
def _any(iterable: Iterable[object]) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@_replaces(builtins.all)
def _all(iterable: Iterable[object]) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


@_replaces(functools.reduce)
def fold(function: Callable[[Any, Any], object], iterable: Iterable[object], total: object = _UNSET) -> object:
    """`functools.reduce`."""
    if total is _UNSET:
        total = next(iterable := iter(iterable), _UNSET)
        if total is _UNSET:
            raise TypeError("reduce() of empty iterable with no initial value")

    def include(item: object) -> None:
        nonlocal total
        total = function(total, item)

    feed(iterable, include)
    return total


def best(is_better: Callable[[Any, Any], object], items: Sequence[object], key: Any, default: object) -> object:
    """`min` or `max`."""
    if not items:
        if default is _UNSET:
            raise ValueError("min() or max() of an empty sequence")
        return default
    winner = items[0]
    score = winner if key is None else key(winner)
    for item in items[1:]:
        if is_better(own := item if key is None else key(item), score):
            winner, score = item, own
    return winner


# Containers


def position_of(items: Sequence[object], value: object, start: int = 0, stop: int = sys.maxsize) -> int:
    """`index`."""
    for position in range(*slice(start, stop).indices(len(items))):
        if items[position] is value or items[position] == value:
            return position
    raise ValueError("the value is not in the sequence")


def count_of(items: Iterable[object], value: object) -> int:
    """`count`."""
    return sum([1 if item is value or item == value else 0 for item in items])


def has(items: Iterable[object], value: object) -> bool:
    """`in`."""
    return any(item is value or item == value for item in items)


def compare(operation: Callable[[Any, Any], object], left: Sequence[object], right: Sequence[object]) -> object:
    """`<` and the like of two sequences."""
    for first, second in zip(left, right):
        if not (first is second or first == second):
            return operation(first, second)
    return operation(len(left), len(right))


def are_equal(left: Sequence[object], right: Sequence[object]) -> bool:
    """`==` of two sequences."""
    return len(left) == len(right) and all(first is second or first == second for first, second in zip(left, right))


def update(store: Callable[[Any, Any, Any], object], target: object, other: Any, keywords: dict[str, object]) -> None:
    """`update` of a dict."""
    for key, value in ((key, other[key]) for key in other.keys()) if hasattr(other, "keys") else other:  # noqa: SIM118
        store(target, key, value)
    for key, value in keywords.items():
        store(target, key, value)


@_replaces(collections._count_elements)  # type: ignore[attr-defined]
def _count_elements(counts: MutableMapping[object, int], iterable: Iterable[object]) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


@_replaces(collections.OrderedDict.__reduce__)
def _reduce_ordered(value: collections.OrderedDict[object, object]) -> tuple[object, ...]:
    return type(value), (), value.__getstate__(), None, iter(value.items())


@_replaces(collections.defaultdict.__reduce__)
def _reduce_default(value: collections.defaultdict[object, object]) -> tuple[object, ...]:
    return (
        type(value),
        () if value.default_factory is None else (value.default_factory,),
        None,
        None,
        iter(value.items()),
    )


@_replaces(collections.deque.__reduce__)
def _reduce_queue(value: collections.deque[object]) -> tuple[object, ...]:
    return type(value), () if value.maxlen is None else ((), value.maxlen), value.__getstate__(), iter(value)


@_replaces(set.__reduce__, frozenset.__reduce__)
def _reduce_set(value: set[object]) -> tuple[object, ...]:
    return type(value), (list(value),), value.__getstate__()


def reduction(value: Any) -> tuple[object, ...]:
    """`object.__reduce_ex__`, through which `copy` works."""
    arguments = value.__getnewargs__() if hasattr(value, "__getnewargs__") else ()
    items = iter(value) if isinstance(value, list) else None
    entries = iter(value.items()) if isinstance(value, dict) else None
    return copyreg.__newobj__, (type(value), *arguments), value.__getstate__(), items, entries  # type: ignore[attr-defined]
