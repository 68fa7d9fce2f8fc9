"""Turn a value from outside into what the trace has in its place: a constant, a symbol, a copy or a record."""

from __future__ import annotations

import collections
import enum
import gc
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from pliant.capture.boundary.source import Miss
from pliant.capture.log.forms import take_apart
from pliant.capture.log.values import (
    Pending,
    Variation,
    View,
    is_atom,
)
from pliant.capture.origins import Origin, is_built_in, is_model, origin_of
from pliant.core.state import state
from pliant.core.tensor import Tensor

if TYPE_CHECKING:
    from pliant.capture.log.heap import Heap

PINNED = (
    *(type, types.ModuleType, types.CodeType, types.BuiltinFunctionType, enum.Enum, np.ufunc, types.UnionType),
    *(property, staticmethod, classmethod, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.ClassMethodDescriptorType),
)
_VIEWS = {
    type(getattr(kind(), name)()): name
    for kind in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
}
_LONGEST_CONSTANT_TUPLE = 16


def resolved(heap: Heap, pending: Pending) -> object:
    """What stands for `pending`, under the guards that make it right."""
    paths, example, kind = heap.paths, pending.example, type(pending.example)
    if kind is not bool and is_atom(example) and issubclass(kind, int | float | complex | np.inexact | np.int64):
        return paths.number(pending)
    if is_atom(example) or (kind in (frozenset, slice) and all(map(is_atom, take_apart(example)[1]))):  # type: ignore[index]
        paths.varies(pending)
        return paths.constant(pending)
    if issubclass(kind, Tensor):
        return _tensor(heap, pending)
    if issubclass(kind, tuple) or kind is slice:
        return _tuple(heap, pending)
    if kind is types.MethodType or (kind is types.BuiltinMethodType and _is_bound(example)):
        return _method(heap, pending)
    if kind in _VIEWS:
        paths.guard_type(pending)
        mapping = paths.child(
            pending, "mapping", _viewed(example), heap.source.call(_viewed, pending.name), pending.label
        )
        return View(mapping, _VIEWS[kind])
    if example is state:
        return state
    is_function = kind is types.FunctionType
    if isinstance(example, PINNED) or (is_function and not (_is_local_def(example) and paths.varies(pending))):
        paths.pin(pending)
        if isinstance(example, type | types.ModuleType | types.FunctionType | enum.Enum):
            heap.outside(example, getattr(example, "__name__", pending.label))
        return example
    if is_model(kind):
        pending.variation = Variation.NONE
    heap.enter(pending)
    return example


def _tensor(heap: Heap, pending: Pending) -> Tensor:
    if (known := heap.tensors.get(id(pending.example))) is None:
        known = heap.tensors[id(pending.example)] = heap.paths.tensor(pending), pending
        heap.tensor_origins[id(known[0])] = pending
    else:
        miss = Miss(f"{pending.label} is no longer the same tensor as {known[1].label}", is_circumstance=True)
        heap.source.guard(f"{pending.name} is {known[1].name}", miss)
        if known[1].name in heap.paths.lookups.pinned:
            heap.paths.lookups.pinned.add(pending.name)
    return known[0]


def _tuple(heap: Heap, pending: Pending) -> object:
    """A tuple from outside may be the very object that a constant of the code is, so the trace has a copy."""
    paths, example = heap.paths, pending.example
    form, parts = take_apart(example)  # type: ignore[misc]
    is_simple = len(parts) == form.length <= _LONGEST_CONSTANT_TUPLE and all(map(is_atom, parts))
    if is_simple and pending.variation is Variation.NONE and not paths.varies(pending):
        return paths.constant(pending)
    paths.guard_type(pending)
    if isinstance(example, tuple):
        length = heap.source.call(tuple.__len__, pending.name) if form.kind is not tuple else f"len({pending.name})"
        paths.guard(pending, f"{length} == {form.length}", f"no longer has {form.length} items")
    is_plain = form.kind is tuple
    taken = pending.name if is_plain else f"{heap.source.call(take_apart, pending.name)}[1]"
    labels = (f"{pending.label}[{position}]" for position in range(len(parts)))
    items = [
        paths.entered(Pending(part, name, (pending.path, position), label, pending.variation, pending.location))
        for position, (part, name, label) in enumerate(zip(parts, heap.source.unpack(taken, len(parts)), labels))
    ]
    copy = form.build([*items[: form.length], *map(heap.resolve, items[form.length :])] if form.length else items)
    if parts:
        heap.copies[id(copy)] = copy, pending
    return copy


def _method(heap: Heap, pending: Pending) -> types.MethodType:
    paths, name = heap.paths, pending.name
    example: Any = pending.example
    paths.guard_type(pending)
    owner = paths.child(pending, "__self__", example.__self__, f"{name}.__self__", f"{pending.label}.__self__")
    if type(example) is types.MethodType:
        function = heap.resolve(paths.child(pending, "__func__", example.__func__, f"{name}.__func__", pending.label))
    else:
        paths.guard(pending, f"{name}.__name__ == {heap.source.literal(example.__name__)}", "is another method")
        function = next(vars(base)[example.__name__] for base in paths.guard_type(owner).__mro__ if _has(base, example))
    method = types.MethodType(function, owner)  # type: ignore[arg-type]
    heap.copies[id(method)] = method, pending
    return method


def _viewed(view: object) -> object:
    """The dict itself. Its view shows only a proxy."""
    return gc.get_referents(view)[0]


def _is_bound(function: Any) -> bool:
    """Whether a built-in function is a method of an instance, rather than part of a module or a class."""
    owner = function.__self__
    return not isinstance(owner, types.ModuleType | type) and any(_has(base, function) for base in type(owner).__mro__)


def _has(base: type, method: Any) -> bool:
    return is_built_in(base) and method.__name__ in vars(base)


def _is_local_def(function: Any) -> bool:
    """Whether running some code again makes another function that is just like this one."""
    return "<" in function.__code__.co_qualname and origin_of(function) in (Origin.USER, Origin.LIBRARY)
