"""Record an arm or a loop body as a graph of its own, which captures whatever it uses of the trace around it."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from pliant.core.arrays import is_array
from pliant.core.devices import is_on_gpu
from pliant.core.dispatch import apply, current
from pliant.core.primitive import Primitive
from pliant.core.state import setting, state
from pliant.core.storage import Storage
from pliant.core.tape import Leaf, TapeNode
from pliant.core.tensor import Tensor
from pliant.core.types import Params
from pliant.graph.errors import CaptureError, NeedsGuards
from pliant.graph.ir import Graph, Node, Value, live_nodes, shapes_of, symbols_in
from pliant.graph.tracer import Capture, Tracer
from pliant.primitives.views import refine
from pliant.sizes.expression import Extent, Symbol, oldest_first, symbols_of
from pliant.sizes.symbolic import DataDependentError

# The `.grad` of a stand-in, until the region assigns one. The real one stays with the tensor outside.
_OUTER_GRADIENT: Any = object()


class Boundary(TapeNode):
    """The history, inside a region, of a tensor that was computed outside it or by an earlier step."""

    __slots__ = ()


def _refuse_gradient(gradient: object = None) -> NoReturn:
    raise CaptureError(
        "a gradient is taken inside a captured branch or loop, and reaches a tensor from outside it; "
        "take the gradient after the branch or loop, or start from detach().requires_grad_() inside it"
    )


# The hooks of a captured tensor's node: by output, then by a key that no hook of the user's has.
_REFUSAL: dict[int, dict[int, Any]] = {0: {-1: _refuse_gradient}}


class Region(Tracer):
    """The tracer of an arm or a loop body.

    A captured view is normally an input of its own. Views of the `shared` memory are made again from their base
    instead, so that a write to one reaches the others.
    """

    parent: Tracer
    merges_histories = False

    def __init__(self, parent: Tracer, shared: Collection[Storage] = (), has_example: bool = True) -> None:
        super().__init__(parent)
        self.own_symbols: set[Symbol] = set()
        self._shared = shared
        self._has_example = has_example
        self._views: dict[int, tuple[Tensor, Tensor]] = {}

    def new_symbol(self, prefix: str, lower: Extent | None = 0, upper: Extent | None = None) -> Symbol:
        symbol = super().new_symbol(prefix, lower, upper)
        self.own_symbols.add(symbol)
        return symbol

    def is_outer(self, size: Extent) -> bool:
        """Whether `size` means something outside the region."""
        return self.own_symbols.isdisjoint(symbols_of(size))

    def owns(self, tensor: Tensor) -> bool:
        """Whether a dense tensor was made in the region."""
        return not is_array(tensor._data) and tensor._data in self.producers

    def remade_views(self) -> dict[Tensor, Tensor]:
        """By what stands for each, the views from outside that have a history which the region does not follow."""
        return {inner: outer for outer, inner in self._views.values() if outer._node is not None}

    def hint(self, size: Extent) -> int | None:
        if isinstance(size, int):
            return size
        return self.parent.hint(size) if self._has_example and self.is_outer(size) else None

    def adopt(self, tensor: Tensor) -> Tensor:
        if self.owns(tensor):
            return tensor
        with self.parent.recording():
            tensor = current(tensor)
        view = tensor._view
        if view is not None and tensor._storage in self._shared:
            if view.is_variable:
                raise NeedsGuards("a branch or a loop writes to a transform's argument that requires grad outside it")
            if id(tensor) not in self._views:
                with self.recording(), setting(grad_enabled=view.is_tracked, tangents_only=view.tangents_only):
                    inner = apply(view.primitive, (view.parent,), view.params)
                inner._view.is_versioned = view.is_versioned
                self._views[id(tensor)] = tensor, inner
                self._input_tensors.add(inner)
            return self._views[id(tensor)][1]
        if id(tensor) not in self.captures:
            # The declared shape must not rely on checks that the region makes only later.
            shape = tuple(map(self.parent.simplify, tensor._data.shape))
            stand_in = self.add_input(shape, tensor.dtype, on_gpu=is_on_gpu(tensor))
            self.captures[id(tensor)] = Capture(tensor, stand_in, stand_in._data)
            stand_in._grad = _OUTER_GRADIENT
            if tensor._node is not None:
                self.require_grad(stand_in, is_leaf=isinstance(tensor._node, Leaf))
        return self.captures[id(tensor)].stand_in

    def run(self, primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> tuple[Value, ...]:
        if state.tangents_only and primitive.is_differentiable and any(x._node is not None for x in inputs):
            raise NeedsGuards("tangents pass through `no_grad` in a branch or a loop, whose graph would stop them")
        return super().run(primitive, inputs, params)

    def require_grad(self, stand_in: Tensor, is_leaf: bool = False) -> None:
        """Let an input have a history, which only the derivative of the whole node can follow."""
        stand_in._node = Leaf(stand_in) if is_leaf else Boundary((), (stand_in,))
        stand_in._node.hooks = copy.deepcopy(_REFUSAL)

    def rebinding(self, tensor: Tensor) -> Tensor:
        try:
            return super().rebinding(tensor)
        except DataDependentError as error:
            raise CaptureError(*error.args) from None

    def gradient_of(self, tensor: Tensor) -> Tensor | None:
        for capture in self.captures.values():
            if capture.stand_in is tensor:
                with self.parent.recording():
                    gradient = self.parent.gradient_of(capture.original)
                    # Reading makes a sparse gradient dense, which must happen outside for a write here to reach it.
                    return capture.original.grad if gradient is not None and gradient._is_wrapper else gradient
        return tensor._grad

    def refuse_autograd_changes(self) -> None:
        """Raise if the region has changed something about an outer tensor that no result can carry."""
        for capture in self.captures.values():
            stand_in, node = capture.stand_in, capture.stand_in._node
            has_new_role = isinstance(node, Leaf) != isinstance(capture.original._node, Leaf)
            hooks = node.hooks if isinstance(node, Leaf | Boundary) else None
            if stand_in._grad is not _OUTER_GRADIENT or has_new_role or hooks not in (None, _REFUSAL):
                raise CaptureError(
                    "a captured branch or loop sets `.grad`, `requires_grad` or a hook of a tensor from outside; "
                    "do that outside, or clear a gradient in place with zero_grad(set_to_none=False)"
                )
        for outer, inner in self._views.values():
            if outer._view is not None and not outer._view.is_tracked and (outer._node or inner._node):
                raise NeedsGuards(
                    "a captured branch or loop writes to memory that a tensor shows with a history of its own, as "
                    "after detach() or `.data =`; clone() it first"
                )

    def changed(self) -> list[Capture]:
        """The captured tensors that the region has written to."""
        return [capture for capture in self.captures.values() if capture.stand_in._storage.writes]

    def newly_shared(self) -> set[Storage]:
        """Written memory that was captured through a view. The region must be traced again with it shared."""
        written = {capture.original._storage for capture in self.changed()}
        views = (capture.original for capture in self.captures.values() if capture.original._view is not None)
        return written & {view._storage for view in views}

    def origins(self) -> dict[Storage, Tensor]:
        """The outer tensor behind each memory that the region has captured."""
        return {capture.stand_in._storage: capture.original for capture in self.captures.values()}

    def output(self, tensor: Tensor) -> Value:
        """The value that `tensor` has at the end of the region."""
        with self.recording():
            return self.value_of(current(tensor))

    def declared_as(self, value: Value, shape: Sequence[Extent]) -> Value:
        """`value` under sizes that are equal to its own inside the region, but may not be simplified outside it."""
        if value.shape == tuple(shape):
            return value
        result = Value(tuple(shape), value.dtype, value.location, value.on_gpu)
        self.graph.nodes.append(Node(refine, (value,), {"shape": result.shape}, (result,), location=value.location))
        return result

    def used_inputs(self, outputs: list[Value]) -> set[Value]:
        """The values that it takes to compute `outputs` and to make the region's checks."""
        return {*outputs, *(value for node in live_nodes(self.graph.nodes, outputs) for value in node.inputs)}

    def close(self, inputs: list[Value], outputs: list[Value], own_size_inputs: Sequence[Symbol] = ()) -> Graph:
        """The region's graph. Its size inputs are `own_size_inputs`, then the outer symbols that it mentions."""
        nodes = live_nodes(self.graph.nodes, outputs)
        symbols = {*own_size_inputs, *symbols_in(shapes_of(inputs))}
        for node in nodes:
            symbols.update(node.symbols(), node.defines)
        for symbol in symbols & self.own_symbols:
            symbols.update(symbols_in((symbol.lower, symbol.upper)))
        return Graph(inputs, [*own_size_inputs, *oldest_first(symbols - self.own_symbols)], nodes, outputs)
