"""The nodes of the autograd tape. The engine that walks them is in `pliant.autograd`."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from numpy import ndarray

from pliant.core import arrays
from pliant.core.devices import type_of
from pliant.core.state import state
from pliant.core.storage import Change, Storage, next_change
from pliant.core.types import Params, TensorType

if TYPE_CHECKING:
    from pliant.core.location import Location
    from pliant.core.primitive import Primitive
    from pliant.core.tensor import Tensor

# In `Primitive.reads`, stands for the primitive's own results.
RESULT = -1

_sequence = itertools.count()

# A gradient for each of some tensors, with `None` for zero.
Gradients: TypeAlias = "Sequence[Tensor | None]"
# The node that made a tensor, and the tensor's position among its outputs.
Edge: TypeAlias = "tuple[TapeNode, int]"


class Perhaps(NamedTuple):
    """What a derivative gives for a gradient that exists only where a symbolic condition holds."""

    gradient: Tensor
    exists: bool


Gradient: TypeAlias = "Tensor | Perhaps"


class TapeNode:
    """One differentiable call. Gradients arrive for its `outputs` and leave along its `edges`.

    An edge is the node that made an input, with the input's position among that node's outputs, or `None` for an
    input that needs no gradient. A node is always younger, by `order`, than those its edges lead to.
    """

    __slots__ = ("__weakref__", "edges", "hooks", "order", "origin", "outputs", "retained")

    # Whether each gradient that `backward` gives in eager code is in contiguous memory that nothing else refers to.
    gives_own_memory = False

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.edges = [None if x._node is None else (x._node, x._output_index) for x in inputs]
        self.outputs = [TensorType(output.shape, output.dtype) for output in outputs]
        if arrays.gpu_in_use:
            self.outputs = list(map(type_of, outputs))
        self.order = next(_sequence)
        # By output position: functions that may replace the gradient, and the tensors whose `.grad` receives it.
        self.hooks: dict[int, dict[int, Callable[..., Tensor | None]]] | None = None
        self.retained: dict[int, weakref.ref[Tensor]] | None = None
        # The user's line, which a traced value knows.
        self.origin: Location | None = getattr(outputs[0]._data, "location", None) if outputs else None
        if state.node_observer is not None:
            state.node_observer(self)

    @property
    def has_hooks(self) -> bool:
        """Whether a backward pass through this node may call a hook."""
        return bool(self.hooks)

    def name(self) -> str:
        """The name that printing and errors use."""
        return type(self).__name__

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
        """A gradient or `None` for each edge, from a gradient or `None` for each output."""
        raise NotImplementedError

    def release(self) -> None:
        """Drop whatever was saved for `backward`."""

    def kept(self) -> list[Saved] | None:
        """What has been saved for `backward`, or `None` if it has been released."""
        return []

    def origins(self) -> Sequence[Edge | None]:
        """The histories for whose sake this node was recorded."""
        return self.edges

    def sizes(self) -> tuple[object, ...]:
        """Nested tuples that hold every size that `backward` uses."""
        return tuple(tuple(output.shape) for output in self.outputs)

    def attach(self, outputs: Sequence[Tensor]) -> None:
        """Make this node the history of those `outputs` that can have a gradient."""
        for position, output in enumerate(outputs):
            if output.dtype.is_inexact:
                output._node = self
                output._output_index = position
        if state.forward is not None:
            state.forward.recorded(self)

    def __repr__(self) -> str:
        return f"<{self.name()}>"


# The histories that traced views were given anew, after a write to their parents.
renewed_views: weakref.WeakSet[TapeNode] = weakref.WeakSet()


def history_of(tensor: Tensor) -> Edge | None:
    """The edge along which the gradient of a dense tensor is sent."""
    return None if tensor._node is None else (tensor._node, tensor._output_index)


def reachable(roots: Iterable[TapeNode], floor: int = 0) -> list[TapeNode]:
    """Every node behind `roots`, oldest first. The search stops at nodes whose `order` is below `floor`."""
    seen = set(roots)
    pending = [node for node in seen if node.order >= floor]
    while pending:
        for edge in pending.pop().edges:
            if edge is not None and edge[0] not in seen:
                seen.add(edge[0])
                if edge[0].order >= floor:
                    pending.append(edge[0])
    return sorted(seen, key=operator.attrgetter("order"))


class Relay(TapeNode):
    """A node that passes each gradient on as it is. It is there to be a place of its own on the tape."""

    __slots__ = ()

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        return grads


class Leaf(TapeNode):
    """The end of the tape: a tensor that the user asked to have a gradient."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__((), (tensor,))
        self.retained = {0: weakref.ref(tensor)}

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
        return ()


class Snapshot(NamedTuple):
    """A traced tensor at one moment."""

    value: Any  # a value of the graph, like the `_data` of the tensor
    storage: Storage
    edge: Edge | None
    # The tensor itself, and the change after which it no longer has that memory.
    source: Tensor
    change: Change


def is_data_view(tensor: Tensor) -> bool:
    """Whether a tensor is, or is a view of, a `.data` that was taken in a trace and so has no counters of its own."""
    while (view := tensor._view) is not None:
        if not view.is_versioned:
            return True
        tensor = view.parent
    return False


