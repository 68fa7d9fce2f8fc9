"""The programs behind `compiled_when_large`: one for each signature of an op, for all sizes.

A signature holds dtypes, ranks, which sizes are 1, the order of the axes in memory, who needs a gradient, jagged
structure, and every other argument but floats, which are read at run time. A program that raises has changed nothing,
so after any failure the op itself runs, and raises eager's exception if there is one.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from pliant.autograd.graph_derivative import GraphDerivative, contiguous_array
from pliant.backends.cpu.executable import Executable
from pliant.core import dtypes
from pliant.core.dispatch import current, refresh
from pliant.core.layout import Assumptions, is_contiguous
from pliant.core.number import SymFloat
from pliant.core.state import state
from pliant.core.tape import Leaf
from pliant.core.tensor import Size, Tensor, from_array
from pliant.graph.size_nodes import GuardMiss
from pliant.graph.tracer import Tracer
from pliant.primitives.views import permute

_STATIC_TYPES = frozenset((NoneType, bool, int, str, dtypes.DType, FunctionType))
# An op that branches on sizes or floats needs several programs for a signature. One that freezes them needs no end.
_MOST_VARIANTS = 8
_MOST_SIGNATURES = 256

_tracing = threading.RLock()


class _Unsupported(Exception):
    """The call is one that only the op itself can serve."""


def _describe(value: Any, inputs: list[Tensor], wrappers: list[Tensor]) -> tuple[Any, ...]:
    """The signature of an argument, which starts with its type. What is read at run time is added to `inputs`."""
    kind = type(value)
    if kind in _STATIC_TYPES:
        return kind, value
    if isinstance(value, Tensor) and not value._is_wrapper:
        return _describe_dense(value, inputs)
    if kind is float or kind is np.float64:
        inputs.append(from_array(np.array(value)))
        return (float,)
    if kind in (tuple, list, Size):
        return kind, *[_describe(item, inputs, wrappers) for item in value]
    if kind is dict:
        return dict, tuple(value), *[_describe(item, inputs, wrappers) for item in value.values()]
    if not isinstance(value, Tensor):
        raise _Unsupported
    parts, structure = value._flatten()
    wrappers.append(value)
    return type(structure), structure, *[_describe_dense(part, inputs) for part in parts]


def _describe_dense(tensor: Tensor, inputs: list[Tensor]) -> tuple[Any, ...]:
    if tensor._view is not None:
        refresh(tensor)
    array, order = tensor._data, None
    if type(array) is not np.ndarray or not array.size:
        raise _Unsupported
    if not array.flags.c_contiguous:
        if any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape)):
            # A program would need every element that the broadcast stands for.
            raise _Unsupported
        # A transposed tensor is passed as it lies in memory. Any other is copied.
        axes = tuple(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))
        if array.transpose(axes).flags.c_contiguous:
            tensor, order = permute(tensor, axes=axes), axes
    inputs.append(tensor)
    shape = tensor._data.shape
    ones = tuple([axis for axis, size in enumerate(shape) if size == 1]) if 1 in shape else ()
    return Tensor, tensor.dtype, ones, len(shape), order, tensor._node is not None and state.grad_enabled


class _Trace:
    """One call of an op, recorded with a symbol for each size."""

    def __init__(self, function: Callable[..., Any], signature: tuple[Any, ...], examples: Sequence[Tensor]) -> None:
        self.tracer = Tracer()
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self._examples = examples
        self._wrappers: list[Tensor] = []
        with self.tracer.recording(), warnings.catch_warnings(record=True, action="always") as warned:
            args, kwargs = self._stand_in(signature)
            self.rebuild = self._returned(function(*args, **kwargs))
            written = [position for position, tensor in enumerate(self.inputs) if tensor._storage.writes]
        # A program would not repeat a warning, see another random state, or give history to an input.
        if warned or self.tracer.captures or any(self.inputs[position]._node for position in written):
            raise _Unsupported
        self.updates = dict(enumerate(written, len(self.outputs)))
        self.outputs += [self.inputs[position] for position in written]

    def _stand_in(self, signature: tuple[Any, ...]) -> Any:
        """The inverse of `_describe`, with inputs of the graph for tensors and floats."""
        kind, *rest = signature
        if kind in _STATIC_TYPES:
            return rest[0]
        if kind is float:
            return SymFloat(self._add_input())
        if kind is Tensor:
            *_, order, needs_grad = rest
            tensor = self._add_input()
            tensor._node = Leaf(tensor) if needs_grad else None
            return tensor if order is None else permute(tensor, axes=tuple(map(order.index, range(len(order)))))
        if kind is dict:
            return dict(zip(rest[0], map(self._stand_in, rest[1:])))
        if kind in (tuple, list, Size):
            return kind(map(self._stand_in, rest))
        self._wrappers.append(rest[0].unflatten([self._stand_in(part) for part in rest[1:]]))
        return self._wrappers[-1]

    def _add_input(self) -> Tensor:
        example = self._examples[len(self.inputs)]
        shape = [1 if size == 1 else self.tracer.new_symbol("s") for size in example._data.shape]
        self.inputs.append(self.tracer.add_input(shape, example.dtype, example._data))
        return self.inputs[-1]

    def _returned(self, value: Any) -> Callable[[Iterator[Tensor], Sequence[Tensor]], Any]:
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
            return lambda outputs, wrappers: next(outputs)
        position = list(map(_rows_of, self._wrappers)).index(_rows_of(value))
        return lambda outputs, wrappers: wrappers[position]._rewrap(next(outputs))


def _rows_of(wrapper: Tensor) -> tuple[Any, ...]:
    """What a traced jagged tensor is besides its values."""
    (_, *offsets), structure = wrapper._flatten()
    return structure, *(vector._data for vector in offsets)


def _can_write(inputs: Sequence[Tensor], positions: Iterable[int]) -> bool:
    """Whether a program may overwrite these inputs: each is contiguous, and shares memory with no other."""
    arrays = [tensor._data for tensor in inputs]
    if len(set(map(id, arrays))) < len(arrays):
        return False
    # Two arrays that each own their memory cannot overlap.
    borrowed = [array for array in arrays if array.base is not None]
    for position in positions:
        array = arrays[position]
        if inputs[position]._storage.on_write or not array.flags.c_contiguous:
            return False
        for other in borrowed if array.base is None else arrays:
            if other is not array and np.may_share_memory(array, other):
                return False
    return True


class _Program:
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
            self._executable = Executable(graph, trace.updates)

    def __call__(self, inputs: Sequence[Tensor], wrappers: Sequence[Tensor]) -> Any:
        arrays = [contiguous_array(tensor) for tensor in inputs]
        if self._written and not _can_write(inputs, self._written):
            raise _Unsupported
        if self._derivative is None:
            outputs = map(from_array, self._executable(arrays))
        else:
            outputs = iter(self._derivative(inputs, arrays, ()))  # type: ignore[assignment]
        for position, advance in self._written.items():
            inputs[position]._storage.writes += 1
            inputs[position]._storage.version += advance
        return self._rebuild(outputs, wrappers)


class OpPrograms:
    """The programs of one op."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.programs: dict[Any, list[_Program]] = {}
        # The signatures for which no further program is made.
        self._closed: set[Any] = set()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs: list[Tensor] = []
        wrappers: list[Tensor] = []
        untraceable = None
        try:
            signature = _describe((args, kwargs), inputs, wrappers)
            key = signature, dtypes.get_default_dtype()
            for program in self.programs.get(key, ()):
                try:
                    return program(inputs, wrappers)
                except GuardMiss:
                    continue
            if key not in self._closed and len(self.programs) < _MOST_SIGNATURES:
                untraceable = key
                program = self._compile(key, signature, inputs)
                untraceable = None
                return program(inputs, wrappers)
        except Exception:
            pass
        result = self.function(*args, **kwargs)
        # Only now is it clear that the trace did not fail for a fault in these very arguments.
        if untraceable is not None:
            self._closed.add(untraceable)
        return result

    def _compile(self, key: Any, signature: tuple[Any, ...], inputs: Sequence[Tensor]) -> _Program:
        with _tracing:
            name = self.function.__name__.title().replace("_", "")
            program = _Program(_Trace(self.function, signature, inputs), name)
            variants = self.programs[key] = [*self.programs.get(key, ()), program]
            if len(variants) >= _MOST_VARIANTS:
                self._closed.add(key)
            return program
