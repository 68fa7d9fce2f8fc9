"""Lists, tuples and deques. Each item is read and written alone, and appending reads nothing."""

from __future__ import annotations

import collections
import functools
import operator
from typing import TYPE_CHECKING, Any

from pliant.capture.control import choices, runs
from pliant.capture.control.branches import either
from pliant.capture.control.steps import Steps
from pliant.capture.log.effects import Effect
from pliant.capture.log.places import SEQUENCES
from pliant.capture.log.records import Layer, Record
from pliant.capture.log.values import (
    Pending,
    is_atom,
)
from pliant.capture.models import attributes, containers, iteration, numbers, prelude, pure
from pliant.capture.models.registry import models, models_methods
from pliant.capture.structures import MISSING
from pliant.sizes import SymInt, is_symbolic, require, sym_ite
from pliant.sizes.symbolic import example

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

_ORDERS = {f"__{name}__": getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
# A symbolic index chooses among this many items at most.
_MOST_ALTERNATIVES = 512


@models_methods((list, collections.deque), "append")
def _append(machine: Machine, sequence: Any, item: object) -> None:
    base = containers.built_in_class(sequence)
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


@models_methods((list, collections.deque), "extend")
def _extend(machine: Machine, sequence: object, iterable: object) -> None:
    items = iteration.items(machine, iterable)
    for item in items if isinstance(sequence, list) else runs.expanded(items):
        _append(machine, sequence, item)


@models_methods((list, collections.deque), "__iadd__")
def _extended(machine: Machine, sequence: object, iterable: object) -> object:
    _extend(machine, sequence, iterable)
    return sequence


@models_methods((list, collections.deque), "__init__")
def _initialize_sequence(machine: Machine, sequence: Any, iterable: object = (), maxlen: object = None) -> None:
    containers.clear(machine, sequence)
    if maxlen is not None:
        collections.deque.__init__(sequence, (), machine.key(maxlen))
    _extend(machine, sequence, iterable)


@models_methods(SEQUENCES, "__getitem__")
def item_at(machine: Machine, sequence: Any, index: Any) -> object:
    """`sequence[index]`."""
    record = machine.heap.records.get(id(sequence))
    if type(index) is Pending and type(index.example) is slice:
        index = machine.use(index)
    if type(index) is slice:
        return _slice_of(machine, sequence, record, index)
    if record is not None and not record.overlay.get(Layer.CLEARED):
        known = _early_int(machine, index)
        tail = record.overlay.get(Layer.TAIL, ())
        if known is not None and known < 0 and tail and not runs.has_run(list(tail)):
            position = machine.key(index)
            limit = None if isinstance(sequence, list) else containers.maxlen_of(machine, sequence)
            if -position <= (len(tail) if limit is None else min(len(tail), limit)):
                return tail[position]
        elif known is not None and not tail and (known >= 0 or not record.overlay):
            if known < 0:
                machine.heap.read_whole(record)
            if (value := machine.load(sequence, containers.place_under(machine, sequence, index))) is MISSING:
                machine.throw(IndexError("list index out of range"))
            return value
    items, index = containers.contents(machine, sequence), numbers.index(machine, index)
    if runs.has_run(items):
        return _item_of_runs(machine, items, index)
    items = tuple.__getitem__(items, slice(None)) if isinstance(items, tuple) else items
    if type(index) is SymInt and machine.capturing and 0 < len(items) <= _MOST_ALTERNATIVES:
        is_scalars = all(type(each) in (int, float) for each in items) and machine.paths.early_number(index)
        if is_scalars or machine.is_from_data(index) or example(index) is None:
            require((index >= -len(items)) & (index < len(items)), "list index out of range", error=IndexError)
            machine.needs_python_on_failure = machine.needs_python_on_failure or machine.is_handled
            return choices.among(list(items), sym_ite(index < 0, index + len(items), index + 0))
    return machine.native(operator.getitem, items, machine.freeze(index))


def _early_int(machine: Machine, index: object) -> int | None:
    """The example's value of an int that is known before the native code runs."""
    found = pure.early(machine, index)
    return found.example if found is not None and type(found.example) is int else None


def _slice_of(machine: Machine, sequence: Any, record: Record | None, wanted: slice) -> object:
    start, stop, step = limits = containers.limits_of(machine, wanted)
    is_ending = type(start) is int and start < 0 and stop is None and step is None
    if record is not None and type(sequence) is list and is_ending and record.overlay.keys() <= {Layer.TAIL}:
        # The last few items of a list that keeps growing.
        origin = record.origin
        machine.heap.read_whole(record)
        ending = machine.paths.child(origin, (start, None), sequence[start:], f"{origin.name}[{start}:]", origin.label)
        items = [*containers.contents(machine, machine.use(ending)), *record.overlay.get(Layer.TAIL, ())]
    else:
        items = containers.contents(machine, sequence)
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


@models_methods((list, collections.deque), "__setitem__")
def _set_item(machine: Machine, sequence: Any, index: Any, value: object) -> None:
    record, method = machine.heap.records.get(id(sequence)), vars(containers.built_in_class(sequence))["__setitem__"]
    if attributes.type_of(machine, index) is slice:
        containers.call_method(
            machine, method, sequence, (index, containers.Spliced(iteration.fixed_items(machine, value))), {}
        )
    elif (
        record is not None
        and record.overlay.keys().isdisjoint(Layer)
        and (known := _early_int(machine, index)) is not None
        and known >= 0
    ):
        item_at(machine, sequence, index)
        containers.store(machine, sequence, index, value)
    else:
        containers.call_method(machine, method, sequence, (numbers.index(machine, index), value), {})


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


@models_methods((list,), "sort")
def _sort(machine: Machine, sequence: object, *, key: object = None, reverse: object = False) -> None:
    _set_item(
        machine,
        sequence,
        slice(None),
        _in_order(machine, runs.expanded(containers.contents(machine, sequence)), key, reverse),
    )


@models_methods(SEQUENCES, "index")
def _index(machine: Machine, sequence: object, *args: object) -> object:
    return machine.call(prelude.position_of, _plain_items(machine, sequence), *args)


@models_methods(SEQUENCES, "count")
def _count(machine: Machine, sequence: object, value: object) -> object:
    return machine.call(prelude.count_of, _plain_items(machine, sequence), value)


@models_methods((list, collections.deque), "remove")
def _remove_item(machine: Machine, sequence: Any, value: object) -> None:
    containers.call_method(
        machine,
        vars(containers.built_in_class(sequence))["__delitem__"],
        sequence,
        (_index(machine, sequence, value),),
        {},
    )


def _plain_items(machine: Machine, sequence: Any) -> tuple[object, ...]:
    return tuple(
        runs.expanded(
            tuple.__iter__(sequence) if isinstance(sequence, tuple) else containers.contents(machine, sequence)
        )
    )


def _are_simple(*values: object) -> bool:
    return all(is_atom(value) or type(value) is SymInt for value in values)


@models_methods(SEQUENCES, "__contains__")
def is_among(machine: Machine, sequence: object, value: Any) -> object:
    """`value in sequence`."""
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


@models_methods(SEQUENCES, "__eq__")
def are_equal(machine: Machine, left: object, right: object) -> object:
    """`left == right`."""
    right = machine.use(right)
    if not any(isinstance(left, kind) and isinstance(right, kind) for kind in SEQUENCES):
        return NotImplemented
    first, second = _plain_items(machine, left), _plain_items(machine, right)
    if len(first) != len(second):
        return False
    if _are_simple(*first, *second):
        matches = (a is b or machine.truth(machine.call(operator.eq, a, b)) for a, b in zip(first, second))
        return functools.reduce(operator.and_, matches, True)
    return machine.call(prelude.are_equal, first, second)


def _ordering(operation: object, machine: Machine, left: object, right: object) -> object:
    right = machine.use(right)
    if not any(isinstance(left, kind) and isinstance(right, kind) for kind in SEQUENCES):
        return NotImplemented
    return machine.call(prelude.compare, operation, _plain_items(machine, left), _plain_items(machine, right))


for _name, _operation in _ORDERS.items():
    models_methods(SEQUENCES, _name)(functools.partial(_ordering, _operation))
