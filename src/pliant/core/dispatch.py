"""`apply`: the one path that every primitive call takes, eager or traced."""

from __future__ import annotations

import contextvars
import importlib
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from pliant.core.arrays import Array, DeviceArray, is_array
from pliant.core.batch_axes import pass_on
from pliant.core.devices import current_gpu
from pliant.core.state import setting, state
from pliant.core.storage import View
from pliant.core.tape import PrimitiveNode, TensorType, renewed_views
from pliant.core.tensor import Tensor, escaped, from_array, from_data
from pliant.core.types import Blank, Params

if TYPE_CHECKING:
    from pliant.core.primitive import Primitive


class _Quiet(threading.local):
    """A context in which NumPy does not warn about overflow or NaN. Entering it costs less than `np.errstate`."""

    def __init__(self) -> None:
        self.context = contextvars.Context()
        self.context.run(np.seterr, all="ignore")


_quiet = _Quiet()


def evaluate(primitive: Primitive, arrays: Sequence[ndarray], params: Params) -> tuple[ndarray, ...]:
    """Run a primitive on NumPy arrays. A result that is not a view is contiguous, as it is in compiled code."""
    # A copy, since a context cannot be entered twice and control flow evaluates primitives inside a primitive.
    result = _quiet.context.copy().run(primitive.evaluate, *arrays, **params)
    if primitive.is_view:
        return (result,)
    if primitive.has_many_results:
        return tuple(np.asarray(array, order="C") for array in result)
    return (np.asarray(result, order="C"),)


def apply(primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> Any:
    """Give `primitive` to the current interpreter, and record it on the tape if a gradient may be asked for."""
    marked = None
    for tensor in inputs:
        if tensor._is_wrapper:
            return tensor._apply(primitive, inputs, params)
        if tensor._batch:
            marked = inputs
        if tensor._storage.on_write and not primitive.is_view:
            tensor._storage.before_read()
    interpreter = state.interpreter
    if interpreter is not None:
        inputs = [interpreter.adopt(tensor) for tensor in inputs]
    needs_grad = False
    arrays = []
    device = state.device
    for tensor in inputs:
        if tensor._view is not None and tensor._view.writes != tensor._storage.writes:
            refresh(tensor)
        if tensor._node is not None:
            needs_grad = True
        if interpreter is None:
            arrays.append(tensor._data)
            if type(tensor._data) is not ndarray:
                device = _device_with(tensor, device)

    if device is not None and (interpreter is None or device == "meta"):
        results = (
            _inferred(primitive, inputs, params) if device == "meta" else evaluate_on_gpu(primitive, arrays, params)
        )
    elif interpreter is not None:
        results = interpreter.run(primitive, inputs, params)
    elif state.donated is not None and inputs and inputs[0]._storage is state.donated and not primitive.is_view:
        results = _evaluate_in_place(primitive, arrays, params)
    else:
        results = evaluate(primitive, arrays, params)

    make = from_array if interpreter is None and device is None else from_data
    outputs: tuple[Tensor, ...]
    if primitive.is_view:
        parent = inputs[0]
        outputs = (make(results[0], parent._storage),)
        # Eager memory is really shared, so there the parent is needed only for gradients.
        if primitive.is_differentiable or interpreter is not None:
            is_tracked = primitive.is_differentiable and (not needs_grad or state.grad_enabled)
            outputs[0]._view = View(parent, primitive, params, is_tracked)  # type: ignore[arg-type]
    elif primitive.has_many_results:
        outputs = tuple(map(make, results))
    else:
        outputs = (make(results[0]),)
    if needs_grad and state.grad_enabled and primitive.is_differentiable:
        PrimitiveNode(primitive, inputs, params, outputs).attach(outputs)
    if marked is not None:
        pass_on(primitive, marked, params, outputs)
    return outputs if primitive.has_many_results else outputs[0]


def _device_with(tensor: Tensor, device: str | None) -> str:
    """Where a primitive runs that would have run on `device`, but for an operand that is not on the CPU."""
    if type(tensor._data) is DeviceArray:
        return device or "cuda"
    return "meta" if type(tensor._data) is Blank else escaped(tensor)


def evaluate_on_gpu(primitive: Primitive, arrays: Sequence[Array], params: Params) -> tuple[Array, ...]:
    """Run a primitive on the GPU that holds one of its operands, or else on the current one."""
    gpu = next((array.gpu for array in arrays if type(array) is DeviceArray), None) or current_gpu()
    return importlib.import_module("pliant.backends.cuda.eager").evaluate(gpu, primitive, arrays, params)


def _inferred(primitive: Primitive, inputs: Sequence[Tensor], params: Params) -> tuple[Any, ...]:
    """The data of the results on the meta device."""
    if state.interpreter is not None:
        raise NotImplementedError("compiled code cannot make a meta tensor; make it outside the compiled function")
    types = primitive.result_types([TensorType(tuple(x.shape), x.dtype) for x in inputs], params)
    return tuple(Blank(tuple(map(int, each.shape)), each.dtype) for each in types)


def _evaluate_in_place(primitive: Primitive, arrays: Sequence[ndarray], params: Params) -> tuple[ndarray, ...]:
    """`evaluate` for a first input whose memory has been donated. It is donated to one primitive only."""
    state.donated = None
    is_done = _quiet.context.copy().run(primitive.evaluate_in_place, *arrays, **params)
    return (arrays[0],) if is_done else evaluate(primitive, arrays, params)


def refresh(tensor: Tensor) -> None:
    """Bring a view's traced value and its history up to date with the writes to its memory."""
    stale = []
    while tensor._view is not None and tensor._view.writes != tensor._storage.writes:
        stale.append((tensor, tensor._view))
        tensor = tensor._view.parent
    for tensor, view in reversed(stale):
        has_new_history = view.parent._node is not view.parent_node
        if has_new_history and view.hides_history and state.interpreter is not None:
            # Had its parent been without a history at first, the view would take this one.
            state.interpreter.noticing_history()
        has_new_history &= view.is_tracked
        if has_new_history and view.is_variable:
            raise RuntimeError(
                "a tensor that requires grad was written in place while a transform or a dual tensor stands for it; "
                "write to that argument or dual tensor instead, or pass a clone()"
            )
        view.writes = tensor._storage.writes
        is_traced = not is_array(tensor._data)
        if has_new_history or is_traced:
            # An eager view shows each write already. It is replayed for its history alone, and so outside any trace.
            interpreter = state.interpreter if is_traced else None
            with setting(grad_enabled=view.is_tracked, tangents_only=view.tangents_only, interpreter=interpreter):
                replayed = apply(view.primitive, (view.parent,), view.params)
            keeps_history = tensor._node is not None and not has_new_history
            if interpreter is not None and keeps_history and not (view.is_tracked and interpreter.merges_histories):
                tensor._data = interpreter.overwrite(tensor, replayed)
            elif is_traced:
                tensor._data = replayed._data
            if has_new_history and is_traced and replayed._node is not None:
                renewed_views.add(replayed._node)
            if has_new_history:
                tensor._set_history(replayed._node, replayed._output_index)
        view.parent_node = view.parent._node


def current(tensor: Tensor) -> Tensor:
    """`tensor` as the current interpreter knows it, and up to date."""
    if tensor._storage.on_write:
        tensor._storage.before_read()
    if state.interpreter is not None:
        tensor = state.interpreter.adopt(tensor)
    if tensor._view is not None and tensor._view.writes != tensor._storage.writes:
        refresh(tensor)
    return tensor
