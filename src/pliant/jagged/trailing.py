"""Rules for primitives that work on some dense axes and treat all others as a batch: transforms and factorizations."""

from __future__ import annotations

from typing import Any

from pliant.core.primitive import Primitive
from pliant.core.tensor import Tensor
from pliant.jagged.dispatch import rule, unsupported
from pliant.jagged.elementwise import broadcast_packing
from pliant.jagged.tensor import JaggedTensor, pack_fully, wrap
from pliant.primitives import factorizations, fourier


@rule(fourier.ComplexTransform, fourier.RealTransform, fourier.InverseRealTransform)
def _transform(primitive: Primitive, x: JaggedTensor, *, axes: tuple[int, ...], **params: Any) -> Tensor:
    dense = x._packing.dense_axes(x.ndim)
    if not set(axes) <= set(dense):
        raise unsupported(primitive.name, "a transform cannot run along the batch or a jagged dimension")
    return x._rewrap(primitive(x._values, axes=tuple(1 + dense.index(axis) for axis in axes), **params))


@rule(factorizations.MatrixFunction)
def _matrix_function(primitive: Primitive, *inputs: Tensor, **params: Any) -> Any:
    rank = inputs[0].ndim
    packing = broadcast_packing(inputs, rank)
    if rank - 1 in packing.axes or rank - 2 in packing.axes:
        raise unsupported(primitive.name, "the matrices of a jagged tensor must lie in its dense dimensions")
    results = primitive(*(pack_fully(x, packing, rank) for x in inputs), **params)
    return tuple(wrap(result, packing) for result in results) if primitive.has_many_results else wrap(results, packing)
