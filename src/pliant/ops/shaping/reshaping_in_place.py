"""Methods that change a tensor's shape in place. The tensor becomes a view of what it was, unless it must grow."""

from __future__ import annotations

from collections.abc import Callable

from pliant.core.dispatch import current
from pliant.core.state import setting, state
from pliant.core.tape import Leaf
from pliant.core.tensor import Size, Tensor
from pliant.ops.arguments import Dims, expect_tensor, shape_of
from pliant.ops.shaping.shapes import squeeze, t, transpose, unsqueeze
from pliant.ops.types import Sizes
from pliant.primitives.views import concatenate


def become(op: str, tensor: Tensor, make_view: Callable[[Tensor], Tensor]) -> Tensor:
    """Make `tensor` what `make_view` makes of it: a view of it, or a tensor in other memory."""
    if tensor._is_wrapper:
        raise NotImplementedError(f"{op}: a jagged tensor cannot change its shape in place; use {op[:-1]}() instead")
    is_leaf = isinstance(tensor._node, Leaf)
    if is_leaf and state.grad_enabled:
        raise RuntimeError(
            f"{op}: a leaf tensor that requires grad is being used in an in-place operation; do it under no_grad(), "
            f"or use {op[:-1]}() instead"
        )
    if state.interpreter is not None:
        state.interpreter.reshaping(tensor, op)
    former = current(tensor)._step_aside()
    with setting(grad_enabled=not is_leaf):
        view = make_view(former)
    tensor._data, tensor._view, tensor._batch = view._data, view._view, view._batch
    tensor._storage.version += 1
    view._storage.version = tensor._storage.version
    tensor._storage = view._storage
    if state.interpreter is not None:
        state.interpreter.created(tensor)
    if is_leaf:
        tensor._node = Leaf(tensor)
        tensor._grad = None if tensor._grad is None else make_view(tensor._grad)
    else:
        tensor._set_history(view._node, view._output_index)
    return tensor


def squeeze_(self: Tensor, dim: Dims = None) -> Tensor:
    """The in-place form of `squeeze`."""
    return become("squeeze_", self, lambda former: squeeze(former, dim))


def unsqueeze_(self: Tensor, dim: int) -> Tensor:
    """The in-place form of `unsqueeze`."""
    return become("unsqueeze_", self, lambda former: unsqueeze(former, dim))


def transpose_(self: Tensor, dim0: int, dim1: int) -> Tensor:
    """The in-place form of `transpose`."""
    return become("transpose_", self, lambda former: transpose(former, dim0, dim1))


def t_(self: Tensor) -> Tensor:
    """The in-place form of `t`."""
    return become("t_", self, t)


def resize_(self: Tensor, *size: Sizes) -> Tensor:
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
