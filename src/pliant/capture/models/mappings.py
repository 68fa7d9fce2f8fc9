"""Dicts and sets. Each entry or member is read and written alone."""

from __future__ import annotations

import collections
import functools
import operator
from typing import TYPE_CHECKING, Any

from pliant.capture.control import choices
from pliant.capture.log.places import DICTS, MAPPINGS, SEQUENCES, base_of
from pliant.capture.log.values import (
    Choice,
    View,
    as_resolved,
)
from pliant.capture.models import attributes, containers, iteration, prelude, sequences
from pliant.capture.models.registry import models_methods
from pliant.capture.structures import MISSING
from pliant.sizes import SymInt, sym_not

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine


@models_methods(MAPPINGS, "get")
def _get(machine: Machine, mapping: object, key: object, default: object = None) -> object:
    place = containers.place_under(machine, mapping, key)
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


@models_methods(MAPPINGS, "__getitem__")
def _get_entry(machine: Machine, mapping: object, key: object) -> object:
    if type(key) is Choice:
        return choices.distribute(machine, key, functools.partial(_get_entry, machine, mapping))
    if (value := machine.load(mapping, containers.place_under(machine, mapping, key))) is not MISSING:
        return value
    if (fallback := attributes.lookup(machine, type(mapping), "__missing__")) is MISSING:
        machine.throw(KeyError(key))
    return machine.call(fallback, mapping, key)


@models_methods((collections.defaultdict,), "__missing__")
def _make_entry(machine: Machine, mapping: object, key: object) -> object:
    if (factory := machine.use(attributes.get(machine, mapping, "default_factory"))) is None:
        machine.throw(KeyError(key))
    machine.call(operator.setitem, mapping, key, value := machine.call(factory))
    return value


@models_methods((*MAPPINGS, set), "__contains__")
def _has_key(machine: Machine, container: Any, key: object) -> object:
    if machine.heap.is_local(container) and type(as_resolved(key)) is SymInt:
        return sequences.is_among(machine, tuple(containers.contents(machine, container)), key)
    return machine.load(container, containers.place_under(machine, container, key)) is not MISSING


@models_methods((frozenset,), "__contains__")
def _has_member(machine: Machine, members: frozenset[object], key: object) -> object:
    is_symbol = type(machine.use(key)) is SymInt
    return (
        sequences.is_among(machine, tuple(members), key)
        if is_symbol
        else frozenset.__contains__(members, machine.key(key))
    )


models_methods(DICTS, "__setitem__")(containers.store)


@models_methods((set,), "add")
def _add(machine: Machine, members: object, key: object) -> None:
    containers.store(machine, members, key, True)


@models_methods((set,), "discard")
def _discard(machine: Machine, members: object, key: object) -> None:
    containers.store(machine, members, key, MISSING)


@models_methods(DICTS, "pop")
def _pop(machine: Machine, container: object, key: object, default: object = MISSING) -> object:
    if (value := machine.load(container, containers.place_under(machine, container, key))) is not MISSING:
        containers.store(machine, container, key, MISSING)
        return value
    return machine.throw(KeyError(key)) if default is MISSING else default


@models_methods(DICTS, "__delitem__")
@models_methods((set,), "remove")
def _remove(machine: Machine, container: object, key: object) -> None:
    _pop(machine, container, key)


@models_methods(DICTS, "setdefault")
def _set_default(machine: Machine, mapping: object, key: object, default: object = None) -> object:
    if (value := machine.load(mapping, containers.place_under(machine, mapping, key))) is MISSING:
        containers.store(machine, mapping, key, value := default)
    return value


@models_methods(DICTS, "update", "__init__")
def _update(machine: Machine, mapping: object, other: object = (), /, **entries: object) -> None:
    # Only an ordered dict goes through the `__setitem__` of a subclass.
    assign = operator.setitem if isinstance(mapping, collections.OrderedDict) else dict.__setitem__
    machine.call(prelude.update, assign, mapping, other, machine.heap.made(entries))


@models_methods(DICTS, "__ior__")
def _merge(machine: Machine, mapping: object, other: object) -> object:
    _update(machine, mapping, other)
    return mapping


@models_methods((collections.defaultdict,), "__init__")
def _initialize_default(
    machine: Machine, mapping: object, factory: object = None, /, *args: object, **entries: object
) -> None:
    attributes.assign(machine, mapping, "default_factory", machine.use(factory))
    _update(machine, mapping, *args, **entries)


@models_methods(DICTS, "fromkeys")
def _from_keys(machine: Machine, kind: type, keys: object, value: object = None) -> object:
    mapping = machine.call(kind)
    for each in iteration.fixed_items(machine, keys):
        machine.call(operator.setitem, mapping, each, value)
    return mapping


@models_methods((set,), "__init__", "update")
def _add_all(machine: Machine, members: object, *iterables: object) -> None:
    for iterable in iterables:
        for each in iteration.fixed_items(machine, iterable):
            containers.store(machine, members, each, True)


def _view(method: str, machine: Machine, mapping: object) -> View:
    return View(mapping, method)


for _name in ("keys", "values", "items"):
    models_methods(MAPPINGS, _name)(functools.partial(_view, _name))


@models_methods(MAPPINGS, "__eq__")
def _equal_mappings(machine: Machine, left: object, right: object) -> object:
    if base_of(right := machine.use(right)) not in MAPPINGS:
        return NotImplemented
    first, second = containers.contents(machine, left), containers.contents(machine, right)
    if first.keys() != second.keys() or (
        base_of(left) is base_of(right) is collections.OrderedDict and list(first) != list(second)
    ):
        return False
    return sequences.are_equal(machine, tuple(first.values()), tuple(second[each] for each in first))


@models_methods((*SEQUENCES, *MAPPINGS), "__ne__")
def _unequal(machine: Machine, left: object, right: object) -> object:
    equal = (sequences.are_equal if isinstance(left, SEQUENCES) else _equal_mappings)(machine, left, right)
    return equal if equal is NotImplemented else sym_not(machine.truth(equal))
