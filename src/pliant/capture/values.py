"""Python values on their way into a program and out of it."""

from __future__ import annotations

import collections
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pliant.capture.boundary.inputs import ProgramTracer
from pliant.capture.boundary.results import Results
from pliant.capture.boundary.source import Miss, Source
from pliant.capture.conversions import conversion_by_user, is_users_text
from pliant.capture.snapshot import fetch
from pliant.capture.structures import Layout, are_identical, is_container, items_if_laid_out, slot_names, take_apart
from pliant.capture.user_code import is_users_class
from pliant.core import dtypes
from pliant.core.dispatch import current
from pliant.core.location import Location
from pliant.core.number import SymFloat
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.graph.ir import Value, live_nodes
from pliant.sizes import SymBool, SymInt
from pliant.sizes.expression import Expression
from pliant.sizes.prover import depends_on_data
from pliant.sizes.scope import Failure


@dataclass
class ContainerInput:
    """A container among the arguments, and the copy of it that the trace got."""

    name: str
    copy: Any
    layout: Layout
    items: list[Any]

    @property
    def is_changed(self) -> bool:
        """Whether the trace changed its copy."""
        layout, items = take_apart(self.copy)
        return layout != self.layout or not are_identical(items, self.items)


class Decision(NamedTuple):
    """A guard that the user's own code caused, by branching on a symbolic value or by freezing one."""

    location: Location
    is_branch: bool
    # Whether a function, such as `max`, asked rather than a statement.
    is_in_call: bool
    is_from_data: bool


class CallTracer(ProgramTracer):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.variables: dict[tuple[int, str], Tensor] = {}  # those that are fetched, by their container's identity
        self.decisions: list[Decision] = []
        self.containers: dict[int, ContainerInput] = {}  # by the identity of the original
        self._unfinished: set[int] = set()
        self.static_arguments: list[tuple[Any, str]] = []

    def admit(self, value: Any, expression: str, label: str) -> Any:
        """The stand-in for `value`, which `expression` fetches on each call."""
        name = self.source.assign(expression)
        if isinstance(value, Tensor):
            stand_in = self.admit_tensor(value, name, label)
            if not value._is_wrapper:
                vars(stand_in).update(tags_of(value))
            return stand_in
        # A container that is inside itself is taken there as any other object is.
        if is_container(value) and id(value) not in self._unfinished:
            return self._admit_container(value, name, label)
        kind = type(value)
        if kind is int or issubclass(kind, np.signedinteger):
            if -(2**62) < value < 2**62:
                return self.admit_integer(value, name, label)
        elif kind in (float, complex) or issubclass(kind, np.inexact):
            return self.admit_float(value, name, label)
        remedy = "; pass a tensor in place of an array" if isinstance(value, np.ndarray) else ""
        self.source.guard_same(name, value, Miss(f"{label} is no longer {brief(value)}{remedy}"))
        self.static_arguments.append((value, label))
        return value

    def admit_variable(self, container: Any, key: Any) -> None:
        """Fetch the tensor in a global or a closure variable on each call. The code sees the tensor itself."""
        tensor = fetch(container, key)
        if type(tensor) is Tensor and id(tensor) not in self.captures:
            source, shape = self.source, tensor._data.shape
            name = source.assign(source.fetch(container, key))
            self._admit_dense(tensor, name, key, shape)
            source.guard(f"{name}._data.shape == {shape}", Miss(f"{key} no longer has shape {shape}"))
            self.variables[id(container), key] = tensor

    def _admit_container(self, container: Any, name: str, label: str) -> Any:
        source = self.source
        if id(container) in self.containers:
            known = self.containers[id(container)]
            source.guard(f"{name} is {known.name}", Miss(f"{label} is no longer passed twice"))
            return known.copy
        layout, items = take_apart(container)
        if is_users_class(layout.kind):
            self.static_arguments.append((layout.kind, label))
        miss = Miss(f"{label} is no longer a {layout.kind.__name__} with the same {len(items)} entries")
        if isinstance(container, tuple | list) and not layout.kind.__dictoffset__:
            source.guard(f"type({name}) is {source.constant(layout.kind)} and len({name}) == {len(items)}", miss)
            names = source.unpack(name, len(items))
        else:
            fetched = source.assign(source.call(items_if_laid_out, name, source.constant(layout)))
            source.guard(f"{fetched} is not None", miss)
            names = source.unpack(fetched, len(items))
        self._unfinished.add(id(container))
        items = [self.admit(item, each, label + step) for item, each, step in zip(items, names, layout.labels())]
        self._unfinished.remove(id(container))
        copy = layout.build(items)
        if not isinstance(container, tuple):
            self.containers[id(container)] = ContainerInput(name, copy, layout, items)
        return copy

    def record_check(self, margin: Expression, failure: Failure | None) -> None:
        super().record_check(margin, failure)
        if failure is None and (conversion := conversion_by_user()):
            self.decisions.append(Decision(self.location(), *conversion, self.is_from_data(margin)))

    def formats_values(self) -> bool:
        return is_users_text(in_region=state.interpreter is not self)

    def is_from_data(self, size: Expression) -> bool:
        """Whether `size` depends on the elements of tensors, and not just on sizes and on numbers that were passed."""
        if not depends_on_data(size):
            return False
        nodes = live_nodes(self.graph.nodes, [Value((size,), dtypes.bool)], keep_effects=False)
        inputs = {value for node in nodes for value in node.inputs}
        return any(known.value in inputs for known in self.tensors.values())

    def is_fixed(self, tensor: Tensor) -> bool:
        return not any(tensor is fetched for fetched in self.variables.values())


