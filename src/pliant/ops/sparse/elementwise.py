"""Rules for primitives that work element by element. A result is sparse wherever zeros are certain to stay zeros."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pliant.core.dtypes import DType
from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.ops.promotion import broadcast_into, broadcast_shape
from pliant.ops.sparse.patterns import Pattern
from pliant.ops.sparse.rearranging import in_layout, joined, kept_where, with_sparse_axes
from pliant.ops.sparse.tensor import SparseTensor, coalesced, densified, entries_at, rule
from pliant.primitives import elementwise, views
from pliant.primitives.checks import ensure
from pliant.primitives.creation import number


@rule(views.detach, views.as_real)
def _on_entries(primitive: Primitive, x: SparseTensor) -> Tensor:
    return x._rewrap(primitive(x._entries))


@rule(elementwise.cast)
def _cast(primitive: Primitive, x: SparseTensor, *, dtype: DType) -> Tensor:
    # Rounding to an integer, or counting true as 1, does not commute with adding the entries of one place.
    if dtype is not x.dtype and not (dtype.is_inexact and x.dtype.kind):
        x = coalesced(x)
    return x._rewrap(primitive(x._entries, dtype=dtype))


@rule(elementwise.bitcast)
def _bitcast(primitive: Primitive, x: SparseTensor, *, dtype: DType) -> Tensor:
    x = coalesced(x)
    return x._rewrap(primitive(x._entries, dtype=dtype))


def _sampled(x: Tensor, pattern: Pattern, shape: Sequence[int]) -> Tensor:
    """What an operand holds at each entry of a result of `shape`, in a form that broadcasts against the entries."""
    if not isinstance(x, SparseTensor) and x.ndim <= len(shape) - len(pattern.sizes):
        return x
    return entries_at(broadcast_into("sparse", x, shape), pattern)


@rule(elementwise.Elementwise)
def _elementwise(primitive: Primitive, *inputs: Tensor) -> Tensor:
    if any(x._is_wrapper and not isinstance(x, SparseTensor) for x in inputs):
        raise NotImplementedError(f"{primitive.name}: a sparse tensor cannot be combined with a jagged one")
    shape = broadcast_shape(primitive.name, *(x.shape for x in inputs))
    places = [place for place, x in enumerate(inputs) if isinstance(x, SparseTensor)]
    is_scaling = primitive is elementwise.multiply or (primitive is elementwise.divide and places == [0])
    if not is_scaling and any(x.ndim for x in inputs if not x._is_wrapper):
        return primitive(*map(densified, inputs))
    expanded: list[SparseTensor] = [broadcast_into(primitive.name, inputs[place], shape) for place in places]  # type: ignore[misc]
    count = max(len(x._pattern.sizes) for x in expanded)
    sparse = [with_sparse_axes(x, count) for x in expanded]
    # These are linear, so entries that share a place need not be added first.
    if len(sparse) == 1 and (is_scaling or primitive in (elementwise.negate, elementwise.conj)):
        (x,) = sparse
        operands = (x._entries if each._is_wrapper else _sampled(each, x._pattern, shape) for each in inputs)
        return x._rewrap(primitive(*operands))
    if not is_scaling:
        background = primitive(*(number(0, x.dtype) if x._is_wrapper else x for x in inputs))
        template = primitive.name + ": this turns the zeros of a sparse tensor into {}; call to_dense() on it first"
        ensure(background == 0, template, background)
    sparse = list(map(coalesced, sparse))
    pattern = functools.reduce(_overlap if is_scaling else _union, sparse)._pattern
    given = {place: entries_at(x, pattern) for place, x in zip(places, sparse)}
    return SparseTensor(primitive(*(given.get(place, x) for place, x in enumerate(inputs))), pattern)


def _marks(x: SparseTensor) -> SparseTensor:
    return x._rewrap(x._entries.new_ones(x._pattern.count, dtype=bool))


def _union(first: SparseTensor, second: SparseTensor) -> SparseTensor:
    """A coalesced tensor, in the layout of `first`, with an entry wherever either has one."""
    if first._pattern is second._pattern:
        return first
    return in_layout(coalesced(joined([_marks(first), _marks(second)], first._pattern.sizes)), first.layout)


def _overlap(first: SparseTensor, second: SparseTensor) -> SparseTensor:
    """`_union` for the places where both have one."""
    if first._pattern is second._pattern:
        return first
    return in_layout(kept_where(_marks(first), entries_at(_marks(second), first._pattern)), first.layout)
