"""A derivative that stays Python: the `backward` of a `Function` in a compiled call.

It may read or change any Python state, so it is not traced when the forward pass is. It runs when its gradient is
due, as in eager code. A node that passes the function's outputs through keeps its place in the graph:

    results = python_gradient(outputs..., inputs..., held..., derivative=..., sizes=...)

What it needs from the forward pass differs from call to call, and inside a loop from step to step. So that is taken
apart into operands, sizes and Python objects, and put together again each time.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pliant.core.arrays import is_array
from pliant.core.contract import SIZES, Signature, instance_of
from pliant.core.dispatch import current
from pliant.core.dtypes import DType
from pliant.core.number import SymFloat, read_number
from pliant.core.primitive import RESULT, Primitive, TensorType
from pliant.core.state import state
from pliant.core.tape import Gradients, PrimitiveNode
from pliant.core.tensor import Tensor
from pliant.core.types import Params
from pliant.graph.ir import Graph
from pliant.graph.region_tracer import Region
from pliant.sizes import SymBool, SymInt
from pliant.sizes.symbolic import wrap

# From what was held and a gradient for each output, to a gradient for each input.
Derivative = Callable[..., Gradients]


class _Parts(NamedTuple):
    """What differs between the runs of one node."""

    results: Sequence[Tensor]
    held: Sequence[Tensor]
    sizes: Sequence[int]
    objects: Sequence[object]


_Builder = Callable[[_Parts], object]


class Held(NamedTuple):
    """Marks a dense tensor that is to be saved as the tape saves one: with its history, and watched for writes."""

    tensor: Tensor


class _Splitter:
    """Takes a value apart. Outside branches and loops a program can return any object, so there those stay whole."""

    def __init__(self, outputs: Sequence[object], opens_objects: bool, record_type: type) -> None:
        self._outputs = outputs
        self._opens_objects = opens_objects
        self._record_type = record_type
        self.results: set[int] = set()
        self.held: list[Tensor] = []
        self.sizes: list[int] = []
        self.objects: list[object] = []

    def split(self, value: object) -> _Builder:
        """A function that makes the like of `value`."""
        if type(value) is Held:
            return self._dense(value.tensor)
        if type(value) is SymInt or type(value) is SymBool:
            return self._size(value)
        if value is None or type(value) in (bool, int, float, str, DType):
            return lambda parts: value
        if isinstance(value, tuple):
            make = getattr(type(value), "_make", type(value))
            items = self._all(value)
            return lambda parts: make(items(parts))
        if self._opens_objects and (builder := self._opened(value)) is not None:
            return builder
        position = len(self.objects)
        self.objects.append(value)
        return lambda parts: parts.objects[position]

    def _all(self, values: Collection[object]) -> Callable[[_Parts], list[object]]:
        builders = list(map(self.split, values))
        return lambda parts: [builder(parts) for builder in builders]

    def _opened(self, value: object) -> _Builder | None:
        if type(value) is SymFloat:
            self.held.append(current(value.tensor))
            position = len(self.held) - 1
            return lambda parts: read_number(parts.held[position])
        if isinstance(value, Tensor):
            if not value._is_wrapper:
                return self._dense(value)
            tensors, structure = value._flatten()
            items = self._all(tensors)
            return lambda parts: structure.unflatten(items(parts))
        if type(value) is self._record_type:
            # The entries of its dict are what differs; the rest of it is made anew.
            names, items, kind = tuple(vars(value)), self._all(vars(value).values()), self._record_type
            return lambda parts: _with_attributes(kind(), dict(zip(names, items(parts))))
        if type(value) is list and any(map(_is_traced, value)):
            return self._all(value)
        if type(value) is dict and any(map(_is_traced, value.values())):
            keys, items = tuple(value), self._all(value.values())
            return lambda parts: dict(zip(keys, items(parts)))
        return None

    def _dense(self, tensor: Tensor) -> _Builder:
        for position, output in enumerate(self._outputs):
            if output is tensor:
                self.results.add(position)
                return lambda parts: parts.results[position]
        self.held.append(current(tensor))
        place = len(self.held) - 1
        return lambda parts: parts.held[place]

    def _size(self, size: SymInt | SymBool) -> _Builder:
        position, is_bool = len(self.sizes), type(size) is SymBool
        self.sizes.append(size.as_int() if isinstance(size, SymBool) else wrap(size.expression))
        return lambda parts: parts.sizes[position] >= 1 if is_bool else parts.sizes[position]


def _with_attributes(record: object, attributes: Mapping[str, object]) -> object:
    vars(record).update(attributes)
    return record


def _is_traced(value: object) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(map(_is_traced, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Tensor):
        return not is_array(value._unwrap()._data)
    return type(value) in (SymInt, SymBool, SymFloat)


@dataclasses.dataclass(eq=False)
class PythonDerivative:
    """The user's derivative, and how to put together what it needs."""

    name: str
    function: Derivative
    build: _Builder
    objects: Sequence[object]
    output_count: int
    held_count: int
    reads_results: bool

    def with_objects(self, objects: Sequence[object]) -> PythonDerivative:
        """This derivative for one call of a program."""
        return dataclasses.replace(self, objects=objects)

    def __repr__(self) -> str:
        return self.name


