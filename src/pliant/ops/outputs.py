"""The keyword `out`: an op computes its result as usual, and that is then stored in the tensors given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pliant.core.location import warn
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.ops.in_place import expect_castable, needs_grad, store
from pliant.ops.shaping.reshaping_in_place import become
from pliant.primitives.creation import full
from pliant.primitives.views import reshape
from pliant.sizes import shown


def call_into(out: Any, function: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Call an op, and give `out` its result: a tensor, or one for each of several results."""
    op = function.__name__
    targets = list(out) if isinstance(out, tuple | list) else [out]
    if not all(isinstance(target, Tensor) for target in targets):
        raise TypeError(f"{op}: 'out' must be a tensor or a tuple of tensors, not {type(out).__name__}")
    if needs_grad((targets, args, *kwargs.values())):
        raise RuntimeError(
            f"{op}: functions with out=... arguments don't support automatic differentiation, but one of the arguments "
            "requires grad; leave out `out`, or use no_grad()"
        )
    result = function(*args, **kwargs)
    results = list(result) if isinstance(result, tuple) else [result]
    if len(results) != len(targets) or not all(isinstance(each, Tensor) for each in results):
        raise TypeError(f"{op}: 'out' must have one tensor for each result of the op, but has {len(targets)}")
    for target, each in zip(targets, results):
        expect_castable(op, each, target)
    for target, each in zip(targets, results):
        if target.shape != each.shape:
            _resize(op, target, each)
        store(op, target, each.detach())
        if kwargs.get("requires_grad"):
            target.requires_grad_()
    if not isinstance(result, tuple):
        return targets[0]
    return type(result)(*targets) if hasattr(result, "_fields") else tuple(targets)


def _resize(op: str, target: Tensor, result: Tensor) -> None:
    """Give `target` the shape of `result`, in its own memory if that has just the room."""
    shapes = shown(target.shape), shown(result.shape)
    if state.interpreter is not None or target._is_wrapper or result._is_wrapper or target.requires_grad:
        raise RuntimeError(f"{op}: 'out' has shape {shapes[0]}, and cannot be resized here; give it shape {shapes[1]}")
    if target.numel():
        message = "{}: an output with one or more elements was resized from shape {} to {}; give an empty one instead"
        warn(message.format(op, *shapes))
    if target.numel() == result.numel() and target.is_contiguous():
        become(op, target, lambda former: reshape(former, shape=shapes[1]))
    else:
        become(op, target, lambda former: full(shape=shapes[1], value=0, dtype=former.dtype))
