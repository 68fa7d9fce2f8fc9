"""What the built-in containers share: their keys, their length and their contents.

`mappings` and `sequences` model the methods that use one item. Any other works on a copy of the whole container, which
guards its length or its keys.
"""

from __future__ import annotations

import collections
import enum
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

from pliant.capture.control import runs
from pliant.capture.control.joining import changes_too_much
from pliant.capture.control.steps import Steps
from pliant.capture.log.effects import Effect, Store
from pliant.capture.log.places import DICTS, MAPPINGS, SEQUENCES, Item, base_of
from pliant.capture.log.records import Layer, Loss, Record
from pliant.capture.log.values import (
    SYMBOLS,
    Deferred,
    Pending,
    Unsupported,
    Variation,
    View,
    as_resolved,
    is_atom,
)
from pliant.capture.models import attributes, iteration, numbers, pure
from pliant.capture.models.registry import models_methods
from pliant.capture.origins import is_model
from pliant.capture.structures import MISSING
from pliant.core.tensor import Tensor
from pliant.sizes import SymInt, sym_min

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

CLASSES = frozenset({*MAPPINGS, *SEQUENCES, collections.defaultdict, set, frozenset})

_CHANGING = frozenset(
    {"__delitem__", "__iand__", "__imul__", "__ior__", "__isub__", "__ixor__", "__setitem__", "appendleft"}
    | {"difference_update", "extendleft", "insert", "intersection_update", "move_to_end", "pop", "popitem", "popleft"}
    | {"reverse", "rotate", "symmetric_difference_update"}
)


def built_in_class(container: object) -> type[Any]:
    """The built-in class whose methods work on a container."""
    return base_of(container) or (tuple if isinstance(container, tuple) else frozenset)


# Keys


def key(machine: Machine, value: object) -> object:
    """`value` as something that Python can hash and compare without running the user's code."""
    value = machine.freeze(machine.use(value))
    if isinstance(value, Tensor):
        return machine.heap.stand_in(value)
    if is_atom(value) or isinstance(value, type | enum.Enum):
        return value
    if type(value) is Steps:
        return key(machine, iteration.settled(machine, value))
    methods = [attributes.lookup(machine, type(value), name) for name in ("__hash__", "__eq__")]
    if any(type(method) is types.FunctionType for method in methods) and type(value).__module__ != "typing":
        raise Unsupported(f"it uses a {type(value).__name__} as a key, which has its own equality")
    if methods[0] is None:
        machine.throw(TypeError(f"unhashable type: {type(value).__name__!r}"))
    if isinstance(value, tuple | frozenset | slice | types.MethodType):
        form, parts = machine.heap.parts(value)  # type: ignore[misc]
        return form.build([key(machine, part) for part in parts])
    if id(value) in machine.heap.records:
        machine.heap.records[id(value)].is_key = True
    return value


def place_under(machine: Machine, container: object, key: object) -> Item:
    """The place under a key. For a container from outside, each call computes a key that keeps changing."""
    record = machine.heap.records.get(id(container))
    is_lazy = type(key) in (Pending, SymInt, Deferred) or isinstance(key, tuple)
    if record is None or not is_lazy or (found := pure.early(machine, key)) is None or not found.varies:
        return machine.heap.item(machine.key(key))
    place = Item(found.example, found.example, found.expression, is_run_time=True)
    is_indexed = base_of(container) in SEQUENCES
    is_valid = type(found.example) is int and found.example >= 0 if is_indexed else isinstance(found.example, Hashable)
    # Each layer or function is worth a program of its own.
    if not is_valid or callable(value := place.read(container)) or is_model(type(value)):
        return machine.heap.item(machine.key(key))
    if is_indexed:
        machine.paths.guard(record.origin, f"{found.expression} >= 0", "is indexed from its end")
    return place


def store(machine: Machine, container: object, key: Any, value: object) -> None:
    """Put `value` under a key, or with `MISSING` remove that."""
    heap, site = machine.heap, machine.frames[-1].site
    is_blind = type(key) in (*SYMBOLS, Deferred) and id(container) in heap.records and not pure.early(machine, key)
    if is_blind and site not in machine.lessons.refused and value is not MISSING:
        # Which entry this is, only the program will know.
        heap.log(Store(container, Item(None, None), key, value))
        heap.lost[id(container)] = Loss(container, changes_too_much(container), site)
        heap.records[id(container)].written.add(Layer.CLEARED)
    else:
        place = place_under(machine, container, key)
        heap.store(container, place, value)


# Whole containers


