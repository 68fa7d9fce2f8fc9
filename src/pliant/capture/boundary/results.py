"""Everything that leaves a program: results, and what is assigned to gradients, modules and arguments."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable

from pliant.autograd.history_conditions import condition_of
from pliant.autograd.mutation import rebind
from pliant.autograd.region_aliases import choices, refuse_hidden_views
from pliant.autograd.watching import is_partial_view, why_withheld, withhold
from pliant.capture.boundary.inputs import ProgramTracer
from pliant.capture.boundary.source import Source, as_tuple
from pliant.core import dtypes
from pliant.core.batch_axes import BatchAxis
from pliant.core.dispatch import apply, current
from pliant.core.layout import confirm_uncopied
from pliant.core.number import SymFloat
from pliant.core.primitive import Primitive
from pliant.core.state import state
from pliant.core.storage import DataStorage, Storage
from pliant.core.tape import Edge, Leaf, history_of
from pliant.core.tensor import Tensor, View
from pliant.core.types import Params
from pliant.graph.errors import NeedsGuards
from pliant.jagged.parts import home_of, keep_equal, part_in
from pliant.primitives.creation import number
from pliant.primitives.views import detach, reshape
from pliant.sizes import SymBool, SymInt
from pliant.sizes.symbolic import unwrap

_NUMBERS = (SymInt, SymBool, SymFloat)


class Results:
    """The outputs that the graph needs, and the code that makes Python values of them.

    In that code `output_3` is the tensor for the graph's fourth output, or the array if it stands for a number.
    `call_node` is the call on the tape.
    """

    def __init__(self, tracer: ProgramTracer) -> None:
        self.tracer = tracer
        self.source: Source = tracer.source
        self.outputs: list[Tensor] = []
        self.numbers: set[int] = set()
        # The results that are views, which each call makes again and gives their history.
        self.views: list[Tensor] = []
        self.new_leaves: list[Tensor] = []
        self.with_gradients: list[Tensor] = []  # the new leaves, and the results that retain their gradients
        self._tensors: dict[Tensor, str] = {}
        self._passed: set[Tensor] = set()  # what a result is on the runs that pass it through a branch or a loop
        self._tensor_lines: list[str] = []
        self._container_lines: list[str] = []
        # By identity: the objects that have an expression already. Holding them keeps identities apart.
        self._known: dict[int, tuple[object, str]] = {id(copy): (copy, name) for copy, name in tracer.wrappers}

    def add_output(self, tensor: Tensor) -> str:
        """Make `tensor` an output of the graph."""
        self.outputs.append(tensor)
        return f"output_{len(self.outputs) - 1}"

    def expression(self, value: object) -> str:
        """An expression for what `value` is on each call."""
        if id(value) not in self._known:
            self._known[id(value)] = (value, self._new_expression(value))
        return self._known[id(value)][1]

    def _new_expression(self, value: object) -> str:
        source = self.source
        if isinstance(value, Tensor):
            if not value._is_wrapper:
                return self._dense(current(value))
            parts, structure = value._flatten()
            # It may be what an untaken arm has left, which fits nothing and goes unused.
            options = ["is_checked=False"] if value.is_nested else []
            return self._statement(source.call(structure.unflatten, self._items(parts), *options))
        if isinstance(value, _NUMBERS):
            return self._number(value)
        return source.constant(value)

    def _items(self, items: Iterable[object]) -> str:
        return as_tuple(map(self.expression, items))

    def _statement(self, expression: str) -> str:
        name = self.source.variable()
        self._container_lines.append(f"{name} = {expression}")
        return name

    def _number(self, value: SymInt | SymBool | SymFloat) -> str:
        if isinstance(value, SymFloat):
            tensor = current(value.tensor)
        elif isinstance(size := unwrap(value), int):
            return repr(bool(size) if isinstance(value, SymBool) else size)
        else:
            tensor = number(value, dtypes.bool if isinstance(value, SymBool) else dtypes.int64)
        self.numbers.add(len(self.outputs))
        return f"{self.add_output(tensor)}.item()"

    def _dense(self, tensor: Tensor) -> str:
        if tensor in self.tracer.tensors:
            return self.tracer.tensors[tensor].name
        if tensor not in self._tensors:
            self._tensors[tensor] = self.source.variable()
            if isinstance(tensor._node, Leaf):
                self.new_leaves.append(tensor)
            if isinstance(tensor._node, Leaf) or tensor.retains_grad:
                self.with_gradients.append(tensor)
            if tensor._batch:
                axes = as_tuple(self.source.call(BatchAxis, *map(self.expression, axis)) for axis in tensor._batch)
                self._container_lines.append(f"{self._tensors[tensor]}._batch = {axes}")
        return self._tensors[tensor]

    def histories(self) -> list[Edge]:
        """The history of every tensor that has an expression so far, and of those that they may be made from."""
        return [edge for edge in map(history_of, self._ancestors()) if edge is not None]

    def _ancestors(self) -> Iterable[Tensor]:
        found: dict[Tensor, None] = {}
        pending = list(self._tensors)
        while pending:
            if (tensor := pending.pop()) not in found:
                found[tensor] = None
                pending += _origins(tensor)
                pending += [] if tensor._view is None else [tensor._view.parent]
        return found

    def finish(self) -> list[str]:
        """The statements that must run before any expression is evaluated.

        A tensor that shares memory with an input or with another result is rebuilt as the same view of it.
        """
        inputs = self.tracer.tensors.values()
        moved = {known.name: self._dense(detach(new)) for known in inputs if (new := known.new_data) is not None}
        refuse_hidden_views(self._tensors, [known.memory for known in inputs])
        if any(is_partial_view(history_of(tensor)) for tensor in self._tensors):
            raise NeedsGuards("it gives its caller a view whose history a captured branch or loop decides")
        self._passed = {other for tensor in self._ancestors() for other in _origins(tensor)}
        shared = shared_memories(self._tensors, [known.memory for known in inputs])
        defined = {known.memory: known.name for known in inputs}
        for known in inputs:
            if known.former is not None and known.name not in moved:
                defined[known.stand_in] = known.name
        for tensor, name in self._tensors.items():
            self._tensor_lines.append(f"{name} = {self._define(tensor, shared, defined)}")
            if reason := why_withheld(history_of(tensor)):
                self._tensor_lines.append(self.source.call(withhold, name, self.source.constant(reason)))
        self._tensor_lines += [self.source.call(rebind, name, memory) for name, memory in moved.items()]
        for known in inputs:
            if known.former is not None and known.stand_in._node is not known.former._node:
                if known.stand_in._node is known.entrance:
                    # What was written through its old views is no part of its history.
                    history = self.source.assign(f"({known.name}._node, {known.name}._output_index)")
                    self._tensor_lines.append(f"{known.name}._set_history(*{history})")
                else:
                    self._give_history(known.stand_in, known.name)
        return self._tensor_lines + self._container_lines

    def _history_if_any(self, tensor: Tensor, name: str) -> None:
        if tensor._node is not None and (condition := condition_of(history_of(tensor))) is not True:
            self._tensor_lines.append(f"if not {self.expression(condition)}: {name}._node = None")

    def _give_history(self, tensor: Tensor, name: str) -> None:
        if tensor._node is not None and not isinstance(tensor._node, Leaf):
            self.views.append(tensor)
            self._tensor_lines.append(f"call_node.adopt({name})")
            self._history_if_any(tensor, name)

    def _define(self, tensor: Tensor, shared: set[Storage], defined: dict[Tensor, str]) -> str:
        if tensor in defined:
            return defined[tensor]
        view, name = tensor._view, self.source.variable()
        is_leaf = isinstance(tensor._node, Leaf)
        is_shared = home_of(tensor._storage) in shared
        if is_shared and view is None and (part := part_in(tensor._storage)):
            whole = self._define(current(part.whole), shared, defined)
            indices = as_tuple(self.add_output(current(index)) for index in part.indices)
            made = self.source.call(keep_equal, self.add_output(tensor), whole, indices, repr(part.may_overlap))
        elif view is None or not is_shared:
            made = output = self.add_output(tensor)
            self._history_if_any(tensor, made)
            for choice in choices(tensor._storage) if view is None and not is_leaf else ():
                if choice.brings_gradient_to(tensor) or home_of(choice.other._storage) in shared:
                    other = choice.other
                    known = self.tracer.tensors.get(other)
                    if known is not None and known.new_data is not None:
                        raise NeedsGuards("a branch or a loop may pass on a tensor whose `.data` it has assigned")
                    base = self._define(current(other), shared, defined) if known is None else known.name
                    chosen = functools.reduce(self._view, choice.steps, base)
                    if choice.steps and tensor._node is not None:
                        chosen = self.source.call(_with_history, chosen, output)
                    made = f"{chosen} if {self.expression(choice.condition())} else {made}"
        else:
            confirm_uncopied(tensor)
            made = self._view(self._define(current(view.parent), shared, defined), view)
        self._tensor_lines.append(f"{name} = {made}")
        if (
            view is not None
            and is_shared
            and (tensor in self._tensors or tensor in self._passed or not view.is_tracked)
        ):
            self._give_history(tensor, name)
        if type(tensor) is not Tensor:
            self._tensor_lines.append(f"{name}.__class__ = {self.source.constant(type(tensor))}")
        if is_leaf:
            self._tensor_lines.append(f"{name}.requires_grad_()")
        defined[tensor] = name
        return name

    def _view(self, parent: str, view: View) -> str:
        params = ", ".join(f"{key!r}: {self._param(param)}" for key, param in view.params.items())
        flags = repr(view.is_tracked), repr(view.is_versioned)
        return self.source.call(view_again, parent, self.source.constant(view.primitive), f"{{{params}}}", *flags)

    def _param(self, param: object) -> str:
        return as_tuple(map(self._param, param)) if isinstance(param, tuple) else self.expression(param)


def shared_memories(results: Iterable[Tensor], inputs: Iterable[Tensor]) -> set[Storage]:
    """The memories that a caller can reach in more than one way, and those of the results that may be in one."""
    homes = [_possible_homes(tensor) for tensor in results]
    sharers = collections.Counter(home for possible in homes for home in possible)
    shared = {storage for storage, count in sharers.items() if count > 1} | {tensor._storage for tensor in inputs}
    for possible in homes:
        shared.update(possible[: max((k for k, home in enumerate(possible) if home in shared), default=0)])
    return shared


def _possible_homes(tensor: Tensor) -> list[Storage]:
    """The memory of a dense tensor, and then each that a branch or a loop may have passed through in its place."""
    found: dict[Storage, None] = {}
    pending = [tensor]
    while pending:
        tensor = pending.pop()
        if (home := home_of(tensor._storage)) not in found:
            found[home] = None
            pending += _origins(tensor)
    return list(found)


def _origins(tensor: Tensor) -> list[Tensor]:
    """What the result of a branch or a loop may be, or be a view of."""
    return [each.other for each in choices(tensor._storage)]


def _with_history(view: Tensor, output: Tensor) -> Tensor:
    """What the program computed from a view, it computed from its own output."""
    view._node, view._output_index = output._node, output._output_index
    return view


def view_again(parent: Tensor, primitive: Primitive, params: Params, is_tracked: bool, is_versioned: bool) -> Tensor:
    """The view that a trace has made, of a tensor whose strides may be others."""
    grad_enabled, state.grad_enabled = state.grad_enabled, is_tracked
    try:
        # For the strides of this call, a reshape may have to copy.
        tensor = parent.reshape(params["shape"]) if primitive is reshape else apply(primitive, (parent,), params)
    finally:
        state.grad_enabled = grad_enabled
    if not is_versioned:
        tensor._storage, tensor._view = DataStorage(tensor._storage), None
    return tensor
