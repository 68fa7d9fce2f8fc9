"""The programs behind `compiled_when_large`: one for each signature of an op, for all sizes.

A signature holds dtypes, ranks, which sizes are 1, the order of the axes in memory, who needs a gradient, jagged
structure, and every other argument but floats, which are read at run time. A program that raises has changed nothing,
so after any failure the op itself runs, and raises eager's exception if there is one. If there is none, and the call
is not one that programs are known to leave alone, the fault is the compiler's, and a warning says so.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from pliant.autograd.graph_derivative import GraphDerivative
from pliant.backends.executables import executable_for
from pliant.core import dtypes
from pliant.core.arrays import Array, contiguous, is_array, owner_of
from pliant.core.batch_axes import BatchAxis
from pliant.core.dispatch import current
from pliant.core.layout import Assumptions, is_contiguous
from pliant.core.location import warn
from pliant.core.locks import fork_safe_lock
from pliant.core.number import SymFloat
from pliant.core.state import setting, state
from pliant.core.tensor import Size, Tensor, from_array
from pliant.eager import CompilerFaultWarning
from pliant.graph.region_tracer import Boundary
from pliant.graph.size_nodes import GuardMiss
from pliant.graph.tracer import Tracer
from pliant.primitives.views import permute
from pliant.sizes import BatchSize
from pliant.sizes.symbolic import DataDependentError

_STATIC_TYPES = frozenset((NoneType, bool, int, BatchSize, str, dtypes.DType, FunctionType, type))
_SEQUENCE_TYPES = frozenset((tuple, list, Size))
_NO_KEYWORDS = (dict, ())
# An op that branches on sizes or floats needs several programs for a signature. One that freezes them would never stop.
_MOST_VARIANTS = 8
# An int argument that changes with every call would never stop either. Beyond both limits the op itself runs.
_MOST_SIGNATURES = 256
_FRAMES_SHOWN = 4

_tracing = fork_safe_lock()


class _Unsupported(Exception):
    """The call is one that only the op itself can serve."""


def _refuse_warning() -> None:
    """A program would not warn again."""
    raise _Unsupported


class _Call:
    """The arguments of one call, split into its signature and what a program reads at run time."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.inputs: list[Tensor] = []
        self.arrays: list[Array] = []  # the elements of each input, contiguous
        self.wrappers: list[Tensor] = []
        self._grad_enabled = state.grad_enabled
        self.signature = self._describe(args), self._describe_other(kwargs) if kwargs else _NO_KEYWORDS

    def _describe(self, values: Iterable[Any]) -> tuple[tuple[object, ...], ...]:
        """The signature of each argument, which starts with its type."""
        signatures: list[tuple[object, ...]] = []
        for value in values:
            if type(value) in _STATIC_TYPES:
                signatures.append((type(value), value))
            elif isinstance(value, Tensor) and not value._is_wrapper:
                signatures.append(self._describe_dense(value))
            else:
                signatures.append(self._describe_other(value))
        return tuple(signatures)

    def _describe_other(self, value: Any) -> tuple[object, ...]:
        kind = type(value)
        if isinstance(value, Tensor):
            parts, structure = value._flatten()
            self.wrappers.append(value)
            return type(structure), structure, *map(self._describe_dense, parts)
        if kind in _SEQUENCE_TYPES:
            return kind, *self._describe(value)
        if kind is dict:
            return dict, tuple(value), *self._describe(value.values())
        if not isinstance(value, float):
            raise _Unsupported
        self.arrays.append(np.array(value))
        self.inputs.append(from_array(self.arrays[-1]))
        return (float,)

    def _describe_dense(self, tensor: Tensor) -> tuple[object, ...]:
        if tensor._view is not None or tensor._storage.on_write:
            current(tensor)
        array, order, batch = (
            tensor._data,
            None,
            tensor._batch and tuple(known for known in tensor._batch if known.is_alone),
        )
        if not is_array(array) or not array.size:
            raise _Unsupported
        if not array.flags.c_contiguous:
            tensor, order = _in_memory_order(tensor)
            array = contiguous(tensor._data)
        self.inputs.append(tensor)
        self.arrays.append(array)
        sizes = tuple(map((1).__eq__, array.shape)) if 1 in array.shape else array.ndim
        return Tensor, type(array), tensor.dtype, sizes, batch, order, self._grad_enabled and tensor._node is not None

    def can_write(self, positions: Iterable[int]) -> bool:
        """Whether a program may overwrite these inputs: each is contiguous, and shares memory with no other."""
        arrays = [tensor._data for tensor in self.inputs]
        owners = set(map(owner_of, arrays))
        are_apart = len(owners) == len(arrays) and None not in owners
        for position in positions:
            array = arrays[position]
            if array is not self.arrays[position] or self.inputs[position]._storage.on_write:
                return False
            for other in () if are_apart else arrays[:position] + arrays[position + 1 :]:
                if np.may_share_memory(array, other):
                    return False
        return True