class Saved:
    """A tensor kept for a derivative, which refuses to be read once it has been written to."""

    __slots__ = ("output_index", "snapshot", "tensor", "version")

    def __init__(self, tensor: Tensor, output_index: int | None = None) -> None:
        # A node's own output is kept without its history, which would be a reference cycle.
        self.tensor = tensor if output_index is None else tensor._alias()
        self.output_index = output_index
        self.version: int | None = tensor._storage.version + self.tensor._version_shift
        self.snapshot = None
        if tensor._view is not None and state.interpreter is not None and is_data_view(tensor):
            self.version = None  # in eager code it has counters of its own
        if type(tensor._data) is ndarray or type(tensor._data) is arrays.DeviceArray:
            return
        if not (state.interpreter and state.interpreter.keeps_tape):
            self.snapshot = Snapshot(
                tensor._data, tensor._storage, history_of(self.tensor), tensor, next_change(tensor)
            )

    def catch_up(self) -> None:
        """Let the alias of a traced output show what has been written through `.data`, as one in real memory does."""
        if (snapshot := self.snapshot) is not None and self.output_index is not None:
            storage = self.tensor._storage
            storage.before_read()  # which guards against a write through what a branch may have passed on
            if storage is snapshot.storage and storage.has_unversioned_writes:
                source = snapshot.change.before(snapshot.source)
                if source._view is None or source._view.writes == storage.writes:
                    self.tensor._data = source._data

    def history(self, node: TapeNode) -> Edge | None:
        """The history that a traced tensor had when `node` saved it."""
        assert self.snapshot is not None
        return self.snapshot.edge if self.output_index is None else (node, self.output_index)

    def unpack(self, node: TapeNode) -> Tensor:
        """The tensor, with its history."""
        tensor = self.tensor
        version = tensor._storage.version + tensor._version_shift
        if version != self.version and self.version is not None:
            raise RuntimeError(
                f"{node.name()}: a {tensor.dtype} tensor of shape {tuple(tensor.shape)} needed for gradient "
                f"computation has been modified by an inplace operation (it is at version {version}, "
                f"and was saved at version {self.version}); write to a clone() of it instead"
            )
        if self.output_index is not None and tensor.dtype.is_inexact:
            if self.snapshot is not None:
                self.catch_up()
            tensor = tensor._alias()
            tensor._node = node
            tensor._output_index = self.output_index
        return tensor


class PinnedSaved(Saved):
    """A tensor that is saved in place of a view of it, and so keeps its memory if its `.data` is assigned."""

    __slots__ = ("_change",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, tensor._storage.version + tensor._version_shift
        self.output_index = self.snapshot = None
        self._change = tensor._change or next_change(tensor)

    def unpack(self, node: TapeNode) -> Tensor:
        if self._change.former is not None:
            self.tensor = self._change.former
        return Saved.unpack(self, node)


def already_released(node: TapeNode) -> RuntimeError:
    """The error for a node whose saved tensors are gone."""
    return RuntimeError(
        f"{node.name()}: trying to backward through the graph a second time, but its saved tensors have been freed; "
        "pass retain_graph=True to the first backward() or autograd.grad()"
    )


class PrimitiveNode(TapeNode):
    """The call of a primitive, with just the tensors that its wanted derivatives read."""

    __slots__ = ("has_run", "inputs", "params", "primitive", "results")

    def __init__(
        self, primitive: Primitive, inputs: Sequence[Tensor], params: Params, outputs: Sequence[Tensor]
    ) -> None:
        self.primitive = primitive
        self.params = params
        self.has_run = False
        super().__init__(inputs, outputs)
        read: set[int] = set()
        for position, edge in enumerate(self.edges):
            if edge is not None:
                read.update(primitive.saves(position, len(inputs), params))
        self.inputs: Sequence[Saved | TensorType] | None = [
            Saved(x) if position in read else TensorType(x.shape, x.dtype) for position, x in enumerate(inputs)
        ]
        self.results: Sequence[Saved | TensorType] = self.outputs
        if RESULT in read:
            self.results = [Saved(output, position) for position, output in enumerate(outputs)]

    def name(self) -> str:
        if self.primitive.runs_python:
            return str(self.params["derivative"])
        return self.primitive.name.title().replace("_", "") + "Backward"

    def backward(self, grads: Gradients, wanted: Sequence[bool]) -> Sequence[Gradient | None]:
        if self.inputs is None:
            raise already_released(self)
        inputs = [x.unpack(self) if isinstance(x, Saved) else x for x in self.inputs]
        results = [x.unpack(self) if isinstance(x, Saved) else x for x in self.results]
        return self.primitive.backward(grads, wanted, results, inputs, **self.params)

    def kept(self) -> list[Saved] | None:
        return None if self.inputs is None else [x for x in (*self.inputs, *self.results) if isinstance(x, Saved)]

    def sizes(self) -> tuple[object, ...]:
        shapes = (tuple(x.shape) for x in self.inputs or () if isinstance(x, TensorType))
        return (*super().sizes(), *shapes, *self.params.values())

    def release(self) -> None:
        self.has_run = True
        if self.primitive.is_compound:
            return
        # A node that saved nothing can run again, as in PyTorch.
        for kept in (*self.results, *(self.inputs or ())):
            if type(kept) is Saved:
                self.inputs = None
                self.results = self.outputs
                return
