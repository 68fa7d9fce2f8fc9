"""A function of Pliant's tensors as one of PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pliant.capture import structures
from pliant.core.state import setting
from pliant.core.tensor import Tensor
from pliant.interop.pytorch.gradients import handed_over, leaf_over


def call_on_pytorch_tensors(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call `function` on leaves over the memory of the arguments, and hand over its results."""
    inputs = _found((args, kwargs), torch.Tensor)
    leaves = list(map(_leaf_over, inputs))
    own_args, own_kwargs = _replaced((args, kwargs), inputs, leaves)
    with setting(grad_enabled=torch.is_grad_enabled()):
        result = function(*own_args, **own_kwargs)
    for tensor, leaf in zip(inputs, leaves):
        if leaf._storage.writes:
            torch.autograd.graph.increment_version(tensor)
    outputs = _found(result, Tensor)
    if any(output._is_wrapper for output in outputs):
        raise BufferError("as_torch: a jagged or sparse tensor cannot be returned; return its parts, such as values()")
    return _replaced(result, outputs, handed_over(list(zip(inputs, leaves)), outputs, fills_leaves=True))


def _found(value: object, kind: type) -> list[Any]:
    """Each distinct instance of `kind` in nested containers."""
    return list({id(item): item for item in structures.leaves(value) if isinstance(item, kind)}.values())


def _replaced(value: object, olds: Sequence[object], news: Sequence[object]) -> Any:
    replacements = dict(zip(map(id, olds), news))
    return structures.map_leaves(lambda item: replacements.get(id(item), item), value)


def _leaf_over(tensor: torch.Tensor) -> Tensor:
    if tensor.is_nested:
        raise TypeError("as_torch: pass a nested tensor as its values() and offsets(), and call jagged.from_offsets")
    if tensor.device.type != "cpu":
        raise RuntimeError(f"as_torch: it takes tensors on the CPU, but one is on {tensor.device}; call cpu()")
    return leaf_over(tensor, torch.is_grad_enabled())
