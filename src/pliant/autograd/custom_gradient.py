"""Keep a derivative that the user wrote in the graph being traced.

A `backward()` inside the trace calls the user's Python, as eager code does. One from outside comes later and has
only the graph, so the derivative is also traced now, as a region:

    handles = custom_gradient(inputs..., outputs..., captured..., backward=region)
    results = overwrite(handle, output), for each output

A result has its output's elements and its handle's history. Nothing reads a handle's elements, so the node costs
nothing when the program runs.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from pliant.core.dispatch import current
from pliant.core.primitive import RESULT, Primitive, TensorType
from pliant.core.state import setting, state
from pliant.core.tensor import Tensor
from pliant.graph.interpreter import replay
from pliant.graph.ir import Graph
from pliant.graph.region_tracer import Region
from pliant.graph.tracer import Tracer
from pliant.primitives.creation import zeros_like
from pliant.primitives.elementwise import overwrite
from pliant.sizes.symbolic import wrap

# From a gradient for each output, and the outputs themselves, to a gradient or `None` for each input.
Derivative = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]

# A derivative may call its own function again, without end. Compiled programs promise two orders from outside.
_MOST_ORDERS = 2
_order = contextvars.ContextVar("order", default=0)


class CustomGradient(Primitive):
    """Zeros like the outputs, whose derivative is the region `backward`.

    The region takes the outputs' gradients, the outputs, the captured tensors and `sizes`. It gives the gradients of
    the inputs at `positions`. Those at `refused` have none, for the `reason` given, and any other gets zero.
    """

    has_many_results = True
    runs_regions = False

    def infer(self, *operands: TensorType, input_count: int, output_count: int, **params: Any) -> Any:
        return operands[input_count : input_count + output_count]

    def evaluate(self, *arrays: np.ndarray, input_count: int, output_count: int, **params: Any) -> Any:
        return [np.zeros_like(array) for array in arrays[input_count : input_count + output_count]]

    def reads(self, position: int, count: int) -> Collection[int]:
        return (*range(count), RESULT)

    def backward(self, grads: Any, wanted: Any, results: Any, inputs: Any, **params: Any) -> list[Tensor | None]:
        if any(wanted[position] for position in params["refused"]):
            raise RuntimeError(params["reason"])
        gradients = {}
        if params["positions"]:
            saved = inputs[params["input_count"] :]
            outputs = [overwrite(handle, output) for handle, output in zip(results, saved)]
            seeds = [zeros_like(handle) if grad is None else grad for grad, handle in zip(grads, results)]
            operands = (*seeds, *outputs, *saved[len(outputs) :])
            gradients = dict(zip(params["positions"], replay(params["backward"], operands, params["sizes"])))
        return [gradients.get(position) for position in range(len(inputs))]


custom_gradient = CustomGradient("custom_gradient")


def _trace(derivative: Derivative, outputs: Sequence[Tensor]) -> tuple[Graph, list[Tensor], tuple[int, ...]]:
    """The region, the tensors that it captures, and the positions of the inputs that get a gradient."""
    assert isinstance(state.interpreter, Tracer)
    if _order.get() >= _MOST_ORDERS:
        raise RuntimeError(f"only {_MOST_ORDERS} orders of derivative are traced")
    region = Region(state.interpreter)
    described = [state.interpreter.value_of(output) for output in outputs]
    token = _order.set(_order.get() + 1)
    try:
        with region.recording(), setting(grad_enabled=True):
            operands = [region.add_input(value.shape, value.dtype) for value in described * 2]
            starts = [operand._data for operand in operands]
            for operand in operands:
                region.require_grad(operand)
            gradients = derivative(operands[: len(outputs)], operands[len(outputs) :])
    finally:
        _order.reset(token)
    if region.changed():
        raise RuntimeError("it writes to a tensor from outside, or draws random numbers")
    positions = tuple(position for position, gradient in enumerate(gradients) if gradient is not None)
    ends = [region.output(gradient) for gradient in gradients if gradient is not None]
    used = region.used_inputs(ends)
    captures = [capture for capture in region.captures.values() if capture.value in used]
    graph = region.close(starts + [capture.value for capture in captures], ends)
    return graph, [capture.original for capture in captures], positions


def _record(inputs: Sequence[Tensor], outputs: Sequence[Tensor], captured: Sequence[Tensor], **params: Any) -> Any:
    params = {"backward": None, "sizes": (), "positions": ()} | params
    with setting(grad_enabled=True):
        handles = custom_gradient(
            *inputs, *outputs, *captured, input_count=len(inputs), output_count=len(outputs), **params
        )
        return list(map(overwrite, handles, outputs))


def without_derivative(inputs: Sequence[Tensor], outputs: Sequence[Tensor], reason: str) -> list[Tensor]:
    """`outputs`, which raise `reason` if they are differentiated with respect to `inputs` from outside the trace."""
    return _record(inputs, outputs, (), refused=tuple(range(len(inputs))), reason=reason)


def with_derivative(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], derivative: Derivative
) -> list[Tensor]:
    """`outputs`, with `derivative` in the graph. If that cannot be traced, the error waits until it is needed."""
    refused = tuple(position for position, tensor in enumerate(inputs) if current(tensor)._node is None)
    reason = f"{name} was traced with an input that did not require grad; trace it again with one that does"
    if len(refused) == len(inputs):
        return without_derivative(inputs, outputs, reason)
    try:
        graph, captured, positions = _trace(derivative, outputs)
    except Exception as error:
        reason = f"{name} cannot be differentiated from outside the compiled function: {error}; "
        return without_derivative(inputs, outputs, reason + "call backward() inside it, or do not compile this part")
    sizes = tuple(map(wrap, graph.size_inputs))
    return _record(
        inputs, outputs, captured, backward=graph, sizes=sizes, positions=positions, refused=refused, reason=reason
    )