class PythonGradient(Primitive):
    """Copies of the first operands, whose derivative is Python."""

    signature = Signature("a*", derivative=instance_of(PythonDerivative), sizes=SIZES)
    has_many_results = True
    only_for_gradients = True
    runs_python = True

    def infer(self, *operands: TensorType, derivative: PythonDerivative, **params: object) -> Sequence[TensorType]:
        return operands[: derivative.output_count]

    def evaluate(self, *arrays: np.ndarray, derivative: PythonDerivative, **params: object) -> list[np.ndarray]:
        return [array.copy() for array in arrays[: derivative.output_count]]

    def saves(self, position: int, count: int, params: Params) -> Collection[int]:
        derivative = params["derivative"]
        return [*range(count - derivative.held_count, count), *([RESULT] if derivative.reads_results else [])]

    def reads(self, position: int, count: int) -> Collection[int]:
        return (*range(count), RESULT)

    def backward(
        self,
        grads: Gradients,
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        *,
        derivative: PythonDerivative,
        sizes: Sequence[int],
    ) -> Gradients:
        held = inputs[len(inputs) - derivative.held_count :]
        gradients = derivative.function(derivative.build(_Parts(results, held, sizes, derivative.objects)), grads)
        return [*[None] * len(results), *gradients, *[None] * len(held)]


python_gradient = PythonGradient("python_gradient")


def with_python_derivative(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    function: Derivative,
    needs: object,
    originals: Sequence[object],
    record_type: type,
) -> list[Tensor]:
    """`outputs`, whose derivative is `function(needs, grads)`.

    In `needs`, each of `originals` stands for the output at its position. In a branch or a loop, the attributes of an
    instance of `record_type` may hold traced values.
    """
    splitter = _Splitter(originals, isinstance(state.interpreter, Region), record_type)
    build = splitter.split(needs)
    derivative = PythonDerivative(
        name, function, build, splitter.objects, len(outputs), len(splitter.held), bool(splitter.results)
    )
    results = python_gradient(*outputs, *inputs, *splitter.held, derivative=derivative, sizes=tuple(splitter.sizes))
    if isinstance(node := results[0]._node, PrimitiveNode):
        # The outputs that the user did not save may be freed or written to.
        kept = enumerate(zip(node.results, node.outputs))
        node.results = [saved if k in splitter.results else kind for k, (saved, kind) in kept]
    return list(results)


def derivatives_in(params: Params) -> Iterator[PythonDerivative]:
    """The Python derivatives among the parameters of a call, and in its regions."""
    for param in params.values():
        if type(param) is PythonDerivative:
            yield param
        elif type(param) is Graph:
            for node in param.nodes:
                yield from derivatives_in(node.params)


def replace_derivatives(params: Params, replace: Callable[[PythonDerivative], PythonDerivative]) -> Params:
    """`params`, with `replace` applied to each of their `derivatives_in`."""

    def replaced(param: object) -> object:
        if type(param) is PythonDerivative:
            return replace(param)
        if type(param) is Graph:
            param = copy.copy(param)
            param.nodes = [
                dataclasses.replace(node, params=replace_derivatives(node.params, replace)) for node in param.nodes
            ]
        return param

    return {name: replaced(param) for name, param in params.items()}