def _in_memory_order(tensor: Tensor) -> tuple[Tensor, tuple[int, ...] | None]:
    """A transposed tensor as it lies in memory, and the axes that lead there. Any other is left to be copied."""
    array = tensor._data
    if any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape)):
        # A program would need every element that the broadcast stands for.
        raise _Unsupported
    axes = tuple(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))
    ordered = permute(tensor, axes=axes)
    return (ordered, axes) if ordered._data.flags.c_contiguous else (tensor, None)


class _Trace:
    """One call of an op, recorded with a symbol for each size."""

    def __init__(self, function: Callable[..., object], call: _Call) -> None:
        self.tracer = Tracer()
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self._examples = call.inputs
        self._wrappers: list[Tensor] = []
        with self.tracer.recording(), setting(warning_observer=_refuse_warning):
            args, kwargs = list(map(self._stand_in, call.signature[0])), self._stand_in(call.signature[1])
            self.rebuild = self._returned(function(*args, **kwargs))
            written = [position for position, tensor in enumerate(self.inputs) if tensor._storage.writes]
        # A program would not see a captured tensor replaced, as the random state may be, or give history to an input.
        if self.tracer.captures or any(self.inputs[position]._node for position in written):
            raise _Unsupported
        self.updates = dict(enumerate(written, len(self.outputs)))
        self.outputs += [self.inputs[position] for position in written]

    def _stand_in(self, signature: tuple[Any, ...]) -> Any:
        """The inverse of `_Call._describe`, with inputs of the graph for tensors and floats."""
        kind, *rest = signature
        if kind in _STATIC_TYPES:
            return rest[0]
        if kind is float:
            return SymFloat(self._add_input())
        if kind is Tensor:
            *_, batch, order, needs_grad = rest
            tensor = self._add_input()
            # Not a leaf, which would refuse a write that the real tensor may allow.
            tensor._node = Boundary((), (tensor,)) if needs_grad else None
            tensor = tensor if order is None else permute(tensor, axes=tuple(map(order.index, range(len(order)))))
            tensor._batch = batch
            return tensor
        if kind is dict:
            return dict(zip(rest[0], map(self._stand_in, rest[1:])))
        if kind in _SEQUENCE_TYPES:
            return kind(map(self._stand_in, rest))
        self._wrappers.append(rest[0].unflatten([self._stand_in(part) for part in rest[1:]]))
        return self._wrappers[-1]

    def _add_input(self) -> Tensor:
        example = self._examples[len(self.inputs)]
        shape = [1 if size == 1 else self.tracer.new_symbol("s") for size in example._data.shape]
        self.inputs.append(self.tracer.add_input(shape, example.dtype, example._data))
        return self.inputs[-1]

    def _returned(self, value: object) -> Callable[[Iterator[Tensor], Sequence[Tensor]], object]:
        """A function that makes the like of `value` from a call's outputs and its jagged arguments."""
        if value is None:
            return lambda outputs, wrappers: None
        if type(value) is tuple:
            parts = [self._returned(item) for item in value]
            return lambda outputs, wrappers: tuple([part(outputs, wrappers) for part in parts])
        if not isinstance(value, Tensor):
            raise _Unsupported
        dense = current(value._unwrap())
        # Each output of a program has contiguous memory of its own.
        is_shared = any(dense._storage is other._storage for other in (*self.inputs, *self.outputs))
        if is_shared or not is_contiguous(dense, Assumptions()):
            raise _Unsupported
        self.outputs.append(dense)
        if not value._is_wrapper:
            batch = tuple(known for known in value._batch if known.is_alone)
            return lambda outputs, wrappers: _marked(next(outputs), batch) if batch else next(outputs)
        given = list(map(_rows_of, self._wrappers))
        if _rows_of(value) not in given:
            raise _Unsupported
        position = given.index(_rows_of(value))
        return lambda outputs, wrappers: wrappers[position]._rewrap(next(outputs))


