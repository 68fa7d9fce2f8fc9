"""Walk the tape backwards. Derivatives are ordinary primitive calls, so this same walk is what a tracer records."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pliant.autograd import anomalies
from pliant.autograd.completion import backward_pass
from pliant.autograd.mutation import write
from pliant.autograd.row_gradient import RowGradient, look_up_rows
from pliant.core.dispatch import current
from pliant.core.dtypes import computation_dtype
from pliant.core.state import setting, state
from pliant.core.tape import Described, Leaf, Node, PrimitiveNode, reachable
from pliant.core.tensor import Tensor
from pliant.primitives.creation import full, zeros_like
from pliant.primitives.elementwise import add, convert, copy
from pliant.primitives.reductions import reduce_sum
from pliant.primitives.views import reshape, take_slice
from pliant.sizes import prove, require, require_equal

Edge = tuple[Node, int]
# The key in `Node.hooks` of the functions that are called with a leaf once its `.grad` has been updated.
AFTER_ACCUMULATION = -1


def fit_gradient(gradient: Tensor, target: Described) -> Tensor:
    """Give a gradient its tensor's shape and dtype.

    This one rule serves every node: what was broadcast is summed, and a real tensor that fed a complex op gets the
    real part.
    """
    if state.interpreter is None and not gradient._is_wrapper and gradient._data.shape == target.shape:
        return convert(gradient, target.dtype)
    shape = gradient.shape
    extra = len(shape) - len(target.shape)
    axes = [*range(extra)]
    axes += [extra + a for a, size in enumerate(target.shape) if prove(size == 1) and not prove(shape[extra + a] == 1)]
    if axes:
        gradient = reduce_sum(convert(gradient, computation_dtype(gradient.dtype)), axes=tuple(axes))
    if extra:
        gradient = reshape(gradient, shape=tuple(target.shape))
    return convert(gradient, target.dtype)


def _accumulate(total: Tensor | None, gradient: Tensor) -> Tensor:
    if total is None:
        return gradient
    if isinstance(total, RowGradient) and isinstance(gradient, RowGradient):
        return total.joined(gradient)
    wide = computation_dtype(gradient.dtype)
    return convert(add(convert(total, wide), convert(gradient, wide)), gradient.dtype)


def run_backward(
    seeds: Sequence[tuple[Edge, Tensor]],
    targets: Sequence[Edge] | None,
    accumulate: bool,
    retain_graph: bool,
    floor: int = 0,
    keeps_rows: bool = False,
) -> list[Tensor | None]:
    """Send each seed back from its edge, and return what reaches each target.

    Branches that lead to no target are pruned; without targets, nothing is. If `accumulate` is set, gradients are
    added to the `.grad` of the targets, or without targets to that of every leaf. Nodes whose `order` is below
    `floor` are left to an outer walk: they may be targets, but neither they nor their hooks run. What reaches a
    target may be a `RowGradient` only if `accumulate` or `keeps_rows` is set.
    """
    nodes = reachable((edge[0] for edge, _ in seeds), floor)
    arrived: dict[Edge, Tensor | None] = dict.fromkeys(targets or ())
    # The nodes through which a gradient can reach a target.
    useful: set[Node] = set()

    def is_wanted(edge: Edge | None) -> bool:
        return edge is not None and (targets is None or edge in arrived or edge[0] in useful)

    for node in nodes if targets is not None else ():
        if node.order >= floor and any(map(is_wanted, node.edges)):
            useful.add(node)
    pending: dict[Node, list[Tensor | None]] = {}
    # The edges whose pending total is memory that nothing else refers to.
    owned: set[Edge] = set()
    may_add_in_place = state.interpreter is None and not state.grad_enabled
    may_send_rows = (accumulate or keeps_rows) and not state.grad_enabled and not anomalies.is_anomaly_enabled()

    def takes_rows(edge: Edge | None) -> bool:
        """Whether a gradient may stay sparse, since nothing on its way from here reads it."""
        return may_send_rows and edge is not None and isinstance(edge[0], Leaf) and not _hooks(*edge)

    def send(edge: Edge | None, gradient: Tensor | None) -> None:
        if edge is not None and gradient is not None and (targets is None or is_wanted(edge)):
            node, position = edge
            grads = pending.setdefault(node, [None] * len(node.outputs))
            if not isinstance(gradient, RowGradient):
                gradient = fit_gradient(gradient, node.outputs[position])
            elif not takes_rows(edge):
                gradient = gradient.dense()
            grads[position] = _accumulate(grads[position], gradient)

    def send_slice(edge: Edge, gradient: Tensor, params: Mapping[str, Any]) -> None:
        """Add into a part of the total. A loop that reads `x[step]` would otherwise take quadratic time."""
        node, position = edge
        grads = pending.setdefault(node, [None] * len(node.outputs))
        total = grads[position]
        if total is None or edge not in owned:
            total = grads[position] = zeros_like(node.outputs[position]) if total is None else copy(total)
            owned.add(edge)
        part = take_slice(total, **params)
        write(part, _accumulate(part, gradient))

    def visit(node: Node, grads: list[Tensor | None]) -> None:
        for position, gradient in enumerate(grads) if node.hooks or node.retained or arrived else ():
            is_observed = (node, position) in arrived or position in (node.retained or ()) or _hooks(node, position)
            if is_observed and node.order >= floor:
                node.expect_whole_gradient(position, grads)
            if gradient is not None and node.order >= floor:
                grads[position] = gradient = _run_hooks(node, position, gradient)
                if not isinstance(node, Leaf) or accumulate:
                    _store_retained(node, position, gradient)
            if (node, position) in arrived:
                arrived[node, position] = gradient
        wanted = list(map(is_wanted, node.edges)) if node.order >= floor else []
        if not any(wanted):
            return
        if may_add_in_place and isinstance(node, PrimitiveNode) and node.primitive is take_slice:
            assert node.edges[0] is not None and grads[0] is not None
            send_slice(node.edges[0], grads[0], node.params)
            return
        if isinstance(node, PrimitiveNode) and node.primitive is look_up_rows and takes_rows(node.edges[0]):
            send(node.edges[0], RowGradient.of_lookup(node, grads[0]))
        else:
            for edge, gradient in zip(node.edges, anomalies.checked_backward(node, grads, wanted)):
                send(edge, gradient)
        if not retain_graph:
            node.release()

    for edge, seed in seeds:
        send(edge, seed)
    while nodes:
        node = nodes.pop()
        if node in pending and node.origin is None:
            visit(node, pending.pop(node))
        elif node in pending:
            with setting(location=node.origin):
                visit(node, pending.pop(node))
    return [arrived[edge] for edge in targets or ()]


def _hooks(node: Node, key: int) -> list[Any]:
    # A copy, since a hook may remove itself.
    return list(node.hooks.get(key, {}).values()) if node.hooks else []


def _run_hooks(node: Node, position: int, gradient: Tensor) -> Tensor:
    for hook in _hooks(node, position):
        replacement = hook(gradient)
        gradient = gradient if replacement is None else replacement
    return gradient


def _store_retained(node: Node, position: int, gradient: Tensor) -> None:
    tensor = node.retained[position]() if node.retained and position in node.retained else None
    # A leaf that was frozen after the forward pass gets no gradient.
    if tensor is not None and tensor._node is not None:
        accumulate_grad(tensor, gradient)
        for hook in _hooks(node, AFTER_ACCUMULATION):
            hook(tensor)


def stored_grad(tensor: Tensor) -> Tensor | None:
    """The gradient of a dense tensor as it is held, which may be as a `RowGradient`."""
    gradient = tensor._grad if state.interpreter is None else state.interpreter.gradient_of(current(tensor))
    if isinstance(gradient, RowGradient):
        template = "grad: a tensor of shape {} has a sparse gradient of shape {}; call zero_grad() after resizing it"
        require(tensor.ndim == 2, template, tuple(tensor.shape), tuple(gradient.shape))
        for size, expected in zip(gradient.shape, tensor.shape):
            require_equal(size, expected, template, tuple(tensor.shape), tuple(gradient.shape))
    return gradient


def get_grad(tensor: Tensor) -> Tensor | None:
    """The `.grad` of a dense tensor. Once it has been read it is dense, since the reader may write to it."""
    gradient = stored_grad(tensor)
    if isinstance(gradient, RowGradient):
        gradient = gradient.dense()
        set_grad(tensor, gradient)
    return gradient


def set_grad(tensor: Tensor, gradient: Tensor | None) -> None:
    """Replace the `.grad` of a dense tensor."""
    current(tensor)._grad = gradient


def accumulate_grad(tensor: Tensor, gradient: Tensor) -> None:
    """Add to the `.grad` of a dense tensor, in place unless the sum is to be differentiated."""
    previous = stored_grad(tensor)
    if previous is None:
        # The gradient may be a broadcast view, or be shared with another tensor's.
        set_grad(tensor, gradient if isinstance(gradient, RowGradient) else copy(gradient))
    elif state.grad_enabled or isinstance(previous, RowGradient):
        set_grad(tensor, _accumulate(previous, gradient))
    else:
        write(previous, _accumulate(previous, gradient))


def as_tuple(value: Any) -> tuple[Any, ...]:
    """One tensor, or any iterable of them, as a tuple."""
    return (value,) if isinstance(value, Tensor) else tuple(value)


def _edge_of(tensor: Tensor, op: str, role: str) -> Edge:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {role} must be a tensor, not {type(tensor).__name__}")
    dense = current(tensor._unwrap())
    if dense._node is None:
        raise RuntimeError(
            f"{op}: {role} does not require grad and does not have a grad_fn; call requires_grad_() on the tensors "
            "that it is computed from, and compute it outside no_grad()"
        )
    return dense._node, dense._output_index


def _seeds(op: str, outputs: Any, gradients: Any) -> list[tuple[Edge, Tensor]]:
    outputs = as_tuple(outputs)
    gradients = (None,) * len(outputs) if gradients is None else as_tuple(gradients)
    if len(gradients) != len(outputs):
        raise RuntimeError(f"{op}: got {len(outputs)} outputs but {len(gradients)} gradients; give one for each")
    return [
        (_edge_of(output, op, f"element {position} of tensors"), _seed(op, output, gradient))
        for position, (output, gradient) in enumerate(zip(outputs, gradients))
    ]


def _seed(op: str, output: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        shape = tuple(output._unwrap().shape)
        template = op + ": grad can be implicitly created only for {} outputs, not for {}; pass the gradient"
        require(math.prod(shape) == 1, template, "scalar", tuple(output.shape))
        require(not output.dtype.is_complex, template, "real scalar", output.dtype)
        return full(shape=shape, value=1, dtype=output.dtype)
    if not isinstance(gradient, Tensor):
        raise TypeError(f"{op}: a gradient must be a tensor or None, not {type(gradient).__name__}")
    template = op + ": mismatch in shape: the gradient has shape {} and the output has shape {}"
    require(gradient.ndim == output.ndim, template, tuple(gradient.shape), tuple(output.shape))
    for size, expected in zip(gradient.shape, output.shape):
        require_equal(size, expected, template, tuple(gradient.shape), tuple(output.shape))
    if gradient.dtype.is_complex != output.dtype.is_complex:
        raise RuntimeError(f"{op}: the gradient has dtype {gradient.dtype} and the output has dtype {output.dtype}")
    return output._align(gradient)


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Any = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of every leaf behind them, or only to that of `inputs`."""
    seeds = _seeds("backward", tensors, grad_tensors)
    targets = None
    if inputs is not None:
        inputs = as_tuple(inputs)
        if not inputs:
            raise RuntimeError("backward: `inputs` cannot be empty; leave it out to reach every leaf")
        targets = [_edge_of(tensor, "backward", "a tensor in `inputs`") for tensor in inputs]
        for tensor in inputs:
            tensor.retain_grad()
    with setting(grad_enabled=bool(create_graph)), backward_pass():
        run_backward(seeds, targets, True, bool(create_graph if retain_graph is None else retain_graph))


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` with respect to each of `inputs`. No leaf's `.grad` changes."""
    inputs = as_tuple(inputs)
    if not inputs:
        raise RuntimeError("grad: `inputs` cannot be empty; name the tensors to differentiate with respect to")
    if not only_inputs:
        raise NotImplementedError("grad: only_inputs=False is not supported; use backward() to fill in `.grad`")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad: materialize_grads=True needs allow_unused to be True, or left out")
    seeds = _seeds("grad", outputs, grad_outputs)
    targets = [_edge_of(tensor, "grad", "one of the differentiated tensors") for tensor in inputs]
    with setting(grad_enabled=bool(create_graph)):
        gradients = run_backward(seeds, targets, False, bool(create_graph if retain_graph is None else retain_graph))
    results = []
    for position, (tensor, gradient) in enumerate(zip(inputs, gradients)):
        if gradient is None and materialize_grads:
            gradient = zeros_like(tensor._unwrap()).requires_grad_(bool(create_graph))
        if gradient is None and not allow_unused:
            raise RuntimeError(
                f"grad: the differentiated tensor at index {position} appears to not have been used in the graph; "
                "pass allow_unused=True to get None for it"
            )
        results.append(None if gradient is None else tensor._rewrap(gradient))
    return tuple(results)
