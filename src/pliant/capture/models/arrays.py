"""NumPy's arrays. One from outside is read before the native code runs, written after it, or passed to it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pliant.capture.log.effects import Effect
from pliant.capture.log.records import Loss
from pliant.capture.log.values import Unsupported, as_resolved
from pliant.capture.models import pure
from pliant.capture.models.registry import MODELS
from pliant.capture.structures import is_same
from pliant.core.tensor import Tensor
from pliant.graph.errors import CaptureError

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

_CHANGING = frozenset({"__setitem__", "fill", "partition", "put", "sort"})
_REFUSED = frozenset({"dump", "resize", "setfield", "setflags", "tofile"})


def call_method(
    machine: Machine, method: Any, array: np.ndarray, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """A method of an array."""
    if method.__name__ in _REFUSED or type(array) is not np.ndarray or array.dtype.hasobject:
        raise Unsupported(f"it calls {method.__name__} of a {type(array).__name__}")
    if method.__name__ in _CHANGING and id(array) in machine.heap.records and not kwargs:
        _write(machine, method, array, args)
        return None
    if method.__name__ == "__getitem__" and (value := _just_written(machine, array, *args)) is not None:
        return value
    return pure.call(machine, method, (array, *args), kwargs)


def _just_written(machine: Machine, array: np.ndarray, key: object) -> object:
    """The element that the latest effect has assigned, if that is the one asked for and it is stored as it is."""
    effects = machine.heap.trials[-1].effects
    if not effects or type(last := effects[-1]) is not Effect or last.function is not np.ndarray.__setitem__:
        return None
    kind = {np.dtype(np.float64): float, np.dtype(np.int64): int}.get(array.dtype)
    is_element = type(key) is int and array.ndim == 1 and last.args[0] is array and is_same(last.args[1], key)
    if is_element and kind is not None and isinstance(last.args[2], kind):
        machine.paths.guard(
            origin := machine.heap.records[id(array)].origin,
            f"{origin.name}.dtype == {machine.heap.source.constant(array.dtype)}",
            "has another dtype",
        )
        return last.args[2]
    return None


def operate(machine: Machine, function: Callable[..., object], name: str, left: object, right: object) -> object:
    """An operator, of which one operand is an array and none is a tensor."""
    if name[0] == "i" and type(left) is np.ndarray and id(left) in machine.heap.records:
        _write(machine, function, left, (right,))
        return left
    return pure.call(machine, function, (left, right), {})


def _write(machine: Machine, function: object, array: np.ndarray, args: Sequence[object]) -> None:
    heap, origin = machine.heap, machine.heap.records[id(array)].origin
    if "except" in machine.handlers():
        raise Unsupported("it writes to a NumPy array inside a `try`")
    if function is np.ndarray.__setitem__ and not heap.arrays_written:
        # A bad index should be found before anything has been changed.
        pure.derive(machine, operator.getitem, array, args[0])
    snapshot = pure.Snapshot(machine, is_text=True, on_object=_only_array)
    heap.log(Effect(function, (array, *map(snapshot.of, args))))
    heap.arrays_written += [] if origin in heap.arrays_written else [origin]
    for each in (origin, *heap.arrays_read):
        if np.may_share_memory(each.example, array):
            machine.paths.note_replaced(each)


def _only_array(value: object) -> object:
    if type(value) is not np.ndarray:
        raise Unsupported(f"it writes a {type(value).__name__} to a NumPy array")
    return value


def _seeded(make: Callable[..., object], machine: Machine, seed: object = None) -> object:
    """A generator that the call makes from a seed draws the same numbers each time."""
    if (seed := pure.frozen(machine, pure.Snapshot(machine, is_text=False).of(seed))) is None:
        raise Unsupported("it makes a random generator without a seed")
    generator = machine.heap.made(machine.native(make, seed))
    machine.heap.natives[id(generator)] = generator
    return generator


for _make in (np.random.default_rng, np.random.RandomState):
    MODELS[_make] = functools.partial(_seeded, _make)


def draw(machine: Machine, generator: object, name: str, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """A method of such a generator."""
    if len(machine.heap.trials) > 1 and id(generator) not in machine.heap.trials[-1].made:
        raise CaptureError("a NumPy generator from before a branch or a loop draws inside it")
    if name in ("seed", "shuffle", "spawn") or "out" in kwargs:
        raise Unsupported(f"it calls {name} of a NumPy generator")
    return pure.call(machine, getattr(generator, name), args, kwargs, may_defer=False)


def for_op(machine: Machine, array: np.ndarray) -> Any:
    """What an op gets for an array: a tensor if it is from outside, and otherwise a copy that is the program's own."""
    heap = machine.heap
    if (record := heap.records.get(id(array))) is None:
        return array.copy()
    heap.read_whole(record)
    if heap.arrays_written:
        raise Unsupported("it makes a tensor of a NumPy array after writing to one")
    if "tensor" not in record.derived:
        record.derived["tensor"] = machine.paths.array(record.origin)
    return record.derived["tensor"]


def after_op(machine: Machine, op: object, args: Sequence[object], result: object) -> object:
    """The result of an op, which may share memory with an array that the call has made."""
    array = as_resolved(args[0]) if args else None
    if type(array) is not np.ndarray or not isinstance(result, Tensor):
        return result
    if id(array) in machine.heap.records:
        # Unlike a tensor, an array is converted to the default dtype by this constructor.
        return result.to(Tensor().dtype) if op is Tensor else result
    if type(result._data) is not np.ndarray:
        return result
    # A write to the tensor must not be there for the next call, and one to the array would not reach it.
    result, loss = result.clone(), Loss(array, "it writes to a NumPy array that it has made, or to a tensor over it")
    owner, before = array if array.base is None else array.base, array.copy()
    machine.heap.sealed[id(owner)] = machine.heap.sealed[id(array)] = loss
    machine.heap.promises.append((lambda: array.tobytes() == before.tobytes() and not result._storage.writes, loss))
    return result
