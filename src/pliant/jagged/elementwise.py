"""Rules for primitives that work element by element, and for those that make a tensor from a shape."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pliant.core.dtypes import DType
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule
from pliant.jagged.packing import Packing, joint_packing, packing_for, with_batch
from pliant.jagged.parts import part_of
from pliant.jagged.size import JaggedSize, RowCondition, is_one, per_row
from pliant.jagged.tensor import JaggedTensor, pack, packing_of, wrap
from pliant.primitives import creation, elementwise, views


def _fitting(packing: Packing, shapes: Sequence[Sequence[int]], rank: int) -> Packing:
    """`packing`, with a batch of one row hidden if its axis is being broadcast."""
    if packing.axes[0] is None or not is_one(packing.level.chain[0].total()):
        return packing
    from_end = packing.axes[0] - rank
    is_broadcast = any(len(shape) >= -from_end and not is_one(shape[from_end]) for shape in shapes)
    return packing.showing(0, None) if is_broadcast else packing


def broadcast_packing(operands: Sequence[Tensor], rank: int) -> Packing:
    """The packing of the result when `operands`, of which one at least is jagged, are broadcast together."""
    jagged = [x for x in operands if isinstance(x, JaggedTensor)]
    packing = with_batch(joint_packing(packing_of(x, rank) for x in jagged), operands, rank)
    return _fitting(packing, [x.shape for x in operands], rank) if len(operands) > 1 else packing


def _is_packed_like(x: Tensor, model: JaggedTensor) -> bool:
    return isinstance(x, JaggedTensor) and x._packing == model._packing and x._values.ndim == model._values.ndim


@rule("elementwise")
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


@rule("on_values")
def _on_values(primitive: Primitive, x: JaggedTensor, **params: object) -> Tensor:
    return x._rewrap(primitive(x._values, **params))


@rule("expand")
def _expand(primitive: Primitive, x: Tensor, *, shape: tuple[int, ...]) -> Tensor:
    rank = len(shape)
    known = _fitting(packing_of(x, rank), [shape], rank) if x._is_wrapper else None
    packing = packing_for(shape, known, [x])
    values = pack(x, packing, rank, functools.partial(part_of, may_overlap=True))
    return wrap(primitive(values, shape=packing.values_shape(shape)), packing)


@rule("full")
def _full(primitive: Primitive, *, shape: tuple[int, ...], value: complex, dtype: DType) -> Tensor:
    if isinstance(value, JaggedSize | RowCondition):
        numbers = JaggedTensor(per_row(value, value.rows), Packing(value.rows, (None,) * (value.rows.depth + 1)))
        return elementwise.cast(views.expand(numbers, shape=shape) if shape else numbers, dtype=dtype)
    return elementwise.copy(views.expand(creation.number(value, dtype), shape=shape))


@rule("random_bits")
def _random_bits(primitive: Primitive, state: Tensor, *, shape: tuple[int, ...], dtype: DType) -> Tensor:
    packing = packing_for(shape)
    return wrap(primitive(state, shape=packing.values_shape(shape), dtype=dtype), packing)


@rule("iota")
def _iota(primitive: Primitive, *, length: JaggedSize) -> Tensor:
    level = length.level
    return JaggedTensor(elementwise.copy(level.positions(level.depth)), packing_for((length,)))
