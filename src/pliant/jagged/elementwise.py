"""Rules for primitives that work element by element, and for those that make a tensor from a shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule
from pliant.jagged.packing import Packing, joint_packing, packing_for
from pliant.jagged.size import JaggedSize, is_one
from pliant.jagged.tensor import JaggedTensor, pack, packing_of, wrap
from pliant.primitives import creation, elementwise, views
from pliant.primitives.random import random_bits
from pliant.primitives.transcendental import Polygamma


def _fitting(packing: Packing, shapes: Sequence[Sequence[Any]], rank: int) -> Packing:
    """`packing`, with a batch of one row hidden if its axis is being broadcast."""
    if packing.axes[0] is None or not is_one(packing.level.chain[0].total()):
        return packing
    from_end = packing.axes[0] - rank
    is_broadcast = any(len(shape) >= -from_end and not is_one(shape[from_end]) for shape in shapes)
    return packing.showing(0, None) if is_broadcast else packing


def _starts_with_batch(operands: Sequence[Tensor], rank: int, batch: Any) -> bool:
    """Whether the dense tensors that a number for each row meets, as in `x.sum(1) / j`, have one row for each.

    They do unless they broadcast. A vector could be either: integers are taken to be as in `arange(n) * j`.
    """
    widest = [x for x in operands if x.ndim == rank]
    if any(x._is_wrapper for x in widest):
        return False
    if rank == 1:
        if any(x.dtype.is_inexact and not is_one(x.shape[0]) for x in widest):
            raise NotImplementedError(
                "cannot tell whether this vector has one element for each row of the jagged size that it meets; "
                "use lengths() in place of the size"
            )
        return is_one(batch) and all(is_one(x.shape[0]) for x in widest)
    return is_one(batch) or not all(is_one(x.shape[0]) for x in widest)


def broadcast_packing(operands: Sequence[Tensor], rank: int) -> Packing:
    """The packing of the result when `operands`, of which one at least is jagged, are broadcast together."""
    jagged = [x for x in operands if isinstance(x, JaggedTensor)]
    packing = joint_packing(packing_of(x, rank) for x in jagged)
    if packing.axes == (None,) and _starts_with_batch(operands, rank, packing.level.total()):
        return packing.showing(0, 0)
    return _fitting(packing, [x.shape for x in operands], rank) if len(operands) > 1 else packing


def _is_packed_like(x: Tensor, model: JaggedTensor) -> bool:
    return isinstance(x, JaggedTensor) and x._packing == model._packing and x._values.ndim == model._values.ndim


@rule(elementwise.Elementwise)
def _elementwise(primitive: Primitive, *inputs: Tensor) -> Tensor:
    first, *others = (x for x in inputs if x._is_wrapper or x.ndim)
    if isinstance(first, JaggedTensor) and all(_is_packed_like(x, first) for x in others):
        return first._rewrap(primitive(*(x._unwrap() for x in inputs)))
    rank = max(x.ndim for x in inputs)
    packing = broadcast_packing(inputs, rank)
    # A dense operand that lies wholly after the packed axes broadcasts against the values as it is.
    trailing = rank - 1 - max((axis for axis in packing.axes if axis is not None), default=-1)
    operands = (x if not x._is_wrapper and x.ndim <= trailing else pack(x, packing, rank) for x in inputs)
    return wrap(primitive(*operands), packing)


@rule(elementwise.cast, elementwise.bitcast, views.detach, views.as_real, views.as_complex, Polygamma)
def _on_values(primitive: Primitive, x: JaggedTensor, **params: Any) -> Tensor:
    return x._rewrap(primitive(x._values, **params))


@rule(views.expand)
def _expand(primitive: Primitive, x: Tensor, *, shape: tuple[Any, ...]) -> Tensor:
    rank = len(shape)
    known = _fitting(packing_of(x, rank), [shape], rank) if x._is_wrapper else None
    if known is not None and known.axes[0] is None and any(isinstance(size, JaggedSize) for size in shape):
        # An axis along which `x` varies already is a dense one, even if it has the size of the batch.
        batch = packing_for(shape).axes[0]
        if batch is not None and (batch < rank - x.ndim or is_one(x.shape[batch - rank])):
            known = known.showing(0, batch)
    packing = packing_for(shape, known)
    return wrap(primitive(pack(x, packing, rank), shape=packing.values_shape(shape)), packing)


@rule(creation.full)
def _full(primitive: Primitive, *, shape: tuple[Any, ...], value: Any, dtype: Any) -> Tensor:
    if isinstance(value, JaggedSize):
        lengths = JaggedTensor(value.level.lengths(), Packing(value.rows, (None,) * value.level.depth))
        return elementwise.cast(views.expand(lengths, shape=shape), dtype=dtype)
    return elementwise.copy(views.expand(creation.number(value, dtype), shape=shape))


@rule(random_bits)
def _random_bits(primitive: Primitive, state: Tensor, *, shape: tuple[Any, ...], dtype: Any) -> Tensor:
    packing = packing_for(shape)
    return wrap(primitive(state, shape=packing.values_shape(shape), dtype=dtype), packing)


@rule(creation.iota)
def _iota(primitive: Primitive, *, length: JaggedSize) -> Tensor:
    level = length.level
    return JaggedTensor(elementwise.copy(level.positions(level.depth)), packing_for((length,)))
