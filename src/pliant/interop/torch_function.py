"""`as_torch`: a Pliant function as one node of PyTorch's autograd graph.

The forward pass records on Pliant's tape, from leaves that share the memory of PyTorch's tensors. The backward pass
walks that tape and is itself such a node, from the same leaves and the gradients. So every order of derivative works.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pliant import autograd
from pliant.capture import structures
from pliant.core.number import read_array
from pliant.core.state import setting
from pliant.core.tensor import Tensor
from pliant.ops.making.dlpack import from_dlpack


def as_torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, which is usually compiled, as a differentiable function of PyTorch's tensors. Nothing is copied.

    Arguments and results may be nested in tuples, lists and dicts. If `fn` uses parameters of Pliant's own,
    PyTorch's backward pass adds to their `.grad`.
    """
    torch = importlib.import_module("torch")
    if torch.Tensor is Tensor:
        # Under `pliant.run` there is nothing to convert.
        return fn

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        inputs = _found((args, kwargs), torch.Tensor)
        leaves = [_leaf_over(tensor, torch.is_grad_enabled()) for tensor in inputs]
        own_args, own_kwargs = _replaced((args, kwargs), inputs, leaves)
        with setting(grad_enabled=torch.is_grad_enabled()):
            result = fn(*own_args, **own_kwargs)
        for tensor, leaf in zip(inputs, leaves):
            if leaf._storage.writes:
                torch.autograd.graph.increment_version(tensor)
        outputs = _found(result, Tensor)
        return _replaced(result, outputs, _handed_over(torch, inputs, leaves, outputs))

    return call


def _found(value: Any, kind: type) -> list[Any]:
    """Each distinct instance of `kind` in nested containers."""
    return list({id(item): item for item in structures.leaves(value) if isinstance(item, kind)}.values())


def _replaced(value: Any, olds: Sequence[Any], news: Sequence[Any]) -> Any:
    replacements = dict(zip(map(id, olds), news))
    return structures.map_leaves(lambda item: replacements.get(id(item), item), value)


def _leaf_over(tensor: Any, is_recording: bool) -> Tensor:
    if tensor.is_nested:
        raise TypeError("as_torch: pass a nested tensor as its values() and offsets(), and call jagged.from_offsets")
    if tensor.device.type != "cpu":
        raise RuntimeError(f"as_torch: Pliant runs on the CPU only, but a tensor is on {tensor.device}; call cpu()")
    return from_dlpack(tensor.detach()).requires_grad_(is_recording and tensor.requires_grad)


def _handed_over(torch: Any, inputs: Sequence[Any], leaves: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
    """`outputs` as PyTorch's tensors, computed from the `inputs` for which `leaves` stand."""
    # It stands for Pliant's own parameters, which may need a backward pass when no input does.
    anchor = torch.empty(0, requires_grad=True)
    return _node_type(torch).apply((leaves, outputs), anchor, *inputs)


def _exported(torch: Any, output: Tensor, earlier: Sequence[Tensor]) -> Any:
    exported = torch.from_dlpack(output.detach())
    # PyTorch would not know that a write to one tensor changes the other.
    is_alias = any(np.may_share_memory(read_array(output), read_array(other)) for other in earlier)
    return exported.clone() if is_alias else exported


def _gradients(outputs: Sequence[Tensor], leaves: Sequence[Tensor], grads: Sequence[Tensor], again: bool) -> list[Any]:
    """The gradient of each leaf, or `None`. With `again` they can be differentiated in turn."""
    wanted: list[Any] = [leaf for leaf in leaves if leaf.requires_grad]
    if again:
        found = autograd.grad(outputs, wanted, grads, create_graph=True, allow_unused=True) if wanted else ()
    else:
        # Whether PyTorch will come through here again is not known, so the tape lives as long as PyTorch's node.
        autograd.backward(outputs, grads, retain_graph=True)
        found = tuple(leaf.grad for leaf in wanted)
        for leaf in wanted:
            leaf.grad = None
    by_leaf = dict(zip(map(id, wanted), found))
    return [by_leaf.get(id(leaf)) for leaf in leaves]


@functools.cache
def _node_type(torch: Any) -> Any:
    class Pliant(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, ends: Any, anchor: Any, *inputs: Any) -> tuple[Any, ...]:
            ctx.leaves, ctx.outputs = leaves, outputs = ends
            results = [_exported(torch, output, [*leaves, *outputs[:place]]) for place, output in enumerate(outputs)]
            ctx.mark_non_differentiable(*(result for result, own in zip(results, outputs) if not own.requires_grad))
            ctx.set_materialize_grads(False)
            # Pliant's tape may read any of these, and only PyTorch can tell whether they have been written since.
            ctx.save_for_backward(*inputs, *results)
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            inputs, again = ctx.saved_tensors[: len(ctx.leaves)], torch.is_grad_enabled()
            outputs = [output for output, grad in zip(ctx.outputs, grads) if grad is not None]
            given = [grad for grad in grads if grad is not None]
            grad_leaves = [_leaf_over(grad, again) for grad in given]
            gradients = _gradients(outputs, ctx.leaves, grad_leaves, again) if given else [None] * len(inputs)
            found = _found(gradients, Tensor)
            results = _handed_over(torch, [*inputs, *given], [*ctx.leaves, *grad_leaves], found)
            return None, None, *_replaced(gradients, found, results)

    return Pliant
