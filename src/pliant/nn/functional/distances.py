"""Lengths of vectors, and distances and angles between them."""

from __future__ import annotations

from pliant.core.tensor import Tensor
from pliant.eager.device_calls import on_one_device
from pliant.nn.functional.operands import as_float, as_float_or_complex, expect_rank, floats, inexact_operands
from pliant.ops.arguments import Dims
from pliant.ops.making.creation import arange
from pliant.ops.outputs import call_into
from pliant.ops.promotion import broadcast_into, broadcast_shape
from pliant.primitives.elementwise import convert
from pliant.primitives.indexing import gather, true_positions
from pliant.sizes import require, sym_max


def _unit(x: Tensor, p: float, dim: Dims, eps: float) -> Tensor:
    return x / x.norm(p, dim, keepdim=True).clamp(min=eps)


def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    """`input` divided by its `p`-norm along `dim`, or by `eps` where that is larger."""
    if out is not None:
        return call_into(out, normalize, (input, p, dim, eps), {})
    x = as_float_or_complex("normalize", input)
    return convert(_unit(x, p, dim, eps), input.dtype)


@on_one_device
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. A length below `eps` counts as `eps`."""
    op = "cosine_similarity"
    require(eps >= 0, "cosine_similarity: eps must not be negative, but is {}", eps)
    operands, dtype = floats(op, x1, x2)
    shape = broadcast_shape(op, x1.shape, x2.shape)
    left, right = (_unit(broadcast_into(op, x, shape), 2, dim, eps) for x in operands)
    return convert((left * right).sum(dim), dtype)


@on_one_device
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last dimension."""
    (left, right), dtype = inexact_operands("pairwise_distance", x1, x2)
    return convert((left - right + eps).norm(p, -1, keepdim=keepdim), dtype)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm distance between each two rows of a matrix, in the order (0, 1), (0, 2), ..., (1, 2), ..."""
    expect_rank("pdist", "input", input, 2, 2)
    require(p >= 0, "pdist: p must not be negative, but is {}", p)
    x, count = as_float("pdist", input), input.shape[0]
    rows, stride = arange(count), sym_max(count, 1)
    pairs = true_positions((rows.unsqueeze(1) < rows).flatten(), count=count * (stride - 1) // 2)
    return convert((gather(x, pairs // stride) - gather(x, pairs % stride)).norm(p, -1), input.dtype)