class CallResults(Results):
    def __init__(self, tracer: CallTracer, existing: Mapping[int, Any], constructed: Collection[int]) -> None:
        super().__init__(tracer)
        self._known.update({id(each.copy): (each.copy, each.name) for each in tracer.containers.values()})
        self._existing = {**existing, **{id(value): value for value, _ in tracer.static_arguments}}
        self._constructed = constructed

    def _new_expression(self, value: Any) -> str:
        source = self.source
        if isinstance(value, Tensor | SymInt | SymBool | SymFloat):
            name = super()._new_expression(value)
            if isinstance(value, Tensor) and not value._is_wrapper and current(value) not in self.tracer.tensors:
                for key, tag in tags_of(value).items():
                    self._container_lines.append(f"{name}.__dict__[{key!r}] = {self.expression(tag)}")
            return name
        if type(value) is slice:
            return source.call(slice, *map(self.expression, (value.start, value.stop, value.step)))
        if id(value) in self._existing:
            return source.constant(value)
        # What the trace made and its caller could change is made again by each call.
        if type(value) is collections.deque:
            return self._statement(source.call(collections.deque, self._items(value), repr(value.maxlen)))
        if type(value) in (set, bytearray, np.ndarray):
            return self._statement(f"{source.constant(value)}.copy()")
        if type(value) is types.MethodType and id(value.__self__) in self._constructed:
            return source.call(types.MethodType, source.constant(value.__func__), self.expression(value.__self__))
        if not (is_container(value) or id(value) in self._constructed or holds_traced(value, set())):
            return source.constant(value)
        layout, items = take_apart(value)
        if layout.kind is tuple:
            return self._items(items)
        if isinstance(value, tuple | list | dict):
            return self._statement(source.call(layout.build, self._items(items)))
        # An object gets its name before its attributes, which may lead back to it.
        name = self._statement(source.call(layout.kind.__new__, source.constant(layout.kind)))
        self._known[id(value)] = (value, name)
        self._container_lines.append(source.call(layout.fill, name, self._items(items)))
        return name


def is_traced(value: Any) -> bool:
    """Whether `value` is a tensor or a number that exists only in a trace."""
    if isinstance(value, Tensor):
        return type(value._unwrap()._data) is not np.ndarray
    return isinstance(value, SymInt | SymBool | SymFloat)


def holds_traced(value: Any, seen: set[int]) -> bool:
    """Whether there are traced values among the items and attributes of `value`, other than in what has been `seen`."""
    if isinstance(value, Tensor | SymInt | SymBool | SymFloat):
        return is_traced(value)
    is_opaque = isinstance(value, type | types.ModuleType | types.FunctionType) or id(value) in seen
    if is_opaque or not (is_container(value) or hasattr(value, "__dict__") or slot_names(type(value))):
        return False
    seen.add(id(value))
    return any(holds_traced(item, seen) for item in take_apart(value)[1])


def tags_of(tensor: Tensor) -> dict[str, Any]:
    """The attributes that the user has set on a dense tensor."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def brief(value: Any) -> str:
    """A value in a few words, for the reason of a recompile."""
    if value is None or type(value) in (bool, int, float, complex, str, dtypes.DType):
        return repr(value)[:60]
    return f"the same {type(value).__name__}"
