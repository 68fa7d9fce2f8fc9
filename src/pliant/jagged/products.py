"""Matrix products and attention, whose last two axes may be jagged in either operand."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large, elements
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.levels import Level
from pliant.jagged.packing import Packing, joint_packing, with_batch
from pliant.jagged.size import JaggedSize, is_one, level_of_size
from pliant.jagged.tensor import JaggedTensor, is_packed, pack_fully, packing_of, wrap
from pliant.primitives.attention import attention_forward
from pliant.primitives.block_products import segment_matmul
from pliant.primitives.creation import number
from pliant.primitives.elementwise import copy, multiply
from pliant.primitives.products import matmul, swap_last
from pliant.primitives.views import reshape


def _outer_packing(op: str, operands: Sequence[Tensor], rank: int) -> Packing:
    """The levels that hold whole matrices."""
    packings = [packing_of(x, rank) for x in operands if isinstance(x, JaggedTensor)]
    if not packings:
        return Packing(Level(None, total=operands[0].shape[0]), (0,))
    if any(packing.axes[0] in (rank - 2, rank - 1) for packing in packings):
        raise unsupported(op, "the batch of a jagged tensor cannot be a dimension of the matrices")
    outer = joint_packing(packing.without(op, (rank - 2, rank - 1)) for packing in packings)
    return with_batch(outer, operands, rank, apart_from=(rank - 2, rank - 1))


def _with_heads(values: Tensor, trailing: int) -> Tensor:
    """`values` with all axes between the packed one and the last `trailing` merged into one."""
    shape, cut = values.shape, values.ndim - trailing
    return values if cut == 2 else values.reshape(shape[0], math.prod(shape[1:cut]), *shape[cut:])


def _without_heads(values: Tensor, heads: Sequence[int]) -> Tensor:
    return values if len(heads) == 1 else reshape(values, shape=(values.shape[0], *heads, *values.shape[2:]))


@rule("matmul")
def _matmul(primitive: Primitive, left: Tensor, right: Tensor) -> Tensor:
    rank = left.ndim
    is_shared = right.ndim == 2 and not right._is_wrapper
    if isinstance(left, JaggedTensor) and is_shared and rank - 1 not in left._packing.axes:
        return JaggedTensor(matmul(left._values, right), left._packing)
    outer = _outer_packing("matmul", (left, right), rank)
    if outer.axes[0] is None and with_batch(outer, [left], rank).axes[0] == rank - 2:
        # Each row of the left matrix belongs to one row of the batch.
        return matmul(left.unsqueeze(-2), right.unsqueeze(-3) if right.ndim > 2 else right).squeeze(-2)
    if outer.axes[0] is None and rank == 2 and not left._is_wrapper and not is_packed(right, 0):
        # One product serves all rows if the matrix that they share stands on the right.
        return copy(swap_last(matmul(swap_last(right), swap_last(left))))
    inner = left.shape[-1] if isinstance(left.shape[-1], JaggedSize) else right.shape[-2]
    sizes = {"m": left.shape[-2], "k": inner, "n": right.shape[-1]}
    jagged = "".join(letter for letter, size in sizes.items() if isinstance(size, JaggedSize))
    heads = [left.shape[axis] for axis in outer.dense_axes(rank - 2)]

    def packed(pair: str, x: Tensor | None) -> tuple[Packing, str]:
        """How to pack a matrix whose axes are `pair`, and the order in which its values then have them."""
        axes = [axis for axis, letter in enumerate(pair, rank - 2) if letter in jagged]
        own = packing_of(x, rank) if isinstance(x, JaggedTensor) else outer
        if own.axes[-2:] == (rank - 1, rank - 2):
            axes.reverse()
        packing = outer
        for axis in axes:
            packing = packing.extended(axis, sizes[pair[axis - rank]])
        return packing, "".join(pair[axis - rank] for axis in axes) + "".join(a for a in pair if a not in jagged)

    layouts = packed("mk", left), packed("kn", right), packed("mn", None)
    packings, letters = [packing for packing, _ in layouts], tuple(pair for _, pair in layouts)
    operands = []
    for x, packing in zip((left, right), packings):
        values = pack_fully(x, packing, rank)
        dense = values.shape[1 + len(heads) :]
        operands.append(_with_heads(values.expand(values.shape[0], *heads, *dense), len(dense)))
    if not jagged and is_one(inner):
        # The gradient of a weight for one sample is such an outer product. As elementwise work it fuses.
        return wrap(_without_heads(multiply(*operands), heads), outer)
    if not jagged:
        return wrap(_without_heads(matmul(*operands), heads), outer)
    if any(sizes[letter].level.depth > len(outer.axes) for letter in jagged):
        raise unsupported("matmul", "the rows of these matrices differ in length")
    result = segment_matmul(
        *operands,
        *(packing.level.spans(outer.level.depth) for packing in packings),
        *(level_of_size(sizes[letter], outer.level).lengths() for letter in jagged),
        letters=letters,
        jagged=jagged,
        total=packings[2].level.total(),
    )
    return wrap(_without_heads(result, heads), packings[2])


@compiled_when_large(work=lambda operands, causal: 4 * elements(operands))
def _attention(operands: list[Tensor], causal: bool) -> Tensor:
    return attention_forward(*operands, causal=causal)[0]


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, scale: Tensor, causal: bool) -> Tensor:
    """Attention on the tiled primitive. Each operand is `(*batch, length, features)`, and any length may be jagged."""
    rank = query.ndim
    if scale._is_wrapper:
        query, scale = query * scale, number(1, scale.dtype)
    outer = _outer_packing("scaled_dot_product_attention", (query, key, value), rank)
    length = value.shape[-2] if isinstance(value.shape[-2], JaggedSize) else key.shape[-2]
    queries, keys = (outer.extended(rank - 2, size) for size in (query.shape[-2], length))
    operands = pack_fully(query, queries, rank), pack_fully(key, keys, rank), pack_fully(value, keys, rank)
    offsets = queries.level.offsets(), keys.level.offsets()
    output = _attention([*(_with_heads(x, 1) for x in operands), *offsets, scale], causal)
    return wrap(_without_heads(output, operands[0].shape[1:-1]), queries)
