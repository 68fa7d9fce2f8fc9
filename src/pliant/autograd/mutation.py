"""`write`: the one way in which a tensor's elements change.

A write to a view is a write to the tensor that it was made from. Eager code does it in memory. Traced code gives
that tensor a new value, so graphs stay pure. Either way its other views catch up when they are next used.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType

import numpy as np

from pliant.core import arrays
from pliant.core.arrays import is_array, is_in_host_memory, on_host
from pliant.core.devices import is_on_gpu, type_of
from pliant.core.dispatch import apply, current
from pliant.core.layout import Assumptions, strides_of
from pliant.core.primitive import ViewPrimitive
from pliant.core.state import builds_program, setting, state
from pliant.core.storage import DataStorage, View
from pliant.core.tape import Edge, Leaf, TapeNode, is_data_view
from pliant.core.tensor import Tensor, escaped
from pliant.core.types import Blank, Params
from pliant.primitives.creation import zeros_like
from pliant.primitives.identities import in_place_of
from pliant.primitives.indexing import scatter
from pliant.primitives.reinterpretation import reinterpret
from pliant.primitives.transfer import placed
from pliant.primitives.views import as_complex, as_real, detach, positions_of, scatter_through, take_slice
from pliant.sizes import prove, require

# A view without its tensors: the primitive and its parameters.
Step = tuple[ViewPrimitive, Params]


def _through(tensor: Tensor, steps: Sequence[Step]) -> Tensor:
    for primitive, params in steps:
        tensor = apply(primitive, (tensor,), params)
    return tensor


def _written(base: Tensor, steps: Sequence[Step], value: Tensor) -> Tensor:
    """A copy of `base` in which the part that `steps` lead to is `value`."""
    if not steps:
        return value
    primitive, params = steps[0]
    if primitive.is_invertible:
        inner = _written(apply(primitive, (base,), params), steps[1:], value) if steps[1:] else value
        return primitive.write_back(base, inner, **params)
    if any(step[0] in (as_real, as_complex, reinterpret) for step in steps):
        raise NotImplementedError("cannot write to elements as another dtype through this view; clone() it first")
    return scatter_through(base, value, _through(positions_of(base.shape), steps), "replace")


def _replaces_all(steps: Sequence[Step]) -> bool:
    return all(primitive.is_invertible and primitive is not take_slice for primitive, _ in steps)


def is_part(tensor: Tensor) -> bool:
    """Whether a write to all of a dense tensor leaves some of its `root_of`, and so sends that a gradient."""
    return not _replaces_all(_steps(_ancestry(tensor, tracked_only=True)[1]))


def _is_computed_from(value: Tensor, history: TapeNode) -> bool:
    pending, seen = [value._node], set[TapeNode]()
    while pending and history not in pending:
        later = {node for node in pending if node is not None and node.order > history.order} - seen
        seen |= later
        pending = [edge[0] for node in later for edge in node.origins() if edge is not None]
    return bool(pending)


def _announce_cut(root: Tensor, history: TapeNode, value: Tensor) -> None:
    """Tell whoever follows the memory of `root` if `value`, which replaces all of it, ends its `history`."""
    storage = root._storage
    if (storage.place is not None or storage.on_write) and not _is_computed_from(value, history):
        storage.before_cutting_history(history)


class WriteBackward(TapeNode):
    """The history of a tensor after a write to it or to a view of it."""

    __slots__ = ("replaced", "steps")

    def __init__(self, root: Tensor, steps: Sequence[Step], value: Tensor) -> None:
        self.steps = steps
        super().__init__((root, value), (root,))
        self.replaced = None
        if _replaces_all(steps):
            # Outside a trace nobody asks, and it would keep the old tape alive.
            self.replaced = self.edges[0] if builds_program() else None
            self.edges[0] = None

    def origins(self) -> Sequence[Edge | None]:
        return (*self.edges, self.replaced)

    def sizes(self) -> tuple[object, ...]:
        return (*super().sizes(), *(param for _, params in self.steps for param in params.values()))

    def backward(self, grads: Sequence[Tensor], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        written_part = _through(grads[0], self.steps)
        return _written(grads[0], self.steps, zeros_like(written_part)) if wanted[0] else None, written_part


def _ancestry(tensor: Tensor, tracked_only: bool) -> tuple[Tensor, list[View]]:
    """The tensor that `tensor` was made from, and the views that lead from there to it."""
    views = []
    while tensor._view is not None and (tensor._view.is_tracked or not tracked_only):
        views.append(tensor._view)
        tensor = tensor._view.parent
    return tensor, views[::-1]


def _steps(views: Sequence[View]) -> list[Step]:
    return [(view.primitive, view.params) for view in views]


def _record(root: Tensor, node: WriteBackward) -> None:
    if state.forward is None:
        root._set_history(node, 0)
    else:
        state.forward.written(root, node)


def _lead_through_variables(root: Tensor, views: Sequence[View], target: Tensor) -> None:
    """Before a write gives the variable of a transform its root's history, let that history lead to the variable."""
    for depth, view in enumerate(views, 1):
        if view.is_variable:
            view.is_variable = False
            with setting(tangents_only=False):
                _record(root, WriteBackward(root, _steps(views[:depth]), chain_to_root(target)[-1 - depth]))


