"""Calls of Pliant's ops. Most are made as they are, and these few understand more than the op itself does."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import pliant
from pliant.autograd.hooks import RemovableHandle
from pliant.capture.control import runs
from pliant.capture.control.steps import Steps
from pliant.capture.log.effects import Effect
from pliant.capture.log.records import Loss
from pliant.capture.log.values import Deferred, Outcome, Unsupported
from pliant.capture.models import arrays, containers, iteration, pure
from pliant.core import dtypes
from pliant.core.dispatch import current
from pliant.core.state import state
from pliant.core.tensor import Tensor, from_data
from pliant.ops.making.creation import constructed
from pliant.primitives.creation import iota
from pliant.sizes import SymInt, prove, sym_max, sym_min

if TYPE_CHECKING:
    from pliant.capture.interpreter.machine import Machine

# Each takes the machine, the op and the call's arguments, and gives `NotImplemented` to leave the call to the op.
_SPECIAL: dict[object, Callable[..., object]] = {}


def _special(*ops: Callable[..., object]) -> Callable[[Callable[..., object]], Callable[..., object]]:
    def register(model: Callable[..., object]) -> Callable[..., object]:
        _SPECIAL.update(dict.fromkeys(map(inspect.unwrap, ops), model))
        return model

    return register


@functools.lru_cache(maxsize=4096)
def _model_of(op: Callable[..., object]) -> Callable[..., object] | None:
    return _SPECIAL.get(inspect.unwrap(op)) if type(op) is types.FunctionType else None


def call_op(machine: Machine, op: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Call a function or a class of Pliant's that records itself."""
    if not machine.heap.is_local(op) and (model := _model_of(op)) is not None:
        try:
            inspect.signature(model).bind(machine, op, *args, **kwargs)
        except TypeError:
            pass
        else:
            if (result := model(machine, op, *args, **kwargs)) is not NotImplemented:
                return result
    result = machine.bridge.call(op, args, kwargs)
    return arrays.after_op(machine, op, args, result)


# Lists of unknown length


def _with_runs(machine: Machine, value: object) -> list[Any] | None:
    """The items of a list or a tuple whose length is symbolic, with their values."""
    value = machine.use(value)
    if type(value) is Steps and value.kind is tuple:
        value = [value.run] if value.run else iteration.items(machine, value)
    elif type(value) is list:
        value = containers.contents(machine, value)
    return [machine.use(item) for item in value] if runs.has_run(value) else None


def _join(
    is_stack: bool, machine: Machine, op: object, tensors: object, dim: object = 0, *, axis: object = None
) -> object:
    items = _with_runs(machine, tensors)
    pieces = items and machine.native(runs.joined, items, machine.key(dim if axis is None else axis), is_stack)
    return machine.bridge.call(pliant.cat, pieces, {}) if pieces else NotImplemented


_special(pliant.stack)(functools.partial(_join, True))
_special(pliant.cat)(functools.partial(_join, False))


@_special(pliant.tensor, pliant.as_tensor)
def _tensor(machine: Machine, op: object, data: object, dtype: object = None, device: object = None) -> object:
    run = (items := _with_runs(machine, data)) and runs.as_one_run(items)
    # A tensor of one element counts as a number.
    if not run or not all(prove(size == 1) for size in run.tensors[0].shape[1:]):
        return NotImplemented
    values = run.tensors[0].detach().reshape(run.count)
    wanted = machine.use(dtype) or (dtypes.get_default_dtype() if run.kind is float else values.dtype)
    return values.to(machine.use(device), wanted).clone()


@_special(Tensor.__getitem__, Tensor.__setitem__)
def _index(machine: Machine, op: Any, tensor: object, key: object, *value: object) -> object:
    def converted(part: object) -> object:
        part = machine.use(part)
        if type(part) is Steps and part.kind is range:
            return part.item(iota(length=part.count()))
        run = runs.as_one_run(part) if runs.has_run(part) else None
        return run.tensors[0] if run is not None and run.tensors[0].ndim == 1 else part

    key = machine.use(key)
    return machine.bridge.call(
        op, (tensor, tuple(map(converted, key)) if type(key) is tuple else converted(key), *value), {}
    )


@_special(Tensor.tolist)
def _to_list(machine: Machine, op: object, tensor: object) -> object:
    tensor = machine.use(tensor)
    if tensor._is_wrapper or not machine.capturing or not any(type(size) is SymInt for size in tensor.shape):
        return NotImplemented
    values = from_data(current(tensor)._data)
    if values.ndim > 1 or values.dtype.is_complex:
        return Deferred(pure.as_list, (values,), (), list)
    kind = bool if values.dtype is dtypes.bool else float if values.dtype.is_floating_point else int
    return machine.heap.made([runs.Run((values.to(kind),), kind)])


