"""In-place forms of ops: compute the result as usual, then write it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from pliant.autograd.mutation import write
from pliant.core.arrays import is_in_host_memory
from pliant.core.dtypes import can_cast
from pliant.core.state import state
from pliant.core.tensor import Tensor
from pliant.ops.arguments import tensors_in
from pliant.ops.promotion import Operand, as_tensor_of, broadcast_into, common_dtype
from pliant.ops.scalars import scalar_tensor_of
from pliant.primitives.elementwise import convert, copy
from pliant.sizes import require_shape

Function = TypeVar("Function", bound=Callable[..., object])

# Below this many elements, a temporary costs less than making sure that none is needed.
_WORTH_DONATING = 8192


def has_in_place_form(function: Function) -> Function:
    """Mark an op `f` so that tensors get the method `f_`."""
    function.has_in_place_form = True  # type: ignore[attr-defined]
    return function


def reads_input_once(function: Function) -> Function:
    """Mark an op that gives its input's elements to just one primitive, after all its checks.

    In the op's in-place form, that primitive may then work in the input's own memory.
    """
    function.reads_input_once = True  # type: ignore[attr-defined]
    return function


def needs_grad(arguments: Iterable[object]) -> bool:
    """Whether a call with these arguments is recorded on the tape."""
    return state.grad_enabled and any(tensor.requires_grad for tensor in tensors_in(arguments))


def overwriting(function: Callable[..., Tensor], target: Tensor, /, *args: object, **kwargs: object) -> Tensor:
    """`function(target, ...)`, for a function that reads its input once and a result that is to be written there."""
    is_large = not target._is_wrapper and is_in_host_memory(target._data) and target._data.size >= _WORTH_DONATING
    if not (is_large and state.interpreter is None and _may_donate(target, (*args, *kwargs.values()))):
        return function(target, *args, **kwargs)
    state.donated = target._storage
    try:
        return function(target, *args, **kwargs)
    finally:
        state.donated = None


def _may_donate(target: Tensor, others: Sequence[object]) -> bool:
    """Whether a write to an eager `target` cannot fail, and nothing else needs its old elements."""
    array = target._data
    tensors = tensors_in(others)
    if target._storage.on_write or not (array.flags.writeable and array.flags.forc):
        return False
    if needs_grad((target, *tensors)):
        return False
    return not any(
        other._is_wrapper or other._storage is target._storage or np.may_share_memory(array, other._data)
        for other in tensors
    )


def expect_castable(op: str, result: Tensor, target: Tensor) -> None:
    """Check that the result of `op` may be stored in `target`."""
    if not can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"{op}: the result type {result.dtype} can't be cast to the output type {target.dtype}; convert the output"
        )


def store(op: str, target: Tensor, result: Tensor) -> Tensor:
    """Write the result of `op` into `target`, which keeps its shape and dtype."""
    if result.dtype is not target.dtype:
        expect_castable(op, result, target)
        result = convert(result, target.dtype)
    require_shape(target.shape, result.shape, op + ": the output's shape {} doesn't match the result's shape {}")
    write(target, result, op)
    return target


def in_place(function: Callable[..., Tensor], name: str | None = None) -> Callable[..., Tensor]:
    """The in-place form of `function`, which writes its result into its first argument."""
    op = (name or function.__name__) + "_"
    compute = functools.partial(overwriting, function) if hasattr(function, "reads_input_once") else function

    @functools.wraps(function)
    def form(input: Tensor, *args: object, **kwargs: object) -> Tensor:
        if not needs_grad((input, *args, *kwargs.values())):
            return store(op, input, compute(input, *args, **kwargs))
        # The derivative may read the old elements, which the write is about to destroy.
        old = copy(input)
        args = tuple(old if value is input else value for value in args)
        kwargs = {name: old if value is input else value for name, value in kwargs.items()}
        return store(op, input, function(old, *args, **kwargs))

    form.__name__ = form.__qualname__ = op
    form.__doc__ = f"The in-place form of `{op[:-1]}`."
    return form


def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Copy the elements of `src` into this tensor, broadcasting and converting them."""
    common_dtype("copy_", src)
    write(self, broadcast_into("copy_", as_tensor_of(src, self.dtype), self.shape))
    return self


def fill_(self: Tensor, value: Operand) -> Tensor:
    """Set every element to a number, or to the value of a 0-d tensor."""
    filler = scalar_tensor_of("fill_", value, self.dtype)
    write(self, broadcast_into("fill_", filler, self.shape), "fill_", allow_overlap=True)
    return self


def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return fill_(self, 0)
