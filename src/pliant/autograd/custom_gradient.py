"""Keep a derivative that the user wrote in the graph being traced.

A `backward()` inside the trace calls the user's Python, as eager code does. One from outside comes later and has
only the graph, so the derivative is also traced now, as the region of a node that passes its outputs through:

    results = custom_gradient(outputs..., inputs..., captured..., backward=region)

The compiler replaces each result by its output, so the node costs nothing when the program runs.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from pliant.core.contract import COUNT, COUNTS, FLAG, SIZES, TEXT, Conditions, Signature, optional
from pliant.core.primitive import RESULT, Primitive, TensorType
from pliant.core.state import setting, state
from pliant.core.tape import Gradients, PrimitiveNode, TapeNode
from pliant.core.tensor import Tensor
from pliant.core.types import Params
from pliant.graph.interpreter import replay
from pliant.graph.ir import Graph
from pliant.graph.region_tracer import Region
from pliant.graph.regions import REGION, seen_from_outside
from pliant.graph.size_nodes import check
from pliant.graph.tracer import Tracer
from pliant.graph.verify import kinds_of
from pliant.primitives.creation import zeros_like
from pliant.sizes.symbolic import unwrap, wrap

# From a gradient for each output, and the outputs themselves, to a gradient or `None` for each input.
Derivative = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor | None]]

# A derivative may call its own function again, without end. Compiled programs promise two orders from outside.
_MOST_ORDERS = 2
_order = contextvars.ContextVar("order", default=0)


class CustomGradient(Primitive):
    """Copies of the first `output_count` operands, whose derivative is the region `backward`.

    The region takes the results' gradients, the results if it `reads_results`, the last `captured_count` operands and
    `sizes`. It gives the gradients of the operands at `positions`. Those at `refused` have none, for the `reason`
    given, and any other gets zero.
    """

    signature = Signature(
        "a*",
        backward=optional(REGION),
        sizes=SIZES,
        reads_results=FLAG,
        positions=COUNTS,
        output_count=COUNT,
        captured_count=COUNT,
        refused=COUNTS,
        reason=TEXT,
    )
    has_many_results = True
    only_for_gradients = True

    def requires(
        self, *inputs: TensorType, backward: Graph | None, output_count: int, captured_count: int, **params: Any
    ) -> Conditions:
        yield output_count + captured_count <= len(inputs)
        yield all(position < len(inputs) for position in (*params["positions"], *params["refused"]))
        yield len(params["positions"]) == (0 if backward is None else len(backward.outputs))
        if backward is not None:
            # The region is replayed, which compares its inputs' sizes with those that it gets.
            operands = inputs[:output_count] * (1 + params["reads_results"]) + inputs[len(inputs) - captured_count :]
            yield kinds_of(backward.inputs) == kinds_of(operands) and len(backward.size_inputs) == len(params["sizes"])

    def infer(self, *operands: TensorType, output_count: int, **params: object) -> Sequence[TensorType]:
        return operands[:output_count]

    def evaluate(self, *arrays: np.ndarray, output_count: int, **params: object) -> list[np.ndarray]:
        return [array.copy() for array in arrays[:output_count]]

    def reads(self, position: int, count: int) -> Collection[int]:
        return (*range(count), RESULT)

    def saves(self, position: int, count: int, params: Params) -> Collection[int]:
        """Only what the user saved, so that everything else may be freed or written to, as in eager code."""
        return [*range(count - params["captured_count"], count), *([RESULT] if params["reads_results"] else [])]

    def backward(
        self,
        grads: Gradients,
        wanted: Sequence[bool],
        results: Sequence[Tensor],
        inputs: Sequence[Tensor],
        **params: Any,
    ) -> list[Tensor | None]:
        if any(wanted[position] for position in params["refused"]):
            raise RuntimeError(params["reason"])
        gradients = {}
        if params["positions"]:
            operands = [zeros_like(result) if grad is None else grad for grad, result in zip(grads, results)]
            operands += results if params["reads_results"] else ()
            operands += inputs[len(inputs) - params["captured_count"] :]
            gradients = dict(zip(params["positions"], replay(params["backward"], operands, params["sizes"])))
        return [gradients.get(position) for position in range(len(inputs))]


custom_gradient = CustomGradient("custom_gradient")


def guard_derivatives(tracer: Tracer, tape: Iterable[TapeNode]) -> None:
    """Guard what the derivatives on `tape` assumed about sizes. By the backward pass it is too late to trace again."""
    for node in tape:
        if isinstance(node, PrimitiveNode) and node.primitive is custom_gradient and node.params["positions"]:
            region = node.params["backward"]
            outer = dict(zip(region.size_inputs, map(unwrap, node.params["sizes"])))
            for inner in region.nodes:
                is_guard = inner.primitive is check and inner.params["error"] is None
                if is_guard and (margin := seen_from_outside(inner.params["margin"], outer)) is not None:
                    with setting(location=inner.location):
                        tracer.check(margin, None)


def _trace(derivative: Derivative, outputs: Sequence[Tensor]) -> tuple[list[Tensor], dict[str, object]]:
    """The tensors that `derivative` captures, and the parameters that describe its region."""
    assert isinstance(state.interpreter, Tracer)
    if _order.get() >= _MOST_ORDERS:
        raise RuntimeError(f"only {_MOST_ORDERS} orders of derivative are traced")
    region, count = Region(state.interpreter), len(outputs)
    values = [state.interpreter.value_of(output) for output in outputs]
    token = _order.set(_order.get() + 1)
    try:
        with region.recording(), setting(grad_enabled=True):
            operands = [region.add_input(value.shape, value.dtype, on_gpu=value.on_gpu) for value in values * 2]
            starts = [operand._data for operand in operands]
            for operand in operands:
                region.require_grad(operand)
            gradients = derivative(operands[:count], operands[count:])
    finally:
        _order.reset(token)
    if region.changed():
        raise RuntimeError("it writes to a tensor from outside, or draws random numbers")
    ends = [region.output(gradient) for gradient in gradients if gradient is not None]
    used = region.used_inputs(ends)
    reads_results = not used.isdisjoint(starts[count:])
    captures = [capture for capture in region.captures.values() if capture.value in used]
    graph = region.close((starts if reads_results else starts[:count]) + [capture.value for capture in captures], ends)
    return [capture.original for capture in captures], {
        "backward": graph,
        "sizes": tuple(map(wrap, graph.size_inputs)),
        "reads_results": reads_results,
        "positions": tuple(position for position, gradient in enumerate(gradients, count) if gradient is not None),
    }


def with_derivative(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], derivative: Derivative
) -> list[Tensor]:
    """`outputs`, with `derivative` in the graph. If that cannot be traced, the error waits until it is needed."""
    positions = range(len(outputs), len(outputs) + len(inputs))
    refused = tuple(position for position, tensor in zip(positions, inputs) if tensor._node is None)
    reason = f"{name} was traced with an input that did not require grad; trace it again with one that does"
    captured: list[Tensor] = []
    params: dict[str, object] = {"backward": None, "sizes": (), "reads_results": False, "positions": ()}
    if len(refused) < len(inputs):
        try:
            captured, params = _trace(derivative, outputs)
        except Exception as error:
            refused = tuple(positions)
            reason = f"{name} cannot be differentiated from outside the compiled function: {error}; "
            reason += "call backward() inside it, or do not compile this part"
    params.update(output_count=len(outputs), captured_count=len(captured), refused=refused, reason=reason)
    return list(custom_gradient(*outputs, *inputs, *captured, **params))
