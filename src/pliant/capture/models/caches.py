"""Functions under `functools.cache` or `lru_cache`. What a cache holds is state, and is loaded like any other."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pliant.capture.boundary.source import Miss
from pliant.capture.log.heap import Heap
from pliant.capture.log.values import Unsupported
from pliant.capture.models import pure
from pliant.capture.models.registry import models_instances
from pliant.capture.origins import Origin, name_of, origin_of
from pliant.core.state import state
from pliant.graph.errors import CaptureError

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine


def _entries(cached: Any) -> tuple[dict[object, object], object]:
    """The dict of a cache, and what sets keywords apart in its keys. Only the garbage collector is told of them."""
    held = gc.get_referents(cached)
    position = max(place for place, each in enumerate(held) if each is cached.__wrapped__)
    return held[position - 1], held[position + 1]


def _key(cached: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    is_typed = cached.cache_parameters()["typed"]
    if not is_typed and not kwargs and len(args) == 1 and type(args[0]) in (int, str):
        return args[0]
    keywords = (_entries(cached)[1], *(part for pair in kwargs.items() for part in pair)) if kwargs else ()
    return (*args, *keywords, *(map(type, (*args, *kwargs.values())) if is_typed else ()))


@models_instances(functools._lru_cache_wrapper)
def _call_cached(machine: Machine, cached: Any, /, *args: object, **kwargs: object) -> object:
    heap, source, function = machine.heap, machine.heap.source, cached.__wrapped__
    pure.fix(machine, cached)
    origin = origin_of(function)
    snapshot = pure.Snapshot(machine, is_text=False, on_object=lambda value: value)
    snapshot.of((args, tuple(kwargs.values())))
    # A library caches to save time, so its function may be followed for every size at once.
    if origin in (Origin.NATIVE, Origin.PURE) or (snapshot.is_symbolic and origin is not Origin.USER):
        return machine.call(function, *args, **kwargs)
    places = [heap.item(machine.key(each)) for each in (*args, *kwargs.values())]
    if not all(place.expression for place in places):
        if origin is not Origin.USER:
            return machine.call(function, *args, **kwargs)
        raise Unsupported(f"it calls the cached function {name_of(function)} on an object that it has made")
    for place in places:
        if (found := heap.origin(place.key)) is not None:
            machine.paths.pin(found)
    given = tuple(place.real_key for place in places[: len(args)])
    keywords = {name: place.real_key for name, place in zip(kwargs, places[len(args) :])}
    entries, key = _entries(cached)[0], _key(cached, given, keywords)
    # What another library's models cache is a fact about the installation, or a constant.
    if key not in entries and not (machine.paths.dialect and origin is Origin.LIBRARY):
        _refuse_early_call(machine, function, given, keywords)
    value = machine.bridge.aside(cached, *given, **keywords, is_thrown=False)
    if key not in entries:
        raise Unsupported(f"it calls {name_of(function)}, whose cache keeps nothing")
    label = f"the cached result of {name_of(function)}"
    source.guard(f"{source.constant(key)} in {source.constant(entries)}", Miss(f"{label} is gone", state.location))
    hit = functools.partial(cached, *given, **keywords)
    return machine.paths.derived(value, source.call(hit), label, (id(cached), tuple(map(id, given))), False)


def _refuse_early_call(machine: Machine, function: Callable[..., object], args: Any, kwargs: dict[str, object]) -> None:
    """A miss runs the function now, ahead of the rest of the call. Raise if that could make a difference."""
    if len(machine.heap.trials) > 1:
        raise CaptureError(f"it calls {name_of(function)}, which has no cached result yet")
    ours = machine.heap
    has_changes = ours.trials[0].effects or any(known.is_written for known in machine.tracer.tensors.values())
    theirs = machine.rehearse(function, args, kwargs) if type(function) is types.FunctionType else None
    if has_changes if theirs is None else _interferes(ours, theirs) or _interferes(theirs, ours):
        raise Unsupported(
            f"it calls {name_of(function)} for the first time, after changing what that may read", is_passing=True
        )


def _interferes(first: Heap, second: Heap) -> bool:
    """Whether one trace changes something that another uses."""
    for identity, record in first.records.items():
        other = second.records.get(identity)
        if other and record.written and (other.is_read_whole or record.written & (other.written | other.loaded.keys())):
            return True
    written = (known.original for known in first.paths.tracer.tensors.values() if known.is_written)
    return any(id(tensor) in second.paths.tracer.captures for tensor in written) or bool(
        first.unsettled and second.unsettled
    )