def _size(machine: Machine, record: Record) -> Pending:
    """The length that a container has before the call."""
    if "length" not in record.derived:
        origin, base = record.origin, built_in_class(record.origin.example)
        measure: Callable[..., int] = len if type(origin.example) is base else base.__len__
        expression = f"len({origin.name})" if measure is len else machine.heap.source.call(measure, origin.name)
        label = f"len({origin.label.rstrip('.')})"
        size = record.derived["length"] = machine.paths.child(
            origin, "length", measure(origin.example), expression, label
        )
        # A list of arguments is looped over, so each length needs its own program anyway.
        if origin.variation is Variation.ALL and origin.path not in machine.lessons.varying:
            size.value = machine.paths.constant(size)
    machine.heap.read_whole(record)
    return record.derived["length"]


def contents(machine: Machine, container: Any) -> Any:
    """A container whose items are those of a list, a deque, a set or a mapping, and which must not be changed."""
    heap, base = machine.heap, built_in_class(container)
    if (record := heap.record(container)) is None:
        if base in (tuple, frozenset) or type(container) is base:
            return container
        return (
            dict(base.items(container))
            if base in MAPPINGS
            else (set if base is set else list)(base.__iter__(container))
        )
    heap.read_whole(record)
    overlay, origin = record.overlay, record.origin
    if base in SEQUENCES:
        count: Any = 0
        if not overlay.get(Layer.CLEARED):
            size = _size(machine, record)
            machine.paths.pin(size)
            count, size.value = size.example, size.example if size.value is MISSING else size.value
        items = [machine.load(container, heap.item(position)) for position in range(count)]
        items += overlay.get(Layer.TAIL, ())
        return items if base is list else collections.deque(items, maxlen_of(machine, container))
    places = [] if overlay.get(Layer.CLEARED) else _first_keys(machine, record)
    moved = overlay.get(Layer.MOVED, ())
    places = [*(place for place in places if place not in moved), *(each for each in overlay if type(each) is Item)]
    for place in places:
        if place.is_run_time:
            machine.paths.guard(origin, f"{place.expression} == {heap.source.constant(place.key)}", "has other keys")
    entries = {place.key: value for place in places if (value := machine.load(container, place)) is not MISSING}
    return base(entries) if base in (set, collections.OrderedDict) else entries


def before_and_appended(machine: Machine, sequence: object) -> tuple[object, tuple[object, ...]]:
    """A list or a deque as what is left of its items from before the call, whatever their number, and the rest."""
    record = machine.heap.records.get(id(sequence))
    if record is None or type(sequence) not in (list, collections.deque) or record.overlay.keys() != {Layer.TAIL}:
        return sequence, ()
    origin, tail = record.origin, record.overlay[Layer.TAIL]
    limit = None if isinstance(sequence, list) else maxlen_of(machine, sequence)
    if runs.has_run(list(tail)) or (limit is not None and limit <= len(tail)):
        return sequence, ()
    start = 0 if limit is None else len(tail) - limit
    machine.heap.read_whole(record)
    example, expression = list(cast(Sequence[object], sequence))[start:], f"list({origin.name})[{start}:]"
    return machine.paths.child(origin, ("before", start), example, expression, origin.label), tail


def _first_keys(machine: Machine, record: Record) -> list[Item]:
    if "keys" not in record.derived:
        paths, origin, source = machine.paths, record.origin, machine.heap.source
        base = built_in_class(origin.example)
        keys = tuple(base.__iter__(origin.example))
        expression = (
            f"tuple({origin.name if type(origin.example) is base else source.call(base.__iter__, origin.name)})"
        )
        if all(type(each) is str for each in keys):
            paths.guard(origin, f"{expression} == {source.constant(keys)}", "has other keys")
        else:
            label = f"the keys of {origin.label.rstrip('.')}"
            keys = tuple(map(machine.key, machine.use(paths.child(origin, "keys", keys, expression, label))))
        record.derived["keys"] = list(map(machine.heap.item, keys))
    return record.derived["keys"]


def maxlen_of(machine: Machine, queue: object) -> int | None:
    """The `maxlen` of a deque."""
    return machine.freeze(machine.use(attributes.get(machine, queue, "maxlen")))


@models_methods((*MAPPINGS, *SEQUENCES, set, frozenset), "__len__")
def length(machine: Machine, container: Any) -> Any:
    """The number of items, which may be symbolic."""
    if (record := machine.heap.records.get(id(container))) is None:
        return runs.length(container) if runs.has_run(container) else built_in_class(container).__len__(container)
    overlay = record.overlay
    if overlay.get(Layer.CLEARED):
        return length(machine, contents(machine, container))
    count = machine.use(_size(machine, record))
    if base_of(container) in SEQUENCES:
        count += runs.length(overlay.get(Layer.TAIL, ()))
        limit = maxlen_of(machine, container) if isinstance(container, collections.deque) and overlay else None
        return count if limit is None else sym_min(count, limit)
    for place in [each for each in overlay if type(each) is Item]:
        count += (machine.load(container, place) is not MISSING) - (
            machine.heap.first_value(record, place) is not MISSING
        )
    return count


