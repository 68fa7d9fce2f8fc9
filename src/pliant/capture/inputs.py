"""Everything that enters a program: arguments, captured tensors and their gradients.

Admitting a value does two things at once. It gives the trace a symbolic stand-in, and it writes the code that checks
and fetches the real value on each call.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pliant.capture.aliasing import pass_on_write, share_history, share_whole_elements, shared_positions
from pliant.capture.conversions import conversion_by_user, is_users_text
from pliant.capture.overlap import Neighbours, overlap
from pliant.capture.snapshot import fetch
from pliant.capture.source import Miss, Source
from pliant.capture.structures import Layout, are_identical, is_container, items_if_laid_out, slot_names, take_apart
from pliant.capture.user_code import is_users_class
from pliant.core import dtypes
from pliant.core.dispatch import refresh
from pliant.core.location import Location
from pliant.core.number import SymFloat
from pliant.core.state import setting, state
from pliant.core.storage import Storage
from pliant.core.tape import Leaf, Node
from pliant.core.tensor import Tensor, escaped
from pliant.graph.ir import Value, live_nodes
from pliant.graph.tracer import Capture, Tracer
from pliant.sizes import SymBool, SymInt
from pliant.sizes.expression import Expression, Size
from pliant.sizes.prover import depends_on_data
from pliant.sizes.scope import Failure

# The `.grad` of a stand-in until the trace reads or assigns it. Only a read needs a guard.
UNREAD: Any = object()


class _Entrance(Node):
    """The history of a stand-in. It notices when a backward pass inside the trace walks up to it."""

    is_reached = False

    @property
    def edges(self) -> Any:
        self.is_reached = True
        return self._edges

    @edges.setter
    def edges(self, edges: Any) -> None:
        self._edges = edges


class LeafEntrance(_Entrance, Leaf):
    """The history of a stand-in for a leaf."""


class HistoryEntrance(_Entrance):
    """The history of a stand-in for a computed tensor. What `backward()` sends here collects in `beyond.grad`."""

    def __init__(self, stand_in: Tensor) -> None:
        self.beyond = stand_in._alias()
        self.beyond._node = Leaf(self.beyond)
        self.is_released = False
        super().__init__((self.beyond,), (stand_in,))

    def backward(self, grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        return grads

    def release(self) -> None:
        self.is_released = True


@dataclass(eq=False)
class TensorInput:
    """A dense tensor from outside, and the names by which generated code knows it."""

    original: Tensor
    stand_in: Tensor
    value: Value
    entrance: LeafEntrance | HistoryEntrance | None
    label: str
    name: str
    array: str
    # A captured tensor is the same object on every call, and has static sizes. Any other is fetched anew.
    is_captured: bool
    is_contiguous: bool
    gradient: Tensor | None = UNREAD
    # Whether the code wrote to it, as opposed to another input that shares its memory.
    is_target: bool = False
    is_aliased: bool = False

    @property
    def is_copied(self) -> bool:
        """Whether the program gets a copy of it."""
        return self.is_aliased or not self.is_contiguous

    @property
    def is_written(self) -> bool:
        """Whether the trace changed its elements."""
        return self.stand_in._storage.writes > 0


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


class ProgramTracer(Tracer):
    """A tracer whose inputs come from a Python call."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.tensors: dict[Tensor, TensorInput] = {}  # by stand-in
        # The expressions for the arrays of those inputs that are not tensors outside.
        self.arrays: dict[Value, str] = {}
        self._neighbours: Neighbours[TensorInput] = Neighbours()
        # For a written input and another that overlaps it, where they do.
        self.aliases: dict[tuple[TensorInput, TensorInput], Tensor] = {}
        self.has_mixed_aliases = False
        self.variables: dict[tuple[int, str], Tensor] = {}  # those that are fetched, by their container's identity
        self.decisions: list[Decision] = []
        self._by_storage: dict[Storage, TensorInput] = {}
        self._is_passing_on = False
        self.integers: list[str] = []
        self.symbol_labels: dict[str, str] = {}  # what each symbol that a call binds stands for, by its name
        self.containers: dict[int, ContainerInput] = {}  # by the identity of the original
        self._unfinished: set[int] = set()
        self.wrappers: list[tuple[Tensor, str]] = []
        self.static_arguments: list[tuple[Any, str]] = []

    def admit(self, value: Any, expression: str, label: str) -> Any:
        """The stand-in for `value`, which `expression` fetches on each call."""
        name = self.source.assign(expression)
        if isinstance(value, Tensor):
            return (
                self._admit_wrapper(value, name, label) if value._is_wrapper else self._admit_dense(value, name, label)
            )
        # A container that is inside itself is taken there as any other object is.
        if is_container(value) and id(value) not in self._unfinished:
            return self._admit_container(value, name, label)
        kind = type(value)
        if kind is int or issubclass(kind, np.signedinteger):
            if -(2**62) < value < 2**62:
                return self._admit_integer(value, name, label)
        elif kind in (float, complex) or issubclass(kind, np.inexact):
            return self._admit_float(value, name, label)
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

    def _admit_integer(self, value: Any, name: str, label: str) -> Any:
        condition = f"type({name}) is {self.source.constant(type(value))} and {-(2**62)} < {name} < {2**62}"
        self.source.guard(condition, Miss(f"{label} is no longer an int"))
        self.integers.append(name if type(value) is int else f"int({name})")
        size = self.add_size_input(int(value))
        self.symbol_labels[str(size.expression)] = label
        return size

    def _admit_float(self, value: Any, name: str, label: str) -> SymFloat:
        kind = type(value)
        self.source.guard(
            f"type({name}) is {self.source.constant(kind)}", Miss(f"{label} is no longer a {kind.__name__}")
        )
        dtype = dtypes.complex128 if np.iscomplexobj(value) else dtypes.float64
        tensor = self.add_input((), dtype, np.array(value, dtype.numpy))
        self.arrays[tensor._data] = self.source.call(np.array, name, self.source.constant(dtype.numpy))
        return SymFloat(tensor)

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

    def _admit_wrapper(self, tensor: Tensor, name: str, label: str) -> Tensor:
        source = self.source
        parts, structure = tensor._flatten()
        miss = Miss(f"{label} is no longer a jagged tensor with the same jagged dimensions")
        source.guard(f"type({name}) is {source.constant(type(tensor))}", miss)
        fetched, fetched_structure = source.unpack(f"{name}._flatten()", 2)
        source.guard(f"{fetched_structure} == {source.constant(structure)} and len({fetched}) == {len(parts)}", miss)
        names = source.unpack(fetched, len(parts))
        stand_ins = [self.admit(part, each, f"a part of {label}") for part, each in zip(parts, names)]
        stand_in = structure.unflatten(stand_ins)
        self.wrappers.append((stand_in, name))
        return stand_in

    def _admit_dense(self, tensor: Tensor, name: str, label: str, shape: Sequence[Size] | None = None) -> Tensor:
        source, data = self.source, tensor._data
        if type(data) is not np.ndarray:
            escaped(tensor)
        if id(tensor) in self.captures:
            known = self.tensors[self.captures[id(tensor)].stand_in]
            source.guard(
                f"{name} is {known.name}",
                Miss(f"{label} is no longer the same tensor as {known.label}", is_circumstance=True),
            )
            return known.stand_in
        kind = type(tensor)
        miss = Miss(f"{label} is no longer a dense {kind.__name__}", is_circumstance=True)
        source.guard(f"type({name}) is {source.constant(kind)}", miss)
        array = source.assign(f"{name}._data")
        has_elements = f"type({array}) is {source.constant(np.ndarray)}"
        source.guard(
            f"{has_elements} and {name}.dtype is {source.constant(tensor.dtype)} and {array}.ndim == {data.ndim}",
            Miss(f"{label} no longer has dtype {tensor.dtype.name} and {data.ndim} dimensions"),
        )
        is_contiguous = data.flags.c_contiguous
        source.guard(
            f"{'' if is_contiguous else 'not '}{array}.flags.c_contiguous",
            Miss(f"{label} is {'no longer' if is_contiguous else 'now'} contiguous", is_circumstance=True),
        )
        if shape is None:
            shape = [self.new_symbol("s") for _ in data.shape]
            self.symbol_labels.update((str(size), f"size {axis} of {label}") for axis, size in enumerate(shape))
        stand_in = self._enter(super().capture(tensor, shape), label, name, array, is_captured=False)
        stand_in.__class__ = kind
        vars(stand_in).update(tags_of(tensor))
        if not is_contiguous:
            self.integers += [f"{array}.strides[{axis}] // {data.itemsize}" for axis in range(data.ndim)]
            stand_in._storage.strides = tuple(self.add_size_input(step // data.itemsize) for step in data.strides)
        return stand_in

    def _enter(self, capture: Capture, label: str, name: str, array: str, is_captured: bool) -> Tensor:
        original, stand_in = capture.original, capture.stand_in
        entrance: LeafEntrance | HistoryEntrance | None = None
        if isinstance(original._node, Leaf):
            entrance = LeafEntrance(stand_in)
            entrance.hooks = {position: dict(hooks) for position, hooks in (original._node.hooks or {}).items()}
        elif original._node is not None:
            entrance = HistoryEntrance(stand_in)
        stand_in._node = entrance
        stand_in._grad = UNREAD
        self.source.add(f"if {name}._view is not None: {self.source.call(refresh, name)}")
        self.source.guard(
            f"{name}._node is {'' if entrance is None else 'not '}None",
            Miss(f"{label} {'now' if entrance is None else 'no longer'} requires grad", is_circumstance=True),
        )
        is_contiguous = original._data.flags.c_contiguous
        self.tensors[stand_in] = TensorInput(
            original, stand_in, capture.value, entrance, label, name, array, is_captured, is_contiguous
        )
        self._by_storage[stand_in._storage] = self.tensors[stand_in]
        self._neighbours.add(original._data, self.tensors[stand_in])
        for target in [known for known in self._neighbours.near(original._data) if known.is_target]:
            self._pass_on(target, self.tensors[stand_in])
        return stand_in

    def written(self, storage: Storage) -> None:
        target = self._by_storage.get(storage)
        if target is not None and not self._is_passing_on:
            target.is_target = True
            for other in self._neighbours.near(target.original._data):
                if other is not target:
                    self._pass_on(target, other)

    def _pass_on(self, target: TensorInput, other: TensorInput) -> None:
        source, arrays = self.source, (target.original._data, other.original._data)
        if not overlap(*arrays):
            return
        if not share_whole_elements(*arrays):
            self.has_mixed_aliases = True
            return
        if (target, other) not in self.aliases:
            target.is_aliased = other.is_aliased = True
            positions = self.add_input(other.value.shape, dtypes.int64, shared_positions(*arrays))
            self.arrays[positions._data] = source.call(shared_positions, target.array, other.array)
            self.aliases[target, other] = positions
        is_recorded = target.stand_in._node is not target.entrance
        if is_recorded:
            is_recorded = share_history(target.original, other.original)
            miss = Miss(
                f"{target.label} and {other.label} are {'no longer' if is_recorded else 'now'} views of one tensor",
                is_circumstance=True,
            )
            source.guard(f"{source.call(share_history, target.name, other.name)} is {is_recorded}", miss)
        self._is_passing_on = True
        try:
            with self.recording(), setting(grad_enabled=is_recorded):
                pass_on_write(target.stand_in, other.stand_in, self.aliases[target, other])
        finally:
            self._is_passing_on = False

    # What the traced code finds by itself.

    def capture(self, tensor: Tensor, shape: Sequence[Size] | None = None) -> Capture:
        capture = super().capture(tensor, shape)
        label = f"the {tensor.dtype.name} tensor of shape {tensor._data.shape} that is used at {self.location()}"
        self._enter(capture, label, self.source.constant(tensor), self.source.variable(), is_captured=True)
        if not tensor._data.flags.c_contiguous:
            capture.stand_in._storage.strides = tuple(step // tensor.dtype.itemsize for step in tensor._data.strides)
        return capture

    def adopt(self, tensor: Tensor) -> Tensor:
        stand_in = super().adopt(tensor)
        if stand_in is tensor or any(tensor is fetched for fetched in self.variables.values()):
            return stand_in
        if not (known := self.tensors[stand_in]).is_captured:
            miss = Miss(
                f"{known.label} is no longer the tensor that is also used directly",
                self.location(),
                is_circumstance=True,
            )
            self.source.guard(f"{known.name} is {self.source.constant(tensor)}", miss)
        return stand_in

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

    def gradient_of(self, tensor: Tensor) -> Tensor | None:
        if tensor._grad is UNREAD:
            known = self.tensors[tensor]
            gradient, label = known.original._grad, f"the gradient of {known.label}"
            name = self.source.assign(f"{known.name}._grad")
            if gradient is None:
                self.source.guard(
                    f"{name} is None", Miss(f"{label} is no longer None", self.location(), is_circumstance=True)
                )
            elif gradient._is_wrapper:
                gradient = self._admit_wrapper(gradient, name, label)
            else:
                gradient = self._admit_dense(gradient, name, label, known.value.shape)
            tensor._grad = known.gradient = gradient
        return tensor._grad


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