def _marked(tensor: Tensor, batch: tuple[BatchAxis, ...]) -> Tensor:
    tensor._batch = batch
    return tensor


def _rows_of(wrapper: Tensor) -> tuple[object, ...]:
    """What a traced jagged tensor is besides its values."""
    (_, *offsets), structure = wrapper._flatten()
    return structure, *(vector._data for vector in offsets)


class _CompiledOp:
    """A trace as machine code. It is one node of the tape."""

    def __init__(self, trace: _Trace, name: str) -> None:
        graph = trace.tracer.finish(trace.outputs)
        self._rebuild = trace.rebuild
        # For each input that is written, how far its version advances.
        self._written = {position: trace.inputs[position]._storage.version for position in trace.updates.values()}
        self._derivative = None
        has_history = [output._node is not None for output in trace.outputs]
        if any(has_history):
            wanted = [tensor._node is not None for tensor in trace.inputs]
            self._derivative = GraphDerivative(graph, wanted, trace.updates, has_history)
            self._derivative.name = name
        else:
            self._executable = executable_for(graph, trace.updates)

    def __call__(self, call: _Call) -> object:
        inputs, arrays = call.inputs, call.arrays
        if self._written and not call.can_write(self._written):
            raise _Unsupported
        outputs: Iterator[Tensor]
        if self._derivative is None:
            outputs = map(from_array, self._executable(arrays))
        else:
            outputs = iter(self._derivative(inputs, arrays, ()))
        for position, advance in self._written.items():
            inputs[position]._storage.writes += 1
            inputs[position]._storage.version += advance
        return self._rebuild(outputs, call.wrappers)


class OpPrograms:
    """The programs of one op."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.programs: dict[Hashable, list[_CompiledOp]] = {}
        # The signatures for which no further program is made.
        self._closed: set[Hashable] = set()

    def __call__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        untraceable = fault = None
        try:
            call = _Call(args, kwargs)
            key = call.signature, dtypes.get_default_dtype(), state.autocast
            for program in self.programs.get(key, ()):
                try:
                    return program(call)
                except GuardMiss:
                    continue
            if key not in self._closed and len(self.programs) < _MOST_SIGNATURES:
                untraceable = key
                program = self._compile(key, call)
                untraceable = None
                return program(call)
        except (_Unsupported, DataDependentError, MemoryError):
            pass
        except Exception as error:
            # Nothing has changed, and the op raises below if the fault is in the call.
            fault = "".join(traceback.format_exception(error, limit=-_FRAMES_SHOWN))
        result = self.function(*args, **kwargs)
        # Only now is it clear that the trace did not fail for a fault in these very arguments.
        if untraceable is not None:
            self._closed.add(untraceable)
        if fault is not None:
            message = f"{self.function.__name__}: the compiler failed on this call, which ran uncompiled instead"
            warn(f"{message}. The result is right; please report this bug:\n{fault}", CompilerFaultWarning)
        return result

    def _compile(self, key: Hashable, call: _Call) -> _CompiledOp:
        with _tracing:
            name = self.function.__name__.title().replace("_", "")
            program = _CompiledOp(_Trace(self.function, call), name)
            variants = self.programs[key] = [*self.programs.get(key, ()), program]
            if len(variants) >= _MOST_VARIANTS:
                self._closed.add(key)
            return program
