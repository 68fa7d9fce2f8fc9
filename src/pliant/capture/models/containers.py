"""The methods of the built-in containers, as loads and stores.

An entry of a dict, a member of a set and an item of a list are each read and written alone, and appending to a list
reads nothing. Any other method works on a copy of the whole container, which guards its length or its keys.
"""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from pliant.capture.control import choices, runs
from pliant.capture.control.branches import either
from pliant.capture.control.joining import changes_too_much
from pliant.capture.control.steps import Steps
from pliant.capture.log.effects import Effect, Store
from pliant.capture.log.heap import Layer, Loss, Record
from pliant.capture.log.places import ContextValue, Item, base_of
from pliant.capture.log.values import (
    SYMBOLS,
    Choice,
    Deferred,
    Outcome,
    Pending,
    Unsupported,
    Variation,
    View,
    as_resolved,
    is_atom,
)
from pliant.capture.models import attributes, iteration, numbers, prelude, pure
from pliant.capture.models.registry import MODELS, models
from pliant.capture.origins import is_model
from pliant.capture.structures import MISSING
from pliant.core.tensor import Tensor
from pliant.sizes import SymInt, is_symbolic, require, sym_ite, sym_min, sym_not
from pliant.sizes.symbolic import example

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

_DICTS = (dict, collections.OrderedDict)
_MAPPINGS = (*_DICTS, types.MappingProxyType)
_SEQUENCES = (list, tuple, collections.deque)
CLASSES = frozenset({*_MAPPINGS, *_SEQUENCES, collections.defaultdict, set, frozenset})