def write(target: Tensor, value: Tensor, op: str = "copy_", allow_overlap: bool = False) -> None:
    """Give `target` the elements of `value`, which has the same shape and dtype. Errors name the `op`."""
    value = current(target._align(value))
    if arrays.gpu_in_use and state.interpreter is not None:
        value = placed(value, is_on_gpu(target))
    target = current(target._unwrap())
    root, views = _ancestry(target, tracked_only=True)
    is_recorded = state.grad_enabled and target.dtype.is_inexact and (root._node or value._node) is not None
    if is_recorded and state.tangents_only and state.forward is not None:
        is_recorded = state.forward.follows_write(root, target, value)
    elif is_recorded and isinstance(root._node, Leaf):
        raise RuntimeError(
            f"{op}: {'a view of ' if views else ''}a leaf tensor that requires grad is being used in an in-place "
            "operation; do it under no_grad(), or on a clone()"
        )
    if state.grad_enabled and root._view is not None and root._view.hides_history:
        raise RuntimeError(
            f"{op}: a view was created in no_grad mode and is being modified inplace with grad mode enabled, which "
            "its base's gradient would miss; make the view and write to it on the same side of the no_grad() block"
        )
    if not allow_overlap:
        _refuse_overlap(target, op)
    if is_recorded and views:
        _lead_through_variables(root, views, target)
    node = WriteBackward(root, _steps(views), value) if is_recorded else None
    if node is not None and node.replaced is not None:
        _announce_cut(root, node.replaced[0], value)
    if state.interpreter is not None and state.interpreter.defers_write(target, value):
        _write_traced(target, value)
    else:
        _write_eager(target, value, op)
    if node is not None:
        _record(root, node)
    if state.interpreter is not None:
        state.interpreter.written(target._storage)
    if target._storage.on_write:
        target._storage.after_write()


def write_rows(target: Tensor, rows: Tensor, value: Tensor, op: str) -> None:
    """Under `no_grad`, give some `rows` of a dense tensor new elements, at a cost that does not grow with the rest."""
    if state.interpreter is not None or is_on_gpu(target):
        write(target, scatter(target, value, rows, combiner="replace"), op)
        return
    _refuse_overlap(target, op)
    _write_eager(target, value, op, on_host(rows._data))
    target._storage.after_write()


def single_out(tensor: Tensor) -> None:
    """Say that it matters whether a dense tensor is another one under a second name, or merely has its elements."""
    for observer in tensor._storage.on_write:
        observer.before_singling_out(tensor)


