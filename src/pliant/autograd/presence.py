"""Gradients that exist only on some runs of a program.

Eager code gives no gradient to what only an untaken arm uses, or a loop of no steps, and an optimizer then leaves
that parameter alone. One program serves all runs, so it computes zeros there, beside a condition that says whether
the gradient exists. The condition may err towards existing, which is never worse than the zeros alone.

Where a gradient does not exist it must hold zeros, since it may be added to one that does.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from pliant import scalar
from pliant.core import contract, dtypes
from pliant.core.contract import Signature
from pliant.core.number import read_number
from pliant.core.primitive import Primitive, TensorType
from pliant.core.state import builds_program
from pliant.core.tape import Gradient, Gradients, Perhaps
from pliant.core.tensor import Tensor
from pliant.primitives.creation import number
from pliant.primitives.elementwise import Elementwise, where
from pliant.primitives.indexing import Gather

Key = TypeVar("Key")
# A plain or a symbolic bool. The second passes every test that the first does.
Condition: TypeAlias = bool


def perhaps(gradient: Tensor, exists: Condition) -> Gradient | None:
    """`gradient` if it `exists`, else `None`. Where only a run can tell, both."""
    if type(exists) is bool or not builds_program():
        return gradient if exists else None
    return Perhaps(gradient, exists)


def taken_apart(gradient: Tensor | Perhaps) -> tuple[Tensor, Condition]:
    """The tensor of a gradient, and the condition on which it exists."""
    return gradient if isinstance(gradient, Perhaps) else (gradient, True)


class _IfPresent(Elementwise):
    """`where(exists, gradient, 0)`, through which a second derivative also passes only where the first exists."""

    def requires(self, exists: TensorType, *others: TensorType) -> contract.Conditions:
        yield not exists.shape
        yield from super().requires(exists, *others)

    def backward(
        self, grads: Gradients, wanted: Sequence[bool], results: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Sequence[Gradient | None]:
        if not wanted[1]:
            return None, None, None
        _, gradient, _ = super().backward(grads, (False, True, False), results, inputs)
        assert isinstance(gradient, Tensor)
        return None, perhaps(gradient, read_number(inputs[0])), None


if_present = _IfPresent(
    "if_present",
    Signature("bTT"),
    np.where,
    None,
    lambda grad, x: where(x, grad, number(0, grad.dtype)),
    None,
    element=scalar.select,
    on_pairs=True,
)


def zero_unless(exists: Condition, gradient: Gradient) -> Gradient:
    """What a derivative gave, or zeros if the gradient that it was given does not exist."""
    if exists is True:
        return gradient
    tensor, own = taken_apart(gradient)
    zeroed = if_present(number(exists, dtypes.bool), tensor, number(0, tensor.dtype))
    return zeroed if own is True else Perhaps(zeroed, own)


def pull_back_possible(
    primitive: Primitive | None,
    backward: Callable[..., Sequence[Gradient | None]],
    grads: list[Tensor | None],
    conditions: Sequence[Condition],
) -> list[Gradient | None]:
    """`backward(grads)`, where each of `grads` exists on a condition. `primitive` is `None` for other kinds of node."""
    exists = functools.reduce(operator.or_, (c for grad, c in zip(grads, conditions) if grad is not None))
    given: Sequence[Gradient | None] = grads
    if primitive is not None and primitive.takes_conditions:
        given = [None if grad is None else Perhaps(grad, condition) for grad, condition in zip(grads, conditions)]
    gradients = list(backward(given))
    for position, gradient in enumerate(gradients):
        if gradient is not None and exists is not True:
            # A derivative that reads values may multiply the zeros by infinity. That of a gather reads only indices.
            if primitive is None or (primitive.reads(position, len(gradients)) and not isinstance(primitive, Gather)):
                gradient = zero_unless(exists, gradient)
            gradient, own_condition = taken_apart(gradient)
            gradients[position] = Perhaps(gradient, own_condition & exists)
    return gradients


class Conditions(dict[Key, Condition]):
    """For each place that collects gradients and may have received none, the condition on which it has."""

    def arrived(self, key: Key, exists: Condition, is_first: bool) -> None:
        """Note one more gradient."""
        if not is_first:
            exists = exists | self.pop(key, True)
        if exists is not True:
            self[key] = exists
