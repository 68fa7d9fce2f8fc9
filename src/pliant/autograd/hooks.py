"""Functions that the engine calls when a tensor's gradient is ready."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

from pliant.autograd.engine import AFTER_ACCUMULATION
from pliant.autograd.watching import watch
from pliant.core.dispatch import current
from pliant.core.state import followed
from pliant.core.tape import Leaf, TapeNode
from pliant.core.tensor import Tensor
from pliant.primitives.views import detach
from pliant.sizes import require_shape

_identities = itertools.count()


class RemovableHandle:
    """Keeps a hook registered until `remove()`, or until the end of a `with` block."""

    def __init__(self, hooks: dict[int, Callable[..., Tensor | None]], hook: Callable[..., Tensor | None]) -> None:
        self.id = next(_identities)
        self._hooks = hooks
        hooks[self.id] = hook

    def remove(self) -> None:
        """Stop calling the hook."""
        self._hooks.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def wrapping_of(tensor: Tensor) -> Tensor | None:
    """A tensor without history that wraps gradients as `tensor` does. A node may keep it without making a cycle."""
    return tensor._rewrap(detach(tensor._unwrap())) if tensor._is_wrapper else None


def _register(op: str, dense: Tensor, key: int, hook: Callable[..., Tensor | None]) -> RemovableHandle:
    node = dense._node
    if node is None:
        raise RuntimeError(
            f"{op}: cannot register a hook on a tensor that does not require grad; call requires_grad_()"
        )
    watch(dense)
    return add_hook(node, key, hook)


class GradientHook:
    """A function of the user's, as the engine calls it: on the dense gradient of a tensor that is wrapped so."""

    def __init__(self, function: Callable[[Tensor], Tensor | None], wrapping: Tensor | None) -> None:
        self.objects = function, wrapping

    def with_objects(self, objects: Sequence[Any]) -> Self:
        """This hook for one call of a program."""
        return type(self)(*objects)

    def __call__(self, dense: Tensor) -> Tensor | None:
        function, wrapping = self.objects
        gradient = dense if wrapping is None else wrapping._wrap_gradient(dense)
        replacement = followed(function)(gradient)
        if replacement is None:
            return None
        if not isinstance(replacement, Tensor):
            raise TypeError(f"register_hook: a hook must return a tensor or None, not {type(replacement).__name__}")
        if replacement.dtype is not gradient.dtype:
            raise RuntimeError(f"register_hook: a hook changed a {gradient.dtype} gradient to {replacement.dtype}")
        require_shape(gradient.shape, replacement.shape, "register_hook: a hook changed a gradient of shape {} to {}")
        return replacement if wrapping is None else wrapping._align_gradient(replacement)


class AccumulationHook(GradientHook):
    """A function of the user's that gets a leaf whose `.grad` has been updated."""

    def __call__(self, leaf: Tensor, exists: bool) -> None:
        function, wrapping = self.objects
        if exists:
            followed(function)(leaf if wrapping is None else wrapping._rewrap(leaf))


def add_hook(node: TapeNode, key: int, hook: Callable[..., Tensor | None]) -> RemovableHandle:
    """Register `hook` for an output of `node`, or for `AFTER_ACCUMULATION`."""
    node.hooks = node.hooks or {}
    return RemovableHandle(node.hooks.setdefault(key, {}), hook)


def on_gradient(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with each gradient of `tensor`, and let what it returns replace that gradient."""
    dense = current(tensor._unwrap())
    return _register("register_hook", dense, dense._output_index, GradientHook(hook, wrapping_of(tensor)))


def after_accumulation(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook` with the leaf `tensor` each time that its `.grad` has been updated."""
    op, dense, wrapping = "register_post_accumulate_grad_hook", current(tensor._unwrap()), wrapping_of(tensor)
    if dense._node is not None and not isinstance(dense._node, Leaf):
        raise RuntimeError(f"{op}: only a leaf accumulates gradients; use register_hook() on a computed tensor")
    return _register(op, dense, AFTER_ACCUMULATION, AccumulationHook(hook, wrapping))


def after_possible_accumulation(leaf: Tensor, hook: Callable[[], None]) -> RemovableHandle:
    """`after_accumulation` without its guard: it also calls `hook` on the runs of a program that add nothing."""
    return _register("register_post_accumulate_grad_hook", leaf, AFTER_ACCUMULATION, lambda leaf, exists: hook())
