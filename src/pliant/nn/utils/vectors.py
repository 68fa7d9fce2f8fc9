"""All of a model's parameters as one vector."""

from __future__ import annotations

from collections.abc import Iterable

import pliant
from pliant.autograd.grad_mode import no_grad
from pliant.core.tensor import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The elements of `parameters`, end to end."""
    return pliant.cat([parameter.flatten() for parameter in parameters])


@no_grad()
def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy the consecutive parts of `vec` into `parameters`."""
    parameters = list(parameters)
    for parameter, part in zip(parameters, vec.split([parameter.numel() for parameter in parameters])):
        parameter.copy_(part.reshape(parameter.shape))
