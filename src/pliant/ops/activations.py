"""The activation that is also a method of tensors. The others are in `nn.functional`."""

from __future__ import annotations

from pliant.autograd.large_calls import compiled_when_large
from pliant.core.dtypes import BOOLEAN, COMPLEX
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.ops.in_place import has_in_place_form
from pliant.ops.promotion import elementwise
from pliant.primitives import activations as primitive

__all__ = ["relu"]


@has_in_place_form
@compiled_when_large
def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`."""
    return elementwise("relu", primitive.relu, expect_tensor("relu", input), refuse=(BOOLEAN, COMPLEX))
