"""Calls of functions that depend on their arguments alone. Each runs at one of three times.

- On constants, it runs now.
- On data from outside, or on numbers that are known by then, each call of the program makes it before the native code.
  The result is then one more value from outside.
- On symbolic values it is deferred, and runs after the native code, unless the trace needs the result.
"""

from __future__ import annotations

import enum
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from pliant.capture.boundary.source import as_tuple
from pliant.capture.control import runs
from pliant.capture.control.steps import Cursor, Steps
from pliant.capture.interpreter.frames import Generator
from pliant.capture.log.effects import Effect
from pliant.capture.log.forms import take_apart
from pliant.capture.log.places import base_of
from pliant.capture.log.records import Record
from pliant.capture.log.values import (
    ATOMS,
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
from pliant.capture.models import containers, iteration
from pliant.capture.models.registry import models
from pliant.capture.origins import Origin, name_of, origin_of
from pliant.capture.structures import MISSING
from pliant.core.dispatch import current
from pliant.core.state import state
from pliant.core.tape import Leaf, TapeNode
from pliant.core.tensor import Tensor, from_data

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

_Function = TypeVar("_Function", bound=Callable[..., object])

_CONSTANTS = (
    type,
    enum.Enum,
    types.ModuleType,
    types.BuiltinFunctionType,
    np.ufunc,
    types.UnionType,
    types.GenericAlias,
)
# The functions whose result is a string.
_TEXT = frozenset({str, repr, ascii, format, str.join, str.format, str.__mod__, str.__add__})


class Early(NamedTuple):
    """A value that each call can compute before the native code."""

    expression: str
    example: Any
    # What it is computed from, in terms that mean the same in the next trace.
    sources: Hashable
    varies: bool = False


def fix(machine: Machine, value: object) -> None:
    """Rely on an object from outside being the very same on each call."""
    if (record := machine.heap.records.get(id(value))) is not None:
        machine.paths.pin(record.origin)


def early(machine: Machine, value: Any) -> Early | None:
    """How to get `value` before the native code runs, if it is plain data that is known by then."""
    heap, source, kind = machine.heap, machine.heap.source, type(value)
    if kind is Pending:
        if is_atom(value.example):
            machine.paths.guard_type(value)
            return Early(value.name, value.example, value.path, machine.paths.varies(value))
        return early(machine, machine.use(value))
    if is_atom(value) or (isinstance(value, _CONSTANTS) and not heap.is_local(value)):
        return Early(source.literal(value), value, value)
    if kind in SYMBOLS:
        found = machine.paths.early_number(value)
        return found and Early(*found, None, True)
    if kind is Deferred:
        return _early_call(machine, value.function, value.args, dict(value.kwargs))
    if (record := heap.records.get(id(value))) is not None:
        return _early_data(machine, record)
    if not isinstance(value, tuple | list | slice) or (apart := heap.parts(value)) is None:
        return None
    parts: list[Any] = [early(machine, part) for part in apart[1]]
    if None in parts:
        return None
    expressions, examples, sources, varies = zip(*parts) if parts else ((),) * 4
    items = as_tuple(expressions)
    return Early(
        items if kind is tuple else source.call(apart[0].build, items), apart[0].build(examples), sources, any(varies)
    )


def _early_data(machine: Machine, record: Record) -> Early | None:
    heap, origin, value = machine.heap, record.origin, record.origin.example
    if type(value) is np.ndarray:
        if heap.arrays_written or value.dtype.hasobject:
            return None
        heap.arrays_read += [] if origin in heap.arrays_read else [origin]
    elif type(value) is bytearray:
        pass
    elif record.overlay or type(value) is not base_of(value) or not _holds_atoms(value):
        return None
    else:
        machine.paths.guard(origin, heap.source.call(_holds_atoms, origin.name), "holds other things than constants")
    heap.read_whole(record)
    return Early(origin.name, value, origin.path, origin.variation is Variation.ALL)


def _holds_atoms(container: Any) -> bool:
    kinds = {*map(type, container), *map(type, container.values() if isinstance(container, dict) else ())}
    return all(kind in ATOMS or issubclass(kind, np.number) for kind in kinds)


def _early_call(machine: Machine, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> Early | None:
    parts: list[Any] = [early(machine, value) for value in (*args, *kwargs.values())]
    if None in parts:
        return None
    keywords = dict(zip(kwargs, parts[len(args) :]))
    examples = [_protected(part.example) for part in parts]
    # An error is not the code's to handle, since nothing guards that it would happen again.
    example = machine.bridge.aside(
        function, *examples[: len(args)], **dict(zip(kwargs, examples[len(args) :])), is_thrown=False
    )
    expressions = [part.expression for part in parts[: len(args)]], {k: part.expression for k, part in keywords.items()}
    sources = name_of(function), *(part.sources for part in parts)
    return Early(machine.paths.call(function, *expressions), example, sources, any(part.varies for part in parts))


def _protected(value: object) -> object:
    """A function that writes to an array is not pure after all, and fails on this."""
    if type(value) is not np.ndarray:
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def derive(machine: Machine, function: Any, *args: object, **kwargs: object) -> Pending | None:
    """The result of a call that each call of the program makes before the native code, if it can."""
    if (found := _early_call(machine, function, args, kwargs)) is None:
        return None
    derived = machine.paths.derived(
        found.example, found.expression, f"the result of {name_of(function)}", found.sources, found.varies
    )
    for value in map(as_resolved, args):
        if id(value) in machine.heap.records:
            # If the call later changes what this was made from, it is not a constant.
            derived.path = machine.heap.records[id(value)].origin.path, found.sources
    return derived


def asked_before_each_call(function: _Function) -> _Function:
    """Mark a function that reads state which no compiled call changes. Its result is one more value from outside."""

    @models(function)
    def model(machine: Machine, /, *args: object) -> Pending:
        if (derived := derive(machine, function, *args)) is None:
            raise Unsupported(f"it gives {name_of(function)} something that is not known before the call")
        return derived

    return function


class Snapshot:
    """Copies the arguments of a call as they are now. Symbolic values stay, and Python's objects become plain data."""

    def __init__(self, machine: Machine, is_text: bool, on_object: Callable[[object], object] | None = None) -> None:
        self.machine, self.is_text, self.on_object = machine, is_text, on_object
        self.is_symbolic = False
        # Whether the function may change an argument, so that it cannot run later.
        self.has_arrays = False

    def of(self, value: Any) -> Any:
        """The copy of one value."""
        machine, heap, kind = self.machine, self.machine.heap, type(value)
        if kind is Outcome and value.is_memory and not self.is_text:
            machine.use(value)
        if kind is Pending and is_atom(value.example) and (self.is_text or machine.paths.varies(value)):
            machine.paths.guard_type(value)
        elif kind is Choice:
            value = Choice(value.condition, self.of(value.if_true), self.of(value.if_false))
        elif kind not in (Deferred, Outcome, runs.Run) and not isinstance(value := machine.use(value), SYMBOLS):
            return self._of_object(value)
        elif not heap.is_local(value) and type(value) not in SYMBOLS:
            raise Unsupported("it makes text of a jagged size")
        self.is_symbolic = True
        return value

    def _of_object(self, value: Any) -> object:
        machine, heap, kind = self.machine, self.machine.heap, type(value)
        if is_atom(value) or value is MISSING or isinstance(value, _CONSTANTS) or id(value) in heap.natives:
            return value
        if isinstance(value, Tensor) and self.is_text:
            self.is_symbolic = True
            return _shown(value) if machine.paths.dialect is None else from_data(current(value._unwrap())._data)
        if kind in (Steps, View):
            return self.of(iteration.settled(machine, value))
        if kind in (Cursor, Generator) and self.on_object is None:
            return self.of(iteration.items(machine, value))
        is_outside = id(value) in heap.records
        if kind is np.ndarray and not is_outside:
            self.has_arrays = True
            is_free = id(value) not in heap.sealed and (len(heap.trials) == 1 or id(value) in heap.trials[-1].made)
            return value.copy() if self.on_object else value if is_free else _protected(value)
        is_plain = kind.__module__ in ("builtins", "collections", "types") or isinstance(value, tuple | BaseException)
        if is_plain and is_outside and base_of(value) is kind and self.on_object is None:
            return self.of(containers.contents(machine, value))
        if is_plain and (apart := heap.parts(value)) is not None and not callable(value):
            keys = (*apart[0].keys, *(apart[1] if isinstance(value, set | frozenset) else ()))
            if all(early(machine, key) for key in keys):
                return heap.made(apart[0].build([self.of(part) for part in apart[1]]))
        if self.on_object is not None:
            return self.on_object(value)
        is_function = kind is types.FunctionType and origin_of(value) in (Origin.PURE, Origin.NATIVE)
        if is_function or (origin_of(kind) is Origin.PURE and kind is not np.ndarray):
            fix(machine, value)
            return value
        raise Unsupported(f"Python needs the contents of a {kind.__name__}")


class _ShownHistory(TapeNode):
    """Lets a copy of a tensor print as the tensor would."""

    def __init__(self, tensor: Tensor, name: str) -> None:
        super().__init__((), (tensor,))
        self.attach((tensor,))
        self._name = name

    def name(self) -> str:
        return self._name


def _as_shown(tensor: Tensor, kind: type, history: str | None) -> Tensor:
    tensor = tensor._alias()
    tensor.__class__ = kind
    if history:
        _ShownHistory(tensor, history)
    return tensor if history != "" else tensor.requires_grad_()


def _shown(tensor: Tensor) -> object:
    """A tensor as it is now, whatever is written to it later."""
    if tensor._is_wrapper:
        parts, structure = tensor._flatten()
        return Deferred(structure.unflatten, (tuple(map(_shown, parts)),))
    node = tensor._node
    history = None if node is None else "" if isinstance(node, Leaf) else node.name()
    return Deferred(_as_shown, (from_data(current(tensor)._data), type(tensor), history))


def frozen(machine: Machine, value: Any) -> Any:
    """Part of a snapshot, with the example's value for each symbol, under guards."""
    if type(value) is Deferred and value.function is _as_shown:
        raise Unsupported("Python needs text that is made of a tensor")
    value = machine.use(value)
    if isinstance(value, Tensor):
        raise Unsupported("Python needs the elements of a tensor")
    if isinstance(value, SYMBOLS):
        return machine.freeze(value)
    if runs.has_run(value):
        value = runs.expanded(value)
    if (apart := machine.heap.parts(value)) is None:
        return value
    return apart[0].build([frozen(machine, part) for part in apart[1]])


def call(
    machine: Machine, function: Any, args: Sequence[object], kwargs: dict[str, object], may_defer: bool = True
) -> Any:
    """The result of a pure function, which may be lazy."""
    values = (*args, *kwargs.values())
    if all(type(value) in ATOMS for value in values):
        return _result(machine, machine.native(function, *args, **kwargs))
    is_text = function in _TEXT or getattr(function, "__name__", "") in ("dumps", "pformat")
    outside = [each for each in (_data_in(machine, value) for value in values) if each is not None]
    if outside and may_defer:
        if (derived := derive(machine, function, *args, **kwargs)) is not None:
            return derived
        if any(type(each) is np.ndarray for each in outside):
            snapshot = Snapshot(machine, False, on_object=lambda value: _only_arrays(function, value))
            outcome = Outcome(f"{name_of(function)} on an array that it has changed, or with a number from a tensor")
            machine.heap.log(Effect(function, snapshot.of(tuple(args)), snapshot.of(tuple(kwargs.items())), outcome))
            return outcome
    snapshot = Snapshot(machine, is_text)
    deferred = Deferred(
        function, snapshot.of(tuple(args)), snapshot.of(tuple(kwargs.items())), str if is_text else None
    )
    if snapshot.is_symbolic and may_defer and not snapshot.has_arrays and "except" not in machine.handlers():
        return deferred
    if snapshot.is_symbolic and is_text and not any(map(_may_fail, deferred.args)):
        return deferred
    return _call_now(machine, deferred)


@models(inspect.signature)
def _signature(machine: Machine, subject: object, /, **options: object) -> object:
    """The signature of a function or a method, which does not depend on the method's object."""
    subject = machine.use(subject)
    function = subject.__func__ if type(subject) is types.MethodType else subject
    if options or type(function) is not types.FunctionType or machine.heap.is_local(function):
        return call(machine, inspect.signature, (subject,), options)
    fix(machine, function)
    bound = function if function is subject else types.MethodType(function, object())
    return _result(machine, machine.native(inspect.signature, bound))


def _may_fail(value: object) -> bool:
    """Making text of a number fails for all numbers or for none, but that of a value of unknown class may."""
    return type(value) is Outcome


def model(function: Callable[..., object], machine: Machine, /, *args: object, **kwargs: object) -> object:
    """`call`, in the form of a model."""
    return call(machine, function, args, kwargs)


def _data_in(machine: Machine, value: object) -> object:
    """The array or the container from outside that `value` is, if it is one."""
    example = value.example if type(value) is Pending else value
    if type(example) in (np.ndarray, bytearray) or base_of(example) is not None:
        return used if id(used := machine.use(value)) in machine.heap.records else None
    return None


def _only_arrays(function: object, value: object) -> object:
    if type(value) is not np.ndarray:
        raise Unsupported(f"it gives {name_of(function)} a {type(value).__name__}")
    return value


def _call_now(machine: Machine, deferred: Deferred) -> object:
    args, kwargs = frozen(machine, (deferred.args, deferred.kwargs))
    try:
        return _result(machine, machine.native(deferred.function, *args, **dict(kwargs)))
    except ValueError as error:
        if "read-only" in str(error):
            raise Unsupported(
                "it changes a NumPy array in a captured branch or loop, or one that a tensor has"
            ) from None
        raise


def _result(machine: Machine, value: Any) -> Any:
    if not is_atom(value) and type(value) is not tuple and not isinstance(value, _CONSTANTS):
        if id(value) not in machine.heap.records and not (type(value) is np.ndarray and value.base is not None):
            machine.heap.made(value)
        if (type(value) is not np.ndarray and take_apart(value) is None) or origin_of(type(value)) is Origin.PURE:
            machine.heap.natives.update({} if type(value) is np.ndarray else {id(value): value})
    return value


def as_list(tensor: Tensor) -> object:
    """`tolist` of whichever library's tensor the caller gets."""
    return tensor.tolist()


def forced(machine: Machine, deferred: Deferred) -> object:
    """The result of a deferred call, now."""
    tracer, value = machine.forced.get(deferred, (None, None))
    if tracer is not machine.tracer and tracer is not state.interpreter:
        if deferred.function is as_list:
            value = machine.bridge.call(Tensor.tolist, deferred.args, {})
        else:
            found = early(machine, (deferred.args, deferred.kwargs))
            is_derived = found is not None and found.varies
            value = derive(machine, deferred.function, *deferred.args, **dict(deferred.kwargs)) if is_derived else None
            is_operator = getattr(deferred.function, "__module__", None) == "_operator"
            if value is None and is_operator and any(type(each) is Deferred for each in deferred.args):
                # Its other operand may be able to stay symbolic.
                value = machine.call(deferred.function, *map(machine.use, deferred.args))
            value = _call_now(machine, deferred) if value is None else value
        machine.forced[deferred] = state.interpreter, value
    return value