def rebind(tensor: Tensor, value: Tensor) -> None:
    """Point a dense tensor at the memory of `value`. It keeps its history, and its views keep the old memory."""
    interpreter = state.interpreter
    value, tensor = current(value), current(tensor)
    if tensor is value:
        return
    if interpreter is None and not is_array(value._data) and type(value._data) is not Blank:
        escaped(value)
    single_out(tensor)
    for observer in tensor._storage.on_write:
        observer.before_rebinding()
    former = tensor._step_aside() if interpreter is None else interpreter.rebinding(tensor)
    tensor.dtype = value.dtype
    if tensor._batch or value._batch:
        tensor._batch = value._batch
    if interpreter is None or is_array(value._data):
        tensor._data, tensor._view = value._data, None
        tensor._storage = DataStorage(value._storage)
    else:
        view = detach(value)
        keeps_history = tensor._node is not None and former.dtype is view.dtype and former.shape == view.shape
        tensor._data = interpreter.overwrite(former, view) if keeps_history else view._data
        tensor._view, tensor._storage = view._view, view._storage
        interpreter.created(tensor)
    tensor._version_shift += former._storage.version - tensor._storage.version
    if isinstance(tensor._node, Leaf):
        tensor._node.outputs = [type_of(tensor)]


def root_of(tensor: Tensor) -> Tensor:
    """The tensor whose history a write to `tensor` changes."""
    return _ancestry(tensor, tracked_only=True)[0]


def chain_to_root(tensor: Tensor) -> list[Tensor]:
    """A tensor, each view that it was made from, and last its `root_of`."""
    return [tensor, *(view.parent for view in reversed(_ancestry(tensor, tracked_only=True)[1]))]


def record_write(target: Tensor, value: Tensor) -> None:
    """Give `target` the history of `value`, whose elements a program or a region has already written to it."""
    root, views = _ancestry(target, tracked_only=True)
    if views:
        _lead_through_variables(root, views, target)
        root._set_history(WriteBackward(root, _steps(views), value), 0)
    else:
        # With no node in between, the program's node sees it if this tensor's gradient is asked for.
        root._set_history(value._node, value._output_index)
        if builds_program():
            root._data = value._data
    if state.interpreter is not None:
        state.interpreter.written(target._storage)


def _refuse_overlap(target: Tensor, op: str) -> None:
    if is_in_host_memory(target._data) and 0 not in target._data.strides:
        return
    shape = target.shape
    for size, stride in zip(shape, strides_of(target, Assumptions())):
        if prove(stride == 0):
            require(
                (size <= 1) | (shape.numel() == 0),
                op + ": more than one element of the written-to tensor refers to a single memory location, as after "
                "expand(); clone() it first",
            )


def _write_eager(target: Tensor, value: Tensor, op: str, rows: np.ndarray | EllipsisType = ...) -> None:
    if type(target._data) is Blank:
        target._storage.writes += 1
        target._storage.version += 1
        return
    if state.device == "meta":
        return  # a draw for a meta tensor leaves its generator as it was
    elements = value._data
    if not is_in_host_memory(target._data) or not is_in_host_memory(elements):
        for tensor in (target, value):
            if not is_array(tensor._data):
                escaped(tensor, NotImplementedError)
        elements = elements if is_on_gpu(target) else on_host(elements)
    if not target._data.flags.writeable:
        raise RuntimeError(f"{op}: this tensor shares the memory of a read-only array; clone() it first")
    if target._storage.on_write:
        target._storage.before_write()
    target._data[rows] = elements
    target._storage.writes += 1
    target._storage.version += target._view is None or not is_data_view(target)


def _write_traced(target: Tensor, value: Tensor) -> None:
    tracer, storage = state.interpreter, target._storage
    assert tracer is not None
    storage.before_write()
    storage.on_write = tuple(observer for observer in storage.on_write if not observer.is_settled_by_write)
    root, views = _ancestry(target, tracked_only=True)
    base, hidden_views = _ancestry(root, tracked_only=False)
    is_seen = state.grad_enabled
    tracer.adopt(base)
    with setting(grad_enabled=True):
        new_root = _written(root, _steps(views), value)
        if is_seen and (root._node or value._node) and not tracer.keeps_tape and _replaces_all(_steps(views)):
            new_root = in_place_of(new_root, root)
        new_base = _written(base, _steps(hidden_views), new_root)
    root_data = tracer.value_of(new_root) if is_seen else tracer.overwrite(root, new_root)
    if base is not root:
        base_data = tracer.overwrite(base, new_base)
        tracer.writing(base)
        base._data = base_data
    tracer.writing(root)
    root._data = root_data
    storage.writes += 1
    if root._view is not None:
        root._view.writes = storage.writes
    storage.version += all(view.is_versioned for view in hidden_views)
