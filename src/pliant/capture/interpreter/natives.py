"""Calls out of the interpreter into Pliant's ops, and back from there into the user's functions."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pliant.capture.control import runs
from pliant.capture.control.branches import TooHeavy
from pliant.capture.control.steps import Cursor, Steps
from pliant.capture.interpreter.frames import Generator
from pliant.capture.log.forms import Form, take_apart
from pliant.capture.log.places import CONTENTS, base_of
from pliant.capture.log.values import ATOMS, SYMBOLS, Unsupported, View, is_atom
from pliant.capture.models import arrays, attributes, containers, iteration
from pliant.capture.origins import Origin, is_built_in, name_of, origin_of
from pliant.capture.structures import MISSING, is_container
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.sizes.scope import using_scope

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

# An op would call these of an argument, and nothing would see what they read.
_CONVERSIONS = ("__array__", "__dlpack__", "__float__", "__getitem__", "__index__", "__int__", "__torch_function__")
# These only hand their arguments on to the user's functions.
_RELAYS = (
    "pliant.autograd.function",
    "pliant.capture.control_flow",
    "pliant.func",
    "pliant.jit",
    "pliant.utils.checkpoint",
)


class Followed:
    """A callable that an op has been given. The interpreter runs it, unless the trace is over."""

    def __init__(self, bridge: Bridge, function: Callable[..., Any]) -> None:
        self.bridge = bridge
        self.__wrapped__ = function

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if state.follower != self.bridge.machine.follow:
            return self.__wrapped__(*args, **kwargs)
        return self.bridge.call_back(self.__wrapped__, args, kwargs)


class Bridge:
    """Converts values on their way between the interpreter and code that is called as it is."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._originals = machine.heap.originals
        # The exceptions that ops have raised.
        self.errors: set[int] = set()
        self._passing: BaseException | None = None
        # The latest of those, with its op.
        self.last_failure: tuple[BaseException | None, object] = None, None

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, object]) -> Any:
        """Call one of Pliant's ops."""
        machine, tracer = self.machine, state.interpreter
        relays = type(function) is types.FunctionType and function.__globals__["__name__"].startswith(_RELAYS)
        args = [self.outward(value, relays) for value in args]
        kwargs = {name: self.outward(value, relays) for name, value in kwargs.items()}
        nodes = tracer.graph.nodes  # type: ignore[union-attr]
        count = len(nodes)
        try:
            result = machine.native(self._with_followed_closure(function), *args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            self.last_failure = self.last_failure if self.has_come_through(error) else (error, function)
            if machine.is_thrown(error) and not self.has_come_through(error) and "except" in machine.handlers():
                self.errors.add(id(error))
            raise
        if len(nodes) > count:
            machine.idle_instructions = 0
            machine.needs_python_on_failure = machine.needs_python_on_failure or machine.is_handled
            if machine.is_light and any(value.shape for node in nodes[count:] for value in node.outputs):
                raise TooHeavy("an arm works on tensors")
        return self.inward(result, is_new=True)

    def aside(self, function: Callable[..., Any], /, *args: object, is_thrown: bool = True, **kwargs: object) -> Any:
        """Call a function as it would run without a trace. Unless `is_thrown`, an error in it ends the trace."""
        with setting(interpreter=None, follower=None, location=None), using_scope(None):
            return self.machine.native(function, *args, **kwargs) if is_thrown else function(*args, **kwargs)

    def call_back(self, function: object, args: Any, kwargs: dict[str, object]) -> object:
        """Call the user's function for an op."""
        try:
            kwargs = {name: self.inward(value) for name, value in kwargs.items()}
            return self.outward(self.machine.call(function, *map(self.inward, args), **kwargs), relays=True)
        except Exception as error:
            self._passing = error
            raise

    def has_come_through(self, error: BaseException) -> bool:
        """Whether an op has only let an exception of the interpreter's pass."""
        return error is self._passing

    def _with_followed_closure(self, function: Any) -> Any:
        """A wrapper of Pliant's, such as `vmap` makes, may hold the user's function."""
        if type(function) is not types.FunctionType or not _wraps_users_code(function):
            return function
        cells = list(function.__closure__ or ())
        for position, value in enumerate(map(CONTENTS.read, cells)):
            if value is not function and _is_users_code(value):
                cells[position] = types.CellType(self.outward(self.machine.paths.fixed(value, "a function"), True))
        copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def outward(self, value: object, relays: bool = False) -> Any:
        """`value` without anything that only the interpreter understands."""
        if type(value) in ATOMS or type(value) is Tensor:
            return value
        used = self.machine.use(value)
        converted = self._outward(used, relays)
        if converted is not used and not isinstance(converted, Tensor):
            self._originals[id(converted)] = converted, used
        return converted

    def _outward(self, value: Any, relays: bool) -> object:
        machine, heap, kind = self.machine, self.machine.heap, type(value)
        if (
            is_atom(value)
            or isinstance(value, (Tensor, *SYMBOLS, Followed))
            or value is MISSING
            or heap.is_native(value)
        ):
            return value
        if kind is np.ndarray:
            return arrays.for_op(machine, value)
        if kind is Steps or kind is View:
            return self.outward(iteration.settled(machine, value), relays)
        if kind is Generator or kind is Cursor:
            return self._items(value)
        if (base := base_of(value)) is not None and (not relays or kind.__module__ in ("builtins", "collections")):
            items = containers.contents(machine, value)
            if issubclass(base, dict):
                return heap.made({key: self.outward(item, relays) for key, item in items.items()})
            return heap.made(
                (set if base is set else list)(self.outward(item, relays) for item in runs.expanded(items))
            )
        if callable(value) and not relays and attributes.lookup(machine, kind, "__iter__") is not MISSING:
            return [self.outward(item) for item in iteration.fixed_items(machine, value)]
        if callable(value) and not isinstance(value, type):
            return self._with_followed_closure(value) if _is_op(value) else machine.follow(value)
        if isinstance(value, tuple | slice) or (relays and heap.is_local(value) and not isinstance(value, type)):
            return self._with_parts(value, lambda part: self.outward(part, relays))
        return self._other(value, relays)

    def _with_parts(self, value: object, convert: Callable[[object], object]) -> object:
        form, parts = take_apart(value) or (Form(object), [])
        converted = list(map(convert, parts))
        return value if all(a is b for a, b in zip(parts, converted)) else self.machine.heap.made(form.build(converted))

    def _other(self, value: object, relays: bool) -> object:
        machine, kind = self.machine, type(value)
        if origin_of(kind) is Origin.NATIVE and (record := machine.heap.record(value)) is not None:
            machine.paths.pin(record.origin)
        elif not relays and not isinstance(value, type):
            if attributes.lookup(machine, kind, "__iter__") is not MISSING:
                return [self.outward(item) for item in iteration.fixed_items(machine, value)]
            if any(attributes.lookup(machine, kind, name) is not MISSING for name in _CONVERSIONS):
                raise Unsupported(f"it gives an op a {name_of(kind)}")
        return value

    def _items(self, iterator: object) -> Iterator[object]:
        while (item := iteration.advance(self.machine, iterator)) is not MISSING:
            yield self.outward(item)

    def inward(self, value: Any, is_new: bool = False) -> Any:
        """What an op has given back or passed on, as the interpreter had it."""
        kind, heap = type(value), self.machine.heap
        if kind is Tensor or kind in ATOMS:
            return value
        if kind is Followed:
            return value.__wrapped__
        if id(value) in self._originals:
            return self._originals[id(value)][1]
        if isinstance(value, tuple):
            return self._with_parts(value, lambda part: self.inward(part, is_new))
        if is_container(value) and id(value) not in heap.records and (is_new or not heap.is_local(value)):
            # An op that takes containers apart has made this one.
            form, parts = take_apart(heap.made(value)) or (Form(object), [])
            form.fill(value, [self.inward(part, True) for part in parts])
            return value
        if kind is types.GeneratorType or (is_built_in(kind) and hasattr(kind, "__next__")):
            heap.natives[id(value)] = heap.made(value)
        elif kind is types.FunctionType and value.__closure__ and origin_of(value) is Origin.NATIVE and is_new:
            heap.made(value)
        return value


def _is_op(function: Any) -> bool:
    """Whether a callable needs no following, as one of Pliant's ops or of Python's operators does not."""
    function = function.__func__ if type(function) is types.MethodType else function
    return origin_of(function) in (Origin.NATIVE, Origin.PURE) or getattr(function, "__module__", None) == "_operator"


_wrappers: weakref.WeakKeyDictionary[types.FunctionType, bool] = weakref.WeakKeyDictionary()


def _wraps_users_code(function: types.FunctionType) -> bool:
    if function.__closure__ and function not in _wrappers:
        _wrappers[function] = False
        _wrappers[function] = any(_is_users_code(CONTENTS.read(cell)) for cell in function.__closure__)
    return bool(function.__closure__) and _wrappers[function]


def _is_users_code(value: object) -> bool:
    if not callable(value) or isinstance(value, type | Followed):
        return False
    return not _is_op(value) or (type(value) is types.FunctionType and _wraps_users_code(value))
