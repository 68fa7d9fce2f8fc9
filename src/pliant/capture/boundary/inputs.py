"""Everything that enters a program: arguments, captured tensors and their gradients.

Admitting a value does two things at once. It gives the trace a symbolic stand-in, and it writes the code that checks
and fetches the real value on each call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pliant.autograd.traced_tape import HistoryTracer
from pliant.capture.boundary.aliasing import pass_on_write, share_history, share_whole_elements, shared_positions
from pliant.capture.boundary.overlap import Neighbours, overlap
from pliant.capture.boundary.source import Miss, Source
from pliant.core import dtypes
from pliant.core.arrays import is_array
from pliant.core.batch_axes import BatchAxis, sole_batch_axis
from pliant.core.dispatch import refresh
from pliant.core.memory import offset_in_block
from pliant.core.number import SymFloat
from pliant.core.state import setting
from pliant.core.storage import InputPlace, Storage
from pliant.core.tape import Edge, Leaf, TapeNode
from pliant.core.tensor import Tensor, escaped
from pliant.graph.ir import Value
from pliant.graph.tracer import Capture
from pliant.primitives.views import detach
from pliant.sizes import SymInt
from pliant.sizes.expression import Extent
from pliant.sizes.symbolic import wrap

# The `.grad` of a stand-in until the trace reads or assigns it. Only a read needs a guard.
UNREAD: Any = object()


class _Entrance(TapeNode):
    """The history of a stand-in. It notices when a backward pass inside the trace walks up to it."""

    is_reached = False

    def origins(self) -> list[Edge | None]:
        return self._edges

    @property
    def edges(self) -> list[Edge | None]:
        self.is_reached = True
        return self._edges

    @edges.setter
    def edges(self, edges: list[Edge | None]) -> None:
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
    # The stand-in as it was when the trace first assigned its `.data`.
    former: Tensor | None = None
    # Its histories since a write has cut off the one that it came with.
    later_histories: set[TapeNode | None] = field(default_factory=set)

    @property
    def memory(self) -> Tensor:
        """What stands for the memory that the tensor came with."""
        return self.stand_in if self.former is None else self.former

    @property
    def edge(self) -> Edge | None:
        """Where its gradient leaves the trace, which may itself have called `requires_grad_`."""
        node = self.entrance or self.stand_in._node
        return (node, 0) if isinstance(node, Leaf | HistoryEntrance) else None

    @property
    def new_data(self) -> Tensor | None:
        """What the trace last assigned to its `.data`, unless it has the memory that it came with."""
        if self.former is None or (view := self.stand_in._view) is None:
            return None
        origin = view.parent
        while origin._view is not None and origin._view.primitive is detach:
            origin = origin._view.parent
        return None if origin is self.former else view.parent

    @property
    def is_copied(self) -> bool:
        """Whether the program gets a copy of it."""
        return self.is_aliased or not self.is_contiguous

    @property
    def is_written(self) -> bool:
        """Whether the trace changed its elements."""
        return self.memory._storage.writes > 0


class _Place(InputPlace):
    """The place of a tensor from outside. Its offset becomes an input of the program only if the trace asks for it."""

    def __init__(self, tracer: ProgramTracer, original: Tensor, name: str) -> None:
        self._tracer, self._original, self._name = tracer, original, name
        self._offset: int | None = None

    def use(self) -> None:
        self.is_used = True

    def offset(self) -> int:
        self.use()
        if self._offset is None:
            width, source = self._original.dtype.itemsize, self._tracer.source
            self._tracer.integers.append(f"{source.constant(offset_in_block)}({self._name}) // {width}")
            self._offset = self._tracer.add_size_input(offset_in_block(self._original) // width, lower=0) * width
        return self._offset


class ProgramTracer(HistoryTracer):
    """A tracer whose inputs come from a Python call."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.keeps_python = True
        # Says which of the inputs that do not require grad are to be traced as if they did.
        self.assumes_history: Callable[[Tensor, bool], bool] = lambda tensor, is_captured: False
        self.tensors: dict[Tensor, TensorInput] = {}  # by stand-in
        # The expressions for the arrays of those inputs that are not tensors outside.
        self.arrays: dict[Value, str] = {}
        self._neighbours: Neighbours[TensorInput] = Neighbours()
        # For a written input and another that overlaps it, where they do.
        self.aliases: dict[tuple[TensorInput, TensorInput], Tensor] = {}
        # Whether a write reaches another input in a way that no program follows.
        self.has_mixed_aliases = False
        self._by_storage: dict[Storage, TensorInput] = {}
        self._is_passing_on = False
        self.integers: list[str] = []
        self.symbol_labels: dict[str, str] = {}  # what each symbol that a call binds stands for, by its name
        self.wrappers: list[tuple[Tensor, str]] = []

    def admit_tensor(self, tensor: Tensor, name: str, label: str, shape: Sequence[Extent] | None = None) -> Tensor:
        """The stand-in for the tensor that the variable `name` holds on each call. Without `shape`, sizes are free."""
        if tensor._is_wrapper:
            return self._admit_wrapper(tensor, name, label)
        stand_in = self._admit_dense(tensor, name, label, shape)
        axis = sole_batch_axis(tensor)
        is_same = f"{self.source.call(sole_batch_axis, name)} == {axis}"
        miss = Miss(f"{label} has the batch of a jagged tensor elsewhere, or no longer lacks one", is_circumstance=True)
        self.source.guard(f"(not {name}._batch or {is_same})" if axis is None else is_same, miss)
        if axis is not None:
            stand_in._batch = (BatchAxis(axis),)
        return stand_in

    def admit_integer(self, value: int | np.integer, name: str, label: str) -> SymInt:
        """The symbol for the int that the variable `name` holds on each call."""
        condition = f"type({name}) is {self.source.constant(type(value))} and {-(2**62)} < {name} < {2**62}"
        self.source.guard(condition, Miss(f"{label} is no longer an int"))
        self.integers.append(name if type(value) is int else f"int({name})")
        size = self.add_size_input(int(value))
        self.symbol_labels[str(size.expression)] = label
        return size

    def admit_float(self, value: complex | np.inexact, name: str, label: str) -> SymFloat:
        """The symbol for the float or complex number that the variable `name` holds on each call."""
        kind = type(value)
        self.source.guard(
            f"type({name}) is {self.source.constant(kind)}", Miss(f"{label} is no longer a {kind.__name__}")
        )
        dtype = dtypes.complex128 if np.iscomplexobj(value) else dtypes.float64
        tensor = self.add_input((), dtype, np.array(value, dtype.numpy))
        self.arrays[tensor._data] = self.source.call(np.array, name, self.source.constant(dtype.numpy))
        return SymFloat(tensor)

    def _admit_wrapper(self, tensor: Tensor, name: str, label: str) -> Tensor:
        source = self.source
        parts, structure = tensor._flatten()
        miss = Miss(f"{label} is no longer a jagged tensor with the same jagged dimensions")
        source.guard(f"type({name}) is {source.constant(type(tensor))}", miss)
        fetched, fetched_structure = source.unpack(f"{name}._flatten()", 2)
        source.guard(f"{fetched_structure} == {source.constant(structure)} and len({fetched}) == {len(parts)}", miss)
        names = source.unpack(fetched, len(parts))
        stand_ins = [self._admit_dense(part, each, f"a part of {label}") for part, each in zip(parts, names)]
        stand_in = structure.unflatten(stand_ins)
        self.wrappers.append((stand_in, name))
        return stand_in

    def _admit_dense(self, tensor: Tensor, name: str, label: str, shape: Sequence[Extent] | None = None) -> Tensor:
        source, data = self.source, tensor._data
        if not is_array(data):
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
        source.guard(
            f"type({array}) is {source.constant(type(data))}", Miss(f"{label} is no longer on {tensor.device}")
        )
        source.guard(
            f"{name}.dtype is {source.constant(tensor.dtype)} and {array}.ndim == {data.ndim}",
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
        # The example of a program that is being saved brings strides of its own.
        if not is_contiguous or tensor._storage.strides:
            self.integers += [f"{array}.strides[{axis}] // {data.itemsize}" for axis in range(data.ndim)]
            examples = tensor._storage.strides or [step // data.itemsize for step in data.strides]
            stand_in._storage.strides = tuple(wrap(self.add_size_input(step).expression) for step in examples)
        return stand_in

    def _enter(self, capture: Capture, label: str, name: str, array: str, is_captured: bool) -> Tensor:
        original, stand_in = capture.original, capture.stand_in
        entrance: LeafEntrance | HistoryEntrance | None = None
        if isinstance(original._node, Leaf):
            entrance = LeafEntrance(stand_in)
            entrance.hooks = {position: dict(hooks) for position, hooks in (original._node.hooks or {}).items()}
        elif original._node is not None or self.assumes_history(original, is_captured):
            entrance = HistoryEntrance(stand_in)
        stand_in._node = entrance
        stand_in._grad = UNREAD
        stand_in._storage.place = _Place(self, original, name)
        self.source.add(f"if {name}._view is not None: {self.source.call(refresh, name)}")
        self.source.add(f"if {name}._storage.on_write: {name}._storage.before_read()")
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
            if storage.place is not None and storage.place.cut_histories:
                target.later_histories.add(target.memory._node)
            for other in self._neighbours.near(target.original._data):
                if other is not target:
                    self._pass_on(target, other)

    def rebinding(self, tensor: Tensor) -> Tensor:
        former = tensor._step_aside()
        if (known := self.tensors.get(tensor)) is not None and known.former is None:
            known.former = former
        return former

    def _pass_on(self, target: TensorInput, other: TensorInput) -> None:
        source, arrays = self.source, (target.original._data, other.original._data)
        if not overlap(*arrays):
            return
        is_recorded = target.memory._node is not target.entrance
        if not share_whole_elements(*arrays) or (is_recorded and share_history(target.original, other.original)):
            self.has_mixed_aliases = True
            return
        if (target, other) not in self.aliases:
            target.is_aliased = other.is_aliased = True
            positions = self.add_input(other.value.shape, dtypes.int64, shared_positions(*arrays))
            self.arrays[positions._data] = source.call(shared_positions, target.array, other.array)
            self.aliases[target, other] = positions
        if is_recorded:
            miss = Miss(f"{target.label} and {other.label} are now views of one tensor", is_circumstance=True)
            source.guard(f"not {source.call(share_history, target.name, other.name)}", miss)
        self._is_passing_on = True
        try:
            with self.recording(), setting(grad_enabled=False):
                pass_on_write(target.memory, other.memory, self.aliases[target, other])
        finally:
            self._is_passing_on = False

    # What the traced code finds by itself.

    def capture(self, tensor: Tensor, shape: Sequence[Extent] | None = None) -> Capture:
        capture = super().capture(tensor, shape)
        label = f"the {tensor.dtype.name} tensor of shape {tensor._data.shape} that is used at {self.location()}"
        self._enter(capture, label, self.source.constant(tensor), self.source.variable(), is_captured=True)
        if not tensor._data.flags.c_contiguous:
            capture.stand_in._storage.strides = tuple(step // tensor.dtype.itemsize for step in tensor._data.strides)
        return capture

    def adopt(self, tensor: Tensor) -> Tensor:
        stand_in = super().adopt(tensor)
        if stand_in is tensor:
            return stand_in
        if not (known := self.tensors[stand_in]).is_captured:
            miss = Miss(
                f"{known.label} is no longer the tensor that is also used directly",
                self.location(),
                is_circumstance=True,
            )
            self.source.guard(f"{known.name} is {self.source.constant(tensor)}", miss)
        return stand_in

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
