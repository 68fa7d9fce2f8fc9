"""Gradient clipping. Nothing here branches on data, so it can stand inside a compiled step."""

from __future__ import annotations

from collections.abc import Iterable

import pliant
from pliant.autograd.engine import possible_grad
from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor
from pliant.ops.reducing.statistics import vector_norm
from pliant.primitives.checks import ensure

Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensors) -> list[Tensor]:
    return [gradient for gradient in map(possible_grad, _listed(parameters)) if gradient is not None]


@no_grad()
def get_total_norm(
    tensors: Tensors, norm_type: float | str = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of the norms of `tensors`, which is that of all their elements as one vector."""
    norms = [vector_norm(tensor, float(norm_type)) for tensor in _listed(tensors)]
    total = vector_norm(pliant.stack(norms), float(norm_type)) if norms else pliant.tensor(0.0)
    if error_if_nonfinite:
        ensure(
            total.isfinite(),
            "get_total_norm: the total norm is non-finite, so it cannot be clipped; lower the learning rate, or pass "
            "error_if_nonfinite=False",
        )
    return total


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale down gradients whose norm is known to be `total_norm`, so that it is at most `max_norm`."""
    scale = (max_norm / (total_norm + 1e-6)).clamp(max=1.0)
    for gradient in _gradients(parameters):
        gradient.mul_(scale)


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down together until their norm is at most `max_norm`. Returns the norm they had."""
    parameters = _listed(parameters)
    total = get_total_norm(_gradients(parameters), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to within `clip_value` of zero."""
    for gradient in _gradients(parameters):
        gradient.clamp_(-clip_value, clip_value)
