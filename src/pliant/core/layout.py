"""Strides: real ones for eager tensors, and for traced ones those that they would have in eager mode."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import overload

from pliant.core.arrays import is_array
from pliant.core.dispatch import current
from pliant.core.storage import WriteObserver
from pliant.core.tensor import Tensor
from pliant.core.types import Decide, Shape
from pliant.sizes import SymBool, sym_not
from pliant.sizes.expression import Extent
from pliant.sizes.scope import current_scope


class Assumptions(WriteObserver):
    """Answers about sizes that follow the example, and are guarded only if the memory that they concern is written."""

    is_settled_by_write = True

    def __init__(self) -> None:
        self.conditions: list[object] = []
        # The tensor that an op has returned as it was, on these answers, instead of a copy.
        self.uncopied: Tensor | None = None

    def __call__(self, condition: object) -> bool:
        if not isinstance(condition, SymBool):
            return bool(condition)
        margin = current_scope().hint(condition.margin)
        # Layout asks only whether sizes are equal, and without an example they are taken to differ.
        holds = margin is not None and margin >= 0
        self.conditions.append(condition if holds else sym_not(condition))
        return holds

    def before_write(self) -> None:
        """Guard everything that was assumed."""
        if not all(self.conditions):
            raise RuntimeError("cannot tell whether this write reaches another tensor; write to a clone() instead")

    def before_singling_out(self, tensor: Tensor) -> None:
        if tensor is self.uncopied:
            self.before_write()

    def before_rebinding(self) -> None:
        self.before_write()

    def confirm_on_write(self, *tensors: Tensor) -> None:
        """Guard what was assumed if any of `tensors` is ever written: only then does view or copy matter."""
        if self.conditions:
            for tensor in tensors:
                current(tensor._unwrap())._storage.add_observer(self)


def confirm_uncopied(tensor: Tensor) -> None:
    """Guard that no `contiguous()` on the way to a dense tensor would have made a copy. Its caller may write to it."""
    assumed = [observer for observer in tensor._storage.on_write if isinstance(observer, Assumptions)]
    while assumed:
        for assumptions in assumed:
            assumptions.before_singling_out(tensor)
        if tensor._view is None:
            return
        tensor = tensor._view.parent


@overload
def contiguous_strides(shape: Sequence[int]) -> Shape: ...
@overload
def contiguous_strides(shape: Sequence[Extent]) -> tuple[Extent, ...]: ...
def contiguous_strides(shape: Sequence[Extent]) -> tuple[Extent, ...]:
    """Row-major strides, in elements."""
    strides: list[Extent] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def strides_of(tensor: Tensor, decide: Decide = bool) -> Shape:
    """The strides of a dense tensor, in elements."""
    tensor = current(tensor)
    views = []
    while tensor._view is not None and not is_array(tensor._data):
        views.append(tensor._view)
        tensor = tensor._view.parent
    if is_array(tensor._data):
        strides = tuple(stride // tensor.dtype.itemsize for stride in tensor._data.strides)
    else:
        strides = tensor._storage.strides or contiguous_strides(tensor.shape)
    for view in reversed(views):
        strides = view.primitive.strides(view.parent.shape, strides, decide, **view.params)
    return strides


def is_contiguous(tensor: Tensor, decide: Decide = bool) -> bool:
    """Whether the elements of a dense tensor lie in row-major order without gaps."""
    tensor = current(tensor)
    if is_array(tensor._data):
        return tensor._data.flags.c_contiguous
    shape = tensor.shape
    return _are_contiguous(shape, strides_of(tensor, decide), decide) or decide(shape.numel() == 0)


def contiguity(tensor: Tensor) -> bool:
    """`is_contiguous` of a traced tensor as a condition, which guards nothing."""
    shape = tensor.shape
    axes = zip(shape, strides_of(tensor, Assumptions()), contiguous_strides(shape))
    in_order = functools.reduce(operator.and_, ((n == 1) | (step == needed) for n, step, needed in axes), True)
    return in_order | (shape.numel() == 0)


def _are_contiguous(shape: Sequence[int], strides: Sequence[int], decide: Decide) -> bool:
    axes = zip(shape, strides, contiguous_strides(shape))
    return all(decide((size == 1) | (stride == expected)) for size, stride, expected in axes)


def reshaped_strides(
    shape: Sequence[int], strides: Sequence[int], new_shape: Sequence[int], decide: Decide
) -> Shape | None:
    """The strides under which the same memory has `new_shape`, or `None` if that takes a copy."""
    if _are_contiguous(shape, strides, decide) or any(decide(size == 0) for size in shape):
        return contiguous_strides(new_shape)
    # A run is a group of axes that steps through memory evenly. New axes may split a run but not span two.
    runs: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides)):
        if runs and decide(stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif not decide(size == 1):
            runs.append((size, stride))
    remaining = list(new_shape)
    new_strides: list[int] = []
    for count, stride in runs:
        covered = 1
        while not decide(covered == count):
            if not remaining:
                return None
            new_strides.append(stride * covered)
            covered = covered * remaining.pop()
    return (1,) * len(remaining) + tuple(reversed(new_strides))
