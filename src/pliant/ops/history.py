"""A tensor's place in autograd: whether it requires a gradient, what that is, and what computed the tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

from pliant.autograd import engine, hooks
from pliant.autograd.mutation import rebind
from pliant.autograd.watching import watch
from pliant.core.devices import type_of
from pliant.core.dispatch import current
from pliant.core.state import state
from pliant.core.storage import DataStorage
from pliant.core.tape import Leaf, TapeNode
from pliant.core.tensor import Tensor
from pliant.ops.arguments import expect_tensor
from pliant.primitives import views
from pliant.sizes import require_shape

__all__ = ["detach"]

# By the id of its tensor, the leaf of each that has stopped requiring grad, for as long as some tape leads to it.
_frozen_leaves: weakref.WeakValueDictionary[int, TapeNode] = weakref.WeakValueDictionary()


def _dense(tensor: Tensor) -> Tensor:
    return current(tensor._unwrap())


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Choose whether gradients are computed for this leaf tensor."""
    dense = _dense(self)
    if bool(requires_grad) == (dense._node is not None):
        return self
    if not self.dtype.is_inexact:
        raise RuntimeError(
            f"requires_grad_: only floating-point and complex tensors can require grad, not {self.dtype}"
        )
    if not self.is_leaf:
        raise RuntimeError("requires_grad_: only a leaf can stop requiring grad; use detach() for a computed tensor")
    if dense._view is not None:
        dense._view.is_tracked = dense._view.hides_history = False
    if dense._node is None:
        dense._node = _thawed_leaf(dense)
    else:
        _frozen_leaves[id(dense)] = dense._node
        if dense._node.hooks:
            vars(dense)["_dormant_hooks"] = dense._node.hooks
        dense._node = None
    dense._output_index = 0
    return self


def _thawed_leaf(tensor: Tensor) -> TapeNode:
    """A leaf for `tensor`. One that was frozen gets back its hooks, and its place in the tapes recorded before."""
    leaf = _frozen_leaves.pop(id(tensor), None)
    # The entry may be that of a dead tensor which had the same id.
    if leaf is not None and leaf.retained and leaf.retained[0]() is tensor:
        leaf.outputs = [type_of(tensor)]
    else:
        leaf = Leaf(tensor)
    leaf.hooks = vars(tensor).pop("_dormant_hooks", None)
    return leaf


def _get_grad(self: Tensor) -> Tensor | None:
    return engine.get_grad(self)


def _set_grad(self: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        if not isinstance(gradient, Tensor):
            raise TypeError(f"grad: expected a Tensor or None, not {type(gradient).__name__}")
        if gradient.dtype is not self.dtype:
            raise RuntimeError(f"grad: cannot give a {self.dtype} tensor a gradient of dtype {gradient.dtype}")
        require_shape(self.shape, gradient.shape, "grad: cannot give a tensor of shape {} a gradient of shape {}")
        gradient = self._align_gradient(gradient)
    engine.set_grad(self._unwrap(), gradient)


def _grad_fn(self: Tensor) -> TapeNode | None:
    node = _dense(self)._node
    return None if isinstance(node, Leaf) else node


def _get_data(self: Tensor) -> Tensor:
    result = detach(self)
    # Saved tensors do not notice a write through `.data`, as in PyTorch.
    dense = result._unwrap()
    if dense._view is None:
        dense._storage = DataStorage(dense._storage)
    else:
        dense._view.is_versioned = False
    return result


def _set_data(self: Tensor, value: Tensor) -> None:
    expect_tensor("data", value, "data")
    if self._is_wrapper or value._is_wrapper:
        require_shape(self.shape, value.shape, "data: here a tensor of shape {} cannot be given data of shape {}")
        value = self._align(value.to(self.dtype))
    if self.requires_grad and not value.dtype.is_inexact:
        raise RuntimeError(f"data: a tensor that requires grad cannot be given data of dtype {value.dtype}")
    rebind(self._unwrap(), value)


def _set_requires_grad(self: Tensor, value: bool) -> None:
    requires_grad_(self, value)


def _retains_grad(self: Tensor) -> bool:
    node = _grad_fn(self)
    return node is not None and _dense(self)._output_index in (node.retained or ())


requires_grad = property(
    lambda self: _dense(self)._node is not None, _set_requires_grad, doc="Whether gradients flow to it."
)
retains_grad = property(_retains_grad, doc="Whether `retain_grad` has been called on this computed tensor.")
grad = property(_get_grad, _set_grad, lambda self: _set_grad(self, None), "What `backward` has accumulated, or `None`.")
grad_fn = property(_grad_fn, doc="The node of the tape that computed this tensor. A leaf has none.")
is_leaf = property(lambda self: _grad_fn(self) is None, doc="Whether this tensor has no recorded history.")
data = property(_get_data, _set_data, doc="The same memory, out of autograd's sight.")


def detach(input: Tensor) -> Tensor:
    """The same memory, without history."""
    return views.detach(expect_tensor("detach", input))


def retain_grad(self: Tensor) -> None:
    """Make `backward` fill in `.grad` although this tensor is not a leaf."""
    dense = _dense(self)
    if dense._node is None:
        raise RuntimeError("retain_grad: this tensor does not require grad, so it gets none; call requires_grad_()")
    watch(dense)
    dense._node.retained = {**(dense._node.retained or {}), dense._output_index: weakref.ref(dense)}


def detach_(self: Tensor) -> Tensor:
    """Make this tensor a leaf that does not require grad. What was computed from it earlier keeps its history."""
    dense = _dense(self)
    if dense._view is not None and dense._view.is_tracked and dense._node is not None:
        raise RuntimeError("detach_: a view cannot be detached in place; use detach() instead")
    if state.interpreter is not None and dense._node is not None:
        dense._data = views.detach(dense)._data
    if dense._view is not None:
        dense._view.hides_history = False
    dense._node, dense._output_index = None, 0
    return self


def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> hooks.RemovableHandle:
    """Call `hook` with each gradient of this tensor. If it returns a tensor, that replaces the gradient."""
    return hooks.on_gradient(self, hook)


def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> hooks.RemovableHandle:
    """Call `hook` with this leaf each time that `backward` has updated its `.grad`."""
    return hooks.after_accumulation(self, hook)


def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Add the gradient of this tensor to the `.grad` of every leaf behind it, or only to that of `inputs`."""
    engine.backward(self, gradient, retain_graph, create_graph, inputs=inputs)
