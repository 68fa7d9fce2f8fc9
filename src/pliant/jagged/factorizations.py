"""The rule for linear systems and factorizations, whose matrices lie in the dense axes."""

from __future__ import annotations

from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.elementwise import broadcast_packing
from pliant.jagged.tensor import pack_fully, wrap


@rule("matrix_function")
def _matrix_function(primitive: Primitive, *inputs: Tensor, **params: object) -> Tensor | tuple[Tensor, ...]:
    rank = inputs[0].ndim
    packing = broadcast_packing(inputs, rank)
    if rank - 1 in packing.axes or rank - 2 in packing.axes:
        raise unsupported(primitive.name, "the matrices of a jagged tensor must lie in its dense dimensions")
    results = primitive(*(pack_fully(x, packing, rank) for x in inputs), **params)
    return tuple(wrap(result, packing) for result in results) if primitive.has_many_results else wrap(results, packing)
