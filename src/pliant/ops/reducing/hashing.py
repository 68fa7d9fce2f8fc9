"""A hash of the elements along some dimensions."""

from __future__ import annotations

from pliant.core import dtypes
from pliant.core.tensor import Tensor
from pliant.eager.large_calls import compiled_when_large
from pliant.ops.arguments import Dims, axes_of, expect_tensor
from pliant.ops.promotion import refuse_kinds
from pliant.ops.reducing.reductions import temporary_work
from pliant.primitives.creation import iota
from pliant.primitives.elementwise import bitcast, convert

__all__ = ["hash_tensor"]


@compiled_when_large(work=lambda *args, **kwargs: 64 * temporary_work(*args, **kwargs))
def hash_tensor(input: Tensor, dim: Dims = None, *, keepdim: bool = False, mode: int = 0) -> Tensor:
    """The exclusive or of the elements over `dim`, or over everything, each widened to 64 bits."""
    refuse_kinds("hash_tensor", expect_tensor("hash_tensor", input).dtype, dtypes.COMPLEX)
    if mode != 0:
        raise RuntimeError(f"hash_tensor: the only mode is 0, not {mode}")
    axes, wide = axes_of("hash_tensor", dim, input.ndim), dtypes.float64 if input.dtype.is_inexact else dtypes.int64
    places = iota(length=64)
    bits = (bitcast(convert(input.detach(), wide), dtype=dtypes.int64).unsqueeze(-1) >> places) & 1
    parities = (bits.sum(axes, keepdim) if axes else bits) & 1
    return bitcast((parities << places).sum(-1), dtype=dtypes.uint64)
