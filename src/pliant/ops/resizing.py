"""Give a tensor another number of elements in place, as older PyTorch programs do with their buffers."""

from __future__ import annotations

from typing import Any

from pliant.core.tensor import Size, Tensor
from pliant.ops.arguments import expect_tensor, shape_of
from pliant.ops.reshaping_in_place import become
from pliant.primitives.views import concatenate


def resize_(self: Tensor, *size: Any) -> Tensor:
    """Take another shape, keeping the leading elements. Growing moves the tensor to new memory, and adds zeros."""
    shape = Size(shape_of("resize_", size))
    if self.requires_grad or not self.is_contiguous():
        raise RuntimeError("resize_: the tensor must be contiguous and must not require grad; use reshape() instead")

    def resized(former: Tensor) -> Tensor:
        flat, missing = former.flatten(), shape.numel() - former.numel()
        kept = concatenate(flat, flat.new_zeros(missing), axis=0) if missing > 0 else flat[: shape.numel()]
        return kept.view(shape)

    return become("resize_", self, resized)


def resize_as_(self: Tensor, the_template: Tensor) -> Tensor:
    """`resize_` to the shape of another tensor."""
    return resize_(self, expect_tensor("resize_as_", the_template, "the_template").shape)