def _replace(machine: Machine, record: Record, items: Any) -> None:
    """Let later loads find `items` in an outside container."""
    heap = machine.heap
    heap.touch(record.overlay)
    record.overlay.clear()
    heap.overlay(record, Layer.CLEARED, True)
    if isinstance(items, dict | set):
        for each in items:
            heap.overlay(record, heap.item(each), items[each] if isinstance(items, dict) else True)
    else:
        heap.overlay(record, Layer.TAIL, tuple(items))


def call_method(
    machine: Machine, method: Any, receiver: Any, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Any method that has no model of its own."""
    heap, owner, name = machine.heap, method.__objclass__, method.__name__
    if name in ("__repr__", "__hash__"):
        return pure.call(machine, repr if name == "__repr__" else hash, (receiver,), {})
    if name in ("__reduce__", "__sizeof__", "__class_getitem__"):
        raise Unsupported(f"it calls {name} of a {type(receiver).__name__}")
    args = [_argument(machine, owner, name, position, len(args), value) for position, value in enumerate(args)]
    kwargs = {keyword: machine.key(value) for keyword, value in kwargs.items()}
    record = heap.record(receiver)
    if name not in _CHANGING:
        if owner is collections.defaultdict:
            entries = machine.call(getattr(dict, "copy" if "copy" in name else name), receiver, *args)
            return heap.made(owner(attributes.get(machine, receiver, "default_factory"), entries))
        target = receiver if record is None else contents(machine, receiver)
        if owner is types.MappingProxyType:
            method = getattr(dict, name)
        elif record is not None and not isinstance(target, owner):
            target = owner(target)
        if runs.has_run(target) and name not in ("copy", "__add__", "__mul__", "__rmul__"):
            target = runs.expanded(target)
        result = machine.native(method, target, *args, **kwargs)
        is_item = name == "__getitem__" and not isinstance(args[0], slice)
        return result if result is NotImplemented or is_item else heap.made(result)
    if record is None:
        heap.touch(receiver)
        if runs.has_run(receiver):
            list.__setitem__(
                receiver, slice(None), runs.reverse(receiver)[::-1] if name == "reverse" else runs.expanded(receiver)
            )
        return machine.native(method, receiver, *args, **kwargs)
    target = contents(machine, receiver)
    result = machine.native(method, target, *args, **kwargs)
    _replace(machine, record, target)
    heap.log(Effect(method, (receiver, *args), tuple(kwargs.items())))
    return receiver if result is target else result


def _argument(machine: Machine, owner: type, name: str, position: int, count: int, value: Any) -> object:
    """An argument of a method, as plain as the method needs it."""
    is_stored = (name in ("insert", "__setitem__") and position == 1) or name == "appendleft"
    if is_stored and not (name == "__setitem__" and type(as_resolved(value)) is Spliced):
        return value
    value = value.items if type(value) is Spliced else machine.use(value)
    if isinstance(value, slice):
        return slice(*map(machine.freeze, limits_of(machine, value)))
    if owner in (set, frozenset):
        is_set = isinstance(value, set | frozenset) or type(value) is View
        return set(map(machine.key, iteration.fixed_items(machine, value))) if is_set or name[0] != "_" else value
    if name == "extendleft" or type(value) is Steps:
        return iteration.fixed_items(machine, value) if name == "extendleft" else iteration.settled(machine, value)
    if base_of(value) is not None:
        return (
            (dict if isinstance(value, dict) else list)(contents(machine, value))
            if id(value) in machine.heap.records
            else value
        )
    if owner in SEQUENCES and name in ("__mul__", "__rmul__", "__imul__") and not isinstance(value, int):
        return value if not hasattr(type(value), "__index__") or isinstance(value, Tensor) else machine.key(value)
    return value if isinstance(value, tuple) and name != "move_to_end" else machine.key(value)


class Spliced:
    """The new items for a slice of a list."""

    def __init__(self, items: list[object]) -> None:
        self.items = items


@models_methods((*DICTS, list, collections.deque, set), "clear")
def clear(machine: Machine, container: Any) -> None:
    """Remove all items."""
    base = built_in_class(container)
    if (record := machine.heap.record(container)) is None:
        machine.heap.touch(container)
        base.clear(container)
    else:
        _replace(machine, record, {} if base in (*DICTS, set) else [])
        machine.heap.log(Effect(base.clear, (container,)))


def limits_of(machine: Machine, wanted: slice) -> list[Any]:
    """The start, stop and step of a slice, which may be symbolic."""
    limits = map(machine.use, (wanted.start, wanted.stop, wanted.step))
    return [None if each is None else numbers.index(machine, each) for each in limits]


def _iterator(is_reversed: bool, machine: Machine, container: object) -> object:
    return iteration.cursor_over(machine, iteration.steps_of_container(machine, container), is_reversed)


models_methods(tuple(CLASSES), "__iter__")(functools.partial(_iterator, False))
models_methods(tuple(CLASSES), "__reversed__")(functools.partial(_iterator, True))