def _pieces(
    machine: Machine, op: Any, arguments: tuple[object, ...], count: Any, piece: Callable[[Any], Tensor]
) -> Steps:
    """Views, which are made when they are asked for, in the grad mode of the op."""
    is_recorded = state.grad_enabled

    def in_mode(function: Callable[..., object], *args: object) -> object:
        with pliant.set_grad_enabled(is_recorded):
            return function(*args)

    settle = functools.partial(in_mode, machine.bridge.call, op, arguments, {})
    return machine.heap.made(Steps(lambda: count, functools.partial(in_mode, piece), settle=settle))


def _open_axis(machine: Machine, tensor: Any, dim: object) -> int | None:
    """The axis, if it is one of a tensor's and has a symbolic size."""
    axis = machine.key(dim)
    is_valid = (
        machine.capturing and isinstance(tensor, Tensor) and type(axis) is int and -tensor.ndim <= axis < tensor.ndim
    )
    return (
        axis
        if is_valid
        and isinstance(tensor.shape[axis], SymInt)
        and tensor.shape[axis].__class__ is int
        and not hasattr(tensor.shape[axis], "_apply")
        else None
    )


@_special(Tensor.unbind)
def _unbind(machine: Machine, op: object, input: object, dim: object = 0) -> object:
    tensor = machine.use(input)
    if (axis := _open_axis(machine, tensor, dim)) is None:
        return NotImplemented
    return _pieces(machine, op, (tensor, axis), tensor.shape[axis] + 0, functools.partial(tensor.select, axis))


@_special(Tensor.split)
def _split(machine: Machine, op: object, input: object, split_size_or_sections: object, dim: object = 0) -> object:
    tensor, length = machine.use(input), machine.use(split_size_or_sections)
    if type(length) not in (int, SymInt) or (axis := _open_axis(machine, tensor, dim)) is None:
        return NotImplemented
    if not machine.decide(machine.truth(length > 0)):
        return NotImplemented
    size = tensor.shape[axis]

    def piece(position: Any) -> Tensor:
        return tensor.narrow(axis, position * length, sym_min(length, size - position * length))

    return _pieces(machine, op, (tensor, length, axis), sym_max((size + length - 1) // length, 1), piece)


# NumPy's arrays


@_special(Tensor.numpy)
def _to_numpy(machine: Machine, op: object, tensor: object) -> object:
    """An array that is only kept, shown or returned can be made after the native code."""
    tensor, heap = machine.use(tensor), machine.heap
    # In a branch or a loop, a later write would go to the tensor outside, where the promise below would miss it.
    is_in_region = state.interpreter is not machine.tracer
    if tensor._is_wrapper or tensor.is_cuda or tensor.requires_grad or is_in_region or machine.paths.dialect:
        return NotImplemented
    storage = current(tensor)._storage
    outcome, writes = Outcome("numpy()", is_memory=True), storage.writes
    heap.log(Effect(Tensor.numpy, (tensor,), outcome=outcome))
    loss = Loss(None, "it writes to a tensor after making an array of it", location=state.location)
    heap.promises.append((lambda: storage.writes == writes, loss))
    return outcome


@_special(pliant.from_numpy)
def _from_numpy(machine: Machine, op: object, array: object) -> object:
    array = machine.use(array)
    return (
        arrays.for_op(machine, array).detach()
        if type(array) is np.ndarray and id(array) in machine.heap.records
        else NotImplemented
    )


@_special(constructed)
def _construct(machine: Machine, op: object, name: object, data: object, dtype: object, device: object) -> object:
    """The older constructors convert an array, but refuse a tensor of another dtype, as which it would arrive."""
    first, *others = map(machine.use, machine.use(data) or (None,))
    if type(first) is not np.ndarray or others:
        return NotImplemented
    return machine.call(pliant.as_tensor, first, dtype, device)


# State that is not in tensors


@_special(RemovableHandle.remove, RemovableHandle.__exit__)
def _remove_hook(machine: Machine, op: object, handle: object, *exception: object) -> object:
    if id(machine.use(handle)) in machine.heap.records:
        raise Unsupported("it removes a hook that was registered outside it")
    return NotImplemented


pure.asked_before_each_call(pliant.get_num_threads)