_CHANGING = frozenset(
    {"__delitem__", "__iand__", "__imul__", "__ior__", "__isub__", "__ixor__", "__setitem__", "appendleft"}
    | {"difference_update", "extendleft", "insert", "intersection_update", "move_to_end", "pop", "popitem", "popleft"}
    | {"reverse", "rotate", "symmetric_difference_update"}
)
_ORDERS = {f"__{name}__": getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
# A symbolic index chooses among this many items at most.
_MOST_ALTERNATIVES = 512


def _methods(kinds: Sequence[type], *names: str) -> Callable[[Any], Any]:
    """Mark the model of some methods. It gets the receiver itself, and not a lazy value."""

    def register(model: Callable[..., object]) -> Callable[..., object]:
        def on_receiver(machine: Machine, receiver: object, /, *args: object, **kwargs: object) -> object:
            return model(machine, machine.use(receiver), *args, **kwargs)

        MODELS.update({vars(kind)[name]: on_receiver for kind in kinds for name in names if name in vars(kind)})
        return model

    return register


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


def _place(machine: Machine, container: object, key: object) -> Item:
    """The place under a key. For a container from outside, each call computes a key that keeps changing."""
    record = machine.heap.records.get(id(container))
    is_lazy = type(key) in (Pending, SymInt, Deferred) or isinstance(key, tuple)
    if record is None or not is_lazy or (found := pure.early(machine, key)) is None or not found.varies:
        return machine.heap.item(machine.key(key))
    place = Item(found.example, found.example, found.expression, is_run_time=True)
    is_indexed = base_of(container) in _SEQUENCES
    is_valid = type(found.example) is int and found.example >= 0 if is_indexed else isinstance(found.example, Hashable)
    # Each layer or function is worth a program of its own.
    if not is_valid or callable(value := place.read(container)) or is_model(type(value)):
        return machine.heap.item(machine.key(key))
    if is_indexed:
        machine.paths.guard(record.origin, f"{found.expression} >= 0", "is indexed from its end")
    return place


def _store(machine: Machine, container: object, key: Any, value: object) -> None:
    heap, site = machine.heap, machine.frames[-1].site
    is_blind = type(key) in (*SYMBOLS, Deferred) and id(container) in heap.records and not pure.early(machine, key)
    if is_blind and site not in machine.lessons.refused and value is not MISSING:
        # Which entry this is, only the program will know.
        heap.log(Store(container, Item(None, None), key, value))
        heap.lost[id(container)] = Loss(container, changes_too_much(container), site)
        heap.records[id(container)].written.add(Layer.CLEARED)
    else:
        place = _place(machine, container, key)
        heap.store(container, place, value, key if place.is_run_time else None)


# Whole containers


def _size(machine: Machine, record: Record) -> Pending:
    """The length that a container has before the call."""
    if "length" not in record.derived:
        origin, base = record.origin, base_of(record.origin.example)
        expression = machine.heap.source.call(base.__len__, origin.name)  # type: ignore[union-attr]
        expression = f"len({origin.name})" if type(origin.example) is base else expression
        label = f"len({origin.label.rstrip('.')})"
        size = record.derived["length"] = machine.paths.child(
            origin, "length", base.__len__(origin.example), expression, label
        )  # type: ignore[union-attr]
        # A list of arguments is looped over, so each length needs its own program anyway.
        if origin.variation is Variation.ALL and origin.path not in machine.lessons.varying:
            size.value = machine.paths.constant(size)
    machine.heap.read_whole(record)
    return record.derived["length"]


def contents(machine: Machine, container: Any) -> Any:
    """A container whose items are those of a list, a deque, a set or a mapping, and which must not be changed."""
    heap, base = machine.heap, base_of(container)
    if (record := heap.record(container)) is None:
        if base is None or type(container) is base:
            return container
        return (
            dict(base.items(container))
            if base in _MAPPINGS
            else (set if base is set else list)(base.__iter__(container))
        )
    heap.read_whole(record)
    overlay, origin = record.overlay, record.origin
    if base in _SEQUENCES:
        count = 0
        if not overlay.get(Layer.CLEARED):
            size = _size(machine, record)
            machine.paths.pin(size)
            count, size.value = size.example, size.example if size.value is MISSING else size.value
        items = [machine.load(container, heap.item(position)) for position in range(count)]
        items += overlay.get(Layer.TAIL, ())
        return items if base is list else collections.deque(items, _maxlen(machine, container))
    places = [] if overlay.get(Layer.CLEARED) else _first_keys(machine, record)
    moved = overlay.get(Layer.MOVED, ())
    places = [*(place for place in places if place not in moved), *(each for each in overlay if type(each) is Item)]
    for place in places:
        if place.is_run_time:
            machine.paths.guard(origin, f"{place.expression} == {heap.source.constant(place.key)}", "has other keys")
    entries = {place.key: value for place in places if (value := machine.load(container, place)) is not MISSING}
    return (
        set(entries)
        if base is set
        else entries
        if base is not collections.OrderedDict
        else collections.OrderedDict(entries)
    )


def before_and_appended(machine: Machine, sequence: object) -> tuple[object, tuple[object, ...]]:
    """A list or a deque as what is left of its items from before the call, whatever their number, and the rest."""
    record = machine.heap.records.get(id(sequence))
    if record is None or type(sequence) not in (list, collections.deque) or record.overlay.keys() != {Layer.TAIL}:
        return sequence, ()
    origin, tail = record.origin, record.overlay[Layer.TAIL]
    limit = None if isinstance(sequence, list) else _maxlen(machine, sequence)
    if runs.has_run(list(tail)) or (limit is not None and limit <= len(tail)):
        return sequence, ()
    start = 0 if limit is None else len(tail) - limit
    machine.heap.read_whole(record)
    example, expression = list(origin.example)[start:], f"list({origin.name})[{start}:]"
    return machine.paths.child(origin, ("before", start), example, expression, origin.label), tail


def _first_keys(machine: Machine, record: Record) -> list[Item]:
    if "keys" not in record.derived:
        paths, origin, source = machine.paths, record.origin, machine.heap.source
        base: Any = base_of(origin.example)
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


def _maxlen(machine: Machine, queue: object) -> int | None:
    return machine.freeze(machine.use(attributes.get(machine, queue, "maxlen")))


@_methods((*_MAPPINGS, *_SEQUENCES, set, frozenset), "__len__")
def length(machine: Machine, container: Any) -> Any:
    """The number of items, which may be symbolic."""
    if (record := machine.heap.records.get(id(container))) is None:
        base: Any = base_of(container) or (tuple if isinstance(container, tuple) else frozenset)
        return runs.length(container) if runs.has_run(container) else base.__len__(container)
    overlay = record.overlay
    if overlay.get(Layer.CLEARED):
        return length(machine, contents(machine, container))
    count = machine.use(_size(machine, record))
    if base_of(container) in _SEQUENCES:
        count += runs.length(overlay.get(Layer.TAIL, ()))
        limit = _maxlen(machine, container) if isinstance(container, collections.deque) and overlay else None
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
            return heap.made(
                owner(
                    attributes.get(machine, receiver, "default_factory"),
                    machine.call(getattr(dict, name.strip("_") if "copy" in name else name), receiver, *args),
                )
            )
        target = receiver if record is None else contents(machine, receiver)
        if owner is types.MappingProxyType:
            method = getattr(dict, name)
        elif record is not None and not isinstance(target, owner):
            target = owner(target)
        if runs.has_run(target) and name not in ("copy", "__add__", "__mul__", "__rmul__"):
            target = runs.expanded(target)
        result = machine.native(method, target, *args, **kwargs)
        return (
            result
            if result is NotImplemented or (name == "__getitem__" and not isinstance(args[0], slice))
            else heap.made(result)
        )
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
    if is_stored and not (name == "__setitem__" and type(as_resolved(value)) is _Spliced):
        return value
    value = value.items if type(value) is _Spliced else machine.use(value)
    if isinstance(value, slice):
        return slice(*map(machine.freeze, _limits(machine, value)))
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
    if owner in _SEQUENCES and name in ("__mul__", "__rmul__", "__imul__") and not isinstance(value, int):
        return value if not hasattr(type(value), "__index__") or isinstance(value, Tensor) else machine.key(value)
    return value if isinstance(value, tuple) and name != "move_to_end" else machine.key(value)


class _Spliced:
    """The new items for a slice of a list."""

    def __init__(self, items: list[object]) -> None:
        self.items = items


@_methods((*_DICTS, list, collections.deque, set), "clear")
def _clear(machine: Machine, container: Any) -> None:
    base: Any = base_of(container)
    if (record := machine.heap.record(container)) is None:
        machine.heap.touch(container)
        base.clear(container)
    else:
        _replace(machine, record, {} if base in (*_DICTS, set) else [])
        machine.heap.log(Effect(base.clear, (container,)))


# Mappings and sets


@_methods(_MAPPINGS, "get")
def _get(machine: Machine, mapping: object, key: object, default: object = None) -> object:
    place = _place(machine, mapping, key)
    if place.is_run_time and not machine.heap.records[id(mapping)].overlay and type(default) in (int, float):
        origin = machine.heap.records[id(mapping)].origin
        machine.heap.read_whole(machine.heap.records[id(mapping)])
        expression = machine.heap.source.call(
            dict.get, origin.name, str(place.expression), machine.heap.source.literal(default)
        )
        value = place.read(mapping)
        return machine.paths.derived(
            default if value is MISSING else value, expression, place.label(origin.label), origin.path, True
        )
    return default if (value := machine.load(mapping, place)) is MISSING else value


@_methods(_MAPPINGS, "__getitem__")
def _get_entry(machine: Machine, mapping: object, key: object) -> object:
    if type(key) is Choice:
        return choices.distribute(machine, key, functools.partial(_get_entry, machine, mapping))
    if (value := machine.load(mapping, _place(machine, mapping, key))) is not MISSING:
        return value
    if (fallback := attributes.lookup(machine, type(mapping), "__missing__")) is MISSING:
        machine.throw(KeyError(key))
    return machine.call(fallback, mapping, key)


@_methods((collections.defaultdict,), "__missing__")
def _make_entry(machine: Machine, mapping: object, key: object) -> object:
    if (factory := machine.use(attributes.get(machine, mapping, "default_factory"))) is None:
        machine.throw(KeyError(key))
    machine.call(operator.setitem, mapping, key, value := machine.call(factory))
    return value


@_methods((*_MAPPINGS, set), "__contains__")
def _has_key(machine: Machine, container: Any, key: object) -> object:
    if machine.heap.is_local(container) and type(as_resolved(key)) is SymInt:
        return _is_among(machine, tuple(contents(machine, container)), key)
    return machine.load(container, _place(machine, container, key)) is not MISSING


@_methods((frozenset,), "__contains__")
def _has_member(machine: Machine, members: frozenset[object], key: object) -> object:
    is_symbol = type(machine.use(key)) is SymInt
    return _is_among(machine, tuple(members), key) if is_symbol else frozenset.__contains__(members, machine.key(key))


_methods(_DICTS, "__setitem__")(_store)


@_methods((set,), "add")
def _add(machine: Machine, members: object, key: object) -> None:
    _store(machine, members, key, True)


@_methods((set,), "discard")
def _discard(machine: Machine, members: object, key: object) -> None:
    _store(machine, members, key, MISSING)


@_methods(_DICTS, "pop")
def _pop(machine: Machine, container: object, key: object, default: object = MISSING) -> object:
    if (value := machine.load(container, _place(machine, container, key))) is not MISSING:
        _store(machine, container, key, MISSING)
        return value
    return machine.throw(KeyError(key)) if default is MISSING else default


@_methods(_DICTS, "__delitem__")
@_methods((set,), "remove")
def _remove(machine: Machine, container: object, key: object) -> None:
    _pop(machine, container, key)


@_methods(_DICTS, "setdefault")
def _set_default(machine: Machine, mapping: object, key: object, default: object = None) -> object:
    if (value := machine.load(mapping, _place(machine, mapping, key))) is MISSING:
        _store(machine, mapping, key, value := default)
    return value


@_methods(_DICTS, "update", "__init__")
def _update(machine: Machine, mapping: object, other: object = (), /, **entries: object) -> None:
    # Only an ordered dict goes through the `__setitem__` of a subclass.
    store = operator.setitem if isinstance(mapping, collections.OrderedDict) else dict.__setitem__
    machine.call(prelude.update, store, mapping, other, machine.heap.made(entries))


@_methods(_DICTS, "__ior__")
def _merge(machine: Machine, mapping: object, other: object) -> object:
    _update(machine, mapping, other)
    return mapping


@_methods((collections.defaultdict,), "__init__")
def _initialize_default(
    machine: Machine, mapping: object, factory: object = None, /, *args: object, **entries: object
) -> None:
    attributes.assign(machine, mapping, "default_factory", machine.use(factory))
    _update(machine, mapping, *args, **entries)


@_methods(_DICTS, "fromkeys")
def _from_keys(machine: Machine, kind: type, keys: object, value: object = None) -> object:
    mapping = machine.call(kind)
    for each in iteration.fixed_items(machine, keys):
        machine.call(operator.setitem, mapping, each, value)
    return mapping


@_methods((set,), "__init__", "update")
def _add_all(machine: Machine, members: object, *iterables: object) -> None:
    for iterable in iterables:
        for each in iteration.fixed_items(machine, iterable):
            _store(machine, members, each, True)


def _view(method: str, machine: Machine, mapping: object) -> View:
    return View(mapping, method)


for _name in ("keys", "values", "items"):
    _methods(_MAPPINGS, _name)(functools.partial(_view, _name))


@_methods(_MAPPINGS, "__eq__")
def _equal_mappings(machine: Machine, left: object, right: object) -> object:
    if base_of(right := machine.use(right)) not in _MAPPINGS:
        return NotImplemented
    first, second = contents(machine, left), contents(machine, right)
    if first.keys() != second.keys() or (
        base_of(left) is base_of(right) is collections.OrderedDict and list(first) != list(second)
    ):
        return False
    return _equal_sequences(machine, tuple(first.values()), tuple(second[each] for each in first))


# Sequences


@_methods((list, collections.deque), "append")
def _append(machine: Machine, sequence: Any, item: object) -> None:
    base: Any = base_of(sequence)
    if (record := machine.heap.record(sequence)) is None:
        machine.heap.touch(sequence)
        base.append(sequence, item)
    else:
        machine.heap.overlay(record, Layer.TAIL, (*record.overlay.get(Layer.TAIL, ()), item))
        machine.heap.log(
            Effect(base.extend, (sequence, [item]))
            if isinstance(item, runs.Run)
            else Effect(base.append, (sequence, item))
        )


@_methods((list, collections.deque), "extend")
def _extend(machine: Machine, sequence: object, iterable: object) -> None:
    items = iteration.items(machine, iterable)
    for item in items if isinstance(sequence, list) else runs.expanded(items):
        _append(machine, sequence, item)


@_methods((list, collections.deque), "__iadd__")
def _extended(machine: Machine, sequence: object, iterable: object) -> object:
    _extend(machine, sequence, iterable)
    return sequence


@_methods((list, collections.deque), "__init__")
def _initialize_sequence(machine: Machine, sequence: Any, iterable: object = (), maxlen: object = None) -> None:
    _clear(machine, sequence)
    if maxlen is not None:
        collections.deque.__init__(sequence, (), machine.key(maxlen))
    _extend(machine, sequence, iterable)


@_methods(_SEQUENCES, "__getitem__")
def item_at(machine: Machine, sequence: Any, index: Any) -> object:
    """`sequence[index]`."""
    record = machine.heap.records.get(id(sequence))
    if type(index) is Pending and type(index.example) is slice:
        index = machine.use(index)
    if type(index) is slice:
        return _slice_of(machine, sequence, record, index)
    if record is not None and not record.overlay.get(Layer.CLEARED):
        is_early = (found := pure.early(machine, index)) is not None and type(found.example) is int
        tail = record.overlay.get(Layer.TAIL, ())
        if is_early and found.example < 0 and tail and not runs.has_run(list(tail)):
            position = machine.key(index)
            limit = None if isinstance(sequence, list) else _maxlen(machine, sequence)
            if -position <= (len(tail) if limit is None else min(len(tail), limit)):
                return tail[position]
        elif is_early and not tail and (found.example >= 0 or not record.overlay):
            if found.example < 0:
                machine.heap.read_whole(record)
            if (value := machine.load(sequence, _place(machine, sequence, index))) is MISSING:
                machine.throw(IndexError("list index out of range"))
            return value
    items, index = contents(machine, sequence), numbers.index(machine, index)
    if runs.has_run(items):
        return _item_of_runs(machine, items, index)
    items = tuple.__getitem__(items, slice(None)) if isinstance(items, tuple) else items
    if type(index) is SymInt and machine.capturing and 0 < len(items) <= _MOST_ALTERNATIVES:
        is_scalars = all(type(each) in (int, float) for each in items) and machine.paths.early_number(index)
        if is_scalars or machine.is_from_data(index) or example(index) is None:
            require((index >= -len(items)) & (index < len(items)), "list index out of range", error=IndexError)
            machine.needs_python_on_failure = machine.needs_python_on_failure or machine.is_handled
            return choices.among(list(items), sym_ite(index < 0, index + len(items), index))
    return machine.native(operator.getitem, items, machine.freeze(index))


def _limits(machine: Machine, wanted: slice) -> list[Any]:
    limits = map(machine.use, (wanted.start, wanted.stop, wanted.step))
    return [None if each is None else numbers.index(machine, each) for each in limits]


def _slice_of(machine: Machine, sequence: Any, record: Record | None, wanted: slice) -> object:
    start, stop, step = limits = _limits(machine, wanted)
    is_ending = type(start) is int and start < 0 and stop is None and step is None
    if record is not None and type(sequence) is list and is_ending and record.overlay.keys() <= {Layer.TAIL}:
        # The last few items of a list that keeps growing.
        origin = record.origin
        machine.heap.read_whole(record)
        ending = machine.paths.child(origin, (start, None), sequence[start:], f"{origin.name}[{start}:]", origin.label)
        items = [*contents(machine, machine.use(ending)), *record.overlay.get(Layer.TAIL, ())]
    else:
        items = contents(machine, sequence)
    if runs.has_run(items):
        if start is None and stop is None and (step is None or (type(step) is int and step == -1)):
            return machine.heap.made(runs.reverse(items) if step else list(items))
        places = [position for position, each in enumerate(items) if isinstance(each, runs.Run)]
        is_clear = all(x is None or (type(x) is int and places[-1] - len(items) < x <= places[0]) for x in limits[:2])
        if not (step is None and is_clear):
            if step is None and (run := runs.as_one_run(items)) is not None:
                return machine.heap.made([run.sliced(start, stop)])
            items = runs.expanded(items)
    base = tuple if isinstance(items, tuple) else list
    return machine.heap.made(machine.native(base.__getitem__, items, slice(*map(machine.freeze, limits))))


def _item_of_runs(machine: Machine, items: list[Any], index: Any) -> object:
    places = [position for position, each in enumerate(items) if isinstance(each, runs.Run)]
    if type(index) is int and places[-1] - len(items) < index < places[0]:
        return items[index]
    if type(index) is int and index == -1 and len(items) > 1:
        last = items[-1]
        return either(
            machine,
            machine.truth(last.count > 0),
            lambda: last.item(last.count - 1),
            lambda: item_at(machine, items[:-1], -1),
        )
    if (run := runs.as_one_run(items)) is None:
        return machine.native(operator.getitem, runs.expanded(items), machine.freeze(index))
    return iteration.step_at(machine, Steps(lambda: run.count, run.item), index)


@_methods((list, collections.deque), "__setitem__")
def _set_item(machine: Machine, sequence: Any, index: Any, value: object) -> None:
    record, method = machine.heap.records.get(id(sequence)), base_of(sequence).__setitem__  # type: ignore[union-attr]
    if attributes.type_of(machine, index) is slice:
        call_method(machine, method, sequence, (index, _Spliced(iteration.fixed_items(machine, value))), {})
    elif (
        record is not None
        and record.overlay.keys().isdisjoint(Layer)
        and (found := pure.early(machine, index))
        and type(found.example) is int
        and found.example >= 0
    ):
        item_at(machine, sequence, index)
        _store(machine, sequence, index, value)
    else:
        call_method(machine, method, sequence, (numbers.index(machine, index), value), {})


def _in_order(machine: Machine, items: list[object], key: object, reverse: object) -> list[object]:
    scores = items if machine.use(key) is None else [machine.call(key, item) for item in items]
    plain = pure.frozen(machine, pure.Snapshot(machine, False).of(scores))
    order = machine.native(
        sorted, range(len(items)), key=plain.__getitem__, reverse=machine.decide(machine.truth(reverse))
    )
    return machine.heap.made([items[position] for position in order])


@models(sorted)
def _sorted(machine: Machine, iterable: object, *, key: object = None, reverse: object = False) -> list[object]:
    return _in_order(machine, iteration.fixed_items(machine, iterable), key, reverse)


@_methods((list,), "sort")
def _sort(machine: Machine, sequence: object, *, key: object = None, reverse: object = False) -> None:
    _set_item(
        machine, sequence, slice(None), _in_order(machine, runs.expanded(contents(machine, sequence)), key, reverse)
    )


@_methods(_SEQUENCES, "index")
def _index(machine: Machine, sequence: object, *args: object) -> object:
    return machine.call(prelude.position_of, _plain_items(machine, sequence), *args)


@_methods(_SEQUENCES, "count")
def _count(machine: Machine, sequence: object, value: object) -> object:
    return machine.call(prelude.count_of, _plain_items(machine, sequence), value)


@_methods((list, collections.deque), "remove")
def _remove_item(machine: Machine, sequence: Any, value: object) -> None:
    call_method(machine, base_of(sequence).__delitem__, sequence, (_index(machine, sequence, value),), {})  # type: ignore[union-attr]


def _plain_items(machine: Machine, sequence: Any) -> tuple[object, ...]:
    return tuple(
        runs.expanded(tuple.__iter__(sequence) if isinstance(sequence, tuple) else contents(machine, sequence))
    )


def _are_simple(*values: object) -> bool:
    return all(is_atom(value) or type(value) is SymInt for value in values)


@_methods(_SEQUENCES, "__contains__")
def _is_among(machine: Machine, sequence: object, value: Any) -> object:
    if id(sequence) in machine.heap.records and (derived := pure.derive(machine, operator.contains, sequence, value)):
        return derived
    items = _plain_items(machine, sequence)
    if _are_simple(*items) and _are_simple(value := machine.use(value)):
        matches = (machine.truth(machine.call(operator.eq, item, value)) for item in items)
        return (
            value in items
            if not any(map(is_symbolic, (value, *items)))
            else functools.reduce(operator.or_, matches, False)
        )
    return machine.call(prelude.has, items, value)


@_methods(_SEQUENCES, "__eq__")
def _equal_sequences(machine: Machine, left: object, right: object) -> object:
    right = machine.use(right)
    if not any(isinstance(left, kind) and isinstance(right, kind) for kind in _SEQUENCES):
        return NotImplemented
    first, second = _plain_items(machine, left), _plain_items(machine, right)
    if len(first) != len(second):
        return False
    if _are_simple(*first, *second):
        matches = (a is b or machine.truth(machine.call(operator.eq, a, b)) for a, b in zip(first, second))
        return functools.reduce(operator.and_, matches, True)
    return machine.call(prelude.are_equal, first, second)


@_methods((*_SEQUENCES, *_MAPPINGS), "__ne__")
def _unequal(machine: Machine, left: object, right: object) -> object:
    equal = (_equal_sequences if isinstance(left, _SEQUENCES) else _equal_mappings)(machine, left, right)
    return equal if equal is NotImplemented else sym_not(machine.truth(equal))


def _ordering(operation: object, machine: Machine, left: object, right: object) -> object:
    right = machine.use(right)
    if not any(isinstance(left, kind) and isinstance(right, kind) for kind in _SEQUENCES):
        return NotImplemented
    return machine.call(prelude.compare, operation, _plain_items(machine, left), _plain_items(machine, right))


for _name, _operation in _ORDERS.items():
    _methods(_SEQUENCES, _name)(functools.partial(_ordering, _operation))


def _iterator(is_reversed: bool, machine: Machine, container: object) -> object:
    return iteration.cursor_over(machine, iteration.steps_of_container(machine, container), is_reversed)


_methods(tuple(CLASSES), "__iter__")(functools.partial(_iterator, False))
_methods(tuple(CLASSES), "__reversed__")(functools.partial(_iterator, True))


# Context variables


@_methods((contextvars.ContextVar,), "get")
def _get_context(machine: Machine, variable: object, *default: object) -> object:
    record = machine.heap.record(variable)
    if default and ContextValue() not in record.overlay:  # type: ignore[union-attr]
        # A default of the call's comes before the variable's own.
        expression, example = (
            f"{record.origin.name}.get({machine.heap.source.constant(MISSING)})",
            variable.get(MISSING),
        )  # type: ignore[union-attr, attr-defined]
        value = machine.paths.child(record.origin, "get", example, expression, record.origin.label)  # type: ignore[union-attr]
        machine.paths.guard(
            value,
            f"({value.name} is {machine.heap.source.constant(MISSING)}) is {example is MISSING}",
            "has been set or reset",
        )
        return default[0] if example is MISSING else value
    if (value := machine.load(variable, ContextValue())) is MISSING:
        return default[0] if default else machine.throw(LookupError(variable))
    return value


@_methods((contextvars.ContextVar,), "set")
def _set_context(machine: Machine, variable: object, value: object) -> Outcome:
    record: Any = machine.heap.record(variable)
    token = Outcome("ContextVar.set")
    record.derived[token] = record.overlay.get(ContextValue(), MISSING)
    machine.heap.overlay(record, ContextValue(), value)
    machine.heap.log(Effect(contextvars.ContextVar.set, (variable, value), (), token))
    return token


@_methods((contextvars.ContextVar,), "reset")
def _reset_context(machine: Machine, variable: object, token: object) -> None:
    record: Any = machine.heap.record(variable)
    if type(token) is not Outcome or token not in record.derived:
        raise Unsupported("it resets a context variable that it has not set")
    machine.heap.overlay(record, ContextValue(), record.derived[token])
    if record.derived[token] is MISSING:
        record.overlay.clear()
    machine.heap.log(Effect(contextvars.ContextVar.reset, (variable, token)))
